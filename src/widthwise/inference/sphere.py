"""The uniform distribution on a sphere, whose harmonics diagonalise a dense network's kernel."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.resources import require_memory
from widthwise.kernels.matrix import kernel
from widthwise.layers.network import Sequential, validate_network
from widthwise.numerics.harmonics import (
    QuadraticHarmonics,
    build_cosine_rule,
    compute_log_multiplicities,
)

#: The number of harmonic degrees in a spectrum, and of nodes in its Gauss–Gegenbauer rule.
DEGREE_COUNT = 1024
# The relative tolerance on a point's length, and on the rotation invariance of a kernel.
_RTOL = 1e-5


class Sphere:
    """The uniform distribution on vectors of one length.

    Args:
        dimension: The number of features, at least 2.
        radius: The length of every vector. Default: √dimension, for features of variance 1.

    Attributes:
        dimension: The number of features.
        radius: The length of every vector.

    Raises:
        WidthwiseError: If `dimension` is below 2 or `radius` is not positive.

    Examples:
        >>> ww.Sphere(4)
        Sphere(4, radius=2)
    """

    def __init__(self, dimension: int, radius: float | None = None) -> None:
        self.dimension = validation.validate_integer("dimension", dimension, 2)
        default_radius = self.dimension**0.5
        self.radius = (
            default_radius if radius is None else validation.validate_positive("radius", radius)
        )

    def __repr__(self) -> str:
        return f"Sphere({self.dimension}, radius={self.radius:.6g})"

    def sample(self, count: int, *, seed: int = 0) -> Float[np.ndarray, "count dimension"]:
        """Draw independent points from the sphere.

        Args:
            count: The number of points.
            seed: The random seed. Default: 0.

        Returns:
            The points, of shape (count, dimension).

        Raises:
            WidthwiseError: If `count` is not a positive integer, or the points exceed memory.

        Examples:
            >>> np.linalg.norm(ww.Sphere(4).sample(3), axis=1).round(6)
            array([2., 2., 2.])
        """
        rng = np.random.default_rng(validation.validate_integer("seed", seed, 0))
        shape = validation.validate_integer("count", count), self.dimension
        require_memory(24 * shape[0] * shape[1], f"A sample of shape {shape}", "Use fewer points.")
        x = rng.standard_normal(shape)
        return self.radius * x / np.linalg.norm(x, axis=1, keepdims=True)

    def directions(self, x_test: ArrayLike) -> Float[np.ndarray, "n_test dimension"]:
        """Convert points on the sphere to unit vectors.

        Args:
            x_test: Points of length `radius`, of shape (n_test, dimension).

        Returns:
            The unit vectors, of shape (n_test, dimension).

        Raises:
            WidthwiseError: If the shape is wrong, or a point's length is not `radius`.

        Examples:
            >>> ww.Sphere(2, radius=5).directions([[3.0, 4.0]])
            array([[0.6, 0.8]])
        """
        points = validation.validate_array("x_test", x_test) / self.radius
        if points.shape[1:] != (self.dimension,):
            raise WidthwiseError(
                f"x_test must have shape (n_test, {self.dimension}); got shape {points.shape}."
            )
        lengths = np.linalg.norm(points, axis=1, keepdims=True)
        is_off_sphere = np.abs(lengths - 1) > _RTOL
        if is_off_sphere.any():
            raise WidthwiseError(
                f"Row {np.argmax(is_off_sphere)} of x_test is not on the sphere. Scale it to "
                f"length {self.radius:.6g}."
            )
        return points / lengths


class QuadraticTarget:
    """The target function xᵀ `matrix` x + `vector` · x + `constant`.

    Call it on inputs of shape (n, d) to get targets of shape (n,).

    Args:
        matrix: The quadratic coefficients, of shape (d, d).
        vector: The linear coefficients, of shape (d,). Default: zeros.
        constant: The constant term. Default: 0.

    Attributes:
        matrix: The symmetric part of the given matrix.
        vector: The linear coefficients.
        constant: The constant term.

    Raises:
        WidthwiseError: If a coefficient is not finite, or the shapes do not match.

    Examples:
        >>> x = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])
        >>> ww.QuadraticTarget(np.diag([1.0, -1.0]), constant=2.0)(x)
        array([3.  , 1.72, 1.  ])
    """

    def __init__(
        self, matrix: ArrayLike, vector: ArrayLike | None = None, constant: float = 0.0
    ) -> None:
        matrix = validation.validate_array("matrix", matrix)
        self.vector = (
            np.zeros(len(matrix)) if vector is None else validation.validate_array("vector", vector)
        )
        if matrix.ndim != 2 or matrix.shape != 2 * self.vector.shape:
            raise WidthwiseError(
                "matrix must be square, of shape (d, d), and vector of shape (d,); got shapes "
                f"{matrix.shape} and {self.vector.shape}."
            )
        self.matrix = (matrix + matrix.T) / 2
        self.constant = validation.validate_real("constant", constant)

    def __repr__(self) -> str:
        return f"Quadratic target in {len(self.vector)} dimensions"

    def __call__(self, x: ArrayLike) -> Float[np.ndarray, " n"]:
        """Return the function's value at each row of `x`, of shape (n, d)."""
        x = validation.validate_array("x", x)
        self._require_input_shape(x.shape[1:])
        return np.sum((x @ self.matrix + self.vector) * x, axis=1) + self.constant

    def harmonics(self, sphere: Sphere) -> QuadraticHarmonics:
        """Decompose the function on a sphere into its spherical harmonics of degree 0, 1 and 2.

        Args:
            sphere: A sphere of the function's dimension.

        Returns:
            A named tuple of the `constant`, the `vector` and the traceless `matrix` that give the
            same function in terms of unit vectors.

        Raises:
            WidthwiseError: If the sphere has another dimension.

        Examples:
            >>> print(ww.QuadraticTarget(np.eye(2)).harmonics(ww.Sphere(2, radius=3)).constant)
            9.0
        """
        self._require_input_shape((sphere.dimension,))
        matrix = sphere.radius**2 * self.matrix
        mean_diagonal = np.trace(matrix) / len(matrix)
        traceless = matrix - mean_diagonal * np.eye(len(matrix))
        return QuadraticHarmonics(
            self.constant + mean_diagonal, sphere.radius * self.vector, traceless
        )

    def _require_input_shape(self, shape: tuple[int, ...]) -> None:
        if shape != self.vector.shape:
            raise WidthwiseError(
                f"The target takes inputs of shape {self.vector.shape}; got {shape}."
            )


