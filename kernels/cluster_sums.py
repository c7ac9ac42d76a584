"""The sum and the size of every cluster: the update step of k-means."""

import numba
import torch
from torch import Tensor

from brgpu.kernels.runtime import Array, cpu_kernel, custom_op, scratch_bytes

_TOGETHER = 8  # clusterings in one job, whose entries in a row of x share cache lines


@cpu_kernel
def _add(x: Array, nearest: Array, out: Array) -> None:
    count, problems, depth = x.shape
    for job in numba.prange((problems + _TOGETHER - 1) // _TOGETHER):
        for n in range(count):
            for m in range(job * _TOGETHER, min((job + 1) * _TOGETHER, problems)):
                k = nearest[n, m]
                for d in range(depth):
                    out[m, k, d] += x[n, m, d]
                out[m, k, depth] += 1


def _fake(x: Tensor, nearest: Tensor, k: int) -> Tensor:
    return x.new_zeros(x.shape[1], k, x.shape[2] + 1, dtype=torch.float32)


def _cpu(x: Tensor, nearest: Tensor, k: int) -> Tensor:
    out = _fake(x, nearest, k)
    _add(x.contiguous(), nearest.contiguous(), out)
    return out


def _cuda(x: Tensor, nearest: Tensor, k: int) -> Tensor:
    out = _fake(x, nearest, k)
    first = torch.arange(x.shape[1], device=x.device) * k
    rows = max(1, scratch_bytes(x.device) // (16 * x[0].numel()))
    for part, clusters in zip(x.split(rows), nearest.split(rows), strict=True):
        counted = torch.nn.functional.pad(part.float(), (0, 1), value=1)
        out.flatten(0, 1).index_add_(0, (clusters + first).flatten(), counted.flatten(0, 1))
    return out


_op = custom_op("cluster_sums", cpu=_cpu, cuda=_cuda, fake=_fake)


def cluster_sums(x: Tensor, nearest: Tensor, k: int) -> Tensor:
    """Return the sum and the size of each cluster, in M independent clusterings.

    Args:
        x: (N, M, d) points.
        nearest: (N, M) cluster of each point, below `k`.
        k: The number of clusters.

    Returns:
        (M, k, d + 1) float32: each cluster's sum, followed by its size.
    """
    return _op(x, nearest, k)
