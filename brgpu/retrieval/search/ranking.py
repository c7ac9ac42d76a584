"""From the cascade's rows to hits."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.retrieval.hits import Hit, Hits
from brgpu.retrieval.search import folding
from brgpu.retrieval.search.cascade import top
from brgpu.retrieval.search.runs import Runs
from brgpu.retrieval.search.scorer import Scorer
from brgpu.retrieval.search.snapshot import Snapshot


def _checked_fold(fold: Any) -> bool | float:
    if not isinstance(fold, Real | np.bool_ | None):
        raise BrgpuError(f"fold= takes True, False or a cosine, not {fold!r}.")
    return bool(fold) if isinstance(fold, bool | np.bool_ | None) else float(fold)


class Ranking:
    """One query with the options of `Index.search`."""

    def __init__(
        self,
        snapshot: Snapshot,
        scorer: Scorer,
        *,
        objects: bool = False,
        exact: bool = False,
        fold: bool | float = False,
        after: Hit | None = None,
        **filters: object,
    ) -> None:
        if not isinstance(after, Hit | None):
            raise BrgpuError(f"after= takes the last hit of the page before, not {after!r}.")
        fold = _checked_fold(fold)
        if objects:
            snapshot.require_regions()
        self._snapshot = snapshot
        self._scorer = scorer
        self._among = snapshot.passing(**filters)
        self._objects = objects and snapshot.count > 0  # an empty index teaches no region weights
        self._ordering = scorer.ordering(self._objects)
        self._exact = exact
        self._after = after
        self._runs = Runs(snapshot, scorer.pictures)
        self._alike = folding.comparison(snapshot, fold) if fold else None
        self._folds_copies = fold is True
        self._marked = scorer.left_out.photos(snapshot) if fold else []

    def _unmarked(self, rows: Tensor, scores: Tensor) -> list[Hit]:
        # In float64, the bias cannot tie scores that differed.
        hits = self._snapshot.items.hits(rows, scores.double() + self._ordering.bias)
        return self._scorer.left_out.unmarked(hits, self._snapshot)

    def _pictures(self, rows: Tensor, scores: Tensor) -> list[Hit]:
        """The hits that ranked rows give: one for each run, and none that is left out or folded."""
        hits = self._runs.best_frames(self._unmarked(rows, scores))
        if self._alike is None:
            return hits
        if self._folds_copies and len(hits) >= folding.MANY:
            return folding.fold_by_groups(hits, self._alike, self._marked, self._snapshot)
        return folding.fold(hits, self._alike, self._marked)

    def _objects_in(self, pictures: Sequence[Hit], least: float) -> list[Hit]:
        assert self._scorer.locator
        return self._scorer.locator.objects(pictures, least)

    def _later(self, hits: list[Hit]) -> list[Hit]:
        after = self._after
        return hits if after is None else [hit for hit in hits if hit.order > after.order]

    def _spanned(self, hits: Sequence[Hit]) -> list[Hit]:
        covers = self._scorer.left_out.covers
        return [self._runs.spanned(hit, partial(covers, hit)) for hit in hits]

    def finished(self, hits: Sequence[Hit]) -> Hits:
        """Give frames their spans, and pictures their boxes."""
        hits = self._spanned(hits)
        locator = self._scorer.locator
        return Hits(locator.with_boxes(hits) if locator and not self._objects else hits)

    def best(self, k: int) -> Hits:
        """Return the first k hits. It searches deeper for as long as too few are left."""
        depth = k
        while True:
            rows, scores = self._ordering.best(depth, self._among, self._exact)
            is_all = len(rows) < depth
            hits = self._pictures(rows, scores)
            if self._objects:  # a lower one might come after those of pictures not yet found
                least = -math.inf if is_all else float(scores[-1]) + self._ordering.bias
                hits = self._objects_in(hits, least)
            hits = self._later(hits)
            if len(hits) >= k or is_all:
                return self.finished(hits[:k])
            depth *= 4

    def everything(self) -> tuple[Tensor, Tensor]:
        """Return all rows that pass the filters, and their scores less the bias."""
        return self._ordering.scored(1, self._among, exact=True)

    def above(self, least: float, also: Tensor) -> Hits:
        """Return all hits that score `least` or more, and all that the rows `also` give."""
        rows, scores = self.everything()
        is_kept = scores.double() + self._ordering.bias >= least
        is_kept |= torch.isin(rows, also.to(rows.device))
        hits = self._pictures(*top(rows[is_kept], scores[is_kept], len(rows)))
        if self._objects:
            whole = set(self._snapshot.store.ids.of(also).tolist())
            objects = self._objects_in([hit for hit in hits if hit.id not in whole], least)
            objects += self._objects_in([hit for hit in hits if hit.id in whole], -math.inf)
            hits = sorted(objects, key=lambda hit: hit.order)
        return self.finished(self._later(hits))

    def standing_alone(self, rows: Tensor) -> Hits:
        """Return the hits of those rows that a search would give, whichever others it found."""
        rows = rows.to(self._snapshot.device)
        among = self._among
        ids = (
            None
            if among is None
            else lambda: set(self._snapshot.store.ids.of(among.cpu()).tolist())
        )
        hits = self._unmarked(rows, self._ordering.score(rows))
        return Hits(self._spanned(self._runs.leading(hits, ids)))
