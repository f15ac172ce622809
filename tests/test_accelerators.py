"""The code for accelerators, against dense NumPy algebra and the CPU's results."""

import pickle

import jax
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.core import devices
from widthwise.core.precision import use_precision
from widthwise.gp import cholesky
from widthwise.inference.tuning import compute_evidence_gradient
from widthwise.kernels import evaluators, matrix
from widthwise.mcmc import transition

pytestmark = pytest.mark.optimised(False)
X, Y, X_TEST = draw_normal(29, 4), draw_normal(29, 2, seed=1), draw_normal(6, 4, seed=2)


def put_on_device(*arrays):
    with use_precision():
        return jax.device_put(arrays)


def test_a_sharded_posterior_equals_a_dense_solve(request, monkeypatch, tmp_path):
    kernel = ww.kernel(ww.mlp(), np.concatenate([X, X_TEST]))
    noisy, cross = kernel[:29, :29] + 0.1 * np.eye(29), kernel[29:, :29]
    inverse = np.linalg.inv(noisy)
    accelerators = request.getfixturevalue("accelerators")
    # Two full tiles and a partial one.
    monkeypatch.setattr(cholesky, "MAX_BLOCK_SIZE", 12)
    monkeypatch.setattr(matrix, "MAX_CHUNK_SIDE", 12)
    x, x_test = put_on_device(X, X_TEST)
    post = ww.posterior(ww.mlp(), x, Y, noise=0.1)
    tiles = post._process.solver.export_arrays()
    for name in ("tile_0_0", "tile_1_0", "tile_1_1"):
        shapes = [shard.data.shape for shard in tiles[name].addressable_shards]
        assert shapes == [(12 // len(accelerators), 12)] * len(accelerators)
    post.save(tmp_path / "post")
    for copy in (post, ww.load(tmp_path / "post"), pickle.loads(pickle.dumps(post))):
        prediction = copy.predict(x_test, covariance=True)
        covariance = kernel[29:, 29:] - cross @ inverse @ cross.T
        assert type(prediction.mean) is type(prediction.covariance) is type(copy.x) is np.ndarray
        np.testing.assert_allclose(prediction.mean, cross @ inverse @ Y, atol=1e-11)
        np.testing.assert_allclose(prediction.covariance, covariance, atol=1e-11)
        np.testing.assert_allclose(prediction.variance[:, 0], covariance.diagonal(), atol=1e-11)
    variance = post.leave_one_out([20, 3]).variance[:, 0]
    np.testing.assert_allclose(variance + 0.1, 1 / inverse.diagonal()[[20, 3]], rtol=1e-10)
    expected = -np.sum(Y * (inverse @ Y)) / 2 - np.linalg.slogdet(2 * np.pi * noisy)[1]
    assert post.log_evidence == pytest.approx(expected, rel=1e-11)

    with pytest.raises(ww.WidthwiseError, match="Rows 2 and 17"):
        ww.posterior(ww.mlp(), X[np.r_[:17, 2, 18:29]], Y, noise=0)
    monkeypatch.setattr(devices, "has_capacity", lambda size: False)
    on_host = ww.posterior(ww.mlp(), x, Y, noise=0.1)
    assert isinstance(on_host._process.solver.export_arrays()["tile_1_0"], np.ndarray)
    np.testing.assert_allclose(on_host.predict(x_test).variance, prediction.variance, atol=1e-11)


def test_a_device_array_is_validated_in_place(monkeypatch):
    monkeypatch.setattr(devices, "get_accelerators", lambda: tuple(jax.local_devices()[:1]))
    x, invalid = put_on_device(X, np.where(np.arange(29)[:, None] == 7, np.inf, X))
    post = ww.posterior(ww.mlp(), x, Y, noise=0.1)
    assert post._x.unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
    with pytest.raises(ww.WidthwiseError, match=r"x_test has NaN or infinity.* row 7"):
        post.mean(invalid)


CONV = ww.Conv((3, 2), 1, "same", weight_var=1.7, bias_var=0.1)


@pytest.mark.parametrize(
    "layers",
    [
        (CONV, ww.ReLU(), ww.Conv((2, 2), 2, "circular"), ww.Erf(), ww.Flatten()),
        (CONV, ww.ReLU(), ww.AvgPool((2, 2)), ww.Conv((2, 1)), ww.GlobalAvgPool()),
    ],
    ids=["flattened", "pooled"],
)
def test_fused_convolutions_equal_the_cpus(layers, request, monkeypatch):
    net, x = ww.Sequential(*layers, ww.Dense()), draw_normal(6, 5, 4, 2)
    expected = ww.kernel(net, x, kind="ntk")
    request.getfixturevalue("accelerators")
    monkeypatch.setattr(evaluators, "MAX_CHUNK_SIDE", 4)
    kernel = matrix.Kernel(net, x, "ntk")
    actual = kernel.bind(*put_on_device(x) * 2).compute_block()
    assert isinstance(actual, jax.Array)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-11)


def test_a_table_on_the_device_falls_back_to_the_rule_outside_its_domain(request):
    net, x = ww.mlp(80), (draw_normal(600, 40) + 0.5) * np.linspace(0.5, 1, 600)[:, None]
    rows = np.concatenate([30 * x[:2], x[:60]])
    expected = ww.kernel(net, rows, x[:70])
    request.getfixturevalue("accelerators")
    plan = matrix.Kernel(net, x).create_plan(*put_on_device(x, x))
    assert plan.table is not None
    np.testing.assert_allclose(plan.compute_block(rows, x[:70]), expected, rtol=1e-8)


def test_tuning_and_gradient_flow_equal_the_cpus(request):
    def compute_results():
        flows = [ww.gradient_flow(ww.mlp(), X, Y, X_TEST, time=time) for time in (None, 30)]
        gradient = compute_evidence_gradient(ww.mlp(), X, Y, 0.3, relative_jitter=0.01)
        return [*gradient, *(flow.mean for flow in flows), *(flow.variance for flow in flows)]

    expected = compute_results()
    request.getfixturevalue("accelerators")
    for actual, reference in zip(compute_results(), expected, strict=True):
        np.testing.assert_allclose(actual, reference, rtol=1e-8)


def test_sharded_chains_stay_on_the_devices_and_equal_the_cpus(request, monkeypatch, tmp_path):
    options = {"width": 4, "noise": 0.1, "steps": 64, "step_size": 1e-3, "chains": 4}
    expected = ww.train(ww.mlp(), X, Y, X_TEST, **options)
    accelerators, run_block = request.getfixturevalue("accelerators"), transition._run_block
    shardings = []

    def record_sharding(*arguments):
        states, block = run_block(*arguments)
        shardings.append(max(jax.tree.leaves(states), key=np.size).sharding)
        return states, block

    monkeypatch.setattr(transition, "_run_block", record_sharding)
    run = ww.train(ww.mlp(), *put_on_device(X, Y, X_TEST), checkpoint=tmp_path / "run", **options)
    assert shardings[-1].is_fully_replicated == (len(accelerators) == 1)
    assert {type(leaf) for leaf in jax.tree.leaves(run.params)} == {np.ndarray}
    # The noise is generated in float32.
    np.testing.assert_allclose(run.mean, expected.mean, atol=1e-5)


@pytest.mark.parametrize(
    ("net", "shape"), [(ww.neural_ode(), (3,)), (ww.cnn(1, pooled=True), (4, 4, 5))]
)
def test_the_pure_kernel_and_its_gradient_never_use_tf32(net, shape):
    gradient = jax.jit(jax.grad(lambda x: net.kernel(x).sum()))
    text = gradient.lower(np.ones((2, *shape), np.float32)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
