"""Variance reduction for the last hidden layer, when its activation is homogeneous.

A unit's pre-activations are F g, for standard normal g. There are two steps.

1. The length of g only scales φ, so it is integrated out: g is drawn on the one sphere whose
   four-point moments equal the Gaussian's.
2. On that sphere a threshold power φ is close to its least-squares quadratic fit ψ, whose moments
   are Wick contractions. So ψ is a control variate for the noisiest moment, E φ s |s|².

`widthwise.corrections.exact_route` defines s.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from widthwise.numerics.four_point import PowerActivation, compute_mean_derivative

# In multiplications. Beyond it, more samples are a better use of the time.
_MAX_SETUP_COST = 5e9


class SamplingSphere(NamedTuple):
    """The sphere on which g is drawn."""

    radius: float
    #: The two-point moments on the sphere, divided by the Gaussian's.
    two_point_ratio: float


def create_sphere(power: PowerActivation, dimension: int) -> SamplingSphere:
    """Return the sphere that preserves the four-point moments of `power`."""
    degree = 4 * max(power.order, 1)
    radius = _compute_length_moment(dimension, degree) ** (1 / degree)
    return SamplingSphere(radius, _compute_sphere_ratio(radius, dimension, 2 * power.order))


class QuadraticControlVariate(NamedTuple):
    """The fit ψ = a + b z + c z² at each joint point, and its exact moments with s = ỹᵀψ."""

    #: a, b and c
    coefficients: Float[Array | np.ndarray, "3 joint 1"]
    #: E ψ s
    linear_moment: Float[Array | np.ndarray, "joint outputs"]
    #: E ψ s |s|²
    cubic_moment: Float[Array | np.ndarray, "joint outputs"]

    def evaluate_fit(self, z: Float[Array, "rows units"]) -> Float[Array, "rows units"]:
        """Return ψ at the pre-activations `z`, which are those of the last joint points."""
        a, b, c = self.coefficients[:, -len(z) :]
        return a + z * (b + z * c)


def create_control_variate(
    power: PowerActivation, factor: Float[np.ndarray, "joint d"], weights: Float[np.ndarray, "n c"]
) -> QuadraticControlVariate | None:
    """Return the control variate for F = `factor` and ỹ = `weights`.

    It is None if `power` has no threshold, or if its moments would cost too much.
    """
    dimension, (n, output_count) = factor.shape[1], weights.shape
    if not power.is_thresholded or 4 * output_count**2 * (dimension**3 + 1e6) >= _MAX_SETUP_COST:
        return None
    radius = create_sphere(power, dimension).radius
    ratios = [_compute_sphere_ratio(radius, dimension, k) for k in range(power.order + 9)]
    variance = np.sum(factor**2, axis=1)
    fit = _fit_quadratic(power.order, ratios)[:, None] * power.compute_scale(variance)
    a, b, c = fit / np.sqrt(np.where(variance > 0, variance, 1)) ** np.arange(3)[:, None]
    # On the sphere the constant a is the form a |g|² / radius², so s = gᵀ matrix g + vector·g.
    a_form, train = a / radius**2, factor[:n]
    matrices = (train.T * (c[:n] * weights.T)[:, None]) @ train
    matrices += (a_form[:n] @ weights)[:, None, None] * np.eye(dimension)
    forms = list(zip(matrices, (b[:n] * weights.T) @ train, strict=True))

    def compute_psi_moment(even: np.ndarray, odd: np.ndarray) -> Float[np.ndarray, " joint"]:
        """Return E ψ f for any function f, from `even` = E ggᵀ f and `odd` = E g f."""
        quadratic = np.sum((factor @ even) * factor, axis=1)
        return a_form * np.trace(even) + b * (factor @ odd) + c * quadratic

    linear, cubic = [], []
    for matrix, vector in forms:
        even = np.trace(matrix) * np.eye(dimension) + 2 * matrix
        linear.append(compute_psi_moment(ratios[4] * even, ratios[2] * vector))
        # For each output t, 6 s t² = (s + t)³ + (s − t)³ − 2 s³.
        total = -2 * output_count * _compute_cube_moments(matrix, vector, ratios)
        for t_matrix, t_vector in forms:
            total += _compute_cube_moments(matrix + t_matrix, vector + t_vector, ratios)
            total += _compute_cube_moments(matrix - t_matrix, vector - t_vector, ratios)
        cubic.append(compute_psi_moment(total[:-1] / 6, total[-1] / 6))
    coefficients = np.array([a, b, c])[..., None]
    return QuadraticControlVariate(coefficients, np.array(linear).T, np.array(cubic).T)


def _compute_length_moment(dimension: int, degree: int) -> float:
    """Return the mean of |g| to the power `degree`, for standard normal g."""
    logarithm = math.lgamma((dimension + degree) / 2) - math.lgamma(dimension / 2)
    return 2 ** (degree / 2) * math.exp(logarithm)


def _compute_sphere_ratio(radius: float, dimension: int, degree: int) -> float:
    """Return a homogeneous function's mean on the sphere, divided by its Gaussian mean."""
    return radius**degree / _compute_length_moment(dimension, degree)


def _fit_quadratic(order: int, ratios: list[float]) -> Float[np.ndarray, "3"]:
    """Return the least-squares quadratic to the threshold power of one coordinate on the sphere."""
    # The means of the threshold powers, which for even degrees are half of the plain moments.
    moments = [compute_mean_derivative(degree, 0) * ratio for degree, ratio in enumerate(ratios)]
    gram = [[2 * moments[i + j] * ((i + j + 1) % 2) for i in range(3)] for j in range(3)]
    return np.linalg.lstsq(gram, moments[order : order + 3])[0]


def _compute_cube_moments(matrix: np.ndarray, vector: np.ndarray, ratios: list) -> np.ndarray:
    """Return E ggᵀ s³ and, as the last row, E g s³, for s = gᵀ `matrix` g + `vector`·g.

    `ratios[k]` converts a Gaussian moment of degree k to the moment on the sphere.
    """
    square, identity, image = matrix @ matrix, np.eye(len(matrix)), matrix @ vector
    cube, norm2 = square @ matrix, vector @ vector
    # The first three Gaussian moments of gᵀ matrix g.
    first = np.trace(matrix)
    second = first**2 + 2 * np.trace(square)
    third = first**3 + 6 * first * np.trace(square) + 8 * np.trace(cube)
    even8 = third * identity + 6 * second * matrix + 24 * first * square + 48 * cube
    outer = np.outer(first * vector + 4 * image, vector)
    even6 = (first * norm2 + 2 * vector @ image) * identity + 2 * norm2 * matrix + outer + outer.T
    odd6 = second * vector + 4 * first * image + 8 * matrix @ image
    even = ratios[8] * even8 + 3 * ratios[6] * even6
    return np.vstack([even, 3 * ratios[6] * odd6 + 3 * ratios[4] * norm2 * vector])
