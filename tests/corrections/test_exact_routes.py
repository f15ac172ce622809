"""The exact routes, against reference values, the explicit cumulant and sampling."""

import numpy as np
import pytest

import widthwise as ww
from tests.corrections.helpers import (
    assert_moments_agree,
    build_degenerate_inputs,
    fit_reference_case,
)
from tests.helpers import assert_within_errors, draw_normal, parametrize_reference
from widthwise.core.precision import use_precision
from widthwise.corrections.layerwise import LayerwiseRoute
from widthwise.corrections.quadratic import QuadraticRoute
from widthwise.corrections.route import CorrectionProblem
from widthwise.gp.regression import GaussianProcess, create_solver
from widthwise.kernels.matrix import Kernel
from widthwise.numerics.four_point import PowerActivation

pytestmark = pytest.mark.optimised(False)

POWERS = {
    "square": PowerActivation(2, is_thresholded=False),
    "step": PowerActivation(0, is_thresholded=True),
    "relu": PowerActivation(1, is_thresholded=True),
    "requ": PowerActivation(2, is_thresholded=True),
}
# As (n, d, outputs): more points than quadratic forms, and more features than points.
QUADRATIC_SIZES = [(12, 2, 3), (8, 12, 2)]


def contract_explicit_cumulant(activation, x, y, x_test, noise, weight_var, bias_var):
    """Return the linear, cubic and variance coefficients by Eq. 9, 11 and 12, with all of U."""
    joint, n = np.vstack([x, x_test]), len(x)
    net = ww.mlp(1, activation, weight_var=weight_var, bias_var=bias_var)
    kernel, inputs = ww.kernel(net, joint), weight_var * joint @ joint.T / x.shape[1] + bias_var
    pair = kernel - bias_var
    rows, columns = np.indices(pair.shape).reshape(2, -1)
    moments = POWERS[activation].compute_pair_moments(inputs, rows, columns)
    v = weight_var**2 * moments.reshape(2 * pair.shape) - np.multiply.outer(pair, pair)
    u = v + v.transpose(0, 2, 1, 3) + v.transpose(0, 3, 2, 1)
    inverse = np.linalg.inv(kernel[:n, :n] + noise * np.eye(n))
    w, d = inverse @ y, np.hstack([-kernel[n:, :n] @ inverse, np.eye(len(x_test))])
    once = np.einsum("tp,pabc->tabc", d, u[:, :n, :n, :n])
    twice = np.einsum("tp,tq,pqab->tab", d, d, u[:, :, :n, :n])
    return (
        -np.einsum("tabc,ab,c->t", once, inverse, w) / 2,
        np.einsum("tabc,a,b,c->t", once, w, w, w) / 6,
        np.einsum("tab,ab->t", twice, np.outer(w, w) - inverse) / 2,
    )


@parametrize_reference("corrections", lambda case: case["name"] == "square-exact")
@pytest.mark.parametrize("method", ["auto", "exact"])
def test_quadratic_reference_holds_with_no_error(case, method):
    result = fit_reference_case(case).correction(case["x_test"], method=method)
    np.testing.assert_allclose(result.mean, case["mean_coefficient"], rtol=1e-9)
    np.testing.assert_allclose(result.variance, case["variance_coefficient"], rtol=1e-9)
    assert not result.mean_error.any() and not result.variance_error.any()
    assert (result.method, result.samples) == ("exact", 0)


@parametrize_reference("corrections", lambda case: case["name"].startswith("relu-depth1"))
def test_enumeration_matches_the_relu_reference(case):
    result = fit_reference_case(case).correction(case["x_test"], method="exact")
    for name in ("mean", "variance"):
        expected = case[f"{name}_coefficient"], case[f"{name}_coefficient_error"]
        assert_within_errors(getattr(result, name), 0.0, *expected)


