"""What a file shows, named apart from its metadata.

Digests are stored as the keys of pictures, so what goes into one must never change. It is the
orientation, the colour space unless that is sRGB, and then:

- for JPEG, HEIC and AVIF, the coded image, since decoders differ in their rounding;
- for the other formats, the decoded samples.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import Image

from brgpu.images import video
from brgpu.images.colour import to_rgba
from brgpu.images.decode import Fit, Still, decoding
from brgpu.images.isobmff import Box, Heif, Item
from brgpu.images.jpeg import read_coded_image
from brgpu.images.load import Photo, photo_of
from brgpu.images.metadata import date_taken
from brgpu.images.raster import Raster, strips
from brgpu.images.walk import is_video

# The decoder's set-up, the size, and the cropping, turning and mirroring.
_SHAPING_PROPERTIES = (b"hvcC", b"av1C", b"ispe", b"clap", b"irot", b"imir")
_NO_ROTATION = Box(b"irot", b"\0")
_Parts = Iterator[bytes | memoryview]


@dataclass(frozen=True)
class Identity:
    """What a picture is known by.

    Attributes:
        digest: 16 bytes that name what the file shows, whatever its metadata.
        taken: "YYYY-MM-DDTHH:MM:SS" by the camera's clock, or None if the file does not say.
    """

    digest: bytes
    taken: str | None


def _jpeg_parts(file: IO[bytes]) -> _Parts:
    file.seek(0)
    scans = read_coded_image(file.read()).scans
    if not scans:
        raise OSError("image file ends before its pixels")
    for scan in scans:
        yield scan.frame + scan.tables + scan.header
        yield scan.data


def _heif_parts(items: list[Item]) -> _Parts:
    for item in items:
        for box in sorted(item.properties):
            if box.kind in _SHAPING_PROPERTIES and box != _NO_ROTATION:
                yield box.kind + box.body
        yield item.data


def _sample_parts(raster: Raster) -> _Parts:
    """The samples in one form, whichever way a file stores them: 8-bit ones as RGBA or CMYK."""
    yield b"%d %d " % raster.size
    for rows in strips(raster.size):
        samples = raster.samples(rows)
        if isinstance(samples, Image.Image):
            if samples.mode not in ("CMYK", "LAB"):
                samples = to_rgba(samples)
            kind = samples.mode
        else:
            samples = samples.astype(np.dtype("<f4" if samples.dtype.kind == "f" else "<i4"))
            kind = samples.dtype.str
        if rows.start == 0:
            yield kind.encode()
        yield samples.tobytes()


def _parts(still: Still) -> _Parts:
    if still.file and still.image.format == "JPEG":
        return _jpeg_parts(still.file)
    if still.file and still.image.format in ("AVIF", "HEIF"):
        items = Heif(still.file).items()
        if items:
            return _heif_parts(items)
    return _sample_parts(still.raster)


def _digest(still: Still) -> bytes:
    digest = hashlib.sha256(b"%d " % still.orientation)
    digest.update(still.profile.name if still.profile else b"sRGB")
    for part in _parts(still):
        digest.update(part)
    return digest.digest()[:16]


def _identity(still: Still) -> Identity:
    taken = date_taken(still.image)  # before decoding, after which a TIFF's tags are out of reach
    return Identity(_digest(still), taken)


def pixel_digest(image: Image.Image) -> bytes:
    """Return 16 bytes that name the samples, orientation and colour space of an image in memory.

    The image has the same digest when it is saved as an 8-bit PNG, but not as a JPEG.
    """
    return _digest(Still(image))


def identify(path: str) -> Identity:
    """Find the identity of a still or a video. A whole JPEG, HEIC or AVIF file is not decoded.

    Raises:
        ImageError: The file cannot be read.
    """
    if is_video(path):
        return Identity(video.stream_digest(path), video.date_taken(path))
    with decoding(path) as still:
        return _identity(still)


def load_identified(path: str, fit: Fit) -> tuple[Photo, Identity]:
    """Return the results of `load_image` and `identify` for a still, which is decoded once.

    Raises:
        ImageError: The file cannot be read.
    """
    with decoding(path) as still:
        identity = _identity(still)
        return photo_of(still, path, fit), identity
