"""Ranking a collection by a weight vector (VISOR section 3): coarse codes, PQ codes, full vectors.

Each stage re-ranks the best of the stage before, and doubles that shortlist until its second half
adds next to nothing. So a query that the short codes serve badly costs time, not results.

That test cannot see an item whose own code is far off, as after a collection has drifted to a new
subject. Such misfits are listed when they are coded, and always scored in full.
"""

import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.encoding.pq import ProductQuantiser
from brgpu.retrieval.search.faiss_scan import Scanner, make_scanner
from brgpu.retrieval.search.quantisers import Quantisers, byte_tables
from brgpu.retrieval.store.folder import Store
from brgpu.retrieval.store.vectors import scan_codes

#: The shortlist is judged by at least this many best items; fewer would make the test noisy.
WATCHED = 200

#: The share of them that the shortlist's second half may hold, for whole vectors and for regions.
LATE = 0.005
LATE_OF_REGIONS = 0.05

_DEPTH = 2**14  # rows asked of the coarse stage at first; each further scan costs as much again
_STRIDE = 61  # of a sample of scores

#: From a count to that many of a stage's best rows, in order, or fewer if there are no more.
Ordered = Callable[[int], Tensor]
#: From (n,) rows to their (n,) scores.
Score = Callable[[Tensor], Tensor]


class Criterion(NamedTuple):
    """What rows are ranked by.

    Attributes:
        score: Gives their exact scores.
        guide: (D,) weights on whole vectors, whose codes decide in which order rows are looked at.
        rough: If given, that order is by this quick likeness of `score` instead.
        late: As for `narrow`.
    """

    score: Score
    guide: Tensor
    rough: Score | None = None
    late: float = LATE


