"""YOLO annotations: a text file an image, with boxes as shares of the image's size."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import yaml

from brgpu.datasets.annotations import Annotations, Reading
from brgpu.datasets.boxes import MAX_SHARE, Frame, Header, around_centre
from brgpu.datasets.classes import tidy
from brgpu.datasets.entry import CategoryIds, Entry
from brgpu.datasets.files import Line, existing, only_image, photos_among, read_lines
from brgpu.datasets.pairing import stem_of
from brgpu.datasets.splits import find_split, folder_splits
from brgpu.datasets.writers import Exported, Texts, as_text, by_split
from brgpu.datasets.yolo_config import (
    CLASS_LIST_SUFFIXES,
    CONFIG_SUFFIXES,
    YoloConfig,
    class_lists_under,
    find_config,
)
from brgpu.errors import BrgpuError
from brgpu.images.walk import walk_files
from brgpu.progress import progress

_IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img")
_LABEL_FOLDERS = ("labels", "annotations", "label")
_BOX = 4  # values after the class
_TRIANGLE = 6
# Where Ultralytics and YOLOv5 put their plots and predictions.
_RUNS = re.compile(r"runs[/\\](detect|segment|obb|pose|train|val)[/\\]")

log = logging.getLogger("brgpu")


class _Row(NamedTuple):
    name: str
    values: list[float]  #: a box's centre and size, or a polygon's points

    def corners(self, width: int, height: int) -> list[float]:
        """Return the box, or the one that holds the polygon, as xyxy in pixels."""
        xs = [x * width for x in self.values[::2]]
        ys = [y * height for y in self.values[1::2]]
        if len(self.values) == _BOX:
            return around_centre(xs[0], ys[0], xs[1], ys[1])
        return [min(xs), min(ys), max(xs), max(ys)]


def _row(line: Line, classes: dict[int, str]) -> _Row:
    try:
        label, *values = map(float, line.text.split())
    except ValueError:
        raise BrgpuError(
            f"{line.where}: it should be numbers, with spaces and no commas."
        ) from None
    if len(values) < _BOX or len(values) % 2:
        raise BrgpuError(
            f"{line.where}: {len(values) + 1} columns are neither a box (5) nor a polygon; scores "
            "and keypoints are not read."
        )
    if not all(abs(value) <= MAX_SHARE for value in values):
        raise BrgpuError(
            f"{line.where}: values should be from 0 to 1, not pixels, keypoints or NaN."
        )
    if label not in classes:
        raise BrgpuError(
            f"{line.where}: unknown class {label:g}; there are {len(classes)} classes."
        )
    if len(values) == _BOX and min(values[2:]) < 0:
        raise BrgpuError(f"{line.where}: the box is inverted.")
    return _Row(classes[int(label)], values)


def _read_entry(label: Path, image: str, classes: dict[int, str], frame: Frame | None) -> Entry:
    lines = read_lines(label)
    rows = [_row(line, classes) for line in lines]
    lengths = [len(row.values) for row in rows]
    if max(lengths, default=0) == _TRIANGLE:
        raise BrgpuError(
            f"{lines[lengths.index(_TRIANGLE)].where}: 7 columns may be a box with a score and a "
            "track id, and are read as a triangle only in a file that holds other polygons."
        )
    header = Header.read(image)
    frame = header.choose_frame(frame, str(label), boxed=bool(rows))
    boxes = header.to_upright([row.corners(*header.size_in(frame)) for row in rows], frame)
    names = [row.name for row in rows]
    return Entry(image, header.size, boxes, names, [False] * len(rows), where=str(label))


def _label_folders(folder: Path) -> list[Path]:
    """Return where the label files of a folder of images may be, the usual place first."""
    parts = folder.parts
    image_levels = [i for i, part in enumerate(parts) if part.lower() in _IMAGE_FOLDERS]
    # Ultralytics and Darknet replace the last `images` of a path, and other tools the last `img`.
    usual_levels = [i for i in image_levels if parts[i].lower().endswith("images")]
    levels = usual_levels[-1:] + image_levels[-1:]
    parallel = [Path(*parts[:i], name, *parts[i + 1 :]) for i in levels for name in _LABEL_FOLDERS]
    usual = parallel[0] if parallel else folder
    unusual = map(existing, [folder, *parallel[1:], folder / "labels"])
    return list(dict.fromkeys([existing(usual) or usual, *filter(None, unusual)]))


def _by_label_file(images: Iterable[str]) -> dict[Path, list[str]]:
    """Group images by their label files. That of an unlabelled image is where it would be."""
    folders: dict[str, list[Path]] = {}
    groups = defaultdict(list)
    for image in dict.fromkeys(images):
        folder, name = os.path.split(image)
        if folder not in folders:
            folders[folder] = _label_folders(Path(folder))
        places = [place / f"{os.path.splitext(name)[0]}.txt" for place in folders[folder]]
        groups[next(filter(None, map(existing, places)), places[0])].append(image)
    return groups


def _is_label_file(path: Path) -> bool:
    return path.name.lower() != "classes.txt" and path.is_file()


def _holds_rows(path: Path) -> bool:
    """Tell a label file from a note or a list of names."""
    return _is_label_file(path) and re.match(rb"\W*(\d|$)", path.read_bytes()) is not None


def _refuse_strays(labels: set[Path]) -> None:
    """Raise if a folder of labels holds one whose image is missing."""
    for folder in sorted({label.parent for label in labels}):
        if "labels" in map(str.lower, folder.parts[-3:]):
            texts = (path for path in folder.glob("[!.]*.txt") if path not in labels)
            if stray := min(filter(_holds_rows, texts), default=None):
                raise BrgpuError(f"{stray}: there is no image named {stray.stem}.")


class YoloFiles(Annotations):
    """The label files that a configuration leads to or, without one, those under a folder."""

    suffixes = CONFIG_SUFFIXES + CLASS_LIST_SUFFIXES
    in_pixels = False

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        if config := find_config(folder):
            return cls(config)
        return cls(folder) if any(class_lists_under(folder)) else None

    def count_described(self, image_stems: Set[str]) -> int:
        folder = self.path if self.path.is_dir() else self.path.parent
        count = sum(stem_of(file.stem) in image_stems for file in folder.rglob("*.txt"))
        if not count:  # the settings may point out of the folder
            with suppress(BrgpuError):
                return sum(map(_is_label_file, self._declared_images(None)))
        return count

    @cached_property
    def _config(self) -> YoloConfig:
        return YoloConfig(self.path)

    @cached_property
    def _declared(self) -> dict[str, list[Path | None]]:
        return self._config.splits()

    @cached_property
    def _everything(self) -> dict[Path, list[str]]:
        """Every image in the folder, by its label file."""
        start = len(os.path.join(self._config.folder, ""))
        images = walk_files(self._config.folder)
        return _by_label_file(image for image in images if not _RUNS.match(image, start))

    @cached_property
    def _folders(self) -> dict[str, set[Path]]:
        """The folders of images of each split that has labels."""
        folders = {label: Path(images[0]).parent for label, images in self._everything.items()}
        labelled = {folder for label, folder in folders.items() if _is_label_file(label)}
        splits = folder_splits(labelled, self._config.folder)
        with_unlabelled = folder_splits(set(folders.values()), self._config.folder)
        return {name: splits[name] | with_unlabelled.get(name, set()) for name in splits}

    @cached_property
    def _present(self) -> list[str]:
        """The declared splits that have a folder, or a list that is not empty."""
        return [
            name
            for name, places in self._declared.items()
            if any(place.is_dir() or read_lines(place) for place in filter(None, places))
        ]

    @property
    def splits(self) -> list[str]:
        return self._present if self._declared else list(self._folders)

    def usual_split(self, training: bool) -> str | None:
        if training and (train := find_split("train", self._declared)):
            return self.split_named(train)  # if it is missing, no other split stands in for it
        return super().usual_split(training)

    def _listed(self, listing: Path) -> list[str]:
        images = []
        for line in read_lines(listing):
            found = existing(listing.parent / line.text) or self._config.locate(line.text)
            if found is None:
                raise BrgpuError(f"{line.where}: there is no image {line.text}.")
            images.append(str(found))
        return images

    def _declared_images(self, split: str | None) -> dict[Path, list[str]]:
        """Return the images that the settings give for a split, by their label files."""
        if split is None and self.splits:
            names = self.splits
        else:
            names = [self.split_named(split or "train")]
        declared = [place for name in names for place in self._declared[name]]
        places = [place for place in declared if place is not None]
        if len(places) < len(declared):
            raise BrgpuError(f"{self.path}: one of the folders of a split is not there.")
        images = [
            image
            for place in places
            for image in (walk_files(place) if place.is_dir() else self._listed(place))
        ]
        if len(names) > 1 and len(set(map(os.path.dirname, images))) == 1:
            images.sort()  # all the splits of one folder are that folder
        groups = _by_label_file(images)
        if all(place.is_dir() for place in places):  # a list may take only some
            _refuse_strays(set(groups))
        return groups

    def _folder_images(self, split: str | None) -> dict[Path, list[str]]:
        """Return the images in the folders that are named for a split, by their label files."""
        _refuse_strays(set(self._everything))
        if split is None:
            return self._everything
        folders = self._folders[self.split_named(split)]
        groups = self._everything.items()
        return {label: images for label, images in groups if Path(images[0]).parent in folders}

    def read(self, split: str | None, frame: Frame | None) -> Reading:
        groups = self._declared_images(split) if self._declared else self._folder_images(split)
        if not groups:
            raise BrgpuError(f"{self.path}: the split has no images.")
        labelled = {label: images for label, images in groups.items() if _is_label_file(label)}
        if not labelled:
            raise BrgpuError(f"{self.path}: there are no label files, such as {min(groups)}.")
        folders = dict.fromkeys(label.parent for label in labelled)
        classes = {folder: self._config.classes(folder) for folder in folders}
        entries = [
            _read_entry(label, only_image(label, images), classes[label.parent], frame)
            for label, images in progress(labelled.items(), "Reading annotations")
        ]
        names = dict.fromkeys(name for numbered in classes.values() for name in numbered.values())
        unlabelled = (image for label in groups if label not in labelled for image in groups[label])
        return Reading(entries, list(names), unlabelled=photos_among(unlabelled))


def _yolo_rows(entry: Entry, numbers: dict[str, int]) -> list[str]:
    width, height = entry.size
    rows = []
    for i, (x0, y0, x1, y1) in enumerate(entry.boxes.tolist()):
        if not entry.crowd[i]:
            centre = f"{(x0 + x1) / 2 / width:.8f} {(y0 + y1) / 2 / height:.8f}"
            size = f"{(x1 - x0) / width:.8f} {(y1 - y0) / height:.8f}"
            rows.append(f"{numbers[entry.names[i]]} {centre} {size}")
    return rows


def write_yolo(items: Sequence[Exported], ids: CategoryIds) -> Texts:
    """Give one folder of labels, as Label Studio needs, and the splits as lists of images.

    The format has no flags, so crowds are left out.
    """
    flagged = sum(sum(item.entry.ignore) for item in items)
    if flagged:
        log.warning(
            "YOLO cannot mark %d boxes as ignored: crowds are left out, others kept.", flagged
        )
    numbers = {name: i for i, name in enumerate(ids)}
    texts = {f"labels/{item.stem}.txt": as_text(_yolo_rows(item.entry, numbers)) for item in items}
    for split, part in by_split(items).items():
        texts[f"{split}.txt"] = as_text(sorted(f"./images/{item.file}" for item in part))
    config = {"train": "train.txt", "val": "val.txt", "names": dict(enumerate(ids))}
    texts["data.yaml"] = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
    texts["classes.txt"] = as_text([tidy(name) for name in ids])
    return texts
