"""Product quantisation (VISOR section 2.2)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.encoding.kmeans import kmeans
from brgpu.kernels.pq_assign import pq_assign
from brgpu.kernels.pq_scan import pq_tables
from brgpu.progress import progress


def paper_width(dim: int) -> int:
    """How many dimensions share a byte in the paper: 4 of a histogram, 8 of a Fisher vector."""
    return 4 if dim <= 2**16 else 8


def _parts(x: Tensor, width: int) -> Tensor:
    """(..., D) -> (..., M, width), padded with zeros."""
    return F.pad(x.float(), (0, -x.shape[-1] % width)).unflatten(-1, (-1, width))


@dataclass
class ProductQuantiser:
    """M sub-quantisers of K <= 256 `centroids` on d dimensions each: (M, K, d)."""

    centroids: Tensor

    @classmethod
    def fit(
        cls,
        x: Tensor,
        width: int,
        count: int = 256,
        *,
        seed: int = 0,
        iterations: int = 8,
        max_bytes: int = 2**24,
    ) -> "ProductQuantiser":
        """Learn `count` centroids for every `width` columns of (N, D) x, `max_bytes` at a time."""
        columns = width * max(1, max_bytes // (4 * len(x) * width))
        blocks = progress(x.split(columns, 1), "Learning codes")
        centroids = [
            kmeans(_parts(block, width), count, seed=seed, iterations=iterations)
            for block in blocks
        ]
        return cls(torch.cat(centroids))

    def encode(self, x: Tensor) -> Tensor:
        """(N, D) -> (N, M) uint8."""
        return pq_assign(_parts(x, self.centroids.shape[2]), self.centroids)

    def decode(self, codes: Tensor) -> Tensor:
        """(N, M) -> (N, M d), which is D padded with zeros."""
        parts = torch.arange(len(self.centroids), device=codes.device)
        return self.centroids[parts, codes.long()].flatten(1)

    def tables(self, weights: Tensor) -> Tensor:
        """(D,) -> (M, K): each centroid's inner product with its part of `weights`."""
        return pq_tables(self.centroids, _parts(weights, self.centroids.shape[2]))
