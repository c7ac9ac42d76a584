"""What says where a YOLO dataset's splits and class names are.

Ultralytics has a `data.yaml`, and Darknet an `obj.data`. Other tools write only a list of classes.
"""

import fnmatch
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from brgpu.datasets.classes import class_name
from brgpu.datasets.files import (
    check_depth,
    existing,
    have_same_bytes,
    is_hidden,
    read_lines,
    too_deep,
    visible,
)
from brgpu.datasets.splits import split_in, split_names
from brgpu.errors import BrgpuError
from brgpu.images.walk import IMAGE_SUFFIXES

_YAML = (".yaml", ".yml")
CONFIG_SUFFIXES = (*_YAML, ".data")
CLASS_LIST_SUFFIXES = (".txt", ".names", ".labels")
# The names of a list of classes, the most usual first.
_CLASS_LISTS = ("[Cc]lasses.txt", "*.names", "_darknet.labels", "labels.txt")
_CLASS_LIST_NAME = re.compile("|".join(map(fnmatch.translate, _CLASS_LISTS)))
_OTHER_KEYS = frozenset("backup classes download eval labels names nc path results".split())
_DATASET_KEY = re.compile(rb"\b(names|train)['\"]?\s*[:=]", re.IGNORECASE)


def class_list_in(folder: Path) -> Path | None:
    """Return the file in a folder that names one class a line."""
    return next(iter(visible(folder, *_CLASS_LISTS)), None)


def find_config(folder: Path) -> Path | None:
    """Return a folder's YAML or Darknet file that describes a dataset."""
    for suffixes in (_YAML, (".data",)):
        files = [p for p in visible(folder, "*") if p.suffix.lower() in suffixes and p.is_file()]
        files = [file for file in files if file.stem == "data" or _describes_a_dataset(file)]
        files = [file for file in files if file.stem == "data"] or files
        if len(files) == 1:
            return files[0]
    return None


def _describes_a_dataset(path: Path) -> bool:
    with path.open("rb") as file:
        return _DATASET_KEY.search(file.read(2**16)) is not None


def class_lists_under(folder: Path, depth: int = 2) -> Iterator[Path]:
    """Yield the lists of classes in a folder, and in `depth` levels of folders below it."""
    with suppress(OSError):
        for entry in list(os.scandir(folder)):
            if _CLASS_LIST_NAME.match(entry.name) and not entry.name.startswith("."):
                yield Path(entry)
            elif depth and entry.is_dir() and not is_hidden(Path(entry)):
                yield from class_lists_under(Path(entry), depth - 1)


def _load_yaml(path: Path) -> dict[str, Any]:
    try:  # as plain text, so that classes called `no` or `007` keep their names
        values = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except RecursionError:
        raise too_deep(path) from None
    except yaml.YAMLError as error:
        raise BrgpuError(
            f"{path}: cannot be read as YAML: {' '.join(str(error).split())}"
        ) from error
    check_depth(values, path)
    if not isinstance(values, dict):
        raise BrgpuError(f"{path} is no YOLO dataset: it should name its splits and classes.")
    if "kpt_shape" in values:
        raise BrgpuError(f"{path} describes keypoints; brgpu reads boxes and polygons.")
    return values


def _load_darknet(path: Path) -> dict[str, Any]:
    settings = (line.text.partition("=") for line in read_lines(path) if line.text[0] not in "#;")
    return {key.strip(): value.strip() for key, _, value in settings}


def _lists_images(path: Path) -> bool:
    return any(Path(line.text).suffix.lower() in IMAGE_SUFFIXES for line in read_lines(path)[:1])


def _image_lists(folder: Path) -> dict[str, Any]:
    """Return the files such as `train.txt` that stand in for a configuration."""
    files = {file.stem: file for file in visible(folder, "*.txt")}
    return {stem: files[stem].name for stem in split_names(files) if _lists_images(files[stem])}


