"""Images with boxes, whatever format they came in."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Literal, SupportsIndex, SupportsInt, overload

import torch
from torch import Tensor
from torch.utils import data as torch_data

from brgpu.datasets.annotations import Annotations, Reading
from brgpu.datasets.boxes import BoxesLike, Frame, as_boxes
from brgpu.datasets.classes import (
    known_name,
    label_name,
    match_names,
    merge_spellings,
    sorted_classes,
)
from brgpu.datasets.detected import DetectionsLike, DetectorLike, HitLike, entries_of_hits, entry_of
from brgpu.datasets.entry import CategoryIds, Entry, check_boxes, require_pixels, same_picture
from brgpu.datasets.export import export
from brgpu.datasets.formats import find_annotations
from brgpu.datasets.torch_format import TorchData, read_torch
from brgpu.datasets.torch_labels import ClassNames
from brgpu.errors import BrgpuError
from brgpu.images.load import ImageLike, as_list, image_size, is_path, is_still_file, load_image
from brgpu.indexing import Rows, is_single_row, select_rows
from brgpu.storage.atomic import PathLike

#: What is meant by an image without a label file: that it holds no object, or that it is left out.
Unlabelled = Literal["background", "skip"]
#: An image and its target, in torchvision's detection format.
Sample = tuple[Tensor, dict[str, Tensor]]

log = logging.getLogger("brgpu")


class Dataset(torch_data.Dataset[Sample]):
    """Images with labelled boxes. An image without boxes is background.

    It is a torch dataset: `data[i]` is an image and its target in torchvision's detection format.
    A slice, a list of numbers or a boolean mask gives a `Dataset`. Two datasets are equal if they
    have the same classes, pictures and boxes, in the same order.

    Args:
        images: Paths, hits, PIL images or tensors.
        boxes: For each image, (n, 4) x0, y0, x1, y1 in upright original pixels, from 0, or
            torchvision's `BoundingBoxes` in any format. Boxes are clipped to the image, and
            dropped if that leaves no area.
        labels: For each image, n class names, or places in `classes`, from 0. For torchvision's
            labels, which start at 1, use `from_torch`.
        classes: The classes in order. By default they are the labels, sorted, and labels that
            differ only in case are one class.
        ignore: For each image, n flags: such a box is neither a hit nor a miss.

    Attributes:
        entries: Each labelled image with its boxes.
        classes: The class names, in order.
        category_ids: COCO's id of each class, which an export keeps.
        unlabelled: The images that have no label file, and so may hold any object. They are not
            among the entries.

    >>> import torch
    >>> images = torch.zeros(2, 3, 48, 64)
    >>> data = Dataset(images, [[[8, 4, 40, 30]], []], [["cat"], []])
    >>> data
    Dataset(2 images, boxes: {'cat': 1})
    >>> image, target = data[0]
    >>> target["boxes"].tolist(), target["labels"].tolist()
    ([[8.0, 4.0, 40.0, 30.0]], [1])
    >>> data[[False, True]].labels
    [[]]
    """

    def __init__(
        self,
        images: Sequence[ImageLike],
        boxes: Sequence[BoxesLike],
        labels: Sequence[Iterable[str | SupportsInt]],
        *,
        classes: Sequence[str] | None = None,
        ignore: Sequence[Iterable[object]] | None = None,
    ) -> None:
        images = as_list(images)
        if any(len(given) != len(images) for given in (boxes, labels, ignore) if given is not None):
            raise BrgpuError(
                f"Need boxes and labels for each of the {len(images)} images, got {len(boxes)} "
                f"and {len(labels)}."
            )
        entries = []
        for i, image in enumerate(images):
            where = os.fspath(image) if is_path(image) else f"image {i}"
            names = [label_name(label, classes, where) for label in as_list(labels[i])]
            flags = [False] * len(names) if ignore is None else [bool(flag) for flag in ignore[i]]
            size = image_size(image)
            corners = torch.from_numpy(as_boxes(boxes[i], where, size))
            source = where if is_still_file(image) else image
            entries.append(Entry(source, size, corners, names, flags, where=where))
        self._set_up(entries, classes, {})
        require_pixels(self.entries)

    def _set_up(
        self, entries: Iterable[Entry], classes: Sequence[str] | None, category_ids: CategoryIds
    ) -> None:
        """Check the entries and set every attribute. All constructors come here."""
        repairs: Counter[str] = Counter()
        entries = list(entries)
        self.entries = [check_boxes(entry, repairs) for entry in entries]
        if repairs:
            log.warning("Boxes %s.", "; ".join(f"{what}: {n}" for what, n in repairs.items()))
        used = (name for entry in entries for name in entry.names)
        self.classes = sorted_classes(used) if classes is None else list(classes)
        self.category_ids = category_ids
        self.unlabelled: list[ImageLike] = []
        self._evaluates_unlabelled = True
        if classes is None:
            self._merge_spellings()

    def _merge_spellings(self) -> None:
        """Make one class of those whose names differ only in case."""
        counts = Counter(dict.fromkeys(self.classes, 0))
        counts.update(name for entry in self.entries for name in entry.names)
        merged = merge_spellings(counts)
        changes = [f"'{name}' as '{usual}'" for name, usual in merged.items() if counts[name]]
        if changes:
            log.warning("Reading the class %s.", ", ".join(changes))
        self._rename(merged)

    def _rename(self, names: Mapping[str, str]) -> None:
        """Rename classes. Where two become one, the id of the one that keeps its name stays."""
        self.entries = [entry.renamed(names) for entry in self.entries]
        self.classes = list(dict.fromkeys(names.get(name, name) for name in self.classes))
        ids = self.category_ids
        self.category_ids = {names.get(name, name): key for name, key in ids.items()}
        self.category_ids |= {name: key for name, key in ids.items() if name not in names}

    def _with_entries(self, entries: Iterable[Entry]) -> "Dataset":
        """Return a dataset like this one, of other entries that have been checked."""
        data = copy(self)
        data.entries = [copy(entry) for entry in entries]
        data.classes = list(self.classes)
        data.unlabelled = list(self.unlabelled)
        return data

    @classmethod
    def from_entries(
        cls,
        entries: Iterable[Entry],
        classes: Sequence[str] | None = None,
        category_ids: CategoryIds | None = None,
    ) -> "Dataset":
        """Make a dataset from the records that another holds in `entries`.

        Args:
            entries: One for each image. They are copied, and their boxes checked and clipped.
            classes: The classes in order; by default the entries' names, sorted.
            category_ids: COCO's id of each class, for an export to keep.

        Returns:
            The dataset, in the order of `entries`.
        """
        data = cls.__new__(cls)
        data._set_up(entries, classes, category_ids or {})
        return data

    @classmethod
    def open(
        cls,
        path: PathLike,
        split: str | None = None,
        *,
        frame: Frame | None = None,
        unlabelled: Unlabelled | None = None,
    ) -> "Dataset":
        """Read a dataset in the VOC, COCO or YOLO format.

        Args:
            path: Its folder, or its COCO `.json`, YOLO `.yaml` or Darknet `.data` file.
            split: The part to read, such as "train"; by default every image.
            frame: Whether boxes on photos that EXIF turns are on the "upright" or the "stored"
                pixels. By default the declared size tells, and failing that they are upright.
            unlabelled: Whether images without a label file are "background", or to "skip" them.
                By default they are kept apart, in the attribute of this name.

        Returns:
            The dataset. Only the images' headers have been read.

        Raises:
            BrgpuError: An annotation is faulty. The message names its file and entry.
        """
        return cls._read(find_annotations(path), split, frame)._without_unlabelled(unlabelled)

    @classmethod
    def from_torch(cls, dataset: TorchData, classes: ClassNames | None = None) -> "Dataset":
        """Read a torch dataset in torchvision's detection format.

        Each item is drawn once, so random transforms give one version of it. Its pixels go to a
        temporary file, which lasts as long as the result is in use in this process.

        Args:
            dataset: A map-style or a finite iterable dataset of `(image, target)`. The image is a
                PIL image, or a (C, H, W) tensor of bytes or of floats from 0 to 1. The target has
                "boxes", (n, 4) xyxy pixels or `BoundingBoxes` in any format, n "labels", and
                perhaps n "iscrowd" flags. Of a `DataLoader`, the items that its sampler can draw
                are read, in the dataset's order and without its collate function.
            classes: A list of names, the first of which has label 1, since 0 is the background.
                The list may also start with "__background__" for label 0, whose boxes are then
                dropped. For any other numbering, give `{label: name}`. By default the names are
                those of a wrapped VOC or COCO dataset, or the dataset's attribute `classes`, or
                else "1", "2" and so on.

        Returns:
            The dataset, with each class's label in `category_ids`.

        >>> import torch
        >>> target = {"boxes": torch.tensor([[1, 2, 8, 9]]), "labels": torch.tensor([2])}
        >>> Dataset.from_torch([(torch.zeros(3, 10, 10), target)], ["cat", "dog"]).labels
        [['dog']]
        """
        if isinstance(dataset, Dataset) and classes is None:
            return dataset._with_entries(dataset.entries)
        return cls._from_reading(read_torch(dataset, classes), "The dataset", in_pixels=True)

    @classmethod
    def _from_reading(cls, reading: Reading, title: str, *, in_pixels: bool) -> "Dataset":
        if not reading.entries:
            raise BrgpuError(f"{title} has no images.")
        data = cls.from_entries(reading.entries, reading.classes, reading.category_ids)
        if in_pixels:
            require_pixels(data.entries)
        data.unlabelled = list(reading.unlabelled)
        data._evaluates_unlabelled = not reading.unlisted
        return data

    @classmethod
    def _read(cls, annotations: Annotations, split: str | None, frame: Frame | None) -> "Dataset":
        if frame not in (None, "upright", "stored"):
            raise BrgpuError(f"Unknown frame '{frame}'; choose upright or stored.")
        reading = annotations.read(split, frame)
        title = f"The dataset {annotations.path}"
        data = cls._from_reading(reading, title, in_pixels=annotations.in_pixels)
        data._merge_spellings()
        if data.unlabelled:
            count = len(data.unlabelled)
            log.warning("Images without a label file: %d, such as %s.", count, data.unlabelled[0])
        return data

    def _without_unlabelled(self, unlabelled: Unlabelled | None) -> "Dataset":
        """Return the dataset with its unlabelled images taken as background, or dropped."""
        if unlabelled not in (None, "background", "skip"):
            raise BrgpuError(f"unlabelled is 'background' or 'skip', not '{unlabelled}'.")
        if unlabelled is None or not self.unlabelled:
            return self
        images = self.unlabelled if unlabelled == "background" else []
        empty = [Entry(image, image_size(image), torch.empty(0, 4), [], []) for image in images]
        return self.from_entries(self.entries + empty, self.classes, self.category_ids)

    @classmethod
    def resolve(
        cls,
        data: PathLike | TorchData,
        split: str | None,
        *,
        training: bool,
        frame: Frame | None = None,
        unlabelled: Unlabelled | None = None,
    ) -> "Dataset":
        """Return a dataset to train or to evaluate on.

        Args:
            data: A dataset, a path for `open`, or a torch dataset or loader for `from_torch`.
            split: The part of a path's dataset; by default the usual one for the purpose, such as
                "train" or "val".
            training: Whether it is for training. For evaluation, images without a label file are
                background while they are under a fifth of all; beyond that, `unlabelled` must say.
            frame, unlabelled: As for `open`.

        Returns:
            The dataset. A `Dataset` that needs no change is returned itself.
        """
        if isinstance(data, str | os.PathLike):
            annotations = find_annotations(data)
            if split is None:
                split = annotations.usual_split(training)
                if split:
                    log.warning("Using the split '%s'.", split)
            data = cls._read(annotations, split, frame)
        elif split is not None:
            raise BrgpuError("A split can be chosen only from a path, not from a Dataset.")
        elif not isinstance(data, Dataset):
            data = cls.from_torch(data)
        if unlabelled is None and not training and data.unlabelled:
            unlabelled = data._unlabelled_in_evaluation()
        return data._without_unlabelled(unlabelled)

    def _unlabelled_in_evaluation(self) -> Unlabelled:
        """Return what images without a label file mean where nobody has said, or else raise."""
        if not self._evaluates_unlabelled:
            return "skip"
        total = len(self) + len(self.unlabelled)
        if 5 * len(self.unlabelled) < total:
            return "background"
        raise BrgpuError(
            f"{len(self.unlabelled)} of {total} images have no label file. If they hold no object, "
            "give --unlabelled background; if they are not labelled yet, --unlabelled skip (in "
            "Python, Dataset.open takes unlabelled=)."
        )

    @classmethod
    def from_detections(
        cls,
        detections: Iterable[DetectionsLike],
        detector: DetectorLike | None = None,
        *,
        empty: bool = False,
    ) -> "Dataset":
        """Make a dataset of what `detect` found, to export or to train on.

        Args:
            detections: One `Detections` for each picture.
            detector: Gives the classes and their ids; without it, they are those that were found.
            empty: Whether to keep the pictures in which nothing was found, as background. By
                default they are left out, since the detector may have missed an object.

        Returns:
            The dataset, in the order of `detections`. It keeps the scores for an export.
        """
        entries = [entry_of(found) for found in detections if empty or found.labels]
        if detector is None:
            return cls.from_entries(entries)
        return cls.from_entries(entries, detector.classes, detector.origin.get("category_ids"))

    @classmethod
    def from_hits(cls, hits: Mapping[str, Iterable[HitLike]]) -> "Dataset":
        """Make a dataset of the boxes that searches found.

        Training takes the rest of each picture to hold none of the classes, so give every object
        in it: search with `objects=True`, and keep the hits that are right.

        Args:
            hits: For each class's name, its hits from an index with regions.

        Returns:
            One image for each picture, in the order of their first hits, with all its boxes.
        """
        return cls.from_entries(entries_of_hits(hits), list(hits))

    def export(
        self,
        folder: PathLike,
        format: str = "coco",
        *,
        force: bool = False,
        val: float | None = None,
    ) -> None:
        """Write the annotations, with upright copies of the labelled images.

        Args:
            folder: Where to write.
            format: "coco", "voc" or "yolo".
            force: Whether to write into a folder that is not empty. That replaces an earlier
                export there, and no other file.
            val: The share of images for a validation split; by default 0.2 for YOLO, whose
                trainers need one, and else 0. Near-duplicates and a video's frames stay together.
        """
        ids = self.category_ids
        if len({ids[name] for name in self.classes if name in ids}) < len(self.classes):
            ids = {name: number for number, name in enumerate(self.classes, 1)}
        ids = {name: ids[name] for name in self.classes}
        export(self.entries, ids, folder, format, force=force, val=val)

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, key: int) -> Sample: ...

    @overload
    def __getitem__(self, key: Rows) -> "Dataset": ...

    def __getitem__(self, key: SupportsIndex | Rows) -> "Sample | Dataset":
        """Return one image with its target, or for several rows their `subset`.

        Args:
            key: A number; or a slice, a list or tensor of numbers, or a boolean mask.

        Returns:
            For a number, the upright image, (3, H, W) float32 from 0 to 1, and a dict of "boxes",
            (n, 4) float32 xyxy `BoundingBoxes` in pixels; "labels", (n,) int64, where 1 is
            `classes[0]` and 0 is kept for the background; and "iscrowd", (n,) int64, which is 1 for
            each box that is to be ignored.
        """
        rows = select_rows(key, len(self))
        if not is_single_row(key):
            return self.subset(rows)
        from torchvision.tv_tensors import BoundingBoxes

        entry = self.entries[rows[0]]
        labels = [self.classes.index(name) + 1 for name in entry.names]
        width, height = entry.size
        target = {
            "boxes": BoundingBoxes(entry.boxes.clone(), format="XYXY", canvas_size=(height, width)),
            "labels": torch.tensor(labels, dtype=torch.int64),
            "iscrowd": torch.tensor(entry.ignore, dtype=torch.int64),
        }
        return load_image(entry.image).pixels.contiguous() / 255, target

    def __iter__(self) -> Iterator[Sample]:
        return (self[row] for row in range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Dataset):
            return NotImplemented
        return (
            self.classes == other.classes
            and len(self) == len(other)
            and len(self.unlabelled) == len(other.unlabelled)
            and all(map(Entry.same_as, self.entries, other.entries))
            and all(map(same_picture, self.unlabelled, other.unlabelled))
        )

    def __repr__(self) -> str:
        unlabelled = f", {len(self.unlabelled)} unlabelled" if self.unlabelled else ""
        return f"Dataset({len(self)} images{unlabelled}, boxes: {self.counts()})"

    @property
    def images(self) -> list[ImageLike]:
        """Each image's path, or the image itself."""
        return [entry.image for entry in self.entries]

    @property
    def boxes(self) -> list[Tensor]:
        """For each image, (n, 4) float32 xyxy in upright pixels."""
        return [entry.boxes for entry in self.entries]

    @property
    def labels(self) -> list[list[str]]:
        """For each image, its boxes' class names."""
        return [entry.names for entry in self.entries]

    def counts(self) -> dict[str, int]:
        """Count the boxes of each class.

        Returns:
            A count for each of `classes`, in their order. Boxes to be ignored are not counted.
        """
        counted = Counter(name for entry in self.entries for name in entry.counted_names())
        return {name: counted[name] for name in self.classes}

    def subset(self, rows: Iterable[int]) -> "Dataset":
        """Choose some of the images, as `data[rows]` does.

        Args:
            rows: Their numbers, in the order wanted, or a boolean mask.

        Returns:
            A dataset with the same classes. The unlabelled images stay for training, but
            evaluation is on the chosen images alone.
        """
        data = self._with_entries(self.entries[row] for row in select_rows(list(rows), len(self)))
        data._evaluates_unlabelled = False
        return data

    def only(self, classes: Sequence[str]) -> "Dataset":
        """Choose some of the classes.

        Args:
            classes: Their names, in any case and with or without accents. An unknown one is an
                error.

        Returns:
            A dataset of every image, with these classes in this order, and only their boxes.
        """
        wanted = list(dict.fromkeys(known_name(name, self.classes) for name in as_list(classes)))
        entries = (entry.keep([name in wanted for name in entry.names]) for entry in self.entries)
        data = self._with_entries(entries)
        data.classes = wanted
        return data

    def spelt_as(self, classes: Sequence[str]) -> "Dataset":
        """Spell the classes as another list does, such as a detector's.

        Args:
            classes: Names that may differ from the dataset's in spaces, case or accents.

        Returns:
            The dataset with those names. A class that fits none of them, or several, is unchanged.
        """
        pairs = match_names(self.classes, classes)
        changed = {name: spelling for name, spelling in pairs.items() if name != spelling}
        if not changed:
            return self
        data = self._with_entries(self.entries)
        data._rename(changed)
        return data
