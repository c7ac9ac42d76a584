"""From words, examples and marks to a weight vector: one SVM, regularised towards a first guess.

The guess blends the words' vector with the examples' mean, which counts for more as they grow in
number, and then with the mean of the items that stand out under it. The SVM moves away from the
guess only as far as the marks demand. A pool drawn from the collection holds true matches, so its
items are weak negatives, and none at all where they score highly.

The constants were chosen on VOC 2007, with examples from train and val as the collection.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.retrieval.concept import Concept, same_vectors
from brgpu.svm.dual import Margins
from brgpu.svm.linear import Pool, split_sgd

#: The kernel matrix grows with the square of this.
MAX_EXAMPLES = 20_000
#: `informative` wants this many of the best hits for each item that it picks.
CANDIDATES = 40

_STANDS_OUT, _ORDINARY = 3.75, 2.5  # in robust standard deviations above the pool's median
_OF_BEST = 0.5  # and to stand out, an item must reach this share of what the best hits reach
_GAIN = 0.5  # SVM margins to a standard deviation
_COST, _UNLABELLED_COST = 1.0, 0.002
_FIRM = 100  # marks; fewer cost more each, so that each of a person's few is obeyed
_PAPER_COST = 10.0
_TINY = 1e-12

#: From weights to the collection's best vectors, best first, and the number of its items.
Probe = Callable[[Tensor], tuple[Tensor, int]]


def pool_size(dim: int, own: bool) -> int:
    """How many items to learn against: up to 10,000 of an outside pool, in 1.3 GB."""
    return min(1024 if own else 10_000, 320_000_000 // dim // (4 if own else 1))


def _standard(weights: Tensor, pool: Pool) -> Tensor:
    """Scaled so that the pool's scores have unit spread. A few items say too little for that."""
    spread = (
        pool.centred @ weights
    ).square().mean() + weights.square().sum() / pool.centred.numel()
    return weights / spread.sqrt().clamp(min=_TINY)


def _robust_scale(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The median and a standard deviation that the matches among `scores` do not inflate."""
    middle = scores.median()
    return middle, (1.48 * (scores - middle).abs().median()).clamp(min=0.3)


def _first_guess(words: Tensor, examples: Tensor, pool: Pool) -> Tensor:
    guess = _standard(words.sum(0), pool)
    if n := len(examples):
        seen = _standard(pool.whiten(examples.mean(0), 0.02 + 0.1 / n), pool)
        guess = _standard(guess + 0.08 * n**0.9 * seen, pool)
    return guess


def _expanded(guess: Tensor, pool: Pool, probe: Probe, share: float) -> Tensor:
    """Add the collection's own view of the concept: the soft mean of the items that stand out."""
    best, count = probe(guess)
    best, scores = pool.standardise(best), pool.centred @ guess
    middle, spread = _robust_scale(scores)
    z_best, z_pool = ((s - middle) / spread for s in (best @ guess, scores))
    level = (_OF_BEST * z_best[:3].min()).clamp(min=_STANDS_OUT)
    # Below the best hits, each item of the pool stands for many.
    many = torch.sigmoid(2 * (z_pool - level)) * (z_pool < z_best[-1] - 1e-3) * count / len(scores)
    few = torch.sigmoid(2 * (z_best - level))
    mass = few.sum() + many.sum()
    view = _standard(pool.whiten(few @ best + many @ pool.centred, 0.01), pool)
    return _standard(guess + share * mass / (mass + 10) * view, pool)


def _paper(concept: Concept, pool: Pool, usable: Tensor) -> Concept:
    if not len(concept.positives):
        raise BrgpuError("The sgd solver learns from examples alone; give some.")
    x = torch.cat([concept.positives, concept.negatives, pool.restore(pool.centred[usable])])
    positive = torch.arange(len(x), device=x.device) < len(concept.positives)
    weights, bias = split_sgd(x, positive, torch.full_like(x[:, 0], _PAPER_COST))
    return replace(concept, weights=weights, bias=bias)


def fit(concept: Concept, pool: Pool, probe: Probe | None, solver: str) -> Concept:
    """Give `concept` the weights that its evidence calls for.

    With a `probe`, the pool is an unlabelled sample of the collection; without, true negatives.
    """
    right, wrong = len(concept.positives), len(concept.negatives)
    if not right and not len(concept.prior):
        raise BrgpuError(
            "There is nothing to look for: give words, or an example that is not also marked wrong."
        )
    if right + wrong > MAX_EXAMPLES:
        raise BrgpuError(f"{right + wrong:,} examples are over the limit of {MAX_EXAMPLES:,}.")
    if solver not in ("dual", "sgd"):
        raise BrgpuError(f"Unknown solver '{solver}'; choose dual or sgd.")
    x = pool.standardise(torch.cat([concept.positives, concept.negatives]))
    usable = ~same_vectors(pool.centred, x)
    if solver == "sgd":
        return _paper(concept, pool, usable)
    # Hits that words found are no fair sample of the concept: they say only where the words err.
    examples = x[:right][~concept.by_mark] if len(concept.prior) else x[:right]
    guess = _first_guess(concept.prior.to(x.device), examples, pool)
    if probe:
        guess = _expanded(
            guess, pool, probe, 1 / (1 + len(examples) / 50) if len(concept.prior) else 3 / right
        )
    scores = pool.centred @ guess
    middle, spread = _robust_scale(scores)
    weights, bias = guess * _GAIN / spread, -_GAIN * float(middle / spread + _STANDS_OUT)
    if right or wrong:
        doubt = _UNLABELLED_COST * torch.sigmoid(2 * (_ORDINARY - (scores - middle) / spread))
        own = torch.full_like(x[:, 0], _COST * max(1, _FIRM / len(x)))
        costs = torch.cat([own, usable * (doubt if probe else _COST)])
        positive = torch.arange(len(costs), device=x.device) < right
        weights, bias = pool.fit(x, Margins(positive, 2.0 * positive - 1, costs), weights)
    weights = weights / pool.scale
    return replace(concept, weights=weights, bias=bias - float(weights @ pool.mean))


def informative(x: Tensor, scores: Tensor, known: Tensor, k: int) -> Tensor:
    """Rows of (n, D) candidates near the boundary, unlike each other and what is `known`."""
    x, known = (F.normalize(v - x.mean(0), dim=1) for v in (x, known))
    cost, chosen = scores.abs(), []
    alike = F.pad(x @ known.T, (0, 1)).amax(1)
    for _ in range(min(k, len(x))):
        chosen.append(row := int((cost + alike).argmin()))
        cost[row], alike = torch.inf, torch.maximum(alike, x @ x[row])
    return torch.tensor(chosen, dtype=torch.long)
