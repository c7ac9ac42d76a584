"""The Lightning data module: a training set, with its features and boxes as a search sees them."""

import logging
import os
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from brgpu.datasets.dataset import Dataset
from brgpu.detection.arguments import check_classes, check_dataset
from brgpu.detection.features import Features
from brgpu.detection.seen import SeenImages
from brgpu.detection.settings import BACKGROUND
from brgpu.detection.training.targets import Targets
from brgpu.errors import BrgpuError, ImageError
from brgpu.images.load import ImageLike, ImagesLike, InputImage, expand, in_background
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike
from brgpu.storage.cache import cache_folder

_VALIDATION_NEGATIVES = 1000  # section 6.1
_MEMORY = 6 * 2**30  # of maps; the rest wait in a file until they are drawn

log = logging.getLogger("brgpu")


def with_few_negatives(data: Dataset, classes: Sequence[str], seed: int) -> Dataset:
    """The images that hold any of `classes`, and 1,000 others: the paper's validation set."""
    holds = [any(name in classes for name in names) for names in data.labels]
    others = [i for i, flag in enumerate(holds) if not flag]
    drawn = set(random.Random(seed).sample(others, min(len(others), _VALIDATION_NEGATIVES)))
    return data.subset(i for i, flag in enumerate(holds) if flag or i in drawn)


class DetectorDataModule(pl.LightningDataModule):
    """Feeds a `DetectorModule`.

    Args:
        data, split: The training set, or its path and split.
        classes: The classes to learn; by default all that have a box.
        background: Unlabelled photos, as `Detector.detect` takes them. The training set's own
            images without a label file are added to them.
        val, val_split: A validation set, for `val_map` and calibration. Training images in it are
            left out.
    """

    def __init__(
        self,
        data: Dataset | PathLike,
        *,
        split: str | None = None,
        classes: Sequence[str] | None = None,
        background: ImagesLike | None = None,
        val: Dataset | PathLike | None = None,
        val_split: str | None = None,
    ) -> None:
        super().__init__()
        data = Dataset.resolve(check_dataset(data), split, training=True)
        with_boxes = [name for name, count in data.counts().items() if count]
        self.data = data.only(check_classes(classes) or with_boxes)
        if empty := [name for name, n in self.data.counts().items() if not n]:
            raise BrgpuError(f"There is no box of class '{empty[0]}' to train on.")
        if not self.data.classes:
            raise BrgpuError("The dataset has no boxes to train on.")
        self.val = None
        if val is not None:
            self.val = Dataset.resolve(check_dataset(val), val_split, training=False)
            self.leave_out_of_val(self.seen)
        elif val_split is not None:
            raise BrgpuError("val_split chooses a split of val, so give val too.")
        self._background = list(expand(background))
        self._unlabelled = [InputImage(image, in_folder=True) for image in data.unlabelled]
        self.feed: Callable[[], Iterable[Any]] = tuple  #: set by the module

    @cached_property
    def seen(self) -> SeenImages:
        """What a detector remembers of the labelled images."""
        return SeenImages.of(self.data)

    def leave_out_of_val(self, seen: SeenImages) -> None:
        """Keep these training images out of the validation set."""
        if self.val is None:
            return
        self.val = seen.leave_out(self.val, self.data.classes, "Give other images as val, or none.")

    def background(self, seed: int) -> list[ImageLike]:
        """Some unlabelled photos. A file that was named must be readable, and so must some."""
        pool = self._background + self._unlabelled
        drawn = random.Random(seed).sample(pool, min(BACKGROUND, len(pool)))
        if not drawn:
            return []
        labelled = self.seen | SeenImages.of(self.val) if self.val else self.seen
        checked = in_background(labelled.holds, (image.source for image in drawn))  # type: ignore[arg-type]
        usable: list[Any] = []
        errors = []
        for image, result in zip(drawn, checked, strict=True):
            if isinstance(result, ImageError):
                if not image.in_folder and isinstance(image.source, str | Path):
                    raise result
                errors.append(result)
            elif not result:
                usable.append(image.source)
        if errors and len(errors) == len(drawn) and self._background:
            raise BrgpuError(f"No background photo can be read; the first was {errors[0]}")
        return usable

    @property
    def origin(self) -> dict[str, Any]:
        """The facts about its training set that a detector keeps."""
        return {"category_ids": self.data.category_ids}

    def background_maps(self, features: Features, seed: int) -> list[Tensor]:
        """The features of `background`."""
        photos = self.background(seed)
        return list(progress(features.cached(photos), "Extracting the background", len(photos)))

    def load(self, features: Features, mirror: bool) -> None:
        """Extract the features, once for all classes. Ranks start apart, and share the cache."""
        self._spill: Any = None
        self._spilt: dict[int, int] = {}
        self._maps: dict[int, Tensor] = {}
        self._sizes: dict[int, Tensor] = {}
        share = self.trainer.global_rank / self.trainer.world_size if self.trainer else 0
        first, images, held = round(share * len(self.data)), self.data.images, 0
        order = [*range(first, len(images)), *range(first)]
        made = features.cached([images[i] for i in order], mirror)
        for i, maps in zip(order, progress(made, "Extracting features", len(order)), strict=True):
            self._sizes[i] = features.step * torch.tensor(maps.shape[:-3:-1]).float()
            if (held := held + maps.nbytes) <= _MEMORY:
                self._maps[i] = maps
            else:
                self._spill = self._spill or tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
                self._spilt[i] = self._spill.seek(0, os.SEEK_END)
                np.save(self._spill, maps.numpy())

    def maps(self, image: int) -> Tensor:
        """An image's map and, if they were asked for, its mirror image's."""
        if image in self._maps:
            return self._maps[image]
        self._spill.seek(self._spilt[image])
        return torch.from_numpy(np.load(self._spill))

    def working_size(self, image: int) -> Tensor:
        """(2,) width and height of an image as the search sees it."""
        return self._sizes[image]

    def targets(self, image: int, mirror: int = 0) -> Targets:
        """Return the true boxes of an image or of its mirror image, in working pixels."""
        entry = self.data.entries[image]
        size = self._sizes[image]
        boxes = entry.boxes * (size / torch.tensor(entry.size)).tile(2)
        if mirror:
            boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
        classes = torch.tensor([self.data.classes.index(n) for n in entry.names], dtype=torch.long)
        return Targets(boxes, classes, ~torch.tensor(entry.ignore, dtype=torch.bool))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.feed())

    def train_dataloader(self) -> "DetectorDataModule":
        """Itself: each pass over it is a new round."""
        return self

    def val_dataloader(self) -> Iterable[range]:
        """This rank's share of the validation images, as one batch of their numbers, unpadded."""
        assert self.trainer
        share = range(self.trainer.global_rank, len(self.val or ()), self.trainer.world_size)
        return {share} if self.val else set()  # Lightning would take a list for several loaders
