"""Fixed points, depth scales and the critical line."""

import jax.numpy as jnp
import numpy as np
import pytest

import widthwise as ww

pytestmark = pytest.mark.optimised(False)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [("relu", 2), ("tanh", 1), ("erf", np.pi / 4), (ww.LeakyReLU(0.5), 1.6)],
    ids=["relu", "tanh", "erf", "leaky-relu"],
)
def test_the_critical_point_without_a_bias(activation, expected):
    critical = ww.find_critical_weight_var(activation)
    assert critical == pytest.approx(expected, rel=1e-10)
    weights = critical * np.array([0.99, 1, 1.01])
    phases = ww.analyze_signal_propagation(activation, weight_var=weights).phase
    assert phases.tolist() == ["ordered", "critical", "chaotic"]


def test_the_critical_line_of_erf_follows_its_parametric_form():
    q = np.array([0.01, 0.3, 2.0, 50.0])
    weights = np.pi / 4 * np.sqrt(1 + 4 * q)
    biases = q - weights * 2 / np.pi * np.arcsin(2 * q / (1 + 2 * q))
    critical = ww.find_critical_weight_var("erf", bias_var=biases)
    np.testing.assert_allclose(critical, weights, rtol=1e-8)


@pytest.mark.parametrize("weight_var", [0.8, 4.0], ids=["ordered", "chaotic"])
def test_fixed_points_and_depth_scales_describe_the_iterated_map(weight_var):
    bias_var, variance, covariance, history = 0.1, 1.0, 0.5, []
    for _ in range(400):
        covariance, variance = (
            weight_var * 2 / np.pi * np.arcsin(2 * moment / (1 + 2 * variance)) + bias_var
            for moment in (covariance, variance)
        )
        history.append([variance, covariance / variance])
    result = ww.analyze_signal_propagation("erf", weight_var=weight_var, bias_var=bias_var)
    np.testing.assert_allclose([result.variance, result.correlation], history[-1], rtol=1e-9)
    assert result.chi_1 == pytest.approx(weight_var * 4 / np.pi / np.sqrt(1 + 4 * variance))
    deviations = np.abs(np.array(history) - history[-1]).T
    for row, depth in zip(
        deviations, (result.variance_depth, result.correlation_depth), strict=True
    ):
        index = np.argmax(row < 1e-8)
        assert depth == pytest.approx(1 / np.log(row[index] / row[index + 1]), rel=2e-3)


def test_a_function_has_the_results_of_its_closed_form():
    variances = {"weight_var": [0.5, 1.5, 3.0], "bias_var": np.array([[0.0], [0.2]])}
    integrated, closed_form = (
        vars(ww.analyze_signal_propagation(activation, **variances))
        for activation in (ww.Activation(jnp.sin), "sin")
    )
    np.testing.assert_array_equal(integrated.pop("phase"), closed_form.pop("phase"))
    for name, values in closed_form.items():
        np.testing.assert_allclose(integrated[name], values, rtol=1e-7, atol=1e-9, err_msg=name)


def test_the_variance_of_relu_vanishes_stays_or_explodes():
    result = ww.analyze_signal_propagation("relu", weight_var=[1, 2, 4], initial_variance=3)
    np.testing.assert_array_equal(result.variance, [0, 3, np.inf])
    np.testing.assert_array_equal(result.correlation, [np.nan, 1, np.nan])
    np.testing.assert_allclose(result.variance_depth, [1 / np.log(2), np.inf, 1 / np.log(2)])


def test_the_initial_variance_selects_among_fixed_points():
    # The map q → 3 q² + 1/16 has a stable fixed point at 1/12 and an unstable one at 1/4.
    options = {"weight_var": 1, "bias_var": 1 / 16}
    results = (
        ww.analyze_signal_propagation("square", **options, initial_variance=start)
        for start in (0.01, 0.24, 0.26)
    )
    np.testing.assert_allclose([result.variance for result in results], [1 / 12, 1 / 12, np.inf])


@pytest.mark.parametrize(
    ("activation", "options", "message"),
    [
        ("relu", {"weight_var": 0}, "weight_var must be positive"),
        ("relu", {"weight_var": 1, "bias_var": [0.1, -1]}, "bias_var must not be negative"),
        ("relu", {"weight_var": [1, 2], "bias_var": [1, 2, 3]}, "must broadcast"),
        ("relu", {"weight_var": 1, "initial_variance": 1e20}, "must lie between"),
        (ww.LayerNorm(), {"weight_var": 1}, "each unit separately"),
    ],
)
def test_errors_name_their_cause(activation, options, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        ww.analyze_signal_propagation(activation, **options)


def test_an_activation_with_a_jump_is_always_chaotic():
    result = ww.analyze_signal_propagation(ww.Sign(), weight_var=1, bias_var=0.5)
    c = result.correlation
    assert c < 0.9 and 1.5 * c == pytest.approx(2 / np.pi * np.arcsin(c) + 0.5)
    with pytest.raises(ww.WidthwiseError, match="chaotic for every weight_var"):
        ww.find_critical_weight_var(ww.Sign())
