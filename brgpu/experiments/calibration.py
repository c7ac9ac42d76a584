"""Fitting the models that give a picture its first probability (`retrieval/answers/prior.py`).

They learn from COCO's dev photos: from each class's name, from a phrase with it, from a few of its
photos, and from things that are not there.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from brgpu.detection.objects.nouns import TEXT, has_regions, load_nouns
from brgpu.encoding.neural import Pretrained
from brgpu.experiments.objects import Labelled, scored_classes
from brgpu.experiments.study import Study
from brgpu.progress import progress
from brgpu.retrieval.answers.features import PEOPLE, Everyday, ScoreFeatures, WordFeatures
from brgpu.retrieval.answers.logistic import fit_logistic
from brgpu.retrieval.answers.prior import MODELS, Matches, Model, box_features, words_kind
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.search.scorer import concept_scorer
from brgpu.storage.bundle import Bundle

#: The encoders and details that have a model of their own for words.
INDEXES = (("siglip2", "normal"), ("siglip2", "high"), ("siglip2", "low"), ("siglip", "low"))

_PHRASES = ("a photo of a {}", "a scene with a {} in it", "{}s")
#: Things that the photos do not show.
ABSENT = (
    "volcano, submarine, polar bear, dinosaur skeleton, x-ray, microscope, jellyfish, igloo, "
    "a photo of an astronaut, a photo of a tornado, typewriter, a scene with a hedgehog in it, "
    "harp, gorilla, crocodiles, a galaxy, xkcdq, zzzz, blorft wug, qwrtp lkjh, fnord, aslkdj, "
    "hjkl, qazwsx edc, lorem ipsum, aaaaa, xyz abc, sdfsdf, ghghgh tyty, mnbvc, uiop zxcv, "
    "plorp, glarbish nurt, wwww eee, dfgdfg dfg, kjh kjh kjh, zibble zabble, rtyu"
).split(", ")
_EXAMPLES = (1, 3, 10)
_CLEAR = 0.15  # the share of an example that its object covers, at least
_FEW_PHOTOS = 20  # a class counts by the root of its photos, or of this many
_RIDGE = 0.01


@dataclass
class Case:
    """One query on N photos.

    Attributes:
        name: Its class, or its words if it has none.
        features: (N, F).
        right: (N,) bool.
        log_areas: With regions, (N,) of each photo's best object.
        log_objectness, box_is_right: With regions, (n,) for that of each right photo.
    """

    name: str
    features: Tensor
    right: Tensor
    log_areas: Tensor | None = None
    log_objectness: Tensor | None = None
    box_is_right: Tensor | None = None

    @property
    def weights(self) -> Tensor:
        """(N,), all the same."""
        return torch.full_like(self.features[:, 0], max(_FEW_PHOTOS, int(self.right.sum())) ** -0.5)


@dataclass
class Lessons:
    """The cases of each kind of model, and what each kind for words sets them against."""

    cases: dict[str, list[Case]]
    everyday: dict[str, Everyday]


def _everyday(photos: Labelled) -> Everyday:
    index = photos.index
    encoder = index.encoder
    assert isinstance(encoder, Pretrained)

    def read(texts: Sequence[str]) -> Tensor:
        return torch.stack([encoder.text_vector(text.strip()) for text in texts]).cpu()

    if has_regions(encoder.model):
        text = load_nouns(torch.device("cpu")).mean
    else:
        text = read(TEXT.read_text().strip().replace("\n", ",").split(",")).mean(0)
    return Everyday(text, index.vectors(range(len(index))).mean(0).cpu(), read(PEOPLE))


def _texts(classes: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pairs of a name and a text."""
    for number, name in enumerate(classes):
        yield name, name
        yield name, _PHRASES[number % len(_PHRASES)].format(name)
    yield from ((text, text) for text in ABSENT)


def _add_boxes(case: Case, concept: Concept, photos: Labelled) -> None:
    snapshot = photos.index.snapshot()
    rows = case.right.nonzero()[:, 0]
    locator = concept_scorer(concept, snapshot).locator
    if locator and len(rows):
        hits = locator.with_boxes(snapshot.items.hits(rows, dead=True))
        case.log_objectness = locator.log_objectness(rows.to(snapshot.device)).cpu().double()
        case.box_is_right = torch.tensor([photos.is_right(hit, case.name) for hit in hits])


