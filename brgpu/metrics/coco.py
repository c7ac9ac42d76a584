"""COCO's AP: the mean over ten overlaps, at 101 levels of recall, as pycocotools gives it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from brgpu.boxes import box_ioa, box_iou
from brgpu.datasets.dataset import Dataset
from brgpu.metrics.boxes import Boxes
from brgpu.metrics.precision import Array, average_precision

_OVERLAPS = np.linspace(0.5, 0.95, 10)
_MOST = 100  # detections of one class in one image


def _verdicts(overlaps: Array, ignored: Array) -> Array:
    """Return (10, n): 1 for a box on a free object, -1 for one in an ignored object, and else 0.

    Args:
        overlaps: (n, m) overlaps of boxes, best first, with the objects of their class.
        ignored: (m,) bool.
    """
    verdicts = np.zeros((len(_OVERLAPS), len(overlaps)), np.int8)
    inside = overlaps[:, ignored].max(1, initial=0)
    verdicts[inside >= _OVERLAPS[:, None]] = -1
    overlaps = overlaps[:, ~ignored][:, ::-1]  # of equal overlaps, the last object is taken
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
        boxes = found.boxes.double()
        truth = entry.boxes.double()
        overlaps = box_iou(boxes, truth).numpy()
        if ignored.any():  # there, what counts is the share of a box that lies inside
            overlaps = np.where(ignored, box_ioa(boxes, truth).numpy(), overlaps)
        for name in set(found.labels):
            rows = order[labels[order] == name][:_MOST]
            in_class = np.array(entry.names, str) == name
            verdicts = _verdicts(overlaps[rows][:, in_class], ignored[in_class])
            parts[name].append((scores[rows], verdicts))
    result = {name: 0.0 for name in classes if counts.get(name)}
    for name in result.keys() & parts.keys():
        scores, verdicts = (np.concatenate(v, -1) for v in zip(*parts[name], strict=True))
        ranked = verdicts[:, np.argsort(-scores, kind="stable")]
        each = [average_precision(row[row >= 0] == 1, counts[name], "coco") for row in ranked]
        result[name] = float(np.mean(each))
    return result
