"""Exports as other tools read them: by their own readers, or by the rules that those enforce."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from PIL import Image
from torchvision.datasets import CocoDetection, VOCDetection

import brgpu
from brgpu.images.load import load_image
from tests.datasets.trees import write


def white_box(image):
    """Return the corners of the white patch, as a reader that ignores EXIF and alpha sees it."""
    return list(image.convert("RGB").convert("L").point(lambda v: 255 * (v > 128)).getbbox())


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    """A box round a white patch, on photos of every orientation and many types."""
    folder = tmp_path_factory.mktemp("patches")
    image = Image.new("RGB", (96, 64))
    image.paste("white", (8, 16, 48, 40))
    for turn in range(1, 9):
        exif = Image.Exif()
        exif[274] = turn
        image.save(folder / f"turn{turn}.jpg", exif=exif)
    image.resize((1440, 960), Image.Resampling.NEAREST).save(folder / "large.jpg", exif=exif)
    for name in ("a.jfif", "b.gif", "c.ppm", "d.JPG", "e.tiff", "#f .webp", "g.png"):
        image.save(folder / name)
    image.save(folder / "misnamed.png", "JPEG")
    alpha = image.convert("L").point(lambda value: 255 - value)
    Image.merge("LA", [Image.new("L", image.size), alpha]).save(folder / "clear.png")
    paths = sorted(folder.iterdir())
    boxes = [[white_box(load_image(path).to_pil())] for path in paths]
    return brgpu.Dataset(paths, boxes, [["white patch"]] * len(paths))


def test_coco_for_torchvision_and_cvat(patches, tmp_path):
    pytest.importorskip("pycocotools")
    patches.export(tmp_path, "coco")
    theirs = CocoDetection(tmp_path / "images", tmp_path / "annotations/instances_default.json")
    assert len(theirs) == len(patches)
    for image, (thing,) in theirs:
        x, y, width, height = thing["bbox"]
        assert [x, y, x + width, y + height] == white_box(image)
        assert (thing["segmentation"], thing["area"]) == ([], width * height)


def test_voc_for_torchvision_and_cvat(patches, tmp_path):
    patches.export(out := tmp_path / "VOCdevkit/VOC2012", "voc")
    theirs = VOCDetection(tmp_path)
    assert len(theirs) == len(patches)
    for image, target in theirs:
        (thing,) = target["annotation"]["object"]
        x0, y0, x1, y1 = (int(thing["bndbox"][tag]) for tag in ("xmin", "ymin", "xmax", "ymax"))
        assert [x0 - 1, y0 - 1, x1, y1] == white_box(image)
    # CVAT refuses a class that is not declared, and skips a line that starts with #.
    assert (out / "labelmap.txt").read_text() == "white patch:::\n"
    assert "\n#" not in "\n" + (out / "ImageSets/Main/train.txt").read_text()


def test_yolo_for_ultralytics_and_label_studio(patches, tmp_path):
    patches.export(tmp_path, "yolo")
    config = yaml.safe_load((tmp_path / "data.yaml").read_text())
    assert (tmp_path / "classes.txt").read_text().splitlines() == [*config["names"].values()]
    train, val = ((tmp_path / config[key]).read_text().splitlines() for key in ("train", "val"))
    assert train and val and len({*train, *val}) == len(train + val) == len(patches)
    for line in train + val:
        assert line.startswith("./images/") and line.count("/") == 2
        with Image.open(tmp_path / line) as image:
            assert Path(line).suffix == {"JPEG": ".jpg", "PNG": ".png"}[image.format]
            assert image.getexif().get(274, 1) == 1
            _, x, y, width, height = np.loadtxt(tmp_path / f"labels/{Path(line).stem}.txt")
            corners = np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
            assert corners * (image.size * 2) == pytest.approx(white_box(image), abs=1e-3)
    assert (tmp_path / "images/large.jpg").exists()
    assert (tmp_path / "images/a.jpg").read_bytes() == Path(patches.images[1]).read_bytes()


def test_whole_pixels_are_written_as_whole_numbers(tmp_path):
    texts = {"classes.txt": "a:b", "a.txt": "0 0.390000 0.433333 0.300000 0.200000"}
    Image.new("RGB", (100, 300)).save(write(tmp_path / "in", texts=texts) / "a.jpg")
    brgpu.Dataset.open(tmp_path / "in").export(tmp_path / "out", "voc")
    corners = ElementTree.parse(tmp_path / "out/Annotations/a.xml").find("object/bndbox")
    assert [corner.text for corner in corners] == ["25", "101", "54", "160"]
    assert json.loads((tmp_path / "out/dataset_meta.json").read_text()) == {"labels": ["a:b"]}


def test_an_edit_to_one_of_the_two_coco_files_is_never_passed_over(patches, tmp_path):
    patches.subset([0]).export(tmp_path, "coco")
    edited = tmp_path / "annotations.json"
    edited.write_text(edited.read_text().replace("white", "pale"))
    with pytest.raises(brgpu.BrgpuError, match="differ; give the one"):
        brgpu.Dataset.open(tmp_path)
    assert brgpu.Dataset.open(edited).classes == ["pale patch"]


def test_one_format_replaces_another_whole(patches, tmp_path):
    for kind in ("coco", "voc", "yolo"):
        patches.subset([0]).export(tmp_path, kind, force=True)
        assert len(brgpu.Dataset.open(tmp_path)) == 1
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == ["images", "labels"]
