"""The detector's SIFT features: maps of visual words (Branch&Rank section 6.1)."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.encoding.vocabulary import Vocabulary
from brgpu.errors import ImageError
from brgpu.features.batches import chunks, extract_stream
from brgpu.features.sample import sample_descriptors, shuffled
from brgpu.features.sift import DenseSIFT
from brgpu.images.load import Source, is_still_file, longest_side
from brgpu.kernels.nearest_word import nearest_word
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache, file_digest

#: Pixels between descriptors, in the working image.
STEP = 4
#: Images are scaled to this longer side, that of VOC's photos.
SIDE = 500
_SIZES = (4, 6, 8)


def images_per_batch(words: int) -> int:
    """How many images to search together: their integral histograms take up to 1 GB."""
    return max(1, min(256, 2**30 // (2 * words * (SIDE // STEP + 1) ** 2)))


class WordMaps:
    """RGB-SIFT at three sizes on a 4-pixel grid, each descriptor replaced by its nearest word."""

    fit_size = staticmethod(longest_side(SIDE, enlarge=True, least=16, multiple=STEP))

    def __init__(self, words: Tensor, root: bool) -> None:
        self.words, self.root = words, root
        self._sift = DenseSIFT(_SIZES, STEP, colour=True, root=root)

    @classmethod
    def fit(
        cls, sources: Sequence[Source], words: int, root: bool, device: torch.device, seed: int
    ) -> "WordMaps":
        """Learn the vocabulary on up to 200 of `sources`."""
        self = cls(torch.empty(0), root)
        sample = sample_descriptors(
            self._grids,
            shuffled(sources, seed)[:200],
            cls.fit_size,
            device,
            count=100_000,
            images=200,
            seed=seed,
        )
        self.words = Vocabulary.fit(sample, words, seed=seed).words
        return self

    def _grids(self, images: Tensor) -> Iterator[Tensor]:
        """Descriptors centred on every grid cell, up to the image's edges."""
        rows, columns = (side // STEP for side in images.shape[2:])
        reach = 3 * max(_SIZES) // 2
        padded = F.pad(images / 255, (reach - STEP // 2, reach) * 2, mode="replicate")
        return (grid[:, :rows, :columns] for grid in self._sift.grids(padded, int8=True))

    def extract(self, images: Tensor, mirror: bool = False) -> Tensor:
        """(B, 3, H, W) uint8 -> (B, 1 + mirror, sizes, H / 4, W / 4) int16 word numbers.

        The mirror image's descriptors are the same numbers in another order, so its map comes
        from mirrored words.
        """
        vocabularies = [self.words]
        if mirror:  # column j -> 3 - j, angle a -> 4 - a
            cells = self.words.view(len(self.words), -1, 4, 8)
            vocabularies.append(cells.flip(2, 3).roll(5, 3).flatten(1))
        maps = torch.stack(
            [
                torch.stack([nearest_word(flat, words).view(shape) for words in vocabularies], 1)
                for flat, shape in ((g.flatten(0, 2), g.shape[:3]) for g in self._grids(images))
            ],
            2,
        ).short()
        maps[:, 1:] = maps[:, 1:].flip(-1)
        return maps

    def cached(self, sources: Sequence[Source]) -> Iterator[Tensor]:
        """`extract` with mirrors, on the CPU, for each source. Files go through the disk cache."""
        cache = Cache("maps", self.bundle().fingerprint())
        for chunk in chunks(sources, 256):
            names = [file_digest(s) if is_still_file(s) else None for s in chunk]
            known = [cache.get(name) if name else None for name in names]
            missing = (source for source, entry in zip(chunk, known, strict=True) if entry is None)
            fresh = extract_stream(
                partial(self.extract, mirror=True), missing, self.fit_size, self.words.device
            )
            for name, entry in zip(names, known, strict=True):
                if entry is None:
                    if isinstance(result := next(fresh), ImageError):
                        raise result
                    entry = Bundle({}, {"maps": result[1].cpu()})
                    if name:
                        cache.put(name, entry)
                yield entry.tensors["maps"]

    def bundle(self) -> Bundle:
        """Its state."""
        return Bundle({"name": "sift", "root": self.root}, {"words": self.words})

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> "WordMaps":
        """Restore it."""
        return cls(bundle.tensors["words"], bundle.settings["root"])
