"""Keeping the features of all training images at hand, however many there are."""

import os
import tempfile
from typing import IO

import numpy as np
import torch
from torch import Tensor

from brgpu.storage.cache import cache_folder

_MEMORY = 6 * 2**30  # bytes


class MapStore:
    """Feature maps by image number. Those that do not fit in memory wait in a temporary file."""

    def __init__(self) -> None:
        self._bytes = 0
        self._in_memory: dict[int, Tensor] = {}
        self._offsets: dict[int, int] = {}
        self._file: IO[bytes] | None = None

    def __setitem__(self, image: int, maps: Tensor) -> None:
        self._bytes += maps.nbytes
        if self._bytes <= _MEMORY:
            self._in_memory[image] = maps
            return
        self._file = self._file or tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        self._offsets[image] = self._file.seek(0, os.SEEK_END)
        np.save(self._file, maps.numpy())

    def __getitem__(self, image: int) -> Tensor:
        if image in self._in_memory:
            return self._in_memory[image]
        assert self._file
        self._file.seek(self._offsets[image])
        return torch.from_numpy(np.load(self._file))
