"""From the cascade's rows to a page of hits."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.retrieval.concept import Concept, Place, same_vectors
from brgpu.retrieval.hits import Hit, Hits
from brgpu.retrieval.matrices import as_matrix, float_blocks
from brgpu.retrieval.search import folding
from brgpu.retrieval.search.quantisers import block_rows
from brgpu.retrieval.search.runs import Runs
from brgpu.retrieval.search.snapshot import Snapshot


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


@dataclass(frozen=True)
class Scorer:
    """A query as a search sees it: an item scores <weights, vector> + bias, unless `left_out`."""

    weights: Tensor
    bias: float
    left_out: LeftOut

    @classmethod
    def of_concept(
        cls, concept: Concept, device: torch.device, *, unmarked_only: bool = False
    ) -> "Scorer":
        """Leave out what a concept holds as wrong or, if `unmarked_only`, as right too."""
        left_out = LeftOut(concept.negatives, concept.negative_places)
        if unmarked_only:
            vectors = torch.cat([concept.positives, concept.negatives])
            left_out = LeftOut(vectors, [*concept.positive_places, *concept.negative_places])
        return cls(concept.weights.to(device), concept.bias, left_out)

    @classmethod
    def of_weights(cls, weights: Any, dim: int, device: torch.device) -> "Scorer":
        """Check a user's own (dim,) weights."""
        if tuple(np.shape(weights)) != (dim,):
            raise BrgpuError(
                f"A query is a concept, words, pictures, or a weight vector of shape ({dim},)."
            )
        matrix = as_matrix(weights[None] if isinstance(weights, Tensor) else [weights])
        checked = next(float_blocks(matrix)).to(device)
        return cls(checked[0], 0.0, LeftOut(checked[:0]))


def rank(
    snapshot: Snapshot,
    scorer: Scorer,
    k: int,
    *,
    exact: bool = False,
    folder: object = None,
    media: object = None,
    colour: object = None,
    within: object = None,
    fold: bool | float = False,
    after: Hit | None = None,
) -> Hits:
    """`Index.search`, which searches deeper for as long as too few hits are left."""
    if not isinstance(after, Hit | None):
        raise BrgpuError(f"after= takes the last hit of the page before, not {after!r}.")
    if not isinstance(fold, Real | np.bool_ | None):
        raise BrgpuError(f"fold= takes True, False or a cosine, not {fold!r}.")
    fold = bool(fold) if isinstance(fold, np.bool_) else fold
    among = snapshot.filters.rows(folder, media, colour, within)
    if among is not None:
        among = snapshot.cascade.shown(among.to(snapshot.device))
    runs = Runs(snapshot, scorer.weights)
    alike = folding.comparison(snapshot, fold) if fold else None
    marked = scorer.left_out.photos(snapshot) if fold else []
    depth = k
    while True:
        rows, scores = snapshot.cascade.search(scorer.weights, depth, among, exact)
        # In float64, adding the bias cannot tie scores that differed.
        hits = snapshot.items.hits(rows, scores.double() + scorer.bias)
        hits = runs.best_frames(scorer.left_out.unmarked(hits, snapshot))
        if alike:
            hits = folding.fold(hits, alike, marked)
        if after is not None:
            hits = [hit for hit in hits if (-hit.score, hit.id) > (-after.score, after.id)]
        if len(hits) >= k or len(rows) < depth:
            return Hits(runs.spanned(hit, partial(scorer.left_out.covers, hit)) for hit in hits[:k])
        depth *= 4