@pytest.mark.parametrize(
    ("activation", "d", "bias_var"),
    [("square", d, bias) for d in (1, 2, 5, 20) for bias in (0.0, 0.3)]
    + [("relu", 2, 0.0), ("relu", 5, 0.3), ("step", 3, 0.0), ("requ", 5, 0.3)],
)
def test_matches_the_explicit_cumulant(activation, d, bias_var):
    (x, x_test), y = build_degenerate_inputs(9, d, seed=d), draw_normal(9, seed=2)
    net = ww.mlp(1, activation, weight_var=1.3, bias_var=bias_var)
    result = ww.posterior(net, x, y, noise=0.3).correction(x_test, method="exact")
    expected = contract_explicit_cumulant(activation, x, y, x_test, 0.3, 1.3, bias_var)
    actual = result.linear, result.cubic, result.variance
    for part, value in zip(actual, expected, strict=True):
        np.testing.assert_allclose(part, value, rtol=1e-7, atol=1e-9 * np.abs(expected).max())
    np.testing.assert_allclose(result.mean, result.linear + result.cubic)


@pytest.mark.parametrize(
    ("activation", "n", "d", "outputs"),
    [("relu", 24, 3, 1), ("relu", 8, 12, 3), ("step", 8, 2, 2), ("requ", 9, 5, 1)]
    + [("square", *sizes) for sizes in QUADRATIC_SIZES],
)
def test_monte_carlo_agrees_with_the_exact_result(activation, n, d, outputs):
    x, x_test = build_degenerate_inputs(n, d, seed=5)
    net = ww.mlp(1, activation, weight_var=1.0, bias_var=0.2)
    post = ww.posterior(net, x, draw_normal(n, outputs, seed=3), noise=0.2)
    exact = post.correction(x_test, method="exact")
    sampled = post.correction(x_test, samples=1_000_000)
    assert sampled.method == "monte-carlo"
    assert_moments_agree(sampled, exact)
    assert sampled.mean_error.max() < 0.03 * np.abs(exact.mean).max()
    assert sampled.variance_error.max() < 0.03 * np.abs(exact.variance).max()


@pytest.mark.parametrize(("activation", "outputs"), [("square", 2), ("relu", 3)])
def test_the_parts_of_the_mean_are_linear_and_cubic_in_y(activation, outputs):
    (x, x_test), y = build_degenerate_inputs(8, 12, seed=5), draw_normal(8, outputs, seed=1)
    single, double = (
        ww.posterior(ww.mlp(1, activation), x, k * y, noise=0.1).correction(x_test) for k in (1, 2)
    )
    np.testing.assert_allclose(double.linear, 2 * single.linear, rtol=1e-8)
    np.testing.assert_allclose(double.cubic, 8 * single.cubic, rtol=1e-8)


@pytest.mark.parametrize(("n", "d", "outputs"), QUADRATIC_SIZES)
def test_the_exact_score_variance_matches_sampling(n, d, outputs):
    net, (x, probes) = ww.mlp(1, "square"), build_degenerate_inputs(n, d, seed=5)
    matrix = ww.kernel(net, x)
    solver = create_solver(lambda *block: matrix[block], n, 0.2, matrix.dtype)
    process = GaussianProcess(solver, draw_normal(n, outputs, seed=1), noise=0.2)
    problem = CorrectionProblem(net, x, process, Kernel(net, x))
    with use_precision():
        (estimator,) = LayerwiseRoute(problem).create_estimators(probes, 0, np.inf, True)
    estimator.ensure_batch_count(200)
    expected = pytest.approx(estimator.score_variance.value, rel=0.03)
    assert QuadraticRoute(problem).compute_score_variance() == expected


@pytest.mark.parametrize("activation", ["square", "relu"])
def test_overflow_raises_an_error(activation):
    x, x_test = build_degenerate_inputs(9, 5, seed=5)
    post = ww.posterior(ww.mlp(1, activation), x, 1e110 * draw_normal(9), noise=0.1)
    with pytest.raises(ww.WidthwiseError, match="overflows"):
        post.correction(x_test, method="exact")
