"""A k-means vocabulary of visual words (VISOR section 2.1)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brgpu.encoding.kmeans import kmeans
from brgpu.kernels.nearest_word import nearest_word
from brgpu.storage.bundle import Bundle

# With a large vocabulary, the CPU finds a descriptor's nearest centre, and then tries only the
# words listed for it. docs/performance.md says how often that finds the very nearest word.
_CENTRES = 256
_LISTED = 384


def _to_int8(x: Tensor) -> Tensor:
    return x.round().to(torch.int8)


def _cluster(descriptors: Tensor, count: int, seed: int) -> Tensor:
    def assign(x: Tensor, centroids: Tensor) -> Tensor:
        return nearest_word(x[:, 0], _to_int8(centroids[0]))[:, None]

    return _to_int8(kmeans(descriptors[:, None], count, seed=seed, assign=assign)[0])


@dataclass
class Vocabulary:
    """Visual words, and for a large vocabulary a shortcut to the nearest one.

    Attributes:
        words: (K, D) int8.
        centres: (C, D) int8, a coarser clustering of the descriptors.
        lists: (C, L) int32: for each centre, the words likeliest to be nearest round it.
    """

    words: Tensor
    centres: Tensor | None = None
    lists: Tensor | None = None

    @classmethod
    def fit(cls, descriptors: Tensor, count: int, *, seed: int = 0) -> "Vocabulary":
        """Learn `count` words from (N, D) int8 descriptors."""
        words = _cluster(descriptors, count, seed)
        if count <= 2 * (_CENTRES + _LISTED):
            return cls(words)
        centres = _cluster(descriptors, _CENTRES, seed)
        pairs = nearest_word(descriptors, centres).long() * count + nearest_word(descriptors, words)
        votes = torch.bincount(pairs, minlength=_CENTRES * count).view(_CENTRES, count)
        # Words that no sample voted for follow by their distance from the centre.
        rank = votes - torch.cdist(centres.float(), words.float()) / 4096
        return cls(words, centres, rank.topk(_LISTED).indices.sort().values.int())

    def encode(self, descriptors: Tensor) -> Tensor:
        """(..., D) int8 -> (...) int32 word numbers."""
        flat = descriptors.flatten(0, -2)
        return nearest_word(flat, self.words, self.centres, self.lists).view(descriptors.shape[:-1])

    def bundle(self) -> Bundle:
        """Return its state. `Vocabulary(**bundle.tensors)` restores it."""
        return Bundle({}, {name: value for name, value in vars(self).items() if value is not None})
