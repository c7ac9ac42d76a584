"""The nearest of up to 256 centroids, for every sub-quantiser at once."""

import math
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from brgpu.kernels.runtime import Array, cpu_kernel, custom_op, gpu_kernel, tl, triton
from brgpu.kernels.simd import LANES, full, load, store, where_less


@cpu_kernel
def _assign(x: Array, centroids: Array, half_norms: Array, out: Array) -> None:
    """Minimise the cost |c|^2 / 2 - <x, c>, with a row in each lane, two centroids c at a time."""
    rows, parts, depth = x.shape
    last = centroids.shape[1] - 1
    tiles = (rows + LANES - 1) // LANES
    for job in numba.prange((parts + 15) // 16 * tiles):  # 16 sub-quantisers on one tile of rows
        start = np.int64(job) // tiles * 16
        first = np.int64(job) % tiles * LANES
        tile = np.zeros((depth, LANES), np.float32)
        result = np.empty(LANES, np.float32)
        for m in range(start, min(start + 16, parts)):
            for lane in range(min(LANES, rows - first)):
                for d in range(depth):
                    tile[d, lane] = x[first + lane, m, d]
            best = full(np.float32(np.inf), LANES)
            found = full(np.float32(0), LANES)
            for k0 in range(0, last + 1, 2):
                k1 = min(k0 + 1, last)
                cost0 = full(half_norms[m, k0], LANES)
                cost1 = full(half_norms[m, k1], LANES)
                for d in range(depth):
                    v = load(tile, d * LANES, LANES)
                    cost0 = cost0 - v * centroids[m, k0, d]
                    cost1 = cost1 - v * centroids[m, k1, d]
                found = where_less(cost0, best, k0, found)
                best = where_less(cost0, best, cost0, best)
                found = where_less(cost1, best, k1, found)
                best = where_less(cost1, best, cost1, best)
            store(result, 0, found)
            for lane in range(min(LANES, rows - first)):
                out[first + lane, m] = result[lane]


@gpu_kernel
def _assign_kernel(
    x: "Any", centroids: "Any", half_norms: "Any", out: "Any", rows: "Any", parts: "Any",
    K: tl.constexpr, D: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    m = (tl.program_id(0) % parts).to(tl.int64)
    n = (tl.program_id(0) // parts).to(tl.int64) * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    cost = tl.zeros((BN, BK), tl.float32)
    cost += tl.load(half_norms + m * K + k, k < K, float("inf"))[None, :]
    for d in range(D):
        v = tl.load(x + (n * parts + m) * D + d, n < rows, 0.0)
        cost -= v[:, None] * tl.load(centroids + (m * K + k) * D + d, k < K, 0.0)[None, :]
    tl.store(out + n * parts + m, tl.argmin(cost, 1).to(tl.uint8), n < rows)


def _fake(x: Tensor, centroids: Tensor, half_norms: Tensor) -> Tensor:
    return x.new_empty(x.shape[:2], dtype=torch.uint8)


def _cpu(x: Tensor, centroids: Tensor, half_norms: Tensor) -> Tensor:
    out = _fake(x, centroids, half_norms)
    _assign(x, centroids, half_norms, out)
    return out


def _cuda(x: Tensor, centroids: Tensor, half_norms: Tensor) -> Tensor:
    out = _fake(x, centroids, half_norms)
    parts, count, depth = centroids.shape
    if len(x):
        _assign_kernel[(math.ceil(len(x) / 32) * parts,)](
            x, centroids, half_norms, out, len(x), parts, K=count, D=depth, BN=32,
            BK=triton.next_power_of_2(count), num_warps=8,
        )  # fmt: skip
    return out


_op = custom_op("pq_assign", cpu=_cpu, cuda=_cuda, fake=_fake)


def pq_assign(x: Tensor, centroids: Tensor) -> Tensor:
    """Return argmin_k |x[n, m] - centroids[m, k]|.

    Args:
        x: (N, M, d) float32: N vectors, cut into M parts.
        centroids: (M, K, d) float32, with K at most 256.

    Returns:
        (N, M) uint8; of equally near centroids, the first.
    """
    if x.shape[1:] != centroids.shape[::2] or not 0 < centroids.shape[1] <= 256:
        raise ValueError(
            f"Need (N, M, d) and (M, K <= 256, d), got {x.shape} and {centroids.shape}."
        )
    half_norms = torch.linalg.vector_norm(centroids, dim=2).square_().div_(2)
    return _op(x.contiguous(), centroids.contiguous(), half_norms)
