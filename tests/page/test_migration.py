"""Notes that each release wrote open whole.

tests/storage/notes holds what the same requests left in each format version, on the index
version-2/labelled.brgpu. Never regenerate them: add a folder for each new version.
"""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import brgpu
from brgpu.app.page.notes import Notes
from brgpu.images.load import image_size
from tests.helpers import python
from tests.page.helpers import client_for, listed, ok
from tests.storage.test_upgrade import SAMPLES, path, photos

__all__ = ["path", "photos"]  # fixtures

RANKINGS = {1: [1, 2, 7, 13, 12, 4], 2: [1, 2, 0, 7, 6, 13, 12, 4]}  # as the releases gave them


def copy_of(version, tmp_path):
    return shutil.copytree(SAMPLES.parent / f"notes/version-{version}", tmp_path / "notes")


def by_name(client, view, concept=1):
    return {Path(hit["path"]).stem: hit for hit in listed(client, view, concept)}


@pytest.mark.parametrize("version", [1, 2, 3])
def test_nothing_is_lost(version, path, tmp_path):
    notes = copy_of(version, tmp_path)
    shutil.copy(SAMPLES.parent / "version-1/astronaut.brdet", notes / "files/1-detector")
    client = client_for(brgpu.Index.open(path), notes)
    projects = [(one["name"], one["concepts"]) for one in ok(client.get("projects"))]
    assert projects[-2:] == [("Pictures", [2]), ("=Tasse é", [1])]
    cup = ok(client.get("concepts/1"))
    assert (cup["name"], cup["text"]) == ("=Tasse é", "a cup")
    assert [(e["crop"], e["struck"]) for e in cup["examples"]] == [
        ([2, 3, 60, 50], False),
        (None, True),
    ]
    assert {n: [hit["id"] for hit in listed(client, "best", n)] for n in RANKINGS} == RANKINGS

    marked = by_name(client, "marked")
    assert [(name, hit["mark"], hit["state"]) for name, hit in marked.items()] == [
        ("cat-copy", "right", "proposed"),
        ("clip", "wrong", "finished"),
        ("astronaut", "wrong", "finished"),
        ("rocket", "wrong", "finished"),
        ("coffee", "right", "finished"),
    ]
    labels = {name: hit["labels"]["1"]["label"] for name, hit in marked.items()}
    assert labels["coffee"]["boxes"] == [[20, 10, 70, 60], [1.5, 2.25, 9, 9]]
    assert marked["coffee"]["size"] == [*image_size(marked["coffee"]["path"])]  # the index has none
    assert labels["astronaut"]["rejected"] == [[10, 5, 60, 70]]  # boxed, and then marked wrong
    assert labels["clip"]["span"] == (None if version == 1 else [4.5, 5.5])
    found = by_name(client, "found")["tagged"]
    assert (found["boxes"], found["scores"]) == ([[1, 2, 30, 40], [31, 2, 50, 40]], [0.75, 0.5])

    other = ok(client.get("concepts/2"))
    assert other["sense"] == 0 and ok(client.get(f"concepts/2/meanings/{other['meaning']}"))
    assert [*by_name(client, "marked", 2)] == ["rocket"]
    (tmp_path / "model").write_bytes(client.get("concepts/1/export/detector").content)
    assert brgpu.Detector.load(tmp_path / "model").classes == ["=Tasse é"]
    assert ok(client.post("concepts", json={}))["id"] == 4  # 3 was deleted

    undone = [ok(client.post("concepts/1/undo?view=marked"))["undone"] for _ in range(4)]
    assert [[*marks.values()] for marks in undone] == [["wrong"], [None], [None], ["right"]]
    assert by_name(client, "boxed")["astronaut"]["boxes"] == [[10, 5, 60, 70]]


def contents(notes):
    with closing(sqlite3.connect(notes / "notes.sqlite")) as db:
        rows = [*db.iterdump(), db.execute("PRAGMA user_version").fetchone()]
    return rows, {file.name: file.read_bytes() for file in (notes / "files").iterdir()}


KILLED_AT_EACH_STATEMENT = """
import itertools, os, sqlite3, sys
from pathlib import Path
from brgpu.app.page.notes import Notes

def connect(*arguments, **options):
    db = real(*arguments, **options)
    db.execute("PRAGMA cache_size = 1")  # so that changes reach the file before the commit
    db.set_trace_callback(lambda _: next(statements) < last or os._exit(9))
    return db

real, sqlite3.connect = sqlite3.connect, connect
folder = Path(sys.argv[1])
for last in itertools.count():
    statements = itertools.count()
    if not os.fork():
        Notes(folder)
        os._exit(0)
    if not os.wait()[1]:
        break
    db = real(folder / "notes.sqlite")
    print(hash((*db.iterdump(), db.execute("PRAGMA user_version").fetchone())))
    db.close()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_migration_that_is_killed_changes_nothing(tmp_path):
    notes = copy_of(1, tmp_path)
    whole = shutil.copytree(notes, tmp_path / "whole")
    Notes(whole)
    after_each_kill = python("-c", KILLED_AT_EACH_STATEMENT, notes).split()
    assert len(after_each_kill) > 50 and len(set(after_each_kill)) == 1
    assert contents(notes) == contents(whole)


def test_notes_of_a_later_version_are_refused_and_left_alone(tmp_path):
    notes = copy_of(3, tmp_path)
    with closing(sqlite3.connect(notes / "notes.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    before = contents(notes)
    with pytest.raises(brgpu.BrgpuError, match="upgrade brgpu"):
        Notes(notes)
    assert contents(notes) == before


def test_a_none_here_that_was_taken_back_is_not_an_empty_picture(path, tmp_path):
    notes = copy_of(2, tmp_path)
    with closing(sqlite3.connect(notes / "notes.sqlite")) as db, db:
        db.execute("DELETE FROM marks WHERE id = 2")  # an undo, which left the rocket's empty list
    client = client_for(brgpu.Index.open(path), notes)
    assert "rocket" not in by_name(client, "marked")
    assert by_name(client, "best")["rocket"]["state"] == "unseen"


def test_a_copied_class_keeps_the_latest_of_a_pictures_labels(path, tmp_path):
    client = client_for(brgpu.Index.open(path), copy_of(1, tmp_path))
    marked = by_name(client, "marked")
    for name in ("coffee", "astronaut", "rocket", "cat-copy"):  # now under today's keys too
        ok(client.put(f"concepts/1/boxes/{marked[name]['key']}", json={"boxes": [[1, 1, 8, 8]]}))
    copy = ok(client.post("concepts/1/copy", json={"project": 2}))["id"]
    original, copied = (
        [(name, hit["boxes"]) for name, hit in by_name(client, "marked", concept).items()]
        for concept in (1, copy)
    )
    assert copied == original
