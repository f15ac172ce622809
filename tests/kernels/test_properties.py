"""Invariants of every kernel, on seeded random architectures and data."""

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import assert_within_errors

pytestmark = pytest.mark.optimised(False)

ACTIVATIONS = [ww.ReLU(), ww.LeakyReLU(0.2), ww.Abs(), ww.Erf(), ww.GELU(), ww.Sin()]


def draw_problem(seed):
    """Return a network, its inputs with `seed % 3` spatial axes, and the random generator."""
    rng, rank = np.random.default_rng(seed), seed % 3

    def choose(options):
        return options[rng.integers(len(options))]

    def draw_weights(rank, keeps_shape=False):
        variances = {"weight_var": rng.uniform(0.5, 2), "bias_var": choose([0.0, 0.3])}
        if not rank:
            return ww.Dense(**variances)
        size = tuple(rng.integers(1, 4, rank).tolist())
        if keeps_shape:
            return ww.Conv(size, padding=choose(["same", "circular"]), **variances)
        kind = choose([ww.Conv, ww.LocallyConnected])
        return kind(size, choose([1, 2]), choose(["valid", "same", "circular"]), **variances)

    def draw_block():
        field = (choose(ACTIVATIONS), draw_weights(rank, keeps_shape=True))
        resnet = ww.ResNet(*field, depth=3, shared=not rank)
        return choose([[ww.LayerNorm()], [ww.Residual(*field)], [resnet], field])

    reduction = [choose([ww.Flatten(), ww.GlobalAvgPool()])] if rank else []
    layers = [
        draw_weights(rank),
        *draw_block(),
        *draw_block(),
        choose(ACTIVATIONS),
        *reduction,
        draw_weights(0),
    ]
    shape = (rng.integers(20, 45), *rng.integers(4, 6, rank), rng.integers(2, 5))
    return ww.Sequential(*layers), rng.uniform(0.3, 2) * rng.standard_normal(shape), rng


@pytest.mark.parametrize("seed", range(6))
def test_a_random_network_has_a_consistent_kernel_and_posterior(seed):
    net, x, rng = draw_problem(seed)
    kernel = ww.kernel(net, x)
    tolerances = {"rtol": 0, "atol": 1e-10 * kernel.max()}
    assert np.array_equal(kernel, kernel.T)
    assert ww.spectrum(kernel).smallest > -1e-12 * np.trace(kernel)

    order, split = rng.permutation(len(x)), rng.integers(1, len(x))
    rows, columns = order[:split], order[split:]
    np.testing.assert_allclose(ww.kernel(net, x[order]), kernel[np.ix_(order, order)], **tolerances)
    block = ww.kernel(net, x[rows], x[columns])
    np.testing.assert_allclose(block, kernel[np.ix_(rows, columns)], **tolerances)

    post = ww.posterior(net, x[:10], rng.standard_normal((10, 2)), noise=0.1)
    full, subset = post.predict(x), post.predict(x[rows])
    np.testing.assert_allclose(subset.mean, full.mean[rows], atol=1e-8)
    np.testing.assert_allclose(subset.variance, full.variance[rows], atol=1e-8)
    assert np.all((full.variance >= 0) & (kernel.diagonal() + 1e-12 >= full.variance.T).T)

    width, draws = 96, 200
    samples = ww.empirical_kernel(net, x[:3], width=width, draws=draws, seed=seed)
    error, scale = samples.std(axis=0) / np.sqrt(draws), kernel[:3, :3].max()
    assert error.max() < 0.04 * scale
    assert_within_errors(samples.mean(axis=0), error, kernel[:3, :3], scale / width)
