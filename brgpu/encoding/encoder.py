"""What an index needs of an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.images.decode import Size
from brgpu.images.load import ImageLike
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle


class Encoder(ABC):
    """Turns an image into one vector of unit length. All its state is in `bundle`."""

    #: Whether every entry is +-1/sqrt(dim), so that a vector can be stored as bits.
    binary: ClassVar[bool] = False

    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        self.bundle, self.device = bundle.to(device), device
        self.name: str = bundle.settings["name"]
        self.dim: int = bundle.settings["dim"]

    def __reduce__(self) -> tuple[type[Self], tuple[Bundle, torch.device]]:
        """A pickle or a copy holds the state, and nothing that was derived from it."""
        return type(self), (self.bundle, self.device)

    @classmethod
    @abstractmethod
    def fit(cls, name: str, sources: Sequence[ImageLike], device: torch.device, seed: int) -> Self:
        """Learn what the encoder needs from some of `sources`."""

    @abstractmethod
    def fit_size(self, size: Size) -> Size:
        """The size at which `encode` wants an image."""

    @abstractmethod
    def encode(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) uint8 -> (B, dim) float32."""

    @property
    def reads_text(self) -> bool:
        """Whether `encode_text` works."""
        return False

    def encode_text(self, text: str) -> Tensor:
        """The (dim,) vector of some words."""
        raise BrgpuError(
            f"The {self.name} encoder cannot read words. Give example pictures (--like), fetch "
            "some from the web (--web commons), or index with siglip."
        )

    @cached_property
    def identity(self) -> str:
        """Its name and fingerprint. Vectors can be compared only if these are equal."""
        return f"{self.name} [{self.bundle.fingerprint()[:16]}]"

    def save(self, path: PathLike) -> None:
        """Write a file that `Index.build` takes as its `encoder`."""
        self.bundle.save(path, "encoder")
