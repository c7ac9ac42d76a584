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
        """Find at most `dims` axes of (N, D) points of any dtype, `max_bytes` at a time.

        With fewer points than dimensions, it decomposes their Gram matrix, which is then smaller
        than their covariance.
        """
        count, width = x.shape
        rows = max(1, max_bytes // (4 * width))
        columns = max(1, max_bytes // (4 * count))
        sums = [part.sum(0, dtype=torch.float32) for part in x.split(rows)]
        mean = torch.stack(sums).sum(0) / count

        def centred_columns() -> Iterator[Tensor]:
            for part, part_mean in zip(x.split(columns, 1), mean.split(columns), strict=True):
                yield part - part_mean

        few_points = count < width
        blocks = centred_columns() if few_points else ((part - mean).T for part in x.split(rows))
        side = min(count, width)
        gram = mean.new_zeros(side, side)
        for block in blocks:
            gram += inner(block, block)
        values, vectors = torch.linalg.eigh(gram.double() if side <= 1024 else gram)
        values = values.flip(0)[:dims].clamp(min=0).float()
        axes = vectors.flip(1)[:, :dims].T.float()
        if few_points:  # each axis is a mix of the points; one without variance comes out as zero
            axes *= torch.where(values > 1e-6 * values[0], values.rsqrt(), 0)[:, None]
            axes = torch.cat([inner(axes, block.T) for block in centred_columns()], 1)
        return cls(mean, axes.contiguous(), values / count)

    def encode(self, x: Tensor) -> Tensor:
        """(N, D) -> (N, d) float32."""
        return inner(x - self.mean, self.axes)
