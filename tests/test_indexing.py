import numpy as np
import pytest
import torch

from brgpu.errors import BrgpuError
from brgpu.indexing import is_single_row, select_rows

MASK = [True, False, False, True, True]


@pytest.mark.parametrize("wrap", [list, np.array, torch.tensor, lambda v: list(torch.tensor(v))])
@pytest.mark.parametrize("key", [[3, -1, 3, 0], [2], MASK, [False] * 5, []])
def test_rows_are_those_that_numpy_takes(key, wrap):
    assert select_rows(wrap(key), 5) == np.arange(5)[key].tolist()
    assert not is_single_row(wrap(key))


@pytest.mark.parametrize("key", [-2, np.int64(3), torch.tensor(3), np.array(-2)])
def test_one_number(key):
    assert is_single_row(key) and select_rows(key, 5) == [3]


def test_slices_and_ranges():
    assert select_rows(slice(None, None, -2), 5) == [4, 2, 0]
    assert select_rows(slice(torch.tensor(3), 99), 5) == select_rows(range(3, 5), 5) == [3, 4]


@pytest.mark.parametrize(
    "key, error",
    [(key, IndexError) for key in (5, -6, [0, 5], MASK[:4])]
    + [(key, TypeError) for key in ("a", 1.0, True, None, (0, 1), [0.0], [True, 2], slice(0.5))]
    + [(torch.zeros(2, 1, dtype=torch.int64), TypeError), (torch.tensor(True), TypeError)],
)
def test_bad_keys(key, error):
    with pytest.raises(error) as caught:
        select_rows(key, 5)
    assert isinstance(caught.value, BrgpuError)
