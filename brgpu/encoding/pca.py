"""Principal components."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from brgpu.kernels.inner import inner


@dataclass
class PCA:
    """(D,) `mean`, (d, D) orthonormal `axes` and their (d,) `variances`, largest first."""

    mean: Tensor
    axes: Tensor
    variances: Tensor

    @classmethod
    @torch.no_grad()
    def fit(cls, x: Tensor, dims: int, *, max_bytes: int = 2**27) -> "PCA":
        """At most `dims` axes of (N, D) points of any type, from the smaller Gram matrix."""
        count, width = x.shape
        rows, columns = (max(1, max_bytes // (4 * n)) for n in (width, count))
        mean = (
            torch.stack([part.sum(0, dtype=torch.float32) for part in x.split(rows)]).sum(0) / count
        )

        def centred_columns() -> Iterator[Tensor]:
            return (
                part - m for part, m in zip(x.split(columns, 1), mean.split(columns), strict=True)
            )

        blocks = centred_columns() if count < width else ((part - mean).T for part in x.split(rows))
        gram = mean.new_zeros(2 * (min(count, width),))
        for block in blocks:
            gram += inner(block, block)
        values, vectors = torch.linalg.eigh(gram.double() if len(gram) <= 1024 else gram)
        values, axes = (
            values.flip(0)[:dims].clamp(min=0).float(),
            vectors.flip(1)[:, :dims].T.float(),
        )
        if count < width:  # directions without variance come out as zero
            axes *= torch.where(values > 1e-6 * values[0], values.rsqrt(), 0)[:, None]
            axes = torch.cat([inner(axes, block.T) for block in centred_columns()], 1)
        return cls(mean, axes.contiguous(), values / count)

    def encode(self, x: Tensor) -> Tensor:
        """(N, D) -> (N, d) float32."""
        return inner(x - self.mean, self.axes)
