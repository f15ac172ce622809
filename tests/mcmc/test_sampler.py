"""The sampler against independent results, and its warm-up."""

import jax
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import (
    assert_matches_case,
    assert_within_errors,
    draw_normal,
    estimate_by_importance_sampling,
    load_reference,
    parametrize_reference,
    run_case,
)
from tests.mcmc.helpers import DATA, assert_converged_to
from widthwise.mcmc import sampler, warm_up
from widthwise.mcmc.api import sample_networks
from widthwise.mcmc.diagnostics import estimate_standard_error


@parametrize_reference("finite-posteriors")
def test_posteriors_match_the_reference(case):
    assert_matches_case(run_case(ww.sample, case, rtol=0.006), case)


@parametrize_reference("coupled-posteriors")
def test_posteriors_with_coupled_units_match_the_reference(case):
    assert_matches_case(run_case(ww.sample, case, rtol=0.006), case)


@pytest.mark.default_compiler
def test_float32_gradients_keep_the_sampler_exact(monkeypatch):
    monkeypatch.setattr(sampler, "_MIN_FLOAT32_GRADIENT_FLOPS", 0)
    case = load_reference("finite-posteriors")[2]
    assert_matches_case(run_case(ww.sample, case, rtol=0.006), case)


def test_sampling_and_training_agree_with_importance_sampling_on_a_cnn():
    convolution = ww.Conv((2,), weight_var=2.0, bias_var=0.1)
    net = ww.Sequential(convolution, ww.ReLU(), ww.Flatten(), ww.Dense())
    data = (draw_normal(4, 5, 1), 1.5 * draw_normal(4, seed=1), draw_normal(2, 5, 1, seed=2))
    expected = estimate_by_importance_sampling(net, *data, width=3, noise=0.3)
    assert_converged_to(ww.sample(net, *data, width=3, noise=0.3, rtol=0.005), expected)
    assert_converged_to(ww.train(net, *data, width=3, noise=0.3, rtol=0.01), expected)
    gp = ww.posterior(net, *data[:2], noise=0.3).predict(data[2])
    assert np.max(np.abs(gp.variance - expected.variance) / gp.variance) > 0.1


@pytest.mark.parametrize(
    ("depth", "width"), [(1, 19), (2, 3)], ids=["partial-group-of-units", "all-weights"]
)
def test_networks_without_gradients_agree_with_importance_sampling(depth, width):
    problem, options = (ww.mlp(depth, "step"), *DATA), {"width": width, "noise": 0.3}
    run = ww.sample(*problem, **options, rtol=0.005)
    assert_converged_to(run, estimate_by_importance_sampling(*problem, **options))


def test_a_network_without_hidden_layers_gets_its_exact_posterior():
    net, (x, y, x_test) = ww.Sequential(ww.Dense()), DATA
    run = ww.sample(net, x, y, x_test, width=1, noise=0.3, steps=64)
    expected = ww.posterior(net, x, y, noise=0.3).predict(x_test)
    np.testing.assert_allclose([run.mean, run.variance], [expected.mean, expected.variance])


def test_an_inferred_noise_stays_positive_for_targets_that_are_fitted_exactly():
    x, options = draw_normal(60, 2), {"width": 8, "noise": 1e-6, "count": 16, "rtol": 0.1}
    run, draws = sample_networks(
        ww.mlp(1, "identity"), x, x[:, 0], x, inferred=["noise"], **options
    )
    assert 1e-7 <= draws.noise.min() <= draws.noise.max() < 1e-6
    np.testing.assert_allclose(run.mean, x[:, 0], atol=1e-4)


def test_a_batch_of_chains_agrees_with_importance_sampling():
    # Each task has two chains, and the last one a copy.
    run = ww.sample(ww.mlp(), *DATA, width=8, noise=0.3, chains=7, rtol=0.005)
    assert len(run.params) == len(np.unique(run.traces["energy"][:, -1])) == 7
    assert_converged_to(run, estimate_by_importance_sampling(ww.mlp(), *DATA, width=8, noise=0.3))


def test_inferred_hyperparameters_agree_with_importance_sampling():
    (x, y, _), names, count = DATA, ("noise", "readout_var", "weight_var", "bias_var"), 400_000
    options = {"width": 3, "noise": 0.3, "count": 4000, "inferred": names, "rtol": 0.005}
    _, draws = sample_networks(ww.mlp(), x, y, x[:1], **options)
    logs = np.log([*jax.tree.leaves(draws.net), draws.noise])

    generator = np.random.default_rng(0)
    centers, deviations = np.log([[2, 0.1, 2, 0.1, 0.3]]).T, np.array([[1, 2, 2, 2, 3]]).T
    proposals = centers + deviations * generator.standard_normal((5, count))
    weight_var, bias_var, readout_var, readout_bias_var, noise = np.exp(proposals)[..., None, None]
    weights, biases = np.split(generator.standard_normal((count, 4, 3)), [3], axis=1)
    hidden = np.maximum(np.sqrt(weight_var / 3) * (x @ weights) + np.sqrt(bias_var) * biases, 0)
    kernels = readout_var / 3 * hidden @ hidden.mT + readout_bias_var + noise * np.eye(4)
    evidence = np.exp(-(np.linalg.solve(kernels, y) @ y + np.linalg.slogdet(kernels)[1]) / 2)
    expected = proposals @ evidence / evidence.sum()
    errors = estimate_standard_error(np.moveaxis(logs, 0, 2))
    assert_within_errors(logs.mean(axis=(1, 2)), errors, expected, 0.01)
    assert np.abs((expected - centers[:, 0]) / errors).max() > 8


def test_warm_up_continues_until_the_energy_stops_falling(monkeypatch):
    # One step in each round, as for a large network.
    monkeypatch.setattr(warm_up, "_FLOPS_PER_ROUND", 0)
    x, y = draw_normal(60, 20), draw_normal(60, 10, seed=1)
    options = {"width": 32, "noise": 0.01, "steps": 16}
    runs = [ww.sample(ww.mlp(), x, y, x[:1], **options, seed=seed) for seed in range(6)]
    # One run's acceptance has a standard deviation of 0.08 about the target of 0.75.
    assert 0.65 < np.mean([run.acceptance for run in runs]) < 0.85
    assert all(np.ptp(run.traces["energy"].mean(axis=0)) < 80 for run in runs)


def test_confidence_intervals_cover_the_true_mean():
    # Each seed is an independent run, and ten outputs fluctuate nearly independently.
    net, x, y, x_test = (
        ww.mlp(),
        draw_normal(12, 8),
        draw_normal(12, 10, seed=1),
        draw_normal(4, 8, seed=2),
    )
    options = {"width": 24, "noise": 0.5}
    expected = ww.sample(net, x, y, x_test, steps=6000, seed=1000, **options).mean
    runs = [ww.sample(net, x, y, x_test, steps=256, seed=seed, **options) for seed in range(26)]
    is_covered = [np.abs(run.mean - expected) < 1.96 * run.mean_error for run in runs]
    assert np.size(is_covered) >= 1000
    assert 0.92 <= np.mean(is_covered) <= 0.98
