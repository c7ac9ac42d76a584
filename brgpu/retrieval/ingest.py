"""Bringing an index up to date. Only content that it has not seen is encoded."""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch

from brgpu.errors import BrgpuError, ImageError
from brgpu.features.team import Team
from brgpu.images.walk import File
from brgpu.progress import progress
from brgpu.retrieval.catalogue import Record, Timing
from brgpu.retrieval.matrices import float_blocks
from brgpu.retrieval.reading import Item
from brgpu.retrieval.scan import Scan, is_under
from brgpu.retrieval.store import Writer

_COMMIT_EVERY = 20.0  # seconds of work that a kill can lose
_BUFFER = 2**20  # numbers held before they are written


@dataclass
class Report:
    """What one call of `add` did."""

    added: int = 0  #: new items
    encoded: int = 0  #: of those, how many went through the encoder
    hidden: int = 0  #: files that are gone or have changed
    pruned: int = 0  #: items deleted
    skipped: dict[str, str] = field(default_factory=dict)  #: path -> reason


@dataclass
class _Change:
    file: File
    old: Record | None  #: what its path held
    digest: bytes | ImageError
    fresh: bool  #: whether its content is new


class Ingest:
    """One pass over the files under absolute `roots`.

    Files get their rows in the order found, however the work is batched, shared or interrupted.
    """

    def __init__(self, writer: Writer, team: Team, roots: Sequence[str]) -> None:
        self._writer, self._team, self._roots, self.report = writer, team, roots, Report()
        self._catalogue, self._committed = writer.catalogue, time.monotonic()
        self._items: list[Item] = []
        self._underway: set[bytes] = set()
        self._failed: dict[bytes, str] = {}
        self._left: set[str] = set()  # roots that the collection has moved from
        self._earlier = self._catalogue.skipped()

    def run(self, found: Iterable[File | ImageError]) -> Report:
        """Hide what is gone, add what is new, and commit."""
        scan, skipped = Scan(self._catalogue, found), self.report.skipped
        skipped |= scan.unreachable
        self._hide(scan.unclaimed(self._roots))
        changes: deque[_Change] = deque()
        results = groupby(self._team.map("encode", self._plan(scan, changes)), itemgetter(0))
        for _, own in progress(results, "Indexing", scan.count):
            self._take(changes.popleft(), map(itemgetter(1), own))
            if time.monotonic() - self._committed > _COMMIT_EVERY:
                self._commit()
        if self._left:
            self._hide(r for r in scan.unclaimed([*self._left]) if not os.path.exists(r.path))
        for path in [path for path in self._earlier if is_under(path, self._roots)]:
            reason = self._earlier.pop(path)
            if scan.holds(path):  # a video that was kept in part
                skipped.setdefault(path, reason)
        if scan.count or self.report.hidden or self._earlier | skipped != self._catalogue.skipped():
            self._commit()
        return self.report

    def _plan(self, scan: Scan, changes: deque[_Change]) -> Iterator[str]:
        """For each change that it queues: the path to encode, or an empty one."""
        files: deque[tuple[File, Record | None]] = deque()

        def paths() -> Iterator[str]:
            for pair in scan.changed():
                files.append(pair)
                yield pair[0].path

        for _, digest in self._team.map("digest", paths()):
            file, old = files.popleft()
            fresh = isinstance(digest, bytes) and not (
                digest in self._underway
                or digest in self._failed
                or any(self._catalogue.with_digest(digest))
            )
            if fresh:
                self._underway.add(digest)
            changes.append(_Change(file, old, digest, fresh))
            yield file.path if fresh else ""

    def _take(self, change: _Change, results: Iterable[Item | ImageError | None]) -> None:
        file, digest = change.file, change.digest
        old = change.old and self._catalogue.record_of(change.old.first)
        old = old if old and old.name == file.path else None  # a move may have taken it since
        if old and old.digest == digest:
            self._catalogue.put([replace(old, mtime=file.mtime_ns)])
            return
        self._earlier.pop(file.path, None)
        self._hide([old] if old else [])
        if isinstance(digest, ImageError):
            self.report.skipped[file.path] = digest.reason
            return
        if change.fresh:
            self._add(file, digest, results)
        else:
            self._reuse(file, digest)
        if digest in self._failed:
            self.report.skipped[file.path] = self._failed[digest]

    def _hide(self, records: Iterable[Record]) -> None:
        for record in records:
            self._catalogue.put([replace(record, hidden=True)])
            self.report.hidden += 1

    def _flush(self) -> None:
        if self._items:
            self._writer.vectors.append(torch.stack([item.vector for item in self._items]))
            self._writer.colours.append(torch.stack([item.colours for item in self._items]))
            self._items = []

    def _commit(self) -> None:
        self._flush()
        self._catalogue.set_skipped(self._earlier | self.report.skipped)
        self._writer.commit()
        self._committed = time.monotonic()

    def _record(self, file: File, digest: bytes, rows: range, timings: Sequence[Timing]) -> None:
        path = os.fsencode(file.path)
        self._catalogue.put([Record(rows.start, len(rows), path, file.size, file.mtime_ns, digest)])
        self._catalogue.put_timings(rows.start, timings)
        self.report.added += len(rows)

    def _add(self, file: File, digest: bytes, results: Iterable[Item | ImageError | None]) -> None:
        first, moments = len(self._writer) + len(self._items), []
        for result in results:
            if isinstance(result, ImageError):
                self._failed[digest] = result.reason
            elif result:
                self._items.append(result)
                moments.append(result.moment)
                if len(self._items) * len(result.vector) >= _BUFFER:
                    self._flush()
        if moments:
            timings = [(at, shot.start, shot.end) for at, shot in filter(None, moments)]
            self._record(file, digest, range(first, first + len(moments)), timings)
            self.report.encoded += len(moments)
        self._underway.discard(digest)

    def _reuse(self, file: File, digest: bytes) -> None:
        """A file that moved or came back keeps its items; a copy gets copies of them."""
        records, path = self._catalogue.twins(digest, file.path), os.fsencode(file.path)
        if not records:
            return
        real = os.path.realpath(path)
        if any(not r.hidden and os.path.realpath(r.path) == real for r in records):
            return  # indexed under another name of its folder
        if free := next((r for r in records if r.hidden or not os.path.exists(r.path)), None):
            self._catalogue.put([replace(free, path=path, mtime=file.mtime_ns, hidden=False)])
            self.report.hidden = max(0, self.report.hidden - free.hidden)
            ends = (file.path[len(root) :] for root in self._roots if is_under(file.path, [root]))
            self._left |= {free.name.removesuffix(e) for e in ends if e and free.name.endswith(e)}
            return
        self._flush()
        writer, rows = self._writer, records[0].rows
        timings = [timing for row in rows if (timing := self._catalogue.timing(row))]
        self._record(file, digest, range(len(writer), len(writer) + len(rows)), timings)
        for part in torch.tensor(rows).split(256):
            writer.vectors.append(writer.vectors.read(part))
            writer.colours.append(writer.colours.read(part))


def add_vectors(writer: Writer, matrix: Any, names: Sequence[object] | None) -> Report:
    """Append an `as_matrix` and commit: all of it or, on an error, none."""
    if matrix.shape[1] != writer.vectors.dim:
        raise BrgpuError(
            f"The index holds {writer.vectors.dim}-D vectors, not {matrix.shape[1]}-D ones."
        )
    if names is not None:
        if len(names) != len(matrix):
            raise BrgpuError(f"There are {len(matrix)} vectors, but {len(names)} names.")
        writer.catalogue.put(
            Record(row, 1, os.fsencode(str(name))) for row, name in enumerate(names, len(writer))
        )
    for block in progress(
        float_blocks(matrix), "Storing", -(-len(matrix) // max(1, 2**20 // matrix.shape[1]))
    ):
        writer.vectors.append(block)
    writer.commit()
    return Report(added=len(matrix))
