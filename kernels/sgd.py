"""Stochastic gradient descent on the hinge loss, for several independent SVMs at once.

Each step depends on the last, so it runs on the CPU for every device, one SVM to a core.
"""

import numba
import numpy as np
from torch import Tensor

from brgpu.kernels.runtime import Array, cpu_kernel


@cpu_kernel
def _descend(
    x: Array, signs: Array, costs: Array, visits: Array, delay: float, weights: Array
) -> None:
    dim = x.shape[1]
    for run in numba.prange(len(visits)):
        # With a rate of 1/t, w is the sum of all updates so far over t: no step rescales it.
        total = weights[run] * np.float32(delay)
        for step in range(visits.shape[1]):
            i = visits[run, step]
            score = total[dim]
            for d in range(dim):
                score += total[d] * x[i, d]
            if signs[i] * score < delay + step:
                update = signs[i] * costs[i]
                for d in range(dim):
                    total[d] += update * x[i, d]
                total[dim] += update
        weights[run] = total / np.float32(delay + visits.shape[1])


def sgd(
    x: Tensor, signs: Tensor, costs: Tensor, visits: Tensor, start: Tensor, delay: float
) -> Tensor:
    """Minimise |w|^2 / 2 + mean_i costs_i hinge(signs_i <w, (x_i, 1)>), at rate 1 / (delay + t).

    Args:
        x: (n, D) float32 examples.
        signs, costs: (n,) float32: each example's label, +1 or -1, and the weight of its loss.
        visits: (runs, steps) int64: the example of each step.
        start: (runs, D + 1) weights; the last is the bias.
        delay: How many steps `start` counts for.

    Returns:
        (runs, D + 1) weights, on the device of `x`.
    """
    weights = start.to("cpu", copy=True)
    _descend(x.cpu().contiguous(), signs.cpu(), costs.cpu(), visits.cpu(), delay, weights)
    return weights.to(x.device)
