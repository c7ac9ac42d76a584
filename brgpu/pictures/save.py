"""Writing pictures."""

from pathlib import Path

from PIL import Image, PngImagePlugin

from brgpu.errors import BrgpuError
from brgpu.images.decode import EXPORT_MARK, was_drawn
from brgpu.storage.atomic import PathLike, replacing
from brgpu.storage.targets import check_file

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def picture_format(path: PathLike) -> str:
    """Return Pillow's name for the format that `path` asks for, which must be PNG or JPEG."""
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise BrgpuError(f"{path}: a picture's name must end in .png or .jpg.")
    return _FORMATS[suffix]


def check_picture(path: PathLike, force: bool) -> None:
    """Refuse now what `save_picture` would refuse later."""
    check_file(path, force)
    picture_format(path)


def save_picture(image: Image.Image, path: PathLike, *, force: bool = False) -> None:
    """Write a PNG or JPEG atomically, marked so that it is never indexed."""
    check_picture(path, force)
    kind = picture_format(path)
    text = PngImagePlugin.PngInfo()
    text.add_text("comment", EXPORT_MARK)
    with replacing(path, durable=False) as temporary:
        image.save(temporary, kind, pnginfo=text, comment=EXPORT_MARK, quality=90, compress_level=3)


def save_drawing(image: Image.Image, path: PathLike, *, force: bool = True) -> None:
    """Save under a name that the user did not choose, replacing only what brgpu drew."""
    if Path(path).exists() and not was_drawn(str(path)):
        raise BrgpuError(f"{path} exists, and brgpu did not draw it; choose another folder.")
    save_picture(image, path, force=force)
