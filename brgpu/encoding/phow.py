"""VISOR's encoders on dense SIFT: the histogram of words, and the Fisher vector (section 2.1)."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from brgpu.encoding.builtin import Fitted
from brgpu.encoding.mixture import Mixture
from brgpu.encoding.pyramid import balance, hellinger, pool_regions, split_cells
from brgpu.encoding.vocabulary import Vocabulary
from brgpu.features.sample import sample_descriptors, shuffled
from brgpu.features.sift import DenseSIFT
from brgpu.images.decode import Size
from brgpu.images.load import ImageLike, longest_side
from brgpu.storage.bundle import Bundle

_FIT = longest_side(500, least=48)  # VOC's size; the largest descriptor needs 31 pixels
_GAUSSIANS, _PCA_DIMS = 256, 80


def _sample(sources: Sequence[ImageLike], device: torch.device, seed: int) -> Tensor:
    grids = partial(DenseSIFT(root=True).grids, int8=True)
    count = min(500_000, 10_000 * len(sources))
    return sample_descriptors(
        grids, shuffled(sources, seed), _FIT, device, count=count, images=400, seed=seed
    )


class _Phow(Fitted):
    """PHOW, with RootSIFT in place of SIFT's last normalisation."""

    def fit_size(self, size: Size) -> Size:
        return _FIT(size)

    @cached_property
    def _sift(self) -> DenseSIFT:
        return DenseSIFT(root=True)

    def _cells(self, images: Tensor, code: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """For each cell of the pyramid, (B, n, ...): `code` of its descriptors of all sizes."""
        by_size = []
        for size, grid in zip(self._sift.sizes, self._sift.grids(images, int8=True), strict=True):
            rows, columns = ((self._sift.centres(n, size) + 0.5) / n for n in images.shape[2:])
            by_size.append(split_cells(code(grid), rows, columns))
        return [
            torch.cat([part.flatten(1, 2) for part in cell], 1)
            for cell in zip(*by_size, strict=True)
        ]


class BagOfWords(_Phow):
    """`bow`: 4,000 words in 8 regions. `bow300`: 300 words over the whole image."""

    @classmethod
    def fit(cls, name: str, images: Sequence[ImageLike], device: torch.device, seed: int) -> Self:
        words, regions = (300, 1) if name == "bow300" else (4000, 8)
        vocabulary = Vocabulary.fit(_sample(images, device, seed), words, seed=seed)
        return cls(
            Bundle({"name": name, "dim": words * regions}, vocabulary.bundle().tensors), device
        )

    def encode(self, images: Tensor) -> Tensor:
        vocabulary = Vocabulary(**self.bundle.tensors)
        counts = torch.zeros(len(images), 8, len(vocabulary.words), device=images.device)
        for i, words in enumerate(self._cells(images, vocabulary.encode)):
            counts[:, i].scatter_add_(1, words.long(), counts.new_ones(()).expand(words.shape))
        return hellinger(pool_regions(counts)[:, : self.dim // len(vocabulary.words)])


class FisherVectors(_Phow):
    """`fisher`: 256 Gaussians on 80 principal components, in 8 regions."""

    @classmethod
    def fit(cls, name: str, images: Sequence[ImageLike], device: torch.device, seed: int) -> Self:
        mixture = Mixture.fit(_sample(images, device, seed), _GAUSSIANS, _PCA_DIMS, seed=seed)
        settings = {"name": name, "dim": 8 * 2 * _GAUSSIANS * _PCA_DIMS, "balanced": True}
        return cls(Bundle(settings, vars(mixture)), device)

    def encode(self, images: Tensor) -> Tensor:
        mixture = Mixture(**self.bundle.tensors)
        cells = self._cells(images, lambda grid: grid)
        sums = mixture.sums(*(cell[i] for i in range(len(images)) for cell in cells))
        vectors = hellinger(mixture.fisher(pool_regions(sums.unflatten(0, (-1, 8)))))
        # Encoders of format version 1 lack the setting.
        return balance(vectors, _GAUSSIANS) if self.bundle.settings.get("balanced") else vectors
