"""What is wrong is named in one line, and what is merely unusual works."""

import copy
import math
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import brgpu
from brgpu.encoding.registry import make_encoder
from brgpu.images.load import load_image
from brgpu.pictures.save import save_drawing

Detector = brgpu.Detector


@pytest.fixture(scope="module")
def neural(scenes, tiny_dinov2):
    options = {"resolution": np.int64(112), "batch": 2.0, "from_scratch": np.True_, "steps": 2}
    with torch.inference_mode():
        return Detector.train(
            scenes.subset(range(4)), model=Path(tiny_dinov2), device="cpu", **options
        )


def copies(thing, folder):
    torch.save(thing, folder / "saved.pt")
    saved = torch.load(folder / "saved.pt", weights_only=False)
    return [saved, pickle.loads(pickle.dumps(thing)), copy.deepcopy(thing)]


@pytest.mark.parametrize("which", ["detector", "neural"])
def test_a_used_detector_can_be_pickled_and_copied(which, request, scenes, unseen, tmp_path):
    used = request.getfixturevalue(which).searching(max_calls=100)
    expected = used.detect(unseen.images[0], threshold=-math.inf)
    assert len(expected[0]) and copies(expected, tmp_path) == [expected] * 3
    for twin in copies(used, tmp_path):
        assert twin.detect(unseen.images[0], threshold=-math.inf) == expected
        assert twin.seen.holds(scenes.images[0])
    copies(used.features, tmp_path)
    used.save(tmp_path / "model")


def test_a_used_encoder_can_be_pickled_and_copied(encoder, tiny_dinov2, unseen, tmp_path):
    for used in (encoder, make_encoder(tiny_dinov2, [], torch.device("cpu"))):
        pixels = load_image(unseen.images[0], used.fit_size).pixels[None]
        expected = used.encode(pixels)
        for twin in copies(used, tmp_path):
            assert twin.identity == used.identity and torch.equal(twin.encode(pixels), expected)


def test_a_data_module_can_be_sent_to_another_process(scenes):
    assert len(pickle.loads(pickle.dumps(brgpu.DetectorDataModule(scenes))).data) == len(scenes)


def test_detections_can_be_indexed_and_masked():
    scores = torch.tensor([0.9, 0.5, 0.1])
    found = brgpu.Detections(torch.arange(12.0).view(3, 4), scores, [*"abc"], 7, torch.arange(3))
    assert found[-1].boxes.tolist() == [[8, 9, 10, 11]]
    assert found[:2] == found[scores > 0.3] == found[[0, 1]] != found
    assert [one.labels for one in found] == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d, data: Detector.load(None), "by its path, not as NoneType"),
        (lambda d, data: d.save(5), "by its path, not as int"),
        (lambda d, data: Detector.train(None), "A dataset is a path or"),
        (lambda d, data: Detector.train(data, val=data.images), "not list"),
        (lambda d, data: Detector.train(data, val_split="val"), "give val too"),
        (lambda d, data: Detector.train(data, classes=[0]), "classes must be names"),
        (lambda d, data: Detector.train(data, ranker=5), "ranker is a name"),
        (lambda d, data: Detector.train(data, task_map=5), "task_map is a name"),
        (lambda d, data: Detector.train(data, vocabulary=d), r"\.features, not Detector"),
        (lambda d, data: Detector.train(data, steps=2.5), "steps must be a whole number"),
        (lambda d, data: Detector.train(data, flips="no"), "flips must be True or False"),
        (lambda d, data: Detector.train(data, model=None), "model must be a name"),
        (lambda d, data: Detector.train(data, device=["cpu"]), "Unknown device"),
        (lambda d, data: d.searching(stop=math.nan), "stop must be a number"),
        (lambda d, data: d.detect(None), "images is None"),
        (lambda d, data: d.detect([None]), "not NoneType"),
        (lambda d, data: d.detect(data.images, threshold="0.5"), "threshold must be a number"),
        (lambda d, data: d.evaluate(data.images), "not list"),
        (lambda d, data: d.evaluate(data.subset([])), "has no images"),
        (lambda d, data: d.evaluate(data, metric=None), "metric"),
    ],
)
def test_a_wrong_argument_is_named(detector, unseen, call, message):
    with pytest.raises(brgpu.BrgpuError, match=message):
        call(detector, unseen)


def test_a_sparse_image_is_read(detector, unseen):
    pixels = load_image(unseen.images[0]).pixels
    assert detector.detect(pixels.to_sparse()) == detector.detect(pixels)


def test_other_programs_checkpoints_are_named(detector, tmp_path):
    torch.save({"state_dict": {}}, tmp_path / "foreign.ckpt")
    torch.save(detector, tmp_path / "pickled.pt")
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("a.txt", "a")
    causes = {"foreign.ckpt": "not a checkpoint of", "pickled.pt": "pickled", "photos.zip": "no br"}
    for name, cause in causes.items():
        with pytest.raises(brgpu.BrgpuError, match=f"{name}.*{cause}"):
            Detector.load(tmp_path / name)


def test_a_run_that_reads_nothing_is_an_error(detector, scenes, tmp_path):
    save_drawing(Image.open(scenes.images[0]), tmp_path / "drawn.jpg")
    with pytest.raises(brgpu.BrgpuError, match="own drawings"):
        detector.detect(tmp_path)
    (broken := tmp_path / "broken").mkdir()
    (broken / "a.jpg").write_text("broken")
    with pytest.raises(brgpu.BrgpuError, match=r"Every image was skipped.*a\.jpg"):
        detector.detect(broken)
    with pytest.raises(brgpu.BrgpuError, match=r"No background photo can be read.*a\.jpg"):
        brgpu.DetectorDataModule(scenes, background=broken).background_maps(detector.features, 0)
    assert detector.detect([]) == []


def test_a_hit_whose_file_holds_another_picture_can_be_skipped(detector, unseen):
    class Replaced:
        def __fspath__(self):
            raise brgpu.errors.ImageError("a.jpg", "it is another picture now")

    images = [Replaced(), unseen.images[0]]
    assert [found.path for found in detector.stream(images, skip=True)] == images[1:]
    with pytest.raises(brgpu.BrgpuError, match="another picture"):
        detector.detect(images)
