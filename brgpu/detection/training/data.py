"""The Lightning data module: a training set, with its features and boxes as a search sees them."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from torch import Tensor

from brgpu.datasets.dataset import Dataset
from brgpu.detection.arguments import DatasetLike, check_classes, check_dataset
from brgpu.detection.features import Features
from brgpu.detection.seen import SeenImages
from brgpu.detection.torch_data import as_images, label_names, named_as
from brgpu.detection.training.background import Background
from brgpu.detection.training.map_store import MapStore
from brgpu.detection.training.targets import Targets
from brgpu.errors import BrgpuError
from brgpu.images.load import ImagesLike
from brgpu.progress import progress

_VALIDATION_NEGATIVES = 1000  # section 6.1


def with_few_negatives(data: Dataset, classes: Sequence[str], seed: int) -> Dataset:
    """Return the images that hold any of `classes`, and 1,000 more: the paper's validation set."""
    holds = [any(name in classes for name in names) for names in data.labels]
    negatives = [i for i, flag in enumerate(holds) if not flag]
    drawn = set(random.Random(seed).sample(negatives, min(len(negatives), _VALIDATION_NEGATIVES)))
    return data.subset(i for i, flag in enumerate(holds) if flag or i in drawn)


class WholeImages(NamedTuple):
    """All the images for `Trainer.predict`, in whatever form `Detector.detect` takes them."""

    images: ImagesLike | DatasetLike


class Batches:
    """A loader of ready batches. Lightning would take a plain list for several loaders."""

    def __init__(self, batches: Iterable[object]) -> None:
        self._batches = list(batches)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[object]:
        return iter(self._batches)


