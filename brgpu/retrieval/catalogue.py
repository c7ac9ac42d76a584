"""The index's SQLite catalogue: which files the rows came from, and how much is committed."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.retrieval.shards import Extent
from brgpu.storage.bundle import VERSIONS, check_version

T = TypeVar("T")

NAME = "catalogue.sqlite"

_APPLICATION = int.from_bytes(b"brgp")
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {VERSIONS["index"]};
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE shards (name TEXT, number INT, rows INT, crc INT, PRIMARY KEY (name, number));
CREATE TABLE files (
    first INTEGER PRIMARY KEY, count INT NOT NULL, path BLOB NOT NULL,
    size INT, mtime INT, digest BLOB, hidden INT NOT NULL);
CREATE INDEX by_digest ON files (digest) WHERE digest IS NOT NULL;
CREATE INDEX hidden_files ON files (first) WHERE hidden;
CREATE TABLE frames (row INTEGER PRIMARY KEY, time REAL, start REAL, stop REAL);
CREATE TABLE skipped (path BLOB PRIMARY KEY, reason TEXT NOT NULL);
"""


@dataclass(slots=True)
class Record:
    """A file, or a named vector, whose items are the rows from `first` to `first + count`."""

    first: int
    count: int
    path: bytes
    size: int | None = None
    mtime: int | None = None
    digest: bytes | None = None
    hidden: bool = False

    @property
    def name(self) -> str:
        """Its path, as Python names files."""
        return os.fsdecode(self.path)

    @property
    def rows(self) -> range:
        """Its items' ids."""
        return range(self.first, self.first + self.count)


#: A video frame's time, and the start and end of its shot, in seconds.
Timing = tuple[float, float, float]


def _sound(value: Any, kind: type[T]) -> T:
    """SQLite checks no types, so damage can put anything in any column."""
    if not isinstance(value, kind) or (isinstance(value, int) and value < 0):
        raise sqlite3.DatabaseError("it holds a value of the wrong kind")
    return value


