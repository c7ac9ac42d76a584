"""What a detector needs of a trained ranker."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from brgpu.detection.search import SearchProblem
from brgpu.detection.settings import Settings
from brgpu.storage.bundle import Bundle

SettingsT = TypeVar("SettingsT", bound=Settings)

#: The user's own objects, by the option that took each, such as "task_map". No file holds them.
CustomParts = Mapping[str, Any]


@dataclass
class Ranking(ABC, Generic[SettingsT]):
    """The ranking function f of Branch&Rank, for all of a detector's classes.

    It scores sets of boxes, so that those that hold an object's box come first.

    Attributes:
        settings: How it was trained, and how it searches.
        box_limits: (..., 3) the smallest side of a box, and its least and greatest aspect.
    """

    settings: SettingsT
    box_limits: Tensor

    @property
    def device(self) -> torch.device:
        """Where its tensors are."""
        return self.box_limits.device

    @property
    def custom_parts(self) -> CustomParts:
        """What `from_bundle` needs beside the bundle and the settings."""
        return {}

    @property
    @abstractmethod
    def images_per_batch(self) -> int:
        """How many images to search together."""

    @abstractmethod
    def search_problem(self, maps: list[Tensor]) -> SearchProblem:
        """Prepare to search a batch of images, given the map that `Features` made of each."""

    @abstractmethod
    def bundle(self) -> Bundle:
        """Return its tensors. The detector stores the settings."""

    @classmethod
    @abstractmethod
    def from_bundle(cls, bundle: Bundle, settings: SettingsT, custom_parts: CustomParts) -> Self:
        """Restore it, on the device of the bundle's tensors."""
