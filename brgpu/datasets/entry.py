"""One image of a dataset, and the checks that every format shares."""

import logging
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.images.decode import Size, opened, orientation, upright_size
from brgpu.images.load import Source

MAX_DEPTH = 100

log = logging.getLogger("brgpu")


@dataclass
class Entry:
    """An image and its n boxes."""

    image: Source
    size: Size  #: upright width and height
    boxes: Tensor  #: (n, 4) float32 xyxy, upright pixels, from 0
    names: list[str]
    ignore: list[bool]  #: VOC's "difficult"
    truncated: list[bool] = field(default_factory=list)
    where: str = ""  #: the annotation's origin, for messages
    crowd: list[bool] = field(default_factory=list)  #: ignored, with whatever lies inside it
    id: int | str | None = None  #: COCO's
    scores: list[float] = field(default_factory=list)  #: if a detector drew the boxes

    def keep(self, flags: Sequence[bool]) -> "Entry":
        """The same with only the flagged boxes."""
        if all(flags):
            return self
        lists: dict[str, Any] = {
            name: list(compress(getattr(self, name), flags))
            for name in ("names", "ignore", "truncated", "crowd", "scores")
        }
        return replace(self, boxes=self.boxes[torch.tensor(flags)], **lists)


def too_deep(path: Path) -> BrgpuError:
    """The error for an annotation file past `MAX_DEPTH`."""
    return BrgpuError(f"{path}: it is nested over the limit of {MAX_DEPTH} deep.")


def check_depth(document: Any, path: Path) -> None:
    """Refuse parsed JSON or YAML past `MAX_DEPTH`. What YAML's aliases share is visited once."""
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        nested = {id(v): v for v in level if isinstance(v, list | dict)}.values()
        if not nested:
            return
        level = [v for own in nested for v in (own.values() if isinstance(own, dict) else own)]
    raise too_deep(path)


def class_name(value: Any, where: str) -> str:
    """A name without stray spaces, and with its accents in one form."""
    name = unicodedata.normalize("NFC", str(value).strip()) if isinstance(value, str | int) else ""
    if not name:
        raise BrgpuError(f"{where}: a class has no name.")
    return name.encode(errors="replace").decode()


def read_lines(path: Path) -> list[tuple[str, str]]:
    """A text file's lines that are not blank, stripped, each after where it is."""
    try:
        lines = enumerate(path.read_text("utf-8-sig").split("\n"), 1)
    except UnicodeDecodeError as error:
        raise BrgpuError(f"{path} is not UTF-8 text.") from error
    return [(f"{path}, line {number}", line.strip()) for number, line in lines if line.strip()]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()


@lru_cache(16)
def _listing(folder: Path, changed: int) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name in os.listdir(folder):
        names[_folded(name)].append(name)
    return names


def existing(path: Path) -> Path | None:
    """`path` as it is spelt on the disk, if it was written where case and accents do not count."""
    if os.path.exists(path):
        return path
    if path.parent == path or len(path.parts) > MAX_DEPTH:
        return None
    if (folder := existing(path.parent)) is None or not folder.is_dir():
        return None
    with suppress(OSError):
        names = _listing(folder, folder.stat().st_mtime_ns).get(_folded(path.name), [])
        return folder / names[0] if len(names) == 1 else None
    return None


def as_boxes(values: Any, where: str) -> np.ndarray[Any, Any]:
    """Anything like n rows of four numbers, as (n, 4) float32."""
    try:
        boxes = np.array(values.tolist() if isinstance(values, Tensor) else values, np.float32)
        if boxes.size and boxes.shape[-1] != 4:
            raise ValueError
        return boxes.reshape(-1, 4)
    except (ValueError, TypeError, IndexError):
        raise BrgpuError(f"{where}: boxes must be rows of four numbers.") from None


def check_boxes(entry: Entry, mended: Counter[str]) -> Entry:
    """Refuse impossible boxes, clip the others and drop empty ones, counting in `mended`."""
    boxes = as_boxes(entry.boxes, entry.where)
    if not len(boxes) == len(entry.names) == len(entry.ignore):
        raise BrgpuError(f"{entry.where}: {len(boxes)} boxes, but {len(entry.names)} labels.")
    bad = ~np.isfinite(boxes).all(1) | (boxes[:, 2:] < boxes[:, :2]).any(1)
    if bad.any():
        i = int(bad.argmax())
        raise BrgpuError(
            f"{entry.where}: box {i + 1} ({entry.names[i]}) is inverted or not a number."
        )
    clipped = boxes.clip(0, np.array(entry.size * 2, np.float32))
    solid = np.asarray((clipped[:, 2:] > clipped[:, :2]).all(1))
    mended += Counter(
        {
            "clipped to the image": int(((abs(clipped - boxes) > 0.01).any(1) & solid).sum()),
            "dropped for having no area": int((~solid).sum()),
        }
    )
    none = [False] * len(boxes)
    entry = replace(entry, truncated=entry.truncated or none, crowd=entry.crowd or none)
    return replace(entry, boxes=torch.from_numpy(clipped)).keep(list(map(bool, solid)))


def to_upright(
    path: str, boxes: Any, declared: tuple[float, float] | None, where: str, frame: str | None
) -> tuple[Size, Tensor]:
    """An image's upright size, and `boxes` in that frame.

    The `declared` size, (0, 0) if unknown, tells whether they were drawn on the "stored" or the
    "upright" pixels of an image that EXIF turns. Where it cannot, `frame` does. With None, the
    boxes are in shares of the image.
    """
    with opened(path) as image:
        size, turn = upright_size(image), orientation(image)
    boxes, sizes = (
        torch.from_numpy(as_boxes(boxes, where)),
        {"upright": size, "stored": size[::-1] if turn > 4 else size},
    )
    if declared is None:
        boxes, declared = boxes * torch.tensor(sizes[frame or "upright"] * 2), (0, 0)
    fitting = [name for name, own in sizes.items() if own == declared or not all(declared)]
    if not fitting:
        raise BrgpuError(
            f"{where}: declares {declared[0]:g}x{declared[1]:g} pixels, "
            f"but {path} has {size[0]}x{size[1]}."
        )
    if len(fitting) > 1 and turn > 1 and len(boxes) and frame is None:
        log.warning(
            "%s: EXIF turns the image; its boxes are taken as upright (see --frame).", where
        )
    if fitting == ["stored"] or (frame == "stored" and frame in fitting):
        boxes = boxes[:, [1, 0, 3, 2]] if turn > 4 else boxes
        for axis, mirrored in enumerate((turn in (2, 3, 6, 7), turn in (3, 4, 7, 8))):
            if mirrored:
                boxes[:, [axis, axis + 2]] = size[axis] - boxes[:, [axis + 2, axis]]
    return size, boxes