class YoloConfig:
    """The settings in a YAML or Darknet file, or those that a bare folder implies.

    Args:
        path: Such a file, a list of classes, or the folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = path if path.is_dir() else path.parent
        suffix = "" if path.is_dir() else path.suffix.lower()
        if suffix in _YAML:
            self._values = _load_yaml(path)
        elif suffix == ".data":
            self._values = _load_darknet(path)
        else:
            self._values = _image_lists(self.folder)

    def locate(self, written: str) -> Path | None:
        """Return what a path in the settings points to, even if it is another machine's."""
        written = written.strip().replace("\\", "/")
        if not written:
            return None
        root = self._values.get("path")
        root = root.replace("\\", "/") if isinstance(root, str) else ""
        parts = [part for part in written.split("/") if part]
        ends = ["/".join(parts[first:]) for first in range(len(parts))]
        # `train/images` must not come down to a folder `images` that other splits would find too.
        if len(parts) > 1 and parts[-1] == "images" and split_in(parts[-2]):
            ends.pop()
        roboflows = [written.removeprefix("../")] if written.startswith("../") else []
        within_root = [os.path.join(root, written)]
        within_moved_root = [os.path.join(os.path.basename(root.rstrip("/")), written)]
        places = dict.fromkeys(roboflows + within_root + ends + within_moved_root)
        return next(filter(None, (existing(self.folder / place) for place in places)), None)

    def splits(self) -> dict[str, list[Path | None]]:
        """Return each declared split's folders or lists of images, with None for a missing one."""
        written = {}
        for key, value in self._values.items():
            paths = value if isinstance(value, list) else [value]
            if key in _OTHER_KEYS or not value or not all(isinstance(p, str) for p in paths):
                continue
            name = "val" if key in ("valid", "validation") and "val" not in self._values else key
            if split_names([key]) or all(key.lower() in path.lower() for path in paths):
                written[name] = paths
        places = {name: [self.locate(path) for path in paths] for name, paths in written.items()}
        for name, paths in written.items():
            # Another set's train/images, from another machine, is not this one's.
            if paths != written.get("train") and re.match(r"/|\w:", paths[0]):
                taken = places.get("train", [])
                places[name] = [None if place in taken else place for place in places[name]]
        return {name: found for name, found in places.items() if any(found) or split_in(name)}

    def classes(self, label_folder: Path) -> dict[int, str]:
        """Return the classes by number, for the label files of one folder.

        Unless the settings name them, the nearest list does: LabelImg writes one into each folder,
        in the order in which the classes were first used there.
        """
        names = self._values.get("names")
        if isinstance(names, list):
            numbered = dict(enumerate(names))
        elif isinstance(names, dict):
            try:
                numbered = {int(number): name for number, name in names.items()}
            except ValueError:
                raise BrgpuError(f"{self.path}: names should map numbers to classes.") from None
        else:
            file = self.locate(names) if isinstance(names, str) else None
            if file is None or not file.is_file():
                file = self._class_list(label_folder)
            if file is None:
                return self._unnamed_classes(label_folder)
            numbered = dict(enumerate(line.text for line in read_lines(file)))
        return {k: class_name(numbered[k], str(self.path)) for k in sorted(numbered)}

    def _class_list(self, label_folder: Path) -> Path | None:
        if self.path.is_file() and self.path.suffix.lower() in CLASS_LIST_SUFFIXES:
            return self.path
        upwards = [label_folder, *label_folder.parents]
        within = [folder for folder in upwards if folder.is_relative_to(self.folder)]
        for folder in [*within, self.folder, label_folder]:
            if file := class_list_in(folder):
                return file
        return self._only_class_list

    @cached_property
    def _only_class_list(self) -> Path | None:
        """A list from anywhere in the dataset, if all of them agree."""
        files = sorted(class_lists_under(self.folder))
        return files[0] if files and have_same_bytes(files) else None

    def _unnamed_classes(self, label_folder: Path) -> dict[int, str]:
        """Name classes as Ultralytics does, where the settings give only their number."""
        count = str(self._values.get("nc"))
        if not re.fullmatch(r"[1-9]\d{0,4}", count):
            raise BrgpuError(
                f"{self.path} has no names, and there is no classes.txt in {label_folder}."
            )
        return {number: f"class_{number}" for number in range(int(count))}
