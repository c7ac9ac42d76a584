"""Recognising files that an index already holds: copies, moved files, and moved collections."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from brgpu.retrieval.ingest.scan import Scan, is_under
from brgpu.retrieval.store.catalogue import Catalogue
from brgpu.retrieval.store.checks import has_left, is_gone
from brgpu.retrieval.store.folder import Writer
from brgpu.retrieval.store.records import Record

_MANY = 8  # records with one key, from which they are looked at once a run, not once a file


class Copies:
    """The records with one key. A record is free if its file has gone or changed.

    Attributes:
        original: One of them, and a visible one if there is any.
        present: The real paths of the files that have one.
    """

    def __init__(self, records: list[Record], source: Catalogue) -> None:
        self.original = records[0]
        self.present: set[bytes] = set()
        self._free: dict[bytes, list[Record]] = {}  # by path
        for record in sorted(records, key=lambda record: -record.first):
            if record.hidden or has_left(record, source):
                self.release(record)
            else:
                self.present.add(os.path.realpath(record.path))

    def release(self, record: Record) -> None:
        """Note that a record's path no longer holds this content."""
        same_path = self._free.setdefault(record.path, [])
        same_path[:] = [*(other for other in same_path if other.first != record.first), record]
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
        self._writer = writer
        self._roots = roots
        self._often_copied: dict[bytes | None, Copies] = {}  # by key
        self._moved = Counter({(old, new): n for old, new, n in writer.meta.get("moving", [])})

    def copies(self, key: bytes) -> Copies:
        """The records with this key, of which there must be one."""
        if key in self._often_copied:
            return self._often_copied[key]
        records = list(self._writer.catalogue.with_key(key))
        copies = Copies(records, self._writer.catalogue)
        if len(records) >= _MANY:
            self._often_copied[key] = copies
        return copies

    def note_hidden(self, record: Record) -> None:
        """A record has just been hidden."""
        if record.key in self._often_copied:
            self._often_copied[record.key].release(record)

    def note_move(self, old: str, new: str) -> None:
        """A file has moved. If it kept its place under a root, the whole root may have."""
        for root in self._roots:
            end = new[len(root) :]
            if end and old != new and is_under(new, {root}) and old.endswith(end):
                self._moved[old.removesuffix(end), root] += 1

    def save(self) -> None:
        """Put the count of moves into the next commit."""
        self._writer.meta["moving"] = [[*pair, n] for pair, n in self._moved.items()]

    def settle(self, scan: Scan) -> Iterator[tuple[str, list[Record]]]:
        """Each root that most files have left, and the rest, as if missing from the new one."""
        for (old, new), count in self._moved.items():
            rest = list(scan.unclaimed({old})) if old and count > 1 else None
            if rest is not None and len(rest) < count and all(is_gone(r.path) for r in rest):
                yield old, [replace(r, path=os.fsencode(new + r.name[len(old) :])) for r in rest]
        self._moved.clear()

    def dead_copies(self) -> Iterator[Record]:
        """The visible records, in any folder, whose files are gone while a copy is not."""
        source = self._writer.catalogue
        for key in source.copied_keys():
            visible = [record for record in source.with_key(key) if not record.hidden]
            dead = [record for record in visible if is_gone(record.path)]
            if len(dead) < len(visible):
                yield from dead
