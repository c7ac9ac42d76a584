"""From the leaves of a search to each image's boxes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from brgpu.detection.results import Detections
from brgpu.detection.search import Leaves, SearchProblem
from brgpu.detection.settings import SearchSettings
from brgpu.images.decode import Size
from brgpu.metrics.boxes import iou


def nms(boxes: Tensor, labels: Tensor, overlap: float) -> Tensor:
    """Greedy suppression within each class: (n, 4) boxes, best first -> (n,) whether each stays.

    torchvision has it too, but importing that would add a second to every `brgpu detect`.
    """
    clash = (iou(boxes.numpy(), boxes.numpy()) > overlap) & (labels[:, None] == labels).numpy()
    keep = torch.ones(len(boxes), dtype=torch.bool)
    flags = keep.numpy()
    for i in (clash.sum(1) > 1).nonzero()[0]:
        if flags[i]:
            flags[i + 1 :] &= ~clash[i, i + 1 :]
    return keep


def collect_detections(
    problem: SearchProblem,
    leaves: Leaves,
    sizes: Sequence[Size],
    names: Sequence[str],
    settings: SearchSettings,
) -> list[Detections]:
    """The detections in images of these original `sizes`, for classes of these `names`."""
    images = problem.images[leaves.lanes]
    classes, boxes = problem.name(leaves)
    calls = leaves.calls.view(len(sizes), -1).sum(1).tolist()
    unfinished = leaves.unfinished.view(len(sizes), -1).amax(1).tolist()
    scale = torch.tensor(sizes, device=boxes.device)[images].tile(2)
    boxes = (boxes / problem.spaces[leaves.lanes, :2].tile(2)).clamp(0, 1) * scale
    order = leaves.scores.argsort(descending=True, stable=True)
    order = order[images[order].argsort(stable=True)]
    counts = torch.bincount(images, minlength=len(sizes)).tolist()
    columns = (
        v[order].cpu().split(counts) for v in (boxes, leaves.scores, classes, leaves.found_after)
    )
    found = []
    for i, (box, score, label, after) in enumerate(zip(*columns, strict=True)):
        # Single boxes overlap more than their sets need to, so they are suppressed once more.
        score = score.where(nms(box, label, settings.overlap), score - settings.penalty)
        keep = score.argsort(descending=True, stable=True)[: int(score.isfinite().sum())]
        labels = [names[number] for number in label[keep].tolist()]
        detections = Detections(
            box[keep],
            score[keep],
            labels,
            calls[i],
            after[keep],
            size=sizes[i],
            unfinished=unfinished[i],
        )
        found.append(detections)
    return found
