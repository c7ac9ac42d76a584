"""The folders that annotation tools write: their format, their splits and their pairs of files."""

import json
from unittest.mock import Mock

import pytest

import brgpu
from brgpu.datasets.annotations import Annotations, Reading
from brgpu.datasets.boxes import Header
from brgpu.datasets.entry import Entry
from brgpu.datasets.formats import FORMATS, Format
from brgpu.datasets.pairing import Pairing
from tests.datasets.trees import BOX, XML, coco, relative, usual_splits, write
from tests.helpers import voc_xml

CLASSES = {"classes.txt": "cat\n"}
YAML = "names: [cat]\ntrain: images/train\nval: images/val\n"
YOLO = "images/train/a.jpg labels/train/a.txt images/val/b.jpg labels/val/b.txt"
DEVKIT = "JPEGImages/a.jpg Annotations/a.xml JPEGImages/b.jpg Annotations/b.xml"

#: The files, the texts, and the images to train and to evaluate on.
LAYOUTS = {
    "roboflow voc": (
        "train/a.jpg train/a.xml valid/b.jpg valid/b.xml test/c.jpg test/c.xml",
        {},
        ["train/a.jpg", "test/c.jpg"],
    ),
    "voc, kind then split": (
        "images/train/a.jpg annotations/train/a.xml images/val/a.jpg annotations/valid/a.xml",
        {},
        ["images/train/a.jpg", "images/val/a.jpg"],
    ),
    "voc, joined names": (
        "TrainImages/a.jpg train_annots/a.xml TestImages/a.jpg test_annots/a.xml",
        {},
        ["TrainImages/a.jpg", "TestImages/a.jpg"],
    ),
    "voc from kaggle": (
        "set/fruit_train/x/a.jpg set/fruit_train/x/a.xml set/fruit_test/b.jpg set/fruit_test/b.xml",
        {},
        ["set/fruit_train/x/a.jpg", "set/fruit_test/b.jpg"],
    ),
    "voc, only the images split": (
        "train/a.jpg val/b.jpg xml/a.xml xml/b.xml",
        {},
        ["train/a.jpg", "val/b.jpg"],
    ),
    "voc, a test folder beside the rest": (
        "a.jpg a.xml test/b.jpg test/b.xml",
        {},
        ["a.jpg", "test/b.jpg"],
    ),
    "voc, a folder for each vehicle": (
        "bus/a.jpg bus/a.xml train/b.jpg train/b.xml",
        {},
        ["bus/a.jpg train/b.jpg"] * 2,
    ),
    "voc, two years": (
        "07/JPEGImages/a.jpg 07/Annotations/a.xml 12/JPEGImages/a.jpg 12/Annotations/a.xml",
        {"07/ImageSets/Main/test.txt": "a", "12/ImageSets/Main/trainval.txt": "a"},
        ["12/JPEGImages/a.jpg", "07/JPEGImages/a.jpg"],
    ),
    "voc, subfolders": (
        "JPEGImages/c1/a.jpg Annotations/c1/a.xml JPEGImages/c2/a.jpg Annotations/c2/a.xml",
        {"ImageSets/Main/train.txt": "c2/a", "ImageSets/Main/val.txt": "c1\\a.jpg"},
        ["JPEGImages/c2/a.jpg", "JPEGImages/c1/a.jpg"],
    ),
    "voc from vott": (
        DEVKIT,
        {
            "ImageSets/Main/cat_train.txt": "a.jpg 1",
            "ImageSets/Main/dog_train.txt": "a.jpg -1",
            "ImageSets/Main/cat_val.txt": "b  1",
        },
        ["JPEGImages/a.jpg", "JPEGImages/b.jpg"],
    ),
    "voc from cvat": (
        DEVKIT,
        {"ImageSets/Main/Train.txt": "a", "ImageSets/Main/Validation.txt": "b"},
        ["JPEGImages/a.jpg", "JPEGImages/b.jpg"],
    ),
    "voc from paddle": (
        DEVKIT,
        {"train.txt": "./JPEGImages/a.jpg ./Annotations/a.xml", "valid.txt": "JPEGImages/b.jpg"},
        ["JPEGImages/a.jpg", "JPEGImages/b.jpg"],
    ),
    "voc, a lone list": (DEVKIT, {"ImageSets/Main/default.txt": "b"}, ["JPEGImages/b.jpg"] * 2),
    "voc, any two folders": ("photos/A.JPG boxes/a.jpg.xml", {}, ["photos/A.JPG"] * 2),
    "voc, copied files": ("images/a.jpg images/a.xml labels/a.xml", {}, ["images/a.jpg"] * 2),
    "voc on a nas": (
        "a.jpg a.xml ~snapshot/day/a.jpg ~snapshot/day/a.xml #recycle/b.xml",
        {},
        ["a.jpg"] * 2,
    ),
    "voc, raw": ("a.jpg a.xml", {"a.CR2": b"II*\0", "b.nef": b"II*\0"}, ["a.jpg"] * 2),
    "voc, strays": (
        "a.jpg a.xml",
        CLASSES | {"label_config.xml": "<View/>", "environment.yml": "name: x"},
        ["a.jpg"] * 2,
    ),
    "voc, a stale conversion": (
        "a.jpg a.xml a.txt",
        {"data.yaml": "names: [dog]\ntrain: /gone/train"},
        ["a.jpg"] * 2,
    ),
    "coco, a stray list of classes": (
        "0.jpg",
        CLASSES | {"set.json": coco("0.jpg")},
        ["0.jpg"] * 2,
    ),
    "yolo, no yaml": (YOLO, CLASSES, ["images/train/a.jpg", "images/val/b.jpg"]),
    "yolo, only names": (
        "train/images/a.jpg train/labels/a.txt valid/images/a.jpg valid/labels/a.txt",
        {"data.yaml": "names: [cat]"},
        ["train/images/a.jpg", "valid/images/a.jpg"],
    ),
    "yolo, validation": (
        YOLO + " images/test/c.jpg labels/test/c.txt",
        {"set.yaml": YAML.replace("val:", "validation:") + "test: images/test", "env.yml": "a: b"},
        ["images/train/a.jpg", "images/val/b.jpg"],
    ),
    "yolo, a stray xml": (
        YOLO + " images/train/a.xml",
        {"data.yaml": YAML},
        ["images/train/a.jpg", "images/val/b.jpg"],
    ),
    "yolo from cvat": (
        YOLO,
        {
            "data.yaml": "names: {0: cat}\npath: .\nTrain: Train.txt\nValidation: Validation.txt",
            "Train.txt": "data/images/train/a.jpg",
            "Validation.txt": "data/images/val/b.jpg",
        },
        ["images/train/a.jpg", "images/val/b.jpg"],
    ),
    "yolo, a lone split": (
        "images/day/a.jpg labels/day/a.txt",
        {"dataset.yaml": "names: [cat]\nday: images/day"},
        ["images/day/a.jpg"] * 2,
    ),
    "yolo, raw": ("a.jpg a.txt", CLASSES | {"a.dng": b"II*\0"}, ["a.jpg"] * 2),
    "yolo, annotations": ("img/a.jpg annotations/a.txt", CLASSES, ["img/a.jpg"] * 2),
    "darknet": (
        "obj/a.jpg obj/a.txt obj/b.jpg obj/b.txt",
        {
            "obj.data": "classes = 1\ntrain = data/train.txt\nvalid = data/test.txt\n"
            "# mine\nnames = data/obj.names\nbackup = backup/",
            "obj.names": "cat",
            "train.txt": "data/obj/a.jpg",
            "test.txt": "/home/x/darknet/data/obj/b.jpg",
        },
        ["obj/a.jpg", "obj/b.jpg"],
    ),
    "darknet, only lists": (
        "obj/a.jpg obj/a.txt obj/b.jpg obj/b.txt",
        {"my.names": "cat", "train.txt": "obj/b.jpg", "test.txt": "obj/a.jpg"},
        ["obj/b.jpg", "obj/a.jpg"],
    ),
    "darknet from roboflow": (
        "train/a.jpg train/a.txt valid/b.jpg valid/b.txt",
        {"train/_darknet.labels": "cat", "valid/_darknet.labels": "cat"},
        ["train/a.jpg", "valid/b.jpg"],
    ),
    "darknet from fiftyone": (
        "data/a.jpg data/a.txt",
        {"obj.names": "cat", "images.txt": "data/a.jpg"},
        ["data/a.jpg"] * 2,
    ),
    "coco from fiftyone": (
        "train/data/0.jpg validation/data/0.jpg",
        {"train/labels.json": coco("0.jpg"), "validation/labels.json": coco("0.jpg")},
        ["train/data/0.jpg", "validation/data/0.jpg"],
    ),
    "coco from cvat, with a stray xml": (
        "images/Train/0.jpg images/Test/0.jpg images/Test/0.xml",
        {f"annotations/instances_{name}.json": coco("0.jpg") for name in ("Train", "Test")},
        ["images/Train/0.jpg", "images/Test/0.jpg"],
    ),
    "coco, numbered alike": (
        "images/0.jpg valid/0.jpg",
        {"train.json": coco("0.jpg"), "val.json": coco("0.jpg")},
        ["images/0.jpg", "valid/0.jpg"],
    ),
    "coco itself": (
        "train2017/0.jpg val2014/0.jpg val2017/0.jpg",
        {
            f"annotations/{kind}_{split}2017.json": coco("0.jpg")
            for kind in ("instances", "person_keypoints")
            for split in ("train", "val")
        },
        ["train2017/0.jpg", "val2017/0.jpg"],
    ),
    **{
        f"voc, {name}": (
            f"train/a.jpg train/a.xml {name}/b.jpg {name}/b.xml",
            {},
            ["train/a.jpg", f"{name}/b.jpg"],
        )
        for name in ("evaluation", "holdout", "tests", "test-dev")
    },
    "voc, vehicles with splits": (
        "bus/train/a.jpg bus/train/a.xml train/test/b.jpg train/test/b.xml",
        {},
        ["bus/train/a.jpg", "train/test/b.jpg"],
    ),
    "voc, train_val": (
        DEVKIT,
        {"ImageSets/Main/train_val.txt": "a", "ImageSets/Main/test.txt": "b"},
        ["JPEGImages/a.jpg", "JPEGImages/b.jpg"],
    ),
    "voc of trains from vott": (
        DEVKIT,
        {"ImageSets/Main/train_train.txt": "a 1", "ImageSets/Main/train_val.txt": "b 1"},
        ["JPEGImages/a.jpg", "JPEGImages/b.jpg"],
    ),
    "voc, a stray coco file": (
        "a.jpg a.xml b.jpg b.xml c.jpg d.jpg e.jpg",
        {"old.json": coco("c.jpg")},
        ["a.jpg b.jpg"] * 2,
    ),
    "coco, a stray yolo label": (
        "a.jpg a.txt b.jpg",
        CLASSES | {"set.json": coco("a.jpg", "b.jpg")},
        ["a.jpg b.jpg"] * 2,
    ),
    "yolo, a stray devkit": (
        YOLO + " old/JPEGImages/z.jpg old/Annotations/z.xml",
        {"data.yaml": YAML, "old/ImageSets/Main/train.txt": "z"},
        ["images/train/a.jpg", "images/val/b.jpg"],
    ),
    "yolo, its folder beside the yaml": (
        " ".join(f"set/{name}" for name in YOLO.split()),
        {"data.yaml": YAML + "path: /content/datasets/set"},
        ["set/images/train/a.jpg", "set/images/val/b.jpg"],
    ),
    "yolo, a note and the runs of a trainer": (
        YOLO + " runs/detect/val/b.jpg runs/detect/val/labels/b.txt",
        {"labels.txt": "cat", "labels/train/README.txt": "Drawn by Ann."},
        ["images/train/a.jpg", "images/val/b.jpg"],
    ),
    "coco from cvat, split afterwards": (
        "images/0.jpg images/1.jpg",
        {
            "annotations/instances_default.json": coco("0.jpg", "1.jpg"),
            "annotations/train.json": coco("0.jpg"),
            "annotations/val.json": coco("1.jpg"),
        },
        ["images/0.jpg", "images/1.jpg"],
    ),
    "coco, named from the top": (
        "train/0.jpg val/0.jpg",
        {f"{split}/boxes.json": coco(f"{split}/0.jpg") for split in ("train", "val")},
        ["train/0.jpg", "val/0.jpg"],
    ),
    "coco from label studio": (
        "images/0.jpg",
        {"result.json": coco("images/7/0.jpg", info={"contributor": "Label Studio"})},
        ["images/0.jpg"] * 2,
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_usual_splits(tmp_path, name):
    names, texts, expected = LAYOUTS[name]
    assert usual_splits(write(tmp_path, names, texts)) == expected
    whole = relative(brgpu.Dataset.open(tmp_path).images, tmp_path).split()
    assert len(whole) == len(set(whole)) and set(whole) >= set(" ".join(expected).split())


@pytest.mark.parametrize("name", ["roboflow voc", "yolo, validation", "coco from fiftyone"])
def test_a_split_answers_to_all_its_names_even_in_a_wrapping_folder(tmp_path, name):
    write(tmp_path / "archive/my set", *LAYOUTS[name][:2])
    found = [brgpu.Dataset.open(tmp_path, split).images for split in ("val", "valid", "Validation")]
    assert found[0] == found[1] == found[2]
    assert len(found[0]) == 1 and "/val" in found[0][0].removeprefix(str(tmp_path))


@pytest.mark.parametrize(
    ("names", "texts", "message"),
    [
        ("cam1/a.jpg cam2/a.xml", {}, "cam2/a.xml: there is no image"),
        ("door/a.jpg door/a.xml yard/a.xml", {}, "yard/a.xml: there is no image"),
        ("door/a.jpg yard/a.xml yard/b.jpg yard/b.xml", {}, "yard/a.xml: there is no image"),
        ("JPEGImages/door/a.jpg Annotations/yard/a.xml", {}, "yard/a.xml: there is no image"),
        ("train/a.jpg test/a.xml", {}, "test/a.xml: there is no image"),
        ("a.xml b.jpg b.xml old/a.jpg", {}, "a.xml: there is no image"),
        ("a.jpg a.png a.xml", {}, "a.xml could belong to"),
        ("a.jpg a.xml", {"xml/a.xml": XML.replace("cat", "dog")}, "Both .* describe"),
        ("c1/a.jpg c1/a.xml", {"ImageSets/Main/val.txt": "c2/a"}, "line 1: there is no XML file"),
        ("images/0.jpg data/0.jpg", {"set.json": coco("0.jpg")}, "0.jpg could be"),
        ("val/0.jpg images/1.jpg", {"val.json": coco("0.jpg", "1.jpg")}, "entry 2: .*another set"),
        ("images/val/a.jpg labels/val/a.txt", {"data.yaml": YAML}, "no split 'train'"),
    ],
)
def test_a_doubtful_pair_is_an_error(tmp_path, names, texts, message):
    write(tmp_path, names, texts)
    with pytest.raises(brgpu.BrgpuError, match=message):
        brgpu.Dataset.resolve(tmp_path, None, training=True)
        brgpu.Dataset.open(tmp_path)


def test_each_folder_of_labels_has_its_own_list_of_classes(tmp_path):
    lists = {"monday/classes.txt": "cat\ndog", "tuesday/classes.txt": "dog\ncat"}
    write(tmp_path, "monday/a.jpg monday/a.txt tuesday/a.jpg tuesday/a.txt", lists)
    assert brgpu.Dataset.open(tmp_path).labels == [["cat"], ["dog"]]


@pytest.mark.parametrize("encoding", ["gb2312", "GBK", "Shift_JIS", "big5", "euc-kr", "utf-16"])
def test_xml_in_its_declared_encoding(tmp_path, encoding):
    xml = f"<?xml version='1.0' encoding='{encoding}'?>" + voc_xml([("人", (11, 21, 50, 60))])
    data = brgpu.Dataset.open(write(tmp_path, "a.jpg", {"a.xml": xml.encode(encoding)}))
    assert (data.labels, data.boxes[0].tolist()) == ([["人"]], [BOX])


@pytest.mark.parametrize(
    "xml",
    [
        XML.replace("<object>", "<objects><object>").replace("</object>", "</object></objects>"),
        XML.replace("<annotation>", "<annotation xmlns='urn:voc'>"),
        XML.replace("</name>", "</name><difficult>No</difficult>"),
        "\n  <?xml version='1.0' encoding='UTF-8'?><!-- by a script -->" + XML,
    ],
)
def test_xml_as_scripts_write_it(tmp_path, xml):
    data = brgpu.Dataset.open(write(tmp_path, "a.jpg", {"a.xml": xml}))
    assert (data.counts(), data.boxes[0].tolist()) == ({"cat": 1}, [BOX])


def test_an_image_that_coco_lists_for_each_box_is_one_image(tmp_path):
    document = json.loads(coco("a.jpg", "a.jpg", "a.jpg"))
    document["annotations"][2]["bbox"] = [1, 2, 3, 4]
    data = brgpu.Dataset.open(write(tmp_path, "a.jpg", {"set.json": json.dumps(document)}))
    assert [boxes.tolist() for boxes in data.boxes] == [[BOX, [1, 2, 4, 6]]]


def test_a_broken_file_does_not_give_way_to_a_stray(tmp_path):
    write(tmp_path, "a.jpg a.xml b.jpg", {"set.json": coco("a.jpg", "b.jpg")[:-9]})
    with pytest.raises(brgpu.BrgpuError, match="cannot be read as JSON"):
        brgpu.Dataset.open(tmp_path)


def test_classes_that_are_only_counted_are_named_as_by_ultralytics(tmp_path):
    write(tmp_path, YOLO, {"data.yaml": YAML.replace("names: [cat]", "nc: 2")})
    assert brgpu.Dataset.open(tmp_path).counts() == {"class_0": 2, "class_1": 0}


def test_a_list_of_frames_takes_linear_work(tmp_path, monkeypatch):
    frames = [f"video{i}/0" for i in range(60)]
    names = " ".join(f"Data/{frame}.jpg Annotations/{frame}.xml" for frame in frames)
    write(tmp_path, names, {"ImageSets/train.txt": "\n".join(frames[::2])})
    place = Mock(side_effect=Pairing.place)
    monkeypatch.setattr(Pairing, "place", lambda *arguments: place(*arguments))
    data = brgpu.Dataset.open(tmp_path, "train")
    assert relative(data.images, tmp_path).split() == [f"Data/{f}.jpg" for f in frames[::2]]
    assert place.call_count < 10 * len(frames)


def test_a_new_format_is_one_entry_in_the_table(tmp_path, monkeypatch):
    class Table(Annotations):
        splits = ()

        @classmethod
        def in_folder(cls, folder):
            return cls(folder) if (folder / "boxes.csv").exists() else None

        def count_described(self, image_stems):
            return len(self.read(None, None).entries)

        def read(self, split, frame):
            file, name, *box = (self.path / "boxes.csv").read_text().split(",")
            header = Header.read(str(self.path / "images" / file))
            boxes = header.to_upright([list(map(float, box))], "upright")
            return Reading([Entry(header.path, header.size, boxes, [name], [False])])

    def write_table(items, ids):
        ((entry, file, _),) = items
        return {"boxes.csv": ",".join(map(str, [file, *entry.names, *entry.boxes[0].tolist()]))}

    monkeypatch.setitem(FORMATS, "csv", Format(Table, write_table))
    data = brgpu.Dataset.open(write(tmp_path / "voc", "a.jpg a.xml"))
    data.export(tmp_path / "out", "csv")
    assert brgpu.Dataset.open(tmp_path / "out") == data
