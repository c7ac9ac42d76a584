"""A diagonal Gaussian mixture on PCA-reduced descriptors, and its Fisher vectors (VISOR 2.1)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from brgpu.encoding.kmeans import kmeans
from brgpu.encoding.pca import PCA
from brgpu.kernels.mixture_sums import mixture_sums

_LEAST_VARIANCE = 0.01  # of the data's: flat regions all give the same descriptor


@dataclass
class Mixture:
    """K Gaussians over z = (basis x) scale + shift: PCA, with axes rounded to int8, whitened."""

    basis: Tensor
    scale: Tensor
    shift: Tensor
    priors: Tensor  #: (K,)
    means: Tensor  #: (K, d)
    variances: Tensor  #: (K, d)

    @classmethod
    def fit(
        cls, x: Tensor, count: int, dims: int, *, seed: int = 0, iterations: int = 30
    ) -> "Mixture":
        """EM from k-means, on (N, D) int8 descriptors."""
        pca = PCA.fit(x, dims)
        steps = pca.axes.abs().amax(1).clamp(min=1e-6) / 127
        basis, spread = (pca.axes / steps[:, None]).round(), pca.variances.sqrt().clamp(min=1)
        scale = steps / spread
        means = (
            kmeans(pca.encode(x[:: max(1, len(x) // 100_000)])[:, None], count, seed=seed)[0]
            / spread
        )
        priors = torch.full_like(means[:, 0], 1 / count)
        self = cls(
            basis.to(torch.int8),
            scale,
            -(basis @ pca.mean) * scale,
            priors,
            means,
            torch.ones_like(means),
        )
        for _ in range(iterations):
            sums = self.sums(x)[0]
            # One imagined descriptor from each Gaussian keeps an unused one where it is.
            mass = sums[:, -1:] + 1
            means = (sums[:, :dims] + self.means) / mass
            squares = (sums[:, dims:-1] + self.variances + self.means**2) / mass
            variances = (squares - means**2).clamp(min=_LEAST_VARIANCE)
            self = replace(self, priors=mass[:, 0] / mass.sum(), means=means, variances=variances)
        return self

    def sums(self, *sets: Tensor) -> Tensor:
        """S sets of (N, D) int8 -> (S, K, 2 d + 1): posterior-weighted sums of z, z^2 and 1."""
        planes = torch.cat(
            [self.means, torch.full_like(self.means, -0.5)], 1
        ) / self.variances.tile(2)
        offsets = (
            self.priors.log() - (self.means**2 / self.variances + self.variances.log()).sum(1) / 2
        )
        model = self.basis, self.scale, self.shift, planes, offsets
        return torch.stack([mixture_sums(x, *model) for x in sets])

    def fisher(self, sums: Tensor) -> Tensor:
        """(..., K, 2 d + 1) sums -> (..., K, 2, d): u_k and v_k, before any normalisation."""
        first, second, mass = sums.split(self.means.shape[1], -1)
        u = first - mass * self.means
        v = (second - self.means * (first + u)) / self.variances - mass
        weight = self.priors.rsqrt()[:, None] / mass.sum(-2, keepdim=True).clamp(min=1)
        return torch.stack([u * self.variances.rsqrt() * weight, v * (weight / 2**0.5)], -2)
