"""PiCoDes (VISOR section 2.1): bits that are thresholded projections of a kernel feature map.

As published, the projections and linear classifiers on their bits are learned in turn. Here the
feature map is the `bow` vector alone, reduced by PCA. The classes are k-means clusters, with the
user's labels beside them if there are any, and the projections move by gradient steps on a
smoothed threshold, not by a linear program for each bit.
"""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.encoding.builtin import Fitted
from brgpu.encoding.encoder import Encoder
from brgpu.encoding.kmeans import kmeans
from brgpu.encoding.pca import PCA
from brgpu.encoding.phow import BagOfWords
from brgpu.features.sample import sample_results, shuffled
from brgpu.images.decode import Size
from brgpu.images.load import ImageLike
from brgpu.kernels.inner import inner
from brgpu.kernels.pq_assign import pq_assign
from brgpu.storage.bundle import Bundle

BITS = 2048
_IMAGES = 2048  # that the bits are learned on, when no labels are given


def learn_planes(
    z: Tensor,
    labels: Tensor | None,
    *,
    seed: int = 0,
    rounds: int = 5,
    steps: int = 10,
    rate: float = 0.002,
    ridge: float = 1.0,
) -> Tensor:
    """Learn (BITS, d) planes through the origin, whose sides tell the classes apart.

    Args:
        z: (N, d) centred points.
        labels: (N, C) flags for the user's classes, if there are any.
        seed: For the first planes, the clusters and the batches.
        rounds: How often the classifiers on the bits are solved for anew.
        steps, rate: The number and size of Adam's steps on the planes in each round.
        ridge: The classifiers' regularisation, for each bit.
    """
    generator = torch.Generator().manual_seed(seed)
    count, dims = z.shape
    z = F.normalize(z, dim=1) * dims**0.5
    planes = torch.linalg.qr(torch.randn(BITS, dims, generator=generator)).Q.to(z.device)
    planes = F.normalize(planes, dim=1).requires_grad_()
    clusters = max(2, min(64, count // 32))
    nearest = pq_assign(z[:, None], kmeans(z[:, None], clusters, seed=seed))[:, 0]
    flags = F.one_hot(nearest.long(), clusters).float()
    if labels is not None:
        flags = torch.cat([labels.float(), 0.25 * flags], 1)
    targets = flags - flags.mean(0)
    optimiser = torch.optim.Adam([planes], lr=rate)
    for _ in range(rounds):
        with torch.no_grad():
            bits = inner(z, planes).sign_()
            gram = inner(bits.T, bits.T)
            gram.diagonal().add_(ridge * BITS)
            classifiers = torch.linalg.solve(gram, bits.T @ targets)
        for _ in range(steps):
            with torch.enable_grad():
                rows = torch.randperm(count, generator=generator)[:1024].to(z.device)
                smooth = torch.tanh(2 * z[rows] @ F.normalize(planes, dim=1).T)
                bits = smooth + (smooth.sign() - smooth).detach()  # signs, with tanh's gradient
                optimiser.zero_grad()
                F.mse_loss(bits @ classifiers, targets[rows]).backward()
                optimiser.step()
    return planes.detach()


class PiCoDes(Fitted):
    """`picodes`: 2,048 bits, stored and searched as bits."""

    binary = True

    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        super().__init__(bundle, device)
        self._base = BagOfWords(self.bundle.part("base"), device)

    @classmethod
    def fit(cls, name: str, images: Sequence[ImageLike], device: torch.device, seed: int) -> Self:
        base = BagOfWords.fit("bow", images, device, seed)
        x = sample_results(base.encode, shuffled(images, seed), base.fit_size, device, _IMAGES)
        return cls.learn(base, torch.stack(x), seed=seed)

    @classmethod
    def learn(
        cls, base: Encoder, x: Tensor, labels: Tensor | None = None, *, seed: int = 0
    ) -> Self:
        """Learn the bits from a `bow` encoder's (N, D) vectors and, if any, (N, C) class flags."""
        pca = PCA.fit(x, 512)
        # Halfway to white: the first few components would otherwise decide every bit.
        pca.axes *= (pca.variances + 1e-6 * pca.variances[0] + 1e-20)[:, None] ** -0.25
        components = torch.cat([pca.encode(part) for part in x.split(1024)])
        planes = learn_planes(components, labels, seed=seed)
        bundle = Bundle(
            {"name": "picodes", "dim": BITS}, {"mean": pca.mean, "axes": pca.axes, "planes": planes}
        )
        bundle.put("base", base.record())
        return cls(bundle, base.device)

    def fit_size(self, size: Size) -> Size:
        return self._base.fit_size(size)

    def binarise(self, x: Tensor) -> Tensor:
        """(B, D) `bow` vectors -> (B, 2048) of +-1/sqrt(2048)."""
        tensors = self.bundle.tensors
        components = inner(x - tensors["mean"], tensors["axes"])
        return torch.where(inner(components, tensors["planes"]) > 0, 1.0, -1.0) / BITS**0.5

    def encode(self, images: Tensor) -> Tensor:
        return self.binarise(self._base.encode(images))
