"""The default detector on VOC, from scratch: accuracy, what the search adds, and the starter."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from brgpu.datasets.dataset import Dataset
from brgpu.detection.detector import Detector
from brgpu.detection.families import choose_settings, to_stored
from brgpu.detection.neural.ranking import NeuralRanking
from brgpu.detection.results import Detections, score_detections
from brgpu.detection.training.neural.transfer import STARTER, make_starter
from brgpu.experiments.study import Study
from brgpu.experiments.vectors import content_key
from brgpu.pictures.plots import line_plot
from brgpu.storage.cache import Cache

_QUICK = {"steps": 7, "batch": 2, "resolution": 112, "max_calls": 100}
_STOPS = (0.3, 0.1, 0.03, 0.01)
_SHARE = 4  # the curve is drawn on every fourth image
_BANDS = (0.1, 0.3, 0.5, 0.7, 0.9, 1.0)


def votes_alone(detector: Detector, data: Dataset) -> Iterator[Detections]:
    """The dense pass as a detector of its own: no search, and no call of the ranker."""
    assert isinstance(detector.ranking, NeuralRanking)
    for maps, entry in zip(detector.features.cached(data.images), data.entries, strict=True):
        scorer = detector.ranking.scorer([maps[0].to(detector.device)])
        votes = scorer.evidence
        scale = torch.tensor(entry.size) / scorer.spaces[0, :2].cpu()
        real = votes.logits[0].isfinite()
        boxes = votes.boxes[0, real].cpu()
        logits = votes.logits[0, real].cpu()
        labels = votes.classes[0, real].cpu()
        names = [detector.classes[label] for label in labels]
        yield Detections(boxes * scale.tile(2), logits.sigmoid(), names, 0, 0 * labels)


def _calibration(scores: np.ndarray, correct: np.ndarray) -> list[list[float]]:
    """For each band of scores, give its number of boxes, their mean score and their precision."""
    bands = np.digitize(scores, _BANDS[:-1])
    rows = []
    for band in np.unique(bands):
        inside = bands == band
        rows.append(
            [int(inside.sum()), float(scores[inside].mean()), float(correct[inside].mean())]
        )
    return rows


def _measure(
    detect: Callable[[Dataset], Iterable[Detections]], data: Dataset, classes: list[str]
) -> dict[str, Any]:
    start = time.perf_counter()
    found = list(detect(data))
    ms = 1000 * (time.perf_counter() - start) / len(data)
    voc = score_detections(found, data, classes, "voc07")
    coco = score_detections(found, data, classes, "coco")
    scores = np.concatenate([ranked.scores for ranked in voc.ranked.values()])
    correct = np.concatenate([ranked.correct for ranked in voc.ranked.values()])
    return voc.record() | {"coco": coco.map, "ms": ms, "honesty": _calibration(scores, correct)}


def run(study: Study) -> None:
    """Train once, then measure."""
    classes = study.classes()
    train = study.split("trainval").only(classes)
    test = study.split("test")
    options: dict[str, Any] = {"from_scratch": True} | (_QUICK if study.quick else {})
    key = [to_stored(choose_settings(options)), classes]
    bundle = Cache("detector", key, study.device.type).get_or_make(
        content_key(train.images),
        lambda: Detector.train(train, device=study.device, **options).bundle(),
    )
    detector = Detector.from_bundle(bundle.to(study.device))
    note = study.describe("trainval", "test")
    detector.save(study.out / "voc.brdet")
    make_starter(detector, train).save(study.out / STARTER.name, "starter")

    def measured(data: Dataset, stop: float | None) -> dict[str, Any]:
        def compute() -> dict[str, Any]:
            for _ in detector.features.cached(data.images):  # so that the times leave them out
                pass
            if stop is None:
                return _measure(partial(votes_alone, detector), data, classes)
            return _measure(detector.searching(stop=stop).detect_dataset, data, classes)

        return study.remember([bundle.fingerprint(), len(data), stop], ["test"], compute)

    usual = detector.settings.stop
    both = {
        "dense pass and search": measured(test, usual),
        "dense pass alone": measured(test, None),
    }
    study.table(
        "neural",
        "The neural ranker",
        ["", "mAP07", "COCO AP", "calls an image", "ms an image, after DINOv2"],
        [
            (k, 100 * r["map"], 100 * r["coco"], r["calls_per_image"], r["ms"])
            for k, r in both.items()
        ],
        note,
    )
    whole = both["dense pass and search"]
    rows = [(name, *(100 * r["ap"][name] for r in both.values())) for name in whole["ap"]]
    study.table("neural-classes", "AP07 by class", ["class", *both], rows, note)
    header = ["boxes", "their mean score", "the share that is right"]
    study.table("neural-scores", "Scores as probabilities", header, whole["honesty"], note)

    part = test.subset(range(0, len(test), _SHARE))
    curve = [measured(part, stop) for stop in (*_STOPS, usual)]
    alone = measured(part, None)
    calls = [result["calls_per_image"] for result in curve]
    series = {}
    for label, name in (("mAP07", "map"), ("COCO AP", "coco")):
        series[f"{label}, search"] = calls, [100 * r[name] for r in curve]
        series[f"{label}, dense pass alone"] = [calls[0], calls[-1]], [100 * alone[name]] * 2
    title = "Accuracy against calls, as the search's stop falls"
    study.figure("neural-calls", line_plot(title, series, "calls an image, all classes", "AP"))
