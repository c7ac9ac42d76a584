"""The SVMs of Branch&Rank sections 4.4 and 4.5. They differ only in their kernel.

Each is a pair of functions: `fit` returns tensors, and `score` takes them back. Kernel matrices are
scaled to a mean diagonal of 1, so that one C suits them all.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from brgpu.kernels.chi2 import chi2_distance, chi2_pack, chi2_score
from brgpu.kernels.inner import inner, symmetric
from brgpu.svm.dual import Margins, solve_dual
from brgpu.svm.spectrum import strongest_eigenvectors

State = dict[str, Tensor]

_TINY = 1e-12  # guards all-zero features
_TOLERANCE = 0.01  # a hundredth of the widest margin


def _solve(gram: Tensor, margins: Margins, start: Tensor | None) -> tuple[Tensor, State]:
    """Weights for the unscaled kernel, and the entries that every state has."""
    scale = 1 / gram.diagonal().mean().clamp(min=_TINY)
    dual, bias = solve_dual(gram.mul_(scale), margins, start=start, tolerance=_TOLERANCE)
    return dual * scale, {"dual": dual, "bias": gram.new_tensor(bias)}


def _code(projections: Tensor) -> Tensor:
    return projections / projections.abs().sum(1, keepdim=True).clamp(min=_TINY)  # eq. 10


@dataclass(frozen=True)
class AnchorPlanes:
    """A locally linear SVM, with k(x, z) = <x, z> <gamma(x), gamma(z)>. One plane is linear.

    f(x) = sum_d gamma_d(x) <w_d, x> is one matrix product; x (x) gamma(x) is never formed.
    """

    planes: int = 20

    def fit(self, x: Tensor, margins: Margins, start: Tensor | None = None) -> State:
        """Train on (n, F) features."""
        x = x.float()
        gram = symmetric(inner, x)
        # The anchor planes are the dominant right singular vectors of x.
        planes = torch.nn.functional.normalize(
            strongest_eigenvectors(gram, self.planes)[1].T @ x, dim=1
        )
        code = _code(x @ planes.T)
        weights, state = _solve(gram.mul_(code @ code.T), margins, start)
        return state | {"planes": torch.cat([planes, (code * weights[:, None]).T @ x])}

    def score(self, state: State, x: Tensor) -> Tensor:
        """(N, F) float32 -> (N,)."""
        projections, linear = (x @ state["planes"].T).chunk(2, 1)
        return (_code(projections) * linear).sum(1) + state["bias"]


def _squared_distance(x: Tensor, z: Tensor) -> Tensor:
    x, z = x.float(), z.float()
    return inner(x, z).mul_(-2).add_(x.square().sum(1, keepdim=True)).add_(z.square().sum(1))


@dataclass(frozen=True)
class RadialBasis:
    """k(x, z) = exp(-gamma d(x, z)), for the chi-squared or the squared Euclidean distance.

    gamma is `sharpness` over the median distance between training examples.
    """

    chi2: bool
    sharpness: float = 1.0

    def fit(self, x: Tensor, margins: Margins, start: Tensor | None = None) -> State:
        """Train on (n, F) features. The support vectors are kept in the type of `x`."""
        distances = symmetric(chi2_distance if self.chi2 else _squared_distance, x.float())
        distances.clamp_(min=0)
        every = max(1, len(x) // 256)
        gamma = self.sharpness / distances[::every, ::every].median().clamp(min=1e-6)
        weights, state = _solve(distances.mul_(-gamma).exp_(), margins, start)
        used = weights != 0
        state |= {"gamma": gamma, "weights": weights[used]}
        if self.chi2:
            return state | dict(zip(("tiles", "sums"), chi2_pack(x[used]), strict=True))
        return state | {"support": x[used]}

    def score(self, state: State, x: Tensor) -> Tensor:
        """(N, F) float32 -> (N,)."""
        if self.chi2:
            packed = state["tiles"], state["sums"]
            return chi2_score(x, packed, state["weights"], float(state["gamma"])) + state["bias"]
        kernel = _squared_distance(x, state["support"]).mul_(-state["gamma"]).exp_()
        return kernel @ state["weights"] + state["bias"]
