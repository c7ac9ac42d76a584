"""Linear SVMs, learned on the fly against a pool of negatives (VISOR section 6)."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from brgpu.kernels.inner import inner, symmetric
from brgpu.kernels.sgd import sgd
from brgpu.svm.dual import Margins, solve_dual, solve_dual_in_parts
from brgpu.svm.spectrum import strongest_eigenvectors

_SPLITS = 4  # shares of the negatives that `split_sgd` learns from in parallel
_EPOCHS = 10  # on each share
_POLISH_EPOCHS = 10  # on all examples, after the merge
_STRONGEST = 96  # directions; the others have too little variance for whitening to change them
_WORKING_SET = 3072  # examples; for more, the Gram matrix is made a part at a time


def _rms_length(vectors: Tensor) -> float:
    return float(torch.linalg.vector_norm(vectors)) / len(vectors) ** 0.5


class Pool:
    """The fixed negatives that every query is learned against, with their Gram matrix.

    With far fewer examples than dimensions the dual is the cheap problem, and most of its matrix
    is the pool's, which is kept from one query to the next.

    Attributes:
        mean: (D,) mean of the (m, D) vectors that the pool was made from.
        scale: What they were divided by, once the mean was taken off.
        centred: (m, D) standardised vectors: their mean is 0, and their mean squared length 1.
    """

    def __init__(self, vectors: Tensor) -> None:
        self.mean = vectors.mean(0)
        self.centred = vectors - self.mean
        spread = _rms_length(self.centred)
        length = _rms_length(vectors)
        if spread > 1e-4 * length:
            self.scale = spread
        else:  # all vectors are alike, as in an index of one item
            self.scale = length or 1.0
        self.centred /= self.scale

    def standardise(self, x: Tensor) -> Tensor:
        """Centre and scale (..., D) vectors as the pool's were."""
        return (x - self.mean).div_(self.scale)

    def restore(self, x: Tensor) -> Tensor:
        """Undo `standardise`."""
        return x * self.scale + self.mean

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        """The largest variances, and their directions scaled by the standard deviation."""
        values, vectors = strongest_eigenvectors(self.gram, _STRONGEST)
        return values / len(self.gram), vectors.T @ self.centred / len(self.gram) ** 0.5

    def whiten(self, direction: Tensor, ridge: float) -> Tensor:
        """Return ridge (covariance + ridge I)^-1 `direction`, which damps what varies most."""
        variances, axes = self._spectrum
        return direction - (axes @ direction / (variances + ridge)) @ axes

    @cached_property
    def gram(self) -> Tensor:
        """The (m, m) inner products of `centred`."""
        return inner(self.centred, self.centred)

    def fit(self, x: Tensor, margins: Margins, prior: Tensor | None = None) -> tuple[Tensor, float]:
        """Solve in the dual, exactly, with |w - prior|^2 in place of |w|^2.

        Args:
            x: (n, D) standardised examples.
            margins: For `x`, then for the pool.
            prior: (D,) weights to stay near; by default, zero.

        Returns:
            (D,) weights and the bias, for standardised vectors.
        """
        if prior is not None:
            margins = replace(margins, target=margins.target - self._scores(x, prior))
        if len(x) <= _WORKING_SET:
            beta, bias = solve_dual(self._gram_with(x), margins)
        else:
            beta, bias = solve_dual_in_parts(
                lambda rows: symmetric(inner, self._rows(x, rows)),
                lambda beta: self._scores(x, self._weights(x, beta)),
                margins,
                _WORKING_SET,
            )
        weights = self._weights(x, beta)
        if prior is not None:
            weights = weights + prior
        return weights, bias

    # In the methods below, the n rows of `x` come first, and the m rows of the pool follow.

    def _scores(self, x: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([x @ weights, self.centred @ weights])

    def _weights(self, x: Tensor, beta: Tensor) -> Tensor:
        return beta[: len(x)] @ x + beta[len(x) :] @ self.centred

    def _rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Return the vectors of ascending `rows`."""
        return torch.cat([x[rows[rows < len(x)]], self.centred[rows[rows >= len(x)] - len(x)]])

    def _gram_with(self, x: Tensor) -> Tensor:
        n = len(x)
        gram = x.new_empty(n + len(self.gram), n + len(self.gram))
        gram[:n, :n] = inner(x, x)
        across = inner(x, self.centred)
        gram[:n, n:] = across
        gram[n:, :n] = across.T
        gram[n:, n:] = self.gram
        return gram


def split_sgd(x: Tensor, positive: Tensor, cost: Tensor, *, seed: int = 0) -> tuple[Tensor, float]:
    """Train as the paper does: SGD on shares of the negatives in parallel, merged, then polished.

    The merge takes the largest of the positive weights and the mean of the negative ones, which
    suits non-negative codes.

    Args:
        x: (n, D) examples.
        positive, cost: (n,), as in `Margins`. Examples that cost nothing are left out.
        seed: Decides the order in which examples are visited.

    Returns:
        (D,) weights and the bias.
    """
    generator = torch.Generator().manual_seed(seed)
    positives = (positive & (cost > 0)).nonzero()[:, 0].cpu()
    negatives = (~positive & (cost > 0)).nonzero()[:, 0].cpu()
    signs = 2.0 * positive - 1
    # In epochs. It slows the first steps, so that none overshoots its margin.
    delay = float(cost.max() * x[:100].square().sum(1).mean()) + 1

    def train(shares: list[Tensor], epochs: int, start: Tensor) -> Tensor:
        """Return the weights of one SVM for each share of the rows."""
        size = min(map(len, shares))
        visits = []
        for rows in shares:
            orders = [torch.randperm(len(rows), generator=generator)[:size] for _ in range(epochs)]
            visits.append(rows[torch.cat(orders)])
        return sgd(x, signs, cost * size, torch.stack(visits), start, delay * size)

    splits = max(1, min(_SPLITS, len(negatives)))
    shares = [torch.cat([positives, negatives[i::splits]]) for i in range(splits)]
    models = train(shares, _EPOCHS, x.new_zeros(splits, x.shape[1] + 1))
    mean_negative = models.clamp(max=0).sum(0) / (models < 0).sum(0).clamp(min=1)
    merged = models.clamp(min=0).amax(0) + mean_negative
    weights = train([torch.cat([positives, negatives])], _POLISH_EPOCHS, merged[None])[0]
    return weights[:-1], float(weights[-1])
