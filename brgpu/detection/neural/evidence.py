"""Dense evidence: the boxes that tokens vote for, one for each cluster of votes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brgpu.boxes import box_iou, nms_mask, vote_boxes
from brgpu.detection.neural.network import DenseOutput
from brgpu.indexing import take

MIN_LOGIT = -5.3  # a probability of one in 200; weaker votes are dropped
_SAME_OBJECT = 0.55  # the IoU above which the weaker of two votes for a class is suppressed
_AVERAGED = 0.65  # the IoU above which votes are averaged into the box of one that is kept


@dataclass
class Evidence:
    """K votes in each of B images, best first.

    Attributes:
        logits: (B, K), padded with minus infinity.
        classes: (B, K) class numbers.
        boxes: (B, K, 4) xyxy, in working pixels.
        hidden: (B, K, 128) features of the dense pass at the token that voted.
    """

    logits: Tensor
    classes: Tensor
    boxes: Tensor
    hidden: Tensor


def gather_evidence(
    dense: DenseOutput, size: Tensor, most: int, least: float = MIN_LOGIT
) -> Evidence:
    """Suppress duplicates among each image's strongest votes, and average their boxes.

    Args:
        dense: The votes of a batch of images.
        size: (2,) width and height of every image, in working pixels.
        most: How many of an image's votes to consider.
        least: A vote needs a higher logit than this.
    """
    votes = dense.logits.detach().flatten(1)
    count = int((votes > least).sum(1).max())
    logits, strongest = votes.topk(max(1, min(most, count)))
    tokens = strongest // dense.logits.shape[2]
    classes = strongest % dense.logits.shape[2]
    boxes = take(dense.boxes.detach(), tokens)
    low = boxes[..., :2].clamp(0 * size, size - 1)  # each box keeps at least a pixel
    boxes = torch.cat([low, boxes[..., 2:].clamp(low + 1, size)], 2)

    overlaps = box_iou(boxes, boxes)
    overlaps *= classes[:, :, None] == classes[:, None]
    candidates = logits > least
    kept = nms_mask(overlaps > _SAME_OBJECT, candidates)
    kept_logits, rows = logits.where(kept, -torch.inf).topk(max(1, int(kept.sum(1).max())))
    voters = take(overlaps, rows) > _AVERAGED
    return Evidence(
        logits=kept_logits,
        classes=classes.gather(1, rows),
        boxes=vote_boxes(boxes, logits.where(candidates, -torch.inf), voters),
        hidden=take(dense.hidden, tokens.gather(1, rows)),
    )
