"""Stochastic gradient descent on the hinge loss, for several independent SVMs at once.

Each step depends on the last, so it runs on the CPU for every device, one SVM to a core.
"""

from typing import Any

import numba
import numpy as np
from torch import Tensor

from brgpu.kernels.runtime import cpu_kernel


@cpu_kernel
def _descend(x: Any, signs: Any, pulls: Any, visits: Any, delay: float, weights: Any) -> None:
    dim = x.shape[1]
    for run in numba.prange(len(visits)):
        # With a rate of 1/t, w is the sum of all pulls so far over t: no step rescales it.
        total = weights[run] * np.float32(delay)
        for step in range(visits.shape[1]):
            i = visits[run, step]
            score = total[dim]
            for d in range(dim):
                score += total[d] * x[i, d]
            if signs[i] * score < delay + step:
                pull = signs[i] * pulls[i]
                for d in range(dim):
                    total[d] += pull * x[i, d]
                total[dim] += pull
        weights[run] = total / np.float32(delay + visits.shape[1])


def sgd(
    x: Tensor, signs: Tensor, pulls: Tensor, visits: Tensor, start: Tensor, delay: float
) -> Tensor:
    """Minimise |w|^2 / 2 + mean_i pulls_i hinge(signs_i <w, (x_i, 1)>), at rate 1 / (delay + t).

    Args:
        x, signs, pulls: (n, D), and twice (n,), float32.
        visits: (runs, steps) int64: the example of each step.
        start: (runs, D + 1) weights; the last is the bias.
    """
    weights = start.to("cpu", copy=True)
    _descend(x.cpu().contiguous(), signs.cpu(), pulls.cpu(), visits.cpu(), delay, weights)
    return weights.to(x.device)
