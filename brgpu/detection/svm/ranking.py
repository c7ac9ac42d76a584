"""The multi-task ranking function (Branch&Rank eq. 4): one scorer for each class and task."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from brgpu.detection.partition import make_space
from brgpu.detection.ranking import CustomParts, Ranking
from brgpu.detection.refine import refine
from brgpu.detection.search import Leaves, Score, SearchProblem
from brgpu.detection.settings import CUSTOM
from brgpu.detection.svm.pyramid import Pyramid
from brgpu.detection.svm.settings import SvmSettings
from brgpu.detection.svm.words import images_per_batch
from brgpu.errors import BrgpuError
from brgpu.kernels.runtime import scratch_bytes
from brgpu.storage.bundle import Bundle
from brgpu.svm.dual import Margins
from brgpu.svm.machines import AnchorPlanes, RadialBasis, State


class Ranker(Protocol):
    """Learns and applies the score of one class in one task. Write your own to replace the SVMs."""

    def fit(self, x: Tensor, margins: Margins, start: Tensor | None = None) -> State:
        """Learn from n sets of boxes.

        Args:
            x: (n, F) bfloat16, their features.
            margins: For each, whether it is `positive`, its `target` score and the `cost` of slack.
            start: (n,) the "dual" of the last round, with zeros for the new sets.

        Returns:
            Named tensors, which are saved as they are. If they include "dual", (n,), negatives
            whose entry in it is zero are forgotten.
        """

    def score(self, state: State, x: Tensor) -> Tensor:
        """Return (N,) scores for (N, F) float32 features, given the `state` that `fit` gave."""


class TaskMap(Protocol):
    """Sorts sets of boxes into tasks: the paper's q. You can write your own."""

    def __call__(self, hulls: Tensor, leaf: Tensor) -> Tensor:
        """Return each set's task.

        Args:
            hulls: (N, 8) the least centre x, centre y, width and height of each set's boxes, and
                then the greatest, in working pixels.
            leaf: (N,) whether a set is split no further.

        Returns:
            (N,) int64, from 0 to the setting `tasks` - 1.
        """


def _builtin(settings: SvmSettings) -> Ranker:
    if settings.ranker in ("anchor", "linear"):
        return AnchorPlanes(settings.planes if settings.ranker == "anchor" else 1)
    return RadialBasis(settings.ranker == "chi2", settings.sharpness)


def groups(keys: Tensor, most: int) -> Iterator[tuple[int, slice]]:
    """Yield each value of the sorted `keys` with its rows, at most `most` at a time."""
    start = 0
    values, counts = keys.unique_consecutive(return_counts=True)
    for key, count in torch.stack([values, counts], 1).tolist():
        for first in range(start, start + count, most):
            yield key, slice(first, min(first + most, start + count))
        start += count


