"""Pictures as a browser can show them."""

import io
import os
from typing import Literal

import torch

import brgpu
from brgpu.images.load import ImageLike, load_image, longest_side
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache

Side = Literal["thumbnail", "picture", "full"]
#: x0, y0, x1, y1 in whole pixels of the upright original.
Window = tuple[int, int, int, int]

_PIXELS: dict[Side, int] = {"thumbnail": 360, "picture": 1800, "full": 8000}


def preview(image: ImageLike, side: Side) -> bytes:
    """Return an upright JPEG of any picture."""
    picture = load_image(image, longest_side(_PIXELS[side])).to_pil()
    picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer.getvalue()


def item_preview(hit: brgpu.Hit, side: Side, window: Window | None, cache: Cache) -> bytes:
    """Return the `preview` of an item or of a part of it. The smaller sizes are cached."""
    os.stat(hit)  # a file that is gone has no preview
    image = brgpu.Crop(hit, window) if window else hit
    if side == "full":
        return preview(image, side)

    def make() -> Bundle:
        jpeg = bytearray(preview(image, side))
        return Bundle({}, {"jpeg": torch.frombuffer(jpeg, dtype=torch.uint8)})

    name = "-".join(map(str, [hit.key, _PIXELS[side], *(window or ())]))
    return cache.get_or_make(name, make).tensors["jpeg"].numpy().tobytes()
