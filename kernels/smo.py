"""Sequential minimal optimisation, with second-order pair selection (Fan, Chen and Lin, 2005).

Each step depends on the last and touches two rows, so it runs on one CPU core for every device.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from brgpu.kernels.runtime import Array, cpu_function
from brgpu.kernels.simd import LANES, full, load, store, where_less

_INF = np.float32(np.inf)


@cpu_function
def _best_lane(values: Any, places: Any, scratch: Array) -> tuple[float, int]:
    """Return the greatest of a vector's `values` and its index, which is its place + its lane."""
    store(scratch, 0, values)
    store(scratch, LANES, places)
    lane = np.argmax(scratch[:LANES])
    return scratch[lane], int(scratch[LANES + lane]) + int(lane)


@cpu_function
def _solve(
    gram: Array, slope: Array, low: Array, high: Array, beta: Array, tolerance: float
) -> float:
    """Improve `beta` in place, given slope = targets - gram @ beta, and return the bias.

    Each step raises one weight, i, and lowers another, j, by as much.
    """
    n = len(beta)
    padded = (n + LANES - 1) // LANES * LANES
    slopes = np.zeros(padded, np.float32)
    slopes[:n] = slope
    diagonal = np.ones(padded, np.float32)
    diagonal[:n] = np.diag(gram)
    # These two are 0 where a weight may move that way, and infinite where it is at its limit.
    no_rise = np.full(padded, _INF)
    no_rise[:n] = np.where(beta < high, 0, _INF)
    no_fall = np.full(padded, _INF)
    no_fall[:n] = np.where(beta > low, 0, _INF)
    row = np.zeros(padded, np.float32)  # row i of the Gram matrix
    change = np.zeros(padded, np.float32)  # what the last step takes from the slopes
    scratch = np.empty(2 * LANES, np.float32)
    flat = np.float32(1e-6) * diagonal[:n].max() + np.float32(1e-30)  # for duplicate examples
    top = bottom = 0.0
    for _ in range(1000 * n + 100_000):
        # Choose i: of the weights that may rise, the one with the greatest slope.
        best = full(-_INF, LANES)
        place = full(np.float32(0), LANES)
        steepest_fall = full(-_INF, LANES)
        for k in range(0, padded, LANES):
            v = load(slopes, k, LANES) - load(change, k, LANES)
            store(slopes, k, v)
            rising = v - load(no_rise, k, LANES)
            falling = 0 - v - load(no_fall, k, LANES)
            place = where_less(best, rising, k, place)
            best = where_less(best, rising, rising, best)
            steepest_fall = where_less(steepest_fall, falling, falling, steepest_fall)
        top, i = _best_lane(best, place, scratch)
        bottom = -_best_lane(steepest_fall, place, scratch)[0]
        if not top - bottom > tolerance:
            break
        # Choose j: of the weights that may fall, the one that gains most together with i.
        for k in range(n):
            row[k] = gram[i, k]
        best = full(-_INF, LANES)
        for k in range(0, padded, LANES):
            gap = top - load(slopes, k, LANES) - load(no_fall, k, LANES)
            curve = diagonal[i] + load(diagonal, k, LANES) - 2 * load(row, k, LANES)
            gain = where_less(gap, 0, 0, gap * gap / where_less(curve, flat, flat, curve))
            place = where_less(best, gain, k, place)
            best = where_less(best, gain, gain, best)
        j = _best_lane(best, place, scratch)[1]
        # Take the best step that stays within the limits of both.
        step = (top - slopes[j]) / max(diagonal[i] + diagonal[j] - 2 * row[j], flat)
        step = min(step, high[i] - beta[i], beta[j] - low[j])
        beta[i] = high[i] if step >= high[i] - beta[i] else beta[i] + step
        beta[j] = low[j] if step >= beta[j] - low[j] else beta[j] - step
        for k in (i, j):
            no_rise[k] = 0 if beta[k] < high[k] else _INF
            no_fall[k] = 0 if beta[k] > low[k] else _INF
        for k in range(n):
            change[k] = np.float32(step) * (row[k] - gram[j, k])
    if top == -_INF and bottom == _INF:  # every cost is zero
        return 0.0
    if top == -_INF:
        return bottom
    if bottom == _INF:
        return top
    return (top + bottom) / 2


def smo(
    gram: Tensor, targets: Tensor, low: Tensor, high: Tensor, start: Tensor, tolerance: float
) -> tuple[Tensor, float]:
    """Minimise beta' gram beta / 2 - targets' beta, for low <= beta <= high and sum beta = 0.

    Args:
        gram: (n, n) float32, positive semi-definite.
        targets, low, high: (n,); the limits may be infinite.
        start: (n,), feasible.
        tolerance: The largest violation of the optimality conditions, in units of `targets`.

    Returns:
        beta, (n,) float32 on the device of `gram`, and the equality's multiplier: the bias.
    """
    slope = (targets - gram @ start.float()).float().cpu().numpy()
    low, high, beta = (v.to("cpu", torch.float64, copy=True) for v in (low, high, start))
    matrix = gram.cpu().contiguous().numpy()
    bias = _solve(matrix, slope, low.numpy(), high.numpy(), beta.numpy(), tolerance)
    return beta.to(gram.device, torch.float32), float(bias)
