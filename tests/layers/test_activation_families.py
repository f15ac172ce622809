"""The closed forms of the less common activations, against quadrature and their limits."""

import jax
import numpy as np
import pytest
from scipy.special import roots_hermitenorm

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.core.precision import use_precision

pytestmark = pytest.mark.optimised(False)

# With equal, parallel, opposite, orthogonal and zero inputs.
X = np.array([[1.0, 0.4], [1.0, 0.4], [1.5, 0.6], [-1.0, -0.4], [-0.4, 1.0], [0.2, 0.9], [0, 0]])
SMOOTH = [
    ww.ScaledErf(0.7, -1.3, 0.4),
    ww.Sinusoid(1.2, 2.0, 0.6),
    ww.Cos(),
    ww.RBF(0.8),
    ww.Exp(1.5, -0.6),
    ww.Gaussian(2.0, -0.7),
    ww.Gaussian(1.0, 0.05),
    ww.Gabor(),
    ww.Polynomial([0.5, -1.0, 0.3, 0.2, -0.1]),
    ww.Hermite(12),
]


def build_network(activation):
    return ww.Sequential(ww.Dense(), activation, ww.Dense())


def get_class_name(layer):
    return type(layer).__name__


def compute_kernels(activation, x):
    """Return the NNGP kernel and the NTK from one compilation."""

    @jax.jit
    def propagate(net, x):
        output = net.propagate(ww.Covariance.from_inputs(x, x, ntk=True))
        return output.cross, output.ntk

    with use_precision():
        return np.array(propagate(build_network(activation), x))


@pytest.mark.parametrize("activation", SMOOTH, ids=get_class_name)
def test_a_smooth_activation_has_the_kernels_of_gauss_hermite_quadrature(activation):
    nodes, weights = roots_hermitenorm(120)
    weights = np.outer(weights, weights).ravel() / (2 * np.pi)
    u = X @ np.reshape(np.meshgrid(nodes, nodes), (2, -1)) / np.sqrt(2)
    with use_precision():
        evaluate = jax.jit(lambda u: jax.jvp(activation.function, (u,), (0 * u + 1,)))
        nngp, derivative = (values * weights @ values.T for values in np.array(evaluate(u)))
    expected = np.array([nngp, nngp + derivative * (X @ X.T) / 2])
    np.testing.assert_allclose(compute_kernels(activation, X), expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(
    ("activation", "kind"), [(ww.ABReLU(-0.3, 1.7), "ntk"), (ww.Sign(), "nngp")], ids=["ab", "sign"]
)
def test_a_piecewise_activation_has_the_kernel_of_its_function(activation, kind):
    closed_form, integrated = (
        ww.kernel(build_network(layer), X, kind=kind)
        for layer in (activation, ww.Activation(activation.function))
    )
    np.testing.assert_allclose(closed_form, integrated, atol=1e-7)


@pytest.mark.parametrize(
    ("activation", "diagonal", "orthogonal"),
    [
        (ww.RBF(0.3), 1.0, 0.0),
        (ww.Sinusoid(2.0, 0.7, 0.3), 2.0, 0.0),
        (ww.Gaussian(), 0.5e-12, 0.5e-24),
        (ww.Gabor(), 0.25e-12 * (1 - np.exp(-0.5)), 0.0),
        (ww.ExpNormalized(0.5, 1.0), 1e24 * np.e, 1e24 * np.exp(0.5)),
    ],
    ids=["rbf", "sinusoid", "gaussian", "gabor", "exp-normalized"],
)
def test_large_inputs_reach_the_limit(activation, diagonal, orthogonal):
    x = 1e12 * np.array([[1.0, 1.0], [1.0, -1.0]])
    nngp, ntk = compute_kernels(activation, x)
    np.testing.assert_allclose(nngp[0], [diagonal, orthogonal], rtol=1e-9)
    assert np.isfinite(ntk).all()


def test_exp_normalized_follows_its_formula_and_its_finite_layer():
    gamma, shift, x = 0.7, -0.5, X[:-1]
    products = x @ x.T / 2
    scales = np.sqrt(np.outer(products.diagonal(), products.diagonal()))
    factor = np.exp(gamma * (products / scales + shift))
    layer = ww.ExpNormalized(gamma, shift)
    expected = np.array([scales * factor, (scales + gamma * products) * factor])
    np.testing.assert_allclose(
        compute_kernels(layer, X), np.pad(expected, [(0, 0), (0, 1), (0, 1)]), atol=1e-12
    )
    outputs = np.array(jax.jit(layer.forward)((), x @ draw_normal(2, 200_000) / np.sqrt(2)))
    np.testing.assert_allclose(outputs @ outputs.T / 200_000, expected[0], rtol=0.02)


@pytest.mark.parametrize(
    "activation", [*SMOOTH, ww.ABReLU(0.1, 2), ww.Sign(), ww.ExpNormalized()], ids=get_class_name
)
def test_a_description_restores_the_activation(activation):
    net = build_network(activation)
    assert ww.from_description(ww.describe(net)) == net


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ww.Polynomial(3), "list of 1 to 13 numbers"),
        (lambda: ww.Polynomial([1] * 14), "list of 1 to 13 numbers"),
        (lambda: ww.Polynomial([1, np.nan]), "coefficient must be one finite number"),
        (lambda: ww.Hermite(-1), "degree"),
        (lambda: ww.RBF(-1), "gamma must not be negative"),
        (lambda: ww.kernel(build_network(ww.Gaussian(rate=1)), X), "overflows"),
        (lambda: ww.kernel(build_network(ww.Sign()), X, kind="ntk"), "no NTK"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        call()
