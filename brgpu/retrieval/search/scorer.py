"""A query as a search sees it: how pictures and objects score, and which are left out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brgpu.detection.objects.regions import TRAITS
from brgpu.errors import BrgpuError
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.evidence import Place, same_vectors
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.matrices import as_matrix, float_blocks
from brgpu.retrieval.region_concept import RegionWeights
from brgpu.retrieval.search.objects import Locator, MarkedBoxes
from brgpu.retrieval.search.quantisers import block_rows
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.retrieval.store.regions import load_code

_WHOLE = 0.4  # the share of a picture's score that its whole vector gives


class LeftOut:
    """The pictures that a search passes over, since a person has judged them.

    A picture is known by its place if it was marked as an item, and by its vector in any case.
    """

    def __init__(self, vectors: Tensor, places: Iterable[Place | None] = ()) -> None:
        self._vectors = vectors
        self._places: defaultdict[str, list[Place]] = defaultdict(list)
        for place in filter(None, places):
            self._places[place.content].append(place)

    def covers(self, hit: Hit, time: float | None) -> bool:
        """Whether a mark covers a hit's photo, or its video at this time."""
        return any(place.covers(time) for place in self._places.get(hit.content, ()))

    def photos(self, snapshot: Snapshot) -> list[Hit]:
        """The marked photos that the index holds."""
        return [hit for _, hit in snapshot.items.find(self._places, hidden=True, copies=False)]

    def unmarked(self, hits: Sequence[Hit], snapshot: Snapshot) -> list[Hit]:
        """The hits that are not left out."""
        if not len(self._vectors):
            return list(hits)
        uncovered = [hit for hit in hits if not self.covers(hit, hit.time)]
        kept = []
        step = 8 * block_rows(snapshot.store.vectors.dim)
        for first in range(0, len(uncovered), step):
            block = uncovered[first : first + step]
            vectors = snapshot.vectors([hit.id for hit in block])
            judged = same_vectors(vectors, self._vectors.to(vectors.device)).tolist()
            kept += [hit for hit, is_judged in zip(block, judged, strict=True) if not is_judged]
        return kept


class Scorer:
    """Scores pictures by their whole vectors.

    Attributes:
        guide: (D,) weights on whole vectors, which order the pictures about as their scores do.
        bias: What a hit's score has beyond `of_pictures`.
        left_out: The pictures to pass over.
    """

    def __init__(self, snapshot: Snapshot, weights: Tensor, bias: float, left_out: LeftOut) -> None:
        self._store = snapshot.store
        self._weights = weights.to(snapshot.device)
        self.guide = self._weights
        self.bias = bias
        self.left_out = left_out

    def of_pictures(self, rows: Tensor) -> Tensor:
        """Return the (n,) scores of these rows, less the bias."""
        return self._store.vectors.score(self._weights, rows)


class RegionScorer(Scorer):
    """Scores pictures by their whole vectors and their best regions, and scores objects.

    Attributes:
        object_bias: What an object's score has beyond `of_best_objects`.
        locator: Gives the boxes in the pictures that are found.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        concept: Concept,
        regions: RegionWeights,
        left_out: LeftOut,
        marked: MarkedBoxes,
    ) -> None:
        bias = _WHOLE * concept.bias + (1 - _WHOLE) * regions.picture_bias
        super().__init__(snapshot, _WHOLE * concept.weights, bias, left_out)
        code = load_code(snapshot.device)
        of_picture = (1 - _WHOLE) * regions.of_picture.to(snapshot.device)
        self._picture_tables = code.tables(of_picture)
        self._object_tables = code.tables(regions.of_object.to(snapshot.device))
        self.guide = self._weights + of_picture[:-TRAITS]
        self.object_bias = regions.object_bias
        self.locator = Locator(snapshot, self._object_tables, regions.object_bias, marked)

    def of_pictures(self, rows: Tensor) -> Tensor:
        best_region = self._store.regions.best_scores(self._picture_tables, rows)
        return super().of_pictures(rows) + best_region

    def of_best_objects(self, rows: Tensor) -> Tensor:
        """Return the (n,) scores of each row's best object, less the bias."""
        return self._store.regions.best_scores(self._object_tables, rows)


def concept_scorer(concept: Concept, snapshot: Snapshot, *, unmarked_only: bool = False) -> Scorer:
    """Leave out what a concept holds as wrong or, if `unmarked_only`, as right too."""
    left_out = LeftOut(concept.negatives, concept.negative_places)
    if unmarked_only:
        vectors = torch.cat([concept.positives, concept.negatives])
        left_out = LeftOut(vectors, [*concept.positive_places, *concept.negative_places])
    if not (snapshot.regions.count and concept.region_weights):
        return Scorer(snapshot, concept.weights, concept.bias, left_out)
    marked = MarkedBoxes(concept.regions, right_too=unmarked_only)
    return RegionScorer(snapshot, concept, concept.region_weights, left_out, marked)


def weights_scorer(weights: Any, snapshot: Snapshot) -> Scorer:
    """Check a user's own (D,) weights."""
    dim = snapshot.store.vectors.dim
    if tuple(np.shape(weights)) != (dim,):
        raise BrgpuError(
            f"A query is a concept, words, pictures, or a weight vector of shape ({dim},)."
        )
    matrix = as_matrix(weights[None] if isinstance(weights, Tensor) else [weights])
    checked = next(float_blocks(matrix))
    return Scorer(snapshot, checked[0], 0.0, LeftOut(checked[:0]))
