"""HMC on all hidden weights: its gradient, smoothed kinks, and steps without a Metropolis test."""

from functools import cache

import jax
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from tests.mcmc.helpers import assert_converged_to
from widthwise.core.precision import use_precision
from widthwise.core.results import compute_rms
from widthwise.layers.activations import smooth_kinks
from widthwise.mcmc import hmc, sampler
from widthwise.mcmc.readout import ReadoutPosterior

# Many outputs, so that a root mean square over them is accurate.
DATA = draw_normal(40, 8), draw_normal(40, 10, seed=1), draw_normal(40, 8, seed=2)


def sample_many_outputs(**options):
    return ww.sample(ww.mlp(), *DATA, width=24, noise=0.5, **options)


@cache
def sample_exactly():
    return sample_many_outputs(rtol=0.01)


def sample_unadjusted(monkeypatch, tolerance, **options):
    """Sample without a Metropolis test, at this energy error."""
    create_settings = sampler.Sampler.create_settings
    changes = {"is_adjusted": False, "energy_tolerance": tolerance}
    monkeypatch.setattr(
        sampler.Sampler, "create_settings", lambda *a: create_settings(*a)._replace(**changes)
    )
    return sample_many_outputs(**options)


def test_small_unadjusted_steps_agree_with_adjusted_ones(monkeypatch):
    expected = sample_exactly()
    assert expected.diagnostics.step_bias is None
    run = sample_unadjusted(monkeypatch, 0.5, rtol=0.02)
    assert run.acceptance is None and run.diagnostics.step_bias < 0.02
    assert_converged_to(run, expected)


def test_the_bias_of_large_unadjusted_steps_is_measured_and_counted_in_the_errors(monkeypatch):
    expected = sample_exactly()
    run = sample_unadjusted(monkeypatch, 30.0, steps=4096)
    bias = compute_rms((run.mean - expected.mean) / np.sqrt(expected.variance))
    assert bias > 0.01
    assert run.diagnostics.step_bias == pytest.approx(bias, rel=0.5)
    for name in ("mean", "variance"):
        errors = np.hypot(*(getattr(each, f"{name}_error") for each in (run, expected)))
        assert 0.5 < compute_rms((getattr(run, name) - getattr(expected, name)) / errors) < 1.5


def test_a_bias_above_rtol_reduces_the_step_size(monkeypatch):
    expected = sample_exactly()
    coarse = sample_unadjusted(monkeypatch, 30.0, steps=64)
    run = sample_many_outputs(rtol=0.015)
    assert run.step_size < 0.6 * coarse.step_size
    assert_converged_to(run, expected)


@pytest.mark.optimised(False)
@pytest.mark.parametrize("feature_count", [3, 8])
def test_the_evidence_gradient_matches_automatic_differentiation(feature_count):
    psi, y = draw_normal(5, feature_count), draw_normal(5, 2, seed=1)

    def compute_evidence(psi, noise):
        kernel = psi @ psi.T + noise * np.eye(5)
        return jax.scipy.stats.multivariate_normal.logpdf(y.T, np.zeros(5), kernel).sum()

    @jax.jit
    def evaluate(psi, y, noise):
        readout, other = ReadoutPosterior(psi, y, noise), ReadoutPosterior(psi, y, 2 * noise)
        change = other.compute_log_likelihood(0.1) - readout.compute_log_likelihood(0.1)
        expected_change = compute_evidence(psi, 2 * noise) - compute_evidence(psi, noise)
        expected_gradient = jax.grad(compute_evidence, (0, 1))(psi, noise)
        return (change, readout.compute_evidence_gradient()), (expected_change, expected_gradient)

    with use_precision():
        jax.tree.map(np.testing.assert_allclose, *jax.device_get(evaluate(psi, y, 0.3)))


@pytest.mark.optimised(False)
@pytest.mark.parametrize("activation", [ww.ReLU(), ww.LeakyReLU(0.3), ww.Abs()], ids=repr)
def test_smoothing_makes_a_kink_differentiable_and_changes_nothing_else(activation):
    z = np.linspace(-3, 3, 6001)
    radius, smoothed = 0.2 * np.sqrt(np.mean(z**2)), smooth_kinks(activation, 0.2)

    @jax.jit
    def evaluate(z):
        values, slopes = jax.jvp(lambda u: smoothed.forward((), u), (z,), (z * 0 + 1,))
        return values, slopes, activation.function(z)

    with use_precision():
        values, slopes, exact = jax.device_get(evaluate(z))
    assert np.array_equal(values - exact > 1e-12, np.abs(z) < radius)
    np.testing.assert_allclose(slopes, np.gradient(values, z), atol=1e-3)


def test_smoothed_kinks_allow_larger_step_sizes(monkeypatch):
    x, y = draw_normal(30, 8), draw_normal(30, seed=1)
    options = {"width": 32, "noise": 0.05, "steps": 1}
    smoothed = ww.sample(ww.mlp(2), x, y, x[:1], **options)
    monkeypatch.setattr(hmc, "_KINK_SMOOTHING", 1e-6)
    # Another number of test points compiles the kernel again, with the new constant.
    sharp = ww.sample(ww.mlp(2), x, y, x[:2], **options)
    assert smoothed.step_size > 1.4 * sharp.step_size
