"""Decoded samples, handled a strip at a time so that a huge image is never copied whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from brgpu.images.colour import Levels, Samples, find_levels, on_white, to_bytes

Size = tuple[int, int]
Region = tuple[float, float, float, float]

_STRIP = 2**20  # pixels
_REDUCING_GAP = 3  # Pillow's: averaging down to three times the size first changes nothing visible


class BilinearSize(NamedTuple):
    """A size to be reached by a bilinear filter, as some networks want. The usual is bicubic."""

    width: int
    height: int


def turned(size: Size) -> Size:
    """Swap the width and the height."""
    return BilinearSize(*size[::-1]) if isinstance(size, BilinearSize) else size[::-1]


def least_source(size: Size) -> Size:
    """Return the least size to decode a JPEG at, in order to reach `size`.

    The decoder shrinks more sharply than a bilinear filter, so that must do some of the shrinking.
    """
    width, height = size
    return (width * 3 // 2, height * 3 // 2) if isinstance(size, BilinearSize) else size


def strips(size: Size, multiple: int = 1) -> Iterator[range]:
    """The rows of each strip of an image. All but the last have a `multiple` of rows."""
    width, height = size
    step = max(1, _STRIP // (width * multiple)) * multiple
    return (range(top, min(top + step, height)) for top in range(0, height, step))


def cut(image: Image.Image, rows: range) -> Image.Image:
    """Copy some rows of an image. Unlike `Image.crop`, this ignores Pillow's size limit."""
    if len(rows) == image.height:
        return image
    strip = Image.new(image.mode, (image.width, len(rows)), None)
    strip.paste(image, (0, -rows.start))
    if image.mode in ("P", "PA") and image.palette:
        strip.putpalette(image.getpalette(image.palette.mode) or [], image.palette.mode)
    strip.info = image.info
    return strip


@dataclass(frozen=True)
class Raster:
    """An image's samples as they were decoded, before any turn or conversion.

    Attributes:
        pixels: A loaded image, or (H, W, C) samples of a kind that Pillow has no mode for.
        low_bytes: Where `pixels` has only the high bytes of 16-bit colour, the rest.
    """

    pixels: Image.Image | Samples
    low_bytes: Image.Image | None = None

    @property
    def size(self) -> Size:
        """The (width, height) as stored, in pixels."""
        if isinstance(self.pixels, Image.Image):
            return self.pixels.size
        return self.pixels.shape[1], self.pixels.shape[0]

    def samples(self, rows: range) -> Image.Image | Samples:
        """Return some rows: an image if they have 8 bits or fewer, else an (H, W, C) array."""
        if not isinstance(self.pixels, Image.Image):
            values = self.pixels[rows.start : rows.stop]
            return _from_bytes(values) if values.dtype == np.uint8 else values
        strip = cut(self.pixels, rows)
        if self.low_bytes:
            return np.asarray(strip).astype(np.uint16) << 8 | np.asarray(cut(self.low_bytes, rows))
        return np.atleast_3d(np.asarray(strip)) if strip.mode.startswith(("I", "F")) else strip

    def _arrays(self) -> Iterator[Samples]:
        return (np.asarray(self.samples(rows)) for rows in strips(self.size))

    @cached_property
    def _colour_levels(self) -> Levels:
        return find_levels(part[..., : 3 if part.shape[2] > 2 else 1] for part in self._arrays())

    @cached_property
    def _alpha_levels(self) -> Levels:
        return find_levels(part[..., -1] for part in self._arrays())

    def _opaque(self, rows: range) -> Image.Image:
        values = self.samples(rows)
        if isinstance(values, Image.Image):
            return on_white(values)
        if values.shape[2] in (2, 4):  # alpha has levels of its own
            colour = to_bytes(values[..., :-1], self._colour_levels)
            scaled = np.dstack([colour, to_bytes(values[..., -1], self._alpha_levels)])
        else:
            scaled = to_bytes(values, self._colour_levels)
        if isinstance(self.pixels, Image.Image) and "transparency" in self.pixels.info:
            scaled[(values == self.pixels.info["transparency"]).all(2)] = 255
        return on_white(_from_bytes(scaled))

    def resized(self, size: Size, region: Region | None = None) -> Image.Image:
        """The image, or a `region` of it, at `size`: opaque, 8-bit, and RGB, L or CMYK."""
        image = self.pixels
        if (
            isinstance(image, Image.Image)
            and image.mode in ("RGB", "L", "CMYK")
            and not (self.low_bytes or image.has_transparency_data)
        ):
            return _resize(image, size, region)
        width, height = self.size
        # Each strip is made opaque and averaged down by these whole factors before it is kept.
        across = max(1, width // (size[0] * _REDUCING_GAP))
        down = max(1, height // (size[1] * _REDUCING_GAP))
        reduced = None
        for rows in strips(self.size, down):
            strip = self._opaque(rows).reduce((across, down))
            if reduced is None:
                reduced = Image.new(strip.mode, (strip.width, math.ceil(height / down)), None)
            reduced.paste(strip, (0, rows.start // down))
        assert reduced is not None
        return _resize(reduced, size, (0, 0, width / across, height / down))


def _resize(image: Image.Image, size: Size, region: Region | None) -> Image.Image:
    if image.size == size and region in (None, (0, 0, *size)):
        return image  # Pillow would copy it
    smooth = isinstance(size, BilinearSize)
    resampling = Image.Resampling.BILINEAR if smooth else Image.Resampling.BICUBIC
    return image.resize(size, resampling, region, _REDUCING_GAP)


def _from_bytes(values: Samples) -> Image.Image:
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
