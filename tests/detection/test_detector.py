import math
import shutil

import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

import brgpu
from brgpu.detection.svm.pyramid import Pyramid
from brgpu.detection.svm.settings import SvmSettings
from brgpu.detection.svm.words import WordMaps
from brgpu.detection.training.svm.rounds import Rounds
from brgpu.images.load import load_image


@pytest.fixture
def train(scenes, detector):
    def run(data=scenes, **options):
        usual = {"classes": ["cat"], "rounds": 2, "vocabulary": detector.features, "device": "cpu"}
        return brgpu.Detector.train(data, **usual | options)

    return run


def test_it_finds_all_three_classes_in_unseen_scenes(detector, unseen):
    result = detector.evaluate(unseen)
    assert list(result.ap) == ["astronaut", "cat", "cup"]
    assert result.map > 0.65
    assert 0 < result.calls_per_image <= 3 * detector.settings.max_calls


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ranker": "chi2"},
        {"ranker": "gaussian", "normalisation": "tf"},
        {"ranker": "linear", "tasks": 3},
        {"paper": True},
        {"paper": True, "ranker": "chi2", "scheme": "binary"},
        {"scheme": "scale-shrink", "tasks": 1, "planes": 5},
        {"scheme": "scale", "max_calls": 240},
        {"penalty": 1.5, "width": 2},
    ],
    ids=str,
)
def test_every_variant_learns(train, unseen, device, options):
    assert train(device=device, **options).evaluate(unseen).map > 0.45


def test_the_papers_descriptor_is_a_2100_d_pyramid():
    grid = torch.randint(100, (3, 20, 30), dtype=torch.int16)
    sets = torch.tensor(
        [[40.0, 40, 10, 10, 56, 40, 48, 32]]
    )  # its union box is cells 4..20 by 6..14
    x = Pyramid([grid], SvmSettings.preset("anchor", paper=True)).describe(torch.tensor([0]), sets)[
        0
    ]
    cells = [
        cell
        for n in (1, 2, 4)
        for band in grid[:, 6:14, 4:20].chunk(n, 1)
        for cell in band.chunk(n, 2)
    ]
    counts = torch.cat([cell.flatten().bincount(minlength=100) for cell in cells])
    assert x.shape == (2100,)
    torch.testing.assert_close(x, counts / (counts + 16))


def test_mirrored_words_are_those_of_the_mirror_image(detector, unseen):
    image = load_image(unseen.images[0], detector.features.fit_size).pixels[None]
    plain, mirrored = detector.features.extract(image, mirror=True)[0]
    true = detector.features.extract(image.flip(-1))[0, 0]
    assert (mirrored == true).float().mean() > 0.75 > (plain.flip(-1) == true).float().mean()


def test_every_kind_of_image_gives_upright_original_pixels(detector, unseen, tmp_path):
    image, exif = Image.open(unseen.images[0]), Image.Exif()
    exif[274] = 6
    image.resize((1200, 900)).rotate(90, expand=True).save(
        tmp_path / "turned.jpg", exif=exif, quality=95
    )
    sources = [unseen.images[0], image, load_image(image).pixels / 255, tmp_path / "turned.jpg"]
    results = detector.detect(sources)
    assert [found.path for found in results] == [sources[0], None, None, str(sources[3])]
    for found, scale in zip(results, (1, 1, 1, 3), strict=True):
        assert found.labels[0] == unseen.labels[0][0]
        assert box_iou(found.boxes[:1] / scale, unseen.boxes[0]) > 0.6
    for found in detector.detect(
        [torch.zeros(3, 1, 1), torch.rand(1, 900, 3)], threshold=-math.inf
    ):
        assert found.boxes.isfinite().all() and found.scores.isfinite().all()


def test_the_threshold_only_cuts_the_list(detector, unseen):
    (every,), (some,) = (detector.detect(unseen.images[2], threshold=t) for t in (-math.inf, None))
    assert every.calls == some.calls
    assert every.scores.tolist() == sorted(every.scores.tolist(), reverse=True)
    assert torch.equal(some.boxes, every.boxes[every.scores >= detector.settings.threshold])


def test_a_bad_file_is_an_error_if_named_and_skipped_in_a_folder(
    detector, unseen, tmp_path, caplog
):
    (tmp_path / "a.jpg").write_text("broken")
    shutil.copy(unseen.images[0], tmp_path / "b.jpg")
    assert [found.path for found in detector.detect(tmp_path)] == [str(tmp_path / "b.jpg")]
    assert "a.jpg" in caplog.text
    with pytest.raises(brgpu.BrgpuError, match=r"a\.jpg"):
        detector.detect(tmp_path / "a.jpg")


@pytest.mark.parametrize("ranker", ["anchor", "chi2"])
def test_a_saved_detector_gives_the_same_boxes(train, unseen, tmp_path, device, ranker):
    detector = train(ranker=ranker, rounds=0, device=device)
    detector.save(tmp_path / "m")
    before, after = (
        d.detect(unseen.images[:5], threshold=-math.inf)
        for d in (detector, brgpu.Detector.load(tmp_path / "m", device=device))
    )
    assert sum(map(len, before)) > 0
    assert all(
        torch.equal(a.boxes, b.boxes) and torch.equal(a.scores, b.scores)
        for a, b in zip(before, after, strict=True)
    )


class Ridge:
    def fit(self, x, margins, start=None):
        x = x.float()
        return {
            "weights": x.T @ torch.linalg.solve(x @ x.T + 0.1 * torch.eye(len(x)), margins.target)
        }

    def score(self, state, x):
        return x @ state["weights"]


def test_a_users_own_ranker_and_tasks(train, unseen, tmp_path):
    own = {"ranker": Ridge(), "task_map": lambda hulls, leaf: leaf.long()}
    detector = train(tasks=2, **own)
    detector.save(tmp_path / "m")
    assert sorted(detector.ranking.states) == [0, 1]
    assert brgpu.Detector.load(tmp_path / "m", device="cpu", **own).evaluate(unseen).map > 0.5
    with pytest.raises(brgpu.BrgpuError, match="own ranker"):
        brgpu.Detector.load(tmp_path / "m")


def test_c_is_chosen_on_validation(train, unseen):
    assert train(c=[1e-6, 2.0, 1e-7], val=unseen).settings.c == 2.0


def test_features_are_extracted_once_and_again_when_a_file_changes(
    train, scenes, tmp_path, monkeypatch
):
    copies = [shutil.copy(image, tmp_path) for image in scenes.images[:10]]
    data, extract, count = (
        brgpu.Dataset(copies, scenes.boxes[:10], scenes.labels[:10]),
        WordMaps.extract,
        [],
    )
    monkeypatch.setattr(
        WordMaps,
        "extract",
        lambda self, x, mirror: count.append(len(x)) or extract(self, x, mirror),
    )
    Image.open(copies[4]).rotate(3).save(copies[4])
    train(data, classes=None, rounds=1)
    assert count == [1]


def test_the_papers_protocol_leaves_out_images_with_truncated_objects(detector, scenes):
    data = scenes.only(["cat"])
    holders = [entry for entry in data.entries if entry.names]
    for entry in holders[1:]:
        entry.truncated = [True]
    for paper, count in ((True, 2), (False, 2 * len(holders))):
        feed = brgpu.DetectorDataModule(data)
        feed.load(detector.features, True)
        assert (
            len(Rounds(feed, [], SvmSettings.preset("anchor", paper=paper)).taught_boxes(0)[0])
            == count
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["dog"]}, "Unknown class 'dog'"),
        ({"ranker": "x"}, "Unknown ranker"),
        ({"colour": 1}, "option: colour"),
        ({"c": [1, 2]}, "val="),
        ({"tasks": 0}, "tasks"),
        ({"device": "tpu"}, "device"),
    ],
)
def test_bad_options_are_named(train, options, message):
    with pytest.raises(brgpu.BrgpuError, match=message):
        train(**options)


def test_small_and_many_objects_widen_the_search(train, scenes):
    boxes = [[(30 * i, 50, 30 * i + 16, 70) for i in range(9)]] * 2
    data = brgpu.Dataset(scenes.images[:2], boxes, [["cat"] * 9] * 2)
    settings, usual = train(data, rounds=0).settings, SvmSettings()
    assert (settings.min_size, settings.max_calls) == (14, 9 * usual.max_calls)
    assert train(data, rounds=0, max_calls=40).settings.max_calls == 40


def test_labelled_photos_are_no_background_and_no_fair_test(
    detector, scenes, unseen, tmp_path, caplog
):
    copy = shutil.copy(scenes.images[0], tmp_path)
    others = [copy, unseen.images[0], unseen.images[1], brgpu.Hit(0, str(tmp_path / "gone.jpg"), 0)]
    feed = brgpu.DetectorDataModule(scenes, val=unseen.subset([0]), background=others)
    expected = list(detector.features.cached(unseen.images[1:2]))
    torch.testing.assert_close(
        [m[0] for m in feed.background_maps(detector.features, 0)], [expected[0][0]]
    )
    detector.evaluate(unseen.subset([0]))
    assert not caplog.text
    with pytest.raises(brgpu.BrgpuError, match="All 2 images to measure on are training images"):
        detector.evaluate(scenes.subset([0, 1]))


def test_an_option_that_would_do_nothing_is_refused():
    for options in ({"features": "sift", "steps": 5}, {"ranker": "neural", "c": 9}, {"steps": "5"}):
        with pytest.raises(brgpu.BrgpuError, match=r"no effect|must be a number"):
            brgpu.DetectorModule(**options)
