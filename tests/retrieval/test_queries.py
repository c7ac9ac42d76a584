"""The right result for each kind of query."""

import csv
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import brgpu
from brgpu.app.cli import main
from brgpu.encoding.phow import BagOfWords
from brgpu.retrieval.learn import learning


@pytest.fixture
def blobs(tmp_path):
    """Eight overlapping groups of 100 vectors; item i is of group i % 8."""
    return brgpu.Index.from_vectors(
        0.45 * torch.randn(8, 64).repeat(100, 1) + torch.randn(800, 64), tmp_path / "blobs"
    )


def precision(index, concept):
    return np.mean([hit.id % 8 == 0 for hit in index.search(concept, 100)])


def test_one_example_of_any_kind_finds_itself(index, scenes):
    path = scenes.images[7]
    hit = index.search(index.learn(positives=path), 1)[0]
    image = Image.open(path)
    for example in (
        Path(path),
        image,
        np.array(image),
        hit,
        hit.id,
        torch.tensor([hit.id]),
        index.vectors(hit),
        brgpu.Crop(path, (2, 2, 400, 300)),
    ):
        assert index.search(index.learn(positives=example), 1)[0].path == path


def test_examples_from_elsewhere_find_their_class(index, unseen):
    cats, others = (
        [
            i
            for i, names in zip(unseen.images, unseen.labels, strict=True)
            if ("cat" in names) == flag
        ]
        for flag in (True, False)
    )
    for solver in ("dual", "sgd"):
        hits = index.search(index.learn(positives=cats, negatives=others, solver=solver), 5)
        assert sum("cat" in Path(hit).name for hit in hits) >= 4


def test_an_example_file_is_encoded_once(index, scenes, unseen, tmp_path, monkeypatch):
    Image.open(unseen.images[0]).rotate(9).save(tmp_path / "new.jpg")
    encode, count = BagOfWords.encode, []
    monkeypatch.setattr(
        BagOfWords, "encode", lambda self, x: count.append(len(x)) or encode(self, x)
    )
    for _ in range(2):
        brgpu.Index.open(index.path).learn(positives=[tmp_path, scenes.images[0]])
    assert count == [1]


def test_k_ties_and_paging(tmp_path):
    index = brgpu.Index.from_vectors(torch.arange(30.0)[:, None] % 3, tmp_path)
    expected = sorted(range(30), key=lambda i: -(i % 3))
    assert [hit.id for hit in index.search([1.0], 1000)] == expected
    pages = index.search([1.0], 7)
    while page := index.search([1.0], 7, after=pages[-1]):
        pages += page
    assert [hit.id for hit in pages] == expected


@pytest.mark.parametrize(
    "rows", [torch.ones(1, 4), torch.zeros(3, 4), torch.eye(2, 4)], ids=["one", "alike", "two"]
)
def test_the_smallest_collections(rows, tmp_path):
    index = brgpu.Index.from_vectors(rows, tmp_path)
    hits = index.search(index.learn(positives=0))
    assert hits[0].id == 0
    assert np.isfinite([hit.score for hit in hits]).all()


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"text": "cat"}, "cannot read words.*--like.*--web"),
        ({"text": "  "}, "empty"),
        ({"text": "typo.jpg"}, "no text to search for"),
        ({"text": "./cat.jgp"}, "no text to search for"),
        ({"positives": "typo.jpg"}, "no file or folder typo.jpg"),
        ({"positives": [40]}, "no item 40"),
        ({"positives": [-1]}, "no item -1"),
        ({"negatives": [0]}, "nothing to look for"),
        ({"positives": torch.ones(5)}, "300-D"),
    ],
)
def test_bad_queries_are_named(index, query, message):
    with pytest.raises(brgpu.BrgpuError, match=message):
        index.learn(**query)


def test_a_positive_is_left_out_of_the_pool(blobs, tmp_path, monkeypatch):
    pool, costs, fit = (
        brgpu.Index.from_vectors(blobs.vectors(range(50)), tmp_path / "pool"),
        [],
        learning.Pool.fit,
    )
    monkeypatch.setattr(
        learning.Pool,
        "fit",
        lambda self, x, margins, prior: costs.append(margins.cost) or fit(self, x, margins, prior),
    )
    blobs.learn(positives=[8, 16, 400], pool=pool)
    assert (costs[0][3:] == 0).nonzero().flatten().tolist() == [8, 16]


