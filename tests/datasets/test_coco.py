"""The right result for each kind of COCO annotation."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import brgpu


def document(image=None, thing=None, **changes):
    return {
        "images": [{"id": 0, "file_name": "a.png", "width": 100, "height": 80} | (image or {})],
        "annotations": [
            {"image_id": 0, "category_id": 7, "bbox": [10, 20, 30.5, 40]} | (thing or {})
        ],
        "categories": [{"id": 2**40, "name": "zebra"}, {"id": 7, "name": " cafe\u0301 "}],
    } | changes


def read(folder, content, picture="a.png", name="set.json", **saving):
    for path in (folder / picture, folder / name):
        path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (100, 80)).save(folder / picture, **saving)
    (folder / name).write_bytes(
        content if isinstance(content, bytes) else json.dumps(content).encode()
    )
    return brgpu.Dataset.open(folder / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bare_file_as_editors_save_it(tmp_path, encoding):
    text = json.dumps(document(), indent=1, ensure_ascii=False).replace("\n", "\r\n\r\n")
    data = read(tmp_path, text.encode(encoding))
    assert data.boxes[0].tolist() == [[10, 20, 40.5, 60]]
    assert (data.labels, data.classes) == ([["café"]], ["zebra", "café"])


@pytest.mark.parametrize(
    ("written", "picture", "name"),
    [
        ("day 1\\a.png", "day 1/a.png", "set.json"),
        ("A.PNG", "images/a.png", "set.json"),
        ("a.png", "val2017/a.png", "annotations/instances_val2017.json"),
        ("C:\\Users\\x\\shots\\a.png", "shots/a.png", "set.json"),
        ("caf\u00e9.png", "cafe\u0301.png", "set.json"),
    ],
)
def test_images_are_found(tmp_path, written, picture, name):
    data = read(tmp_path, document({"file_name": written}), picture, name)
    assert data.images == [str(tmp_path / picture)]
    assert brgpu.Dataset.open(tmp_path).images == data.images


def test_splits_in_folders(tmp_path):
    for split in ("train", "valid"):
        read(tmp_path / split, document(), name="_annotations.coco.json")
    for training, split in ((True, "train"), (False, "valid")):
        data = brgpu.Dataset.resolve(tmp_path, None, training=training)
        assert data.images == [str(tmp_path / split / "a.png")]


def test_a_crowd_is_ignored_and_ids_are_kept(tmp_path):
    data = read(tmp_path, document({"id": 10**15}, {"iscrowd": 1, "image_id": str(10**15)}))
    assert data.counts() == {"zebra": 0, "café": 0}
    data.only(["café"]).export(tmp_path / "out")
    saved = json.loads((tmp_path / "out/annotations.json").read_text())
    assert saved["categories"] == [{"id": 7, "name": "café"}]
    assert [(a["id"], a["image_id"], a["iscrowd"]) for a in saved["annotations"]] == [
        (1, 10**15, 1)
    ]


def test_the_declared_size_picks_the_frame(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    assert read(tmp_path, document(), exif=exif).boxes[0].tolist() == [[20, 10, 60, 40.5]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (document(images=document()["images"] * 2), "images entry 2: the image id 0 is used twice"),
        (document(thing={"category_id": 3}), "annotations entry 1: unknown class 3"),
        (document(thing={"image_id": 3}), "annotations entry 1: unknown image 3"),
        (document(thing={"bbox": [5, 5, -2, 3]}), "annotations entry 1: the box is inverted"),
        (document(thing={"bbox": [float("nan"), 5, 2, 3]}), "entry 1: .* not a number"),
        (document({"file_name": "b.png"}), "images entry 1: there is no image b.png"),
        (document({"width": 50}), "declares 50x80 .* has 100x80"),
        (document(info=json.loads("[" * 101 + "]" * 101)), "limit of 100 deep"),
        (b"[" * 10**6, "limit of 100 deep"),
        (b'{"images": [', "cannot be read as JSON"),
        ([], "no COCO dataset"),
    ],
    ids=range(11),
)
def test_errors_name_the_file_and_entry(tmp_path, content, message):
    with pytest.raises(brgpu.BrgpuError, match=rf"set\.json.*{message}"):
        read(tmp_path, content)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("id"), inner),
    max_leaves=5,
)


@pytest.mark.parametrize("part", ["images", "annotations", "categories"])
@given(st.data())
def test_any_value_gives_a_dataset_or_a_clear_error(tmp_path_factory, part, draws):
    content = document(thing={"iscrowd": 0})
    record = content[part][-1]
    record[draws.draw(st.sampled_from(sorted(record)))] = draws.draw(VALUES)
    with suppress(brgpu.BrgpuError):
        (boxes,) = read(tmp_path_factory.mktemp("coco"), content).boxes
        assert ((boxes >= 0) & (boxes <= 100)).all()


def test_two_names_never_lead_to_one_image(tmp_path):
    images = [{"id": i, "file_name": f"D:/camera {i}/a.png"} for i in (0, 1)]
    with pytest.raises(brgpu.BrgpuError, match=r"both .* lead to the image"):
        read(tmp_path, document(images=images))


def test_other_json_files_are_passed_over(tmp_path):
    read(tmp_path, document(), "val/a.png", "annotations/val_annotations.json")
    (tmp_path / "dataset-metadata.json").write_text("{}")
    assert len(brgpu.Dataset.resolve(tmp_path, None, training=True)) == 1
