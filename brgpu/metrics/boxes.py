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


class Boxes(Protocol):
    """What was found in one image."""

    boxes: Tensor  #: (n, 4) xyxy
    scores: Tensor
    labels: list[str]


@dataclass
class Ranked:
    """One class's detections over a dataset, best first, less those on ignored objects."""

    scores: Array
    correct: Array
    rows: Array  #: each one's place among all images' detections, taken in order
    positives: int


def _match(found: Boxes, truth: Entry, least: float) -> Array:
    """For each detection: 1 if it is the first on an object, -1 if on an ignored one, else 0."""
    verdicts = np.zeros(len(found.labels), np.int8)
    if not len(verdicts) or not truth.names:
        return verdicts
    boxes = found.boxes.double()
    true_boxes = truth.boxes.double()
    same, crowd = np.array(found.labels)[:, None] == np.array(truth.names), np.array(truth.crowd)
    overlaps = np.where(same & ~crowd, box_iou(boxes, true_boxes).numpy(), -1)
    if crowd.any():
        inside = box_ioa(boxes, true_boxes).numpy()
        verdicts[(same & crowd & (inside >= least)).any(1)] = -1
    order = np.argsort(-found.scores.numpy(), kind="stable")
    order = order[overlaps.max(1)[order] >= least]
    objects = overlaps.argmax(1)[order]
    verdicts[order[np.unique(objects, return_index=True)[1]]] = 1
    verdicts[order[np.array(truth.ignore)[objects]]] = -1
    return verdicts


def rank_detections(
    detections: Iterable[Boxes], data: Dataset, classes: Sequence[str], *, overlap: float = 0.5
) -> dict[str, Ranked]:
    """Judge one set of detections for each image. Classes without a true box are left out."""
    data = data.spelt_as(classes)
    counts = data.counts()
    if not any(counts.get(name) for name in classes):
        raise BrgpuError(f"The dataset has no box of {', '.join(classes)}.")
    parts = [
        (found.scores.numpy(), np.array(found.labels, str), _match(found, truth, overlap))
        for found, truth in zip(detections, data.entries, strict=True)
    ]
    scores, labels, verdicts = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(-scores, kind="stable")
    order = order[verdicts[order] >= 0]
    rows = {name: order[labels[order] == name] for name in classes if counts.get(name)}
    return {name: Ranked(scores[r], verdicts[r] == 1, r, counts[name]) for name, r in rows.items()}


def class_precisions(ranked: dict[str, Ranked], metric: str) -> dict[str, float]:
    """Each class's AP, from 0 to 1."""
    return {name: average_precision(r.correct, r.positives, metric) for name, r in ranked.items()}
