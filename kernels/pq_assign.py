"""The nearest of up to 256 centroids, for every sub-quantiser at once."""

import math
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from brgpu.kernels.runtime import cpu_kernel, custom_op, gpu_kernel, tl, triton
from brgpu.kernels.simd import LANES, full, load, store, where_less


@cpu_kernel
def _assign(x: Any, centroids: Any, halves: Any, out: Any) -> None:
    """One row a lane, two centroids at a time."""
    rows, parts, depth = x.shape
    last = centroids.shape[1] - 1
    tiles = (rows + LANES - 1) // LANES
    for job in numba.prange((parts + 15) // 16 * tiles):
        start, first = np.int64(job) // tiles * 16, np.int64(job) % tiles * LANES
        tile, result = np.zeros((depth, LANES), np.float32), np.empty(LANES, np.float32)
        for m in range(start, min(start + 16, parts)):
            for lane in range(min(LANES, rows - first)):
                for d in range(depth):
                    tile[d, lane] = x[first + lane, m, d]
            best, found = full(np.float32(np.inf), LANES), full(np.float32(0), LANES)
            for k in range(0, last + 1, 2):
                j = min(k + 1, last)
                a, b = full(halves[m, k], LANES), full(halves[m, j], LANES)
                for d in range(depth):
                    v = load(tile, d * LANES, LANES)
                    a, b = a - v * centroids[m, k, d], b - v * centroids[m, j, d]
                best, found = where_less(a, best, a, best), where_less(a, best, k, found)
                best, found = where_less(b, best, b, best), where_less(b, best, j, found)
            store(result, 0, found)
            for lane in range(min(LANES, rows - first)):
                out[first + lane, m] = result[lane]


@gpu_kernel
def _assign_kernel(
    x: "Any", centroids: "Any", halves: "Any", out: "Any", rows: "Any", parts: "Any",
    K: tl.constexpr, D: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    m = (tl.program_id(0) % parts).to(tl.int64)
    n = (tl.program_id(0) // parts).to(tl.int64) * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    cost = (
        tl.zeros((BN, BK), tl.float32) + tl.load(halves + m * K + k, k < K, float("inf"))[None, :]
    )
    for d in range(D):
        v = tl.load(x + (n * parts + m) * D + d, n < rows, 0.0)
        cost -= v[:, None] * tl.load(centroids + (m * K + k) * D + d, k < K, 0.0)[None, :]
    tl.store(out + n * parts + m, tl.argmin(cost, 1).to(tl.uint8), n < rows)


def _fake(x: Tensor, centroids: Tensor, halves: Tensor) -> Tensor:
    return x.new_empty(x.shape[:2], dtype=torch.uint8)


def _cpu(x: Tensor, centroids: Tensor, halves: Tensor) -> Tensor:
    out = _fake(x, centroids, halves)
    _assign(x, centroids, halves, out)
    return out


def _cuda(x: Tensor, centroids: Tensor, halves: Tensor) -> Tensor:
    out, (parts, count, depth) = _fake(x, centroids, halves), centroids.shape
    if len(x):
        _assign_kernel[(math.ceil(len(x) / 32) * parts,)](
            x, centroids, halves, out, len(x), parts, count, depth, BN=32,
            BK=triton.next_power_of_2(count), num_warps=8,
        )  # fmt: skip
    return out


_op = custom_op("pq_assign", cpu=_cpu, cuda=_cuda, fake=_fake)


def pq_assign(x: Tensor, centroids: Tensor) -> Tensor:
    """(N, M, d), (M, K <= 256, d) float32 -> (N, M) uint8: argmin_k |x[n, m] - centroids[m, k]|."""
    if x.shape[1:] != centroids.shape[::2] or not 0 < centroids.shape[1] <= 256:
        raise ValueError(
            f"Need (N, M, d) and (M, K <= 256, d), got {x.shape} and {centroids.shape}."
        )
    halves = torch.linalg.vector_norm(centroids, dim=2).square_().div_(2)
    return _op(x.contiguous(), centroids.contiguous(), halves)
