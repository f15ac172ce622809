"""`ww.compute_empirical_ntk` against explicit Jacobians, and its handling of models and inputs."""

import tracemalloc
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import widthwise as ww
from tests.training.helpers import (
    apply_mlp,
    apply_normalized,
    assert_kernels_match,
    average_outputs,
    compute_explicit_ntk,
    create_mlp_problem,
    sample_arrays,
)
from widthwise.core.compilation import compilation_timer
from widthwise.core.precision import use_precision
from widthwise.training import jacobian_factors

pytestmark = pytest.mark.optimised(False)
PARAMS, X, X2 = create_mlp_problem()


@pytest.mark.parametrize("tile_size", [None, 1, 3, 7])
@pytest.mark.parametrize("x2", [None, X2], ids=["one set", "two sets"])
def test_any_tile_size_gives_the_explicit_ntk(tile_size, x2):
    expected = compute_explicit_ntk(apply_mlp, PARAMS, X, x2)
    compute = partial(ww.compute_empirical_ntk, apply_mlp, PARAMS, X, x2, tile_size=tile_size)
    mean, full = compute(), compute(full=True)
    assert_kernels_match(mean, average_outputs(expected))
    assert_kernels_match(full, expected)
    if x2 is None:
        assert (mean == mean.T).all()
        assert (full == full.transpose(1, 0, 3, 2)).all()


@pytest.mark.parametrize("full", [False, True])
def test_little_memory_splits_the_outputs_and_the_rows(full, monkeypatch):
    def apply(params, x):
        # Two positions share the second weight, and the gain has an explicit Jacobian.
        return (jnp.tanh(x @ params[0]).reshape(-1, 2, 40) @ params[1]).sum(1)[:, :5] * params[2]

    *params, x = sample_arrays((3, 80), (40, 30), (5,), (23, 3))
    monkeypatch.setattr(jacobian_factors, "PANEL_BYTES", 30_000)
    monkeypatch.setattr(jacobian_factors, "_MAX_GRAM_ENTRIES", 20)
    shapes, compute_panel = set(), jacobian_factors.TiledTangentKernel._compute_panel

    def record_shape(self, model, rows, projections):
        shapes.add((len(rows), len(projections)))
        return compute_panel(self, model, rows, projections)

    monkeypatch.setattr(jacobian_factors.TiledTangentKernel, "_compute_panel", record_shape)
    expected = compute_explicit_ntk(apply, params, x)
    actual = ww.compute_empirical_ntk(apply, params, x, full=full)
    assert_kernels_match(actual, expected if full else average_outputs(expected))
    assert all(row_count < 23 and output_count < 5 for row_count, output_count in shapes)


def test_a_wide_dense_layer_needs_no_jacobian():
    *params, x = sample_arrays((500, 400), (400,), (400, 3), (3,), (200, 500))
    ww.compute_empirical_ntk(apply_mlp, params, x)
    tracemalloc.start()
    ww.compute_empirical_ntk(apply_mlp, params, x)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The first layer's Jacobian takes 4.8 MB for each row.
    assert peak_bytes < 200 * 100_000


def test_accelerators_give_the_same_kernel(accelerators):
    expected = compute_explicit_ntk(apply_mlp, PARAMS, X)
    assert_kernels_match(ww.compute_empirical_ntk(apply_mlp, PARAMS, X, full=True), expected)


def create_masked_sequences(seed, length):
    x, mask = sample_arrays((4, length, 2), seed=seed)[0], np.tri(4, length, 1, dtype=bool)
    return ww.Inputs(np.where(mask[..., None], x, np.nan), mask)


NETWORKS = {
    "cnn": (lambda: ww.cnn(2, pooled=True), *sample_arrays((3, 4, 4, 2), (2, 4, 4, 2))),
    "resnet": (ww.resnet, X, X2),
    "masked rnn": (ww.rnn, create_masked_sequences(0, 5), create_masked_sequences(1, 3)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_librarys_networks_give_the_explicit_ntk(name):
    create_network, x, x2 = NETWORKS[name]
    net = create_network()
    with use_precision():
        params = jax.jit(partial(net.init, width=3, outputs=2))(jax.random.key(0), x)
    expected = average_outputs(compute_explicit_ntk(net.apply, params, x, x2))
    assert_kernels_match(ww.compute_empirical_ntk(net.apply, params, x, x2), expected)


def test_an_equinox_module_keeps_its_functions_and_settings():
    with use_precision():
        mlp = eqx.nn.MLP(3, 2, 4, 1, jax.nn.gelu, key=jax.random.key(0))
    model = eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.3, inference=True), eqx.nn.Lambda(jnp.sin)])

    def apply(model, x):
        return jax.vmap(model)(x)

    expected = average_outputs(compute_explicit_ntk(apply, model, X))
    assert_kernels_match(ww.compute_empirical_ntk(apply, model, X), expected)


def test_params_and_inputs_can_be_mixed_pytrees():
    def apply(params, x):
        assert params["name"] == "model"
        hidden = x["values"][:, params["columns"]] * params["table"][x["labels"]]
        return (params["gain"] * hidden).sum(1, keepdims=True).squeeze()

    params = {"name": "model", "columns": np.array([2, 0]), "table": X2[:, :2], "gain": 2.0}
    x = {"values": X.tolist(), "labels": np.arange(len(X)) % 3}
    values, labels = X[:, [2, 0]], x["labels"]
    by_gain = (values * X2[labels, :2]).sum(1)
    expected = 4 * (labels[:, None] == labels) * (values @ values.T) + np.outer(by_gain, by_gain)
    assert_kernels_match(ww.compute_empirical_ntk(apply, params, x, full=True), expected)


