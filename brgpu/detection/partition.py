"""The four ways to partition the space of boxes (Branch&Rank section 5).

A *point* is a box in the four coordinates of a partition, such as centre, width and height.
A *set* of boxes is an interval in each: (..., 8), with four lower limits and then four upper ones.
A *space* says which boxes are legal in an image. It is (..., 5): the image's width and height, the
smallest side of a box, and the least and greatest aspect, which is width over height.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh

SCHEMES = ("scale", "scale-shrink", "binary", "quadruple")

_SLACK = 1e-3  # for rounding, where a box lies on a set's face
_COLLAPSED = 0.02  # an interval of one value would make a set's size zero, and its log infinite


@dataclass(frozen=True)
class Partition(ABC):
    """A tree of sets of boxes, whose root holds all the boxes of an image.

    Attributes:
        leaf: A set is a leaf once each interval is under this share of the size of its largest box.
    """

    leaf: float

    @property
    def branches(self) -> int:
        """How many children a split gives."""
        return 2

    @abstractmethod
    def _whole(self, space: Tensor) -> Tensor:
        """Return a set that holds every legal box, before it is shrunk."""

    @abstractmethod
    def _spans(self, sets: Tensor, space: Tensor) -> Tensor:
        """Return the (..., 4) interval lengths, relative to the largest box."""

    @abstractmethod
    def _volumes(self, sets: Tensor) -> Tensor:
        """Return the (..., 4) interval lengths, relative to the smallest box."""

    @abstractmethod
    def shrink(self, sets: Tensor, space: Tensor) -> Tensor:
        """Tighten the limits round the members that are legal in `space`."""

    @abstractmethod
    def point(self, boxes: Tensor) -> Tensor:
        """Convert (..., 4) xyxy boxes to points."""

    @abstractmethod
    def box(self, points: Tensor) -> Tensor:
        """Convert (..., 4) points to xyxy boxes."""

    @abstractmethod
    def hull(self, sets: Tensor) -> Tensor:
        """Return the smallest sets in centre, width and height that hold `sets`, for `overlap`."""

    def _middle(self, sets: Tensor) -> Tensor:
        return (sets[..., :4] + sets[..., 4:]) / 2

    def root(self, space: Tensor) -> Tensor:
        """Return the set of all legal boxes."""
        return self.shrink(self._whole(space), space)

    def middle_box(self, sets: Tensor) -> Tensor:
        """Return the xyxy box that stands for each set."""
        return self.box(self._middle(sets))

    def is_leaf(self, sets: Tensor, space: Tensor) -> Tensor:
        """Return whether each set is too small to split: |set| < epsilon in Algorithm 1."""
        return self._spans(sets, space).amax(-1) < self.leaf

    def log_size(self, sets: Tensor) -> Tensor:
        """Return log |set| (eqs. 11 and 22)."""
        return self._volumes(sets).clamp(min=_COLLAPSED).log().sum(-1)

    def contains(self, sets: Tensor, points: Tensor) -> Tensor:
        """Return whether each point is a member of its set."""
        return ((sets[..., :4] - _SLACK <= points) & (points <= sets[..., 4:] + _SLACK)).all(-1)

    def split(self, sets: Tensor, space: Tensor) -> tuple[Tensor, Tensor]:
        """Halve the longest interval, or for four branches the pair that holds it.

        Args:
            sets, space: (N, 8) and (N, 5).

        Returns:
            The (N, branches, 8) shrunk children, and (N, branches) whether each has any member.
        """
        longest = self._spans(sets, space).argmax(-1, keepdim=True)[:, None]
        axis = torch.arange(4, device=sets.device)
        child = torch.arange(self.branches, device=sets.device)[:, None]
        # `cut` says which axes are halved, and `upper` on which of them a child has the upper half.
        if self.branches == 2:
            cut = axis == longest
            upper = child == 1
        else:
            cut = axis // 2 == longest // 2
            upper = (child >> axis % 2) % 2 == 1
        middle = self._middle(sets)[:, None]
        low = torch.where(cut & upper, middle, sets[:, None, :4])
        high = torch.where(cut & ~upper, middle, sets[:, None, 4:])
        children = self.shrink(torch.cat([low, high], -1), space[:, None])
        nonempty = (children[..., :4] <= children[..., 4:] + _SLACK).all(-1)
        return children, nonempty

    def points_inside(self, boxes: Tensor, space: Tensor) -> Tensor:
        """Return `nearest_legal` for boxes that have shrunk a little.

        Otherwise a box round the whole image would lie on the first split, and be in both halves.
        """
        boxes = torch.cat([boxes[..., :2], boxes[..., 2:].lerp(boxes[..., :2], 0.003)], -1)
        return self.nearest_legal(boxes, space)

    def nearest_legal(self, boxes: Tensor, space: Tensor) -> Tensor:
        """Return legal points near xyxy `boxes`, since a true box may be too small or too thin."""
        image, min_side, min_aspect, max_aspect = space.split([2, 1, 1, 1], -1)
        centre, size = xyxy_to_cxcywh(boxes).chunk(2, -1)
        # Reach a legal aspect by growing the short side; where the image is too small for that,
        # by cutting the long one.
        size = size.clamp(min_side, image)
        width, height = size.chunk(2, -1)
        size = torch.maximum(size, torch.cat([min_aspect * height, width / max_aspect], -1))
        size = torch.minimum(size, image)
        width, height = size.chunk(2, -1)
        size = torch.minimum(size, torch.cat([max_aspect * height, width / min_aspect], -1))
        centre = centre.clamp(size / 2, image - size / 2)
        return self.point(cxcywh_to_xyxy(torch.cat([centre, size], -1)))


def _inside(low: Tensor, high: Tensor, size: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the part of the centre intervals where a box of this size stays in the image."""
    return torch.maximum(low, size / 2), torch.minimum(high, image - size / 2)


