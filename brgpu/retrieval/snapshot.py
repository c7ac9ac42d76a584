"""What a search sees of an index: its last commit, and the items that filters leave."""

import os
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.features.colours import colour_number
from brgpu.images.load import as_list
from brgpu.progress import progress
from brgpu.retrieval import catalogue
from brgpu.retrieval.cascade import Cascade
from brgpu.retrieval.catalogue import Catalogue, Record
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.learning import pool_size
from brgpu.retrieval.quantisers import Quantisers
from brgpu.retrieval.store import Store
from brgpu.svm.linear import Pool

# The share of a picture, out of 255, from which it has a colour. Neutral colours are everywhere.
_VIVID, _NEUTRAL = 26, 77
_FIRST_NEUTRAL = colour_number("brown")


class Snapshot:
    """One commit of an index, spread over some devices, of which the first leads."""

    def __init__(self, folder: Path, source: Catalogue, devices: Sequence[torch.device]) -> None:
        self.store, self.device = Store(folder, source), devices[0]
        hidden = source.hidden()
        if len(hidden) and not 0 <= hidden.min() <= hidden.max() < len(self.store):
            raise BrgpuError(
                f"The index {folder} is damaged: its catalogue lists items that it lacks."
            )
        self.count = len(self.store) - len(hidden)
        self.cascade = Cascade(self.store, hidden, devices)
        self._pools: dict[int, Pool] = {}
        self._folders: tuple[tuple[str, ...], Tensor] = (), hidden  # the last filter, and its mask

    def sample(self, size: int) -> Tensor:
        """About `size` visible rows, the same ones each time."""
        drawn = min(len(self.store), size * len(self.store) // max(1, self.count))
        rows = self.cascade.shown(
            self.checked(sorted(random.Random(0).sample(range(len(self.store)), drawn)))
        )
        return rows if len(rows) else self.cascade.visible()[:size]

    def pool(self, *, own: bool) -> Pool:
        """A random sample of the visible items, to learn against: for this index, or another."""
        if not self.count:
            raise BrgpuError(f"The index {self.store.folder} is empty.")
        size = pool_size(self.store.vectors.dim, own)
        if size not in self._pools:
            self._pools[size] = Pool(self.store.vectors.read(self.sample(size)))
        return self._pools[size]

    def probe(self, weights: Tensor) -> tuple[Tensor, int]:
        """The vectors of roughly the best 50 items, and the number of all items."""
        return self.store.vectors.read(self.cascade.search(weights, 50, watched=50)[0]), self.count

    def describe(self) -> dict[str, Any]:
        """A summary, after checking every shard against its checksum."""
        for column in self.store.columns.values():
            for _ in progress(
                column.blocks(max(1, 2**24 // column.width)), f"Checking {column.name}"
            ):
                pass
        if self.store.trained_on:
            Quantisers.load(self.store, torch.device("cpu"))
        with self.catalogue() as source:
            source.check()
            skipped = [
                {"path": path, "reason": reason} for path, reason in source.skipped().items()
            ]
        return {
            "items": self.count,
            "hidden": len(self.store) - self.count,
            "encoder": self.store.meta["encoder"],
            **({"vocabulary from photos": n} if (n := self.store.meta.get("fitted_on")) else {}),
            "dimensions": self.store.vectors.dim,
            "cascade": bool(self.store.trained_on),
            "bytes": sum(
                path.stat().st_size
                for path in self.store.folder.glob("[!.]*.*")
                if path.suffix in (".bin", ".sqlite", ".safetensors")
            ),
            "skipped": skipped,
        }

    def rows_of(self, items: Sequence[Hit | int | None]) -> Tensor:
        """The rows of ids and hits. Hits from another index are matched by file and time."""
        ids, foreign = [], set()
        for item in items:
            if item is None:
                raise BrgpuError("Items are given as hits or ids.")
            if isinstance(item, Hit) and item.path and item.index_id != self.store.numbering:
                foreign.add((os.fsencode(item.path), item.time))
            else:
                ids.append(item.id if isinstance(item, Hit) else item)
        if paths := {path for path, _ in foreign}:
            with self.catalogue() as source:
                for record in [r for r in source.visible() if r.path in paths]:
                    ids += [
                        r
                        for r in record.rows
                        if (record.path, (source.timing(r) or [None])[0]) in foreign
                    ]
        return self.checked(ids)

    def checked(self, ids: Iterable[int]) -> Tensor:
        """Item ids as a tensor of rows."""
        ids = list(ids)
        if (bad := next((i for i in ids if not 0 <= i < len(self.store)), None)) is not None:
            raise BrgpuError(f"There is no item {bad}: the ids go from 0 to {len(self.store) - 1}.")
        return torch.tensor(ids, dtype=torch.long, device=self.device)

    def _hit(self, source: Catalogue, row: int, score: float, record: Record | None) -> Hit:
        key, time, span = str(row), None, None
        if record and record.digest:
            key = record.digest.hex()
            if timing := source.timing(row):
                key, time, span = f"{key}+{row - record.first}", timing[0], timing[1:]
        path = record.name if record else None
        return Hit(row, path, score, time, span, index_id=self.store.numbering, key=key)

    @contextmanager
    def catalogue(self) -> Iterator[Catalogue]:
        """The catalogue, which may be ahead of this commit, but numbers the items as it does."""
        with catalogue.transaction(self.store.folder) as source:
            if source.meta().get("generation", 0) != self.store.generation:
                raise BrgpuError(f"The index {self.store.folder} was pruned meanwhile; ask again.")
            yield source

    def hits(self, rows: Tensor, scores: Tensor) -> list[Hit]:
        """Look up the rows' files and times."""
        with self.catalogue() as source:
            pairs = zip(rows.tolist(), scores.tolist(), strict=True)
            return [self._hit(source, row, score, source.record_of(row)) for row, score in pairs]

    def _places(self, source: Catalogue, key: str) -> Iterator[tuple[int, Record | None]]:
        if not self.store.meta["has_encoder"]:
            if re.fullmatch("[0-9]{1,18}", key):
                yield int(key), source.record_of(int(key))
        elif parts := re.fullmatch(r"([0-9a-f]{32})(?:\+([0-9]{1,9}))?", key):
            for record in source.with_digest(bytes.fromhex(parts[1])):
                yield record.first + min(int(parts[2] or 0), record.count - 1), record

    def find(self, keys: Iterable[str], hidden: bool, copies: bool) -> Iterator[Hit]:
        """The first item with each key or, with `copies`, all of them."""
        with self.catalogue() as source:
            for key in keys:
                for row, record in islice(self._places(source, key), None if copies else 1):
                    usable = row < len(self.store) and (hidden or not (record and record.hidden))
                    if usable and (hit := self._hit(source, row, 0.0, record)).key == key:
                        yield hit

    def image_of(self, example: Any) -> Any:
        """An example as an image: an item id becomes its hit."""
        return (
            self.hits(self.checked([example]), torch.zeros(1))[0]
            if isinstance(example, int)
            else example
        )

    def filtered(
        self, folder: object, media: str | None, colour: object, within: Tensor | None
    ) -> Tensor | None:
        """The visible rows that pass every filter, or None if there is no filter."""
        if folder is None and media is None and colour is None and within is None:
            return None
        passes = torch.ones(len(self.store), dtype=torch.bool)

        def mask(rows: Tensor) -> Tensor:  # the catalogue may be ahead of this commit
            return torch.zeros_like(passes).index_fill_(0, rows[rows < len(passes)].cpu(), True)

        with self.catalogue() as source:
            if folders := tuple(map(os.fspath, as_list(folder))):
                key, last = (os.getcwd(), *folders), self._folders  # other threads may replace it
                if last[0] != key:
                    last = key, mask(torch.cat([_in_folder(source, f) for f in folders]))
                    self._folders = last
                passes &= last[1]
            if media is not None:
                if media not in ("photo", "image", "video"):
                    raise BrgpuError(f"Unknown media '{media}'; choose photo or video.")
                passes &= mask(torch.tensor(source.frame_rows(), dtype=torch.long)) == (
                    media == "video"
                )
        for name in as_list(colour):
            number = colour_number(name)
            if len(self.store.colours) != len(self.store):
                raise BrgpuError("An index of bare vectors has no colours to filter by.")
            if shards := self.store.colours.verified().map():
                shares = torch.cat([shard[:, number] for shard in shards])
                passes &= shares >= (_VIVID if number < _FIRST_NEUTRAL else _NEUTRAL)
        if within is not None:
            passes &= mask(within)
        return self.cascade.shown(passes.nonzero()[:, 0].to(self.device))


def _in_folder(source: Catalogue, folder: str) -> Tensor:
    """A folder is a path from here or, if that holds no item, part of any indexed path."""
    if "\0" in folder:
        raise BrgpuError("A folder's name cannot hold a NUL.")
    rows = torch.cat(
        [source.under(name) for name in {os.path.abspath(folder), os.path.realpath(folder)}]
    )
    if not len(rows) and not os.path.isabs(folder):
        rows = source.containing(os.path.normpath(folder))
    if not len(rows):
        raise BrgpuError(f"The index holds nothing from the folder {folder}.")
    return rows
