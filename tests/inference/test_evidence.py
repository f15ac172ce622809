"""The log evidence at a finite width, against importance sampling from the prior."""

import numpy as np
import pytest
from scipy.special import logsumexp

import widthwise as ww
from tests.helpers import assert_within_errors, draw_normal
from widthwise.inference import evidence

X, Y = draw_normal(6, 3), draw_normal(6, 2, seed=1)


def estimate_by_importance_sampling(net, width, noise, draws):
    kernels = ww.empirical_kernel(net, X, width=width, draws=draws) + noise * np.eye(len(X))
    fits = np.sum(Y * np.linalg.solve(kernels, Y), axis=(1, 2))
    values = -(fits + 2 * np.linalg.slogdet(2 * np.pi * kernels)[1]) / 2
    value = logsumexp(values) - np.log(draws)
    return ww.Measured(value, np.exp(values - value).std() / np.sqrt(draws))


@pytest.mark.parametrize(("depth", "width"), [(1, 2), (1, 12), (2, 4)])
def test_annealing_agrees_with_importance_sampling(depth, width):
    post = ww.posterior(ww.mlp(depth), X, Y, noise=0.5)
    result = post.estimate_log_evidence(width=width)
    expected = estimate_by_importance_sampling(post.net, width, 0.5, 400_000)
    assert_within_errors(*result, *expected, sigmas=3.5)
    assert result.error <= 0.02
    assert abs(result.value - post.log_evidence) > 10 * np.hypot(result.error, expected.error)


def test_first_order_agrees_with_importance_sampling_and_scales_with_the_width(monkeypatch):
    monkeypatch.setattr(evidence, "_anneal", lambda *_: None)
    post = ww.posterior(ww.mlp(), X, Y, noise=0.5)
    expected = estimate_by_importance_sampling(post.net, 256, 0.5, 40_000)
    expected_shift = expected.value - post.log_evidence
    for factor in (1, 4000):
        result = post.estimate_log_evidence(width=256 * factor, rtol=0.004 / factor)
        shift, error = factor * (result.value - post.log_evidence), factor * result.error
        assert_within_errors(shift, error, expected_shift, expected.error, sigmas=3)
        assert error < 0.15 * abs(expected_shift)


def test_a_linear_model_has_its_exact_evidence():
    post = ww.posterior(ww.Sequential(ww.Dense()), X, Y, noise=0.5)
    assert post.estimate_log_evidence(width=3) == (post.log_evidence, 0)


def test_a_problem_beyond_both_methods_is_refused():
    post = ww.posterior(ww.mlp(), draw_normal(300, 3), draw_normal(300, 10, seed=1), noise=0.01)
    with pytest.raises(ww.WidthwiseError, match="annealing from the prior does not reach"):
        post.estimate_log_evidence(width=200)
