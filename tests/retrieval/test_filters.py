"""`taken=`, and `within=` by paths."""

import random
import shutil
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import brgpu
from tests.helpers import write_video
from tests.retrieval.albums import earlier_index, index_of, names, save

DATES = {
    "may.jpg": "2019-05-31T23:59:59",
    "june.jpg": "2019-06-01T00:00:00",
    "noon.jpg": "2019-06-01T12:30:15",
    "trip/september.jpg": "2019-09-30T23:59:59",
    "trip/october.jpg": "2019-10-01T00:00:00",
    "trip/eve.jpg": "2019-12-31T23:59:59",
    "old/june.jpg": "1968-06-01T08:00:00",
    "old/leap.jpg": "2020-02-29T10:00:00",
    "undated.jpg": None,
    "zeroed.jpg": "0000-00-00T00:00:00",
}
DATED = {name: taken for name, taken in DATES.items() if taken and taken > "1"}


def noise(seed):
    return (
        np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filters") / "album"
    for seed, (name, taken) in enumerate([("deleted.jpg", DATES["june.jpg"]), *DATES.items()]):
        exif_date = taken and taken.replace("-", ":").replace("T", " ")
        save(Image.fromarray(noise(seed)), folder / name, exif_date)
    write_video(folder / "clip.mp4", [noise(20)] * 30 + [noise(21)] * 30)
    return folder


@pytest.fixture(scope="module")
def album(folder):
    index_of(folder)
    (folder / "deleted.jpg").unlink()
    return index_of(folder)


@pytest.fixture
def found(album, folder):
    def search(**filters):
        hits = album.search(torch.ones(12), 99, **filters)
        return {Path(hit.path).relative_to(folder).as_posix() for hit in hits}

    return search


def test_any_range_gives_the_dates_that_begin_like_its_ends_or_lie_between(found):
    chance = random.Random(0)

    def end():
        near = datetime.fromisoformat(chance.choice([*DATED.values()]))
        text = (near + timedelta(seconds=chance.choice([-1, 0, 0, 1]))).isoformat()
        return text[: chance.choice([0, 4, 7, 10, 13, 16, 19])]

    for _ in range(150):
        first, last = end(), end()
        if first[: len(last)] > last:
            first, last = last, first
        expected = {
            n for n, taken in DATED.items() if first <= taken and taken[: len(last)] <= last
        }
        assert found(taken=(first or None, last or None)) == expected


@pytest.mark.parametrize(
    ("taken", "expected"),
    [
        (("2019-06", "2019-09"), {"june.jpg", "noon.jpg", "trip/september.jpg"}),
        (["2019-10", 2019], {"trip/october.jpg", "trip/eve.jpg"}),
        ("2019-6", {"june.jpg", "noon.jpg"}),
        (1968, {"old/june.jpg"}),
        ("2019:06:01 12:30", {"noon.jpg"}),
        ("2019-06-01T12:30:15.5+09:00", {"noon.jpg"}),
        (date(2019, 6, 1), {"june.jpg", "noon.jpg"}),
        (datetime(2019, 6, 1), {"june.jpg"}),
        ((datetime(2019, 6, 1, 12, tzinfo=UTC), date(2019, 6, 1)), {"noon.jpg"}),
        (np.datetime64("2020-02"), {"old/leap.jpg"}),
        (("2020", "9999"), {"old/leap.jpg"}),
        ((None, None), set(DATED)),
        ("2018", set()),
    ],
)
def test_the_forms_of_a_date(found, taken, expected):
    assert found(taken=taken) == expected


@pytest.mark.parametrize(
    ("taken", "message"),
    [
        *((text, "is written as") for text in ("", "June 2019", "01/06/2019", "20190601", "19")),
        *((value, "is written as") for value in (2019.0, True, np.datetime64("NaT"), {"2019"})),
        *((text, "no such date") for text in ("2019-13", "2019-02-29", "2019-06-01 25:00")),
        (("2019-09", "2019-06"), "backwards"),
        (("2019",), "first and the last"),
        (("2018", "2019", "2020"), "first and the last"),
    ],
)
def test_a_bad_date_is_refused(found, taken, message):
    with pytest.raises(brgpu.BrgpuError, match=message):
        found(taken=taken)


def test_a_phones_photo_goes_by_its_own_clock(data, tmp_path):
    pytest.importorskip("pillow_heif")
    (tmp_path / "album").mkdir()
    shutil.copy(data / "formats/assorted/IMG_5195.HEIC", tmp_path / "album")
    assert index_of(tmp_path / "album").search(torch.ones(12), taken="2021-04-11 15:47")


def test_a_collection_without_dates_says_so(tmp_path, caplog):
    save(Image.fromarray(noise(0)), tmp_path / "album/a.jpg")
    assert index_of(tmp_path / "album").search(torch.ones(12), taken="2019") == []
    assert "says when it was taken" in caplog.text
    with pytest.raises(brgpu.BrgpuError, match="no dates"):
        brgpu.Index.from_vectors(torch.eye(2), tmp_path / "bare").search([1.0, 0], taken="2019")


def test_an_earlier_format_has_dates_once_it_is_indexed_again(tmp_path, caplog):
    folder = tmp_path / "album"
    index = brgpu.Index.open(earlier_index(folder))
    weights = torch.ones(index.info()["dimensions"])
    with pytest.raises(brgpu.BrgpuError, match=r"stored no dates\. Run `brgpu index`"):
        index.search(weights, taken="2019")
    save(Image.fromarray(noise(0)), tmp_path / "new/new.jpg", "2019:06:01 12:00:00")
    index.add(tmp_path / "new")
    assert names(index.search(weights, taken="2019")) == ["new.jpg"]
    assert "stored no dates" in caplog.text
    save(Image.open(folder / "coffee.png").copy(), folder / "coffee.png", "2019:07:01 12:00:00")
    assert index.add(folder).encoded == 0
    caplog.clear()
    assert sorted(names(index.search(weights, taken="2019"))) == ["coffee.png", "new.jpg"]
    assert not caplog.text


class Column:
    """What matters of a pandas Series, which is no dependency."""

    def __init__(self, values, shape=None):
        self.values = list(values)
        self.shape = shape or (len(self.values),)

    def __iter__(self):
        return iter(self.values)


@pytest.mark.parametrize("seed", range(5))
def test_any_list_of_paths_in_any_spelling(found, folder, monkeypatch, seed, caplog):
    monkeypatch.chdir(folder / "trip")
    chance = random.Random(seed)
    chosen = chance.choices([*DATES, "clip.mp4"], k=6)
    spellings = ["../{}", "./..//{}", f"{folder}/{{}}", f"{folder}/old/../{{}}"]
    paths = [chance.choice(spellings).format(name) for name in chosen]
    for given in (paths, map(Path, paths), np.array(paths), np.array(paths, "S"), Column(paths)):
        assert found(within=given) == set(chosen)
    assert not caplog.text


def test_a_path_means_its_file_and_mixes_with_hits_ids_and_filters(album, found, folder):
    hits = {Path(hit.path).name: hit for hit in album.items()}
    assert found(within=folder / "may.jpg") == found(within=str(folder / "may.jpg")) == {"may.jpg"}
    mixed = [folder / "may.jpg", hits["noon.jpg"], hits["eve.jpg"].id]
    assert found(within=mixed) == {"may.jpg", "noon.jpg", "trip/eve.jpg"}
    assert found(within=mixed, taken=("2019-06", None), folder="trip") == {"trip/eve.jpg"}
    frames = [hit.id for hit in album.items() if hit.time is not None]
    assert len(frames) > 1
    assert album.snapshot().filters.rows(within=folder / "clip.mp4").tolist() == frames


def test_relative_paths_are_endings_only_if_none_leads_from_here(found, folder, monkeypatch):
    assert found(within=["june.jpg", "trip/eve.jpg", "ay.jpg"]) == {
        "june.jpg",
        "old/june.jpg",
        "trip/eve.jpg",
    }
    monkeypatch.chdir(folder)
    assert found(within=["june.jpg", "eve.jpg"]) == {"june.jpg"}


def test_a_link_to_a_folder_is_followed(found, folder, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    assert found(within=tmp_path / "link/may.jpg") == {"may.jpg"}


def test_paths_that_the_index_lacks_are_counted(found, folder, caplog):
    paths = [folder / name for name in ("deleted.jpg", "may.jpg", "never.jpg", "a\0/b.jpg")]
    assert found(within=paths) == {"may.jpg"}
    assert "lacks 3 of the 4 paths" in caplog.text and "deleted.jpg" in caplog.text


def test_a_table_that_matches_nothing_names_the_cause(found, folder):
    for within, message in [
        (["/mnt/other/may.jpg", "/mnt/other/noon.jpg"], "none of the 2 .* another folder: .*/may"),
        ("may", "does not hold may. Its own paths are like /"),
        ("", "does not hold"),
        (folder / "deleted.jpg", "does not hold"),
        (folder / "trip", "give folders as folder="),
        (["may.jpg", float("nan")], "not nan"),
        (np.array([True, False]), "not True"),
        (Column(["path", "label"], (9, 2)), "one column"),
    ]:
        with pytest.raises(brgpu.BrgpuError, match=message):
            found(within=within)


def test_vectors_go_by_their_names(tmp_path):
    index = brgpu.Index.from_vectors(torch.eye(4), tmp_path / "a", names=["x", "./y", "x", 0])
    assert index.search(torch.ones(4), within=["x", "./y"]).ids.tolist() == [0, 1, 2]
    assert index.search(torch.ones(4), within="0").ids.tolist() == [3]
    assert index.search(torch.ones(4), within=0).ids.tolist() == [0]
    with pytest.raises(brgpu.BrgpuError, match="no named vector"):
        brgpu.Index.from_vectors(torch.eye(4), tmp_path / "b").search(torch.ones(4), within="x")
