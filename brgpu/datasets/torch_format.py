"""Reading a torch dataset in torchvision's detection format: pairs of an image and a target."""

import logging
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from brgpu.datasets.annotations import Reading
from brgpu.datasets.boxes import as_boxes
from brgpu.datasets.entry import CategoryIds, Entry
from brgpu.datasets.image_copies import ImageCopies
from brgpu.datasets.torch_labels import ClassNames, choose_names, is_background, is_ours, name_of
from brgpu.errors import BrgpuError, ImageError
from brgpu.images.load import in_background, is_path, load_image
from brgpu.progress import progress

#: A torch dataset of (image, target) pairs, or a `DataLoader` over one.
TorchData = torch_data.Dataset[Any] | torch_data.DataLoader[Any]

_OVERSHOOT = 0.3  # bicubic resizing leaves the range of pixels by less, and `Normalize` by more
_MOST_NUMBERED_CLASSES = 10_000  # larger labels are ids, and no count of classes

log = logging.getLogger("brgpu")


class _Sample(NamedTuple):
    """An item of a dataset, behind any `Subset` or `ConcatDataset`."""

    dataset: Any
    row: int
    item: object


class _Drawn(NamedTuple):
    """An item as an entry that still holds its pixels, with the file that they may be from."""

    number: int
    entry: Entry
    source_file: str | None


class _Drawer:
    """Draws the items of a torch dataset, and names their labels.

    Attributes:
        names: For each of the datasets behind it, by `id`, the name of each label, if known.
    """

    def __init__(self, classes: ClassNames | None) -> None:
        self._classes = classes
        self.names: dict[int, dict[int, str] | None] = {}

    def draw(self, data: TorchData) -> Iterator[_Drawn]:
        """Yield each item once, in order."""
        for number, (dataset, row, item) in enumerate(_samples(data)):
            if id(dataset) not in self.names:
                self.names[id(dataset)] = choose_names(dataset, self._classes)
            names = self.names[id(dataset)]
            where = f"Item {number}"
            if isinstance(item, Entry):
                labels = {name: dataset.classes.index(name) + 1 for name in item.names}
                renaming = {name: str(name_of(labels[name], names, where)) for name in labels}
                yield _Drawn(number, item.renamed(renaming), None)
            else:
                yield _Drawn(number, _entry(item, names, where), _source_file(dataset, row))


def read_torch(data: TorchData, classes: ClassNames | None) -> Reading:
    """Draw each item once, and keep its boxes in memory and its pixels on the disk."""
    copies = ImageCopies()

    def store(drawn: _Drawn) -> Entry:
        if is_path(drawn.entry.image):
            return drawn.entry
        path = copies.keep(drawn.entry.image, f"{drawn.number:06}", drawn.source_file)
        return replace(drawn.entry, image=path)

    drawer = _Drawer(classes)
    entries = []
    for result in progress(in_background(store, drawer.draw(data)), "Reading the dataset"):
        if isinstance(result, ImageError):
            raise result
        entries.append(result)
    ids = _category_ids(drawer.names.values(), entries)
    if not ids:
        return Reading(entries)
    used = {name for entry in entries for name in entry.names}
    # Labels that start at 0 would show as a 0 or, where none is drawn, as an unused last class.
    if used and _is_plain_list(classes) and list(ids)[-1] not in used:
        log.warning("Label 1 is read as '%s', since 0 is the background.", next(iter(ids)))
    return Reading(entries, [*ids, *sorted(used - ids.keys())], ids)


def _is_plain_list(classes: ClassNames | None) -> bool:
    """Tell whether only convention says which label the first of `classes` has."""
    return bool(classes and not isinstance(classes, Mapping) and not is_background(classes[0]))


def _category_ids(namings: Iterable[dict[int, str] | None], entries: list[Entry]) -> CategoryIds:
    """Return each class's label, in order. Unnamed classes run from 1 to the largest label."""
    ids: CategoryIds = {}
    for names in namings:
        if names is None:
            used = {int(name) for entry in entries for name in entry.names if name.isdecimal()}
            if 0 < max(used, default=0) <= _MOST_NUMBERED_CLASSES:
                used.update(range(1, max(used)))
            names = {label: str(label) for label in sorted(used)}
        for label, name in names.items():
            if label or not is_background(name):
                ids.setdefault(name, label)
    return ids


def _samples(data: TorchData) -> Iterator[_Sample]:
    """Yield each item once. Of a loader, only its dataset and its choice of rows count."""
    dataset: Any = data.dataset if isinstance(data, torch_data.DataLoader) else data
    if isinstance(dataset, torch_data.IterableDataset):
        return (_Sample(dataset, row, item) for row, item in enumerate(dataset))
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or is_path(dataset):
        raise BrgpuError(
            f"A torch dataset has a length and items, or is an IterableDataset; "
            f"{type(dataset).__name__} is neither."
        )
    rows = _sampled_rows(data) if isinstance(data, torch_data.DataLoader) else range(len(dataset))
    return (_sample(dataset, row) for row in rows)


