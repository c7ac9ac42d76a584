"""The rising curve that turns a concept's scores into probabilities."""

from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.retrieval.answers.logistic import fit_logistic

_USUAL_SLOPE = 3.0  # which a collection of a few pictures cannot much change
_SLOPE_PRECISION = 0.05
_LEAST_SLOPE = 0.25


class Curve(NamedTuple):
    """A probability is the sigmoid of slope * score + offset."""

    slope: float = _USUAL_SLOPE
    offset: float = 0.0

    @classmethod
    def through(cls, scores: Tensor, chances: Tensor, weights: Tensor) -> "Curve":
        """Fit it to a sample's (n,) float64 scores and probabilities. It keeps their sum."""
        if not len(scores):
            return cls()
        chances = chances.clamp(1e-9, 1 - 1e-9)
        doubt = weights * chances * (1 - chances)
        middle = float(doubt @ scores / doubt.sum())
        level = float(doubt @ chances.logit() / doubt.sum())
        features = torch.stack([scores - middle, torch.ones_like(scores)], 1)
        start = features.new_tensor([_USUAL_SLOPE, level])
        precision = features.new_tensor([_SLOPE_PRECISION, 1e-6])
        change = fit_logistic(
            features, chances, weights, offsets=features @ start, precision=precision
        )
        slope, level = (start + change).tolist()
        slope = max(slope, _LEAST_SLOPE)
        return cls(slope, level - slope * middle)

    def logits(self, scores: Tensor) -> Tensor:
        """Return the log odds of these scores."""
        return self.slope * scores + self.offset

    def __call__(self, scores: Tensor) -> Tensor:
        """Return the probabilities of these scores."""
        return self.logits(scores).sigmoid()

    def score_at(self, probability: float) -> float:
        """Return the score that has this probability, which is infinite for 0 and 1."""
        logit = float(torch.tensor(probability, dtype=torch.float64).logit())
        return (logit - self.offset) / self.slope
