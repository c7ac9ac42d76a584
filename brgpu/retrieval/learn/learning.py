"""From words, examples and marks to a weight vector: one SVM, regularised towards a first guess.

The guess blends the words' vector with the examples' mean, which counts for more as they grow in
number, and then with the mean of the items that stand out under it. Wrong marks turn it from their
own mean towards that of the unmarked items that stand out, which are presumed to be right. The SVM
moves away from the guess only as far as the marks demand. A pool drawn from the collection holds
true matches, so its items are weak negatives, and none at all where they score highly.

The constants were chosen on VOC 2007, with examples from train and val as the collection.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.memory import has_room
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.evidence import same_vectors
from brgpu.retrieval.search.snapshot import typical_size
from brgpu.svm.dual import Margins
from brgpu.svm.linear import Pool, split_sgd

#: The most examples and marks that one concept may hold.
MAX_EXAMPLES = 20_000
#: `informative` wants this many of the best hits for each item that it picks.
CANDIDATES = 40
#: A score rises by this much for each standard deviation, where an SVM's margin is 1.
GAIN = 0.5

# In robust standard deviations above the pool's median: the score from which an item is presumed to
# match, and that below which it is presumed not to.
_STANDS_OUT = 3.75
_ORDINARY = 2.5
_OF_BEST = 0.5  # and to stand out, an item must reach this share of what the best hits reach
_COST = 1.0  # the SVM's C for an example
_UNLABELLED_COST = 0.002  # and for an item of the collection that is presumed not to match
_FIRM = 100  # marks; fewer cost more each, so that each of a person's few is obeyed
_PAPER_COST = 10.0
_PRESUMED_OF_BEST = 0.7  # as _OF_BEST, for the items that are presumed to be right
_PRESUMED_COST = 3.0  # of their mean, where the SVM takes it as its one right example
# The furthest that wrong marks turn a guess, in standard deviations of its scores. Words are a
# better start than a few examples, and need less correction.
_TURN_OF_WORDS = 0.6
_TURN_OF_EXAMPLES = 1.2
_HALF_WRONG = 3  # with no right example, this many wrong ones among the best hits give half of it
_HALF_RIGHT = 10  # this many right examples halve the turn, since the SVM has them to learn from
_COPIES = 5  # of the examples' vectors, that are held at once between reading them and the result
_TINY = 1e-12

#: From weights to the collection's best vectors, best first, and the number of its items.
Probe = Callable[[Tensor], tuple[Tensor, int]]


def pool_size(dim: int, unlabelled: bool) -> int:
    """How many items to learn against: up to 10,000 of an outside pool, in 1.3 GB."""
    return typical_size(dim) if unlabelled else min(10_000, 320_000_000 // dim)


def _check_limit(count: int) -> None:
    if count > MAX_EXAMPLES:
        raise BrgpuError(f"{count:,} examples are over the limit of {MAX_EXAMPLES:,}; give fewer.")


def check_example_count(count: int, dim: int) -> None:
    """Refuse a number of examples that cannot be learned from, before any is read or encoded.

    Args:
        count: All the examples and marks that a concept is to hold, right and wrong.
        dim: The length of their vectors.

    Raises:
        BrgpuError: They are over `MAX_EXAMPLES`, or need more memory than this process may have.
    """
    _check_limit(count)
    examples = 4 * _COPIES * count * dim
    pool = 4 * 2 * pool_size(dim, unlabelled=True) * dim
    if examples > pool and not has_room(examples + pool):
        raise BrgpuError(
            f"{count:,} examples of {dim:,} dimensions need {(examples + pool) / 1e9:.1f} GB of "
            "memory, which is more than this process may have; give fewer."
        )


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


def _first_guess(words: Tensor, examples: Tensor, weight: float | None, pool: Pool) -> Tensor:
    guess = _standard(words.sum(0), pool)
    if n := len(examples):
        seen = _standard(pool.whiten(examples.mean(0), 0.02 + 0.1 / n), pool)
        blend = guess + 0.08 * n**0.9 * seen if weight is None else guess.lerp(seen, weight)
        guess = _standard(blend, pool)
    return guess


@dataclass(frozen=True)
class _Collection:
    """A collection in little: its best hits, and a pool that stands for the items below them."""

    best: Tensor  #: (k, D) standardised
    pool: Pool
    counts: Tensor  #: (k + m,) how many items each of the best hits, then of the pool, stands for

    @classmethod
    def probed(cls, guess: Tensor, pool: Pool, probe: Probe) -> "_Collection":
        best, count = probe(guess)
        best = pool.standardise(best)
        below = pool.centred @ guess < best[-1] @ guess - 1e-3
        return cls(best, pool, torch.cat([best.new_ones(len(best)), below * count / len(below)]))

    def without(self, best: Tensor, pool: Tensor) -> "_Collection":
        """Leave out the best hits and the items of the pool that (k,) and (m,) flags pick."""
        return replace(self, counts=self.counts * ~torch.cat([best, pool]))

    def standing_out(self, guess: Tensor, of_best: float) -> tuple[Tensor, Tensor]:
        """The (D,) sum and the number of the items that stand out under `guess`, both soft."""
        scores = self.pool.centred @ guess
        middle, spread = _robust_scale(scores)
        z = (torch.cat([self.best @ guess, scores]) - middle) / spread
        k = len(self.best)
        third = z[:k].topk(min(3, k)).values[-1]
        level = (of_best * third).clamp(min=_STANDS_OUT)
        shares = self.counts * torch.sigmoid(2 * (z - level))
        return shares[:k] @ self.best + shares[k:] @ self.pool.centred, shares.sum()


def _expanded(guess: Tensor, collection: _Collection, share: float) -> Tensor:
    """Add the collection's own view of the concept: the soft mean of the items that stand out."""
    pool = collection.pool
    total, mass = collection.standing_out(guess, _OF_BEST)
    view = _standard(pool.whiten(total, 0.01), pool)
    return _standard(guess + share * mass / (mass + 10) * view, pool)


