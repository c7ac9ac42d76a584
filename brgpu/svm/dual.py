"""The one SVM solver: any kernel, and a margin and a cost for each example."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from brgpu.kernels.smo import smo

_MAX_ROUNDS = 200  # it ends the search where rounding keeps the tolerance out of reach


@dataclass
class Margins:
    """What an SVM f = <w, x> + b is asked to do on n examples.

    It minimises |w|^2 / 2 + sum_i cost_i slack_i, where f(x_i) >= target_i - slack_i for a
    positive example and f(x_i) <= target_i + slack_i for a negative one. The usual SVM has targets
    of +1 and -1. An infinite cost allows no slack.

    Attributes:
        positive: (n,) bool: whether each example is a positive.
        target: (n,) float32 value that f should reach on a positive, or stay under on a negative.
        cost: (n,) float32 price of a unit of slack, which is the usual C.
    """

    positive: Tensor
    target: Tensor
    cost: Tensor

    def limits(self) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest weight that the dual may give each example."""
        low = torch.where(self.positive, 0.0, -self.cost)
        high = torch.where(self.positive, self.cost, 0.0)
        return low, high

    def loss(self, scores: Tensor) -> Tensor:
        """Return sum_i cost_i slack_i, for the (n,) values of f."""
        slack = torch.where(self.positive, self.target - scores, scores - self.target)
        return (self.cost * slack)[slack > 0].sum()


def solve_dual(
    gram: Tensor, margins: Margins, *, start: Tensor | None = None, tolerance: float = 1e-3
) -> tuple[Tensor, float]:
    """Return the (n,) weights beta and the bias b of f(x) = sum_i beta_i k(x_i, x) + b.

    Args:
        gram: (n, n) float32 kernel matrix.
        margins: What f is asked to do.
        start: Weights of a similar problem, to go on from.
        tolerance: How far f may be from a margin that it should lie on.
    """
    low, high = margins.limits()
    beta = torch.zeros_like(low, dtype=torch.float64)
    if start is not None:  # scale the heavier side down, so that the weights sum to zero
        beta = start.double().clamp(low, high)
        up = beta.clamp(min=0).sum()
        down = -beta.clamp(max=0).sum()
        beta *= torch.where(beta > 0, down / up, up / down).nan_to_num(0).clamp(max=1)
    return smo(gram, margins.target, low, high, beta, tolerance)


def solve_dual_in_parts(
    gram_of: Callable[[Tensor], Tensor],
    times_gram: Callable[[Tensor], Tensor],
    margins: Margins,
    size: int,
    *,
    tolerance: float = 1e-3,
) -> tuple[Tensor, float]:
    """Do as `solve_dual` does, by decomposition, for a kernel matrix that is too large to hold.

    Each round solves for a working set of examples, and holds the other weights fixed. The set has
    the examples that lie on their margins, and those that are furthest from optimal.

    Args:
        gram_of: Takes ascending row numbers, and returns the kernel matrix of those examples.
        times_gram: Takes (n,) weights, and returns their product with the whole kernel matrix.
        margins, tolerance: As in `solve_dual`.
        size: The most rows that `gram_of` is asked for. It must not exceed n.
    """
    low, high = margins.limits()
    beta = torch.zeros_like(low)
    bias = 0.0
    for _ in range(_MAX_ROUNDS):
        slope = margins.target - times_gram(beta)
        rising = torch.where(beta < high, slope, -torch.inf)
        falling = torch.where(beta > low, -slope, -torch.inf)
        if beta.any() and rising.max() + falling.max() <= 2 * tolerance:
            break
        priority = torch.maximum(rising - bias, falling + bias)
        priority[(low < beta) & (beta < high)] += 1
        # Weights move in opposite pairs, so the set needs the best examples of both kinds.
        for side in (rising, falling):
            priority[side.topk(size // 4).indices] = torch.inf
        rows = priority.topk(size).indices.sort().values
        gram = gram_of(rows)
        before = beta[rows]
        targets = slope[rows] + gram @ before
        beta[rows], bias = smo(gram, targets, low[rows], high[rows], before, tolerance)
        if torch.equal(beta[rows], before):
            break
    return beta, bias
