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
from brgpu.images.walk import File, is_video
from brgpu.progress import progress
from brgpu.retrieval.catalogue import Record, Timing
from brgpu.retrieval.matrices import float_blocks
from brgpu.retrieval.moves import Moves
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
        self._failed: dict[tuple[bytes, bool], str] = {}  # by content, and whether read as video
        self._moves = Moves(writer, roots)
        self._listed = self._catalogue.skipped()
        self._earlier = dict(self._listed)

    def run(self, found: Iterable[File | ImageError]) -> Report:
        """Hide what is gone, add what is new, and commit."""
        scan, skipped = Scan(self._catalogue, found), self.report.skipped
        skipped |= scan.unreachable
        self._hide(scan.unclaimed(self._roots))
        changes: deque[_Change] = deque()
        results = groupby(
            self._team.map("encode", self._plan(scan, changes), is_video), itemgetter(0)
        )
        for _, own in progress(results, "Indexing", scan.count):
            self._take(changes.popleft(), map(itemgetter(1), own))
            if time.monotonic() - self._committed > _COMMIT_EVERY:
                self._commit()
        roots = set(self._roots)
        for left, rest in self._moves.settle(scan):
            self._hide(rest)
            roots.add(left)
        for path in [path for path in self._earlier if is_under(path, roots)]:
            reason = self._earlier.pop(path)
            if scan.holds(path):  # a video that was kept in part
                skipped.setdefault(path, reason)
        if (
            self._catalogue.changed
            or self._earlier | skipped != self._listed
            or self._writer.meta.get("moving")
        ):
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
                or (digest, is_video(file.path)) in self._failed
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
            self._catalogue.put([replace(old, size=file.size, mtime=file.mtime_ns)])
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
        if reason := self._failed.get((digest, is_video(file.path))):
            self.report.skipped[file.path] = reason

    def _hide(self, records: Iterable[Record]) -> None:
        for record in records:
            self._catalogue.put([replace(record, hidden=True)])
            self.report.hidden += 1
            if record.digest in self._moves.crowds:
                self._moves.crowds[record.digest].release(replace(record, hidden=True))

    def _flush(self) -> None:
        if self._items:
            self._writer.vectors.append(torch.stack([item.vector for item in self._items]))
            self._writer.colours.append(torch.stack([item.colours for item in self._items]))
            self._items = []

    def _commit(self) -> None:
        self._flush()
        if (listed := self._earlier | self.report.skipped) != self._listed:
            self._catalogue.set_skipped(listed)
            self._listed = listed
        self._moves.save()
        self._writer.commit()
        self._committed = time.monotonic()

    def _record(self, file: File, digest: bytes, rows: range, timings: Sequence[Timing]) -> None:
        path = os.fsencode(file.path)
        self._catalogue.put([Record(rows.start, len(rows), path, file.size, file.mtime_ns, digest)])
        self._catalogue.put_timings(rows.start, timings)
        self.report.added += len(rows)

    def _add(self, file: File, digest: bytes, results: Iterable[Item | ImageError | None]) -> None:
        first, moments, passing = len(self._writer) + len(self._items), [], False
        for result in results:
            if isinstance(result, ImageError):
                self._failed[digest, is_video(file.path)], passing = result.reason, result.passing
            elif result:
                self._items.append(result)
                moments.append(result.moment)
                if len(self._items) * len(result.vector) >= _BUFFER:
                    self._flush()
        if moments and passing:  # the drive failed: these rows are void, and the next run retries
            self._catalogue.put([Record(first, len(moments), os.fsencode(file.path), hidden=True)])
        elif moments:
            timings = [(m.time, m.shot.start, m.shot.end) for m in moments if m and m.shot]
            self._record(file, digest, range(first, first + len(moments)), timings)
            self.report.encoded += len(moments)
        self._underway.discard(digest)

    def _reuse(self, file: File, digest: bytes) -> None:
        """A file that moved or came back keeps its items; a copy gets copies of them."""
        twins, path = self._moves.twins(digest), os.fsencode(file.path)
        if not twins or os.path.realpath(path) in twins.present:  # or its folder has another name
            return
        if not twins.any.hidden and (reason := self._listed.get(twins.any.name)):
            self._failed[digest, True] = reason  # a video that was kept in part
        if free := twins.claim(path):
            stamp = {"size": file.size, "mtime": file.mtime_ns}
            self._catalogue.put([replace(free, path=path, hidden=False, **stamp)])  # type: ignore[arg-type]
            self.report.hidden = max(0, self.report.hidden - free.hidden)
            self._moves.note(free.name, file.path)
            return
        self._flush()
        writer, rows = self._writer, twins.any.rows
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
    for block in progress(float_blocks(matrix), "Storing"):
        writer.vectors.append(block)
    writer.commit()
    return Report(added=len(matrix))
