"""Dense SIFT at several bin sizes (PHOW, VISOR section 2.1), as VLFeat's `vl_phow` defines it."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from brgpu.errors import BrgpuError
from brgpu.kernels.blur import blur
from brgpu.kernels.runtime import large_empty, scratch_bytes
from brgpu.kernels.sift_pool import grid_length, sift_pool


def to_grey(images: Tensor) -> Tensor:
    """(B, 3, H, W) -> (B, 1, H, W), with the weights of ITU-R 601."""
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


class DenseSIFT(nn.Module):
    """Upright SIFT descriptors on a grid. Descriptors of all sizes share their centres.

    Args:
        sizes: Bin sizes, in pixels; a descriptor is four bins wide.
        step: Pixels between centres.
        colour: RGB-SIFT: describe each channel alone, and concatenate.
        root: RootSIFT: the square roots of each descriptor, after it is scaled to a sum of 1.

    Attributes:
        sizes, step, colour, root: As given.

    >>> descriptors, frames = DenseSIFT(sizes=[4])(torch.rand(2, 3, 20, 30))
    >>> tuple(descriptors.shape), frames[:2].tolist()
    ((2, 36, 128), [[6.0, 6.0, 4.0], [8.0, 6.0, 4.0]])
    """

    def __init__(
        self,
        sizes: Sequence[int] = (4, 6, 8, 10),
        step: int = 2,
        *,
        colour: bool = False,
        root: bool = False,
    ) -> None:
        from kornia.feature import DenseSIFTDescriptor

        super().__init__()
        if not sizes or min(*sizes, step) < 1:
            raise BrgpuError(f"Bin sizes and step must be positive, got {sizes} and {step}.")
        self.sizes = tuple(sizes)
        self.step = step
        self.colour = colour
        self.root = root
        with torch.random.fork_rng([]):  # its layers draw weights that it then overwrites
            self._histograms = DenseSIFTDescriptor().get_gradient_histograms

    def _offset(self, size: int) -> int:
        """Where the first bin lies, so that the centres are those of the largest size."""
        return math.floor(1.5 * (max(self.sizes) - size))

    def centres(self, pixels: int, size: int) -> Tensor:
        """Say where the descriptors of one bin size lie along one axis.

        Args:
            pixels: The image's height or width.
            size: One of `sizes`.

        Returns:
            (n,) float32 on the CPU: their 0-based centres in pixels, in rising order.
        """
        count = grid_length(pixels, size, self.step, self._offset(size))
        return self._offset(size) + 1.5 * size + self.step * torch.arange(count)

    @torch.no_grad()
    def grids(self, images: Tensor, *, int8: bool = False) -> Iterator[Tensor]:
        """Describe images one bin size at a time, which needs less memory than `forward`.

        Args:
            images: As for `forward`.
            int8: Give the descriptors scaled and rounded to int8, as the encoders use them.

        Yields:
            For each of `sizes`, (B, rows, columns, 128) descriptors, or 384 wide with `colour`.
            `centres` says where the rows and columns lie.
        """
        if images.ndim != 4 or images.shape[1] not in (1, 3):
            raise BrgpuError(f"Need images of shape (B, 1 or 3, H, W), got {tuple(images.shape)}.")
        images = images / 255 if images.dtype == torch.uint8 else images.float()
        if self.colour:
            images = images.expand(-1, 3, -1, -1)
        elif images.shape[1] == 3:
            images = to_grey(images)
        images = images.contiguous()
        for size in self.sizes:
            maps = self._orientation_maps(images, sigma=size / 6)
            yield sift_pool(maps, size, self.step, self._offset(size), root=self.root, int8=int8)

    def _orientation_maps(self, images: Tensor, sigma: float) -> Tensor:
        """(B, C, H, W) -> (B, C, 8, H, W): the smoothed images' gradients, by orientation."""
        height, width = images.shape[2:]
        radius = math.ceil(4 * sigma)
        offsets = torch.arange(-radius, radius + 1, device=images.device)
        gaussian = torch.softmax(-0.5 * (offsets / sigma) ** 2, 0)
        planes = blur(images, gaussian).view(-1, 1, height, width)
        # kornia makes some twenty temporaries the size of its input.
        together = max(1, scratch_bytes(images.device) // (80 * height * width))
        parts = [self._histograms(part) for part in planes.split(together)]
        maps = parts[0] if len(parts) == 1 else torch.cat(parts)
        return maps.unflatten(0, images.shape[:2])

    def _frames(self, height: int, width: int, size: int) -> Tensor:
        y, x = torch.meshgrid(self.centres(height, size), self.centres(width, size), indexing="ij")
        return torch.stack([x, y, torch.full_like(x, size)], -1).flatten(0, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Describe a batch of images. No gradient flows through this.

        Args:
            images: (B, 1 or 3, H, W), as floats in [0, 1] or as uint8.

        Returns:
            descriptors: (B, N, 128) float32, or 384 wide with `colour`; by size, then row, then
                column. Each has unit length, or is zero where the contrast is low.
            frames: (N, 3) float32, in pixels: the centre's 0-based x and y, and the bin size.
        """
        grids = [grid.flatten(1, 2) for grid in self.grids(images)]
        height, width = images.shape[2:]
        frames = torch.cat([self._frames(height, width, size) for size in self.sizes])
        descriptors = large_empty((len(images), len(frames), grids[0].shape[2]), images.device)
        return torch.cat(grids, 1, out=descriptors), frames.to(images.device)
