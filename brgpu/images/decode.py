"""Image files to upright sRGB pixels."""

import io
import logging
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import IO

import numpy as np
from PIL import Image

from brgpu.errors import BrgpuError, ImageError
from brgpu.images import jpeg
from brgpu.images.formats import UnusualTiff, open_image
from brgpu.images.metadata import orientation, upright_size
from brgpu.images.pillow import ImageFile, check_size, ordinary
from brgpu.images.profiles import profile_of, to_srgb
from brgpu.images.raster import Raster, Size, cut, least_source, strips, turned
from brgpu.images.walk import RAW_SUFFIXES

__all__ = [
    "EXPORT_MARK",
    "Fit",
    "Size",
    "Still",
    "decoding",
    "note_further_frames",
    "opened",
    "orientation",
    "refuse_raw",
    "upright_size",
    "was_drawn",
]

#: From an image's upright (width, height) to the size that it is wanted at.
Fit = Callable[[Size], Size]

#: In the metadata of pictures that brgpu draws, so that they are never indexed.
EXPORT_MARK = "Drawn by brgpu"

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HUGE = 100_000_000  # pixels; such images are decoded one at a time
_huge_lock = threading.Lock()
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

log = logging.getLogger("brgpu")


def refuse_raw(path: str) -> str:
    """Return `path`, or raise for a camera's RAW file, of which Pillow would give the thumbnail."""
    if os.path.splitext(path)[1].lower() in RAW_SUFFIXES:
        raise ImageError(path, "no decoder for camera RAW files")
    return path


def _raw_mode(tile: "ImageFile._Tile") -> str:
    """Pillow's name for the layout of a tile's bytes, such as "RGB;16B"."""
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _is_deep_colour(image: Image.Image) -> bool:
    """Whether a file that is not yet decoded holds 16-bit RGB or RGBA."""
    modes = [_raw_mode(tile) for tile in getattr(image, "tile", [])]
    return bool(modes) and all(mode.startswith("RGB") and ";16" in mode for mode in modes)


def _is_dark(image: Image.Image) -> bool:
    """Whether the high bytes of 16-bit colour leave room for 14 bits or fewer."""
    return all(np.asarray(cut(image, rows))[..., :3].max() < 64 for rows in strips(image.size))


def _low_bytes(file: IO[bytes]) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour. With the byte order swapped it keeps the low."""
    image = open_image(file)
    assert isinstance(image, ImageFile.ImageFile)
    for place, tile in enumerate(image.tile):
        mode = _raw_mode(tile)
        swapped = mode[:-1] + _OTHER_BYTE_ORDER[mode[-1]]
        args = (swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
        image.tile[place] = tile._replace(args=args)
    image.load()
    return ordinary(image)


class Still:
    """An image whose header has been read. Its pixels are decoded when needed, and only once.

    Args:
        image: From `open_image`, or one of the caller's, which is then not changed.
        file: What `open_image` was given, if it was used.

    Attributes:
        orientation: The EXIF orientation, 1 to 8, that `upright` applies.
        size: The upright (width, height), in pixels.
        profile: The declared colour space, or None for sRGB.
    """

    def __init__(self, image: Image.Image, file: IO[bytes] | None = None) -> None:
        if file is None:
            image.load()  # a PNG's metadata may follow its pixels
        self.image = image
        self.file = file
        self.orientation = orientation(image)
        self.size = upright_size(image)
        self.profile = profile_of(image)
        self._raster: Raster | None = None

    @property
    def drawn(self) -> bool:
        """Whether it is a picture that brgpu drew."""
        return _is_marked(self.image)

    @property
    def raster(self) -> Raster:
        """The decoded samples."""
        if self._raster is None:
            self._raster = self._decode()
        return self._raster

    def _decode(self) -> Raster:
        if isinstance(self.image, UnusualTiff):
            return Raster(self.image.samples())
        deep = _is_deep_colour(self.image)
        self.image.load()
        image = ordinary(self.image)
        if deep and self.file and _is_dark(image):  # 12-bit data would be nearly black
            return Raster(image, _low_bytes(self.file))
        return Raster(image)

    def upright(self, fit: Fit | None) -> Image.Image:
        """The RGB image as a viewer shows it, at the size that `fit` asks for.

        If a file's `raster` has not been used yet, a JPEG is decoded at a fraction of its size,
        and a HEIC from its thumbnail if that is large enough.
        """
        wanted = fit(self.size) if fit else self.size
        if self.orientation > 4:  # these swap width and height
            wanted = turned(wanted)
        drafted = self.image.draft(None, least_source(wanted)) if self.file else None
        region = drafted[1] if drafted else None  # the reduced image, less its padding
        image = to_srgb(self.raster.resized(wanted, region), self.profile)
        return image.transpose(_TURNS[self.orientation]) if self.orientation > 1 else image


def _reason(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "there is not enough memory to decode it"
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(reason.split())


@contextmanager
def _reading(path: str) -> Iterator[IO[bytes]]:
    refuse_raw(path)
    try:
        with open(path, "rb") as file:
            yield file
    except Exception as error:  # decoders raise all kinds on damaged files
        raise ImageError(path, _reason(error)) from error


def _header(file: IO[bytes]) -> Image.Image:
    image = open_image(file)
    check_size(image.width * image.height)
    return image


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    """Read a file's header. Whatever fails within the block becomes an `ImageError`."""
    with _reading(path) as file:
        yield _header(file)


@contextmanager
def decoding(path: str) -> Iterator[Still]:
    """Open a file for its pixels. Whatever fails within the block becomes an `ImageError`."""
    with _reading(path) as file:
        image = _header(file)
        pixels = image.width * image.height
        with _huge_lock if pixels > _HUGE else nullcontext():
            source = file
            if isinstance(image, ImageFile.ImageFile) and image.format == "JPEG":
                file.seek(0)
                source = io.BytesIO(jpeg.with_end(file.read()))
                image.fp = source
            try:
                yield Still(image, source)
            except MemoryError:
                raise BrgpuError(f"not enough memory for {pixels / 1e6:,.0f} megapixels") from None


def note_further_frames(path: str, image: Image.Image) -> None:
    """Say so if a file has more than the frame that is used. A PSD's layers are not frames."""
    with suppress(OSError, EOFError, IndexError, struct.error):  # the rest may be cut off
        if image.format != "PSD" and getattr(image, "is_animated", False):
            log.warning("%s has several frames or pages; only the first is used.", path)


def was_drawn(path: str) -> bool:
    """Whether a file is a picture that brgpu drew."""
    with suppress(ImageError), opened(path) as image:
        return _is_marked(image)
    return False


def _is_marked(image: Image.Image) -> bool:
    return image.info.get("comment") in (EXPORT_MARK, EXPORT_MARK.encode())