def test_the_last_mark_wins(blobs):
    good = blobs.refine(blobs.learn(positives=[0, 8]), right=[16])
    bad = blobs.refine(good, wrong=[16])
    again = blobs.refine(bad, right=[16])
    assert [(len(c.positives), len(c.negatives)) for c in (good, bad, again)] == [
        (3, 0),
        (2, 1),
        (3, 0),
    ]
    assert blobs.vectors(16) @ bad.weights + bad.bias < 0 < blobs.search(good, within=[16])[0].score
    assert [len(blobs.search(c, within=[16])) for c in (good, bad, again)] == [1, 0, 1]
    torch.testing.assert_close(again.weights, good.weights)


def test_feedback_on_suggested_items_helps(blobs):
    concept, seen = blobs.learn(positives=0), {0}
    before = precision(blobs, concept)
    for _ in range(4):
        ids = {hit.id for hit in blobs.suggest(concept, 10)}
        assert len(ids - seen) == 10
        seen |= ids
        concept = blobs.refine(concept, [i for i in ids if i % 8 == 0], [i for i in ids if i % 8])
    assert precision(blobs, concept) > max(0.75, before + 0.1)


def test_a_saved_concept_works_and_refines_on_another_index(index, build, tmp_path):
    index.learn(positives=[2], negatives=[3]).save(tmp_path / "c")
    other, concept = build(), brgpu.Concept.load(tmp_path / "c")
    assert Path(other.search(concept)[0]).name == "c.jpg"
    assert len(other.refine(concept, right=[3]).negatives) == 0


def test_senses_part_two_meanings(tmp_path):
    x = torch.randn(900, 32) + 3 * torch.randn(9, 32).repeat(100, 1)
    index = brgpu.Index.from_vectors(x, tmp_path)
    senses = index.senses(index.learn(positives=[*range(0, 180, 9), *range(1, 109, 9)]))
    assert [{hit.id % 9 for hit in sense.hits} for sense in senses] == [{0}, {1}]
    assert len(index.senses(index.learn(positives=range(0, 540, 9)))) == 1


def test_filters_and_folding(build, photos):
    (photos / "trip/day 1").mkdir(parents=True)
    (photos / "trip2").mkdir()
    for colour, name in (("red", "trip/day 1/red.png"), ("navy", "trip2/blue.png")):
        picture = Image.open(photos / "e.jpg").convert("L").convert("RGB")
        picture.paste(colour, (120, 90, 280, 210))
        picture.save(photos / name)
    Image.open(photos / "a.jpg").save(photos / "a2.jpg", quality=80)
    index = build()
    concept = index.learn(positives=photos / "a.jpg")

    def found(**options):
        return [Path(hit).name for hit in index.search(concept, **options)]

    assert (
        found(folder=photos / "trip")
        == found(folder="trip")
        == found(folder="day 1")
        == ["red.png"]
    )
    assert found(folder=["trip", "trip2"], colour="Blue") == ["blue.png"]
    assert found(folder=["trip", "trip2"], colour="red") == ["red.png"]
    assert set(found(k=2)) == {"a.jpg", "a2.jpg"}
    assert len({"a.jpg", "a2.jpg"} & set(found(fold=True))) == 1
    for bad in ({"folder": "rip"}, {"colour": "mauve"}, {"media": "sound"}, {"k": 0}):
        with pytest.raises(brgpu.BrgpuError):
            found(**bad)


def test_an_instance_is_verified_by_geometry(index, scenes):
    row = next(i for i, names in enumerate(scenes.labels) if names == ["astronaut"])
    query = Image.open(scenes.images[row]).rotate(25, Image.Resampling.BICUBIC).resize((520, 390))
    others = [i for i, names in enumerate(scenes.labels) if names == ["cup"]][:3]
    hits = index.find_instance(query, within=[row, *others])
    assert hits[0].id == row
    assert hits[0].inliers > 3 * max(10, hits[1].inliers)


