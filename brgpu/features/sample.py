"""Random descriptors from a collection, to fit a vocabulary or a mixture on."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import torch
from torch import Tensor

from brgpu.errors import BrgpuError, ImageError
from brgpu.features.batches import Extract, extract_stream
from brgpu.images.decode import Fit
from brgpu.images.load import ImageLike
from brgpu.progress import progress


def shuffled(sources: Sequence[ImageLike], seed: int) -> list[ImageLike]:
    """Return `sources` in a random order."""
    return random.Random(seed).sample(list(sources), len(sources))


def sample_results(
    extract: Extract[Tensor],
    sources: Sequence[ImageLike],
    fit: Fit,
    device: torch.device,
    images: int,
) -> list[Tensor]:
    """Return what `extract` gives for the first `images` of `sources` that can be read."""
    errors: list[ImageError] = []

    def readable() -> Iterable[Tensor]:
        for result in extract_stream(extract, sources, fit, device):
            if isinstance(result, ImageError):
                errors.append(result)
            elif not result.photo.drawn:
                yield result.output

    samples = list(
        progress(islice(readable(), images), "Sampling features", min(images, len(sources)))
    )
    if not samples:
        raise BrgpuError(f"No image could be read. {errors[0] if errors else ''}".strip())
    return samples


def sample_descriptors(
    grids: Callable[[Tensor], Iterable[Tensor]],
    sources: Sequence[ImageLike],
    fit: Fit,
    device: torch.device,
    *,
    count: int,
    images: int,
    seed: int,
) -> Tensor:
    """Draw about (count, D) descriptors from the first `images` of `sources` that can be read."""
    generator = torch.Generator().manual_seed(seed)
    per_image = math.ceil(count / max(1, min(images, len(sources))))

    def pick(batch: Tensor) -> Tensor:
        flat = torch.cat([grid.flatten(1, 2) for grid in grids(batch)], 1)
        size = min(per_image, flat.shape[1])
        return flat[:, torch.randint(flat.shape[1], (size,), generator=generator).to(device)]

    return torch.cat(sample_results(pick, sources, fit, device, images))
