"""Precision and recall of a ranked list."""

from typing import Any

import numpy as np

from brgpu.errors import BrgpuError

Array = np.ndarray[Any, Any]

METRICS = ("voc07", "voc10", "coco")


def check_metric(metric: str) -> None:
    """Refuse an unknown name before any work is done."""
    if metric not in METRICS:
        raise BrgpuError(f"Unknown metric '{metric}'; choose from {', '.join(METRICS)}.")


def precision_recall(correct: Array, positives: int) -> tuple[Array, Array]:
    """Both after each entry of a ranked list of flags, with `positives` things to be found."""
    hits = np.cumsum(correct)
    return hits / np.arange(1, len(hits) + 1), hits / positives


def average_precision(correct: Array, positives: int, metric: str = "voc07") -> float:
    """AP from 0 to 1: `voc07` at 11 recall levels, `coco` at 101, and `voc10` at all of them.

    >>> average_precision(np.array([True, False, False, True]), 4, "voc10")
    0.375
    """
    check_metric(metric)
    precision, recall = precision_recall(correct, positives)
    envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
    if metric != "voc10":
        levels = np.arange(0, 1.1, 0.1) if metric == "voc07" else np.linspace(0, 1, 101)
        return float(envelope[np.searchsorted(recall, levels)].mean())
    return float(envelope[:-1] @ np.diff(recall, prepend=0))


def precision_at(correct: Array, k: int) -> float:
    """The share of correct entries among the first k."""
    return float(np.sum(correct[:k]) / k)