@dataclass(frozen=True, repr=False, eq=False)
class SphereSpectrum:
    """The eigenvalues of a kernel on a sphere, from `ww.sphere_spectrum`.

    Attributes:
        eigenvalues: The eigenvalue λ of the spherical harmonics of each degree from 0 to 1,023.
        multiplicities: The number of harmonics of each degree, or infinity where that overflows.
        trace: K(x, x), which is the sum of all eigenvalues with their multiplicities.

    Examples:
        >>> ww.sphere_spectrum(ww.mlp(), ww.Sphere(3)).multiplicities[:4]
        array([1., 3., 5., 7.])
    """

    eigenvalues: Float[np.ndarray, " degrees"]
    multiplicities: Float[np.ndarray, " degrees"]
    trace: float

    def __repr__(self) -> str:
        leading = ", ".join(f"{value:.4g}" for value in self.eigenvalues[:5])
        return f"Eigenvalues on the sphere, from degree 0: {leading}, …"

    def discrepancy(self, *, n: float, noise: float) -> Float[np.ndarray, " degrees"]:
        """Return the fraction of a target's part of each degree that the GP does not learn.

        Args:
            n: The expected number of training points.
            noise: The noise variance σ², in the targets' units squared.

        Returns:
            (σ²/n) / (λ + σ²/n) for each degree, of shape (1024,).

        Raises:
            WidthwiseError: If `n` or `noise` is not positive.

        Examples:
            >>> ww.sphere_spectrum(ww.mlp(), ww.Sphere(3)).discrepancy(n=10, noise=0.1)[:4].round(3)
            array([0.011, 0.028, 0.185, 0.947])
        """
        ridge = validation.validate_positive("noise", noise) / validation.validate_positive("n", n)
        return ridge / (self.eigenvalues + ridge)

    def parameters(self, *, n: float, noise: float) -> float:
        """Return the GP's effective number of parameters.

        Args:
            n: The expected number of training points.
            noise: The noise variance σ², in the targets' units squared.

        Returns:
            Σ λ / (λ + σ²/n), over all harmonics.

        Raises:
            WidthwiseError: If `n` or `noise` is not positive.

        Examples:
            >>> round(ww.sphere_spectrum(ww.mlp(), ww.Sphere(3)).parameters(n=10, noise=0.1), 1)
            9.7
        """
        is_finite = np.isfinite(self.multiplicities)
        learned_fractions = 1 - self.discrepancy(n=n, noise=noise)[is_finite]
        # The trace minus the explained variance is the posterior variance, which is σ²/n for each
        # parameter. Unlike a sum over degrees, it includes the many harmonics whose eigenvalues are
        # below the rounding error.
        explained = self.multiplicities[is_finite] * self.eigenvalues[is_finite] @ learned_fractions
        return max(float(self.trace - explained), 0.0) * n / noise


