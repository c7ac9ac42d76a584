"""A dataset as a collection, and to and from torchvision's detection format."""

import copy
import gc
import os
import pickle

import pytest
import torch
from PIL import Image
from torch.utils import data as torch_data
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

from brgpu import Dataset
from brgpu.errors import BrgpuError

BOX = [4, 6, 14, 20]


def picture(shade=255):
    pixels = torch.zeros(3, 24, 40, dtype=torch.uint8)
    pixels[:, 6:20, 4:14] = shade
    return pixels


class Squares(torch_data.Dataset):
    """A bright box on black for each label."""

    def __init__(self, labels, transform=None, **extra):
        self.labels = labels
        self.transform = transform or (lambda *sample: sample)
        self.extra = extra

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        boxes = tv_tensors.BoundingBoxes([BOX], format="XYXY", canvas_size=(24, 40))
        target = {"boxes": boxes, "labels": torch.tensor([self.labels[row]])} | self.extra
        return self.transform(tv_tensors.Image(picture(255 - row)), target)


class Stream(torch_data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.fixture
def data():
    return Dataset(
        [picture(255 - row) for row in range(3)],
        [[BOX, [0, 0, 3, 3]], [], [BOX]],
        [["dog", "cat"], [], ["cat"]],
        ignore=[[False, True], [], [False]],
    )


def test_an_item_is_in_torchvisions_format(data):
    image, target = data[0]
    assert image.dtype == torch.float32 and torch.equal(image, picture() / 255)
    assert target["labels"].tolist() == [2, 1] and target["iscrowd"].tolist() == [0, 1]
    _, flipped = v2.RandomHorizontalFlip(1)(image, target)
    assert flipped["boxes"][0].tolist() == [26, 6, 36, 20]
    _, empty = data[torch.tensor(-2)]
    assert empty["boxes"].shape == (0, 4) and empty["labels"].dtype == torch.int64
    target["boxes"] += 1
    assert data.boxes[0][0].tolist() == BOX
    assert [len(target["labels"]) for _, target in data] == [2, 0, 1]


def test_rows_give_a_dataset_and_datasets_compare(data):
    assert data[::2] == data[[0, -1]] == data[torch.tensor([True, False, True])]
    assert data[::2].labels == [["dog", "cat"], ["cat"]] and data[:0].classes == data.classes
    assert data == copy.deepcopy(data) != data[::-1] and data != data.only(["cat"]) != "cat"
    assert Dataset([picture(1)], [[]], [[]]) != Dataset([picture(2)], [[]], [[]])
    with pytest.raises(IndexError):
        data[3]


def test_our_own_dataset_comes_back_through_torchs_wrappers(data):
    assert Dataset.from_torch(torch_data.Subset(data, [2, 0])) == data[[2, 0]]
    assert Dataset.from_torch(torch_data.DataLoader(data[:1] + data[1:], 2, shuffle=True)) == data
    assert Dataset.from_torch(Stream([data[2], data[1]]), data.classes) == data[[2, 1]]


@pytest.mark.parametrize(
    "labels, classes, names, all_names",
    [
        ([1, 2], ["a", "b"], ["a", "b"], ["a", "b"]),
        ([1, 0], ["__background__", "a", "b"], ["a", None], ["a", "b"]),
        ([3, 1], ["background", "a", "N/A", "b"], ["b", "a"], ["a", "b"]),
        ([0, 7], {7: "b", 0: "a"}, ["a", "b"], ["a", "b"]),
        ([3, 1], None, ["3", "1"], ["1", "2", "3"]),
    ],
)
def test_labels_name_their_classes(labels, classes, names, all_names):
    data = Dataset.from_torch(Squares(labels), classes)
    assert data.labels == [[name] if name else [] for name in names]
    assert data.classes == all_names


@pytest.mark.parametrize(
    "dataset, classes, message",
    [
        (Squares([1, 0]), ["a", "b"], "Item 1: a box has the label 0"),
        (Squares([0]), None, "label 0"),
        (Squares([3]), ["a", "b"], "label 3 has no class"),
        (Squares([1.5]), None, "whole number"),
        (Squares([1]), {"a": 1}, "from each label to its name"),
        (Squares([1], iscrowd=[1, 0]), None, "2 iscrowd"),
        (Squares([1], lambda image, target: (image / 99 - 2, target)), None, "Normalize"),
        (Squares([1], lambda image, target: (image, 3)), None, "is not .image"),
        (Squares([]), None, "no images"),
        (7, None, "int is neither"),
    ],
)
def test_faults_are_named(dataset, classes, message):
    with pytest.raises(BrgpuError, match=message):
        Dataset.from_torch(dataset, classes)


def test_boxes_and_pixels_are_of_one_draw():
    transform = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomZoomOut(p=1), v2.ToPILImage()])
    data = Dataset.resolve(Squares([1] * 8, transform, iscrowd=[1]), None, training=True)
    for image, target in [*data, *data]:
        ys, xs = image[0].nonzero().T
        assert target["boxes"].tolist() == [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]]
        assert target["iscrowd"].tolist() == [1]


