"""Probabilities, counts, things that are absent, `without`, and other languages.

A photo is right if it shows the class at all, even as one of VOC's difficult objects. The classes
are dealt into folds, and each is judged by models that were fitted on the other folds of COCO's dev
photos.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from brgpu.datasets.dataset import Dataset
from brgpu.experiments.calibration import INDEXES, fit_models, gather_lessons
from brgpu.experiments.languages import NAMES
from brgpu.experiments.objects import Labelled, ranking_ap, scored_classes
from brgpu.experiments.study import Study, percent
from brgpu.experiments.words import SPELT
from brgpu.progress import progress
from brgpu.retrieval.answers.count import Count, Tally
from brgpu.retrieval.answers.prior import Models
from brgpu.retrieval.answers.query import CalibratedQuery
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.hits import Hits

_FOLDS = 5
_ROUNDS = 3
_MARKS = 10  # in each round
_LEAST_PHOTOS = 10  # of X with Y, and of X without Y, for the pair to be scored
_IN_COCO = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
#: Things that the photos do not show.
ABSENT = (
    "walrus, stethoscope, accordion, space shuttle, octopus, pangolin, armadillo, "
    "a coral reef, bagpipes, scorpion, sundial, iceberg, lava, koala, abacus, rhinoceros, "
    "a snowflake under a microscope, seahorse, totem pole, the planet Saturn"
).split(", ")
_NONSENSE = ("asdfgh qwerty", "jjj kkk lll", "mimsy borogove", "1234 5678", "vvvwxy")


class Folds:
    """For each class, the models that have not seen it."""

    def __init__(self, study: Study) -> None:
        lessons = gather_lessons(study, INDEXES)
        self._classes = sorted(study.coco("dev").classes)
        folds = [self._classes[first::_FOLDS] for first in range(_FOLDS)]
        self._models = [fit_models(lessons, without=fold) for fold in folds]

    def models(self, name: str) -> Models:
        """Those for a class of COCO or VOC. Any other name gets the first fold's."""
        name = _IN_COCO.get(name) or SPELT.get(name, name)
        return self._models[self._classes.index(name) % _FOLDS if name in self._classes else 0]


@dataclass
class Trial:
    """One class in one collection."""

    photos: Labelled
    name: str
    folds: Folds

    def __post_init__(self) -> None:
        self.right = self.photos.largest(self.name) > 0

    def query(self, concept: Concept, *, unmarked_only: bool = False) -> CalibratedQuery:
        """What `Index` makes of a concept, but with the fold's models."""
        snapshot = self.photos.index.snapshot()
        models = self.folds.models(self.name)
        return CalibratedQuery(concept, snapshot, unmarked_only=unmarked_only, models=models)

    def are_right(self, hits: Hits) -> np.ndarray:
        """(n,) flags."""
        return self.right[[self.photos.row(hit) for hit in hits]]

    def f1(self, concept: Concept) -> float:
        """That of `matches`."""
        found = self.are_right(self.query(concept).matches(0.5))
        return 2 * found.sum() / (len(found) + self.right.sum())

    def count(self, concept: Concept) -> Count:
        """`Index.count`."""
        return Tally(self.query(concept)).count()

    def with_marks(self, concept: Concept) -> Concept:
        """Mark what is suggested for counting."""
        for _ in range(_ROUNDS):
            hits = Tally(self.query(concept, unmarked_only=True)).most_telling(_MARKS)
            right = self.are_right(hits)
            concept = self.photos.index.refine(concept, hits[right], hits[~right])
        return concept


def summary(trials: Sequence[Trial], concepts: Sequence[Concept]) -> list[float]:
    """The mean F1; and of the counts the median error, the share held, and the median width."""
    counts = list(map(Trial.count, trials, concepts))
    estimate, low, high = np.array([(one.estimate, one.low, one.high) for one in counts]).T
    truth = np.array([trial.right.sum() for trial in trials])
    return [
        float(np.mean(list(map(Trial.f1, trials, concepts)))),
        100 * float(np.median(np.abs(estimate / truth - 1))),
        percent((low <= truth) & (truth <= high)),
        float(np.median(high / np.maximum(1, low))),
    ]


def trials_of(photos: Labelled, folds: Folds, study: Study) -> list[Trial]:
    """Leave out a class that every photo shows."""
    trials = (Trial(photos, name, folds) for name in scored_classes(photos.data, study))
    return [trial for trial in trials if not trial.right.all()]


