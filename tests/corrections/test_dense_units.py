"""The Monte Carlo route for stacks of dense layers."""

import numpy as np
import pytest

import widthwise as ww
from tests.corrections.helpers import assert_moments_agree, fit_reference_case
from tests.helpers import assert_within_errors, draw_normal, parametrize_reference
from widthwise.corrections import dense_units
from widthwise.corrections.dense_units import _factorize_covariance, compute_input_products
from widthwise.corrections.layerwise import LayerwiseRoute

X_TEST = draw_normal(4, 3, seed=2)


def fit_small_problem(net):
    return ww.posterior(net, draw_normal(5, 3), 1.5 * draw_normal(5, 2, seed=1), noise=0.2)


@pytest.fixture
def two_layer_posterior(monkeypatch):
    """Return a posterior with small batches, so that many seeds are cheap."""
    monkeypatch.setattr(dense_units, "choose_batch_size", lambda *_: 1024)
    return fit_small_problem(ww.mlp(2))


@parametrize_reference("corrections", lambda case: case["layers"][0]["layer"] == "Dense")
def test_coefficients_match_the_reference(case):
    correction = fit_reference_case(case).correction(
        case["x_test"], rtol=0.02, method="monte-carlo"
    )
    for name in ("mean", "variance"):
        value, error = getattr(correction, name), getattr(correction, f"{name}_error")
        assert np.mean(error**2) <= 0.02**2 * np.mean(value**2)
        expected = case[f"{name}_coefficient"]
        assert_within_errors(value, error, expected, case[f"{name}_coefficient_error"])


def test_standard_errors_match_the_scatter_over_seeds(two_layer_posterior):
    runs = [two_layer_posterior.correction(X_TEST, rtol=0.2, seed=seed) for seed in range(60)]
    for name in ("mean", "variance"):
        scatter = np.var([getattr(run, name) for run in runs], axis=0, ddof=1)
        reported = np.mean([getattr(run, f"{name}_error") ** 2 for run in runs], axis=0)
        assert np.sqrt(np.mean(scatter / reported)) == pytest.approx(1, abs=0.15)


def test_seeds_repeat_and_test_points_do_not_affect_each_other(two_layer_posterior, monkeypatch):
    monkeypatch.setattr(LayerwiseRoute, "max_test_count", 4)
    post, x_test = two_layer_posterior, draw_normal(8, 3, seed=2)
    chunked = post.correction(x_test, samples=2**17)
    first, repeated, other = (post.correction(x_test[4:], samples=2**17, seed=s) for s in (1, 1, 2))
    assert_within_errors(chunked.mean[4:], chunked.mean_error[4:], first.mean, first.mean_error)
    assert np.array_equal(first.mean, repeated.mean)
    assert not np.array_equal(first.mean, other.mean)


def test_unequal_widths_match_the_finite_network():
    post, x_test, widths = fit_small_problem(ww.mlp(2, "erf")), X_TEST[:2], [32, 100]
    correction = post.correction(x_test, rtol=0.01)
    run = ww.sample(post.net, post.x, post.y, x_test, width=widths, noise=0.2, rtol=0.004)

    def compute_distance(prediction):
        return np.linalg.norm([prediction.mean - run.mean, prediction.variance - run.variance])

    distance = compute_distance(correction.at(widths))
    assert distance < 0.3 * compute_distance(correction.limit)
    assert distance < 0.5 * compute_distance(correction.at(widths[::-1]))
    np.testing.assert_allclose(sum(layer.mean for layer in correction.by_layer), correction.mean)


@pytest.mark.parametrize("layer", [ww.ReLU(), ww.ThresholdPower(0)], ids=["relu", "step"])
@pytest.mark.optimised(False)
def test_a_users_function_matches_its_closed_form_on_degenerate_inputs(layer):
    x = draw_normal(5, 3)
    x[1], x[2], x[3] = x[0], -x[0], 0
    x_test = np.concatenate([2 * x[:1], X_TEST[:3]])
    nets = (
        ww.mlp(2, activation, bias_var=0) for activation in (layer, lambda z: layer.function(z))
    )
    posteriors = (ww.posterior(net, x, draw_normal(5), noise=0.2) for net in nets)
    closed_form, integrated = (post.correction(x_test, rtol=0.05) for post in posteriors)
    assert_moments_agree(closed_form, integrated)
    assert np.abs(integrated.mean_error).max() < 0.1 * np.abs(closed_form.mean).max()


@pytest.mark.optimised(False)
def test_a_hidden_layer_without_an_activation_contributes():
    nets = ww.Sequential(ww.Dense(), ww.Dense()), ww.mlp(1, ww.Identity(), weight_var=1, bias_var=0)
    implicit, explicit = (fit_small_problem(net).correction(X_TEST, rtol=0.05) for net in nets)
    assert_moments_agree(implicit, explicit)
    assert np.abs(implicit.mean).max() > 10 * implicit.mean_error.max()


def test_test_points_have_the_right_law_and_mostly_independent_residuals():
    points, n = draw_normal(72, 200), 64
    products = compute_input_products(points, n)
    factor, residual_factor = _factorize_covariance(products)
    np.testing.assert_allclose(factor @ factor[:n].T, products.cross, atol=1e-5)
    np.testing.assert_allclose(np.sum(factor**2, axis=1), products.left[:, 0], atol=1e-5)
    np.testing.assert_array_equal(factor[n:, n:], residual_factor)
    assert np.linalg.matrix_rank(residual_factor) == 4
