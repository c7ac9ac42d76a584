"""PASCAL VOC annotations: one XML file an image, with 1-based, inclusive corners."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, SubElement, indent, tostring

from brgpu.datasets.entry import MAX_DEPTH, Entry, read_lines, to_upright
from brgpu.errors import BrgpuError
from brgpu.images.decode import was_drawn
from brgpu.images.walk import walk_files
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike
from brgpu.storage.folders import EXPORT_LIST

_MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")

log = logging.getLogger("brgpu")


def _stem(path: Path) -> str:
    return unicodedata.normalize("NFC", path.stem)


def _parse(path: Path) -> Element:
    from defusedxml import DefusedXmlException
    from defusedxml.ElementTree import iterparse

    depth = 0
    try:
        with path.open("rb") as file:
            for event, element in iterparse(file, ("start", "end")):
                depth += 1 if event == "start" else -1
                element.tag = element.tag.lower()
                if depth > MAX_DEPTH:
                    raise ParseError(f"nested over the limit of {MAX_DEPTH} deep")
    except DefusedXmlException as error:
        raise BrgpuError(f"{path}: XML entities are not allowed.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise BrgpuError(f"{path}: cannot be read as XML: {error}.") from error
    root: Element = element
    return root


def _number(parent: Element, name: str, where: str, default: str = "") -> float:
    text = (parent.findtext(name) or "").strip() or default
    try:
        return float(
            {"true": 1, "false": 0, "unspecified": 0}.get(text.lower(), text) if default else text
        )
    except ValueError:
        raise BrgpuError(f"{where}: <{name}> should be a number, not '{text}'.") from None


def _entry(annotation: Path, root: Element, image: str, frame: str | None) -> Entry:
    boxes, names, difficult, truncated = [], [], [], []
    for i, thing in enumerate(root.findall("object"), 1):
        where = f"{annotation}, object {i}"
        if not (name := unicodedata.normalize("NFC", (thing.findtext("name") or "").strip())):
            raise BrgpuError(f"{where}: it has no <name>.")
        x0, y0, x1, y1 = (
            _number(thing, f"bndbox/{k}", where) for k in ("xmin", "ymin", "xmax", "ymax")
        )
        if x1 < x0 or y1 < y0:
            raise BrgpuError(f"{where}: the box is inverted.")
        flat = x1 == x0 or y1 == y0  # a click without a drag
        # Many tools write a corner at 0, which is then the image's edge.
        boxes.append([x0, y0, x0, y0] if flat else [x0 and x0 - 1, y0 and y0 - 1, x1, y1])
        names.append(name)
        difficult.append(_number(thing, "difficult", where, "0") != 0)
        truncated.append(_number(thing, "truncated", where, "0") != 0)
    width, height = (_number(root, f"size/{k}", str(annotation), "0") for k in ("width", "height"))
    size, upright = to_upright(image, boxes, (width, height), str(annotation), frame)
    return Entry(image, size, upright, names, difficult, truncated, str(annotation))


def _root(path: PathLike) -> Path:
    """The folder itself or, as in `VOCdevkit/VOC2007`, its one VOC subfolder."""
    inner = [sets.parent for sets in Path(path).glob("*/ImageSets")]
    return inner[0] if len(inner) == 1 else Path(path)


def voc_splits(path: PathLike) -> dict[str, Path]:
    """A VOC folder's lists of images, by name."""
    return {p.stem: p for p in sorted(_root(path).glob("ImageSets/Main/[!.]*.txt"))}


def _listed(folder: Path, split: str) -> list[str]:
    lists = voc_splits(folder)
    parts = ["train", "val"] if split == "trainval" and split not in lists else [split]
    if not all(part in lists for part in parts):
        known = ", ".join(name for name in lists if "_" not in name) or "no ImageSets/Main lists"
        raise BrgpuError(f"{folder} has no split '{split}'; it has {known}.")
    stems = [unicodedata.normalize("NFC", line) for p in parts for _, line in read_lines(lists[p])]
    return list(dict.fromkeys(stems))


