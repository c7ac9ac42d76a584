"""From the cascade's rows to a page of hits."""

import math
from functools import partial
from numbers import Real

import numpy as np

from brgpu.errors import BrgpuError
from brgpu.retrieval.hits import Hit, Hits
from brgpu.retrieval.search import folding
from brgpu.retrieval.search.runs import Runs
from brgpu.retrieval.search.scorer import RegionScorer, Scorer
from brgpu.retrieval.search.snapshot import Snapshot


def rank(
    snapshot: Snapshot,
    scorer: Scorer,
    k: int,
    *,
    objects: bool = False,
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
    locator = scorer.locator if isinstance(scorer, RegionScorer) else None
    score, bias = scorer.of_pictures, scorer.bias
    if objects:
        snapshot.require_regions()
        if not snapshot.count:  # a concept learns no weights for regions there
            return Hits()
        if not isinstance(scorer, RegionScorer):
            raise BrgpuError("Weights score whole pictures; to find objects, give a concept.")
        score, bias = scorer.of_best_objects, scorer.object_bias
    runs = Runs(snapshot, scorer)
    alike = folding.comparison(snapshot, fold) if fold else None
    marked = scorer.left_out.photos(snapshot) if fold else []
    depth = k
    while True:
        rows, scores = snapshot.cascade.search(scorer.guide, depth, among, exact, score=score)
        scores = scores.double() + bias  # in float64, the bias cannot tie scores that differed
        is_all = len(rows) < depth
        hits = snapshot.items.hits(rows, scores)
        hits = runs.best_frames(scorer.left_out.unmarked(hits, snapshot))
        if alike:
            hits = folding.fold(hits, alike, marked)
        if locator and objects:  # a lower one might come after those of pictures not yet found
            hits = locator.objects(hits, least=-math.inf if is_all else float(scores[-1]))
        if after is not None:
            hits = [hit for hit in hits if hit.order > after.order]
        if len(hits) >= k or is_all:
            break
        depth *= 4
    hits = [runs.spanned(hit, partial(scorer.left_out.covers, hit)) for hit in hits[:k]]
    return Hits(locator.with_boxes(hits) if locator and not objects else hits)
