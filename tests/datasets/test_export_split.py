"""The validation split of an export shares nothing with its training split."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import brgpu
from brgpu.datasets.entry import Entry
from brgpu.datasets.holdout import hold_out
from brgpu.images.load import Moment
from tests.datasets.trees import BOX
from tests.helpers import write_video


def picture(seed):
    cells = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((256, 192), Image.Resampling.BICUBIC)


def cats(images):
    return brgpu.Dataset(images, [[BOX]] * len(images), [["cat"]] * len(images))


@pytest.mark.parametrize(("kind", "val"), [("yolo", None), ("coco", 0.2), ("voc", 0.2)])
def test_copies_and_frames_stay_on_one_side(tmp_path, kind, val):
    images = []
    for i in range(8):
        picture(i).save(tmp_path / f"photo{i}-large.png")
        picture(i).resize((128, 96)).save(tmp_path / f"photo{i}-small.jpg", quality=70)
        images += tmp_path.glob(f"photo{i}-*")
    for i in range(7):
        frames = [np.array(picture(100 + 2 * i + frame)) for frame in range(2)]
        video = write_video(tmp_path / f"video{i}-clip.mp4", frames)
        images += [Moment(str(video), 0), Moment(str(video), 0.1)]
    cats(images).export(out := tmp_path / "out", kind, val=val)
    parts = [brgpu.Dataset.resolve(out, None, training=flag) for flag in (True, False)]
    train, held = ({Path(image).name.split("-")[0] for image in part.images} for part in parts)
    assert [len(part) for part in parts] == [24, 6]
    assert not train & held
    assert len(brgpu.Dataset.open(out)) == 30


@pytest.mark.parametrize("seed", range(30))
def test_any_split_keeps_groups_whole_and_every_class_in_training(seed):
    draw = random.Random(seed)
    count = draw.choice([1, 2, 3, 10, 300])
    copies = [draw.randrange(count) for _ in range(count)]
    entries = []
    for i in range(count):
        names = draw.choices("abcd", [20, 10, 2, 1], k=draw.randrange(3))
        image = Moment(f"{i % 5}.mp4", i) if draw.random() < 0.05 else f"{i}.jpg"
        entries.append(Entry(image, (9, 9), torch.ones(len(names), 4), names, [False] * len(names)))
    held = hold_out(entries, copies, 0.2)
    kept = set(range(count)) - held
    assert kept
    assert not {copies[i] for i in held} & {copies[i] for i in kept}
    assert not {Path(entries[i].image) for i in held} & {Path(entries[i].image) for i in kept}
    assert {n for i in kept for n in entries[i].names} == {n for e in entries for n in e.names}
    if count == 300:
        assert 50 <= len(held) <= 70


@pytest.mark.parametrize(
    ("count", "val", "sizes"), [(1, None, [1, 0]), (2, None, [1, 1]), (5, 0, [5, 0])]
)
def test_tiny_and_unsplit_exports(tmp_path, count, val, sizes):
    cats([picture(i) for i in range(count)]).export(tmp_path, "yolo", val=val)
    assert [len((tmp_path / f"{s}.txt").read_text().split()) for s in ("train", "val")] == sizes
    assert len(brgpu.Dataset.open(tmp_path)) == count
    assert len(brgpu.Dataset.resolve(tmp_path, None, training=True)) == sizes[0]
    assert len(brgpu.Dataset.resolve(tmp_path, None, training=False)) == (sizes[1] or count)


@pytest.mark.parametrize("kind", ["coco", "voc"])
def test_other_formats_are_one_whole_by_default(tmp_path, kind):
    cats([picture(i) for i in range(5)]).export(tmp_path, kind)
    assert [len(brgpu.Dataset.resolve(tmp_path, None, training=t)) for t in (True, False)] == [5, 5]
    with pytest.raises(brgpu.BrgpuError, match="not 20"):
        cats([picture(0)]).export(tmp_path / "other", kind, val=20)
