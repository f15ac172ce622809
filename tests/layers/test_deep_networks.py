"""Deep networks in the ordered and the chaotic phase, against the scalar recursion."""

import jax
import mpmath
import numpy as np
import pytest
from scipy.special import erf

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.core.precision import use_precision
from widthwise.inference.tuning import compute_evidence_gradient

pytestmark = pytest.mark.optimised(False)

X = draw_normal(30, 50)
CHAOTIC = ww.mlp(100, "erf", weight_var=4, bias_var=0.05)
FUNCTIONS = {"erf": erf, "sin": np.sin, "tanh": np.tanh}


def compute_variances(activation, depth, weight_var, bias_var, squares):
    """Return the output variances from their own, stable recursion, by the trapezoidal rule."""
    z = np.linspace(-9, 9, 361)
    weights, variances = np.exp(-z * z / 2) / np.exp(-z * z / 2).sum(), squares
    for _ in range(depth):
        u = np.sqrt(weight_var * variances + bias_var)[:, None] * z
        variances = FUNCTIONS[activation](u) ** 2 @ weights
    return weight_var * variances + bias_var


def compute_exact_kernels(layers, x1, x2):
    """Return one pair's NNGP kernel and NTK. A layer is (weight_var, bias_var, activation)."""
    with mpmath.workdps(80):
        a, c, b = (mpmath.fdot(u, v) / len(x1) for u, v in ((x1, x1), (x1, x2), (x2, x2)))
        ntk = 0
        for weight_var, bias_var, activation in layers:
            a, c, b = (weight_var * moment + bias_var for moment in (a, c, b))
            ntk = weight_var * ntk + c
            if activation is not None:
                a, (c, slope), b = (
                    RULES[activation](a, a, a)[0],
                    RULES[activation](a, c, b),
                    RULES[activation](b, b, b)[0],
                )
                ntk *= slope
        return float(c), float(ntk)


def apply_erf(a, c, b):
    product = (1 + 2 * a) * (1 + 2 * b)
    value = 2 / mpmath.pi * mpmath.asin(2 * c / mpmath.sqrt(product))
    return value, 4 / mpmath.pi / mpmath.sqrt(product - 4 * c * c)


def apply_sin(a, c, b):
    return mpmath.exp(-(a + b) / 2) * mpmath.sinh(c), mpmath.exp(-(a + b) / 2) * mpmath.cosh(c)


def apply_relu(a, c, b):
    angle = mpmath.acos(max(min(c / mpmath.sqrt(a * b), 1), -1))
    slope = (mpmath.pi - angle) / (2 * mpmath.pi)
    return mpmath.sqrt(a * b) * mpmath.sin(angle) / (2 * mpmath.pi) + slope * c, slope


RULES = {ww.Erf(): apply_erf, ww.Sin(): apply_sin, ww.ReLU(): apply_relu}


@pytest.mark.parametrize("seed", range(6))
def test_random_deep_stacks_follow_the_recursion_in_high_precision(seed):
    rng = np.random.default_rng(seed)
    gain = 5.0 if seed % 2 else 1.0
    pattern = [list(RULES)[index] for index in rng.integers([2, 3])]
    layers = [
        (gain * rng.uniform(0.7, 1.3), 0.1 * rng.uniform() * (seed < 4), activation)
        for activation in [*pattern * rng.integers(45, 75), None]
    ]
    parts = [part for w, b, phi in layers for part in (ww.Dense(weight_var=w, bias_var=b), phi)]
    net, x1 = ww.Sequential(*parts[:-1]), draw_normal(2, 300, seed=seed)
    x2 = np.concatenate([x1[::-1], -x1[:1]])
    expected = np.array([[compute_exact_kernels(layers, u, v) for v in x2] for u in x1])
    for index, kind in enumerate(["nngp", "ntk"]):
        kernel, exact = ww.kernel(net, x1, x2, kind=kind), expected[..., index]
        np.testing.assert_allclose(kernel, exact, rtol=1e-6, atol=1e-12 * expected[..., 0].max())


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(("activation", "depth"), [("erf", 100), ("sin", 50), ("tanh", 150)])
def test_the_chaotic_phase_preserves_equal_and_opposite_inputs(activation, depth, dtype):
    net, x = ww.mlp(depth, activation, weight_var=4, bias_var=0), X[:4]
    expected = compute_variances(activation, depth, 4, 0, np.mean(x[:1] ** 2, axis=1))[0]
    kernel = ww.kernel(net, x, np.concatenate([x, -x]), dtype=dtype)
    np.testing.assert_allclose(kernel[:, :4].diagonal(), expected, rtol=1e-5)
    np.testing.assert_allclose(kernel[:, 4:].diagonal(), -expected, rtol=1e-5)


