"""The sum and the size of every cluster: the update step of k-means."""

from typing import Any

import numba
import torch
from torch import Tensor

from brgpu.kernels.runtime import cpu_kernel, custom_op, scratch_bytes

_TOGETHER = 8  # problems a job: their entries of a row share cache lines


@cpu_kernel
def _add(x: Any, nearest: Any, out: Any) -> None:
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
    _add(x.contiguous(), nearest.contiguous(), out := _fake(x, nearest, k))
    return out


def _cuda(x: Tensor, nearest: Tensor, k: int) -> Tensor:
    out, first = _fake(x, nearest, k), torch.arange(x.shape[1], device=x.device) * k
    rows = max(1, scratch_bytes(x.device) // (16 * x[0].numel()))
    for part, own in zip(x.split(rows), nearest.split(rows), strict=True):
        counted = torch.nn.functional.pad(part.float(), (0, 1), value=1)
        out.flatten(0, 1).index_add_(0, (own + first).flatten(), counted.flatten(0, 1))
    return out


_op = custom_op("cluster_sums", cpu=_cpu, cuda=_cuda, fake=_fake)


def cluster_sums(x: Tensor, nearest: Tensor, k: int) -> Tensor:
    """(N, M, d) points and their (N, M) clusters below k -> (M, k, d + 1): sums, then sizes."""
    return _op(x, nearest, k)
