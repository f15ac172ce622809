"""Gradient flow at infinite width."""

import jax
import numpy as np
import optax
import pytest
from scipy.linalg import expm, get_lapack_funcs

import widthwise as ww
from tests.helpers import assert_within_errors, draw_normal, load_reference
from tests.training.dynamics_helpers import DROPOUT_NET, SEQUENCES, TEST_SEQUENCES
from widthwise.numerics import linalg

pytestmark = pytest.mark.optimised(False)
NET, X, Y = ww.mlp(2), draw_normal(60, 3), draw_normal(60, 2, seed=1)
X_TEST, Y_TEST = draw_normal(7, 3, seed=2), draw_normal(7, 2, seed=3)


@pytest.mark.optimised(True)
def test_gradient_flow_agrees_with_trained_wide_networks():
    net, x, y, x_test = (
        ww.mlp(1, "erf"),
        draw_normal(5, 3),
        draw_normal(5, 2, seed=1),
        draw_normal(3, 3, seed=2),
    )
    rate, steps, network_count = 0.05, 60, 300
    # Half the mean squared error, so the optimiser's rate is halved.
    optimizer = optax.sgd(rate / 2)

    def train_network(key):
        def step(params, _):
            gradient = jax.grad(lambda p: ((net.apply(p, x) - y) ** 2).mean())(params)
            return optax.apply_updates(
                params, optimizer.update(gradient, optimizer.init(params))[0]
            ), None

        start = net.init(key, x, width=512, outputs=2)
        return net.apply(jax.lax.scan(step, start, length=steps)[0], x_test)

    outputs = np.asarray(
        jax.jit(lambda k: jax.lax.map(train_network, k))(
            jax.random.split(jax.random.key(0), network_count)
        )
    )
    flow = ww.gradient_flow(net, x, y, x_test, time=rate * steps)
    assert_within_errors(outputs.mean(axis=0), np.sqrt(flow.variance / network_count), flow.mean)
    assert_within_errors(
        outputs.var(axis=0), flow.variance * np.sqrt(2 / network_count), flow.variance
    )


def test_gradient_flow_runs_from_the_prior_to_interpolation():
    net, x, y = ww.mlp(2), draw_normal(5, 3), draw_normal(5, seed=1)
    start = ww.gradient_flow(net, x, y, x, time=0)
    assert not start.mean.any()
    np.testing.assert_allclose(start.variance, ww.kernel(net, x).diagonal())
    x_test = draw_normal(4, 3, seed=2)
    late, last = (ww.gradient_flow(net, x, y, x_test, time=time) for time in (1e6, None))
    np.testing.assert_allclose([last.mean, last.variance], [late.mean, late.variance], rtol=1e-9)
    # A repeated input is fitted to the average of its targets.
    end = ww.gradient_flow(net, np.vstack([x, x[:1]]), np.r_[y, y[0] + 2], x)
    np.testing.assert_allclose(end.mean, y + np.eye(5)[0], atol=1e-10)
    np.testing.assert_allclose(end.variance, 0, atol=1e-10)


@pytest.mark.default_compiler
@pytest.mark.parametrize(
    "case", load_reference("gradient-flow"), ids=lambda case: str(case["time"])
)
def test_gradient_flow_agrees_with_neural_tangents(case):
    net = ww.cnn(1, size=(2,), weight_var=2.0, bias_var=0.1)
    flow = ww.gradient_flow(
        net, case["x"], case["y"], case["x_test"], time=case["time"], ridge=case["ridge"]
    )
    np.testing.assert_allclose(flow.mean, case["mean"], rtol=1e-7)
    np.testing.assert_allclose(flow.variance[:, 0], case["variance"], rtol=1e-7)


