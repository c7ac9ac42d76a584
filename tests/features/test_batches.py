"""The keyed stream keeps each key with its value, in order, and errors in their places."""

import pytest
import torch

from brgpu.errors import ImageError
from brgpu.features.batches import Keyed, extract_keyed, map_in_batches, map_in_threads


def test_keys_stay_with_images_of_mixed_sizes_and_with_errors(tmp_path, device):
    earlier = ImageError("folder", "it cannot be listed")
    images = {i: torch.full((3, 8 + i % 3, 8), i, dtype=torch.uint8) for i in range(30)}
    images |= {0: earlier, 9: tmp_path / "gone.jpg", 29: earlier}
    items = (Keyed(f"key {i}", image) for i, image in images.items())
    results = list(extract_keyed(lambda x: x[:, 0, 0, 0], items, lambda size: size, device))
    assert [item.key for item in results] == [f"key {i}" for i in range(30)]
    assert results[0].value is results[29].value is earlier
    assert "gone.jpg" in str(results[9].value)
    for i in images.keys() - {0, 9, 29}:
        assert int(results[i].value.output) == i
        assert results[i].value.photo.size == (8, 8 + i % 3)


def test_a_batch_holds_no_errors_and_is_never_empty():
    error = ImageError("a.jpg", "it is broken")
    batches = []

    def double(values):
        batches.append(values)
        return [2 * value for value in values]

    items = map(Keyed, "abcde", [1, error, error, error, 5])
    assert dict(map_in_batches(double, items, 2)) == {
        "a": 2,
        "b": error,
        "c": error,
        "d": error,
        "e": 10,
    }
    assert batches == [[1], [5]]


def test_other_errors_than_those_of_images_are_raised():
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda value: 1 / value, [Keyed("a", 0)]))
