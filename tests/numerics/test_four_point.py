"""Four-point moments, against each other, closed forms and integrals over the circle."""

import math
from itertools import combinations, permutations

import numpy as np
import pytest
from scipy import stats

from tests.helpers import assert_within_errors, draw_normal
from widthwise.numerics.four_point import (
    PowerActivation,
    compute_mean_derivative,
    integrate_moments,
    sum_moment_series,
)


def compute_cosines(vectors):
    """Return the six cosines between four vectors, from shape (4, cases, dimension)."""
    unit = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.array([np.sum(a * b, axis=-1) for a, b in combinations(unit, 2)]).clip(-1, 1)


def compute_max_moment(order):
    return math.prod(range(1, 4 * order, 2)) / 2


@pytest.mark.parametrize("order", [0, 1, 2, 3, 5])
def test_the_series_and_the_integral_agree(order):
    rho = np.random.default_rng(order).uniform(-0.1, 0.1, (6, 100))
    rho[:, :64] = np.indices((2,) * 6).reshape(6, -1) / 5 - 0.1
    np.testing.assert_allclose(
        sum_moment_series(order, rho), integrate_moments(order, rho), rtol=1e-10
    )


def test_the_even_coefficients_of_d4_do_not_alternate():
    for k in range(6):
        corrected = -math.factorial(2 * k) / (math.sqrt(2 * math.pi) * 2**k * math.factorial(k))
        assert (-1j) ** (2 * k + 2) * compute_mean_derivative(1, 2 * k + 2) == pytest.approx(
            corrected
        )


@pytest.mark.parametrize("order", [0, 1, 2, 3, 12])
def test_coplanar_inputs_match_an_integral_over_the_circle(order):
    """The inputs are linearly dependent, and some are repeated, opposite or nearly parallel."""
    angles = np.random.default_rng(0).uniform(-1.5, 1.5, (4, 24))
    angles[1, :4], angles[1:, 4:6], angles[2, 6] = angles[0, :4], angles[0, 4:6], 0
    angles[1:, 8:] = angles[0, 8:] + angles[1:, 8:] * np.geomspace(1e-4, 1, 16)
    angles[3, 6] = np.pi
    low, high = angles.max(axis=0) - np.pi / 2, angles.min(axis=0) + np.pi / 2
    nodes, weights = np.polynomial.legendre.leggauss(80)
    half = np.maximum(high - low, 0) / 2
    product = np.cos(low + half * (nodes[:, None, None] + 1) - angles).prod(axis=1) ** order
    expected = 4**order * math.factorial(2 * order) * half * (weights @ product) / (2 * np.pi)
    # The step turns the rounding of a correlation into its square root.
    actual = integrate_moments(order, np.array([np.cos(a - b) for a, b in combinations(angles, 2)]))
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=compute_max_moment(order) * (1e-12 if order else 2e-8)
    )


def test_equal_correlations_of_one_half_give_one_fifth():
    assert integrate_moments(0, np.full((6, 1), 0.5))[0] == pytest.approx(1 / 5, rel=1e-13)


@pytest.mark.parametrize(
    "power",
    [
        PowerActivation(0, True),
        PowerActivation(1, True),
        PowerActivation(2, True),
        PowerActivation(2, False),
    ],
)
def test_moments_match_sampling(power):
    vectors = draw_normal(4, 5) + 0.5
    z = vectors @ draw_normal(5, 1_000_000, seed=1)
    samples = np.prod(z**power.order * ((z > 0) | (not power.is_thresholded)), axis=0)
    moments = power.compute_pair_moments(vectors @ vectors.T, np.array([0, 2]), np.array([1, 3]))
    assert_within_errors(samples.mean(), stats.sem(samples), moments[0, 1])


@pytest.mark.parametrize("dimension", [3, 6])
def test_the_order_of_the_points_does_not_matter(dimension):
    vectors = draw_normal(4, 40, dimension) + draw_normal(40, 1, seed=1)
    values = [
        integrate_moments(1, compute_cosines(np.array(order))) for order in permutations(vectors)
    ]
    assert np.ptp(values, axis=0).max() < 1e-13


def test_the_compiled_integral_equals_numpys():
    rho = compute_cosines(draw_normal(4, 1500, 4))
    np.testing.assert_allclose(
        integrate_moments(1, rho, is_compiled=True), integrate_moments(1, rho), atol=1e-14
    )
