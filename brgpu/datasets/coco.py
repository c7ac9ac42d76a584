"""COCO annotations: one JSON file a split, with boxes as x, y, width and height from 0."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any, NamedTuple, Self

from brgpu.datasets.annotations import Annotations, Reading
from brgpu.datasets.boxes import Frame, Header, enclose_rotated
from brgpu.datasets.classes import class_name
from brgpu.datasets.coco_images import ImageFinder
from brgpu.datasets.entry import CategoryIds, Entry
from brgpu.datasets.files import check_depth, have_same_bytes, too_deep, visible
from brgpu.datasets.splits import split_in, split_names
from brgpu.errors import BrgpuError
from brgpu.progress import progress

Record = dict[str, Any]
Id = int | str
#: What CVAT calls the split of a dataset that is one whole.
WHOLE = "default"
_KEYS_READ = {"id", "image_id", "category_id", "bbox", "iscrowd"}
_IMAGE_ID = re.compile(rb'"image_id"\s*:\s*([^,}\s]+)')
_PEEK = 2**20  # bytes


class _Object(NamedTuple):
    box: list[float]  #: xyxy
    category: Id
    crowd: bool
    outlined: bool  #: whether the box is that of a polygon or mask


class _Located(NamedTuple):
    record: Record
    where: str  #: the file and the record's number, for messages


class _ImageFile(NamedTuple):
    path: str
    id: Id
    record: Record
    where: str
    objects: list[_Object]


def _looks_like_coco(path: Path) -> bool:
    """Tell by the keys at its start. In a large file, "annotations" may come too late for that."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_PEEK)
    keys = rb'"(annotations|file_name|categories)"' if len(start) == _PEEK else rb'"annotations"'
    start = start.replace(b"\0", b"")  # as UTF-16 has them
    return not start.lstrip().startswith(b"[") and re.search(keys, start) is not None


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    """Find the COCO files of a folder in any of the usual layouts."""
    patterns = ["*.json", "[Aa]nnot*/*.json"]
    split_folders = split_names(path.name for path in visible(folder, "*") if path.is_dir())
    files = visible(folder, *patterns, "*/_annotations.coco.json")
    files += [file for name in sorted(split_folders) for file in visible(folder / name, *patterns)]
    files = list(filter(_looks_like_coco, dict.fromkeys(files)))
    found = defaultdict(list)
    for file in files:
        top = file.relative_to(folder).parts[0]
        if top in split_folders or (file.name.startswith("_") and file.parent != folder):
            name = top
        else:
            name = re.sub(r"_?(instances|annotations)_?|\.coco$", "", file.stem) or WHOLE
        found["val" if name == "valid" else name].append(file)
    instances = {
        name: [file for file in files if file.name.startswith(("instances_", "annotations."))]
        for name, files in found.items()
        if any(file.name.startswith("instances_") for file in files)
    }
    if not instances:
        return dict(found)
    # COCO's files of captions and keypoints are dropped, but a train.json that was cut from a
    # file of instances is a split.
    taken = {split_in(name) for name in instances}
    cut = [name for name in found if split_names([name]) and split_in(name) not in taken]
    return instances | {name: found[name] for name in cut}


class CocoFiles(Annotations):
    """One COCO file, or those of a folder."""

    suffixes = (".json",)

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.files = _files_by_split(path) if path.is_dir() else {WHOLE: [path]}

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        found = cls(folder)
        return found if found.files else None

    def count_described(self, image_stems: Set[str]) -> int:
        # A file that is cut short must still count, so that its fault is reported.
        contents = (files[0].read_bytes().replace(b"\0", b"") for files in self.files.values())
        return sum(len(set(_IMAGE_ID.findall(content))) for content in contents)

    @property
    def splits(self) -> list[str]:
        return [] if self.files.keys() == {WHOLE} else list(self.files)

    def usual_split(self, training: bool) -> str | None:
        return super().usual_split(training) if len(self.files) > 1 else None

    def read(self, split: str | None, frame: Frame | None) -> Reading:
        names = list(self.files)
        if split is not None:
            names = [split if split in self.files else self.split_named(split)]
        entries: list[Entry] = []
        ids: CategoryIds = {}
        for name in names:
            files = self.files[name]
            if not have_same_bytes(files):
                raise BrgpuError(f"{files[0]} and {files[-1]} differ; give the one that you mean.")
            part = _read_file(files[0], frame)
            earlier = {entry.image for entry in entries}  # as with trainval beside train
            entries += [entry for entry in part.entries if entry.image not in earlier]
            ids |= part.category_ids
        return Reading(entries, list(ids), ids)


def _load(path: Path) -> object:
    def without_outline(record: Record) -> Record:  # outlines are most of a large file
        if "bbox" not in record or "image_id" not in record:
            return record
        kept = {key: record[key] for key in _KEYS_READ & record.keys()}
        if isinstance(attributes := record.get("attributes"), dict):  # CVAT's
            kept["rotation"] = attributes.get("rotation")
        if record.get("segmentation"):
            kept["outlined"] = True
        return kept

    try:
        document = json.loads(path.read_bytes(), object_hook=without_outline)
    except RecursionError:
        raise too_deep(path) from None
    except ValueError as error:
        raise BrgpuError(f"{path}: cannot be read as JSON: {error}.") from error
    check_depth(document, path)
    return document


def _records(document: object, name: str, path: Path) -> Iterator[_Located]:
    """Yield each record of one of the file's lists, and where it is."""
    records = document.get(name) if isinstance(document, dict) else None
    if not isinstance(records, list):
        raise BrgpuError(f"{path} is no COCO dataset: it has no list of {name}.")
    for i, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise BrgpuError(f"{path}, {name} entry {i}: it should be an object.")
        yield _Located(record, f"{path}, {name} entry {i}")


