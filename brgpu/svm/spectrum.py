"""The dominant directions of a set of vectors, from their Gram matrix."""

import torch
from torch import Tensor


def strongest_eigenvectors(gram: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest `count` eigenvalues, and (n, count) eigenvectors, by subspace iteration."""
    basis = torch.randn(len(gram), count + 8, generator=torch.Generator().manual_seed(0)).to(
        gram.device
    )
    for _ in range(3):
        basis = torch.linalg.qr(gram @ basis).Q
    values, vectors = torch.linalg.eigh(basis.T @ gram @ basis)
    return values.flip(0)[:count], basis @ vectors.flip(1)[:, :count]
