"""Bringing boxes, as other tools give them, to corners in an upright image's pixels."""

import logging
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.images.decode import Size, opened, orientation, upright_size

#: The pixels that boxes were drawn on: those that a viewer shows, or those before EXIF turns them.
Frame = Literal["upright", "stored"]
BoxesLike = Tensor | ArrayLike
#: A coordinate that is a share of the image may overhang it this far. A larger one is in pixels.
MAX_SHARE = 1.5
# The EXIF orientations that mirror x, and those that mirror y, once the axes are in place.
_MIRRORING_ORIENTATIONS = ((2, 3, 6, 7), (3, 4, 7, 8))

log = logging.getLogger("brgpu")


def as_boxes(values: BoxesLike, where: str, size: Size) -> NDArray[np.float32]:
    """Return n rows of corners, or torchvision's `BoundingBoxes` in any format, as (n, 4) xyxy."""
    if isinstance(values, Tensor):
        if hasattr(values, "canvas_size"):
            values = _from_torchvision(values, where, size)
        values = values.tolist()
    try:
        boxes = np.array(values, np.float32)
        if boxes.size and boxes.shape[-1] != 4:
            raise ValueError
        return boxes.reshape(-1, 4)
    except (ValueError, TypeError, IndexError):
        raise BrgpuError(f"{where}: boxes must be rows of four numbers.") from None


def _from_torchvision(boxes: Tensor, where: str, size: Size) -> Tensor:
    from torchvision.ops import box_convert
    from torchvision.tv_tensors import BoundingBoxes

    assert isinstance(boxes, BoundingBoxes)
    height, width = boxes.canvas_size
    if (width, height) != size:
        raise BrgpuError(
            f"{where}: the boxes' canvas has {width}x{height} pixels, "
            f"but the image has {size[0]}x{size[1]}."
        )
    rotated = boxes.shape[-1] > 4
    values = boxes.as_subclass(Tensor).double()
    corners = box_convert(values, boxes.format.name.lower(), "xyxyxyxy" if rotated else "xyxy")
    if not rotated:
        return torch.as_tensor(corners)
    points = corners.reshape(-1, 4, 2)
    return torch.cat([points.amin(1), points.amax(1)], 1)


def around_centre(x: float, y: float, width: float, height: float) -> list[float]:
    """Return the corners of the box of this size that is centred on (x, y)."""
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def enclose_rotated(box: Sequence[float], degrees: float) -> list[float]:
    """Return the smallest upright box that holds the xyxy `box`, once turned about its centre.

    >>> [round(value) for value in enclose_rotated([40, 50, 120, 70], 90)]
    [70, 20, 90, 100]
    """
    if degrees % 180 == 0:
        return list(box)
    x0, y0, x1, y1 = box
    angle = math.radians(degrees % 180)
    cos = abs(math.cos(angle))
    sin = abs(math.sin(angle))
    width = (x1 - x0) * cos + (y1 - y0) * sin
    height = (x1 - x0) * sin + (y1 - y0) * cos
    return around_centre((x0 + x1) / 2, (y0 + y1) / 2, width, height)


class Header(NamedTuple):
    """What an image file's header says about the frames that its boxes may be in.

    Attributes:
        path: The file.
        size: The upright width and height in pixels.
        orientation: EXIF's, from 1 (upright as stored) to 8. Those from 5 swap the two axes.
    """

    path: str
    size: Size
    orientation: int

    @classmethod
    def read(cls, path: str) -> "Header":
        """Read it without decoding the image."""
        with opened(path) as image:
            return cls(path, upright_size(image), orientation(image))

    def size_in(self, frame: Frame) -> Size:
        """Return the width and height of the upright or the stored pixels."""
        return self.size[::-1] if frame == "stored" and self.orientation > 4 else self.size

    def choose_frame(
        self, given: Frame | None, where: str, declared: Sequence[float] = (0, 0), *, boxed: bool
    ) -> Frame:
        """Return the frame that an annotation's boxes are in.

        Args:
            given: The frame, if it is known. It always wins.
            where: The annotation, for messages.
            declared: The width and height that the annotation states; 0 if it does not.
            boxed: Whether there is a box, without which the choice needs no notice.
        """
        frames: list[Frame] = ["upright", "stored"]
        if all(declared):
            frames = [frame for frame in frames if self.size_in(frame) == tuple(declared)]
        if not frames:
            raise BrgpuError(
                f"{where}: declares {declared[0]:g}x{declared[1]:g} pixels, "
                f"but {self.path} has {self.size[0]}x{self.size[1]}."
            )
        if given is None and len(frames) > 1 and self.orientation > 1 and boxed:
            log.warning(
                "%s: EXIF turns the image; its boxes are taken as upright (see --frame).", where
            )
        return given or frames[0]

    def to_upright(self, rows: Sequence[Sequence[float]], frame: Frame) -> Tensor:
        """Return xyxy boxes in the pixels of `frame` as (n, 4) float32 upright ones."""
        boxes = np.array(rows, np.float64).reshape(-1, 4)
        if frame == "stored":
            if self.orientation > 4:
                boxes = boxes[:, [1, 0, 3, 2]]
            for axis, mirroring in enumerate(_MIRRORING_ORIENTATIONS):
                if self.orientation in mirroring:
                    boxes[:, [axis, axis + 2]] = self.size[axis] - boxes[:, [axis + 2, axis]]
        return torch.from_numpy(boxes).float()
