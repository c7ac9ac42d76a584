"""Which images and classes each round of constraint generation looks at."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.detection.svm.settings import SvmSettings
from brgpu.detection.svm.words import images_per_batch
from brgpu.detection.training.data import DetectorDataModule
from brgpu.detection.training.learner import Ranks
from brgpu.detection.training.svm.constraints import Truth
from brgpu.detection.training.targets import Targets
from brgpu.errors import BrgpuError
from brgpu.features.batches import chunks


class View(NamedTuple):
    """An image, or its mirror image. The unlabelled images are numbered after the labelled ones."""

    image: int
    mirror: int  # 1 for the mirror image, else 0


class TaughtBoxes(NamedTuple):
    """A class's (n, 4) positive boxes and the (n, 2) sizes of their images, in working pixels."""

    boxes: Tensor
    image_sizes: Tensor


@dataclass
class MiningBatch:
    """Word maps, and the lanes to search in them. `truth` is None if a rank has nothing to do."""

    number: int
    maps: list[Tensor]
    truth: Truth | None


class Rounds:
    """Plans the rounds on loaded `data`. `background` holds the maps of unlabelled images."""

    def __init__(
        self, data: DetectorDataModule, background: list[Tensor], settings: SvmSettings
    ) -> None:
        self.data = data
        self.settings = settings
        self._background = background
        # Each of these lists has an entry for each class.
        self._targets: list[dict[View, Targets]] = [{} for _ in data.data.classes]
        self._excluded: list[set[int]] = [set() for _ in data.data.classes]
        for view in self._views(range(len(data.data))):
            self._sort_by_class(view)
        self._images = [
            [view.image for view in views if not view.mirror] for views in self._targets
        ]
        self._taught = [self._choose_positives(label) for label in range(len(self._targets))]
        self._most_boxes = torch.tensor([max(map(len, views.values())) for views in self._targets])

    def _views(self, images: Sequence[int]) -> list[View]:
        return [View(i, mirror) for mirror in range(1 + self.settings.flips) for i in images]

    def _sort_by_class(self, view: View) -> None:
        """File a view's boxes under their classes.

        The paper's protocol excludes an image from a class that is truncated or difficult in it.
        """
        targets = self.data.targets(view.image, view.mirror)
        truncated = torch.tensor(self.data.data.entries[view.image].truncated, dtype=torch.bool)
        flawed = truncated | ~targets.counted
        for label in targets.classes.unique().tolist():
            of_class = targets.classes == label
            self._targets[label][view] = targets[of_class]
            if self.settings.paper_protocol and flawed[of_class].any():
                self._excluded[label].add(view.image)

    def _is_unlabelled(self, view: View) -> bool:
        return view.image >= len(self.data.data)

    def _map(self, view: View) -> Tensor:
        if self._is_unlabelled(view):
            return self._background[view.image - len(self.data.data)][0]
        return self.data.maps(view.image)[view.mirror]

    def _choose_positives(self, label: int) -> dict[View, list[int]]:
        """Draw at most `settings.positives` boxes of a class, and return their rows in each view.

        Mirrored boxes are taken only if there is room.
        """
        images = [i for i in self._images[label] if i not in self._excluded[label]]
        candidates = [
            (view, row)
            for view in self._views(images)
            for row in self._targets[label][view].counted.nonzero()[:, 0].tolist()
        ]
        if not candidates:
            name = self.data.data.classes[label]
            raise BrgpuError(f"The paper's protocol leaves no image of class '{name}' to train on.")
        random.Random(self.settings.seed).shuffle(candidates)
        candidates.sort(key=lambda candidate: candidate[0].mirror)
        chosen = defaultdict(list)
        for view, row in candidates[: self.settings.positives]:
            chosen[view].append(row)
        return chosen

    def taught_boxes(self, label: int) -> TaughtBoxes:
        """Return the boxes of a class that give its positive constraints."""
        boxes = []
        sizes = []
        for view, rows in self._taught[label].items():
            boxes.append(self._targets[label][view].boxes[rows])
            sizes.append(self.data.working_size(view.image).expand(len(rows), 2))
        return TaughtBoxes(torch.cat(boxes), torch.cat(sizes))

    def _plan(self, number: int) -> dict[View, list[int]]:
        """Return the classes to look for in each view, in the round of this `number`.

        Round 0 looks at the positives. A later one draws views for all classes, and more for each.
        """
        settings = self.settings
        rng = random.Random(f"{settings.seed} {number}")

        def draw(images: Sequence[int], count: int) -> list[View]:
            chosen = rng.sample(images, min(count, len(images)))
            return [View(i, rng.randrange(1 + settings.flips)) for i in chosen]

        every_image = range(len(self.data.data) + len(self._background))
        shared = draw(every_image, settings.images_per_round if number else 0)
        plan: dict[View, list[int]] = {view: [] for view in shared}
        for label, images in enumerate(self._images):
            more = draw(images, settings.class_images_per_round) if number else self._taught[label]
            for view in dict.fromkeys([*shared, *more]):
                if view.image not in self._excluded[label]:
                    plan.setdefault(view, []).append(label)
        return {view: labels for view, labels in plan.items() if labels}

    def _truth(self, views: list[View], plan: dict[View, list[int]]) -> Truth:
        """Return what is in a batch of views, with a lane for each view and class of the plan."""
        lanes = [(i, label) for i, view in enumerate(views) for label in plan[view]]
        nothing = Targets.empty()
        targets = Targets.padded(
            [self._targets[label].get(views[i], nothing) for i, label in lanes]
        )
        taught = torch.zeros_like(targets.counted)
        for lane, (i, label) in enumerate(lanes):
            if rows := self._taught[label].get(views[i]):
                taught[lane, rows] = True
        images, classes = torch.tensor(lanes).unbind(1)
        unlabelled = torch.tensor([self._is_unlabelled(view) for view in views])[images]
        unboxed = self._most_boxes[classes] * unlabelled
        return Truth(images, classes, targets.boxes, targets.counted, taught, unboxed)

    def batches(self, number: int, ranks: Ranks) -> Iterator[MiningBatch]:
        """Yield this rank's batches of a round, which do not depend on the number of ranks."""
        plan = self._plan(number)
        batches = list(chunks(plan, images_per_batch(self.settings.words)))
        steps = max(1, math.ceil(len(batches) / ranks.count))  # Lightning keeps the ranks in step
        for i in range(ranks.rank, steps * ranks.count, ranks.count):
            if i < len(batches):
                maps = [self._map(view) for view in batches[i]]
                yield MiningBatch(i, maps, self._truth(batches[i], plan))
            else:
                yield MiningBatch(i, [], None)
