"""Photos that have no label file yet are learnt from, but not as photos without the object."""

import shutil
import weakref

import pytest
import torch

import brgpu
from brgpu.datasets.dataset import Dataset
from brgpu.detection.seen import SeenImages
from brgpu.detection.settings import BACKGROUND
from brgpu.detection.training.background import Background


def half_labelled(folder, data, labelled):
    """A YOLO folder of one class, in which only the first images have a label file."""
    (folder / "images").mkdir(parents=True)
    (folder / "labels").mkdir()
    (folder / "classes.txt").write_text(data.classes[0])
    for i, entry in enumerate(data.entries):
        shutil.copy(entry.image, folder / f"images/{i}.jpg")
        width, height = entry.size
        rows = [
            f"0 {(x0 + x1) / 2 / width} {(y0 + y1) / 2 / height} "
            f"{(x1 - x0) / width} {(y1 - y0) / height}\n"
            for x0, y0, x1, y1 in entry.boxes.tolist()
        ]
        if i < labelled:
            (folder / f"labels/{i}.txt").write_text("".join(rows))
    return folder


@pytest.fixture
def cats(scenes, tmp_path):
    data = scenes.only(["cat"])
    holders = [i for i, names in enumerate(data.labels) if names]
    others = [i for i, names in enumerate(data.labels) if not names]
    return half_labelled(tmp_path / "cats", data.subset(holders[:5] + others[:3] + holders[5:]), 8)


def test_they_are_background(cats):
    feed = brgpu.DetectorDataModule(cats)
    expected = {str(path) for path in (cats / "images").iterdir() if int(path.stem) >= 8}
    drawn = feed.background.draw(0, lambda size: size, feed.seen)
    assert len(feed.data) == 8 and {photo.key for photo in drawn} == expected


@pytest.mark.parametrize("ranker", ["anchor", "chi2"])
def test_an_svm_still_finds_their_objects(cats, detector, ranker):
    data = Dataset.open(cats)

    def mean_best_score(training):
        options = {"ranker": ranker, "vocabulary": detector.features, "rounds": 3}
        found = brgpu.Detector.train(training, **options).detect(data.unlabelled, threshold=-9)
        return sum(float(one.scores[:1].sum()) for one in found) / len(found)

    alone = mean_best_score(Dataset.open(cats, unlabelled="skip"))
    as_empty = mean_best_score(Dataset.open(cats, unlabelled="background"))
    assert mean_best_score(data) > 0.8 * alone > as_empty


def test_five_raccoons_beside_forty_unlabelled(data, tmp_path):
    raccoons = Dataset.open(data / "raccoon")
    folder = half_labelled(tmp_path, raccoons.subset([*range(5), *range(50, 90)]), 5)
    detector, test = brgpu.Detector.train(folder), raccoons.subset(range(100, 120))
    assert detector.evaluate(test, metric="voc10").map > 0.85
    assert sum(map(bool, detector.detect(test.images))) >= 15


def test_a_stream_of_background_photos_is_sampled_and_not_held_whole():
    alive = weakref.WeakSet()
    most = 0

    def photos():
        nonlocal most
        for number in range(5 * BACKGROUND):
            photo = torch.full((3, 4, 4), number // 4, dtype=torch.uint8)
            alive.add(photo)
            most = max(most, len(alive))
            yield photo

    background = Background(photos(), [])
    drawn = [int(photo.key.max()) for photo in background.draw(0, lambda size: size, SeenImages())]
    assert most <= BACKGROUND + 5
    assert len(drawn) == BACKGROUND and min(drawn) < 25 and max(drawn) > 225
