"""Which images and classes each round of constraint generation looks at."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from brgpu.detection.settings import Settings
from brgpu.detection.svm.words import images_per_batch
from brgpu.detection.training.data import DetectorDataModule
from brgpu.detection.training.learner import Ranks
from brgpu.detection.training.svm.constraints import Truth
from brgpu.errors import BrgpuError
from brgpu.features.batches import chunks

#: An image's number, and whether it is mirrored.
View = tuple[int, int]


@dataclass
class MiningBatch:
    """Word maps, and the lanes to search in them. `truth` is None if a rank has nothing to do."""

    number: int
    maps: list[Tensor]
    truth: Truth | None


class Rounds:
    """Plans the rounds on loaded `data`. `background` holds the maps of unlabelled images."""

    def __init__(
        self, data: DetectorDataModule, background: list[Tensor], settings: Settings
    ) -> None:
        self.data, self.settings, self._background = data, settings, background
        # By class, then view: (n, 5) boxes in working pixels, and whether each counts.
        self._boxes: list[dict[View, Tensor]] = [{} for _ in data.data.classes]
        self._barred: list[set[int]] = [set() for _ in data.data.classes]
        for i, mirror in self._views(range(len(data.data))):
            rows, cut = data.boxes(i, mirror), torch.tensor(data.data.entries[i].truncated)
            for label in rows[:, 5].unique().long().tolist():
                own = rows[:, 5] == label
                self._boxes[label][i, mirror] = rows[own, :5]
                if settings.paper_protocol and (cut[own].any() or not rows[own, 4].all()):
                    self._barred[label].add(i)
        self._most_boxes = torch.tensor([max(map(len, own.values())) for own in self._boxes])
        self._images = [[i for i, mirror in own if not mirror] for own in self._boxes]
        self._taught = [self._choose_positives(label) for label in range(len(self._boxes))]

    def _views(self, images: Sequence[int]) -> list[View]:
        return [(i, mirror) for mirror in range(1 + self.settings.flips) for i in images]

    def _rows(self, label: int, view: View) -> Tensor:
        return self._boxes[label].get(view, torch.zeros(0, 5))

    def _map(self, image: int, mirror: int) -> Tensor:
        beyond = image - len(self.data.data)
        return self.data.maps(image)[mirror] if beyond < 0 else self._background[beyond][0]

    def _choose_positives(self, label: int) -> dict[View, list[int]]:
        """At most `settings.positives` boxes of a class; mirrored ones only if there is room."""
        images = [i for i in self._images[label] if i not in self._barred[label]]
        boxes = [
            (view, j)
            for view in self._views(images)
            for j in self._boxes[label][view][:, 4].nonzero()[:, 0].tolist()
        ]
        if not boxes:
            name = self.data.data.classes[label]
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
            self.data.working_size(i).expand(len(rows), 2)
            for (i, _), rows in self._taught[label].items()
        ]
        return torch.cat(boxes), torch.cat(sizes)

    def _plan(self, number: int) -> dict[View, list[int]]:
        """The classes to look at in each view: first the positives, later random draws."""
        rng, settings = random.Random(f"{self.settings.seed} {number}"), self.settings

        def draw(images: Sequence[int], count: int) -> list[View]:
            chosen = rng.sample(images, min(count, len(images)))
            return [(i, rng.randrange(1 + settings.flips)) for i in chosen]

        shared = draw(
            range(len(self.data.data) + len(self._background)),
            settings.images_per_round if number else 0,
        )
        plan: dict[View, list[int]] = {view: [] for view in shared}
        for label, images in enumerate(self._images):
            own = draw(images, settings.class_images_per_round) if number else self._taught[label]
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
        maps = [self._map(i, mirror) for i, mirror in views]
        unlabelled = torch.tensor([i >= len(self.data.data) for i, _ in views])[images]
        unboxed = self._most_boxes[classes] * unlabelled
        return maps, Truth(images, classes, rows[..., :4], rows[..., 4] > 0, taught, unboxed)

    def batches(self, number: int, ranks: Ranks) -> Iterator[MiningBatch]:
        """This rank's batches of a round, which do not depend on the number of ranks."""
        plan = self._plan(number)
        batches = list(chunks(plan, images_per_batch(self.settings.words)))
        steps = max(1, -(-len(batches) // ranks.count))  # Lightning keeps the ranks in step
        for i in range(ranks.own, steps * ranks.count, ranks.count):
            maps, truth = self._batch(batches[i], plan) if i < len(batches) else ([], None)
            yield MiningBatch(i, maps, truth)
