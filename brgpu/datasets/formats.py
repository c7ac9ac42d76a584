"""Telling which format a dataset is in."""

import os
from pathlib import Path
from typing import NoReturn

from brgpu.datasets.annotations import Annotations
from brgpu.datasets.coco import CocoFiles
from brgpu.datasets.files import visible
from brgpu.datasets.splits import split_in
from brgpu.datasets.voc import VocFolder
from brgpu.datasets.yolo import YoloFiles
from brgpu.datasets.yolo_config import (
    CLASS_LIST_SUFFIXES,
    CONFIG_SUFFIXES,
    find_config,
    has_class_list,
)
from brgpu.errors import BrgpuError, MissingError
from brgpu.storage.atomic import PathLike


def find_annotations(given: PathLike) -> Annotations:
    """Return the reader for a dataset. A file goes by its suffix, and a folder by what it holds."""
    if not os.path.exists(given):
        raise MissingError(f"There is no dataset at {os.fspath(given)}.")
    path = Path(os.path.abspath(given))
    if path.is_dir():
        return _in_folder(_unwrapped(path))
    if path.suffix.lower() == ".json":
        return CocoFiles(path)
    if path.suffix.lower() in CONFIG_SUFFIXES + CLASS_LIST_SUFFIXES:
        return YoloFiles(path)
    raise BrgpuError(f"{path} is no VOC folder, COCO .json file or YOLO .yaml or .data file.")


def _unwrapped(folder: Path) -> Path:
    """Step into a folder that only wraps another, as unpacking an archive leaves it."""
    inside = [p for p in visible(folder, "*") if not p.name.lower().startswith(("readme", "licen"))]
    if len(inside) != 1 or not inside[0].is_dir() or inside[0].is_symlink():
        return folder
    is_split = split_in(inside[0].name) and not find_config(inside[0])
    return folder if is_split else _unwrapped(inside[0])


def _in_folder(folder: Path) -> Annotations:
    """Choose among the formats that a folder has files of. A stray file never decides."""
    voc = VocFolder(folder)
    if voc.files and voc.devkit_lists:
        return voc
    config = find_config(folder)
    coco = CocoFiles(folder)
    if config and not voc.files and not coco.files:
        return YoloFiles(config)
    if not config and not has_class_list(folder):
        if not coco.files:
            return voc if voc.files else _refuse(folder)
        if not voc.files:
            return coco
    stems = {Path(image).stem for image in voc.images}
    xml_files = sum(file.stem in stems for file in voc.files)
    text_files = sum(file.stem in stems for file in folder.rglob("*.txt"))
    if text_files and (config or has_class_list(folder)):
        yolo = YoloFiles(config or folder)
        if text_files > xml_files or (config and yolo.splits):
            return yolo
    if coco.files and (len(coco.files) > 1 or 2 * xml_files <= len(voc.images)):
        return coco
    return voc if xml_files else YoloFiles(config or folder)


def _refuse(folder: Path) -> NoReturn:
    if len(configs := visible(folder, *(f"*{suffix}" for suffix in CONFIG_SUFFIXES))) > 1:
        raise BrgpuError(f"{folder} holds {configs[0].name} and {configs[1].name}; give one file.")
    raise BrgpuError(f"There are no VOC, COCO or YOLO annotation files in {folder}.")
