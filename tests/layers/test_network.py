"""A network's pure methods, and the errors of invalid layers and networks."""

from functools import partial

import jax
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import assert_within_errors, draw_normal
from widthwise.core.precision import use_precision

pytestmark = pytest.mark.optimised(False)

DENSE = ww.Dense(weight_var=1.5, bias_var=0.2)
X = draw_normal(4, 3)


def test_networks_work_under_jit_grad_and_vmap():
    x = draw_normal(4, 3).astype(np.float32)

    def sum_kernel(variance):
        return ww.mlp(1, "relu", weight_var=variance, bias_var=0.0).kernel(x).sum()

    # Two layers scale the kernel by the square of the variance.
    slopes = jax.jit(jax.vmap(jax.grad(sum_kernel)))(np.array([1.0, 3.0]))
    np.testing.assert_allclose(
        slopes, np.array([2, 6]) * jax.jit(sum_kernel)(1.0).item(), rtol=1e-5
    )


def test_init_draws_independent_standard_normal_parameters_with_each_layers_width():
    initialize = partial(ww.mlp(2).init, x=draw_normal(2, 5), width=[70, 30], outputs=4)
    params = jax.jit(lambda: initialize(jax.random.key(0)))()
    assert [layer["weight"].shape for layer in params[::2]] == [(5, 70), (70, 30), (30, 4)]
    leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(params))]
    assert len({leaf[0] for leaf in leaves}) == len(leaves)
    for leaf in leaves:
        assert_within_errors(leaf.mean(), np.sqrt(1 / leaf.size), 0)
        assert_within_errors(np.mean(leaf**2), np.sqrt(2 / leaf.size), 1)


@pytest.mark.optimised(True)
def test_a_large_pure_kernel_has_the_derivatives_of_its_parts():
    # Only the whole matrix exceeds 2²⁰ pairs, and its rows do not fill the last strip.
    x1, x2, weights = (
        draw_normal(1030, 3),
        draw_normal(1025, 3, seed=1),
        draw_normal(1030, 1025, seed=2),
    )

    @jax.jit
    @partial(jax.grad, argnums=(0, 1, 2))
    def differentiate(net, x1, x2, weights):
        return (weights * net.kernel(x1, x2)).sum()

    def compute_gradients(rows):
        by_net, by_x1, by_x2 = jax.device_get(differentiate(ww.mlp(2), x1[rows], x2, weights[rows]))
        return np.append(jax.tree.leaves(by_net), by_x2), by_x1

    with use_precision():
        whole, top, bottom = map(compute_gradients, (slice(None), slice(515), slice(515, None)))
    np.testing.assert_allclose(whole[0], top[0] + bottom[0], rtol=1e-8)
    np.testing.assert_allclose(whole[1], np.vstack([top[1], bottom[1]]), rtol=1e-8)


@pytest.mark.parametrize(
    "function",
    [
        lambda scale: ww.kernel(ww.mlp(), scale * X).sum(),
        lambda scale: ww.kernel(ww.mlp(weight_var=scale), X).sum(),
        lambda scale: ww.posterior(ww.mlp(), X, X[:, 0], noise=scale).log_evidence,
    ],
    ids=["inputs", "hyperparameter", "noise"],
)
@pytest.mark.parametrize("transform", [jax.grad, jax.jit])
def test_transforming_a_function_points_to_the_pure_methods(function, transform):
    with pytest.raises(ww.WidthwiseError, match=r"traced by jax.*net\.kernel"):
        transform(function)(1.0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ww.Dense(512), "width=512"),
        (lambda: ww.Dense(weight_var=-1), "weight_var must not be negative"),
        (lambda: ww.mlp(bias_var=float("nan")), "bias_var"),
        (lambda: ww.mlp(readout_var=-2), "readout_var"),
        (lambda: ww.mlp(10**9), "depth must be at most"),
        (lambda: ww.mlp(1, "swish"), "relu, leakyrelu"),
        (lambda: ww.MaxPool((2, 2)), "MaxPool.*AvgPool"),
        (lambda: ww.from_description([{"layer": "MaxPool"}]), "AvgPool"),
        (lambda: ww.from_description([{"layer": "Dense", "size": 3}]), "Dense cannot take"),
        (lambda: ww.Conv(64), "width="),
        (lambda: ww.Sequential(ww.Dense(), ww.ReLU), "Layer 2"),
        (lambda: ww.Residual(ww.ReLU()), "needs a Dense"),
    ],
)
def test_an_invalid_layer_is_refused_with_its_cause(build, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        build()


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        ((DENSE, ww.ReLU(), ww.Erf(), DENSE), (3,), r"Layer 3 \(Erf\).*Put a Dense"),
        ((DENSE, ww.ReLU(), ww.ReLU(), DENSE), (3,), r"Layer 3 \(ReLU\)"),
        ((ww.Residual(DENSE), ww.ReLU(), DENSE), (3,), r"Layer 2 \(ReLU\)"),
        ((ww.Conv((3, 3)), ww.ReLU()), (6, 6, 1), "ends with ReLU.*readout"),
        ((ww.Conv((3, 3)), ww.ReLU(), DENSE), (6, 6, 1), r"Layer 3 \(Dense\).*Flatten"),
        ((ww.Conv((3, 3)), ww.Flatten(), DENSE), (3, 8, 8), "channels-first"),
        ((ww.Conv((3, 3)), ww.Flatten(), DENSE), (13, 32, 32), "channels-first.*ChannelsLast"),
        ((ww.Conv((3, 3)), ww.Flatten(), DENSE), (9,), "2 spatial axes"),
        ((ww.Conv((7, 7)), ww.Flatten(), DENSE), (6, 5, 1), r"1 \(Conv\).*\(7, 7\).*\(6, 5\)"),
    ],
)
def test_the_error_of_an_invalid_network_names_the_layer(layers, shape, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        ww.kernel(ww.Sequential(*layers), draw_normal(2, *shape))
