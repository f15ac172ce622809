"""An ensemble's statistics, against each network's Gaussian process in plain NumPy."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import norm

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.inference.ensemble import Ensemble, Members

pytestmark = pytest.mark.optimised(False)
X, Y = draw_normal(6, 3), draw_normal(6, 2, seed=1)
X_TEST, Y_TEST = draw_normal(4, 3, seed=2), draw_normal(4, 2, seed=3)
COUNT = 200


def create_ensemble(width):
    """Return arbitrary networks in four chains, each with its own variances and noise."""
    generator = np.random.default_rng(width)
    net = jax.tree.map(lambda value: value * generator.uniform(0.5, 2, COUNT), ww.mlp())
    first = {"weight": draw_normal(COUNT, 3, width), "bias": draw_normal(COUNT, width, seed=1)}
    members = Members(net, (first, ()), generator.uniform(0.1, 0.5, COUNT))
    return Ensemble(members, (width,), (2,), 4)


def compute_conditionals(ensemble):
    """Return each network's posterior mean and covariance at `X_TEST`."""
    net, (first, _), noise = ensemble.members[:3]
    weight_var, bias_var, readout_var, readout_bias_var = (
        values[:, None, None] for values in jax.tree.leaves(net)
    )
    inputs = np.sqrt(weight_var / 3) * (np.vstack([X, X_TEST]) @ first["weight"])
    units = np.maximum(inputs + np.sqrt(bias_var) * first["bias"][:, None], 0)
    kernels = readout_var * units @ units.mT / units.shape[2] + readout_bias_var
    noisy = kernels[:, :6, :6] + noise[:, None, None] * np.eye(6)
    gains = kernels[:, 6:, :6] @ np.linalg.inv(noisy)
    return gains @ Y, kernels[:, 6:, 6:] - gains @ kernels[:, :6, 6:]


def compute_mixture_covariance(means, covariances):
    spreads = [np.cov(means[..., output].T, ddof=0) for output in range(2)]
    return covariances.mean(axis=0)[..., None] + np.stack(spreads, axis=-1)


@pytest.mark.parametrize(("width", "tolerance"), [(4, 1e-9), (80, 0.1)], ids=["exact", "drawn"])
def test_the_moments_and_the_density_are_those_of_the_mixture(width, tolerance):
    ensemble = create_ensemble(width).fit_readouts(X, Y, seed=0)
    means, covariances = compute_conditionals(ensemble)
    expected = compute_mixture_covariance(means, covariances)
    prediction, log_density = ensemble.predict(X_TEST, Y_TEST)
    np.testing.assert_allclose(prediction.mean, means.mean(axis=0), rtol=1e-9)
    np.testing.assert_allclose(prediction.variance, expected.diagonal().T, rtol=tolerance)
    np.testing.assert_allclose(
        ensemble.compute_covariance(X_TEST), expected, atol=tolerance * expected.max()
    )
    variances = covariances.diagonal(axis1=1, axis2=2) + ensemble.members.noise[:, None]
    terms = norm.logpdf(Y_TEST, means, np.sqrt(variances)[..., None])
    np.testing.assert_allclose(log_density, logsumexp(terms, 0) - np.log(COUNT), rtol=tolerance)


def test_draws_have_the_mixtures_mean_and_covariance():
    ensemble, count = create_ensemble(4), 40_001
    means, covariances = compute_conditionals(ensemble)
    expected = compute_mixture_covariance(means, covariances)
    draws = ensemble.draw_functions(X, Y, X_TEST, count, seed=0)
    assert draws.shape == (count, 4, 2) and len(np.unique(draws[:, 0, 0])) > 0.999 * count
    np.testing.assert_allclose(draws.mean(axis=0), means.mean(axis=0), atol=0.02)
    for output in range(2):
        actual = np.cov(draws[..., output].T)
        np.testing.assert_allclose(actual, expected[..., output], atol=0.04 * expected.max())


def test_a_rows_prediction_does_not_depend_on_the_other_rows():
    ensemble, x = create_ensemble(4).fit_readouts(X, Y, seed=0), draw_normal(300, 3, seed=4)
    together, alone = ensemble.predict(x)[0], ensemble.predict(x[[299, 7]])[0]
    np.testing.assert_allclose(alone.mean, together.mean[[299, 7]], rtol=1e-13)
    np.testing.assert_allclose(alone.variance, together.variance[[299, 7]], rtol=1e-13)


def test_errors_come_from_batches_if_converged_and_otherwise_from_whole_chains():
    ensemble = create_ensemble(4).fit_readouts(X, Y, seed=0)
    means, _ = compute_conditionals(ensemble)
    ratios = ensemble.predict(X_TEST)[0].mean_error / (means.std(axis=0) / np.sqrt(COUNT))
    assert ratios.mean() == pytest.approx(1, abs=0.3)
    prediction, _ = replace(ensemble, problems=("R-hat is 2",)).predict(X_TEST)
    assert prediction.method == "ensemble of chains"
    chain_means = means.reshape(4, -1, 4, 2).mean(axis=1)
    np.testing.assert_allclose(prediction.mean_error, chain_means.std(axis=0, ddof=1) / 2)


def test_the_errors_include_the_step_bias_also_after_saving():
    ensemble = create_ensemble(4).fit_readouts(X, Y, seed=0)
    notes, arrays = replace(ensemble, step_bias=0.3).pack("prefix/")
    restored = Ensemble.unpack(notes, arrays, "prefix/", (ww.mlp(), X, Y))
    plain, biased = ensemble.predict(X_TEST)[0], restored.predict(X_TEST)[0]
    assert np.array_equal(biased.mean, plain.mean)
    np.testing.assert_allclose(biased.mean_error**2 - plain.mean_error**2, 0.09 * plain.variance)
