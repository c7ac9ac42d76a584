"""Scores as probabilities, and the threshold that balances misses and false alarms."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.metrics.boxes import Ranked


def calibrate(ranked: Iterable[Ranked]) -> tuple[Tensor, float]:
    """From detections on held-out images: Platt's slope and shift, and the threshold of best F1."""
    ranked = list(ranked)
    scores, correct = (
        torch.from_numpy(np.concatenate([getattr(r, name) for r in ranked])).double()
        for name in ("scores", "correct")
    )
    x, plain = F.pad(scores.logit(1e-6)[:, None], (0, 1), value=1), scores.new_tensor([1, 0])
    line = plain.clone()
    curvature = x.T @ x / 4 + 4 * torch.eye(2)  # a bound on the true one, so every step descends
    for _ in range(500):  # logistic regression, held near the plain scores where there are few
        slope = x.T @ ((x @ line).sigmoid() - correct) + 4 * (line - plain)
        line -= torch.linalg.solve(curvature, slope)
    line[0] = line[0].clamp(min=0.25)  # the order of detections must stay
    hits = correct[scores.argsort(descending=True)].cumsum(0)
    f1 = 2 * hits / (torch.arange(1, len(hits) + 1) + sum(r.positives for r in ranked))
    # For calibrated scores the best threshold is half the best F1, which is steadier to estimate.
    return line.float(), round(max(0.2, float(F.pad(f1, (0, 1)).max()) / 2), 2)