def test_exports_keep_awkward_names_and_replace_nothing(build, photos, tmp_path):
    (photos / "sub").mkdir()
    for name in ('a, "b"\n#%[1].jpg', os.fsdecode(b"caf\xe9.jpg"), "sub/a.jpg", "=1+1.jpg"):
        shutil.copy(photos / "b.jpg", photos / name)
    hits = build().search(torch.ones(300))
    for name in ("hits.csv", "hits.json", "sheet.png", "copies"):
        hits.export(tmp_path / name)
        with pytest.raises(brgpu.BrgpuError, match="exists"):
            hits.export(tmp_path / name)
        hits.export(tmp_path / name, force=True)
    with open(
        tmp_path / "hits.csv", newline="", encoding="utf-8", errors="surrogateescape"
    ) as file:
        tables = list(csv.DictReader(file)), json.loads((tmp_path / "hits.json").read_text())
    for table in tables:
        assert [(row["path"], float(row["score"])) for row in table] == [
            (hit.path, hit.score) for hit in hits
        ]
    assert [p.read_bytes() for p in sorted((tmp_path / "copies").glob("0*"))] == [
        Path(hit).read_bytes() for hit in hits
    ]
    with pytest.raises(brgpu.BrgpuError, match="holds other files"):
        hits.export(photos, force=True)


def test_a_name_stays_text_in_a_spreadsheet(tmp_path):
    index = brgpu.Index.from_vectors(
        -torch.arange(4.0)[:, None], tmp_path / "i", names=["=a", "+b", "-c", "@d"]
    )
    index.search([1.0]).export(tmp_path / "hits.csv")
    assert [
        line.split(",")[0] for line in (tmp_path / "hits.csv").read_text().splitlines()[1:]
    ] == ["'=a", "'+b", "'-c", "'@d"]


def test_vectors_come_in_the_order_given(index, unseen):
    examples = [unseen.images[0], 3, torch.ones(300), unseen.images[1], 1]
    assert torch.equal(index.vectors(examples), torch.cat([index.vectors([e]) for e in examples]))


def test_what_is_marked_wrong_is_left_out_everywhere(build, photos, tmp_path, capsys):
    shutil.copy(photos / "b.jpg", photos / "b-copy.jpg")
    index, saved = build(), tmp_path / "concept"
    hits = {Path(hit).name: hit for hit in index.items()}
    concept = index.learn(positives=hits["a.jpg"], negatives=photos / "c.jpg")
    index.refine(concept, wrong=hits["b.jpg"]).save(saved)
    left = ["a.jpg", "d.jpg", "e.jpg", "f.jpg"]
    for other in (index, build(out=tmp_path / "other")):
        assert sorted(Path(hit).name for hit in other.search(brgpu.Concept.load(saved))) == left
    with pytest.raises(SystemExit, match="0"):
        main(["search", str(index.path), "--concept", str(saved), "--json"])
    assert sorted(Path(row["path"]).name for row in json.loads(capsys.readouterr().out)) == left
    restored = index.refine(brgpu.Concept.load(saved), right=photos / "b.jpg")
    assert len(index.search(restored)) == 6


