"""YOLO annotations: a `data.yaml`, and a text file an image, with boxes as shares of its size."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from brgpu.datasets.entry import (
    Entry,
    check_depth,
    class_name,
    existing,
    read_lines,
    to_upright,
    too_deep,
)
from brgpu.errors import BrgpuError
from brgpu.images.decode import was_drawn
from brgpu.images.walk import walk_files
from brgpu.progress import progress

_SPLITS = ("train", "val", "test")
_OVERHANG = 1.5  # a share of the image; a larger number is in pixels

log = logging.getLogger("brgpu")


def _config(path: Path) -> dict[str, Any]:
    if path.suffix == ".txt":  # LabelImg's folder, with only a list of classes
        return {}
    try:  # as plain text, so that classes called `no` or `007` keep their names
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except RecursionError:
        raise too_deep(path) from None
    except yaml.YAMLError as error:
        raise BrgpuError(
            f"{path}: cannot be read as YAML: {' '.join(str(error).split())}"
        ) from error
    check_depth(config, path)
    if not isinstance(config, dict):
        raise BrgpuError(f"{path} is no YOLO dataset: it should name its splits and classes.")
    if "kpt_shape" in config:
        raise BrgpuError(f"{path} describes keypoints; brgpu reads boxes and polygons.")
    return {"val": config.get("valid")} | config


def _find(written: str, path: Path, base: Any) -> Path | None:
    """What a `data.yaml` points to, even if it was written on another machine."""
    written, here = written.strip().replace("\\", "/"), path.parent
    root = here / base.replace("\\", "/") if isinstance(base, str) else here
    parts = [part for part in written.split("/") if part]
    # `train/images` must not come down to a folder `images` that other splits would find too.
    split = len(parts) > 1 and parts[-2].lower().startswith(_SPLITS)
    ends = (parts[i:] for i in range(len(parts) - (split and parts[-1] == "images")))
    places = [here / written.removeprefix("../")] if written.startswith("../") else []
    places += [root / written, *(here.joinpath(*end) for end in ends)]
    return next(filter(None, map(existing, places)), None) if written else None


def _places(path: Path, config: dict[str, Any], split: str) -> list[Path | None]:
    def find(name: str) -> list[Path | None]:
        listed = own if isinstance(own := config.get(name) or [], list) else [own]
        return [_find(p, path, config.get("path")) if isinstance(p, str) else None for p in listed]

    # Another set's train/images, from another machine, is not this one's.
    other = (
        split != "train"
        and re.match(r"/|\w:", str(config.get(split)))
        and config.get(split) != config.get("train")
    )
    return [None if other and place in find("train") else place for place in find(split)]


def yolo_splits(path: Path) -> list[str]:
    """The splits that are there."""
    config = _config(path)
    return [name for name in _SPLITS if any(_places(path, config, name))]


def _images(place: Path, path: Path, base: Any) -> list[str]:
    if place.is_dir():
        return walk_files(place)
    images = []
    for where, line in read_lines(place):
        if not (found := existing(place.parent / line) or _find(line, path, base)):
            raise BrgpuError(f"{where}: there is no image {line}.")
        images.append(str(found))
    return images


def _label_file(image: str) -> Path:
    *folders, name = Path(image).with_suffix(".txt").parts
    marks = [i for i, folder in enumerate(folders) if folder.lower() in ("images", "jpegimages")]
    if marks:
        folders[marks[-1]] = "labels"
    apart, beside = Path(*folders, name), Path(image).with_name(name)
    return existing(apart) or existing(beside) or apart


def _classes(path: Path, config: dict[str, Any], labels: Iterable[Path]) -> dict[int, str]:
    names = config.get("names")
    if not isinstance(names, list | dict):
        lists = (folder / "classes.txt" for folder in (path.parent, *{p.parent for p in labels}))
        named = _find(names, path, config.get("path")) if isinstance(names, str) else None
        if not (file := named or next(filter(None, map(existing, lists)), None)):
            raise BrgpuError(f"{path} has no names, and there is no classes.txt.")
        names = [line for _, line in read_lines(file)]
    try:
        numbered = {int(k): v for k, v in names.items()} if isinstance(names, dict) else None
    except ValueError:
        raise BrgpuError(f"{path}: names should map numbers to classes.") from None
    return {
        k: class_name(v, str(path)) for k, v in sorted((numbered or dict(enumerate(names))).items())
    }


def _row(line: str, where: str, classes: dict[int, str]) -> tuple[str, list[float]]:
    """A line's class, and its box as x0, y0, x1, y1 shares."""
    try:
        label, *values = map(float, line.split())
    except ValueError:
        raise BrgpuError(f"{where}: it should be numbers, with spaces and no commas.") from None
    if len(values) < 4 or len(values) % 2:
        raise BrgpuError(
            f"{where}: {len(values) + 1} columns are neither a box (5) nor a polygon; scores and "
            "keypoints are not read."
        )
    if not all(abs(value) <= _OVERHANG for value in values):
        raise BrgpuError(f"{where}: values should be from 0 to 1, not pixels, keypoints or NaN.")
    if label not in classes:
        raise BrgpuError(f"{where}: unknown class {label:g}; there are {len(classes)} classes.")
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return classes[int(label)], [min(xs), min(ys), max(xs), max(ys)]
    x, y, width, height = values
    if width < 0 or height < 0:
        raise BrgpuError(f"{where}: the box is inverted.")
    return classes[int(label)], [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def read_yolo(
    path: Path, split: str | None, frame: str | None
) -> tuple[list[Entry], list[str], list[str]]:
    """The entries of a split, or of all that are there, and the classes in declared order."""
    path = Path(os.path.abspath(path))
    config, there = _config(path), yolo_splits(path)
    split = "val" if split == "valid" else split
    if (split or config) and (split not in there if split else not there):
        known = ", ".join(there) or "none that can be found"
        raise BrgpuError(f"{path} has no split '{split or 'train'}'; it has {known}.")
    places = [p for name in ([split] if split else there) for p in _places(path, config, name)]
    if None in places:
        raise BrgpuError(f"{path}: one of the folders of a split is not there.")
    owners: dict[Path, str] = {}
    for place in filter(None, places or [path.parent]):
        for image in _images(place, path, config.get("path")):
            if (other := owners.setdefault(label := _label_file(image), image)) != image:
                if was_drawn(other) == was_drawn(image):
                    raise BrgpuError(f"{label} could belong to {other} or to {image}.")
                owners[label] = image if was_drawn(other) else other
    bare = [label for label in owners if label.name == "classes.txt" or not label.is_file()]
    if len(bare) == len(owners):
        raise BrgpuError(
            f"{path}: there are no label files, such as {bare[0]}."
            if bare
            else f"{path}: the split has no images."
        )
    whole = not any(place and place.is_file() for place in places)  # a list may take only some
    for folder in {label.parent for label in owners} if whole else ():
        texts = folder.glob("[!.]*.txt") if "labels" in map(str.lower, folder.parts[-3:]) else ()
        if stray := [p for p in texts if p not in owners and p.name.lower() != "classes.txt"]:
            raise BrgpuError(f"{min(stray)}: there is no image named {min(stray).stem}.")
    classes, entries = _classes(path, config, owners), []
    unlabelled = [owners.pop(label) for label in bare]
    for label, image in progress(owners.items(), "Reading annotations"):
        lines = read_lines(label)
        rows = [_row(line, where, classes) for where, line in lines]
        size, boxes = to_upright(image, [r[1] for r in rows], None, str(label), frame)
        flags = [False] * len(rows)
        entries.append(Entry(image, size, boxes, [r[0] for r in rows], flags, where=str(label)))
    return entries, list(dict.fromkeys(classes.values())), unlabelled


def write_yolo(
    entries: Sequence[Entry], files: Sequence[str], ids: dict[str, int | str]
) -> dict[str, str]:
    """The text of each file to write. The format has no flags, so crowds are left out."""
    numbers, texts = {name: i for i, name in enumerate(ids)}, {}
    if flagged := sum(sum(entry.ignore) for entry in entries):
        log.warning(
            "YOLO cannot mark %d boxes as ignored: crowds are left out, others kept.", flagged
        )
    for entry, file in zip(entries, files, strict=True):
        (width, height), lines = entry.size, []
        for name, crowd, (x0, y0, x1, y1) in zip(
            entry.names, entry.crowd, entry.boxes.tolist(), strict=True
        ):
            box = (
                (x0 + x1) / 2 / width,
                (y0 + y1) / 2 / height,
                (x1 - x0) / width,
                (y1 - y0) / height,
            )
            if not crowd:
                lines.append(" ".join([str(numbers[name]), *(f"{v:.8f}" for v in box)]) + "\n")
        texts[f"labels/{Path(file).stem}.txt"] = "".join(lines)
    config = {"train": "images", "val": "images", "names": dict(enumerate(ids))}
    return texts | {"data.yaml": yaml.safe_dump(config, allow_unicode=True, sort_keys=False)}
