"""Separable filtering with replicated edges."""

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.kernels.runtime import Array, cpu_function, cpu_kernel, custom_op


@cpu_function
def filter_column(plane: Array, y: int, taps: Array, out: Array) -> None:
    """Write row y of `plane`, filtered vertically, to `out`, whose margins repeat the edges."""
    height, width = plane.shape
    radius = len(taps) // 2
    middle = out[radius : radius + width]
    middle[:] = 0
    for t in range(len(taps)):
        row = plane[min(max(y + t - radius, 0), height - 1)]
        tap = taps[t]
        for x in range(width):
            middle[x] += tap * row[x]
    out[:radius] = middle[0]
    out[radius + width :] = middle[width - 1]


@cpu_kernel
def _blur_rows(planes: Array, taps: Array, out: Array) -> None:
    count, height, width = planes.shape
    for job in numba.prange(count * height):
        plane = np.int64(job) // height
        y = np.int64(job) % height
        line = np.empty(width + len(taps) - 1, np.float32)
        filter_column(planes[plane], y, taps, line)
        row = out[plane, y]
        for x in range(width):
            row[x] = 0
        for t in range(len(taps)):
            shifted = line[t:]
            tap = taps[t]
            for x in range(width):
                row[x] += tap * shifted[x]


def _fake(planes: Tensor, taps: Tensor) -> Tensor:
    return planes.new_empty(planes.shape)


def _cpu(planes: Tensor, taps: Tensor) -> Tensor:
    out = _fake(planes, taps)
    _blur_rows(planes.contiguous(), taps, out)
    return out


def _cuda(planes: Tensor, taps: Tensor) -> Tensor:
    padded = F.pad(planes[None], (len(taps) // 2,) * 4, mode="replicate")
    # As depthwise convolutions, which stay in float32 where cuDNN would round to TF32.
    across = taps.view(1, 1, 1, -1).expand(len(planes), 1, 1, -1)
    rows = F.conv2d(padded, across, groups=len(planes))
    return F.conv2d(rows, across.mT, groups=len(planes))[0]


_op = custom_op("blur", cpu=_cpu, cuda=_cuda, fake=_fake)


@torch.no_grad()
def blur(images: Tensor, taps: Tensor) -> Tensor:
    """Filter the last two axes of float32 `images` with an odd number of symmetric `taps`."""
    return _op(images.flatten(0, -3), taps).view(images.shape)
