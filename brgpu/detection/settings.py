"""Everything that can be chosen about a detector."""

import math
import os
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

import numpy as np

from brgpu.detection.partition import SCHEMES, Partition, make_partition
from brgpu.detection.search import Limits
from brgpu.errors import BrgpuError

#: The settings that a trained detector can still change.
SEARCH_SETTINGS = ("max_calls", "stop", "overlap", "penalty", "width", "threshold")

#: The most unlabelled photos that training takes.
BACKGROUND = 200

_CHOICES = {
    "features": ("dinov2", "sift"),
    "ranker": ("neural", "anchor", "chi2", "gaussian", "linear", "custom"),
    "normalisation": ("l2", "tf", "density", "root"),
    "scheme": SCHEMES,
    "task_map": ("size", "leaf", "custom"),
}
_SURE = 0.1  # the neural ranker's score from which a set is split beyond the usual budget
_SVM_ONLY = set(
    "words root_sift normalisation context geometry planes sharpness tasks task_map c negative_c "
    "rounds images_per_round class_images_per_round positives refine paper_protocol".split()
)
_POSITIVE = (
    "words planes sharpness leaf min_size tasks c negative_c images_per_round positives width "
    "steps batch"
)


def _plain(name: str, value: object, kind: object) -> object:
    """A setting's value as the Python type that a file can hold, or an error."""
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


@dataclass(frozen=True)
class Settings:
    """How to train and search; see docs/detecting.md. The defaults are those of anchor planes."""

    features: str = "sift"
    model: str = "dinov2"
    resolution: int = 448
    words: int = 256
    root_sift: bool = True
    normalisation: str = "root"
    context: float = 0.25
    geometry: float = 0.2

    ranker: str = "anchor"
    planes: int = 20
    sharpness: float = 1.0
    tasks: int = 6
    task_map: str = "leaf"

    scheme: str = "quadruple"
    geometric_splits: bool = True
    leaf: float = 0.3
    min_size: float = 32.0

    c: float = 2.0
    negative_c: float = 0.4
    rounds: int = 6
    steps: int = 1000
    batch: int = 16
    from_scratch: bool = False
    images_per_round: int = 200
    class_images_per_round: int = 250
    positives: int = 1200
    flips: bool = True
    refine: bool = True
    paper_protocol: bool = False
    seed: int = 0

    max_calls: int = 112
    stop: float = -0.1
    overlap: float = 0.4
    penalty: float = math.inf
    width: int = 1
    threshold: float = 0.5

    def __post_init__(self) -> None:
        for field in fields(self):
            value = _plain(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                listed = ", ".join(c for c in choices if c != "custom")
                raise BrgpuError(f"Unknown {name} '{value}'; choose from {listed}.")
        for name in _POSITIVE.split():
            if not getattr(self, name) > 0:
                raise BrgpuError(f"{name} must be above 0, not {getattr(self, name)}.")
        if self.ranker == "neural" and self.features != "dinov2":
            raise BrgpuError("The neural ranker needs the dinov2 features.")
        if not 56 <= self.resolution <= 4096:
            raise BrgpuError(f"resolution must be from 56 to 4096, not {self.resolution}.")
        if self.words > 2**15 or self.max_calls < 4 or self.rounds < 0:
            raise BrgpuError("Need words <= 32768, max_calls >= 4 and rounds >= 0.")

    def changed(self, **options: Any) -> "Settings":
        """A copy with these fields set."""
        if unknown := options.keys() - {field.name for field in fields(self)}:
            raise BrgpuError(f"Unknown detector option: {', '.join(sorted(unknown))}.")
        return replace(self, **options)

    @classmethod
    def preset(cls, ranker: str = "anchor", *, paper: bool = False) -> "Settings":
        """The tuned settings or, with `paper`, the published features and rankers."""
        if ranker == "neural":
            if paper:
                raise BrgpuError("The paper has no neural ranker; choose anchor or chi2.")
            return cls(**_NEURAL)
        settings = cls(ranker=ranker)
        if paper:
            kernel = {"sharpness": 2.0, "rounds": 8, "stop": -0.2}
            return settings.changed(**_PAPER | (kernel if ranker in ("chi2", "gaussian") else {}))
        return settings.changed(**_CHI2) if ranker == "chi2" else settings

    @classmethod
    def choose(cls, options: dict[str, Any], *, paper: bool = False) -> "Settings":
        """`options` over their ranker's preset. That is neural, unless they call for an SVM."""
        svm = paper or options.get("features") == "sift" or options.keys() & _SVM_ONLY
        preset = cls.preset(options.get("ranker", "anchor" if svm else "neural"), paper=paper)
        chosen = preset.changed(**options)
        for name in options.keys() - chosen.in_use().keys():
            if options[name] != getattr(preset, name):
                raise BrgpuError(
                    f"{name} has no effect on the ranker {chosen.ranker}, on {chosen.features}."
                )
        return chosen

    def in_use(self) -> dict[str, Any]:
        """The fields that bear on its features and ranker."""
        idle = _SVM_ONLY if self.ranker == "neural" else {"steps", "batch", "from_scratch"}
        idle = idle | ({"model", "resolution"} if self.features == "sift" else set())
        return {name: value for name, value in vars(self).items() if name not in idle}

    @property
    def partition(self) -> Partition:
        """How sets are split."""
        return make_partition(self.scheme, self.leaf, self.geometric_splits)

    @property
    def limits(self) -> Limits:
        """When a search stops."""
        sure = _SURE if self.ranker == "neural" else math.inf
        return Limits(self.max_calls, self.stop, self.overlap, self.penalty, self.width, sure)


_NEURAL: dict[str, Any] = {
    "features": "dinov2",
    "ranker": "neural",
    "leaf": 0.42,
    "max_calls": 1500,
    "stop": 0.004,
    "overlap": 0.55,
    "width": 32,
    "threshold": 0.4,
}

# Its time and memory grow with words times support vectors: at 256 words, VOC's 20 classes do not
# fit in 24 GB.
_CHI2: dict[str, Any] = {
    "words": 100,
    "root_sift": False,
    "normalisation": "density",
    "c": 5.0,
    "sharpness": 2.0,
    "rounds": 5,
    "positives": 800,
    "stop": 0.0,
}

_PAPER: dict[str, Any] = {
    "words": 100,
    "root_sift": False,
    "normalisation": "tf",
    "rounds": 10,
    "context": 0.0,
    "geometry": 0.0,
    "task_map": "size",
    "geometric_splits": False,
    "min_size": 50.0,
    "images_per_round": 300,
    "refine": False,
    "paper_protocol": True,
    # What the paper leaves open, or where we depart from it; chosen on val.
    "leaf": 0.16,
    "c": 4.0,
    "negative_c": 2.0,
    "class_images_per_round": 150,
    "positives": 800,
    "max_calls": 240,
    "stop": -0.4,
    "overlap": 0.35,
}
