"""COCO annotations: one JSON file, with boxes as x, y, width and height from 0."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from brgpu.datasets.entry import Entry, check_depth, class_name, existing, to_upright, too_deep
from brgpu.errors import BrgpuError
from brgpu.progress import progress

_KEPT = {"id", "image_id", "category_id", "bbox", "iscrowd"}


def _mentions_annotations(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(2**20)
    return len(start) == 2**20 or b'"annotations"' in start.replace(b"\0", b"")


def coco_splits(folder: Path) -> dict[str, Path]:
    """The COCO files of a folder in one of the usual layouts, by split."""
    patterns = ("*.json", "*/_annotations.coco.json", "annotations/*.json")
    files = [p for pattern in patterns for p in sorted(folder.glob(pattern)) if p.name[0] != "."]
    files = [p for p in files if p.name.startswith("instances_")] or files
    files = [p for p in files if _mentions_annotations(p)]
    names = (
        p.parent.name
        if p.name[0] == "_"
        else re.sub("_?(instances|annotations)_?", "", p.stem) or p.stem
        for p in files
    )
    return {re.sub(r"^valid$", "val", name): p for name, p in zip(names, files, strict=True)}


def _load(path: Path) -> Any:
    def slim(record: dict[str, Any]) -> dict[str, Any]:  # outlines are most of a large file
        if "bbox" in record and "image_id" in record:
            return {key: record[key] for key in _KEPT & record.keys()}
        return record

    try:
        document = json.loads(path.read_bytes(), object_hook=slim)
    except RecursionError:
        raise too_deep(path) from None
    except ValueError as error:
        raise BrgpuError(f"{path}: cannot be read as JSON: {error}.") from error
    check_depth(document, path)
    return document


def _records(document: Any, name: str, path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    records = document.get(name) if isinstance(document, dict) else None
    if not isinstance(records, list):
        raise BrgpuError(f"{path} is no COCO dataset: it has no list of {name}.")
    for i, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise BrgpuError(f"{path}, {name} entry {i}: it should be an object.")
        yield record, f"{path}, {name} entry {i}"


def _id(record: dict[str, Any], key: str, where: str) -> int | str:
    """1, 1.0 and "1" are one id."""
    value = record.get(key)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, int | str):
        raise BrgpuError(f"{where}: it has no usable {key}.")
    return (
        int(value) if isinstance(value, str) and re.fullmatch(r"0|[1-9]\d{0,99}", value) else value
    )


def _numbers(values: Any, count: int, what: str, where: str) -> list[float]:
    try:
        if not isinstance(values, list) or len(values) != count:
            raise ValueError
        return [float(value) for value in values]
    except (ValueError, TypeError, OverflowError):
        raise BrgpuError(f"{where}: {what} should be {count} number{'s' * (count > 1)}.") from None


def _image_folders(path: Path) -> list[Path]:
    """Where tools put the images of the annotation file `path`, the likeliest first."""
    here, words = path.parent, [w for w in re.split("[_.-]", path.stem)[::-1] if w]
    bases = [here, here.parent] if here.name.lower().startswith("annot") else [here]
    folders = [base / inner / w for w in words for base in bases for inner in ("", "images")]
    folders += [base / own for base in bases for own in ("", "images", "data", "JPEGImages")]
    return [*filter(None, map(existing, [*folders, here.parent / "images"]))]


def _locate(name: str, folders: list[Path], where: str) -> str:
    """An image. Of another machine's path, the ends are tried."""
    name = name.replace("\\", "/")
    foreign = os.path.isabs(name) or re.match(r"[A-Za-z]:/|\.\./", name)
    parts = name.split("/")
    ends = ["/".join(parts[first:]) for first in range(len(parts) if foreign else 1)]
    for spelt in (Path, existing):  # as written first, which is quick
        for place in (os.path.join(folder, end) for end in ends for folder in folders):
            if (found := spelt(Path(place))) and os.path.isfile(found):
                return str(found)
    raise BrgpuError(f"{where}: there is no image {name} beside it.")


