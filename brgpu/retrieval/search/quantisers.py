"""The cascade's codes: 96 bytes for the coarse stage and, for wide vectors, the paper's PQ."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.encoding.balanced import BalancedCode
from brgpu.encoding.pca import PCA
from brgpu.encoding.pq import ProductQuantiser, paper_width
from brgpu.kernels.inner import inner
from brgpu.retrieval.store.folder import Store
from brgpu.storage.bundle import Bundle

COARSE_BYTES = 96  # the most that faiss's GPU index takes

_WIDE = 4096  # dimensions; above this, a shortlist is re-ranked on PQ codes first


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
        fine = ProductQuantiser.fit(x, paper_width(dim)).centroids if dim > _WIDE else None
        del x  # this is the peak of indexing's memory
        code = BalancedCode.fit(z, COARSE_BYTES)
        return cls(pca.axes, pca.axes @ pca.mean, code.slots, code.centroids, fine)

    @property
    def _code(self) -> BalancedCode:
        return BalancedCode(self.slots, self.coarse)

    def encode(self, x: Tensor) -> Coded:
        """The coarse codes of (N, D) vectors."""
        projected = inner(x, self.axes)
        components = projected - self.offset
        codes = self._code.encode(components)
        squared = (components - self._code.decode(codes, len(self.axes))).square_().sum(1)
        if len(self.axes) < x.shape[1]:  # what lies outside the axes is lost too
            squared += (x.square().sum(1) - projected.square().sum(1)).clamp_(min=0)
        return Coded(codes, squared.sqrt_())

    def tables(self, weights: Tensor) -> Tensor:
        """(D,) -> (192, 16): the coarse score is a sum of one entry a row, plus a constant."""
        return self._code.tables(self.axes @ weights)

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
