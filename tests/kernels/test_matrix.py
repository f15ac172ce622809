"""`ww.kernel`: from a network to a matrix."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import widthwise as ww
from tests.helpers import draw_normal, parametrize_reference

pytestmark = pytest.mark.optimised(False)


def compute_relu_kernel(x1, x2, weight_vars, bias_var):
    """Apply the arc-cosine recursion, in extended precision where the platform has it."""
    x1, x2 = x1.astype(np.longdouble), x2.astype(np.longdouble)
    moments = (x1 * x1).mean(1)[:, None], x1 @ x2.T / x1.shape[1], (x2 * x2).mean(1)
    for weight_var in weight_vars[:-1]:
        a, c, b = (weight_var * moment + bias_var for moment in moments)
        angle = np.arccos(np.clip(c / np.sqrt(a * b), -1, 1))
        shape = (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / (2 * np.pi)
        moments = a / 2, np.sqrt(a * b) * shape, b / 2
    return (weight_vars[-1] * moments[1] + bias_var).astype(float)


@parametrize_reference("kernels")
@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_reference_kernels(case, kind):
    kernel = ww.kernel(ww.from_description(case["layers"]), case["x1"], case["x2"], kind=kind)
    assert np.abs(kernel - case[kind]).max() <= case["rtol"] * np.abs(case[kind]).max()


@pytest.mark.parametrize(("n1", "n2", "features"), [(101, 37, 5), (1, 300, 9), (530, 257, 100)])
def test_any_shape_follows_the_exact_recursion(n1, n2, features):
    x1, x2 = draw_normal(n1, features), draw_normal(n2, features, seed=1)
    expected = compute_relu_kernel(x1, x2, [2.0] * 4, 0.1)
    np.testing.assert_allclose(ww.kernel(ww.mlp(3), x1, x2), expected, rtol=1e-12)


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_the_kernel_of_one_set_is_exactly_symmetric(kind):
    net, x = ww.mlp(3), draw_normal(600, 90)
    kernel = ww.kernel(net, x, kind=kind)
    assert np.array_equal(kernel, kernel.T)
    assert np.array_equal(kernel, ww.kernel(net, x, x.copy(), kind=kind))
    np.testing.assert_allclose(ww.kernel(net, x[7:], x, kind=kind), kernel[7:], rtol=1e-12)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    activation=st.sampled_from(["relu", "erf", "gelu", "sin", "abs"]),
    weight_var=st.floats(0.1, 5),
    bias_var=st.floats(0, 2),
    n=st.integers(1, 300),
    features=st.integers(1, 20),
)
def test_kernels_are_positive_and_ignore_row_order(activation, weight_var, bias_var, n, features):
    net, x = (
        ww.mlp(3, activation, weight_var=weight_var, bias_var=bias_var),
        draw_normal(n, features),
    )
    kernel, order = ww.kernel(net, x), np.random.default_rng(n).permutation(n)
    assert np.linalg.eigvalsh(kernel)[0] > -1e-11 * kernel.max()
    shuffled = ww.kernel(net, x[order])
    np.testing.assert_allclose(shuffled, kernel[np.ix_(order, order)], atol=1e-12 * kernel.max())


def test_new_sizes_and_hyperparameters_do_not_recompile(caplog):
    # There is one tile shape for at most 64 inputs, and one for more.
    for n in (40, 65):
        ww.kernel(ww.mlp(2, "erf"), draw_normal(n, 7))
    with jax.log_compiles():
        for n, features, variance in [(3, 7, 1), (200, 11, 0.7), (700, 20, np.float32(3))]:
            ww.kernel(ww.mlp(2, "erf", weight_var=variance), draw_normal(n, features))
    assert not [record for record in caplog.records if "ompil" in record.message]


def test_growing_variances_are_finite_or_raise_an_overflow_error():
    def build_network(depth):
        hidden = [(ww.Dense(weight_var=k**2), ww.ReLU()) for k in range(1, depth + 1)]
        return ww.Sequential(*(layer for pair in hidden for layer in pair), ww.Dense())

    x = draw_normal(5, 4)
    expected = compute_relu_kernel(x, x, [k**2 for k in range(1, 16)] + [1], 0)
    np.testing.assert_allclose(ww.kernel(build_network(15), x), expected, rtol=1e-12)
    np.testing.assert_allclose(
        ww.kernel(build_network(15), x, dtype="float32"), expected, rtol=1e-4
    )
    with pytest.raises(ww.WidthwiseError, match="overflows float32"):
        ww.kernel(build_network(30), x, dtype="float32")


@pytest.mark.parametrize("activation", ["relu", "erf", "gelu", "tanh", "step", "square"])
def test_a_zero_input_without_bias_has_zero_kernel(activation):
    x = draw_normal(3, 4) * [[1], [0], [1]]
    kernel = ww.kernel(ww.mlp(2, activation, bias_var=0), x)
    assert not kernel[1].any()
    assert kernel[0, 0] > 0


def test_integer_images_with_a_zero_border_have_the_scaled_kernel():
    images = np.zeros((3, 6, 6), np.uint8)
    images[:2, 2:4, 2:4] = [[[255, 200], [130, 255]], [[1, 250], [255, 90]]]
    for net in (
        ww.mlp(bias_var=0),
        ww.Sequential(ww.Conv((2, 2)), ww.ReLU(), ww.Flatten(), ww.Dense()),
    ):
        kernel = ww.kernel(net, images)
        np.testing.assert_allclose(kernel, 255**2 * ww.kernel(net, images / 255), rtol=1e-12)
        np.testing.assert_allclose(net.kernel(images), kernel, rtol=1e-4)
        assert not kernel[2].any()


def test_a_kernel_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(ww.WidthwiseError, match=r"32,000\.0 GB"):
        ww.kernel(ww.mlp(), np.ones((2_000_000, 1)))


def test_precision_is_float64_and_the_global_setting_is_unchanged():
    assert ww.kernel(ww.mlp(), draw_normal(300, 2)).dtype == np.float64
    assert ww.kernel(ww.mlp(), draw_normal(3, 2), dtype=np.float32).dtype == np.float32
    assert not jax.config.jax_enable_x64


def test_importing_the_package_does_not_import_jax():
    code = "import sys, widthwise; assert 'jax' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_new_network_never_gets_the_cached_kernel_of_a_collected_one():
    x = draw_normal(3, 2)
    for variance in range(1, 30):
        kernel = ww.kernel(ww.Sequential(ww.Dense(weight_var=variance)), x)
        np.testing.assert_allclose(kernel, variance * x @ x.T / 2)
