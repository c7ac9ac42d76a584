"""Spellings of one class, and classes that only look alike."""

import json
from types import SimpleNamespace

import pytest
import torch

import brgpu
from brgpu.metrics.boxes import class_precisions, rank_detections
from brgpu.metrics.coco import coco_precisions
from tests.datasets.trees import BOX, ROW, coco, write
from tests.helpers import voc_xml


def labelled(labels, **options):
    """Return a dataset with one image and one box for each label."""
    images = [torch.zeros(3, 80, 100)] * len(labels)
    return brgpu.Dataset(images, [[BOX]] * len(labels), [[name] for name in labels], **options)


def in_each_format(folder, labels):
    """Yield a dataset of one image with these labels, from each kind of source."""
    classes = list(dict.fromkeys(labels))
    document = json.loads(coco("a.jpg"))
    document["categories"] = [{"id": i, "name": name} for i, name in enumerate(classes)]
    box = document["annotations"].pop()
    document["annotations"] = [box | {"category_id": classes.index(name)} for name in labels]
    rows = "".join(f"{classes.index(name)}{ROW[1:]}" for name in labels)
    sources = [
        {"a.xml": voc_xml([(name, BOX) for name in labels])},
        {"set.json": json.dumps(document)},
        {"a.txt": rows, "classes.txt": "\n".join(classes)},
    ]
    for i, texts in enumerate(sources):
        yield brgpu.Dataset.open(write(folder / str(i), "a.jpg", texts))
    yield labelled(labels)


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("kangaroo", "Kangaroo"),
        ("TV", "tv"),
        ("T-shirt", "t-shirt"),
        ("red fox", "red\u00a0fox"),
        ("red fox", "Red  fox\u200b"),
        ("caf\u00e9", "CAFE\u0301"),
    ],
)
def test_spellings_are_one_class(tmp_path, usual, other):
    for data in in_each_format(tmp_path, [other, usual, usual]):
        assert data.counts() == {usual: 3}


@pytest.mark.parametrize("pair", [("a", "A"), ("letter_b", "letter_B"), ("e", "é"), ("año", "ano")])
def test_letters_and_accents_tell_classes_apart(tmp_path, pair):
    for data in in_each_format(tmp_path, pair):
        assert data.counts() == dict.fromkeys(pair, 1)
        assert data.only([pair[1]]).counts() == {pair[1]: 1}


def test_classes_that_a_program_lists_are_kept():
    data = labelled(["Apple", "apple", "PEAR"], classes=["apple", "Apple", "pear"])
    assert data.counts() == {"apple": 1, "Apple": 1, "pear": 1}
    with pytest.raises(brgpu.BrgpuError, match="Unknown class 'APPLE'"):
        data.only(["APPLE"])


def test_only_takes_any_spelling():
    data = labelled(["Café noir", "tea"]).only(["cafe\u00a0NOIR"])
    assert (data.classes, data.labels) == (["Café noir"], [["Café noir"], []])


@pytest.mark.parametrize(
    ("truth", "said", "classes", "expected"),
    [
        (["Kangaroo", "cafe"], ["kangaroo", "café"], ["kangaroo", "café"], [1, 1]),
        (["red fox"], ["red\u00a0fox"], ["red\u00a0fox"], [1]),
        (["a", "A"], ["A", "a"], ["a", "A"], [0, 0]),
        (["A", "a"], ["a", "a"], ["a"], [0.5]),
    ],
)
def test_a_detector_and_a_dataset_agree(truth, said, classes, expected):
    found = [
        SimpleNamespace(boxes=torch.tensor([BOX]), scores=torch.ones(1), labels=[name])
        for name in said
    ]
    data, expected = labelled(truth), dict(zip(classes, expected, strict=True))
    assert class_precisions(rank_detections(found, data, classes), "voc10") == expected
    assert coco_precisions(found, data, classes) == expected
    assert data.labels == [[name] for name in truth]
