"""Comparing the files on the disk with the catalogue, in 33 bytes of memory a file."""

import marshal
import os
import tempfile
from collections.abc import Container, Iterable, Iterator

import numpy as np

from brgpu.errors import ImageError
from brgpu.features.batches import chunks
from brgpu.images.walk import File
from brgpu.progress import progress
from brgpu.retrieval.catalogue import Catalogue, Record

_CHUNK = 500  # files; with more alive at once, Python's garbage collector takes a third of the time


def is_under(path: str, roots: Container[str]) -> bool:
    """Whether an absolute path is one of `roots`, or below one."""
    while path not in roots:
        path, child = os.path.dirname(path), path
        if path == child:
            return False
    return True


class Scan:
    """Which of the `found` files are new or changed, and which records no file has claimed."""

    def __init__(self, catalogue: Catalogue, found: Iterable[File | ImageError]) -> None:
        self._catalogue, self.count = catalogue, 0
        self.unreachable: dict[str, str] = {}  #: path -> reason
        parts = [np.array([[2**63 - 1, -1, -1, -1]])]  # a row that no file matches ends each search
        for rows in chunks(catalogue.stamps(), _CHUNK):
            names, *numbers = zip(*rows, strict=True)
            hashes = [*map(hash, os.fsdecode(b"\0".join(names)).split("\0"))]
            parts.append(np.array([hashes, *numbers], np.int64).T)
        table = np.concatenate(parts)
        keys, sizes, times, self._firsts = table[table[:, 0].argsort()].T.copy()
        self._keys = keys
        self._claimed, self._spool = self._firsts < 0, tempfile.TemporaryFile()  # noqa: SIM115
        for chunk in chunks(progress(found, "Looking for files"), _CHUNK):
            files = [f for f in chunk if isinstance(f, File)]
            if len(files) < len(chunk):
                self.unreachable |= {e.path: e.reason for e in chunk if isinstance(e, ImageError)}
            paths, size, time, _ = zip(*files, strict=True) if files else ((), (), (), ())
            at = keys.searchsorted(own := np.fromiter(map(hash, paths), np.int64, len(paths)))
            known = keys[at] == own
            self._claimed[at[known]] = True
            changed = (~known | (sizes[at] != size) | (times[at] != time)).nonzero()[0]
            if len(changed):
                firsts = np.where(known, self._firsts[at], -1)
                marshal.dump([(*files[i], int(firsts[i])) for i in changed], self._spool)
                self.count += len(changed)

    def changed(self) -> Iterator[tuple[File, Record | None]]:
        """In the order found: each such file, and the record that its path had."""
        with self._spool as spool:
            end, _ = spool.tell(), spool.seek(0)
            while spool.tell() < end:
                for path, size, time, node, first in marshal.load(spool):
                    old = self._catalogue.record_of(first) if first >= 0 else None
                    yield File(path, size, time, node), old if old and old.name == path else None

    def holds(self, path: str) -> bool:
        """Whether a path had a record, and was found again."""
        at = self._keys.searchsorted(hash(path))
        return bool(self._keys[at] == hash(path) and self._claimed[at])

    def unclaimed(self, roots: Container[str]) -> Iterator[Record]:
        """The visible records under `roots` whose paths were not found."""
        for first in np.sort(self._firsts[~self._claimed]):
            record = self._catalogue.record_of(int(first))
            if record and not record.hidden and is_under(record.name, roots):
                yield record
