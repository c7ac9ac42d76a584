"""A query as a search sees it: how pictures and objects score, and which are left out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from brgpu.detection.objects.regions import TRAITS
from brgpu.errors import BrgpuError
from brgpu.features.batches import chunks
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.evidence import Place, same_vectors
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.matrices import as_matrix, float_blocks
from brgpu.retrieval.search.cascade import LATE_OF_REGIONS, WATCHED, Criterion, Score, top
from brgpu.retrieval.search.objects import Locator, MarkedBoxes
from brgpu.retrieval.search.quantisers import block_rows
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.retrieval.store.regions import load_code

_WHOLE = 0.4  # the share of a picture's score that its whole vector gives


class Marked:
    """Pictures that a person has judged.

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

    def lies_in_run(self, hit: Hit) -> bool:
        """Whether a video hit's run holds a marked frame."""
        start, end = hit.span if hit.span and hit.is_run else (0.0, 0.0)
        return any(
            start <= (place.time or 0.0) < end for place in self._places.get(hit.content, ())
        )

    def photos(self, snapshot: Snapshot) -> list[Hit]:
        """The marked photos that the index holds."""
        return [hit for _, hit in snapshot.items.find(self._places, hidden=True, copies=False)]

    def flags(self, hits: Sequence[Hit], snapshot: Snapshot) -> list[bool]:
        """Whether each hit's picture is one of them."""
        if not len(self._vectors):
            return [False] * len(hits)
        flags = []
        for block in chunks(hits, 8 * block_rows(snapshot.store.vectors.dim)):
            vectors = snapshot.vectors([hit.id for hit in block])
            flags += same_vectors(vectors, self._vectors.to(vectors.device)).tolist()
        return [flag or self.covers(hit, hit.time) for hit, flag in zip(hits, flags, strict=True)]

    def unmarked(self, hits: Sequence[Hit], snapshot: Snapshot) -> list[Hit]:
        """The hits that are none of them."""
        return [hit for hit, flag in zip(hits, self.flags(hits, snapshot), strict=True) if not flag]


class Penalty(NamedTuple):
    """What a picture loses for showing something unwanted.

    Attributes:
        amount: Gives that loss for some rows.
        guide: (D,) weights on whole vectors that are about in proportion to it.
    """

    amount: Score
    guide: Tensor


class Ordering:
    """One way to rank a snapshot's pictures. A hit's score is its row's, plus `bias`."""

    def __init__(
        self, snapshot: Snapshot, criterion: Criterion, bias: float, penalties: Sequence[Penalty]
    ) -> None:
        self._cascade = snapshot.cascade
        self._criterion = criterion
        self._penalties = penalties
        self.guide = criterion.guide - sum(penalty.guide for penalty in penalties)
        self.bias = bias

    def loss(self, rows: Tensor) -> Tensor:
        """Return the (n,) sums of the penalties."""
        none = torch.zeros(len(rows), device=rows.device)
        return sum((penalty.amount(rows) for penalty in self._penalties), none)

    def score(self, rows: Tensor) -> Tensor:
        """Return the (n,) scores of these rows, less the bias."""
        scores = self._criterion.score(rows)
        return scores - self.loss(rows) if self._penalties else scores

    def scored(self, k: int, among: Tensor | None, exact: bool) -> tuple[Tensor, Tensor]:
        """Rows that very likely hold the best k or, if `exact`, all rows; and their scores."""
        criterion = self._criterion._replace(score=self.score, guide=self.guide)
        return self._cascade.shortlist(criterion, max(k, WATCHED), among, exact=exact)

    @cached_property
    def shortlist(self) -> tuple[Tensor, Tensor]:
        """The rows that a plain search scores, and their scores, in no order."""
        return self.scored(WATCHED, None, exact=False)

    def best(self, k: int, among: Tensor | None, exact: bool) -> tuple[Tensor, Tensor]:
        """The best k visible rows, of all or `among` these, and their scores."""
        is_plain = k <= WATCHED and among is None and not exact
        return top(*(self.shortlist if is_plain else self.scored(k, among, exact)), k)


