"""Each way of reading a weight gives the explicit NTK, and the common ones need no Jacobian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import widthwise as ww
from tests.training.helpers import assert_kernels_match, compute_explicit_ntk, sample_arrays
from widthwise.core.compilation import clear_compiled_code
from widthwise.core.precision import use_precision
from widthwise.training import jacobian_factors, models
from widthwise.training.row_independence import analyze_model

pytestmark = pytest.mark.optimised(False)


def apply_scaled(p, x):
    hidden = jnp.tanh(0.3 * (x @ (p[0] / 2.0).T) + 0.7 * p[1])
    return p[3] * jnp.einsum("uo,nu->no", 1.5 * p[2], hidden) / (1 + x[:, :1] ** 2)


def apply_shared(p, x):
    for scale in (0.5, 0.2, -0.3):
        x = jnp.tanh(x @ (scale * p[0].T) + p[1])
    return x[:, :2]


def apply_scan(p, x):
    def step(state, inputs):
        return jnp.tanh(state @ p[0] + inputs @ p[1]), None

    return lax.scan(step, jnp.zeros((len(x), 4)), x.swapaxes(0, 1))[0] @ p[2]


def apply_split(p, x):
    first, second = jnp.split(p[0], 2)
    return jnp.sin(x @ first + x**2 @ second + p[1]) @ lax.stop_gradient(p[2])


def apply_attention(p, x):
    queries, keys = (jnp.einsum("ntd,dhk->nhtk", x, weight) for weight in p[:2])
    return (jax.nn.softmax(queries @ keys.mT / 4) @ keys).mean((1, 2))


def apply_transposed_sum(p, x):
    return jnp.tanh(x @ p[0] + (x @ p[1]).mT + p[2][:, None]).sum(1)


def apply_convolutions(p, x):
    layout = "NHWC", "HWIO", "NCHW"
    x = lax.conv_general_dilated(x, p[0], (2, 1), ((1, 0), (-1, 2)), (1, 2), (2, 1), layout)
    x = jnp.tanh(x + p[1][:, None, None])
    x = jnp.tanh(lax.conv(lax.conv(x, p[2], (1, 1), "SAME"), p[2], (2, 2), "VALID"))
    return lax.conv_general_dilated(x, p[3], (1, 1), "SAME", feature_group_count=3).mean((2, 3))


def apply_pools(p, x):
    # Rounding gives equal maxima whose gradients differ.
    x = x @ p[0]
    x, window = x + lax.stop_gradient(jnp.round(x / 2) - x), (1, 2, 3, 1)
    maxima = lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID")
    sums = lax.reduce_window(x, 0.0, lax.add, window, window, "VALID")
    overlapping = lax.reduce_window(x, -np.inf, lax.max, window, (1, 1, 1, 1), "SAME")
    return jnp.sin(maxima + sums).sum((1, 2)) + overlapping.mean((1, 2))


def apply_embedding(p, x):
    tokens = (2 * jnp.abs(x)).astype(int)
    return jnp.tanh((0.5 * p[0])[tokens] + jnp.take(p[0], tokens[:, ::-1] - 1, axis=0)).sum(1)


@jax.custom_vjp
def binarize(x):
    return jnp.sign(x)


binarize.defvjp(lambda x: (jnp.sign(x), x), lambda x, g: (g * jnp.exp(-(x**2)),))

# The model, its weights' shapes, a row's shape, and the weights that need automatic Jacobians.
CASES = {
    "scaled": (apply_scaled, [(7, 5), (7,), (7, 3), ()], (5,), [3]),
    "shared": (apply_shared, [(6, 6), (6,)], (6,), []),
    "tied": (lambda p, x: jnp.tanh(x @ p[0]) @ p[0].T, [(3, 3)], (3,), [0]),
    "scan": (apply_scan, [(4, 4), (2, 4), (4, 2)], (3, 2), [0, 1]),
    "split": (apply_split, [(8, 5), (5,), (5, 2), (3,)], (4,), []),
    "low rank": (
        lambda p, x: jnp.sin(x @ (p[0] @ p[1] + p[2])),
        [(4, 2), (2, 3), (4, 3)],
        (4,),
        [],
    ),
    "squared": (lambda p, x: x @ (p[0] @ p[0]) + x @ (p[1] * p[1]), [(3, 3)] * 2, (3,), [0, 1]),
    "attention": (apply_attention, [(4, 2, 3)] * 2, (3, 4), []),
    "transposed sum": (apply_transposed_sum, [(3, 3), (3, 3), (3,)], (3, 3), []),
    "convolutions": (
        apply_convolutions,
        [(2, 3, 2, 3), (3,), (3, 3, 2, 2), (3, 1, 2, 1)],
        (6, 4, 2),
        [3],
    ),
    "pools": (apply_pools, [(2, 2)], (5, 7, 2), []),
    "embedding": (apply_embedding, [(40, 3)], (3,), []),
    "custom vjp": (lambda p, x: binarize(x @ p[0]) @ p[1], [(3, 4), (4,)], (3,), []),
    "checkpoint": (jax.checkpoint(jax.jit(lambda p, x: jnp.sin(x @ p[0]))), [(3, 2)], (3,), []),
}


@pytest.mark.parametrize("name", CASES)
def test_both_forms_of_a_layer_give_the_explicit_ntk(name, monkeypatch):
    apply, shapes, row_shape, other_indices = CASES[name]
    *params, x = sample_arrays(*shapes, (5, *row_shape))
    expected, dtype = compute_explicit_ntk(apply, params, x), np.dtype(float)
    rows, _ = models.validate_row_pair(apply, x, None, "x2", dtype)
    with use_precision():
        model = models.bind_model(apply, params, rows, dtype)
        analysis = analyze_model(model.function, len(x))
    assert analysis.other_indices == other_indices
    analysis.is_verified = True
    for is_factored in (True, False):
        monkeypatch.setattr(
            jacobian_factors, "_is_factored", lambda layer, _, f=is_factored: f or layer.is_lookup
        )
        clear_compiled_code()
        actual = ww.compute_empirical_ntk(apply, params, x, full=True)
        assert_kernels_match(actual.reshape(expected.shape), expected)
