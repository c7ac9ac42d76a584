"""What marks say about the pictures that have none: Gaussian-process classification.

A picture's true logit is its first logit f, plus errors that are unknown: a constant, a multiple of
f on each side of 0, and a linear function of its vector, which look-alikes share. Each is normal
before any mark, and Laplace's approximation keeps them normal after. Nothing here reads the weights
that were fitted to the marks, so it does not matter that those flatter them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.retrieval.answers.logistic import fit_logistic
from brgpu.retrieval.answers.marks import MarkedRows
from brgpu.retrieval.search.quantisers import block_rows
from brgpu.retrieval.search.snapshot import Snapshot

#: The most marks that are learned from. Of more, an even share is taken.
MOST_MARKS = 400

# The standard deviations of the errors, chosen on COCO's dev photos and on VOC 2007 trainval.
_OFFSET = 0.5
_SLOPES = (0.12, 0.35)  # below a first logit of 0, and above
_LOOKS = 1.8
_FURTHEST = 6.0  # a first logit further from 0 has no greater error
# Some words are far off, such as broad or vague ones. So all errors are multiplied by one of these,
# which are given with their chances before any mark. The marks choose the likeliest.
_WIDTHS = ((1.0, 0.85), (2.5, 0.12), (6.0, 0.03))
# Marks of one kind alone may come from someone who passes over the other kind. Together they count
# as this many.
_ONE_SIDED = 3
_ROUNDS = 4  # of guessing which wrong boxes lie in right pictures


class _Fit(NamedTuple):
    """The errors of n marked pictures, for one width.

    Attributes:
        evidence: The logarithm of the marks' probability.
        residuals: (n,) each mark's weight times what it exceeds its probability by.
        explained: (n, n). With c the covariance of errors with theirs, they explain c @ it @ c.T.
    """

    evidence: float
    residuals: Tensor
    explained: Tensor


def _fit(marks: MarkedRows, first: Tensor, covariance: Tensor) -> _Fit:
    """Laplace's approximation, given the (n,) first logits and the errors' (n, n) covariance."""
    identity = torch.eye(len(first), dtype=torch.float64)
    is_one_sided = bool(marks.right.all() or not marks.right.any())
    weight = min(1, _ONE_SIDED / max(1, len(first))) if is_one_sided else 1
    weights = torch.full_like(first, weight)
    root = torch.linalg.cholesky(covariance + 1e-3 * identity)
    chances = first.sigmoid()
    for _ in range(_ROUNDS if (marks.reach < 1).any() else 1):
        missed = (1 - marks.reach) * chances  # right, and yet marked wrong
        targets = torch.where(marks.right, 1.0, missed / (missed + 1 - chances + 1e-12))
        normal = fit_logistic(root, targets, weights, offsets=first, precision=1.0)
        chances = (first + root @ normal).sigmoid()
    scale = (weights * chances * (1 - chances)).sqrt().diag()
    system = identity + scale @ covariance @ scale
    of_right = marks.reach * chances
    likelihood = weights @ torch.where(marks.right, of_right, 1 - of_right).log()
    evidence = likelihood - normal @ normal / 2 - system.logdet() / 2
    explained = scale @ torch.linalg.solve(system, scale)
    return _Fit(float(evidence), weights * (targets - chances), explained)


class Posterior:
    """The errors of a concept's first logits.

    Args:
        snapshot: The collection.
        marks: No more than `MOST_MARKS`.
        first: (n,) the first logits of the marked pictures.
        doubt: Multiplies the size of all errors.
    """

    def __init__(
        self, snapshot: Snapshot, marks: MarkedRows, first: Tensor, doubt: float = 1.0
    ) -> None:
        self._snapshot = snapshot
        self._known = self.features(marks.rows, first)
        gram = (self._known @ self._known.T).cpu().double()
        fits = {width: _fit(marks, first, (doubt * width) ** 2 * gram) for width, _ in _WIDTHS}
        width, _ = max(_WIDTHS, key=lambda pair: fits[pair[0]].evidence + math.log(pair[1]))
        self._variance = (doubt * width) ** 2
        self._explained = fits[width].explained
        self._mean = self._variance * fits[width].residuals.to(self._known) @ self._known

    def _general(self, first: Tensor) -> Tensor:
        """The (n, 3) features that do not depend on a picture's looks."""
        parts = (torch.ones_like(first), first.clamp(-_FURTHEST, 0), first.clamp(0, _FURTHEST))
        general = torch.stack(parts, 1) * first.new_tensor([_OFFSET, *_SLOPES])
        return general.to(self._snapshot.device, torch.float32)

    def features(self, rows: Tensor, first: Tensor) -> Tensor:
        """Return (n, 3 + D): a picture's error is their product with a normal vector."""
        vectors = self._snapshot.store.vectors.read(rows.to(self._snapshot.device))
        looks = self._snapshot.typical_pool.standardise(vectors)
        return torch.cat([self._general(first), _LOOKS * looks], 1)

    def logits(self, rows: Tensor, first: Tensor) -> Tensor:
        """Return the (n,) likeliest logits of pictures with these `first` ones."""
        pool = self._snapshot.typical_pool
        weights = _LOOKS * self._mean[3:] / pool.scale
        looks = self._snapshot.store.vectors.score(weights, rows.to(weights.device))
        errors = self._general(first) @ self._mean[:3] + looks - weights @ pool.mean
        return first + errors.cpu()

    def summed_features(self, rows: Tensor, first: Tensor, amounts: Tensor) -> Tensor:
        """Return the (1, 3 + D) features of a sum of errors, each times its entry of `amounts`."""
        step = block_rows(self._snapshot.store.vectors.dim)
        blocks = zip(rows.split(step), first.split(step), amounts.split(step), strict=True)
        parts = (part.to(self._mean) @ self.features(*block) for *block, part in blocks)
        return sum(parts, torch.zeros_like(self._mean))[None]

    def covariance(self, features: Tensor) -> Tensor:
        """Return the (m, m) float64 covariance, after the marks, of errors with these features."""
        before = self._variance * (features @ features.T).cpu().double()
        shared = self._variance * (features @ self._known.T).cpu().double()
        return before - shared @ self._explained @ shared.T
