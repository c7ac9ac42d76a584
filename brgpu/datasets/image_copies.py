"""Temporary files for images that came as pixels, so that memory need not hold them all."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress

import torch

from brgpu.errors import ImageError
from brgpu.images.load import ImageLike, load_image
from brgpu.storage.cache import cache_folder


class _CopyPath(str):
    """The path of a copy. Holding it keeps the file; a pickle of it is a plain path."""

    folder: "ImageCopies"

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> "_CopyPath":
        return self


class ImageCopies:
    """A private folder of lossless copies, which is deleted once none of their paths is held."""

    def __init__(self) -> None:
        self._folder = os.path.abspath(tempfile.mkdtemp(prefix="brgpu-", dir=cache_folder()))
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def keep(self, image: ImageLike, stem: str, source_file: str | None) -> str:
        """Return a file with the image's pixels: `source_file` if it has them, or else a copy."""
        photo = load_image(image)
        with suppress(ImageError):
            if source_file and torch.equal(load_image(source_file).pixels, photo.pixels):
                return source_file
        path = _CopyPath(os.path.join(self._folder, f"{stem}.png"))
        path.folder = self
        photo.to_pil().save(path, compress_level=1)
        return path


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker leaves the folder to its parent
        shutil.rmtree(folder, ignore_errors=True)
