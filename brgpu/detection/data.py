"""The Lightning data module: which images and classes each round of training looks at."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from brgpu.datasets.dataset import Dataset
from brgpu.detection.constraints import Truth
from brgpu.detection.settings import Settings
from brgpu.detection.words import STEP, WordMaps, images_per_batch
from brgpu.errors import BrgpuError
from brgpu.features.batches import chunks
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike

_VALIDATION_NEGATIVES = 1000  # section 6.1

#: An image's number, and whether it is mirrored.
View = tuple[int, int]


@dataclass
class MiningBatch:
    """Word maps, and the lanes to search in them. `truth` is None if a rank has nothing to do."""

    number: int
    maps: list[Tensor]
    truth: Truth | None
    last: bool


def with_few_negatives(data: Dataset, classes: Sequence[str], seed: int) -> Dataset:
    """The images that hold any of `classes`, and 1,000 others: the paper's validation set."""
    holds = [any(name in classes for name in names) for names in data.labels]
    others = [i for i, flag in enumerate(holds) if not flag]
    drawn = set(random.Random(seed).sample(others, min(len(others), _VALIDATION_NEGATIVES)))
    return data.subset(i for i, flag in enumerate(holds) if flag or i in drawn)


class DetectorDataModule(pl.LightningDataModule):
    """Feeds a `DetectorModule`, one round of constraint generation an epoch.

    Args:
        data, split: The training set, or its path and split.
        classes: The classes to learn; by default all that have a box.
        val, val_split: A validation set, for `val_map`.
    """

    def __init__(
        self,
        data: Dataset | PathLike,
        *,
        split: str | None = None,
        classes: Sequence[str] | None = None,
        val: Dataset | PathLike | None = None,
        val_split: str | None = None,
    ) -> None:
        super().__init__()
        data = Dataset.resolve(data, split, training=True)
        classes = [classes] if isinstance(classes, str) else classes
        self.data = data.only(classes or [name for name, n in data.counts().items() if n])
        if empty := [name for name, n in self.data.counts().items() if not n]:
            raise BrgpuError(f"There is no box of class '{empty[0]}' to train on.")
        if not self.data.classes:
            raise BrgpuError("The dataset has no boxes to train on.")
        self.val = None if val is None else Dataset.resolve(val, val_split, training=False)
        self.round = 0  #: set by the module

    def load(self, features: WordMaps, settings: Settings) -> None:
        """Extract the features, once for all classes, and sort the boxes by class."""
        self.features, self.settings = features, settings
        self._maps = list(
            progress(features.cached(self.data.images), "Extracting features", len(self.data))
        )
        # By class, then image: (n, 5) boxes in working pixels, and whether each counts.
        self._boxes: list[dict[int, Tensor]] = [{} for _ in self.data.classes]
        self._barred: list[set[int]] = [set() for _ in self.data.classes]
        for i, entry in enumerate(self.data.entries):
            scale = self.working_size(i) / torch.tensor(entry.size)
            rows = torch.column_stack(
                [entry.boxes * scale.tile(2), ~torch.tensor(entry.ignore, dtype=torch.bool)]
            )
            for name in set(entry.names):
                label, own = (
                    self.data.classes.index(name),
                    [j for j, n in enumerate(entry.names) if n == name],
                )
                self._boxes[label][i] = rows[own]
                if settings.paper_protocol and any(
                    entry.ignore[j] or entry.truncated[j] for j in own
                ):
                    self._barred[label].add(i)
        self._taught = [self._choose_positives(label) for label in range(len(self._boxes))]
        if self.val and settings.paper_protocol:
            self.val = with_few_negatives(self.val, self.data.classes, settings.seed)

    def working_size(self, image: int) -> Tensor:
        """(2,) width and height of an image as the search sees it."""
        return STEP * torch.tensor(self._maps[image].shape[:-3:-1]).float()

    def _views(self, images: Sequence[int]) -> list[View]:
        return [(i, mirror) for mirror in range(1 + self.settings.flips) for i in images]

    def _rows(self, label: int, view: View) -> Tensor:
        rows = self._boxes[label].get(view[0], torch.zeros(0, 5))
        if view[1]:
            rows = rows.clone()
            rows[:, [0, 2]] = self.working_size(view[0])[0] - rows[:, [2, 0]]
        return rows

    def _choose_positives(self, label: int) -> dict[View, list[int]]:
        """At most `settings.positives` boxes of a class; mirrored ones only if there is room."""
        images = [i for i in self._boxes[label] if i not in self._barred[label]]
        boxes = [
            (view, j)
            for view in self._views(images)
            for j in self._boxes[label][view[0]][:, 4].nonzero()[:, 0].tolist()
        ]
        if not boxes:
            name = self.data.classes[label]
            raise BrgpuError(f"The paper's protocol leaves no image of class '{name}' to train on.")
        random.Random(self.settings.seed).shuffle(boxes)
        chosen = defaultdict(list)
        for view, j in sorted(boxes, key=lambda box: box[0][1])[: self.settings.positives]:
            chosen[view].append(j)
        return chosen

    def taught_boxes(self, label: int) -> tuple[Tensor, Tensor]:
        """A class's (n, 4) positive boxes, and the (n, 2) sizes of their images."""
        boxes = [self._rows(label, view)[rows, :4] for view, rows in self._taught[label].items()]
        sizes = [
            self.working_size(i).expand(len(rows), 2)
            for (i, _), rows in self._taught[label].items()
        ]
        return torch.cat(boxes), torch.cat(sizes)

    def _plan(self, number: int) -> dict[View, list[int]]:
        """The classes to look at in each view: first the positives, later random draws."""
        rng, settings = random.Random(f"{self.settings.seed} {number}"), self.settings

        def draw(images: Sequence[int], count: int) -> list[View]:
            chosen = rng.sample(images, min(count, len(images)))
            return [(i, rng.randrange(1 + settings.flips)) for i in chosen]

        shared = draw(range(len(self.data)), settings.images_per_round if number else 0)
        plan: dict[View, list[int]] = {view: [] for view in shared}
        for label, boxes in enumerate(self._boxes):
            own = (
                draw(list(boxes), settings.class_images_per_round)
                if number
                else self._taught[label]
            )
            for view in dict.fromkeys([*shared, *own]):
                if view[0] not in self._barred[label]:
                    plan.setdefault(view, []).append(label)
        return {view: labels for view, labels in plan.items() if labels}

    def _batch(self, views: list[View], plan: dict[View, list[int]]) -> tuple[list[Tensor], Truth]:
        lanes = [(i, label) for i, view in enumerate(views) for label in plan[view]]
        rows = pad_sequence([self._rows(label, views[i]) for i, label in lanes], batch_first=True)
        taught = torch.zeros(rows.shape[:2], dtype=torch.bool)
        for lane, (i, label) in enumerate(lanes):
            if chosen := self._taught[label].get(views[i]):
                taught[lane, chosen] = True
        images, classes = torch.tensor(lanes).unbind(1)
        maps = [self._maps[i][mirror] for i, mirror in views]
        return maps, Truth(images, classes, rows[..., :4], rows[..., 4] > 0, taught)

    def __iter__(self) -> Iterator[MiningBatch]:
        """This rank's batches of the current round, which do not depend on the world size."""
        assert self.trainer
        plan = self._plan(self.round)
        batches = list(chunks(plan, images_per_batch(self.settings.words)))
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        steps = max(1, -(-len(batches) // ranks))  # Lightning keeps the ranks in step
        for step, number in enumerate(range(rank, steps * ranks, ranks), 1):
            maps, truth = (
                self._batch(batches[number], plan) if number < len(batches) else ([], None)
            )
            yield MiningBatch(number, maps, truth, last=step == steps)

    def train_dataloader(self) -> "DetectorDataModule":
        """Itself: each pass over it is a new round."""
        return self

    def val_dataloader(self) -> Iterable[range]:
        """This rank's share of the validation images, as one batch of their numbers, unpadded."""
        assert self.trainer
        share = range(self.trainer.global_rank, len(self.val or ()), self.trainer.world_size)
        return {share} if self.val else set()  # Lightning would take a list for several loaders
