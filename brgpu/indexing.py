"""Turning what stands in a collection's square brackets into row numbers."""

from collections.abc import Iterable
from numbers import Integral
from typing import SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from brgpu.errors import BrgpuError

#: A slice, some row numbers, or a boolean mask with one flag for each row.
Rows = slice | Iterable[SupportsIndex] | NDArray[np.generic] | Tensor


class RowError(BrgpuError, IndexError):
    """A row is not there, or a mask has the wrong length."""


class RowTypeError(BrgpuError, TypeError):
    """Something that cannot choose rows was used as an index."""


def is_single_row(key: object) -> bool:
    """Tell whether `key` is one number, which may be NumPy's or a 0-d tensor."""
    if isinstance(key, Tensor | np.ndarray):
        return key.ndim == 0
    return isinstance(key, Integral)


def select_rows(key: SupportsIndex | Rows, length: int) -> list[int]:
    """Return the rows that `key` chooses from a collection.

    Args:
        key: A number, a slice, a list, array or tensor of numbers, or a boolean mask of `length`
            flags. Negative numbers count from the end.
        length: The number of rows in the collection.

    Returns:
        Numbers from 0 to `length - 1`, in the order of `key` and with its repeats.

    Raises:
        IndexError: A row is not there, or the mask has another length.
        TypeError: `key` is of another kind. Both errors are also `BrgpuError`s.

    >>> select_rows([-1, 0], 3), select_rows(slice(1, None), 3), select_rows([True, False], 2)
    ([2, 0], [1, 2], [0])
    """
    if isinstance(key, slice):
        try:
            return list(range(length)[key])
        except (TypeError, ValueError):
            raise RowTypeError(f"A slice takes whole numbers and no step of 0: {key}.") from None
    values = _as_values(key)
    if values and all(isinstance(value, bool) for value in values) and not is_single_row(key):
        if len(values) != length:
            raise RowError(f"The mask has {len(values)} flags, but there are {length} rows.")
        return [row for row, flag in enumerate(values) if flag]
    return [_as_row(value, length) for value in values]


def _as_values(key: object) -> list[object]:
    """Return the numbers or flags in `key` as Python's own."""
    if isinstance(key, Tensor | np.ndarray):
        if key.ndim > 1:
            raise RowTypeError(f"An index has one dimension, not the shape {tuple(key.shape)}.")
        return list(key.reshape(-1).tolist())
    if isinstance(key, tuple):  # to NumPy and torch, x[0, 1] is a row and a column
        raise RowTypeError(f"Give several rows as a list, not as the tuple {key}.")
    values = key if isinstance(key, Iterable) and not isinstance(key, str | bytes) else [key]
    return [v.tolist() if isinstance(v, Tensor | np.generic) else v for v in values]


def _as_row(value: object, length: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise RowTypeError(
            f"Rows are chosen by whole numbers, a slice or a boolean mask, not by {value!r}."
        )
    if not -length <= value < length:
        raise RowError(f"There is no row {value} among {length}.")
    return value % length


def take(values: Tensor, places: Tensor) -> Tensor:
    """Pick (B, K) `places` from (B, N, ...) `values`, in each of the B rows."""
    return values[torch.arange(len(places), device=places.device)[:, None], places]
