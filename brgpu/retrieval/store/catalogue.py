"""The index's SQLite catalogue: which files its items came from, and how much is committed."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from operator import attrgetter
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.images.perceptual import HASH_BYTES
from brgpu.retrieval.store import schema
from brgpu.retrieval.store.records import Picture, Record
from brgpu.retrieval.store.shards import Extent
from brgpu.storage.bundle import VERSIONS, check_version

NAME = "catalogue.sqlite"

#: Rows of the catalogue in bulk: an (n,) array with named columns.
Table = NDArray[np.void]

_COLUMNS_OF = attrgetter(*Record.__slots__)
_PICTURE_TABLE = np.dtype(
    [
        ("id", "i8"),
        ("first", "i8"),
        ("count", "i8"),
        ("key", "S16"),
        ("taken", "M8[s]"),
        ("size", "i8"),
        ("mtime", "i8"),
        ("path_length", "i4"),
        ("time", "f8"),
        ("stop", "f8"),
        ("width", "i4"),
        ("height", "i4"),
        ("hashed", "?"),
        ("hash", f"S{HASH_BYTES}"),
    ]
)
_WRONG_KIND = "it holds a value of the wrong kind"


class Content(NamedTuple):
    """What a digest stands for: a key and, if it is a digest of a file's bytes, its date taken."""

    key: bytes
    taken: str | None


