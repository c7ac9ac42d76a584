"""The settings of the SVM rankers."""

from dataclasses import dataclass
from typing import Any, Self

from brgpu.detection.settings import CUSTOM, Settings
from brgpu.errors import BrgpuError

_MOST_WORDS = 2**15  # word maps are int16

# Its time and memory grow with words times support vectors: at 256 words, VOC's 20 classes do not
# fit in 24 GB.
_TUNED_CHI2: dict[str, Any] = {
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
_PAPER_RBF: dict[str, Any] = _PAPER | {"sharpness": 2.0, "rounds": 8, "stop": -0.2}


@dataclass(frozen=True, kw_only=True)
class SvmSettings(Settings):
    """How an SVM ranker is trained and searches; see docs/svm-rankers.md.

    The defaults are those of anchor planes.

    Attributes:
        words: The size of the visual vocabulary.
        root_sift: Whether descriptors are RootSIFT.
        normalisation: How word counts are scaled: "l2", "tf", "density" or "root".
        context: The width of four more regions round a box, in box sizes.
        geometry: The weight of the features for a set's shape and place.
        planes: The number of anchor planes.
        sharpness: An RBF kernel's gamma, in units of one over the median distance.
        tasks: Into how many tasks the sets are sorted. Each class has an SVM for each.
        task_map: How they are sorted: by "size", or with a task for each "leaf" set.
        c: The cost of slack, C of eq. 9.
        negative_c: The cost of slack on negatives, as a share of `c`.
        rounds: The rounds of constraint generation, after the first on true boxes.
        images_per_round: How many random images a round searches.
        class_images_per_round: How many more it searches that hold the class.
        positives: The most true boxes of a class to learn from.
        refine: Whether a regression on its features moves each detection.
        paper_protocol: Whether to leave out images in which the class is truncated or difficult.
    """

    words: int = 256
    root_sift: bool = True
    normalisation: str = "root"
    context: float = 0.25
    geometry: float = 0.2
    planes: int = 20
    sharpness: float = 1.0
    tasks: int = 6
    task_map: str = "leaf"
    c: float = 2.0
    negative_c: float = 0.4
    rounds: int = 6
    images_per_round: int = 200
    class_images_per_round: int = 250
    positives: int = 1200
    refine: bool = True
    paper_protocol: bool = False

    # Their defaults for the settings that all rankers have.
    ranker: str = "anchor"
    features: str = "sift"
    leaf: float = 0.3
    max_calls: int = 112
    stop: float = -0.1
    overlap: float = 0.4
    width: int = 1
    threshold: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_choice("normalisation", ("l2", "tf", "density", "root"))
        self._require_choice("task_map", ("size", "leaf", CUSTOM))
        self._require_positive("words", "planes", "sharpness", "tasks")
        self._require_positive("c", "negative_c", "images_per_round", "positives")
        if self.words > _MOST_WORDS:
            raise BrgpuError(f"words must be at most {_MOST_WORDS}, not {self.words}.")
        if self.rounds < 0:
            raise BrgpuError(f"rounds must be at least 0, not {self.rounds}.")

    @classmethod
    def preset(cls, ranker: str, *, paper: bool = False) -> Self:
        if paper:
            return cls(ranker=ranker, **(_PAPER_RBF if ranker in ("chi2", "gaussian") else _PAPER))
        return cls(ranker=ranker, **(_TUNED_CHI2 if ranker == "chi2" else {}))
