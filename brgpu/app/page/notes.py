"""The folder that holds what people have told the page, and reading it."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from brgpu.app.page.history import Step, next_step, revise
from brgpu.app.page.labels import Box, Label, Proposal
from brgpu.app.page.schema import migrate
from brgpu.errors import BrgpuError, MissingError
from brgpu.images.walk import IGNORE_MARK
from brgpu.storage.bundle import VERSIONS, check_version


class NotesError(BrgpuError):
    """The notes cannot be read or written, as on a full disk. A later try may succeed."""


@dataclass(frozen=True)
class Example:
    """A picture that was uploaded, cropped from a hit or fetched."""

    id: int
    crop: Box | None
    struck: bool


@dataclass(frozen=True)
class Class:
    """One thing that a project looks for. The JSON API calls it a concept, and so do its ids here.

    A `brgpu.Concept` is learned from it, and from its labels, on demand.

    Attributes:
        text: The words that were searched for.
        without: Words for what is not wanted.
        meaning: The name of the file of the meaning that was last chosen.
        sense: That meaning's number in the list that it was chosen from.
    """

    id: int
    project: int
    name: str
    text: str | None
    without: str | None
    meaning: str | None
    sense: int | None
    examples: tuple[Example, ...]


@dataclass(frozen=True)
class Project:
    """Some classes, with one history, one detector and one dataset.

    Attributes:
        revision: Grows with every change, a job's too.
        job: The last job's status, as JSON.
        classes: By id, the oldest first.
        undo, redo: The step that each would take.
    """

    id: int
    name: str
    revision: int
    job: str | None
    classes: dict[int, Class]
    undo: Step | None
    redo: Step | None

    def class_(self, concept: int) -> Class:
        """Return one of its classes."""
        if concept not in self.classes:
            raise MissingError(f"There is no concept {concept} in the project.")
        return self.classes[concept]


class Notes:
    """A folder with a SQLite file, the examples and the detectors. Any process may use it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        with self.transaction(write=True) as db:
            version = db.execute("PRAGMA user_version").fetchone()[0]
            check_version(folder, "page", version)
            if version < VERSIONS["page"]:
                migrate(db, version)
        (folder / "files").mkdir(exist_ok=True)
        (folder / "files" / IGNORE_MARK).touch()

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Give a steady view or, one writer at a time, a place for changes that go in together."""
        try:
            with closing(sqlite3.connect(self.folder / "notes.sqlite", timeout=30)) as db, db:
                db.executescript(
                    "PRAGMA trusted_schema = OFF; PRAGMA foreign_keys = ON; "
                    "PRAGMA journal_mode = TRUNCATE"
                )
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield db
        except sqlite3.IntegrityError as error:
            raise MissingError("There is no such project.") from error
        except sqlite3.DatabaseError as error:
            raise NotesError(f"The notes in {self.folder} cannot be used: {error}.") from error

    def file(self, concept: int, name: int | str) -> Path:
        """Where a class keeps an example, by its id, or a meaning, by its name."""
        return self.folder / "files" / f"{concept:d}-{name}"

    def detector_file(self, project: int) -> Path:
        """Where a project keeps its detector."""
        return self.folder / "files" / f"{project:d}-detector"

    def job_folder(self, project: int) -> Path:
        """Where a project's job keeps unfinished files."""
        return self.folder / "files" / f"job-{project:d}.part"

    def projects(self) -> list[Project]:
        """Return every project, the newest first."""
        with self.transaction() as db:
            ids = db.execute("SELECT id FROM projects ORDER BY id DESC").fetchall()
            return [read_project(db, number) for (number,) in ids]

    def project(self, project: int) -> Project:
        """Return a project as it stands."""
        with self.transaction() as db:
            return read_project(db, project)

    def set_job(self, project: int, status: str | None) -> None:
        """Keep the status of a project's job, so that it outlives the server."""
        with self.transaction(write=True) as db:
            db.execute("UPDATE projects SET job = ? WHERE id = ?", (status, project))
            revise(db, project)

    def propose(self, project: int, key: str, by_class: Mapping[int, Proposal]) -> None:
        """Replace the detector's earlier boxes in a picture."""
        with self.transaction(write=True) as db:
            changes = db.total_changes
            for concept, proposal in by_class.items():
                query = "SELECT 1 FROM proposals WHERE concept = ? AND key = ?"
                if proposal.boxes or db.execute(query, (concept, key)).fetchone():
                    row = (concept, key, json.dumps(proposal.boxes), json.dumps(proposal.scores))
                    db.execute("REPLACE INTO proposals VALUES (NULL, ?, ?, ?, ?)", row)
            if db.total_changes > changes:
                revise(db, project)


def project_of(db: sqlite3.Connection, concept: int) -> int:
    """Return the id of the project that has a class."""
    query = "SELECT project FROM concepts WHERE id = ? AND NOT removed"
    if not (row := db.execute(query, [concept]).fetchone()):
        raise MissingError(f"There is no concept {concept}.")
    return int(row[0])


def read_project(db: sqlite3.Connection, project: int) -> Project:
    """Return a project, without its removed classes and examples."""
    query = "SELECT name, revision, job FROM projects WHERE id = ?"
    if not (row := db.execute(query, [project]).fetchone()):
        raise MissingError(f"There is no project {project}.")
    name, revision, job = row
    examples = defaultdict(list)
    query = (
        "SELECT concept, e.id, crop, struck FROM examples e JOIN concepts c ON c.id = concept "
        "WHERE project = ? AND NOT e.removed ORDER BY e.id"
    )
    for concept, number, crop, struck in db.execute(query, [project]):
        examples[concept].append(Example(number, crop and tuple(json.loads(crop)), bool(struck)))
    query = (
        "SELECT id, name, text, unwanted, meaning, sense FROM concepts "
        "WHERE project = ? AND NOT removed ORDER BY id"
    )
    classes = {
        number: Class(number, project, title, text, without, meaning, sense, (*examples[number],))
        for number, title, text, without, meaning, sense in db.execute(query, [project])
    }
    undo = next_step(db, project, "undo")
    redo = next_step(db, project, "redo")
    return Project(project, name, revision, job, classes, undo, redo)


def read_labels(db: sqlite3.Connection, concept: int) -> dict[str, Label]:
    """Return a class's labels, by the keys that they were saved under, the latest last."""
    query = "SELECT key, label FROM labels WHERE concept = ? ORDER BY position, key"
    return {key: Label.from_json(label) for key, label in db.execute(query, [concept])}


def read_proposals(
    db: sqlite3.Connection, concept: int, after: int
) -> tuple[dict[str, Proposal], int]:
    """Return a class's proposals that are newer than the number `after`, and the newest number."""
    # The plus keeps SQLite to the range of ids, which is mostly empty.
    query = "SELECT key, boxes, scores FROM proposals WHERE id > ? AND +concept = ? ORDER BY id"
    proposals = {
        key: Proposal(tuple(map(tuple, json.loads(boxes))), tuple(json.loads(scores)))
        for key, boxes, scores in db.execute(query, (after, concept))
    }
    (newest,) = db.execute("SELECT max(id) FROM proposals").fetchone()
    return proposals, max(after, newest or 0)