@dataclass
class SvmRanking(Ranking[SvmSettings]):
    """All that an SVM detector learns. Each class has a search of its own in each image.

    Attributes:
        box_limits: (classes, 3).
        task_edges: (classes, edges) the logarithms of the set sizes that divide the tasks.
        states: What the ranker learnt for each key, which is class * tasks + task.
        refiners: By class, the (F + 1, 4) regression that moves its boxes.
        custom_ranker, custom_task_map: The user's own, if there are any.
    """

    task_edges: Tensor
    states: dict[int, State]
    refiners: dict[int, Tensor]
    custom_ranker: Ranker | None
    custom_task_map: TaskMap | None

    def __post_init__(self) -> None:
        for name, part in self.custom_parts.items():
            if getattr(self.settings, name) == CUSTOM and part is None:
                raise BrgpuError(f"This detector has its own {name}; pass it as {name}=.")
        self.ranker = self.custom_ranker or _builtin(self.settings)

    @classmethod
    def untrained(
        cls,
        settings: SvmSettings,
        box_limits: Tensor,
        task_edges: Tensor,
        custom_parts: CustomParts,
    ) -> Self:
        """Make a ranking that scores every set 0."""
        ranker = custom_parts.get("ranker")
        task_map = custom_parts.get("task_map")
        return cls(settings, box_limits, task_edges, {}, {}, ranker, task_map)

    @property
    def custom_parts(self) -> CustomParts:
        return {"ranker": self.custom_ranker, "task_map": self.custom_task_map}

    def spaces(self, sizes: Tensor, classes: Tensor) -> Tensor:
        """Return the (N, 5) search spaces of N classes in images of (N, 2) sizes."""
        return make_space(sizes, self.box_limits[classes])

    def keys(self, classes: Tensor, sets: Tensor, leaf: Tensor) -> Tensor:
        """Return class * tasks + q(set). The last task has the smallest sets, or the leaves."""
        partition = self.settings.partition
        count = self.settings.tasks
        if self.custom_task_map:
            tasks = self.custom_task_map(partition.hull(sets), leaf)
            if ((tasks < 0) | (tasks >= count)).any():
                raise BrgpuError(
                    f"The task map must give numbers from 0 to tasks - 1 = {count - 1}."
                )
        else:
            tasks = (partition.log_size(sets)[:, None] < self.task_edges[classes]).sum(1)
            if self.settings.task_map == "leaf":
                tasks = tasks.masked_fill(leaf, count - 1)
        return classes * count + tasks

    def _state(self, key: int) -> State | None:
        """A task that saw no training example borrows the nearest of its class."""
        first = key - key % self.settings.tasks
        trained = [k for k in range(first, first + self.settings.tasks) if k in self.states]
        return self.states[min(trained, key=lambda k: abs(k - key))] if trained else None

    def scorer(self, pyramid: Pyramid, images: Tensor, classes: Tensor) -> Score:
        """Return f, for lanes with these (lanes,) image and class numbers."""
        most = scratch_bytes(images.device) // (128 * self.settings.words)

        def score(lanes: Tensor, sets: Tensor, leaf: Tensor) -> Tensor:
            keys, order = self.keys(classes[lanes], sets, leaf).sort(stable=True)
            located = pyramid.locate(
                images[lanes[order]], self.settings.partition.hull(sets[order])
            )
            scores = sets.new_zeros(len(sets))
            for key, rows in groups(keys, max(most, 64)):
                if (state := self._state(key)) is not None:
                    x = pyramid.read(*(part[rows] for part in located))
                    scores[order[rows]] = self.ranker.score(state, x).float()
            return scores

        return score

    @property
    def images_per_batch(self) -> int:
        return images_per_batch(self.settings.words)

    def search_problem(self, maps: list[Tensor]) -> SearchProblem:
        """Prepare to search these word maps, with a lane for each image and class."""
        pyramid = Pyramid(maps, self.settings)
        count = len(self.box_limits)
        lanes = torch.arange(len(maps) * count, device=self.device)
        images = lanes // count
        classes = lanes % count

        def name(leaves: Leaves) -> tuple[Tensor, Tensor]:
            partition = self.settings.partition
            labels = classes[leaves.lanes]
            boxes = partition.middle_box(leaves.sets)
            for label, refiner in self.refiners.items():
                rows = labels == label
                x = pyramid.describe(images[leaves.lanes[rows]], partition.hull(leaves.sets[rows]))
                boxes[rows] = refine(refiner, x, boxes[rows])
            return labels, boxes

        spaces = self.spaces(pyramid.sizes[images], classes)
        return SearchProblem(images, spaces, self.scorer(pyramid, images, classes), name)

    def bundle(self) -> Bundle:
        tensors = {"box_limits": self.box_limits, "task_edges": self.task_edges}
        tensors |= {f"refiner.{label}": weights for label, weights in self.refiners.items()}
        for key, state in self.states.items():
            tensors |= {f"state.{key}.{name}": value for name, value in state.items()}
        return Bundle({}, tensors)

    @classmethod
    def from_bundle(cls, bundle: Bundle, settings: SvmSettings, custom_parts: CustomParts) -> Self:
        tensors = bundle.tensors
        self = cls.untrained(settings, tensors["box_limits"], tensors["task_edges"], custom_parts)
        for name, value in tensors.items():
            match name.split(".", 2):
                case "state", key, entry:
                    self.states.setdefault(int(key), {})[entry] = value
                case "refiner", label:
                    self.refiners[int(label)] = value
        return self