def _id(record: Record, key: str, where: str) -> Id:
    """Return an id in one form: 1, 1.0 and "1" are the same."""
    value = record.get(key)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, int | str):
        raise BrgpuError(f"{where}: it has no usable {key}.")
    if isinstance(value, str) and re.fullmatch(r"0|[1-9]\d{0,99}", value):
        return int(value)
    return value


def _numbers(values: object, count: int, what: str, where: str) -> list[float]:
    try:
        if not isinstance(values, list) or len(values) != count:
            raise ValueError
        return [float(value) for value in values]
    except (ValueError, TypeError, OverflowError):
        raise BrgpuError(f"{where}: {what} should be {count} number{'s' * (count > 1)}.") from None


def _object(record: Record, category: Id, where: str) -> _Object:
    x, y, width, height = _numbers(record.get("bbox"), 4, "bbox", where)
    if not (width >= 0 and height >= 0 and abs(x + y + width + height) < 1e30):
        raise BrgpuError(f"{where}: the box is inverted or not a number.")
    box = [x, y, x + width, y + height]
    outlined = "outlined" in record
    if record.get("rotation") and not outlined:  # an outline's box already holds it
        box = enclose_rotated(box, *_numbers([record["rotation"]], 1, "rotation", where))
    (crowd,) = _numbers([record.get("iscrowd") or 0], 1, "iscrowd", where)
    return _Object(box, category, crowd != 0, outlined)


def _is_label_studio(document: object) -> bool:
    """Label Studio declares a photo's stored size, though people draw on the upright one."""
    info = document.get("info") if isinstance(document, dict) else None
    return isinstance(info, dict) and info.get("contributor") == "Label Studio"


def _stretched(box: list[float], declared: list[float], header: Header) -> list[float]:
    """Return the box of a polygon that Label Studio scaled to the declared size."""
    scales = [true / stated for true, stated in zip(header.size, declared, strict=True)]
    return [value * scale for value, scale in zip(box, scales * 2, strict=True)]


def _read_file(path: Path, frame: Frame | None) -> Reading:
    document = _load(path)
    categories = _by_id(document, "categories", path)
    names = {key: class_name(item.get("name"), where) for key, (item, where) in categories.items()}
    images = _by_id(document, "images", path)
    objects: dict[Id, list[_Object]] = defaultdict(list)
    for record, where in _records(document, "annotations", path):
        image_id = _id(record, "image_id", where)
        if image_id not in images:
            raise BrgpuError(f"{where}: unknown image {image_id}.")
        category_id = _id(record, "category_id", where)
        if category_id not in names:
            raise BrgpuError(f"{where}: unknown class {category_id}.")
        objects[image_id].append(_object(record, category_id, where))

    by_label_studio = _is_label_studio(document)
    files = _image_files(images, objects, ImageFinder(path, loose=by_label_studio))
    entries = [
        _entry(file, names, frame, by_label_studio)
        for file in progress(files, "Reading annotations")
    ]
    # Roboflow declares a class's name twice, once for a parent that has no boxes.
    ids = {name: key for key, name in names.items()}
    ids |= {names[thing.category]: thing.category for file in files for thing in file.objects}
    return Reading(entries, list(ids), ids)


def _by_id(document: object, name: str, path: Path) -> dict[Id, _Located]:
    """Return the records of the file's list of images or categories."""
    records: dict[Id, _Located] = {}
    for record, where in _records(document, name, path):
        key = _id(record, "id", where)
        if key in records:
            kind = "image id" if name == "images" else "id"
            raise BrgpuError(f"{where}: the {kind} {key} is used twice.")
        records[key] = _Located(record, where)
    return records


def _image_files(
    images: dict[Id, _Located], objects: dict[Id, list[_Object]], finder: ImageFinder
) -> list[_ImageFile]:
    """Find each image. Some converters list one again for each of its boxes; it is still one."""
    files: dict[str, _ImageFile] = {}
    for key, (record, where) in images.items():
        name = record.get("file_name")
        if not isinstance(name, str):
            raise BrgpuError(f"{where}: it has no file_name.")
        path = finder.find(name, where)
        file = files.setdefault(path, _ImageFile(path, key, record, where, []))
        earlier_name = file.record["file_name"]
        if earlier_name != name:
            raise BrgpuError(f"{where}: both {name} and {earlier_name} lead to the image {path}.")
        file.objects.extend([thing for thing in objects[key] if thing not in file.objects])
    return list(files.values())


def _entry(
    file: _ImageFile, names: dict[Id, str], frame: Frame | None, by_label_studio: bool
) -> Entry:
    sides = [file.record.get(side) or 0 for side in ("width", "height")]
    declared = _numbers(sides, 2, "width and height", file.where)
    header = Header.read(file.path)
    stretch = False
    if by_label_studio and frame != "stored":
        frame = "upright"
        stretch = all(declared)
    drawn_on = header.choose_frame(frame, file.where, declared, boxed=bool(file.objects))
    boxes = [
        _stretched(thing.box, declared, header) if stretch and thing.outlined else thing.box
        for thing in file.objects
    ]
    crowd = [thing.crowd for thing in file.objects]
    return Entry(
        image=file.path,
        size=header.size,
        boxes=header.to_upright(boxes, drawn_on),
        names=[names[thing.category] for thing in file.objects],
        ignore=crowd,
        where=file.where,
        crowd=crowd,
        id=file.id,
    )
