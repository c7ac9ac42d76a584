"""An index, the page's notes on it and a concept, as format version 2 left them, in today's use.

In version-2/photos, tagged.jpg was given a comment and edited.jpg was cropped after they had been
boxed, and deleted.jpg was deleted. Then all was indexed again.
"""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

import brgpu
from brgpu.app.page.session import Session
from brgpu.app.page.training import dataset
from brgpu.images.load import load_image
from tests.helpers import add_comment
from tests.page.helpers import client_for, listed

SAMPLES = Path(__file__).parent / "version-2"
EXPECTED = json.loads((SAMPLES / "labelled.json").read_text())
BOXES = {
    "astronaut.jpg": [[10, 5, 60, 70]],
    "clip.mp4": [[5, 6, 40, 30]],
    "coffee.png": [[20, 10, 70, 60]],
    "edited.jpg": [[3, 4, 50, 60]],
    "tagged.jpg": [[1, 2, 30, 40]],
}


@pytest.fixture
def photos(tmp_path):
    return shutil.copytree(SAMPLES / "photos", tmp_path / "photos")


@pytest.fixture
def path(photos, tmp_path):
    """The index, as if it had been made here."""
    path = shutil.copytree(SAMPLES / "labelled.brgpu", tmp_path / "index")
    with closing(sqlite3.connect(path / "catalogue.sqlite")) as db, db:
        for first, old in db.execute("SELECT first, path FROM files").fetchall():
            file = photos / Path(old.decode()).name
            time = file.stat().st_mtime_ns if file.exists() else 0
            db.execute(
                "UPDATE files SET path = ?, mtime = ? WHERE first = ?", (bytes(file), time, first)
            )
    return path


def items(index):
    return [[h.id, Path(h).name, h.time, h.span and list(h.span), h.key] for h in index.items()]


def boxed(index, notes):
    rows = listed(client_for(index, notes), "boxed")
    assert [row["changed"] for row in rows] == ["edited" in row["path"] for row in rows]
    return {Path(row["path"]).name: row["boxes"] for row in rows}


def test_reading_changes_nothing(path):
    before = (path / "catalogue.sqlite").read_bytes()
    index = brgpu.Index.open(path)
    assert items(index) == EXPECTED["items"]
    assert [hit.id for hit in index.find(row[4] for row in EXPECTED["items"][2:])][1:] == [
        row[0] for row in EXPECTED["items"][3:]
    ]
    hits = index.search(brgpu.Concept.load(SAMPLES / "marked.concept"), fold=True, media="photo")
    names = "astronaut.jpg cat-copy.jpg coffee.png edited.jpg tagged.jpg"  # the rocket is wrong
    assert sorted(Path(hit).name for hit in hits) == names.split()
    assert index.info()["hidden"] == 3
    assert (path / "catalogue.sqlite").read_bytes() == before


@pytest.mark.parametrize("tagged", ["never", "before the upgrade", "after it"])
def test_ids_keys_marks_and_boxes_outlive_the_upgrade(tagged, path, photos):
    if tagged == "after it":
        brgpu.Index.build(photos, path)
    if tagged != "never":
        add_comment(photos / "astronaut.jpg")
        add_comment(photos / "rocket.jpg")
        Image.open(photos / "coffee.png").save(photos / "coffee.png", compress_level=0)
        with (photos / "clip.mp4").open("ab") as file:
            file.write(b"\0\0\0\x0cfreerate")
    index = brgpu.Index.build(photos, path, prune=True)
    assert (items(index), index.report) == (EXPECTED["items"], brgpu.Report(pruned=3))
    assert boxed(index, path / "page") == BOXES
    concept = client_for(index).get("concepts/1").json()
    counts = {"right": 6, "wrong": 1, "drawn": 4, "to_check": 1, "changed": 1}
    assert counts.items() <= concept.items()
    data = dataset(index, Session(index, path / "page").work(1), unfinished_too=True)
    exported = {Path(e.image).name: e.boxes.tolist() for e in data.entries}
    assert exported == {"rocket.jpg": []} | {k: v for k, v in BOXES.items() if k != "edited.jpg"}
    assert index.add(Path(__file__).parent / "version-1/astronaut.jpg").added == 1
    assert [*index.items()][-1].id == 14


