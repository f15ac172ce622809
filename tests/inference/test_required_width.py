"""The width from which a network is within a tolerance of its GP."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure

import widthwise as ww
from tests.helpers import draw_normal, estimate_by_importance_sampling
from widthwise.corrections import monte_carlo_route
from widthwise.corrections.layerwise import LayerwiseRoute
from widthwise.inference import required_width
from widthwise.mcmc import api
from widthwise.report.plots import plot_required_width

X, Y, X_TEST = draw_normal(6, 4), 2 * draw_normal(6, seed=1), draw_normal(3, 4, seed=2)
NOISE = 0.2


@pytest.fixture(scope="module")
def post():
    return ww.posterior(ww.mlp(), X, Y, noise=NOISE)


@pytest.fixture
def without_sampler(monkeypatch):
    monkeypatch.setattr(api, "estimate_sampling_seconds", lambda *data, **options: 1e6)


@pytest.fixture
def with_sampler(monkeypatch):
    monkeypatch.setattr(api, "estimate_sampling_seconds", lambda *data, **options: 100)


def measure_distance(post, width):
    """Return the distance at `width` by importance sampling, an independent method."""
    limit = post.predict(X_TEST)
    truth = estimate_by_importance_sampling(post.net, X, Y, X_TEST, width=width, noise=NOISE)
    squares = (truth.mean - limit.mean) ** 2 - truth.mean_error**2
    return np.sqrt(np.mean(squares / limit.variance))


def test_the_distance_at_a_first_order_width_is_the_tolerance(post):
    result = post.estimate_required_width(X_TEST, tolerance=0.03)
    assert result.method == "first order" and not result.measurements
    lower, upper = result.interval
    assert measure_distance(post, result.width) == pytest.approx(0.03, rel=0.2)
    assert measure_distance(post, lower) > 0.03 > measure_distance(post, upper)
    assert upper < 2.5 * lower


def test_the_sampler_measures_where_first_order_does_not_hold(post, with_sampler):
    result = post.estimate_required_width(X_TEST, tolerance=0.2, max_seconds=1000)
    assert result.method == "sampler" and result.width < result.first_order_width
    lower, upper = result.interval
    # The interval is of the first integer at which the distance is within the tolerance.
    assert measure_distance(post, lower - 1) > 0.2 > measure_distance(post, upper)
    assert upper <= 1.6 * lower
    for width, distance in result.measurements.items():
        assert distance.value == pytest.approx(measure_distance(post, width), rel=0.15)


def test_without_the_sampler_the_interval_is_wide_and_says_so(post, without_sampler):
    result = post.estimate_required_width(X_TEST, tolerance=0.2)
    assert result.method == "extrapolation" and "interval is widened" in repr(result)
    lower, upper = result.interval
    assert upper > 3 * lower and measure_distance(post, upper) < 0.2
    assert lower == 1 or measure_distance(post, lower - 1) > 0.2


def test_an_unconverged_run_is_not_used(post, with_sampler, monkeypatch):
    diagnostics = SimpleNamespace(problems=["R-hat is 3"])
    run = SimpleNamespace(converged=False, interrupted=False, diagnostics=diagnostics)
    monkeypatch.setattr(api, "sample", lambda *data, **options: run)
    monkeypatch.setattr(api, "reraise_interrupt", lambda run: run)
    result = post.estimate_required_width(X_TEST, tolerance=0.2, max_seconds=1000)
    assert result.method == "extrapolation" and not result.measurements
    assert "did not converge, and is not used: R-hat is 3" in repr(result)


def test_a_run_that_fails_leaves_the_first_order_result(post, with_sampler, monkeypatch):
    def sample(*data, **options):
        raise ww.WidthwiseError("Sampling exceeded max_seconds.")

    monkeypatch.setattr(api, "sample", sample)
    result = post.estimate_required_width(X_TEST, tolerance=0.2, max_seconds=1000)
    assert result.method == "extrapolation" and "failed: Sampling exceeded" in repr(result)


def estimate_from_noisy_batches(monkeypatch, coefficient, error, seed):
    """Return the result if all 1,000 coefficients are `coefficient` ± `error` deviations."""
    post = ww.posterior(ww.mlp(1, "erf"), X, Y, noise=NOISE)
    x_test = draw_normal(1000, 4, seed=3)
    deviations = np.sqrt(post.predict(x_test).variance)[:, None]

    def sample_batch(key):
        noise = np.random.default_rng(key).normal(0, error * 32**0.5, deviations.shape)
        return [(coefficient + noise) * deviations], [0 * deviations], 4.0

    def create_estimators(route, x_test, seed, *_):
        return [monte_carlo_route.TermEstimator(sample_batch, [seed], size=1, cost=1)]

    refine = monte_carlo_route.refine_estimates
    with monkeypatch.context() as patch:
        patch.setattr(LayerwiseRoute, "create_estimators", create_estimators)
        patch.setattr(
            monte_carlo_route,
            "refine_estimates",
            lambda terms, limits, *rest: refine(terms, replace(limits, max_samples=32), *rest),
        )
        return post.estimate_required_width(x_test, seed=seed)


def test_errors_larger_than_the_coefficients_do_not_bias_the_width(monkeypatch, without_sampler):
    # The plain root mean square of these coefficients would give a width of 1,664.
    results = [estimate_from_noisy_batches(monkeypatch, 100, 133, seed) for seed in range(20)]
    assert np.mean([result.width for result in results]) == pytest.approx(1000, rel=0.06)
    assert sum(lower <= 1000 <= upper for lower, upper in (r.interval for r in results)) >= 17
    assert all(result.interval[1] < 1500 for result in results)


def test_noise_alone_gives_an_upper_bound_and_no_width(monkeypatch, without_sampler):
    for seed in range(10):
        result = estimate_from_noisy_batches(monkeypatch, 5, 133, seed)
        assert result.width is None and result.interval[1] > 50
    assert "not resolved" in repr(result) and "noise hides the distance" in repr(result)
    plot_required_width(axes := Figure().subplots(), result)
    assert axes.get_title() == "Required width: not resolved"


def test_a_subset_of_many_test_points_widens_the_interval(post, monkeypatch):
    x_test = draw_normal(40, 4, seed=3)
    expected = post.estimate_required_width(x_test, tolerance=1e-3)
    monkeypatch.setattr(required_width, "MAX_TEST_COUNT", 20)
    result = post.estimate_required_width(x_test, tolerance=1e-3)
    assert result.interval[0] < expected.width < result.interval[1]
    assert result.width != expected.width and "20 random test points of 40" in repr(result)


def test_a_network_without_hidden_layers_needs_no_width():
    result = ww.posterior(ww.mlp(0), X, Y, noise=NOISE).estimate_required_width(X_TEST)
    assert (result.width, result.interval) == (1, (1, 1))


@pytest.mark.parametrize("name", ["tolerance", "rtol", "max_seconds", "seed"])
def test_invalid_arguments_are_rejected(post, name):
    with pytest.raises(ww.WidthwiseError, match=name):
        post.estimate_required_width(X_TEST, **{name: -1})


def test_test_points_without_variance_are_rejected():
    post = ww.posterior(ww.mlp(bias_var=0.0), X, Y, noise=NOISE)
    with pytest.raises(ww.WidthwiseError, match="no variance"):
        post.estimate_required_width(0 * X_TEST)