def read_coco(path: Path, frame: str | None) -> tuple[list[Entry], dict[str, int | str]]:
    """The entries, and each class's id in declared order."""
    document, path = _load(path), Path(os.path.abspath(path))
    names: dict[int | str, str] = {}
    for category, where in _records(document, "categories", path):
        if (key := _id(category, "id", where)) in names:
            raise BrgpuError(f"{where}: the id {key} is used twice.")
        names[key] = class_name(category.get("name"), where)
    images: dict[int | str, tuple[dict[str, Any], str]] = {}
    for image, where in _records(document, "images", path):
        if (key := _id(image, "id", where)) in images:
            raise BrgpuError(f"{where}: the image id {key} is used twice.")
        images[key] = image, where
    things, used = defaultdict(list), set()
    for thing, where in _records(document, "annotations", path):
        owner, category_id = _id(thing, "image_id", where), _id(thing, "category_id", where)
        if owner not in images or category_id not in names:
            what = f"class {category_id}" if owner in images else f"image {owner}"
            raise BrgpuError(f"{where}: unknown {what}.")
        x, y, width, height = _numbers(thing.get("bbox"), 4, "bbox", where)
        if not (width >= 0 and height >= 0 and abs(x + y + width + height) < 1e30):
            raise BrgpuError(f"{where}: the box is inverted or not a number.")
        (crowd,) = _numbers([thing.get("iscrowd") or 0], 1, "iscrowd", where)
        things[owner].append(([x, y, x + width, y + height], names[category_id], crowd != 0))
        used.add(category_id)
    entries: list[Entry] = []
    written: dict[str, str] = {}
    folders = _image_folders(path)
    for key, (image, where) in progress(images.items(), "Reading annotations"):
        if not isinstance(name := image.get("file_name"), str):
            raise BrgpuError(f"{where}: it has no file_name.")
        file, own = _locate(name, folders, where), things[key]
        if written.setdefault(file, name) != name:
            raise BrgpuError(f"{where}: both {name} and {written[file]} lead to the image {file}.")
        sides = [image.get(side) or 0 for side in ("width", "height")]
        width, height = _numbers(sides, 2, "width and height", where)
        size, boxes = to_upright(file, [t[0] for t in own], (width, height), where, frame)
        flags = [t[2] for t in own]
        entries.append(Entry(file, size, boxes, [t[1] for t in own], flags, [], where, flags, key))
    # Roboflow declares a class's name twice, once for a parent that has no boxes.
    ids = {name: key for key, name in names.items()}
    return entries, ids | {names[key]: key for key in used}


def write_coco(
    entries: Sequence[Entry], files: Sequence[str], ids: dict[str, int | str]
) -> dict[str, str]:
    """The text of each file to write. A box that is to be ignored becomes a crowd."""
    kept = [entry.id for entry in entries]
    keys = kept if None not in kept and len(set(kept)) == len(kept) else range(1, len(kept) + 1)
    images: list[dict[str, Any]] = []
    things: list[dict[str, Any]] = []
    for key, entry, file in zip(keys, entries, files, strict=True):
        images.append(
            {"id": key, "file_name": file, "width": entry.size[0], "height": entry.size[1]}
        )
        for i, (x0, y0, x1, y1) in enumerate(entry.boxes.tolist()):
            thing = {"id": len(things) + 1, "image_id": key, "category_id": ids[entry.names[i]]}
            things.append(
                thing
                | {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
                | {"iscrowd": int(entry.ignore[i])}
                | ({"score": entry.scores[i]} if entry.scores else {})
            )
    categories = [{"id": key, "name": name} for name, key in ids.items()]
    document = {"images": images, "annotations": things, "categories": categories}
    return {"annotations.json": json.dumps({"info": {}, "licenses": []} | document)}