def spread_ranges(firsts: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """The numbers in several ranges, one range after another.

    >>> spread_ranges(np.array([7, 2]), np.array([2, 3])).tolist()
    [7, 8, 2, 3, 4]
    """
    offsets = firsts - (counts.cumsum() - counts)
    return offsets.repeat(counts) + np.arange(counts.sum())


def _require(sound: bool) -> None:
    """SQLite checks no types, so damage can put anything in any column."""
    if not sound:
        raise sqlite3.DatabaseError(_WRONG_KIND)


def _record(values: tuple[Any, ...]) -> Record:
    record = Record(*values)
    _require(isinstance(record.count, int) and min(record.first, record.count) >= 0)
    _require(isinstance(record.path, bytes) and isinstance(record.key, bytes | None))
    return record


def _picture(values: tuple[Any, ...]) -> Picture:
    picture = Picture(*values)
    _require({type(picture.time), type(picture.start), type(picture.stop)} in ({float}, {NoneType}))
    return picture


class Catalogue:
    """One transaction, from `transaction`. It speaks of items by their ids, never by their rows.

    Attributes:
        upgraded: Whether this transaction began by converting an earlier format.
    """

    def __init__(self, db: sqlite3.Connection, upgraded: bool = False) -> None:
        self._db = db
        self.upgraded = upgraded

    @property
    def changed(self) -> bool:
        """Whether there is anything to commit."""
        return self._db.in_transaction

    def commit(self) -> None:
        """Make all changes so far visible and durable, together."""
        self._db.commit()

    def check(self) -> None:
        """Read every page, and raise if one is damaged."""
        if (finding := self._db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(" ".join(finding.split()))

    def _numbers(self, query: str, *values: object) -> Tensor:
        """All that a query gives, as (n,) int64."""
        try:
            numbers = np.fromiter(chain.from_iterable(self._db.execute(query, values)), np.int64)
        except (TypeError, ValueError, OverflowError):
            numbers = np.array([-1])
        _require(bool((numbers >= 0).all()))
        return torch.from_numpy(numbers)

    # Settings and shards

    def meta(self) -> dict[str, Any]:
        """The index's settings."""
        rows = self._db.execute("SELECT key, value FROM meta").fetchall()
        _require(all(isinstance(value, str) for _, value in rows))
        return {key: json.loads(value) for key, value in rows}

    def set_state(self, meta: dict[str, Any], extents: dict[str, list[Extent]]) -> None:
        """Replace the settings and the list of shards."""
        settings = [(key, json.dumps(value)) for key, value in meta.items()]
        self._db.executemany("REPLACE INTO meta VALUES (?, ?)", settings)
        shards = [
            (name, number, extent.rows, extent.crc)
            for name, column in extents.items()
            for number, extent in enumerate(column)
        ]
        self._db.execute("DELETE FROM shards")
        self._db.executemany("INSERT INTO shards VALUES (?, ?, ?, ?)", shards)

    def extents(self, name: str) -> list[Extent]:
        """A column's committed shards."""
        numbers = self._numbers("SELECT rows, crc FROM shards WHERE name = ? ORDER BY number", name)
        return [Extent(rows, crc) for rows, crc in numbers.view(-1, 2).tolist()]

    def pruned(self) -> Tensor:
        """(m, 2) the first id and the length of each range that was deleted, in order."""
        return self._numbers("SELECT * FROM pruned ORDER BY first").view(-1, 2)

    def misfits(self) -> Tensor:
        """The ids of the items that the cascade's codes describe badly."""
        return self._numbers("SELECT id FROM misfits")

    def replace_misfits(self, first: int, ids: Tensor) -> None:
        """Say which of the items from id `first` on are misfits."""
        self._db.execute("DELETE FROM misfits WHERE id >= ?", [first])
        self._db.executemany("INSERT INTO misfits VALUES (?)", ids[:, None].tolist())

    # Files

    def _records(self, condition: str, *values: object) -> Iterator[Record]:
        return map(_record, self._db.execute(f"SELECT * FROM files WHERE {condition}", values))

    def _ids(self, condition: str, *values: object) -> Tensor:
        ranges = self._numbers(f"SELECT first, count FROM files WHERE {condition}", *values)
        firsts, counts = ranges.view(-1, 2).T.numpy()
        return torch.from_numpy(spread_ranges(firsts, counts))

    def _table(self, columns: np.dtype[np.void], query: str, *values: object) -> Table:
        """All that a query gives, as a record for each row."""
        try:
            return np.fromiter(self._db.execute(query, values), columns)
        except (TypeError, ValueError, OverflowError) as error:
            raise sqlite3.DatabaseError(_WRONG_KIND) from error

    def _file_table(self, column: str, kind: str) -> Table:
        columns = np.dtype([("first", "i8"), ("count", "i8"), (column, kind)])
        query = f"SELECT first, count, {column} FROM files WHERE NOT hidden ORDER BY first"
        files = self._table(columns, query)
        _require(bool((files["count"] >= 0).all()))
        return files

    def paths(self) -> Table:
        """The `first` id, the `count` of items and the `path` of each visible record, in order."""
        files = self._file_table("path", "O")
        _require(set(map(type, files["path"])) <= {bytes})
        return files

    def dates(self) -> Table:
        """The `first` id, the `count` and the date `taken`, or NaT, of each visible record."""
        return self._file_table("taken", "M8[s]")

    def count_unread(self) -> int:
        """How many visible files have not been read since format version 1 or 2."""
        query = "SELECT count(*) FROM files WHERE node ISNULL AND NOT hidden"
        return int(self._numbers(query))

    def under(self, folder: str) -> Tensor:
        """The ids of this path and all below it."""
        path = os.fsencode(folder)
        inside = os.path.join(path, b"")
        return self._ids("path = ? OR substr(path, 1, ?) = ?", path, len(inside), inside)

    def containing(self, folders: str) -> Tensor:
        """The ids with these folder names, in a row, anywhere in their path."""
        inner = os.fsencode(os.path.join(folders, ""))
        return self._ids("instr(path, ?) = 1 OR instr(path, ?)", inner, os.fsencode(os.sep) + inner)

    def hidden(self) -> Tensor:
        """The ids of the files that are gone or have changed."""
        return self._ids("hidden")

    def hidden_records(self) -> Iterator[Record]:
        """The records of the files that are gone or have changed."""
        return self._records("hidden")

    def visible(self, first: int = 0) -> Iterator[Record]:
        """The records that can be found, from id `first` on."""
        return self._records("first >= ? AND NOT hidden", first)

    def undigested_videos(self) -> list[Record]:
        """The visible videos that have not been read since format version 1 or 2."""
        return list(
            self._records("node ISNULL AND NOT hidden AND first IN (SELECT id FROM pictures)")
        )

    def stamps(self) -> Iterable[tuple[bytes, int, int, int, int]]:
        """Each visible file's path, first id, size, time and node."""
        return self._db.execute("SELECT path, first, size, mtime, node FROM files WHERE NOT hidden")

    def record_of(self, item: int) -> Record | None:
        """The record that holds an item. An unnamed vector has none."""
        record = next(self._records("first <= ? ORDER BY first DESC LIMIT 1", item), None)
        return record if record and item in record.ids else None

    def with_key(self, key: bytes) -> Iterator[Record]:
        """The records that have this key: the visible ones and then the hidden, oldest first."""
        for state in ("NOT +hidden", "+hidden"):  # the plus keeps SQLite to the index of keys
            yield from self._records(f"key = ? AND {state} ORDER BY first", key)

    def with_digest(self, digest: bytes) -> Iterator[Record]:
        """The records whose content has this key, or was ever seen under this digest."""
        for key in dict.fromkeys([digest, *(content.key for content in self.contents(digest))]):
            yield from self.with_key(key)

    def has_copies(self, record: Record) -> bool:
        """Whether another record has the same key."""
        query = "SELECT 1 FROM files WHERE key = ? AND first != ? LIMIT 1"
        return self._db.execute(query, (record.key, record.first)).fetchone() is not None

    def copied_keys(self) -> list[bytes]:
        """The keys that several visible files share."""
        query = "SELECT key FROM files WHERE key NOT NULL AND NOT hidden GROUP BY key"
        return [key for (key,) in self._db.execute(f"{query} HAVING count(*) > 1")]

    def replaced_records(self, first: int = 0) -> Iterator[tuple[Record, Record]]:
        """Each hidden record whose path a visible one from id `first` on has, and that one."""
        pairs = self._db.execute(
            "SELECT old.*, new.* FROM files old JOIN files new USING (path) "
            "WHERE old.hidden AND NOT new.hidden AND old.key != new.key AND new.first >= ?",
            [first],
        )
        for values in pairs.fetchall():
            middle = len(values) // 2
            yield _record(values[:middle]), _record(values[middle:])

    def put(self, records: Iterable[Record]) -> None:
        """Add records, or replace those with the same `first`."""
        statement = "REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self._db.executemany(statement, map(_COLUMNS_OF, records))

    def delete(self, records: Iterable[Record]) -> None:
        """Delete records and their pictures, and retire their ids."""
        ranges = [(record.first, record.count) for record in records]
        self._db.execute("PRAGMA secure_delete = ON")
        for table, column in (("files", "first"), ("pictures", "id"), ("misfits", "id")):
            statement = f"DELETE FROM {table} WHERE {column} >= ?1 AND {column} < ?1 + ?2"
            self._db.executemany(statement, ranges)
        self._db.executemany("INSERT INTO pruned VALUES (?, ?)", ranges)

    def skipped(self) -> dict[str, str]:
        """The files that could not be read, with the reasons."""
        rows = self._db.execute("SELECT * FROM skipped ORDER BY path")
        return {os.fsdecode(path): reason for path, reason in rows}

    def set_skipped(self, skipped: dict[str, str]) -> None:
        """Replace that list."""
        rows = [
            (os.fsencode(path), reason.encode(errors="replace").decode())
            for path, reason in skipped.items()
        ]
        self._db.execute("DELETE FROM skipped")
        self._db.executemany("INSERT INTO skipped VALUES (?, ?)", rows)

    # Digests and edits

    def contents(self, digest: bytes) -> list[Content]:
        """What has been seen under a digest, whether or not the index still holds it."""
        rows = self._db.execute("SELECT key, taken FROM digests WHERE digest = ?", [digest])
        return [Content(*row) for row in rows]

    def digests_of(self, key: bytes) -> list[bytes]:
        """A key, and every digest under which its content has been seen."""
        rows = self._db.execute("SELECT digest FROM digests WHERE key = ?", [key])
        return [key, *(digest for (digest,) in rows)]

    def put_digest(self, digest: bytes, key: bytes, taken: str | None = None) -> None:
        """Record that a digest stands for the content with this key."""
        self._db.execute("INSERT OR IGNORE INTO digests VALUES (?, ?, ?)", (digest, key, taken))

    def move_digests(self, old_key: bytes, new_key: bytes) -> None:
        """Make all digests that stood for one key stand for another."""
        self._db.execute("UPDATE OR REPLACE digests SET key = ? WHERE key = ?", (new_key, old_key))

    def successor(self, key: bytes) -> bytes | None:
        """The key of what took this content's place in its file."""
        row = self._db.execute("SELECT new FROM edits WHERE old = ?", [key]).fetchone()
        return row[0] if row else None

    def set_successor(self, key: bytes, successor: bytes | None) -> None:
        """Record an edit or, with None, that the content is back."""
        if successor is None:
            self._db.execute("DELETE FROM edits WHERE old = ?", [key])
        else:
            self._db.execute("REPLACE INTO edits VALUES (?, ?)", (key, successor))

    # Pictures

    def pictures(self, ids: range) -> list[Picture]:
        """The pictures with these ids, in order."""
        query = "SELECT * FROM pictures WHERE id >= ? AND id < ? ORDER BY id"
        recorded = {row[0]: row for row in self._db.execute(query, (ids.start, ids.stop))}
        return [_picture(recorded.get(item, (item,))) for item in ids]

    def picture(self, item: int) -> Picture:
        """The picture with this id."""
        row = self._db.execute("SELECT * FROM pictures WHERE id = ?", [item]).fetchone()
        return _picture(row or (item,))

    def picture_table(self, ids: range) -> Table:
        """The pictures with these ids, in order, each with what its file's record says.

        Returns:
            The columns of `Picture` and `Record` that tell copies apart and rank them, and the
            `path_length`. What is not known is NaN, NaT or zero; `hashed` says if the hash is.
        """
        query = """
            SELECT ifnull(id, first), first, count, key, taken, ifnull(size, 0), ifnull(mtime, 0),
                length(path), time, stop, ifnull(width, 0), ifnull(height, 0),
                hash NOT NULL, ifnull(hash, '')
            FROM files LEFT JOIN pictures ON id >= max(first, ?1) AND id < min(first + count, ?2)
            WHERE first >= ifnull((SELECT max(first) FROM files WHERE first <= ?1), 0)
                AND first < ?2 AND first + count > ?1 AND key NOT NULL
            ORDER BY first, id
        """
        table = self._table(_PICTURE_TABLE, query, ids.start, ids.stop)
        firsts, places, listed = np.unique(table["first"], return_index=True, return_counts=True)
        ends = np.minimum(firsts + table["count"][places], ids.stop)
        if (listed != ends - np.maximum(firsts, ids.start)).any():
            raise sqlite3.DatabaseError("it lacks some frames of a video")
        return table

    def shot(self, record: Record, frame: Picture) -> range:
        """The ids of the shot that holds a frame of this video."""
        query = "SELECT id FROM pictures WHERE id BETWEEN ? AND ? AND start != ? ORDER BY id"
        first, last = record.ids[0], record.ids[-1]
        before = self._db.execute(
            f"{query} DESC LIMIT 1", (first, frame.id, frame.start)
        ).fetchone()
        after = self._db.execute(f"{query} LIMIT 1", (frame.id, last, frame.start)).fetchone()
        return range(before[0] + 1 if before else first, after[0] if after else last + 1)

    def frames(self) -> Tensor:
        """The ids of all video frames."""
        return self._numbers("SELECT id FROM pictures WHERE time NOT NULL")

    def put_pictures(self, pictures: Iterable[Picture]) -> None:
        """Add pictures, or replace those with the same ids."""
        self._db.executemany("REPLACE INTO pictures VALUES (?, ?, ?, ?, ?, ?, ?)", pictures)


def create(path: Path, meta: dict[str, Any]) -> None:
    """Write an empty catalogue to a new file."""
    with _explained(path.parent), closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA journal_mode = OFF;" + schema.SCHEMA)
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


def address_of(path: os.PathLike[str]) -> str:
    """SQLite's address of an existing file, at an absolute path.

    The whole path is escaped, since SQLite refuses the host name that `as_uri` finds in a UNC path.
    """
    return f"file:{quote(os.fsencode(path), safe='')}?mode=rw"


@contextmanager
def transaction(folder: Path, *, write: bool = False) -> Iterator[Catalogue]:
    """A steady view of the last commit or, for the one writer, a place for changes.

    SQLite's rollback journal is used, not its write-ahead log, which fails on network drives.
    """
    address = address_of(folder / NAME)
    with _explained(folder), closing(sqlite3.connect(address, timeout=60, uri=True)) as db:
        # Without spills, a writer locks readers out only while it commits.
        db.executescript(
            "PRAGMA trusted_schema = OFF; PRAGMA cache_spill = OFF; PRAGMA temp_store = MEMORY"
        )
        if not write:
            db.execute("BEGIN")
        if db.execute("PRAGMA application_id").fetchone()[0] != schema.APPLICATION_ID:
            raise sqlite3.DatabaseError("not a brgpu catalogue")
        version = db.execute("PRAGMA user_version").fetchone()[0]
        check_version(folder, "index", version)
        earlier = version < VERSIONS["index"]
        if earlier and write:
            schema.upgrade(db)
        elif earlier:
            schema.view_as_current(db)
        yield Catalogue(db, upgraded=earlier and write)
