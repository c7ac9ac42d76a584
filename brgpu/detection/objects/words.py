"""A detector that needs no training: its classes are words, and its boxes are proposed regions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from brgpu.detection.features import Features
from brgpu.detection.objects.describer import Describer
from brgpu.detection.objects.nouns import load_nouns
from brgpu.detection.objects.regions import SAME_OBJECT, SCORE_SPREAD, Regions
from brgpu.detection.partition import make_space
from brgpu.detection.ranking import CustomParts, Ranking
from brgpu.detection.search import Leaves, SearchProblem
from brgpu.detection.settings import Settings
from brgpu.features.pretrained import Model
from brgpu.images.decode import Size
from brgpu.storage.bundle import Bundle

_SIDE = 512.0  # working pixels
_BOX_LIMITS = (4.0, 1 / 64, 64.0)  # the least side, and the least and greatest aspect
# A logistic regression of whether a region is a true box, on COCO photos that were held out.
_WORDS = 1.3 / SCORE_SPREAD
_TRAITS = (-0.5 / SCORE_SPREAD, 1.35, 0.0)
_BIAS = -4.0


@dataclass(frozen=True, kw_only=True)
class WordSettings(Settings):
    """How a detector from `Detector.from_words` searches. Its `features` are the detail."""

    ranker: str = "words"
    features: str = "high"
    leaf: float = 0.42
    max_calls: int = 6000
    stop: float = 0.004
    overlap: float = SAME_OBJECT
    width: int = 64
    threshold: float = 0.3
    feature_names: ClassVar[tuple[str, ...]] = ("normal", "high")

    @classmethod
    def preset(cls, ranker: str, *, paper: bool = False) -> Self:
        return cls()


class RegionMaps(Features):
    """An image's map is its (K, D + 3 + 4) regions: their features, and then their boxes."""

    step = 1

    def __init__(self, describer: Describer) -> None:
        self.describer = describer
        self.device = describer.device

    @property
    def settings(self) -> dict[str, Any]:
        return {"features": self.describer.detail}

    def fit_size(self, size: Size) -> Size:
        return self.describer.fit_size(size)

    def extract(self, images: Tensor, mirror: bool = False) -> Tensor:
        assert not mirror  # only training asks for that
        return torch.cat(self.describer(images).regions, 2)[:, None]

    def bundle(self) -> Bundle:
        describer = self.describer
        return Bundle({"model": describer.model.settings, "detail": describer.detail})

    @classmethod
    def from_bundle(cls, bundle: Bundle, device: torch.device) -> "RegionMaps":
        return cls(Describer(Model(bundle.settings["model"], device), bundle.settings["detail"]))


@dataclass
class WordRanking(Ranking[WordSettings]):
    """A set of boxes scores as the best region that it holds, which is an exact bound.

    Attributes:
        weights: (classes, D + 3) from a region's features to its logits, without the bias.
    """

    weights: Tensor

    @classmethod
    def of(cls, words: Sequence[str], model: Model, settings: WordSettings) -> Self:
        """Read the names of the classes."""
        queries = torch.stack([model.read(text) for text in words]) - load_nouns(model.device).mean
        traits = queries.new_tensor(_TRAITS).expand(len(words), -1)
        weights = torch.cat([_WORDS * queries, traits], 1)
        return cls(settings, queries.new_tensor(_BOX_LIMITS), weights)

    @property
    def images_per_batch(self) -> int:
        return 8 if self.device.type == "cpu" else 64

    def search_problem(self, maps: list[Tensor]) -> SearchProblem:
        regions = Regions(*torch.stack(maps).tensor_split([-4], 2))
        chances = (regions.features @ self.weights.T + _BIAS).sigmoid()  # (B, K, classes)
        boxes = _SIDE * regions.boxes
        sizes = boxes.new_full((len(maps), 2), _SIDE)
        spaces = make_space(sizes, self.box_limits.expand(len(maps), 3))
        partition = self.settings.partition
        points = partition.points_inside(boxes, spaces[:, None])

        def held(lanes: Tensor, sets: Tensor) -> Tensor:
            """(N, K) flags: which regions each set holds."""
            return partition.contains(sets[:, None], points[lanes])

        def score(lanes: Tensor, sets: Tensor, leaf: Tensor) -> Tensor:
            rows, places = held(lanes, sets).nonzero().unbind(1)  # most sets hold few or none
            found = chances[lanes[rows], places]
            best = found.new_zeros(len(sets), len(self.weights))
            return best.scatter_reduce_(0, rows[:, None].expand_as(found), found, "amax")

        def name(leaves: Leaves) -> tuple[Tensor, Tensor]:
            of_class = chances[leaves.lanes, :, leaves.columns]
            best = (of_class * held(leaves.lanes, leaves.sets)).argmax(1)
            return leaves.columns, boxes[leaves.lanes, best]

        return SearchProblem(torch.arange(len(maps), device=self.device), spaces, score, name)

    def bundle(self) -> Bundle:
        return Bundle({}, {"box_limits": self.box_limits, "weights": self.weights})

    @classmethod
    def from_bundle(cls, bundle: Bundle, settings: WordSettings, custom_parts: CustomParts) -> Self:
        return cls(settings, bundle.tensors["box_limits"], bundle.tensors["weights"])
