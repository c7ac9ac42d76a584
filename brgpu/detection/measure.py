"""What a training set says about the search: box sizes, tasks and the budget of calls."""

import logging
from collections import Counter, defaultdict
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

from brgpu.datasets.dataset import Dataset
from brgpu.detection.constraints import descend
from brgpu.detection.partition import make_space
from brgpu.detection.settings import Settings
from brgpu.detection.words import SIDE, STEP

_FEW_CLASSES = 5
_OBJECTS_PER_BUDGET = 3  # of one class in one image: what the preset's calls are enough to find

log = logging.getLogger("brgpu")


def data_needs(data: Dataset, settings: Settings) -> dict[str, Any]:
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


def measure_class(settings: Settings, boxes: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """A class's box limits and task edges, from its (n, 4) boxes in images of (n, 2) sizes."""
    sides = boxes[:, 2:] - boxes[:, :2]
    aspects = (sides[:, 0] / sides[:, 1]).quantile(torch.tensor([0.005, 0.995]))
    room = 1 + 1 / len(boxes) ** 0.5  # few boxes understate the range
    limits = torch.tensor([settings.min_size, aspects[0] / room, aspects[1] * room])
    partition, spaces = settings.partition, make_space(sizes, limits.expand(len(sizes), 3))
    _, sets, leaf, on_path = descend(partition, partition.nearest_legal(boxes, spaces), spaces)
    logs = partition.log_size(sets[on_path])
    if settings.task_map == "size":  # section 4.1: uniform in log |set|
        return limits, torch.linspace(logs.max(), logs.min(), settings.tasks + 1)[1:-1]
    inner = logs[~leaf[on_path]] if (on_path & ~leaf).any() else logs
    return limits, inner.quantile(torch.linspace(1, 0, settings.tasks)[1:-1])
