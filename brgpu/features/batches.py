"""The one stream of images: threads load the next ones while the device works on a batch.

Each item of a stream is `Keyed`: it carries the caller's own key through every step, and an
`ImageError` takes the place of its value if a step fails. Every step keeps the order.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from brgpu.errors import BrgpuError, ImageError
from brgpu.images.decode import Fit
from brgpu.images.load import ImageLike, Photo, in_background, load_image
from brgpu.kernels.runtime import scratch_bytes

K = TypeVar("K")
T = TypeVar("T")
U = TypeVar("U")

#: From (B, 3, H, W) uint8 images to one output for each.
Extract = Callable[[Tensor], Iterable[U]]

_SCRATCH_PER_IMAGE = 2**23  # bytes
_SCRATCH_PER_PIXEL_VALUE = 16  # bytes


class Keyed(NamedTuple, Generic[K, T]):
    """One item of a stream.

    Attributes:
        key: Whatever the caller wants to know the item by. No step looks at it.
        value: What the last step made of the item, or why the item cannot be read.
    """

    key: K
    value: T | ImageError


class Extracted(NamedTuple, Generic[U]):
    """A loaded image, and the output of an `Extract` function for it, on the device."""

    photo: Photo
    output: U


def map_in_threads(work: Callable[[T], U], items: Iterable[Keyed[K, T]]) -> Iterator[Keyed[K, U]]:
    """Apply `work` to each value in threads, a few items ahead of the consumer."""

    def attempt(item: Keyed[K, T]) -> Keyed[K, U]:
        if isinstance(item.value, ImageError):
            return Keyed(item.key, item.value)
        try:
            return Keyed(item.key, work(item.value))
        except ImageError as error:
            return Keyed(item.key, error)

    for result in in_background(attempt, items):
        assert not isinstance(result, ImageError)
        yield result


def map_in_batches(
    work: Callable[[list[T]], Iterable[U]], items: Iterable[Keyed[K, T]], size: int
) -> Iterator[Keyed[K, U]]:
    """Apply `work` to the values of `size` items at a time, leaving out those that are errors.

    `work` gives one result for each value, and is never called with an empty list.
    """
    for batch in chunks(items, size):
        values = [item.value for item in batch if not isinstance(item.value, ImageError)]
        results = iter(work(values) if values else ())
        for key, value in batch:
            yield Keyed(key, value if isinstance(value, ImageError) else next(results))


def extract_keyed(
    extract: Extract[U], images: Iterable[Keyed[K, ImageLike]], fit: Fit, device: torch.device
) -> Iterator[Keyed[K, Extracted[U]]]:
    """Load each image at the size that `fit` gives, and run `extract` on it on `device`.

    >>> images = [Keyed("dark", torch.zeros(3, 4, 6)), Keyed("lost", "no-such-file.jpg")]
    >>> brightest = lambda batch: batch.amax((1, 2, 3))
    >>> dark, lost = extract_keyed(brightest, images, lambda size: size, torch.device("cpu"))
    >>> dark.key, dark.value.photo.size, int(dark.value.output)
    ('dark', (6, 4), 0)
    >>> lost.key, isinstance(lost.value, ImageError)
    ('lost', True)
    """

    def extract_batch(photos: list[Photo]) -> Iterable[Extracted[U]]:
        return map(Extracted, photos, extract_all(extract, photos, device))

    loaded = map_in_threads(partial(load_image, fit=fit), images)
    return map_in_batches(extract_batch, loaded, batch_size(device))


def extract_stream(
    extract: Extract[U], images: Iterable[ImageLike | ImageError], fit: Fit, device: torch.device
) -> Iterator[Extracted[U] | ImageError]:
    """`extract_keyed` for a caller that needs no keys."""
    keyed = (Keyed[None, ImageLike](None, image) for image in images)
    return (item.value for item in extract_keyed(extract, keyed, fit, device))


def extract_all(extract: Extract[U], photos: Sequence[Photo], device: torch.device) -> list[U]:
    """Run `extract` on loaded photos of mixed sizes, and return one output for each."""

    def work(batch: list[Tensor]) -> Iterable[U]:
        # From pinned memory the copy does not hold up the host, which goes on decoding.
        pinned = device.type == "cuda"
        out = torch.empty(len(batch), *batch[0].shape, dtype=torch.uint8, pin_memory=pinned)
        return extract(torch.stack(batch, out=out).to(device, non_blocking=True))

    return by_shape(work, [photo.pixels for photo in photos], _SCRATCH_PER_PIXEL_VALUE, device)


def by_shape(
    work: Callable[[list[Tensor]], Iterable[U]],
    tensors: Sequence[Tensor],
    cost: int,
    device: torch.device,
) -> list[U]:
    """Apply `work` to batches of tensors of one shape, and return the results in the given order.

    `cost` is the scratch memory, in bytes, that `work` needs for each element of a tensor.
    """
    places_by_shape = defaultdict(list)
    for place, tensor in enumerate(tensors):
        places_by_shape[tensor.shape].append(place)
    results: dict[int, U] = {}
    for shape, places in places_by_shape.items():
        size = max(1, scratch_bytes(device) // (cost * shape.numel()))
        outputs = shrinking(work, [tensors[place] for place in places], size)
        results.update(zip(places, outputs, strict=True))
    return [results[place] for place in range(len(tensors))]


def shrinking(work: Callable[[list[T]], Iterable[U]], items: Sequence[T], size: int) -> list[U]:
    """Apply `work` to batches of `size` items. Halve them whenever the GPU runs out of memory."""
    results: list[U] = []
    while len(results) < len(items):
        batch = list(items[len(results) : len(results) + size])
        try:
            results += list(work(batch))
        except torch.OutOfMemoryError as error:
            size = len(batch) // 2
            if not size:
                raise BrgpuError(
                    "The GPU has too little free memory for even one image."
                ) from error
    return results


def batch_size(device: torch.device) -> int:
    """How many images to gather for one call of `extract_all`."""
    return max(8, scratch_bytes(device) // _SCRATCH_PER_IMAGE)


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` items. The last one may be shorter."""
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk
