"""Overlaps of box sets with single boxes.

A box is (..., 4): x0, y0, x1, y1. A set is (..., 8): the lower limits of its members' centre x,
centre y, width and height, then the upper limits. Leading axes broadcast.
"""

import torch
from torch import Tensor

from brgpu.boxes import xyxy_to_cxcywh


def union_box(sets: Tensor) -> Tensor:
    """B(set): the smallest box that covers every member (section 5.3)."""
    low, _, high, largest = sets.chunk(4, -1)
    return torch.cat([low - largest / 2, high + largest / 2], -1)


def _overlaps(distance: Tensor, sizes: Tensor, true_size: Tensor) -> Tensor:
    """IoU (eq. 2) for all pairings of S widths and S heights, (S * S, ...).

    Args:
        distance, true_size: (2, ...), by axis: between the two centres, and the other box's size.
        sizes: (S, 2, ...).
    """
    shared = torch.minimum((sizes + true_size) / 2 - distance, torch.minimum(sizes, true_size))
    shared = shared.clamp_(min=0)
    both = shared[:, None, 0] * shared[None, :, 1]
    area = sizes[:, None, 0] * sizes[None, :, 1]
    return (both / (area + true_size[0] * true_size[1] - both).clamp_(min=1e-12)).flatten(0, 1)


def _by_axis(sets: Tensor, boxes: Tensor) -> tuple[Tensor, ...]:
    """Six (2, ...) tensors. With the short axis first, the arithmetic runs over long rows."""
    shape = torch.broadcast_shapes(sets.shape[:-1], boxes.shape[:-1])
    sets, boxes = (
        v.expand(*shape, -1).movedim(-1, 0).contiguous() for v in (sets, xyxy_to_cxcywh(boxes))
    )
    return *sets.chunk(4), *boxes.chunk(2)


def min_overlap(sets: Tensor, boxes: Tensor) -> Tensor:
    """minOL (eq. 3), exactly: at the farthest centre, with each size at one of its ends."""
    low, smallest, high, largest, centre, size = _by_axis(sets, boxes)
    distance = torch.maximum(centre - low, high - centre)
    return _overlaps(distance, torch.stack([smallest, largest]), size).amin(0)


def max_overlap(sets: Tensor, boxes: Tensor) -> Tensor:
    """maxOL (eq. 6), exactly.

    The best centre is the nearest, at a distance d on each axis. Overlap is monotonic in a size
    between the points where one of the box's edges is met, g - 2d and g + 2d, so the best size is
    one of those, clamped to the interval, or an end of the interval.
    """
    low, smallest, high, largest, centre, size = _by_axis(sets, boxes)
    distance = (centre.clamp(low, high) - centre).abs()
    sizes = torch.stack([size - 2 * distance, size + 2 * distance, smallest, largest])
    return _overlaps(distance, sizes.clamp(smallest, largest), size).amax(0)
