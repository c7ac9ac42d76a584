"""Word assignment: the nearest int8 word to each int8 descriptor, with no distance matrix."""

import math
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.kernels.runtime import cpu_function, cpu_kernel, custom_op, gpu_kernel, tl
from brgpu.kernels.simd import LANES, dot_bytes, full, load, store, where_less

_FAR = 2**30  # above any squared distance of 7-bit vectors shorter than 66,000


@cpu_function
def _tiles_by_cell(cells: Any, count: int) -> tuple[Any, Any]:
    """Counting sort into (tiles, LANES) row numbers, padded with -1, and each tile's cell."""
    sizes = np.bincount(cells, minlength=count)
    tiles = (sizes + LANES - 1) // LANES
    free = (np.cumsum(tiles) - tiles) * LANES
    rows = np.full(tiles.sum() * LANES, -1, np.int64)
    for n in range(len(cells)):
        rows[free[cells[n]]] = n
        free[cells[n]] += 1
    return rows.reshape(-1, LANES), np.repeat(np.arange(count), tiles)


@cpu_function
def _keep_nearer(best: Any, found: Any, dots: Any, norm: int, word: int) -> tuple[Any, Any]:
    distance = norm - (dots + dots)
    return where_less(distance, best, distance, best), where_less(distance, best, word, found)


@cpu_kernel
def _assign(x: Any, words: Any, norms: Any, rows: Any, cells: Any, lists: Any, out: Any) -> None:
    """One descriptor a lane, four words at a time. `x` and `words` hold four bytes an int32."""
    depth = x.shape[1]
    for t in numba.prange(len(rows)):
        tile, result = np.empty((depth, LANES), np.int32), np.empty(LANES, np.int32)
        for lane in range(LANES):
            row = x[max(rows[t, lane], 0)]
            for d in range(depth):
                tile[d, lane] = row[d]
        best, found = full(np.int32(_FAR), LANES), full(np.int32(0), LANES)
        listed = lists[cells[t]]
        for k in range(0, len(listed), 4):
            a, b, c, e = listed[k], listed[k + 1], listed[k + 2], listed[k + 3]
            sa = sb = sc = se = full(np.int32(0), LANES)
            for d in range(depth):
                v = load(tile, d * LANES, LANES)
                sa, sb = dot_bytes(sa, v, words[a, d]), dot_bytes(sb, v, words[b, d])
                sc, se = dot_bytes(sc, v, words[c, d]), dot_bytes(se, v, words[e, d])
            best, found = _keep_nearer(best, found, sa, norms[a], a)
            best, found = _keep_nearer(best, found, sb, norms[b], b)
            best, found = _keep_nearer(best, found, sc, norms[c], c)
            best, found = _keep_nearer(best, found, se, norms[e], e)
        store(result, 0, found)
        for lane in range(LANES):
            if rows[t, lane] >= 0:
                out[rows[t, lane]] = result[lane]


@gpu_kernel
def _assign_kernel(
    x: "Any", words: "Any", norms: "Any", out: "Any", count: "Any", K: tl.constexpr,
    D: tl.constexpr, FAR: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)
    best = tl.full((BN,), FAR, tl.int32)
    found = tl.zeros((BN,), tl.int32)
    for first in range(0, K, BK):
        k = first + tl.arange(0, BK)
        dots = tl.zeros((BN, BK), tl.int32)
        for part in tl.static_range(0, D, 128):
            d = part + tl.arange(0, 128)
            a = tl.load(x + n[:, None] * D + d[None, :], (n < count)[:, None], 0)
            b = tl.load(words + k[None, :] * D + d[:, None], (k < K)[None, :], 0)
            dots = tl.dot(a, b, dots, out_dtype=tl.int32)
        distance = tl.load(norms + k, k < K, FAR)[None, :] - 2 * dots
        nearest, which = tl.min(distance, 1, return_indices=True)
        found = tl.where(nearest < best, first + which, found)
        best = tl.minimum(nearest, best)
    tl.store(out + n, found, n < count)


def _norms(words: Tensor) -> Tensor:
    return words.int().square().sum(1, dtype=torch.int32)


def _fake(x: Tensor, words: Tensor, centres: Tensor | None, lists: Tensor | None) -> Tensor:
    return x.new_empty(len(x), dtype=torch.int32)


def _cpu(x: Tensor, words: Tensor, centres: Tensor | None, lists: Tensor | None) -> Tensor:
    if centres is None or lists is None:
        cells, lists = torch.zeros(len(x), dtype=torch.int32), torch.arange(len(words))[None]
    else:
        cells = _cpu(x, centres, None, None)
    lists = F.pad(lists.int(), (0, -lists.shape[1] % 4))  # word 0 again changes nothing
    out = _fake(x, words, None, None)
    rows, tile_cells = _tiles_by_cell(cells.numpy(), len(lists))
    _assign(
        x.view(torch.int32), words.view(torch.int32), _norms(words), rows, tile_cells, lists, out
    )
    return out


def _cuda(x: Tensor, words: Tensor, centres: Tensor | None, lists: Tensor | None) -> Tensor:
    out = _fake(x, words, None, None)
    _assign_kernel[(math.ceil(len(x) / 128),)](
        x, words, _norms(words), out, len(x), *words.shape, _FAR, BN=128, BK=64, num_warps=8,
        num_stages=2,
    )  # fmt: skip
    return out


_op = custom_op("nearest_word", cpu=_cpu, cuda=_cuda, fake=_fake)


def nearest_word(
    x: Tensor, words: Tensor, centres: Tensor | None = None, lists: Tensor | None = None
) -> Tensor:
    """argmin_k |x[n] - words[k]|^2 (VISOR section 2.1), in exact integer arithmetic.

    Args:
        x, words: (N, D) and (K, D) int8 in 0..127; D is a multiple of 128.
        centres, lists: (G, D) int8 and (G, L) word numbers: a shortcut for the CPU, which then
            compares a descriptor only with the list of its nearest centre. Tensor cores are
            faster on all words, and ignore it.

    Returns:
        (N,) int32; of equally near words, the first.
    """
    if x.shape[1] != words.shape[1] or x.shape[1] % 128:
        raise ValueError(f"Need (N, D) and (K, D) with D in 128s, got {x.shape} and {words.shape}.")
    if not len(x):
        return _fake(x, words, None, None)
    return _op(x.contiguous(), words.contiguous(), centres, lists)
