"""The table of dataset formats, and telling which of them a dataset is in."""

import os
from pathlib import Path
from typing import NamedTuple, NoReturn

from brgpu.datasets.annotations import Annotations
from brgpu.datasets.coco import CocoFiles
from brgpu.datasets.coco_export import write_coco
from brgpu.datasets.files import visible
from brgpu.datasets.pairing import stem_of
from brgpu.datasets.splits import split_in
from brgpu.datasets.voc import VocFolder, write_voc
from brgpu.datasets.writers import Writer
from brgpu.datasets.yolo import YoloFiles, write_yolo
from brgpu.datasets.yolo_config import CONFIG_SUFFIXES, find_config
from brgpu.errors import BrgpuError, MissingError
from brgpu.images.walk import walk_files
from brgpu.storage.atomic import PathLike


class Format(NamedTuple):
    """How to read and write one format.

    Attributes:
        reader: Finds and reads its files.
        write: Gives the annotation files of an export.
        image_folder: Where an export's images go.
        image_suffix: The suffix for all of them, if other tools look for only one.
        val_share: The share of images that an export holds out by default.
    """

    reader: type[Annotations]
    write: Writer
    image_folder: str = "images"
    image_suffix: str | None = None
    val_share: float = 0


#: To add a format, enter it here, and among the choices of `brgpu detect --export`. Where a folder
#: holds a dataset in several formats alike, the first is read.
FORMATS = {
    "voc": Format(VocFolder, write_voc, image_folder="JPEGImages", image_suffix=".jpg"),
    "yolo": Format(YoloFiles, write_yolo, val_share=0.2),
    "coco": Format(CocoFiles, write_coco),
}


def find_annotations(given: PathLike) -> Annotations:
    """Return the reader for a dataset. A file goes by its suffix, and a folder by what it holds."""
    if not os.path.exists(given):
        raise MissingError(f"There is no dataset at {os.fspath(given)}.")
    path = Path(os.path.abspath(given))
    if path.is_dir():
        return _in_folder(_unwrapped(path))
    for entry in FORMATS.values():
        if path.suffix.lower() in entry.reader.suffixes:
            return entry.reader(path)
    raise BrgpuError(f"{path} is no VOC folder, COCO .json file or YOLO .yaml or .data file.")


def _unwrapped(folder: Path) -> Path:
    """Step into a folder that only wraps another, as unpacking an archive leaves it."""
    inside = [p for p in visible(folder, "*") if not p.name.lower().startswith(("readme", "licen"))]
    if len(inside) != 1 or not inside[0].is_dir() or inside[0].is_symlink():
        return folder
    is_split = split_in(inside[0].name) and not find_config(inside[0])
    return folder if is_split else _unwrapped(inside[0])


def _in_folder(folder: Path) -> Annotations:
    """Choose among the formats that a folder has files of.

    One that describes at most half as many images as another is a stray. The rest are conversions
    of each other, so one with splits is taken if there is any, and else the fullest.
    """
    found = (entry.reader.in_folder(folder) for entry in FORMATS.values())
    readers = [reader for reader in found if reader is not None]
    if not readers:
        _refuse(folder)
    if len(readers) > 1:
        stems = {stem_of(os.path.basename(image)) for image in walk_files(folder)}
        counts = {reader: reader.count_described(stems) for reader in readers}
        most = max(counts.values())
        readers = [reader for reader in readers if 2 * counts[reader] > most or not most]
        with_splits = [reader for reader in readers if _has_splits(reader)]
        readers = with_splits or sorted(readers, key=lambda reader: -counts[reader])
    return readers[0]


def _has_splits(reader: Annotations) -> bool:
    try:
        return any(map(split_in, reader.splits))
    except BrgpuError:  # if this reader is chosen all the same, reading raises it again
        return False


def _refuse(folder: Path) -> NoReturn:
    configs = visible(folder, *(f"*{suffix}" for suffix in CONFIG_SUFFIXES))
    if len(configs) > 1:
        raise BrgpuError(f"{folder} holds {configs[0].name} and {configs[1].name}; give one file.")
    raise BrgpuError(f"There are no VOC, COCO or YOLO annotation files in {folder}.")
