"""What a dataset needs of a detector, its results and search hits, which it cannot import."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from brgpu.datasets.entry import Entry
from brgpu.errors import BrgpuError
from brgpu.images.decode import Size
from brgpu.images.load import ImageLike, as_list, image_size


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


class HitLike(Protocol):
    """A picture that a search found, such as a `brgpu.Hit`."""

    @property
    def key(self) -> str:
        """Names what it shows."""

    @property
    def box(self) -> Sequence[float] | None:
        """xyxy, in upright pixels."""

    def __fspath__(self) -> str: ...


def entries_of_hits(hits: Mapping[str, Iterable[HitLike]]) -> list[Entry]:
    """Return an annotation for each picture among the hits of each class."""
    if not isinstance(hits, Mapping):
        raise BrgpuError('Give the hits of each class by its name, as in {"cup": hits}.')
    pictures: dict[str, HitLike] = {}
    objects: dict[str, dict[tuple[str, Sequence[float]], None]] = {}  # a set that keeps its order
    for name, found in hits.items():
        for hit in as_list(found):
            if getattr(hit, "box", None) is None:
                raise BrgpuError(
                    f"A hit of '{name}' has no box. Search an index with regions for those."
                )
            pictures.setdefault(hit.key, hit)
            objects.setdefault(hit.key, {})[name, tuple(hit.box)] = None
    entries = []
    for key, picture in pictures.items():
        names, boxes = zip(*objects[key], strict=True)
        ignore = [False] * len(names)
        entries.append(Entry(picture, image_size(picture), torch.tensor(boxes), [*names], ignore))
    return entries


def entry_of(found: DetectionsLike) -> Entry:
    """Return the detections of one image as its annotation."""
    if found.image is None:
        raise BrgpuError("These detections do not hold their image, so they cannot form a dataset.")
    ignore = [False] * len(found.labels)
    scores = found.scores.tolist()
    return Entry(found.image, found.size, found.boxes, found.labels, ignore, scores=scores)
