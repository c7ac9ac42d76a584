"""What a person has told the page: concepts, examples, marks and boxes, saved as they come."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from brgpu.errors import BrgpuError, MissingError
from brgpu.images.walk import IGNORE_MARK
from brgpu.storage.bundle import check_version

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
CREATE INDEX marks_by_concept ON marks (concept);
CREATE TABLE boxes (
    concept INT REFERENCES concepts ON DELETE CASCADE, key TEXT, boxes TEXT NOT NULL,
    scores TEXT, best REAL, PRIMARY KEY (concept, key));
"""
_VERSION_2 = "ALTER TABLE marks ADD start REAL; ALTER TABLE marks ADD stop REAL"
_STEPS = (_VERSION_1, _VERSION_2)  # each makes its format version from the one before

Box = tuple[float, float, float, float]
Span = tuple[float, float]


class BoxSummary(NamedTuple):
    """How many `boxes` a picture has, and whether a person has `checked` them."""

    key: str
    boxes: int
    checked: bool


@dataclass
class Example:
    """A picture that was uploaded, cropped from a hit or fetched."""

    id: int
    crop: Box | None
    struck: bool


@dataclass
class Project:
    """One search on the page, with all that a person has said for it, apart from boxes.

    The page and its JSON API call it a concept. A `brgpu.Concept` is learned from it on demand.
    Items go by their `Hit.key`.
    """

    id: int
    name: str
    text: str | None
    sense: int | None
    examples: list[Example]
    marks: dict[str, str]  #: key -> "right" or "wrong", the latest last
    spans: dict[str, Span]  #: key -> the seconds of video that its mark covers

    def marked(self, relevance: str) -> list[str]:
        """The keys that are marked "right", or those marked "wrong"."""
        return [key for key, mark in self.marks.items() if mark == relevance]


