"""The one SVM solver: any kernel, and a margin and a cost for each example."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brgpu.kernels.smo import smo


@dataclass
class Margins:
    """What an SVM f = <w, x> + b is asked to do, with each field of shape (n,).

    It minimises |w|^2 / 2 + sum_i cost_i slack_i, where f(x_i) >= target_i - slack_i for a
    positive example and f(x_i) <= target_i + slack_i for a negative one. The usual SVM has targets
    of +1 and -1. An infinite cost allows no slack.
    """

    positive: Tensor
    target: Tensor
    cost: Tensor

    def loss(self, scores: Tensor) -> Tensor:
        """sum_i cost_i slack_i, for the (n,) values of f."""
        slack = torch.where(self.positive, self.target - scores, scores - self.target)
        return (self.cost * slack)[slack > 0].sum()


def solve_dual(
    gram: Tensor, margins: Margins, *, start: Tensor | None = None, tolerance: float = 1e-3
) -> tuple[Tensor, float]:
    """The (n,) weights beta and the bias b of f(x) = sum_i beta_i k(x_i, x) + b.

    Args:
        gram: (n, n) float32 kernel matrix.
        start: Weights of a similar problem, to go on from.
        tolerance: How far f may be from a margin that it should lie on.
    """
    low = torch.where(margins.positive, 0.0, -margins.cost)
    high = torch.where(margins.positive, margins.cost, 0.0)
    beta = torch.zeros_like(low, dtype=torch.float64)
    if start is not None:  # scale the heavier side down, so that the weights sum to zero
        beta = start.double().clamp(low, high)
        up, down = beta.clamp(min=0).sum(), -beta.clamp(max=0).sum()
        beta *= torch.where(beta > 0, down / up, up / down).nan_to_num(0).clamp(max=1)
    return smo(gram, margins.target, low, high, beta, tolerance)
