"""Probabilities, matches, counts, tags and `without`, on vectors whose classes are known."""

import csv
import json
import pickle

import pytest
import torch
import torch.nn.functional as F

import brgpu
from brgpu.app.cli import main
from brgpu.retrieval.search import folding
from tests.helpers import write_fixed_camera

COUNT = 3000


def planted(count, shares=(0.1, 0.2)):
    """Vectors, and which of two independent things each shows."""
    generator = torch.Generator().manual_seed(0)
    shows = torch.rand(count, 2, generator=generator) < torch.tensor(shares)
    things = F.normalize(torch.randn(2, 96, generator=generator), dim=1)
    return F.normalize(
        torch.randn(count, 96, generator=generator) + 5 * (shows * 1.0) @ things
    ), shows


@pytest.fixture(scope="module")
def shows():
    return planted(COUNT)[1]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    names = [f"={i}" for i in range(COUNT)]
    return brgpu.Index.from_vectors(
        planted(COUNT)[0], tmp_path_factory.mktemp("x"), names=names
    ).path


@pytest.fixture
def index(path, device):
    return brgpu.Index.open(path, device=device)


def learned(index, shows, thing=0, **options):
    alone = (shows[:, thing] & ~shows[:, 1 - thing]).nonzero()[:8, 0]
    return index.learn(positives=alone.tolist(), **options)


def with_marks(index, concept, truth, rounds=3):
    for _ in range(rounds):
        hits = index.suggest(concept, 10, purpose="count")
        concept = index.refine(concept, hits[truth[hits.ids]], hits[~truth[hits.ids]])
    return concept


@pytest.mark.parametrize("least", [0, 0.2, 0.5, 0.9, 1])
def test_matches_are_the_likely_part_of_a_full_search(index, shows, least):
    concept = index.refine(learned(index, shows), right=int((~shows[:, 0]).nonzero()[0]), wrong=9)
    everything = index.search(concept, COUNT)
    chances = everything.probabilities
    assert int((chances == 1).sum()) == 9 and (chances[chances < 1].diff() <= 0).all()
    assert index.matches(concept, least) == everything[chances >= least]
    some = range(0, COUNT, 3)
    expected = [hit for hit in everything[chances >= least] if hit.id in some]
    found = index.matches(concept, least, within=some)
    assert found.ids.tolist() == [hit.id for hit in expected]
    assert found.probabilities.tolist() == pytest.approx([hit.probability for hit in expected])


def test_marks_narrow_the_count_round_the_truth(index, shows):
    concept = learned(index, shows)
    marked = with_marks(index, concept, shows[:, 0])
    before, after = index.count(concept), index.count(marked)
    assert marked.count == 38  # nothing was suggested twice
    assert after.low <= shows[:, 0].sum() <= after.high
    assert after.high / after.low < before.high / before.low
    total = index.search(marked, COUNT).probabilities.sum()
    assert after.estimate == pytest.approx(float(total), abs=2)
    found = shows[index.matches(marked).ids, 0]
    assert 2 * found.sum() / (len(found) + shows[:, 0].sum()) > 0.85


def test_a_count_is_exact_once_all_is_marked(index, shows):
    some = torch.arange(1000, 1060)
    right = shows[some, 0]
    concept = index.refine(learned(index, shows), some[right].tolist(), some[~right].tolist())
    assert index.count(concept, within=some) == brgpu.Count(*[int(right.sum())] * 3)
    assert index.count(concept, within=[]) == brgpu.Count(0, 0, 0)
    assert index.suggest(concept, purpose="count", within=some) == []


def test_marking_only_the_wrong_hits_keeps_the_count(index, shows):
    concept = learned(index, shows)
    hits = index.search(concept, 330)
    marked = index.refine(concept, wrong=hits[~shows[hits.ids, 0]][:20])
    assert index.count(marked).estimate > 0.7 * index.count(concept).estimate


def test_the_cascade_gives_the_probabilities_of_a_full_scan(tmp_path):
    vectors, shows = planted(60_000, (0.02, 0.2))
    index = brgpu.Index.from_vectors(vectors, tmp_path)
    concept = learned(index, shows)
    scanned = index.count(concept)
    index.compress()
    assert index.info()["cascade"]
    assert index.count(concept).estimate == pytest.approx(scanned.estimate, rel=0.1)
    assert len(index.matches(concept, 0.3)) > 500


def test_without_lowers_pictures_of_both(index, shows, tmp_path):
    unwanted = learned(index, shows, 1)
    concept = learned(index, shows, without=unwanted)
    plain, without = (index.search(c, 150).ids for c in (learned(index, shows), concept))
    assert shows[plain, 1].sum() > 2 * shows[without, 1].sum()
    assert shows[without, 0].float().mean() > 0.95
    assert index.count(concept).estimate < index.count(learned(index, shows)).estimate

    concept = with_marks(index, concept, shows[:, 0] & ~shows[:, 1], rounds=1)
    concept.save(tmp_path / "saved")
    for copy in (brgpu.Concept.load(tmp_path / "saved"), pickle.loads(pickle.dumps(concept))):
        assert index.search(copy).records() == index.search(concept).records()


