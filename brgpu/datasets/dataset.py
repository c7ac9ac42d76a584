"""Images with boxes, whatever format they came in."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from brgpu.datasets.entry import Entry, check_boxes
from brgpu.datasets.export import export
from brgpu.datasets.formats import Annotations
from brgpu.errors import BrgpuError
from brgpu.images.load import Source, as_list, image_size, is_path, is_still_file
from brgpu.storage.atomic import PathLike

Unlabelled = Literal["background", "skip"]

log = logging.getLogger("brgpu")


class Dataset:
    """Images with labelled boxes. An image without boxes is background.

    Args:
        images: Paths, hits, PIL images or tensors.
        boxes: For each image, (n, 4) x0, y0, x1, y1 in upright original pixels, from 0.
            Boxes are clipped to the image, and dropped if that leaves no area.
        labels: For each image, n class names, or numbers into `classes`.
        classes: The classes in order; by default the labels, sorted.
        ignore: For each image, n flags: such a box is neither a hit nor a miss.
    """

    def __init__(
        self,
        images: Sequence[Source],
        boxes: Sequence[Any],
        labels: Sequence[Any],
        *,
        classes: Sequence[str] | None = None,
        ignore: Sequence[Any] | None = None,
    ) -> None:
        images = as_list(images)
        if (
            len({len(images), len(boxes), len(labels), len(images if ignore is None else ignore)})
            > 1
        ):
            raise BrgpuError(
                f"Need boxes and labels for each of the {len(images)} images, got {len(boxes)} "
                f"and {len(labels)}."
            )
        entries = []
        for i, image in enumerate(images):
            where = os.fspath(image) if is_path(image) else f"image {i}"
            names = [_name(label, classes, where) for label in as_list(labels[i])]
            flags = [False] * len(names) if ignore is None else [bool(flag) for flag in ignore[i]]
            source = where if is_still_file(image) else image
            entries.append(Entry(source, image_size(image), boxes[i], names, flags, where=where))
        self._fill(entries, classes)

    def _fill(self, entries: list[Entry], classes: Sequence[str] | None) -> "Dataset":
        mended: Counter[str] = Counter()
        self.entries = [check_boxes(entry, mended) for entry in entries]
        if mended:
            log.warning("Boxes %s.", "; ".join(f"{what}: {n}" for what, n in mended.items()))
        used = {name for entry in entries for name in entry.names}
        numbers = all(map(str.isdecimal, used))
        self.classes = (
            sorted(used, key=int if numbers else None) if classes is None else list(classes)
        )
        self.category_ids: dict[str, int | str] = {}  #: COCO's, which an export keeps
        self.unlabelled: list[Source] = []  #: images without a label file; not in `entries`
        return self

    @classmethod
    def from_entries(
        cls,
        entries: Iterable[Entry],
        classes: Sequence[str] | None = None,
        category_ids: dict[str, int | str] | None = None,
    ) -> "Dataset":
        """A dataset of checked copies of `entries`."""
        data = cls.__new__(cls)._fill(list(entries), classes)
        data.category_ids = category_ids or {}
        return data

    @classmethod
    def open(
        cls,
        path: PathLike,
        split: str | None = None,
        *,
        frame: str | None = None,
        unlabelled: Unlabelled | None = None,
    ) -> "Dataset":
        """Read a VOC folder, a COCO JSON file or a YOLO `data.yaml`: one `split`, or every image.

        `frame` says whether boxes on photos that EXIF turns are on the "upright" or the "stored"
        pixels, where the declared size cannot tell.
        """
        if frame not in (None, "upright", "stored"):
            raise BrgpuError(f"Unknown frame '{frame}'; choose upright or stored.")
        entries, classes, category_ids, bare = Annotations.find(path).read(split, frame)
        data = cls.from_entries(entries, classes, category_ids)
        data.unlabelled = list(bare)
        if not len(data):
            raise BrgpuError(f"The dataset {os.fspath(path)} has no images.")
        return data._settle_unlabelled(unlabelled)

    def _settle_unlabelled(self, choice: Unlabelled | None) -> "Dataset":
        if choice not in (None, "background", "skip"):
            raise BrgpuError(f"Unknown unlabelled '{choice}'; choose background or skip.")
        if choice is None or not self.unlabelled:
            return self
        images = self.unlabelled if choice == "background" else []
        empty = [Entry(image, image_size(image), torch.empty(0, 4), [], []) for image in images]
        return self.from_entries(self.entries + empty, self.classes, self.category_ids)

    @classmethod
    def from_detections(
        cls, detections: Iterable[Any], detector: Any = None, *, empty: bool = False
    ) -> "Dataset":
        """What `detect` found, to export or to train on. The `detector` gives the classes."""
        entries = [
            Entry(f.image, f.size, f.boxes, f.labels, [False] * len(f), scores=f.scores.tolist())
            for f in detections
            if empty or len(f)
        ]
        if detector is None:
            return cls.from_entries(entries)
        return cls.from_entries(entries, detector.classes, detector.origin.get("category_ids"))

    def export(
        self, folder: PathLike, format: str = "coco", *, force: bool = False, val: float = 0.2
    ) -> None:
        """Write "coco", "voc" or "yolo" annotations, with copies of the images.

        A folder that is not empty is refused unless `force`, which replaces an earlier export
        there, and no other file.
        """
        known = [self.category_ids.get(name) for name in self.classes]
        distinct = None not in known and len(set(known)) == len(known)
        ids = {n: self.category_ids[n] if distinct else i for i, n in enumerate(self.classes, 1)}
        export(self.entries, ids, folder, format, force)

    @classmethod
    def resolve(
        cls,
        data: "Dataset | PathLike",
        split: str | None,
        *,
        training: bool,
        frame: str | None = None,
        unlabelled: Unlabelled | None = None,
    ) -> "Dataset":
        """`data`, opened if it is a path: by default, the usual split for the purpose."""
        if isinstance(data, Dataset):
            if split is not None:
                raise BrgpuError("A split can be chosen only from a path, not from a Dataset.")
        else:
            if split is None and (split := Annotations.find(data).usual_split(training)):
                log.warning("Using the split '%s'.", split)
            data = cls.open(data, split, frame=frame)
        if unlabelled is None and not training and data.unlabelled:
            if 4 * len(data.unlabelled) >= len(data):
                raise BrgpuError(
                    f"{len(data.unlabelled)} of {len(data) + len(data.unlabelled)} images have no "
                    "label file; say what is meant with --unlabelled background or skip."
                )
            unlabelled = "background"
        return data._settle_unlabelled(unlabelled)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"Dataset({len(self)} images, boxes: {self.counts()})"

    @property
    def images(self) -> list[Source]:
        """Each image's path, or the image itself."""
        return [entry.image for entry in self.entries]

    @property
    def boxes(self) -> list[Tensor]:
        """For each image, (n, 4) float32 xyxy."""
        return [entry.boxes for entry in self.entries]

    @property
    def labels(self) -> list[list[str]]:
        """For each image, its boxes' class names."""
        return [entry.names for entry in self.entries]

    def counts(self) -> dict[str, int]:
        """The number of boxes of each class, less those to be ignored."""
        counted = Counter(
            name
            for e in self.entries
            for name, skip in zip(e.names, e.ignore, strict=True)
            if not skip
        )
        return {name: counted[name] for name in self.classes}

    def subset(self, rows: Iterable[int]) -> "Dataset":
        """These images, with the same classes."""
        return self._with((self.entries[row] for row in rows), self.classes)

    def _with(self, entries: Iterable[Entry], classes: Sequence[str]) -> "Dataset":
        data = self.from_entries(entries, classes, self.category_ids)
        data.unlabelled = list(self.unlabelled)
        return data

    def only(self, classes: Sequence[str]) -> "Dataset":
        """Every image, with the boxes of these classes alone."""
        if unknown := [name for name in classes if name not in self.classes]:
            raise BrgpuError(
                f"Unknown class '{unknown[0]}'; the dataset has {', '.join(self.classes)}."
            )
        entries = (e.keep([name in classes for name in e.names]) for e in self.entries)
        return self._with(entries, list(dict.fromkeys(classes)))


def _name(label: Any, classes: Sequence[str] | None, where: str) -> str:
    if not isinstance(label, str):
        number = int(torch.as_tensor(label))
        label = classes[number] if classes and 0 <= number < len(classes) else str(number)
    if classes is not None and label not in classes:
        raise BrgpuError(f"{where}: unknown class '{label}'.")
    return str(label)
