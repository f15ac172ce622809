"""Predictions at a finite width, and the choice of their method."""

from dataclasses import replace

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import (
    assert_matches_case,
    assert_within_errors,
    draw_normal,
    estimate_by_importance_sampling,
    parametrize_reference,
)
from tests.inference import coupled_coefficients

X, Y, X_TEST = draw_normal(6, 4), 2 * draw_normal(6, seed=1), draw_normal(3, 4, seed=2)


@parametrize_reference("finite-posteriors", lambda case: "depth2" in case["name"])
def test_narrow_networks_are_sampled(case):
    post = ww.posterior(ww.from_description(case["layers"]), case["x"], case["y"], noise=0.2)
    prediction = post.predict(case["x_test"], width=case["width"])
    assert prediction.method == "sampler"
    assert_matches_case(prediction, case)


def test_wide_networks_use_first_order_within_the_tolerance():
    post = ww.posterior(ww.mlp(), X, Y, noise=0.2)
    prediction, limit = post.predict(X_TEST, width=256), post.predict(X_TEST)
    truth = ww.sample(post.net, X, Y, X_TEST, width=256, noise=0.2, rtol=0.002)
    assert prediction.method == "first order"
    assert np.linalg.norm(prediction.mean - truth.mean) < 0.4 * np.linalg.norm(
        limit.mean - truth.mean
    )
    assert np.all(np.abs(prediction.mean - truth.mean) < 0.01 * np.sqrt(truth.variance))
    below = post.correction(X_TEST).min_width - 1
    assert post.predict(X_TEST, width=below, rtol=0.5).method == "sampler"


@pytest.mark.optimised(False)
def test_an_unresolved_correction_does_not_change_the_mean(monkeypatch):
    post = ww.posterior(ww.mlp(), X, Y, noise=0.2)
    exact = post.correction(X_TEST)
    term = replace(exact.by_layer[0], mean_error=np.abs(exact.mean))
    noisy = replace(exact, by_layer=(term,), mean_error=term.mean_error)
    monkeypatch.setattr(post._expansion, "compute_correction", lambda *_, **__: noisy)
    prediction = post.predict(X_TEST, width=100_000)
    assert exact.resolved and not noisy.resolved and "not resolved" in repr(noisy)
    np.testing.assert_array_equal(prediction.mean, exact.limit.mean)
    assert np.all(prediction.mean_error >= np.abs(exact.mean) / 100_000)


@pytest.mark.optimised(False)
def test_a_sampler_that_cannot_converge_is_an_error():
    post = ww.posterior(ww.mlp(), draw_normal(40, 4), draw_normal(40), noise=1e-5)
    with pytest.raises(ww.WidthwiseError, match=r"did not converge.*max_seconds"):
        post.predict(X_TEST, width=4, max_seconds=1)


@parametrize_reference("corrections", lambda case: case["layers"][0]["layer"] != "Dense")
def test_coefficients_of_convolutions_match_the_reference(case):
    post = ww.posterior(ww.from_description(case["layers"]), case["x"], case["y"], noise=0.2)
    correction = post.correction(case["x_test"], rtol=0.06)
    for name in ("mean", "variance"):
        value, error = getattr(correction, name), getattr(correction, f"{name}_error")
        assert np.sqrt(np.mean(error**2) / np.mean(value**2)) <= 0.06
        assert_within_errors(
            value, error, case[f"{name}_coefficient"], case[f"{name}_coefficient_error"]
        )


@pytest.mark.parametrize("name", coupled_coefficients.CASES)
def test_coupled_coefficients_match_the_extrapolated_finite_posterior(name):
    case = coupled_coefficients.CASES[name]
    post = ww.posterior(case.net, coupled_coefficients.X, coupled_coefficients.Y, noise=0.3)
    correction = post.correction(coupled_coefficients.X_TEST, rtol=0.08)
    for moment in ("mean", "variance"):
        value, error = getattr(correction, moment)[0], getattr(correction, f"{moment}_error")[0]
        expected = getattr(case, moment)
        assert max(error, expected.error) < 0.15 * abs(value)
        assert_within_errors(value, error, *expected, sigmas=3)
    with pytest.raises(ww.WidthwiseError, match="equal widths"):
        correction.at([8, 16])


def test_the_errors_of_first_order_include_the_truncation():
    scores = []
    for seed in range(4):
        x, x_test = draw_normal(2, 6, 2, seed=seed)
        y = np.abs(x[:, 0]) - x[:, 1] if seed % 2 else np.sin(x[:, 0])
        post = ww.posterior(ww.mlp(), x, y, noise=0.05)
        width = max(4 * post.correction(x_test).min_width, 12)
        first = post.predict(x_test, width=width, rtol=0.5)
        truth = estimate_by_importance_sampling(post.net, x, y, x_test, width=width, noise=0.05)
        assert first.method == "first order"
        for name in ("mean", "variance"):
            error = np.hypot(getattr(first, f"{name}_error"), getattr(truth, f"{name}_error"))
            scores.append((getattr(first, name) - getattr(truth, name)) / error)
    assert np.abs(scores).max() < 4 and 0.4 < np.sqrt(np.mean(np.square(scores))) < 1.6
