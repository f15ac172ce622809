"""The Monte Carlo estimates for layers with positions."""

import jax.numpy as jnp
import numpy as np
import pytest

import widthwise as ww
from tests.corrections.helpers import assert_moments_agree
from tests.corrections.test_polynomial_control import ShiftedSquare
from tests.helpers import assert_matches_extrapolation, draw_normal, estimate_by_importance_sampling
from widthwise.core.results import Moments, compute_rms
from widthwise.corrections import channels, expansion, layerwise
from widthwise.corrections.whole_networks import WholeNetworkRoute

DENSE, RELU = ww.Dense(weight_var=1.5, bias_var=0.2), ww.ReLU()
CONV = ww.Conv((2,), weight_var=2.0, bias_var=0.1)
LOCAL = ww.LocallyConnected((2,), weight_var=2.0, bias_var=0.1)
NETWORKS = {
    "flattened": ww.Sequential(CONV, RELU, CONV, RELU, ww.Flatten(), DENSE, RELU, DENSE),
    "pooled": ww.Sequential(CONV, RELU, CONV, RELU, ww.GlobalAvgPool(), DENSE),
    "local": ww.Sequential(LOCAL, RELU, LOCAL, ww.AvgPool((2,)), RELU, ww.Flatten(), DENSE),
}
X, Y = draw_normal(3, 4, 1, seed=3), np.full(3, 4.0)
X_TEST = -X[1:2] + 0.5 * draw_normal(1, 4, 1, seed=2)


def fit_posterior(name):
    return ww.posterior(NETWORKS[name], X, Y, noise=0.3)


@pytest.mark.parametrize(
    ("name", "widths"), [("flattened", (36, 54, 80, 120)), ("pooled", (24, 36, 54, 80))]
)
def test_coefficients_match_the_extrapolated_finite_posterior(name, widths):
    assert_matches_extrapolation(NETWORKS[name], X, Y, X_TEST, widths, 25_000)


@pytest.mark.parametrize("name", NETWORKS)
def test_coefficients_match_those_of_whole_networks(name, monkeypatch):
    correction = fit_posterior(name).correction(X_TEST, rtol=0.03)
    monkeypatch.setattr(expansion, "ROUTES", [WholeNetworkRoute])
    expected = fit_posterior(name).correction(X_TEST, rtol=0.07)
    assert len(correction.by_layer) == NETWORKS[name].depth and len(expected.by_layer) == 1
    assert_moments_agree(correction, expected, sigmas=3)


def test_transposed_convolutions_sum_pools_and_width_factors_match_whole_networks(monkeypatch):
    variances = {"weight_var": 2.0, "bias_var": 0.1}
    net = ww.Sequential(
        *(ww.Conv((2,), width_factor=2, **variances), RELU, ww.SumPool((2,))),
        *(ww.ConvTranspose((2,), stride=2, width_factor=3, **variances), RELU),
        *(ww.GlobalSumPool(), ww.Dense(weight_var=0.05)),
    )
    correction = ww.posterior(net, X, Y, noise=0.3).correction(X_TEST, samples=50_000)
    monkeypatch.setattr(expansion, "ROUTES", [WholeNetworkRoute])
    expected = ww.posterior(net, X, Y, noise=0.3).correction(X_TEST, samples=10_000)
    assert len(correction.by_layer) == 2 and len(expected.by_layer) == 1
    assert expected.variance_error < 0.06 * expected.variance
    assert_moments_agree(correction, expected)


def test_each_layers_term_is_divided_by_its_own_width():
    post = fit_posterior("pooled")
    correction = post.correction(X_TEST, rtol=0.03)
    options = {"noise": 0.3, "draws": 40_000}
    for widths in ([40, 160], [160, 40]):
        expected = estimate_by_importance_sampling(post.net, X, Y, X_TEST, width=widths, **options)
        shift = expected.variance - correction.limit.variance
        correct, swapped = (
            correction.at(w).variance - expected.variance for w in (widths, widths[::-1])
        )
        assert abs(correct) < 0.15 * abs(shift) and abs(correct) < abs(swapped) / 2


def test_standard_errors_match_the_scatter_over_seeds(monkeypatch):
    monkeypatch.setattr(channels, "_BATCH_COST", 0)
    post = fit_posterior("pooled")
    runs = [post.correction(X_TEST, samples=64 * 48, seed=seed) for seed in range(80)]
    for name in ("mean", "variance", "min_width"):
        scatter = np.std([getattr(run, name) for run in runs], ddof=1)
        reported = compute_rms([getattr(run, f"{name}_error") for run in runs])
        assert scatter / reported == pytest.approx(1, abs=0.25), name


