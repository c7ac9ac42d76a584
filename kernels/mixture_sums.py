"""The sufficient statistics of a Gaussian mixture, for EM and for Fisher vectors."""

import math
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from brgpu.kernels.runtime import Array, cpu_function, cpu_kernel, custom_op, scratch_bytes
from brgpu.kernels.simd import LANES, dot_bytes, full, load, store, total, where_less

_NEGLIGIBLE = math.log(1e-5)  # the CPU path drops posteriors this far below a descriptor's best


@cpu_function
def _project(x: Array, basis: Array, scale: Array, shift: Array, tile: Array, z: Array) -> None:
    """Project up to LANES descriptors into the columns of `z`, and put the squares below them.

    `x` and `basis` pack four bytes in each int32, and `tile` is scratch space.
    """
    for lane in range(len(x)):
        for d in range(x.shape[1]):
            tile[d, lane] = x[lane, d]
    dots = np.empty(LANES, np.int32)
    for j in range(len(basis)):
        sums = full(np.int32(0), LANES)
        for d in range(len(tile)):
            sums = dot_bytes(sums, load(tile, d * LANES, LANES), basis[j, d])
        store(dots, 0, sums)
        for lane in range(LANES):
            value = np.float32(dots[lane]) * scale[j] + shift[j]
            z[j, lane] = value
            z[len(basis) + j, lane] = value * value


@cpu_function
def _logits(z: Array, planes: Array, offsets: Array, logits: Array) -> Any:
    """Fill the (K, LANES) log densities, four Gaussians at a time, and return each lane's best."""
    best = full(np.float32(-np.inf), LANES)
    last = len(planes) - 1
    for k0 in range(0, last + 1, 4):
        k1 = min(k0 + 1, last)
        k2 = min(k0 + 2, last)
        k3 = min(k0 + 3, last)
        sum0 = full(offsets[k0], LANES)
        sum1 = full(offsets[k1], LANES)
        sum2 = full(offsets[k2], LANES)
        sum3 = full(offsets[k3], LANES)
        for j in range(len(z)):
            v = load(z, j * LANES, LANES)
            sum0 = sum0 + v * planes[k0, j]
            sum1 = sum1 + v * planes[k1, j]
            sum2 = sum2 + v * planes[k2, j]
            sum3 = sum3 + v * planes[k3, j]
        store(logits, k0 * LANES, sum0)
        store(logits, k1 * LANES, sum1)
        store(logits, k2 * LANES, sum2)
        store(logits, k3 * LANES, sum3)
    for k in range(last + 1):
        v = load(logits, k * LANES, LANES)
        best = where_less(best, v, v, best)
    return best


@cpu_kernel
def _accumulate(
    x: Array, basis: Array, scale: Array, shift: Array, planes: Array, offsets: Array, out: Array
) -> None:
    """Add each job's share of the statistics to its own (K, 2 d + 1) matrix in `out`."""
    count, width = planes.shape
    for job in numba.prange(len(out)):
        sums = out[job]
        tile = np.zeros((x.shape[1], LANES), np.int32)
        z = np.empty((width, LANES), np.float32)
        rows = np.ones((LANES, width + 1), np.float32)  # z transposed
        logits = np.empty((count, LANES), np.float32)
        masses = np.empty(LANES, np.float32)
        kept = np.empty(count * LANES + 1, np.int32)
        for first in range(np.int64(job) * LANES, len(x), len(out) * LANES):
            part = x[first : first + LANES]
            _project(part, basis, scale, shift, tile, z)
            best = _logits(z, planes, offsets, logits)
            # List the n pairs of a Gaussian and a descriptor whose posterior is not negligible.
            n = 0
            for k in range(count):
                v = load(logits, k * LANES, LANES) - best
                if total(where_less(_NEGLIGIBLE, v, 1, 0)) > 0:
                    store(logits, k * LANES, v)
                    for lane in range(len(part)):
                        kept[n] = k * LANES + lane
                        n += logits[k, lane] > np.float32(_NEGLIGIBLE)
            # Take their exponentials, and sum those of each descriptor.
            masses[:] = 0
            for i in range(n):
                k = kept[i] // LANES
                lane = kept[i] % LANES
                logits[k, lane] = np.exp(logits[k, lane])
                masses[lane] += logits[k, lane]
            for lane in range(len(part)):
                for j in range(width):
                    rows[lane, j] = z[j, lane]
            # Add each descriptor to its Gaussians, weighted by the posterior q.
            for i in range(n):
                k = kept[i] // LANES
                lane = kept[i] % LANES
                q = logits[k, lane] / masses[lane]
                for j in range(0, width, 16):
                    at = k * (width + 1) + j
                    store(sums, at, load(sums, at, 16) + load(rows, lane * (width + 1) + j, 16) * q)
                sums[k, width] += q


def _fake(
    x: Tensor, basis: Tensor, scale: Tensor, shift: Tensor, planes: Tensor, offsets: Tensor
) -> Tensor:
    return planes.new_zeros(len(planes), planes.shape[1] + 1)


def _cpu(
    x: Tensor, basis: Tensor, scale: Tensor, shift: Tensor, planes: Tensor, offsets: Tensor
) -> Tensor:
    out = planes.new_zeros(torch.get_num_threads(), len(planes), planes.shape[1] + 1)
    _accumulate(x.view(torch.int32), basis.view(torch.int32), scale, shift, planes, offsets, out)
    return out.sum(0)


def _cuda(
    x: Tensor, basis: Tensor, scale: Tensor, shift: Tensor, planes: Tensor, offsets: Tensor
) -> Tensor:
    out = _fake(x, basis, scale, shift, planes, offsets)
    for part in x.split(scratch_bytes(x.device) // (16 * len(planes))):
        z = torch.addmm(shift, part.float(), basis.T * scale)
        z = torch.cat([z, z * z, torch.ones_like(z[:, :1])], 1)
        out.addmm_(torch.addmm(offsets, z[:, :-1], planes.T).softmax(1).T, z)
    return out


_op = custom_op("mixture_sums", cpu=_cpu, cuda=_cuda, fake=_fake)


def mixture_sums(
    x: Tensor, basis: Tensor, scale: Tensor, shift: Tensor, planes: Tensor, offsets: Tensor
) -> Tensor:
    """Return sum_n q[n, k] (z, z^2, 1), for z = (basis x[n]) scale + shift and posteriors q.

    Args:
        x: (N, D) int8 descriptors in 0..127; D is a multiple of 4.
        basis, scale, shift: (d, D) int8 and twice (d,) float32; d is a multiple of 8.
        planes, offsets: (K, 2 d) and (K,): q[n] = softmax(planes (z, z^2) + offsets).

    Returns:
        (K, 2 d + 1) float32.
    """
    if len(basis) % 8 or x.shape[1] != basis.shape[1] or planes.shape[1] != 2 * len(basis):
        raise ValueError(f"Shapes {x.shape}, {basis.shape} and {planes.shape} do not fit.")
    return _op(x.contiguous(), basis.contiguous(), scale, shift, planes.contiguous(), offsets)