def _presumed_right(guess: Tensor, unmarked: _Collection) -> Tensor:
    """A (D,) vector to stand for what is wanted: the mean of the unmarked items that stand out."""
    total, mass = unmarked.standing_out(guess, _PRESUMED_OF_BEST)
    return total / mass.clamp(min=_TINY)


def _turn(
    guess: Tensor, presumed: Tensor, right: Tensor, wrong: Tensor, trust: Tensor, pool: Pool
) -> Tensor:
    """The change to `guess` that lowers whatever resembles the (n, D) `wrong` examples.

    Its direction is from their mean to that of what is wanted, so what the two share stays: dogs
    marked wrong under "a pet" lower dogs, and not pets. Its scores have up to about the spread of
    the guess's. A wrong example counts for more, the higher the guess scored it, and
    the more `trust` it has.
    """
    middle, spread = _robust_scale(pool.centred @ guess)
    height = (wrong @ guess - middle) / (presumed @ guess - middle).clamp(min=spread)
    height = height.clamp(0.02, 1.5)
    surprise = trust * height.square()
    evidence = surprise.sum()
    wanted = (presumed + right.sum(0)) / (1 + len(right))
    direction = _standard(pool.whiten(wanted - surprise @ wrong / evidence, 0.03), pool)
    typical_height = surprise @ height / evidence
    confidence = evidence / (evidence + _HALF_WRONG / (1 + len(right)))
    return direction * spread * typical_height * confidence


def _paper(concept: Concept, pool: Pool, usable: Tensor) -> Concept:
    if not len(concept.positives):
        raise BrgpuError("The sgd solver learns from examples alone; give some.")
    x = torch.cat([concept.positives, concept.negatives, pool.restore(pool.centred[usable])])
    positive = torch.arange(len(x), device=x.device) < len(concept.positives)
    weights, bias = split_sgd(x, positive, torch.full_like(x[:, 0], _PAPER_COST))
    return replace(concept, weights=weights, bias=bias)


def _svm(
    guess: Tensor, x: Tensor, positive: Tensor, costs: Tensor, pool: Pool, pool_costs: Tensor
) -> tuple[Tensor, float]:
    """The weights nearest to `guess`, and the bias, that put the (n, D) examples on their sides."""
    positive = F.pad(positive, (0, len(pool_costs)))
    margins = Margins(positive, 2.0 * positive - 1, torch.cat([costs, pool_costs]))
    return pool.fit(x, margins, guess)


