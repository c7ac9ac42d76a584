"""A detector among torch's modules, datasets and loaders."""

import copy
import io
import itertools
import math
import pickle

import pytest
import safetensors.torch
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import brgpu
from tests.detection.samples import Samples, as_columns


@pytest.fixture(scope="module")
def neural(scenes, tiny_dinov2):
    options = {"model": tiny_dinov2, "resolution": 112, "batch": 2, "from_scratch": True}
    return brgpu.Detector.train(scenes[:8], steps=2, max_calls=100, device="cpu", **options)


@pytest.fixture(scope="module")
def images(unseen):
    return [image for image, _ in unseen[:3]]


def boxes_of(results):
    return [(found.boxes.tolist(), found.labels) for found in results]


@pytest.mark.parametrize("which", ["detector", "neural"])
def test_the_module_gives_what_detect_does(which, request, images, device):
    detector = request.getfixturevalue(which)
    module = detector.as_module(threshold=-math.inf).to(device)
    assert not module.training and next(module.parameters()).device == device
    expected = [
        {
            "boxes": found.boxes,
            "scores": found.scores,
            "labels": torch.tensor([detector.classes.index(name) + 1 for name in found.labels]),
        }
        for found in detector.to(device).detect(images, threshold=-math.inf)
    ]
    assert all(len(output["boxes"]) for output in expected)
    torch.testing.assert_close(module(images), expected)
    outputs = module(torch.stack(images).to(device))
    assert {value.device for output in outputs for value in output.values()} == {device}
    torch.testing.assert_close(outputs, expected, check_device=False)


@pytest.mark.parametrize("which", ["detector", "neural"])
def test_the_module_survives_copies_dtypes_and_its_state_dict(which, request, images):
    detector = request.getfixturevalue(which)
    module = detector.as_module(threshold=-math.inf)
    expected = module(images[:1])
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    blank = detector.as_module(threshold=9)
    assert not len(blank(images[:1])[0]["boxes"])
    for parameter in blank.parameters():
        parameter.zero_()
    blank.load_state_dict(safetensors.torch.load(safetensors.torch.save(module.state_dict())))
    twins = [blank, torch.load(file, weights_only=False), pickle.loads(pickle.dumps(module))]
    twins += [copy.deepcopy(module).half(), copy.deepcopy(module).to(torch.float64).train()]
    for twin in twins:
        with torch.inference_mode(), torch.autocast("cpu"):
            torch.testing.assert_close(twin(images[:1]), expected, rtol=0, atol=0)


def test_the_module_takes_what_torchvisions_take(detector, images):
    module = detector.as_module()
    assert module([]) == []
    nothing, found = module([torch.zeros(3, 40, 90), images[0].double().requires_grad_()], [{}, {}])
    assert nothing["boxes"].shape == (0, 4) and nothing["labels"].dtype == torch.int64
    torch.testing.assert_close(found, module(images[:1])[0])
    for bad, message in (
        (images[0], "list of"),
        (["a.jpg"], "str"),
        ([images[0] - 2], "Normalize"),
    ):
        with pytest.raises(brgpu.BrgpuError, match=message):
            module(bad)
    with pytest.raises(brgpu.BrgpuError, match="no losses"):
        module.train()(images, [{}] * 3)


def test_every_kind_of_loader_gives_each_image_once(detector, unseen, images):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(pairs)

    pairs = [(image, {"boxes": torch.ones(1, 4), "labels": torch.ones(1)}) for image in images]
    photos = [(Image.open(path), {}) for path in unseen.images[:3]]
    expected = boxes_of(detector.detect(unseen.images[:3]))
    sources = [unseen[:3], Subset(unseen, range(3)), TensorDataset(torch.stack(images)), Stream()]
    for items in (images, pairs, unseen.images[:3]):
        sources += [DataLoader(items, 2), DataLoader(items, None)]
        sources += [DataLoader(items, 2, collate_fn=list)]
    sources += [DataLoader(items, 2, collate_fn=as_columns) for items in (pairs, photos)]
    for source in sources:
        assert boxes_of(detector.detect(source)) == expected


def test_a_name_or_mask_beside_each_image_is_not_taken_for_one(neural, unseen, images):
    expected = boxes_of(neural.detect(images, threshold=0))
    assert expected[0] != expected[1] != expected[2]
    masks = [image[:1].byte() for image in images]
    photos = [Image.open(path) for path in unseen.images[:3]]
    for columns in (
        (images, unseen.images[:3]),
        (images, masks),
        (photos, [photo.convert("P") for photo in photos]),
    ):
        pairs = list(zip(*columns, strict=True))
        for size, collate in itertools.product((2, 3), (list, as_columns)):
            loader = DataLoader(pairs, size, collate_fn=collate)
            assert boxes_of(neural.detect(loader, threshold=0)) == expected


def test_a_torch_dataset_trains_the_same_detector_and_keeps_its_labels(scenes, unseen, detector):
    labels = {"cat": 3, "cup": 17}
    options = {"vocabulary": detector.features, "rounds": 1, "device": "cpu"}
    loader = DataLoader(Samples(scenes[:15], labels), 4, shuffle=True, collate_fn=as_columns)
    trained = brgpu.Detector.train(loader, **options)
    plain = brgpu.Detector.train(scenes[:15], classes=list(labels), **options)
    torch.testing.assert_close(trained.ranking.bundle().tensors, plain.ranking.bundle().tensors)
    test = Samples(unseen[:6], labels)
    assert trained.evaluate(test).map == plain.evaluate(unseen[:6]).map > 0
    (output,) = trained.as_module(threshold=-math.inf)([test[2][0]])
    (found,) = plain.detect(unseen.images[2], threshold=-math.inf)
    assert len(found) and output["labels"].tolist() == [labels[name] for name in found.labels]
    with pytest.raises(brgpu.BrgpuError, match="training images"):
        trained.evaluate(loader)


def test_bare_labels_are_the_detectors_classes(detector, unseen):
    labels = {name: label for label, name in detector.label_names.items()}
    assert detector.evaluate(Samples(unseen[:6], labels)) == detector.evaluate(unseen[:6])


def test_reordered_detections_are_cut_by_score():
    scores = torch.tensor([0.9, 0.5, 0.1])
    found = brgpu.Detections(torch.arange(12.0).view(3, 4), scores, [*"abc"], 7, torch.arange(3))
    assert found[::-1].above(0.3).labels == ["b", "a"]
    assert found[[]].boxes.shape == (0, 4) and not found.above(1).above(0)
    assert found[1] in found and list(reversed(found)) == [found[2], found[1], found[0]]
    for key in (3, [True, False]):
        with pytest.raises(IndexError):
            found[key]


def test_detections_without_an_image_show_as_text():
    found = brgpu.Detections(torch.ones(1, 4), torch.ones(1), ["a"], 4, torch.ones(1))
    assert found._repr_jpeg_() is None
    with pytest.raises(brgpu.BrgpuError, match="no image"):
        found.draw()
