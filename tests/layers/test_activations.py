"""Activations: their derivatives, and users' own functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.core.precision import use_precision

pytestmark = pytest.mark.optimised(False)

X = draw_normal(4, 3)


@pytest.mark.parametrize("activation", ["relu", "abs", "erf", "gelu", "sin", "tanh", "requ"])
def test_gradients_at_special_inputs_match_finite_differences(activation):
    net, x = ww.mlp(2, activation, weight_var=1.2, bias_var=0), np.array([[1.0, 0.5, 0.0]])
    x2 = np.concatenate([x, 2 * x, -x, [[0, 0, 1]], 0 * x])

    def compute_row(x2):
        return np.asarray(net.kernel(x, x2))[0]

    with use_precision():
        differentiate = jax.jit(jax.value_and_grad(lambda x2, x, net: net.kernel(x, x2).sum()))
        value, gradient = map(np.asarray, differentiate(x2, x, net))
        assert value == pytest.approx(compute_row(x2).sum(), rel=1e-14)
        assert np.isfinite(gradient).all()
        # ReLU's kernel has no gradient at the zero input.
        rows = slice(None) if activation in ("erf", "gelu", "sin", "tanh") else slice(4)
        for axis, step in enumerate(1e-6 * np.eye(3)):
            expected = (compute_row(x2 + step) - compute_row(x2 - step)) / 2e-6
            np.testing.assert_allclose(gradient[rows, axis], expected[rows], atol=2e-5)


def test_the_mixed_derivative_at_equal_inputs_is_kept():
    # For a network with one sine layer, k = exp(−(a + b)/2) sinh(c) with c = x x′.
    net = ww.mlp(1, "sin", weight_var=1, bias_var=0)

    def compute_kernel(x1, x2):
        return net.kernel(x1.reshape(1, 1), x2.reshape(1, 1))[0, 0]

    with use_precision():
        mixed = jax.jit(jax.grad(jax.grad(compute_kernel), 1))(0.7, 0.7).item()
    assert mixed == pytest.approx((1 + (1 - 4 * 0.49) * np.exp(-2 * 0.49)) / 2)


def test_the_step_function_has_no_tangent_kernel():
    with pytest.raises(ww.WidthwiseError, match="no NTK"):
        ww.kernel(ww.mlp(1, "step"), draw_normal(2, 3), kind="ntk")


@pytest.mark.parametrize(
    "function",
    [
        lambda u: jnp.where(u > 10, 0, jax.nn.relu(u)),
        lambda u: u**5 + (u > 0),
        lambda u: u + 1e-4 * (u > 1),
        lambda u: jnp.where(u < -500, 1, jnp.tanh(u)),
        lambda u: jnp.sqrt(jnp.abs(u)),
        jax.lax.stop_gradient,
    ],
    ids=["far", "small-beside-growth", "small", "very-far", "cusp", "stop-gradient"],
)
def test_any_jump_rules_out_the_tangent_kernel(function):
    net = ww.mlp(1, function)
    assert not net.traits.differentiable
    with pytest.raises(ww.WidthwiseError, match="no NTK"):
        ww.kernel(net, 6 * X, kind="ntk")


def test_a_step_function_gives_parallel_inputs_the_kernel_of_equal_ones():
    net = ww.mlp(2, lambda u: jnp.where(u > 0, 1.0, 0.0), bias_var=0)
    np.testing.assert_allclose(ww.kernel(net, X[:1] * [[1], [2]]), 1, rtol=1e-12)


@pytest.mark.parametrize(
    "function",
    [
        jax.nn.relu6,
        jax.nn.gelu,
        jnp.exp,
        lambda u: jnp.sin(30 * u),
        lambda u: jax.nn.softplus(u) - u,
        lambda u: jnp.tanh(u.astype("float32")),
    ],
    ids=["kinks", "gelu", "overflow", "oscillation", "cancellation", "float32"],
)
def test_a_continuous_function_has_no_jump(function):
    assert ww.Activation(function).traits.differentiable


def test_an_activation_that_cannot_be_integrated_is_named_as_the_cause():
    net = ww.mlp(1, lambda u: jnp.exp(-200 * (u - 3) ** 2))
    with pytest.raises(
        ww.WidthwiseError, match=r"^The activation.*too fast to integrate.*smoother"
    ):
        ww.kernel(net, X)


def test_activations_are_equal_if_they_compute_the_same_function():
    def build_activation(table, scale):
        return ww.Activation(lambda u: scale * jnp.interp(u, np.linspace(-1, 1, 2000), table))

    table = np.linspace(0, 1, 2000)
    first = build_activation(table, 1.0)
    assert first == build_activation(table.copy(), 1.0) and first != build_activation(
        table, 1 + 1e-13
    )
    table[1000] += 1e-9
    assert first != build_activation(table, 1.0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ww.Softmax,
        lambda: ww.mlp(1, "softmax"),
        lambda: ww.from_description([{"layer": "Softmax"}]),
    ],
)
def test_softmax_is_refused_with_an_alternative(build):
    with pytest.raises(ww.WidthwiseError, match=r"couples all units.*one-hot"):
        build()
    assert not hasattr(ww, "Softmax")


def test_the_identity_changes_no_kernel_wherever_it_is_inserted():
    def build_network(*inserted):
        block = ww.Residual(ww.Residual(ww.ReLU(), ww.Dense()), *inserted)
        first = *inserted, ww.Dense(bias_var=0.1), *inserted
        return ww.Sequential(*first, block, ww.Erf(), *inserted, ww.Dense())

    for kind in ("nngp", "ntk"):
        expected = ww.kernel(build_network(), X, kind=kind)
        np.testing.assert_allclose(ww.kernel(build_network(ww.Identity()), X, kind=kind), expected)
