"""Bringing an index up to date. Only pixels that it has not seen are encoded.

A file that the scan finds touched is known by the digest of its bytes or, if those are new, by the
digest of its pixels. So a picture keeps its key and its id when its file is renamed or tagged.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby
from typing import NamedTuple

from brgpu.distributed import WorkerGroup
from brgpu.errors import ImageError
from brgpu.images.walk import File, stat_file
from brgpu.progress import progress
from brgpu.retrieval.ingest import edits
from brgpu.retrieval.ingest.files import Files, Report
from brgpu.retrieval.ingest.moves import Moves
from brgpu.retrieval.ingest.reading import Order, Reading, Result
from brgpu.retrieval.ingest.scan import Change, Scan, is_under
from brgpu.retrieval.store.catalogue import Content
from brgpu.retrieval.store.folder import Writer
from brgpu.retrieval.store.records import Record

COMMIT_EVERY = 20.0  # seconds of work that a kill can lose


class _Digested(NamedTuple):
    """A changed file, and the order that would read it, or the reason why there can be none."""

    change: Change
    order: Order | ImageError


class _Results:
    """A file's results. Once the readings have been taken, `error` says what stopped them."""

    def __init__(self, results: Iterable[Result]) -> None:
        self.error: ImageError | None = None
        self._readings = self._sift(results)
        self.first = next(self._readings, None)

    def _sift(self, results: Iterable[Result]) -> Iterator[Reading]:
        for result in results:
            if isinstance(result, ImageError):
                self.error = result
            elif result:
                yield result

    def __iter__(self) -> Iterator[Reading]:
        return chain([self.first] if self.first else [], self._readings)


