"""What a person has told the page: concepts, examples, marks and boxes, saved as they come."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from brgpu.errors import BrgpuError, MissingError
from brgpu.images.walk import IGNORE_MARK
from brgpu.storage.bundle import check_version

_SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS concepts (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL, text TEXT, sense INT);
CREATE TABLE IF NOT EXISTS examples (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    concept INT NOT NULL REFERENCES concepts ON DELETE CASCADE,
    crop TEXT, struck INT NOT NULL DEFAULT 0);
CREATE TABLE IF NOT EXISTS marks (
    id INTEGER PRIMARY KEY, concept INT NOT NULL REFERENCES concepts ON DELETE CASCADE,
    key TEXT NOT NULL, verdict TEXT);
CREATE INDEX IF NOT EXISTS marks_by_concept ON marks (concept);
CREATE TABLE IF NOT EXISTS boxes (
    concept INT REFERENCES concepts ON DELETE CASCADE, key TEXT, boxes TEXT NOT NULL,
    scores TEXT, best REAL, PRIMARY KEY (concept, key));
PRAGMA user_version = 1;
COMMIT;
"""

Box = tuple[float, float, float, float]


@dataclass
class Example:
    """A picture that was uploaded, cropped from a hit or fetched."""

    id: int
    crop: Box | None
    struck: bool


@dataclass
class Topic:
    """All that was said about one concept, but its boxes. Items go by their `Hit.key`."""

    id: int
    name: str
    text: str | None
    sense: int | None
    examples: list[Example]
    marks: dict[str, str]  #: key -> "right" or "wrong", the latest last

    def marked(self, verdict: str) -> list[str]:
        """The keys with this verdict."""
        return [key for key, own in self.marks.items() if own == verdict]


