"""The cascade's codes: 96 bytes for the coarse stage and, for wide vectors, the paper's PQ."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.encoding.pca import PCA
from brgpu.encoding.pq import ProductQuantiser, paper_width
from brgpu.kernels.inner import inner
from brgpu.retrieval.store.folder import Store
from brgpu.storage.bundle import Bundle

COARSE_BYTES = 96  # the most that faiss's GPU index takes

_PARTS = 2 * COARSE_BYTES  # sub-quantisers, of 4 bits each
_WIDTH = 8  # the most principal components that one of them codes
_WIDE = 4096  # dimensions; above this, a shortlist is re-ranked on PQ codes first


def _slots(variances: Tensor) -> Tensor:
    """The component in each of the _PARTS x _WIDTH places; len(variances) marks an empty one.

    Bits are shared out by reverse water-filling, half a bit for each doubling of the variance, and
    components are grouped so that each group has about four.
    """
    count = len(variances)
    logs, order = (variances.double().cpu() + 1e-30).log2().div(2).sort(descending=True)
    levels = torch.linspace(logs[0] - 40, logs[0], 4000, dtype=torch.float64)
    shares = (logs - levels[:, None]).clamp(0, 4)
    bits = shares[(shares.sum(1) <= 4 * _PARTS).int().argmax()].clamp(min=4 / _WIDTH)
    groups = ((bits.cumsum(0) - bits / 2) / 4).long()
    rank = torch.arange(count) - torch.searchsorted(groups, groups)
    used = (groups < _PARTS) & (rank < _WIDTH)
    slots = torch.full((_PARTS * _WIDTH,), count)
    slots[(groups * _WIDTH + rank)[used]] = order[used]
    return slots.to(variances.device)


class Coded(NamedTuple):
    """Vectors in the coarse code.

    Attributes:
        codes: (N, 96) uint8, with the even sub-quantisers in the low four bits.
        errors: (N,) float32, each vector's distance from what its code stands for.
    """

    codes: Tensor
    errors: Tensor


@dataclass
class Quantisers:
    """The coarse code is a PQ code of the vector's principal components.

    Unlike the paper's, it needs no SVM of its own: it approximates the same inner product.
    """

    axes: Tensor  #: (d, D)
    offset: Tensor  #: (d,) the projected mean
    slots: Tensor
    coarse: Tensor  #: (192, 16, 8) centroids
    fine: Tensor | None = None  #: (M, 256, 4 or 8) centroids

    @classmethod
    def fit(cls, store: Store, device: torch.device) -> "Quantisers":
        """Train on two random samples: variances on the axes' own sample would be overstated."""
        dim = store.vectors.dim
        generator = torch.Generator().manual_seed(0)
        size = 16_384 if dim <= _WIDE else min(4096, 2**29 // dim)

        def sample() -> Tensor:
            rows = torch.randperm(len(store), generator=generator)[:size].sort().values.to(device)
            kind = torch.float32 if dim <= _WIDE else torch.bfloat16
            return torch.cat(
                [store.vectors.read(part).to(kind) for part in rows.split(block_rows(dim))]
            )

        pca = PCA.fit(sample(), min(1024, 2**26 // dim))
        x = sample()
        z = torch.cat([pca.encode(part) for part in x.split(block_rows(dim))])
        slots = _slots(z.var(0, correction=0))
        fine = ProductQuantiser.fit(x, paper_width(dim)).centroids if dim > _WIDE else None
        del x  # this is the peak of indexing's memory
        z = F.pad(z.bfloat16(), (0, 1))[:, slots]
        coarse = ProductQuantiser.fit(z, _WIDTH, 16, iterations=12)
        return cls(pca.axes, pca.axes @ pca.mean, slots, coarse.centroids, fine)

    def encode(self, x: Tensor) -> Coded:
        """The coarse codes of (N, D) vectors."""
        projected = inner(x, self.axes)
        components = F.pad(projected - self.offset, (0, 1))
        nibbles = ProductQuantiser(self.coarse).encode(components.index_select(1, self.slots))
        # Entry i of the table is centroid i % 16 of sub-quantiser i // 16.
        entries = nibbles + 16 * torch.arange(_PARTS, device=x.device)
        decoded = F.embedding(entries, self.coarse.flatten(0, 1)).flatten(1)
        # Each component's place among the slots. One without a slot is decoded as zero.
        places = self.slots.new_full(components.shape[1:], len(self.slots))
        places[self.slots] = torch.arange(len(self.slots), device=x.device)
        residual = components[:, :-1] - F.pad(decoded, (0, 1)).index_select(1, places[:-1])
        squared = residual.square_().sum(1)
        if len(self.axes) < x.shape[1]:  # what lies outside the axes is lost too
            squared += (x.square().sum(1) - projected.square().sum(1)).clamp_(min=0)
        return Coded(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, squared.sqrt_())

    def tables(self, weights: Tensor) -> Tensor:
        """(D,) -> (192, 16): the coarse score is a sum of one entry a row, plus a constant."""
        return ProductQuantiser(self.coarse).tables(F.pad(self.axes @ weights, (0, 1))[self.slots])

    @classmethod
    def load(cls, store: Store, device: torch.device) -> "Quantisers":
        """Those of a store that has codes."""
        return cls(**Bundle.load(store.quantisers, "set of quantisers").to(device).tensors)


def byte_tables(tables: Tensor) -> Tensor:
    """(192, 16) -> (96, 256): the same code, read a byte at a time."""
    return (tables[0::2, None, :] + tables[1::2, :, None]).flatten(1)


def block_rows(dim: int) -> int:
    """How many vectors of this width to work on at a time."""
    return max(64, 2**21 // dim)
