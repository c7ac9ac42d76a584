"""Search by words and examples on SigLIP, and by simulated feedback, beside two plain baselines."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.experiments.categories import class_signs, index_of, ranking_accuracy
from brgpu.experiments.encodings import cascade_recall
from brgpu.experiments.study import Study, percent
from brgpu.experiments.vectors import encode_files, fitted_encoder
from brgpu.experiments.wrong_marks import VAGUE, Start, measure_wrong_marks, report_wrong_marks
from brgpu.pictures.plots import line_plot
from brgpu.progress import progress
from brgpu.retrieval.hits import Hits
from brgpu.retrieval.index import Index

SPELT = {"diningtable": "dining table", "pottedplant": "potted plant", "tvmonitor": "tv monitor"}
_DRAWS = 5  # of the examples, for each class
_ROUNDS = 6  # of feedback
_MARKS = 10  # in each round
_UNLABELLED = 500  # images that the baseline takes as negatives


class _Query(NamedTuple):
    """Whether a query has words, and how many examples. None is every training image."""

    has_words: bool
    examples: int | None


_QUERIES = {
    "words alone": _Query(True, 0),
    "1 example": _Query(False, 1),
    "10 examples": _Query(False, 10),
    "words and 1 example": _Query(True, 1),
    "words and 10 examples": _Query(True, 10),
    "all of trainval": _Query(False, None),
}


def _unlabelled(x: Tensor) -> Tensor:
    return x[:: max(1, len(x) // _UNLABELLED)]


def _ap(x: Tensor, weights: Tensor, signs: Tensor) -> float:
    return ranking_accuracy(x @ weights, signs).ap


def _logistic(right: Tensor, wrong: Tensor) -> Tensor:
    """Return the weights of a class-balanced logistic regression, with C = 1."""
    x = torch.cat([right, wrong])
    weights = right.new_zeros(right.shape[1] + 1).requires_grad_()  # the bias is the last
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
    index: Index, x: Tensor, words: str, signs: Tensor, choose: Callable[..., Hits]
) -> dict[str, list[float]]:
    """Measure AP after each round of true marks on what `choose` offers, and a baseline's AP."""
    concept = index.learn(words)
    marked = torch.zeros(len(x), dtype=torch.bool)
    ours = [_ap(x, concept.weights, signs)]
    plain = [_ap(x, concept.prior[0], signs)]
    for _ in range(_ROUNDS):
        ids = [hit.id for hit in choose(concept, _MARKS, within=(~marked).nonzero()[:, 0])]
        marked[ids] = True
        right = [i for i in ids if signs[i] >= 0]
        wrong = [i for i in ids if signs[i] < 0]
        concept = index.refine(concept, right, wrong)
        ours.append(_ap(x, concept.weights, signs))
        if len(concept.positives):
            negatives = torch.cat([concept.negatives, _unlabelled(x)])
            plain.append(_ap(x, _logistic(concept.positives, negatives), signs))
        else:
            plain.append(plain[0])
    return {"ours": ours, "plain": plain}


def _measure(study: Study, classes: list[str]) -> dict[str, Any]:
    encoder = fitted_encoder("siglip", [], study.device)

    def vectors(split: str) -> Tensor:
        paths = list(map(str, study.split(split).images))
        return encode_files(encoder, paths).to(study.device, torch.float32)

    train = vectors("trainval")
    x = vectors("test")
    train_signs = class_signs(study.split("trainval"), classes)
    test_signs = class_signs(study.split("test"), classes)
    table: dict[str, list[tuple[float, float]]] = {label: [] for label in _QUERIES}
    curves: dict[str, list[dict[str, list[float]]]] = {"suggested items": [], "best hits": []}
    generator = torch.Generator().manual_seed(0)
    queries = []
    starts: list[Start] = []
    with index_of(x, encoder, study.out) as index:
        for column, name in enumerate(progress(classes, "Classes")):
            words = SPELT.get(name, name)
            signs = test_signs[:, column]
            right = train[train_signs[:, column] > 0]
            draws = [right[torch.randperm(len(right), generator=generator)] for _ in range(_DRAWS)]
            for label, query in _QUERIES.items():
                wrong = train[train_signs[:, column] < 0] if query.examples is None else None
                pool = _unlabelled(x) if wrong is None else wrong
                for drawn in draws if query.examples else draws[:1]:
                    examples = drawn[: query.examples]
                    concept = index.learn(words if query.has_words else None, examples, wrong)
                    plain = concept.prior[0] if query.has_words else _logistic(examples, pool)
                    table[label].append((_ap(x, concept.weights, signs), _ap(x, plain, signs)))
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
    """Write the tables of queries and of wrong marks, and the curve of feedback."""
    classes = study.classes()
    note = study.describe("trainval", "test")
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
        "where there are words, and else class-balanced logistic regression against "
        f"{_UNLABELLED} unlabelled images or the true negatives. "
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
    plain = means["best hits", "plain"]
    series["logistic regression on the marked best hits"] = plain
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
