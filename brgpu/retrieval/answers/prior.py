"""A picture's first logit: the log odds that it matches a concept, before any mark.

A logistic model gives it from the picture's `features`. A second one corrects it by what the
confident matches in the collection have in common: how many they are, how sure, and how small.
Where they are small, more lie unseen among the low scores. `brgpu reproduce calibration` fits both
models.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.detection.objects.regions import SCORE_SPREAD
from brgpu.retrieval.answers.features import Everyday, ScoreFeatures, WordFeatures
from brgpu.retrieval.answers.sample import Sample
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.storage.bundle import Bundle

#: The shipped models.
MODELS = Path(__file__).with_name("calibration.safetensors")

_USUAL_SHARE = 0.01
_MOST_PREVALENCE = 2.5  # the models were fitted on no commoner class
_USUAL_CERTAINTY = 0.3
_LEAST_SHARE = 1e-4
_USUAL_LOG_AREA = -3.0
_NO_MATCHES = 0.5  # matches of the usual area that are counted in, for when there are none
# Examples find their like more surely in most collections than among COCO's crowded scenes. This
# is added to their logits. It was chosen on VOC 2007 trainval.
_PLAINER = 0.6
_DOUBT_OF_SCORES = 1.6
_HALF_TAUGHT = 10  # this many examples have as much say as the words
# Words come to fit the examples as those outscore a usual photo by these many standard deviations.
_APT = (1.0, 2.5)

#: From (n,) rows to their (n,) float64 logits, on the CPU.
Logits = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Model:
    """The coefficients for one kind of query and index.

    Attributes:
        first, second: (F,) float64, of the features and of `Matches.features`.
        box: With regions, (3,) of `box_features`.
        everyday: For words on a known encoder, what they are set against.
    """

    first: Tensor
    second: Tensor
    box: Tensor | None = None
    everyday: Everyday | None = None

    def bundle(self) -> Bundle:
        """What a file holds."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return Bundle({}, tensors | (self.everyday._asdict() if self.everyday else {}))

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> "Model":
        """The inverse of `bundle`."""
        tensors = bundle.tensors
        everyday = (
            Everyday(*map(tensors.__getitem__, Everyday._fields)) if "text" in tensors else None
        )
        return cls(tensors["first"], tensors["second"], tensors.get("box"), everyday)


#: By `words_kind`; "words" and "examples" are for any encoder.
Models = Mapping[str, Model]


def words_kind(encoder: str, snapshot: Snapshot) -> str:
    """The name of the model for words, on an index with this encoder."""
    return f"{encoder}, {snapshot.store.detail}"


@cache
def load_models() -> Models:
    """Return the shipped models."""
    bundle = Bundle.load(MODELS, "calibration")
    return {kind: Model.from_bundle(bundle.part(kind)) for kind in bundle.settings}


class Matches(NamedTuple):
    """What the likely matches in a collection have in common.

    Attributes:
        prevalence: The logarithm of their share of it, over the usual share.
        certainty: Their mean probability, less the usual.
        size: The mean logarithm of their objects' areas, less the usual; 0 without regions.
    """

    prevalence: float
    certainty: float
    size: float

    @classmethod
    def among(cls, logits: Tensor, weights: Tensor, log_areas: Tensor | None) -> "Matches":
        """Sum up a sample, given its (n,) first logits and weights, and any areas."""
        chances = logits.sigmoid().clamp(min=1e-12)
        confident = weights * chances.square()
        count = confident.sum()
        prevalence = ((count / weights.sum() + _LEAST_SHARE) / _USUAL_SHARE).log()
        certainty = count / (weights @ chances) - _USUAL_CERTAINTY
        size = 0.0
        if log_areas is not None:
            size = float(confident @ (log_areas - _USUAL_LOG_AREA) / (count + _NO_MATCHES))
        return cls(min(float(prevalence), _MOST_PREVALENCE), float(certainty), size)

    def features(self, logits: Tensor) -> Tensor:
        """The (n, 7) features of the second model, from (n,) first logits."""
        low = (logits + 1).clamp(max=0)  # how far a picture lies among the unlikely ones
        ones = torch.ones_like(logits)
        of_low = (low, self.size * low, self.prevalence * low)
        return torch.stack(
            [logits, *of_low, self.certainty * ones, self.prevalence * ones, ones], 1
        )


def box_features(logits: Tensor, log_objectness: Tensor) -> Tensor:
    """The (n, 3) features of the chance that a matching picture's best box is right."""
    return torch.stack([logits, log_objectness, torch.ones_like(logits)], 1)


class Prior(NamedTuple):
    """A concept's first logits on one collection.

    Attributes:
        of_sample: (n,) those of the sample that it was made with.
        of_rows: Gives those of other rows.
        doubt: How far off they may be, as a multiple of what is usual for words.
    """

    of_sample: Tensor
    of_rows: Logits
    doubt: float = 1.0


def _prior(
    model: Model, features: WordFeatures | ScoreFeatures, sample: Sample, offset: float = 0.0
) -> Prior:
    first = features(sample.rows) @ model.first
    log_areas = features.log_areas(sample.rows) if isinstance(features, WordFeatures) else None
    matches = Matches.among(first, sample.weights, log_areas)

    def corrected(logits: Tensor) -> Tensor:
        return matches.features(logits) @ model.second + offset

    return Prior(corrected(first), lambda rows: corrected(features(rows) @ model.first))


def _share_of_words(concept: Concept, everyday: Everyday) -> float:
    """How much say words have beside the examples. A name that does not fit those has none."""
    examples = concept.positives[~concept.by_mark].cpu()
    if not len(examples):
        return 1.0
    words = concept.prior[0].cpu() - everyday.text
    lead = float((examples.mean(0) - everyday.photo) @ words) / SCORE_SPREAD
    aptness = (lead - _APT[0]) / (_APT[1] - _APT[0])
    weight = concept.example_weight
    share = _HALF_TAUGHT / (_HALF_TAUGHT + len(examples)) if weight is None else 1 - weight
    return 1.0 if weight == 0 else share * min(1.0, max(0.0, aptness))


def make_prior(concept: Concept, snapshot: Snapshot, sample: Sample, models: Models) -> Prior:
    """Judge by the words where their encoder is known, and else by how far the scores stand out."""

    def by_scores() -> Prior:
        kind, offset = ("words", 0.0) if concept.by_mark.all() else ("examples", _PLAINER)
        prior = _prior(models[kind], ScoreFeatures(concept, snapshot), sample, offset)
        return prior._replace(doubt=_DOUBT_OF_SCORES)

    model = models.get(words_kind(concept.encoder, snapshot))
    if not (model and model.everyday and len(concept.prior)):
        return by_scores()
    by_words = _prior(model, WordFeatures(concept, model.everyday, snapshot), sample)
    if (share := _share_of_words(concept, model.everyday)) == 1:
        return by_words
    other = by_scores()

    def mixed(of_words: Tensor, of_scores: Tensor) -> Tensor:
        logits = of_scores.lerp(of_words, share)
        return logits.minimum(of_words) if concept.guessed else logits  # a guess proves nothing

    return Prior(
        mixed(by_words.of_sample, other.of_sample),
        lambda rows: mixed(by_words.of_rows(rows), other.of_rows(rows)),
        share + (1 - share) * other.doubt,
    )
