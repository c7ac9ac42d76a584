"""One image of a dataset, and the checks that every format shares."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from brgpu.datasets.boxes import MAX_SHARE, as_boxes
from brgpu.errors import BrgpuError
from brgpu.images.decode import Size
from brgpu.images.load import ImageLike, is_path, load_image

CategoryIds = dict[str, int | str]


@dataclass
class Entry:
    """An image and its n boxes.

    Attributes:
        image: The image, or its path.
        size: Its upright width and height in pixels.
        boxes: (n, 4) float32 xyxy, in upright pixels, from 0.
        names: Each box's class.
        ignore: Whether a box is neither a hit nor a miss, as VOC's "difficult" ones are.
        truncated: Whether an object reaches beyond its box, as VOC records it.
        where: The annotation's origin, for messages.
        crowd: Whether a box is ignored with whatever lies inside it, as COCO's crowds are.
        id: COCO's id of the image.
        scores: Each box's score, if a detector drew them.
    """

    image: ImageLike
    size: Size
    boxes: Tensor
    names: list[str]
    ignore: list[bool]
    truncated: list[bool] = field(default_factory=list)
    where: str = ""
    crowd: list[bool] = field(default_factory=list)
    id: int | str | None = None
    scores: list[float] = field(default_factory=list)

    def keep(self, flags: Sequence[bool]) -> "Entry":
        """Return the entry with only the flagged boxes."""
        if all(flags):
            return self
        return replace(
            self,
            boxes=self.boxes[torch.tensor(flags)],
            names=list(compress(self.names, flags)),
            ignore=list(compress(self.ignore, flags)),
            truncated=list(compress(self.truncated, flags)),
            crowd=list(compress(self.crowd, flags)),
            scores=list(compress(self.scores, flags)),
        )

    def renamed(self, names: Mapping[str, str]) -> "Entry":
        """Return the entry with other names for the classes that `names` lists."""
        if names.keys().isdisjoint(self.names):
            return self
        return replace(self, names=[names.get(name, name) for name in self.names])

    def counted_names(self) -> list[str]:
        """Return the class of each box that is not to be ignored."""
        return [name for name, skip in zip(self.names, self.ignore, strict=True) if not skip]

    def same_as(self, other: "Entry") -> bool:
        """Tell whether both have the same picture, boxes, classes and boxes to ignore."""
        return (
            self.size == other.size
            and self.names == other.names
            and self.ignore == other.ignore
            and self.crowd == other.crowd
            and torch.equal(self.boxes, other.boxes)
            and same_picture(self.image, other.image)
        )


def same_picture(first: ImageLike, second: ImageLike) -> bool:
    """Tell whether two images are one file or video frame, or else have the same pixels."""
    if is_path(first) and is_path(second) and os.fspath(first) == os.fspath(second):
        return getattr(first, "time", None) == getattr(second, "time", None)
    return first is second or torch.equal(load_image(first).pixels, load_image(second).pixels)


def check_boxes(entry: Entry, repairs: Counter[str]) -> Entry:
    """Refuse impossible boxes, clip the others and drop empty ones, counting in `repairs`."""
    boxes = as_boxes(entry.boxes, entry.where, entry.size)
    if not len(boxes) == len(entry.names) == len(entry.ignore):
        raise BrgpuError(f"{entry.where}: {len(boxes)} boxes, but {len(entry.names)} labels.")
    bad = ~np.isfinite(boxes).all(1) | (boxes[:, 2:] < boxes[:, :2]).any(1)
    if bad.any():
        i = int(bad.argmax())
        raise BrgpuError(
            f"{entry.where}: box {i + 1} ({entry.names[i]}) is inverted or not a number."
        )
    clipped = boxes.clip(0, np.array(entry.size * 2, np.float32))
    has_area = np.asarray((clipped[:, 2:] > clipped[:, :2]).all(1))
    was_clipped = (abs(clipped - boxes) > 0.01).any(1)
    counts = {
        "clipped to the image": int((was_clipped & has_area).sum()),
        "dropped for having no area": int((~has_area).sum()),
    }
    repairs += Counter(counts)
    unflagged = [False] * len(boxes)
    entry = replace(
        entry,
        boxes=torch.from_numpy(clipped),
        truncated=entry.truncated or unflagged,
        crowd=entry.crowd or unflagged,
    )
    return entry.keep(list(map(bool, has_area)))


def require_pixels(entries: Sequence[Entry]) -> None:
    """Refuse boxes that all lie in their images' first pixel: they are shares of the image."""
    boxed = [entry for entry in entries if entry.names and max(entry.size) > MAX_SHARE]
    if boxed and all(entry.boxes.max() <= MAX_SHARE for entry in boxed):
        raise BrgpuError(
            f"{boxed[0].where}: the boxes run from 0 to 1, but must be in pixels; multiply them "
            "by the image's width and height."
        )