@pytest.mark.parametrize("time", [None, 1e4])
def test_gradient_flow_in_float32_gives_the_float64_result(time):
    x, x_test = np.linspace(-10 * np.pi, 10 * np.pi, 15), np.linspace(-30, 30, 41)
    single, double = (
        ww.gradient_flow(ww.mlp(), x, np.sin(x), x_test, time=time, dtype=dtype)
        for dtype in ("float32", "float64")
    )
    assert single.mean.dtype == single.variance.dtype == np.float32
    np.testing.assert_allclose(single.mean, double.mean, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("size", [100, 32_766, 32_767, 60_000])
def test_the_eigensolvers_workspace_does_not_overflow(size):
    driver = linalg.choose_eigh_driver(size)
    workspace, _, status = get_lapack_funcs(f"sy{driver}_lwork", dtype=np.float64)(size)
    required = {"evd": 1 + 6 * size + 2 * size**2, "evr": 26 * size}[driver]
    assert status == 0 and required <= workspace < 2**31


def test_the_eigensolver_for_large_sizes_gives_the_same_flow(monkeypatch):
    problem = ww.mlp(), draw_normal(40, 3), draw_normal(40, seed=1), draw_normal(5, 3, seed=2)
    expected, driver = ww.gradient_flow(*problem, time=30), linalg.choose_eigh_driver(40_000)
    monkeypatch.setattr(linalg, "choose_eigh_driver", lambda size: driver)
    np.testing.assert_allclose(ww.gradient_flow(*problem, time=30).mean, expected.mean)


def assert_matches_propagators(curves, propagators, ridge=0.0, net=NET, x=X, x_test=X_TEST):
    """Compare with dense algebra. A propagator maps the initial residuals to those at one time."""
    n, ntk, nngp = len(x), ww.kernel(net, x, kind="ntk"), ww.kernel(net, x)
    cross = ww.kernel(net, x_test, x)
    prior = np.block([[nngp, cross.T], [cross, ww.kernel(net, x_test)]])
    features = np.vstack([ntk, ww.kernel(net, x_test, x, kind="ntk")])
    y, y_test = Y[:n], Y_TEST[: len(x_test)]
    for index, propagator in enumerate(propagators):
        smoother = features @ np.linalg.solve(ntk + ridge * np.eye(n), np.eye(n) - propagator)
        operator = np.eye(len(prior)) - smoother @ np.eye(n, len(prior))
        mean, covariance = smoother @ y, operator @ prior @ operator.T
        errors = (mean - np.vstack([y, y_test])) ** 2 + covariance.diagonal()[:, None]
        expected = {
            "mean": mean[n:],
            "variance": np.repeat(covariance.diagonal()[n:, None], 2, axis=1),
            "covariance": covariance[n:, n:],
            "train_loss": errors[:n].mean(),
            "test_loss": errors[n:].mean(),
        }
        for name, value in expected.items():
            if name != "covariance" or curves.covariance is not None:
                np.testing.assert_allclose(getattr(curves, name)[index], value, 1e-9, 1e-10)


def compute_rate_matrix(ridge=0.0, net=NET, x=X):
    return (ww.kernel(net, x, kind="ntk") + ridge * np.eye(len(x))) / (2 * len(x))


@pytest.mark.parametrize("covariance", [False, True])
@pytest.mark.parametrize(("count", "ridge"), [(1, 0.1), (3, 0.1), (100, 0.0)])
def test_an_array_of_times_matches_the_matrix_exponential(count, ridge, covariance):
    times = np.random.default_rng(0).permutation(np.r_[5, 0, np.geomspace(0.01, 1e5, 98)][:count])
    options = {"y_test": Y_TEST, "time": times, "ridge": ridge, "covariance": covariance}
    curves, rates = ww.gradient_flow(NET, X, Y, X_TEST, **options), compute_rate_matrix(ridge)
    assert curves.mean.shape == (count, 7, 2) and (curves.covariance is not None) == covariance
    assert_matches_propagators(curves, [expm(-time * rates) for time in times], ridge)


@pytest.mark.parametrize("fraction", [1e-6, 0.9, 1.05])
def test_discrete_steps_match_powers_of_the_update_matrix(fraction):
    rates, steps = compute_rate_matrix(0.01), np.arange(100)
    limit = 2 / np.linalg.eigvalsh(rates)[-1]
    options = {"y_test": Y_TEST, "learning_rate": fraction * limit, "ridge": 0.01}
    curves = ww.gradient_flow(NET, X, Y, X_TEST, steps=steps, **options)
    update = np.eye(len(X)) - fraction * limit * rates
    assert_matches_propagators(curves, [np.linalg.matrix_power(update, k) for k in steps], 0.01)
    assert curves.max_learning_rate == pytest.approx(limit, rel=1e-12)
    # A time between two steps is rounded to the nearest.
    rounded = ww.gradient_flow(NET, X, Y, X_TEST, time=6.8 * fraction * limit, **options)
    assert rounded.steps == 7 and rounded.time == curves.time[7]
    np.testing.assert_allclose(rounded.mean, curves.mean[7], atol=1e-12)


@pytest.mark.parametrize("n", [60, 200])
def test_convergence_without_eigenvectors_equals_an_infinite_time(n):
    problem = NET, draw_normal(n, 3), draw_normal(n, seed=1), X_TEST
    options = {"ridge": 0.01, "covariance": True, "y_test": Y_TEST[:, 0]}
    actual = ww.gradient_flow(*problem, **options)
    expected = ww.gradient_flow(*problem, time=[1, np.inf], **options)
    assert actual.max_learning_rate == pytest.approx(expected.max_learning_rate, rel=1e-10)
    for name in ("mean", "variance", "covariance", "test_loss"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name)[1], atol=1e-10)


