"""Recognising files that an index already holds: copies, moved files, and moved collections."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from brgpu.retrieval.catalogue import Record
from brgpu.retrieval.scan import Scan, is_under
from brgpu.retrieval.store import Writer

_MANY = 8  # records with one content, from which they are looked at once a run, not once a file


def _is_gone(path: bytes) -> bool:
    """A drive that fails has not lost its files."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


class Twins:
    """The records with one content."""

    def __init__(self, records: list[Record]) -> None:
        self.any, self.present = records[0], set[bytes]()
        self._free: dict[bytes, list[Record]] = {}
        for record in sorted(records, key=lambda record: -record.first):
            if record.hidden or _is_gone(record.path):
                self.release(record)
            else:
                self.present.add(os.path.realpath(record.path))

    def release(self, record: Record) -> None:
        """Its path no longer holds this content."""
        self._free.setdefault(record.path, []).append(record)
        self.present.discard(os.path.realpath(record.path))

    def claim(self, path: bytes) -> Record | None:
        """A record for this file: one that it had, or else the oldest that is free."""
        self.present.add(os.path.realpath(path))
        if not self._free:
            return None
        held, records = (path, self._free.pop(path)) if path in self._free else self._free.popitem()
        if len(records) > 1:
            self._free[held] = records[:-1]
        return records[-1]


class Moves:
    """What one pass learns. Its count of moves is committed with them, so a rerun has it too."""

    def __init__(self, writer: Writer, roots: Sequence[str]) -> None:
        self._writer, self._roots = writer, roots
        self.crowds: dict[bytes, Twins] = {}
        self._moved = Counter({(old, new): n for old, new, n in writer.meta.get("moving", [])})

    def twins(self, digest: bytes) -> Twins | None:
        """Those of this content, if there are any."""
        if digest not in self.crowds:
            records = list(self._writer.catalogue.with_digest(digest))
            if len(records) < _MANY:
                return Twins(records) if records else None
            self.crowds[digest] = Twins(records)
        return self.crowds[digest]

    def note(self, old: str, new: str) -> None:
        """A file has moved. If it kept its place under a root, the whole root may have."""
        for root in self._roots:
            end = new[len(root) :]
            if end and old != new and is_under(new, {root}) and old.endswith(end):
                self._moved[old.removesuffix(end), root] += 1

    def save(self) -> None:
        """Before a commit."""
        self._writer.meta["moving"] = [[*pair, n] for pair, n in self._moved.items()]

    def settle(self, scan: Scan) -> Iterator[tuple[str, list[Record]]]:
        """Each root that most files have left, and the rest, as if missing from the new one."""
        for (old, new), count in self._moved.items():
            rest = list(scan.unclaimed({old})) if old and count > 1 else None
            if rest is not None and len(rest) < count and all(_is_gone(r.path) for r in rest):
                yield old, [replace(r, path=os.fsencode(new + r.name[len(old) :])) for r in rest]
        self._moved.clear()
