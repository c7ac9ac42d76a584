"""Boxes in other tools' conventions."""

import cmath
import math

import pytest
import torch
from PIL import Image
from torchvision.tv_tensors import BoundingBoxes

import brgpu
from tests.datasets.trees import BOX, coco, write
from tests.helpers import voc_xml

IMAGE = torch.zeros(3, 80, 100)


def first_box(folder, **options):
    return brgpu.Dataset.open(folder, **options).boxes[0][0].tolist()


def turned_photo(folder, turn=6):
    exif = Image.Exif()
    exif[274] = turn
    Image.new("RGB", (300, 200)).save(folder / "a.jpg", exif=exif)


@pytest.mark.parametrize("turn", [3, 6, 8])
def test_label_studio_declares_the_stored_size_for_upright_boxes(tmp_path, turn, caplog):
    turned_photo(tmp_path, turn)
    text = coco(
        "a.jpg", bbox=[10, 20, 50, 100], size=(300, 200), info={"contributor": "Label Studio"}
    )
    assert first_box(write(tmp_path, texts={"result.json": text})) == [10, 20, 60, 120]
    assert not caplog.text


def test_label_studio_scales_polygons_to_the_stored_size(tmp_path):
    turned_photo(tmp_path)
    text = coco(
        "a.jpg",
        bbox=[0, 0, 150, 100],
        segmentation=[[0, 0, 150, 0, 150, 100]],
        size=(300, 200),
        info={"contributor": "Label Studio"},
    )
    assert first_box(write(tmp_path, texts={"result.json": text})) == [0, 0, 100, 150]


@pytest.mark.parametrize("size", [(300, 200), (200, 300)])
@pytest.mark.parametrize("name", ["a.xml", "set.json"])
def test_a_given_frame_always_wins(tmp_path, size, name):
    turned_photo(tmp_path)
    texts = {
        "a.xml": voc_xml([("cat", (11, 21, 50, 60))], size),
        "set.json": coco("a.jpg", size=size),
    }
    write(tmp_path, texts={name: texts[name]})
    assert first_box(tmp_path, frame="upright") == BOX
    assert first_box(tmp_path, frame="stored") == [140, 10, 180, 50]


@pytest.mark.parametrize("degrees", [0, 30, 90, 135, 180, 271.5, -20])
def test_a_rotated_box_gives_the_box_that_holds_it(tmp_path, degrees):
    turn = cmath.rect(1, math.radians(degrees))
    points = [50 + 40j + complex(x, y) * turn for x in (-20, 20) for y in (-5, 5)]
    xs, ys = [point.real for point in points], [point.imag for point in points]
    cvat = f"<attribute><name>rotation</name><value>{degrees}</value></attribute>"
    ro_label_img = f"<cx>50</cx><cy>40</cy><w>40</w><h>10</h><angle>{math.radians(degrees)}</angle>"
    files = [
        {"set.json": coco("a.jpg", bbox=[30, 35, 40, 10], attributes={"rotation": degrees})},
        {"a.xml": voc_xml([("cat", (31, 36, 70, 45), f"<attributes>{cvat}</attributes>")])},
        {
            "a.xml": voc_xml(
                [], extra=f"<object><name>cat</name><robndbox>{ro_label_img}</robndbox></object>"
            )
        },
    ]
    for i, texts in enumerate(files):
        box = first_box(write(tmp_path / str(i), "a.jpg", texts))
        assert box == pytest.approx([min(xs), min(ys), max(xs), max(ys)], abs=1e-4)


@pytest.mark.parametrize(
    ("layout", "values"),
    [
        ("XYXY", [10, 20, 51, 60]),
        ("XYWH", [10, 20, 41, 40]),
        ("CXCYWH", [30.5, 40, 41, 40]),
        ("CXCYWHR", [30.5, 40, 40, 41, 90]),
        ("XYXYXYXY", [10.0, 40, 30, 20, 51, 40, 30, 60]),
    ],
)
def test_torchvision_boxes_are_converted(layout, values):
    boxes = BoundingBoxes([values], format=layout, canvas_size=(80, 100))
    (box,) = brgpu.Dataset([IMAGE], [boxes], [["cat"]]).boxes[0].tolist()
    assert box == pytest.approx([10, 20, 51, 60])


def test_torchvision_boxes_of_a_resized_image_are_refused():
    boxes = BoundingBoxes([BOX], format="XYXY", canvas_size=(160, 200))
    with pytest.raises(brgpu.BrgpuError, match=r"200x160 pixels, but the image has 100x80"):
        brgpu.Dataset([IMAGE], [boxes], [["cat"]])


def test_shares_of_the_image_are_not_taken_for_pixels(tmp_path):
    shares = [0.1, 0.2, 0.5, 0.7]
    with pytest.raises(brgpu.BrgpuError, match=r"image 1: .* from 0 to 1"):
        brgpu.Dataset([IMAGE] * 2, [[], [shares]], [[], ["cat"]])
    files = {"a.xml": voc_xml([("cat", shares)]), "set.json": coco("a.jpg", bbox=shares)}
    for i, (name, text) in enumerate(files.items()):
        with pytest.raises(brgpu.BrgpuError, match=rf"{name}.* from 0 to 1"):
            brgpu.Dataset.open(write(tmp_path / str(i), "a.jpg", {name: text}))
    assert brgpu.Dataset([IMAGE], [[shares, BOX]], [["cat"] * 2]).counts() == {"cat": 2}
