"""Scores as probabilities, and the threshold that balances misses and false alarms."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.metrics.boxes import Ranked

_PRIOR = 4  # the weight of the pull towards uncalibrated scores, which counts where there are few
_MIN_SLOPE = 0.25  # calibration must keep the order of detections


def _platt_scaling(scores: Tensor, correct: Tensor) -> Tensor:
    """Return the slope and shift of a logistic regression of `correct` on the scores' logits."""
    x = F.pad(scores.logit(1e-6)[:, None], (0, 1), value=1)
    identity = scores.new_tensor([1, 0])
    line = identity.clone()
    curvature = x.T @ x / 4 + _PRIOR * torch.eye(2)  # it bounds the Hessian, so every step descends
    for _ in range(500):
        gradient = x.T @ ((x @ line).sigmoid() - correct) + _PRIOR * (line - identity)
        line -= torch.linalg.solve(curvature, gradient)
    line[0] = line[0].clamp(min=_MIN_SLOPE)
    return line.float()


def _best_f1(scores: Tensor, correct: Tensor, objects: int) -> float:
    """Return the best F1 at any threshold, or 0 if there are no detections."""
    hits = correct[scores.argsort(descending=True)].cumsum(0)
    f1 = 2 * hits / (torch.arange(1, len(hits) + 1) + objects)
    return float(F.pad(f1, (0, 1)).max())


def calibrate(ranked: Iterable[Ranked]) -> tuple[Tensor, float]:
    """Fit a calibration to each class's detections on held-out images.

    Returns:
        The (2,) slope a and shift b that make sigmoid(a logit + b) a probability, and the
        threshold on that probability that gives the best F1.
    """
    ranked = list(ranked)
    scores = torch.from_numpy(np.concatenate([part.scores for part in ranked])).double()
    correct = torch.from_numpy(np.concatenate([part.correct for part in ranked])).double()
    objects = sum(part.positives for part in ranked)
    # For calibrated scores the best threshold is half the best F1, which is steadier to estimate.
    threshold = max(0.2, _best_f1(scores, correct, objects) / 2)
    return _platt_scaling(scores, correct), round(threshold, 2)