class DetectorDataModule(pl.LightningDataModule):
    """Feeds a `DetectorModule`.

    Each set of labelled images is a `Dataset`, its path, or a torch dataset or loader in
    torchvision's detection format. A split chooses a part of a path.

    Args:
        data, split: The training set. Only `Trainer.fit` needs one.
        classes: The classes to learn; by default all that have a box.
        background: Unlabelled photos, as `Detector.detect` takes them. The training set's own
            images without a label file are added to them.
        val, val_split: A validation set, for `val_map` and calibration. Training images in it are
            left out.
        test, test_split: The set for `Trainer.test`; by default `val`.
        predict: The images for `Trainer.predict`, as `Detector.detect` takes them; by default those
            of the set for `Trainer.test`.

    Attributes:
        val, test: Those sets as a `Dataset`, or None.
        background: The unlabelled photos.
        feed: Gives the batches of the next training round. The module sets it.

    >>> import brgpu, torch
    >>> target = {"boxes": torch.tensor([[1, 2, 8, 9]]), "labels": torch.tensor([1])}
    >>> loader = torch.utils.data.DataLoader([(torch.zeros(3, 10, 10), target)])
    >>> brgpu.DetectorDataModule(loader).data
    Dataset(1 images, boxes: {'1': 1})
    """

    def __init__(
        self,
        data: DatasetLike | None = None,
        *,
        split: str | None = None,
        classes: Sequence[str] | None = None,
        background: ImagesLike | None = None,
        val: DatasetLike | None = None,
        val_split: str | None = None,
        test: DatasetLike | None = None,
        test_split: str | None = None,
        predict: ImagesLike | DatasetLike | None = None,
    ) -> None:
        super().__init__()
        self._data = None if data is None else _training_set(data, split, classes)
        self.val = _held_out_set("val", val, val_split)
        self.test = _held_out_set("test", test, test_split)
        self._predict = predict
        unlabelled = self._data.unlabelled if self._data else []
        self.background = Background(as_images(background), unlabelled)
        self.feed: Callable[[], Iterable[object]] = tuple
        if self._data and self.val:
            self.val = named_as(self.val, label_names(self.data.classes, self.data.category_ids))
            self.leave_out_of_val(self.seen)

    @property
    def data(self) -> Dataset:
        """The training set, with only the boxes of the classes to learn."""
        if self._data is None:
            raise BrgpuError("There is nothing to train on; give DetectorDataModule a dataset.")
        return self._data

    @property
    def origin(self) -> dict[str, Any]:
        """The facts about its training set that a detector keeps."""
        return {"category_ids": self.data.category_ids}

    @cached_property
    def seen(self) -> SeenImages:
        """What a detector remembers of the labelled images."""
        return SeenImages.of(self.data)

    def leave_out_of_val(self, seen: SeenImages) -> None:
        """Keep training images out of the validation set.

        Args:
            seen: Those images.
        """
        if self.val is not None:
            advice = "Give other images as val, or none."
            self.val = seen.leave_out(self.val, self.data.classes, advice)

    def load(self, features: Features, mirror: bool) -> None:
        """Extract the training set's features, once for all classes.

        Args:
            features: What to extract.
            mirror: Whether to describe each image's mirror image too.
        """
        images = self.data.images
        # Each rank starts at another place, and then finds the others' work in the cache.
        share = self.trainer.global_rank / self.trainer.world_size if self.trainer else 0
        first = round(share * len(images))
        order = [*range(first, len(images)), *range(first)]
        made = features.cached([images[i] for i in order], mirror)
        self._maps = MapStore()
        self._sizes: dict[int, Tensor] = {}
        for i, maps in zip(order, progress(made, "Extracting features", len(order)), strict=True):
            rows, columns = maps.shape[-2:]
            self._sizes[i] = features.step * torch.tensor([columns, rows]).float()
            self._maps[i] = maps

    def background_maps(self, features: Features, seed: int) -> list[Tensor]:
        """Return the (1, ...) maps of up to 200 unlabelled photos that no labelled set has.

        Args:
            features: What to extract.
            seed: Decides which photos are drawn.
        """
        if not self.background:
            return []
        labelled = self.seen
        for held_out in (self.val, self.test):
            if held_out:
                labelled |= SeenImages.of(held_out)
        maps = features.cached_by_key(self.background.draw(seed, features.fit_size, labelled))
        return list(progress(maps, "Extracting the background", len(self.background)))

    def maps(self, image: int) -> Tensor:
        """Return an image's map and, if `load` was asked for it, its mirror image's.

        Args:
            image: Its number in the training set.
        """
        return self._maps[image]

    def working_size(self, image: int) -> Tensor:
        """Return the (2,) width and height of an image as the search sees it, after `load`.

        Args:
            image: Its number in the training set.
        """
        return self._sizes[image]

    def targets(self, image: int, mirror: int = 0) -> Targets:
        """Return an image's true boxes in working pixels, after `load`.

        Args:
            image: Its number in the training set.
            mirror: 1 for the boxes of its mirror image.
        """
        entry = self.data.entries[image]
        size = self._sizes[image]
        boxes = entry.boxes * (size / torch.tensor(entry.size)).tile(2)
        if mirror:
            boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
        classes = torch.tensor([self.data.classes.index(n) for n in entry.names], dtype=torch.long)
        return Targets(boxes, classes, ~torch.tensor(entry.ignore, dtype=torch.bool))

    def setup(self, stage: str) -> None:
        # Lightning patches `DataLoader` while it asks for one, and an error there leaves the patch.
        if stage == "validate" and not self.val_dataloader():
            raise BrgpuError("There is nothing to validate on; give DetectorDataModule val=.")
        if stage == "test" and not self.test_dataloader():
            raise BrgpuError("There is nothing to test on; give DetectorDataModule test=.")
        if stage == "predict" and not self.predict_dataloader():
            raise BrgpuError("There is nothing to detect in; give DetectorDataModule predict=.")

    def __iter__(self) -> Iterator[object]:
        return iter(self.feed())

    def train_dataloader(self) -> "DetectorDataModule":
        """Return the data module itself: each pass over it is a new round."""
        return self

    def val_dataloader(self) -> Batches:
        """Return the whole validation set as one batch. The module shares it among the ranks."""
        return Batches([self.val] if self.val else [])

    def test_dataloader(self) -> Batches:
        """Return the whole test set as one batch."""
        data = self.test or self.val
        return Batches([data] if data else [])

    def predict_dataloader(self) -> Batches:
        """Return the images to detect in as one batch. The module shares them among the ranks."""
        images = self._predict if self._predict is not None else self.test or self.val
        return Batches([] if images is None else [WholeImages(images)])

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, Dataset | WholeImages):
            return batch  # images are read on the CPU
        return super().transfer_batch_to_device(batch, device, dataloader_idx)


def _training_set(data: DatasetLike, split: str | None, classes: Sequence[str] | None) -> Dataset:
    data = Dataset.resolve(check_dataset(data), split, training=True)
    with_boxes = [name for name, count in data.counts().items() if count]
    data = data.only(check_classes(classes) or with_boxes)
    if not data.classes:
        raise BrgpuError("The dataset has no boxes to train on.")
    for name, count in data.counts().items():
        if not count:
            raise BrgpuError(f"There is no box of class '{name}' to train on.")
    return data


def _held_out_set(name: str, data: DatasetLike | None, split: str | None) -> Dataset | None:
    if data is not None:
        return Dataset.resolve(check_dataset(data), split, training=False)
    if split is not None:
        raise BrgpuError(f"{name}_split chooses a split of {name}, so give {name} too.")
    return None
