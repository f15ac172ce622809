"""Ordinary training against gradient flow."""

import jax
import numpy as np
import optax
import pytest

import widthwise as ww
from tests.helpers import assert_within_errors, draw_normal
from tests.training.dynamics_helpers import DROPOUT_NET, SEQUENCES, TEST_SEQUENCES

pytestmark = pytest.mark.optimised(False)
X, Y = draw_normal(6, 3), draw_normal(6, 2, seed=1)
X_TEST, Y_TEST = draw_normal(3, 3, seed=2), draw_normal(3, 2, seed=3)


@pytest.mark.parametrize("output_count", [1, 3])
def test_sgd_follows_gradient_flow_at_learning_rate_times_steps(output_count):
    # A linear network is its own infinite-width limit. Its outputs are affine in the targets, so
    # the difference between two runs from one seed is the mean over initialisations.
    net, rate, steps = ww.Sequential(ww.Dense(weight_var=1.5, bias_var=0.3)), 1e-3, 1000
    x, y, x_test = (
        draw_normal(8, 3),
        draw_normal(8, output_count, seed=1),
        draw_normal(4, 3, seed=2),
    )
    fitted, baseline = (
        ww.descend(net, x, targets, x_test, width=1, steps=steps, optimizer=optax.sgd(rate)).outputs
        for targets in (y, 0 * y)
    )
    expected = ww.gradient_flow(net, x, y, x_test, time=rate * steps).mean
    np.testing.assert_allclose(fitted - baseline, expected, atol=1e-3 * np.abs(expected).max())


def test_losses_are_the_mean_squared_error():
    x, y = draw_normal(8, 3), draw_normal(8, 2, seed=1)
    descent = ww.descend(ww.mlp(), x, y, x, width=4, steps=20, optimizer=optax.sgd(0.0))
    np.testing.assert_allclose(descent.losses, np.full(20, np.mean((descent.outputs - y) ** 2)))


def assert_follows_gradient_flow(net, x, x_test, *, width, ensemble_size, seed=0):
    """Train at half the largest stable learning rate, where steps differ from continuous time."""
    problem = net, x, Y[: len(x)], x_test
    rate = ww.gradient_flow(*problem).max_learning_rate / 2
    options = {"y_test": Y_TEST, "time": rate * np.array([0, 1, 4, 16]), "learning_rate": rate}
    expected = ww.gradient_flow(*problem, **options)
    options |= {"width": width, "ensemble_size": ensemble_size, "seed": seed}
    curves = ww.descend(*problem, **options).curves
    np.testing.assert_array_equal([curves.time, curves.steps], [expected.time, expected.steps])
    for name in ("mean", "variance", "train_loss", "test_loss"):
        error = getattr(curves, f"{name}_error")
        assert_within_errors(getattr(curves, name), error, getattr(expected, name), sigmas=4.5)
    # The errors are right, and small enough to expose a wrong factor.
    np.testing.assert_allclose(curves.mean_error**2 * ensemble_size, expected.variance, rtol=0.5)
    assert (curves.train_loss_error < 0.1 * expected.train_loss).all()


@pytest.mark.optimised(True)
def test_an_ensemble_of_width_2048_follows_the_predicted_curves():
    assert_follows_gradient_flow(ww.mlp(), X, X_TEST, width=2048, ensemble_size=400)


@pytest.mark.optimised(True)
def test_an_ensemble_with_dropout_follows_the_predicted_curves():
    # The test points equal training points, but must have their own masks.
    assert_follows_gradient_flow(DROPOUT_NET, X, X[:3], width=1024, ensemble_size=300)


def test_minibatches_keep_each_points_dropout_mask():
    # Masks that followed a point's index in its minibatch would prevent interpolation.
    options = {"width": 64, "steps": [3000], "batch_size": 2, "learning_rate": 0.1}
    assert ww.descend(DROPOUT_NET, X, Y, X, **options).curves.train_loss < 1e-3


def test_training_on_masked_sequences_equals_training_on_their_averages():
    sets, options = (SEQUENCES, TEST_SEQUENCES), {"width": 8, "steps": 20, "batch_size": 3}
    x, x_test = (inputs.x.sum(axis=1) / inputs.mask.sum(axis=1)[:, None] for inputs in sets)
    expected = ww.descend(ww.mlp(), x, Y, x_test, **options)
    net = ww.Sequential(ww.GlobalAvgPool(), ww.mlp())
    actual = ww.descend(net, SEQUENCES, Y, TEST_SEQUENCES, **options)
    np.testing.assert_allclose(actual.outputs, expected.outputs)


