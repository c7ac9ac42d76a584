"""VISOR's encoders on dense SIFT: the histogram of words, and the Fisher vector (section 2.1).

PHOW, the pyramid histogram of visual words, is VLFeat's name for dense SIFT at several sizes.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from brgpu.encoding.builtin import Fitted
from brgpu.encoding.mixture import Mixture
from brgpu.encoding.pyramid import CELLS, REGIONS, balance, hellinger, pool_regions, split_cells
from brgpu.encoding.vocabulary import Vocabulary
from brgpu.features.sample import sample_descriptors, shuffled
from brgpu.features.sift import DenseSIFT
from brgpu.images.decode import Size
from brgpu.images.load import ImageLike, longest_side
from brgpu.storage.bundle import Bundle

_FIT = longest_side(500, least=48)  # VOC's size; the largest descriptor needs 31 pixels
_GAUSSIANS = 256
_PCA_DIMS = 80


def _sample(images: Sequence[ImageLike], device: torch.device, seed: int) -> Tensor:
    """Draw (N, 128) int8 descriptors to fit on."""
    grids = partial(DenseSIFT(root=True).grids, int8=True)
    count = min(500_000, 10_000 * len(images))
    return sample_descriptors(
        grids, shuffled(images, seed), _FIT, device, count=count, images=400, seed=seed
    )


class _Phow(Fitted):
    """PHOW, with RootSIFT in place of SIFT's last normalisation."""

    def fit_size(self, size: Size) -> Size:
        return _FIT(size)

    @cached_property
    def _sift(self) -> DenseSIFT:
        return DenseSIFT(root=True)

    def _cells(self, images: Tensor, code: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """For each cell of the pyramid, return `code` of its n descriptors, as (B, n, ...)."""
        height, width = images.shape[2:]
        by_size = []
        for size, grid in zip(self._sift.sizes, self._sift.grids(images, int8=True), strict=True):
            rows = (self._sift.centres(height, size) + 0.5) / height
            columns = (self._sift.centres(width, size) + 0.5) / width
            by_size.append(split_cells(code(grid), rows, columns))
        return [
            torch.cat([part.flatten(1, 2) for part in cell], 1)
            for cell in zip(*by_size, strict=True)
        ]


class BagOfWords(_Phow):
    """`bow`: 4,000 words in 8 regions. `bow300`: 300 words over the whole image."""

    @classmethod
    def fit(cls, name: str, images: Sequence[ImageLike], device: torch.device, seed: int) -> Self:
        words = 300 if name == "bow300" else 4000
        regions = 1 if name == "bow300" else REGIONS
        vocabulary = Vocabulary.fit(_sample(images, device, seed), words, seed=seed)
        settings = {"name": name, "dim": words * regions}
        return cls(Bundle(settings, vocabulary.bundle().tensors), device)

    def encode(self, images: Tensor) -> Tensor:
        vocabulary = Vocabulary(**self.bundle.tensors)
        counts = torch.zeros(len(images), CELLS, len(vocabulary.words), device=images.device)
        for i, words in enumerate(self._cells(images, vocabulary.encode)):
            counts[:, i].scatter_add_(1, words.long(), counts.new_ones(()).expand(words.shape))
        regions = self.dim // len(vocabulary.words)
        return hellinger(pool_regions(counts)[:, :regions])


class FisherVectors(_Phow):
    """`fisher`: 256 Gaussians on 80 principal components, in 8 regions."""

    @classmethod
    def fit(cls, name: str, images: Sequence[ImageLike], device: torch.device, seed: int) -> Self:
        mixture = Mixture.fit(_sample(images, device, seed), _GAUSSIANS, _PCA_DIMS, seed=seed)
        settings = {"name": name, "dim": REGIONS * 2 * _GAUSSIANS * _PCA_DIMS, "balanced": True}
        return cls(Bundle(settings, vars(mixture)), device)

    def encode(self, images: Tensor) -> Tensor:
        mixture = Mixture(**self.bundle.tensors)
        cells = self._cells(images, lambda grid: grid)
        sums = mixture.sums(*(cell[i] for i in range(len(images)) for cell in cells))
        by_region = pool_regions(sums.unflatten(0, (-1, CELLS)))
        vectors = hellinger(mixture.fisher(by_region))
        # Encoders of format version 1 lack the setting.
        return balance(vectors, _GAUSSIANS) if self.bundle.settings.get("balanced") else vectors
