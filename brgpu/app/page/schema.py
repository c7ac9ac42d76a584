"""The tables of the notes, and how those of earlier format versions become them.

A migration is one SQLite transaction and moves no file, so one that is interrupted changes nothing.
"""

import json
import sqlite3

from brgpu.app.page.history import Recorder
from brgpu.app.page.labels import Box, Edit, Label, Mark, Span, as_boxes, describe
from brgpu.storage.bundle import VERSIONS

_VERSION_1 = """
CREATE TABLE concepts (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL, text TEXT, sense INT);
CREATE TABLE examples (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    concept INT NOT NULL REFERENCES concepts ON DELETE CASCADE,
    crop TEXT, struck INT NOT NULL DEFAULT 0);
CREATE TABLE marks (
    id INTEGER PRIMARY KEY, concept INT NOT NULL REFERENCES concepts ON DELETE CASCADE,
    key TEXT NOT NULL, verdict TEXT);
CREATE TABLE boxes (
    concept INT REFERENCES concepts ON DELETE CASCADE, key TEXT, boxes TEXT NOT NULL,
    scores TEXT, best REAL, PRIMARY KEY (concept, key))
"""
_VERSION_2 = "ALTER TABLE marks ADD start REAL; ALTER TABLE marks ADD stop REAL"

# Each concept becomes a project of one class. Both have its id, which its files are named by.
#
# projects:  `revision` counts every change, and `job` is the last job's status, as JSON.
# concepts:  the classes. One that is `removed` stays, so that this can be undone; so do examples.
# labels:    what people said, as `Label` has it. The latest has the highest `position`.
# proposals: what the detector found. Jobs write here, and never to the labels.
# steps:     the history.
_VERSION_3 = """
CREATE TABLE projects (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL,
    revision INT NOT NULL DEFAULT 0, job TEXT);
INSERT INTO projects (id, name) SELECT id, name FROM concepts;
ALTER TABLE concepts ADD project INT REFERENCES projects ON DELETE CASCADE;
ALTER TABLE concepts ADD meaning TEXT;
ALTER TABLE concepts ADD unwanted TEXT;
ALTER TABLE concepts ADD removed INT NOT NULL DEFAULT 0;
UPDATE concepts SET project = id, meaning = CASE WHEN sense NOT NULL THEN 'sense' END;
ALTER TABLE examples ADD removed INT NOT NULL DEFAULT 0;
CREATE INDEX examples_by_concept ON examples (concept);
CREATE TABLE labels (
    concept INT REFERENCES concepts ON DELETE CASCADE, key TEXT, label TEXT NOT NULL,
    position INT NOT NULL, PRIMARY KEY (concept, key));
CREATE TABLE proposals (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    concept INT NOT NULL REFERENCES concepts ON DELETE CASCADE,
    key TEXT NOT NULL, boxes TEXT NOT NULL, scores TEXT NOT NULL, UNIQUE (concept, key));
INSERT INTO proposals SELECT NULL, concept, key, boxes, scores FROM boxes WHERE scores NOT NULL;
CREATE TABLE steps (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    project INT NOT NULL REFERENCES projects ON DELETE CASCADE,
    concept INT, words TEXT NOT NULL, undone INT NOT NULL, changes TEXT NOT NULL);
CREATE INDEX steps_by_project ON steps (project, undone, id)
"""


def _run(db: sqlite3.Connection, script: str) -> None:
    """Unlike `executescript`, this stays inside the open transaction."""
    for statement in script.split(";"):
        db.execute(statement)


def _as_label(mark: Mark | None, span: Span | None, drawn: tuple[Box, ...] | None) -> Label:
    """Join a mark and a person's boxes, which earlier versions kept apart.

    Where they disagree, the mark is the later word, since drawing set it. So an empty list of
    boxes without a mark is a "none here" that was taken back.
    """
    label = Label(drawn, finished=True) if drawn else Label()
    return label.marked(mark, span) if mark else label


def _convert_work(db: sqlite3.Connection, concept: int, name: str) -> None:
    """Make labels of a concept's boxes and marks, and steps of its log of marks."""
    query = "SELECT key, boxes FROM boxes WHERE concept = ? AND scores ISNULL ORDER BY rowid"
    drawn = {key: as_boxes(json.loads(boxes)) for key, boxes in db.execute(query, [concept])}
    query = "SELECT key, verdict, start, stop FROM marks WHERE concept = ? ORDER BY id"
    log = db.execute(query, [concept]).fetchall()
    marked = {key for key, *_ in log}
    entries = [*((key, None, None, None) for key in drawn if key not in marked), *log]
    labels: dict[str, Label] = {}
    spans: dict[str, Span] = {}
    for key, mark, start, stop in entries:
        if start is not None and stop is not None:
            spans[key] = (start, stop)
        before = labels.get(key, Label())
        labels[key] = after = _as_label(mark, spans.get(key), drawn.get(key))
        recorder = Recorder(db, concept)
        # An empty label would hide the work under an earlier key of the same picture.
        recorder.set_label(concept, key, after if after.mark else None)
        recorder.commit(f"{name}: {describe([Edit(concept, key, before, after)])}", concept)


def migrate(db: sqlite3.Connection, version: int) -> None:
    """Bring notes of an earlier version, or new ones of version 0, up to date."""
    for script in (_VERSION_1, _VERSION_2, _VERSION_3)[version:]:
        _run(db, script)
    for concept, name in db.execute("SELECT id, name FROM concepts").fetchall():
        _convert_work(db, concept, name)
    _run(db, f"DROP TABLE marks; DROP TABLE boxes; PRAGMA user_version = {VERSIONS['page']}")
