"""Lloyd's k-means, for many independent problems at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from brgpu.kernels.pq_assign import pq_assign


@torch.no_grad()
def kmeans(
    x: Tensor,
    k: int,
    *,
    seed: int = 0,
    iterations: int = 15,
    assign: Callable[[Tensor, Tensor], Tensor] = pq_assign,
    max_bytes: int = 2**25,
) -> Tensor:
    """Cluster each of M problems.

    Args:
        x: (N, M, d) points, N >= 1. If N < k, centroids repeat.
        assign: From x and (M, k, d) centroids to (N, M) cluster numbers. The default takes
            float32 and k <= 256.
        max_bytes: Scratch budget for summing the clusters.

    Returns:
        (M, k, d) float32 centroids. An empty cluster restarts from a random point.
    """
    count, problems, depth = x.shape
    generator = torch.Generator().manual_seed(seed)

    def random_points() -> Tensor:
        rows = torch.randperm(max(count, k), generator=generator)[:k] % count
        return x[rows.to(x.device)].transpose(0, 1).float().contiguous()

    centroids = random_points()
    first = torch.arange(problems, device=x.device) * k
    rows = max(1, max_bytes // (problems * (8 * depth + 8)))
    for _ in range(iterations):
        sums = centroids.new_zeros(problems * k, depth)
        sizes = centroids.new_zeros(problems * k)
        for part, nearest in zip(x.split(rows), assign(x, centroids).split(rows), strict=True):
            cluster = (nearest + first).flatten()
            if depth < 16:  # index_add_ is slow on short rows
                for d in range(depth):
                    sums[:, d].scatter_add_(0, cluster, part[..., d].flatten().float())
            else:
                sums.index_add_(0, cluster, part.flatten(0, 1).float())
            sizes += torch.bincount(cluster, minlength=len(sizes))
        sizes = sizes.view(problems, k, 1)
        centroids = torch.where(sizes > 0, sums.view_as(centroids) / sizes, random_points())
    return centroids
