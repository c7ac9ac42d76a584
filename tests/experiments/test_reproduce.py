"""`brgpu reproduce --quick`, on a small VOC folder."""

import json
from pathlib import Path

import pytest

from brgpu.app.cli import main
from brgpu.detection.objects.proposer import WEIGHTS
from brgpu.detection.training.neural.transfer import STARTER
from brgpu.experiments import answers, calibration, trials
from brgpu.retrieval.answers.prior import MODELS
from brgpu.retrieval.store.regions import CODE
from brgpu.storage.bundle import Bundle
from tests.helpers import write_voc


@pytest.fixture(scope="module")
def voc(scenes, unseen, tmp_path_factory):
    return write_voc(
        tmp_path_factory.mktemp("voc"), train=scenes.subset(range(15)), val=unseen.subset(range(12))
    )


@pytest.fixture
def reproduce(voc, tmp_path):
    """Returns each table as {first cell: the other cells}, and the names of the plots."""

    def run(name, *options):
        with pytest.raises(SystemExit) as stop:
            main(
                [
                    "reproduce",
                    name,
                    "--quick",
                    *map(str, ("--voc", voc, "--out", tmp_path, *options)),
                ]
            )
        assert stop.value.code == 0
        tables = {}
        for path in (tmp_path / name).glob("*.md"):
            rows = [
                line[2:-2].split(" | ") for line in path.read_text().splitlines() if line[:1] == "|"
            ]
            tables[path.stem] = {row[0]: row[1:] for row in rows[2:]}
        return tables, sorted(path.stem for path in (tmp_path / name).glob("*.png"))

    return run


def test_branch_and_rank_resumes(reproduce, monkeypatch):
    tables, plots = reproduce("branch-and-rank")
    assert plots == ["figure-14", "figure-15"]
    assert tables["table-2"]["cat"][0] == "9.90"
    assert float(tables["table-2"]["mean"][2]) > 30
    monkeypatch.setattr(trials, "train", lambda *_: pytest.fail("it trained again"))
    assert reproduce("branch-and-rank") == (tables, plots)


def test_branch_and_rank_figures(reproduce):
    tables, plots = reproduce("branch-and-rank-figures", "--classes", "cat")
    assert plots == ["choice-of-c", "figure-10", "figure-11", "figure-12", "figure-13"]
    assert len(tables["figure-12"]) == 4
    search, _, windows = (float(row[1]) for row in tables["sliding-window"].values())
    assert 20 * search < windows


def test_visor(reproduce, scenes, tmp_path):
    others = Path(scenes.images[0]).parent
    (tmp_path / "ignore.json").write_text(
        json.dumps({name: [name] for name in ("astronaut", "cat")})
    )
    tables, plots = reproduce(
        "visor", "--distractors", others, "--pool", others, "--ignore", tmp_path / "ignore.json"
    )
    assert plots == ["figure-2"]
    assert {name: row[0] for name, row in tables["table-1"].items()} == {
        "fisher": "40960",
        "bow": "8000",
        "bow300": "75",
        "picodes": "256",
    }
    assert float(tables["table-1"]["fisher"][1]) > 70
    assert {"table-2", "table-3", "table-4", "cascade"} < tables.keys()


def test_the_neural_ranker_and_its_starter(reproduce, data, tmp_path):
    tables, plots = reproduce("neural")
    assert plots == ["neural-calls"]
    searched, alone = (float(row[2]) for row in tables["neural"].values())
    assert searched >= 4 and alone == 0
    made, shipped = (
        Bundle.load(p, "starter") for p in (tmp_path / "neural" / STARTER.name, STARTER)
    )
    assert (made.settings, made.tensors.keys()) == (shipped.settings, shipped.tensors.keys())


def test_words(reproduce, data):
    tables, plots = reproduce("words")
    assert plots == ["feedback"]
    assert float(tables["queries"]["words alone"][0]) > 90
    assert tables["wrong-marks"]["class name, the best wrong hit"][0] == "2"


@pytest.fixture
def coco(data, unseen, tmp_path):
    """The options that give a small COCO set, for learning and for scoring."""
    unseen.subset(range(8)).export(tmp_path / "coco", "coco")
    return "--coco-dev", tmp_path / "coco", "--coco-test", tmp_path / "coco"


def test_objects(reproduce, coco):
    tables, _ = reproduce("objects", *coco, "--classes", "cat")
    low, normal = (tables["objects-words"][detail] for detail in ("low", "normal"))
    assert low[2] == "" and float(normal[0]) > 90 and float(normal[2]) > 30
    assert len(tables["objects-taught"]) == 4
    assert float(tables["objects-voc"]["words"][0]) > 90


def test_proposer(reproduce, coco, tmp_path):
    tables, _ = reproduce("proposer", *coco)
    assert 0 <= float(tables["proposer"]["all boxes"][0]) <= 100
    for shipped, kind in ((WEIGHTS, "proposer"), (CODE, "region code")):
        made = Bundle.load(tmp_path / "proposer" / shipped.name, kind).tensors
        shapes = {name: value.shape for name, value in Bundle.load(shipped, kind).tensors.items()}
        assert {name: value.shape for name, value in made.items()} == shapes


def test_duplicates(reproduce):
    tables, _ = reproduce("duplicates")
    assert tables["unedited"] == {}
    assert tables["copies"]["half size"][::2] == tables["copies"]["JPEG 30"][::2] == ["100.00", "0"]


def test_calibration_and_answers(reproduce, coco, tmp_path, monkeypatch):
    for module in (answers, calibration):
        monkeypatch.setattr(module, "INDEXES", (("siglip2", "normal"), ("siglip2", "low")))
        monkeypatch.setattr(module, "ABSENT", module.ABSENT[:1])
    monkeypatch.setattr(answers, "NAMES", {"German": answers.NAMES["German"]})
    reproduce("calibration", *coco)
    made = Bundle.load(tmp_path / "calibration" / MODELS.name, "calibration").tensors
    shipped = Bundle.load(MODELS, "calibration").tensors
    assert made and all(value.shape == shipped[name].shape for name, value in made.items())
    tables, _ = reproduce("answers", *coco, "--classes", "cat")
    assert tables["answers-counts"]["COCO"][:3] == ["30", "1.00", "0.00"]  # all were marked
    assert float(tables["answers-languages"]["German"][0]) > 80
