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
_PEOPLE_ARE_COMMON = 1.6  # chosen on VOC 2007 trainval, since all of COCO's dev photos show people
_USUAL_LENGTH = 0.45  # of a noun's centred vector
# Where a collection's unrelated pictures lie, even if half of it shows the thing.
_LOW_QUANTILES = (0.08, 0.3)
_NORMAL_QUANTILES = (-1.405, -0.524)  # the same, of a normal distribution
_LEAST_SPREAD = 0.15  # of scores, which learning gives a spread of about 0.5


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
        vector: (D,) that of the words, on the CPU.
        everyday: Of the same encoder.
        snapshot: The collection.
    """

    def __init__(self, vector: Tensor, everyday: Everyday, snapshot: Snapshot) -> None:
        words = vector - everyday.text
        self._snapshot = snapshot
        self._weights = words.to(snapshot.device) / SCORE_SPREAD
        self._usual_score = everyday.usual_score(vector)
        self._log_length = float((words.norm().clamp(min=1e-3) / _USUAL_LENGTH).log())
        self._tables = [
            load_code(snapshot.device).tables(torch.cat([self._weights, traits]))
            for traits in self._weights.new_tensor([PICTURE_TRAITS, OBJECT_TRAITS])
            if snapshot.regions.count
        ]

    def __call__(self, rows: Tensor) -> Tensor:
        """The scores of whole vectors and of any best regions, and two facts about the words."""
        rows = rows.to(self._snapshot.device)
        whole = self._snapshot.store.vectors.score(self._weights, rows)
        regions = (self._snapshot.regions.best_scores(tables, rows) for tables in self._tables)
        return _stacked(whole, *regions, self._usual_score, self._log_length)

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
            weights = (concept.start or concept).weights.to(snapshot.device)
            self._whole = lambda rows: snapshot.store.vectors.score(weights, rows)
            self._whole_mean, spread = _unrelated(self._whole(snapshot.typical_rows))
            examples = concept.positives.to(snapshot.device) @ weights
            of_examples = examples[~concept.by_mark.to(snapshot.device)].median()
            self._to_examples = (of_examples - self._whole_mean).clamp(min=spread)

    def __call__(self, rows: Tensor) -> Tensor:
        """Standard scores and, if there are examples, the share of the way up to their scores."""
        rows = rows.to(self._snapshot.device)
        standard = (self._ordering.score(rows) - self._mean) / self._spread
        if not self._count:
            return _stacked(standard)
        share = (self._whole(rows) - self._whole_mean) / self._to_examples
        few = self._count**-0.5  # the fewer they are, the further they outscore their like
        return _stacked(standard, share, few * standard, few * share, few)
