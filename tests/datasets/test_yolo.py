"""The right result for each kind of YOLO annotation."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import brgpu

NAMES, ROW, BOX = "names: [no, cream cheese]\n", "1 0.5 0.5 0.25 0.5\n", [37.5, 20, 62.5, 60]


def read(folder, rows=ROW, config="train: train/images\n" + NAMES, split="train", **saving):
    for name in ("images", "labels"):
        (folder / "train" / name).mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (100, 80)).save(folder / "train/images/a.jpg", **saving)
    if rows is not None:
        (folder / "train/labels/a.txt").write_bytes(rows.encode())
    (folder / "data.yaml").write_bytes(config.encode())
    return brgpu.Dataset.open(folder / "data.yaml", split)


def test_boxes_and_polygons_as_editors_save_them(tmp_path):
    rows = "\ufeff 1.0\t0.5 0.5  0.25 0.5 \r\n\r\n0 0.25 0.5 0.75 0.25 0.5 1\r\n0 0 0 1 0 1 1 0 1"
    data = read(tmp_path, rows, "\ufefftrain: train/images\r\n" + NAMES)
    assert data.boxes[0].tolist() == [BOX, [25, 20, 75, 80], [0, 0, 100, 80]]
    assert (data.labels, data.classes) == ([["cream cheese", "no", "no"]], ["no", "cream cheese"])
    assert read(tmp_path, "0 0.5 0.5 1 1").labels == [["no"]]  # edited since


@pytest.mark.parametrize("names", ["names: {1: cream cheese, 0: 'no'}", "names: list.names", ""])
def test_every_way_to_name_classes(tmp_path, names):
    (tmp_path / "train/labels").mkdir(parents=True)
    for name in ("train/labels/classes.txt", "list.names"):
        (tmp_path / name).write_bytes(b"\xef\xbb\xbfno\r\ncream cheese \r\n\r\n")
    data = read(tmp_path, config=f"train: train/images\n{names}")
    assert (len(data), data.classes) == (1, ["no", "cream cheese"])


def test_a_flat_folder_with_a_list_of_classes(tmp_path):
    Image.new("RGB", (100, 80)).save(tmp_path / "A.JPG")
    (tmp_path / "a.TXT").write_text(ROW)
    (tmp_path / "classes.txt").write_text("x\ny\n")
    assert brgpu.Dataset.resolve(tmp_path, None, training=True).labels == [["y"]]


@pytest.mark.parametrize(
    "place",
    [
        "train: ../train/images",
        "train: /home/somebody/set/train/images",
        "train: C:\\data\\Train\\images",
        "path: /gone\ntrain: [train/images]",
        "train: list.txt",
    ],
)
def test_splits_are_found_beside_the_file(tmp_path, place):
    (tmp_path / "list.txt").write_text("./train/images/a.jpg\n")
    config = f"{place}\ntest: /gone/test/images\n{NAMES}"
    assert read(tmp_path, config=config).boxes[0].tolist() == [BOX]
    with pytest.raises(brgpu.BrgpuError, match="no split 'test'; it has train"):
        read(tmp_path, config=config, split="test")


def test_missing_and_shared_labels(tmp_path):
    with pytest.raises(brgpu.BrgpuError, match=r"no label files, such as .*train/labels/a\.txt"):
        read(tmp_path, None)
    Image.new("RGB", (9, 9)).save(tmp_path / "train/images/b.jpg")
    assert read(tmp_path).labels == [["cream cheese"]]
    assert read(tmp_path).unlabelled == [str(tmp_path / "train/images/b.jpg")]
    Image.new("RGB", (9, 9)).save(tmp_path / "train/images/a.png")
    with pytest.raises(brgpu.BrgpuError, match=r"a\.txt could belong to .*a\.jpg or to .*a\.png"):
        read(tmp_path)


def test_a_turned_photo_is_upright_with_a_notice_and_an_option(tmp_path, caplog):
    exif = Image.Exif()
    exif[274] = 6
    assert read(tmp_path, "0 .25 .5 .5 1", exif=exif).boxes[0].tolist() == [[0, 0, 40, 100]]
    assert "taken as upright" in caplog.text
    stored = brgpu.Dataset.open(tmp_path / "data.yaml", frame="stored")
    assert stored.boxes[0].tolist() == [[0, 0, 80, 50]]


@pytest.mark.parametrize(
    "row",
    [
        "0,0.5,0.5,0.2,0.2",
        "0 0,5 0,5 0,2 0,2",
        "0 50 40 20 20",
        "0 0.5 0.5 0.2 0.2 0.93",
        "0 .5 .5 .2 .2 0.93 1",
        "0 0.5 0.5 0.2 0.2 0.5 0.5 2",
        "0 0.5 0.5 0.2 0.2 0.5 0.5 2 0.4 0.4 1",
        "0 0.5 0.5 -0.2 0.2",
        "0 nan 0.5 0.2 0.2",
        "2 0.5 0.5 0.2 0.2",
        "0.5 0.5 0.5 0.2 0.2",
    ],
)
def test_errors_name_the_file_and_line(tmp_path, row):
    with pytest.raises(brgpu.BrgpuError, match=r"a\.txt, line 3: "):
        read(tmp_path, f"{ROW}\n{row}")


def test_keypoints_depth_and_alias_bombs(tmp_path):
    for extra, message in (
        ("kpt_shape: [2, 2]", "keypoints"),
        ("x: " + "[" * 150 + "]" * 150, "deep"),
    ):
        with pytest.raises(brgpu.BrgpuError, match=message):
            read(tmp_path, config=f"train: train/images\n{NAMES}{extra}")
    bomb = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
    with pytest.raises(brgpu.BrgpuError, match="a class has no name"):
        read(tmp_path, config=bomb + "train: train/images\nnames: *a60")


@pytest.mark.parametrize("part", [0, 1])
@given(st.integers(0, 45), st.integers(0, 4), st.text("0159.-e,:[]{}&*! \n\0é#", max_size=4))
def test_any_edit_gives_a_dataset_or_a_clear_error(tmp_path_factory, part, start, length, insert):
    texts = [ROW * 2, "train: train/images\n" + NAMES]
    texts[part] = texts[part][:start] + insert + texts[part][start + length :]
    with suppress(brgpu.BrgpuError):
        for boxes in read(tmp_path_factory.mktemp("yolo"), *texts).boxes:
            assert ((boxes >= 0) & (boxes <= 100)).all()


def test_a_real_dataset(data):
    train, val = (
        brgpu.Dataset.resolve(data / "yolo-sample/data.yaml", None, training=flag)
        for flag in (True, False)
    )
    assert (len(train), len(val), len(train.classes)) == (18, 7, 7)
    assert sum(len(boxes) for boxes in train.boxes + val.boxes) == 141


def test_a_folder_is_never_mistaken_for_another(tmp_path):
    config = f"train: train/images\nval: /other/set/train/images\n{NAMES}"
    with pytest.raises(brgpu.BrgpuError, match="no split 'val'"):
        read(tmp_path, config=config, split="val")
    (tmp_path / "train/set.yaml").write_text(f"train: /content/set/images\n{NAMES}")
    assert len(brgpu.Dataset.open(tmp_path / "train/set.yaml", "train")) == 1
    (tmp_path / "train/labels/lost.txt").write_text(ROW)
    with pytest.raises(brgpu.BrgpuError, match=r"lost\.txt: there is no image"):
        read(tmp_path)


def test_an_export_or_a_sidecar_inside_a_dataset_is_no_part_of_it(tmp_path):
    read(tmp_path).export(tmp_path / "train/images/out", "voc")
    (tmp_path / "train/images/a.jpg.aux.xml").write_text("<PAMDataset/>")
    assert brgpu.Dataset.open(tmp_path).images == [str(tmp_path / "train/images/a.jpg")]
