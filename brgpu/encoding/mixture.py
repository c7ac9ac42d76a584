"""A diagonal Gaussian mixture on PCA-reduced descriptors, and its Fisher vectors (VISOR 2.1)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from brgpu.encoding.kmeans import kmeans
from brgpu.encoding.pca import PCA
from brgpu.kernels.mixture_sums import mixture_sums

_LEAST_VARIANCE = 0.01  # of the data's: flat regions all give the same descriptor
_KMEANS_POINTS = 100_000  # about how many descriptors the first means are clustered from


@dataclass
class Mixture:
    """K Gaussians over the d whitened principal components z = (basis x) scale + shift.

    Attributes:
        basis: (d, D) int8: the principal axes, each scaled to fill the range and rounded.
        scale, shift: (d,) What then gives each component a mean of 0 and a variance of 1.
        priors: (K,) The Gaussians' weights.
        means, variances: (K, d) Their means and their diagonal covariances.
    """

    basis: Tensor
    scale: Tensor
    shift: Tensor
    priors: Tensor
    means: Tensor
    variances: Tensor

    @classmethod
    def fit(
        cls, x: Tensor, count: int, dims: int, *, seed: int = 0, iterations: int = 30
    ) -> "Mixture":
        """Fit `count` Gaussians in `dims` dimensions to (N, D) int8 x, by EM from k-means."""
        pca = PCA.fit(x, dims)
        steps = pca.axes.abs().amax(1).clamp(min=1e-6) / 127
        basis = (pca.axes / steps[:, None]).round()
        deviations = pca.variances.sqrt().clamp(min=1)
        scale = steps / deviations
        sample = pca.encode(x[:: max(1, len(x) // _KMEANS_POINTS)])
        means = kmeans(sample[:, None], count, seed=seed)[0] / deviations
        mixture = cls(
            basis=basis.to(torch.int8),
            scale=scale,
            shift=-(basis @ pca.mean) * scale,
            priors=torch.full_like(means[:, 0], 1 / count),
            means=means,
            variances=torch.ones_like(means),
        )
        for _ in range(iterations):
            mixture = mixture._em_step(x)
        return mixture

    def _em_step(self, x: Tensor) -> "Mixture":
        first, second, mass = self.sums(x)[0].split(self.means.shape[1], -1)
        # One imagined descriptor from each Gaussian keeps an unused one where it is.
        mass = mass + 1
        means = (first + self.means) / mass
        squares = (second + self.variances + self.means**2) / mass
        variances = (squares - means**2).clamp(min=_LEAST_VARIANCE)
        return replace(self, priors=mass[:, 0] / mass.sum(), means=means, variances=variances)

    def sums(self, *sets: Tensor) -> Tensor:
        """S sets of (N, D) int8 -> (S, K, 2 d + 1): posterior-weighted sums of z, z^2 and 1."""
        # A Gaussian's log density is linear in (z, z^2), with these weights and offsets.
        weights = torch.cat([self.means, torch.full_like(self.means, -0.5)], 1)
        weights = weights / self.variances.tile(2)
        normalisers = (self.means**2 / self.variances + self.variances.log()).sum(1) / 2
        offsets = self.priors.log() - normalisers
        return torch.stack(
            [mixture_sums(x, self.basis, self.scale, self.shift, weights, offsets) for x in sets]
        )

    def fisher(self, sums: Tensor) -> Tensor:
        """(..., K, 2 d + 1) sums -> (..., K, 2, d): u_k and v_k, before any normalisation."""
        first, second, mass = sums.split(self.means.shape[1], -1)
        u = first - mass * self.means
        v = (second - self.means * (first + u)) / self.variances - mass
        weight = self.priors.rsqrt()[:, None] / mass.sum(-2, keepdim=True).clamp(min=1)
        return torch.stack([u * self.variances.rsqrt() * weight, v * (weight / 2**0.5)], -2)
