"""Gaussian expectations against closed forms and integrate_adaptively integration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import widthwise as ww
from widthwise.core.precision import use_precision
from widthwise.numerics import closed_forms

pytestmark = pytest.mark.optimised(False)

VARIANCES = np.array([0, 1e-6, 1, 100])
CORRELATIONS = np.array([-1, -0.999, -0.6, 0, 0.8, 0.95, 1 - 1e-6, 1])


@pytest.mark.parametrize(
    "layer",
    [
        ww.ReLU(),
        ww.Erf(),
        ww.GELU(),
        ww.ThresholdPower(0),
        ww.ThresholdPower(3),
        # Its many pieces make the quadrature take longer to run than to compile.
        pytest.param(ww.Sin(), marks=pytest.mark.optimised(True)),
    ],
    ids=repr,
)
def test_closed_forms_and_quadrature_agree_in_value_and_slope(layer):
    a, b = VARIANCES[:, None, None], VARIANCES[None, :, None]
    c = CORRELATIONS * np.sqrt(a * b)

    @jax.jit
    def compute_value_and_slope(layer, a, c, b):
        return jax.jvp(lambda c: layer.product(a, c, b), (c,), (jnp.ones_like(c),))

    with use_precision():
        value, slope = map(
            np.asarray, compute_value_and_slope(ww.Activation(lambda z: layer.function(z)), a, c, b)
        )
        expected, expected_slope = map(np.asarray, compute_value_and_slope(layer, a, c, b))
        squares = np.asarray(jax.jit(lambda a: layer.square(a))(VARIANCES))
    scale = np.sqrt(np.outer(squares, squares))[..., None]
    assert np.all(np.abs(value - expected) <= 1e-7 * scale)
    if layer.traits.differentiable:
        np.testing.assert_allclose(slope[1:, 1:], expected_slope[1:, 1:], rtol=1e-7, atol=1e-6)


def integrate_adaptively(function, a, rho, b):
    """Return E φ(u)φ(v), from a fine trapezoidal rule over v and QUADPACK over u."""
    w = np.linspace(-9, 9, 36_001)
    weights = stats.norm.pdf(w) * (w[1] - w[0])

    def integrand(z):
        inner = function(np.sqrt(b) * (rho * z + np.sqrt(1 - rho**2) * w)) @ weights
        return stats.norm.pdf(z) * function(np.sqrt(a) * z) * inner

    kinks = np.array([-1, 0, 1]) / np.sqrt(a)
    return integrate.quad(integrand, -9, 9, points=kinks, epsabs=1e-9, limit=200)[0]


@pytest.mark.parametrize(
    ("layer", "function"),
    [
        (ww.Tanh(), np.tanh),
        (ww.Activation(jax.nn.hard_tanh), lambda z: np.clip(z, -1, 1)),
        (ww.Activation(jax.nn.softplus), lambda z: np.logaddexp(z, 0)),
    ],
    ids=["tanh", "hard_tanh", "softplus"],
)
def test_any_function_is_accurate_at_small_and_large_variances(layer, function):
    a, rho, b = np.array([[1, 0.5, 1], [1, 0.99, 2], [100, 0.3, 100], [100, 0.999, 90]]).T
    with use_precision():
        values = jax.jit(lambda *moments: layer.product(*moments))(a, rho * np.sqrt(a * b), b)
        at_zero = jax.jit(lambda a: layer.square(a))(np.zeros(1))
    expected = [integrate_adaptively(function, *case) for case in zip(a, rho, b, strict=True)]
    np.testing.assert_allclose(values, expected, rtol=1e-6)
    np.testing.assert_allclose(at_zero, function(0.0) ** 2, rtol=1e-10)


def test_polynomial_approximations_keep_full_precision():
    x = np.concatenate([np.linspace(-1, 1, 2001), 10.0 ** np.arange(-200, 0, 7)])
    angle = np.arccos(x)
    with use_precision():
        np.testing.assert_allclose(jax.jit(closed_forms.arcsin)(x), np.arcsin(x), rtol=2e-14)
        relu = jax.jit(lambda rho: closed_forms.compute_arccosine_kernel(1, rho))(x)
    np.testing.assert_allclose(
        relu, (np.sin(angle) + (np.pi - angle) * x) / (2 * np.pi), atol=1e-14
    )


def test_a_function_that_cannot_be_resolved_raises():
    net = ww.mlp(1, lambda z: jnp.sin(z), weight_var=1e6)
    with pytest.raises(ww.WidthwiseError, match="oscillates too fast"):
        ww.kernel(net, np.ones((2, 3)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.tanh, "jax.numpy"),
        (jax.nn.softmax, "each number"),
        (jnp.log, "finite"),
        (jnp.sum, "each"),
    ],
)
def test_an_invalid_activation_is_rejected(function, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        ww.Activation(function)
