"""A project's history: every change that a person makes is a step, to be undone and redone."""

import json
import sqlite3
from typing import Any, Literal, NamedTuple

from brgpu.app.page.labels import Label
from brgpu.errors import BrgpuError

Table = Literal["projects", "concepts", "examples"]
Direction = Literal["undo", "redo"]

# The fields that a step may hold. Their names go into SQL, and notes can come from anywhere.
_FIELDS = {
    "projects": ("name",),
    "concepts": ("name", "unwanted", "removed"),
    "examples": ("crop", "struck", "removed"),
}


class ConflictError(BrgpuError):
    """A request rests on something that has changed since its sender saw it."""


class Step(NamedTuple):
    """One entry of the history: `words` say what changed, and `concept` where it was done."""

    id: int
    words: str
    concept: int | None


class _Change(NamedTuple):
    """The values of a field before and after a step.

    For a label, `row` is its class and `field` its picture's key. Its value is its JSON and its
    position in the order of labelling, or None where there is no label.
    """

    table: str
    row: int
    field: str
    before: Any
    after: Any


def _write(db: sqlite3.Connection, change: _Change, value: Any) -> None:
    table, row, field = change[:3]
    if table == "labels" and value is None:
        db.execute("DELETE FROM labels WHERE concept = ? AND key = ?", (row, field))
    elif table == "labels":
        db.execute("REPLACE INTO labels VALUES (?, ?, ?, ?)", (row, field, *value))
    elif field in _FIELDS.get(table, ()):
        db.execute(f"UPDATE {table} SET {field} = ? WHERE id = ?", (value, row))
    else:
        raise sqlite3.DatabaseError("its history is damaged")


def revise(db: sqlite3.Connection, project: int) -> int:
    """Count a change of any kind, and return the project's new revision."""
    statement = "UPDATE projects SET revision = revision + 1 WHERE id = ? RETURNING revision"
    rows = db.execute(statement, [project]).fetchall()
    if not rows:
        raise sqlite3.IntegrityError("the project was deleted")
    return int(rows[0][0])


class Recorder:
    """Makes changes inside a transaction, and keeps them as one step."""

    def __init__(self, db: sqlite3.Connection, project: int) -> None:
        self._db = db
        self._project = project
        self._position = revise(db, project)
        self._changes: list[_Change] = []

    def _make(self, change: _Change) -> None:
        if change.before != change.after:
            _write(self._db, change, change.after)
            self._changes.append(change)

    def set_field(self, table: Table, row: int, field: str, value: object) -> None:
        """Change one value of a project, a class or an example."""
        (before,) = self._db.execute(f"SELECT {field} FROM {table} WHERE id = ?", [row]).fetchone()
        self._make(_Change(table, row, field, before, value))

    def set_label(self, concept: int, key: str, label: Label | None) -> None:
        """Store a label, or with None delete it."""
        query = "SELECT label, position FROM labels WHERE concept = ? AND key = ?"
        before = self._db.execute(query, (concept, key)).fetchone()
        after = label and (label.to_json(), self._position)
        self._make(_Change("labels", concept, key, before, after))

    def commit(self, words: str, concept: int | None) -> None:
        """Add the step, if it changed anything. What had been undone can then not be redone."""
        if self._changes:
            self._db.execute("DELETE FROM steps WHERE project = ? AND undone = 1", [self._project])
            step = (self._project, concept, words, json.dumps(self._changes))
            self._db.execute("INSERT INTO steps VALUES (NULL, ?, ?, ?, 0, ?)", step)


def next_step(db: sqlite3.Connection, project: int, direction: Direction) -> Step | None:
    """Return the step that is to be undone, or redone."""
    which = "undone = 0 ORDER BY id DESC" if direction == "undo" else "undone = 1 ORDER BY id"
    query = f"SELECT id, words, concept FROM steps WHERE project = ? AND {which} LIMIT 1"
    row = db.execute(query, [project]).fetchone()
    return Step(*row) if row else None


def travel(db: sqlite3.Connection, project: int, step: Step, direction: Direction) -> list[str]:
    """Undo or redo the step that `next_step` gave, and return the keys whose labels change."""
    (stored,) = db.execute("SELECT changes FROM steps WHERE id = ?", [step.id]).fetchone()
    changes = [_Change(*values) for values in json.loads(stored)]
    is_undo = direction == "undo"
    for change in reversed(changes) if is_undo else changes:
        _write(db, change, change.before if is_undo else change.after)
    db.execute("UPDATE steps SET undone = ? WHERE id = ?", (is_undo, step.id))
    revise(db, project)
    return list(dict.fromkeys(change.field for change in changes if change.table == "labels"))
