"""Inner products with stored vectors, verifying each row that is read.

A row is D int16 values, padded to an even number, then a float32 scale and an int32 check: the
sum of the values, the scale's bits and the row's number plus one, modulo 2^32.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.kernels.runtime import cpu_kernel, custom_op, gpu_kernel, tl
from brgpu.kernels.simd import prefetch


def row_bytes(dim: int) -> int:
    """The size of a packed row."""
    return 2 * (dim + dim % 2) + 8


def _checks(values: Tensor, scales: Tensor, numbers: Tensor) -> Tensor:
    return (values.sum(1, dtype=torch.int32) + scales.view(torch.int32) + numbers + 1).int()


def pack_rows(vectors: Tensor, first: int) -> Tensor:
    """(N, D) finite float32 -> (N, row_bytes) uint8, to be stored from row number `first` on.

    An entry is off by at most 1/65,534 of its row's largest.
    """
    out = vectors.new_zeros(len(vectors), row_bytes(vectors.shape[1]) // 2, dtype=torch.int16)
    low, high = vectors.aminmax(dim=1)
    scales = (torch.maximum(-low, high) / 32767).clamp_(min=torch.finfo(torch.float32).tiny)
    out[:, : vectors.shape[1]] = (vectors / scales[:, None]).round_()
    numbers = torch.arange(first, first + len(out), device=out.device)
    out.view(torch.int32)[:, -1] = _checks(out[:, :-4], scales, numbers)
    out.view(torch.float32)[:, -2] = scales
    return out.view(torch.uint8)


def unpack_rows(packed: Tensor, numbers: Tensor, dim: int) -> Tensor:
    """(N, row_bytes) and the rows' (N,) numbers -> (N, dim) float32; NaN for a damaged row."""
    values, scales = packed.view(torch.int16)[:, :-4], packed.view(torch.float32)[:, -2]
    sound = _checks(values, scales, numbers) == packed.view(torch.int32)[:, -1]
    return values[:, :dim] * scales.where(sound, math.nan)[:, None]


@cpu_kernel
def _dot(
    values: Any, words: Any, scales: Any, weights: Any, rows: Any, first: int, out: Any
) -> None:
    width = values.shape[1]
    for n in numba.prange(len(rows)):
        ahead = rows[min(np.int64(n) + 4, len(rows) - 1)]
        for line in range(0, min(width, 1024), 32):  # the hardware follows longer rows itself
            prefetch(values, ahead * width + line)
        r = rows[n]
        row, total, check = values[r], np.float32(0), np.int32(0)
        for d in range(len(weights)):
            total += np.float32(row[d]) * weights[d]
            check = np.int32(check + row[d])
        sound = np.int32(check + words[r, -2] + first + r + 1) == words[r, -1]
        out[n] = total * scales[r, -2] if sound else np.nan


@gpu_kernel
def _dot_kernel(
    values: "Any", words: "Any", weights: "Any", rows: "Any", out: "Any", count: "Any",
    first: "Any", D: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)
    r = tl.load(rows + n, n < count, 0)
    totals, checks = tl.zeros((BN, BD), tl.float32), tl.zeros((BN, BD), tl.int32)
    for start in range(0, D, BD):
        d = (start + tl.arange(0, BD))[None, :]
        v = tl.load(values + r[:, None] * (D + 4) + d, d < D, 0)
        totals += v.to(tl.float32) * tl.load(weights + d, d < D, 0.0)
        checks += v.to(tl.int32)
    tail = words + r * (D // 2 + 2) + D // 2
    scale = tl.load(tail)
    sound = (tl.sum(checks, 1) + scale + first + r + 1).to(tl.int32) == tl.load(tail + 1)
    total = tl.sum(totals, 1) * scale.to(tl.float32, bitcast=True)
    tl.store(out + n, tl.where(sound, total, float("nan")), n < count)


def _fake(packed: Tensor, weights: Tensor, rows: Tensor, first: int) -> Tensor:
    return weights.new_empty(len(rows))


def _cpu(packed: Tensor, weights: Tensor, rows: Tensor, first: int) -> Tensor:
    out = _fake(packed, weights, rows, first)
    _dot(*map(packed.view, (torch.int16, torch.int32, torch.float32)), weights, rows, first, out)
    return out


def _cuda(packed: Tensor, weights: Tensor, rows: Tensor, first: int) -> Tensor:
    out = _fake(packed, weights, rows, first)
    _dot_kernel[(math.ceil(len(rows) / 8),)](
        packed.view(torch.int16), packed.view(torch.int32), weights, rows, out, len(rows), first,
        len(weights), BN=8, BD=256,
    )  # fmt: skip
    return out


_op = custom_op("row_dot", cpu=_cpu, cuda=_cuda, fake=_fake)


def row_dot(packed: Tensor, weights: Tensor, rows: Tensor, first: int = 0) -> Tensor:
    """<vector, weights> for these (n,) `rows` of `packed`, whose row 0 has the number `first`.

    Returns (n,) float32, with NaN for a damaged row.
    """
    if packed.shape[1] != row_bytes(len(weights)):
        raise ValueError(f"Rows of {packed.shape[1]} bytes do not hold {len(weights)} values.")
    if not len(rows):
        return _fake(packed, weights, rows, first)
    return _op(packed, F.pad(weights.float(), (0, len(weights) % 2)), rows.contiguous(), first)
