"""The four ways to partition the space of boxes (Branch&Rank section 5).

A set is (..., 8): four lower limits, then four upper ones. A `space` is (..., 5): the image's width
and height, the smallest box side, and the least and greatest ratio of width to height.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from brgpu.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh

SCHEMES = ("scale", "scale-shrink", "binary", "quadruple")

_SLACK = 1e-3  # for rounding, where a box lies on a set's face
_COLLAPSED = 0.02  # an interval of one value would make a set's size zero, and its log infinite


@dataclass(frozen=True)
class Partition(ABC):
    """A set is a leaf once each interval is under `leaf` times the size of its largest box."""

    leaf: float

    @property
    def branches(self) -> int:
        """How many children a split gives."""
        return 2

    @abstractmethod
    def _whole(self, space: Tensor) -> Tensor: ...

    @abstractmethod
    def _spans(self, sets: Tensor, space: Tensor) -> Tensor:
        """(..., 4) interval lengths, relative to the largest box."""

    @abstractmethod
    def _volumes(self, sets: Tensor) -> Tensor:
        """(..., 4) interval lengths, relative to the smallest box."""

    @abstractmethod
    def shrink(self, sets: Tensor, space: Tensor) -> Tensor:
        """Tighten the limits round the members that are legal in `space`."""

    @abstractmethod
    def point(self, boxes: Tensor) -> Tensor:
        """(..., 4) xyxy boxes in the coordinates of the sets."""

    @abstractmethod
    def box(self, points: Tensor) -> Tensor:
        """The inverse of `point`."""

    @abstractmethod
    def hull(self, sets: Tensor) -> Tensor:
        """The smallest (x, y, width, height) sets that hold `sets`, as `overlap` takes them."""

    def _middle(self, sets: Tensor) -> Tensor:
        return (sets[..., :4] + sets[..., 4:]) / 2

    def root(self, space: Tensor) -> Tensor:
        """The set of all boxes."""
        return self.shrink(self._whole(space), space)

    def middle_box(self, sets: Tensor) -> Tensor:
        """The xyxy box that stands for a set."""
        return self.box(self._middle(sets))

    def is_leaf(self, sets: Tensor, space: Tensor) -> Tensor:
        """|set| < epsilon in Algorithm 1."""
        return self._spans(sets, space).amax(-1) < self.leaf

    def log_size(self, sets: Tensor) -> Tensor:
        """log |set| (eqs. 11 and 22)."""
        return self._volumes(sets).clamp(min=_COLLAPSED).log().sum(-1)

    def contains(self, sets: Tensor, points: Tensor) -> Tensor:
        """Whether each point is a member of its set."""
        return ((sets[..., :4] - _SLACK <= points) & (points <= sets[..., 4:] + _SLACK)).all(-1)

    def split(self, sets: Tensor, space: Tensor) -> tuple[Tensor, Tensor]:
        """Halve the longest interval, or for four branches the pair that holds it.

        (N, 8), (N, 5) -> (N, branches, 8) shrunk children, and whether each has any member.
        """
        longest = self._spans(sets, space).argmax(-1, keepdim=True)[:, None]
        axis, child = (torch.arange(n, device=sets.device) for n in (4, self.branches))
        if self.branches == 2:
            cut, upper = axis == longest, child[:, None] == 1
        else:
            cut, upper = axis // 2 == longest // 2, (child[:, None] >> axis % 2) % 2 == 1
        middle = self._middle(sets)[:, None]
        low = torch.where(cut & upper, middle, sets[:, None, :4])
        high = torch.where(cut & ~upper, middle, sets[:, None, 4:])
        children = self.shrink(torch.cat([low, high], -1), space[:, None])
        return children, (children[..., :4] <= children[..., 4:] + _SLACK).all(-1)

    def nearest_legal(self, boxes: Tensor, space: Tensor) -> Tensor:
        """Points near `boxes` that lie in the search space: a true box may be too small or thin."""
        image, least, thin, wide = space.split([2, 1, 1, 1], -1)
        centre, size = xyxy_to_cxcywh(boxes).chunk(2, -1)
        width, height = size.clamp(least, image).chunk(2, -1)
        size = torch.cat(
            [torch.maximum(width, thin * height), torch.maximum(height, width / wide)], -1
        )
        width, height = torch.minimum(size, image).chunk(2, -1)
        size = torch.cat(
            [torch.minimum(width, wide * height), torch.minimum(height, width / thin)], -1
        )
        return self.point(
            cxcywh_to_xyxy(torch.cat([centre.clamp(size / 2, image - size / 2), size], -1))
        )


def _inside(low: Tensor, high: Tensor, size: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
    """The part of the centre intervals where a box of this size stays in the image."""
    return torch.maximum(low, size / 2), torch.minimum(high, image - size / 2)


@dataclass(frozen=True)
class WidthHeight(Partition):
    """Centre, width and height (section 5.3). Sizes may split at their `geometric` mean."""

    quadruple: bool = True
    geometric: bool = False

    @property
    def branches(self) -> int:
        return 4 if self.quadruple else 2

    def _whole(self, space: Tensor) -> Tensor:  # eq. 17
        image, least = space[..., :2], space[..., 2:3]
        return torch.cat([0 * image, least.expand_as(image), image, image], -1)

    def _middle(self, sets: Tensor) -> Tensor:
        middle = super()._middle(sets)
        if self.geometric:
            middle[..., 2:] = (sets[..., 2:4] * sets[..., 6:]).sqrt()
        return middle

    def _spans(self, sets: Tensor, space: Tensor) -> Tensor:  # eq. 23
        low, smallest, high, largest = sets.chunk(4, -1)
        low, high = _inside(low, high, largest, space[..., :2])
        return torch.cat([(high - low) / largest, 1 - smallest / largest], -1)

    def _volumes(self, sets: Tensor) -> Tensor:
        return (sets[..., 4:] - sets[..., :4]) / sets[..., 2:4].tile(2)

    def shrink(self, sets: Tensor, space: Tensor) -> Tensor:
        low, smallest, high, largest = sets.chunk(4, -1)
        image, thin, wide = space[..., :2], space[..., 3], space[..., 4]
        # Beyond the paper: a centre near the edge also limits the size.
        largest = torch.minimum(largest, 2 * torch.minimum(high, image - low))
        smallest = torch.maximum(smallest, smallest.flip(-1) * torch.stack([thin, 1 / wide], -1))
        largest = torch.minimum(
            largest, largest.flip(-1) * torch.stack([wide, 1 / thin], -1)
        )  # eqs. 20-21
        low, high = _inside(low, high, smallest, image)  # eqs. 18-19
        return torch.cat([low, smallest, high, largest], -1)

    def point(self, boxes: Tensor) -> Tensor:
        return xyxy_to_cxcywh(boxes)

    def box(self, points: Tensor) -> Tensor:
        return cxcywh_to_xyxy(points)

    def hull(self, sets: Tensor) -> Tensor:
        return sets


@dataclass(frozen=True)
class ScaleAspect(Partition):
    """Centre, ls = log sqrt(wh) and lr = log sqrt(w/h) (section 5.1), with `shrinkage` (5.2)."""

    shrinkage: bool = True

    def _whole(self, space: Tensor) -> Tensor:
        image, least, thin, wide = space.split([2, 1, 1, 1], -1)
        largest = image.prod(-1, keepdim=True).sqrt()
        return torch.cat(
            [0 * image, least.log(), thin.log() / 2, image, largest.log(), wide.log() / 2], -1
        )

    def _spans(self, sets: Tensor, space: Tensor) -> Tensor:
        low, _, high, largest = self.hull(sets).chunk(4, -1)
        scale = sets[..., 6:7].exp()
        if self.shrinkage:
            (low, high), scale = _inside(low, high, largest, space[..., :2]), largest
        return torch.cat([(high - low) / scale, sets[..., 6:] - sets[..., 2:4]], -1)

    def _volumes(self, sets: Tensor) -> Tensor:
        position, shape = (sets[..., 4:] - sets[..., :4]).chunk(2, -1)
        return torch.cat([position / sets[..., 2:3].exp(), shape], -1)

    def shrink(self, sets: Tensor, space: Tensor) -> Tensor:
        if not self.shrinkage:
            return sets
        _, _, ls0, lr0, _, _, ls1, lr1 = sets.chunk(8, -1)
        log_width, log_height = space[..., :2].log().chunk(2, -1)
        low, smallest, high, _ = self.hull(sets).chunk(4, -1)
        low, high = _inside(low, high, smallest, space[..., :2])  # eqs. 12-13
        lr0, lr1 = (
            torch.maximum(lr0, ls0 - log_height),
            torch.minimum(lr1, log_width - ls0),
        )  # eq. 14
        ls1 = torch.minimum(ls1, torch.minimum(log_height + lr1, log_width - lr0))  # eq. 15
        return torch.cat([low, ls0, lr0, high, ls1, lr1], -1)

    def point(self, boxes: Tensor) -> Tensor:
        centre, width, height = xyxy_to_cxcywh(boxes).split([2, 1, 1], -1)
        return torch.cat([centre, (width * height).log() / 2, (width / height).log() / 2], -1)

    def box(self, points: Tensor) -> Tensor:
        centre, ls, lr = points.split([2, 1, 1], -1)
        return cxcywh_to_xyxy(torch.cat([centre, (ls + lr).exp(), (ls - lr).exp()], -1))

    def hull(self, sets: Tensor) -> Tensor:
        low, ls0, lr0, high, ls1, lr1 = sets.split([2, 1, 1, 2, 1, 1], -1)
        sizes = torch.cat([ls0 + lr0, ls0 - lr1, ls1 + lr1, ls1 - lr0], -1).exp()
        return torch.cat([low, sizes[..., :2], high, sizes[..., 2:]], -1)


def make_partition(scheme: str, leaf: float, geometric: bool = False) -> Partition:
    """One of `SCHEMES`."""
    if scheme.startswith("scale"):
        return ScaleAspect(leaf, shrinkage=scheme == "scale-shrink")
    return WidthHeight(leaf, quadruple=scheme == "quadruple", geometric=geometric)


def make_space(sizes: Tensor, limits: Tensor) -> Tensor:
    """(N, 2) image sizes and (N, 3) smallest side and aspect range -> (N, 5), never empty."""
    least = torch.minimum(limits[:, :1], sizes.amin(1, keepdim=True))
    thin = torch.minimum(limits[:, 1:2], sizes[:, :1] / least)
    return torch.cat([sizes, least, thin, torch.maximum(limits[:, 2:], least / sizes[:, 1:])], 1)


def descend(partition: Partition, points: Tensor, spaces: Tensor) -> tuple[Tensor, ...]:
    """Follow the ground-truth ranking to each of N legal points.

    Returns all sets that it scores, as four tensors: the point's number, the (n, 8) set, whether
    it is a leaf, and whether it is on the path.
    """
    owners, sets = torch.arange(len(points), device=points.device), partition.root(spaces)
    levels = [(owners[:0], sets[:0], owners[:0].bool(), owners[:0].bool())]
    while len(owners):
        children, real = partition.split(sets, spaces[owners])
        leaf = partition.is_leaf(children, spaces[owners, None])
        inside = partition.contains(children, points[owners, None]) & real
        inside &= inside.cumsum(1) == 1
        each = owners[:, None].expand_as(real)
        levels.append((each[real], children[real], leaf[real], inside[real]))
        owners, sets = each[inside & ~leaf], children[inside & ~leaf]
    return tuple(map(torch.cat, zip(*levels, strict=True)))
