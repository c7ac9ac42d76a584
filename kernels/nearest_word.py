"""Word assignment: the nearest int8 word to each int8 descriptor, with no distance matrix."""

import math
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.kernels.runtime import Array, cpu_function, cpu_kernel, custom_op, gpu_kernel, tl
from brgpu.kernels.simd import LANES, dot_bytes, full, load, store, where_less

_FAR = 2**30  # above any squared distance of 7-bit vectors shorter than 66,000


@cpu_function
def _tiles_by_cell(cells: Array, count: int) -> tuple[Array, Array]:
    """Group descriptors by their cell, which is the number of their nearest centre.

    Returns:
        (tiles, LANES) row numbers, padded with -1, and the (tiles,) cell of each tile.
    """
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
    """Return each lane's least distance and nearest word, once `word` is taken into account."""
    distance = norm - (dots + dots)  # less |x|^2, which is the same for all words
    return where_less(distance, best, distance, best), where_less(distance, best, word, found)


@cpu_kernel
def _assign(
    x: Array, words: Array, norms: Array, rows: Array, cells: Array, lists: Array, out: Array
) -> None:
    """Compare a tile of descriptors, one in each lane, with four words at a time.

    `x` and `words` pack four bytes in each int32.
    """
    depth = x.shape[1]
    for t in numba.prange(len(rows)):
        tile = np.empty((depth, LANES), np.int32)
        result = np.empty(LANES, np.int32)
        for lane in range(LANES):
            row = x[max(rows[t, lane], 0)]
            for d in range(depth):
                tile[d, lane] = row[d]
        best = full(np.int32(_FAR), LANES)
        found = full(np.int32(0), LANES)
        listed = lists[cells[t]]
        for k in range(0, len(listed), 4):
            word0 = listed[k]
            word1 = listed[k + 1]
            word2 = listed[k + 2]
            word3 = listed[k + 3]
            dot0 = dot1 = dot2 = dot3 = full(np.int32(0), LANES)
            for d in range(depth):
                v = load(tile, d * LANES, LANES)
                dot0 = dot_bytes(dot0, v, words[word0, d])
                dot1 = dot_bytes(dot1, v, words[word1, d])
                dot2 = dot_bytes(dot2, v, words[word2, d])
                dot3 = dot_bytes(dot3, v, words[word3, d])
            best, found = _keep_nearer(best, found, dot0, norms[word0], word0)
            best, found = _keep_nearer(best, found, dot1, norms[word1], word1)
            best, found = _keep_nearer(best, found, dot2, norms[word2], word2)
            best, found = _keep_nearer(best, found, dot3, norms[word3], word3)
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
        cells = torch.zeros(len(x), dtype=torch.int32)
        lists = torch.arange(len(words))[None]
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
        x, words, _norms(words), out, len(x), K=len(words), D=words.shape[1], FAR=_FAR, BN=128,
        BK=64, num_warps=8, num_stages=2,
    )  # fmt: skip
    return out


_op = custom_op("nearest_word", cpu=_cpu, cuda=_cuda, fake=_fake)


def nearest_word(
    x: Tensor, words: Tensor, centres: Tensor | None = None, lists: Tensor | None = None
) -> Tensor:
    """Return argmin_k |x[n] - words[k]|^2 (VISOR section 2.1), in exact integer arithmetic.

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