@dataclass(frozen=True)
class Scorer:
    """A query on one snapshot.

    Attributes:
        pictures: Ranks pictures by their whole vectors, and by their best regions if they have any.
        left_out: The pictures to pass over.
        objects: With regions, ranks pictures by their best objects.
        locator: With regions, gives the boxes in the pictures that are found.
    """

    pictures: Ordering
    left_out: Marked
    objects: Ordering | None = None
    locator: Locator | None = None

    def ordering(self, objects: bool) -> Ordering:
        """That of objects, or that of pictures."""
        if not objects:
            return self.pictures
        if self.objects is None:
            raise BrgpuError("Weights score whole pictures; to find objects, give a concept.")
        return self.objects


def _by_vectors(weights: Tensor, snapshot: Snapshot) -> Criterion:
    weights = weights.to(snapshot.device)
    return Criterion(partial(snapshot.store.vectors.score, weights), weights)


def _by_regions(whole_weights: Tensor, region_weights: Tensor, snapshot: Snapshot) -> Criterion:
    """Mix the scores of a picture's whole vector and of its best region."""
    whole = _by_vectors(_WHOLE * whole_weights, snapshot)
    of_region = (1 - _WHOLE) * region_weights.to(snapshot.device)
    tables = load_code(snapshot.device).tables(of_region)

    def score(rows: Tensor) -> Tensor:
        return whole.score(rows) + snapshot.regions.best_scores(tables, rows)

    return Criterion(score, whole.guide + of_region[:-TRAITS], late=LATE_OF_REGIONS)


def concept_scorer(
    concept: Concept,
    snapshot: Snapshot,
    penalties: Sequence[Penalty] = (),
    *,
    unmarked_only: bool = False,
) -> Scorer:
    """Leave out what a concept holds as wrong or, if `unmarked_only`, as right too."""
    left_out = Marked(concept.negatives, concept.negative_places)
    if unmarked_only:
        vectors = torch.cat([concept.positives, concept.negatives])
        left_out = Marked(vectors, [*concept.positive_places, *concept.negative_places])
    regions = concept.region_weights
    if not (snapshot.regions.count and regions):
        criterion = _by_vectors(concept.weights, snapshot)
        return Scorer(Ordering(snapshot, criterion, concept.bias, penalties), left_out)

    criterion = _by_regions(concept.weights, regions.of_picture, snapshot)
    bias = _WHOLE * concept.bias + (1 - _WHOLE) * regions.picture_bias
    pictures = Ordering(snapshot, criterion, bias, penalties)
    # A good box may be a small part of its picture, so whole vectors cannot order those.
    tables = load_code(snapshot.device).tables(regions.of_object.to(snapshot.device))
    criterion = criterion._replace(
        score=partial(snapshot.regions.best_scores, tables),
        rough=partial(snapshot.regions.rough_best_scores, tables),
    )
    objects = Ordering(snapshot, criterion, regions.object_bias, penalties)
    marked = MarkedBoxes(concept.regions, wrong=True, right=unmarked_only)
    locator = Locator(snapshot, tables, regions.object_bias, objects.loss, marked)
    return Scorer(pictures, left_out, objects, locator)


def weights_scorer(weights: Any, snapshot: Snapshot) -> Scorer:
    """Check a user's own (D,) weights."""
    dim = snapshot.store.vectors.dim
    if tuple(np.shape(weights)) != (dim,):
        raise BrgpuError(
            f"A query is a concept, words, pictures, or a weight vector of shape ({dim},)."
        )
    matrix = as_matrix(weights[None] if isinstance(weights, Tensor) else [weights])
    checked = next(float_blocks(matrix))
    pictures = Ordering(snapshot, _by_vectors(checked[0], snapshot), 0.0, ())
    return Scorer(pictures, Marked(checked[:0]))
