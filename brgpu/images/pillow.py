"""A second instance of Pillow's Python modules, whose settings belong to brgpu.

Pillow keeps its size limit in a global of `PIL.Image`, and applies it at ever more places inside
its decoders. To lift it there, even for a moment, would lift it for every thread of the host
program. So the installed Pillow is imported once more under another name, and files are opened and
decoded by that instance. The host's settings and plugins do not reach it, nor its settings the
host. The compiled core is shared, so decoded pixels pass to the ordinary Pillow without a copy.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import TYPE_CHECKING

import PIL.Image

from brgpu.errors import BrgpuError, number_from_environment

__all__ = ["Image", "ImageFile", "JpegImagePlugin", "PngImagePlugin", "check_size", "ordinary"]

_PACKAGE = "PIL.for_brgpu"  # under PIL, so that a host's filters for Pillow's logs still apply


def check_size(pixels: int) -> None:
    """Raise a `BrgpuError` if a picture has more pixels than `BRGPU_MAX_MEGAPIXELS` allows."""
    limit = number_from_environment("BRGPU_MAX_MEGAPIXELS", 1000)
    if pixels > limit * 1e6:
        raise BrgpuError(
            f"{pixels / 1e6:,.0f} megapixels is over the limit of {limit:,g} (BRGPU_MAX_MEGAPIXELS)"
        )


def _add_package() -> None:
    """Make a package whose modules, which import each other relatively, are Pillow's files."""
    package = module_from_spec(ModuleSpec(_PACKAGE, loader=None, is_package=True))
    package.__path__ = list(PIL.__path__)
    for name, value in vars(PIL).items():
        is_submodule = f"PIL.{name}" in sys.modules
        if not is_submodule:
            vars(package).setdefault(name, value)
    sys.modules[_PACKAGE] = package
    sys.modules[f"{_PACKAGE}._imaging"] = importlib.import_module("PIL._imaging")


if TYPE_CHECKING:
    from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin
else:
    _add_package()
    Image = importlib.import_module(f"{_PACKAGE}.Image")
    ImageFile = importlib.import_module(f"{_PACKAGE}.ImageFile")
    JpegImagePlugin = importlib.import_module(f"{_PACKAGE}.JpegImagePlugin")
    PngImagePlugin = importlib.import_module(f"{_PACKAGE}.PngImagePlugin")

Image.MAX_IMAGE_PIXELS = None
# WebP and GIF allocate while their header is read, so brgpu's limit takes the place of Pillow's
# there. Were Pillow to rename this function, the limit would still be applied after the header.
Image._decompression_bomb_check = lambda size, *_, **__: check_size(size[0] * size[1])


def ordinary(image: Image.Image) -> PIL.Image.Image:
    """Return a loaded image as one of the ordinary Pillow's, with the same pixels in memory."""
    if isinstance(image, PIL.Image.Image):
        return image
    shared = PIL.Image.Image._new(image, image.im)
    shared.info = image.info
    return shared
