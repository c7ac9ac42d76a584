"""A transformer's frozen linear layer, with the normalisation before it and what follows it."""

import math
from typing import NamedTuple

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.kernels.runtime import Array, cpu_function, cpu_kernel
from brgpu.kernels.simd import (
    NARROW_PRODUCTS,
    as_float,
    exp2,
    extreme,
    full,
    load,
    store,
    where_less,
)
from brgpu.kernels.six_rows import six_rows

_GROUP = 128  # inputs that share a range, so that an outlier coarsens only its own group
_MOST_ROWS = 120  # rows of x in one job


class _Int8Weights(NamedTuple):
    """An (M, K) weight matrix in 8 bits, cut into panels of 64 outputs, and its bias.

    Attributes:
        panels: (M / 64, K / 4, 64) int32, each of which packs four signed bytes.
        sums: (M / 64, K / 128, 64) float32 sums of the bytes in each group of inputs.
        steps: (M,) float32 weight that a byte of 1 stands for.
        bias: (M,) float32.
    """

    panels: Tensor
    sums: Tensor
    steps: Tensor
    bias: Tensor


def _quantise_weights(weight: Tensor, bias: Tensor) -> _Int8Weights:
    inputs = weight.shape[1]
    steps = weight.abs().amax(1).clamp(min=1e-20) / 127
    rounded = (weight / steps[:, None]).round()
    panels = rounded.to(torch.int8).view(torch.int32).view(-1, 64, inputs // 4)
    sums = rounded.view(-1, 64, inputs // _GROUP, _GROUP).sum(3)
    return _Int8Weights(panels.mT.contiguous(), sums.mT.contiguous(), steps, bias.contiguous())


@cpu_function
def _quantise_row(x: Array, eps: float, out: Array, ranges: Array) -> None:
    """Write a row to `out` as bytes, and each group's lowest value and step to `ranges`.

    If `eps` is not 0, the ranges are those of the row after layer normalisation.
    """
    mean = np.float32(0)
    scale = np.float32(1)
    if eps:
        squares = np.float32(0)
        for k in range(len(x)):
            mean += x[k]
        mean /= np.float32(len(x))
        for k in range(len(x)):
            squares += (x[k] - mean) ** 2
        scale /= np.float32(np.sqrt(squares / len(x) + eps))
    for g in range(len(ranges)):
        lows = highs = load(x, g * _GROUP, 16)
        for k in range(g * _GROUP + 16, (g + 1) * _GROUP, 16):
            v = load(x, k, 16)
            lows = where_less(v, lows, v, lows)
            highs = where_less(highs, v, v, highs)
        low = extreme(lows, False)
        high = extreme(highs, True)
        step = max((high - low) / np.float32(255), np.float32(1e-20))
        for k in range(g * _GROUP, (g + 1) * _GROUP, 64):
            store(out, k, (load(x, k, 64) - low) * (np.float32(1) / step) + 0.5)
        ranges[g, 0] = (low - mean) * scale
        ranges[g, 1] = step * scale


@cpu_kernel
def _apply(
    x: Array, panels: Array, sums: Array, steps: Array, bias: Array, eps: float, gelu: bool,
    add: bool, block: int, out: Array,
) -> None:  # fmt: skip
    """Write the layer's output to `out`, or `add` it. A job takes `block` rows, a multiple of 6."""
    groups = x.shape[1] // _GROUP
    width = out.shape[1]
    for job in numba.prange((len(x) + block - 1) // block):
        first = job * block
        count = min(block, len(x) - first)
        quantised = np.zeros((block, x.shape[1]), np.uint8)
        ranges = np.empty((block, groups, 2), np.float32)
        for i in range(count):
            _quantise_row(x[first + i], eps, quantised[i], ranges[i])
        rows = quantised.view(np.int32)
        dots = np.empty((groups, 6, 64), np.int32)
        for p in range(len(panels)):
            panel = panels[p]
            for row in range(0, count, 6):
                for g in range(groups):
                    start = g * _GROUP // 4
                    stop = (g + 1) * _GROUP // 4
                    six_rows(np.int32(0), rows, row, start, stop, panel, dots[g])
                for i in range(row, min(row + 6, count)):
                    y = full(np.float32(0), 64)
                    for g in range(groups):  # an input is its byte * step + lowest value
                        y = y + as_float(load(dots, (g * 6 + i - row) * 64, 64)) * ranges[i, g, 1]
                        y = y + load(sums, (p * groups + g) * 64, 64) * ranges[i, g, 0]
                    y = y * load(steps, p * 64, 64) + load(bias, p * 64, 64)
                    if gelu:  # its tanh form, as x sigmoid(..), in base 2
                        y = y / (exp2(y * (y * y * -0.10294324 - 2.3022082)) + 1.0)
                    at = (first + i) * width + p * 64
                    store(out, at, y + load(out, at, 64) if add else y)


def _rows_per_job(rows: int) -> int:
    """Return a multiple of six that shares `rows` evenly among the threads."""
    threads = torch.get_num_threads()
    jobs = threads * math.ceil(rows / (_MOST_ROWS * threads))
    return 6 * math.ceil(rows / (6 * jobs))


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where the hardware has it, and else float32, which is then faster."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = NARROW_PRODUCTS
    return torch.bfloat16 if native else torch.float32


class Linear:
    """Computes gelu(layer_norm(x) @ weight.T + bias). The norm and the GELU are optional.

    CPUs with AVX-512 VNNI and BF16 multiply in 8 bits, twice as fast as in bfloat16. Each row of
    `weight` is quantised with its own step, and so is each group of 128 entries in a row of x.

    Args:
        weight, bias: (M, K) and (M,) float32.
        norm: The layer norm's (K,) weight and bias, and its epsilon.
        gelu: "none" for the exact function, or "tanh", as `F.gelu` takes it.
        precise: Never multiply in 8 bits.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        norm: tuple[Tensor, Tensor, float] | None = None,
        gelu: str | None = None,
        *,
        precise: bool = False,
    ) -> None:
        self._gelu = gelu
        self._eps = 0.0
        if norm:  # its weight and bias are folded into the layer's
            norm_weight, norm_bias, self._eps = norm
            bias = bias + weight @ norm_bias
            weight = weight * norm_weight
        outputs, inputs = weight.shape
        whole_tiles = outputs % 64 == 0 and inputs % _GROUP == 0
        self._packed: _Int8Weights | None = None
        if weight.is_cpu and NARROW_PRODUCTS and whole_tiles and not precise:
            self._packed = _quantise_weights(weight, bias)
        else:
            self._weight = weight.to(fastest_dtype(weight.device))
            self._bias = bias.to(self._weight.dtype)

    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """Apply the layer.

        Args:
            x: (..., K); float32 on the CPU.
            onto: A contiguous (..., M) tensor to add the result to in place, such as a residual.

        Returns:
            (..., M) of the type of `x`, or `onto`.
        """
        if self._packed:
            out = x.new_empty(*x.shape[:-1], len(self._packed.bias)) if onto is None else onto
            rows = x.contiguous().view(-1, x.shape[-1])
            gelu = bool(self._gelu)
            add = onto is not None
            block = _rows_per_job(len(rows))
            _apply(rows, *self._packed, self._eps, gelu, add, block, out.view(len(rows), -1))
            return out
        y = F.layer_norm(x, x.shape[-1:], eps=self._eps) if self._eps else x
        y = F.linear(y.to(self._weight.dtype), self._weight, self._bias)
        y = F.gelu(y, approximate=self._gelu) if self._gelu else y
        return y.to(x.dtype) if onto is None else onto.add_(y)
