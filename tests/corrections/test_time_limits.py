"""`max_seconds` of a correction, on a simulated clock that only the modelled work advances."""

from types import SimpleNamespace

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.core import cost_model, monte_carlo
from widthwise.corrections import monte_carlo_route
from widthwise.corrections.layerwise import LayerwiseRoute
from widthwise.corrections.whole_networks import WholeNetworkRoute
from widthwise.gp.regression import GaussianProcess
from widthwise.inference import tuning
from widthwise.training import trainer

pytestmark = pytest.mark.optimised(False)
X, Y, X_TEST = draw_normal(6, 4), draw_normal(6, seed=1), draw_normal(3, 4, seed=2)


@pytest.fixture
def clock(monkeypatch):
    """Return the clock, whose `charge(owner, name, seconds)` gives a function a duration."""

    def charge(owner, name, seconds):
        function = getattr(owner, name)

        def call(*arguments):
            state.seconds += seconds(*arguments) if callable(seconds) else seconds
            return function(*arguments)

        monkeypatch.setattr(owner, name, call)

    state = SimpleNamespace(seconds=0.0, charge=charge)
    monkeypatch.setattr(monte_carlo, "time", SimpleNamespace(monotonic=lambda: state.seconds))
    monkeypatch.setattr(monte_carlo, "compilation_timer", SimpleNamespace(seconds=0.0))
    # The batches of a wave take their time in turn.
    monkeypatch.setattr(monte_carlo_route, "get_core_count", lambda: 1)
    return state


def charge_sampling(clock, setup_seconds, batch_seconds):
    for route in (LayerwiseRoute, WholeNetworkRoute):
        clock.charge(route, "create_estimators", setup_seconds)
    clock.charge(
        monte_carlo_route.DistributedMap,
        "map_in_order",
        lambda _, tasks: len(tasks) * batch_seconds,
    )


@pytest.mark.parametrize(
    ("net", "term_count"), [(ww.mlp(2), 4), (ww.resnet(2), 2)], ids=["dense", "whole networks"]
)
@pytest.mark.parametrize("max_seconds", [8, 10, 25])
def test_the_limit_covers_the_setup_the_pilot_and_the_score_variance(
    clock, net, term_count, max_seconds
):
    # These are about the durations for 2,000 MNIST images.
    charge_sampling(clock, setup_seconds=3, batch_seconds=1.2 / term_count)
    post = ww.posterior(net, X, Y, noise=0.2)
    correction = post.correction(X_TEST, rtol=1e-6, max_seconds=max_seconds)
    assert clock.seconds == pytest.approx(max_seconds, rel=0.1)
    assert correction.min_width > 2 and np.all(correction.mean_error > 0)


def test_batches_that_cannot_fit_raise_an_error_after_the_first(clock):
    charge_sampling(clock, setup_seconds=1, batch_seconds=4)
    with pytest.raises(ww.WidthwiseError, match=r"needs about 17 seconds.*max_seconds=10"):
        ww.posterior(ww.mlp(2), X, Y, noise=0.2).correction(X_TEST, max_seconds=10)
    assert clock.seconds == 5


def test_a_setup_that_cannot_fit_does_not_start(clock, monkeypatch):
    charge_sampling(clock, setup_seconds=100, batch_seconds=0)
    monkeypatch.setattr(cost_model, "measure_flops_per_second", lambda: 1e4)
    with pytest.raises(ww.WidthwiseError, match="exceeds max_seconds=10"):
        ww.posterior(ww.mlp(2), X, Y, noise=0.2).correction(X_TEST, max_seconds=10)
    assert clock.seconds == 0


def test_chunks_of_test_points_share_the_limit(clock, monkeypatch):
    charge_sampling(clock, setup_seconds=0.5, batch_seconds=0.05)
    monkeypatch.setattr(LayerwiseRoute, "max_test_count", len(X_TEST))
    post = ww.posterior(ww.mlp(2), X, Y, noise=0.2)
    correction = post.correction(np.tile(X_TEST, (5, 1)), rtol=1e-6, max_seconds=10)
    assert clock.seconds == pytest.approx(10, rel=0.1) and np.all(correction.mean_error > 0)
    clock.seconds = 0
    with pytest.raises(ww.WidthwiseError, match="fewer training or test points"):
        post.correction(np.tile(X_TEST, (100, 1)), max_seconds=10)
    assert clock.seconds < 3


def test_very_many_test_points_are_rejected_during_the_gps_prediction(clock):
    clock.charge(GaussianProcess, "predict_mean", lambda _, cross: 1e-4 * len(cross))
    post = ww.posterior(ww.mlp(), draw_normal(4, 512), Y[:4], noise=0.2)
    x_test = np.broadcast_to(draw_normal(1, 512), (10**5, 512))
    with pytest.raises(ww.WidthwiseError, match=r"GP's prediction needs .* max_seconds=3"):
        post.correction(x_test, max_seconds=3)
    assert clock.seconds < 1.5


def test_a_learning_curve_omits_the_corrections_that_do_not_fit(clock, caplog):
    charge_sampling(clock, setup_seconds=2, batch_seconds=0.125)
    options = {"sizes": [6, 6, 6], "method": "draws", "draws": 2, "rtol": 1e-6, "max_seconds": 14}
    curve = ww.learning_curve(ww.mlp(2), X, Y, X_TEST, Y[:3], noise=0.2, **options)
    assert clock.seconds <= 1.2 * 14
    assert np.isfinite(curve.correction.value[0]) and np.isnan(curve.correction.value[2])
    assert np.isfinite(curve.rmse.value).all()
    assert "timed out" in repr(curve) and "do not fit in max_seconds=14" in caplog.text


def test_tuning_starts_no_evaluation_that_would_exceed_the_limit(clock):
    clock.charge(tuning, "compute_evidence_gradient", 3)
    tuned = ww.tune(ww.mlp(), X, Y, max_seconds=10)
    assert clock.seconds == 9 and not tuned.converged


def test_descent_stops_between_steps_and_follows_the_same_path(clock):
    options = {"width": 4, "steps": 100, "batch_size": 3}
    expected = ww.descend(ww.mlp(), X, Y, X_TEST, **options).losses
    # It gets one loss for each step that has just run, and finally a matrix of outputs.
    clock.charge(trainer, "_require_finite", lambda values: len(values) * (values.ndim == 1))
    losses = ww.descend(ww.mlp(), X, Y, X_TEST, **options, max_seconds=21.5).losses
    np.testing.assert_array_equal(losses, expected[:21])
