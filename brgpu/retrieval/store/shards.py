"""Rows of bytes in append-only files, of which the catalogue says how much is committed."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.kernels.runtime import spare_bytes
from brgpu.storage.atomic import sync

SHARD_BYTES = 2**30


@dataclass
class Extent:
    """The committed part of one shard."""

    rows: int
    crc: int


class Column:
    """One kind of row, such as vectors or codes, in the shards `<name>-<number>.bin`."""

    def __init__(self, folder: Path, name: str, width: int, extents: list[Extent]) -> None:
        self.folder = folder
        self.name = name
        self.width = width
        self.extents = extents
        self._shards: list[Tensor] = []
        self._parts: list[Tensor] = []  # where searches read, if not in the shards
        self._unsynced: set[Path] = set()
        self._verified = False

    def __len__(self) -> int:
        return sum(extent.rows for extent in self.extents)

    def path(self, number: int) -> Path:
        """A shard's file."""
        return self.folder / f"{self.name}-{number:05}.bin"

    def damage(self, number: int, what: str) -> BrgpuError:
        """The error for a shard."""
        return BrgpuError(f"The index {self.folder} is damaged: {self.path(number).name} {what}.")

    def map(self) -> list[Tensor]:
        """The shards as (rows, width) uint8 tensors. They are mapped, not read."""
        for number in range(len(self._shards), len(self.extents)):
            path = self.path(number)
            size = self.extents[number].rows * self.width
            if not path.is_file() or path.stat().st_size < size:
                raise self.damage(number, "is cut short" if path.is_file() else "is missing")
            mapped = np.memmap(path, np.uint8, "c", shape=(size // self.width, self.width))
            self._shards.append(torch.from_numpy(mapped))
        return self._shards

    def spread(self, devices: Sequence[torch.device]) -> None:
        """Give each device an equal share of the rows, where that takes at most half its memory."""
        share = len(self) * self.width // len(devices)
        places = [device if 2 * share <= spare_bytes(device) else "cpu" for device in devices]
        self._parts = [
            part.to(place)
            for shard in self.map()
            for part, place in zip(shard.tensor_split(len(places)), places, strict=True)
            if len(part)
        ]

    def blocks(self, rows: int = 2**16) -> Iterator[Tensor]:
        """All rows in order, read from the files, each of which is checked at its end."""
        for number, extent in enumerate(self.extents):
            crc = 0
            with self.path(number).open("rb") as file:
                for first in range(0, extent.rows, rows):
                    block = np.fromfile(file, np.uint8, min(rows, extent.rows - first) * self.width)
                    crc = zlib.crc32(block.data, crc)
                    yield torch.from_numpy(block).view(-1, self.width)
            if crc != extent.crc:
                raise self.damage(number, "fails its checksum")

    def verified(self) -> "Column":
        """Itself, once the mapped rows have been checked against their checksums."""
        if not self._verified:
            for number, (shard, extent) in enumerate(zip(self.map(), self.extents, strict=True)):
                if zlib.crc32(shard.numpy().data) != extent.crc:
                    raise self.damage(number, "fails its checksum")
            self._verified = True
        return self

    def apply(self, function: Callable[[Tensor, Tensor, int], Tensor], rows: Tensor) -> Tensor:
        """function(shard, rows in it, its first row), in the order and device of `rows`."""
        shards = self._parts or self.map() or [torch.empty(0, self.width, dtype=torch.uint8)]
        if len(shards) == 1:
            return function(shards[0], rows.to(shards[0].device), 0).to(rows.device)
        ordered, order = rows.sort()
        starts = [0, *accumulate(len(shard) for shard in shards[:-1])]
        parts = ordered.tensor_split(torch.searchsorted(ordered, rows.new_tensor(starts[1:])).cpu())
        launched = [  # on all cards, before any result is waited for
            function(shard, (part - first).to(shard.device), first)
            for shard, part, first in zip(shards, parts, starts, strict=True)
        ]
        results = torch.cat([result.to(rows.device) for result in launched])
        return torch.empty_like(results).index_copy_(0, order, results)

    def read(self, rows: Tensor) -> Tensor:
        """(n,) row numbers -> (n, width) uint8."""
        return self.apply(lambda shard, local, _: shard.index_select(0, local), rows)

    def append(self, rows: Tensor) -> None:
        """Write (n, width) uint8 after the known rows, over whatever a killed writer left there."""
        capacity = max(1, SHARD_BYTES // self.width)
        while len(rows):
            if not self.extents or self.extents[-1].rows >= capacity:
                self.extents.append(Extent(0, 0))
            extent = self.extents[-1]
            path = self.path(len(self.extents) - 1)
            part, rows = rows.tensor_split([capacity - extent.rows])
            data = part.cpu().contiguous().numpy().data
            if path.is_symlink():  # writing would change the file that it points to
                raise self.damage(len(self.extents) - 1, "is a link")
            with path.open("ab") as file:
                file.truncate(extent.rows * self.width)
                file.write(data)
            extent.rows += len(part)
            extent.crc = zlib.crc32(data, extent.crc)
            self._unsynced.add(path)
            del self._shards[len(self.extents) - 1 :]

    def restore(self, extents: list[Extent]) -> None:
        """Forget the uncommitted rows that were appended since `extents` was copied from it."""
        self.extents = extents
        self._shards = []

    def flush(self) -> None:
        """Make what was appended durable. The catalogue may then commit it."""
        if self._unsynced:
            for path in (*self._unsynced, self.folder):
                sync(path)
            self._unsynced.clear()
