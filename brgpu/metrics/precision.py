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
    """Return the precision and the recall after each entry of a ranked list, both (n,).

    Args:
        correct: (n,) bool, whether each entry is right, best first.
        positives: The number of things to be found, whether or not they are in the list.
    """
    hits = np.cumsum(correct)
    return hits / np.arange(1, len(hits) + 1), hits / positives


def average_precision(correct: Array, positives: int, metric: str = "voc07") -> float:
    """Return the average precision (AP) of a ranked list, from 0 to 1; an empty list gives 0.

    At each level of recall, the best precision at that or any higher recall is taken.

    Args:
        correct, positives: As for `precision_recall`.
        metric: "voc07" averages over 11 levels of recall, "coco" over 101, and "voc10" over all.

    >>> average_precision(np.array([True, False, False, True]), 4, "voc10")
    0.375
    """
    check_metric(metric)
    precision, recall = precision_recall(correct, positives)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    envelope = np.append(best_from_here, 0)  # a recall that is never reached has no precision
    if metric != "voc10":
        levels = np.arange(0, 1.1, 0.1) if metric == "voc07" else np.linspace(0, 1, 101)
        return float(envelope[np.searchsorted(recall, levels)].mean())
    return float(envelope[:-1] @ np.diff(recall, prepend=0))


def precision_at(correct: Array, k: int) -> float:
    """Return the share of the first k entries that are correct. Missing ones count as wrong."""
    return float(np.sum(correct[:k]) / k)
