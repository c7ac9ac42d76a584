"""Making, finding and changing projects, classes and examples. Each runs in a write transaction."""

import json
import shutil
import sqlite3
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path

from brgpu.app.page.history import Recorder, revise
from brgpu.app.page.labels import counted
from brgpu.app.page.notes import Class, Example, Notes, project_of, read_project
from brgpu.datasets.classes import tidy
from brgpu.errors import BrgpuError, MissingError
from brgpu.storage.atomic import sync

_LONGEST_NAME = 80  # of one that is made from words or from a file's name


def _spelling(name: str) -> str:
    """What two names share if they differ only in case or in spaces."""
    return tidy(name).casefold()


def free_name(name: str, taken: Iterable[str]) -> str:
    """Return a name, with a number after it if it is taken.

    >>> free_name("Cat", ["cat", "dog"])
    'Cat 2'
    """
    spellings = set(map(_spelling, taken))
    choices = (name if number == 1 else f"{name} {number}" for number in count(1))
    return next(choice for choice in choices if _spelling(choice) not in spellings)


def read_class(db: sqlite3.Connection, concept: int) -> Class:
    """Return a class of any project."""
    return read_project(db, project_of(db, concept)).classes[concept]


def find_class(
    db: sqlite3.Connection, words: str, project: int | None, *, anywhere: bool
) -> int | None:
    """Return the class with this name or these words: the project's own first, else the newest."""
    query = "SELECT id, project, name, text FROM concepts WHERE NOT removed"
    wanted = _spelling(words)
    matches = [
        (owner == project, _spelling(name) == wanted, concept)
        for concept, owner, name, text in db.execute(query)
        if (anywhere or owner == project) and wanted in (_spelling(name), _spelling(text or ""))
    ]
    return int(max(matches)[-1]) if matches else None


def create_class(db: sqlite3.Connection, project: int | None, name: str, text: str | None) -> int:
    """Start a class in a project, or in a new one, and return its id. A search is not a step."""
    name = tidy(name.encode(errors="replace").decode())[:_LONGEST_NAME].strip() or "Picture"
    if project is None:
        project = db.execute("INSERT INTO projects (name) VALUES (?)", [name]).lastrowid
        assert project is not None
    name = free_name(name, (one.name for one in read_project(db, project).classes.values()))
    statement = "INSERT INTO concepts (project, name, text) VALUES (?, ?, ?)"
    concept = db.execute(statement, (project, name, text)).lastrowid
    assert concept is not None
    revise(db, project)
    return concept


def copy_class(db: sqlite3.Connection, notes: Notes, source: int, project: int) -> int:
    """Copy a class into a project, with its examples and labels, and return the copy's id."""
    original = read_class(db, source)
    concept = create_class(db, project, original.name, original.text)
    statement = "UPDATE concepts SET unwanted = ?, removed = 1 WHERE id = ?"
    db.execute(statement, (original.without, concept))
    # They keep their order, in which the latest holds, and come before all later work.
    statement = (
        "INSERT INTO labels SELECT ?, key, label, position - max(position) OVER () FROM labels "
        "WHERE concept = ?"
    )
    db.execute(statement, (concept, source))
    for example in original.examples:
        statement = (
            "INSERT INTO examples (concept, crop, struck) SELECT ?, crop, struck FROM examples "
            "WHERE id = ?"
        )
        number = db.execute(statement, (concept, example.id)).lastrowid
        assert number is not None
        shutil.copyfile(notes.file(source, example.id), notes.file(concept, number))
        sync(notes.file(concept, number))
    recorder = Recorder(db, project)
    recorder.set_field("concepts", concept, "removed", 0)
    recorder.commit(f"{original.name}: copied from another project", concept)
    return concept


def rename_class(db: sqlite3.Connection, concept: int, name: str) -> None:
    """Rename a class. A project that is named after it follows."""
    project = read_project(db, project_of(db, concept))
    old_name = project.classes[concept].name
    if not tidy(name):
        raise BrgpuError("A class needs a name.")
    if free_name(name, (c.name for c in project.classes.values() if c.id != concept)) != name:
        raise BrgpuError(f"The project already has a class called {name}.")
    recorder = Recorder(db, project.id)
    recorder.set_field("concepts", concept, "name", name)
    if project.name == old_name:
        recorder.set_field("projects", project.id, "name", name)
    recorder.commit(f"{old_name}: renamed it to {name}", concept)


