import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from brgpu.detection.svm.settings import SvmSettings
from brgpu.detection.training.svm.constraints import Constraints
from brgpu.svm.dual import Margins, solve_dual
from brgpu.svm.linear import Pool, split_sgd
from brgpu.svm.machines import AnchorPlanes, RadialBasis


@pytest.mark.parametrize("negative_c", [np.inf, 0.5])
@pytest.mark.parametrize("warm", [False, True])
def test_equation_9_against_a_general_solver(device, negative_c, warm):
    n, d, c = 24, 5, 3.0
    positive = torch.arange(n) < 9
    x, overlap = torch.randn(n, d) + 0.7 * positive[:, None], 0.9 * torch.rand(n)
    points, slack = x.double().numpy(), positive.numpy() | np.isfinite(negative_c)
    costs = np.where(positive, c, c * negative_c if np.isfinite(negative_c) else 0)

    def constraints(v):  # w, b and the slacks
        f, xi = points @ v[:d] + v[d], v[d + 1 :] * slack
        return np.concatenate(
            [np.where(positive, f - 1 + xi, overlap.numpy() - f + xi), v[d + 1 :]]
        )

    theirs = minimize(
        lambda v: v[:d] @ v[:d] + costs @ v[d + 1 :],
        np.zeros(d + 1 + n),
        method="SLSQP",
        constraints={"type": "ineq", "fun": constraints},
        tol=1e-10,
    )
    margins = (
        Constraints(x, positive, overlap, overlap)
        .to(device)
        .margins(SvmSettings(c=c, negative_c=negative_c))
    )
    beta, bias = solve_dual(
        (x @ x.T).to(device),
        margins,
        start=torch.randn(n).to(device) if warm else None,
        tolerance=1e-5,
    )
    np.testing.assert_allclose([*(beta.cpu() @ x), bias], theirs.x[: d + 1], atol=2e-3)


@pytest.fixture
def codes():
    positive = torch.arange(260) < 40
    x = torch.rand(260, 500) ** 3 + 0.1 * positive[:, None] * (torch.arange(500) < 100)
    return torch.nn.functional.normalize(x, dim=1), positive


def objective(x, positive, cost, weights, bias):
    return (
        weights @ weights / 2
        + cost * (1 - (2.0 * positive - 1) * (x @ weights + bias)).clamp(min=0).sum()
    )


def test_the_linear_svm_matches_libsvm_and_sgd_comes_close(codes):
    svm = pytest.importorskip("sklearn.svm")
    (x, positive), pool = codes, Pool(codes[0][40:])
    margins = Margins(positive, 2.0 * positive - 1, torch.full((260,), 2 * pool.scale**2))
    weights, bias = pool.fit(pool.standardise(x[:40]), margins)
    theirs = svm.SVC(C=2, kernel="linear", tol=1e-5).fit(x, positive)
    np.testing.assert_allclose(
        pool.standardise(x) @ weights + bias, theirs.decision_function(x), atol=5e-3
    )
    rough, best = (
        split_sgd(x, positive, torch.full((260,), 2.0)),
        torch.tensor(theirs.coef_[0]).float(),
    )
    assert torch.cosine_similarity(rough[0], best, dim=0) > 0.9
    assert objective(x, positive, 2, *rough) < 1.25 * objective(
        x, positive, 2, best, theirs.intercept_[0]
    )


def test_a_prior_that_fits_the_examples_is_kept(codes):
    (x, positive), pool = codes, Pool(codes[0][40:])
    margins = Margins(positive, 2.0 * positive - 1, torch.full((260,), 1e3))
    prior = 2 * pool.fit(pool.standardise(x[:40]), margins)[0]
    torch.testing.assert_close(pool.fit(pool.standardise(x[:40]), margins, prior)[0], prior)


@pytest.mark.parametrize(
    "machine", [AnchorPlanes(1), AnchorPlanes(6), RadialBasis(chi2=True), RadialBasis(chi2=False)]
)
def test_machines_score_as_libsvm_does_with_their_kernel(machine, device):
    svm = pytest.importorskip("sklearn.svm")
    both = torch.rand(130, 12) * torch.linspace(2, 0.3, 12)
    x, positive = both[:100], (both[:100, 0] - 1) * (both[:100, 1] - 1) > 0.1
    a, b = both.double()[:, None], x.double()[None]
    if isinstance(machine, AnchorPlanes):
        v = both.double() @ torch.linalg.svd(x.double()).Vh[: machine.planes].T
        code = v / v.abs().sum(1, keepdim=True)
        kernel = (a * b).sum(2) * (code @ code[:100].T)
        kernel /= kernel.diagonal().mean()
    else:
        distances = ((a - b) ** 2 / (a + b if machine.chi2 else 1)).sum(2)
        kernel = (-distances / distances[:100].median()).exp()
    theirs = (
        svm.SVC(C=3, kernel="precomputed")
        .fit(kernel[:100], positive)
        .decision_function(kernel[100:])
    )
    margins = Margins(
        *(v.to(device) for v in (positive, 2.0 * positive - 1, torch.full((100,), 3.0)))
    )
    np.testing.assert_allclose(
        machine.score(machine.fit(x.to(device), margins), both[100:].to(device)).cpu(),
        theirs,
        atol=0.05,
    )