@pytest.mark.optimised(True)
def test_training_diverges_just_above_the_largest_stable_learning_rate():
    problem = ww.mlp(), X, Y, X_TEST
    limit = ww.gradient_flow(*problem).max_learning_rate
    # A network's own limit differs from that of infinite width by about 1% here.
    below, above = (
        ww.descend(*problem, width=2**16, steps=64, learning_rate=factor * limit).losses
        for factor in (0.95, 1.05)
    )
    assert below.max() == below[0] and below[-1] < 0.2 * below[0]
    # The growth ends once the NTK has shrunk, at a loss that is proportional to the width.
    assert above.max() > 10 * above[0]


def test_a_linear_network_has_exactly_the_largest_stable_learning_rate():
    problem = ww.Sequential(ww.Dense(weight_var=1.5, bias_var=0.3)), X, Y, X_TEST
    limit = ww.gradient_flow(*problem).max_learning_rate
    below, above = (
        ww.descend(*problem, width=1, steps=5000, learning_rate=factor * limit).losses
        for factor in (0.999, 1.001)
    )
    assert below[-1] < below[0] and above[-1] > 1e4 * above[0]
    with pytest.raises(ww.WidthwiseError, match="diverged"):
        ww.descend(*problem, width=1, steps=5000, learning_rate=1.1 * limit)


def test_recording_and_the_ensemble_size_do_not_change_a_networks_path():
    net, options = ww.mlp(), {"width": 4, "batch_size": 3, "learning_rate": 0.2}
    single = ww.descend(net, X, Y, X_TEST, steps=40, **options)
    options |= {"steps": [40, 0, 7, 7], "ensemble_size": 3, "y_test": Y_TEST}
    ensemble = ww.descend(net, X, Y, X_TEST, **options)
    assert single.curves is None and ensemble.curves.steps.tolist() == [40, 0, 7, 7]
    np.testing.assert_array_equal(ensemble.losses[0], single.losses)
    np.testing.assert_array_equal(ensemble.outputs[0], single.outputs)
    with jax.enable_x64(True):
        apply = jax.vmap(net.apply, (0, None))
        fits, outputs = (np.asarray(apply(ensemble.params, rows)) for rows in (X, X_TEST))
    np.testing.assert_allclose(ensemble.outputs, outputs)
    np.testing.assert_allclose(ensemble.curves.variance[0], outputs.var(axis=0, ddof=1))
    assert ensemble.curves.train_loss[0] == pytest.approx(np.mean((fits - Y) ** 2))
    assert ensemble.curves.test_loss[0] == pytest.approx(np.mean((outputs - Y_TEST) ** 2))


def test_one_network_has_curves_without_errors():
    descent = ww.descend(ww.mlp(), X, Y, X_TEST, y_test=Y_TEST, width=4, steps=50)
    curves = descent.curves
    assert curves.time is None and curves.steps[[0, -1]].tolist() == [0, 50]
    np.testing.assert_allclose(
        curves.train_loss[:-1], descent.losses[curves.steps[:-1].astype(int)]
    )
    assert np.isnan(curves.test_loss_error).all() and "test_loss" in repr(curves)


def test_curves_end_at_the_time_limit():
    options = {"steps": [0, 10**12], "learning_rate": 0.2, "ensemble_size": 2, "max_seconds": 0.1}
    descent = ww.descend(ww.mlp(), X, Y, X_TEST, width=4, **options)
    assert descent.curves.steps.tolist() == [0, descent.losses.shape[1]]
    np.testing.assert_allclose(descent.curves.mean[-1], descent.outputs.mean(axis=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": 1.0}, "time needs a learning_rate"),
        ({"time": np.inf, "learning_rate": 0.1}, "finite number of steps"),
        ({"time": 0.01, "learning_rate": 0.1}, "at least 1"),
        ({"steps": 0}, "steps must be an integer"),
        ({"learning_rate": 0.1, "optimizer": optax.sgd(0.1)}, "not both"),
        ({"optimizer": "adam"}, "must be an Optax optimizer"),
        ({"ensemble_size": 0}, "ensemble_size must be an integer"),
        ({"ensemble_size": 10**12}, "GB of memory"),
        ({"y_test": Y}, "y_test has shape"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        ww.descend(ww.mlp(), X, Y, X_TEST, width=4, **options)
