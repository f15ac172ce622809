"""Scaling inputs and targets, including those that are constant up to rounding."""

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler, normalize

from tests.helpers import draw_normal
from widthwise.estimators.preprocessing import (
    METHODS,
    InputScaler,
    TargetScaler,
    compute_mean_and_std,
)
from widthwise.sklearn import NetworkRegressor

ROUNDED = np.resize([0.3, 0.1 + 0.2], 30)


def test_scalers_match_their_definitions():
    x, x_test = 3 + draw_normal(50, 4) @ draw_normal(4, 4, seed=1), draw_normal(5, 4, seed=2)
    expected = {
        "standard": StandardScaler().fit(x).transform(x_test),
        "global": (x_test - x.mean()) / x.std(),
        "unit": (x_test - x.min()) / np.ptp(x),
        "norm": 2 * normalize(x_test),
        "none": x_test,
    }
    for method, values in expected.items():
        scaled = InputScaler.fit(method, x.reshape(50, 2, 2, 1))(x_test.reshape(5, 2, 2, 1))
        np.testing.assert_allclose(scaled, values.reshape(5, 2, 2, 1))
    covariance, whitened = np.cov(x.T, ddof=0), np.cov(InputScaler.fit("zca", x)(x).T, ddof=0)
    shrunk = np.linalg.solve(covariance + 0.1 * np.trace(covariance) / 4 * np.eye(4), covariance)
    np.testing.assert_allclose(whitened, 4 * shrunk / np.trace(shrunk), atol=1e-12)


def test_a_constant_feature_is_ignored_whatever_its_units():
    assert InputScaler.fit("standard", np.full((7, 1), 0.1))(np.array([[1e4]])) == 0


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("varying_count", [0, 2])
def test_rounding_does_not_change_the_scaling(method, varying_count):
    varying, x_test = draw_normal(30, 2)[:, :varying_count], np.full((1, varying_count + 1), 0.31)
    rounded, exact = (np.column_stack([first, varying]) for first in (ROUNDED, np.full(30, 0.3)))
    scaled = InputScaler.fit(method, rounded)(x_test)
    np.testing.assert_allclose(scaled, InputScaler.fit(method, exact)(x_test), atol=1e-12)
    assert np.abs(scaled).max() < 2


@pytest.mark.parametrize("method", ["standard", "zca"])
def test_the_magnitude_of_a_constant_feature_has_no_effect(method):
    small, large = (
        np.column_stack([scale * ROUNDED, draw_normal(30, 2)]) for scale in (1, 2.0**70)
    )
    expected = InputScaler.fit(method, small)(small)
    np.testing.assert_allclose(InputScaler.fit(method, large)(large), expected, atol=1e-12)


def test_constant_features_are_those_of_scikit_learn():
    x = 7 + draw_normal(30, 1) * 10.0 ** np.arange(-17, -9)
    expected = StandardScaler().fit(x).scale_ == 1
    assert 0 < expected.sum() < len(expected)
    np.testing.assert_array_equal(compute_mean_and_std(x, 0)[1] == 0, expected)


@pytest.mark.parametrize("y", [np.full(30, 0.1), ROUNDED])
def test_every_constant_target_gives_the_same_deviations(y):
    x, x_test = draw_normal(30, 2), draw_normal(4, 2, seed=1)
    expected = NetworkRegressor().fit(x, np.full(30, 5.0)).predict(x_test, return_std=True)[1]
    mean, std = NetworkRegressor().fit(x, y).predict(x_test, return_std=True)
    np.testing.assert_allclose(mean, y[0])
    np.testing.assert_allclose(std, expected)


@pytest.mark.parametrize("share_scale", [False, True])
def test_a_constant_target_beside_another_is_encoded_as_zero(share_scale):
    y = np.column_stack([ROUNDED, draw_normal(30)])
    encoded = TargetScaler.fit_regression(y, share_scale).encode(y)
    assert encoded.any(axis=0).tolist() == [False, True]
