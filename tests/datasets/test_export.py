import os
from pathlib import Path

import pytest
import torch
from PIL import Image

import brgpu
from brgpu.images.load import Moment, load_image
from brgpu.images.walk import find_images
from tests.helpers import write_video

CLASSES = ["z <b>&", "café", "no"]


@pytest.fixture
def awkward(tmp_path):
    exif, images = Image.Exif(), []
    exif[274] = 6
    for name in (
        "one/a.jpg",
        "two/a.png",
        "two/A.jpg",
        "two/classes.jpg",
        os.fsdecode(b"two/\xff\n#.jpg"),
    ):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((60, 40), 50).save(path, exif=exif)
        images.append(path)
    video = write_video(tmp_path / "photos/a.mp4", [torch.zeros(48, 64, 3).byte().numpy()] * 5)
    images += [Moment(video, 0.2), torch.rand(3, 40, 40)]
    boxes = [[[0, 0.25, 1 + i, 30.7], [5, 6, 39, 7]][: i % 3] for i in range(len(images))]
    return brgpu.Dataset(images, boxes, [CLASSES[: len(own)] for own in boxes], classes=CLASSES)


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_what_is_exported_reads_back(awkward, kind, tmp_path):
    awkward.export(out := tmp_path / "photos/out", kind)
    again = brgpu.Dataset.open(out)
    assert len(again) == len(awkward)
    pictures = [load_image(image).pixels for image in again.images]
    for entry in awkward.entries:
        own = load_image(entry.image).pixels
        (twin,) = [e for e, p in zip(again.entries, pictures, strict=True) if torch.equal(p, own)]
        assert twin.names == entry.names
        torch.testing.assert_close(twin.boxes, entry.boxes, atol=0.002, rtol=0)
    assert len(find_images([tmp_path / "photos"])) == 5  # its copies are never indexed


def test_only_an_earlier_export_is_replaced(awkward, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "annotations.json").write_text("mine")
    with pytest.raises(brgpu.BrgpuError, match="--force"):
        awkward.export(out, "voc")
    with pytest.raises(brgpu.BrgpuError, match="brgpu did not write it"):
        awkward.export(out, "coco", force=True)
    awkward.export(out, "voc", force=True)
    awkward.subset([1]).export(out, "voc", force=True)
    assert len(brgpu.Dataset.open(out)) == 1
    assert (out / "annotations.json").read_text() == "mine"


def test_a_failed_export_leaves_nothing(awkward, tmp_path):
    Path(awkward.images[3]).unlink()
    with pytest.raises(FileNotFoundError):
        awkward.export(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]
