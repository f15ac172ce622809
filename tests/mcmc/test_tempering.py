"""Annealing gives separate modes their right weights."""

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import assert_within_errors, draw_normal, estimate_by_importance_sampling
from tests.mcmc.helpers import assert_converged_to
from widthwise.core.results import Moments
from widthwise.mcmc import run_loop, sampler


def sample_mirrored_problem(point_count, seed, noise=0.05, **options):
    """Sample a unit that fits |x·u| on one side. By symmetry, both test means are equal."""
    half, direction = draw_normal(point_count // 2, 3, seed=seed), np.array([0.6, 0.0, 0.8])
    x, x_test = np.concatenate([half, -half]), np.array([2 * direction, -2 * direction])
    y = np.abs(x @ direction)
    return ww.sample(ww.mlp(), x, y, x_test, width=1, noise=noise, seed=seed, **options)


def test_a_single_unit_moves_between_separate_modes():
    # Trajectories alone leave each chain in the mode that it first finds. A mode with 0.06% of the
    # mass holds a fifth of the first variance.
    generator = np.random.default_rng(0)
    x, y = generator.standard_normal((8, 2)), generator.standard_normal(4)
    problem, options = (ww.mlp(), x[:4], y, x[4:]), {"width": 1, "noise": 0.005}
    expected = estimate_by_importance_sampling(*problem, **options, draws=1_000_000)
    assert_converged_to(ww.sample(*problem, **options, steps=2048), expected)


def test_two_layers_of_one_unit_find_a_mode_of_little_mass():
    data = [-1.5, -0.5, 0.4, 1.3], [1, 0, 0, 1.05], [1.8]
    run = ww.sample(ww.mlp(2), *data, width=1, noise=1e-3, rtol=0.005)
    # From importance sampling.
    expected = Moments(*np.array([[1.582], [0.0482], [0.0006], [0.0003]]))
    assert_converged_to(run, expected)


@pytest.mark.parametrize(("point_count", "seed"), [(40, 0), (40, 1), (40, 2), (200, 0)])
def test_two_equal_modes_get_equal_weights(point_count, seed):
    run = sample_mirrored_problem(point_count, seed, rtol=0.05)
    assert run.converged
    # The two means are anticorrelated, so their errors add.
    assert_within_errors(run.mean[0], run.mean_error.sum(), run.mean[1])
    assert run.mean_error.max() < 0.05


def test_a_run_that_cannot_anneal_is_not_converged_even_if_its_chains_agree(monkeypatch):
    monkeypatch.setattr(sampler, "_MAX_LEVEL_COUNT", 0)
    run = sample_mirrored_problem(40, 0, chains=1, rtol=0.1)
    assert run.diagnostics.problems == [sampler.MISSING_MODE_PROBLEM]
    assert not run.converged


def test_chains_that_disagree_start_to_anneal(monkeypatch):
    monkeypatch.setattr(sampler, "_MAX_CHEAP_LEVEL_COUNT", 0)
    monkeypatch.setattr(sampler, "_MAX_FEW_MODES_WIDTH", 0)
    monkeypatch.setattr(run_loop, "_SEPARATE_MODES_BLOCK", 16)
    # All of 12 chains are in the same mode once in 2,048 runs.
    run = sample_mirrored_problem(40, 0, chains=12, rtol=0.05)
    assert run.converged
    assert_within_errors(run.mean[0], run.mean_error.sum(), run.mean[1])
