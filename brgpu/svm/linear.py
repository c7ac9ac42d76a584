"""Linear SVMs, learned on the fly against a pool of negatives (VISOR section 6)."""

from functools import cached_property

import torch
from torch import Tensor

from brgpu.kernels.inner import inner
from brgpu.kernels.sgd import sgd
from brgpu.svm.dual import Margins, solve_dual
from brgpu.svm.spectrum import strongest_eigenvectors

_SPLITS, _EPOCHS, _POLISH_EPOCHS = 4, 10, 10
_STRONGEST = 96  # directions; the others have too little variance for whitening to change them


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
        return (x - self.mean) / self.scale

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
        across = inner(x, self.centred)
        gram = torch.cat([torch.cat([inner(x, x), across], 1), torch.cat([across.T, self.gram], 1)])
        if prior is not None:
            reached = torch.cat([x @ prior, self.centred @ prior])
            margins = Margins(margins.positive, margins.target - reached, margins.cost)
        beta, bias = solve_dual(gram, margins)
        weights = beta[: len(x)] @ x + beta[len(x) :] @ self.centred
        return weights if prior is None else weights + prior, bias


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