def fit(
    concept: Concept,
    pool: Pool,
    probe: Probe | None,
    solver: str,
    *,
    searched: Probe | None = None,
    expand: bool = True,
    trust: Tensor | None = None,
) -> Concept:
    """Give `concept` the weights that its evidence calls for.

    Args:
        concept: Its words, examples and marks are read; its earlier weights are not.
        pool: With a `probe`, an unlabelled sample of the collection; without, true negatives.
        probe: Searches the collection.
        solver: "dual", or the paper's "sgd".
        searched: Searches the collection where the pool is of true negatives. It is used only
            for wrong examples without a right one, which say nothing until set against its hits.
        expand: Whether the items that stand out are added to the guess.
        trust: (right + wrong,) how much each example counts, up to the usual 1.
    """
    right = len(concept.positives)
    wrong = len(concept.negatives)
    has_words = len(concept.prior) > 0
    if not right and not has_words:
        raise BrgpuError(
            "There is nothing to look for: give words, or an example that is not also marked wrong."
        )
    _check_limit(right + wrong)
    if solver not in ("dual", "sgd"):
        raise BrgpuError(f"Unknown solver '{solver}'; choose dual or sgd.")
    x = pool.standardise(torch.cat([concept.positives, concept.negatives]))
    usable = ~same_vectors(pool.centred, x)
    if solver == "sgd":
        return _paper(concept, pool, usable)

    # Hits that words found are no fair sample of the concept: they say only where the words err.
    examples = x[:right][~concept.by_mark] if has_words else x[:right]
    weight = concept.example_weight if has_words else None
    guess = _first_guess(concept.prior.to(x.device), examples, weight, pool)
    trust = torch.ones_like(x[:, 0]) if trust is None else trust
    if weight is not None:  # the examples have had their say, and the SVM must not add to it
        is_taught = F.pad(concept.by_mark, (0, wrong), value=True)
        x = x[is_taught]
        trust = trust[is_taught]
        right = len(x) - wrong
        examples = examples[:0]
    collection = _Collection.probed(guess, pool, probe) if probe and (expand or wrong) else None
    if collection and expand:
        share = 1 / (1 + len(examples) / 50) if has_words else 3 / right
        guess = _expanded(guess, collection, share)

    positive = torch.arange(len(x), device=x.device) < right
    costs = trust * _COST * max(1, _FIRM / max(1, len(x)))
    if searched and not collection and wrong and not right:
        collection = _Collection.probed(guess, pool, searched)
    if collection and wrong:
        known = ~usable if probe else torch.ones_like(usable)
        unmarked = collection.without(same_vectors(collection.best, x), known)
        presumed = _presumed_right(guess, unmarked)
        reach = (_TURN_OF_WORDS if has_words else _TURN_OF_EXAMPLES) / (1 + right / _HALF_RIGHT)
        turn = _turn(guess, presumed, x[:right], x[right:], trust[right:], pool)
        guess = _standard(guess + reach * turn, pool)
        if not right:  # with nothing to hold up, the SVM would obey the marks by its bias alone
            x = torch.cat([x, presumed[None]])
            positive = F.pad(positive, (0, 1), value=True)
            costs = F.pad(costs, (0, 1), value=_PRESUMED_COST)

    scores = pool.centred @ guess
    middle, spread = _robust_scale(scores)
    weights = guess * GAIN / spread
    bias = -GAIN * float(middle / spread + _STANDS_OUT)
    if len(x):
        doubt = _UNLABELLED_COST * torch.sigmoid(2 * (_ORDINARY - (scores - middle) / spread))
        weights, bias = _svm(
            weights, x, positive, costs, pool, usable * (doubt if probe else _COST)
        )
    weights = weights / pool.scale
    return replace(concept, weights=weights, bias=bias - float(weights @ pool.mean))


def standardised(weights: Tensor, pool: Pool) -> tuple[Tensor, float]:
    """Rescale weights as if there were no marks, with a bias under which what stands out is 0."""
    direction = _standard(weights, pool)
    middle, spread = _robust_scale(pool.centred @ direction)
    weights = direction * GAIN / spread / pool.scale
    return weights, -GAIN * float(middle / spread + _STANDS_OUT) - float(weights @ pool.mean)


def informative(x: Tensor, scores: Tensor, known: Tensor, k: int) -> Tensor:
    """Rows of (n, D) candidates near the boundary, unlike each other and what is `known`."""
    mean = x.mean(0)
    x = F.normalize(x - mean, dim=1)
    known = F.normalize(known - mean, dim=1)
    cost = scores.abs()
    chosen = []
    alike = F.pad(x @ known.T, (0, 1)).amax(1)
    for _ in range(min(k, len(x))):
        row = int((cost + alike).argmin())
        chosen.append(row)
        cost[row] = torch.inf
        alike = torch.maximum(alike, x @ x[row])
    return torch.tensor(chosen, dtype=torch.long)
