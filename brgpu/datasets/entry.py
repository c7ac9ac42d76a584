"""One image of a dataset, and the checks that every format shares."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.images.decode import Size, opened, orientation, upright_size
from brgpu.images.load import Source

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

    def keep(self, flags: Sequence[bool]) -> "Entry":
        """The same with only the flagged boxes."""
        if all(flags):
            return self
        lists: dict[str, Any] = {
            name: list(compress(getattr(self, name), flags))
            for name in ("names", "ignore", "truncated")
        }
        return replace(self, boxes=self.boxes[torch.tensor(flags)], **lists)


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
            "clipped to the image": int(((clipped != boxes).any(1) & solid).sum()),
            "dropped for having no area": int((~solid).sum()),
        }
    )
    truncated = entry.truncated or [False] * len(boxes)
    return replace(entry, boxes=torch.from_numpy(clipped), truncated=truncated).keep(
        list(map(bool, solid))
    )


def to_upright(
    path: str, boxes: Any, declared: tuple[float, float], where: str, frame: str | None
) -> tuple[Size, Tensor]:
    """An image's upright size, and `boxes` in that frame.

    The `declared` size, (0, 0) if unknown, tells whether they were drawn on the "stored" or the
    "upright" pixels of an image that EXIF turns. Where it cannot, `frame` does.
    """
    with opened(path) as image:
        size, turn = upright_size(image), orientation(image)
    boxes, sizes = (
        torch.from_numpy(as_boxes(boxes, where)),
        {"upright": size, "stored": size[::-1] if turn > 4 else size},
    )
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
