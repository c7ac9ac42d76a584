"""Learning from few photos: the ranker to start from, and what is known not to be a class."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brgpu.datasets.dataset import Dataset
from brgpu.detection.detector import Detector
from brgpu.detection.neural.network import centres
from brgpu.detection.overlap import centred
from brgpu.detection.tokens import SPREAD, Tokens
from brgpu.detection.training.data import DetectorDataModule
from brgpu.features.pretrained import Model
from brgpu.storage.bundle import Bundle

#: Made by `brgpu reproduce neural`: a network less its classes, and typical tokens.
STARTER = Path(__file__).parents[2] / "neural" / "starter.safetensors"
_TYPICAL = 4096
_IMAGES = 300  # enough to find each class's mean token
_ALIKE = 0.6  # the likeness from which a token may be of the class
_GAIN, _MARGIN = (
    6.0,
    4.0,
)  # logits below a class's mean: where the mean of all starts, and others stay
_SHRINK = 0.3  # of the mean variance, added to each

log = logging.getLogger("brgpu")


def load_starter(model: Model) -> Bundle | None:
    """The shipped ranker, if it was trained on this `model`."""
    starter = Bundle.load(STARTER, "starter")
    if starter.settings["model"] == model.identity:
        return starter
    log.warning("The shipped ranker does not fit %s, so training starts from scratch.", model.name)
    return None


def _rows(tokens: Tensor) -> Tensor:
    return tokens.flatten(1).T / SPREAD


def _box_means(tokens: Tensor, boxes: Tensor) -> Tensor:
    """(n, D): the mean token of each box, weighted towards its centre."""
    centre, size = centred(boxes[:, None]).chunk(2, 2)
    away = (centres(tokens.shape[1:], boxes.device) - centre) / size
    return (-12 * away.square().sum(2)).softmax(1) @ _rows(tokens)


def make_starter(detector: Detector, data: Dataset) -> Bundle:
    """What a trained detector has to pass on. Half its typical tokens are objects' means."""
    assert isinstance(detector.features, Tokens)
    rng, means = random.Random(0), []
    entries = rng.sample(data.entries, min(len(data), _TYPICAL // 2))
    for entry, maps in zip(
        entries, detector.features.cached([e.image for e in entries]), strict=True
    ):
        size = Tokens.step * torch.tensor(maps.shape[:-3:-1])
        spot = torch.tensor([rng.random(), rng.random()]) * size
        boxes = entry.boxes * (size / torch.tensor(entry.size)).tile(2)
        boxes = boxes[rng.sample(range(len(boxes)), min(1, len(boxes)))]
        patch = torch.cat([spot - 2 * Tokens.step, spot + 2 * Tokens.step])
        means.append(_box_means(maps[0], torch.cat([boxes, patch[None]])))
    tokens = (SPREAD * torch.cat(means)).round().to(torch.int8)
    starter = Bundle({"model": detector.features.model.identity}, {"tokens": tokens})
    weights = detector.ranking.bundle().part("network").tensors
    starter.put("network", Bundle({}, {k: v for k, v in weights.items() if "by_class" not in k}))
    return starter


@dataclass
class Others:
    """Typical tokens of photos at large, which stand in for the negatives that a user lacks."""

    tokens: Tensor  #: (n, D)
    foreign: Tensor  #: (n, classes): whether a token is unlike a class
    means: Tensor  #: (classes, D)

    def loss(self, affinity: nn.Module) -> Tensor:
        """Keeps each class's affinity for them well below that for its own mean token."""
        gap = affinity(self.tokens) - affinity(self.means).diagonal()
        return (F.relu(gap + _MARGIN).square() * self.foreign).mean(1).sum() / 10


class Likeness:
    """How much a token resembles each class: 1 for the class's mean, and 0 for the mean of all.

    It is linear discriminant analysis, against the starter's typical tokens or the background's.
    """

    def __init__(
        self,
        data: DetectorDataModule,
        images: Sequence[int],
        starter: Bundle | None,
        background: Sequence[Tensor],
    ) -> None:
        self._typical = (
            starter.tensors["tokens"] / SPREAD
            if starter
            else torch.cat([_rows(tokens)[::16] for tokens in background])
        )
        classes = len(data.data.classes)
        sums, seen = torch.zeros(classes, self._typical.shape[1]), torch.zeros(classes)
        for image in images:
            targets = data.targets(image)
            targets = targets[targets.counted & (seen[targets.classes] < _IMAGES)]
            if len(targets):
                sums.index_add_(0, targets.classes, _box_means(data.maps(image)[0], targets.boxes))
                seen.index_add_(0, targets.classes, torch.ones(len(targets)))
        self._means, centre = sums / seen.clamp(min=1)[:, None], self._typical.mean(0)
        spread = self._typical.T.cov(correction=0)
        spread.diagonal().add_(_SHRINK * spread.diagonal().mean() + 1e-3)
        weights = torch.linalg.solve(spread, (self._means - centre).T).T
        self._weights = weights / (weights * (self._means - centre)).sum(1, keepdim=True).clamp(
            1e-6
        )
        self._bias = -self._weights @ centre

    def _alike(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self._weights, self._bias) > _ALIKE

    def mask(self, tokens: Tensor) -> Tensor:
        """(D, H, W) -> (H, W): the parts of an unlabelled photo that may show a class after all."""
        alike = self._alike(_rows(tokens)).any(1).view(1, *tokens.shape[1:]).float()
        return F.max_pool2d(alike, 5, 1, 2)[0] > 0

    def others(self, device: torch.device) -> Others:
        """The typical tokens, as negatives."""
        parts = self._typical, ~self._alike(self._typical), self._means
        return Others(*(part.to(device) for part in parts))

    @torch.no_grad()
    def point(self, affinity: nn.Module) -> None:
        """Start a linear layer at the likeness, with a logit of 0 for a class's mean."""
        start = {"weight": self._weights, "bias": self._bias - 1}
        affinity.load_state_dict({name: _GAIN * value for name, value in start.items()})