class Notes:
    """A folder with a SQLite file, the examples and the detectors. Any process may use it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        with self._db() as db:
            check_version(
                folder, "page", version := db.execute("PRAGMA user_version").fetchone()[0]
            )
            if not version:
                db.executescript(_SCHEMA)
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

    def file(self, topic: int, name: object) -> Path:
        """Where a concept keeps an example, by its id, or its "detector" or "sense"."""
        return self.folder / "files" / f"{topic:d}-{name}"

    def listing(self) -> list[dict[str, Any]]:
        """Each concept's id, name and number of marks, the newest first."""
        marks = (
            "SELECT count(verdict) FROM marks WHERE id IN "
            "(SELECT max(id) FROM marks WHERE concept = concepts.id GROUP BY key)"
        )
        rows = self._run(f"SELECT id, name, ({marks}) FROM concepts ORDER BY id DESC")
        return [dict(zip(("id", "name", "marks"), row, strict=True)) for row in rows]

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

    def topic(self, topic: int) -> Topic:
        """A concept as it stands."""
        with self._db() as db:
            db.execute("BEGIN")
            if not (row := db.execute("SELECT * FROM concepts WHERE id = ?", [topic]).fetchone()):
                raise MissingError(f"There is no concept {topic}.")
            query = "SELECT {} FROM {} WHERE concept = ? ORDER BY id"
            marks: dict[str, str] = {}
            examples = [
                Example(number, crop and json.loads(crop), bool(struck))
                for number, crop, struck in db.execute(
                    query.format("id, crop, struck", "examples"), [topic]
                )
            ]
            for key, verdict in db.execute(query.format("key, verdict", "marks"), [topic]):
                marks.pop(key, None)
                marks.update({key: verdict} if verdict else {})
        return Topic(row[0], row[1], row[2], row[3], examples, marks)

    def rename(self, topic: int, name: str) -> None:
        """The name is also the class of its boxes."""
        self._run("UPDATE concepts SET name = ? WHERE id = ?", name, topic)

    def set_sense(self, topic: int, sense: int | None) -> None:
        """Say which sense its file of that name holds."""
        self._run("UPDATE concepts SET sense = ? WHERE id = ?", sense, topic)

    def delete(self, topic: int) -> None:
        """With all that belongs to it."""
        self._run("DELETE FROM concepts WHERE id = ?", topic)
        for path in self.folder.glob(f"files/{topic:d}-*"):
            path.unlink()

    def add_example(self, topic: int, picture: Path) -> None:
        """Move a file from this folder to its place. The senses were those of other examples."""
        with self._db() as db:
            number = db.execute("INSERT INTO examples (concept) VALUES (?)", [topic]).lastrowid
            db.execute("UPDATE concepts SET sense = NULL WHERE id = ?", [topic])
            picture.replace(self.file(topic, number))

    def change_example(self, topic: int, example: Example) -> None:
        """Store its crop, and whether it is struck out."""
        crop, change = example.crop and json.dumps(example.crop), "SET crop = ?, struck = ?"
        self._run(
            f"UPDATE examples {change} WHERE id = ? AND concept = ?",
            crop,
            example.struck,
            example.id,
            topic,
        )

    def mark(self, topic: int, verdicts: dict[str, Any]) -> None:
        """Add to the log of marks. None takes a mark off."""
        with self._db() as db:
            rows = [(topic, key, verdict) for key, verdict in verdicts.items()]
            db.executemany("INSERT INTO marks VALUES (NULL, ?, ?, ?)", rows)
            # A picture that is marked wrong has been checked.
            refused = "concept = ? AND key = ? AND ? = 'wrong' AND scores NOT NULL"
            db.executemany(f"DELETE FROM boxes WHERE {refused}", rows)

    def undo(self, topic: int) -> str | None:
        """Forget the last entry of that log, and return its key."""
        last = "id = (SELECT max(id) FROM marks WHERE concept = ?)"
        rows = self._run(f"DELETE FROM marks WHERE {last} RETURNING key", topic)
        return rows[0][0] if rows else None

    def draw(self, topic: int, key: str, boxes: list[Box] | None) -> None:
        """A person's word on all the objects in a picture. None takes it back."""
        if boxes is None:
            self._run("DELETE FROM boxes WHERE concept = ? AND key = ?", topic, key)
        else:
            self._run(
                "REPLACE INTO boxes VALUES (?, ?, ?, NULL, NULL)", topic, key, json.dumps(boxes)
            )

    def propose(self, topic: int, key: str, boxes: list[Box], scores: list[float]) -> None:
        """A detector's boxes, best first. They replace its earlier ones, never a person's."""
        values = topic, key, json.dumps(boxes), json.dumps(scores), max(scores, default=0)
        with self._db() as db:
            db.execute(
                "DELETE FROM boxes WHERE concept = ? AND key = ? AND scores NOT NULL", values[:2]
            )
            if boxes:
                db.execute("INSERT OR IGNORE INTO boxes VALUES (?, ?, ?, ?, ?)", values)

    def boxes(
        self, topic: int, *, checked: bool | None = None, keys: list[str] | None = None
    ) -> dict[str, dict[str, Any]]:
        """By key, the likeliest first: `boxes`, and their `scores` or, if a person's, None."""
        query = "SELECT key, boxes, scores FROM boxes WHERE concept = ?1"
        query += " AND (?2 ISNULL OR ?2 = (scores ISNULL))"
        query += (
            " AND key IN (SELECT value FROM json_each(?3))"
            if keys is not None
            else " AND ?3 NOT NULL"
        )
        rows = self._run(f"{query} ORDER BY best DESC, rowid", topic, checked, json.dumps(keys))
        return {key: {"boxes": json.loads(b), "scores": s and json.loads(s)} for key, b, s in rows}

    def box_counts(self, topic: int) -> dict[str, int]:
        """How many boxes a person has `drawn` or accepted, and pictures are left `to_check`."""
        sums = "total(json_array_length(boxes) * (scores ISNULL)), count(scores)"
        ((drawn, waiting),) = self._run(f"SELECT {sums} FROM boxes WHERE concept = ?", topic)
        return {"drawn": int(drawn), "to_check": waiting}