def test_pixels_wait_on_the_disk_while_they_are_used():
    part = copy.deepcopy(Dataset.from_torch(Squares([1, 1]))[1:])
    gc.collect()
    assert torch.equal(pickle.loads(pickle.dumps(part))[0][0], picture(254) / 255)
    folder = os.path.dirname(part.images[0])
    del part
    gc.collect()
    assert not os.path.exists(folder)


@pytest.mark.parametrize(
    "options, rows",
    [
        ({"batch_size": 3, "shuffle": True, "drop_last": True}, [1, 2, 3, 4]),
        ({"sampler": torch_data.SubsetRandomSampler([3, 1])}, [2, 4]),
        ({"sampler": torch_data.WeightedRandomSampler([1, 0, 1, 1], 1)}, [1, 3, 4]),
        ({"batch_sampler": [[2], [0, 2]]}, [1, 3]),
        ({"batch_size": None}, [1, 2, 3, 4]),
    ],
)
def test_a_loader_gives_the_rows_that_it_can_draw(options, rows):
    loader = torch_data.DataLoader(Squares([1, 2, 3, 4]), collate_fn=repr, **options)
    assert Dataset.from_torch(loader).labels == [[str(row)] for row in rows]


def test_exif_does_not_turn_the_pixels_away_from_their_boxes(tmp_path):
    exif = Image.Exif()
    exif[0x112] = 6
    v2.functional.to_pil_image(picture()).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as image:
        data = Dataset.from_torch(Stream([(image, {"boxes": [BOX], "labels": ["cat"]})]))
    assert torch.equal(data[0][0], picture() / 255) and data.classes == ["cat"]


def test_wrapped_coco_keeps_its_names_ids_and_files(data, tmp_path):
    data.category_ids = {"cat": 0, "dog": 18}
    data.export(tmp_path / "coco")
    coco = datasets.CocoDetection(tmp_path / "coco/images", tmp_path / "coco/annotations.json")
    with pytest.raises(BrgpuError, match="wrap_dataset_for_transforms_v2"):
        Dataset.from_torch(coco)
    wrapped = datasets.wrap_dataset_for_transforms_v2(coco, ["boxes", "labels", "iscrowd"])
    read = Dataset.from_torch(torch_data.Subset(wrapped, [0, 1, 2]))
    opened = Dataset.open(tmp_path / "coco")
    assert read == opened and read.images == opened.images
    assert read.category_ids == data.category_ids
    with pytest.raises(BrgpuError, match="'cat' the label 1, but the dataset gives it 0"):
        Dataset.from_torch(wrapped, ["cat", "dog"])


def test_wrapped_voc_keeps_its_names(data, tmp_path):
    data[::2].export(tmp_path / "VOCdevkit/VOC2012", "voc")
    wrapped = datasets.wrap_dataset_for_transforms_v2(datasets.VOCDetection(tmp_path))
    read = Dataset.from_torch(wrapped)
    assert sorted(read.labels) == [["cat"], ["dog", "cat"]] and len(read.classes) == 20


@pytest.mark.parametrize("white", [1, 255])
def test_what_resizing_overshoots_is_clipped_and_not_stretched(white):
    image = torch.tensor([-0.1, 0.0, 0.2, 1.0, 1.1]).expand(3, 5, 5) * white
    pixels, _ = Dataset.from_torch([(image, {"boxes": [], "labels": []})])[0]
    assert (pixels[0, 0] * 255).round().tolist() == [0, 0, 51, 255, 255]


def test_our_own_labels_take_new_names_and_always_start_at_1(data):
    assert Dataset.from_torch(data, ["Katze", "Hund"]).labels == [["Hund", "Katze"], [], ["Katze"]]
    odd = Dataset([picture()], [[BOX, BOX]], [["background", "cat"]])
    assert Dataset.from_torch(torch_data.Subset(odd, [0])) == odd