def test_a_moved_collection_is_upgraded_without_encoding(photos, tmp_path):
    path = shutil.copytree(SAMPLES / "labelled.brgpu", tmp_path / "index")
    index = brgpu.Index.build(photos, path)
    assert (items(index), index.report.added) == (EXPECTED["items"], 0)
    assert boxed(index, path / "page") == BOXES


def test_old_keys_and_hits_resolve_in_a_new_index_and_back(path, photos, tmp_path):
    old = brgpu.Index.open(path)
    new = brgpu.Index.build(photos, tmp_path / "new", encoder=old.encoder)
    stills = ["astronaut.jpg", "coffee.png", "rocket.jpg"]
    keys = [EXPECTED["first keys"][name] for name in stills]
    assert [Path(hit).name for hit in new.find(keys)] == stills
    for a, b in ((old, new), (new, old)):
        hits = a.search(a.learn(positives=0))
        within = b.search(b.learn(positives=0), within=hits)
        assert [(hit.path, hit.time) for hit in within] == [(hit.path, hit.time) for hit in hits]
    rows = listed(client_for(new, path / "page"), "boxed")
    shown = {Path(row["path"]).name: row["boxes"] for row in rows}
    assert shown == {name: BOXES[name] for name in ("astronaut.jpg", "coffee.png", "clip.mp4")}


@pytest.mark.parametrize("change", ["renamed", "moved"])
def test_photos_that_were_tagged_and_moved_before_the_upgrade(change, path, photos, tmp_path):
    for name in ("astronaut.jpg", "rocket.jpg"):
        add_comment(photos / name)
    if change == "moved":
        photos = photos.rename(tmp_path / "moved")
    else:
        (photos / "astronaut.jpg").rename(photos / "renamed.jpg")
    for _ in range(2):
        index = brgpu.Index.build(photos, path, prune=True)
        assert (index.report.added, index.report.hidden) == (0, 0)
        assert [(h.id, h.key) for h in index.items()] == [(r[0], r[4]) for r in EXPECTED["items"]]
    assert sorted(boxed(index, path / "page").values()) == sorted(BOXES.values())


def as_format_2_saw_it(path, first, file):
    """Make a record that of `file`, whose pixels that format took for the record's own."""
    key = hashlib.sha256(file.read_bytes()).digest()[:16]
    with closing(sqlite3.connect(path / "catalogue.sqlite")) as db, db:
        facts = (key, file.stat().st_size, file.stat().st_mtime_ns, first)
        db.execute("UPDATE files SET digest = ?, size = ?, mtime = ? WHERE first = ?", facts)
    return key.hex()


def test_a_photo_with_a_colour_profile_that_was_tagged_before_the_upgrade(path, photos):
    """Format version 2 ignored the profile, so the photo's vector is a little different now."""
    content = (file := photos / "astronaut.jpg").read_bytes()
    (exif := Image.Exif())[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}  # Adobe RGB
    segment = exif.tobytes()
    file.write_bytes(
        content[:2] + b"\xff\xe1" + (len(segment) + 2).to_bytes(2) + segment + content[2:]
    )
    assert not load_image(file).pixels.equal(load_image(SAMPLES / "photos" / file.name).pixels)
    key = as_format_2_saw_it(path, 0, file)
    add_comment(file)
    first = next(brgpu.Index.build(photos, path).items())
    assert (first.id, first.key) == (0, key)


@pytest.mark.parametrize("in_a_copy", [False, True])
def test_a_mirrored_video_is_read_again_and_needs_a_look(path, photos, tmp_path, in_a_copy):
    content = (file := photos / "clip.mp4").read_bytes()
    matrix = content.index(b"tkhd") + 44
    assert content[matrix : matrix + 4] == (2**16).to_bytes(4)
    file.write_bytes(content[:matrix] + (-(2**16)).to_bytes(4, signed=True) + content[matrix + 4 :])
    key = as_format_2_saw_it(path, 3, file) + "+3"
    if in_a_copy:
        old = brgpu.Index.open(path)
        index = old.upgrade(tmp_path / "copy", encoder=old.encoder)
        assert len(index) == index.report.added == len(old)
    else:
        index = brgpu.Index.build(photos, path)
        assert index.report.encoded == 4
    assert index.find(key) == []
    assert index.edited(key)[key].time == 5.4
