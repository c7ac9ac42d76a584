"""The base of the encoders that an index can restore by itself."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from brgpu.devices import Device, choose_device
from brgpu.encoding.encoder import Encoder
from brgpu.images.load import ImageLike
from brgpu.storage.bundle import Bundle


class BuiltIn(Encoder):
    """One of brgpu's encoders. All its state is in `bundle`, whose settings have `name` and `dim`.

    Its `encode` and `encode_text` give float32 vectors of unit length, which need no check.
    """

    def __reduce__(self) -> tuple[type[Self], tuple[Bundle, torch.device]]:
        """A pickle or a copy holds the state, and nothing that was derived from it."""
        return type(self), (self.bundle, self.device)

    def __call__(self, images: Tensor) -> Tensor:
        return self.encode(images)

    def text_vector(self, text: str) -> Tensor:
        return self.encode_text(text)

    @cached_property
    def identity(self) -> str:
        return f"{self.name} [{self.bundle.fingerprint()[:16]}]"

    def to(self, device: Device) -> Self:
        device = choose_device(device)
        return self if device == self.device else type(self)(self.bundle, device)

    def record(self) -> Bundle:
        return self.bundle


class Fitted(BuiltIn):
    """An encoder that is learned from the photos of a collection."""

    @classmethod
    @abstractmethod
    def fit(cls, name: str, images: Sequence[ImageLike], device: torch.device, seed: int) -> Self:
        """Learn the encoder that has this `name` in the registry from some of `images`."""