def test_conflicting_targets_of_a_repeated_input_stay_in_the_training_loss():
    x, y = np.vstack([X[:5], X[:1]]), np.r_[Y[:5, 0], Y[0, 0] + 2]
    curves = ww.gradient_flow(NET, x, y, x, y_test=y, time=[0, 3, np.inf])
    np.testing.assert_allclose(curves.train_loss, curves.test_loss)
    assert curves.train_loss[-1] == pytest.approx(2 / 6)


def test_batches_of_test_points_give_the_same_curves():
    x_test = np.tile(X_TEST, (150, 1))
    whole, first = (ww.gradient_flow(NET, X, Y, rows, time=[1, 9]) for rows in (x_test, X_TEST))
    np.testing.assert_allclose(whole.mean[:, -7:], first.mean)
    np.testing.assert_allclose(whole.variance[:, -7:], first.variance)


@pytest.mark.parametrize("covariance", [False, True])
@pytest.mark.parametrize(
    ("net", "x", "x_test"),
    [(DROPOUT_NET, X[:7], X[:7].copy()), (ww.rnn(), SEQUENCES, TEST_SEQUENCES)],
    ids=["dropout", "masks"],
)
def test_dropout_and_masks_reach_every_kernel(net, x, x_test, covariance):
    options = {"y_test": Y_TEST[: len(x_test)], "time": [1, 30], "covariance": covariance}
    curves = ww.gradient_flow(net, x, Y[: len(x)], x_test, **options)
    propagators = [expm(-time * compute_rate_matrix(0, net, x)) for time in (1, 30)]
    assert_matches_propagators(curves, propagators, 0, net, x, x_test)


def test_with_dropout_the_training_inputs_as_test_inputs_are_new_examples():
    same, copied = (ww.gradient_flow(DROPOUT_NET, X, Y, rows) for rows in (X, X.copy()))
    np.testing.assert_allclose([same.mean, same.variance], [copied.mean, copied.variance])


def test_a_kernel_function_replaces_the_network():
    def compute_kernel(x1, x2, kind):
        return ww.kernel(NET, x1, x2, kind=kind)

    curves = ww.gradient_flow(compute_kernel, X, Y, X_TEST, y_test=Y_TEST, time=[1, 30])
    assert_matches_propagators(curves, [expm(-time * compute_rate_matrix()) for time in (1, 30)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": [1, -1]}, "time must not be negative"),
        ({"time": [1, np.nan]}, "without NaN"),
        ({"time": []}, "non-empty"),
        ({"time": np.ones((2, 2))}, "one-dimensional"),
        ({"time": "late"}, "time must be a number"),
        ({"time": 1, "steps": 2, "learning_rate": 0.1}, "not both"),
        ({"steps": 2}, "needs a learning_rate"),
        ({"steps": [1.5], "learning_rate": 0.1}, "whole numbers"),
        ({"steps": 2, "learning_rate": 0}, "learning_rate must be positive"),
        ({"learning_rate": 100}, "largest stable learning rate is"),
        ({"steps": [1, 10**6], "learning_rate": 100}, "largest stable learning rate is"),
        ({"steps": 20, "learning_rate": 100, "dtype": "float32"}, "overflow float32"),
        ({"y_test": Y_TEST[:, 0]}, r"y_test has shape \(7,\)"),
        ({"net": lambda x1, x2: x1 @ x2.T}, "kind"),
        ({"net": lambda x1, x2, kind: np.abs(x1[:, :1] - x2[:, 0])}, "semi-definite"),
        ({"net": "mlp"}, "net must be a network"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        ww.gradient_flow(**{"net": NET, "x": X, "y": Y, "x_test": X_TEST} | options)
