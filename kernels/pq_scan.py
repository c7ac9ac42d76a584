"""Inner products with product-quantised vectors, by table look-up (VISOR section 3)."""

import math
from typing import Any

import numba
import torch
from torch import Tensor

from brgpu.kernels.runtime import Array, cpu_kernel, custom_op, gpu_kernel, tl
from brgpu.kernels.simd import look_up, prefetch

_PARTS = 32  # sub-quantisers a pass: their tables take 32 kB, and stay in the L1 cache
_ROWS = 2048  # rows that share one load of those tables
_AHEAD = 24  # rows between a prefetch and its use


@cpu_kernel
def _scan(codes: Array, tables: Array, rows: Array, chunk: int, out: Array) -> None:
    parts = codes.shape[1]
    for job in numba.prange((len(rows) + chunk - 1) // chunk):
        chosen = rows[job * chunk : (job + 1) * chunk]
        sums = out[job * chunk : (job + 1) * chunk]
        sums[:] = 0
        for first in range(0, parts - _PARTS + 1, _PARTS):
            table = tables[first : first + _PARTS]
            for n in range(len(chosen)):
                ahead = chosen[min(n + _AHEAD, len(chosen) - 1)]
                prefetch(codes, ahead * parts + first + _PARTS - 1)
                sums[n] += look_up(codes, chosen[n] * parts + first, table, _PARTS)
        for n in range(len(chosen)):
            for m in range(parts - parts % _PARTS, parts):
                sums[n] += tables[m, codes[chosen[n], m]]


@gpu_kernel
def _scan_kernel(
    codes: "Any", tables: "Any", rows: "Any", out: "Any", count: "Any", M: tl.constexpr,
    SPAN: tl.constexpr, BN: tl.constexpr, BM: tl.constexpr,
) -> None:  # fmt: skip
    """Neighbouring programs take the same span of sub-quantisers, whose tables stay in cache."""
    n = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)
    start = codes + tl.load(rows + n, n < count, 0) * M
    sums = tl.zeros((BN, BM), tl.float32)
    for step in range(0, SPAN, BM):
        m = (tl.program_id(1) * SPAN + step + tl.arange(0, BM))[None, :]
        code = tl.load(start[:, None] + m, m < M, 0).to(tl.int32)
        sums += tl.load(tables + m * 256 + code, m < M, 0.0)
    tl.store(out + tl.program_id(1).to(tl.int64) * count + n, tl.sum(sums, 1), n < count)


def _fake(codes: Tensor, tables: Tensor, rows: Tensor) -> Tensor:
    return tables.new_empty(len(rows))


def _cpu(codes: Tensor, tables: Tensor, rows: Tensor) -> Tensor:
    out = _fake(codes, tables, rows)
    threads = torch.get_num_threads()
    jobs = threads * math.ceil(len(rows) / (threads * _ROWS))
    _scan(codes, tables, rows, math.ceil(len(rows) / jobs), out)
    return out


def _cuda(codes: Tensor, tables: Tensor, rows: Tensor) -> Tensor:
    span = 128
    out = tables.new_empty(math.ceil(len(tables) / span), len(rows))
    _scan_kernel[(math.ceil(len(rows) / 128), len(out))](
        codes, tables, rows, out, len(rows), M=len(tables), SPAN=span, BN=128, BM=32, num_warps=8
    )
    return out.sum(0)


_op = custom_op("pq_scan", cpu=_cpu, cuda=_cuda, fake=_fake)


@cpu_kernel
def _tabulate(centroids: Array, parts: Array, out: Array) -> None:
    for m in numba.prange(len(out)):
        xs = centroids[m].reshape(-1)
        row = out[m]
        a, b, c, d = parts[m]
        for k in range(len(row)):
            row[k] = a * xs[4 * k] + b * xs[4 * k + 1] + c * xs[4 * k + 2] + d * xs[4 * k + 3]


def pq_tables(centroids: Tensor, parts: Tensor) -> Tensor:
    """Return the (M, K) inner products of (M, K, d) `centroids` with a query's (M, d) `parts`."""
    if not centroids.is_cpu or parts.shape[1] != 4:  # BLAS is slow on rows so short
        return (centroids @ parts[..., None])[..., 0]
    out = centroids.new_empty(centroids.shape[:2])
    _tabulate(centroids.contiguous(), parts.contiguous(), out)
    return out


def pq_scan(codes: Tensor, tables: Tensor, rows: Tensor | None = None) -> Tensor:
    """Return sum_m tables[m, codes[n, m]], the inner product of a query with each coded row n.

    Args:
        codes: (N, M) uint8.
        tables: (M, 256) float32, from `pq_tables`.
        rows: (R,) int64 row numbers below N; by default, all.

    Returns:
        (R,) float32.
    """
    if codes.dtype != torch.uint8 or tables.shape != (codes.shape[1], 256):
        raise ValueError(f"Need (N, M) uint8 and (M, 256), got {codes.shape} and {tables.shape}.")
    rows = torch.arange(len(codes), device=codes.device) if rows is None else rows
    if not len(rows):
        return _fake(codes, tables, rows)
    return _op(codes.contiguous(), tables.float().contiguous(), rows.contiguous())
