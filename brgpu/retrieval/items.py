"""Looking items up: from rows to hits, and from ids, keys and hits to rows."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.retrieval.hits import Hit, Origin
from brgpu.retrieval.keys import PictureKey, vector_id, vector_key
from brgpu.retrieval.store import catalogue
from brgpu.retrieval.store.catalogue import Catalogue
from brgpu.retrieval.store.checks import is_gone
from brgpu.retrieval.store.folder import Store
from brgpu.retrieval.store.records import Picture, Record

_SAME_TIME = 1e-3  # seconds


class _Contents:
    """Finds the records of a content within one transaction, looking at each file only once."""

    def __init__(self, source: Catalogue, store: Store) -> None:
        self.source = source
        self._store = store
        self._has_live_file = cache(self._any_live_file)
        self._by_path = cache(self._records_by_path)

    def _any_live_file(self, key: bytes) -> bool:
        return any(not (copy.hidden or is_gone(copy.path)) for copy in self.source.with_key(key))

    def is_dead_copy(self, record: Record) -> bool:
        """Whether a file is gone since the last indexing, while a copy in the index is not."""
        if not (record.key and self.source.has_copies(record) and is_gone(record.path)):
            return False
        return self._has_live_file(record.key)

    def records(self, digest: bytes) -> Iterator[Record]:
        """This commit's records of a content, the visible first. Dead copies count as hidden."""
        hidden = []
        for record in self.source.with_digest(digest):
            if record.first >= self._store.next_id:
                continue
            if record.hidden or self.is_dead_copy(record):
                hidden.append(replace(record, hidden=True))
            else:
                yield record
        yield from hidden

    def _records_by_path(self, digest: bytes) -> dict[str | None, Record]:
        """The visible records of a content or, if there is none, one that is hidden."""
        records = list(self.records(digest))
        visible = [record for record in records if not record.hidden]
        return {record.name: record for record in visible or records[:1]}

    def candidates(self, hit: Hit, key: bytes) -> Iterator[Record]:
        """Records with a hit's content. Among copies, its own file is preferred."""
        same_id = self.source.record_of(hit.id) if hit.id < self._store.next_id else None
        from_here = hit.origin is None or hit.origin.folder == self._store.folder
        is_same_file = same_id and same_id.key == key and (from_here or same_id.name == hit.path)
        if same_id and is_same_file and not (same_id.hidden or self.is_dead_copy(same_id)):
            yield same_id
        for digest in _digests(hit, key):
            if records := self._by_path(digest):
                yield records.get(hit.path) or next(iter(records.values()))


def _digests(hit: Hit, key: bytes) -> Iterator[bytes]:
    """A hit's key, and then the other digests that its own index knows its content by."""
    yield key
    digests = []
    if hit.origin:
        with suppress(BrgpuError), catalogue.transaction(hit.origin.folder) as source:
            digests = source.digests_of(key)
    yield from (digest for digest in digests if digest != key)