def sphere_spectrum(net: Sequential, sphere: Sphere) -> SphereSpectrum:
    """Compute the eigenvalues of a network's kernel on a sphere, by the Funk–Hecke formula.

    Args:
        net: A network whose kernel depends only on the angle between inputs of equal length, such
            as a dense network of any depth, a ResNet or a Neural ODE.
        sphere: The distribution of the inputs.

    Returns:
        The eigenvalue and the multiplicity of each degree of spherical harmonics.

    Raises:
        WidthwiseError: If `sphere` is not a `Sphere`, or the kernel is not rotation invariant.

    Examples:
        >>> ww.sphere_spectrum(ww.mlp(), ww.Sphere(3)).eigenvalues[:3].round(3)
        array([0.927, 0.345, 0.044])
    """
    net = validate_network(net)
    if not isinstance(sphere, Sphere):
        raise WidthwiseError(f"sphere must be a ww.Sphere, such as ww.Sphere(16); got {sphere!r}.")
    rule = build_cosine_rule(sphere.dimension, DEGREE_COUNT)
    cosines = np.append(rule.nodes, 1)
    values, other_values = (_evaluate_on_circle(net, sphere, cosines, seed) for seed in (0, 1))
    if np.abs(values - other_values).max() > _RTOL * np.abs(values).max():
        raise WidthwiseError(
            "This network's kernel depends on more than the angle between inputs, so it has no "
            "spherical spectrum. Pass a sample of inputs instead, such as sphere.sample(2000)."
        )
    log_counts = compute_log_multiplicities(sphere.dimension, DEGREE_COUNT)
    eigenvalues = np.maximum(rule.projection @ values[:-1], 0) * np.exp(-log_counts / 2)
    with np.errstate(over="ignore"):
        return SphereSpectrum(eigenvalues, np.round(np.exp(log_counts)), float(values[-1]))


def _evaluate_on_circle(
    net: Sequential, sphere: Sphere, cosines: Float[np.ndarray, " nodes"], seed: int
) -> Float[np.ndarray, " nodes"]:
    """Return the kernel between points of a random great circle whose angles have `cosines`."""
    basis = sphere.radius * np.linalg.qr(sphere.sample(2, seed=seed).T)[0].T
    points = np.column_stack([cosines, np.sqrt(1 - cosines**2)]) @ basis
    return kernel(net, points, basis[:1])[:, 0]
