"""How many hits match, how sure that is, and which marks would make it surer."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from brgpu.retrieval.answers.query import CalibratedQuery
from brgpu.retrieval.answers.sample import by_rank, evenly
from brgpu.retrieval.hits import Hits
from brgpu.retrieval.search.ranking import Ranking

_EACH = 256  # rows of the sample from each doubling of the rank
_DEVIATIONS = 1.645  # on each side, for an interval of 90%
_UNSEEN = 0.05  # the relative error that no mark takes away, as scores miss some things outright
_CANDIDATES = 300  # hits among which marks are chosen
_CHOSEN_WITH_CARE = 100  # any further ones are simply the most doubtful


@dataclass(frozen=True)
class Count:
    """How many pictures match, from `Index.count`.

    Attributes:
        estimate: The likeliest number.
        low, high: The ends of an interval that holds the true number about nine times in ten.
    """

    estimate: int
    low: int
    high: int


class Tally:
    """A query's unmarked hits, by way of a sample of them, and the number of its right ones."""

    def __init__(self, query: CalibratedQuery, **filters: Any) -> None:
        snapshot = query.snapshot
        self._query = query
        self._ranking = ranking = Ranking(snapshot, query.scorer, **filters)
        rows, scores = ranking.everything()
        is_right = torch.isin(rows, query.right_rows.to(rows.device))
        right = rows[is_right].cpu()
        sample = by_rank(rows[~is_right], scores[~is_right], _EACH).join(evenly(right, len(right)))
        hits = ranking.standing_alone(sample.rows)
        chances = query.probabilities(hits)
        hit_rows = snapshot.items.rows([hit.id for hit in hits])
        weight_of = dict(zip(sample.rows.tolist(), sample.weights.tolist(), strict=True))
        weights = chances.new_tensor([weight_of[row] for row in hit_rows.tolist()])
        is_open = chances < 1
        self._right = float(weights[~is_open].sum())
        self._hits = hits[is_open]
        self._rows = hit_rows[is_open]
        self._chances = chances[is_open]
        self._weights = weights[is_open]
        self._doubts = self._chances * (1 - self._chances)
        prior, self._posterior = query.beliefs()
        self._first = prior.of_rows(self._rows)
        # To first order, the count is off by the sum of each picture's error times its doubt.
        self._error = self._posterior.summed_features(
            self._rows, self._first, self._weights * self._doubts
        )

    def count(self) -> Count:
        """Sum the probabilities of the n unmarked hits to m, and add the right ones.

        With s the standard deviation of that sum, the log odds log(m / (n - m)) are taken to be
        normal, with a standard deviation of s n / (m (n - m)). So no end passes 0 or n.
        """
        expected = float(self._weights @ self._chances)
        total = float(self._weights.sum())
        variance = float(self._posterior.covariance(self._error) + self._weights @ self._doubts)
        variance += (_UNSEEN * min(expected, total - expected)) ** 2
        # One is added on each side, so that a count near none or near all has an interval too.
        odds = (expected + 1) / (total - expected + 1)
        deviation = math.sqrt(max(0.0, variance)) * (1 + odds) / (expected + 1)
        factor = math.exp(min(50.0, _DEVIATIONS * deviation))
        ends = ((total + 2) * end / (1 + end) - 1 for end in (odds / factor, odds * factor))
        low, high = (round(self._right + min(total, max(0.0, end))) for end in ends)
        return Count(round(self._right + expected), low, high)

    def _candidates(self, count: int) -> Tensor:
        """About `count` places in the sample, drawn evenly through its doubt."""
        if len(self._rows) <= count:
            return torch.arange(len(self._rows))
        mass = (self._weights * self._doubts + 1e-12).cumsum(0)
        drawn = torch.searchsorted(mass, mass[-1] * (torch.arange(count) + 0.5) / count)
        return torch.cat([drawn, self._doubts.topk(count // 4).indices]).unique()

    def most_telling(self, k: int) -> Hits:
        """Choose hits one by one, each for how much its mark should lower the count's variance."""
        places = self._candidates(_CANDIDATES)
        features = self._posterior.features(self._rows[places], self._first[places])
        covariance = self._posterior.covariance(torch.cat([features, self._error]))
        doubts = self._doubts[places]
        chosen: list[int] = []
        for _ in range(min(k, len(places), _CHOSEN_WITH_CARE)):
            precisions = doubts / (1 + doubts * covariance.diagonal()[:-1])
            gains = precisions * (1 + covariance[-1, :-1]).square()  # the 1 is for the hit itself
            gains[chosen] = -1
            best = int(gains.argmax())
            chosen.append(best)
            covariance = covariance - precisions[best] * covariance[best].outer(covariance[best])
        by_doubt = self._doubts.argsort(descending=True, stable=True)
        order = torch.cat([places[chosen], by_doubt[~torch.isin(by_doubt, places[chosen])]])
        return self._query.with_probabilities(self._ranking.finished(self._hits[order[:k]]))
