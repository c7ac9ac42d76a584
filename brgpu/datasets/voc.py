"""PASCAL VOC annotations: one XML file an image, with 1-based, inclusive corners."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from brgpu.datasets.entry import Entry, to_upright
from brgpu.errors import BrgpuError
from brgpu.images.decode import was_drawn
from brgpu.images.walk import File, walk
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike

MAX_DEPTH = 100
_MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")

log = logging.getLogger("brgpu")


def _stem(path: Path) -> str:
    return unicodedata.normalize("NFC", path.stem)


def _parse(path: Path) -> Element:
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
    stems = []
    for part in parts:
        try:
            lines = lists[part].read_text("utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise BrgpuError(f"{lists[part]} is not UTF-8 text.") from error
        stems += [unicodedata.normalize("NFC", line.strip()) for line in lines if line.strip()]
    return list(dict.fromkeys(stems))


def _annotations(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "@", "__")))
        yield from (
            Path(parent, n) for n in sorted(files) if n.lower().endswith(".xml") and n[0] != "."
        )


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
    if not (folder := _root(path)).is_dir():
        raise BrgpuError(f"{folder} is not a VOC folder.")
    images, annotations = defaultdict(list), defaultdict(list)
    for found in walk([folder], once=False):
        if isinstance(found, File) and (image := Path(found.path)).parent.name not in _MASK_FOLDERS:
            images[_stem(image)].append(image)
    for annotation in _annotations(folder):
        annotations[_stem(annotation)].append(annotation)
    if not annotations:
        raise BrgpuError(f"There are no VOC annotation files in {folder}.")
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
