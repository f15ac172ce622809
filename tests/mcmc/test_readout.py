"""The integrated readout: its conditional moments, its draws and its control variate."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import assert_within_errors, draw_normal, estimate_by_importance_sampling
from tests.mcmc.helpers import DATA, assert_converged_to
from widthwise.mcmc import history

NET, Y_TEST = ww.mlp(), np.array([0.5, -1.0])


def observe(params):
    outputs = NET.apply(params, DATA[2])[:, 0]
    return {
        "outputs": outputs,
        "squared_outputs": outputs**2,
        "test_loss": jnp.mean((outputs - Y_TEST) ** 2),
        "hidden_square": jnp.mean(params[0]["weight"] ** 2),
        "readout_squares": params[2]["weight"][:, 0] ** 2,
    }


@cache
def sample_at_width(width):
    """Return a run. Width 2 factorises over the features, and width 9 over the points."""
    rtol = {2: 0.005, 9: 0.01}[width]
    return ww.sample(NET, *DATA, width=width, noise=0.3, rtol=rtol, observe=observe)


def test_fewer_units_than_points_agree_with_importance_sampling():
    assert_converged_to(
        sample_at_width(2), estimate_by_importance_sampling(NET, *DATA, width=2, noise=0.3)
    )


@pytest.mark.parametrize("width", [2, 9])
def test_drawn_readouts_follow_the_posterior(width):
    run = sample_at_width(width)
    for name, expected in [("outputs", run.mean), ("squared_outputs", run.variance + run.mean**2)]:
        assert_within_errors(run.observed[name], run.observed_error[name], expected)
    assert NET.apply(run.params[0], DATA[2]).shape == (2, 1)


def test_the_traces_hold_conditional_means_and_real_draws():
    run = sample_at_width(9)
    means, draws = (run.traces[name].reshape(-1, 2) for name in ("outputs", "draws"))
    np.testing.assert_allclose(draws.var(axis=0), run.variance, rtol=0.1)
    assert np.all(np.abs(draws.mean(axis=0) - run.mean) < 0.06 * np.sqrt(run.variance))
    assert np.all(means.var(axis=0) < 0.6 * run.variance)


def test_the_single_network_test_loss_is_that_of_the_drawn_networks():
    run = sample_at_width(9)
    expected = run.test_loss(Y_TEST).single
    assert_within_errors(run.observed["test_loss"], run.observed_error["test_loss"], expected)


def test_enormous_noise_returns_the_prior():
    run = ww.sample(NET, *DATA, width=2, noise=1e12, steps=8192, observe=observe)
    assert np.abs(run.mean).max() < 1e-10
    assert_within_errors(run.variance, run.variance_error, ww.kernel(NET, DATA[2]).diagonal())
    for name in ("hidden_square", "readout_squares"):
        assert_within_errors(run.observed[name], run.observed_error[name], 1.0)
        assert np.max(run.observed_error[name]) < 0.02


def test_the_control_variate_is_unbiased_and_reduces_the_error(monkeypatch):
    problem = NET, draw_normal(10, 4), draw_normal(10, 2, seed=1), draw_normal(6, 4, seed=2)
    options = {"width": 100, "noise": 0.2, "steps": 4096}
    controlled = ww.sample(*problem, **options)
    monkeypatch.setattr(history, "_MAX_CONTROL_COEFFICIENT", 0)
    uncontrolled = ww.sample(*problem, seed=1, **options)
    assert_converged_to(controlled, uncontrolled)
    assert np.all(controlled.mean_error < 0.7 * uncontrolled.mean_error)


def test_a_network_whose_limit_kernel_cannot_be_computed_is_still_sampled():
    net = ww.mlp(1, ww.Activation(lambda z: jnp.sin(200 * z)))
    with pytest.raises(ww.WidthwiseError, match="too fast to integrate"):
        ww.kernel(net, DATA[0])
    options = {"width": 8, "noise": 0.3}
    run = ww.sample(net, *DATA, **options, steps=256)
    assert_converged_to(run, estimate_by_importance_sampling(net, *DATA, **options))