def top(rows: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best k rows and their scores. Ties go to the lower row."""
    if k < len(rows):
        near = scores >= scores.topk(k, sorted=False).values.min()
        rows, scores = rows[near], scores[near]
    rows, order = rows.sort()
    scores, best = scores[order].sort(descending=True, stable=True)
    return rows[best[:k]], scores[:k]


def _best_places(scores: Tensor, count: int) -> Tensor:
    """Where the best `count` scores are, in order. A sample tells which can be passed over."""
    sample = scores[::_STRIDE]
    wanted = count * 5 // (4 * _STRIDE)
    if 0 < wanted < len(sample):
        places = (scores >= sample.topk(wanted, sorted=False).values.min()).nonzero()[:, 0]
        if len(places) >= count:
            return places[scores[places].argsort(descending=True)[:count]]
    return scores.topk(min(count, len(scores))).indices


def _not_among(rows: Tensor, known: Tensor) -> Tensor:
    """The new rows of a deeper scan, which may order near-ties differently."""
    if torch.equal(rows[: len(known)], known):
        return rows[len(known) :]
    return rows[~torch.isin(rows, known)]


def narrow(
    ordered: Ordered,
    score: Score,
    k: int,
    first: int,
    everything: Callable[[], Tensor],
    total: int,
    late: float,
) -> tuple[Tensor, Tensor]:
    """A shortlist of rows that very likely holds the best k by `score`, and their scores.

    Args:
        ordered: The stage before.
        first: The length of the first shortlist, which doubles for as long as its second half
            holds more than the share `late` of the best k.
        everything, total: All rows and their number, for when a shortlist would save little.
    """
    count = first
    scored: tuple[Tensor, Tensor] | None = None
    while count <= total // 3:
        rows = ordered(count)
        if scored is None:
            scores = score(rows)
        else:
            known_rows, known_scores = scored
            new = _not_among(rows, known_rows)
            rows = torch.cat([known_rows, new])
            scores = torch.cat([known_scores, score(new)])
        if len(rows) >= k:
            in_second_half = scores.topk(k, sorted=False).indices >= len(rows) // 2
            if in_second_half.sum() <= late * k:
                return rows, scores
        scored = rows, scores
        count *= 2
    rows = everything()
    return rows, score(rows)


class Cascade:
    """Searches one state of an index, given the rows that are `hidden`, and the `misfits`."""

    def __init__(
        self, store: Store, hidden: Tensor, misfits: Tensor, devices: Sequence[torch.device]
    ) -> None:
        self.store = store
        self.device = devices[0]
        self._devices = devices
        self._hidden = hidden.to(self.device)
        self._coded = store.checked_codes  # the rows from here on are scored in full
        self._misfits = self.shown(misfits[misfits < self._coded].to(self.device))
        #: The rows whose codes are passed over, apart from those after `_coded`.
        self._passed_over = torch.cat([self._hidden[self._hidden < self._coded], self._misfits])
        self._lock = threading.Lock()
        self._unmoved = [store.vectors.column, store.regions.column, store.fine, store.coarse]

    @cached_property
    def _quantisers(self) -> Quantisers:
        return Quantisers.load(self.store, self.device)

    @cached_property
    def _scanner(self) -> Scanner | None:
        return make_scanner(self.store.coarse, self.device) if len(self._devices) == 1 else None

    def visible(self, first: int = 0) -> Tensor:
        """The rows from `first` on that are not hidden."""
        return self.shown(torch.arange(first, len(self.store), device=self.device))

    def shown(self, rows: Tensor) -> Tensor:
        """`rows`, less the hidden ones."""
        return rows[~torch.isin(rows, self._hidden)] if len(self._hidden) else rows

    def _well_coded(self, rows: Tensor | None = None) -> Tensor:
        """Those of `rows`, or of all, that are visible and that their codes describe."""
        if rows is None:
            rows = torch.arange(self._coded, device=self.device)
        rows = rows[rows < self._coded]
        return rows[~torch.isin(rows, self._passed_over)] if len(self._passed_over) else rows

    def _coarse(self, criterion: Criterion, among: Tensor | None) -> Ordered:
        tables = self._quantisers.tables(criterion.guide)
        coded = len(self.store.coarse)
        unwanted = len(self._passed_over) + coded - self._coded

        @cache
        def scan() -> tuple[Tensor, Tensor]:
            rows = self._well_coded() if among is None else among
            if criterion.rough:
                return rows, criterion.rough(rows)
            return rows, scan_codes(self.store.coarse, byte_tables(tables), rows)

        @cache
        def best(depth: int) -> Tensor:
            if among is None and unwanted <= coded // 8 and not criterion.rough and self._scanner:
                found = self._scanner.best(tables, min(depth + unwanted, coded))
                if found is not None:
                    return self._well_coded(found)
            rows, scores = scan()
            return rows[_best_places(scores, depth)]

        def ordered(count: int) -> Tensor:
            depth = _DEPTH
            while depth < count:
                depth *= 4
            return best(depth)[:count]

        return ordered

    def spread(self) -> None:
        """Move the columns to the devices, if that has not been done. Opening reads nothing."""
        with self._lock:
            while self._unmoved:
                self._unmoved.pop().spread(self._devices)

    def search(
        self, weights: Tensor, k: int, *, exact: bool = False, watched: int = WATCHED
    ) -> tuple[Tensor, Tensor]:
        """The k visible rows with the greatest inner products with `weights`, and those."""
        criterion = Criterion(partial(self.store.vectors.score, weights), weights)
        return top(*self.shortlist(criterion, max(k, watched), exact=exact), k)

    def shortlist(
        self, criterion: Criterion, k: int, among: Tensor | None = None, *, exact: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Rows that very likely hold the best k, of all or `among` these, and their scores."""
        self.spread()
        if exact or not self._coded:
            rows = self.visible() if among is None else among
            return rows, criterion.score(rows)
        if among is None:
            rows = torch.cat([self._misfits, self.visible(self._coded)])
            total = self._coded - len(self._passed_over)
        else:
            rows = among[(among >= self._coded) | torch.isin(among, self._misfits)]
            among = self._well_coded(among)
            total = len(among)
        scores = criterion.score(rows)
        if total:
            coded_rows, coded_scores = self._by_codes(criterion, k, among, total)
            rows = torch.cat([coded_rows, rows])
            scores = torch.cat([coded_scores, scores])
        return rows, scores

    def _by_codes(
        self, criterion: Criterion, k: int, among: Tensor | None, total: int
    ) -> tuple[Tensor, Tensor]:
        def everything() -> Tensor:
            return self._well_coded() if among is None else among

        exact, guide, _, late = criterion
        coarse = self._coarse(criterion, among)
        first = 1 << (10 * k).bit_length()
        if self._quantisers.fine is None:
            return narrow(coarse, exact, k, first, everything, total, late)
        fine = partial(
            scan_codes, self.store.fine, ProductQuantiser(self._quantisers.fine).tables(guide)
        )
        rows, scores = narrow(coarse, fine, k, first, everything, total, late)
        rows = rows[scores.argsort(descending=True)]
        return narrow(lambda count: rows[:count], exact, k, 3 * k, lambda: rows, len(rows), late)
