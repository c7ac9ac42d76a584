"""The RBF-chi-squared kernel (Branch&Rank section 4.4), as a matrix and as a fused SVM score.

    d(x, z) = sum_k (x_k - z_k)^2 / (x_k + z_k) = sum x + sum z - 4 sum_k 1 / (1/x_k + 1/z_k)

With the reciprocals stored, four terms of the last sum share one division. The CPU path also
skips the bins that are empty in x, which add nothing to it.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.kernels.runtime import (
    Array,
    cpu_function,
    cpu_kernel,
    custom_op,
    gpu_kernel,
    host_empty,
    tl,
)
from brgpu.kernels.simd import LANES, extreme, load, store, where_less

# Inputs are scaled so that z's largest sum is _TOP, and raised to at least 1 / _EMPTY. A product of
# four sums of reciprocals then stays within float32, and an empty bin adds 2^-54 of the largest.
_TOP = 2.0**26
_EMPTY = 2.0**28
_BINS = 8192 // LANES  # a block of z's reciprocals takes 32 kB, and stays in the L1 cache
_TILE = 64  # rows of z that are stored together
_ROWS = 512  # rows of x that share one block


class PackedHistograms(NamedTuple):
    """M histograms of K bins, laid out for `chi2_score`.

    Attributes:
        tiles: (ceil(M / 64), K, 64) float32 or bfloat16, padded with zeros.
        sums: (M,) float32 sum of each histogram.
    """

    tiles: Tensor
    sums: Tensor


@cpu_kernel
def _list_bins(x: Array, scale: float, places: Array, inverses: Array, counts: Array) -> None:
    """List the occupied bins of each row of x, block by block, padded to a multiple of four.

    `places` and `inverses` are (blocks, rows, _BINS + 4), and get each bin's offset in a block of z
    and its scaled reciprocal. `counts` is (blocks, rows), and gets the lengths of the lists.
    """
    all_places = np.arange(0, _BINS * LANES, LANES).astype(np.int32)
    for n in numba.prange(len(x)):
        for block in range(len(counts)):
            at = (block * places.shape[1] + np.int64(n)) * places.shape[2]
            first = block * _BINS
            length = min(_BINS, x.shape[1] - first)
            start = np.int64(n) * x.shape[1] + first
            if length == _BINS and extreme(load(x, start, _BINS), False) > 0:  # no bin is empty
                count = length
                store(places, at, load(all_places, 0, _BINS))
                values = load(x, start, _BINS)
            else:
                count = 0
                for k in range(length):
                    places[block, n, count] = k * LANES
                    inverses[block, n, count] = x[n, first + k]
                    count += x[n, first + k] > 0
                while count % 4:
                    places[block, n, count] = 0
                    inverses[block, n, count] = 0
                    count += 1
                values = load(inverses, at, _BINS)
            values = values * scale
            store(inverses, at, 1 / where_less(1 / _EMPTY, values, values, 1 / _EMPTY))
            counts[block, n] = count


@cpu_function
def _invert_block(z: Array, first: int, scale: float, block: Array) -> None:
    """Write the reciprocals of z[:, first : first + LANES] to `block`. uint16 means bfloat16."""
    for k in range(len(z)):
        for m in range(LANES):
            value = z[k, first + m]
            real = np.uint32(np.uint32(value) << 16).view(np.float32) if z.itemsize == 2 else value
            block[k, m] = real
    for at in range(0, len(z) * LANES, LANES):
        v = load(block, at, LANES) * scale
        store(block, at, 1 / where_less(v, 1 / _EMPTY, 1 / _EMPTY, v))


@cpu_kernel
def _sum_terms(
    places: Array, inverses: Array, counts: Array, z: Array, scale: float, x_sums: Array,
    z_sums: Array, gamma: float, weights: Array, out: Array,
) -> None:  # fmt: skip
    """Write distances to `out` or, if there are `weights`, a partial score for each job."""
    blocks, rows = counts.shape
    for t in numba.prange((len(z_sums) + LANES - 1) // LANES):
        first = int(np.int64(t)) * LANES
        tile = np.ones((_BINS, LANES), np.float32)
        sums = np.zeros((rows, LANES), np.float32)
        for block in range(blocks):
            part = z[first // _TILE, block * _BINS : (block + 1) * _BINS]
            _invert_block(part, first % _TILE, scale, tile)
            for n in range(rows):
                acc = load(sums, n * LANES, LANES)
                for k in range(0, counts[block, n], 4):
                    a = load(tile, places[block, n, k], LANES) + inverses[block, n, k]
                    b = load(tile, places[block, n, k + 1], LANES) + inverses[block, n, k + 1]
                    c = load(tile, places[block, n, k + 2], LANES) + inverses[block, n, k + 2]
                    d = load(tile, places[block, n, k + 3], LANES) + inverses[block, n, k + 3]
                    ab = a * b
                    cd = c * d
                    acc = acc + ((a + b) * cd + (c + d) * ab) / (ab * cd)  # 1/a + 1/b + 1/c + 1/d
                store(sums, n * LANES, acc)
        for n in range(rows):
            score = np.float32(0)
            for m in range(min(LANES, len(z_sums) - first)):
                d2 = x_sums[n] + z_sums[first + m] - np.float32(4 / scale) * sums[n, m]
                d2 = max(d2, np.float32(0))
                if len(weights):
                    score += weights[first + m] * np.exp(np.float32(-gamma) * d2)
                else:
                    out[n, first + m] = d2
            if len(weights):
                out[n, t] = score


@gpu_kernel
def _pair_sum(x: "Any", z: "Any", k: "Any", n: "Any", m: "Any", N: "Any", M: "Any") -> "Any":
    return tl.load(x + k * N + n)[:, None] + tl.load(z + k * M + m)[None, :]


@gpu_kernel
def _chi2_kernel(
    x: "Any", z: "Any", scale: "Any", x_sums: "Any", z_sums: "Any", weights: "Any", out: "Any",
    gamma: "Any", N: "Any", M: "Any", K: tl.constexpr, FUSED: tl.constexpr, B: tl.constexpr,
) -> None:  # fmt: skip
    """`x` and `z` are (K, N) and (K, M) reciprocals, with K a multiple of four."""
    across = tl.cdiv(M, B)
    rows = (tl.program_id(0) // across).to(tl.int64) * B + tl.arange(0, B)
    columns = tl.program_id(0) % across * B + tl.arange(0, B)
    n = tl.minimum(rows, N - 1)
    m = tl.minimum(columns, M - 1)
    acc = tl.zeros((B, B), tl.float32)
    for _ in range(0, K, 4):
        a = _pair_sum(x, z, 0, n, m, N, M)
        b = _pair_sum(x, z, 1, n, m, N, M)
        c = _pair_sum(x, z, 2, n, m, N, M)
        d = _pair_sum(x, z, 3, n, m, N, M)
        ab = a * b
        cd = c * d
        acc += ((a + b) * cd + (c + d) * ab) / (ab * cd)
        x += 4 * N
        z += 4 * M
    d2 = tl.load(x_sums + n)[:, None] + tl.load(z_sums + m)[None, :] - 4 / tl.load(scale) * acc
    d2 = tl.maximum(d2, 0.0)
    if FUSED:
        terms = tl.exp(-gamma * d2) * tl.load(weights + columns, columns < M, 0.0)[None, :]
        score = tl.sum(terms, 1)
        tl.store(out + rows * across + tl.program_id(0) % across, score, rows < N)
    else:
        inside = (rows < N)[:, None] & (columns < M)[None, :]
        tl.store(out + rows[:, None] * M + columns[None, :], d2, inside)


def _scale(z_sums: Tensor) -> Tensor:
    return _TOP / z_sums.max().clamp(min=2.0**-100)


def _fake(x: Tensor, z: Tensor, z_sums: Tensor, weights: Tensor | None, gamma: float) -> Tensor:
    return x.new_empty((len(x), len(z_sums)) if weights is None else (len(x),))


def _cpu(x: Tensor, z: Tensor, z_sums: Tensor, weights: Tensor | None, gamma: float) -> Tensor:
    x_sums = x.sum(1)
    scale = float(_scale(z_sums))
    columns = len(z_sums) if weights is None else math.ceil(len(z_sums) / LANES)
    out = host_empty(len(x), columns, dtype=np.float32)
    blocks = math.ceil(x.shape[1] / _BINS)
    places = np.empty((blocks, min(len(x), _ROWS), _BINS + 4), np.int32)
    inverses = np.empty(places.shape, np.float32)
    tiles = z.view(torch.uint16) if z.itemsize == 2 else z  # NumPy has no bfloat16
    factors = x.new_empty(0) if weights is None else weights
    for i in range(0, len(x), _ROWS):
        part = x[i : i + _ROWS]
        counts = np.empty((blocks, len(part)), np.int32)
        _list_bins(part, scale, places, inverses, counts)
        _sum_terms(
            places, inverses, counts, tiles, scale, x_sums[i:], z_sums, gamma, factors, out[i:]
        )
    return out if weights is None else out.sum(1)


def _reciprocals(columns: Tensor, scale: Tensor) -> Tensor:
    """Scale and invert (K, N) histograms, with empty bins added up to a multiple of four."""
    padded = F.pad(columns.float() * scale, (0, 0, 0, -len(columns) % 4))
    return padded.clamp_(min=1 / _EMPTY).reciprocal_().contiguous()


def _cuda(x: Tensor, z: Tensor, z_sums: Tensor, weights: Tensor | None, gamma: float) -> Tensor:
    scale = _scale(z_sums)
    rx = _reciprocals(x.T, scale)
    rz = _reciprocals(z.transpose(0, 1).flatten(1)[:, : len(z_sums)], scale)
    out = x.new_empty(len(x), len(z_sums) if weights is None else len(z))
    _chi2_kernel[(math.ceil(len(x) / _TILE) * len(z),)](
        rx, rz, scale, x.sum(1), z_sums, z_sums if weights is None else weights, out, gamma,
        len(x), len(z_sums), K=len(rx), FUSED=weights is not None, B=_TILE, num_warps=8,
    )  # fmt: skip
    return out if weights is None else out.sum(1)


_op = custom_op("chi2", cpu=_cpu, cuda=_cuda, fake=_fake)


@torch.no_grad()
def chi2_pack(z: Tensor) -> PackedHistograms:
    """Lay out (M, K) histograms for `chi2_score`.

    bfloat16 stays as it is, at half the size; anything else becomes float32.
    """
    z = z if z.dtype == torch.bfloat16 else z.float()
    tiles = F.pad(z, (0, 0, 0, -len(z) % _TILE)).unflatten(0, (-1, _TILE))
    return PackedHistograms(tiles.mT.contiguous(), z.sum(1, dtype=torch.float32))


@torch.no_grad()
def _run(x: Tensor, tiles: Tensor, sums: Tensor, weights: Tensor | None, gamma: float) -> Tensor:
    fits = x.ndim == 2 and tiles.shape == (math.ceil(len(sums) / _TILE), x.shape[1], _TILE)
    if not fits or (weights is not None and weights.shape != sums.shape):
        raise ValueError(f"Histograms {tuple(x.shape)} do not fit the tiles {tuple(tiles.shape)}.")
    x = x.float().contiguous()
    if not x.numel() or not tiles.numel():
        return _fake(x, tiles, sums, weights, gamma).zero_()
    return _op(x, tiles, sums, weights, gamma)


def chi2_distance(x: Tensor, z: Tensor) -> Tensor:
    """Return the chi-squared distance d between every pair of histograms, with no factor 1/2.

    Args:
        x, z: (N, K) and (M, K), non-negative. A bin that is empty in both adds 0.

    Returns:
        (N, M) float32. The absolute error is about 1e-6 of sum x + sum z.

    >>> chi2_distance(torch.eye(2), torch.eye(2)).round(decimals=5).tolist()
    [[0.0, 2.0], [2.0, 0.0]]
    """
    if x.ndim != 2 or x.shape[1:] != z.shape[1:] or x.device != z.device:
        raise ValueError(
            f"Need (N, K) and (M, K) on one device, got {tuple(x.shape)} on {x.device} "
            f"and {tuple(z.shape)} on {z.device}."
        )
    if 4 * len(x) < len(z) and len(x) >= _TILE:  # packing is the dearer preparation
        return _run(z, *chi2_pack(x), None, 0.0).T.contiguous()
    return _run(x, *chi2_pack(z), None, 0.0)


def chi2_kernel(x: Tensor, z: Tensor, gamma: float) -> Tensor:
    """Return the RBF-chi-squared kernel between every pair of histograms.

    k[n, m] = exp(-gamma sum_k (x[n, k] - z[m, k])^2 / (x[n, k] + z[m, k])), with no factor 1/2,
    as in scikit-learn's `chi2_kernel`. A bin that is empty in both histograms adds 0 to the sum.

    Args:
        x: (N, K) finite, non-negative histograms, on the CPU or a GPU. They need not sum to 1.
        z: (M, K) histograms of the same kind, on the same device.
        gamma: How fast the kernel falls with distance. One over the median distance is usual.

    Returns:
        (N, M) float32 on that device, without gradients.

    Raises:
        ValueError: If an entry is negative or not finite, or the shapes or devices differ.

    Example:
        >>> import brgpu, torch
        >>> histograms = torch.tensor([[1.0, 0.0], [0.5, 0.5]])
        >>> brgpu.chi2_kernel(histograms, histograms, gamma=1.0).round(decimals=2)
        tensor([[1.0000, 0.5100],
                [0.5100, 1.0000]])
    """
    for histograms in (x, z):
        if not histograms.numel():
            continue
        low, high = histograms.aminmax()
        if not (low >= 0 and high.isfinite()):
            raise ValueError("The chi-squared kernel needs finite, non-negative histograms.")
    return chi2_distance(x, z).mul_(-gamma).exp_()


def chi2_score(x: Tensor, packed: PackedHistograms, weights: Tensor, gamma: float) -> Tensor:
    """Return chi2_kernel(x, z, gamma) @ weights, without storing the matrix.

    Args:
        x: (N, K) histograms.
        packed: `chi2_pack(z)`, for (M, K) histograms z.
        weights: (M,) weight of each row of z.
        gamma: As in `chi2_kernel`.

    Returns:
        (N,) float32.
    """
    return _run(x, *packed, weights.float().contiguous(), gamma)
