"""A weighted sample that stands for a whole collection, and is densest among a query's best."""

from typing import NamedTuple

import torch
from torch import Tensor


class Sample(NamedTuple):
    """(n,) rows, and the (n,) float64 number of rows that each stands for, on the CPU."""

    rows: Tensor
    weights: Tensor

    def join(self, more: "Sample") -> "Sample":
        """This, and then `more`."""
        return Sample(torch.cat([self.rows, more.rows]), torch.cat([self.weights, more.weights]))


def evenly(rows: Tensor, total: float) -> Sample:
    """Let rows stand for `total` in equal parts."""
    return Sample(rows, torch.full((len(rows),), total / max(1, len(rows)), dtype=torch.float64))


def by_rank(rows: Tensor, scores: Tensor, each: int) -> Sample:
    """Take the best `each` rows, and then `each` more, evenly, from every doubling of the rank."""
    ranked = rows[scores.argsort(descending=True, stable=True)].cpu()
    sample = evenly(ranked[:each], len(ranked[:each]))
    first = each
    while first < len(ranked):
        part = ranked[first : 2 * first]
        count = min(each, len(part))
        middles = (2 * torch.arange(count) + 1) * len(part) // (2 * count)
        sample = sample.join(evenly(part[middles], len(part)))
        first *= 2
    return sample


def with_the_rest(sample: Sample, covered: Tensor, drawn: Tensor, total: int) -> Sample:
    """Extend a sample of the rows `covered` to all `total`, by some that were `drawn` at random."""
    others = drawn[~torch.isin(drawn, covered)].cpu()
    return sample.join(evenly(others, total - len(covered)))
