"""The SVMs' features: maps of visual words (Branch&Rank section 6.1)."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.detection.features import Features
from brgpu.detection.svm.settings import SvmSettings
from brgpu.detection.tokens import Tokens
from brgpu.encoding.vocabulary import Vocabulary
from brgpu.features.sample import sample_descriptors, shuffled
from brgpu.features.sift import DenseSIFT
from brgpu.images.decode import Size
from brgpu.images.load import ImageLike, longest_side
from brgpu.kernels.nearest_word import nearest_word
from brgpu.storage.bundle import Bundle

#: Pixels between descriptors, in the working image.
STEP = 4
#: Images are scaled to this longer side, that of VOC's photos.
SIDE = 500
_SIZES = (4, 6, 8)
_FIT = longest_side(SIDE, enlarge=True, least=16, multiple=STEP)


def images_per_batch(words: int) -> int:
    """Return how many images to search together. Their integral histograms take up to 1 GB."""
    return max(1, min(256, 2**30 // (2 * words * (SIDE // STEP + 1) ** 2)))


class WordMaps(Features):
    """RGB-SIFT at three sizes on a 4-pixel grid, each descriptor replaced by its nearest word."""

    step = STEP

    def __init__(self, words: Tensor, root: bool) -> None:
        self.words = words
        self.root = root
        self.device = words.device
        self._sift = DenseSIFT(_SIZES, STEP, colour=True, root=root)

    @classmethod
    def fit(
        cls, sources: Sequence[ImageLike], settings: SvmSettings, device: torch.device
    ) -> "WordMaps":
        """Learn the vocabulary on up to 200 of `sources`."""
        no_words = torch.empty(0, device=device)
        seed = settings.seed
        self = (
            WordMaps(no_words, settings.root_sift)
            if settings.features == "sift"
            else TokenWords(no_words, Tokens.choose(settings, device))
        )
        sample = sample_descriptors(
            self._grids,
            shuffled(sources, seed)[:200],
            self.fit_size,
            device,
            count=100_000,
            images=200,
            seed=seed,
        )
        self.words = Vocabulary.fit(sample, settings.words, seed=seed).words
        return self

    @property
    def settings(self) -> dict[str, Any]:
        return {"features": "sift", "words": len(self.words), "root_sift": self.root}

    def fit_size(self, size: Size) -> Size:
        return _FIT(size)

    def _grids(self, images: Tensor) -> Iterator[Tensor]:
        """Yield, for each size, descriptors centred on every grid cell, up to the image's edges."""
        rows, columns = (side // STEP for side in images.shape[2:])
        reach = 3 * max(_SIZES) // 2
        padded = F.pad(images / 255, (reach - STEP // 2, reach) * 2, mode="replicate")
        return (grid[:, :rows, :columns] for grid in self._sift.grids(padded, int8=True))

    def extract(self, images: Tensor, mirror: bool = False) -> Tensor:
        """Return (B, 1 + mirror, sizes, H / 4, W / 4) int16 word numbers.

        The mirror image's descriptors are the same numbers in another order, so its map comes
        from mirrored words.
        """
        vocabularies = [self.words]
        if mirror:  # column j -> 3 - j, angle a -> 4 - a
            cells = self.words.view(len(self.words), -1, 4, 8)
            vocabularies.append(cells.flip(2, 3).roll(5, 3).flatten(1))
        by_size = []
        for grid in self._grids(images):
            descriptors = grid.flatten(0, 2)
            views = [
                nearest_word(descriptors, words).view(grid.shape[:3]) for words in vocabularies
            ]
            by_size.append(torch.stack(views, 1))
        maps = torch.stack(by_size, 2).short()
        maps[:, 1:] = maps[:, 1:].flip(-1)
        return maps

    def bundle(self) -> Bundle:
        return Bundle({"name": "sift", "root": self.root}, {"words": self.words})

    @classmethod
    def from_bundle(cls, bundle: Bundle, device: torch.device) -> "WordMaps":
        words = bundle.tensors["words"].to(device)
        if bundle.settings["name"] == "sift":
            return WordMaps(words, bundle.settings["root"])
        return TokenWords(words, Tokens.from_bundle(bundle, words.device))


class TokenWords(WordMaps):
    """The words of DINOv2's tokens, spread over the same grid."""

    def __init__(self, words: Tensor, tokens: Tokens) -> None:
        self.words = words
        self.device = words.device
        self._tokens = tokens

    @property
    def settings(self) -> dict[str, Any]:
        return self._tokens.settings | {"words": len(self.words)}

    def fit_size(self, size: Size) -> Size:
        return self._tokens.fit_size(size)

    def _grids(self, images: Tensor) -> Iterator[Tensor]:
        yield self._tokens.grid(images) // 2 + 64  # words are in 0..127

    def extract(self, images: Tensor, mirror: bool = False) -> Tensor:
        maps = []
        for view in [images, images.flip(3)] if mirror else [images]:
            grid = next(self._grids(view))
            maps.append(nearest_word(grid.flatten(0, 2), self.words).view(grid.shape[:3]))
        shape = [side // STEP for side in _FIT((images.shape[3], images.shape[2]))[::-1]]
        spread = F.interpolate(torch.stack(maps, 1).float(), shape, mode="nearest-exact")
        return spread.short()[:, :, None]

    def bundle(self) -> Bundle:
        return Bundle(self._tokens.bundle().settings, {"words": self.words})
