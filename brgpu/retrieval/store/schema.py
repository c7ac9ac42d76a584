"""The tables of the catalogue, and how those of earlier format versions become them.

A *file* holds *pictures*: one for a photo, and many for a video. Each picture has an *id* that
never changes. What a file shows has a *key*, which its copies share.
"""

import sqlite3

from brgpu.storage.bundle import VERSIONS

APPLICATION_ID = int.from_bytes(b"brgp")

_SINCE_VERSION_1 = f"""
PRAGMA application_id = {APPLICATION_ID};
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE shards (name TEXT, number INT, rows INT, crc INT, PRIMARY KEY (name, number));
CREATE TABLE skipped (path BLOB PRIMARY KEY, reason TEXT NOT NULL);
CREATE TABLE files (
    first INTEGER PRIMARY KEY, count INT NOT NULL, path BLOB NOT NULL, size INT, mtime INT,
    key BLOB, hidden INT NOT NULL, node INT, taken TEXT);
CREATE INDEX by_digest ON files (key) WHERE key IS NOT NULL;
CREATE INDEX hidden_files ON files (first) WHERE hidden;
CREATE TABLE pictures (
    id INTEGER PRIMARY KEY, time REAL, start REAL, stop REAL, width INT, height INT, hash BLOB);
"""

# digests: every digest, of bytes or of pixels, under which a key's content has been seen.
# edits:   the content that took the place of another in a file.
# pruned:  the ranges of ids that were deleted.
# misfits: the items that the cascade's codes describe badly.
_SINCE_VERSION_3 = f"""
CREATE TABLE digests (digest BLOB, key BLOB, taken TEXT, PRIMARY KEY (digest, key)) WITHOUT ROWID;
CREATE INDEX digests_by_key ON digests (key);
CREATE TABLE edits (old BLOB PRIMARY KEY, new BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE pruned (first INTEGER PRIMARY KEY, count INT NOT NULL);
CREATE TABLE misfits (id INTEGER PRIMARY KEY);
PRAGMA user_version = {VERSIONS["index"]}
"""

SCHEMA = _SINCE_VERSION_1 + _SINCE_VERSION_3

# Versions 1 and 2 share one layout. The digest of a file's bytes stays its key, so that the keys
# which people have stored keep their meaning.
_UPGRADE = """
ALTER TABLE files RENAME COLUMN digest TO key;
ALTER TABLE files ADD COLUMN node INT;
ALTER TABLE files ADD COLUMN taken TEXT;
ALTER TABLE frames RENAME TO pictures;
ALTER TABLE pictures RENAME COLUMN row TO id;
ALTER TABLE pictures ADD COLUMN width INT;
ALTER TABLE pictures ADD COLUMN height INT;
ALTER TABLE pictures ADD COLUMN hash BLOB;
"""

_VIEWS = """
CREATE TEMP VIEW files (first, count, path, size, mtime, key, hidden, node, taken)
    AS SELECT *, NULL, NULL FROM main.files;
CREATE TEMP VIEW pictures (id, time, start, stop, width, height, hash)
    AS SELECT *, NULL, NULL, NULL FROM main.frames;
CREATE TEMP VIEW digests (digest, key, taken) AS SELECT NULL, NULL, NULL WHERE 0;
CREATE TEMP VIEW edits (old, new) AS SELECT NULL, NULL WHERE 0;
CREATE TEMP VIEW pruned (first, count) AS SELECT NULL, NULL WHERE 0;
CREATE TEMP VIEW misfits (id) AS SELECT NULL WHERE 0
"""


def _run(db: sqlite3.Connection, script: str) -> None:
    """Unlike `executescript`, this stays inside the open transaction."""
    for statement in script.split(";"):
        db.execute(statement)


def upgrade(db: sqlite3.Connection) -> None:
    """Convert a catalogue of version 1 or 2. Nothing is changed until the writer commits."""
    db.execute("BEGIN")
    _run(db, _UPGRADE + _SINCE_VERSION_3)


def view_as_current(db: sqlite3.Connection) -> None:
    """Let one connection read a catalogue of version 1 or 2 as if it had been converted."""
    _run(db, _VIEWS)
