"""Draws, covariances and hidden kernels at a finite width, against importance sampling."""

from typing import NamedTuple

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import assert_within_errors, draw_normal, mark_unconverged

X, X_TEST = draw_normal(5, 2), draw_normal(3, 2, seed=1)
Y = 2 * np.abs(X[:, 0]) - X[:, 1]
WIDTH, NOISE = 3, 0.3
POST_METHODS = {
    "draw": lambda post, **options: post.draw(X_TEST, 100, **options),
    "covariance": lambda post, **options: post.predict(X_TEST, covariance=True, **options),
    "kernels": lambda post, **options: post.estimate_hidden_kernels(X_TEST, **options),
}


class Reference(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray
    third_moment: np.ndarray
    fourth_moment: np.ndarray
    hidden_kernel: np.ndarray


@pytest.fixture(scope="module")
def post():
    return ww.posterior(ww.mlp(), X, Y, noise=NOISE)


@pytest.fixture(scope="module")
def reference():
    """The posterior at `X_TEST`, from prior draws of `ww.mlp()` weighted by their evidence."""
    weights = draw_normal(300_000, 3, WIDTH, seed=2)
    units = np.maximum(np.vstack([X, X_TEST]) @ weights[:, :2] + 0.1**0.5 * weights[:, 2:], 0)
    hidden = units @ units.mT / WIDTH
    kernels = 2 * hidden + 0.1
    inverse = np.linalg.inv(kernels[:, :5, :5] + NOISE * np.eye(5))
    probabilities = np.exp((np.linalg.slogdet(inverse)[1] - inverse @ Y @ Y) / 2)
    probabilities /= probabilities.sum()
    gains = kernels[:, 5:, :5] @ inverse
    mean = probabilities @ (gains @ Y)
    shifts, covariances = gains @ Y - mean, kernels[:, 5:, 5:] - gains @ kernels[:, :5, 5:]
    variances = covariances.diagonal(axis1=1, axis2=2)
    moments = (
        covariances + shifts[:, :, None] * shifts[:, None],
        shifts**3 + 3 * shifts * variances,
        shifts**4 + 6 * shifts**2 * variances + 3 * variances**2,
        hidden[:, 5:, 5:],
    )
    return Reference(mean, *(np.tensordot(probabilities, values, 1) for values in moments))


def test_the_covariance_matches_importance_sampling(post, reference):
    prediction = post.predict(X_TEST, width=WIDTH, covariance=True)
    assert prediction.method == "sampler"
    assert np.array_equal(prediction.covariance.diagonal(), prediction.variance)
    scale = np.sqrt(np.outer(*[reference.covariance.diagonal()] * 2))
    assert np.abs((prediction.covariance - reference.covariance) / scale).max() < 0.08
    limit = post.predict(X_TEST, covariance=True).covariance
    assert np.abs((limit - reference.covariance) / scale).max() > 0.2


def test_draws_match_importance_sampling_and_are_not_gaussian(post, reference):
    count = 8000
    residuals = post.draw(X_TEST, count, width=WIDTH) - reference.mean
    products = residuals[:, :, None] * residuals[:, None]
    for values, expected in [
        (residuals, 0),
        (products, reference.covariance),
        (residuals**3, reference.third_moment),
        (residuals**4, reference.fourth_moment),
    ]:
        error = values.std(axis=0) / count**0.5
        assert_within_errors(values.mean(axis=0), error, expected, error)
    # Gaussian draws have a third moment of 0, so they would fail the comparison above.
    cube_errors = np.std(residuals**3, axis=0) / count**0.5
    assert np.max(np.abs(reference.third_moment) / cube_errors) > 6


def test_the_hidden_kernel_matches_importance_sampling(post, reference):
    hidden = post.estimate_hidden_kernels(X_TEST, width=WIDTH)
    assert (hidden.method, hidden.layer_indices) == ("sampler", (2,))
    expected = reference.hidden_kernel
    assert_within_errors(hidden.kernels[0], hidden.errors[0], expected, 0.005 * expected, sigmas=5)
    assert np.max(np.abs(hidden.limits[0] - expected) / hidden.errors[0]) > 6
    np.testing.assert_allclose(2 * hidden.limits[0] + 0.1, ww.kernel(post.net, X_TEST))


@pytest.mark.optimised(False)
def test_without_information_the_kernels_of_a_linear_cnn_are_those_of_infinite_width():
    layers = ww.Conv((3,), weight_var=2.0), ww.Residual(ww.Conv((1,))), ww.GlobalAvgPool()
    x = draw_normal(3, 4, 2)
    post = ww.posterior(ww.Sequential(*layers, ww.Dense()), x, np.zeros(3), noise=1e6)
    hidden = post.estimate_hidden_kernels(width=3, rtol=0.05)
    assert hidden.layer_indices == (1, 3) and "layers[3]" in repr(hidden)
    assert np.abs(hidden.errors).max() < 0.15 * hidden.limits.max()
    assert_within_errors(hidden.kernels, hidden.errors, hidden.limits, sigmas=5)


def test_a_very_wide_network_is_not_sampled(monkeypatch):
    monkeypatch.setattr("widthwise.mcmc.api.sample_networks", None)
    post = ww.posterior(ww.mlp(), X, np.c_[Y, -Y], noise=NOISE)
    limit = post.predict(X_TEST, covariance=True)
    prediction = post.predict(X_TEST, width=10**6, covariance=True)
    assert (prediction.method, prediction.covariance.shape) == ("first order", (3, 3, 2))
    assert np.array_equal(prediction.covariance.diagonal().T, prediction.variance)
    np.testing.assert_allclose(prediction.covariance[..., 1], limit.covariance, rtol=1e-3)
    np.testing.assert_allclose(post.draw(X_TEST, 9, width=10**6), post.draw(X_TEST, 9), atol=1e-3)
    hidden = post.estimate_hidden_kernels(width=10**6)
    assert hidden.method == "gp" and 0 < hidden.errors.max() < 1e-3
    np.testing.assert_allclose(2 * hidden.kernels[0] + 0.1, ww.kernel(post.net, X))


@pytest.mark.parametrize("name", POST_METHODS)
def test_an_unconverged_run_is_an_error(post, name, monkeypatch):
    mark_unconverged(monkeypatch)
    with pytest.raises(ww.WidthwiseError, match="did not converge"):
        POST_METHODS[name](post, width=WIDTH, rtol=0.1)


@pytest.mark.parametrize("name", POST_METHODS)
def test_invalid_requests_name_their_cause(post, name):
    for options, cause in [({"width": 0}, "width"), ({"width": 3, "rtol": 0}, "rtol")]:
        with pytest.raises(ww.WidthwiseError, match=cause):
            POST_METHODS[name](post, **options)
    with pytest.raises(ww.WidthwiseError, match="needs noise"):
        POST_METHODS[name](ww.posterior(ww.mlp(), X, Y, noise=0), width=WIDTH)
    with pytest.raises(ww.WidthwiseError, match="kernel function"):
        POST_METHODS[name](ww.posterior(lambda a, b: a @ b.T, X, Y, noise=NOISE), width=WIDTH)


def test_many_test_points_are_predicted_from_kept_networks(post, reference, monkeypatch):
    monkeypatch.setattr("widthwise.inference.finite_width._MONITORED_ROW_COUNT", 3)
    x_test = np.vstack([X_TEST, draw_normal(10_000, 2, seed=3)])
    prediction = post.predict(x_test, width=WIDTH, rtol=0.04)
    assert type(prediction) is ww.Prediction and prediction.method == "sampler"
    assert_within_errors(prediction.mean[:3], prediction.mean_error[:3], reference.mean, sigmas=5)
    assert np.median(prediction.mean_error / np.sqrt(prediction.variance)) < 0.08


@pytest.mark.parametrize("width", [WIDTH, 10**6])
def test_a_million_test_points_are_refused_before_any_sampling(post, width, monkeypatch):
    monkeypatch.setattr("widthwise.mcmc.api.sample_networks", None)
    with pytest.raises(ww.WidthwiseError, match=r"max_seconds=0.0001.*fewer test points"):
        post.predict(np.ones((10**6, 2)), width=width, max_seconds=1e-4)
