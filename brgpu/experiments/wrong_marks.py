"""What wrong marks teach when nothing is marked right, measured on the images left unmarked."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from torch import Tensor

from brgpu.experiments.categories import ranking_accuracy
from brgpu.experiments.study import Study, percent
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.index import Index

#: For a class of VOC, words that also fit other things.
VAGUE = {
    "aeroplane": ["something that flies"],
    "bicycle": ["two wheels"],
    "bird": ["something that flies"],
    "boat": ["transport"],
    "bottle": ["a drink"],
    "bus": ["a vehicle", "public transport"],
    "car": ["a vehicle"],
    "cat": ["a pet", "pet", "an animal"],
    "chair": ["a seat"],
    "cow": ["a farm animal"],
    "diningtable": ["furniture"],
    "dog": ["a pet", "an animal"],
    "horse": ["an animal", "riding"],
    "motorbike": ["a vehicle", "two wheels"],
    "pottedplant": ["greenery"],
    "sheep": ["a farm animal", "livestock"],
    "sofa": ["furniture"],
    "train": ["public transport"],
    "tvmonitor": ["electronics"],
}


@dataclass(frozen=True)
class Start:
    """A query before any mark.

    Attributes:
        kind: What it was made from. Results are averaged over each kind.
        concept: What the index learned from that.
        signs: (N,) 1 for the items that are wanted, -1 for the others, and 0 if doubtful.
    """

    kind: str
    concept: Concept
    signs: Tensor


class Trial(TypedDict):
    """The 11-point AP of the unmarked items, before and after one query's wrong marks."""

    start: str
    marks: str
    before: float
    after: float


def _ways_to_mark(index: Index, x: Tensor, start: Start) -> dict[str, list[int]]:
    """The items that a person would mark wrong, for each way of going about it."""
    ranking = (x @ start.concept.weights).argsort(descending=True, stable=True).tolist()
    is_wrong = (start.signs < 0).tolist()
    wrong = [item for item in ranking if is_wrong[item]]
    suggested = [hit.id for hit in index.suggest(start.concept, 10)]
    return {
        "the 10 best wrong hits": wrong[:10],
        "the 3 best wrong hits": wrong[:3],
        "the best wrong hit": wrong[:1],
        "the wrong ones of the first 20": [item for item in ranking[:20] if is_wrong[item]],
        "the wrong ones of 10 suggested": [item for item in suggested if is_wrong[item]],
    }


def measure_wrong_marks(index: Index, x: Tensor, starts: Sequence[Start]) -> list[Trial]:
    """Try each way of marking on each query, unless it finds nothing to mark.

    Args:
        index: The collection, in which row i of `x` has id i.
        x: Its (N, D) vectors.
        starts: The queries.
    """
    trials = []
    for start in starts:
        for marks, items in _ways_to_mark(index, x, start).items():
            if not items:
                continue
            unmarked = start.signs.clone()
            unmarked[items] = 0
            refined = index.refine(start.concept, wrong=items)
            before = ranking_accuracy(x @ start.concept.weights, unmarked).ap
            after = ranking_accuracy(x @ refined.weights, unmarked).ap
            trials.append(Trial(start=start.kind, marks=marks, before=before, after=after))
    return trials


def report_wrong_marks(study: Study, trials: Sequence[Trial], note: str) -> None:
    """A table with a row for each kind of query and way of marking."""
    groups = defaultdict(list)
    for trial in trials:
        groups[f"{trial['start']}, {trial['marks']}"].append(trial)
    rows = [
        (
            label,
            len(group),
            percent(trial["before"] for trial in group),
            percent(trial["after"] for trial in group),
            100 * min(trial["after"] - trial["before"] for trial in group),
        )
        for label, group in sorted(groups.items())
    ]
    study.table(
        "wrong-marks",
        "Wrong marks and no right one: 11-point mAP of the unmarked images",
        ["start, and marks", "queries", "before", "after", "worst change of a query"],
        rows,
        f"{note} A query counts only where there is something to mark.",
    )
