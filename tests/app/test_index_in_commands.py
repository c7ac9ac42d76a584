"""An index as an input of `brgpu detect` and `brgpu train`."""

from pathlib import Path

import pytest

import brgpu
from brgpu.app.cli import main


def test_an_index_gives_background_and_a_shortlist_to_the_commands(
    encoder, detector, scenes, tmp_path, capsys
):
    collection = brgpu.Index.build(scenes.images[:12], tmp_path / "index", encoder=encoder)
    detector.save(tmp_path / "model")
    (concept := collection.learn(None, scenes.images[0])).save(tmp_path / "concept")
    command = ["detect", tmp_path / "model", collection.path, "--concept", tmp_path / "concept"]
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, command), "-k", "3", "--export", "voc", "--out", str(tmp_path / "boxes")])
    found = brgpu.Dataset.open(tmp_path / "boxes")
    shortlist = detector.detect(collection.search(concept, 3))
    with_boxes = {Path(result.image).name for result in shortlist if len(result)}
    assert {Path(p).name for p in found.images} == with_boxes
    command = [
        "train",
        tmp_path / "boxes",
        "--out",
        tmp_path / "again",
        "--background",
        collection.path,
    ]
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, command), "--set", "words=16", "--set", "rounds=1"])
    assert brgpu.Detector.load(tmp_path / "again").classes == found.classes
