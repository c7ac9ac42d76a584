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

#: A concept with fewer examples than this is split by its best hits.
FEW_EXAMPLES = 20

_RESTARTS = 8  # of k-means
_MOST_SENSES = 5
_COMPONENTS = 16  # principal components to cluster in
_LEAST_SILHOUETTE = 0.2  # below this there is only one sense
_SMALLEST = 3  # fewer pictures than this are strays, not a sense


@dataclass
class Sense:
    """One meaning of a query, from `Index.senses`.

    Attributes:
        concept: The query, narrowed to this meaning.
        hits: Its best hits, to tell it by.
    """

    concept: Concept
    hits: Hits


def _silhouette(distances: Tensor, labels: Tensor) -> float:
    """The mean silhouette of a clustering, from -1 to 1, given (n, n) distances."""
    member = F.one_hot(labels).float()
    sums = distances @ member
    sizes = member.sum(0)
    within = (sums * member).sum(1) / (sizes[labels] - 1).clamp(min=1)
    nearest = (sums / sizes).masked_fill(member.bool() | (sizes == 0), torch.inf).amin(1)
    return float(((nearest - within) / torch.maximum(within, nearest)).nan_to_num(0).mean())


def _cluster(z: Tensor, count: int) -> Tensor:
    """The best of several runs of k-means."""
    runs = torch.cat([kmeans(z[:, None], count, seed=seed) for seed in range(_RESTARTS)])
    labels = pq_assign(z[:, None].expand(-1, _RESTARTS, -1), runs).long()
    errors = (
        (z[:, None] - runs[torch.arange(_RESTARTS, device=z.device), labels]).square().sum((0, 2))
    )
    return labels[:, errors.argmin()]


def _best_clustering(z: Tensor, distances: Tensor) -> Tensor:
    """The labels of the 2 to 5 clusters with the best silhouette, or of one if that is poor."""
    labels = z.new_zeros(len(z), dtype=torch.long)
    best = _LEAST_SILHOUETTE
    for count in range(2, min(_MOST_SENSES, len(z) // _SMALLEST) + 1):
        candidate = _cluster(z, count)
        if (silhouette := _silhouette(distances, candidate)) > best:
            labels = candidate
            best = silhouette
    return labels


def _clusters(vectors: Tensor, count: int | None) -> list[Tensor]:
    """Group (n, D) vectors into lists of rows: the largest first, each from its centre out."""
    z = PCA.fit(vectors, _COMPONENTS).encode(vectors)
    distances = torch.cdist(z, z)
    labels = _cluster(z, min(count, len(z), 256)) if count else _best_clustering(z, distances)
    clusters = [(labels == label).nonzero()[:, 0] for label in labels.unique()]
    largest, *rest = sorted(clusters, key=len, reverse=True)
    kept = [largest, *(rows for rows in rest if count or len(rows) >= _SMALLEST)]
    return [rows[distances[rows][:, rows].sum(1).argsort(stable=True)] for rows in kept]


def split_into_senses(concept: Concept, vectors: Tensor, count: int | None) -> list[Concept]:
    """A concept, still to be fitted, for each cluster of (n, D) vectors that match `concept`.

    Each has one cluster as its examples, and the others as negatives. Only the inner half of a
    cluster is trusted, since its edge may belong to another.
    """
    if not len(vectors):
        return []
    cores = [vectors[rows[: (len(rows) + 1) // 2]] for rows in _clusters(vectors, count)]
    bare = concept.with_positives(torch.zeros_like(concept.by_mark))
    return [
        bare.marked(core, torch.cat([vectors[:0], *cores[:i], *cores[i + 1 :]]))
        for i, core in enumerate(cores)
    ]
