"""The least and the greatest IoU of a box with any member of a set of boxes.

A box is (..., 4) xyxy. A set is (..., 8): the lower limits of its members' centre x, centre y,
width and height, then the upper limits. The leading axes of sets and boxes broadcast.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.boxes import xyxy_to_cxcywh


class _Pairs(NamedTuple):
    """Sets, each with the box that it is compared with. Each field is (2, ...), x before y.

    With that short axis first, the arithmetic runs over long rows.

    Attributes:
        low, high: The limits of the members' centres.
        smallest, largest: The limits of their sizes.
        centre, size: The box.
    """

    low: Tensor
    smallest: Tensor
    high: Tensor
    largest: Tensor
    centre: Tensor
    size: Tensor


def _pair_up(sets: Tensor, boxes: Tensor) -> _Pairs:
    shape = torch.broadcast_shapes(sets.shape[:-1], boxes.shape[:-1])
    sets = sets.expand(*shape, -1).movedim(-1, 0).contiguous()
    boxes = xyxy_to_cxcywh(boxes).expand(*shape, -1).movedim(-1, 0).contiguous()
    return _Pairs(*sets.chunk(4), *boxes.chunk(2))


def _overlaps(distance: Tensor, sizes: Tensor, box_size: Tensor) -> Tensor:
    """Return the IoU (eq. 2) of a box with members of every pairing of S widths and S heights.

    Args:
        distance: (2, ...) distance between the members' centre and the box's, along each axis.
        sizes: (S, 2, ...) widths and heights of the members.
        box_size: (2, ...).

    Returns:
        (S * S, ...).
    """
    shared = torch.minimum((sizes + box_size) / 2 - distance, torch.minimum(sizes, box_size))
    shared = shared.clamp_(min=0)
    intersection = shared[:, None, 0] * shared[None, :, 1]
    area = sizes[:, None, 0] * sizes[None, :, 1]
    union = area + box_size[0] * box_size[1] - intersection
    return (intersection / union.clamp_(min=1e-12)).flatten(0, 1)


def union_box(sets: Tensor) -> Tensor:
    """Return B(set) of section 5.3: the smallest box that covers every member."""
    low, _, high, largest = sets.chunk(4, -1)
    return torch.cat([low - largest / 2, high + largest / 2], -1)


def min_overlap(sets: Tensor, boxes: Tensor) -> Tensor:
    """Return minOL (eq. 3): the least IoU of any member of each set with its box, exactly.

    The worst member has the farthest centre, and each of its sizes is at an end of its interval.
    """
    pairs = _pair_up(sets, boxes)
    distance = torch.maximum(pairs.centre - pairs.low, pairs.high - pairs.centre)
    return _overlaps(distance, torch.stack([pairs.smallest, pairs.largest]), pairs.size).amin(0)


def max_overlap(sets: Tensor, boxes: Tensor) -> Tensor:
    """Return maxOL (eq. 6): the greatest IoU of any member of each set with its box, exactly.

    The best centre is the nearest, at a distance d along an axis on which the box has size g.
    A member meets an edge of the box at the sizes g - 2d and g + 2d, and between those points IoU
    is monotonic. So the best size is one of them, clamped to the interval, or an end of it.
    """
    pairs = _pair_up(sets, boxes)
    distance = (pairs.centre.clamp(pairs.low, pairs.high) - pairs.centre).abs()
    meeting_an_edge = [pairs.size - 2 * distance, pairs.size + 2 * distance]
    sizes = torch.stack([*meeting_an_edge, pairs.smallest, pairs.largest])
    return _overlaps(distance, sizes.clamp(pairs.smallest, pairs.largest), pairs.size).amax(0)
