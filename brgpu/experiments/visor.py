"""VISOR's Tables 1 to 4 and Figure 2, and the default cascade's recall."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from brgpu.experiments.categories import ranking_accuracy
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


class _NoisyRun(NamedTuple):
    """A row of Table 3."""

    label: str
    pool: str
    with_distractors: bool
    published: tuple[float, float, float]


_TABLE_3 = [
    _NoisyRun("VOC, small pool", "small", False, (27.36, 58.5, 47.1)),
    _NoisyRun("with distractors, small pool", "small", True, (3.45, 15.0, 12.1)),
    _NoisyRun("with distractors, enlarged pool", "enlarged", True, (4.68, 24.5, 15.9)),
]

_Scores = Tensor | list[list[float]]  # (classes, images)
_Results = dict[str, dict[str, Any]]  # what `measure` gives for each encoder


def _by_class(scores: _Scores, signs: Tensor) -> Tensor:
    """(classes, 3) measures in per cent, on the first len(signs) images."""
    pairs = zip(torch.as_tensor(scores)[:, : len(signs)], signs.T, strict=True)
    return 100 * torch.tensor([ranking_accuracy(*pair) for pair in pairs])


def _means(scores: _Scores, signs: Tensor) -> list[float]:
    return _by_class(scores, signs).mean(0).tolist()


def _paper_cascade(coarse_scores: _Scores, fine_scores: _Scores, divisor: int) -> Tensor:
    """Section 3: a second SVM, on 75-byte codes, shortlists; the rest keep its order, below."""
    coarse = torch.as_tensor(coarse_scores, dtype=torch.float64)
    fine = torch.as_tensor(fine_scores, dtype=torch.float64)
    best = coarse.topk(max(1, coarse.shape[1] // divisor)).indices
    below_all = coarse - coarse.max() + fine.min() - 1
    return below_all.scatter(1, best, fine.gather(1, best))


def _table_4(study: Study, bow: dict[str, Any], coarse: dict[str, Any], items: int) -> None:
    ms = {stage: 1000 * seconds for stage, seconds in bow["seconds"].items()}
    web = bow["web"]
    coarse_ms = 1000 * coarse["seconds"]["codes"]
    both_codes = bow["bytes"] + coarse["bytes"]
    rows = [
        (f"features of {web['examples']} examples", 1000 * web["features s"], None, 14_700, None),
        ("SVM, dual", 1000 * web["enlarged dual s"], None, None, None),
        ("SVM, split SGD", 1000 * web["enlarged sgd s"], None, 6490, None),
        ("ranking, full vectors", ms["full"], bow["full bytes"], 1410, 128_000),
        ("ranking, PQ", ms["codes"], bow["bytes"], 1100, 8000),
        ("ranking, cascade of 10%", coarse_ms + ms["1/10"], both_codes, 620, 8075),
        ("ranking, cascade of 1%", coarse_ms + ms["1/100"], both_codes, 530, 8075),
    ]
    header = ["", "ms", "bytes an item", "published ms", "published bytes"]
    note = f"{items:,} items on {study.device}, with {torch.get_num_threads()} threads; "
    note += "the paper ranks 100,000 on 50 cores."
    study.table("table-4", "Table 4: time and memory, BoW-4000", header, rows, note)


def _table_1(study: Study, images: Collection, results: _Results, note: str) -> None:
    signs = images.signs[: len(images.test)]
    rows = [
        (
            name,
            result["bytes"],
            *_means(result["scores"], signs),
            *_TABLE_1[name],
            _means(result["full scores"], signs)[0],
            f"{result['c']:g}",
        )
        for name, result in results.items()
    ]
    study.table(
        "table-1",
        "Table 1: encodings, with PQ on",
        ["", "bytes", *_HEADER, "mAP without PQ", "C"],
        rows,
        f"{note} C is chosen within the training images; the paper fixes it at 10.",
    )
    aps = [_by_class(result["scores"], signs)[:, 0].tolist() for result in results.values()]
    by_class = list(zip(images.classes, *aps, strict=True))
    study.table("table-1-classes", "Table 1: AP by class", ["class", *results], by_class, note)


def _table_2(study: Study, images: Collection, cascades: dict[str, _Scores], note: str) -> None:
    rows = [
        (label, *_means(scores, images.signs), *published)
        for (label, scores), published in zip(cascades.items(), _TABLE_2.values(), strict=True)
    ]
    study.table(
        "table-2",
        "Table 2: distractors and the paper's cascade",
        ["", *_HEADER],
        rows,
        f"{note} The shortlists are the same shares as 10,000 and 1,000 of 100,000.",
    )


def _table_3(study: Study, images: Collection, web: dict[str, Any], note: str) -> None:
    rows = []
    for row in _TABLE_3:
        signs = images.signs if row.with_distractors else images.signs[: len(images.test)]
        for solver in ("dual", "sgd"):
            measures = _means(web[f"{row.pool} {solver}"], signs)
            rows.append((row.label, solver, *measures, *row.published))
    study.table("table-3", "Table 3: noisy examples", ["", "solver", *_HEADER], rows, note)


def _cascade_table(study: Study, results: _Results, items: int) -> None:
    study.table(
        "cascade",
        "The default cascade",
        ["", "concepts", "% of the exact top 10 kept", "% of items read in full"],
        [(name, r["concepts"], 100 * r["recall"], 100 * r["read"]) for name, r in results.items()],
        f"{items:,} items. Concepts come from all training images, and from ten.",
    )


def _figure_2(study: Study, images: Collection, plotted: dict[str, _Scores]) -> None:
    series = {
        label: _by_class(scores, images.signs)[:, 2].tolist() for label, scores in plotted.items()
    }
    title = "Figure 2: BoW-4000, with distractors"
    study.figure("figure-2", bar_plot(title, images.classes, series, "precision at 50"))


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
    bow = results["bow"]
    cascades: dict[str, _Scores] = {}
    for divisor in _TABLE_2:
        label = "exhaustive" if divisor == 1 else f"cascade of {100 // divisor}%"
        cascades[label] = _paper_cascade(results["bow300"]["scores"], bow["scores"], divisor)
    noisy = {
        f"noisy examples, {size} pool": bow["web"][f"{size} dual"] for size in ("small", "enlarged")
    }

    note = study.describe("trainval", "test")
    _table_1(study, images, results, note)
    _table_2(study, images, cascades, f"{note} {images.stand_ins}")
    _table_3(study, images, bow["web"], f"{note} {images.stand_ins}")
    _table_4(study, bow, results["bow300"], len(images.signs))
    _cascade_table(study, results, len(images.signs))
    _figure_2(study, images, cascades | noisy)
