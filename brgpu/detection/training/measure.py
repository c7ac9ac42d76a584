"""What a training set says about the search: box sizes, tasks and the budget of calls."""

import logging
from collections import Counter, defaultdict
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

from brgpu.datasets.dataset import Dataset
from brgpu.detection.partition import descend, make_space
from brgpu.detection.settings import Settings
from brgpu.detection.svm.words import SIDE, STEP

_SMALL_OBJECT, _HIGHEST_RESOLUTION = 36, 1344  # working pixels
_FEW_CLASSES = 5
_OBJECTS_PER_BUDGET = 3  # of one class in one image: what the preset's calls are enough to find

log = logging.getLogger("brgpu")


def svm_needs(data: Dataset, settings: Settings) -> dict[str, Any]:
    """Settings for the class with the smallest objects, and for that with the most.

    Time grows with the number of classes, so a few can each afford more search and more mining.
    """
    sides, crowds = defaultdict(list), defaultdict(list)
    for entry in data.entries:
        short = (
            (entry.boxes[:, 2:] - entry.boxes[:, :2]).amin(1) * SIDE / max(entry.size)
        ).tolist()
        counted = [
            (n, s) for n, s, skip in zip(entry.names, short, entry.ignore, strict=True) if not skip
        ]
        for name, side in counted:
            sides[name].append(side)
        for name, count in Counter(name for name, _ in counted).items():
            crowds[name].append(count)
    typical, most = min(map(median, sides.values())), max(map(fmean, crowds.values()))
    least = settings.min_size if typical >= settings.min_size else max(2.0 * STEP, 0.7 * typical)
    if lost := sum(side < least / 3 for own in sides.values() for side in own):
        log.warning(
            "%d boxes are under %.1f%% of their image's length: too small to find.",
            lost,
            100 * least / 3 / SIDE,
        )
    few = len(sides) <= _FEW_CLASSES
    calls = settings.max_calls * (3 if few else 1) * max(1, most / _OBJECTS_PER_BUDGET)
    return {
        "min_size": least,
        "max_calls": round(calls),
        "images_per_round": settings.images_per_round * (2 if few else 1),
    }


def neural_needs(data: Dataset, settings: Settings, given: set[str]) -> dict[str, Any]:
    """The resolution at which small objects span a few tokens, the box sizes, and the steps."""
    shares = defaultdict(list)  # by class: each box's width and height over its image's mean side
    for entry in data.entries:
        sides = (entry.boxes[:, 2:] - entry.boxes[:, :2]) / (entry.size[0] * entry.size[1]) ** 0.5
        for name, side, skip in zip(entry.names, sides.tolist(), entry.ignore, strict=True):
            if not skip:
                shares[name].append(side)
    by_class = [torch.tensor(own) for own in shares.values()]
    every = torch.cat(by_class)
    small = min(
        float(every.prod(1).sqrt().quantile(0.2)),
        *(float(own.prod(1).sqrt().median()) for own in by_class),
    )
    wanted = min(max(_SMALL_OBJECT / small, settings.resolution), _HIGHEST_RESOLUTION)
    resolution = settings.resolution if "resolution" in given else 56 * round(wanted / 56)
    if lost := int((every.prod(1).sqrt() * resolution < 4).sum()):
        log.warning("%d boxes are too small to find at a resolution of %d.", lost, resolution)
    least = float(every.amin(1).quantile(0.02)) * resolution / (1 + 8 / len(every) ** 0.5)
    return {
        "resolution": resolution,
        "max_calls": max(settings.max_calls, 60 * max(map(len, data.labels))),
        "min_size": round(min(max(least, 6.0), 32.0), 1),
        "steps": round(max(20 * len(every) ** 0.5, 300 if settings.from_scratch else 60)),
    }


def box_limits(least: float, boxes: Tensor) -> Tensor:
    """(3,): the `least` side, and a range of aspects that holds nearly all the (n, 4) boxes."""
    sides = boxes[:, 2:] - boxes[:, :2]
    aspects = (sides[:, 0] / sides[:, 1]).quantile(torch.tensor([0.005, 0.995]))
    room = 1 + 1 / len(boxes) ** 0.5  # few boxes understate the range
    return torch.tensor([least, aspects[0] / room, aspects[1] * room])


def measure_class(settings: Settings, boxes: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """A class's box limits and task edges, from its (n, 4) boxes in images of (n, 2) sizes."""
    limits = box_limits(settings.min_size, boxes)
    partition, spaces = settings.partition, make_space(sizes, limits.expand(len(sizes), 3))
    _, sets, leaf, on_path = descend(partition, partition.nearest_legal(boxes, spaces), spaces)
    logs = partition.log_size(sets[on_path])
    if settings.task_map == "size":  # section 4.1: uniform in log |set|
        return limits, torch.linspace(logs.max(), logs.min(), settings.tasks + 1)[1:-1]
    inner = logs[~leaf[on_path]] if (on_path & ~leaf).any() else logs
    return limits, inner.quantile(torch.linspace(1, 0, settings.tasks)[1:-1])
