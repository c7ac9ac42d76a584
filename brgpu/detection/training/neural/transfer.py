"""Learning from few photos: the ranker to start from, and what is known not to be a class."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brgpu.boxes import xyxy_to_cxcywh
from brgpu.datasets.dataset import Dataset
from brgpu.detection.detector import Detector
from brgpu.detection.neural.network import token_centres
from brgpu.detection.tokens import SPREAD, Tokens
from brgpu.detection.training.data import DetectorDataModule
from brgpu.features.pretrained import Model
from brgpu.storage.bundle import Bundle

#: Made by `brgpu reproduce neural`: a network less its classes, and typical tokens.
STARTER = Path(__file__).parents[2] / "neural" / "starter.safetensors"
_TYPICAL = 4096
_ENOUGH_BOXES = 300  # to find each class's mean token
_ALIKE = 0.6  # the discriminant from which a token may be of the class
_GAIN = 6.0  # logits from a class's mean token down to the mean of all, at the start
_MARGIN = 4.0  # logits by which generic negatives stay below a class's mean token
_SHRINK = 0.3  # of the mean variance, added to each

log = logging.getLogger("brgpu")


def load_starter(model: Model) -> Bundle | None:
    """Return the shipped ranker, if it was trained on this `model`."""
    starter = Bundle.load(STARTER, "starter")
    if starter.settings["model"] == model.identity:
        return starter
    log.warning("The shipped ranker does not fit %s, so training starts from scratch.", model.name)
    return None


def _rows(tokens: Tensor) -> Tensor:
    """Return (D, H, W) stored tokens as (H W, D) floats."""
    return tokens.flatten(1).T / SPREAD


def _box_means(tokens: Tensor, boxes: Tensor) -> Tensor:
    """Return the (n, D) mean token of each box, weighted towards its centre."""
    centre, size = xyxy_to_cxcywh(boxes[:, None]).chunk(2, 2)
    away = (token_centres(tokens.shape[1:], boxes.device) - centre) / size
    return (-12 * away.square().sum(2)).softmax(1) @ _rows(tokens)


def make_starter(detector: Detector, data: Dataset) -> Bundle:
    """Return what a trained detector can pass on. Half its typical tokens are objects' means."""
    assert isinstance(detector.features, Tokens)
    rng = random.Random(0)
    means = []
    entries = rng.sample(data.entries, min(len(data), _TYPICAL // 2))
    all_maps = detector.features.cached([entry.image for entry in entries])
    for entry, maps in zip(entries, all_maps, strict=True):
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
class GenericNegatives:
    """Typical tokens of photos at large, which stand in for the negatives that a user lacks.

    Attributes:
        tokens: (n, D).
        unlike: (n, classes) whether a token is unlike a class, and so a negative for it.
        class_means: (classes, D) each class's mean token.
    """

    tokens: Tensor
    unlike: Tensor
    class_means: Tensor

    def loss(self, affinity: nn.Module) -> Tensor:
        """Penalise each class's affinity for them, unless it is well below that for its mean."""
        gap = affinity(self.tokens) - affinity(self.class_means).diagonal()
        return (F.relu(gap + _MARGIN).square() * self.unlike).mean(1).sum() / 10


def _class_means(data: DetectorDataModule, images: Sequence[int], dim: int) -> Tensor:
    """Return the (classes, D) mean token of each class's first boxes in these images."""
    sums = torch.zeros(len(data.data.classes), dim)
    counts = torch.zeros(len(sums))
    for image in images:
        targets = data.targets(image)
        targets = targets[targets.counted & (counts[targets.classes] < _ENOUGH_BOXES)]
        if len(targets):
            sums.index_add_(0, targets.classes, _box_means(data.maps(image)[0], targets.boxes))
            counts.index_add_(0, targets.classes, torch.ones(len(targets)))
    return sums / counts.clamp(min=1)[:, None]


class Discriminant:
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
        if starter:
            self._typical = starter.tensors["tokens"] / SPREAD
        else:
            self._typical = torch.cat([_rows(tokens)[::16] for tokens in background])
        self._class_means = _class_means(data, images, self._typical.shape[1])
        centre = self._typical.mean(0)
        covariance = self._typical.T.cov(correction=0)
        covariance.diagonal().add_(_SHRINK * covariance.diagonal().mean() + 1e-3)
        directions = self._class_means - centre
        weights = torch.linalg.solve(covariance, directions.T).T
        self._weights = weights / (weights * directions).sum(1, keepdim=True).clamp(1e-6)
        self._bias = -self._weights @ centre

    def _alike(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self._weights, self._bias) > _ALIKE

    def mask(self, tokens: Tensor) -> Tensor:
        """Return where, in an unlabelled photo's (D, H, W) tokens, a class may be after all."""
        alike = self._alike(_rows(tokens)).any(1).view(1, *tokens.shape[1:]).float()
        return F.max_pool2d(alike, 5, 1, 2)[0] > 0

    def negatives(self, device: torch.device) -> GenericNegatives:
        """Return the typical tokens, as negatives."""
        unlike = ~self._alike(self._typical)
        return GenericNegatives(
            self._typical.to(device), unlike.to(device), self._class_means.to(device)
        )

    @torch.no_grad()
    def initialise(self, affinity: nn.Module) -> None:
        """Start a linear layer at the discriminant, with a logit of 0 for a class's mean."""
        affinity.load_state_dict(
            {"weight": _GAIN * self._weights, "bias": _GAIN * (self._bias - 1)}
        )
