"""Search by words and examples on SigLIP, and by simulated feedback, beside two plain baselines."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.experiments.categories import class_signs, index_of, judge
from brgpu.experiments.encodings import cascade_recall
from brgpu.experiments.study import Study, percent
from brgpu.experiments.vectors import encode_files, fitted_encoder
from brgpu.experiments.wrong_marks import VAGUE, Start, measure_wrong_marks, report_wrong_marks
from brgpu.pictures.plots import line_plot
from brgpu.progress import progress
from brgpu.retrieval.index import Index

_SPELT = {"diningtable": "dining table", "pottedplant": "potted plant", "tvmonitor": "tv monitor"}
_QUERIES = {  # -> whether there are words, and how many examples; None is every training image
    "words alone": (True, 0),
    "1 example": (False, 1),
    "10 examples": (False, 10),
    "words and 1 example": (True, 1),
    "words and 10 examples": (True, 10),
    "all of trainval": (False, None),
}
_DRAWS, _ROUNDS, _MARKS = 5, 6, 10


def _logistic(right: Tensor, wrong: Tensor) -> Tensor:
    """The weights of a class-balanced logistic regression, with C = 1."""
    x, weights = torch.cat([right, wrong]), right.new_zeros(right.shape[1] + 1).requires_grad_()
    signs = torch.cat([torch.ones_like(right[:, 0]), -torch.ones_like(wrong[:, 0])])
    costs = len(x) / 2 / torch.where(signs > 0, len(right), len(wrong))
    optimiser = torch.optim.LBFGS([weights], max_iter=20, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = (
            costs @ F.softplus(-signs * (x @ weights[:-1] + weights[-1]))
            + weights[:-1].square().sum() / 2
        )
        value.backward()
        return value

    optimiser.step(loss)
    return weights.detach()[:-1]


def _feedback(
    index: Index, x: Tensor, words: str, signs: Tensor, choose: Callable[..., Any]
) -> dict[str, list[float]]:
    """AP after each round of true marks on what `choose` offers, and a baseline's on them."""
    concept, marked = index.learn(words), torch.zeros(len(x), dtype=torch.bool)
    ours, plain = [judge(x @ concept.weights, signs)[0]], [judge(x @ concept.prior[0], signs)[0]]
    for _ in range(_ROUNDS):
        ids = [hit.id for hit in choose(concept, _MARKS, within=(~marked).nonzero()[:, 0])]
        marked[ids] = True
        concept = index.refine(
            concept, [i for i in ids if signs[i] >= 0], [i for i in ids if signs[i] < 0]
        )
        ours.append(judge(x @ concept.weights, signs)[0])
        right, wrong = (
            concept.positives,
            torch.cat([concept.negatives, x[:: max(1, len(x) // 500)]]),
        )
        plain.append(judge(x @ _logistic(right, wrong), signs)[0] if len(right) else plain[0])
    return {"ours": ours, "plain": plain}


def _measure(study: Study, classes: list[str]) -> dict[str, Any]:
    data = [study.split(name) for name in ("trainval", "test")]
    encoder = fitted_encoder("siglip", [], study.device)
    train, x = (
        encode_files(encoder, list(map(str, d.images))).to(study.device, torch.float32)
        for d in data
    )
    known, truth = (class_signs(d, classes).T for d in data)
    table: dict[str, list[tuple[float, float]]] = {label: [] for label in _QUERIES}
    curves: dict[str, list[dict[str, list[float]]]] = {"suggested items": [], "best hits": []}
    generator, queries = torch.Generator().manual_seed(0), []
    starts: list[Start] = []
    with index_of(x, encoder, study.out) as index:
        for name, own, signs in progress(list(zip(classes, known, truth, strict=True)), "Classes"):
            words, right = _SPELT.get(name, name), train[own > 0]
            draws = [right[torch.randperm(len(right), generator=generator)] for _ in range(_DRAWS)]
            for label, (worded, count) in _QUERIES.items():
                for drawn in draws if count else draws[:1]:
                    wrong = train[own < 0] if count is None else None
                    concept = index.learn(words if worded else None, drawn[:count], wrong)
                    pool = x[:: max(1, len(x) // 500)] if wrong is None else wrong
                    plain = concept.prior[0] if worded else _logistic(drawn[:count], pool)
                    table[label].append(
                        (judge(x @ concept.weights, signs)[0], judge(x @ plain, signs)[0])
                    )
                queries.append(concept.weights)
            for label, choose in (("suggested items", index.suggest), ("best hits", index.search)):
                curves[label].append(_feedback(index, x, words, signs, choose))
            starts.append(Start("class name", index.learn(words), signs))
            starts += [Start("vague words", index.learn(v), signs) for v in VAGUE.get(name, ())]
            starts += [Start("1 example", index.learn(None, drawn[:1]), signs) for drawn in draws]
        wrong_marks = measure_wrong_marks(index, x, starts)
        index.compress()
        return {
            "table": table,
            "curves": curves,
            "wrong marks": wrong_marks,
            **cascade_recall(index.snapshot().cascade, torch.stack(queries)),
        }


def run(study: Study) -> None:
    """The tables of queries and of wrong marks, and the curve of feedback."""
    classes, note = study.classes(), study.describe("trainval", "test")
    result = study.remember(
        ["words", classes, VAGUE], ["trainval", "test"], partial(_measure, study, classes)
    )
    rows = [
        (label, *map(percent, zip(*pairs, strict=True))) for label, pairs in result["table"].items()
    ]
    study.table(
        "queries",
        "Words and examples, 11-point mAP",
        ["query", "brgpu", "baseline"],
        rows,
        f"{note} Examples are the mean of {_DRAWS} draws. The baseline is the plain text vector "
        "where there are "
        "words, and else class-balanced logistic regression against 500 unlabelled images or the "
        "true negatives. "
        f"On these queries the default cascade keeps {result['recall']:.1%} of the exact top 10, "
        f"and reads {result['read']:.1%} of the items in full.",
    )
    report_wrong_marks(study, result["wrong marks"], note)
    means = {
        (label, kind): (100 * np.mean([c[kind] for c in curves], 0)).tolist()
        for label, curves in result["curves"].items()
        for kind in ("ours", "plain")
    }
    series = {f"brgpu, marking {label}": means[label, "ours"] for label in result["curves"]}
    series["logistic regression on the marked best hits"] = plain = means["best hits", "plain"]
    series["plain text vector"] = plain[:1] * len(plain)
    marks = [_MARKS * i for i in range(_ROUNDS + 1)]
    study.table(
        "feedback",
        "Feedback, starting from words: 11-point mAP",
        ["marks", *series],
        list(zip(marks, *series.values(), strict=True)),
        f"{note} AP is over the whole test set, marked images included.",
    )
    study.figure(
        "feedback",
        line_plot("Feedback", {k: (marks, v) for k, v in series.items()}, "marks", "mAP"),
    )
