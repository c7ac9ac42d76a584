"""Writing pictures."""

from pathlib import Path

from PIL import Image, PngImagePlugin

from brgpu.errors import BrgpuError
from brgpu.images.decode import EXPORT_MARK, was_drawn
from brgpu.storage.atomic import PathLike, refuse_existing, replacing

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def check_target(path: PathLike, force: bool) -> str:
    """Return Pillow's name for the format that `path` asks for. Call it before long work.

    Raises:
        BrgpuError: The file exists and `force` is false, or it is not named as a PNG or JPEG.
    """
    refuse_existing(path, force)
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise BrgpuError(f"{path}: a picture's name must end in .png or .jpg.")
    return _FORMATS[suffix]


def save_picture(image: Image.Image, path: PathLike, *, force: bool = False) -> None:
    """Write a PNG or JPEG atomically, marked so that it is never indexed."""
    kind = check_target(path, force)
    text = PngImagePlugin.PngInfo()
    text.add_text("comment", EXPORT_MARK)
    with replacing(path, durable=False) as temporary:
        image.save(temporary, kind, pnginfo=text, comment=EXPORT_MARK, quality=90, compress_level=3)


def save_drawing(image: Image.Image, path: PathLike, *, force: bool = True) -> None:
    """Save under a name that the user did not choose, replacing only what brgpu drew."""
    if Path(path).exists() and not was_drawn(str(path)):
        raise BrgpuError(f"{path} exists, and brgpu did not draw it; choose another folder.")
    save_picture(image, path, force=force)
