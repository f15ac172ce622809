"""Averages over the unit sphere, and expansions in its harmonics.

A function of the cosine t to one direction expands in Gegenbauer polynomials, here orthonormal.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg import eigh_tridiagonal
from scipy.special import gammaln


class GaussRule(NamedTuple):
    """A Gauss quadrature rule, with the projection on its orthonormal polynomials.

    Row k of `projection`, times a function's values at `nodes`, is its k-th coefficient. The rows
    are a complete basis on the nodes, so the squared coefficients sum to the mean square.
    """

    nodes: Float[np.ndarray, " nodes"]
    projection: Float[np.ndarray, "nodes nodes"]

    @property
    def weights(self) -> Float[np.ndarray, " nodes"]:
        """The quadrature weights, which sum to 1."""
        return self.projection[0]


def _build_gauss_rule(diagonal: np.ndarray, off_diagonal_squares: np.ndarray) -> GaussRule:
    """Return a Jacobi matrix's rule, by Golub–Welsch. SciPy's rules overflow in high dimension."""
    nodes, vectors = eigh_tridiagonal(diagonal, np.sqrt(off_diagonal_squares))
    return GaussRule(nodes, vectors * vectors[0])


@lru_cache(maxsize=8)
def build_cosine_rule(dimension: int, node_count: int) -> GaussRule:
    """Return the rule for the cosine between a fixed and a uniformly random direction."""
    k = np.arange(2.0, node_count)
    squares = k * (k + dimension - 3) / ((2 * k + dimension - 2) * (2 * k + dimension - 4))
    return _build_gauss_rule(np.zeros(node_count), np.append(1 / dimension, squares))


def build_length_rule(dimension: int, node_count: int) -> GaussRule:
    """Return the rule for the length of a standard normal vector."""
    k = np.arange(node_count)
    squares = _build_gauss_rule(4.0 * k + dimension, 2.0 * k[1:] * (2 * k[1:] + dimension - 2))
    return GaussRule(np.sqrt(squares.nodes), squares.projection)


def build_normal_rule(node_count: int) -> GaussRule:
    """Return the Gauss–Hermite rule for a standard normal variable."""
    return _build_gauss_rule(np.zeros(node_count), np.arange(1.0, node_count))


def compute_log_multiplicities(dimension: int, degree_count: int) -> Float[np.ndarray, " degrees"]:
    """Return the logarithm of the number of harmonics of each degree below `degree_count`."""
    k, d = np.arange(1.0, degree_count), dimension
    log_binomials = gammaln(k + d - 2) - gammaln(k + 1) - gammaln(d - 1)
    return np.append(0, np.log(2 * k + d - 2) + log_binomials)


class QuadraticHarmonics(NamedTuple):
    """The components of degree 0, 1 and 2 of a quadratic on the unit sphere."""

    constant: float
    vector: Float[np.ndarray, " d"]
    #: Symmetric and traceless.
    matrix: Float[np.ndarray, "d d"]

    def evaluate(self, points: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "3 n"]:
        """Return the three components at the unit vectors `points`."""
        second = np.sum((points @ self.matrix) * points, axis=1)
        return np.array([np.full(len(points), self.constant), points @ self.vector, second])

    @property
    def mean_squares(self) -> Float[np.ndarray, "3"]:
        """The mean square of each component over the sphere."""
        d = len(self.vector)
        second = 2 * np.sum(self.matrix**2) / (d * (d + 2))
        return np.array([self.constant**2, self.vector @ self.vector / d, second])

    def compute_mean_cube(
        self,
        weights: Float[np.ndarray, "3 cases"],
        poles: Float[np.ndarray, "poles d"],
        cosines: Float[np.ndarray, " cosines"],
    ) -> Float[np.ndarray, "cases cosines poles"]:
        """Return the mean cube of the components' weighted sum, on circles around `poles`."""
        (c0, c1, c2), t = weights[..., None, None], cosines[:, None]
        matrix, sine_squared, m = self.matrix, 1 - t**2, len(self.vector) - 1
        images, (_, linear, curvature) = poles @ matrix, self.evaluate(poles)
        # On a circle the sum is level + slope·u + uᵀ A u, for a unit vector u normal to the pole.
        level = c0 * self.constant + c1 * t * linear + c2 * t**2 * curvature
        along_poles = np.array([linear, curvature])[..., None] * poles
        tangents = np.array(np.broadcast_arrays(self.vector, images)) - along_poles
        mixture = np.broadcast_arrays(c1, 2 * c2 * t)

        def compute_slope_form(vectors: np.ndarray) -> np.ndarray:
            gram = np.einsum("ipd,jpd->ijp", tangents, vectors)
            terms = (mixture[i] * mixture[j] * gram[i, j] for i, j in np.ndindex(2, 2))
            return sine_squared * sum(terms)

        square, scale = np.sum(images**2, axis=1), c2 * sine_squared
        cube = np.sum(matrix @ matrix * matrix) - 3 * np.sum(images @ matrix * images, axis=1)
        # The traces of A, A² and A³.
        first = -scale * curvature
        second = scale**2 * (np.sum(matrix**2) - 2 * square + curvature**2)
        third = scale**3 * (cube + 3 * curvature * square - curvature**3)
        slope_square = compute_slope_form(tangents)
        cross_term = scale * compute_slope_form(tangents @ matrix)
        fourth_order = level * (first**2 + 2 * second) + slope_square * first + 2 * cross_term
        sixth_order = first**3 + 6 * first * second + 8 * third
        higher_orders = (3 * fourth_order + sixth_order / (m + 4)) / (m + 2)
        return level**3 + (3 * level * (level * first + slope_square) + higher_orders) / m