class Catalogue:
    """One transaction, from `transaction`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    @property
    def changed(self) -> bool:
        """Whether there is anything to commit."""
        return self._db.in_transaction

    def commit(self) -> None:
        """Make all changes so far visible and durable, together."""
        self._db.commit()

    def meta(self) -> dict[str, Any]:
        """The index's settings."""
        rows = self._db.execute("SELECT key, value FROM meta")
        return {key: json.loads(_sound(value, str)) for key, value in rows}

    def set_state(self, meta: dict[str, Any], extents: dict[str, list[Extent]]) -> None:
        """Replace the settings and the list of shards."""
        self._db.executemany(
            "REPLACE INTO meta VALUES (?, ?)", [(k, json.dumps(v)) for k, v in meta.items()]
        )
        self._db.execute("DELETE FROM shards")
        rows = [
            (name, i, e.rows, e.crc) for name, own in extents.items() for i, e in enumerate(own)
        ]
        self._db.executemany("INSERT INTO shards VALUES (?, ?, ?, ?)", rows)

    def extents(self, name: str) -> list[Extent]:
        """A column's committed shards."""
        query = "SELECT rows, crc FROM shards WHERE name = ? ORDER BY number"
        return [Extent(_sound(rows, int), crc) for rows, crc in self._db.execute(query, (name,))]

    def _records(self, condition: str, *values: object) -> Iterator[Record]:
        return (
            Record(_sound(first, int), _sound(count, int), _sound(path, bytes), *rest)
            for first, count, path, *rest in self._db.execute(
                f"SELECT * FROM files WHERE {condition}", values
            )
        )

    def _rows(self, condition: str, *values: object) -> Tensor:
        query = f"SELECT first, count FROM files WHERE {condition}"
        spans = np.fromiter(chain.from_iterable(self._db.execute(query, values)), np.int64)
        first, count = torch.from_numpy(spans).view(-1, 2).unbind(1)
        return (first - count.cumsum(0) + count).repeat_interleave(count) + torch.arange(
            int(count.sum())
        )

    def under(self, folder: str) -> Tensor:
        """The items of this path and all below it."""
        own = os.fsencode(folder)
        inside = os.path.join(own, b"")
        return self._rows("path = ? OR substr(path, 1, ?) = ?", own, len(inside), inside)

    def containing(self, folders: str) -> Tensor:
        """The items with these folder names, in a row, anywhere in their path."""
        inner = os.fsencode(os.path.join(folders, ""))
        return self._rows(
            "instr(path, ?) = 1 OR instr(path, ?)", inner, os.fsencode(os.sep) + inner
        )

    def visible(self) -> Iterator[Record]:
        """The records that can be found."""
        return self._records("NOT hidden")

    def stamps(self) -> Iterable[tuple[bytes, int, int, int]]:
        """Each visible file's path, size, time and first row."""
        return self._db.execute("SELECT path, size, mtime, first FROM files WHERE NOT hidden")

    def hidden_records(self) -> Iterator[Record]:
        """Those of files that are gone or have changed."""
        return self._records("hidden")

    def check(self) -> None:
        """Read every page, and raise if one is damaged."""
        if (verdict := self._db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(" ".join(verdict.split()))

    def renumber(self, deleted: Iterable[Record], numbers: np.ndarray[Any, Any]) -> None:
        """Delete records, and give each other row r the lower or equal number `numbers[r]`."""
        spans = [(record.first, record.first + record.count - 1) for record in deleted]
        self._db.execute("PRAGMA secure_delete = ON")
        self._db.create_function("renumbered", 1, lambda row: int(numbers[row]))
        for table, key in (("files", "first"), ("frames", "row")):
            self._db.executemany(f"DELETE FROM {table} WHERE {key} BETWEEN ? AND ?", spans)
            # Through negative numbers, so that no two rows ever share one.
            self._db.execute(f"UPDATE {table} SET {key} = -1 - renumbered({key})")
            self._db.execute(f"UPDATE {table} SET {key} = -1 - {key}")
        self._db.execute(f"PRAGMA user_version = {VERSIONS['index']}")

    def hidden(self) -> Tensor:
        """The items of files that are gone or have changed."""
        return self._rows("hidden")

    def with_digest(self, digest: bytes) -> Iterator[Record]:
        """The records of files with this content, the visible ones first."""
        for state in ("NOT +hidden", "+hidden"):  # the plus keeps SQLite to the index of digests
            yield from self._records(f"digest = ? AND {state} ORDER BY first", digest)

    def record_of(self, row: int) -> Record | None:
        """The record that holds an item. An unnamed vector has none."""
        record = next(self._records("first <= ? ORDER BY first DESC LIMIT 1", row), None)
        return record if record and row in record.rows else None

    def put(self, records: Iterable[Record]) -> None:
        """Add records, or replace those with the same `first`."""
        values = ((r.first, r.count, r.path, r.size, r.mtime, r.digest, r.hidden) for r in records)
        self._db.executemany("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", values)

    def timing(self, row: int) -> Timing | None:
        """An item's times, if it is a video frame."""
        timing: Timing | None = self._db.execute(
            "SELECT time, start, stop FROM frames WHERE row = ?", (row,)
        ).fetchone()
        return timing

    def frame_rows(self) -> list[int]:
        """The items that are video frames."""
        return [row for (row,) in self._db.execute("SELECT row FROM frames")]

    def put_timings(self, first: int, timings: Iterable[Timing]) -> None:
        """Record the times of the frames from row `first` on."""
        self._db.executemany(
            "INSERT INTO frames VALUES (?, ?, ?, ?)",
            ((i, *t) for i, t in enumerate(timings, first)),
        )

    def skipped(self) -> dict[str, str]:
        """The files that could not be read, with the reasons."""
        return {
            os.fsdecode(path): why
            for path, why in self._db.execute("SELECT * FROM skipped ORDER BY path")
        }

    def set_skipped(self, skipped: dict[str, str]) -> None:
        """Replace that list."""
        self._db.execute("DELETE FROM skipped")
        rows = [
            (os.fsencode(path), why.encode(errors="replace").decode())
            for path, why in skipped.items()
        ]
        self._db.executemany("INSERT INTO skipped VALUES (?, ?)", rows)


def create(path: Path, meta: dict[str, Any]) -> None:
    """Write an empty catalogue to a new file."""
    with _explained(path.parent), closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA journal_mode = OFF;" + _SCHEMA)
        Catalogue(db).set_state(meta, {})
        db.commit()


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, json.JSONDecodeError, UnicodeDecodeError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        outside = (
            sqlite3.SQLITE_BUSY,
            sqlite3.SQLITE_FULL,
            sqlite3.SQLITE_IOERR,
            sqlite3.SQLITE_READONLY,
            sqlite3.SQLITE_CANTOPEN,
        )
        state = "cannot be used" if code in outside else "is damaged"
        raise BrgpuError(f"The index {folder} {state}: {NAME}: {error}.") from error


@contextmanager
def transaction(folder: Path, *, write: bool = False) -> Iterator[Catalogue]:
    """A steady view of the last commit or, for the one writer, a place for changes.

    SQLite's rollback journal is used, not its write-ahead log, which fails on network drives.
    """
    address = f"{(folder / NAME).as_uri()}?mode=rw"
    with _explained(folder), closing(sqlite3.connect(address, timeout=60, uri=True)) as db:
        # Without spills, a writer locks readers out only while it commits.
        db.executescript("PRAGMA trusted_schema = OFF; PRAGMA cache_spill = OFF;")
        if not write:
            db.execute("BEGIN")
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
            raise sqlite3.DatabaseError("not a brgpu catalogue")
        check_version(folder, "index", db.execute("PRAGMA user_version").fetchone()[0])
        yield Catalogue(db)
