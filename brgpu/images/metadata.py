"""What a still's metadata says: which way is up, and when it was taken."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime

from PIL import ExifTags, Image

_EXIF_DATES = (ExifTags.Base.DateTimeOriginal, ExifTags.Base.DateTimeDigitized)
_XMP_DATES = (b"exif:DateTimeOriginal", b"photoshop:DateCreated", b"xmp:CreateDate")
_DATE = re.compile(r"\s*(\d{4})[-:/](\d\d)[-:/](\d\d)(?:[ T](\d\d):(\d\d)(?::(\d\d))?)?")
_FIRST_PHOTOGRAPH = 1826


def exif_value(image: Image.Image, tag: int, directory: int | None = None) -> object:
    """The value of an EXIF tag, or None if it is absent or broken. No pixel is decoded."""
    with suppress(SyntaxError, ValueError, KeyError, TypeError, OSError, struct.error):
        exif = Image.Image.getexif(image)  # a PNG's own method would decode the image
        return (exif.get_ifd(directory) if directory else exif).get(tag)
    return None


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8, that is left to apply. Pillow turns TIFFs itself."""
    value = None if image.format == "TIFF" else exif_value(image, ExifTags.Base.Orientation)
    return next((turn for turn in range(2, 9) if turn == value), 1)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Return the (width, height) at which a viewer shows an image."""
    return image.size[::-1] if orientation(image) > 4 else image.size


def _stated_dates(image: Image.Image) -> Iterator[object]:
    for tag in _EXIF_DATES:
        yield exif_value(image, tag, ExifTags.IFD.Exif)
        yield exif_value(image, tag)  # where TIFF/EP puts it
    xmp = image.info.get("xmp")
    if isinstance(xmp, bytes):
        for name in _XMP_DATES:
            if found := re.search(name + rb"""(?:=["']|>)([^"'<]*)""", xmp):
                yield found[1].decode("latin-1")
    yield image.info.get("Creation Time")


def _parse_date(text: str) -> datetime:
    if found := _DATE.match(text):
        return datetime.strptime(" ".join(found.groups("00")), "%Y %m %d %H %M %S")
    return parsedate_to_datetime(text).replace(tzinfo=None)  # the form that PNG recommends


def date_taken(image: Image.Image) -> str | None:
    """When an image was taken by the camera's clock, as "YYYY-MM-DDTHH:MM:SS", or None."""
    for text in _stated_dates(image):
        if not isinstance(text, str):
            continue
        with suppress(ValueError, OverflowError):
            date = _parse_date(text)
            if date.year >= _FIRST_PHOTOGRAPH:
                return date.isoformat()
    return None
