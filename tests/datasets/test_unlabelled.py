"""An image without a label file is not known to be empty."""

import pytest
import torch

import brgpu
from tests.datasets.trees import relative, write


def half_labelled(folder, labelled, unlabelled, suffix=".txt"):
    names = [f"{i}.jpg {i}{suffix}" for i in range(labelled)]
    names += [f"new{i}.jpg" for i in range(unlabelled)]
    return write(folder, " ".join(names), {"classes.txt": "cat"})


@pytest.mark.parametrize("suffix", [".txt", ".xml"])
def test_training_keeps_them_apart(tmp_path, suffix):
    data = brgpu.Dataset.resolve(half_labelled(tmp_path, 2, 2, suffix), None, training=True)
    assert relative(data.images, tmp_path) == "0.jpg 1.jpg"
    for derived in (data, data.subset([0]), data.only(["cat"])):
        assert relative(derived.unlabelled, tmp_path) == "new0.jpg new1.jpg"


def test_evaluation_takes_under_a_fifth_as_background(tmp_path):
    data = brgpu.Dataset.resolve(half_labelled(tmp_path, 5, 1), None, training=False)
    assert (data.labels, data.unlabelled) == ([["cat"]] * 5 + [[]], [])


def test_evaluation_asks_from_a_fifth(tmp_path):
    half_labelled(tmp_path, 4, 1)
    for given in (tmp_path, brgpu.Dataset.open(tmp_path).only(["cat"])):
        with pytest.raises(brgpu.BrgpuError, match=r"1 of 5 images .* --unlabelled"):
            brgpu.Dataset.resolve(given, None, training=False)
    for choice, count in (("background", 5), ("skip", 4)):
        opened = brgpu.Dataset.open(tmp_path, unlabelled=choice)
        assert len(brgpu.Dataset.resolve(opened, None, training=False)) == count
        assert (
            len(brgpu.Dataset.resolve(tmp_path, None, training=False, unlabelled=choice)) == count
        )
    assert (
        len(brgpu.Dataset.resolve(brgpu.Dataset.open(tmp_path).subset([0]), None, training=False))
        == 1
    )


def test_a_voc_image_without_xml_is_evaluated_only_if_it_is_listed(tmp_path):
    half_labelled(tmp_path, 5, 2, ".xml")
    assert len(brgpu.Dataset.resolve(tmp_path, None, training=False)) == 5
    write(tmp_path, texts={"ImageSets/Main/val.txt": "0\n1\n2\n3\n4\nnew1"})
    assert brgpu.Dataset.resolve(tmp_path, None, training=False).labels == [["cat"]] * 5 + [[]]


def test_a_picture_in_which_nothing_was_found_is_empty_only_on_request():
    image = torch.zeros(3, 40, 40)
    found = [
        brgpu.Detections(
            torch.tensor([[5.0, 5, 20, 20]] * n).view(n, 4),
            torch.ones(n),
            ["cat"] * n,
            0,
            torch.zeros(n),
            image=image,
            size=(40, 40),
        )
        for n in (0, 1)
    ]
    assert brgpu.Dataset.from_detections(found).labels == [["cat"]]
    assert brgpu.Dataset.from_detections(found, empty=True).labels == [[], ["cat"]]
