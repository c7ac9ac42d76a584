"""What a training set says about the search: box sizes, tasks and the budget of calls."""

import logging
from collections import Counter, defaultdict
from statistics import fmean, median
from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.datasets.dataset import Dataset
from brgpu.detection.neural.settings import NeuralSettings
from brgpu.detection.partition import descend, make_space
from brgpu.detection.svm.settings import SvmSettings
from brgpu.detection.svm.words import SIDE, STEP

_SMALL_OBJECT = 36  # working pixels that a small object is to span
_HIGHEST_RESOLUTION = 1344
_FEW_CLASSES = 5
_OBJECTS_PER_BUDGET = 3  # of one class in one image: what the preset's calls are enough to find

log = logging.getLogger("brgpu")


class ClassMeasures(NamedTuple):
    """What an SVM ranker measures of a class before it learns.

    Attributes:
        box_limits: (3,), as `box_limits` gives them.
        task_edges: The logarithms of the set sizes that divide the tasks, descending.
    """

    box_limits: Tensor
    task_edges: Tensor


def svm_needs(data: Dataset, settings: SvmSettings) -> dict[str, float]:
    """Return settings that suit the class with the smallest objects, and that with the most.

    Time grows with the number of classes, so a few can each afford more search and more mining.
    """
    sides = defaultdict(list)  # by class: each box's shorter side, in working pixels
    counts = defaultdict(list)  # by class: its number of boxes in each image that has any
    for entry in data.entries:
        shorter = (entry.boxes[:, 2:] - entry.boxes[:, :2]).amin(1) * SIDE / max(entry.size)
        for name, side, ignore in zip(entry.names, shorter.tolist(), entry.ignore, strict=True):
            if not ignore:
                sides[name].append(side)
        for name, count in Counter(entry.counted_names()).items():
            counts[name].append(count)
    typical_side = min(map(median, sides.values()))
    min_size = settings.min_size
    if typical_side < min_size:
        min_size = max(2.0 * STEP, 0.7 * typical_side)
    if lost := sum(side < min_size / 3 for of_class in sides.values() for side in of_class):
        log.warning(
            "%d boxes are under %.1f%% of their image's length: too small to find.",
            lost,
            100 * min_size / 3 / SIDE,
        )
    few_classes = len(sides) <= _FEW_CLASSES
    crowding = max(1, max(map(fmean, counts.values())) / _OBJECTS_PER_BUDGET)
    return {
        "min_size": min_size,
        "max_calls": round(settings.max_calls * (3 if few_classes else 1) * crowding),
        "images_per_round": settings.images_per_round * (2 if few_classes else 1),
    }


def _relative_sides(data: Dataset) -> list[Tensor]:
    """Return, by class, its (n, 2) box widths and heights over the root of their image's area."""
    by_class = defaultdict(list)
    for entry in data.entries:
        width, height = entry.size
        sides = (entry.boxes[:, 2:] - entry.boxes[:, :2]) / (width * height) ** 0.5
        for name, side, ignore in zip(entry.names, sides.tolist(), entry.ignore, strict=True):
            if not ignore:
                by_class[name].append(side)
    return [torch.tensor(sides) for sides in by_class.values()]


def neural_needs(data: Dataset, settings: NeuralSettings, given: set[str]) -> dict[str, float]:
    """Return the resolution at which small objects span a few tokens, and what follows from it."""
    by_class = _relative_sides(data)
    sides = torch.cat(by_class)
    scales = sides.prod(1).sqrt()
    class_medians = [float(of_class.prod(1).sqrt().median()) for of_class in by_class]
    small = min(float(scales.quantile(0.2)), *class_medians)
    wanted = min(max(_SMALL_OBJECT / small, settings.resolution), _HIGHEST_RESOLUTION)
    resolution = settings.resolution if "resolution" in given else 56 * round(wanted / 56)
    if lost := int((scales * resolution < 4).sum()):
        log.warning("%d boxes are too small to find at a resolution of %d.", lost, resolution)
    room = 1 + 8 / len(sides) ** 0.5  # few boxes understate the range
    least_side = float(sides.amin(1).quantile(0.02)) * resolution / room
    return {
        "resolution": resolution,
        "max_calls": max(settings.max_calls, 60 * max(map(len, data.labels))),
        "min_size": round(min(max(least_side, 6.0), 32.0), 1),
        "steps": round(max(20 * len(sides) ** 0.5, 300 if settings.from_scratch else 60)),
    }


def box_limits(least_side: float, boxes: Tensor) -> Tensor:
    """Return (3,) `least_side`, and a range of aspects that holds nearly all the (n, 4) boxes."""
    sides = boxes[:, 2:] - boxes[:, :2]
    narrowest, widest = (sides[:, 0] / sides[:, 1]).quantile(torch.tensor([0.005, 0.995]))
    room = 1 + 1 / len(boxes) ** 0.5  # few boxes understate the range
    return torch.tensor([least_side, narrowest / room, widest * room])


def measure_class(settings: SvmSettings, boxes: Tensor, sizes: Tensor) -> ClassMeasures:
    """Measure a class from its (n, 4) boxes, in images of (n, 2) sizes, in working pixels."""
    limits = box_limits(settings.min_size, boxes)
    partition = settings.partition
    spaces = make_space(sizes, limits.expand(len(sizes), 3))
    _, sets, leaf, on_path = descend(partition, partition.nearest_legal(boxes, spaces), spaces)
    logs = partition.log_size(sets[on_path])
    if settings.task_map == "size":  # section 4.1: uniform in log |set|
        edges = torch.linspace(logs.max(), logs.min(), settings.tasks + 1)
        return ClassMeasures(limits, edges[1:-1])
    inner = logs[~leaf[on_path]] if (on_path & ~leaf).any() else logs
    return ClassMeasures(limits, inner.quantile(torch.linspace(1, 0, settings.tasks)[1:-1]))
