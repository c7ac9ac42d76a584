"""What a detector sees of an image: a grid of features, made once and cached by content."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from brgpu.errors import ImageError
from brgpu.features.batches import chunks, extract_stream
from brgpu.images.decode import Size
from brgpu.images.load import ImageLike, is_still_file
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache, file_digest


class Features(ABC):
    """From images to maps: tensors whose last two axes are rows and columns."""

    device: torch.device
    step: int  #: the side of a map's cell, in the working pixels that sets are measured in

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The fields of `Settings` that it fixes."""

    @abstractmethod
    def fit_size(self, size: Size) -> Size:
        """The size that an image is loaded at."""

    @abstractmethod
    def extract(self, images: Tensor, mirror: bool = False) -> Tensor:
        """(B, 3, H, W) uint8 -> (B, 1 + mirror, ...): each image's map, then its mirror image's."""

    @abstractmethod
    def bundle(self) -> Bundle:
        """Return its state."""

    @classmethod
    @abstractmethod
    def from_bundle(cls, bundle: Bundle, device: torch.device) -> "Features":
        """Restore it on `device`."""

    def cached(self, sources: Sequence[ImageLike], mirror: bool = False) -> Iterator[Tensor]:
        """`extract`, on the CPU, for each source. Files go through the disk cache."""
        cache = Cache("maps", self.bundle().fingerprint())

        def look_up(name: str | None) -> Tensor | None:
            entry = cache.get(name) if name else None
            return maps if entry and len(maps := entry.tensors["maps"]) > mirror else None

        for chunk in chunks(sources, 64):
            names = [file_digest(s) if is_still_file(s) else None for s in chunk]
            known = [look_up(name) for name in names]
            missing = (source for source, maps in zip(chunk, known, strict=True) if maps is None)
            fresh = extract_stream(
                partial(self.extract, mirror=mirror), missing, self.fit_size, self.device
            )
            for name, maps in zip(names, known, strict=True):
                if maps is None:
                    if isinstance(result := next(fresh), ImageError):
                        raise result
                    maps = result[1].cpu()
                    if name:
                        cache.put(name, Bundle({}, {"maps": maps}))
                yield maps
