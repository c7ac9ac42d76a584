"""Logistic regression with a Gaussian prior, for a few features."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_STEPS = 100
_SETTLED = 1e-5  # a step that would gain less log likelihood than this is not taken


def fit_logistic(
    features: Tensor,
    targets: Tensor,
    weights: Tensor,
    *,
    offsets: Tensor | float = 0.0,
    precision: Tensor | float = 1e-6,
) -> Tensor:
    """Return the likeliest (F,) coefficients c for the logits `offsets + features @ c`.

    Args:
        features: (n, F) float64.
        targets: (n,) from 0 to 1.
        weights: (n,) how many cases each row stands for.
        offsets: (n,) the part of each logit that is given.
        precision: (F,) the inverse of each coefficient's variance, about zero, before any case.
    """
    coefficients = features.new_zeros(features.shape[1])
    precision = precision + coefficients

    def loss(candidate: Tensor) -> float:
        logits = offsets + features @ candidate
        misfit = weights @ (F.softplus(logits) - targets * logits)
        return float(misfit + precision @ candidate.square() / 2)

    least = loss(coefficients)
    for _ in range(_MOST_STEPS):  # Newton's method
        chances = torch.sigmoid(offsets + features @ coefficients)
        gradient = (weights * (chances - targets)) @ features + precision * coefficients
        hessian = features.T * (weights * chances * (1 - chances)) @ features + precision.diag()
        step = torch.linalg.solve(hessian, gradient)
        while (gain := float(gradient @ step)) > _SETTLED:
            if (lower := loss(coefficients - step)) < least:
                break
            step /= 2
        if not gain > _SETTLED:
            break
        coefficients -= step
        least = lower
    return coefficients
