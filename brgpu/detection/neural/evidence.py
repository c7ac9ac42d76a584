"""Dense evidence: the boxes that tokens vote for, one for each cluster of votes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brgpu.boxes import box_iou, nms_mask
from brgpu.detection.neural.network import Dense

FAINTEST = -5.3  #: the logit of one in 200; weaker votes are dropped
_SAME, _AGREE = 0.55, 0.65  # IoU: votes for one object, and those that are averaged for its box


@dataclass
class Evidence:
    """K votes in each of B images, best first, padded with logits of minus infinity."""

    logits: Tensor  #: (B, K)
    classes: Tensor  #: (B, K)
    boxes: Tensor  #: (B, K, 4) xyxy, in working pixels
    hidden: Tensor  #: (B, K, 128): the dense pass's state at the token that voted


def _take(values: Tensor, rows: Tensor) -> Tensor:
    return values[torch.arange(len(rows), device=rows.device)[:, None], rows]


def gather_evidence(dense: Dense, size: Tensor, most: int) -> Evidence:
    """Cluster the `most` strongest votes in each image. All are of one (2,) `size`."""
    votes = dense.logits.detach().flatten(1)
    count = int((votes > FAINTEST).sum(1).max())
    logits, which = votes.topk(max(1, min(most, count)))
    tokens, classes = which // dense.logits.shape[2], which % dense.logits.shape[2]
    boxes = _take(dense.boxes.detach(), tokens)
    low = boxes[..., :2].clamp(0 * size, size - 1)
    boxes = torch.cat([low, boxes[..., 2:].clamp(low + 1, size)], 2)
    overlaps = box_iou(boxes, boxes)
    overlaps *= classes[:, :, None] == classes[:, None]
    real = logits > FAINTEST
    standing = nms_mask(overlaps > _SAME, real)
    logits, rows = logits.where(standing, -torch.inf).topk(max(1, int(standing.sum(1).max())))
    say = votes.gather(1, which).sigmoid().square() * real + 1e-12
    weights = (_take(overlaps, rows) > _AGREE) * say[:, None]
    return Evidence(
        logits,
        classes.gather(1, rows),
        weights @ boxes / weights.sum(2, keepdim=True),
        _take(dense.hidden, tokens.gather(1, rows)),
    )
