"""The multi-task ranking function (Branch&Rank eq. 4): one scorer for each class and task."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from brgpu.detection.partition import make_space
from brgpu.detection.refine import refine
from brgpu.detection.search import Leaves, Score, SearchProblem
from brgpu.detection.settings import Settings
from brgpu.detection.svm.pyramid import Pyramid
from brgpu.detection.svm.words import images_per_batch
from brgpu.errors import BrgpuError
from brgpu.kernels.runtime import scratch_bytes
from brgpu.storage.bundle import Bundle
from brgpu.svm.dual import Margins
from brgpu.svm.machines import AnchorPlanes, RadialBasis, State


class Ranker(Protocol):
    """Learns and applies the score of one class in one task. Write your own to replace the SVMs."""

    def fit(self, x: Tensor, margins: Margins, start: Tensor | None = None) -> State:
        """Learn from (n, F) bfloat16 features. Returns named tensors, which are saved as they are.

        If they include "dual", (n,), it comes back as `start` in the next round, and negatives
        whose entry is zero are forgotten.
        """

    def score(self, state: State, x: Tensor) -> Tensor:
        """(N, F) float32 -> (N,) scores."""


class TaskMap(Protocol):
    """q(set). Write your own to group sets in another way."""

    def __call__(self, hulls: Tensor, leaf: Tensor) -> Tensor:
        """(N, 8) x, y, width, height limits and (N,) leaf flags -> (N,) int64 below `tasks`."""


def _builtin(settings: Settings) -> Ranker:
    if settings.ranker in ("anchor", "linear"):
        return AnchorPlanes(settings.planes if settings.ranker == "anchor" else 1)
    return RadialBasis(settings.ranker == "chi2", settings.sharpness)


def groups(keys: Tensor, most: int) -> Iterator[tuple[int, slice]]:
    """For sorted `keys`: each value with the rows that hold it, at most `most` at a time."""
    start = 0
    values, counts = keys.unique_consecutive(return_counts=True)
    for key, count in torch.stack([values, counts], 1).tolist():
        for first in range(start, start + count, most):
            yield key, slice(first, min(first + most, start + count))
        start += count


@dataclass
class Ranking:
    """All that a detector learns about its classes."""

    settings: Settings
    box_limits: Tensor  #: (classes, 3): smallest side, least and greatest aspect
    task_edges: Tensor  #: (classes, edges): the log set sizes between tasks
    states: dict[int, State] = field(default_factory=dict)  #: by class * tasks + task
    refiners: dict[int, Tensor] = field(default_factory=dict)  #: by class, (F + 1, 4)
    own_ranker: Ranker | None = None
    own_tasks: TaskMap | None = None

    def __post_init__(self) -> None:
        for name, own in (("ranker", self.own_ranker), ("task_map", self.own_tasks)):
            if getattr(self.settings, name) == "custom" and own is None:
                raise BrgpuError(f"This detector has its own {name}; pass it as {name}=.")
        self.ranker = self.own_ranker or _builtin(self.settings)

    @property
    def own(self) -> tuple[Ranker | None, TaskMap | None]:
        """The user's own parts, which a file cannot hold."""
        return self.own_ranker, self.own_tasks

    def spaces(self, sizes: Tensor, classes: Tensor) -> Tensor:
        """The (N, 5) search spaces of N classes in images of (N, 2) sizes."""
        return make_space(sizes, self.box_limits[classes])

    def keys(self, classes: Tensor, sets: Tensor, leaf: Tensor) -> Tensor:
        """class * tasks + q(set). The last task has the smallest sets, or just the leaves."""
        partition, count = self.settings.partition, self.settings.tasks
        if self.own_tasks:
            tasks = self.own_tasks(partition.hull(sets), leaf)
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
        """f, for lanes with these (lanes,) image and class numbers."""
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
        """How many images to search together."""
        return images_per_batch(self.settings.words)

    def search_problem(self, maps: list[Tensor]) -> SearchProblem:
        """Prepare to search these word maps, with a lane for each image and class."""
        pyramid, count = Pyramid(maps, self.settings), len(self.box_limits)
        lanes = torch.arange(len(maps) * count, device=self.box_limits.device)
        images, classes = lanes // count, lanes % count

        def name(leaves: Leaves) -> tuple[Tensor, Tensor]:
            partition, labels = self.settings.partition, classes[leaves.lanes]
            boxes = partition.middle_box(leaves.sets)
            for label, refiner in self.refiners.items():
                rows = labels == label
                x = pyramid.describe(images[leaves.lanes[rows]], partition.hull(leaves.sets[rows]))
                boxes[rows] = refine(refiner, x, boxes[rows])
            return labels, boxes

        spaces = self.spaces(pyramid.sizes[images], classes)
        return SearchProblem(images, spaces, self.scorer(pyramid, images, classes), name)

    def bundle(self) -> Bundle:
        """Its tensors. The settings are stored by its owner."""
        tensors = {"box_limits": self.box_limits, "task_edges": self.task_edges}
        tensors |= {f"refiner.{label}": weights for label, weights in self.refiners.items()}
        for key, state in self.states.items():
            tensors |= {f"state.{key}.{name}": value for name, value in state.items()}
        return Bundle({}, tensors)

    @classmethod
    def from_bundle(
        cls, bundle: Bundle, settings: Settings, ranker: Ranker | None, task_map: TaskMap | None
    ) -> "Ranking":
        """Restore it."""
        tensors = bundle.tensors
        self = cls(settings, tensors["box_limits"], tensors["task_edges"], {}, {}, ranker, task_map)
        for name, value in tensors.items():
            match name.split(".", 2):
                case "state", key, entry:
                    self.states.setdefault(int(key), {})[entry] = value
                case "refiner", label:
                    self.refiners[int(label)] = value
        return self
