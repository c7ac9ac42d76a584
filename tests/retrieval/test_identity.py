"""A picture stays itself: its id, its key and the hits that name it."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import brgpu
from brgpu.app.cli import main
from brgpu.images.load import load_image
from brgpu.retrieval import items
from brgpu.retrieval.store.catalogue import address_of
from brgpu.retrieval.store.ids import Ids
from tests.helpers import add_comment, write_video

QUERY = torch.linspace(-1, 1, 300)


def by_name(index):
    return {Path(hit.path).name: hit for hit in index.items()}


def identities(index):
    return [(hit.id, hit.key, hit.time) for hit in index.items()]


def swap(a, b):
    a.rename(spare := a.with_name("spare"))
    b.rename(a)
    spare.rename(b)


@given(st.lists(st.booleans(), max_size=40), st.integers(1, 3))
def test_ids_and_rows_agree_with_a_list(deleted, length):
    ranges = [(i * length, length) for i, flag in enumerate(deleted) if flag]
    every = range(len(deleted) * length + 2)
    kept = [i for i in every if not any(first <= i < first + n for first, n in ranges)]
    ids = Ids(torch.tensor(ranges, dtype=torch.long).view(-1, 2))
    assert ids.of(torch.arange(len(kept))).tolist() == kept
    assert ids.rows(torch.tensor(every)).tolist() == [
        kept.index(i) if i in kept else -1 for i in every
    ]


def test_editing_metadata_changes_nothing(build, photos, encoder, tmp_path, monkeypatch):
    import av

    picture = Image.open(photos / "f.jpg").rotate(90)
    picture.save(photos / "g.png")
    write_video(photos / "h.mp4", [np.array(picture)] * 30)
    before = identities(build())
    add_comment(photos / "a.jpg")
    (photos / "a.jpg").rename(photos / "renamed too.jpg")
    (tags := PngInfo()).add_text("Rating", "5")
    picture.save(photos / "g.png", pnginfo=tags, compress_level=1)
    (photos / "h.mp4").rename(old := tmp_path / "old.mp4")
    with av.open(old) as source, av.open(photos / "h.mp4", "w") as tagged:
        tagged.metadata["title"] = "holiday"
        stream = tagged.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                tagged.mux(packet)
    with monkeypatch.context() as patch:
        patch.setattr(type(encoder), "encode", None)  # any call fails
        index = build()
    assert (identities(index), index.report) == (before, brgpu.Report())
    afresh = build(out=tmp_path / "afresh")
    assert {hit.key for hit in afresh.items()} == {key for _, key, _ in before}


def test_a_jpeg_that_is_recoded_without_loss_stays_itself(build, photos):
    pixels = Image.open(photos / "a.jpg").convert("RGB")
    pixels.save(photos / "a.jpg")
    before = identities(build())
    pixels.save(photos / "a.jpg", optimize=True, progressive=True)
    index = build()
    assert (identities(index), index.report, index.info()["hidden"]) == (before, brgpu.Report(), 0)


def test_edited_pixels_are_a_new_picture_that_the_old_key_leads_to(build, photos):
    old, original = by_name(build())["b.jpg"], (photos / "b.jpg").read_bytes()
    path = photos / "b.jpg"
    for _ in range(2):
        Image.open(path).rotate(10).save(path)
        build()
        path = path.rename(photos / "renamed.jpg")
        index = brgpu.Index.build(photos, build().path, prune=True)
        new = by_name(index)["renamed.jpg"]
        assert new.id > 5 and not index.find(old.key)
        assert index.edited([old.key, new.key]) == {old.key: new}
    (photos / "renamed.jpg").write_bytes(original)
    assert [hit.path for hit in build().find(old.key)] == [new.path]
    assert not index.edited(old.key)


def test_a_file_that_takes_a_deleted_ones_name_is_no_edit_of_it(build, photos):
    old = by_name(build())
    (photos / "b.jpg").replace(photos / "a.jpg")
    index = build()
    assert (by_name(index)["a.jpg"].id, index.edited(old.values())) == (old["b.jpg"].id, {})


def test_an_id_never_changes_and_is_never_used_again(build, photos, scenes, capsys):
    index = build()
    vector = index.vectors(4)
    for name in ("a.jpg", "f.jpg"):
        (photos / name).unlink()
    brgpu.Index.build(photos, index.path, prune=True)
    shutil.copy(scenes.images[20], photos / "new.jpg")
    assert [hit.id for hit in build().items()] == [1, 2, 3, 4, 6]
    assert torch.equal(index.vectors(4), vector)
    assert [hit.id for hit in index.search(QUERY, within=[4])] == [4]
    with pytest.raises(SystemExit, match="0"):
        main(["search", str(index.path), "--right", "4", "-k", "1"])
    assert capsys.readouterr().out.split("\t")[1:] == ["4", f"{photos / 'e.jpg'}\n"]
    with pytest.raises(brgpu.BrgpuError, match="item 5: a prune has deleted it"):
        index.learn(positives=5)


@pytest.mark.parametrize("change", ["move", "renumber"])
def test_held_hits_follow_their_pictures(change, build, photos, tmp_path):
    index = build()
    held = index.search(QUERY, 3)
    vectors, contents = index.vectors(held), [Path(hit).read_bytes() for hit in held]
    if change == "move":
        photos = photos.rename(tmp_path / "moved")
    else:
        for old, new in zip("fedcba", "gfedcb", strict=True):
            (photos / f"{old}.jpg").rename(photos / f"{new}.jpg")
    for again in (build(photos), build(photos, tmp_path / "afresh")):
        assert [hit.key for hit in again.search(QUERY, within=held)] == [hit.key for hit in held]
        torch.testing.assert_close(again.learn(positives=held).positives, vectors)
    assert [Path(hit).read_bytes() for hit in held] == contents
    held.export(tmp_path / "copies")
    assert [path.read_bytes() for path in sorted((tmp_path / "copies").glob("0*"))] == contents


def test_a_hit_never_gives_another_pictures_pixels(build, photos):
    hits = by_name(build())
    add_comment(photos / "a.jpg")
    shutil.copy(photos / "c.jpg", photos / "b.jpg")
    assert os.fspath(hits["a.jpg"]) == str(photos / "a.jpg")
    with pytest.raises(brgpu.BrgpuError, match=r"b\.jpg: it has changed since it was indexed"):
        load_image(hits["b.jpg"])


def test_a_hit_from_a_copy_of_the_index_means_the_same_picture(build, scenes, tmp_path):
    index = build()
    other = brgpu.Index.open(shutil.copytree(index.path, tmp_path / "other"))
    index.add(scenes.images[20])
    other.add(scenes.images[21])
    *_, shared, own = other.items()
    assert own.id == 6
    assert [hit.id for hit in index.search(QUERY, within=[shared, own])] == [5]
    torch.testing.assert_close(index.vectors(own), other.vectors(6), atol=1e-4, rtol=0)


def test_a_bare_hit_from_a_copy_of_the_index_is_the_same_or_refused(tmp_path):
    index = brgpu.Index.from_vectors(torch.eye(4)[:2], tmp_path / "index")
    other = brgpu.Index.open(shutil.copytree(index.path, tmp_path / "other"))
    index.add(torch.eye(4)[2:3])
    other.add(torch.eye(4)[3:])
    _, shared, own = other.items()
    assert index.vectors(shared).tolist() == [[0, 1, 0, 0]]
    assert [hit.id for hit in index.find([own.key, shared.key, "0"])] == [1, 0]
    for attempt in (lambda: index.vectors(own), lambda: index.search([1, 1, 1, 1], within=own)):
        with pytest.raises(brgpu.BrgpuError, match="vector of another index"):
            attempt()


def test_files_of_equal_size_and_time_that_swap_names_are_noticed(build, photos):
    for name in "ab":
        Image.open(photos / f"{name}.jpg").save(photos / f"{name}.bmp")
        os.utime(photos / f"{name}.bmp", (1e9, 1e9))
    before = by_name(build())
    swap(photos / "a.bmp", photos / "b.bmp")
    after = by_name(index := build())
    assert index.report == brgpu.Report()
    assert (after["a.bmp"].id, after["b.bmp"].id) == (before["b.bmp"].id, before["a.bmp"].id)


@pytest.mark.parametrize("how", ["deleted", "emptied"])
def test_a_folder_that_has_vanished_can_be_pruned(how, build, photos, scenes, tmp_path):
    (other := tmp_path / "other").mkdir()
    shutil.copy(scenes.images[20], other)
    index = build([photos, other])
    shutil.rmtree(other)
    if how == "emptied":
        other.mkdir()
    with pytest.raises(brgpu.BrgpuError, match="--prune deletes"):
        build([photos, other])
    with pytest.raises(brgpu.BrgpuError, match="no file or folder"):
        brgpu.Index.build(tmp_path / "typo", index.path, prune=True)
    assert len(index) == 7
    assert brgpu.Index.build(other, index.path, prune=True).report.pruned == 1
    assert (len(index), index.info()["hidden"]) == (6, 0)


def test_no_hit_has_a_dead_path_while_a_copy_lives(build, photos, tmp_path):
    held = build().search(QUERY)
    index = build(new := shutil.copytree(photos, tmp_path / "new disk"))
    assert len(index.search(QUERY)) == 12
    shutil.rmtree(photos)
    for _ in ("before indexing again", "after"):
        for hits in (
            index.search(QUERY),
            index.search(QUERY, within=held),
            index.find(held),
            index.items(),
            index.sample(99),
        ):
            assert [Path(hit.path).parent for hit in hits] == [new] * 6
        held.export(tmp_path / "copies", force=True)
        build(new)
    assert len(index) == 6


def test_an_index_opens_at_any_path(tmp_path):
    """SQLite refuses an address with a host name, which is how `as_uri` writes a UNC path."""
    with pytest.raises(sqlite3.OperationalError, match="authority"):
        sqlite3.connect(PureWindowsPath(r"\\nas\photos\x").as_uri(), uri=True)
    with pytest.raises(sqlite3.OperationalError, match="unable to open"):
        sqlite3.connect(address_of(PureWindowsPath(r"\\nas\photos\x")), uri=True)
    path = "/" + str(tmp_path / os.fsdecode(b"a?b#c%20 \xe9"))  # it starts with two slashes
    assert len(brgpu.Index.from_vectors(torch.eye(3), path)) == 3


def test_the_catalogue_records_sizes_and_dates(build, photos):
    picture = Image.open(photos / "a.jpg").resize((90, 60))
    for date in ("2019:06:01 10:00:00", "2020:07:02 11:30:00"):
        (exif := Image.Exif()).get_ifd(0x8769)[0x9003] = date
        picture.save(photos / "a.jpg", exif=exif)
        path = build().path / "catalogue.sqlite"
    query = "SELECT id, taken, width, height FROM files JOIN pictures ON id = first"
    with closing(sqlite3.connect(path)) as db:
        assert db.execute(query).fetchone() == (0, "2020-07-02T11:30:00", 90, 60)


@pytest.mark.parametrize("meanwhile", ["moved", "absent", "empty"])
def test_an_edit_is_followed_though_no_run_saw_it_in_place(meanwhile, build, photos, tmp_path):
    old = by_name(build())["b.jpg"]
    edited = Image.open(photos / "b.jpg").rotate(10)
    (photos / "b.jpg").unlink()
    if meanwhile == "moved":
        photos = photos.rename(tmp_path / "moved")
    else:
        if meanwhile == "empty":
            (photos / "b.jpg").touch()
        build()
    edited.save(photos / "b.jpg")
    index = build(photos)
    assert index.edited(old.key) == {old.key: by_name(index)["b.jpg"]}


def test_each_dead_copy_is_looked_at_only_a_few_times(build, photos, tmp_path, monkeypatch):
    (old := tmp_path / "old").mkdir()
    for i in range(100):
        shutil.copy(photos / "a.jpg", old / f"{i}.jpg")
    held = build(old).search(QUERY, 100)
    index = build(shutil.copytree(old, tmp_path / "new"))
    shutil.rmtree(old)
    looks = []
    monkeypatch.setattr(items, "is_gone", lambda path: looks.append(path) or b"/old/" in path)
    assert len(index.search(QUERY, 5)) == 5 and index.search(QUERY, within=held)
    assert len(looks) < 20 * 100
