"""An index's life: building, changing files, kills and damage."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import brgpu
from brgpu.retrieval.ingest import update
from brgpu.retrieval.store import folder as store
from brgpu.retrieval.store import shards
from tests.helpers import write_video


def ranking(index):
    return [
        (Path(hit).name, round(hit.score, 4))
        for hit in index.search(torch.linspace(-1, 1, 300), 99)
    ]


def names(index):
    return sorted(name for name, _ in ranking(index))


def test_bad_files_are_listed_and_their_batch_mates_keep_their_vectors(build, photos, tmp_path):
    clean = ranking(build(out=tmp_path / "clean"))
    (photos / "b2.jpg").write_bytes((photos / "b.jpg").read_bytes()[:3000])
    (photos / "c2.png").touch()
    (photos / "d2.jpg").symlink_to("gone")
    (photos / "notes.txt").write_text("not media")
    index = build()
    assert ranking(index) == clean
    assert sorted(Path(p).name for p in index.report.skipped) == ["b2.jpg", "c2.png", "d2.jpg"]
    assert len(brgpu.Index.open(index.path).info()["skipped"]) == 3


def test_only_new_content_is_encoded(build, photos, scenes):
    first = {Path(hit).name: hit.id for hit in build().search(torch.ones(300))}
    assert vars(build().report) == vars(brgpu.Report())
    shutil.copy(photos / "a.jpg", photos / "twin.jpg")
    (photos / "b.jpg").rename(photos / "moved.jpg")
    (photos / "c.jpg").unlink()
    shutil.copy(scenes.images[20], photos / "d.jpg")
    os.utime(photos / "e.jpg", (1, 1))
    for name in ("new.jpg", "new-twin.jpg"):
        shutil.copy(scenes.images[21], photos / name)
    index = build()
    assert (index.report.added, index.report.encoded, index.report.hidden) == (4, 2, 2)
    assert sorted(ranking(index)) == sorted(ranking(build(out=photos.parent / "afresh")))
    assert {Path(hit).name: hit.id for hit in index.search(torch.ones(300))}["moved.jpg"] == first[
        "b.jpg"
    ]


def test_a_moved_or_unmounted_collection_keeps_its_vectors(build, photos, tmp_path):
    before = ranking(build())
    photos.rename(tmp_path / "elsewhere")
    photos.mkdir()
    with pytest.raises(brgpu.BrgpuError, match="no images"):
        build()
    index = build(tmp_path / "elsewhere")
    assert (index.report.added, ranking(index)) == (0, before)
    assert all(Path(hit).exists() for hit in index.search(torch.ones(300)))


def test_another_name_for_the_folder_adds_nothing(build, photos, tmp_path):
    (tmp_path / "link").symlink_to(photos)
    build()
    assert len(build(tmp_path / "link")) == 6


def test_the_index_and_its_exports_are_never_indexed(build, photos):
    hits = build(out=photos / "index").search(torch.ones(300))
    for name in ("sheet.png", "sheet.jpg", "copies", "hits.csv"):
        hits.export(photos / name)
    index = build(out=photos / "index")
    assert (len(index), index.report.skipped) == (6, {})


def test_tiny_and_blank_images_get_finite_vectors(build, photos):
    Image.new("RGB", (1, 1)).save(photos / "dot.png")
    Image.new("L", (3000, 2), 255).save(photos / "line.png")
    assert build().vectors(range(8)).isfinite().all()


def test_videos_give_one_hit_a_shot(build, photos, scenes):
    stills = [np.array(Image.open(scenes.images[i])) for i in (30, 31)]
    write_video(photos / "clip.mp4", [stills[0]] * 45 + [stills[1]] * 10)
    shutil.copy(photos / "clip.mp4", photos / "copy.mp4")
    index = build()
    assert (len(index), index.report.encoded) == (14, 10)
    concept = index.learn(positives=stills[1])
    hits = index.search(concept, 99, media="video")
    assert [(Path(h).name, round(h.span[0], 1)) for h in hits] == [
        ("clip.mp4", 4.5),
        ("copy.mp4", 4.5),
        ("clip.mp4", 0),
        ("copy.mp4", 0),
    ]
    assert (
        np.abs(np.asarray(brgpu.images.load.load_image(hits[0]).to_pil(), float) - stills[1]).mean()
        < 6
    )
    assert [hit.time for hit in index.search(concept, 99, media="photo")] == [None] * 6
    assert len(index.search(concept, 4, media="video")) == 4


def test_an_interrupted_run_keeps_its_last_commit_and_resumes(build, tmp_path, monkeypatch):
    expected, commit, commits = (
        ranking(build(out=tmp_path / "undisturbed")),
        store.Writer.commit,
        [],
    )

    def failing(writer):
        if commits:
            raise OSError("No space left on device")
        commits.append(commit(writer))

    with monkeypatch.context() as patch:
        patch.setattr(update, "COMMIT_EVERY", 0)
        patch.setattr(store.Writer, "commit", failing)
        with pytest.raises(OSError, match="No space"):
            build()
    assert names(brgpu.Index.open(tmp_path / "index")) == ["a.jpg"]
    index = build()
    assert (index.report.encoded, ranking(index), index.info()["items"]) == (5, expected, 6)


def test_one_writer_at_a_time_and_readers_see_only_commits(build):
    index = build()
    with store.writing(index.path) as writer:
        writer.vectors.append(torch.ones(1, 300))
        with pytest.raises(brgpu.BrgpuError, match="Another process is writing"):
            build()
        assert len(index) == 6
        writer.commit()
        assert len(index) == 7


def test_other_encoders_are_refused_by_name(build, photos, tmp_path):
    index, other = build(), brgpu.Index.build(photos, tmp_path / "other", encoder="bow300")
    concept = other.learn(positives=0)
    for attempt in (
        lambda: index.search(concept),
        lambda: index.refine(concept, 1),
        lambda: index.learn(positives=0, pool=other),
        lambda: brgpu.Index.build(photos, index.path, encoder=other.encoder),
    ):
        with pytest.raises(brgpu.BrgpuError) as caught:
            attempt()
        assert index.encoder_identity in str(caught.value) and other.encoder_identity in str(
            caught.value
        )
    with pytest.raises(brgpu.BrgpuError, match=r"bow300.*fisher"):
        brgpu.Index.build(photos, index.path, encoder="fisher")
    assert (
        len(brgpu.Index.build(photos, index.path))
        == len(brgpu.Index.build(photos, index.path, encoder="bow300"))
        == 6
    )


@pytest.mark.parametrize("harm", ["delete", "empty", "halve", "flip"])
@pytest.mark.parametrize("name", ["catalogue.sqlite", "encoder.safetensors", "vectors-00000.bin"])
def test_damage_is_named_and_never_overwritten(build, name, harm):
    path = build().path / name
    content = bytearray(path.read_bytes())
    content[5 if name == "catalogue.sqlite" else -100] ^= 0x40
    path.unlink()
    if harm != "delete":
        path.write_bytes(content[: {"empty": 0, "halve": len(content) // 2, "flip": None}[harm]])
    before = {p: p.read_bytes() for p in path.parent.iterdir()}
    with pytest.raises(brgpu.BrgpuError, match="damaged"):
        index = brgpu.Index.open(path.parent)
        index.search(index.learn(positives=0))
    if (name, harm) != ("vectors-00000.bin", "flip"):  # that row is not read
        with pytest.raises(brgpu.BrgpuError, match=r"damaged|lost its"):
            build()
        assert {p: p.read_bytes() for p in path.parent.iterdir()} == before


def test_a_newer_index_and_a_folder_of_the_users_are_left_alone(build, photos):
    with closing(sqlite3.connect(build().path / "catalogue.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(brgpu.BrgpuError, match="format version 99"):
        build()
    with pytest.raises(brgpu.BrgpuError, match="is no index"):
        build(out=photos)
    assert len(list(photos.iterdir())) == 6


def test_vectors_in_batches_across_shards(tmp_path, monkeypatch, device):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1000)
    x, weights = np.random.default_rng(0).normal(size=(300, 7)) * 1e6, np.arange(7.0)
    index = brgpu.Index.from_vectors(
        x[:100], tmp_path / "i", names=[f"n{i}" for i in range(100)], device=device
    )
    index.add(torch.tensor(x[100:]))
    hits = index.search(weights, 300)
    assert len(list(index.path.glob("vectors-*"))) == 8
    assert sorted(hit.id for hit in hits) == list(range(300))
    np.testing.assert_allclose(
        [x[h.id] @ weights for h in hits], np.sort(x @ weights)[::-1], atol=1e3
    )
    assert all(hit.path == (f"n{hit.id}" if hit.id < 100 else None) for hit in hits)
    np.testing.assert_allclose(index.vectors([299, 0]).cpu(), x[[299, 0]], atol=50)


def test_bad_vectors_change_nothing(tmp_path):
    x = np.ones((5, 3), np.float32)
    bad = np.where(np.arange(5)[:, None] == 3, np.nan, x)
    with pytest.raises(brgpu.BrgpuError, match="Vector 3 holds NaN"):
        brgpu.Index.from_vectors(bad, tmp_path / "i")
    index = brgpu.Index.from_vectors(x, tmp_path / "i")
    for attempt in (
        lambda: index.add(bad),
        lambda: index.add(x.T),
        lambda: index.add(x[0]),
        lambda: index.add(x, names=["a"]),
        lambda: brgpu.Index.from_vectors(x, index.path),
    ):
        with pytest.raises(brgpu.BrgpuError):
            attempt()
    assert index.info()["items"] == 5
