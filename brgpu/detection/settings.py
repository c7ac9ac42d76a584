"""The settings of the search, and those that every ranker has.

Each family of rankers adds its own in a subclass, in `neural/settings.py` and `svm/settings.py`.
A field's name is the option's name in `Detector.train` and in `--set`. Its type is bool, int, float
or str, and a family gives each field a default.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from brgpu.detection.partition import SCHEMES, Partition, make_partition
from brgpu.detection.search import Limits
from brgpu.errors import BrgpuError

#: The most unlabelled photos that training takes.
BACKGROUND = 200

#: The value of a setting for which the user gave an object of their own.
CUSTOM = "custom"


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """How a detector searches. `Detector.searching` can change these after training.

    Attributes:
        max_calls: How many sets of boxes one search may score.
        stop: Sets that score no higher are not split.
        overlap: Of two boxes of a class whose IoU is higher, the weaker is suppressed.
        penalty: If finite, a suppressed box stays, and loses this much of its score.
        width: How many sets a search splits at once.
        threshold: The least score that `Detector.detect` reports.
    """

    max_calls: int
    stop: float
    overlap: float
    penalty: float = math.inf
    width: int
    threshold: float

    #: Sets that score this much are still split when `max_calls` is spent; see `Limits`.
    sure_score: ClassVar[float] = math.inf

    def __post_init__(self) -> None:
        for field in fields(self):
            value = _plain(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)
        self._require_positive("width")
        if self.max_calls < 4:
            raise BrgpuError(f"max_calls must be at least 4, not {self.max_calls}.")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) <= 0:
                raise BrgpuError(f"{name} must be above 0, not {getattr(self, name)}.")

    def _require_choice(self, name: str, choices: Sequence[str]) -> None:
        check_choice(name, getattr(self, name), choices)

    @classmethod
    def names(cls) -> list[str]:
        """Return the names of the settings."""
        return [field.name for field in fields(cls)]

    def changed(self, **options: Any) -> Self:
        """Return a copy with other values for these settings."""
        if unknown := options.keys() - self.names():
            raise BrgpuError(f"Unknown detector option: {', '.join(sorted(unknown))}.")
        return replace(self, **options)

    @property
    def limits(self) -> Limits:
        """The same, as `search` takes them."""
        return Limits(
            self.max_calls, self.stop, self.overlap, self.penalty, self.width, self.sure_score
        )


@dataclass(frozen=True, kw_only=True)
class Settings(SearchSettings):
    """How any detector is trained, beside how it searches.

    Attributes:
        ranker: The name of what scores the sets of boxes.
        features: The name of what it sees of an image; one of the class's `feature_names`.
        model: The id or folder of the DINOv2.
        resolution: DINOv2 sees an image at the area of a square with this side, in pixels.
        scheme: How a set of boxes is split; one of `partition.SCHEMES`.
        geometric_splits: Whether sizes are split at their geometric mean.
        leaf: A set is split no further once each interval is under this share of its largest box.
        min_size: The smallest side of a box, in working pixels: those of the scaled image.
        flips: Whether to learn from mirror images too.
        seed: The seed of all that training draws at random.
    """

    ranker: str
    features: str
    model: str = "dinov2"
    resolution: int = 448
    scheme: str = "quadruple"
    geometric_splits: bool = True
    leaf: float
    min_size: float = 32.0
    flips: bool = True
    seed: int = 0

    #: A family with `Features` of its own lists their names here.
    feature_names: ClassVar[tuple[str, ...]] = ("dinov2", "sift")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_choice("features", self.feature_names)
        self._require_choice("scheme", SCHEMES)
        self._require_positive("leaf", "min_size")
        if not 56 <= self.resolution <= 4096:
            raise BrgpuError(f"resolution must be from 56 to 4096, not {self.resolution}.")

    @classmethod
    def preset(cls, ranker: str, *, paper: bool = False) -> Self:
        """Return the tuned settings of one of its rankers or, with `paper`, the paper's."""
        raise NotImplementedError

    def in_use(self) -> dict[str, Any]:
        """Return the settings that have an effect, with those of the search last."""
        values = asdict(self)
        if self.features != "dinov2":
            del values["model"], values["resolution"]
        of_search = {name: values.pop(name) for name in SearchSettings.names()}
        return values | of_search

    @property
    def partition(self) -> Partition:
        """How sets are split."""
        return make_partition(self.scheme, self.leaf, self.geometric_splits)


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    """Refuse a setting's value unless it is one of `choices`."""
    if value not in choices:
        listed = ", ".join(choice for choice in choices if choice != CUSTOM)
        raise BrgpuError(f"Unknown {name} '{value}'; choose from {listed}.")


def _plain(name: str, value: object, kind: object) -> object:
    """Return a setting's value as its Python type, which a file can hold."""
    if isinstance(value, np.generic):
        value = value.item()
    if kind is str:
        if not isinstance(value, str | os.PathLike):
            raise BrgpuError(f"{name} must be a name, not {value!r}.")
        return os.fspath(value)
    if kind is bool:
        if not isinstance(value, int) or value not in (0, 1):
            raise BrgpuError(f"{name} must be True or False, not {value!r}.")
        return bool(value)
    if not isinstance(value, Real) or math.isnan(value):
        raise BrgpuError(f"{name} must be a number, not {value!r}.")
    if kind is float:
        return float(value)
    if not float(value).is_integer():
        raise BrgpuError(f"{name} must be a whole number, not {value!r}.")
    return math.trunc(value)
