"""A transformer's frozen linear layer, with the normalisation before it and what follows it."""

from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.kernels.runtime import cpu_function, cpu_kernel
from brgpu.kernels.simd import NARROW_PRODUCTS, as_float, exp2, extreme, full, load, six_rows, store
from brgpu.kernels.simd import where_less as less

_GROUP = 128  # inputs that share a range, so that an outlier coarsens only its own group


@cpu_function
def _quantise(x: Any, eps: float, out: Any, ranges: Any) -> None:
    """One row as bytes, and each group's lowest value and step after any normalisation."""
    mean, scale = np.float32(0), np.float32(1)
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
            lows, highs = less(v, lows, v, lows), less(highs, v, v, highs)
        low, high = extreme(lows, False), extreme(highs, True)
        step = max((high - low) / np.float32(255), np.float32(1e-20))
        for k in range(g * _GROUP, (g + 1) * _GROUP, 64):
            store(out, k, (load(x, k, 64) - low) * (np.float32(1) / step) + 0.5)
        ranges[g, 0], ranges[g, 1] = (low - mean) * scale, step * scale


@cpu_kernel
def _apply(
    x: Any, panels: Any, sums: Any, steps: Any, bias: Any, eps: float, gelu: bool, add: bool,
    block: int, out: Any,
) -> None:  # fmt: skip
    groups, width = x.shape[1] // _GROUP, out.shape[1]
    for b in numba.prange((len(x) + block - 1) // block):
        first, count = b * block, min(block, len(x) - b * block)
        small, ranges = np.zeros((block, x.shape[1]), np.uint8), np.empty((block, groups, 2), "f4")
        for i in range(count):
            _quantise(x[first + i], eps, small[i], ranges[i])
        rows, dots = small.view(np.int32), np.empty((groups, 6, 64), np.int32)
        for p in range(len(panels)):
            panel = panels[p]
            for row in range(0, count, 6):
                for g in range(groups):
                    start, stop = g * _GROUP // 4, (g + 1) * _GROUP // 4
                    six_rows(np.int32(0), rows, row, start, stop, panel, dots[g])
                for i in range(row, min(row + 6, count)):
                    y = full(np.float32(0), 64)
                    for g in range(groups):
                        y = y + as_float(load(dots, (g * 6 + i - row) * 64, 64)) * ranges[i, g, 1]
                        y = y + load(sums, (p * groups + g) * 64, 64) * ranges[i, g, 0]
                    y = y * load(steps, p * 64, 64) + load(bias, p * 64, 64)
                    if gelu:  # its tanh form, as x sigmoid(..), in base 2
                        y = y / (exp2(y * (y * y * -0.10294324 - 2.3022082)) + 1.0)
                    at = (first + i) * width + p * 64
                    store(out, at, y + load(out, at, 64) if add else y)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it; elsewhere it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = NARROW_PRODUCTS
    return torch.bfloat16 if native else torch.float32


class Linear:
    """y = gelu(layer_norm(x) @ weight.T + bias), each of the two only if asked for.

    CPUs with AVX-512 VNNI and BF16 multiply in 8 bits, twice as fast as in bfloat16: each row of
    `weight` has its own step, and so has each 128 of a row of x. Unless `precise`, that is.

    Args:
        weight, bias: (M, K) and (M,) float32.
        norm: The layer norm's (K,) weight and bias, and its epsilon.
        gelu: "none" for the exact function, or "tanh", as `F.gelu` takes it.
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
        self._gelu, self._eps, self._packed = gelu, 0.0, None
        if norm:
            weight, bias, self._eps = weight * norm[0], bias + weight @ norm[1], norm[2]
        outputs, inputs = weight.shape
        if weight.is_cpu and NARROW_PRODUCTS and not (precise or outputs % 64 or inputs % _GROUP):
            steps = weight.abs().amax(1).clamp(min=1e-20) / 127
            scaled = weight / steps[:, None]
            panels = scaled.round().to(torch.int8).view(torch.int32).view(-1, 64, inputs // 4)
            sums = scaled.view(-1, 64, inputs // _GROUP, _GROUP).round().sum(3)
            self._packed = panels.mT.contiguous(), sums.mT.contiguous(), steps, bias.contiguous()
        else:
            self._weight, self._bias = (v.to(fastest_dtype(v.device)) for v in (weight, bias))

    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """(..., K) -> (..., M) in the type of x, float32 on the CPU; or added in place `onto`."""
        if self._packed:
            out = x.new_empty(*x.shape[:-1], len(self._packed[2])) if onto is None else onto
            rows = x.contiguous().view(-1, x.shape[-1])
            blocks = torch.get_num_threads() * -(-len(rows) // (120 * torch.get_num_threads()))
            options = (
                self._eps,
                bool(self._gelu),
                onto is not None,
                6 * -(-len(rows) // 6 // blocks),
            )
            _apply(rows, *self._packed, *options, out.view(len(rows), -1))
            return out
        y = F.layer_norm(x, x.shape[-1:], eps=self._eps) if self._eps else x
        y = F.linear(y.to(self._weight.dtype), self._weight, self._bias)
        y = F.gelu(y, approximate=self._gelu) if self._gelu else y
        return y.to(x.dtype) if onto is None else onto.add_(y)
