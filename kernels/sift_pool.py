"""Gradient histograms to dense SIFT descriptors, as VLFeat's flat-window `vl_dsift` pools them.

With bin size s, each orientation map is filtered by the triangle 1 - |t|/s. A descriptor reads
4 x 4 points, s apart, weighted by the mean of a Gaussian window over each cell. It is zeroed if
its contrast is low, and else l2-normalised, clamped at 0.2 and l2-normalised again.
"""

import math
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from brgpu.kernels.blur import blur, filter_column
from brgpu.kernels.runtime import (
    Array,
    cpu_function,
    cpu_kernel,
    custom_op,
    gpu_kernel,
    host_empty,
    tl,
)
from brgpu.kernels.simd import full, join, load, sqrt, store, total, where_less

#: int8 descriptors are min(round(254 v), 127): VLFeat's bytes less one bit, to fit a sign.
BYTE_SCALE = 254.0
_MIN_CONTRAST = 0.005


def grid_length(pixels: int, size: int, step: int, offset: int) -> int:
    """Return how many descriptors fit along an axis."""
    return max(0, (pixels - 1 - offset - 3 * size) // step + 1)


@cache
def _filters(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the triangle's (2s - 1,) taps, and the (128,) weights of a descriptor's entries."""
    t = torch.arange(1 - size, size)
    centres = size * (torch.arange(4) - 1.5)
    w = torch.exp(-0.5 * ((t - centres[:, None]) / (1.5 * size)) ** 2).mean(1)
    weights = torch.outer(w, w).flatten().repeat_interleave(8)
    return (1 - t.abs() / size).float().to(device), weights.float().to(device)


@cpu_kernel
def _pool(maps: Array, taps: Array, offset: int, pitch: int, pooled: Array) -> None:
    """Set pooled[plane, i, j, angle] = the filtered map at offset + pitch * (i, j)."""
    planes, rows, columns, _ = pooled.shape
    length = maps.shape[3] + len(taps) - 1
    for job in numba.prange(planes * rows):
        plane = np.int64(job) // rows
        i = np.int64(job) % rows
        planar = np.empty((8, length), np.float32)
        line = np.empty((length, 8), np.float32)
        for angle in range(8):
            filter_column(maps[plane, angle], offset + pitch * i, taps, planar[angle])
        for x in range(length):
            for angle in range(8):
                line[x, angle] = planar[angle, x]
        out = pooled[plane, i]
        for j in range(columns):
            cell = full(np.float32(0), 8)
            for t in range(len(taps)):
                cell = cell + load(line, 8 * (offset + pitch * j + t), 8) * taps[t]
            store(out, 8 * j, cell)


@cpu_function
def _four_cells(pooled: Array, at: int, gap: int) -> Any:
    """Return one row of a descriptor: the 8 orientations of four cells, `gap` numbers apart."""
    left = join(load(pooled, at, 8), load(pooled, at + gap, 8))
    return join(left, join(load(pooled, at + 2 * gap, 8), load(pooled, at + 3 * gap, 8)))


@cpu_kernel
def _describe(
    pooled: Array, weights: Array, gap: int, step: int, floor: float, root: bool, out: Array
) -> None:
    """Fill `out`. In `pooled`, cells are `gap` points apart, and descriptors `step` points."""
    images, rows, columns, channels, _ = out.shape
    down = 8 * gap * pooled.shape[2]
    for job in numba.prange(images * rows):
        image = np.int64(job) // rows
        i = np.int64(job) % rows
        row = out[image, i]
        for c in range(channels):
            plane = pooled[image * channels + c]
            for j in range(columns):
                at = 8 * step * (i * plane.shape[1] + j)
                top = join(_four_cells(plane, at, 8 * gap), _four_cells(plane, at + down, 8 * gap))
                at += 2 * down
                low = join(_four_cells(plane, at, 8 * gap), _four_cells(plane, at + down, 8 * gap))
                d = join(top, low) * load(weights, 0, 128)
                if total(d) < floor:
                    d = full(np.float32(0), 128)
                else:
                    cap = np.float32(0.2) * np.sqrt(total(d * d))
                    d = where_less(d, cap, d, cap)
                    if root:
                        d = sqrt(d * (np.float32(1) / total(d)))
                    else:
                        d = d * (np.float32(1) / np.sqrt(total(d * d)))
                if out.itemsize == 1:
                    d = d * BYTE_SCALE + 0.5
                    d = where_less(d, 127, d, 127)
                store(row, 128 * (j * channels + c), d)


@gpu_kernel
def _describe_kernel(
    pooled: "Any", weights: "Any", out: "Any", count: "Any", rows: "Any", columns: "Any",
    channels: "Any", height: "Any", width: "Any", size: "Any", step: "Any", offset: "Any",
    floor: "Any", ROOT: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    k = tl.arange(0, 128)
    place = n // channels
    plane = place // (rows * columns) * channels + n % channels
    y = offset + step * (place // columns % rows)
    x = offset + step * (place % columns)
    first = (plane * 8 * height + y) * width + x
    entry = (k % 8 * height + k // 32 * size) * width + k // 8 % 4 * size
    inside = (n < count)[:, None]
    d = tl.load(pooled + first[:, None] + entry[None, :], inside, 0.0)
    d *= tl.load(weights + k)[None, :]
    flat = (tl.sum(d, 1) < floor)[:, None]
    d = tl.where(flat, 1.0, d)
    d = tl.minimum(d, 0.2 * tl.sqrt(tl.sum(d * d, 1))[:, None])
    d = tl.sqrt(d / tl.sum(d, 1)[:, None]) if ROOT else d / tl.sqrt(tl.sum(d * d, 1))[:, None]
    d = tl.where(flat, 0.0, d)
    if SCALE > 0:
        d = tl.minimum(d * SCALE + 0.5, 127.0)
    tl.store(out + n[:, None] * 128 + k[None, :], d.to(out.dtype.element_ty), inside)


def _shape(maps: Tensor, size: int, step: int, offset: int) -> tuple[int, ...]:
    images, channels, _, height, width = maps.shape
    rows = grid_length(height, size, step, offset)
    columns = grid_length(width, size, step, offset)
    return images, rows, columns, channels, 128


def _floor(size: int) -> float:
    """Return the sum of entries below which a descriptor has too little contrast."""
    return _MIN_CONTRAST * (3 * size + 1) ** 2


def _fake(maps: Tensor, size: int, step: int, offset: int, root: bool, int8: bool) -> Tensor:
    return maps.new_empty(_shape(maps, size, step, offset), dtype=torch.int8 if int8 else None)


def _cpu(maps: Tensor, size: int, step: int, offset: int, root: bool, int8: bool) -> Tensor:
    out = host_empty(*_shape(maps, size, step, offset), dtype=np.int8 if int8 else np.float32)
    if out.numel():
        taps, weights = _filters(size, maps.device)
        planes = maps.flatten(0, 1).contiguous()
        pitch = math.gcd(size, step)  # only these points are ever read
        rows, columns = (((n - 1) * step + 3 * size) // pitch + 1 for n in out.shape[1:3])
        pooled = host_empty(len(planes), rows, columns, 8, dtype=np.float32)
        _pool(planes, taps, offset, pitch, pooled)
        _describe(pooled, weights, size // pitch, step // pitch, _floor(size), root, out)
    return out


def _cuda(maps: Tensor, size: int, step: int, offset: int, root: bool, int8: bool) -> Tensor:
    out = _fake(maps, size, step, offset, root, int8)
    count = out.numel() // 128
    if count:
        taps, weights = _filters(size, maps.device)
        _describe_kernel[(math.ceil(count / 32),)](
            blur(maps, taps).contiguous(), weights, out, count, *out.shape[1:4], *maps.shape[3:],
            size, step, offset, _floor(size), ROOT=root, SCALE=BYTE_SCALE * int8, BLOCK=32,
            num_warps=8,
        )  # fmt: skip
    return out


_op = custom_op("sift_pool", cpu=_cpu, cuda=_cuda, fake=_fake)


def sift_pool(
    maps: Tensor, size: int, step: int, offset: int, *, root: bool = False, int8: bool = False
) -> Tensor:
    """Return the dense SIFT descriptors of one bin size.

    Args:
        maps: (B, C, 8, H, W) float32 gradient magnitudes, by orientation.
        size, step, offset: Bin size, grid step and first sampled point, in pixels.
        root: Finish with RootSIFT (l1, then square root) in place of the last l2 step.
        int8: Quantise by `BYTE_SCALE`.

    Returns:
        (B, rows, columns, C * 128), each channel normalised alone, at index
        32 * row + 8 * column + angle.
    """
    return _op(maps, size, step, offset, root, int8).flatten(3)