def separate_names(db: sqlite3.Connection, project: int) -> None:
    """Number the later of two classes that an undo or a redo has left with one name."""
    names: list[str] = []
    for one in read_project(db, project).classes.values():
        names.append(free_name(one.name, names))
        if names[-1] != one.name:
            db.execute("UPDATE concepts SET name = ? WHERE id = ?", (names[-1], one.id))


def set_meaning(
    db: sqlite3.Connection, concept: int, meaning: str | None = None, sense: int | None = None
) -> None:
    """Remember a class's meaning, or forget it. That is part of a view, and not a step."""
    statement = "UPDATE concepts SET meaning = ?, sense = ? WHERE id = ?"
    db.execute(statement, (meaning, sense, concept))
    revise(db, project_of(db, concept))


def set_without(db: sqlite3.Connection, concept: int, words: str | None) -> None:
    """Say what a class does not want."""
    one = read_class(db, concept)
    if words != one.without:
        recorder = Recorder(db, one.project)
        recorder.set_field("concepts", concept, "unwanted", words)
        what = f"left out {words}" if words else f"let {one.without} in again"
        recorder.commit(f"{one.name}: {what}", concept)
        set_meaning(db, concept)  # it was learned from the earlier query


def remove_class(db: sqlite3.Connection, concept: int) -> None:
    """Take a class out of its project. Its labels and files stay, for an undo."""
    one = read_class(db, concept)
    recorder = Recorder(db, one.project)
    recorder.set_field("concepts", concept, "removed", 1)
    recorder.commit(f"{one.name}: removed the class", concept)


def add_examples(
    db: sqlite3.Connection, notes: Notes, concept: int, files: Sequence[Path], *, as_step: bool
) -> None:
    """Move pictures from within the notes' folder to their places."""
    one = read_class(db, concept)
    recorder = Recorder(db, one.project)
    for file in files:
        statement = "INSERT INTO examples (concept, removed) VALUES (?, ?)"
        number = db.execute(statement, (concept, as_step)).lastrowid
        assert number is not None
        recorder.set_field("examples", number, "removed", 0)
        file.replace(notes.file(concept, number))
    recorder.commit(f"{one.name}: added {counted(len(files), 'example')}", concept)
    set_meaning(db, concept)


def find_example(one: Class, number: int) -> Example:
    """Return one of a class's examples."""
    if example := next((example for example in one.examples if example.id == number), None):
        return example
    raise MissingError(f"There is no example {number}.")


def change_example(db: sqlite3.Connection, concept: int, example: Example) -> None:
    """Store an example's crop, and whether it is struck out."""
    one = read_class(db, concept)
    before = find_example(one, example.id)
    recorder = Recorder(db, one.project)
    recorder.set_field("examples", example.id, "crop", example.crop and json.dumps(example.crop))
    recorder.set_field("examples", example.id, "struck", example.struck)
    struck = "struck out" if example.struck else "restored"
    what = "cropped" if example.struck == before.struck else struck
    recorder.commit(f"{one.name}: {what} an example", concept)
    set_meaning(db, concept)


def remove_example(db: sqlite3.Connection, concept: int, number: int) -> None:
    """Take an example away. Its file stays, for an undo."""
    one = read_class(db, concept)
    recorder = Recorder(db, one.project)
    recorder.set_field("examples", find_example(one, number).id, "removed", 1)
    recorder.commit(f"{one.name}: removed an example", concept)
    set_meaning(db, concept)


def rename_project(db: sqlite3.Connection, project: int, name: str) -> None:
    """Rename a project."""
    read_project(db, project)
    recorder = Recorder(db, project)
    recorder.set_field("projects", project, "name", name)
    recorder.commit(f"renamed the project to {name}", None)


def delete_project(notes: Notes, project: int) -> None:
    """Delete a project for good, with its history and its files."""
    with notes.transaction(write=True) as db:
        read_project(db, project)
        concepts = db.execute("SELECT id FROM concepts WHERE project = ?", [project]).fetchall()
        db.execute("DELETE FROM projects WHERE id = ?", [project])
    notes.detector_file(project).unlink(missing_ok=True)
    shutil.rmtree(notes.job_folder(project), ignore_errors=True)
    for (concept,) in concepts:
        for path in notes.folder.glob(f"files/{concept:d}-*"):
            if path != notes.detector_file(concept):  # that is the project's with the same number
                path.unlink(missing_ok=True)
