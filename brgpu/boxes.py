"""Box formats, intersection over union (IoU), and non-maximum suppression (NMS).

A box is four numbers on a tensor's last axis. Unless a function says otherwise they are xyxy:
x0, y0, x1, y1, with x0 <= x1 and y0 <= y1. Coordinates are continuous, so a box's width is x1 - x0.

The names and results are those of `torchvision.ops`, which takes a second to import.
"""

import torch
from torch import Tensor

_LEAST_AREA = 1e-9  # as a divisor, so that empty boxes overlap by 0 and not by NaN
_NMS_BLOCK = 256  # boxes that are compared with each other at once


def xyxy_to_cxcywh(boxes: Tensor) -> Tensor:
    """Convert (..., 4) corners to centre x, centre y, width and height."""
    low, high = boxes.chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low], -1)


def cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    """Convert (..., 4) centre x, centre y, width and height to corners."""
    centre, size = boxes.chunk(2, -1)
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def box_area(boxes: Tensor) -> Tensor:
    """Return the (...) areas of (..., 4) boxes."""
    x0, y0, x1, y1 = boxes.unbind(-1)
    return (x1 - x0) * (y1 - y0)


def clip_boxes(boxes: Tensor, size: Tensor) -> Tensor:
    """Clip (..., 4) boxes to images of this (..., 2) `size`, which is width and then height."""
    limit = size.tile(2)
    return boxes.clamp(torch.zeros_like(limit), limit)


def _coordinates_first(boxes: Tensor) -> tuple[Tensor, ...]:
    """Return x0, y0, x1 and y1, each contiguous, so that arithmetic on them is vectorised."""
    return boxes.movedim(-1, 0).contiguous().unbind()


def _areas(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the areas of the intersections, of `a` and of `b`."""
    ax0, ay0, ax1, ay1 = _coordinates_first(a)
    bx0, by0, bx1, by1 = _coordinates_first(b)
    width = (torch.minimum(ax1, bx1) - torch.maximum(ax0, bx0)).clamp(min=0)
    height = (torch.minimum(ay1, by1) - torch.maximum(ay0, by0)).clamp(min=0)
    return width * height, (ax1 - ax0) * (ay1 - ay0), (bx1 - bx0) * (by1 - by0)


def paired_box_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU of each box of `a` with the box at the same place in `b`.

    Args:
        a, b: (..., 4) boxes, whose leading axes broadcast.

    Returns:
        (...) values from 0 to 1, with gradients. Two empty boxes give 0.
    """
    intersection, area_a, area_b = _areas(a, b)
    return intersection / (area_a + area_b - intersection).clamp(min=_LEAST_AREA)


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU of every box of `a` with every box of `b`.

    Args:
        a, b: (..., N, 4) and (..., M, 4) boxes.

    Returns:
        (..., N, M) values from 0 to 1. Two empty boxes give 0, where torchvision gives NaN.

    >>> import torch
    >>> box_iou(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[0.0, 0, 2, 1], [2, 0, 3, 2]]))
    tensor([[0.5000, 0.0000]])
    """
    return paired_box_iou(a[..., :, None, :], b[..., None, :, :])


def box_ioa(a: Tensor, b: Tensor) -> Tensor:
    """Return intersection over area: the share of each box of `a` that lies in each box of `b`.

    Args:
        a, b: (..., N, 4) and (..., M, 4) boxes.

    Returns:
        (..., N, M) values from 0 to 1. An empty box of `a` gives 0.
    """
    intersection, area_a, _ = _areas(a[..., :, None, :], b[..., None, :, :])
    return intersection / area_a.clamp(min=_LEAST_AREA)


def nms_mask(conflicts: Tensor, candidates: Tensor) -> Tensor:
    """Do greedy suppression in any number of images at once, for boxes sorted best first.

    A candidate is kept unless it conflicts with a better one that is kept. That rule is applied to
    all boxes at once until nothing changes, which takes as many passes as the longest chain of
    conflicts has links, and gives what a loop over the boxes would.

    Args:
        conflicts: (..., N, N) bool: whether two boxes overlap too much for both to be kept.
        candidates: (..., N) bool, false for padding.

    Returns:
        (..., N) bool: whether each box is kept.
    """
    suppresses = conflicts.triu(1).float()
    kept = candidates
    while True:
        suppressors = (kept[..., None, :].float() @ suppresses)[..., 0, :]
        survivors = candidates & (suppressors == 0)
        if torch.equal(survivors, kept):
            return kept
        kept = survivors


def vote_boxes(boxes: Tensor, logits: Tensor, voters: Tensor) -> Tensor:
    """Average boxes, each weighted by the square of its probability (box voting).

    Args:
        boxes, logits: (B, N, 4) and (B, N). A logit of minus infinity has next to no say.
        voters: (B, K, N) bool, which boxes go into each of K results.

    Returns:
        (B, K, 4). A result without voters is zero.
    """
    weights = voters * (logits.sigmoid().square() + 1e-12)[:, None]
    return weights @ boxes / weights.sum(2, keepdim=True).clamp(min=1e-30)


def nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, groups: Tensor | None = None
) -> Tensor:
    """Drop each box whose IoU with a better box that is kept is above `iou_threshold`.

    Of boxes with equal scores, the earlier counts as the better. Memory grows only linearly with N.

    Args:
        boxes: (N, 4).
        scores: (N,).
        iou_threshold: Boxes that overlap by exactly this much are both kept.
        groups: (N,) integers, such as classes. If given, a box suppresses only those of its own
            group, as in torchvision's `batched_nms`.

    Returns:
        The int64 indices of the boxes kept, best first.

    >>> import torch
    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
    >>> nms(boxes, torch.tensor([0.5, 0.9, 0.7]), 0.5).tolist()
    [1, 2]
    """
    by_score = scores.argsort(descending=True, stable=True)
    if not len(by_score):
        return by_score
    labels = torch.zeros_like(by_score) if groups is None else groups

    def conflicts(rows: Tensor, columns: Tensor) -> Tensor:
        overlapping = box_iou(boxes[rows], boxes[columns]) > iou_threshold
        return overlapping & (labels[rows, None] == labels[columns])

    kept = torch.zeros_like(by_score, dtype=torch.bool)
    earlier = by_score[:0]  # the boxes kept so far in the group that the last block ended in
    by_group = by_score[labels[by_score].argsort(stable=True)]
    for block in by_group.split(_NMS_BLOCK):
        last_group = labels[block[-1]]
        if len(earlier):
            block = block[~conflicts(earlier, block).any(0)]
        block = block[nms_mask(conflicts(block, block), torch.ones_like(block, dtype=torch.bool))]
        kept[block] = True
        earlier = torch.cat([earlier, block])
        earlier = earlier[labels[earlier] == last_group]
    return by_score[kept[by_score]]
