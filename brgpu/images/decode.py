"""Image files to upright RGB pixels."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from brgpu.errors import BrgpuError, ImageError, number_from_environment
from brgpu.images.colour import from_array, to_rgb
from brgpu.images.walk import RAW_SUFFIXES

Size = tuple[int, int]
#: From an image's upright (width, height) to the size that it is wanted at.
Fit = Callable[[Size], Size]

#: In the metadata of pictures that brgpu draws, so that they are never indexed.
EXPORT_MARK = "Drawn by brgpu"

_FORMATS = (
    "JPEG",
    "PNG",
    "WEBP",
    "TIFF",
    "GIF",
    "BMP",
    "PPM",
    "AVIF",
    "HEIF",
    "JPEG2000",
    "PSD",
    "TGA",
)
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
_huge_lock, _guard_lock = threading.Lock(), threading.Lock()
_saved_guards: list[int | None] = []

log = logging.getLogger("brgpu")


@cache
def _formats() -> list[str]:
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def _own_size_limit() -> Iterator[None]:
    """Lift Pillow's process-wide pixel limit while any thread is in here: `check_size` is ours."""
    with _guard_lock:
        _saved_guards.append(Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        with _guard_lock:
            Image.MAX_IMAGE_PIXELS = _saved_guards.pop()


def check_size(pixels: int) -> None:
    """Refuse a picture from its header."""
    limit = number_from_environment("BRGPU_MAX_MEGAPIXELS", 1000)
    if pixels > limit * 1e6:
        raise BrgpuError(
            f"{pixels / 1e6:,.0f} megapixels is over the limit of {limit:,g} (BRGPU_MAX_MEGAPIXELS)"
        )


def _open_unusual(path: str) -> Image.Image:
    """Open a TIFF that Pillow has no mode for, such as floating-point RGB; else say why not."""
    with open(path, "rb") as file:
        start = file.read(12)
    if start[:2] in (b"II", b"MM"):
        import tifffile

        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            check_size(page.imagewidth * page.imagelength)
            values = page.asarray()
            image = from_array(np.moveaxis(values, 0, -1) if page.axes == "SYX" else values)
            turn = _TURNS.get(page.tags.valueof(ExifTags.Base.Orientation, 1))
            return image if turn is None else image.transpose(turn)
    if start[4:10] in (b"ftyphe", b"ftypmi") and "HEIF" not in _formats():
        raise BrgpuError("no decoder for HEIC; install brgpu's 'heic' extra")
    raise BrgpuError("not an image, or no decoder for its format" if start else "empty file")


def _is_deep_and_planar(image: Image.Image) -> bool:
    tags = getattr(image, "tag_v2", {})
    planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    return planar and max(tags.get(ExifTags.Base.BitsPerSample, (8,))) > 8


def refuse_raw(path: str) -> str:
    """`path`, unless it is a camera's RAW file, of which Pillow would give the thumbnail."""
    if os.path.splitext(path)[1].lower() in RAW_SUFFIXES:
        raise ImageError(path, "no decoder for camera RAW files")
    return path


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    """Read a file's header. Whatever fails within the block becomes an `ImageError`."""
    refuse_raw(path)
    try:
        with _own_size_limit():
            try:
                image: Image.Image = Image.open(path, formats=_formats())
            except UnidentifiedImageError:
                image = _open_unusual(path)
            if _is_deep_and_planar(image):  # Pillow misreads these
                image.close()
                image = _open_unusual(path)
            with image:
                check_size(image.width * image.height)
                yield image
    except Exception as error:  # decoders raise all kinds on damaged files
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise ImageError(path, " ".join(reason.split())) from error


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8, that is left to apply. Pillow turns TIFFs itself."""
    if image.format != "TIFF":
        with suppress(SyntaxError, ValueError):  # viewers ignore broken EXIF too
            if (value := image.getexif().get(ExifTags.Base.Orientation)) in _TURNS:
                return int(value)
    return 1


def upright_size(image: Image.Image) -> Size:
    """(width, height) as a viewer shows it."""
    return image.size[::-1] if orientation(image) > 4 else image.size


def _with_low_bytes(image: Image.Image) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour, which leaves 12-bit data nearly black.

    Reading the file again with the byte order swapped gives the low bytes.
    """
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or not image.filename:
        return image
    tiles = image.tile
    modes = [t.args if isinstance(t.args, str) else t.args[0] if t.args else None for t in tiles]
    if not all(isinstance(m, str) and m.startswith("RGB") and ";16" in m for m in modes):
        return image
    high = np.asarray(image)
    if high[..., :3].max() >= 64:
        return image
    swap = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    with Image.open(image.filename) as again:
        again.tile = [
            t._replace(args=other if isinstance(t.args, str) else (other, *(t.args or ())[1:]))
            for t, other in zip(tiles, (str(m)[:-1] + swap[str(m)[-1]] for m in modes), strict=True)
        ]
        return from_array(high.astype(np.uint16) << 8 | np.asarray(again))


def make_upright(image: Image.Image, fit: Fit | None, *, own: bool) -> tuple[Image.Image, Size]:
    """The upright RGB image at the size `fit` asks for, and its full upright size.

    If the image is our `own`, freshly opened, a JPEG is decoded at a fraction of its size.
    """
    with _huge_lock if image.width * image.height > _HUGE else nullcontext():
        deep = _with_low_bytes(image) if own else image  # before EXIF, which may load the pixels
        turn, full = orientation(image), upright_size(image)
        wanted = fit(full) if fit else full
        wanted = wanted[::-1] if turn > 4 else wanted
        drafted = image.draft(None, wanted) if own else None
        image = to_rgb(deep)
        image.load()
        image = image.resize(wanted, Image.Resampling.BICUBIC, drafted[1] if drafted else None, 3.0)
    return image.transpose(_TURNS[turn]) if turn > 1 else image, full


def _is_marked(image: Image.Image) -> bool:
    return image.info.get("comment") in (EXPORT_MARK, EXPORT_MARK.encode())


def was_drawn(path: str) -> bool:
    """Whether a file is a picture that brgpu drew."""
    with suppress(ImageError), opened(path) as image:
        return _is_marked(image)
    return False


def decode(path: str, fit: Fit | None = None) -> tuple[Image.Image, Size, bool]:
    """A file's `make_upright`, and whether brgpu drew it. Raises `ImageError`."""
    with opened(path) as image:
        if image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False):
            log.warning("%s has several frames or pages; only the first is used.", path)
        return *make_upright(image, fit, own=True), _is_marked(image)
