"""A detector is not measured on its training images, in whatever form they come back."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image

import brgpu
from brgpu.detection.seen import SeenImages
from brgpu.images.load import Moment, load_image
from tests.helpers import write_video

BOX = [20, 20, 60, 60]


def boxed(images, boxes=None):
    boxes = boxes or [BOX] * len(images)
    return brgpu.Dataset(images, [[box] for box in boxes], [["a"]] * len(images))


def empty(images):
    return brgpu.Dataset(images, [[]] * len(images), [[]] * len(images), classes=["a"])


def recognised(training, others):
    seen = SeenImages.from_bundle(SeenImages.of(training).bundle())
    return seen.recognise(others, ["a"])


def joined(*parts):
    return brgpu.Dataset.from_entries([entry for part in parts for entry in part.entries])


def test_training_images_are_left_out_and_counted(detector, scenes, unseen, tmp_path):
    detector.save(tmp_path / "model")
    loaded = brgpu.Detector.load(tmp_path / "model", device="cpu").searching(threshold=0.2)
    fair = unseen.subset(range(6))
    mixed = joined(scenes.subset(range(5)), fair)
    result = loaded.evaluate(mixed)
    assert (result.images, result.left_out) == (6, 5)
    assert result.ap == detector.evaluate(fair).ap
    everything = loaded.evaluate(mixed, include_training=True)
    assert (everything.images, everything.left_out) == (11, 0)
    with pytest.raises(brgpu.BrgpuError, match="the others have no box"):
        loaded.evaluate(joined(scenes.subset([0]), unseen.subset([4])))


def test_every_image_is_remembered():
    pixels = np.random.default_rng(0).integers(256, size=(600, 16, 16, 3), dtype=np.uint8)
    assert recognised(empty(pixels[:500]), empty(pixels)) == [True] * 500 + [False] * 100


def test_names_tags_and_containers_do_not_count(scenes, tmp_path):
    original = scenes.images[0]
    content = Path(original).read_bytes()
    (tmp_path / "tagged.jpg").write_bytes(content[:2] + b"\xff\xfe\x00\x06note" + content[2:])
    Image.open(original).save(tmp_path / "lossless.png")
    forms = [
        shutil.copy(original, tmp_path / "renamed.jpg"),
        tmp_path / "tagged.jpg",
        tmp_path / "lossless.png",
        Image.open(original),
        np.array(Image.open(original)),
        load_image(original).pixels / 255,
    ]
    for form in forms:
        assert recognised(empty([form]), empty([*forms, scenes.images[1]])) == [True] * 6 + [False]


@pytest.mark.parametrize("kind", ["coco", "voc"])
def test_an_export_is_its_source_even_with_other_boxes(scenes, tmp_path, kind):
    photos = [Image.open(path) for path in scenes.images[:6]]
    exif = Image.Exif()
    exif[274] = 6
    photos[0].save(tmp_path / "turned.jpg", exif=exif)
    photos[1].save(tmp_path / "turned.png", exif=exif)
    photos[2].save(tmp_path / "palette.gif")
    photos[3].save(tmp_path / "other.jfif", "JPEG")
    clip = write_video(tmp_path / "clip.mp4", [np.array(photos[4])] * 3)
    sources = [*(tmp_path / n for n in ("turned.jpg", "turned.png", "palette.gif", "other.jfif"))]
    sources += [Moment(clip, 0.1), photos[5]]
    boxed(sources).export(tmp_path / "out", kind)
    exported = brgpu.Dataset.open(tmp_path / "out")
    assert recognised(empty(sources), exported) == [True] * 6
    assert recognised(exported, empty(sources)) == [True] * 6


@pytest.mark.parametrize(("size", "quality"), [(None, 70), ((640, 640), 75), ((200, 150), 90)])
def test_another_programs_copy_is_known_by_its_look_and_boxes(scenes, tmp_path, size, quality):
    paths, boxes = [], []
    for i, path in enumerate(scenes.images[:12]):
        photo = Image.open(path)
        copy = photo.resize(size or photo.size)
        paths.append(tmp_path / f"{i}.jpg")
        copy.save(paths[-1], quality=quality)
        boxes.append((np.array(BOX) * np.tile(np.divide(copy.size, photo.size), 2)).round())
    assert recognised(boxed(scenes.images[:8]), boxed(paths, boxes)) == [True] * 8 + [False] * 4


@pytest.mark.parametrize("speed", [0, 1, 10])
@pytest.mark.parametrize("source", ["files", "video"])
def test_a_fixed_cameras_other_frames_are_measured_on(scenes, tmp_path, speed, source):
    rng = np.random.default_rng(0)
    backdrop = np.array(Image.open(scenes.images[4]))
    frames, boxes = [], []
    for i in range(6):
        frame = (backdrop + rng.normal(0, 6, backdrop.shape)).clip(0, 255).astype(np.uint8)
        x = 20 + speed * i
        frame[20:40, x : x + 20] = 255
        frames.append(frame)
        boxes.append([x, 20, x + 20, 40])
    if source == "video":
        clip = write_video(tmp_path / "clip.mp4", frames)
        images = [Moment(clip, i / 10) for i in range(6)]
    else:
        images = [tmp_path / f"{i}.jpg" for i in range(6)]
        for frame, path in zip(frames, images, strict=True):
            Image.fromarray(frame).save(path)
    for count in (1, 3):
        found = recognised(boxed(images[:count], boxes[:count]), boxed(images, boxes))
        assert found == [True] * count + [False] * (6 - count)


def test_an_older_detector_uses_the_files_that_it_holds(detector, scenes, tmp_path):
    bundle = detector.bundle()
    del bundle.settings["seen"]
    contents = [Path(path).read_bytes() for path in scenes.images[:2]]
    files = [[len(content), hashlib.sha256(content).hexdigest()[:12]] for content in contents]
    bundle.settings["origin"] = {"files": files}
    brgpu.Detector.from_bundle(bundle).save(tmp_path / "saved again")
    older = brgpu.Detector.load(tmp_path / "saved again", device="cpu")
    assert older.evaluate(scenes.subset(range(3))).left_out == 2


def test_val_is_without_the_training_images(scenes, unseen):
    training = scenes.subset(range(8))
    feed = brgpu.DetectorDataModule(training, val=joined(training, unseen.subset(range(3))))
    assert feed.val.images == unseen.images[:3]
    with pytest.raises(brgpu.BrgpuError, match="All 8 images to measure on are training images"):
        brgpu.Detector.train(training, val=training, features="sift")


@pytest.mark.filterwarnings("ignore:::pytorch_lightning")
def test_a_checkpoint_resumed_on_other_images_remembers_both(scenes, unseen, detector, tmp_path):
    def fit(epochs, data, resume=None):
        module = brgpu.DetectorModule(vocabulary=detector.features)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, **quiet)
        trainer.fit(module, datamodule=data, ckpt_path=resume, weights_only=True)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.detector

    first, second = scenes.subset(range(8)), scenes.subset(range(8, 16))
    fit(1, brgpu.DetectorDataModule(first))
    feed = brgpu.DetectorDataModule(second, val=joined(first, unseen.subset(range(3))))
    trained = fit(2, feed, tmp_path / "last.ckpt")
    assert feed.val.images == unseen.images[:3]
    loaded = brgpu.Detector.load(tmp_path / "last.ckpt", device="cpu")
    torch.testing.assert_close(loaded.bundle().tensors, trained.bundle().tensors)
    assert loaded.evaluate(scenes.subset(range(20))).left_out == 16
