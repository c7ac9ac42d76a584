"""`Index.duplicates`, its command, and its agreement with `fold=True`."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

import brgpu
from brgpu.app.cli import main
from brgpu.experiments.edits import EDITS, scaled, trimmed
from tests.helpers import add_comment, encode_video, write_fixed_camera
from tests.retrieval.albums import earlier_index, index_of, names, record_file, save


@pytest.fixture(scope="module")
def pictures(scenes):
    return [Image.open(path).convert("RGB") for path in scenes.images if "-" in Path(path).name]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "album").mkdir()
    return tmp_path / "album"


def groups_of(index, **filters):
    return [names(group) for group in index.duplicates(**filters)]


def folded(index):
    dim = index.info()["dimensions"]
    return names(index.search(torch.ones(dim), 999, fold=True))


@pytest.mark.parametrize("seed", range(3))
def test_the_groups_are_the_copies_that_were_made(pictures, folder, seed):
    chance = np.random.default_rng(seed)
    edits = ["half size", "quarter size", "JPEG 30", "WebP", "watermark"]
    expected = []
    for number, picture in enumerate(pictures[8 * seed :][:8]):
        picture.save(folder / f"{number}.png")
        chosen = chance.choice(edits, chance.integers(0, 4), replace=False)
        for edit in chosen:
            EDITS[edit](picture).save(folder / f"{number} {edit}.jpg")
        if len(chosen):
            expected.append({f"{number}.png", *(f"{number} {edit}.jpg" for edit in chosen)})
    index = index_of(folder)
    groups = index.duplicates()
    assert [set(names(group)) for group in groups] == expected
    assert all(isinstance(group, brgpu.Hits) and group[0].path.endswith("png") for group in groups)
    assert sorted(name[0] for name in folded(index)) == list("01234567")


def test_the_likeliest_original_is_first(pictures, folder):
    picture = pictures[0]
    save(scaled(picture, 0.5), folder / "a small.png", "2020:01:01 10:00:00")
    save(picture, folder / "b undated.png")
    save(picture, folder / "c rough.jpg", "2020:01:01 10:00:00", quality=50)
    save(picture, folder / "d.jpg", "2020:01:01 10:00:00", quality=95)
    shutil.copy2(folder / "d.jpg", folder / "d - Copy.jpg")
    os.utime(shutil.copy(folder / "d.jpg", folder / "c.jpg"), (2e9, 2e9))
    assert groups_of(index_of(folder)) == [
        ["d.jpg", "d - Copy.jpg", "c.jpg", "c rough.jpg", "b undated.png", "a small.png"]
    ]


def test_a_burst_is_no_group_and_an_undated_copy_does_not_make_it_one(pictures, folder):
    first = pictures[0]
    second = first.point(lambda value: value + 6)
    save(first, folder / "first.jpg", "2020:01:01 10:00:00")
    save(second, folder / "second.jpg", "2020:01:01 10:00:01")
    assert groups_of(index_of(folder)) == []
    save(scaled(second, 0.5), folder / "sent.jpg")
    assert groups_of(index_of(folder)) == [["second.jpg", "sent.jpg"]]
    save(scaled(first, 2), folder / "enlarged.jpg")
    assert not any({"first.jpg", "second.jpg"} <= set(g) for g in groups_of(index_of(folder)))


def test_a_camera_that_moved_is_told_from_a_trim_by_the_size(pictures, folder):
    save(pictures[0].crop((0, 0, 392, 294)), folder / "first.jpg")
    save(pictures[0].crop((6, 3, 398, 297)), folder / "second.jpg")
    save(pictures[1], folder / "whole.jpg")
    save(trimmed(pictures[1], 0.015, 0.01, 0, 0), folder / "trimmed.jpg")
    index = index_of(folder)
    assert groups_of(index) == [["whole.jpg", "trimmed.jpg"]]
    assert len(folded(index)) == 3


def test_the_same_pixels_are_copies_whatever_their_dates(pictures, folder):
    save(pictures[0], folder / "a.jpg", "2020:01:01 10:00:00")
    save(pictures[0], folder / "b.jpg", "2021:01:01 10:00:00")
    add_comment(shutil.copy(folder / "a.jpg", folder / "c.jpg"))
    index = index_of(folder)
    assert [sorted(group) for group in groups_of(index)] == [["a.jpg", "b.jpg", "c.jpg"]]
    assert len(folded(index)) == 1


@pytest.fixture
def sizes(pictures, folder):
    """Two photos in three sizes, of which the smallest are in a folder of their own."""
    for name, picture, year in zip("ab", pictures, (2019, 2020), strict=False):
        taken = f"{year}:06:01 12:00:00"
        save(picture, folder / f"{name}1.jpg", taken)
        save(scaled(picture, 0.75), folder / f"{name}2.jpg", taken)
        save(scaled(picture, 0.5), folder / f"small/{name}3.jpg")
    return index_of(folder)


def test_only_what_passes_the_filters_takes_part(sizes, folder):
    assert groups_of(sizes) == [["a1.jpg", "a2.jpg", "a3.jpg"], ["b1.jpg", "b2.jpg", "b3.jpg"]]
    assert groups_of(sizes, taken="2020") == [["b1.jpg", "b2.jpg"]]
    assert groups_of(sizes, within=["a3.jpg", "a2.jpg", "b1.jpg"]) == [["a2.jpg", "a3.jpg"]]
    for filters in ({"folder": folder / "small"}, {"media": "video"}, {"within": []}):
        assert sizes.duplicates(**filters) == []


def test_a_file_that_is_gone_is_no_original(sizes, folder):
    for name in ("a1.jpg", "b1.jpg", "b2.jpg"):
        (folder / name).unlink()
    assert groups_of(sizes) == [["a2.jpg", "a3.jpg"]]
    assert groups_of(index_of(folder)) == [["a2.jpg", "a3.jpg"]]
    assert groups_of(index_of(folder, prune=True)) == [["a2.jpg", "a3.jpg"]]
    shutil.rmtree(folder)  # as if the drive were not mounted
    assert groups_of(sizes) == [["a2.jpg", "a3.jpg"]]


def test_the_command(sizes, folder, capsys):
    def output(*options):
        with pytest.raises(SystemExit, match="0"):
            main(["duplicates", str(sizes.path), *options])
        return capsys.readouterr().out

    before = sorted(folder.rglob("*"))
    groups = list(enumerate(sizes.duplicates(), 1))
    expected = [(number, hit.id, hit.path) for number, group in groups for hit in group]
    assert output().splitlines() == ["\t".join(map(str, row)) for row in expected]
    rows = json.loads(output("--json"))
    assert [(row["group"], row["id"], row["path"]) for row in rows] == expected
    assert json.loads(output("--json", "--media", "video")) == []
    assert len(output("--taken", "2019").splitlines()) == 2
    assert sorted(folder.rglob("*")) == before


def film(path, shots, *, rate=10, size=(160, 120), created=None):
    """Two seconds of a slow zoom into each picture."""
    frames = [
        np.asarray(trimmed(picture, *[step / rate / 100] * 4).resize(size))
        for picture in shots
        for step in range(2 * rate)
    ]
    plain = encode_video(path.parent.parent / path.name, frames, "mpeg4", {"qmax": "5"}, rate=rate)
    with av.open(plain) as source, av.open(str(path), "w") as target:
        if created:
            target.metadata["creation_time"] = created
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                target.mux(packet)


def test_a_video_and_its_copies_are_one_group(pictures, folder):
    shots = [*pictures[:4], pictures[0]]
    film(folder / "film.mp4", shots, size=(240, 180), created="2020-01-01T10:00:00Z")
    film(folder / "converted.mp4", shots, rate=12, created="2024-01-01T10:00:00Z")
    shutil.copy2(folder / "film.mp4", folder / "film again.mp4")
    copies = index_of(folder)
    assert len(folded(copies)) == len(copies.search(torch.ones(12), within="film.mp4"))
    film(folder / "other end.mp4", [*shots[:3], *pictures[5:7]])
    film(folder / "backwards.mp4", shots[::-1])
    film(folder / "shorter.mp4", shots[:4])
    save(pictures[1], folder / "still.jpg")
    index = index_of(folder)
    (group,) = index.duplicates()
    assert names(group) == ["film.mp4", "film again.mp4", "converted.mp4"]
    assert [hit.span for hit in group] == [pytest.approx((0, 10), abs=0.01)] * 3
    some_frames = [hit for hit in index.items() if hit.time and hit.time < 2]
    assert index.duplicates(within=some_frames) == [group]


def test_clips_of_a_fixed_camera_differ_by_a_visitor_or_by_their_dates(pictures, folder):
    write_fixed_camera(folder / "empty.mp4", [], 20)
    write_fixed_camera(folder / "early.mp4", [(4, 6)], 20)
    write_fixed_camera(folder / "late.mp4", [(14, 16)], 20)
    film(folder / "monday.mp4", pictures[:1], size=(200, 150), created="2020-01-06T10:00:00Z")
    film(folder / "tuesday.mp4", pictures[:1], created="2020-01-07T10:00:00Z")
    assert groups_of(index_of(folder)) == []


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM pictures WHERE id = 1",
        "UPDATE pictures SET width = 'wide'",
        "UPDATE files SET taken = 'never'",
        "UPDATE files SET path = 7",
    ],
)
def test_a_damaged_catalogue_is_reported(pictures, folder, damage):
    film(folder / "a.mp4", pictures[:2], rate=2)
    shutil.copy(folder / "a.mp4", folder / "b.mp4")
    index = index_of(folder)
    with closing(sqlite3.connect(index.path / "catalogue.sqlite")) as db, db:
        db.execute(damage)
    with pytest.raises(brgpu.BrgpuError, match="is damaged"):
        index.duplicates()


@pytest.mark.parametrize("seed", range(5))
def test_bare_vectors_go_by_their_cosine(tmp_path, seed):
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(150, 48, generator=generator) + 1
    vectors = centres[torch.randint(150, (200,), generator=generator)]
    vectors = vectors + torch.randn(200, 48, generator=generator) * torch.rand(200, 1) / 5
    vectors *= 10 ** torch.randn(200, 1, generator=generator)
    vectors[:2] = 0
    index = brgpu.Index.from_vectors(vectors, tmp_path / "index")
    units = torch.nn.functional.normalize(index.vectors(range(200)).double())
    cosines = (units @ units.T).tolist()
    groups = {}
    for item, row in enumerate(cosines):
        near = [leader for leader in groups if row[leader] >= 0.98]
        groups.setdefault(max(near, key=row.__getitem__, default=item), []).append(item)
    expected = [group for group in groups.values() if len(group) > 1]
    assert len(expected) > 20
    assert [group.ids.tolist() for group in index.duplicates()] == expected


def test_an_index_without_hashes_reads_the_files(tmp_path, caplog):
    folder = tmp_path / "album"
    path = earlier_index(folder)
    scaled(Image.open(folder / "astronaut.jpg"), 0.6).save(folder / "rocket.jpg")
    with closing(sqlite3.connect(path / "catalogue.sqlite")) as db, db:
        query = "SELECT first FROM files WHERE CAST(path AS TEXT) LIKE '%rocket.jpg'"
        record_file(db, db.execute(query).fetchone()[0], folder / "rocket.jpg")
    (folder / "coffee.png").unlink()
    before = (path / "catalogue.sqlite").read_bytes()
    index = brgpu.Index.open(path)
    assert groups_of(index) == [["astronaut.jpg", "rocket.jpg"], ["cat.jpg", "cat-copy.jpg"]]
    assert "cannot be read now" in caplog.text
    assert len({"astronaut.jpg", "rocket.jpg", "cat.jpg", "cat-copy.jpg"} & {*folded(index)}) == 2
    assert (path / "catalogue.sqlite").read_bytes() == before


def test_videos_without_hashes_are_read_too(tmp_path):
    folder = tmp_path / "album"
    index = brgpu.Index.open(earlier_index(folder))
    with av.open(str(folder / "clip.mp4")) as clip:
        rate = clip.streams.video[0].average_rate
        frames = [frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)]
    encode_video(tmp_path / "converted.mkv", frames, "mpeg4", {"qmax": "3"}, rate=rate)
    index.add(tmp_path / "converted.mkv")
    assert [sorted(g) for g in groups_of(index, media="video")] == [["clip.mp4", "converted.mkv"]]


def test_real_photos_of_one_subject(data, tmp_path):
    (tmp_path / "raccoon").symlink_to(data / "raccoon/images")
    groups = groups_of(index_of(tmp_path / "raccoon"))
    numbers = sorted(sorted(int(Path(name).stem[8:]) for name in group) for group in groups)
    assert numbers == [[11, 116], [21, 45], [50, 52, 74], [65, 98], [83, 120]]
