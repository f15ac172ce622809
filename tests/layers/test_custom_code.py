"""Users' own activations and layers: their kernels, pickles and compiled code."""

import gc
import pickle
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend
from sklearn.base import clone

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.core import compilation
from widthwise.sklearn import NetworkRegressor

pytestmark = pytest.mark.optimised(False)

X = draw_normal(4, 3)
SETTINGS = {"frequency": 1.0}


def compute_sine_kernel(frequency):
    moments = frequency**2 * X @ X.T / 3
    return np.exp(-np.add.outer(moments.diagonal(), moments.diagonal()) / 2) * np.sinh(moments)


def build_network(activation):
    return ww.mlp(1, activation, weight_var=1, bias_var=0)


def apply_sine(u):
    return jnp.sin(SETTINGS["frequency"] * u)


class Sine(ww.Sin):
    def function(self, x):
        return apply_sine(x)

    def product(self, a, c, b):
        return super().product(*(SETTINGS["frequency"] ** 2 * moment for moment in (a, c, b)))


class RowNorm(ww.Layer):
    """Divides by the deviation of the average position, and so reads covariances between them."""

    def forward(self, params, x):
        return x / jnp.sqrt(jnp.mean(x.mean(1, keepdims=True) ** 2, -1, keepdims=True))

    def propagate(self, covariance):
        a, b = covariance.left.mean((0, 1)), covariance.right.mean((0, 1))
        cross, left, right = covariance.cross, covariance.left, covariance.right
        return replace(covariance, cross=cross / jnp.sqrt(a * b), left=left / a, right=right / b)


def test_a_custom_layer_reads_true_covariances_between_positions():
    net = ww.Sequential(ww.Conv((2,)), RowNorm(), ww.GlobalAvgPool(), ww.Dense())
    x = draw_normal(3, 9, 2)
    averages = np.concatenate([x[:, :-1].mean(1), x[:, 1:].mean(1)], axis=1)
    directions = averages / np.linalg.norm(averages, axis=1, keepdims=True)
    np.testing.assert_allclose(ww.kernel(net, x), directions @ directions.T)
    np.testing.assert_allclose(ww.kernel(net, x[:1], x[1:]), directions[:1] @ directions[1:].T)


def test_an_activation_keeps_the_globals_that_it_was_built_with(monkeypatch):
    networks = {}
    for frequency in (1.0, 1.5):
        monkeypatch.setitem(SETTINGS, "frequency", frequency)
        networks[frequency] = build_network(apply_sine)
    for frequency, net in networks.items():
        np.testing.assert_allclose(ww.kernel(net, X), compute_sine_kernel(frequency), atol=1e-8)
    with pytest.raises(ww.WidthwiseError, match=r"global that it reads has changed"):
        pickle.loads(pickle.dumps(networks[1.0]))


def test_activations_that_differ_only_in_a_nested_constant_have_their_own_kernels():
    def create_activation(frequencies):
        inner = jax.jit(lambda u: jnp.sin((u[..., None] * frequencies).sum(-1)))
        return lambda u: inner(u)

    for frequency in (1.0, 1.5):
        net = build_network(create_activation(np.full(4, frequency / 4)))
        np.testing.assert_allclose(ww.kernel(net, X), compute_sine_kernel(frequency), atol=1e-8)


def test_a_custom_layer_follows_the_globals_that_it_reads(monkeypatch):
    for frequency in (1.0, 1.5):
        monkeypatch.setitem(SETTINGS, "frequency", frequency)
        net, expected = build_network(Sine()), compute_sine_kernel(frequency)
        np.testing.assert_allclose(ww.kernel(net, X), expected, atol=1e-12)
        np.testing.assert_allclose(net.kernel(X), expected, atol=1e-6)


def test_observe_follows_the_globals_that_it_reads(monkeypatch):
    def observe(params):
        return SETTINGS["frequency"]

    for frequency in (1.0, 1.5):
        monkeypatch.setitem(SETTINGS, "frequency", frequency)
        options = {"width": 1, "noise": 1, "steps": 8, "step_size": 1e-3, "observe": observe}
        assert ww.train(ww.mlp(0), X, X[:, 0], X, **options).observed == frequency


@pytest.mark.parametrize(
    "activation",
    [
        "tanh",
        jax.nn.elu,
        lambda u: jnp.maximum(u, 0),
        partial(jax.nn.leaky_relu, negative_slope=0.2),
    ],
    ids=["tanh", "elu", "lambda", "partial"],
)
def test_an_estimator_pickles_and_its_copies_compile_nothing(activation, caplog):
    model = NetworkRegressor(ww.mlp(1, activation)).fit(X, X[:, 0])
    expected, restored = model.predict(X), pickle.loads(pickle.dumps(model))
    with jax.log_compiles():
        assert np.array_equal(restored.predict(X), expected)
        assert np.array_equal(clone(model).fit(X, X[:, 0]).predict(X), expected)
    assert not [record for record in caplog.records if "ompil" in record.message]


def test_a_loop_over_new_activations_keeps_a_bounded_number_of_executables():
    def count_executables_after(indices):
        for index in indices:
            ww.kernel(build_network(type(f"Identity{index}", (ww.Identity,), {})()), X)
        gc.collect()
        return len(get_backend().live_executables())

    count = count_executables_after(range(compilation.MAX_CACHED_STRUCTURES))
    assert count_executables_after(range(8)) <= count


@pytest.mark.parametrize("option", compilation.TASK_OPTIONS.items(), ids=str)
def test_xla_supports_every_compiler_option(option):
    assert compilation.is_option_supported(*option)
    assert not compilation.is_option_supported("xla_no_such_option", True)
