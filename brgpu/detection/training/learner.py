"""What the Lightning module needs of a way to train a ranker."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from brgpu.detection.detector import Detector
from brgpu.detection.features import Features
from brgpu.detection.ranking import CustomParts, SettingsT
from brgpu.detection.training.data import DetectorDataModule

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place, from 0, among the `count` that train together."""

    rank: int
    count: int

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in the order of the ranks."""
        values = [value] * self.count
        if self.count > 1:
            torch.distributed.all_gather_object(values, value)
        return values


class Learner(ABC, Generic[SettingsT]):
    """Trains one family's rankers, in rounds: one for each of Lightning's epochs.

    `DetectorModule` calls the methods in the order in which they stand here.

    Attributes:
        settings: The settings. `plan` adds what it chooses from the data.
        initial_settings: The settings that it was made with, before any data or checkpoint.
        given: The names of the settings that the user chose, which must stay as they are.
        vocabulary: Another detector's features, if they are to be shared.
        custom_parts: The user's own objects, for the ranking.
        round: The number of rounds that are done.
        detector: The detector that is being trained.
        final: The one to hand out in its place, if `finish` makes another.
        uses_gradients: Whether it learns by `settings.steps` gradient steps, or solves each round.
    """

    uses_gradients: ClassVar[bool]

    def __init__(
        self,
        settings: SettingsT,
        given: set[str],
        vocabulary: Features | None,
        custom_parts: CustomParts,
    ) -> None:
        self.settings = settings
        self.initial_settings = settings
        self.given = given
        self.vocabulary = vocabulary
        self.custom_parts = custom_parts
        self.round = 0
        self.detector: Detector | None = None
        self.final: Detector | None = None

    def with_defaults(self, defaults: dict[str, Any]) -> SettingsT:
        """Return the settings with these values wherever the user gave none."""
        return self.settings.changed(**{k: v for k, v in defaults.items() if k not in self.given})

    @property
    @abstractmethod
    def usual_rounds(self) -> int:
        """How many rounds to train for, unless the trainer says."""

    @abstractmethod
    def plan(self, data: DetectorDataModule, device: torch.device) -> None:
        """Choose the other settings from the data, and make the `weights`. Not when resuming."""

    @property
    @abstractmethod
    def weights(self) -> nn.Module:
        """The parameters that DDP keeps in step."""

    @abstractmethod
    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Make the optimisers of the `weights`."""

    @abstractmethod
    def start(self, data: DetectorDataModule, ranks: Ranks, device: torch.device) -> None:
        """Extract the features. A resumed run has its `detector` and `round` by now."""

    @property
    def total_updates(self) -> int:
        """How often the optimisers step in `usual_rounds` rounds, for the progress bar."""
        return self.usual_rounds

    @abstractmethod
    def batches(self, ranks: Ranks, rounds: int, per_step: int) -> Iterator[Any]:
        """Yield this rank's batches for this round. Every rank has as many.

        There are `rounds` rounds in all, and the optimisers step once in `per_step` batches.
        """

    @abstractmethod
    def step(self, batch: Any, optimisers: list[torch.optim.Optimizer]) -> Tensor | None:
        """Work on a batch. If it `uses_gradients`, set the learning rates and return the loss."""

    def end_round(self, ranks: Ranks) -> dict[str, float]:
        """Learn from the whole round, and return what to log."""
        return {}

    def finish(self) -> None:
        """Do what is left after the last round."""

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint needs beside the detector."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Take back what `state` returned."""