def _from_examples(photos: Labelled, name: str, largest: np.ndarray) -> Iterator[Case]:
    """Examples are photos in which the class is large, as people would choose them."""
    snapshot = photos.index.snapshot()
    clear = np.flatnonzero(largest >= _CLEAR).tolist()
    for count in (count for count in _EXAMPLES if count <= len(clear)):
        examples = random.Random(f"{name} {count}").sample(clear, count)
        features = ScoreFeatures(photos.index.learn(None, examples), snapshot)
        others = np.delete(np.arange(len(largest)), examples)
        yield Case(name, features(torch.from_numpy(others)), torch.from_numpy(largest[others] > 0))


def _gather(photos: Labelled, classes: Sequence[str], lessons: Lessons) -> None:
    """Add the cases of one index. That of the high detail serves only its own model."""
    index = photos.index
    snapshot = index.snapshot()
    rows = torch.arange(len(index))
    in_data = [photos.row(hit) for hit in index.items()]
    kind = words_kind(index.encoder_identity, snapshot)
    lessons.everyday[kind] = everyday = _everyday(photos)
    for name, text in progress(list(_texts(classes)), kind):
        concept = index.learn(text)
        largest = photos.largest(name)[in_data]
        right = torch.from_numpy(largest > 0)
        features = WordFeatures(concept, everyday, snapshot)
        case = Case(name, features(rows), right, features.log_areas(rows))
        _add_boxes(case, concept, photos)
        lessons.cases[kind].append(case)
        if index.detail == "low":
            lessons.cases["words"].append(Case(name, ScoreFeatures(concept, snapshot)(rows), right))
        if index.detail != "high" and text in classes:
            lessons.cases["examples"] += _from_examples(photos, name, largest)


def gather_lessons(study: Study, indexes: Sequence[tuple[str, str]]) -> Lessons:
    """Index the dev photos in each way, and run every query."""
    data = study.coco("dev")
    everywhere = [name for name in data.classes if all(name in names for names in data.labels)]
    classes = scored_classes(data.only([c for c in data.classes if c not in everywhere]), study)
    lessons = Lessons(defaultdict(list), {})
    for encoder, detail in indexes:
        _gather(Labelled(data, "coco-dev", detail, study, encoder), classes, lessons)
    return lessons


def _fit(cases: Sequence[Case], everyday: Everyday | None) -> Model:
    right = torch.cat([case.right for case in cases]).double()
    weights = torch.cat([case.weights for case in cases])
    of_first = torch.cat([case.features for case in cases])
    first = fit_logistic(of_first, right, weights, precision=_RIDGE)

    features = []
    for case in cases:
        logits = case.features @ first
        matches = Matches.among(logits, torch.ones_like(logits), case.log_areas)
        features.append(matches.features(logits))
    second = fit_logistic(torch.cat(features), right, weights, precision=_RIDGE)

    boxes = [
        (
            box_features(corrections[case.right] @ second, case.log_objectness),
            case.box_is_right.double(),
            case.weights[case.right],
        )
        for case, corrections in zip(cases, features, strict=True)
        if case.log_objectness is not None and case.box_is_right is not None
    ]
    box = None
    if boxes:
        box = fit_logistic(*map(torch.cat, zip(*boxes, strict=True)), precision=_RIDGE)
    return Model(first, second, box, everyday)


def fit_models(lessons: Lessons, without: Sequence[str] = ()) -> dict[str, Model]:
    """Fit a model of each kind, on all classes but some."""
    return {
        kind: _fit([case for case in cases if case.name not in without], lessons.everyday.get(kind))
        for kind, cases in lessons.cases.items()
    }


def run(study: Study) -> None:
    """Write the models to the study's folder, under the name of the shipped file."""
    bundle = Bundle()
    for kind, model in fit_models(gather_lessons(study, INDEXES)).items():
        bundle.put(kind, model.bundle())
    bundle.cloned().save(study.out / MODELS.name, "calibration")
