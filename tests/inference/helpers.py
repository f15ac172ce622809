"""Targets and assertions that several test files of this package share."""

import numpy as np

import widthwise as ww
from tests.helpers import draw_normal

SQUARE = ww.mlp(1, "square", weight_var=1.0, bias_var=0.0)


def create_target(d):
    return ww.QuadraticTarget(draw_normal(d, d) / d, draw_normal(d, seed=1) / d, 0.3)


def create_homogeneous_target(d):
    return ww.QuadraticTarget(draw_normal(d, d) / d)


def create_circle(count):
    angles = 2 * np.pi * (np.arange(count) + 0.1) / count
    return np.column_stack([np.cos(angles), np.sin(angles)])


def assert_joint_distribution(draws, mean, covariance):
    """Check draws of two independent outputs at four points, of which the last two are equal."""
    count = len(draws)
    assert draws.shape[1:] == (4, 2)
    residuals = (draws - mean).reshape(count, -1)
    tolerance = 4 * covariance.max() * (2 / count) ** 0.5
    expected = np.kron(covariance, np.eye(2))
    np.testing.assert_allclose(residuals.T @ residuals / count, expected, atol=tolerance)
    np.testing.assert_allclose(draws[:, 2], draws[:, 3], atol=1e-6)
