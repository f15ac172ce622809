"""Monte Carlo kernels against closed forms, and as kernel functions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import assert_within_errors
from tests.training.helpers import apply_normalized, create_mlp_problem, sample_arrays
from widthwise.core.resources import limit_resources
from widthwise.training import monte_carlo_kernel

pytestmark = pytest.mark.optimised(False)
X, X2 = sample_arrays((5, 3), (4, 3))
WIDTH = 8


def init_maxout(key):
    weights = jax.random.normal(key, (2 * 3 + 4, WIDTH))
    return weights[:6].reshape(3, -1), weights[6:].T


def apply_maxout(params, x):
    """Pool pairs of units by their maximum."""
    return (x @ params[0]).reshape(len(x), WIDTH, 2).max(-1) @ params[1] / WIDTH**0.5


def compute_maxout_kernel(x1, x2, kind):
    """Return the exact kernel, from max(u, v) = (u + v) / 2 + |u − v| / 2."""
    products = x1 @ x2.T
    norms = np.outer(*(np.linalg.norm(x, axis=1) for x in (x1, x2)))
    angles = np.arccos(np.clip(products / norms, -1, 1))
    nngp = products / 2 + (norms * np.sin(angles) + (np.pi / 2 - angles) * products) / np.pi
    return nngp if kind == "nngp" else nngp + (1 - angles / np.pi) * products


estimate_maxout = partial(ww.estimate_kernel, init_maxout, apply_maxout)


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_max_pooling_matches_its_closed_form_within_the_errors(kind):
    estimate = estimate_maxout(X, X2, kind=kind, rtol=0.04)
    assert 0.03 < estimate.relative_error <= 0.04
    assert_within_errors(estimate.value, estimate.error, compute_maxout_kernel(X, X2, kind))


def test_the_errors_match_the_scatter_between_seeds():
    estimates = [estimate_maxout(X, kind="ntk", max_draws=16, seed=seed) for seed in range(24)]
    variance = np.var([estimate.value for estimate in estimates], axis=0, ddof=1).mean()
    assert 0.6 < variance / np.mean([estimate.error**2 for estimate in estimates]) < 1.6


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_all_blocks_of_the_kernel_function_use_the_estimates_networks(kind):
    estimate = estimate_maxout(np.vstack([X, X2]), kind=kind, max_draws=3, seed=5)
    assert np.linalg.eigvalsh(estimate.value).min() > -1e-12
    with limit_resources(None, 1):
        np.testing.assert_allclose(estimate.kernel(X2, X, kind), estimate.value[5:, :5], atol=1e-12)
    np.testing.assert_allclose(estimate.kernel(X[:1], kind=kind), estimate.value[:1, :1])


def test_the_kernel_function_works_in_posterior_and_gradient_flow():
    kernel, y = ww.MonteCarloKernel(init_maxout, apply_maxout, draws=5), np.sin(X[:, 0])
    expected = kernel(X2, X) @ np.linalg.solve(kernel(X) + 0.1 * np.eye(len(X)), y)
    np.testing.assert_allclose(ww.posterior(kernel, X, y, noise=0.1).predict(X2).mean, expected)
    expected = kernel(X2, X, "ntk") @ np.linalg.solve(kernel(X, X, "ntk"), y)
    np.testing.assert_allclose(ww.gradient_flow(kernel, X, y, X2).mean, expected)


def test_a_network_of_the_library_matches_its_kernel_rule():
    net = ww.mlp(1, weight_var=1.5, bias_var=0.3)
    estimate = ww.estimate_kernel(
        partial(net.init, x=X, width=8), net.apply, X, kind="ntk", rtol=0.04
    )
    assert_within_errors(estimate.value, estimate.error, ww.kernel(net, X, kind="ntk"))


def test_each_limit_stops_the_estimate(monkeypatch, caplog):
    assert estimate_maxout(X, max_seconds=1e-9).draws == 2
    assert "from 7 networks" in repr(estimate_maxout(X, rtol=None, max_draws=7))
    monkeypatch.setattr(monte_carlo_kernel, "_DEFAULT_MAX_COST", 1e8)
    assert estimate_maxout(X).draws == 20
    assert "before rtol=0.01" in caplog.text


def init_mlp(key):
    return [array * jax.random.normal(key) for array in create_mlp_problem()[0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"init": None}, "init must be a function"),
        ({"init": ww.mlp().init}, "Bind any other arguments"),
        ({"init": lambda key: (np.ones((3, 16)), jnp.ones((8, 1)))}, "does not use its key"),
        ({"init": init_mlp, "apply": apply_normalized}, "depends on the other rows"),
        ({"kind": "both"}, "kind must be one of"),
        ({"max_draws": 1}, "at least 2"),
        ({"x": 1e200 * X}, "NaN or infinity"),
    ],
)
def test_invalid_arguments_are_explained(arguments, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        ww.estimate_kernel(**{"init": init_maxout, "apply": apply_maxout, "x": X} | arguments)