class Notes:
    """A folder with a SQLite file, the examples and the detectors. Any process may use it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        with self._db() as db:
            db.execute("BEGIN IMMEDIATE")
            version = db.execute("PRAGMA user_version").fetchone()[0]
            check_version(folder, "page", version)
            if version < len(_STEPS):
                for statement in ";".join(_STEPS[version:]).split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA user_version = {len(_STEPS)}")
        (folder / "files").mkdir(exist_ok=True)
        (folder / "files" / IGNORE_MARK).touch()

    @contextmanager
    def _db(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.folder / "notes.sqlite", timeout=30)) as db, db:
                db.executescript(
                    "PRAGMA trusted_schema = OFF; PRAGMA foreign_keys = ON; "
                    "PRAGMA journal_mode = TRUNCATE"
                )
                yield db
        except sqlite3.IntegrityError as error:
            raise MissingError("There is no such concept.") from error
        except sqlite3.DatabaseError as error:
            raise BrgpuError(f"The notes in {self.folder} cannot be used: {error}.") from error

    def _run(self, statement: str, *values: Any) -> list[Any]:
        with self._db() as db:
            return db.execute(statement, values).fetchall()

    def file(self, project: int, name: object) -> Path:
        """Where a concept keeps an example, by its id, or its "detector" or "sense"."""
        return self.folder / "files" / f"{project:d}-{name}"

    def project_ids(self) -> list[int]:
        """The concepts' ids, the newest first."""
        return [number for (number,) in self._run("SELECT id FROM concepts ORDER BY id DESC")]

    def create(self, name: str, text: str | None) -> int:
        """Start a concept, and return its id, which is never used again."""
        return self._run("INSERT INTO concepts VALUES (NULL, ?, ?, NULL) RETURNING id", name, text)[
            0
        ][0]

    def named(self, text: str) -> int | None:
        """The latest concept with these words, unless it was given another name."""
        return self._run(
            "SELECT max(id) FROM concepts WHERE text = ? AND name = ?", text, text[:80]
        )[0][0]

    def project(self, project: int) -> Project:
        """A concept as it stands."""
        with self._db() as db:
            db.execute("BEGIN")
            if not (row := db.execute("SELECT * FROM concepts WHERE id = ?", [project]).fetchone()):
                raise MissingError(f"There is no concept {project}.")
            query = "SELECT {} FROM {} WHERE concept = ? ORDER BY id"
            marks: dict[str, str] = {}
            examples = [
                Example(number, crop and tuple(json.loads(crop)), bool(struck))
                for number, crop, struck in db.execute(
                    query.format("id, crop, struck", "examples"), [project]
                )
            ]
            spans: dict[str, Span] = {}
            log = db.execute(query.format("key, verdict, start, stop", "marks"), [project])
            for key, relevance, start, stop in log:
                marks.pop(key, None)
                if relevance:
                    marks[key] = relevance
                if start is not None:
                    spans[key] = (start, stop)
        number, name, text, sense = row
        return Project(number, name, text, sense, examples, marks, spans)

    def rename(self, project: int, name: str) -> None:
        """The name is also the class of its boxes."""
        self._run("UPDATE concepts SET name = ? WHERE id = ?", name, project)

    def set_sense(self, project: int, sense: int | None) -> None:
        """Say which sense its file of that name holds."""
        self._run("UPDATE concepts SET sense = ? WHERE id = ?", sense, project)

    def delete(self, project: int) -> None:
        """With all that belongs to it."""
        self._run("DELETE FROM concepts WHERE id = ?", project)
        for path in self.folder.glob(f"files/{project:d}-*"):
            path.unlink()

    def add_example(self, project: int, picture: Path) -> None:
        """Move a file from this folder to its place. The senses were those of other examples."""
        with self._db() as db:
            number = db.execute("INSERT INTO examples (concept) VALUES (?)", [project]).lastrowid
            db.execute("UPDATE concepts SET sense = NULL WHERE id = ?", [project])
            picture.replace(self.file(project, number))

    def change_example(self, project: int, example: Example) -> None:
        """Store its crop, and whether it is struck out."""
        crop = example.crop and json.dumps(example.crop)
        self._run(
            "UPDATE examples SET crop = ?, struck = ? WHERE id = ? AND concept = ?",
            crop,
            example.struck,
            example.id,
            project,
        )

    def mark(self, project: int, relevances: dict[str, str | None], spans: dict[str, Span]) -> None:
        """Add to the log of marks. None takes a mark off, and a video frame's has a span."""
        rows = [(project, key, relevance) for key, relevance in relevances.items()]
        entries = [
            (*row, *spans.get(key, (None, None))) for key, row in zip(relevances, rows, strict=True)
        ]
        with self._db() as db:
            db.executemany("INSERT INTO marks VALUES (NULL, ?, ?, ?, ?, ?)", entries)
            # A picture that is marked wrong has been checked.
            refused = "concept = ? AND key = ? AND ? = 'wrong' AND scores NOT NULL"
            db.executemany(f"DELETE FROM boxes WHERE {refused}", rows)

    def undo(self, project: int) -> str | None:
        """Forget the last entry of that log, and return its key."""
        last = "id = (SELECT max(id) FROM marks WHERE concept = ?)"
        rows = self._run(f"DELETE FROM marks WHERE {last} RETURNING key", project)
        return rows[0][0] if rows else None

    def draw(self, project: int, key: str, boxes: list[Box] | None) -> None:
        """A person's word on all the objects in a picture. None takes it back."""
        if boxes is None:
            self._run("DELETE FROM boxes WHERE concept = ? AND key = ?", project, key)
        else:
            self._run(
                "REPLACE INTO boxes VALUES (?, ?, ?, NULL, NULL)", project, key, json.dumps(boxes)
            )

    def propose(self, project: int, key: str, boxes: list[Box], scores: list[float]) -> None:
        """A detector's boxes, best first. They replace its earlier ones, never a person's."""
        values = project, key, json.dumps(boxes), json.dumps(scores), max(scores, default=0)
        with self._db() as db:
            db.execute(
                "DELETE FROM boxes WHERE concept = ? AND key = ? AND scores NOT NULL", values[:2]
            )
            if boxes:
                db.execute("INSERT OR IGNORE INTO boxes VALUES (?, ?, ?, ?, ?)", values)

    def boxes(self, project: int, keys: list[str]) -> dict[str, dict[str, Any]]:
        """By key: a picture's `boxes`, and their `scores` or, if they are a person's, None."""
        rows = self._run(
            "SELECT key, boxes, scores FROM boxes "
            "WHERE concept = ? AND key IN (SELECT value FROM json_each(?))",
            project,
            json.dumps(keys),
        )
        return {key: {"boxes": json.loads(b), "scores": s and json.loads(s)} for key, b, s in rows}

    def box_summaries(self, project: int) -> list[BoxSummary]:
        """One for each picture with boxes: the likeliest proposals first, and then a person's."""
        rows = self._run(
            "SELECT key, json_array_length(boxes), scores ISNULL FROM boxes "
            "WHERE concept = ? ORDER BY best DESC, rowid",
            project,
        )
        return [BoxSummary(key, count, bool(checked)) for key, count, checked in rows]

    def rekey(self, project: int, new_keys: dict[str, str]) -> None:
        """Move marks and boxes to their pictures' new keys, but never over a person's boxes."""
        rows = [(project, old, new) for old, new in new_keys.items()]
        with self._db() as db:
            db.executemany("UPDATE marks SET key = ?3 WHERE concept = ?1 AND key = ?2", rows)
            db.executemany(
                "DELETE FROM boxes WHERE concept = ?1 AND key = ?3 AND scores NOT NULL "
                "AND EXISTS (SELECT 1 FROM boxes WHERE concept = ?1 AND key = ?2)",
                rows,
            )
            db.executemany(
                "UPDATE OR IGNORE boxes SET key = ?3 WHERE concept = ?1 AND key = ?2", rows
            )
