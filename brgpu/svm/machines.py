"""The SVMs of Branch&Rank sections 4.4 and 4.5. They differ only in their kernel.

Each is a pair of functions: `fit` returns tensors, and `score` takes them back. Kernel matrices are
scaled to a mean diagonal of 1, so that one C suits them all.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.kernels.chi2 import PackedHistograms, chi2_distance, chi2_pack, chi2_score
from brgpu.kernels.inner import inner, symmetric
from brgpu.svm.dual import Margins, solve_dual
from brgpu.svm.spectrum import strongest_eigenvectors

State = dict[str, Tensor]

_TINY = 1e-12  # guards all-zero features
_TOLERANCE = 0.01  # a hundredth of the widest margin


def _solve(gram: Tensor, margins: Margins, start: Tensor | None) -> tuple[Tensor, State]:
    """Return weights for the unscaled kernel, and the entries that every state has.

    `gram` is scaled in place.
    """
    scale = 1 / gram.diagonal().mean().clamp(min=_TINY)
    dual, bias = solve_dual(gram.mul_(scale), margins, start=start, tolerance=_TOLERANCE)
    return dual * scale, {"dual": dual, "bias": gram.new_tensor(bias)}


def _local_coordinates(projections: Tensor) -> Tensor:
    """Return gamma(x) of eq. 10, from the (n, planes) projections of x on the anchor planes."""
    return projections / projections.abs().sum(1, keepdim=True).clamp(min=_TINY)


@dataclass(frozen=True)
class AnchorPlanes:
    """A locally linear SVM, with k(x, z) = <x, z> <gamma(x), gamma(z)>. One plane is linear.

    f(x) = sum_d gamma_d(x) <w_d, x> is one matrix product; x (x) gamma(x) is never formed.

    Attributes:
        planes: The number of anchor planes, onto which gamma(x) projects x.
    """

    planes: int = 20

    def fit(self, x: Tensor, margins: Margins, start: Tensor | None = None) -> State:
        """Train on (n, F) features, going on from the (n,) dual weights `start` if given."""
        x = x.float()
        gram = symmetric(inner, x)
        # The anchor planes are the dominant right singular vectors of x.
        _, eigenvectors = strongest_eigenvectors(gram, self.planes)
        planes = F.normalize(eigenvectors.T @ x, dim=1)
        gamma = _local_coordinates(x @ planes.T)
        weights, state = _solve(gram.mul_(gamma @ gamma.T), margins, start)
        linear = (gamma * weights[:, None]).T @ x  # the w_d
        return state | {"planes": torch.cat([planes, linear])}

    def score(self, state: State, x: Tensor) -> Tensor:
        """Return the (N,) scores of (N, F) float32 features."""
        projections, linear = (x @ state["planes"].T).chunk(2, 1)
        return (_local_coordinates(projections) * linear).sum(1) + state["bias"]


def _squared_distance(x: Tensor, z: Tensor) -> Tensor:
    x = x.float()
    z = z.float()
    return inner(x, z).mul_(-2).add_(x.square().sum(1, keepdim=True)).add_(z.square().sum(1))


@dataclass(frozen=True)
class RadialBasis:
    """An SVM with the kernel k(x, z) = exp(-gamma d(x, z)).

    Attributes:
        chi2: Whether d is the chi-squared distance, or else the squared Euclidean one.
        sharpness: gamma times the median distance between training examples.
    """

    chi2: bool
    sharpness: float = 1.0

    def fit(self, x: Tensor, margins: Margins, start: Tensor | None = None) -> State:
        """Train on (n, F) features. The support vectors are kept in the type of `x`."""
        distances = symmetric(chi2_distance if self.chi2 else _squared_distance, x.float())
        distances.clamp_(min=0)
        stride = max(1, len(x) // 256)
        gamma = self.sharpness / distances[::stride, ::stride].median().clamp(min=1e-6)
        weights, state = _solve(distances.mul_(-gamma).exp_(), margins, start)
        used = weights != 0
        state |= {"gamma": gamma, "weights": weights[used]}
        if self.chi2:
            packed = chi2_pack(x[used])
            return state | {"tiles": packed.tiles, "sums": packed.sums}
        return state | {"support": x[used]}

    def score(self, state: State, x: Tensor) -> Tensor:
        """Return the (N,) scores of (N, F) float32 features."""
        if self.chi2:
            packed = PackedHistograms(state["tiles"], state["sums"])
            return chi2_score(x, packed, state["weights"], float(state["gamma"])) + state["bias"]
        kernel = _squared_distance(x, state["support"]).mul_(-state["gamma"]).exp_()
        return kernel @ state["weights"] + state["bias"]
