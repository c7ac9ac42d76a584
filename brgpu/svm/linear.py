"""Linear SVMs, learned on the fly against a pool of negatives (VISOR section 6)."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from brgpu.kernels.inner import inner, symmetric
from brgpu.kernels.sgd import sgd
from brgpu.svm.dual import Margins, solve_dual, solve_dual_in_parts
from brgpu.svm.spectrum import strongest_eigenvectors

_SPLITS, _EPOCHS, _POLISH_EPOCHS = 4, 10, 10
_STRONGEST = 96  # directions; the others have too little variance for whitening to change them
_WORKING_SET = 3072  # examples; for more, the Gram matrix is made a part at a time


class Pool:
    """(m, D) vectors, centred and scaled to a mean squared length of 1, with their Gram matrix.

    With far fewer examples than dimensions the dual is the cheap problem, and most of its matrix
    is the pool's, which is kept from one query to the next.
    """

    def __init__(self, vectors: Tensor) -> None:
        self.mean = vectors.mean(0)
        self.centred = vectors - self.mean
        spread, length = (
            float(torch.linalg.vector_norm(v)) / len(v) ** 0.5 for v in (self.centred, vectors)
        )
        self.scale = spread if spread > 1e-4 * length else length or 1.0  # all alike: a lone item
        self.centred /= self.scale

    def standardise(self, x: Tensor) -> Tensor:
        """Other vectors in the pool's units."""
        return (x - self.mean).div_(self.scale)

    def restore(self, x: Tensor) -> Tensor:
        """The inverse of `standardise`."""
        return x * self.scale + self.mean

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        """The largest variances, and their directions scaled by the standard deviation."""
        values, vectors = strongest_eigenvectors(self.gram, _STRONGEST)
        return values / len(self.gram), vectors.T @ self.centred / len(self.gram) ** 0.5

    def whiten(self, direction: Tensor, ridge: float) -> Tensor:
        """ridge (covariance + ridge I)^-1 `direction`: damp what varies most among all items."""
        variances, axes = self._spectrum
        return direction - (axes @ direction / (variances + ridge)) @ axes

    @cached_property
    def gram(self) -> Tensor:
        """(m, m) inner products of `centred`."""
        return inner(self.centred, self.centred)

    def fit(self, x: Tensor, margins: Margins, prior: Tensor | None = None) -> tuple[Tensor, float]:
        """Solve in the dual, exactly, with |w - prior|^2 in place of |w|^2.

        Args:
            x: (n, D) standardised examples.
            margins: For `x`, then for the pool.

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
        return weights if prior is None else weights + prior, bias

    # In the methods below, the n rows of `x` come first, and the m rows of the pool follow.

    def _scores(self, x: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([x @ weights, self.centred @ weights])

    def _weights(self, x: Tensor, beta: Tensor) -> Tensor:
        return beta[: len(x)] @ x + beta[len(x) :] @ self.centred

    def _rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """The vectors of ascending `rows`."""
        return torch.cat([x[rows[rows < len(x)]], self.centred[rows[rows >= len(x)] - len(x)]])

    def _gram_with(self, x: Tensor) -> Tensor:
        n = len(x)
        gram = x.new_empty(n + len(self.gram), n + len(self.gram))
        gram[:n, :n] = inner(x, x)
        gram[:n, n:] = across = inner(x, self.centred)
        gram[n:, :n] = across.T
        gram[n:, n:] = self.gram
        return gram


def split_sgd(x: Tensor, positive: Tensor, cost: Tensor, *, seed: int = 0) -> tuple[Tensor, float]:
    """The paper's solver: SGD on shares of the negatives in parallel, merged, then polished.

    The merge takes the largest of the positive weights and the mean of the negative ones, which
    suits non-negative codes. (n, D), (n,) and (n,) -> (D,) weights and the bias.
    """
    generator = torch.Generator().manual_seed(seed)
    good, bad = ((flags & (cost > 0)).nonzero()[:, 0].cpu() for flags in (positive, ~positive))

    def run(shares: list[Tensor], epochs: int, start: Tensor, delay: float) -> Tensor:
        size = min(map(len, shares))
        visits = [
            torch.cat(
                [rows[torch.randperm(len(rows), generator=generator)[:size]] for _ in range(epochs)]
            )
            for rows in shares
        ]
        return sgd(x, 2.0 * positive - 1, cost * size, torch.stack(visits), start, delay * size)

    splits = max(1, min(_SPLITS, len(bad)))
    start, delay = (
        x.new_zeros(splits, x.shape[1] + 1),
        float(cost.max() * x[:100].square().sum(1).mean()) + 1,
    )
    models = run([torch.cat([good, bad[i::splits]]) for i in range(splits)], _EPOCHS, start, delay)
    below = models.clamp(max=0).sum(0) / (models < 0).sum(0).clamp(min=1)
    merged = models.clamp(min=0).amax(0) + below
    weights = run([torch.cat([good, bad])], _POLISH_EPOCHS, merged[None], delay)[0]
    return weights[:-1], float(weights[-1])
