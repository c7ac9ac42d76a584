"""Pruning, kills, growth, several processes and a card that runs out of memory."""

import ast
import io
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import brgpu
from brgpu.images import video
from brgpu.retrieval.ingest import codes, update
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache
from tests.helpers import python, torchrun, write_video

QUERY = torch.linspace(-1, 1, 300)


def state(index):
    return [(h.id, Path(h).name, h.time, round(h.score, 5)) for h in index.search(QUERY, 999)]


@pytest.fixture
def archive(scenes, tmp_path):
    """Small photos, with a twin, a broken file and a video among them."""
    (folder := tmp_path / "archive").mkdir()
    for i in range(80):
        image = Image.open(scenes.images[i // 2]).rotate(i % 2 * 90).resize((64, 48))
        image.save(folder / f"{i + 10}.jpg")
    shutil.copy(folder / "12.jpg", folder / "13-twin.jpg")
    (folder / "20-broken.jpg").write_bytes(b"\xff\xd8\xff")
    write_video(folder / "30.mp4", [np.array(image)] * 45 + [255 - np.array(image)] * 5)
    return folder


def test_kills_and_full_disks(archive, encoder, tmp_path):
    encoder.save(tmp_path / "encoder")
    count = os.environ.get("BRGPU_TEST_KILLS", "8")
    report = python(
        "-m", "tests.retrieval.kills", archive, tmp_path / "encoder", tmp_path, count, timeout=3000
    )
    print(report)
    assert ast.literal_eval(report)["left some items"] > 0


def test_pruning_deletes_only_what_is_gone(build, archive, tmp_path):
    index = build(archive)
    index.compress()
    before, kept = index.search(QUERY, 999), index.vectors([next(index.items())])
    concept = index.learn(positives=[50])
    for name in ("10.jpg", "25.jpg"):
        (archive / name).rename(tmp_path / name)
    assert build(archive).info()["hidden"] == 2
    pruned = brgpu.Index.build(archive, index.path, prune=True, device="cpu")
    assert (pruned.report.pruned, index.info()["hidden"], index.info()["cascade"]) == (2, 0, True)
    ids = {(Path(hit.path).name, hit.time): hit.id for hit in before}
    afresh = state(build(archive, tmp_path / "afresh"))
    assert state(index) == [(ids[name, time], name, time, score) for _, name, time, score in afresh]
    stored = b"".join(path.read_bytes() for path in index.path.iterdir())
    assert b"10.jpg" not in stored
    assert not (index.vectors(index.items()) @ kept[0] > 0.9999).any()
    # Hits, keys and concepts from before still mean the same pictures.
    alive = [hit for hit in before if Path(hit).exists() and "twin" not in hit.path]
    assert [h.path for h in index.find(hit.key for hit in before if "twin" not in hit.path)] == [
        h.path for h in alive
    ]
    assert [h.path for h in index.search(QUERY, 999, within=alive)] == [h.path for h in alive]
    assert torch.allclose(index.vectors(index.search(concept, 1)), concept.positives, atol=1e-4)


def test_an_unreadable_folder_is_listed_and_never_pruned(build, photos, monkeypatch):
    (photos / "locked").mkdir()
    (photos / "a.jpg").rename(photos / "locked/a.jpg")
    path, scandir = build().path, os.scandir

    def refusing(folder):
        if str(folder).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        index = brgpu.Index.build(photos, path, prune=True, device="cpu")
    assert (len(index), index.report.skipped) == (5, {str(photos / "locked"): "Permission denied"})
    index = build()
    assert (len(index), index.report.encoded, index.info()["skipped"]) == (6, 0, [])


def test_a_move_hides_what_did_not_come_along(build, photos, tmp_path):
    build()
    photos.rename(moved := tmp_path / "moved")
    (moved / "c.jpg").unlink()
    assert [Path(hit).parent for hit in build(moved).items()] == [moved] * 5


def test_files_that_swap_names_are_not_encoded_again(build, photos, tmp_path):
    build()
    for old, new in (("a", "x"), ("b", "a"), ("x", "b")):
        (photos / f"{old}.jpg").rename(photos / f"{new}.jpg")
    index = build()
    assert index.report.encoded == 0
    assert [row[1:] for row in state(index)] == [r[1:] for r in state(build(out=tmp_path / "new"))]


def test_readers_carry_on_through_commits_and_prunes(build, archive):
    index, done, seen = build(archive), threading.Event(), []
    scores = {row[1:] for row in state(index)}

    def read():
        while not done.is_set():
            try:
                seen.append({row[1:] for row in state(index)} <= scores)
            except Exception as error:
                seen.append(error)

    (reader := threading.Thread(target=read)).start()
    for i in range(40, 48):
        (archive / f"{i}.jpg").unlink()
        brgpu.Index.build(archive, index.path, prune=True, device="cpu")
    done.set()
    reader.join()
    assert set(seen) == {True}


def test_a_vocabulary_from_few_photos_offers_its_refit(archive, tmp_path, caplog):
    index = brgpu.Index.build(sorted(archive.glob("1?.jpg")), tmp_path / "index", encoder="bow300")
    assert "refit" not in caplog.text
    index.add(archive)
    assert "fitted on only 10 of these" in caplog.text


def test_codes_keep_up_as_a_collection_grows_and_drifts(tmp_path, monkeypatch):
    monkeypatch.setattr(codes, "CASCADE_ITEMS", 500)
    monkeypatch.setattr(codes, "CASCADE_BYTES", 0)
    x = torch.randn(9000, 32)
    x[:1000, 16:] = 0
    index = brgpu.Index.from_vectors(x[:50], tmp_path / "index", device="cpu")
    for batch in x[50:].split(950):
        index.add(batch)
    cascade = index.snapshot().cascade
    assert cascade.store.trained_on > len(x) / 3
    for weights in torch.randn(5, 32):
        assert set(cascade.search(weights, 10, watched=10)[0].tolist()) == set(
            (x @ weights).topk(10).indices.tolist()
        )


def test_several_devices_share_a_search(tmp_path, device):
    x = torch.randn(7001, 32)
    brgpu.Index.from_vectors(x, tmp_path / "index", device="cpu").compress()
    index = brgpu.Index.open(tmp_path / "index", device=[device] * 3)
    for exact in (False, True):
        assert [h.id for h in index.search(x[0], 20, exact=exact)] == (x @ x[0]).topk(
            20
        ).indices.tolist()
    assert len(index.snapshot().store.vectors.column._parts) == 3


DYING = """
import os, sys
import brgpu
from brgpu.retrieval.ingest import reading, update

update.COMMIT_EVERY, load = 0, reading.Reader._load
if os.environ["RANK"] == "1":
    fatal = lambda task: isinstance(task, reading.Order) and "/8" in task.path[-8:]
    reading.Reader._load = lambda self, task: os._exit(1) if fatal(task) else load(self, task)
brgpu.Index.build(sys.argv[1], sys.argv[2], encoder=sys.argv[3], distributed=True)
"""


def test_two_processes_index_as_one_does_though_one_fails(build, archive, encoder, tmp_path):
    encoder.save(tmp_path / "encoder")
    (tmp_path / "dying.py").write_text(DYING)
    out = tmp_path / "two"
    assert torchrun(tmp_path / "dying.py", archive, out, tmp_path / "encoder").returncode
    expected, committed = build(archive), len(brgpu.Index.open(out))
    assert 50 < committed < len(expected)
    done = torchrun("-m", "brgpu", "index", archive, "--out", out, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["added"], len(report["skipped"])) == (len(expected) - committed, 1)
    assert state(brgpu.Index.open(out, device="cpu")) == state(expected)


def test_two_processes_detect_as_one_does(detector, photos, tmp_path):
    detector.save(tmp_path / "model")
    done = torchrun("-m", "brgpu", "detect", tmp_path / "model", photos, "--json")
    assert done.returncode == 0, done.stderr
    expected = detector.detect(photos)  # far below the threshold, rounding can break a tie
    assert sum(map(len, expected)) >= 5
    for row, found in zip(json.loads(done.stdout), expected, strict=True):
        assert (row["path"], row["labels"]) == (found.path, found.labels)
        torch.testing.assert_close(
            torch.tensor(row["boxes"]).view(-1, 4), found.boxes, atol=0.01, rtol=0
        )


def test_out_of_memory_shrinks_the_batch(
    build, archive, encoder, detector, photos, tmp_path, monkeypatch
):
    def tight(work, most):
        def limited(batch, *more):
            if len(batch) > most:
                raise torch.OutOfMemoryError
            return work(batch, *more)

        return limited

    expected, labels = state(build(archive)), [f.labels for f in detector.detect(photos)]
    monkeypatch.setattr(encoder, "encode", tight(encoder.encode, 2))
    monkeypatch.setattr(detector, "find", tight(detector.find, 2))
    assert state(build(archive, tmp_path / "tight")) == expected
    assert [f.labels for f in detector.detect(photos)] == labels
    monkeypatch.setattr(detector, "find", tight(detector.find, 0))
    with pytest.raises(brgpu.BrgpuError, match="even one image"):
        detector.detect(photos)


@pytest.mark.parametrize("kind", ["Concept", "Detector"])
def test_a_strangers_odd_file_is_named(kind, tmp_path):
    Bundle({"settings": {"eval": "1"}}).save(tmp_path / "odd", kind.lower())
    with pytest.raises(brgpu.BrgpuError, match="odd is damaged"):
        getattr(brgpu, kind).load(tmp_path / "odd")


def test_the_cache_drops_its_oldest_entries_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("BRGPU_CACHE", str(tmp_path))
    monkeypatch.setenv("BRGPU_CACHE_GB", "15e-6")
    cache = Cache("test")
    cache.folder.mkdir()
    (cache.folder / "mine").write_text("no entry")
    for i in range(6):
        cache.put(str(i), Bundle({}, {"x": torch.zeros(1000)}))
        os.utime(cache.folder / str(i), (i, i))
    assert sorted(path.name for path in cache.folder.iterdir()) == ["3", "4", "5", "mine"]


def test_another_drive_is_neither_hidden_nor_pruned(build, photos, tmp_path):
    path = build().path
    (other := tmp_path / "other").mkdir()
    for name in ("a.jpg", "b.jpg"):
        shutil.copy(photos / name, other)
    (photos / "f.jpg").unlink()
    build()
    photos.rename(tmp_path / "unmounted")
    facts = brgpu.Index.build(other, path, prune=True, device="cpu").info()
    assert (facts["items"], facts["hidden"]) == (5, 1)


def test_a_move_that_was_interrupted_ends_the_same(build, photos, scenes, tmp_path, monkeypatch):
    (photos / "bad.jpg").touch()
    build()
    photos.rename(moved := tmp_path / "moved")
    (moved / "c.jpg").unlink()
    shutil.copy(scenes.images[30], moved / "z.jpg")
    with monkeypatch.context() as patch:
        patch.setattr(update, "COMMIT_EVERY", 0)
        add = update.Update._add
        patch.setattr(
            update.Update,
            "_add",
            lambda s, f, *a: 1 / 0 if "z" in Path(f.path).name else add(s, f, *a),
        )
        with pytest.raises(ZeroDivisionError):
            build(moved)
    index = build(moved)
    assert [Path(hit).parent for hit in index.items()] == [moved] * 6
    assert [row["path"] for row in index.info()["skipped"]] == [str(moved / "bad.jpg")]


def test_many_identical_files_keep_their_ids(build, photos, tmp_path):
    for i in range(20):
        (photos / f"{i:02}").mkdir()
        shutil.copy(photos / "a.jpg", photos / f"{i:02}")
    os.utime(photos / "b.jpg", (1e10, 1e10))  # past SQLite's integers, in nanoseconds
    shutil.copy(photos / "c.jpg", photos / "c.dng")
    before = [Path(hit).relative_to(photos) for hit in build().items()]
    (tmp_path / "link").symlink_to(photos)
    assert len(build(tmp_path / "link")) == len(before) == 26
    photos.rename(moved := tmp_path / "moved")
    assert [Path(hit).relative_to(moved) for hit in build(moved).items()] == before


def test_a_video_on_a_failing_drive_is_read_again(build, archive, tmp_path, monkeypatch):
    class Flaky(io.FileIO):
        def read(self, size):
            if failing:
                raise OSError(5, "Input/output error")
            return super().read(min(size, 256))

    def shown(frame, stream):
        failing.append(True)
        return as_shown(frame, stream)

    noise, failing, as_shown = np.random.default_rng(0), [], video.as_shown
    write_video(archive / "30.mp4", list(noise.integers(0, 255, (90, 96, 128, 3), np.uint8)))
    with monkeypatch.context() as patch:
        patch.setattr("brgpu.images.video_track._open_file", Flaky)
        patch.setattr(video, "as_shown", shown)
        assert build(archive).report.skipped[str(archive / "30.mp4")] == "Input/output error"
    again, afresh = build(archive), build(archive, tmp_path / "afresh")
    assert sorted(row[1:] for row in state(again)) == sorted(row[1:] for row in state(afresh))
    assert len(again.info()["skipped"]) == 1


@pytest.mark.parametrize("name", ["catalogue.sqlite", "encoder.safetensors", "vectors-00000.bin"])
def test_any_flipped_byte_gives_an_answer_or_a_clear_error(build, name):
    path, rng = build().path / name, np.random.default_rng(0)
    sound, named = path.read_bytes(), 0
    filled = np.frombuffer(sound, np.uint8).nonzero()[0]
    for at in rng.choice(filled, 150):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << rng.integers(8)]) + sound[at + 1 :])
        try:
            index = brgpu.Index.open(path.parent, device="cpu")
            assert index.info()["items"] >= len(index.search(QUERY)) > 0
        except brgpu.BrgpuError:
            named += 1
    assert named > (30 if name == "catalogue.sqlite" else 145)
