"""Files that a release wrote. Never regenerate them: add a folder for each new format version."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import brgpu


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parent / "version-1", tmp_path / "copy")


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def test_an_index_of_files_and_a_concept(folder, expected):
    index, concept = (
        brgpu.Index.open(folder / "photos.brgpu"),
        brgpu.Concept.load(folder / "one.concept"),
    )
    hits = index.search(concept)
    assert [[h.id, Path(h).name, h.time] for h in hits] == [row[:3] for row in expected["photos"]]
    assert [h.score for h in hits] == pytest.approx(
        [row[3] for row in expected["photos"]], abs=1e-3
    )
    assert len(index.refine(concept, right=folder / "astronaut.jpg").positives) == 3
    assert index.add(folder / "astronaut.jpg").added == 1


def test_a_compressed_index_of_vectors(folder, expected):
    index = brgpu.Index.open(folder / "vectors.brgpu", device="cpu")
    rows, _ = index.snapshot().cascade.search(torch.arange(6.0), 5, watched=5)
    assert list(map(str, rows.tolist())) == expected["vectors"]
    assert index.info()["cascade"]


def test_a_detector(folder, expected):
    (found,) = brgpu.Detector.load(folder / "astronaut.brdet").detect(
        folder / "astronaut.jpg", threshold=-9
    )
    assert found.boxes[0].tolist() == pytest.approx(expected["box"], abs=3)
