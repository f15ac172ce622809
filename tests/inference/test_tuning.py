"""Fitting hyperparameters by evidence."""

import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.inference.tuning import compute_evidence_gradient
from widthwise.kernels.surrogate import KernelSurrogate

X, Y = draw_normal(30, 3), draw_normal(30, 2, seed=1)


def draw_prior_data(net, points, outputs, noise):
    x = draw_normal(points, 3)
    root = np.linalg.cholesky(ww.kernel(net, x) + noise * np.eye(points))
    return x, root @ draw_normal(points, outputs, seed=1)


@pytest.mark.parametrize(
    ("net", "shape"),
    [
        (ww.mlp(2), (3,)),
        (ww.neural_ode(bias_var=0.1), (3,)),
        (ww.Sequential(ww.Conv((2,), bias_var=0.1), ww.Erf(), ww.Flatten(), ww.Dense()), (3, 1)),
    ],
    ids=["mlp", "ode", "conv"],
)
@pytest.mark.optimised(False)
def test_the_gradient_matches_finite_differences(net, shape):
    points = 140 if net.traits.cost < 10 else 30
    x, y = draw_normal(points, *shape), draw_normal(points, 2, seed=1)
    leaves, tree = jax.tree.flatten(net)
    values = np.array([*leaves, 0.3])
    direction = values * draw_normal(len(values), seed=2)

    def compute_log_density(step):
        *shifted, noise = (values + step * direction).tolist()
        k = ww.kernel(jax.tree.unflatten(tree, shifted), x)
        k += (noise + 0.01 * k.diagonal().mean()) * np.eye(points)
        return multivariate_normal(cov=k).logpdf(y.T).sum()

    result = compute_evidence_gradient(net, x, y, 0.3, relative_jitter=0.01)
    assert result.value == pytest.approx(compute_log_density(0), rel=1e-9)
    derivative = np.append(result.leaf_gradients, result.noise_gradient) @ direction
    assert derivative == pytest.approx(
        (compute_log_density(1e-4) - compute_log_density(-1e-4)) / 2e-4, rel=1e-5
    )


@pytest.mark.parametrize("bias_var", [0.0, 0.1])
@pytest.mark.optimised(False)
def test_an_interpolated_gradient_matches_finite_differences(bias_var):
    net, x = ww.neural_ode(bias_var=bias_var), draw_normal(90, 60)
    x, y = (
        x[[0, *range(89)]] * np.linspace(1, 1.1, 90)[[1, *range(1, 90)], None],
        draw_normal(90, 2),
    )
    surrogate, (leaves, tree) = KernelSurrogate(x), jax.tree.flatten(net)
    series, direction = surrogate.fit(net), leaves * draw_normal(len(leaves), seed=2)
    np.testing.assert_allclose(surrogate.evaluate(series), ww.kernel(net, x), rtol=1e-8)

    def compute_log_evidence(step):
        shifted = jax.tree.unflatten(tree, (leaves + step * direction).tolist())
        return ww.posterior(shifted, x, y, noise=0.3).log_evidence

    result = compute_evidence_gradient(net, x, y, 0.3, 0, surrogate)
    # Only the surrogate skips the variances that are 0.
    assert np.array_equal(result.leaf_gradients != 0, np.not_equal(leaves, 0))
    assert result.value == pytest.approx(compute_log_evidence(0), rel=1e-9)
    expected = (compute_log_evidence(1e-4) - compute_log_evidence(-1e-4)) / 2e-4
    assert result.leaf_gradients @ direction == pytest.approx(expected, rel=1e-4)


def test_a_zero_input_is_not_interpolated():
    x = draw_normal(90, 5) * np.arange(90)[:, None]
    assert KernelSurrogate(x).fit(ww.neural_ode()) is None


def test_the_identifiable_variances_of_a_relu_network_are_recovered():
    true = ww.mlp(weight_var=0.7, bias_var=0.5, readout_var=6.0)
    x, y = draw_prior_data(true, 300, 400, 0.02)
    tuned = ww.tune(ww.mlp(), x, y)
    assert tuned.converged
    assert tuned.log_evidence >= ww.posterior(true, x, y, noise=0.02).log_evidence
    evidence = ww.posterior(tuned.net, x, y, noise=tuned.noise).log_evidence
    assert tuned.log_evidence == pytest.approx(evidence)
    # ReLU is homogeneous, so only products with the readout's variance are identifiable.
    first, readout = tuned.net.layers[0], tuned.net.readout.weight_var
    assert first.weight_var * readout == pytest.approx(0.7 * 6, rel=0.1)
    assert first.bias_var * readout == pytest.approx(0.5 * 6, rel=0.2)
    assert tuned.noise == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize("noise", [0.01, 30.0])
def test_starting_on_a_subset_loses_no_evidence(noise, monkeypatch):
    true = ww.mlp(weight_var=0.7, bias_var=0.5, readout_var=1.0)
    x, y = draw_prior_data(true, 800, 1, noise)
    evidence = ww.tune(ww.mlp(), x, y).log_evidence
    assert evidence >= ww.posterior(true, x, y, noise=noise).log_evidence
    monkeypatch.setattr("widthwise.inference.tuning._MIN_ROWS_FOR_SUBSET", 10**6)
    assert evidence >= ww.tune(ww.mlp(), x, y).log_evidence - 0.2


def test_the_time_of_an_ode_is_recovered():
    true = ww.neural_ode(time=2.0)
    x, y = draw_prior_data(true, 16, 1500, 0.05)
    tuned = ww.tune(ww.neural_ode(time=0.7), x, y, fixed=["weight_var"])
    assert tuned.log_evidence >= ww.posterior(true, x, y, noise=0.05).log_evidence
    assert tuned.net.layers[1].time == pytest.approx(2.0, rel=0.15)
    assert tuned.net.layers[0].weight_var == 1 and tuned.net.layers[0].bias_var == 0


def test_fixed_hyperparameters_are_kept():
    tuned = ww.tune(ww.mlp(), X, Y, noise=0.25, fixed=["bias_var", "readout_var"])
    first, readout = tuned.net.layers[0], tuned.net.readout
    assert (tuned.noise, first.bias_var) == (0.25, 0.1)
    assert (readout.weight_var, readout.bias_var) == (2, 0.1)
    assert first.weight_var != 2


def test_exact_targets_with_repeated_rows_stay_solvable():
    x = np.vstack([X, X])
    tuned = ww.tune(ww.mlp(), x, x[:, 0])
    mean = ww.posterior(tuned.net, x, x[:, 0], noise=tuned.noise).mean(X)
    np.testing.assert_allclose(mean, X[:, 0], atol=1e-3)


def test_a_search_that_times_out_is_not_converged():
    tuned = ww.tune(ww.mlp(), X, Y, max_seconds=1e-6, max_points=20)
    assert (tuned.converged, tuned.points) == (False, 20)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X, Y, {"fixed": ["depth"]}, "weight_var"),
        (X, 0 * Y, {}, "all zero"),
        (np.zeros((30, 3)), Y, {"noise": 0}, "singular"),
        (X, Y[:5], {}, "30 rows"),
    ],
)
def test_invalid_arguments_are_rejected(x, y, options, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        ww.tune(ww.mlp(), x, y, **options)