def test_tags_are_the_probabilities_of_searches(index, shows, tmp_path):
    concepts = {"a": index.refine(learned(index, shows), wrong=7), "=b": learned(index, shows, 1)}
    tags = index.tag(concepts)
    for name, concept in concepts.items():
        hits = index.search(concept, COUNT)
        torch.testing.assert_close(tags[name][hits.ids], hits.probabilities.float())
    assert tags["a"][7] == 0
    table = tags.to_pandas()
    assert list(table) == ["path", "time", "id", "a", "=b"] and table.path[5] == "=5"
    assert index.tag(concepts, within=["=4", "=2"]).records() == tags.records()[2:5:2]
    tags.export(tmp_path / "tags.csv")
    header, first, *_ = csv.reader((tmp_path / "tags.csv").read_text().splitlines())
    assert header[-1] == "'=b" and first[:3] == ["'=0", "", "0"]
    with pytest.raises(brgpu.BrgpuError, match="exists"):
        tags.export(tmp_path / "tags.csv")


def test_an_example_is_certain_however_it_was_given_and_stays_an_example(index):
    concept = index.learn(positives=index.vectors([3, 4]))
    assert sorted(index.matches(concept, 1).ids.tolist()) == [3, 4]
    assert index.tag({"a": concept})["a"][3:5].tolist() == [1, 1]
    assert index.count(index.refine(concept, right=3)) == index.count(concept)


def test_the_hits_that_a_meaning_is_made_of_are_not_certain(index, shows):
    meanings = index.senses(learned(index, shows), 2)
    assert all(meaning.hits.probabilities.max() < 1 for meaning in meanings)


def test_many_suggestions_are_distinct(index, shows):
    assert len(set(index.suggest(learned(index, shows), 600, purpose="count").ids.tolist())) == 600


def test_many_matches_are_folded_as_few_are(tmp_path, monkeypatch):
    vectors, _ = planted(300)
    index = brgpu.Index.from_vectors(torch.cat([vectors, 1.01 * vectors[:100]]), tmp_path)
    concept = index.refine(index.learn(positives=200), wrong=5)
    few = index.matches(concept, 0, fold=True)
    monkeypatch.setattr(folding, "MANY", 1)
    assert len(few) == 299 and index.matches(concept, 0, fold=True) == few


def test_hits_go_to_pandas(index, shows):
    hits = index.search(learned(index, shows), 3)
    assert hits.to_pandas().probability.tolist() == hits.probabilities.tolist()
    assert list(brgpu.Hits().to_pandas()["path"]) == []


@pytest.mark.parametrize("count", [1, 2, 5])
def test_tiny_collections(tmp_path, count):
    index = brgpu.Index.from_vectors(planted(count)[0], tmp_path)
    concept = index.learn(positives=0)
    found = index.count(concept)
    assert 1 <= found.low <= found.estimate <= found.high <= count
    assert index.matches(concept)[0].id == 0


def test_a_visit_to_a_camera_counts_once(scenes, encoder, tmp_path):
    write_fixed_camera(tmp_path / "camera.mp4", [(10, 16), (30, 34), (50, 58)], 64)
    index = brgpu.Index.build(
        [*scenes.images[:6], tmp_path / "camera.mp4"], tmp_path / "x", encoder=encoder
    )
    concept = index.learn(positives=[hit for hit in index.items() if 11 < (hit.time or 0) < 15])
    visits = index.search(concept, 3, media="video")
    concept = index.refine(concept, right=visits)
    assert (
        index.count(concept, media="video").estimate
        == 3
        == len(index.matches(concept, media="video"))
    )
    inside = [hit for hit in index.items() if 11 < (hit.time or 0) < 15]
    assert [index.count(concept, within=frame).estimate for frame in inside] == [1] * len(inside)
    tags = index.tag({"visitor": concept}, media="video")
    settled = [any(v.span[0] <= time < v.span[1] for v in visits) for time in tags.times]
    assert (tags["visitor"] == 1).tolist() == settled


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index, c: index.matches(c, 50), "from 0 to 1"),
        (lambda index, c: index.matches(c, float("nan")), "from 0 to 1"),
        (lambda index, c: index.matches(c.weights), "A query here is a concept"),
        (lambda index, c: index.count(c, objects=True), "no option objects="),
        (lambda index, c: index.suggest(c, purpose="counting"), "Unknown purpose"),
        (lambda index, c: index.tag([]), "one or more"),
        (lambda index, c: index.tag([c]), "needs a name"),
        (lambda index, c: index.tag({"path": c}), "Two columns"),
        (lambda index, c: index.learn(positives=0, example_weight=0.5), "both words and examples"),
        (lambda index, c: index.learn(positives=0, without="a.jpg"), "as a Path"),
    ],
)
def test_misuse(path, call, message):
    index = brgpu.Index.open(path)
    with pytest.raises(brgpu.BrgpuError, match=message):
        call(index, index.learn(positives=0))


def test_the_commands(path, shows, tmp_path, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    index = brgpu.Index.open(path)
    concept = learned(index, shows)
    concept.save(saved := tmp_path / "thing.concept")
    search = ("search", path, "--concept", saved)
    assert run(*search, "--min-probability", 0.3) == index.matches(concept, 0.3).records()
    assert run(*search, "--count") == vars(index.count(concept))
    assert (
        run(*search, "--count", "--suggest")
        == index.suggest(concept, 20, purpose="count").records()
    )
    (tmp_path / "some.csv").write_bytes("\ufeffpath,note\r\n=4,x\r\n=2,y\r\n".encode())
    table = run("tag", path, "--concept", saved, "--within", tmp_path / "some.csv")
    assert table == index.tag({"thing": concept}, within=[2, 4]).records()
    without = run("search", path, "--right", 5, "--without", saved)
    assert without == index.search(index.learn(positives=5, without=concept), 20).records()
