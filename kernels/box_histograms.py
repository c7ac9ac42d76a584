"""Word histograms of many regions of many boxes, read from integral histograms."""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from brgpu.kernels.runtime import (
    INTERPRETING,
    Array,
    cpu_kernel,
    custom_op,
    gpu_kernel,
    host_empty,
    tl,
    triton,
)

# The modes say what becomes of a count c, in a region of area a and weight w.
COUNTS = 0  # w c
SATURATED = 1  # c / (c + w)
DENSITY = 2  # w c / a
ROOT = 3  # sqrt(w c / a)


class IntegralHistograms(NamedTuple):
    """The summed-area tables of word counts of several images, end to end.

    Attributes:
        tables: (sum of (rows + 1) (columns + 1), words) int16 counts, modulo 65,536.
        layout: (images, 2) int64: where each image's table starts, and its columns + 1.
    """

    tables: Tensor
    layout: Tensor


@cpu_kernel
def _integrate(words: Array, shapes: Array, layout: Array, out: Array) -> None:
    for i in numba.prange(len(shapes)):
        first, layers, rows, columns = shapes[i]
        grid = words[first : first + layers * rows * columns].reshape(layers, rows, columns)
        table = out[layout[i, 0] : layout[i, 0] + (rows + 1) * (columns + 1)]
        table[: columns + 1] = 0
        for y in range(rows):
            row = np.zeros(out.shape[1], np.int16)
            table[(y + 1) * (columns + 1)] = 0
            for x in range(columns):
                for layer in range(layers):
                    row[grid[layer, y, x]] += 1
                above = table[y * (columns + 1) + x + 1]
                here = table[(y + 1) * (columns + 1) + x + 1]
                for k in range(len(row)):
                    here[k] = above[k] + row[k]


def integral_histograms(maps: list[Tensor], words: int) -> IntegralHistograms:
    """Return the tables that `box_histograms` reads.

    Args:
        maps: For each image, (layers, rows, columns) int16 word numbers; under 65,536 in all.
        words: The size of the vocabulary.
    """
    shapes = torch.tensor([m.shape for m in maps])
    lengths = (shapes[:, 1:] + 1).prod(1)
    layout = torch.stack([lengths.cumsum(0) - lengths, shapes[:, 2] + 1], 1)
    if maps[0].is_cpu and not INTERPRETING:
        tables = host_empty(int(lengths.sum()), words, dtype=np.int16)
        sizes = shapes.prod(1)
        shapes = torch.column_stack([sizes.cumsum(0) - sizes, shapes])
        _integrate(torch.cat([m.flatten() for m in maps]), shapes, layout, tables)
        return IntegralHistograms(tables, layout)
    tables = maps[0].new_zeros(int(lengths.sum()), words)
    for grid, table in zip(maps, tables.split(lengths.tolist()), strict=True):
        cell_words = grid.permute(1, 2, 0).long()
        counts = grid.new_zeros(*grid.shape[1:], words, dtype=torch.int32)
        counts.scatter_add_(2, cell_words, torch.ones_like(cell_words, dtype=torch.int32))
        table.view(grid.shape[1] + 1, -1, words)[1:, 1:] = counts.cumsum_(0).cumsum_(1)
    return IntegralHistograms(tables, layout.to(tables.device))


@cpu_kernel
def _read(
    tables: Array,
    layout: Array,
    lines: Array,
    regions: Array,
    weights: Array,
    mode: int,
    out: Array,
) -> None:
    words = tables.shape[1]
    for n in numba.prange(len(lines)):
        first, pitch = layout[n]
        for r in range(len(regions)):
            x0, x1 = lines[n, 0, regions[r, 0]], lines[n, 0, regions[r, 2]]
            y0, y1 = lines[n, 1, regions[r, 1]], lines[n, 1, regions[r, 3]]
            top_left = tables[first + y0 * pitch + x0]
            top_right = tables[first + y0 * pitch + x1]
            bottom_left = tables[first + y1 * pitch + x0]
            bottom_right = tables[first + y1 * pitch + x1]
            part = out[n, r * words : (r + 1) * words]
            w = weights[r]
            if mode >= DENSITY:
                w /= np.float32(max((x1 - x0) * (y1 - y0), 1))
            for k in range(words):
                wrapped = bottom_right[k] - top_right[k] - bottom_left[k] + top_left[k]
                count = np.float32(np.uint16(wrapped))
                if mode == SATURATED:
                    part[k] = count / (count + w)
                else:
                    part[k] = np.sqrt(count * w) if mode == ROOT else count * w