def test_a_chaotic_flow_with_shared_weights_preserves_equal_and_opposite_inputs():
    depth, step, x = 200, 0.2, X[:2]
    # C[l, k] by the recursion for one input, in which each variance is C[l, l] itself.
    expected = np.full((depth + 1, depth + 1), np.mean(x[0] ** 2))
    for row, column in zip(*(index + 1 for index in np.tril_indices(depth)), strict=True):
        a, c, b = (
            expected[row - 1, row - 1],
            expected[row - 1, column - 1],
            expected[column - 1, column - 1],
        )
        change = 4 * step**2 * (np.exp(c - (a + b) / 2) - np.exp(-c - (a + b) / 2)) / 2
        expected[row, column] = expected[column, row] = (
            expected[row - 1, column] + expected[row, column - 1] - c + change
        )
    net = ww.resnet(depth, depth * step, "sin", weight_var=4)
    np.testing.assert_allclose(ww.kernel(net, x, [x[0], -x[0]])[0], [0.5, -0.5], rtol=1e-9)
    ode = ww.neural_ode(12.0, "sin", weight_var=4)
    np.testing.assert_allclose(ww.kernel(ode, x, [x[0], -x[0]])[0], [0.5, -0.5], rtol=1e-9)
    covariance = ww.time_covariance(net, x[:1], times=[150 * step, 200 * step])[..., 0, 0]
    np.testing.assert_allclose(covariance, expected[np.ix_([150, 200], [150, 200])], rtol=1e-8)


def test_a_chaotic_posterior_has_the_noise_variance_at_its_training_points():
    np.testing.assert_allclose(ww.kernel(CHAOTIC, X).diagonal(), 2.578178, rtol=1e-6)
    np.testing.assert_allclose(CHAOTIC.kernel(X).diagonal(), 2.578178, rtol=1e-5)
    variance = ww.posterior(CHAOTIC, X, X[:, 0], noise=0.01).predict(X).variance
    np.testing.assert_allclose(variance, 0.01, rtol=0.01)


def test_an_interpolated_chaotic_kernel_preserves_equal_rows():
    x = draw_normal(700, 20)
    kernel = ww.kernel(CHAOTIC, x, x[::-1])
    np.testing.assert_allclose(kernel[:, ::-1].diagonal(), 2.578178, rtol=1e-6)


@pytest.mark.parametrize("pooled", [False, True])
def test_the_chaotic_phase_preserves_equal_images(pooled):
    # With circular padding, every position of a constant image has the dense network's variance.
    net = ww.cnn(16, "sin", size=(2,), padding="circular", pooled=pooled, weight_var=100)
    images = np.repeat(X[:3, None, :7], 3, axis=1)
    kernel = ww.kernel(net, images, images[::-1])
    np.testing.assert_allclose(kernel[:, ::-1].diagonal(), 50.1, rtol=1e-9)


def test_hyperparameter_gradients_match_finite_differences_in_the_chaotic_phase():
    def build_network(weight_var):
        return ww.mlp(60, "sin", weight_var=weight_var, bias_var=0.05)

    x, y, step = X[[0, 1, 2, 3, 0]], draw_normal(5, 1), 1e-5
    with use_precision():
        slope = jax.jit(jax.grad(lambda value: build_network(value).kernel(x[:4]).sum()))(
            8.0
        ).item()
    above, below = (ww.kernel(build_network(8 + change), x[:4]).sum() for change in (step, -step))
    assert slope == pytest.approx((above - below) / (2 * step), rel=1e-6)
    above, below = (
        compute_evidence_gradient(build_network(8 + change), x, y, 0.1, 0).value
        for change in (step, -step)
    )
    slope = compute_evidence_gradient(build_network(8.0), x, y, 0.1, 0).leaf_gradients[::2].sum()
    assert slope == pytest.approx((above - below) / (2 * step), rel=1e-6)
