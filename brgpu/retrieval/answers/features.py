"""The numbers from which a picture's first probability comes, before any mark."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.detection.objects.regions import OBJECT_TRAITS, PICTURE_TRAITS, SCORE_SPREAD
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.search.scorer import concept_scorer
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.retrieval.store.regions import load_code

#: From (n,) rows to their (n, F) float64 features, on the CPU.
Features = Callable[[Tensor], Tensor]

#: Words for people.
PEOPLE = ("person", "people", "a person", "a photo of a person", "human", "man", "woman", "child")

_LIKE_PEOPLE = (0.6, 0.85)  # the cosines between which a text comes to be one of those
_PEOPLE_ARE_COMMON = 1.1  # chosen on VOC 2007 trainval, since all of COCO's dev photos show people
# Nonsense has both a long vector and a usual score above this. Names of things have at most one.
_VAGUE = 0.5
_VAGUEST = 0.2  # the product of the two counts up to this,
_FEW_WORDS = 3  # and only for a text of up to this many words, since descriptions have both too
_USUAL_LENGTH = 0.45  # of a noun's centred vector
# Where a collection's unrelated pictures lie, even if half of it shows the thing.
_LOW_QUANTILES = (0.08, 0.3)
_NORMAL_QUANTILES = (-1.405, -0.524)  # the same, of a normal distribution
_LEAST_SPREAD = 0.15  # of scores, which learning gives a spread of about 0.5
_USUAL_LIKENESS = 0.3  # of two examples, as a share of one's likeness to itself


def _stacked(*columns: Tensor | float) -> Tensor:
    """Columns and constants side by side, and then a column of ones."""
    tensors = (torch.as_tensor(column, dtype=torch.float64).cpu() for column in (*columns, 1.0))
    return torch.stack(torch.broadcast_tensors(*tensors), 1)


class Everyday(NamedTuple):
    """What an encoder makes of everyday texts and photos.

    Attributes:
        text, photo: (D,) the mean vector of each.
        people: (n, D) the vectors of `PEOPLE`.
    """

    text: Tensor
    photo: Tensor
    people: Tensor

    def usual_score(self, vector: Tensor) -> float:
        """How much a text's (D,) vector scores without being meant, in standard deviations.

        A vague text or nonsense scores highly for most photos, which counts against it. So does a
        word for people, but rightly, since most photos show some; that counts for it.
        """
        words = vector - self.text
        likeness = float(torch.cosine_similarity(self.people - self.text, words[None]).max())
        least, most = _LIKE_PEOPLE
        for_people = min(1.0, max(0.0, (likeness - least) / (most - least)))
        return float(words @ self.photo) / SCORE_SPREAD * (1 - _PEOPLE_ARE_COMMON * for_people)


class WordFeatures:
    """How well pictures fit some words. They do not depend on what else the collection holds.

    Args:
        concept: One with words.
        everyday: Of the same encoder.
        snapshot: The collection.
    """

    def __init__(self, concept: Concept, everyday: Everyday, snapshot: Snapshot) -> None:
        vector = concept.prior[0].cpu()
        words = vector - everyday.text
        self._snapshot = snapshot
        self._weights = words.to(snapshot.device) / SCORE_SPREAD
        self._usual_score = everyday.usual_score(vector)
        self._log_length = float((words.norm().clamp(min=1e-3) / _USUAL_LENGTH).log())
        is_short = len((concept.text or "").split()) <= _FEW_WORDS
        vagueness = max(0.0, self._usual_score - _VAGUE) * max(0.0, self._log_length)
        self._vagueness = min(_VAGUEST, vagueness) if is_short else 0.0
        self._tables = [
            load_code(snapshot.device).tables(torch.cat([self._weights, traits]))
            for traits in self._weights.new_tensor([PICTURE_TRAITS, OBJECT_TRAITS])
            if snapshot.regions.count
        ]

    def __call__(self, rows: Tensor) -> Tensor:
        """The scores of whole vectors and of any best regions, and three facts about the words."""
        rows = rows.to(self._snapshot.device)
        whole = self._snapshot.store.vectors.score(self._weights, rows)
        regions = (self._snapshot.regions.best_scores(tables, rows) for tables in self._tables)
        return _stacked(whole, *regions, self._vagueness, self._usual_score, self._log_length)

    def log_areas(self, rows: Tensor) -> Tensor | None:
        """The (n,) logarithm of the share of each picture that its best object covers, if any."""
        if not self._tables:
            return None
        _, _, log_areas = self._snapshot.regions.best_traits(
            self._tables[-1], rows.to(self._snapshot.device)
        ).unbind(1)
        return log_areas.cpu().double()


def _unrelated(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of the scores of pictures that do not match."""
    low, high = scores.quantile(scores.new_tensor(_LOW_QUANTILES))
    spread = ((high - low) / (_NORMAL_QUANTILES[1] - _NORMAL_QUANTILES[0])).clamp(min=_LEAST_SPREAD)
    return high - _NORMAL_QUANTILES[1] * spread, spread


class _Likeness:
    """How like some examples pictures are: about 0 if unrelated, and 1 if as like as those are."""

    def __init__(self, examples: Tensor, snapshot: Snapshot) -> None:
        pool = snapshot.typical_pool
        centred = pool.standardise(examples.to(snapshot.device))
        count = len(centred)
        mean = centred.mean(0)
        to_itself = centred.square().sum(1).mean().clamp(min=1e-6)
        to_the_others = count * mean @ mean - to_itself  # summed over them
        usual = _USUAL_LIKENESS * to_itself
        level = ((to_the_others + usual) / count).clamp(min=usual / 3)
        self._weights = mean / (level * pool.scale)
        self._bias = -self._weights @ pool.mean
        self._vectors = snapshot.store.vectors
        self._unrelated, _ = _unrelated(self._scores(snapshot.typical_rows))

    def _scores(self, rows: Tensor) -> Tensor:
        return self._vectors.score(self._weights, rows) + self._bias

    def __call__(self, rows: Tensor) -> Tensor:
        return (self._scores(rows) - self._unrelated) / (1 - self._unrelated).clamp(min=0.5)


class ScoreFeatures:
    """How far pictures stand out from the collection, under a concept's weights before its marks.

    Args:
        concept: Of any encoder.
        snapshot: The collection.
    """

    def __init__(self, concept: Concept, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._ordering = concept_scorer(concept.start or concept, snapshot).pictures
        self._mean, self._spread = _unrelated(self._ordering.score(snapshot.typical_rows))
        self._count = int((~concept.by_mark).sum())
        if self._count:
            self._likeness = _Likeness(concept.positives[~concept.by_mark], snapshot)

    def __call__(self, rows: Tensor) -> Tensor:
        """Standard scores and, if there are examples, the likeness to those."""
        rows = rows.to(self._snapshot.device)
        standard = (self._ordering.score(rows) - self._mean) / self._spread
        if not self._count:
            return _stacked(standard)
        likeness = self._likeness(rows)
        few = self._count**-0.5
        return _stacked(standard, likeness, few * standard, few * likeness, few)