def from_words(trial: Trial) -> Concept:
    """Learn a class from its bare name."""
    return trial.photos.index.learn(SPELT.get(trial.name, trial.name))


def _counting(label: str, trials: Sequence[Trial]) -> Iterator[list[object]]:
    concepts = list(map(from_words, trials))
    yield [label, 0, *summary(trials, concepts)]
    marked = list(map(Trial.with_marks, progress(trials, "Marking"), concepts))
    yield [label, _ROUNDS * _MARKS, *summary(trials, marked)]


def absent(photos: Labelled, folds: Folds) -> list[float]:
    """The mean matches in 1,000 photos of things that are absent, and of nonsense."""

    def matches(text: str) -> float:
        found = Trial(photos, text, folds).query(photos.index.learn(text)).matches(0.5)
        return 1000 * len(found) / len(photos.data)

    return [float(np.mean(list(map(matches, texts)))) for texts in (ABSENT, _NONSENSE)]


def without(trials: Sequence[Trial]) -> list[object]:
    """The pairs; the share in which "X without Y" beats "X"; and the mean AP of each."""
    concepts = {trial.name: from_words(trial) for trial in trials}
    scores = []
    for x, y in progress(list(permutations(trials, 2)), "Pairs"):
        wanted = x.right & ~y.right
        if min(wanted.sum(), (x.right & y.right).sum()) >= _LEAST_PHOTOS:
            plain = concepts[x.name]
            both = x.photos.index.learn(plain.text, without=concepts[y.name])
            # It is Y whose probabilities are used.
            rankings = (y.query(concept).best(len(wanted)) for concept in (plain, both))
            scores.append([ranking_ap(wanted[list(map(x.photos.row, hits))]) for hits in rankings])
    if not scores:
        return [0, None, None, None]
    before, after = np.array(scores).T
    return [len(scores), percent(after > before), percent(before), percent(after)]


def _languages(trials: Sequence[Trial]) -> Iterator[list[object]]:
    for language, names in progress(NAMES.items(), "Languages"):
        known = [trial for trial in trials if trial.name in names]
        concepts = [trial.photos.index.learn(names[trial.name]) for trial in known]
        rankings = (t.right[t.photos.ranking(c)] for t, c in zip(known, concepts, strict=True))
        f1 = float(np.mean(list(map(Trial.f1, known, concepts))))
        yield [language, percent(map(ranking_ap, rankings)), f1]


def _half_one_subject(subject: Dataset, others: Dataset, study: Study) -> Labelled:
    images = [*subject.images, *others.images[: len(subject)]]
    return Labelled(
        Dataset(images, [[]] * len(images), [[]] * len(images)), "half", "normal", study
    )


def run(study: Study) -> None:
    """Write the tables. The first of the other datasets is the one subject."""
    folds = Folds(study)
    coco = study.coco("test")
    caveat = "A quick run, not to be quoted." if study.quick else ""
    usual = {
        "COCO": Labelled(coco, "coco", "normal", study),
        "VOC": Labelled(study.split("test"), "voc-test", "normal", study),
    }
    others = {
        f"COCO, {encoder}, {detail}": Labelled(coco, "coco", detail, study, encoder)
        for encoder, detail in INDEXES[1:]
    }
    trials = {label: trials_of(photos, folds, study) for label, photos in (usual | others).items()}

    header = ["photos", "marks", "F1", "error of count", "intervals that hold", "high / low"]
    rows = [row for label, some in trials.items() for row in _counting(label, some)]
    study.table("answers-counts", "Matches and counts", header, rows, caveat)

    for path in study.others[:1]:
        subject = Dataset.resolve(path, None, training=False)
        others["half one subject"] = _half_one_subject(subject, coco, study)
    rows = [[label, *absent(photos, folds)] for label, photos in (usual | others).items()]
    header = ["photos", "absent things", "nonsense"]
    study.table("answers-absent", "Matches in 1,000 photos", header, rows, caveat)

    header = ["photos", "pairs", "better", "AP of X", "AP of X without Y"]
    rows = [[label, *without(trials[label])] for label in usual]
    study.table("answers-without", "X without Y", header, rows, caveat)

    rows = list(_languages(trials["VOC"]))
    study.table("answers-languages", "VOC's classes", ["language", "AP", "F1"], rows, caveat)
