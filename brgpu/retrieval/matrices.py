"""A user's own vectors, checked."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brgpu.errors import BrgpuError

_LARGEST = 1e15  # so that squared lengths fit float32


def as_matrix(vectors: Any) -> Any:
    """`vectors` as an (n, dim) tensor or array of real numbers, uncopied if it is one."""
    if isinstance(vectors, Tensor) and vectors.layout != torch.strided:
        raise BrgpuError("Vectors cannot be given as a sparse tensor; call its to_dense() first.")
    try:
        matrix = vectors.detach() if isinstance(vectors, Tensor) else np.asarray(vectors)
    except (ValueError, TypeError) as error:
        raise BrgpuError("Vectors must be rows of numbers, all of one length.") from error
    real = not matrix.is_complex() if isinstance(matrix, Tensor) else matrix.dtype.kind in "fiub"
    if not real or matrix.ndim != 2 or not matrix.shape[1]:
        raise BrgpuError(
            f"Vectors must be real numbers of shape (N, D), not {matrix.dtype} of "
            f"{tuple(matrix.shape)}."
        )
    return matrix


def float_blocks(matrix: Any) -> Iterator[Tensor]:
    """An `as_matrix` in float32 blocks that fit a cache. Refuses values that would spoil scores."""
    step = max(1, 2**20 // matrix.shape[1])
    for first in range(0, len(matrix), step):
        part = matrix[first : first + step]
        block = (
            part.float()
            if isinstance(part, Tensor)
            else torch.from_numpy(np.array(part, np.float32))
        )
        low, high = block.aminmax(dim=1)
        if len(bad := (~(torch.maximum(-low, high) < _LARGEST)).nonzero()):
            raise BrgpuError(
                f"Vector {first + int(bad[0])} holds NaN, infinity or a value above {_LARGEST:g}."
            )
        yield block
