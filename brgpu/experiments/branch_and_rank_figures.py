"""Branch&Rank's Figures 10 to 13 and its choice of C, train to val; and the sliding window."""

import math
import time
from typing import Any, NamedTuple

from brgpu.detection.families import to_stored
from brgpu.detection.search import search, slide
from brgpu.experiments.study import Study, percent
from brgpu.experiments.trials import settings_for, summarise, train, trial
from brgpu.pictures.plots import bar_plot

_DEEPER = {"max_calls": 1000, "stop": -0.4, "width": 4}
_CLASSES = ("car", "cat", "horse", "tvmonitor")


class _Variant(NamedTuple):
    """A bar of a figure: its changes to the settings, and the mAP that the paper's text gives."""

    options: dict[str, Any]
    published: float | None


class _Figure(NamedTuple):
    """A figure's title, and its variants by label."""

    title: str
    variants: dict[str, _Variant]


_FIGURES = {
    "figure-10": _Figure(
        "Figure 10: anchor planes",
        {
            f"D = {d}": _Variant({"planes": d}, {1: 17.0, 20: 21.4, 50: 21.9}.get(d))
            for d in (1, 5, 20, 50)
        },
    ),
    "figure-11": _Figure(
        "Figure 11: kernels",
        {
            "anchor planes, TF": _Variant({}, 21.4),
            "Gaussian, l2": _Variant({"ranker": "gaussian", "normalisation": "l2"}, 17.2),
            "Gaussian, TF": _Variant({"ranker": "gaussian", "normalisation": "tf"}, 23.9),
            "chi2, l2": _Variant({"ranker": "chi2", "normalisation": "l2"}, 24.6),
            "chi2, TF": _Variant({"ranker": "chi2", "normalisation": "tf"}, None),
        },
    ),
    "figure-12": _Figure(
        "Figure 12: partition schemes",
        {
            "ls/lr": _Variant({"scheme": "scale"}, None),
            "ls/lr, shrinkage": _Variant({"scheme": "scale-shrink"}, None),
            "w/h, binary": _Variant({"scheme": "binary"}, None),
            "w/h, quadruple": _Variant({}, 22.2),
        },
    ),
    "figure-13": _Figure(
        "Figure 13: tasks",
        {
            f"T = {t}": _Variant({"tasks": t}, {1: 16.5, 6: 22.2, 10: 21.3}.get(t))
            for t in (1, 2, 4, 6, 10)
        },
    ),
}


def _sliding_window(study: Study, name: str) -> None:
    settings = settings_for(study, "anchor", False)

    def compute() -> dict[str, Any]:
        detector = train(study, settings, "train", [name])
        val = study.split("val")
        data = val.subset(i for i, names in enumerate(val.labels) if name in names or i % 8 == 0)
        detector.detect_dataset(data)  # the features are then cached for both
        results = {}
        for label, searcher, strategy in (
            ("best-first search", detector, search),
            ("a deeper search", detector.searching(**_DEEPER), search),
            ("sliding window", detector, slide),
        ):
            start = time.perf_counter()
            found = searcher.detect_dataset(data, strategy)
            results[label] = summarise(found, data, [name])
            results[label]["ms"] = 1000 * (time.perf_counter() - start) / len(data)
        return results

    results = study.remember(["sliding", to_stored(settings), name], ["train", "val"], compute)
    study.table(
        "sliding-window",
        f"A sliding window over the same ranker: {name}",
        ["", "AP10", "calls an image", "ms an image"],
        [
            (label, percent(r["voc10"].values()), r["calls_per_lane"], r["ms"])
            for label, r in results.items()
        ],
        "Tuned anchor planes, trained on train, on the val images with the class and an eighth "
        "of the rest. Features are cached.",
    )


def run(study: Study) -> None:
    """Vary one thing at a time in the paper's setting."""
    classes = study.classes(_CLASSES)
    note = (
        f"{study.describe('train', 'val')} Classes: {', '.join(classes)}; one seed; at most 1,000 "
        "negative images in validation. The published means are over ten unnamed classes and three "
        "seeds."
    )
    usual = settings_for(study, "anchor", True).c
    costs = {
        f"C = {c:g}": _Variant({"c": c}, None)
        for c in (usual / math.sqrt(10), usual, usual * math.sqrt(10))
    }
    figures = _FIGURES | {"choice-of-c": _Figure("The choice of C", costs)}
    for name, (title, variants) in figures.items():
        rows = []
        for label, (options, published) in variants.items():
            chosen: dict[str, Any] = {"ranker": "anchor"} | options
            settings = settings_for(study, paper=True, **chosen)
            result = trial(study, settings, "train", "val", classes)
            rows.append(
                (label, percent(result["voc10"].values()), published, result["calls_to_detection"])
            )
        study.table(name, title, ["", "mAP10", "published", "calls to a detection"], rows, note)
        labels, ours, theirs, _ = zip(*rows, strict=True)
        series = {"brgpu": ours}
        if any(theirs):
            series["published"] = theirs
        study.figure(name, bar_plot(title, labels, series, "mAP10"))
    _sliding_window(study, classes[0])