def test_the_precision_follows_dtype_and_not_the_arguments():
    params, x = jax.tree.map(lambda array: jnp.asarray(array, np.float32), (PARAMS, X))
    widened = jax.tree.map(lambda array: np.asarray(array, float), (params, x))
    expected = average_outputs(compute_explicit_ntk(apply_mlp, *widened))
    assert_kernels_match(ww.compute_empirical_ntk(apply_mlp, params, x), expected)
    single = ww.compute_empirical_ntk(apply_mlp, PARAMS, X, dtype=np.float32)
    assert single.dtype == np.float32
    assert_kernels_match(single, expected, 1e-5)


DROPOUT_NET = ww.Sequential(ww.Dense(), ww.ReLU(), ww.Dropout(0.4), ww.Dense())
ZERO_READOUT = [*PARAMS[:2], 0 * PARAMS[2], 0 * PARAMS[3]]
COUPLED_MODELS = {
    "batch normalisation": lambda: (apply_normalized, PARAMS),
    "zero outputs": lambda: (apply_normalized, ZERO_READOUT),
    "fixed batch size": lambda: (lambda p, x: apply_mlp(p, x * X), PARAMS),
    "dropout": lambda: (DROPOUT_NET.apply, DROPOUT_NET.init(jax.random.key(0), X, width=16)),
    # Only a row outside the evenly spaced probes is affected.
    "one row": lambda: (lambda p, x: apply_mlp(p, x / jnp.maximum(x[:, 0].max(), 5)), PARAMS),
}


@pytest.mark.parametrize("name", COUPLED_MODELS)
def test_rows_that_depend_on_their_batch_give_its_ntk_or_an_error(name):
    with use_precision():
        apply, params = COUPLED_MODELS[name]()
    x = X.copy()
    x[2, 0] = 9
    expected = compute_explicit_ntk(apply, params, x)
    assert_kernels_match(ww.compute_empirical_ntk(apply, params, x), average_outputs(expected))
    assert_kernels_match(ww.compute_empirical_ntk(apply, params, x, full=True), expected)
    with pytest.raises(ww.WidthwiseError, match="depends on the other rows"):
        ww.compute_empirical_ntk(apply, params, x, x)


def test_a_centred_model_is_not_taken_for_a_coupled_one():
    def apply(params, x):
        return apply_mlp(params, x) - apply_mlp(PARAMS, x)

    expected = average_outputs(compute_explicit_ntk(apply_mlp, PARAMS, X, X2))
    assert_kernels_match(ww.compute_empirical_ntk(apply, PARAMS, X, X2), expected)


@pytest.mark.parametrize("kind", ["closure", "jitted closure", "derivative rule"])
def test_a_changed_value_that_the_model_reads_changes_the_kernel(kind):
    state = {}

    def apply(weight, x):
        if kind == "derivative rule":
            identity = jax.custom_jvp(lambda u: u)
            identity.defjvps(lambda tangent, *_: state["scale"][0] * tangent)
            return identity(x @ weight)
        scale = (jax.jit if kind == "jitted closure" else partial)(lambda u: state["scale"] * u)
        return scale(x @ weight)

    for factor in (2.0, 3.0):
        state["scale"] = np.full(2, factor)
        assert_kernels_match(ww.compute_empirical_ntk(apply, X2.T[:, :2], X), factor**2 * X @ X.T)


def test_new_weights_hyperparameters_and_sizes_do_not_recompile():
    nets, x = [ww.mlp(weight_var=value) for value in (1.0, 3.0)], np.vstack([X, X2])
    params = [nets[0].init(jax.random.key(seed), x, width=4) for seed in (0, 1)]
    ww.compute_empirical_ntk(nets[0].apply, params[0], X)
    seconds = compilation_timer.seconds
    actual = ww.compute_empirical_ntk(nets[1].apply, params[1], x)
    assert compilation_timer.seconds == seconds
    widened = jax.tree.map(lambda array: np.asarray(array, float), params[1])
    assert_kernels_match(actual, average_outputs(compute_explicit_ntk(nets[1].apply, widened, x)))


def test_the_kernel_works_in_a_posterior():
    kernel, y = partial(ww.compute_empirical_ntk, apply_mlp, PARAMS), np.sin(X[:, 0])
    expected = kernel(X2, X) @ np.linalg.solve(kernel(X) + 0.1 * np.eye(len(X)), y)
    np.testing.assert_allclose(ww.posterior(kernel, X, y, noise=0.1).mean(X2), expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"apply": ww.mlp()}, "apply must be a function"),
        ({"apply": lambda p, x: (apply_mlp(p, x), 0)}, "must return one array"),
        ({"apply": lambda p, x: apply_mlp(p, x).argmax(1)}, "real floating-point outputs"),
        ({"apply": lambda p, x: apply_mlp(p, x).sum()}, r"shape \(\) for 11 rows"),
        ({"apply": lambda p, x: p[0].T @ x}, "(?s)failed.*jax.vmap"),
        ({"params": {"count": 3}}, "no floating-point array"),
        ({"params": [1j * array for array in PARAMS]}, "must be real"),
        ({"params": [np.nan * array for array in PARAMS]}, "NaN or infinity"),
        ({"x": np.where(X > 1, np.nan, X)}, "x has NaN"),
        ({"x": X[:0]}, "x is empty"),
        ({"x": (X, X2)}, r"\[4, 11\] rows"),
        ({"x2": X2[:, :2]}, "Each row of x2"),
        ({"x": np.zeros((10**6, 3))}, "store_empirical_ntk"),
        ({"tile_size": 0}, "tile_size must be"),
    ],
)
def test_invalid_arguments_are_explained(arguments, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        ww.compute_empirical_ntk(**{"apply": apply_mlp, "params": PARAMS, "x": X} | arguments)