@pytest.mark.optimised(False)
def test_pointwise_filters_on_one_position_match_the_unbiased_dense_estimate():
    # With one position nothing averages the channels' fluctuations, so their bias is largest.
    x, y, x_test = draw_normal(4, 1, 3), 2 * draw_normal(4, 2, seed=1), draw_normal(2, 1, 3, seed=2)
    wide = ww.Dense(weight_var=2.0, bias_var=0.1, width_factor=2)
    layers = ww.Conv((1,), weight_var=2.0, bias_var=0.1), RELU, wide, RELU, DENSE, RELU
    convolutional = ww.Sequential(*layers, ww.Flatten(), DENSE)
    dense = ww.Sequential(ww.Flatten(), ww.Dense(weight_var=2.0, bias_var=0.1), *layers[1:], DENSE)
    first, second = (
        ww.posterior(net, x, y, noise=0.2).correction(x_test, rtol=0.04)
        for net in (convolutional, dense)
    )
    for terms in zip(first.by_layer, second.by_layer, strict=True):
        assert_moments_agree(*terms)
    assert first.min_width == pytest.approx(second.min_width, rel=0.1)


def test_a_significant_difference_between_the_levels_is_added_to_the_error():
    def create_levels(bias, error):
        wide, narrow = (10 * (1 + bias / count + (bias / count) ** 2) for count in (64, 16))
        first = Moments(*np.zeros((4, 1, 1)))
        return [
            [first, Moments(*np.reshape([value, value, error, error], (4, 1, 1)))]
            for value in (4 / 3 * wide, -narrow / 3)
        ]

    wide, narrow = create_levels(bias=4, error=0.0)
    actual_bias = abs(wide[1].mean + narrow[1].mean - 10)
    assert actual_bias < channels.add_bias_bound(wide, narrow)[1].mean_error < 2 * actual_bias
    assert channels.add_bias_bound(*create_levels(bias=4, error=1.0))[1].mean_error == 1


def test_chunks_of_test_points_give_the_same_result(monkeypatch):
    x_test = np.concatenate([X_TEST, X[:1], X_TEST])
    expected = fit_posterior("pooled").correction(X_TEST, samples=1000)
    monkeypatch.setattr(layerwise.LayerwiseRoute, "max_test_count", 1)
    np.testing.assert_allclose(
        fit_posterior("pooled").correction(x_test, samples=1000).mean[::2], expected.mean[0]
    )


def test_the_required_width_uses_every_chunk_of_test_points(monkeypatch):
    x_test, post = np.concatenate([X_TEST, X]), fit_posterior("pooled")
    monkeypatch.setattr(layerwise.LayerwiseRoute, "max_test_count", 1)
    correction = post.correction(x_test, rtol=0.05)
    expected = compute_rms(correction.mean / np.sqrt(correction.limit.variance))
    coefficient = post.estimate_required_width(x_test, tolerance=1e-4).coefficient
    assert coefficient.value == pytest.approx(expected, rel=0.2)


def test_a_rule_without_finite_derivatives_uses_whole_networks():
    class ArcCosine(ww.Pointwise):
        def function(self, x):
            return jnp.maximum(x, 0)

        def product(self, a, c, b):
            angle = jnp.arccos(jnp.clip(c / jnp.sqrt(a * b), -1, 1))
            return jnp.sqrt(a * b) * (jnp.sin(angle) + (np.pi - angle) * jnp.cos(angle)) / 2 / np.pi

    supports_network = layerwise.LayerwiseRoute.supports_network
    assert supports_network(ww.cnn(1, ArcCosine())) and supports_network(ww.cnn(2, ShiftedSquare()))
    assert not supports_network(ww.cnn(2, ArcCosine()))


def test_large_pooled_images_use_whole_networks():
    route = layerwise.LayerwiseRoute
    assert route.supports_inputs(ww.paper_cnn(), np.broadcast_to(0.0, (50, 32, 32, 3)))
    assert not route.supports_inputs(ww.myrtle(5), np.broadcast_to(0.0, (50, 32, 32, 3)))


@pytest.mark.optimised(False)
def test_weight_sharing_changes_the_correction_but_not_the_limit():
    x, y = draw_normal(11, 4, 4, 2), 2 * draw_normal(10, seed=1)
    shared, local = (
        ww.posterior(ww.cnn(2, local=local), x[:10], y, noise=0.1).correction(x[10:], samples=2000)
        for local in (False, True)
    )
    np.testing.assert_allclose(shared.limit.variance, local.limit.variance)
    with pytest.raises(AssertionError):
        assert_moments_agree(shared, local)