class Update:
    """One pass over the files under absolute `roots`.

    Files get their ids in the order found, however the work is batched, shared or interrupted.
    """

    def __init__(self, writer: Writer, workers: WorkerGroup, roots: Sequence[str]) -> None:
        self.report = Report()
        self._writer = writer
        self._catalogue = writer.catalogue
        self._workers = workers
        self._roots = roots
        self._moves = Moves(writer, roots)
        self._files = Files(writer, self._moves, self.report)
        self._first_new = writer.next_id
        self._last_commit = time.monotonic()
        self._being_read: set[tuple[bytes, bool]] = set()
        self._failures: dict[tuple[bytes, bool], str] = {}
        self._committed_skips = self._catalogue.skipped()
        self._earlier_skips = dict(self._committed_skips)  # those that this pass has not settled

    def run(self, found: Iterable[File | ImageError]) -> Report:
        """Hide what is gone, add what is new, and commit."""
        if self._catalogue.upgraded:
            edits.retire_mirrored_videos(self._writer)
            self._commit()  # or the readers would take those videos as held
        scan = Scan(self._catalogue, found)
        self.report.skipped |= scan.unreachable
        self._files.hide(scan.unclaimed(self._roots))
        queue: deque[_Digested] = deque()
        results = self._workers.map("read", self._orders(scan, queue), _is_video_order)
        by_file = groupby(results, lambda numbered: numbered[0])
        for _, numbered in progress(by_file, "Indexing", scan.count):
            self._take(queue.popleft(), _Results(result for _, result in numbered))
            if time.monotonic() - self._last_commit > COMMIT_EVERY:
                self._commit()
        self._settle(scan)
        skips_changed = self._earlier_skips | self.report.skipped != self._committed_skips
        if self._catalogue.changed or skips_changed or self._writer.meta.get("moving"):
            self._commit()
        return self.report

    def _settle(self, scan: Scan) -> None:
        """Draw the conclusions that need the whole pass."""
        roots = set(self._roots)
        for old_root, left_behind in self._moves.settle(scan):
            self._files.hide(left_behind)
            roots.add(old_root)
        if self.report.encoded:
            self._files.flush()
            self._files.note_restored(edits.link_to_hidden(self._writer, self._first_new))
        if not scan.found_all:
            self._files.hide(self._moves.dead_copies())
        for path in [path for path in self._earlier_skips if is_under(path, roots)]:
            reason = self._earlier_skips.pop(path)
            if scan.holds(path):  # a video that was kept in part
                self.report.skipped.setdefault(path, reason)

    def _commit(self) -> None:
        self._files.flush()
        if (skips := self._earlier_skips | self.report.skipped) != self._committed_skips:
            self._catalogue.set_skipped(skips)
            self._committed_skips = skips
        self._moves.save()
        self._writer.commit()
        self._last_commit = time.monotonic()

    def _orders(self, scan: Scan, queue: deque[_Digested]) -> Iterator[Order | None]:
        """For each change that it adds to `queue`: an order to read it, or None if it is known."""
        changes: deque[Change] = deque()

        def paths() -> Iterator[str]:
            for change in scan.changes():
                changes.append(change)
                yield change.file.path

        for _, order in self._workers.map("digest", paths()):
            queue.append(_Digested(changes.popleft(), order))
            if isinstance(order, ImageError):
                yield None
                continue
            attempt = _attempt(order)
            tried = attempt in self._being_read or attempt in self._failures
            if tried or self._is_known(order.digest):
                yield None
            else:
                self._being_read.add(attempt)
                yield order

    def _is_known(self, digest: bytes) -> bool:
        """Whether these bytes have been read before, and the index still has their items."""
        contents = self._catalogue.contents(digest)
        return any(any(self._catalogue.with_key(content.key)) for content in contents)

    def _take(self, digested: _Digested, results: _Results) -> None:
        """Give a changed file its items, and list it if it cannot be read in full."""
        file = digested.change.file
        old = self._catalogue.record_of(digested.change.first)
        if old and old.name != file.path:  # a file that moved has taken it since the scan
            old = None
        if isinstance(digested.order, ImageError):
            self._hide(old)
            self.report.skipped[file.path] = digested.order.reason
            return
        digest = digested.order.digest
        attempt = _attempt(digested.order)
        content = self._recognise(digest, results.first, old)
        if content:
            self._keep(file, content, old)
            if results.first:
                self._files.describe(content.key, results.first)
        else:
            self._earlier_skips.pop(file.path, None)
            content = self._add(file, digest, results, old)
            if results.error:
                self._failures[attempt] = results.error.reason
        if content and results.first:
            self._remember(file, digest, results.first, content)
        if reason := self._failures.get(attempt):
            self.report.skipped[file.path] = reason
        self._being_read.discard(attempt)

    def _hide(self, record: Record | None) -> None:
        self._files.hide([record] if record else [])

    def _recognise(
        self, digest: bytes, reading: Reading | None, old: Record | None
    ) -> Content | None:
        """What a file shows, if the index has items for it."""
        known = [*self._catalogue.contents(digest), Content(digest, None)]
        if reading:
            known += self._catalogue.contents(reading.identity.digest)
            known = [Content(content.key, reading.identity.taken) for content in known]
        # Before format version 3, files with the same pixels could have different keys.
        known.sort(key=lambda content: old is None or content.key != old.key)
        return next((c for c in known if any(self._catalogue.with_key(c.key))), None)

    def _keep(self, file: File, content: Content, old: Record | None) -> None:
        """Take a file whose content the index holds."""
        if old and old.key == content.key:
            self._catalogue.put([old.found_at(file, content.taken)])
            return
        self._earlier_skips.pop(file.path, None)
        self._hide(old)
        original = next(self._catalogue.with_key(content.key))
        reason = self.report.skipped.get(original.name) or self._committed_skips.get(original.name)
        if reason and not original.hidden:  # a video that was kept in part
            self.report.skipped[file.path] = reason
        moved_here = self._files.reuse(file, content)
        if old and old.key and not moved_here:
            self._catalogue.set_successor(old.key, content.key)

    def _add(
        self, file: File, digest: bytes, results: _Results, old: Record | None
    ) -> Content | None:
        """Take a file whose content seems new, and return that content if any of it was kept."""
        if results.first is None:
            self._hide(old)
            return None
        identity = results.first.identity
        # Content that was pruned gets its earlier key back, and with it a person's marks.
        earlier = self._catalogue.contents(digest) + self._catalogue.contents(identity.digest)
        content = Content(earlier[0].key if earlier else identity.digest, identity.taken)
        if old is None and results.first.moment is None:  # a new photo, whose row is sure to stay
            self._files.record(file, content, self._files.append(results))
            self.report.encoded += 1
            return content
        self._files.flush()
        roll_back = self._writer.savepoint()
        pictures = self._files.append(results)
        self._files.flush()
        if results.error and results.error.passing:  # the drive failed: the next run tries again
            roll_back()
            self._hide(old)
            return None
        if old and old.key:
            if edits.is_unchanged(self._writer, old, file.path, pictures):
                roll_back()
                self._catalogue.put([old.found_at(file, identity.taken)])
                self._files.describe(old.key, results.first)
                return Content(old.key, identity.taken)
            self._catalogue.set_successor(old.key, content.key)
        self._hide(old)
        self._files.record(file, content, pictures)
        self.report.encoded += len(pictures)
        return content

    def _remember(self, file: File, digest: bytes, reading: Reading, content: Content) -> None:
        """Record a file's two digests, so that neither its bytes nor its pixels are read twice."""
        self._catalogue.put_digest(reading.identity.digest, content.key)
        with suppress(OSError):
            if stat_file(file.path) == file:  # else the two may be of different files
                self._catalogue.put_digest(digest, content.key, content.taken)


def _attempt(order: Order) -> tuple[bytes, bool]:
    """What decides the result of reading a file: the same bytes may be named as a video or not."""
    return order.digest, order.is_video


def _is_video_order(order: Order | None) -> bool:
    return order is not None and order.is_video