@gpu_kernel
def _read_kernel(
    tables: "Any", layout: "Any", lines: "Any", regions: "Any", weights: "Any", out: "Any",
    width: "Any", R: tl.constexpr, G: tl.constexpr, K: tl.constexpr, BK: tl.constexpr,
    SATURATE: tl.constexpr, PER_AREA: tl.constexpr, SQRT: tl.constexpr,
) -> None:  # fmt: skip
    """A program reads region r of box n. There are R regions, G lines each way and K words."""
    n = (tl.program_id(0) // R).to(tl.int64)
    r = tl.program_id(0) % R
    k = tl.arange(0, BK)
    xs = lines + 2 * G * n
    ys = xs + G
    region = regions + 4 * r
    x0, x1 = tl.load(xs + tl.load(region)), tl.load(xs + tl.load(region + 2))
    y0, y1 = tl.load(ys + tl.load(region + 1)), tl.load(ys + tl.load(region + 3))
    table = tables + tl.load(layout + 2 * n) * K + k
    pitch = tl.load(layout + 2 * n + 1)
    top = table + y0 * pitch * K
    bottom = table + y1 * pitch * K
    wrapped = tl.load(bottom + x1 * K, k < K, 0) - tl.load(bottom + x0 * K, k < K, 0)
    wrapped += tl.load(top + x0 * K, k < K, 0) - tl.load(top + x1 * K, k < K, 0)
    count = (wrapped.to(tl.int32) & 0xFFFF).to(tl.float32)
    w = tl.load(weights + r)
    if PER_AREA:
        w /= tl.maximum((x1 - x0) * (y1 - y0), 1)
    value = count / (count + w) if SATURATE else count * w
    tl.store(out + n * width + r * K + k, tl.sqrt(value) if SQRT else value, k < K)


def _fake(
    tables: Tensor, layout: Tensor, lines: Tensor, regions: Tensor, weights: Tensor, mode: int,
    extra: Tensor,
) -> Tensor:  # fmt: skip
    out = weights.new_empty(len(lines), len(regions) * tables.shape[1] + extra.shape[1])
    out[:, len(regions) * tables.shape[1] :] = extra
    return out


def _cpu(
    tables: Tensor, layout: Tensor, lines: Tensor, regions: Tensor, weights: Tensor, mode: int,
    extra: Tensor,
) -> Tensor:  # fmt: skip
    out = _fake(tables, layout, lines, regions, weights, mode, extra)
    _read(tables, layout, lines, regions, weights, mode, out)
    return out


def _cuda(
    tables: Tensor, layout: Tensor, lines: Tensor, regions: Tensor, weights: Tensor, mode: int,
    extra: Tensor,
) -> Tensor:  # fmt: skip
    out = _fake(tables, layout, lines, regions, weights, mode, extra)
    words = tables.shape[1]
    if len(out):
        _read_kernel[(len(out) * len(regions),)](
            tables, layout, lines, regions, weights, out, out.shape[1], R=len(regions),
            G=lines.shape[2], K=words, BK=triton.next_power_of_2(words), SATURATE=mode == SATURATED,
            PER_AREA=mode >= DENSITY, SQRT=mode == ROOT, num_warps=1,
        )  # fmt: skip
    return out


_op = custom_op("box_histograms", cpu=_cpu, cuda=_cuda, fake=_fake)


def box_histograms(
    tables: Tensor, layout: Tensor, lines: Tensor, regions: Tensor, weights: Tensor, mode: int,
    extra: Tensor,
) -> Tensor:  # fmt: skip
    """Return the histograms of R regions of each of N boxes, concatenated.

    Args:
        tables, layout: From `integral_histograms`, with the (N, 2) layout of each box's image.
        lines: (N, 2, G) int32: x and y of a grid on each box, ascending, within its table.
        regions: (R, 4) int32: left, top, right and bottom line of each region.
        weights, mode: (R,) float32, and one of COUNTS, SATURATED, DENSITY and ROOT.
        extra: (N, E) columns to append.

    Returns:
        (N, R * words + E) float32.
    """
    return _op(tables, layout.contiguous(), lines.contiguous(), regions, weights, mode, extra)
