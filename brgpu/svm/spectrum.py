"""The dominant directions of a set of vectors, from their Gram matrix."""

import torch
from torch import Tensor


def strongest_eigenvectors(gram: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Estimate the leading eigenvectors of an (n, n) Gram matrix, by subspace iteration.

    Returns:
        The `count` largest eigenvalues, descending, and their (n, count) eigenvectors.
    """
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(len(gram), count + 8, generator=generator).to(gram.device)
    for _ in range(3):
        basis = torch.linalg.qr(gram @ basis).Q
    values, vectors = torch.linalg.eigh(basis.T @ gram @ basis)
    return values.flip(0)[:count], basis @ vectors.flip(1)[:, :count]
