"""All inner products between the rows of two matrices."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# Below this many multiplications, converting to oneDNN's layout costs more than it saves.
_LARGE = 2**29
_STRIP = 512  # rows; narrower strips save more work, but make slower products


def inner(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b.T, for (N, D) and (M, D).

    Large float32 products on the CPU go to oneDNN, which uses AVX-512 on every CPU that has it.
    torch's default, MKL, does so only on Intel's, and elsewhere takes twice as long.
    """
    large = a.numel() * len(b) >= _LARGE and min(len(a), len(b)) >= 64
    if large and a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return F.linear(a.contiguous().to_mkldnn(), b.contiguous()).to_dense()
    return a @ b.T


def symmetric(pairwise: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    """Return pairwise(x, x) for a symmetric function, computing little more than half of it."""
    out = x.new_empty(len(x), len(x))
    for i in range(0, len(x), _STRIP):
        strip = pairwise(x[i:], x[i : i + _STRIP])
        out[i:, i : i + _STRIP] = strip
        out[i : i + _STRIP, i + _STRIP :] = strip[_STRIP:].T
    return out
