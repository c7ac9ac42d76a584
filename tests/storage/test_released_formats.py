"""Files that a release wrote. Never regenerate them: add a folder for each new format version."""

import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch

import brgpu
from brgpu.encoding.registry import load_encoder
from brgpu.images.load import load_image
from tests.page.helpers import client_for, listed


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
    assert len(concept.negatives) == 1 and expected["photos"].pop()[0] == 2  # it is left out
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


@pytest.fixture
def second(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "version-2", tmp_path / "second")
    return folder, json.loads((folder / "expected.json").read_text())


def test_the_first_format_can_be_pruned(folder):
    (photos := folder / "photos").mkdir()
    for name in "ab":
        shutil.copy(folder / "astronaut.jpg", photos / f"{name}.jpg")
    before = len(brgpu.Index.build(photos, folder / "photos.brgpu"))
    (photos / "a.jpg").unlink()
    index = brgpu.Index.build(photos, folder / "photos.brgpu", prune=True)
    assert (index.report.pruned, index.info()["items"]) == (1, before - 1)


def test_a_pruned_index_and_its_pages_notes(second):
    folder, expected = second
    hits = listed(client_for(brgpu.Index.open(folder / "pruned.brgpu")), "best")
    assert [[h["id"], h["path"], h["mark"], h.get("boxes")] for h in hits] == expected["page"]


def test_a_fisher_encoder(second, folder):
    encoder = load_encoder(second[0] / "fisher.encoder", torch.device("cpu"))
    vector = encoder.encode(load_image(folder / "astronaut.jpg", encoder.fit_size).pixels[None])
    assert vector.view(8, -1).norm(dim=1).tolist() == pytest.approx(second[1]["fisher"], abs=1e-3)
    del encoder.bundle.settings["balanced"]  # as in format version 1
    vector = encoder.encode(load_image(folder / "astronaut.jpg", encoder.fit_size).pixels[None])
    assert vector.view(8, -1).norm(dim=1).tolist() == pytest.approx([8**-0.5] * 8, abs=1e-3)


def test_a_neural_detector(second, folder, data):
    """Most of its weights are zero, so that it packs small.

    That makes its boxes jump with the rounding of a resize, which differs between versions of
    Pillow. So it is given the 200 x 150 photo as it saw it then, at 196 x 140.
    """
    path, expected = folder / "neural.brdet", second[1]
    path.write_bytes(lzma.decompress((second[0] / "neural.brdet.xz").read_bytes()))
    photo = second[0] / "astronaut-as-fitted.png"
    (found,) = brgpu.Detector.load(path).detect(photo, threshold=-9)
    boxes = found.boxes[:3] * torch.tensor([200 / 196, 150 / 140]).tile(2)
    assert (boxes - torch.tensor(expected["box"])).abs().amax(1).min() < 5
    assert float(found.scores[0]) == pytest.approx(expected["score"], abs=0.1)