class Items:
    """The items of one commit. A method that gives rows gives them on the CPU."""

    def __init__(self, store: Store) -> None:
        self.store = store

    @contextmanager
    def catalogue(self) -> Iterator[Catalogue]:
        """The catalogue, which may be ahead of this commit, but has deleted none of its items."""
        with catalogue.transaction(self.store.folder) as source:
            if source.meta().get("generation", 0) != self.store.generation:
                raise BrgpuError(f"The index {self.store.folder} was pruned meanwhile; ask again.")
            yield source

    def rows(self, ids: Sequence[int]) -> Tensor:
        """The rows of items, which must all exist."""
        last = self.store.next_id - 1
        if (unknown := next((item for item in ids if not 0 <= item <= last), None)) is not None:
            raise BrgpuError(f"There is no item {unknown}: the ids go from 0 to {last}.")
        rows = self.store.ids.rows(torch.tensor(ids, dtype=torch.long))
        if len(deleted := (rows < 0).nonzero()):
            raise BrgpuError(f"There is no item {ids[int(deleted[0])]}: a prune has deleted it.")
        return rows

    def hits(self, rows: Tensor, scores: Tensor | None = None, *, dead: bool = False) -> list[Hit]:
        """The hits in these rows. One whose file is gone while a copy is not needs `dead`."""
        ids = self.store.ids.of(rows.cpu()).tolist()
        values = [0.0] * len(ids) if scores is None else scores.tolist()
        with self.catalogue() as source:
            records = [source.record_of(item) for item in ids]
            bare = [i for i, record in enumerate(records) if not (record and record.key)]
            stored = dict(zip(bare, self.store.vectors.column.read(rows.cpu()[bare]), strict=True))
            contents = _Contents(source, self.store)
            hits = []
            for i, (item, record, score) in enumerate(zip(ids, records, values, strict=True)):
                if not (record and record.key):
                    name = record.name if record else None
                    hits.append(Hit(item, name, score, key=vector_key(item, stored[i])))
                elif dead or not contents.is_dead_copy(record):
                    hits.append(self._hit(record, source.picture(item), score))
            return hits

    def _hit(self, record: Record, picture: Picture, score: float = 0.0) -> Hit:
        span = (
            None if picture.start is None or picture.stop is None else (picture.start, picture.stop)
        )
        key = str(PictureKey.of(record, picture))
        origin = Origin(self.store.folder, record)
        return Hit(picture.id, record.name, score, picture.time, span, key=key, origin=origin)

    def find(self, keys: Iterable[str], *, hidden: bool, copies: bool) -> Iterator[tuple[str, Hit]]:
        """Each key with its first item or, with `copies`, with each of them."""
        with self.catalogue() as source:
            contents = _Contents(source, self.store)
            for key in keys:
                for hit in self._with_key(contents, key):
                    if hidden or not (hit.origin and hit.origin.record.hidden):
                        yield key, hit
                    if not copies:
                        break

    def _with_key(self, contents: _Contents, key: str) -> Iterator[Hit]:
        source = contents.source
        if parts := PictureKey.parse(key):
            for record in contents.records(parts.content):
                picture = _nearest_picture(source, record, parts)
                if PictureKey.of(record, picture)[1:] == parts[1:]:
                    yield self._hit(record, picture)
        elif (item := vector_id(key)) is not None:
            named = source.record_of(item)
            if not (named and named.key) and len(rows := self.store.rows([item])):
                full_key = vector_key(item, self.store.vectors.column.read(rows)[0])
                if key in (full_key, str(item)):
                    yield Hit(item, named.name if named else None, 0.0, key=full_key)

    def edited(self, keys: Iterable[str]) -> dict[str, Hit]:
        """For each key that has no visible item: what its file shows now, if it is still there."""
        edited = {}
        with self.catalogue() as source:
            contents = _Contents(source, self.store)
            for key in keys:
                if not (parts := PictureKey.parse(key)):
                    continue
                hit = next(self._with_key(contents, key), None)
                if hit and hit.origin and not hit.origin.record.hidden:
                    continue
                if record := self._successor(contents, parts.content):
                    edited[key] = self._hit(record, _nearest_picture(source, record, parts))
        return edited

    def _successor(self, contents: _Contents, digest: bytes) -> Record | None:
        """The visible record at the end of a chain of edits."""
        source = contents.source
        seen = set()
        pending = [digest, *(content.key for content in source.contents(digest))]
        while pending:
            if (key := pending.pop()) in seen:
                continue
            seen.add(key)
            if (record := next(contents.records(key), None)) and not record.hidden:
                return record
            if successor := source.successor(key):
                pending.append(successor)
        return None

    def ids_of(self, hits: Sequence[Hit]) -> list[int | None]:
        """For each hit, from whatever index and time, the id that its picture has here, or None."""
        with self.catalogue() as source:
            contents = _Contents(source, self.store)
            return [self._id_of(contents, hit) for hit in hits]

    def _id_of(self, contents: _Contents, hit: Hit) -> int | None:
        if not (parts := PictureKey.parse(hit.key)):
            return next((found.id for found in self._with_key(contents, hit.key)), None)
        for record in contents.candidates(hit, parts.content):
            if hit.time is None:
                return record.first
            frame = _frame_near(contents.source, record, hit.time)
            if frame.time is not None and abs(frame.time - hit.time) < _SAME_TIME:
                return frame.id
        return None

    def named(self, hits: Sequence[Hit]) -> list[int]:
        """The ids of the visible items with the paths and times of these hits."""
        wanted = {(os.fsencode(hit.path), hit.time) for hit in hits if hit.path}
        paths = {path for path, _ in wanted}
        with self.catalogue() as source:
            records = [record for record in source.visible() if record.path in paths]
            return [
                picture.id
                for record in records
                for picture in source.pictures(record.ids)
                if (record.path, picture.time) in wanted
            ]


def _frame_near(source: Catalogue, record: Record, time: float) -> Picture:
    """The picture of a file that is shown nearest to a time."""
    place = bisect_left(record.ids, time, key=lambda item: source.picture(item).time or 0.0)
    neighbours = source.pictures(record.ids[max(0, place - 1) : place + 1])
    return min(neighbours, key=lambda picture: abs((picture.time or 0.0) - time))


def _nearest_picture(source: Catalogue, record: Record, key: PictureKey) -> Picture:
    if key.millisecond is not None:
        return _frame_near(source, record, key.millisecond / 1000)
    return source.picture(record.first + min(key.number or 0, record.count - 1))
