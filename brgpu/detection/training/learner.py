"""What the Lightning module needs of a way to train a ranker."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from brgpu.detection.detector import Detector
from brgpu.detection.settings import Settings
from brgpu.detection.training.data import DetectorDataModule

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that train together."""

    own: int
    count: int

    def gather(self, value: T) -> list[T]:
        """`value` from every rank."""
        values = [value] * self.count
        if self.count > 1:
            torch.distributed.all_gather_object(values, value)
        return values


class Learner(ABC):
    """Trains in rounds, one an epoch. The methods are called in this order."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.round = settings, 0
        self.detector: Detector | None = None  #: as it stands
        self.final: Detector | None = None  #: if `finish` makes another

    @abstractmethod
    def plan(self, data: DetectorDataModule, given: set[str], device: torch.device) -> None:
        """Choose the settings that were not `given` from the data, and make the `weights`."""

    @property
    @abstractmethod
    def weights(self) -> nn.Module:
        """What DDP keeps in step."""

    @abstractmethod
    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Of the `weights`."""

    @abstractmethod
    def start(self, data: DetectorDataModule, ranks: Ranks, device: torch.device) -> None:
        """Extract the features. A resumed run has its `detector` and `round` by now."""

    @abstractmethod
    def batches(self, ranks: Ranks, epochs: int) -> Iterator[Any]:
        """This rank's batches in this round; every rank has as many."""

    @abstractmethod
    def step(self, batch: Any, optimisers: list[Any], backward: Any) -> dict[str, Any]:
        """Learn from a batch, and return what to log."""

    def end_round(self, ranks: Ranks, optimisers: list[Any]) -> dict[str, Any]:
        """Return what to log."""
        return {}

    def finish(self, given: set[str]) -> None:  # noqa: B027
        """After the last round."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs beside the detector."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """The inverse of `state`."""
