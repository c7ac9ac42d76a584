import json
import shutil

import pytest

import brgpu
from brgpu.app.cli import main
from tests.detection.test_unlabelled import half_labelled


@pytest.fixture
def run(capsys, detector, tmp_path):
    """Runs a command, with a detector's path for MODEL, and returns its stdout and stderr."""
    detector.save(tmp_path / "model")

    def command(*args, status=0):
        with pytest.raises(SystemExit) as stop:
            main([str(tmp_path / "model" if arg == "MODEL" else arg) for arg in args])
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output

    return command


def test_an_index_whose_photos_moved_says_to_index_again(run, scenes, unseen, encoder, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    paths = [shutil.copy(image, photos) for image in unseen.images[:3]]
    index = brgpu.Index.build(photos, tmp_path / "index", encoder=encoder, device="cpu").path
    assert len(json.loads(run("detect", "MODEL", index, "--json").out)) == 3
    shutil.move(paths[0], tmp_path)
    some = run("detect", "MODEL", index, "--json", status=1)
    assert len(json.loads(some.out)) == 2 and paths[0] in some.err
    photos.rename(tmp_path / "moved")
    scenes.subset(range(4)).export(tmp_path / "voc", "voc")
    for args in (
        ("detect", "MODEL", index, "--json"),
        ("train", tmp_path / "voc", "--background", index, "--out", tmp_path / "new"),
    ):
        (line,) = run(*args, status=1).err.splitlines()[-1:]
        assert "(3, such as" in line and "index the photos again" in line


def test_evaluate_counts_what_it_leaves_out(run, scenes, unseen, tmp_path):
    brgpu.Dataset.from_entries(scenes.entries[:2] + unseen.entries[:3]).export(tmp_path / "mixed")
    args = "evaluate", "MODEL", tmp_path / "mixed"
    assert "3 (2 training images left out)" in run(*args).out
    for options, counts in (((), (3, 2)), (("--include-training",), (5, 0))):
        result = json.loads(run(*args, *options, "--json").out)
        assert (result["images"], result["left_out"]) == counts


def test_evaluate_asks_what_unlabelled_images_are(run, unseen, tmp_path):
    folder = half_labelled(tmp_path / "yolo", unseen.only(unseen.labels[0]).subset(range(6)), 2)
    assert "--unlabelled" in run("evaluate", "MODEL", folder, status=1).err
    for choice, count in (("skip", 2), ("background", 6)):
        output = run("evaluate", "MODEL", folder, "--unlabelled", choice, "--json")
        assert json.loads(output.out)["images"] == count


def test_empty_pictures_are_exported_on_request(run, unseen, tmp_path):
    images = unseen.images[0], unseen.images[4]
    for name, options, count in (("found", (), 1), ("all", ("--empty",), 2)):
        run("detect", "MODEL", *images, "--export", "coco", "--out", tmp_path / name, *options)
        assert len(brgpu.Dataset.open(tmp_path / name)) == count
