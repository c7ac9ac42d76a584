"""Opening an image file by its content."""

import struct
from contextlib import suppress
from functools import cache
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from brgpu.errors import BrgpuError
from brgpu.images import isobmff, pillow, png
from brgpu.images.colour import Samples

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM", "AVIF", "JPEG2000", "PSD")
_BMP_PROFILE = struct.Struct("<14xI52x4s52xII")  # header size, colour space, offset, length


class UnusualTiff(Image.Image):
    """The header of a TIFF that Pillow has no mode for or misreads, such as floating-point RGB."""

    format = "TIFF as an array"

    def __init__(self, file: IO[bytes]) -> None:
        import tifffile

        super().__init__()
        file.seek(0)
        self._page = tifffile.TiffFile(file).pages.first
        self._size = (self._page.imagewidth, self._page.imagelength)
        self._mode = "RGB" if self._page.samplesperpixel > 2 else "L"
        self.info["icc_profile"] = self._page.iccprofile
        self.info["xmp"] = self._page.tags.valueof(ExifTags.Base.XMLPacket)
        exif = self.getexif()
        exif[ExifTags.Base.Orientation] = self._page.tags.valueof(ExifTags.Base.Orientation, 1)
        dates = self._page.tags.valueof(ExifTags.IFD.Exif, {})
        exif[ExifTags.Base.DateTimeOriginal] = dates.get("DateTimeOriginal")

    def samples(self) -> Samples:
        """Decode the first page."""
        values = self._page.asarray()
        if self._page.axes == "SYX":  # the channels come first
            values = np.moveaxis(values, 0, -1)
        values = np.atleast_3d(values)
        if values.ndim > 3 or values.shape[2] > 4 or values.dtype.kind not in "buif":
            raise BrgpuError(f"{values.dtype} samples of shape {values.shape} are not a picture")
        return values


@cache
def readable_formats() -> list[str]:
    """Pillow's names of the formats that can be read here, in the order in which they are tried."""
    pillow.Image.init()
    names = [name for name in _PILLOW_FORMATS if name in pillow.Image.OPEN]
    with suppress(ImportError):
        import pillow_heif  # noqa: F401

        names.append("HEIF")
    return [*names, "TGA"]  # it has no signature


def _open_as(name: str, file: IO[bytes], start: bytes) -> Image.Image | None:
    """Read the header as that of one format, or return None if its signature is another's."""
    if name == "HEIF":
        from pillow_heif import HeifImageFile

        return HeifImageFile(file) if start[4:8] == b"ftyp" else None
    factory, accept = pillow.Image.OPEN[name]
    if accept and accept(start) is not True:
        return None
    if name == "JPEG":  # the further pictures of an MPO file are not looked at
        return pillow.JpegImagePlugin.JpegImageFile(file)
    if name == "PNG":
        return png.open_png(file)
    return factory(file, "")


def _bmp_colour_info(file: IO[bytes]) -> dict[str, object]:
    file.seek(0)
    fields = file.read(_BMP_PROFILE.size).ljust(_BMP_PROFILE.size)
    header_size, space, offset, length = _BMP_PROFILE.unpack(fields)
    if header_size < 124 or space != b"DEBM":  # only version 5 can embed a profile
        return {}
    file.seek(14 + offset)
    return {"icc_profile": file.read(length)}


def _colour_info(name: str, file: IO[bytes]) -> dict[str, object]:
    """The colour space of the formats whose declaration Pillow passes over."""
    if name in ("AVIF", "HEIF"):
        return isobmff.Heif(file).colour_info()
    if name == "JPEG2000":
        return isobmff.colour_info(isobmff.jp2_header(file))
    return _bmp_colour_info(file) if name == "BMP" else {}


def _is_deep_and_planar(image: Image.Image) -> bool:
    """Whether a TIFF stores channels of over 8 bits one after another, which Pillow misreads."""
    tags = getattr(image, "tag_v2", {})
    planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    return planar and max(tags.get(ExifTags.Base.BitsPerSample, (8,))) > 8


def open_image(file: IO[bytes]) -> Image.Image:
    """Read the header of a file, which must stay open until the pixels have been decoded.

    Once it is loaded, `pillow.ordinary` makes the image fit for use with others.
    """
    file.seek(0)
    start = file.read(16)
    for name in readable_formats():
        file.seek(0)
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # Pillow's "not mine"
            image = _open_as(name, file, start)
            if image is not None:
                image.info.update(_colour_info(name, file).items())
                return UnusualTiff(file) if _is_deep_and_planar(image) else image
    if start[:2] in (b"II", b"MM"):  # TIFF's two byte orders
        return UnusualTiff(file)
    if start[4:10] in (b"ftyphe", b"ftypmi") and "HEIF" not in readable_formats():
        raise BrgpuError("no decoder for HEIC; install brgpu's 'heic' extra")
    if start.startswith((b"\xff\xd8\xff", png.SIGNATURE)):
        raise BrgpuError("its header is truncated or damaged, or of a kind that has no decoder")
    raise BrgpuError("not an image, or no decoder for its format" if start else "empty file")
