"""Comparing the files on the disk with the catalogue, in 25 bytes of memory a file."""

import marshal
import os
import tempfile
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from brgpu.errors import ImageError
from brgpu.features.batches import chunks
from brgpu.images.walk import File
from brgpu.progress import progress
from brgpu.retrieval.store.catalogue import Catalogue
from brgpu.retrieval.store.records import Record

_CHUNK = 500  # files; with more alive at once, Python's garbage collector takes a third of the time
_NONE = -1  # in place of a record's first id


def is_under(path: str, roots: Container[str]) -> bool:
    """Whether an absolute path is one of `roots`, or below one."""
    while path not in roots:
        path, child = os.path.dirname(path), path
        if path == child:
            return False
    return True


class Change(NamedTuple):
    """A file that is new or was touched, and the first id of the record that its path had."""

    file: File
    first: int


def _hashes(values: Iterable[object]) -> np.ndarray:
    return np.fromiter(map(hash, values), np.int64)


class Scan:
    """Which of the `found` files are new or were touched, and which records no file has claimed.

    Attributes:
        count: The number of `changes`.
        unreachable: The paths that could not be looked at, with the reasons.
    """

    def __init__(self, catalogue: Catalogue, found: Iterable[File | ImageError]) -> None:
        self._catalogue = catalogue
        self.count = 0
        self.unreachable: dict[str, str] = {}
        parts = [np.array([[2**63 - 1, 0, _NONE]])]  # a row that no file matches ends each search
        for rows in chunks(catalogue.stamps(), _CHUNK):
            names, firsts, *stamps = zip(*rows, strict=True)
            paths = os.fsdecode(b"\0".join(names)).split("\0")
            parts.append(np.stack([_hashes(paths), _hashes(zip(*stamps, strict=True)), firsts], 1))
        table = np.concatenate(parts)
        self._paths, self._stamps, self._firsts = table[table[:, 0].argsort()].T.copy()
        self._claimed = self._firsts == _NONE
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        for chunk in chunks(progress(found, "Looking for files"), _CHUNK):
            files = [file for file in chunk if isinstance(file, File)]
            if len(files) < len(chunk):
                self.unreachable |= {e.path: e.reason for e in chunk if isinstance(e, ImageError)}
            if files:
                self._compare(files)

    def _compare(self, files: list[File]) -> None:
        names, *stamps = zip(*files, strict=True)
        paths = _hashes(names)
        places = self._paths.searchsorted(paths)
        known = self._paths[places] == paths
        self._claimed[places[known]] = True
        touched = self._stamps[places] != _hashes(zip(*stamps, strict=True))
        if len(changed := (~known | touched).nonzero()[0]):
            firsts = np.where(known, self._firsts[places], _NONE)
            marshal.dump([(tuple(files[i]), int(firsts[i])) for i in changed], self._spool)
            self.count += len(changed)

    def changes(self) -> Iterator[Change]:
        """The files that are new or were touched, in the order found."""
        with self._spool as spool:
            end = spool.tell()
            spool.seek(0)
            while spool.tell() < end:
                for fields, first in marshal.load(spool):
                    yield Change(File(*fields), first)

    def holds(self, path: str) -> bool:
        """Whether a path had a record, and was found again."""
        place = self._paths.searchsorted(hash(path))
        return bool(self._paths[place] == hash(path) and self._claimed[place])

    @property
    def found_all(self) -> bool:
        """Whether the path of every visible record was found."""
        return bool(self._claimed.all())

    def unclaimed(self, roots: Container[str]) -> Iterator[Record]:
        """The visible records under `roots` whose paths were not found."""
        for first in np.sort(self._firsts[~self._claimed]):
            record = self._catalogue.record_of(int(first))
            if record and not record.hidden and is_under(record.name, roots):
                yield record
