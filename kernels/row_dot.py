"""Inner products with stored vectors, verifying each row that is read.

A row is D int16 values, padded to an even number, then a float32 scale and an int32 checksum:
the sum of the values, the scale's bits and the row's number plus one, modulo 2^32.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.kernels.runtime import Array, cpu_kernel, custom_op, gpu_kernel, tl
from brgpu.kernels.simd import prefetch


def row_bytes(dim: int) -> int:
    """Return the size in bytes of a packed row of `dim` values."""
    return 2 * (dim + dim % 2) + 8


def _checksums(values: Tensor, scales: Tensor, numbers: Tensor) -> Tensor:
    return (values.sum(1, dtype=torch.int32) + scales.view(torch.int32) + numbers + 1).int()


def pack_rows(vectors: Tensor, first: int) -> Tensor:
    """Pack (N, D) finite float32 vectors as (N, row_bytes) uint8 rows, numbered from `first`.

    An entry is off by at most 1/65,534 of its row's largest.
    """
    out = vectors.new_zeros(len(vectors), row_bytes(vectors.shape[1]) // 2, dtype=torch.int16)
    low, high = vectors.aminmax(dim=1)
    scales = (torch.maximum(-low, high) / 32767).clamp_(min=torch.finfo(torch.float32).tiny)
    out[:, : vectors.shape[1]] = (vectors / scales[:, None]).round_()
    numbers = torch.arange(first, first + len(out), device=out.device)
    out.view(torch.int32)[:, -1] = _checksums(out[:, :-4], scales, numbers)
    out.view(torch.float32)[:, -2] = scales
    return out.view(torch.uint8)


def unpack_rows(packed: Tensor, numbers: Tensor, dim: int) -> Tensor:
    """Return packed rows with these (N,) row numbers as (N, dim) float32, NaN where damaged."""
    values = packed.view(torch.int16)[:, :-4]
    scales = packed.view(torch.float32)[:, -2]
    intact = _checksums(values, scales, numbers) == packed.view(torch.int32)[:, -1]
    return values[:, :dim] * scales.where(intact, math.nan)[:, None]


@cpu_kernel
def _dot(
    values: Array, int32s: Array, scales: Array, weights: Array, rows: Array, first: int, out: Array
) -> None:
    """`values`, `int32s` and `scales` are the same rows, viewed as int16, int32 and float32."""
    width = values.shape[1]
    for n in numba.prange(len(rows)):
        ahead = rows[min(int(np.int64(n)) + 4, len(rows) - 1)]
        for line in range(0, min(width, 1024), 32):  # the hardware follows longer rows itself
            prefetch(values, ahead * width + line)
        r = rows[n]
        row = values[r]
        total = np.float32(0)
        check = np.int32(0)
        for d in range(len(weights)):
            total += np.float32(row[d]) * weights[d]
            check = np.int32(check + row[d])
        intact = np.int32(check + int32s[r, -2] + first + r + 1) == int32s[r, -1]
        out[n] = total * scales[r, -2] if intact else np.nan


@gpu_kernel
def _dot_kernel(
    values: "Any", int32s: "Any", weights: "Any", rows: "Any", out: "Any", count: "Any",
    first: "Any", D: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)
    r = tl.load(rows + n, n < count, 0)
    totals = tl.zeros((BN, BD), tl.float32)
    checks = tl.zeros((BN, BD), tl.int32)
    for start in range(0, D, BD):
        d = (start + tl.arange(0, BD))[None, :]
        v = tl.load(values + r[:, None] * (D + 4) + d, d < D, 0)
        totals += v.to(tl.float32) * tl.load(weights + d, d < D, 0.0)
        checks += v.to(tl.int32)
    tail = int32s + r * (D // 2 + 2) + D // 2
    scale = tl.load(tail)
    intact = (tl.sum(checks, 1) + scale + first + r + 1).to(tl.int32) == tl.load(tail + 1)
    total = tl.sum(totals, 1) * scale.to(tl.float32, bitcast=True)
    tl.store(out + n, tl.where(intact, total, float("nan")), n < count)


def _fake(packed: Tensor, weights: Tensor, rows: Tensor, first: int) -> Tensor:
    return weights.new_empty(len(rows))


def _cpu(packed: Tensor, weights: Tensor, rows: Tensor, first: int) -> Tensor:
    out = _fake(packed, weights, rows, first)
    values = packed.view(torch.int16)
    _dot(values, packed.view(torch.int32), packed.view(torch.float32), weights, rows, first, out)
    return out


def _cuda(packed: Tensor, weights: Tensor, rows: Tensor, first: int) -> Tensor:
    out = _fake(packed, weights, rows, first)
    _dot_kernel[(math.ceil(len(rows) / 8),)](
        packed.view(torch.int16), packed.view(torch.int32), weights, rows, out, len(rows), first,
        D=len(weights), BN=8, BD=256,
    )  # fmt: skip
    return out


_op = custom_op("row_dot", cpu=_cpu, cuda=_cuda, fake=_fake)


def row_dot(packed: Tensor, weights: Tensor, rows: Tensor, first: int = 0) -> Tensor:
    """Return the inner products of some stored vectors with `weights`.

    Args:
        packed: (N, row_bytes) uint8, from `pack_rows`.
        weights: (D,).
        rows: (R,) int64 indices into `packed`.
        first: The row number that `packed[0]` was stored with.

    Returns:
        (R,) float32, with NaN for a damaged row.
    """
    if packed.shape[1] != row_bytes(len(weights)):
        raise ValueError(f"Rows of {packed.shape[1]} bytes do not hold {len(weights)} values.")
    if not len(rows):
        return _fake(packed, weights, rows, first)
    return _op(packed, F.pad(weights.float(), (0, len(weights) % 2)), rows.contiguous(), first)
