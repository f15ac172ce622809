"""Sample weights in the scikit-learn estimators."""

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.estimators.weights import apply_sample_weights
from widthwise.sklearn import NetworkClassifier, NetworkRegressor

X, X_TEST = draw_normal(200, 2), draw_normal(9, 2, seed=1)
WEIGHTS = np.resize([1, 1, 25], 200)
Y = np.abs(X[:, 0]) + 0.5 * draw_normal(200, seed=2) / np.sqrt(WEIGHTS)


def test_weights_divide_the_noise_as_in_a_dense_solve():
    model = NetworkRegressor(noise=0.25, preprocess="none").fit(X, Y, WEIGHTS)
    shift = np.average(Y, weights=WEIGHTS)
    net = model.net_.with_readout_scale(np.average((Y - shift) ** 2, weights=WEIGHTS))
    cross = ww.kernel(net, X_TEST, X)
    smoother = np.linalg.solve(ww.kernel(net, X) + np.diag(0.25 / WEIGHTS), cross.T).T
    variance = ww.kernel(net, X_TEST).diagonal() - np.sum(smoother * cross, axis=1)
    expected = shift + smoother @ (Y - shift), np.sqrt(variance + 0.25)
    np.testing.assert_allclose(model.predict(X_TEST, return_std=True), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("tune", [False, True])
def test_a_fitted_noise_is_that_of_a_row_of_average_weight(tune):
    model = NetworkRegressor(tune=tune).fit(X, Y, WEIGHTS)
    assert model.noise_ == pytest.approx(0.25 / WEIGHTS.mean(), rel=0.25)


def test_copies_of_continuous_rows_do_not_drive_the_noise_to_zero():
    rows = np.repeat(np.arange(200), 2)
    expected = NetworkRegressor().fit(X, Y).noise_
    assert NetworkRegressor().fit(X[rows], Y[rows]).noise_ == pytest.approx(expected, rel=1e-4)


def test_discrete_inputs_and_replicates_stay_separate_observations():
    bits = np.tile(np.indices((2,) * 4).reshape(4, -1).T, (3, 1))
    assert len(apply_sample_weights(bits, bits.sum(axis=1), None, True)[0]) == 48
    assert len(apply_sample_weights(np.tile(X, (2, 1)), np.r_[Y, -Y], None, True)[0]) == 400


def test_a_class_of_weight_zero_has_probability_zero():
    labels = np.digitize(X[:, 0], [-0.5, 0.5])
    model = NetworkClassifier().fit(X, labels, labels != 1)
    assert model.classes_.tolist() == [0, 1, 2] and not model.predict_proba(X)[:, 1].any()
    assert model.score(X, labels, labels != 1) > 0.95


def test_a_sampled_width_gives_the_same_noise_and_ignores_rows_of_tiny_weight():
    x, weights = X[:60], np.where(np.arange(60) % 3, 1.0, 1e-6)
    y = x[:, 0] + 0.1 * draw_normal(60, seed=3) + 100 * (weights < 1)
    model = NetworkRegressor(width=8, noise=0.01, rtol=0.2).fit(x, y, weights)
    mean, std = model.predict(X_TEST, return_std=True)
    assert model.method_ in ("sampler", "ensemble of chains")
    assert np.abs(mean - X_TEST[:, 0]).max() < 0.25 and 0.1 < np.median(std) < 0.15


@pytest.mark.parametrize("weights", [-WEIGHTS, 0 * WEIGHTS, WEIGHTS[1:], np.nan * WEIGHTS])
def test_invalid_weights_are_refused(weights):
    with pytest.raises(ww.WidthwiseError, match="sample_weight"):
        NetworkRegressor().fit(X, Y, weights)
