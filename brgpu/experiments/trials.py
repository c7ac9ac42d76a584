"""Training and scoring one detector for an experiment."""

import time
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from brgpu.datasets.dataset import Dataset
from brgpu.detection.detector import Detector
from brgpu.detection.families import to_stored
from brgpu.detection.results import Detections
from brgpu.detection.svm.settings import SvmSettings
from brgpu.detection.svm.words import WordMaps
from brgpu.experiments.study import Study
from brgpu.experiments.vectors import content_key
from brgpu.metrics.boxes import class_precisions, rank_detections
from brgpu.storage.cache import Cache

# So few images may all hold a truncated object.
_QUICK = {
    "rounds": 1,
    "images_per_round": 10,
    "class_images_per_round": 5,
    "words": 100,
    "root_sift": False,
    "paper_protocol": False,
}


def settings_for(study: Study, ranker: str, paper: bool, **options: Any) -> SvmSettings:
    """A preset with `options`, cut down for a quick run."""
    return SvmSettings.preset(ranker, paper=paper).changed(
        **options | (_QUICK if study.quick else {})
    )


def train(study: Study, settings: SvmSettings, split: str, classes: list[str]) -> Detector:
    """Every trial takes its vocabulary from `train`, so that features are made only once."""
    images = study.split("train").images
    words = Cache("vocabulary", settings.words, settings.root_sift).get_or_make(
        content_key(images),
        lambda: WordMaps.fit(images, settings.changed(seed=0), study.device).bundle(),
    )
    vocabulary = WordMaps.from_bundle(words, study.device)
    return Detector.train(
        study.split(split),
        classes=classes,
        device=study.device,
        vocabulary=vocabulary,
        **asdict(settings),
    )


def summarise(found: list[Detections], data: Dataset, classes: list[str]) -> dict[str, Any]:
    """Measure AP by class, and the calls that detections took until precision equals recall.

    "scatter" is one class's name, and its best detections' scores, calls and correctness.
    """
    ranked = rank_detections(found, data, classes)
    after = torch.cat([f.found_after for f in found]).numpy()
    # Precision equals recall after as many detections as there are objects, if there are so many.
    calls = [after[r.rows[: r.positives]] for r in ranked.values() if len(r.rows) >= r.positives]
    shown = "car" if "car" in ranked else next(iter(ranked))
    best = ranked[shown]
    plotted = slice(2 * best.positives)
    return {
        "voc07": class_precisions(ranked, "voc07"),
        "voc10": class_precisions(ranked, "voc10"),
        "calls_per_lane": float(np.mean([f.calls for f in found])) / len(classes),
        "calls_to_detection": float(np.mean([c.mean() for c in calls])) if calls else None,
        "classes_reaching": len(calls),
        "scatter": [
            shown,
            best.scores[plotted].tolist(),
            after[best.rows][plotted].tolist(),
            best.correct[plotted].tolist(),
        ],
    }


def trial(
    study: Study, settings: SvmSettings, learn_on: str, score_on: str, classes: list[str]
) -> dict[str, Any]:
    """Train and `summarise` one detector, with the seconds that training and detection took."""

    def compute() -> dict[str, Any]:
        from brgpu.detection.training.data import with_few_negatives

        start = time.perf_counter()
        detector = train(study, settings, learn_on, classes)
        trained = time.perf_counter()
        data = study.split(score_on)
        if score_on == "val" and settings.paper_protocol:
            data = with_few_negatives(data, classes, settings.seed)
        found = detector.detect_dataset(data)
        return summarise(found, data, classes) | {
            "train_s": trained - start,
            "detect_s": time.perf_counter() - trained,
        }

    return study.remember([to_stored(settings), classes], [learn_on, score_on], compute)
