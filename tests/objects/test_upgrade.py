"""`Index.upgrade` and `brgpu upgrade`."""

import shutil
from pathlib import Path

import pytest
import torch

import brgpu
from brgpu.app.cli import main
from brgpu.app.page.classes import set_meaning
from brgpu.retrieval.ingest import upgrade
from tests.page.helpers import begin, client_for, listed
from tests.storage.test_upgrade import BOXES, EXPECTED, SAMPLES, boxed, items, path, photos

__all__ = ["path", "photos"]  # fixtures


class Colours(brgpu.Encoder):
    def fit_size(self, size):
        return 16, 16

    def encode(self, images):
        return torch.nn.functional.avg_pool2d(images - 127.5, 4).flatten(1)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_released_index_keeps_its_ids_keys_marks_and_boxes(path, photos, tmp_path):
    before = contents(path)
    new = brgpu.Index.open(path).upgrade(tmp_path / "new", encoder=Colours())
    assert contents(path) == before
    assert items(new) == EXPECTED["items"]
    assert boxed(new, new.path / "page") == BOXES
    marks = [
        {hit["key"]: hit["mark"] for hit in listed(client_for(index), "marked")}
        for index in (new, brgpu.Index.open(path))
    ]
    assert marks[1].items() <= marks[0].items()
    fresh = brgpu.Index.build(photos, tmp_path / "fresh", encoder=Colours())
    for hit in fresh.search(torch.ones(48), media="photo"):
        (same,) = (old for old in new.items() if old.path == hit.path)
        torch.testing.assert_close(new.vectors(same.id), fresh.vectors(hit.id))
    assert new.add(photos).encoded == 0
    assert items(new) == EXPECTED["items"]


def test_the_command_gives_regions_and_relearns_concepts(data, path, tmp_path, capsys):
    options = ["--out", tmp_path / "new", "--concept", SAMPLES / "marked.concept"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["upgrade", *map(str, [path, *options])])
    new = brgpu.Index.open(tmp_path / "new")
    concept = brgpu.Concept.load(tmp_path / "new/concepts/marked.concept")
    hits = new.search(concept)
    assert new.detail == "normal" and all(hit.box for hit in hits)
    assert "rocket" not in "".join(Path(hit).name for hit in hits)  # it was marked wrong
    assert boxed(new, new.path / "page") == BOXES
    assert listed(client_for(new), "best")


def test_marks_on_objects_are_relearned(index, tmp_path):
    some = index.search("cat", 3)
    old = brgpu.Index.build(some, tmp_path / "old", encoder=index.encoder)
    right, wrong = old.search("cat", 2, objects=True)
    concept = old.refine(old.learn("cat"), right, wrong)
    new = old.upgrade(tmp_path / "new", encoder=index.encoder)
    relearned = new.relearn(concept, old)
    assert repr(relearned) == repr(concept)
    assert wrong.box not in [hit.box for hit in new.search(relearned, 99, objects=True)]
    plain = old.upgrade(tmp_path / "plain", encoder=index.encoder, detail="low")
    assert len(plain.relearn(concept, old).positives) == 1


@pytest.fixture
def old(scenes, encoder, tmp_path):
    (tmp_path / "scenes").mkdir()
    for image in scenes.images[:20]:
        shutil.copy(image, tmp_path / "scenes")
    return brgpu.Index.build(tmp_path / "scenes", tmp_path / "old", encoder=encoder)


