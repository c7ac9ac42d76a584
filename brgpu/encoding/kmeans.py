"""Lloyd's k-means, for many independent problems at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from brgpu.kernels.cluster_sums import cluster_sums
from brgpu.kernels.pq_assign import pq_assign


@torch.no_grad()
def kmeans(
    x: Tensor,
    k: int,
    *,
    seed: int = 0,
    iterations: int = 15,
    assign: Callable[[Tensor, Tensor], Tensor] = pq_assign,
) -> Tensor:
    """Cluster each of M problems.

    Args:
        x: (N, M, d) points, N >= 1. If N < k, centroids repeat.
        assign: From x and (M, k, d) centroids to (N, M) cluster numbers. The default takes
            float32 and k <= 256.

    Returns:
        (M, k, d) float32 centroids. An empty cluster restarts from a random point.
    """
    count = len(x)
    generator = torch.Generator().manual_seed(seed)

    def random_points() -> Tensor:
        rows = torch.randperm(max(count, k), generator=generator)[:k] % count
        return x[rows.to(x.device)].transpose(0, 1).float().contiguous()

    centroids = random_points()
    for _ in range(iterations):
        sums = cluster_sums(x, assign(x, centroids), k)
        sizes = sums[..., -1:]
        centroids = torch.where(sizes > 0, sums[..., :-1] / sizes, random_points())
    return centroids
