"""The statistics behind probabilities, against scikit-learn and brute force."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import brgpu
from brgpu.retrieval.answers.curve import Curve
from brgpu.retrieval.answers.logistic import fit_logistic
from brgpu.retrieval.answers.marks import MarkedRows
from brgpu.retrieval.answers.posterior import Posterior
from brgpu.retrieval.answers.sample import by_rank, with_the_rest


def test_logistic_regression_is_scikit_learns():
    x = 3 * torch.randn(200, 4, dtype=torch.float64)
    y = torch.bernoulli((x[:, 0] - x[:, 1]).sigmoid())
    weights = torch.rand(200, dtype=torch.float64)
    theirs = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-10).fit(x, y, weights)
    np.testing.assert_allclose(
        fit_logistic(x, y, weights, precision=2.0), theirs.coef_[0], atol=2e-3
    )


@given(st.integers(1, 5000), st.integers(1, 70), st.integers(0, 3000))
def test_a_sample_stands_for_all_rows_and_holds_the_best(count, each, more):
    scores = torch.randperm(count).float()
    rows = torch.arange(count)
    sample = by_rank(rows, scores, each)
    assert len(sample.rows.unique()) == len(sample.rows) <= each * (2 + count.bit_length())
    assert set(scores.topk(min(count, each)).indices.tolist()) <= set(sample.rows.tolist())
    whole = with_the_rest(sample, rows, torch.arange(count + more - 1, -1, -7), count + more)
    assert float(whole.weights.sum()) == pytest.approx(count + more)


def test_a_sample_keeps_the_sum_of_probabilities():
    scores = torch.randn(300_000)
    chances = (3 * scores - 9).sigmoid().double()
    sample = by_rank(torch.arange(len(scores)), scores, 64)
    assert abs(sample.weights @ chances[sample.rows] / chances.sum() - 1) < 0.002


@pytest.mark.parametrize(("slope", "offset"), [(1.0, -4.0), (3.0, 2.0), (7.0, -1.0)])
def test_a_curve_is_found_again(slope, offset):
    scores = torch.linspace(-3, 3, 500, dtype=torch.float64)
    curve = Curve.through(scores, Curve(slope, offset)(scores), torch.full_like(scores, 100))
    assert curve == pytest.approx((slope, offset), abs=0.01)
    assert curve(torch.tensor(curve.score_at(0.8))) == pytest.approx(0.8)


def test_a_curve_rises_even_against_its_sample():
    scores = torch.linspace(-1, 1, 50, dtype=torch.float64)
    assert Curve.through(scores, (-5 * scores).sigmoid(), torch.ones_like(scores)).slope > 0


def test_the_posterior_is_that_of_sampled_errors(tmp_path, device):
    snapshot = brgpu.Index.from_vectors(torch.randn(60, 3), tmp_path, device=device).snapshot()
    rows = torch.arange(60)
    first = torch.randn(60, dtype=torch.float64)
    right = torch.bernoulli((first[:40] + 1).sigmoid()).bool()
    posterior = Posterior(
        snapshot, MarkedRows(rows[:40], right, torch.ones(40).double()), first[:40]
    )

    features = posterior.features(rows, first)
    logits = first + torch.randn(200_000, 6, dtype=torch.float64) @ features.cpu().double().T
    signed = torch.where(right, logits[:, :40], -logits[:, :40])
    weights = torch.nn.functional.logsigmoid(signed).sum(1).softmax(0)
    others = logits[:, 40:]
    mean = posterior.logits(rows[40:], first[40:])
    torch.testing.assert_close(mean, weights @ others, atol=0.2, rtol=0.1)
    covariance = others.T.cov(aweights=weights)
    torch.testing.assert_close(
        posterior.covariance(features[40:]), covariance, atol=0.05, rtol=0.15
    )