@dataclass(frozen=True)
class WidthHeight(Partition):
    """Points are centre x, centre y, width and height (section 5.3).

    Attributes:
        quadruple: Split both centre intervals, or both size intervals, at once.
        geometric: Split sizes at their geometric mean.
    """

    quadruple: bool = True
    geometric: bool = False

    @property
    def branches(self) -> int:
        return 4 if self.quadruple else 2

    def _whole(self, space: Tensor) -> Tensor:  # eq. 17
        image = space[..., :2]
        min_side = space[..., 2:3]
        return torch.cat([0 * image, min_side.expand_as(image), image, image], -1)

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
        image = space[..., :2]
        min_aspect, max_aspect = space[..., 3:].unbind(-1)
        # Beyond the paper: a centre near the edge also limits the size.
        largest = torch.minimum(largest, 2 * torch.minimum(high, image - low))
        # Eqs. 20-21: through the aspect, each side limits the other.
        min_ratio = torch.stack([min_aspect, 1 / max_aspect], -1)
        max_ratio = torch.stack([max_aspect, 1 / min_aspect], -1)
        smallest = torch.maximum(smallest, smallest.flip(-1) * min_ratio)
        largest = torch.minimum(largest, largest.flip(-1) * max_ratio)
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
    """Points are centre x, centre y, ls = log sqrt(wh) and lr = log sqrt(w/h) (section 5.1).

    Below, ls0 and lr0 are a set's lower limits, and ls1 and lr1 its upper ones.

    Attributes:
        shrinkage: Cut from each set the boxes that leave the image (section 5.2).
    """

    shrinkage: bool = True

    def _whole(self, space: Tensor) -> Tensor:
        image, min_side, min_aspect, max_aspect = space.split([2, 1, 1, 1], -1)
        max_scale = image.prod(-1, keepdim=True).sqrt()
        lower = [0 * image, min_side.log(), min_aspect.log() / 2]
        upper = [image, max_scale.log(), max_aspect.log() / 2]
        return torch.cat(lower + upper, -1)

    def _spans(self, sets: Tensor, space: Tensor) -> Tensor:
        low, _, high, largest = self.hull(sets).chunk(4, -1)
        scale = sets[..., 6:7].exp()
        if self.shrinkage:
            low, high = _inside(low, high, largest, space[..., :2])
            scale = largest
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
        lr0 = torch.maximum(lr0, ls0 - log_height)  # eq. 14
        lr1 = torch.minimum(lr1, log_width - ls0)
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
    """Return the partition that one of `SCHEMES` names."""
    if scheme.startswith("scale"):
        return ScaleAspect(leaf, shrinkage=scheme == "scale-shrink")
    return WidthHeight(leaf, quadruple=scheme == "quadruple", geometric=geometric)


def make_space(sizes: Tensor, limits: Tensor) -> Tensor:
    """Return (N, 5) spaces, with the limits widened where an image would hold no legal box.

    Args:
        sizes: (N, 2) width and height of each image.
        limits: (N, 3) smallest side of a box, and its least and greatest aspect.
    """
    min_side = torch.minimum(limits[:, :1], sizes.amin(1, keepdim=True))
    min_aspect = torch.minimum(limits[:, 1:2], sizes[:, :1] / min_side)
    max_aspect = torch.maximum(limits[:, 2:], min_side / sizes[:, 1:])
    return torch.cat([sizes, min_side, min_aspect, max_aspect], 1)


class Descent(NamedTuple):
    """The n sets on the paths from the root to some points, with their siblings.

    Attributes:
        goals: (n,) number of the point on the way to which each set was met.
        sets: (n, 8).
        leaf: (n,) whether it is a leaf.
        on_path: (n,) whether it holds the point, or else is only a sibling.
    """

    goals: Tensor
    sets: Tensor
    leaf: Tensor
    on_path: Tensor


def descend(partition: Partition, points: Tensor, spaces: Tensor) -> Descent:
    """Return the sets that a perfect ranker would score on its way to (N, 4) legal `points`."""
    goals = torch.arange(len(points), device=points.device)
    sets = partition.root(spaces)
    levels = [Descent(goals[:0], sets[:0], goals[:0].bool(), goals[:0].bool())]
    while len(goals):
        children, nonempty = partition.split(sets, spaces[goals])
        leaf = partition.is_leaf(children, spaces[goals, None])
        on_path = partition.contains(children, points[goals, None]) & nonempty
        on_path &= on_path.cumsum(1) == 1  # a point on a shared face goes to the first child
        goals = goals[:, None].expand_as(nonempty)
        level = (values[nonempty] for values in (goals, children, leaf, on_path))
        levels.append(Descent(*level))
        goals = goals[on_path & ~leaf]
        sets = children[on_path & ~leaf]
    return Descent(*map(torch.cat, zip(*levels, strict=True)))
