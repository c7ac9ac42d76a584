"""The annotation files of an export, laid out so that other tools import them."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import yaml

from brgpu.datasets.classes import tidy
from brgpu.datasets.coco import WHOLE
from brgpu.datasets.entry import CategoryIds, Entry

#: The text of each file, by its path within the export.
Texts = dict[str, str]
_NOT_IN_XML = re.compile(r"[\x00-\x1f\ufffe\uffff]")

log = logging.getLogger("brgpu")


class Exported(NamedTuple):
    """An entry whose image has been saved."""

    entry: Entry
    file: str  #: the image's name in the folder of images
    split: str  #: "train" or "val"

    @property
    def stem(self) -> str:
        """The name that its label file shares."""
        return Path(self.file).stem


def _pixels(value: float) -> int | float:
    """Round away float32's noise, so that 25.0000019 is written as 25."""
    value = round(value, 3)
    return int(value) if value.is_integer() else value


def _by_split(items: Sequence[Exported]) -> dict[str, list[Exported]]:
    return {split: [item for item in items if item.split == split] for split in ("train", "val")}


def _lines(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def write_coco(items: Sequence[Exported], ids: CategoryIds) -> Texts:
    """Give one file of everything, and one for each split where CVAT looks for it.

    A box that is to be ignored becomes a crowd.
    """
    kept = [item.entry.id for item in items]
    usable = None not in kept and len(set(kept)) == len(kept)
    images: dict[str, dict[str, object]] = {}
    objects: dict[str, list[dict[str, object]]] = {}
    count = 0
    for number, (entry, file, _) in enumerate(items, 1):
        image_id = entry.id if usable else number
        width, height = entry.size
        images[file] = {"id": image_id, "file_name": file, "width": width, "height": height}
        objects[file] = []
        for i, (x0, y0, x1, y1) in enumerate(entry.boxes.tolist()):
            count += 1
            record = {
                "id": count,
                "image_id": image_id,
                "category_id": ids[entry.names[i]],
                "bbox": [_pixels(value) for value in (x0, y0, x1 - x0, y1 - y0)],
                "area": _pixels((x1 - x0) * (y1 - y0)),
                "segmentation": [],
                "iscrowd": int(entry.ignore[i]),
            }
            objects[file].append(record | ({"score": entry.scores[i]} if entry.scores else {}))
    categories = [{"id": key, "name": name} for name, key in ids.items()]

    def document(part: Sequence[Exported]) -> str:
        return json.dumps(
            {
                "info": {},
                "licenses": [],
                "images": [images[item.file] for item in part],
                "annotations": [record for item in part for record in objects[item.file]],
                "categories": categories,
            }
        )

    whole = document(items)
    splits = _by_split(items)
    parts = (
        {name: document(own) for name, own in splits.items()} if splits["val"] else {WHOLE: whole}
    )
    texts = {f"annotations/instances_{name}.json": text for name, text in parts.items()}
    return texts | {"annotations.json": whole}


def _add(parent: Element, **values: object) -> None:
    for tag, value in values.items():
        SubElement(parent, tag).text = _NOT_IN_XML.sub(" ", str(value))


def _voc_xml(entry: Entry, file: str) -> str:
    root = Element("annotation")
    _add(root, folder="JPEGImages", filename=file)
    _add(SubElement(root, "size"), width=entry.size[0], height=entry.size[1], depth=3)
    for i, (x0, y0, x1, y1) in enumerate(entry.boxes.tolist()):
        thing = SubElement(root, "object")
        _add(thing, name=tidy(entry.names[i]), pose="Unspecified")
        _add(thing, truncated=int(entry.truncated[i]), difficult=int(entry.ignore[i]))
        if entry.scores:
            _add(thing, score=entry.scores[i])
        xmin, ymin = _pixels(x0 + 1), _pixels(y0 + 1)
        # Corners that meet would be read as no box.
        xmax, ymax = _pixels(max(x1, xmin + 0.001)), _pixels(max(y1, ymin + 0.001))
        _add(SubElement(thing, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
    indent(root)
    return tostring(root, "unicode") + "\n"


def write_voc(items: Sequence[Exported], ids: CategoryIds) -> Texts:
    """Give the devkit's files, and CVAT's list of classes. An ignored box becomes difficult."""
    texts = {f"Annotations/{item.stem}.xml": _voc_xml(item.entry, item.file) for item in items}
    for split, part in _by_split(items).items():
        if part:
            texts[f"ImageSets/Main/{split}.txt"] = _lines(sorted(item.stem for item in part))
    names = [_NOT_IN_XML.sub(" ", tidy(name)) for name in ids]
    if any(":" in name or name.startswith("#") for name in names):  # a label map cannot hold these
        return texts | {"dataset_meta.json": json.dumps({"labels": names})}
    return texts | {"labelmap.txt": _lines([f"{name}:::" for name in names])}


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
    if flagged := sum(sum(item.entry.ignore) for item in items):
        log.warning(
            "YOLO cannot mark %d boxes as ignored: crowds are left out, others kept.", flagged
        )
    numbers = {name: i for i, name in enumerate(ids)}
    texts = {f"labels/{item.stem}.txt": _lines(_yolo_rows(item.entry, numbers)) for item in items}
    for split, part in _by_split(items).items():
        texts[f"{split}.txt"] = _lines(sorted(f"./images/{item.file}" for item in part))
    config = {"train": "train.txt", "val": "val.txt", "names": dict(enumerate(ids))}
    texts["data.yaml"] = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
    texts["classes.txt"] = _lines([tidy(name) for name in ids])
    return texts
