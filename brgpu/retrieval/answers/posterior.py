"""What marks say about the pictures that have none: Gaussian-process classification.

A picture's true logit is its first logit f, plus three errors that are unknown: a constant, a
multiple of f, and a linear function of its vector, which look-alikes share. Each is normal before
any mark, and Laplace's approximation keeps them normal after. Nothing here reads the weights that
were fitted to the marks, so it does not matter that those flatter them.
"""

import torch
from torch import Tensor

from brgpu.retrieval.answers.logistic import fit_logistic
from brgpu.retrieval.answers.marks import Marks
from brgpu.retrieval.search.quantisers import block_rows
from brgpu.retrieval.search.snapshot import Snapshot

#: The most marks that are learned from. Of more, an even share is taken.
MOST_MARKS = 400

# The standard deviations of the three errors, chosen on COCO photos and on VOC 2007 trainval.
_OFFSET = 0.4
_SLOPE = 0.15
_LOOKS = 1.0
_FURTHEST = 6.0  # a first logit further from 0 has no greater error
# Marks of one kind alone may come from someone who passes over the other kind. Together they count
# as this many.
_ONE_SIDED = 2
_ROUNDS = 4  # of guessing which wrong boxes lie in right pictures


class Posterior:
    """The errors of a concept's first logits.

    Args:
        snapshot: The collection.
        marks: No more than `MOST_MARKS`.
        logits: (n,) the first logits of the marked pictures.
    """

    def __init__(self, snapshot: Snapshot, marks: Marks, logits: Tensor) -> None:
        self._snapshot = snapshot
        self._known = self.features(marks.rows, logits)
        count = len(logits)
        gram = (self._known @ self._known.T).cpu().double()
        is_one_sided = bool(marks.right.all() or not marks.right.any())
        weights = torch.full_like(logits, min(1, _ONE_SIDED / max(1, count)) if is_one_sided else 1)
        root = torch.linalg.cholesky(gram + 1e-4 * torch.eye(count))
        chances = logits.sigmoid()
        for _ in range(_ROUNDS if (marks.reach < 1).any() else 1):
            missed = (1 - marks.reach) * chances  # right, and yet marked wrong
            targets = torch.where(marks.right, 1.0, missed / (missed + 1 - chances + 1e-12))
            errors = root @ fit_logistic(root, targets, weights, offsets=logits, precision=1.0)
            chances = (logits + errors).sigmoid()
        self._mean = (weights * (targets - chances)).to(self._known) @ self._known
        scale = (weights * chances * (1 - chances)).sqrt().diag()
        self._explained = scale @ torch.linalg.solve(torch.eye(count) + scale @ gram @ scale, scale)

    def _general(self, logits: Tensor) -> Tensor:
        """The (n, 2) features that do not depend on a picture's looks."""
        slopes = _SLOPE * logits.clamp(-_FURTHEST, _FURTHEST)
        general = torch.stack([torch.full_like(logits, _OFFSET), slopes], 1)
        return general.to(self._snapshot.device, torch.float32)

    def features(self, rows: Tensor, logits: Tensor) -> Tensor:
        """Return (n, 2 + D): a picture's error is their product with a standard normal vector."""
        vectors = self._snapshot.store.vectors.read(rows.to(self._snapshot.device))
        looks = self._snapshot.typical_pool.standardise(vectors)
        return torch.cat([self._general(logits), _LOOKS * looks], 1)

    def logits(self, rows: Tensor, first: Tensor) -> Tensor:
        """Return the (n,) likeliest logits of pictures with these `first` ones."""
        pool = self._snapshot.typical_pool
        weights = _LOOKS * self._mean[2:] / pool.scale
        looks = self._snapshot.store.vectors.score(weights, rows.to(weights.device))
        errors = self._general(first) @ self._mean[:2] + looks - weights @ pool.mean
        return first + errors.cpu()

    def summed_features(self, rows: Tensor, first: Tensor, amounts: Tensor) -> Tensor:
        """Return the (1, 2 + D) features of a sum of errors, each times its entry of `amounts`."""
        step = block_rows(self._snapshot.store.vectors.dim)
        blocks = zip(rows.split(step), first.split(step), amounts.split(step), strict=True)
        parts = (part.to(self._mean) @ self.features(*block) for *block, part in blocks)
        return sum(parts, torch.zeros_like(self._mean))[None]

    def covariance(self, features: Tensor) -> Tensor:
        """Return the (m, m) float64 covariance, after the marks, of errors with these features."""
        before = (features @ features.T).cpu().double()
        shared = (features @ self._known.T).cpu().double()
        return before - shared @ self._explained @ shared.T
