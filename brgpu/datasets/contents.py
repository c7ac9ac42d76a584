"""Telling whether an image is one of a dataset's, under any name."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from brgpu.images.load import is_still_file
from brgpu.storage.cache import file_digest


def stamp(image: Any) -> tuple[int, str] | None:
    """A still file's size and short digest."""
    with suppress(OSError):
        if is_still_file(image):
            return os.path.getsize(image), file_digest(image)[:12]
    return None


def among(images: Iterable[Any], stamps: Iterable[Any]) -> list[bool]:
    """Which images have one of these stamps. Only files of a known size are read."""
    known = {tuple(own) for own in stamps if own}
    sizes = {size for size, _ in known}
    return [
        is_still_file(image) and os.path.getsize(image) in sizes and stamp(image) in known
        for image in images
    ]
