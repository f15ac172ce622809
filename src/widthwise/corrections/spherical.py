"""The correction to the equivalent kernel on the sphere, for one hidden dense layer.

This is Eq. 14 of the finite-width paper: the last layer's term, with each sum over training points
replaced by an integral over the sphere. The kernel's eigenfunctions there are spherical harmonics,
so K̃⁻¹ becomes 1 / (λ + σ²/n) for the eigenvalue λ of each degree.

A unit depends on an input only through the cosine to its weight vector. So s, h and δ of
`widthwise.corrections.exact_route` become sums over degrees, and only the length of the weights and
the bias remain to be integrated, by Gauss quadrature.
"""

import jax
import numpy as np

from widthwise.core.parallel import split_range
from widthwise.core.precision import use_precision
from widthwise.corrections.exact_route import LastLayerMoments, TwoPointMoments
from widthwise.corrections.route import Points
from widthwise.layers.static_analysis import DenseBlock
from widthwise.numerics import harmonics

# A quadratic target has harmonics of degrees 0 to 2, and its cube of degrees 0 to 6.
_TARGET_DEGREES, _CUBE_DEGREES = 3, 7
_TESTS_PER_CHUNK = 16


class SphericalUnits:
    """A hidden layer's units on a quadrature grid of weight lengths and biases.

    Args:
        block: The hidden layer.
        dimension: The number of input features.
        radius: The radius of the sphere of inputs.
        degrees: The number of harmonic degrees in which each unit is expanded.
    """

    def __init__(self, block: DenseBlock, dimension: int, radius: float, degrees: int) -> None:
        dense, node_count = block.dense, 8 + degrees // 32
        cosines = harmonics.build_cosine_rule(dimension, degrees)
        lengths = harmonics.build_length_rule(dimension, node_count)
        biases = harmonics.build_normal_rule(node_count if dense.bias_var else 1)
        slopes = radius * np.sqrt(dense.weight_var / dimension) * lengths.nodes
        z = np.outer(slopes, cosines.nodes)[:, None] + dense.bias_var**0.5 * biases.nodes[:, None]
        with use_precision():
            params = block.activation.parameters((1,), ())[0]
            phi = block.activation.forward(params, jax.device_put(z.reshape(-1, degrees)))
        # The Gegenbauer coefficients of φ, of shape (degrees, units).
        self._coefficients = cosines.projection @ np.asarray(phi).T
        self._weights = np.outer(lengths.weights, biases.weights).ravel()
        self._dimension = dimension

    def compute_moments(
        self, eigenvalues: np.ndarray, ridge: float, target: harmonics.QuadraticHarmonics, x: Points
    ) -> LastLayerMoments:
        """Return the moments in the mean's coefficient. Those of the variance are NaN.

        Args:
            eigenvalues: The kernel's eigenvalue for each degree.
            ridge: σ²/n.
            target: The target function's harmonics.
            x: The test inputs, as unit vectors.
        """
        coefficients, weights = self._coefficients, self._weights
        inverse = 1 / (eigenvalues[: len(coefficients)] + ridge)
        target_inverse = inverse[:_TARGET_DEGREES]
        h = inverse @ coefficients**2
        # By the Funk–Hecke formula, averaging φ against a harmonic multiplies it by this gain.
        log_multiplicities = harmonics.compute_log_multiplicities(self._dimension, _TARGET_DEGREES)
        gain = coefficients[:_TARGET_DEGREES] / np.exp(log_multiplicities / 2)[:, None]
        s, mean_gain2 = target_inverse[:, None] * gain, gain**2 @ weights
        by_degree = (ridge * target_inverse**2 * target.evaluate(x).T)[:, None]
        delta_s, s2 = by_degree @ mean_gain2, np.array([target.mean_squares @ s**2 @ weights])
        coupled_delta_s = by_degree @ (mean_gain2**2 * target_inverse)
        cov_delta_s_h = by_degree @ (gain**2 @ (weights * (h - h @ weights)))

        # E δs³ is an integral over the cosine between the weights and the test input.
        cosines = harmonics.build_cosine_rule(self._dimension, _CUBE_DEGREES)
        delta = ridge * inverse[:_CUBE_DEGREES] * coefficients[:_CUBE_DEGREES].T
        weighted_delta = weights[:, None] * delta @ cosines.projection
        chunks = split_range(len(x), _TESTS_PER_CHUNK)
        cubes = (target.compute_mean_cube(s, x[rows], cosines.nodes) for rows in chunks)
        delta_s3 = np.concatenate([np.tensordot(weighted_delta, cube, 2) for cube in cubes])
        nan = np.full_like(delta_s, np.nan)
        means = TwoPointMoments(delta_s, nan, h @ weights, s2, coupled_delta_s, nan)
        return LastLayerMoments(means, cov_delta_s_h, delta_s3[:, None] - delta_s * s2, nan, nan)
