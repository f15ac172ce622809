"""Statistical tests of the random generator. Each rejects a true hypothesis with p < 0.001."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from tests.helpers import assert_within_errors
from widthwise.numerics.random import fold_in, sample_normal_like, sample_uniform

SIZE = 2000
ROOT_KEY = np.array([1, 2], np.uint32)


@jax.jit
def sample_rows(keys):
    """Return a row of normal values for each key."""
    return jax.lax.map(lambda key: sample_normal_like(key, jnp.zeros(SIZE)), keys)


@jax.jit
def derive_keys(parents, indices):
    return jax.vmap(fold_in)(parents, indices)


def create_keys(scheme):
    """Return `SIZE` keys with a regular structure, which a weak generator would expose."""
    indices, roots = np.arange(SIZE, dtype=np.uint32), np.tile(ROOT_KEY, (SIZE, 1))
    if scheme == "folded":
        return derive_keys(roots, indices)
    if scheme == "nested":
        return derive_keys(derive_keys(roots, indices // 40), indices % 40)
    # As for the chains and blocks of a run.
    return np.array([np.random.SeedSequence([0, 2, k]).generate_state(2) for k in indices])


@pytest.fixture(scope="module", params=["folded", "nested", "seeded"])
def values(request):
    """Four million normal values, of shape (keys, entries)."""
    return np.asarray(sample_rows(create_keys(request.param)), float)


def test_normal_values_pass_the_kolmogorov_smirnov_test(values):
    assert stats.kstest(values.ravel(), "norm").pvalue > 0.001


def test_normal_values_have_the_first_four_moments(values):
    # Each power's expectation and variance.
    power = 1
    for mean, variance in [(0, 1), (1, 2), (0, 15), (3, 96)]:
        power = power * values
        assert_within_errors(power.mean(), np.sqrt(variance / values.size), mean)


def test_both_tails_have_the_normal_mass(values):
    for threshold in (2, 3, 4, 4.5):
        for count in (np.sum(values > threshold), np.sum(values < -threshold)):
            assert stats.binomtest(count, values.size, stats.norm.sf(threshold)).pvalue > 1e-4


def test_values_and_their_squares_are_uncorrelated_over_keys_and_entries(values):
    for series in (values, values**2 - 1):
        # Any periodic pattern is a peak in the periodogram, which is exponential for white noise.
        periodogram = np.abs(np.fft.rfft2(series / series.std())) ** 2 / series.size
        assert periodogram.max() < np.log(periodogram.size) + 7


def test_no_two_keys_give_correlated_values(values):
    correlations = np.corrcoef(values)[np.triu_indices(SIZE, 1)]
    assert np.abs(correlations).max() < stats.norm.isf(0.0005 / correlations.size) / np.sqrt(SIZE)


def test_leaves_are_independent_and_keep_their_shapes_and_dtypes():
    tree = {"matrix": np.zeros((200, 500), np.float16), "vector": np.zeros(100_000, np.float32)}
    sampled = jax.device_get(jax.jit(sample_normal_like)(ROOT_KEY, tree))
    assert jax.tree.map(jax.typeof, sampled) == jax.tree.map(jax.typeof, tree)
    assert stats.pearsonr(sampled["matrix"].ravel().astype(float), sampled["vector"]).pvalue > 0.001


def test_uniform_values_are_positive_and_successive_pairs_are_uniform():
    uniforms = np.asarray(jax.jit(sample_uniform, static_argnums=1)(ROOT_KEY, (500_000, 2)), float)
    assert 0 < uniforms.min() < uniforms.max() <= 1
    assert stats.kstest(uniforms.ravel(), "uniform").pvalue > 0.001
    counts, *_ = np.histogram2d(*uniforms.T, bins=64, range=[(0, 1), (0, 1)])
    assert stats.chisquare(counts.ravel()).pvalue > 0.001
