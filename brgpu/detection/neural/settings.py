"""The settings of the neural ranker."""

from dataclasses import dataclass
from typing import ClassVar, Self

from brgpu.detection.settings import Settings
from brgpu.errors import BrgpuError


@dataclass(frozen=True, kw_only=True)
class NeuralSettings(Settings):
    """How the neural ranker is trained and searches; see docs/detecting.md.

    Attributes:
        steps: How many times the optimiser updates the weights.
        batch: The number of image windows in a batch, over all processes.
        from_scratch: Whether to start from random weights, and not from the shipped ranker.
    """

    steps: int = 1000
    batch: int = 16
    from_scratch: bool = False

    # Its defaults for the settings that all rankers have.
    ranker: str = "neural"
    features: str = "dinov2"
    leaf: float = 0.42
    max_calls: int = 1500
    stop: float = 0.004
    overlap: float = 0.55
    width: int = 32
    threshold: float = 0.4
    sure_score: ClassVar[float] = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("steps", "batch")
        if self.features != "dinov2":
            raise BrgpuError("The neural ranker needs the dinov2 features.")

    @classmethod
    def preset(cls, ranker: str, *, paper: bool = False) -> Self:
        if paper:
            raise BrgpuError("The paper has no neural ranker; choose anchor or chi2.")
        return cls()
