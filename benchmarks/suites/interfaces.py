"""Other public functions, at small and odd sizes and on networks that were not optimised for."""

import data
import numpy as np
from harness import Row, create_speedup_row, measure, measure_peer
from suites.dense import measure_neural_tangents, prepare_kernel

import widthwise as ww

VARIANCES = {"weight_var": 2.0, "bias_var": 0.1}


def prepare_residual_kernel(n, kind):
    dense, x = ww.Dense(**VARIANCES), data.make_regression_data(n)[0]
    block = ww.Residual(ww.LayerNorm(), ww.LeakyReLU(0.2), dense)
    net = ww.Sequential(dense, block, block, block, ww.Abs(), dense)
    return lambda: data.subsample_matrix(ww.kernel(net, x, kind=kind))


def prepare_jitted_kernel(n, gradient):
    import jax

    jax.config.update("jax_enable_x64", True)
    return data.prepare_jitted_kernel(jax, ww.mlp(3).kernel, n, gradient)


def prepare_regression(n, kind, time=None):
    net, (x, y) = ww.mlp(3), data.make_regression_data(n)
    x_test = data.make_regression_data(n, seed=1)[0]

    def call():
        if kind == "nngp":
            prediction = ww.posterior(net, x, y, noise=0.01).predict(x_test)
        else:
            prediction = ww.gradient_flow(net, x, y, x_test, time=time, ridge=0.01)
        return np.column_stack([prediction.mean, prediction.variance[:, 0]])

    return call


def prepare_signal_kernel(n):
    layers = (ww.Conv((5,), 2, "same", **VARIANCES), ww.GELU()) * 2
    net, x = ww.Sequential(*layers, ww.GlobalAvgPool(), ww.Dense(**VARIANCES)), data.make_signals(n)
    return lambda: data.subsample_matrix(ww.kernel(net, x))


def prepare_estimator(n):
    from widthwise.sklearn import NetworkRegressor

    (x, y), x_test = data.make_regression_data(n, 1), data.make_regression_data(n, seed=1)[0]
    return lambda: NetworkRegressor().fit(x, y[:, 0]).predict(x_test, return_std=True)[0]


def prepare_linear_algebra(n):
    """Do the estimator's linear algebra alone. It fits the noise on at most 2,000 points."""
    from scipy import linalg

    x = data.make_regression_data(n)[0]

    def call():
        gram = x @ x.T + np.eye(n)
        linalg.eigh(gram[:2000, :2000], driver="evd")
        return linalg.solve_triangular(linalg.cholesky(gram, lower=True), x @ x.T, lower=True)[0]

    return call


def compare_with_neural_tangents(label, workload, target, repeats, tolerance, **arguments):
    timing = measure(workload, repeats, **arguments)
    peer = measure_peer("neural_tangents", workload.__name__, repeats, **arguments)
    return create_speedup_row(label, timing, "Neural Tangents", peer, target, tolerance)


def generate_rows(options):
    workloads = {
        "`ww.kernel`, residual, LayerNorm, leaky ReLU": (prepare_residual_kernel, {"kind": "nngp"}),
        "Its NTK": (prepare_residual_kernel, {"kind": "ntk"}),
        "`net.kernel` under `jit`, relu, depth 3": (prepare_jitted_kernel, {"gradient": False}),
        "Its gradient with respect to the inputs": (prepare_jitted_kernel, {"gradient": True}),
        "`posterior` and `predict` at n points": (prepare_regression, {"kind": "nngp"}),
        "`gradient_flow` at a finite time": (prepare_regression, {"kind": "ntk", "time": 100.0}),
        "`gradient_flow` at infinite time": (prepare_regression, {"kind": "ntk"}),
    }
    for n, target, repeats in ((50, 1, 100), (3001, 2, 1)):
        for label, (workload, arguments) in workloads.items():
            yield compare_with_neural_tangents(
                f"{label}, n = {n:,}", workload, target, repeats, 1e-6, n=n, **arguments
            )
    for n, target in ((7, 1), (203, 2)):
        label = f"Strided 1-D convolutions with GELU, pooled, n = {n}"
        yield compare_with_neural_tangents(label, prepare_signal_kernel, target, 3, 1e-9, n=n)
    label, sine = "Kernel, 3,001 × 784, sin, depth 5", {"n": 3001, "depth": 5, "activation": "sin"}
    timing, peer = measure(prepare_kernel, **sine), measure_neural_tangents([0], **sine)
    yield create_speedup_row(label, timing, "Neural Tangents", peer, 2, 1e-9)
    for n in (50, 3001):
        timing, limit = measure(prepare_estimator, 1, n=n), measure(prepare_linear_algebra, 1, n=n)
        label = f"`NetworkRegressor` fit and predict, n = {n:,}: time over limit"
        ratio = timing.warm_seconds / limit.warm_seconds
        yield Row(label, timing, f"products and factorisations {limit}", ratio)
