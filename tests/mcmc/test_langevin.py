"""Training by Langevin dynamics, and the estimate of its step-size bias."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import (
    assert_matches_case,
    assert_within_errors,
    draw_normal,
    parametrize_reference,
    run_case,
)
from widthwise.mcmc.transition import select_traced_outputs

DATA = (draw_normal(6, 3), draw_normal(6, seed=1), draw_normal(4, 3, seed=2))
LINEAR_NET = ww.Sequential(ww.Dense(weight_var=2.0, bias_var=0.5))


@pytest.mark.parametrize("step_scale", [1, 0.5])
@parametrize_reference("finite-posteriors")
def test_posteriors_match_the_reference(case, step_scale):
    run = run_case(ww.train, case, step_scale=step_scale)
    assert run.converged
    assert np.all(run.mean_error <= 0.02 * np.sqrt(run.variance))
    assert_matches_case(run, case)


def test_a_fixed_step_size_has_the_known_equilibrium_of_eulers_scheme():
    # For a linear model the loss is quadratic, and a step dt inflates the variance of a mode
    # with curvature λ by 1 / (1 − λ dt / 2). This pins dt, the temperature and the decays.
    (x, y, x_test), dt, temperature = DATA, 0.05, 2 * 0.3
    run = ww.train(LINEAR_NET, *DATA, width=1, noise=0.3, step_size=dt, rtol=0.004)
    design, test_design = (np.column_stack([rows, np.ones(len(rows))]) for rows in (x, x_test))
    hessian = 2 * design.T @ design + temperature * np.diag([3 / 2.0] * 3 + [1 / 0.5])
    covariance = temperature * np.linalg.inv(hessian - dt / 2 * hessian @ hessian)
    mean = test_design @ np.linalg.solve(hessian, 2 * design.T @ y)
    variance = np.sum(test_design @ covariance * test_design, axis=1)
    assert_within_errors(run.mean, run.mean_error, mean)
    assert_within_errors(run.variance, run.variance_error, variance)
    exact = ww.posterior(LINEAR_NET, x, y, noise=0.3).predict(x_test).variance
    assert np.all(variance - exact > 8 * run.variance_error)


def test_the_step_bias_is_significant_for_a_large_fixed_step_but_not_by_default():
    problem, options = (LINEAR_NET, *DATA), {"width": 1, "noise": 0.3}
    exact = ww.posterior(*problem[:3], noise=0.3).predict(DATA[2]).variance
    bias = ww.step_bias(*problem, step_size=0.04, rtol=0.007, **options)
    assert bias.significant
    np.testing.assert_allclose(bias.variance, bias.run.variance - exact, rtol=0.4)
    assert "within its errors" in repr(ww.step_bias(*problem, **options))
    with pytest.raises(ww.WidthwiseError, match="did not converge"):
        ww.step_bias(*problem, steps=8, **options)


def test_a_diverging_run_suggests_a_stable_step_size():
    with pytest.raises(ww.WidthwiseError, match="diverged") as caught:
        ww.train(ww.mlp(), *DATA, width=32, noise=0.1, step_size=1.0)
    suggested = float(re.search(r"Try step_size=([\d.e-]+)", str(caught.value)).group(1))
    run = ww.train(ww.mlp(), *DATA, width=32, noise=0.1, step_size=suggested, steps=4000)
    assert run.steps == 4000
    assert run.traces["loss"][:, -1].max() < 5


def test_a_short_run_is_not_converged():
    run = ww.train(ww.mlp(), *DATA, width=32, noise=0.001, steps=2000)
    assert not run.converged
    assert "NOT converged" in repr(run)


@pytest.mark.parametrize("activation", ["step", jnp.sign])
def test_activations_without_a_gradient_are_refused(activation):
    with pytest.raises(ww.WidthwiseError, match=r"needs gradients.*ww\.sample"):
        ww.train(ww.mlp(1, activation), *DATA, width=8, noise=0.1)


def test_chains_that_differ_in_one_untraced_output_are_not_converged():
    # The weights (a, a) and (a, −a) fit equally well, and differ only at the input (1, 1).
    x_test = np.tile([1.0, 0.0], (40, 1))
    index = np.setdiff1d(range(40), select_traced_outputs(40))[0]
    x_test[index] = 1
    net = ww.mlp(1, "square", bias_var=0)
    run = ww.train(net, np.eye(2), [2, 2], x_test, width=1, noise=0.03, steps=200_000, seed=2)
    assert np.ptp(run.batches[:, :, index].mean(axis=1)) > 7
    assert run.diagnostics.r_hat < 1.05
    # Four chains that never change modes are worth about four draws.
    assert 3 < run.diagnostics.effective_sample_size < 8
    assert not run.converged


def test_standard_errors_match_the_variance_over_seeds():
    options = {"width": 8, "noise": 0.5, "steps": 4096, "chains": 2}
    runs = [ww.train(ww.mlp(), *DATA, seed=seed, **options) for seed in range(40)]
    for name in ("mean", "variance"):
        observed = np.var([getattr(run, name) for run in runs], axis=0, ddof=1)
        reported = np.mean([getattr(run, f"{name}_error") ** 2 for run in runs], axis=0)
        assert np.sqrt(np.mean(observed / reported)) == pytest.approx(1, abs=0.2)


@pytest.mark.optimised(False)
def test_a_float32_run_returns_the_parameters_of_its_last_draw():
    net = ww.mlp()
    run = ww.train(net, *DATA, width=16, noise=0.5, steps=512, chains=3, dtype="float32")
    assert run.mean.dtype == np.float32
    apply = jax.jit(lambda params: net.apply(params, DATA[0]))
    losses = [np.sum((np.ravel(apply(params)) - DATA[1]) ** 2) for params in run.params]
    np.testing.assert_allclose(losses, run.traces["loss"][:, -1], rtol=1e-4)
