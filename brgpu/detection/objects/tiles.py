"""Overlapping tiles, in which small things are large enough to see, and their joint proposals."""

import math
from itertools import product

import torch
from torch import Tensor

from brgpu.boxes import box_area, box_iou, nms_mask, vote_boxes
from brgpu.detection.objects.proposer import Proposals
from brgpu.images.decode import Size
from brgpu.indexing import take

#: The side of a tile, in pixels. It is that of the network's input.
TILE = 224

_STRIDE = 160
_GRIDS = ((3, 2), (2, 3), (6, 1), (1, 6))  # tiles across and down
_CUT = 0.04  # a box this near a tile's inner edge may be only a part of its object
_SMALL = 0.15**2  # of the area. Tiles see such a thing better than the whole picture does,
_SMALL_PENALTY = 1.0  # so its logit there is lowered by this
_SAME_OBJECT = 0.55  # the IoU above which the weaker of two proposals is suppressed
_AVERAGED = 0.6  # the IoU above which proposals are averaged into the box of one that is kept


def tiled_size(size: Size) -> Size:
    """Return the size of the grid of six tiles that is nearest in shape to a picture."""
    sizes = [(TILE + (x - 1) * _STRIDE, TILE + (y - 1) * _STRIDE) for x, y in _GRIDS]
    return min(sizes, key=lambda grid: abs(math.log(grid[0] * size[1] / (grid[1] * size[0]))))


def tile_corners(size: Size) -> list[tuple[int, int]]:
    """Return the left and top of each tile in a picture of `tiled_size`, in pixels."""
    lefts, tops = (range(0, side - TILE + 1, _STRIDE) for side in size)
    return list(product(lefts, tops))


def to_picture(boxes: Tensor, windows: Tensor) -> Tensor:
    """Convert (..., 4) boxes from shares of their `windows` to shares of the picture."""
    low, high = windows.chunk(2, -1)
    return low.tile(2) + boxes * (high - low).tile(2)


def to_window(boxes: Tensor, windows: Tensor) -> Tensor:
    """The inverse of `to_picture`. The boxes are clipped to their windows."""
    low, high = windows.chunk(2, -1)
    return ((boxes - low.tile(2)) / (high - low).tile(2)).clamp(0, 1)


def _uncut(tile: Proposals, window: Tensor) -> Proposals:
    """Move a tile's proposals into the picture, and drop those that its edges cut."""
    is_inner_edge = torch.cat([window[:2] > 0, window[2:] < 1])
    to_edges = torch.cat([tile.boxes[..., :2], 1 - tile.boxes[..., 2:]], 2)
    cut = ((to_edges < _CUT) & is_inner_edge).any(2)
    return Proposals(to_picture(tile.boxes, window), tile.logits.masked_fill(cut, -math.inf))


def merge(whole: Proposals, tiles: list[Proposals], windows: Tensor, count: int) -> Proposals:
    """Return the best `count` distinct proposals of whole pictures and of their tiles.

    Args:
        whole, tiles: Each in the coordinates of what it was made from.
        windows: (tiles, 4) xyxy of the tiles, as shares of the picture.
        count: No more than all of those together.
    """
    penalised = whole.logits - _SMALL_PENALTY * (box_area(whole.boxes) < _SMALL)
    parts = [Proposals(whole.boxes, penalised), *map(_uncut, tiles, windows)]
    logits, order = torch.cat([part.logits for part in parts], 1).sort(1, descending=True)
    boxes = take(torch.cat([part.boxes for part in parts], 1), order)
    overlaps = box_iou(boxes, boxes)
    kept = nms_mask(overlaps > _SAME_OBJECT, logits.isfinite())
    kept_logits, places = logits.where(kept, -math.inf).topk(count)
    averaged = vote_boxes(boxes, logits, take(overlaps, places) > _AVERAGED)
    return Proposals(averaged.clamp(0, 1), kept_logits)
