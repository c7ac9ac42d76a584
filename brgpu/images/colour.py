"""Samples of any depth, and with any transparency, to opaque 8-bit images."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

#: (H, W, C) samples of any real type. With 2 or 4 channels, the last is alpha.
Samples = NDArray[np.generic]
_INTEGER_WHITES = (255, 1023, 4095, 16383, 65535)


class Levels(NamedTuple):
    """The sample values that stand for black and white."""

    black: float
    white: float


def find_levels(parts: Iterable[Samples]) -> Levels:
    """The levels of an image that is given in parts, such that nothing is clipped.

    White is the top of the smallest usual range that holds the data, so 12-bit data in a 16-bit
    file is not black. Data in no usual range is stretched from its least to its greatest value.
    """
    low = high = 0.0
    floating = False
    for part in parts:
        if part.dtype == np.uint8:
            return Levels(0, 255)
        floating = part.dtype.kind == "f"
        values = part[np.isfinite(part)] if floating else part
        low = min(low, float(values.min(initial=0)))
        high = max(high, float(values.max(initial=0)))
    if low < 0:
        return Levels(low, high)
    if high <= 1:
        return Levels(0, 1)
    if floating:
        return Levels(0, 255 if 64 < high <= 255 else high)
    return Levels(0, next((white for white in _INTEGER_WHITES if high <= white), high))


def to_bytes(values: Samples, levels: Levels) -> NDArray[np.uint8]:
    """Scale samples to uint8. A sample that is not a number becomes black."""
    if values.dtype == np.uint8:
        return values.view(np.uint8)
    black, white = levels
    samples = values.astype(np.float32)
    np.nan_to_num(samples, copy=False, nan=black, posinf=white, neginf=black)
    samples -= black
    samples *= 255 / max(white - black, 1e-30)
    return np.rint(samples, out=samples).astype(np.uint8)


def to_rgba(image: Image.Image) -> Image.Image:
    """Convert an 8-bit image to the mode RGBA."""
    if image.mode == "La":  # Pillow cannot convert it in one step
        image = image.convert("LA")
    return image if image.mode == "RGBA" else image.convert("RGBA")


def on_white(image: Image.Image) -> Image.Image:
    """Lay an 8-bit image on a white page. The result has the mode RGB, L or CMYK."""
    if image.has_transparency_data:
        image = to_rgba(image)
        page = Image.new("RGB", image.size, "white")
        page.paste(image, mask=image)
        return page
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")