def _sampled_rows(loader: torch_data.DataLoader[Any]) -> Iterable[int]:
    """Return every row that a loader can draw: a sampler may hold some back for validation."""
    batches = loader.batch_sampler
    sampler: Any = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if sampler is None:
        sampler = (row for batch in batches or () for row in batch)
    elif isinstance(sampler, torch_data.RandomSampler):
        sampler = range(len(sampler.data_source))
    elif isinstance(sampler, torch_data.WeightedRandomSampler):
        sampler = sampler.weights.nonzero().flatten()
    elif isinstance(sampler, torch_data.DistributedSampler):
        sampler = range(len(sampler.dataset))  # type: ignore[arg-type]
    return sorted({int(row) for row in sampler})


def _sample(dataset: Any, row: int) -> _Sample:
    """Draw one item. A subclass with a `__getitem__` of its own is never looked behind."""
    get_item = type(dataset).__getitem__
    if get_item is torch_data.Subset.__getitem__:
        return _sample(dataset.dataset, int(dataset.indices[row]))
    if get_item is torch_data.ConcatDataset.__getitem__:
        row %= len(dataset)
        part = bisect_right(dataset.cumulative_sizes, row)
        return _sample(dataset.datasets[part], row - [0, *dataset.cumulative_sizes][part])
    if is_ours(dataset):  # its files need no copies
        return _Sample(dataset, row, dataset.entries[row])
    return _Sample(dataset, row, dataset[row])


def _source_file(dataset: object, row: int) -> str | None:
    """Return the file that one of torchvision's datasets reads for a row."""
    from torchvision.datasets import CocoDetection, VOCDetection

    try:
        if isinstance(dataset, VOCDetection):
            return os.path.abspath(dataset.images[row])
        if isinstance(dataset, CocoDetection):
            name = dataset.coco.imgs[dataset.ids[row]]["file_name"]
            return os.path.abspath(os.path.join(dataset.root, name))
    except (AttributeError, LookupError):  # a subclass may keep its files in another way
        pass
    return None


def _entry(item: object, names: Mapping[int, str] | None, where: str) -> Entry:
    """Return an (image, target) pair as an entry that holds its pixels."""
    if not isinstance(item, tuple | list) or len(item) < 2 or not _is_target(item[1]):
        raise BrgpuError(
            f"{where} is not (image, {{'boxes': ..., 'labels': ...}}). For one of torchvision's "
            "datasets, use wrap_dataset_for_transforms_v2."
        )
    target = item[1]
    photo = load_image(as_drawn(item[0], where))
    boxes = torch.from_numpy(as_boxes(target.get("boxes", []), where, photo.size))
    labels = [name_of(label, names, where) for label in _as_values(target.get("labels", []))]
    if len(labels) != len(boxes):
        raise BrgpuError(f"{where}: {len(boxes)} boxes, but {len(labels)} labels.")
    crowd = [bool(flag) for flag in _as_values(target.get("iscrowd", []))]
    if not any(crowd):  # `SanitizeBoundingBoxes` drops boxes and leaves their flags behind
        crowd = [False] * len(boxes)
    if len(crowd) != len(boxes):
        raise BrgpuError(f"{where}: {len(boxes)} boxes, but {len(crowd)} iscrowd flags.")
    entry = Entry(
        photo, photo.size, boxes, [name or "" for name in labels], crowd, where=where, crowd=crowd
    )
    return entry.keep([name is not None for name in labels])


def _is_target(target: object) -> bool:
    """Tell a target from anything else. torchvision gives an empty COCO image only its id."""
    if not isinstance(target, Mapping):
        return False
    return target.keys() >= {"boxes", "labels"} or target.keys() <= {"image_id"}


def _as_values(values: Any) -> list[object]:
    """Return a tensor, array or list of numbers or names as a flat list of Python's own."""
    if isinstance(values, Tensor | np.ndarray):
        return list(values.reshape(-1).tolist())
    values = values if isinstance(values, list | tuple) else [values]
    return [v.item() if isinstance(v, Tensor | np.generic) else v for v in values]


def as_drawn(image: Any, where: str) -> Any:
    """Return the image as a torchvision model sees it: its boxes know nothing of EXIF."""
    if isinstance(image, Image.Image):
        bare = image.copy()
        bare.info = {key: value for key, value in image.info.items() if key == "transparency"}
        return bare
    if not isinstance(image, Tensor) or not image.is_floating_point() or not image.numel():
        return image
    highest = float(image.max())
    if image.min() < -_OVERSHOOT * max(highest, 1):
        raise BrgpuError(
            f"{where}: the image has negative values. Leave Normalize out of the transforms; "
            "a detector takes pixels from 0 to 1, or bytes."
        )
    return image.clamp(0, 1) if highest <= 1 + _OVERSHOOT else image.clamp(0, 255) / 255
