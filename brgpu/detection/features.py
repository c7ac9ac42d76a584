"""What a detector sees of an image: a grid of features, made once and cached by content."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from brgpu.errors import ImageError
from brgpu.features.batches import Keyed, chunks, extract_keyed
from brgpu.images.decode import Size
from brgpu.images.load import ImageLike, is_still_file
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache, file_digest


class Features(ABC):
    """Turns images into maps: tensors whose last two axes are rows and columns.

    Attributes:
        device: Where it runs.
        step: The side of a map's cell, in working pixels. Those are the pixels of the scaled image,
            in which the search measures its boxes.
    """

    device: torch.device
    step: int

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The fields of `Settings` that it fixes."""

    @abstractmethod
    def fit_size(self, size: Size) -> Size:
        """Return the width and height at which an image of this size is loaded."""

    @abstractmethod
    def extract(self, images: Tensor, mirror: bool = False) -> Tensor:
        """Describe (B, 3, H, W) uint8 images.

        Returns:
            (B, 1 + mirror, ...): each image's map, and then its mirror image's.
        """

    @abstractmethod
    def bundle(self) -> Bundle:
        """Return its state."""

    @classmethod
    @abstractmethod
    def from_bundle(cls, bundle: Bundle, device: torch.device) -> "Features":
        """Restore it on `device`."""

    def describe(self, images: Tensor, mirror: bool = False) -> Tensor:
        """Call `extract`, without the caller's autocast, which would change the maps."""
        with torch.autocast(self.device.type, enabled=False):
            return self.extract(images, mirror)

    def cached(self, sources: Iterable[ImageLike], mirror: bool = False) -> Iterator[Tensor]:
        """Yield what `extract` gives for each image, on the CPU. Files use the disk cache."""
        return self.cached_by_key((Keyed(source, source) for source in sources), mirror)

    def cached_by_key(
        self, images: Iterable[Keyed[ImageLike, ImageLike]], mirror: bool = False
    ) -> Iterator[Tensor]:
        """`cached` for images that may be loaded already. Each one's key is where it came from."""
        cache = Cache("maps", self.bundle().fingerprint())
        extract = partial(self.describe, mirror=mirror)

        def look_up(name: str | None) -> Tensor | None:
            entry = cache.get(name) if name else None
            if entry is None or len(entry.tensors["maps"]) < 1 + mirror:
                return None
            return entry.tensors["maps"]

        for chunk in chunks(images, 64):
            names = [file_digest(source) if is_still_file(source) else None for source, _ in chunk]
            known = [look_up(name) for name in names]
            missing = (image for image, maps in zip(chunk, known, strict=True) if maps is None)
            fresh = extract_keyed(extract, missing, self.fit_size, self.device)
            for name, maps in zip(names, known, strict=True):
                if maps is None:
                    result = next(fresh).value
                    if isinstance(result, ImageError):
                        raise result
                    maps = result.output.cpu()
                    if name:
                        cache.put(name, Bundle({}, {"maps": maps}))
                yield maps
