"""The neural ranker: its parts against oracles, training on random features, and on real ones."""

import math
import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torchvision.ops import batched_nms

import brgpu
from brgpu.detection.neural.evidence import MIN_LOGIT, gather_evidence
from brgpu.detection.neural.network import DenseOutput, Network
from brgpu.detection.neural.scorer import SetScorer
from brgpu.detection.neural.settings import NeuralSettings
from brgpu.detection.overlap import max_overlap
from brgpu.detection.partition import make_space
from brgpu.detection.search import Limits, search
from brgpu.detection.tokens import Tokens
from brgpu.detection.training.measure import neural_needs
from brgpu.detection.training.neural.calibration import calibrate
from brgpu.detection.training.neural.crops import Cropper
from brgpu.detection.training.neural.transfer import STARTER
from brgpu.images.load import load_image
from brgpu.metrics.boxes import Ranked
from tests.helpers import torchrun, write_video, write_voc

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")

PARTITION = NeuralSettings().partition


@pytest.fixture(scope="module")
def small(tiny_dinov2):
    return {"model": tiny_dinov2, "resolution": 168, "batch": 8, "from_scratch": True}


@pytest.fixture(scope="module")
def neural(scenes, small):
    return brgpu.Detector.train(scenes, steps=150, device="cpu", **small)


def votes(count, classes):
    corners = 150 * torch.rand(2, count, 2)
    boxes = torch.cat([corners, corners + 30 + 20 * torch.rand(2, count, 2)], 2)
    return DenseOutput(
        3 * torch.randn(2, count, classes) - 4, boxes, torch.zeros(2, count, 128), None
    )


def test_votes_are_clustered_as_by_greedy_suppression():
    dense = votes(300, 3)
    evidence = gather_evidence(dense, torch.tensor([200.0, 200]), 1000)
    for i in range(2):
        token, label = (dense.logits[i] > MIN_LOGIT).nonzero().unbind(1)
        kept = batched_nms(dense.boxes[i, token], dense.logits[i, token, label], label, 0.55)
        real = evidence.logits[i].isfinite()
        assert torch.equal(evidence.logits[i, real], dense.logits[i, token, label][kept])
        assert torch.equal(evidence.classes[i, real], label[kept])


def test_cells_are_means_over_pixels():
    pooled, size = torch.randn(2, 5, 7, 48), torch.tensor([98.0, 70])
    spaces = make_space(size.expand(2, 2), torch.tensor([[8, 0.2, 5]] * 2))
    scorer = SetScorer(
        Network(8, 1), PARTITION, pooled, gather_evidence(votes(4, 1), size, 4), spaces
    )
    pixels = pooled[1].double().repeat_interleave(14, 0).repeat_interleave(14, 1)
    pixels = torch.nn.functional.pad(pixels, (0, 0, 20, 20, 20, 20))
    xs, ys = [-5, 3, 13, 23, 33, 43, 51], [45, 49, 54, 59, 64, 69, 73]  # over two of the edges
    cells = scorer._cells(torch.tensor([1]), torch.tensor([[3.0, 49, 43, 69]])).view(6, 6, 48)
    for row, column in np.ndindex(6, 6):
        part = pixels[20 + ys[row] : 20 + ys[row + 1], 20 + xs[column] : 20 + xs[column + 1]]
        torch.testing.assert_close(cells[row, column], part.mean((0, 1)).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [1, 32])
def test_one_search_finds_all_classes_and_overdraws_for_a_crowd(width):
    places = torch.cartesian_prod(torch.arange(6.0), torch.arange(5.0)) * 61 + 9
    truth = torch.cat([places, places + 43], 1)[[0, *range(30)]]  # two classes share a box
    labels, points = torch.tensor([1, *[0] * 30]), PARTITION.point(truth)
    spaces = make_space(torch.tensor([[400.0, 330]] * 2), torch.tensor([[16, 0.3, 3]] * 2))

    def score(lanes, sets, leaf):
        holds = PARTITION.contains(sets[:, None], points) & (lanes[:, None] == 0)
        return (holds.float() @ torch.eye(2)[labels]).clamp(max=0.9)

    leaves = search(PARTITION, spaces, score, Limits(100, 0.1, width=width, sure=0.5))
    best = max_overlap(leaves.sets[:, None], truth) * (leaves.columns[:, None] == labels)
    assert len(leaves.lanes) == 31 and (best.amax(0) > 0.99).all()
    assert leaves.calls[0] > 100 and leaves.calls[1] == 4
    capped = search(PARTITION, spaces, score, Limits(100, 0.1, width=width))
    assert capped.calls[0] <= 100 and capped.unfinished.tolist() == [pytest.approx(0.9), -math.inf]


