"""The right result for each kind of VOC annotation."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import brgpu
from brgpu.images.load import load_image
from brgpu.pictures.save import save_picture
from tests.helpers import voc_xml, write_voc

BOX = (11, 21, 50, 60)


def read(folder, xml, image=None, **saving):
    (image or Image.new("RGB", (100, 80))).save(folder / "a.png", **saving)
    (folder / "a.xml").write_bytes(xml if isinstance(xml, bytes) else xml.encode())
    return brgpu.Dataset.open(folder)


def test_corners_flags_and_parts(tmp_path, caplog):
    part = "<part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin>"
    part += "<xmax>5</xmax><ymax>5</ymax></bndbox></part>"
    objects = [
        ("café", (0, 1, 10.5, 20.25), part),
        (" cream cheese ", BOX, "<difficult>1</difficult><truncated>1</truncated>"),
    ]
    data = read(tmp_path, voc_xml(objects, extra="<filename>stale.jpg</filename>"))
    (entry,) = data.entries
    assert entry.boxes.tolist() == [[0, 0, 10.5, 20.25], [10, 20, 50, 60]]
    assert (entry.names, entry.ignore, entry.truncated, entry.size) == (
        ["café", "cream cheese"],
        [False, True],
        [False, True],
        (100, 80),
    )
    assert data.counts() == {"café": 1, "cream cheese": 0}
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_files_as_editors_save_them(tmp_path, encoding):
    declaration = '<?xml version="1.0" encoding="latin-1"?>' if encoding == "latin-1" else ""
    xml = declaration + voc_xml([("café", BOX, "<difficult> </difficult>")], (100.0, 80)).replace(
        "\n", "\r\n\r\n"
    )
    assert read(tmp_path, xml.encode(encoding)).labels == [["café"]]


def test_boxes_are_clipped_or_dropped_and_counted(tmp_path, caplog):
    data = read(
        tmp_path,
        voc_xml([("a", (91, 71, 120, 90)), ("b", (5, 5, 5, 30)), ("c", (200, 5, 300, 30))]),
    )
    assert data.boxes[0].tolist() == [[90, 70, 100, 80]]
    assert "clipped to the image: 1" in caplog.text and "no area: 2" in caplog.text


@pytest.mark.parametrize("turn", range(2, 9))
def test_an_unclear_frame_is_upright_with_a_notice_and_an_option(tmp_path, caplog, turn):
    image, exif = Image.new("RGB", (100, 80)), Image.Exif()
    image.paste("white", (10, 20, 50, 45))
    exif[274] = turn
    data = read(tmp_path, voc_xml([("a", (11, 21, 50, 45))]), image, exif=exif)
    assert data.boxes[0].tolist() == [[10, 20, 50, 45]]
    assert "taken as upright" in caplog.text
    (box,) = brgpu.Dataset.open(tmp_path, frame="stored").boxes[0].tolist()
    assert tuple(box) == load_image(tmp_path / "a.png").to_pil().getbbox()


@pytest.mark.parametrize("turn", [5, 6, 7, 8])
def test_the_declared_size_picks_the_frame(tmp_path, turn):
    image, exif = Image.new("RGB", (100, 80)), Image.Exif()
    image.paste("white", (10, 20, 50, 45))
    exif[274] = turn
    stored = read(tmp_path, voc_xml([("a", (11, 21, 50, 45))], (100, 80)), image, exif=exif)
    assert tuple(stored.boxes[0][0].tolist()) == load_image(tmp_path / "a.png").to_pil().getbbox()
    assert read(tmp_path, voc_xml([("a", BOX)], (80, 100)), image, exif=exif).boxes[0].tolist() == [
        [10, 20, 50, 60]
    ]


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (voc_xml([("a", BOX)], (640, 480)), "declares 640x480.*has 100x80"),
        (voc_xml([("a", BOX), ("b", (50, 1, 10, 9))]), "object 2.*inverted"),
        (voc_xml([("a", ("nan", 1, 10, 9))]), "box 1.*not a number"),
        (voc_xml([("a", ("1,5", 1, 10, 9))]), "xmin.*'1,5'"),
        (voc_xml([("", BOX)]), "no <name>"),
        ("<annotation>" + "<a>" * 200, "100 deep"),
        ('<!DOCTYPE a [<!ENTITY x "y">]><annotation>&x;</annotation>', "entities"),
        ("", "XML"),
        ("<svg/>", "no VOC annotation"),
    ],
)
def test_errors_name_the_file_and_entry(tmp_path, xml, message):
    with pytest.raises(brgpu.BrgpuError, match=rf"a\.xml.*{message}"):
        read(tmp_path, xml)


@given(st.integers(0, 230), st.integers(0, 9), st.binary(max_size=4))
def test_any_edit_gives_a_dataset_or_a_clear_error(tmp_path_factory, start, length, insert):
    xml = voc_xml([("a", BOX, "<difficult>0</difficult>")], (100, 80)).encode()
    try:
        data = read(tmp_path_factory.mktemp("edit"), xml[:start] + insert + xml[start + length :])
        assert all(boxes.isfinite().all() for boxes in data.boxes)
    except brgpu.BrgpuError as error:
        assert "a.xml" in str(error)


def test_layouts_and_splits(tmp_path, scenes, unseen):
    folder = write_voc(tmp_path / "VOCdevkit/VOC2007", train=scenes, val=unseen)
    (folder / "ImageSets/Main/val.txt").write_bytes(b"\xef\xbb\xbfval0 \r\n\r\nval2\r\n")
    val = brgpu.Dataset.open(tmp_path / "VOCdevkit", "val")
    assert val.labels == [unseen.labels[0], unseen.labels[2]]
    assert torch.equal(val.boxes[1], unseen.boxes[2])
    assert [len(brgpu.Dataset.open(folder, split)) for split in ("trainval", None)] == [42, 60]
    (folder / "ImageSets/Main/trainval.txt").write_text("train0\nval0\n")
    save_picture(Image.new("RGB", (9, 9)), folder / "Annotations/val0.jpg")
    assert [len(brgpu.Dataset.resolve(folder, None, training=flag)) for flag in (True, False)] == [
        40,
        2,
    ]
    with pytest.raises(brgpu.BrgpuError, match="no split 'test'; it has train, trainval, val"):
        brgpu.Dataset.open(folder, "test")
    (folder / "JPEGImages/val2.jpg").unlink()
    with pytest.raises(brgpu.BrgpuError, match=r"val2\.xml: there is no image"):
        brgpu.Dataset.open(folder, "val")


def test_datasets_from_memory():
    images, boxes = [torch.zeros(3, 80, 100)] * 2, [torch.tensor([BOX]), []]
    assert brgpu.Dataset(images, boxes, [torch.tensor([1]), []], classes=["b", "a"]).labels == [
        ["a"],
        [],
    ]
    for labels, message in (
        ([["x"], []], "unknown class 'x'"),
        ([[], []], "1 boxes, but 0 labels"),
        ([["a"]], "each of the 2"),
    ):
        with pytest.raises(brgpu.BrgpuError, match=message):
            brgpu.Dataset(images, boxes, labels, classes=["a"])


def test_real_datasets(data):
    assert brgpu.Dataset.open(data / "raccoon").counts() == {"raccoon": 217}
    assert len(brgpu.Dataset.open(data / "voc-mini", "val").classes) == 20
