"""Writing a dataset as a folder that stands alone: annotations, and copies of the images."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from brgpu.datasets.entry import CategoryIds, Entry
from brgpu.datasets.formats import FORMATS
from brgpu.datasets.holdout import hold_out
from brgpu.datasets.writers import Exported
from brgpu.errors import BrgpuError, ImageError, MissingError
from brgpu.images.decode import opened, orientation
from brgpu.images.load import (
    ImageLike,
    in_background,
    is_path,
    is_still_file,
    load_image,
    longest_side,
)
from brgpu.images.perceptual import copy_groups, perceptual_hash
from brgpu.images.walk import IGNORE_MARK
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike
from brgpu.storage.folders import replacing_folder
from brgpu.storage.names import Names
from brgpu.storage.targets import check_folder, require_marked

_LOSSY = ("JPEG", "MPO", "WEBP", "HEIF", "AVIF")
# Above this many pixels, a PNG of a compressed photo would cost megabytes and seconds.
_LARGE = 1_000_000
_JPEG_END = b"\xff\xd9"
# Pixels. At this, a JPEG of 500 is decoded at a quarter of its size. At half this, 3% of the
# resized copies of VOC's photos are missed.
_HASHED_SIDE = 120

log = logging.getLogger("brgpu")


class _Saved(NamedTuple):
    file: str
    hash: bytes  #: its perceptual hash, or nothing if no split needs it


def check_export(folder: PathLike, format: str, force: bool) -> None:
    """Refuse a format or folder that cannot be exported to. Call it before long work."""
    if format not in FORMATS:
        raise BrgpuError(f"Unknown format '{format}'; choose from {', '.join(sorted(FORMATS))}.")
    check_folder(folder, force)
    require_marked(Path(folder, FORMATS[format].image_folder), IGNORE_MARK)


def reads_alike_everywhere(image: Image.Image, path: str) -> bool:
    """Tell whether tools that know nothing of EXIF, alpha or deep colour see what we see."""
    if image.format not in ("JPEG", "MPO", "PNG") or image.mode not in ("RGB", "L", "P"):
        return False
    if image.format == "PNG":
        deep = ";16" in str(getattr(image, "tile", ""))
        return not deep and not image.has_transparency_data and orientation(image) == 1
    with open(path, "rb") as file:
        file.seek(-len(_JPEG_END), os.SEEK_END)
        return file.read() == _JPEG_END and orientation(image) == 1


def _save(source: ImageLike, stem: Path, suffix: str | None, *, hashed: bool) -> _Saved:
    """Copy an image or, if other tools would misread the copy, save it upright."""
    copyable = False
    as_jpeg = is_path(source)
    if is_still_file(source):
        path = os.fspath(source)
        if not os.path.exists(path):
            raise MissingError(f"There is no image {path} to export.")
        with opened(path) as image:
            copyable = reads_alike_everywhere(image, path)
            large = image.width * image.height > _LARGE
            as_jpeg = image.format in _LOSSY and (copyable or large)
        if as_jpeg and path.endswith(".jpeg"):
            suffix = suffix or ".jpeg"
    target = stem.with_name(stem.name + (suffix or (".jpg" if as_jpeg else ".png")))
    if copyable:
        shutil.copyfile(path, target)
    else:
        source = load_image(source).to_pil()  # so that the hash need not decode it again
        if as_jpeg:
            source.save(target, "JPEG", quality=95)
        else:
            source.save(target, "PNG", compress_level=1)
    if not hashed:
        return _Saved(target.name, b"")
    small = load_image(source, longest_side(_HASHED_SIDE)).to_pil()
    return _Saved(target.name, perceptual_hash(small))


def _save_all(
    entries: Sequence[Entry], folder: Path, suffix: str | None, *, hashed: bool
) -> list[_Saved]:
    """Save each entry's image in `folder`, under a name of its own."""
    names = Names(listable=True)
    stems = [folder / names.of(entry.image) for entry in entries]

    def save(row: int) -> _Saved:
        return _save(entries[row].image, stems[row], suffix, hashed=hashed)

    saved = []
    results = progress(in_background(save, range(len(entries))), "Exporting", len(entries))
    for result in list(results):  # no thread may still be writing when an error cleans up
        if isinstance(result, ImageError):
            raise result
        saved.append(result)
    return saved


def export(
    entries: Sequence[Entry],
    ids: CategoryIds,
    folder: PathLike,
    format: str,
    *,
    force: bool,
    val: float | None,
) -> None:
    """Write the entries, with classes in the order of `ids`. See `Dataset.export`."""
    check_export(folder, format, force)
    layout = FORMATS[format]
    share = layout.val_share if val is None else val
    if not 0 <= share < 1:
        raise BrgpuError(f"val is the share of images to hold out, from 0 to under 1, not {val}.")
    with replacing_folder(folder) as staged:
        images = staged / layout.image_folder
        images.mkdir()
        (images / IGNORE_MARK).touch()
        saved = _save_all(entries, images, layout.image_suffix, hashed=share > 0)
        held = set()
        if share:
            held = hold_out(entries, copy_groups([image.hash for image in saved]), share)
        if share and entries and not held:
            log.warning(
                "Nothing is held out for validation, since copies and a video's frames stay "
                "together. Add a second photo or video of a class for a trainer that needs a split."
            )
        items = [
            Exported(entry, saved[row].file, "val" if row in held else "train")
            for row, entry in enumerate(entries)
        ]
        for name, text in layout.write(items, ids).items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_text(text, "utf-8", newline="\n")
