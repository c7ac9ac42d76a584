"""COCO's AP: the mean over ten overlaps, at 101 levels of recall, as pycocotools gives it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from brgpu.datasets.dataset import Dataset
from brgpu.metrics.boxes import Boxes, iou
from brgpu.metrics.precision import Array, average_precision

_OVERLAPS = np.linspace(0.5, 0.95, 10)
_MOST = 100  # detections of one class in one image


def _verdicts(boxes: Array, truth: Array, ignored: Array) -> Array:
    """(overlaps, n) for sorted boxes: 1 on a free object, -1 in an ignored one, and else 0."""
    verdicts = np.zeros((len(_OVERLAPS), len(boxes)), np.int8)
    inside = iou(boxes, truth[ignored], own=True).max(1, initial=0)
    verdicts[inside >= _OVERLAPS[:, None]] = -1
    overlaps = iou(boxes, truth[~ignored][::-1])  # of equal overlaps, the last object is taken
    free = np.ones((len(_OVERLAPS), overlaps.shape[1]), bool)
    for i in (overlaps.max(1, initial=0) >= _OVERLAPS[0]).nonzero()[0]:
        open_to = overlaps[i] * free
        hit = open_to.max(1) >= _OVERLAPS
        verdicts[hit, i], free[hit, open_to.argmax(1)[hit]] = 1, False
    return verdicts


def coco_precisions(
    detections: Iterable[Boxes], data: Dataset, classes: Sequence[str]
) -> dict[str, float]:
    """Each class's AP. Classes without a true box are left out."""
    data = data.spelt_as(classes)
    counts = data.counts()
    parts = defaultdict(list)
    for found, entry in zip(detections, data.entries, strict=True):
        scores, labels = found.scores.numpy(), np.array(found.labels, str)
        order, ignored = np.argsort(-scores, kind="stable"), np.array(entry.ignore, bool)
        boxes, truth = found.boxes.double().numpy(), entry.boxes.double().numpy()
        for name in set(found.labels):
            rows, own = order[labels[order] == name][:_MOST], np.array(entry.names, str) == name
            parts[name].append((scores[rows], _verdicts(boxes[rows], truth[own], ignored[own])))
    result = {name: 0.0 for name in classes if counts.get(name)}
    for name in result.keys() & parts.keys():
        scores, verdicts = (np.concatenate(v, -1) for v in zip(*parts[name], strict=True))
        ranked = verdicts[:, np.argsort(-scores, kind="stable")]
        each = [average_precision(row[row >= 0] == 1, counts[name], "coco") for row in ranked]
        result[name] = float(np.mean(each))
    return result
