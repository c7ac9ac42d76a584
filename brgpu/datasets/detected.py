"""What a dataset needs of a detector and its results, which it cannot import."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from brgpu.datasets.entry import Entry
from brgpu.errors import BrgpuError
from brgpu.images.decode import Size
from brgpu.images.load import ImageLike


class DetectionsLike(Protocol):
    """What was found in one image, such as a `brgpu.Detections`.

    Attributes:
        image: The image, or its path.
        size: Its upright width and height in pixels.
        boxes: (n, 4) xyxy, in upright pixels.
        scores: (n,).
        labels: The n class names.
    """

    image: ImageLike | None
    size: Size
    boxes: Tensor
    scores: Tensor
    labels: list[str]


class DetectorLike(Protocol):
    """What found it, such as a `brgpu.Detector`."""

    @property
    def classes(self) -> Sequence[str]:
        """The class names, in order."""

    @property
    def origin(self) -> Mapping[str, Any]:
        """Facts about its training set, which may include the "category_ids"."""


def entry_of(found: DetectionsLike) -> Entry:
    """Return the detections of one image as its annotation."""
    if found.image is None:
        raise BrgpuError("These detections do not hold their image, so they cannot form a dataset.")
    ignore = [False] * len(found.labels)
    scores = found.scores.tolist()
    return Entry(found.image, found.size, found.boxes, found.labels, ignore, scores=scores)