def test_windows_keep_boxes_on_their_tokens():
    class Marked:
        step = Tokens.step

        def cached(self, images, mirror):
            maps = torch.zeros(1, 1, 50, 70, dtype=torch.int8)
            maps[..., 30:40, 50:56] = 100
            return (torch.cat([maps, maps.flip(3)]) for _ in images)

    data = brgpu.Dataset([torch.zeros(3, 50, 70)], [[[50, 30, 56, 40]]], [["a"]])
    (feed := brgpu.DetectorDataModule(data)).load(Marked(), True)
    for crops in Cropper(feed, [0], [], True).batches(5, 4, "", torch.float32):
        for tokens, (box,) in zip(crops.tokens, crops.boxes, strict=True):
            y, x = (tokens[..., 0] > 45).nonzero().T
            seen = Tokens.step * torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1])
            assert (seen - box).abs().max() < 0.75 * Tokens.step


def test_calibration_recovers_a_known_distortion():
    logits = 2 * torch.randn(20_000)
    correct = torch.rand(len(logits)) < (0.6 * logits - 1).sigmoid()
    line, threshold = calibrate([Ranked(logits.sigmoid().numpy(), correct.numpy(), None, 8000)])
    assert line.tolist() == pytest.approx([0.6, -1], abs=0.05)
    assert 0.2 <= threshold < 0.5


def test_defaults_come_from_the_data():
    def needs(side, count):
        image, boxes = torch.zeros(3, 300, 400), [[10, 10, 10 + side, 10 + side]] * count
        data = brgpu.Dataset([image], [boxes], [["a"] * count])
        return neural_needs(data, NeuralSettings(), set())

    large, small = needs(100, 1), needs(12, 200)
    assert (large["resolution"], small["resolution"]) == (448, 1064)
    assert all(small[name] > large[name] for name in ("steps", "max_calls"))
    assert small["min_size"] < 12 * 1064 / math.sqrt(300 * 400)


def test_options_choose_the_ranker():
    def chosen(**options):
        settings = brgpu.DetectorModule(**options).settings
        return settings.features, settings.ranker

    assert chosen() == chosen(features="dinov2") == ("dinov2", "neural")
    assert chosen(features="sift") == chosen(words=9) == chosen(paper=True) == ("sift", "anchor")
    assert chosen(ranker="chi2") == ("sift", "chi2")
    with pytest.raises(brgpu.BrgpuError, match="needs the dinov2"):
        chosen(features="sift", ranker="neural")


def test_it_learns_even_on_random_features(neural, unseen, device):
    moved = brgpu.Detector.from_bundle(neural.bundle().to(device))
    result = moved.evaluate(unseen)
    assert result.map > 0.7
    assert all(r.scores.min() > 0 and r.scores.max() <= 1 for r in result.ranked.values())


def test_results_depend_on_neither_the_batch_nor_saving(neural, unseen, tmp_path):
    neural.save(tmp_path / "model")
    tall = load_image(unseen.images[2]).pixels.mT
    together = brgpu.Detector.load(tmp_path / "model", device="cpu").detect(
        [tall, *unseen.images[:3]]
    )
    for image, expected in zip(unseen.images, together[1:], strict=False):
        (found,) = neural.detect(image)
        assert found.labels == expected.labels
        torch.testing.assert_close(found.boxes, expected.boxes, atol=0.5, rtol=0)


def test_video_frames_are_searched_and_exported(neural, unseen, tmp_path):
    stills = [load_image(unseen.images[i]).pixels.permute(1, 2, 0).numpy() for i in (4, 0)]
    write_video(tmp_path / "clip.mp4", [stills[0]] * 10 + [stills[1]] * 10)
    empty, full = neural.detect(tmp_path)
    assert empty.time < 1 <= full.time
    assert (empty.labels, full.labels[:1]) == ([], unseen.labels[0])
    brgpu.Dataset.from_detections([empty, full], empty=True).export(tmp_path / "out", "yolo")
    assert brgpu.Dataset.open(tmp_path / "out").labels == [[], full.labels]


