"""The one batched pass: decoding in threads, while the device works on the images before."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from brgpu.errors import BrgpuError, ImageError
from brgpu.images.decode import Fit
from brgpu.images.load import ImageLike, Photo, in_background, load_image
from brgpu.kernels.runtime import scratch_bytes

T = TypeVar("T")
U = TypeVar("U")

#: From (B, 3, H, W) uint8 images to one result for each.
Extract = Callable[[Tensor], Tensor]


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lists of `size` items, and a last, shorter one."""
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def batch_size(device: torch.device) -> int:
    """How many images to gather for `extract_all`."""
    return max(8, scratch_bytes(device) >> 23)


def shrinking(work: Callable[[list[T]], Iterable[U]], items: Sequence[T], size: int) -> list[U]:
    """`work` on batches of `size` items, or half as many whenever the card runs out of memory."""
    results: list[U] = []
    while len(results) < len(items):
        batch = list(items[len(results) : len(results) + size])
        try:
            results += list(work(batch))
        except torch.OutOfMemoryError as error:
            if not (size := len(batch) // 2):
                raise BrgpuError(
                    "The GPU has too little free memory for even one image."
                ) from error
    return results


def by_shape(
    work: Callable[[list[Tensor]], Iterable[U]],
    tensors: Sequence[Tensor],
    cost: int,
    device: torch.device,
) -> list[U]:
    """`work` on batches of one shape, given the bytes of scratch that it needs for each number."""
    groups = defaultdict(list)
    results: dict[int, U] = {}
    for i, tensor in enumerate(tensors):
        groups[tensor.shape].append(i)
    for shape, members in groups.items():
        size = max(1, scratch_bytes(device) // (cost * shape.numel()))
        results |= dict(
            zip(members, shrinking(work, [tensors[i] for i in members], size), strict=True)
        )
    return [results[i] for i in range(len(tensors))]


def extract_all(extract: Extract, photos: Sequence[Photo], device: torch.device) -> list[Tensor]:
    """Run `extract` on photos of mixed sizes."""

    def work(batch: list[Tensor]) -> Tensor:
        # From pinned memory the copy does not hold up the host, which goes on decoding.
        pinned = device.type == "cuda"
        out = torch.empty(len(batch), *batch[0].shape, dtype=torch.uint8, pin_memory=pinned)
        return extract(torch.stack(batch, out=out).to(device, non_blocking=True))

    return by_shape(work, [photo.pixels for photo in photos], 16, device)


def extract_stream(
    extract: Extract, sources: Iterable[ImageLike | ImageError], fit: Fit, device: torch.device
) -> Iterator[tuple[Photo, Tensor] | ImageError]:
    """For each source, in order: its photo and result, or why it cannot be read."""
    loaded = in_background(lambda source: load_image(source, fit), sources)  # type: ignore[arg-type]
    for chunk in chunks(loaded, batch_size(device)):
        results = iter(extract_all(extract, [p for p in chunk if isinstance(p, Photo)], device))
        for photo in chunk:
            yield (photo, next(results)) if isinstance(photo, Photo) else photo
