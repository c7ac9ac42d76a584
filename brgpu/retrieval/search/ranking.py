"""From the cascade's rows to a page of hits."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from brgpu.retrieval.concept import Place, same_vectors
from brgpu.retrieval.hits import Hit, Hits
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

    def others(self, hits: Sequence[Hit], snapshot: Snapshot) -> list[Hit]:
        """The hits that are not left out."""
        if not len(self._vectors):
            return list(hits)
        unmarked = [hit for hit in hits if not self.covers(hit, hit.time)]
        kept = []
        step = 8 * block_rows(snapshot.store.vectors.dim)
        for first in range(0, len(unmarked), step):
            block = unmarked[first : first + step]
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


def rank(
    snapshot: Snapshot,
    scorer: Scorer,
    k: int,
    *,
    among: Tensor | None,
    exact: bool,
    fold: bool | float,
    after: Hit | None,
) -> Hits:
    """The best k hits below `after`, searching deeper for as long as too few are left.

    Args:
        among: The rows that pass the filters, or None for all.
    """
    if among is not None:
        among = snapshot.cascade.shown(among.to(snapshot.device))
    runs = Runs(snapshot, scorer.weights)
    alike = folding.likeness(snapshot, fold) if fold else None
    depth = k
    while True:
        rows, scores = snapshot.cascade.search(scorer.weights, depth, among, exact)
        # In float64, adding the bias cannot tie scores that differed.
        hits = snapshot.items.hits(rows, scores.double() + scorer.bias)
        hits = runs.best_frames(scorer.left_out.others(hits, snapshot))
        if alike:
            hits = folding.fold(hits, alike)
        if after is not None:
            hits = [hit for hit in hits if (-hit.score, hit.id) > (-after.score, after.id)]
        if len(hits) >= k or len(rows) < depth:
            return Hits(runs.spanned(hit, partial(scorer.left_out.covers, hit)) for hit in hits[:k])
        depth *= 4
