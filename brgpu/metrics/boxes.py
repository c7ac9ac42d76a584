"""Scoring detections against a dataset, as the VOC devkit does."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from brgpu.boxes import box_ioa, box_iou
from brgpu.datasets.dataset import Dataset
from brgpu.datasets.entry import Entry
from brgpu.errors import BrgpuError
from brgpu.metrics.precision import Array, average_precision

#: What a detection counts as. One on an object that is to be ignored is neither true nor false.
TRUE_POSITIVE = 1
FALSE_POSITIVE = 0
IGNORED = -1


class Boxes(Protocol):
    """What was found in one image.

    Attributes:
        boxes: (n, 4) xyxy in upright pixels, on the CPU.
        scores: (n,), on the CPU; higher is surer.
        labels: The n class names.
    """

    boxes: Tensor
    scores: Tensor
    labels: list[str]


@dataclass
class Ranked:
    """One class's n detections over a dataset, without those on ignored objects.

    They are in order of falling score, and equal scores are in the order of the images.

    Attributes:
        scores: (n,) float32.
        correct: (n,) bool, whether each is a true positive.
        rows: (n,) int64, each one's place when all images' detections are joined in order.
        positives: The number of objects to be found.
    """

    scores: Array
    correct: Array
    rows: Array
    positives: int


def best_first(scores: Array) -> Array:
    """Return the indices that sort scores downwards, with ties in their given order."""
    return np.argsort(-scores, kind="stable")


def _outcomes(found: Boxes, truth: Entry, min_overlap: float) -> Array:
    """Return what each of one image's detections counts as, (n,) int8.

    A detection belongs to the object of its class that it overlaps most. Only the best-scoring
    detection of an object is a true positive.
    """
    outcomes = np.full(len(found.labels), FALSE_POSITIVE, np.int8)
    if not len(outcomes) or not truth.names:
        return outcomes
    boxes = found.boxes.double()
    true_boxes = truth.boxes.double()
    same_class = np.array(found.labels)[:, None] == np.array(truth.names)
    crowd = np.array(truth.crowd)
    overlaps = np.where(same_class & ~crowd, box_iou(boxes, true_boxes).numpy(), -1)
    if crowd.any():
        inside = box_ioa(boxes, true_boxes).numpy() >= min_overlap
        outcomes[(same_class & crowd & inside).any(1)] = IGNORED
    order = best_first(found.scores.numpy())
    matched = order[overlaps.max(1)[order] >= min_overlap]
    objects = overlaps.argmax(1)[matched]
    _, first_on_object = np.unique(objects, return_index=True)
    outcomes[matched[first_on_object]] = TRUE_POSITIVE
    outcomes[matched[np.array(truth.ignore)[objects]]] = IGNORED
    return outcomes


def rank_detections(
    detections: Iterable[Boxes], data: Dataset, classes: Sequence[str], *, overlap: float = 0.5
) -> dict[str, Ranked]:
    """Match detections to a dataset's objects, and rank those of each class.

    Args:
        detections: What was found in each image of `data`, in order.
        data: The true boxes.
        classes: The classes to score, as the detections spell them.
        overlap: The least intersection over union of a true positive.

    Returns:
        The ranking of each of `classes` that has a true box.
    """
    data = data.spelt_as(classes)
    counts = data.counts()
    scored = [name for name in classes if counts.get(name)]
    if not scored:
        raise BrgpuError(f"The dataset has no box of {', '.join(classes)}.")
    detections = list(detections)
    pairs = zip(detections, data.entries, strict=True)
    outcomes = np.concatenate([_outcomes(found, truth, overlap) for found, truth in pairs])
    scores = np.concatenate([found.scores.numpy() for found in detections])
    labels = np.array([label for found in detections for label in found.labels], str)
    order = best_first(scores)
    order = order[outcomes[order] != IGNORED]
    ranked = {}
    for name in scored:
        rows = order[labels[order] == name]
        ranked[name] = Ranked(scores[rows], outcomes[rows] == TRUE_POSITIVE, rows, counts[name])
    return ranked


def class_precisions(ranked: dict[str, Ranked], metric: str) -> dict[str, float]:
    """Return each class's average precision, from 0 to 1, by one of `METRICS`."""
    return {name: average_precision(r.correct, r.positives, metric) for name, r in ranked.items()}
