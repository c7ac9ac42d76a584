"""Inner products with the coded regions of pictures, verifying each row that is read.

A row holds one picture's K regions, where K is a multiple of 32. It has M lines of K bytes, each of
which holds two 4-bit codes of one region, and then an int32 checksum: the sum of those bytes plus
one. So one instruction looks up a code for 16 regions, in a table that fills one register.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from brgpu.kernels.runtime import Array, cpu_kernel, custom_op, gpu_kernel, tl
from brgpu.kernels.simd import as_float, extreme, full, load, pick, prefetch, store, total, widen

CHECKSUM_BYTES = 4

_AHEAD = 256  # lines between a prefetch and its use, at least


def pack_regions(codes: Tensor) -> Tensor:
    """Pack the (N, K, M) uint8 codes of N pictures' regions as (N, M K + 4) uint8 rows."""
    checksums = codes.sum((1, 2), dtype=torch.int32) + 1
    return torch.cat([codes.mT.flatten(1), checksums[:, None].view(torch.uint8)], 1)


def unpack_regions(packed: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the (N, count, M) codes of packed rows, and (N,) whether each row is intact."""
    codes = packed[:, :-CHECKSUM_BYTES].unflatten(1, (-1, count)).mT
    stored = packed.view(torch.int32)[:, -1]
    return codes, codes.sum((1, 2), dtype=torch.int32) + 1 == stored


@cpu_kernel
def _scan(
    packed: Array, int32s: Array, tables: Array, lines: Array, rows: Array, out: Array
) -> None:
    """`int32s` is `packed`, viewed as int32. If `out` has one column, that takes the best score."""
    width = packed.shape[1]
    count = width // (len(tables) // 2)
    only_best = out.shape[1] == 1
    reads_all = 2 * len(lines) == len(tables)
    rows_ahead = _AHEAD // len(lines) + 1
    for n in numba.prange(len(rows)):
        ahead = rows[min(int(np.int64(n)) + rows_ahead, len(rows) - 1)] * width
        check = full(np.int32(0), 16)
        best = np.float32(-np.inf)
        for first in range(0, count, 32):
            start = rows[n] * width + first
            low_left = low_right = high_left = high_right = full(np.float32(0), 16)
            for m in lines:
                prefetch(packed, ahead + m * count + first)
                prefetch(packed, ahead + m * count + first + 31)
                left = widen(load(packed, start + m * count, 16))
                right = widen(load(packed, start + m * count + 16, 16))
                low = load(tables, 32 * m, 16)
                high = load(tables, 32 * m + 16, 16)
                low_left = low_left + pick(low, left)
                low_right = low_right + pick(low, right)
                high_left = high_left + pick(high, left / 16)
                high_right = high_right + pick(high, right / 16)
                check = check + left + right
            left_sums = low_left + high_left
            right_sums = low_right + high_right
            if only_best:
                best = max(best, extreme(left_sums, True), extreme(right_sums, True))
                out[n, 0] = best
            else:
                store(out, n * count + first, left_sums)
                store(out, n * count + first + 16, right_sums)
        if reads_all and total(as_float(check)) + 1 != int32s[rows[n], -1]:  # exact in float32
            out[n] = np.nan


@gpu_kernel
def _scan_kernel(
    packed: "Any", int32s: "Any", tables: "Any", lines: "Any", rows: "Any", out: "Any",
    L: tl.constexpr, M: tl.constexpr, K: tl.constexpr, BEST: tl.constexpr, BL: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes L lines of one picture."""
    n = tl.program_id(0).to(tl.int64)
    start = tl.load(rows + n) * (M * K + 4)
    k = tl.arange(0, K)
    sums = tl.zeros((BL, K), tl.float32)
    checks = tl.zeros((BL, K), tl.int32)
    for first in range(0, L, BL):
        line = (first + tl.arange(0, BL))[:, None]
        m = tl.load(lines + line, line < L, 0)
        code = tl.load(packed + start + m * K + k[None, :], line < L, 0).to(tl.int32)
        sums += tl.load(tables + 32 * m + (code & 15), line < L, 0.0)
        sums += tl.load(tables + 32 * m + 16 + (code >> 4), line < L, 0.0)
        checks += code
    intact = (tl.sum(checks) + 1 == tl.load(int32s + (start + M * K) // 4)) | (L < M)
    if BEST:
        tl.store(out + n, tl.where(intact, tl.max(tl.sum(sums, 0), 0), float("nan")))
    else:
        tl.store(out + n * K + k, tl.where(intact, tl.sum(sums, 0), float("nan")))


def _count(packed: Tensor, tables: Tensor) -> int:
    return packed.shape[1] // (len(tables) // 2)


def _fake(packed: Tensor, tables: Tensor, lines: Tensor, rows: Tensor, best: bool) -> Tensor:
    return tables.new_empty(len(rows), 1 if best else _count(packed, tables))


def _cpu(packed: Tensor, tables: Tensor, lines: Tensor, rows: Tensor, best: bool) -> Tensor:
    out = _fake(packed, tables, lines, rows, best)
    _scan(packed, packed.view(torch.int32), tables, lines, rows, out)
    return out


def _cuda(packed: Tensor, tables: Tensor, lines: Tensor, rows: Tensor, best: bool) -> Tensor:
    out = _fake(packed, tables, lines, rows, best)
    _scan_kernel[(len(rows),)](
        packed, packed.view(torch.int32), tables, lines, rows, out,
        L=len(lines), M=len(tables) // 2, K=_count(packed, tables), BEST=best, BL=16,
    )  # fmt: skip
    return out


_op = custom_op("region_scan", cpu=_cpu, cuda=_cuda, fake=_fake)


def region_scan(
    packed: Tensor, tables: Tensor, rows: Tensor, *, lines: Tensor | None = None, best: bool = False
) -> Tensor:
    """Return sum_m tables[2 m, code % 16] + tables[2 m + 1, code // 16], for each region.

    Args:
        packed: (N, M K + 4) uint8, from `pack_regions`. K is 32 or 64, and M from 5 to 1,024.
        tables: (2 M, 16).
        rows: (R,) int64 indices into `packed`.
        lines: (L,) distinct values of m, to sum over only those. Damage then goes unnoticed.
        best: Whether to give only the greatest of a row's K sums.

    Returns:
        (R, K) float32 or, if `best`, (R, 1); NaN for a damaged row.
    """
    pairs = len(tables) / 2
    count = (packed.shape[1] - CHECKSUM_BYTES) / pairs
    if tables.shape[1:] != (16,) or pairs != math.floor(pairs) or count not in (32, 64):
        raise ValueError(f"Rows of {packed.shape[1]} bytes do not fit tables of {tables.shape}.")
    lines = torch.arange(len(tables) // 2) if lines is None else lines
    lines = lines.to(packed.device, torch.int32).contiguous()
    scan = _op if len(rows) else _fake
    return scan(packed.contiguous(), tables.float().contiguous(), lines, rows.contiguous(), best)