def _annotations(folder: Path) -> Iterator[Path]:
    seen: set[str] = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen or (seen and EXPORT_LIST in files):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "@", "__")))
        yield from (
            Path(parent, n)
            for n in sorted(files)
            if n.lower().endswith(".xml") and n[0] != "." and not n.endswith(".aux.xml")  # GDAL's
        )


def is_voc(folder: Path) -> bool:
    """Whether it holds an XML file."""
    return any(_annotations(folder))


def _partner(annotation: Path, images: list[Path]) -> str:
    """Of the images with the annotation's stem, the one whose folder is most like its own."""

    def likeness(image: Path) -> tuple[bool, int]:
        return image.parent == annotation.parent, len(
            set(image.parent.parts) & set(annotation.parent.parts)
        )

    images = [image for image in images if len(images) == 1 or not was_drawn(str(image))]
    if not images:
        raise BrgpuError(f"{annotation}: there is no image named {annotation.stem}.")
    best = [image for image in images if likeness(image) == max(map(likeness, images))]
    if len(best) > 1:
        raise BrgpuError(f"{annotation} could belong to {best[0]} or to {best[1]}.")
    return str(best[0])


def read_voc(path: PathLike, split: str | None, frame: str | None) -> list[Entry]:
    """The entries of a split, or of every annotation. Files are paired by their stems."""
    folder = _root(path)
    images, annotations = defaultdict(list), defaultdict(list)
    for image in map(Path, walk_files(folder)):
        if image.parent.name not in _MASK_FOLDERS:
            images[_stem(image)].append(image)
    for annotation in _annotations(folder):
        annotations[_stem(annotation)].append(annotation)
    stems = sorted(annotations) if split is None else _listed(folder, split)
    entries = []
    for stem in progress(stems, "Reading annotations"):
        if stem not in annotations:
            raise BrgpuError(f"{folder}: split '{split}' lists {stem}, but there is no {stem}.xml.")
        for annotation in annotations[stem]:
            if (root := _parse(annotation)).tag != "annotation":
                raise BrgpuError(f"{annotation} is no VOC annotation: its root is <{root.tag}>.")
            entries.append(_entry(annotation, root, _partner(annotation, images[stem]), frame))
    if split is None and (bare := images.keys() - annotations.keys()):
        log.warning(
            "%d images have no annotation file and are left out, such as %s.", len(bare), min(bare)
        )
    if not entries:
        raise BrgpuError(f"{folder}: split '{split}' is empty.")
    return entries


def _fill(parent: Element, **values: object) -> None:
    for tag, value in values.items():
        text = f"{value:.15g}" if isinstance(value, float) else str(value)
        SubElement(parent, tag).text = re.sub(r"[\x00-\x1f\ufffe\uffff]", " ", text)  # not in XML


def write_voc(
    entries: Sequence[Entry], files: Sequence[str], ids: dict[str, int | str]
) -> dict[str, str]:
    """The text of each file to write. A box that is to be ignored becomes difficult."""
    texts = {}
    for entry, file in zip(entries, files, strict=True):
        _fill(root := Element("annotation"), folder="JPEGImages", filename=file)
        _fill(SubElement(root, "size"), width=entry.size[0], height=entry.size[1], depth=3)
        for i, (x0, y0, x1, y1) in enumerate(entry.boxes.tolist()):
            flags = {"truncated": int(entry.truncated[i]), "difficult": int(entry.ignore[i])}
            _fill(thing := SubElement(root, "object"), name=entry.names[i], pose="Unspecified")
            _fill(thing, **flags, **({"score": entry.scores[i]} if entry.scores else {}))
            # Corners that meet would be read as no box.
            far = {"xmax": max(x1, x0 + 1.001), "ymax": max(y1, y0 + 1.001)}
            _fill(SubElement(thing, "bndbox"), xmin=x0 + 1, ymin=y0 + 1, **far)
        indent(root)
        texts[f"Annotations/{Path(file).stem}.xml"] = tostring(root, "unicode") + "\n"
    return texts
