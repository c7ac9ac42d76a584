"""Word senses (VISOR section 7): clusters among a concept's examples or best hits."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.encoding.kmeans import kmeans
from brgpu.encoding.pca import PCA
from brgpu.kernels.pq_assign import pq_assign
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.hits import Hits

_RESTARTS, _MOST, _DIMS = 8, 5, 16
_DISTINCT = 0.2  # the silhouette below which there is only one sense
_SMALLEST = 3  # fewer pictures than this are strays, not a sense


@dataclass
class Sense:
    """One meaning of a query: its concept, and its best hits to tell it by."""

    concept: Concept
    hits: Hits


def _silhouette(distances: Tensor, labels: Tensor) -> float:
    member = F.one_hot(labels).float()
    sums, sizes = distances @ member, member.sum(0)
    own = (sums * member).sum(1) / (sizes[labels] - 1).clamp(min=1)
    other = (sums / sizes).masked_fill(member.bool() | (sizes == 0), torch.inf).amin(1)
    return float(((other - own) / torch.maximum(own, other)).nan_to_num(0).mean())


def _cluster(z: Tensor, count: int) -> Tensor:
    """The best of several runs of k-means."""
    runs = torch.cat([kmeans(z[:, None], count, seed=seed) for seed in range(_RESTARTS)])
    labels = pq_assign(z[:, None].expand(-1, _RESTARTS, -1), runs).long()
    errors = (
        (z[:, None] - runs[torch.arange(_RESTARTS, device=z.device), labels]).square().sum((0, 2))
    )
    return labels[:, errors.argmin()]


def find_senses(vectors: Tensor, count: int | None) -> list[Tensor]:
    """Group (n, D) vectors into lists of row numbers: the largest first, each from its centre out.

    Without a `count`, it is the one from 2 to 5 with the best silhouette, or 1 if that is poor.
    """
    z = PCA.fit(vectors, _DIMS).encode(vectors)
    labels, best, distances = z.new_zeros(len(z), dtype=torch.long), _DISTINCT, torch.cdist(z, z)
    if count:
        labels = _cluster(z, min(count, len(z), 256))
    for tried in () if count else range(2, min(_MOST, len(z) // _SMALLEST) + 1):
        candidate = _cluster(z, tried)
        if (quality := _silhouette(distances, candidate)) > best:
            labels, best = candidate, quality
    groups = sorted(
        ((labels == label).nonzero()[:, 0] for label in labels.unique()), key=len, reverse=True
    )
    groups = [rows for i, rows in enumerate(groups) if count or not i or len(rows) >= _SMALLEST]
    return [rows[distances[rows][:, rows].sum(1).argsort(stable=True)] for rows in groups]