def test_training_on_a_device(scenes, small, device):
    options = small | {"steps": 7, "background": scenes.images[4::5], "device": device}
    assert brgpu.Detector.train(scenes.subset(range(4)), **options).device == device


def test_a_checkpoint_resumes_to_the_undisturbed_result(scenes, small, tmp_path):
    def fit(resume=None):
        module, saver = (
            brgpu.DetectorModule(steps=6, **small),
            pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
        )
        trainer = pl.Trainer(accelerator="cpu", max_epochs=2, logger=False, callbacks=[saver])
        trainer.fit(
            module, datamodule=brgpu.DetectorDataModule(scenes), ckpt_path=resume, weights_only=True
        )
        return module.detector.bundle().tensors

    whole = fit()
    torch.testing.assert_close(fit(tmp_path / "epoch=0.ckpt"), whole)
    loaded = brgpu.DetectorModule.load_from_checkpoint(
        tmp_path / "epoch=1.ckpt", weights_only=True, map_location="cpu"
    )
    torch.testing.assert_close(loaded.detector.bundle().tensors, whole)


DDP = """
import os, sys
import pytorch_lightning as pl
import brgpu

folder = sys.argv[1]
module = brgpu.DetectorModule(
    model=sys.argv[2], resolution=168, batch=8, steps=60, from_scratch=True, max_calls=100
)
data = brgpu.DetectorDataModule(folder, split="train", val=folder, val_split="val")
trainer = pl.Trainer(accelerator="cpu", devices=2, max_epochs=1, default_root_dir=folder)
trainer.fit(module, datamodule=data)
module.detector.save(f"{folder}/{trainer.global_rank}")
with open(f"{folder}/map", "w") as file:
    file.write(str(float(trainer.callback_metrics["val_map"])))
"""


def test_two_processes_train_one_network(scenes, unseen, tiny_dinov2, tmp_path):
    folder = write_voc(tmp_path / "voc", train=scenes, val=unseen.subset(range(7)))
    (tmp_path / "train.py").write_text(DDP)
    done = torchrun(tmp_path / "train.py", folder, tiny_dinov2)
    assert done.returncode == 0, done.stderr[-3000:]
    first, second = (brgpu.Detector.load(folder / rank, device="cpu") for rank in "01")
    assert first.bundle().fingerprint() == second.bundle().fingerprint()
    alone = first.evaluate(folder, split="val").map
    assert alone > 0.1 and float((folder / "map").read_text()) == pytest.approx(alone, abs=0.05)


def test_the_svms_work_on_dinov2(data, scenes, unseen):
    options = {"features": "dinov2", "resolution": 224, "words": 32, "rounds": 2}
    for ranker in ("anchor", "chi2"):
        detector = brgpu.Detector.train(scenes, classes=["cup"], ranker=ranker, **options)
        assert brgpu.Detector.from_bundle(detector.bundle()).evaluate(unseen).map > 0.7


def test_five_photos_are_enough(data):
    assert STARTER.stat().st_size < 10**7
    raccoons = brgpu.Dataset.open(data / "raccoon")
    others = random.Random(0).sample(sorted((data / "voc-mini/JPEGImages").iterdir()), 40)
    others = brgpu.Dataset(others, [[]] * 40, [[]] * 40)
    detector = brgpu.Detector.train(raccoons.subset(range(5)))
    test = brgpu.Dataset.from_entries(raccoons.entries[20:50] + others.entries)
    assert detector.evaluate(test, metric="voc10").map > 0.8
    assert sum(map(len, detector.detect(others.images))) <= 2


def test_a_trainers_precision_and_a_full_memory_change_nothing(scenes, small, monkeypatch):
    def fit(precision):
        module = brgpu.DetectorModule(steps=2, **small)
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, barebones=True, precision=precision)
        trainer.fit(module, datamodule=brgpu.DetectorDataModule(scenes))
        return module.detector.bundle().fingerprint()

    expected = fit("32-true")
    monkeypatch.setattr("brgpu.detection.training.map_store._MEMORY", 100_000)
    assert fit("bf16-mixed") == expected
    with pytest.raises(brgpu.BrgpuError, match="precision"):
        fit("bf16-true")
