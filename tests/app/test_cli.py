import json
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import torch
from PIL import Image

from brgpu import devices
from brgpu.app.cli import main
from tests.helpers import python, write_voc


@pytest.fixture
def run(capsys):
    """Returns stdout or, for a failure, stderr."""

    def command(*args, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, args)))
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        if status == 1:
            assert err.splitlines()[-1].startswith("brgpu: ") and not out
        return err if status else json.loads(out) if "--json" in args else out

    return command


@pytest.fixture(scope="module")
def work(scenes, unseen, encoder, detector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    write_voc(folder / "voc", train=scenes, val=unseen)
    encoder.save(folder / "encoder")
    detector.save(folder / "model")
    return folder


def test_help_and_import_load_nothing_heavy():
    script = "import sys, brgpu.app.cli as c\ntry: c.main(['--help'])\n"
    script += "except SystemExit: print(*sys.modules)"
    assert not {"torch", "numpy", "numba", "PIL", "faiss", "matplotlib"} & set(
        python("-c", script).split()
    )


def test_index_search_and_feedback(run, work, scenes, tmp_path):
    folder, index = (
        shutil.copytree(Path(scenes.images[0]).parent, tmp_path / "photos"),
        tmp_path / "index",
    )
    (folder / "bad\n.jpg").touch()
    built = run("index", folder, "--out", index, "--encoder", work / "encoder", "--json")
    assert (built["items"], built["added"], built["skipped"]) == (
        40,
        40,
        [{"path": str(folder / "bad\n.jpg"), "reason": "empty file"}],
    )
    assert (
        run("index", folder, "--out", index).splitlines()[0]
        == f"skipped\t{folder}/bad\\n.jpg\tempty file"
    )
    query = ("search", index, "--like", scenes.images[0], "--unlike", scenes.images[1], "-k", 3)
    hits = run(*query, "--sheet", tmp_path / "s.png", "--save", tmp_path / "c", "--json")
    assert (len(hits), Path(hits[0]["path"]).name, hits[0]["time"]) == (
        3,
        Path(scenes.images[0]).name,
        None,
    )
    assert Image.open(tmp_path / "s.png").width > 600
    assert "s.png exists" in run(*query, "--sheet", tmp_path / "s.png", status=1)
    again = run(
        "search",
        index,
        "--concept",
        tmp_path / "c",
        "--wrong",
        hits[1]["id"],
        "--save",
        tmp_path / "c",
        "-k",
        3,
        "--json",
    )
    assert all(hit["score"] < -0.99 for hit in again if hit["id"] == hits[1]["id"])
    assert again[0]["id"] == hits[0]["id"]
    assert run(*query, "--senses").startswith("sense 1\t")
    assert len(run(*query, "--suggest", "--exact", "--fold").splitlines()) == 3
    assert run("info", index, "--json")["items"] == 40


def test_train_detect_and_evaluate(run, work, unseen, tmp_path):
    model, drawn = tmp_path / "model", tmp_path / "drawn"
    assert "cat" in run(
        "train",
        work / "voc",
        "--out",
        model,
        "--classes",
        "cat, cup",
        "--set",
        "words=64",
        "--set",
        "rounds=3",
    )
    result = run("evaluate", model, work / "voc", "--split", "val", "--metric", "voc10", "--json")
    assert (result["metric"], list(result["ap"])) == ("voc10", ["cat", "cup"])
    assert result["map"] > 0.5 and result["calls_per_image"] > 0
    paths = [unseen.images[0], shutil.copy(unseen.images[0], tmp_path)]
    found = run("detect", work / "model", *paths, "--all", "--draw", drawn, "--json")
    assert [row["path"] for row in found] == paths
    assert found[0]["labels"][0] == unseen.labels[0][0] and len(found[0]["boxes"][0]) == 4
    assert len(list(drawn.iterdir())) == 2
    before = Path(paths[1]).read_bytes()
    assert "did not draw it" in run(
        "detect", work / "model", paths[1], "--draw", tmp_path, "--force", status=1
    )
    assert Path(paths[1]).read_bytes() == before
    assert run("info", model, "--json")["classes"] == ["cat", "cup"]


def test_each_failure_is_one_line_that_names_its_cause(run, work, tmp_path):
    (tmp_path / "broken.jpg").write_text("x")
    (tmp_path / "damaged").write_bytes((work / "model").read_bytes()[:-9])
    for args, cause in (
        (("index", tmp_path / "gone", "--out", tmp_path / "i"), "gone"),
        (("index", tmp_path, "--out", tmp_path / "i", "--encoder", "bow"), "broken.jpg"),
        (("index", tmp_path, "--out", tmp_path / "i", "--encoder", "sift"), "Unknown encoder"),
        (("search", tmp_path, "--like", "a.jpg"), "no brgpu index"),
        (("detect", work / "model", tmp_path / "broken.jpg"), "broken.jpg"),
        (("detect", tmp_path / "damaged", tmp_path), "damaged"),
        (
            (
                "train",
                work / "voc",
                "--split",
                "train",
                "--out",
                tmp_path / "m",
                "--classes",
                "dog",
            ),
            "Unknown class 'dog'",
        ),
        (
            ("train", work / "voc", "--out", tmp_path / "broken.jpg", "--force"),
            "not a brgpu detector",
        ),
        (("evaluate", work / "model", work / "voc", "--split", "test"), "no split 'test'"),
    ):
        (line,) = run(*args, status=1).splitlines()
        assert cause in line
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken.jpg", "damaged"]


def test_a_missing_package_is_named(run, work, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert run("serve", work, status=1).endswith("pip install uvicorn\n")


def test_a_broken_driver_leaves_the_cpu_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: warnings.warn("old driver\nmore", stacklevel=1)
    )
    assert devices._usual.__wrapped__() == "cpu"
    assert caplog.messages == ["Using the CPU, because CUDA fails: old driver"]


def test_misuse_is_status_2(run, work):
    for args in (
        ("search", work),
        ("search", work, "x", "-k", 0),
        ("detect", work, work, "--all", "--threshold", 1),
        ("nonsense",),
    ):
        assert "Usage" in run(*args, status=2)


def test_the_demo(run, tmp_path):
    lines = run("demo", "--out", tmp_path).splitlines()
    assert int(lines[1].split(": ")[1].split()[0]) >= 8
    assert float(lines[3].split(": ")[1][:4]) > 0.8
    assert sorted(path.name for path in tmp_path.iterdir()) == ["detect.jpg", "search.jpg"]


def test_the_core_loads_on_a_lean_machine():
    absent = "kornia faiss av fastapi pillow_heif defusedxml platformdirs skimage httpx"
    script = f"import sys, brgpu; sys.modules.update(dict.fromkeys({absent.split()}))\n"
    assert python("-c", script + "print(brgpu.Index, brgpu.DetectorModule, brgpu.Dataset)")