def test_a_stopped_run_goes_on_to_the_same_result(old, tmp_path, monkeypatch):
    whole = old.upgrade(tmp_path / "whole", encoder=Colours())
    append = upgrade._append

    def failing(writer, *rest):
        if len(writer) == 16:
            raise KeyboardInterrupt
        append(writer, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(upgrade, "COMMIT_EVERY", -1)
        patch.setattr(upgrade, "_append", failing)
        old.upgrade(tmp_path / "new", encoder=Colours())
    assert not (tmp_path / "new").exists()
    new = old.upgrade(tmp_path / "new", encoder=Colours())
    assert new.report.encoded == 4
    assert torch.equal(new.vectors(range(20)), whole.vectors(range(20)))


def test_nothing_is_lost_or_replaced_silently(old, tmp_path, caplog):
    with pytest.raises(brgpu.BrgpuError, match="exists"):
        old.upgrade(tmp_path / "scenes", encoder=Colours())
    concept = old.learn(positives=[0, 1, torch.rand(300)])
    gone = next(old.items())
    Path(gone.path).rename(tmp_path / "away.jpg")
    with pytest.raises(brgpu.BrgpuError, match="gone or has changed"):
        old.upgrade(tmp_path / "new", encoder=Colours())
    old.add(tmp_path / "scenes")
    new = old.upgrade(tmp_path / "new", encoder=Colours())
    assert [hit.id for hit in new.items()] == list(range(1, 20))
    assert len(new.relearn(concept, old).positives) == 1
    assert "has 2 examples that are not in the index" in caplog.text
    (tmp_path / "away.jpg").rename(gone.path)
    new.add(tmp_path / "scenes")
    assert new.find(gone.key)[0].path == gone.path


def choose_a_meaning(client, example):
    """Start a class from one example, save that as its chosen meaning, and return the file."""
    session = client.app.state.server.session
    begin(client, example)
    concept = session.learner.concept(session.work(1), 1, None)
    with session.notes.transaction(write=True) as db:
        set_meaning(db, 1, name := session.learner.save_meaning(1, concept), 0)
    return session.notes.file(1, name)


def test_the_pages_chosen_meaning_is_relearned_from_its_examples(old, unseen, tmp_path):
    file = choose_a_meaning(client_for(old), unseen.images[0])
    new = old.upgrade(tmp_path / "new", encoder=Colours())
    sense = brgpu.Concept.load(new.path / "page/files" / file.name)
    torch.testing.assert_close(sense.positives, new.vectors(unseen.images[0]))


def test_notes_kept_elsewhere_serve_the_copy_despite_a_chosen_meaning(old, unseen, tmp_path):
    choose_a_meaning(client_for(old, tmp_path / "notes"), unseen.images[0])
    new = old.upgrade(tmp_path / "new", encoder=Colours())
    assert listed(client_for(new, tmp_path / "notes"), "best")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_pages_notes_of_every_version_are_carried(version, path, tmp_path):
    shutil.rmtree(path / "page")
    shutil.copytree(SAMPLES.parent / f"notes/version-{version}", path / "page")
    old = brgpu.Index.open(path)
    new = old.upgrade(tmp_path / "new", encoder=Colours())
    before, after = (client_for(index) for index in (old, new))
    marks = [{hit["id"]: hit["labels"] for hit in listed(c, "marked")} for c in (before, after)]
    assert marks[0] and marks[0].items() <= marks[1].items()
    meaning = after.get("concepts/2").json()["meaning"]
    assert after.get(f"concepts/2/meanings/{meaning}").json()


def test_the_copy_of_a_read_only_index_is_writable_and_as_private(old, unseen, tmp_path):
    begin(client_for(old), unseen.images[0])
    paths = [old.path, *old.path.rglob("*")]
    for one in paths:
        one.chmod(0o500 if one.is_dir() else 0o400)
    try:
        new = old.upgrade(tmp_path / "new", encoder=Colours())
    finally:
        for one in paths:
            one.chmod(0o700)
    names = ("", "page", "page/files", "page/notes.sqlite", "page/files/1-1")
    modes = [(new.path / name).stat().st_mode & 0o777 for name in names]
    assert modes == [0o700, 0o700, 0o700, 0o600, 0o600]


def test_an_empty_folder_is_filled_or_is_refused_at_once(old, tmp_path, monkeypatch):
    (empty := tmp_path / "empty").mkdir(0o700)
    with monkeypatch.context() as patch, pytest.raises(brgpu.BrgpuError, match="a new folder"):
        patch.chdir(empty)
        old.upgrade(".", encoder=Colours())
    (tmp_path / "link").symlink_to(empty)
    old.upgrade(tmp_path / "link", encoder=Colours())
    assert len(brgpu.Index.open(empty)) == 20 and empty.stat().st_mode & 0o777 == 0o700
