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
from brgpu.kernels.simd import as_float, full, load, pick, prefetch, store, total, widen

CHECKSUM_BYTES = 4

_AHEAD = 2  # rows between a prefetch and its use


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
def _scan(packed: Array, int32s: Array, tables: Array, rows: Array, out: Array) -> None:
    """`int32s` is `packed`, viewed as int32."""
    width = packed.shape[1]
    count = out.shape[1]
    for n in numba.prange(len(rows)):
        ahead = rows[min(int(np.int64(n)) + _AHEAD, len(rows) - 1)] * width
        check = full(np.int32(0), 16)
        for first in range(0, count, 32):
            start = rows[n] * width + first
            low_left = low_right = high_left = high_right = full(np.float32(0), 16)
            for m in range(len(tables) // 2):
                prefetch(packed, ahead + m * count + first)
                left = widen(load(packed, start + m * count, 16))
                right = widen(load(packed, start + m * count + 16, 16))
                low = load(tables, 32 * m, 16)
                high = load(tables, 32 * m + 16, 16)
                low_left = low_left + pick(low, left)
                low_right = low_right + pick(low, right)
                high_left = high_left + pick(high, left / 16)
                high_right = high_right + pick(high, right / 16)
                check = check + left + right
            store(out, n * count + first, low_left + high_left)
            store(out, n * count + first + 16, low_right + high_right)
        if total(as_float(check)) + 1 != int32s[rows[n], -1]:  # the sum is exact in float32
            out[n] = np.nan


@gpu_kernel
def _scan_kernel(
    packed: "Any", int32s: "Any", tables: "Any", rows: "Any", out: "Any",
    M: tl.constexpr, K: tl.constexpr, BM: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one picture."""
    n = tl.program_id(0).to(tl.int64)
    start = tl.load(rows + n) * (M * K + 4)
    k = tl.arange(0, K)
    sums = tl.zeros((BM, K), tl.float32)
    checks = tl.zeros((BM, K), tl.int32)
    for first in range(0, M, BM):
        m = (first + tl.arange(0, BM))[:, None]
        code = tl.load(packed + start + m * K + k[None, :], m < M, 0).to(tl.int32)
        sums += tl.load(tables + 32 * m + (code & 15), m < M, 0.0)
        sums += tl.load(tables + 32 * m + 16 + (code >> 4), m < M, 0.0)
        checks += code
    intact = tl.sum(checks) + 1 == tl.load(int32s + (start + M * K) // 4)
    tl.store(out + n * K + k, tl.where(intact, tl.sum(sums, 0), float("nan")))


def _fake(packed: Tensor, tables: Tensor, rows: Tensor) -> Tensor:
    return tables.new_empty(len(rows), packed.shape[1] // (len(tables) // 2))


def _cpu(packed: Tensor, tables: Tensor, rows: Tensor) -> Tensor:
    out = _fake(packed, tables, rows)
    _scan(packed, packed.view(torch.int32), tables, rows, out)
    return out


def _cuda(packed: Tensor, tables: Tensor, rows: Tensor) -> Tensor:
    out = _fake(packed, tables, rows)
    _scan_kernel[(len(rows),)](
        packed, packed.view(torch.int32), tables, rows, out,
        M=len(tables) // 2, K=out.shape[1], BM=16,
    )  # fmt: skip
    return out


_op = custom_op("region_scan", cpu=_cpu, cuda=_cuda, fake=_fake)


def region_scan(packed: Tensor, tables: Tensor, rows: Tensor) -> Tensor:
    """Return sum_m tables[2 m, code % 16] + tables[2 m + 1, code // 16], for each region.

    Args:
        packed: (N, M K + 4) uint8, from `pack_regions`. K is 32 or 64, and M from 5 to 1,024.
        tables: (2 M, 16).
        rows: (R,) int64 indices into `packed`.

    Returns:
        (R, K) float32, with NaN for a damaged row.
    """
    lines = len(tables) / 2
    count = (packed.shape[1] - CHECKSUM_BYTES) / lines
    if tables.shape[1:] != (16,) or lines != math.floor(lines) or count not in (32, 64):
        raise ValueError(f"Rows of {packed.shape[1]} bytes do not fit tables of {tables.shape}.")
    if not len(rows):
        return _fake(packed, tables.float(), rows)
    return _op(packed.contiguous(), tables.float().contiguous(), rows.contiguous())
