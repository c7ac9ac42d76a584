"""COCO's AP: the mean over ten overlaps, at 101 levels of recall, as pycocotools gives it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from brgpu.boxes import box_ioa, box_iou
from brgpu.datasets.dataset import Dataset
from brgpu.datasets.entry import Entry
from brgpu.metrics.boxes import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE, Boxes, best_first
from brgpu.metrics.precision import Array, average_precision

_THRESHOLDS = np.linspace(0.5, 0.95, 10)  # of the intersection over union
_MAX_DETECTIONS = 100  # of one class in one image


class _Matches(NamedTuple):
    """The n detections of one class in one image, best first."""

    name: str
    scores: Array  #: (n,)
    outcomes: Array  #: (10, n), what each counts as at each threshold


def _outcomes(overlaps: Array, ignored: Array) -> Array:
    """Match greedily at all thresholds at once: each box takes the best object that is still free.

    Args:
        overlaps: (n, m) overlaps of boxes, best first, with the objects of their class.
        ignored: (m,) bool. A box that takes no object is ignored if it lies in one of these.

    Returns:
        (10, n) int8, what each box counts as at each threshold.
    """
    outcomes = np.full((len(_THRESHOLDS), len(overlaps)), FALSE_POSITIVE, np.int8)
    inside = overlaps[:, ignored].max(1, initial=0)
    outcomes[inside >= _THRESHOLDS[:, None]] = IGNORED
    overlaps = overlaps[:, ~ignored][:, ::-1]  # of equal overlaps, the last object is taken
    free = np.ones((len(_THRESHOLDS), overlaps.shape[1]), bool)
    for box in (overlaps.max(1, initial=0) >= _THRESHOLDS[0]).nonzero()[0]:
        free_overlaps = overlaps[box] * free
        matched = free_overlaps.max(1) >= _THRESHOLDS
        outcomes[matched, box] = TRUE_POSITIVE
        free[matched, free_overlaps.argmax(1)[matched]] = False
    return outcomes


def _match_image(found: Boxes, truth: Entry) -> Iterator[_Matches]:
    """Yield the matches of each class that was detected in an image."""
    scores = found.scores.numpy()
    labels = np.array(found.labels, str)
    order = best_first(scores)
    ignored = np.array(truth.ignore, bool)
    boxes = found.boxes.double()
    true_boxes = truth.boxes.double()
    overlaps = box_iou(boxes, true_boxes).numpy()
    if ignored.any():  # there, what counts is the share of a box that lies inside
        overlaps = np.where(ignored, box_ioa(boxes, true_boxes).numpy(), overlaps)
    for name in set(found.labels):
        rows = order[labels[order] == name][:_MAX_DETECTIONS]
        in_class = np.array(truth.names, str) == name
        outcomes = _outcomes(overlaps[rows][:, in_class], ignored[in_class])
        yield _Matches(name, scores[rows], outcomes)


def _class_precision(images: list[_Matches], positives: int) -> float:
    """Return one class's average precision, as the mean over the thresholds."""
    if not images:
        return 0.0
    scores = np.concatenate([image.scores for image in images])
    outcomes = np.concatenate([image.outcomes for image in images], 1)
    correct = (row[row != IGNORED] == TRUE_POSITIVE for row in outcomes[:, best_first(scores)])
    return float(np.mean([average_precision(flags, positives, "coco") for flags in correct]))


def coco_precisions(
    detections: Iterable[Boxes], data: Dataset, classes: Sequence[str]
) -> dict[str, float]:
    """Score detections as COCO does.

    Args:
        detections: What was found in each image of `data`, in order.
        data: The true boxes.
        classes: The classes to score, as the detections spell them.

    Returns:
        The average precision, from 0 to 1, of each of `classes` that has a true box.
    """
    data = data.spelt_as(classes)
    counts = data.counts()
    by_class = defaultdict(list)
    for found, truth in zip(detections, data.entries, strict=True):
        for matches in _match_image(found, truth):
            by_class[matches.name].append(matches)
    scored = (name for name in classes if counts.get(name))
    return {name: _class_precision(by_class[name], counts[name]) for name in scored}
