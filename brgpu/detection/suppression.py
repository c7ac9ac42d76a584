"""From the leaves of a search to each image's boxes."""

from collections.abc import Sequence

import torch

from brgpu.boxes import nms
from brgpu.detection.results import Detections
from brgpu.detection.search import Leaves, SearchProblem
from brgpu.detection.settings import SearchSettings
from brgpu.images.decode import Size


def collect_detections(
    problem: SearchProblem,
    leaves: Leaves,
    sizes: Sequence[Size],
    names: Sequence[str],
    settings: SearchSettings,
) -> list[Detections]:
    """Turn the leaves of a search into detections, best first.

    Args:
        problem, leaves: What was searched, and what was found.
        sizes: Each image's original width and height, to which the boxes are scaled.
        names: The names of the classes.
        settings: They say which boxes are suppressed, and what that takes from their scores.
    """
    images = problem.images[leaves.lanes]
    classes, boxes = problem.decode(leaves)
    working_size = problem.spaces[leaves.lanes, :2]
    original_size = torch.tensor(sizes, device=boxes.device)[images]
    boxes = (boxes / working_size.tile(2)).clamp(0, 1) * original_size.tile(2)
    images, classes, boxes, scores, found_after = (
        values.cpu() for values in (images, classes, boxes, leaves.scores, leaves.found_after)
    )

    # Single boxes overlap more than their sets need to, so they are suppressed once more.
    kept = nms(boxes, scores, settings.overlap, groups=images * len(names) + classes)
    penalised = scores - settings.penalty
    penalised[kept] = scores[kept]

    order = scores.argsort(descending=True, stable=True)  # this decides ties after the penalty
    order = order[penalised[order].argsort(descending=True, stable=True)]
    order = order[penalised[order].isfinite()]
    calls = leaves.calls.view(len(sizes), -1).sum(1).tolist()
    unfinished = leaves.unfinished.view(len(sizes), -1).amax(1).tolist()
    found = []
    for image, size in enumerate(sizes):
        rows = order[images[order] == image]
        labels = [names[number] for number in classes[rows].tolist()]
        detections = Detections(
            boxes[rows],
            penalised[rows],
            labels,
            calls[image],
            found_after[rows],
            size=size,
            unfinished=unfinished[image],
        )
        found.append(detections)
    return found
