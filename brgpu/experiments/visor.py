"""VISOR's Tables 1 to 4 and Figure 2, and the default cascade's recall."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from brgpu.experiments.categories import judge
from brgpu.experiments.collection import Collection
from brgpu.experiments.encodings import measure
from brgpu.experiments.study import Study
from brgpu.experiments.vectors import content_key
from brgpu.pictures.plots import bar_plot

_MEASURES = ["mAP", "precision at 10", "precision at 50"]
_HEADER = [*_MEASURES, *(f"published {m}" for m in _MEASURES)]
_TABLE_1 = {
    "fisher": (58.90, 92.5, 85.1),
    "bow": (45.39, 80.0, 71.8),
    "bow300": (27.80, 56.5, 47.2),
    "picodes": (34.61, 72.5, 59.1),
}
_TABLE_2 = {1: (10.29, 40.0, 28.5), 10: (9.54, 39.5, 28.3), 100: (5.71, 38.0, 25.2)}
_TABLE_3 = [
    ("VOC, small pool", "small", False, (27.36, 58.5, 47.1)),
    ("with distractors, small pool", "small", True, (3.45, 15.0, 12.1)),
    ("with distractors, enlarged pool", "enlarged", True, (4.68, 24.5, 15.9)),
]


def _by_class(scores: Any, signs: Tensor) -> Tensor:
    """(classes, 3) measures in per cent, on the first len(signs) images."""
    pairs = zip(torch.as_tensor(scores)[:, : len(signs)], signs.T, strict=True)
    return 100 * torch.tensor([judge(*pair) for pair in pairs])


def _means(scores: Any, signs: Tensor) -> list[float]:
    return _by_class(scores, signs).mean(0).tolist()


def _paper_cascade(coarse: Any, fine: Any, divisor: int) -> Tensor:
    """Section 3: a second SVM, on 75-byte codes, shortlists; the rest keep its order, below."""
    coarse, fine = (torch.tensor(v, dtype=torch.float64) for v in (coarse, fine))
    best = coarse.topk(max(1, coarse.shape[1] // divisor)).indices
    return (coarse - coarse.max() + fine.min() - 1).scatter(1, best, fine.gather(1, best))


def _costs(study: Study, bow: dict[str, Any], coarse: dict[str, Any], items: int) -> None:
    ms, web = {k: 1000 * v for k, v in bow["seconds"].items()}, bow["web"]
    first, both = 1000 * coarse["seconds"]["codes"], bow["bytes"] + coarse["bytes"]
    rows = [
        (f"features of {web['examples']} examples", 1000 * web["features s"], None, 14_700, None),
        ("SVM, dual", 1000 * web["enlarged dual s"], None, None, None),
        ("SVM, split SGD", 1000 * web["enlarged sgd s"], None, 6490, None),
        ("ranking, full vectors", ms["full"], bow["full bytes"], 1410, 128_000),
        ("ranking, PQ", ms["codes"], bow["bytes"], 1100, 8000),
        ("ranking, cascade of 10%", first + ms["1/10"], both, 620, 8075),
        ("ranking, cascade of 1%", first + ms["1/100"], both, 530, 8075),
    ]
    header = ["", "ms", "bytes an item", "published ms", "published bytes"]
    note = f"{items:,} items on {study.device}, with {torch.get_num_threads()} threads; "
    note += "the paper ranks 100,000 on 50 cores."
    study.table("table-4", "Table 4: time and memory, BoW-4000", header, rows, note)


def run(study: Study) -> None:
    """Encode, learn and rank with each encoder, then lay out the tables."""
    images = Collection.gather(study)
    outside = [images.distractors, images.pool, *images.web]
    key = [images.classes, images.signs.tolist(), [content_key(paths) for paths in outside]]
    results = {
        name: study.remember(
            [name, key], ["trainval", "test"], partial(measure, name, study, images)
        )
        for name in reversed(_TABLE_1)
    }
    voc, note = images.signs[: len(images.test)], study.describe("trainval", "test")
    rows: list[Any] = [
        (
            name,
            r["bytes"],
            *_means(r["scores"], voc),
            *_TABLE_1[name],
            _means(r["full scores"], voc)[0],
            f"{r['c']:g}",
        )
        for name, r in results.items()
    ]
    study.table(
        "table-1",
        "Table 1: encodings, with PQ on",
        ["", "bytes", *_HEADER, "mAP without PQ", "C"],
        rows,
        f"{note} C is chosen within the training images; the paper fixes it at 10.",
    )
    by_class = [_by_class(r["scores"], voc)[:, 0].tolist() for r in results.values()]
    study.table(
        "table-1-classes",
        "Table 1: AP by class",
        ["class", *results],
        list(zip(images.classes, *by_class, strict=True)),
        note,
    )

    bow, note = results["bow"], f"{note} {images.stand_ins}"
    cascades = {
        ("exhaustive" if n == 1 else f"cascade of {100 // n}%"): _paper_cascade(
            results["bow300"]["scores"], bow["scores"], n
        )
        for n in _TABLE_2
    }
    rows = [
        (label, *_means(s, images.signs), *p)
        for (label, s), p in zip(cascades.items(), _TABLE_2.values(), strict=True)
    ]
    study.table(
        "table-2",
        "Table 2: distractors and the paper's cascade",
        ["", *_HEADER],
        rows,
        f"{note} The shortlists are the same shares as 10,000 and 1,000 of 100,000.",
    )
    rows = [
        (
            label,
            solver,
            *_means(bow["web"][f"{size} {solver}"], images.signs if everything else voc),
            *published,
        )
        for label, size, everything, published in _TABLE_3
        for solver in ("dual", "sgd")
    ]
    study.table("table-3", "Table 3: noisy examples", ["", "solver", *_HEADER], rows, note)
    _costs(study, bow, results["bow300"], len(images.signs))
    rows = [
        (name, r["concepts"], 100 * r["recall"], 100 * r["read"]) for name, r in results.items()
    ]
    header = ["", "concepts", "% of the exact top 10 kept", "% of items read in full"]
    study.table(
        "cascade",
        "The default cascade",
        header,
        rows,
        f"{len(images.signs):,} items. Concepts come from all training images, and from ten.",
    )

    plotted = cascades | {
        f"noisy examples, {size} pool": bow["web"][f"{size} dual"] for size in ("small", "enlarged")
    }
    series = {label: _by_class(s, images.signs)[:, 2].tolist() for label, s in plotted.items()}
    study.figure(
        "figure-2",
        bar_plot("Figure 2: BoW-4000, with distractors", images.classes, series, "precision at 50"),
    )