def test_folding_leaves_out_copies_and_only_copies(build, scenes, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    for i, path in enumerate(scenes.images):
        Image.open(path).save(folder / f"{i}.jpg")
    for i in range(0, 12, 3):
        image = Image.open(scenes.images[i])
        image.reduce(2).save(folder / f"{i}.half.jpg")
        image.save(folder / f"{i}.rough.webp", quality=40)
        shutil.copy(folder / f"{i}.jpg", folder / f"{i}.same.jpg")
    for number in (40, 41):  # a burst, of which the second shot is a little brighter
        (exif := Image.Exif()).get_ifd(0x8769)[0x9003] = f"2020:01:01 10:00:{number}"
        image.rotate(90).point(lambda v, n=number: v + n - 40).save(
            folder / f"{number}.jpg", exif=exif
        )
    hits = build(folder).search(torch.ones(300), 999, fold=True)
    assert sorted(int(Path(hit).name.split(".")[0]) for hit in hits) == list(range(42))
    index = build(folder)
    wrong = next(hit for hit in index.items() if hit.path.endswith("/3.jpg"))
    hits = index.search(index.refine(index.learn(positives=0), wrong=wrong), 999, fold=np.True_)
    assert {*range(42)} - {int(Path(hit).name.split(".")[0]) for hit in hits} == {3}


def test_a_picture_is_a_query(index, scenes):
    path = scenes.images[7]
    hit = index.search(Path(path), 1)[0]
    for query in (hit, [hit], Image.open(path), np.array(Image.open(path)), [Path(path)]):
        assert index.search(query, 1)[0].path == path


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda index, w: index.search(w, None), "k must be a whole number"),
        (lambda index, w: index.search(w, 2.5), "k must be a whole number"),
        (lambda index, w: index.search(w, after="2000"), "last hit of the page before"),
        (lambda index, w: index.search(w, fold="yes"), "fold= takes"),
        (lambda index, w: index.search(w, folder=3), "folder= takes"),
        (lambda index, w: index.search(w, colour=3), "Unknown colour"),
        (lambda index, w: index.search(w, within=[2.5]), "hits or ids"),
        (lambda index, w: index.search(w.to_sparse()), "sparse"),
        (lambda index, w: index.search(None), "A query"),
        (lambda index, w: index.search(w[None]), r"shape \(300,\)"),
        (lambda index, w: index.learn(positives=w[None].to_sparse()), "sparse"),
        (lambda index, w: index.refine("cat", right=0), "Only a concept"),
        (lambda index, w: index.suggest(w), "A query"),
        (lambda index, w: brgpu.Index.open(None), "must be a path"),
        (lambda index, w: index.learn(positives=0, pool=3), "must be a path"),
        (lambda index, w: index.search(w).export(None), "must be a path"),
        (lambda index, w: index.sample("ten"), "whole number"),
        (lambda index, w: index.find(["photos/a.jpg"]), "no Hit.key"),
        (lambda index, w: index.find([Path("photos")]), "no Hit.key"),
        (lambda index, w: brgpu.Index.build(3, index.path), "Give the paths"),
        (lambda index, w: brgpu.Index.from_vectors(w[None].to_sparse(), "unused"), "sparse"),
    ],
)
def test_misuse_is_one_line_that_names_the_cause(index, misuse, message):
    with pytest.raises(brgpu.BrgpuError, match=message):
        misuse(index, torch.ones(300))


def test_too_many_examples_are_refused_before_any_is_read(index):
    for examples in (torch.ones(1, 300).expand(10**9, -1), [Image.Image()] * 80_000):
        with pytest.raises(brgpu.BrgpuError, match="over the limit"):
            index.learn(positives=examples)


def test_a_concept_remembers_its_pool(blobs, tmp_path):
    pool = brgpu.Index.from_vectors(blobs.vectors(range(1, 400, 2)), tmp_path / "pool")
    blobs.learn(positives=[0, 8], pool=pool).save(tmp_path / "concept")
    concept = brgpu.Concept.load(tmp_path / "concept")
    expected = blobs.learn(positives=[0, 8, 16], pool=pool).weights
    torch.testing.assert_close(blobs.refine(concept, right=16).weights, expected)
    shutil.rmtree(pool.path)
    with pytest.raises(brgpu.BrgpuError, match=r"against the pool .*, which is gone"):
        blobs.refine(concept, right=16)
    without = blobs.refine(concept, right=16, pool=blobs)
    torch.testing.assert_close(without.weights, blobs.learn(positives=[0, 8, 16]).weights)


def test_an_index_and_its_hits_can_be_pickled(index):
    hits = index.search(torch.ones(300), 3)
    copied_index, copied_hits = pickle.loads(pickle.dumps((index, hits)))
    assert copied_index.search(torch.ones(300), within=copied_hits) == hits


def test_hits_behave_as_a_collection(blobs):
    hits = blobs.search(torch.ones(64), 10)
    plain = list(hits)
    even = [hit for hit in plain if hit.id % 2 == 0]
    for key, expected in [
        (slice(None, None, -3), plain[::-3]),
        ([7, -1, 7], [plain[7], plain[9], plain[7]]),
        (hits.ids % 2 == 0, even),
        ((hits.ids % 2 == 0).numpy(), even),
        (hits.scores.argsort(), plain[::-1]),
    ]:
        assert isinstance(hits[key], brgpu.Hits) and hits[key] == expected
    assert hits[np.int64(2)] == hits[torch.tensor(2)] == plain[2]
    assert isinstance(hits[:4] + hits[4:], brgpu.Hits) and hits[:4] + hits[4:] == hits != hits[1:]
    with pytest.raises(IndexError, match="3 flags"):
        hits[[True, False, True]]
