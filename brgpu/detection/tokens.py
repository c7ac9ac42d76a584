"""The detector's DINOv2 features: a frozen network's token for each patch."""

import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.detection.features import Features
from brgpu.detection.settings import Settings
from brgpu.errors import BrgpuError
from brgpu.features.pretrained import Model
from brgpu.images.decode import Size
from brgpu.storage.bundle import Bundle

#: A token is scaled to a standard deviation of this, and stored in bytes.
SPREAD = 20.0
_WHOLE = 2500  # tokens; attention is quadratic, so larger images are cut into tiles
_TILE = 40  # tokens a side
_MARGIN = 4  # tokens that a tile sees beyond each edge


class _Span(NamedTuple):
    """A tile's extent along one axis.

    Attributes:
        pixels: The part of the image that it sees, with its margins.
        inner: Its tokens without those of the margins.
        place: Where those go among the image's tokens.
    """

    pixels: slice
    inner: slice
    place: slice


def _spans(length: int) -> Iterator[_Span]:
    """Cut an axis of `length` tokens into tiles."""
    count = math.ceil(length / _TILE)
    for start, stop in pairwise(length * i // count for i in range(count + 1)):
        first = max(0, start - _MARGIN)
        end = min(length, stop + _MARGIN)
        pixels = slice(first * Tokens.step, end * Tokens.step)
        yield _Span(pixels, slice(start - first, stop - first), slice(start, stop))


class Tokens(Features):
    """Each image keeps its shape, and is scaled to the area of a square of side `resolution`."""

    step = 14

    def __init__(self, model: Model, resolution: int) -> None:
        if not model.family.startswith("dinov2"):
            raise BrgpuError(f"A detector needs a DINOv2 model, and {model.name} is not one.")
        self.model = model
        self.resolution = resolution
        self.device = model.device

    @property
    def settings(self) -> dict[str, Any]:
        return {"features": "dinov2", "model": self.model.name, "resolution": self.resolution}

    @classmethod
    def choose(cls, settings: Settings, device: torch.device) -> "Tokens":
        """Return the features that `settings` ask for. The model is downloaded if need be."""
        advice = "Give its folder as --set model=FOLDER, or use --features sift, which needs none."
        return cls(Model.find(settings.model, device, advice), settings.resolution)

    def fit_size(self, size: Size) -> Size:
        scale = self.resolution / math.sqrt(size[0] * size[1]) / self.step
        most = (self.resolution // self.step) ** 2 // 2
        width, height = (self.step * max(2, min(most, round(side * scale))) for side in size)
        return width, height

    def grid(self, images: Tensor) -> Tensor:
        """Return the (B, H / 14, W / 14, D) int8 tokens of (B, 3, H, W) uint8 images."""
        rows, columns = (side // self.step for side in images.shape[2:])
        if rows * columns <= _WHOLE:
            tokens = self.model.vision.tokens(images).float()
            tokens = F.layer_norm(tokens, tokens.shape[3:]).mul_(SPREAD)
            return tokens.round_().clamp_(-127, 127).to(torch.int8)
        out = images.new_empty(len(images), rows, columns, self.model.dim, dtype=torch.int8)
        for y, x in product(_spans(rows), _spans(columns)):
            tile = self.grid(images[:, :, y.pixels, x.pixels])
            out[:, y.place, x.place] = tile[:, y.inner, x.inner]
        return out

    def extract(self, images: Tensor, mirror: bool = False) -> Tensor:
        """Return (B, 1 + mirror, D, H / 14, W / 14) int8 tokens."""
        views = [images, images.flip(3)] if mirror else [images]
        return torch.stack([self.grid(view) for view in views], 1).permute(0, 1, 4, 2, 3)

    def bundle(self) -> Bundle:
        return Bundle({"name": "dinov2", "model": self.model.settings, "side": self.resolution})

    @classmethod
    def from_bundle(cls, bundle: Bundle, device: torch.device) -> "Tokens":
        """Restore it. The network is loaded when it is first needed."""
        return cls(Model(bundle.settings["model"], device), bundle.settings["side"])
