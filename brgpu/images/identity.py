"""What a file shows, named apart from its metadata."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image

from brgpu.images import video
from brgpu.images.decode import Fit, _is_marked, make_upright, opened, orientation
from brgpu.images.jpeg import read_coded_image
from brgpu.images.load import Photo
from brgpu.images.walk import is_video


@dataclass(frozen=True)
class Identity:
    """What a picture is known by.

    Attributes:
        digest: 16 bytes that name what the file shows, whatever its metadata.
        taken: "YYYY-MM-DDTHH:MM:SS" by the camera's clock, or None if the file does not say.
    """

    digest: bytes
    taken: str | None


def _begin(image: Image.Image) -> "hashlib._Hash":
    shown = f"{orientation(image)} {image.size} {image.mode} ".encode()
    return hashlib.sha256(shown + (image.info.get("icc_profile") or b""))


def pixel_digest(image: Image.Image) -> bytes:
    """16 bytes that name the samples, orientation and colour profile of an image in memory."""
    image.load()
    digest = _begin(image)
    digest.update((image.convert("RGBA") if image.mode == "P" else image).tobytes())
    return digest.digest()[:16]


def _identity(path: str, image: Image.Image) -> Identity:
    taken = None
    with suppress(SyntaxError, ValueError):
        text = image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal)
        taken = datetime.strptime(str(text), "%Y:%m:%d %H:%M:%S").isoformat()
    if image.format not in ("JPEG", "MPO"):
        return Identity(pixel_digest(image), taken)
    digest = _begin(image)
    for scan in read_coded_image(Path(path).read_bytes()).scans:
        digest.update(scan.frame + scan.tables + scan.header)
        digest.update(scan.data)
    return Identity(digest.digest()[:16], taken)


def identify(path: str) -> Identity:
    """The identity of a still or a video. A bad file raises `ImageError`."""
    if is_video(path):
        return Identity(video.stream_digest(path), video.date_taken(path))
    with opened(path) as image:
        return _identity(path, image)


def load_identified(path: str, fit: Fit) -> tuple[Photo, Identity]:
    """`load_image` and `identify` for a still, which is decoded once."""
    with opened(path) as image:
        identity = _identity(path, image)
        upright, size = make_upright(image, fit, own=True)
        pixels = torch.from_numpy(np.array(upright)).permute(2, 0, 1)
        return Photo(pixels, size, path, _is_marked(image)), identity
