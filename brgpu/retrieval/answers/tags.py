"""Every picture's probability of each of many classes."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.progress import progress
from brgpu.retrieval import export
from brgpu.retrieval.answers.query import CalibratedQuery
from brgpu.retrieval.search.quantisers import block_rows
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.storage.atomic import PathLike

if TYPE_CHECKING:
    from pandas import DataFrame

#: The columns of the table that come before those of the classes.
COLUMNS = ("path", "time", "id")


@dataclass(frozen=True, eq=False)
class Tags:
    """A table with a row for each of N pictures and a column for each of C classes.

    Attributes:
        classes: C names.
        probabilities: (N, C) float32, on the CPU. `tags["cat"]` is one column.
        ids: (N,) int64, ascending.
        paths: N files or, in an index of vectors, names if they have any.
        times: For each video frame the second at which it is shown, and None for a photo.
    """

    classes: list[str]
    probabilities: Tensor
    ids: Tensor
    paths: list[str | None]
    times: list[float | None]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.classes:
            raise BrgpuError(f"There is no class {name!r} among {', '.join(self.classes)}.")
        return self.probabilities[:, self.classes.index(name)]

    def __repr__(self) -> str:
        return f"Tags({len(self)} pictures, {self.classes})"

    @property
    def columns(self) -> list[str]:
        """The names of the table's columns: path, time, id, and the classes."""
        return [*COLUMNS, *self.classes]

    def rows(self) -> Iterator[list[Any]]:
        """Yield each picture's path, time and id, and then its probabilities, to four places."""
        probabilities = (
            row
            for block in self.probabilities.split(4096)
            for row in block.double().round(decimals=4).tolist()
        )
        columns = (self.paths, self.times, self.ids.tolist(), probabilities)
        for path, time, item, values in zip(*columns, strict=True):
            yield [path, time, item, *values]

    def records(self) -> list[dict[str, Any]]:
        """Return `rows` as dictionaries, by the names of the `columns`."""
        names = self.columns
        return [dict(zip(names, row, strict=True)) for row in self.rows()]

    def to_pandas(self) -> "DataFrame":
        """Return the table, with its `columns`. It needs the package pandas."""
        import pandas

        times = pandas.Series(self.times, dtype=float)
        known = dict(zip(COLUMNS, (self.paths, times, self.ids.numpy()), strict=True))
        return pandas.DataFrame(known | {name: self[name].numpy() for name in self.classes})

    def export(self, target: PathLike, *, force: bool = False) -> None:
        """Write the table to the disk.

        Args:
            target: A .csv or .json file.
            force: Replace it if it exists.
        """
        export.check_table(target, force)
        if os.fspath(target).lower().endswith(".json"):
            export.write_table(self.records(), target)
        else:
            export.write_csv(self.columns, self.rows(), target)


def _paths_and_times(
    ids: list[int], snapshot: Snapshot
) -> tuple[list[str | None], list[float | None]]:
    """Look up ascending ids, in one pass over the part of the catalogue that they span."""
    paths: dict[int, str] = {}
    times: dict[int, float | None] = {}
    with snapshot.items.catalogue() as source:
        frames = set(source.frames().tolist())
        first = source.record_of(ids[0]) if ids else None
        for record in source.visible(first.first if first else 0) if ids else ():
            if record.first > ids[-1]:
                break
            paths |= dict.fromkeys(record.ids, record.name)
            if record.first in frames:
                times |= {frame.id: frame.time for frame in source.pictures(record.ids)}
    return list(map(paths.get, ids)), list(map(times.get, ids))


def tag(queries: Mapping[str, CalibratedQuery], snapshot: Snapshot, rows: Tensor) -> Tags:
    """Score ascending rows for all classes, a block at a time, so that each is read only once."""
    snapshot.cascade.spread()
    probabilities = torch.empty(len(rows), len(queries))
    step = block_rows(snapshot.store.vectors.dim) if snapshot.device.type == "cpu" else 2**20
    for first in progress(range(0, len(rows), step), "Tagging"):
        block = rows[first : first + step]
        columns = [query.probabilities_of_rows(block) for query in queries.values()]
        probabilities[first : first + step] = torch.stack(columns, 1)
    ids = snapshot.store.ids.of(rows.cpu())
    return Tags(list(queries), probabilities, ids, *_paths_and_times(ids.tolist(), snapshot))
