"""The GP's mean and its 1/N correction, averaged over training sets of about n points.

These are Eq. 13 and Eq. 14 of the finite-width paper (Naveh et al.).
"""

import abc
import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.corrections.expansion import Correction
from widthwise.corrections.route import require_no_overflow
from widthwise.corrections.spherical import SphericalUnits
from widthwise.inference.leave_one_out import estimate_effective_parameters
from widthwise.inference.posterior import Posterior, posterior, refit_posterior
from widthwise.inference.sphere import DEGREE_COUNT, QuadraticTarget, Sphere, sphere_spectrum
from widthwise.layers.inputs import Inputs
from widthwise.layers.network import Sequential, validate_inputs, validate_network
from widthwise.layers.static_analysis import split_dense_stack

# The true average over training sets differs from Eq. 13 by about the parameters per point.
_MAX_PARAMETERS_PER_POINT = 0.1


class SphereCorrection(NamedTuple):
    """The coefficient of 1/N in the averaged mean on a sphere, at each test point.

    Attributes:
        mean: The coefficient, which is `linear` + `cubic`.
        mean_error: The change in `mean` from halving the number of quadrature nodes.
        linear: The part that is linear in the target.
        cubic: The part that is cubic in the target.
    """

    mean: Float[np.ndarray, " n_test"]
    mean_error: Float[np.ndarray, " n_test"]
    linear: Float[np.ndarray, " n_test"]
    cubic: Float[np.ndarray, " n_test"]


class EquivalentKernel(abc.ABC):
    """A network's predictions averaged over training sets, from `ww.equivalent_kernel`.

    Attributes:
        n: The expected number of training points.
        noise: The noise variance σ².

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> ww.equivalent_kernel(ww.mlp(), x, y, n=3, noise=0.1)
        Equivalent kernel at n = 3: 2.3 parameters, too many for it to hold
    """

    def __init__(self, n: float, noise: float, sample_size: float = math.inf) -> None:
        self.n, self.noise, self._sample_size = n, noise, sample_size

    def __repr__(self) -> str:
        warning = "" if self.holds else ", too many for it to hold"
        return f"Equivalent kernel at n = {self.n:,g}: {self.parameters:,.1f} parameters{warning}"

    @property
    def holds(self) -> bool:
        """True if `n`, and the size of the sample if there is one, exceed 10 × `parameters`."""
        return self.parameters <= _MAX_PARAMETERS_PER_POINT * min(self.n, self._sample_size)

    @property
    @abc.abstractmethod
    def parameters(self) -> float:
        """The effective number of parameters, Σ λ / (λ + σ²/n) over the kernel's eigenvalues."""

    @abc.abstractmethod
    def at(self, n: float) -> "EquivalentKernel":
        """Return the equivalent kernel of the same problem with another training size.

        Args:
            n: The expected number of training points.

        Returns:
            A new equivalent kernel. On a sphere it reuses this one's spectrum.

        Raises:
            WidthwiseError: If `n` is not positive.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> ww.equivalent_kernel(ww.mlp(), x, y, n=3, noise=0.1).at(30).n
            30.0
        """

    @abc.abstractmethod
    def mean(self, x_test: ArrayLike) -> Float[np.ndarray, " n_test *outputs"]:
        """Return the dataset-averaged posterior mean at `x_test` (Eq. 13).

        Args:
            x_test: The test inputs, of shape (n_test, *features).

        Returns:
            The mean at infinite width, of shape (n_test, *outputs).

        Raises:
            WidthwiseError: If `x_test` is invalid, or does not lie on the sphere.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> ww.equivalent_kernel(ww.mlp(), x, y, n=3, noise=0.1).mean(x[:2]).round(3)
            array([ 0.904, -0.067])
        """

    @abc.abstractmethod
    def discrepancy(
        self, target: ArrayLike | QuadraticTarget | None = None
    ) -> Float[np.ndarray, " m *outputs"] | QuadraticTarget:
        """Return a target minus its dataset-averaged posterior mean.

        Args:
            target: Values at the sample's points, of shape (m, *outputs), or a `QuadraticTarget`
                on a sphere. Default: the `y` of `ww.equivalent_kernel`.

        Returns:
            The part of the target that is not learned, in the same form as the target.

        Raises:
            WidthwiseError: If `target` does not have the form of `y`.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> ww.equivalent_kernel(ww.mlp(), x, y, n=3, noise=0.1).discrepancy().round(3)
            array([ 0.096,  0.067, -0.167])
        """

    @abc.abstractmethod
    def correction(self, x_test: ArrayLike, **options: Any) -> Correction | SphereCorrection:
        """Return the coefficient of 1/N in the dataset-averaged mean at `x_test` (Eq. 14).

        Args:
            x_test: The test inputs, of shape (n_test, *features).
            **options: The options of `Posterior.correction`. They have no effect on a sphere.

        Returns:
            On a sample, a `Correction`. On a sphere, a named tuple of arrays of shape (n_test,):
            the coefficient `mean`, its quadrature error `mean_error`, and its parts that are
            `linear` and `cubic` in the target.

        Raises:
            WidthwiseError: If `x_test` is invalid, or on a sphere if the network does not have
                exactly one hidden `Dense` layer.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> ww.equivalent_kernel(ww.mlp(), x, y, n=3, noise=0.1).correction(x[:2]).mean.round(2)
            array([-0.58,  0.02])
        """


class _SampleEquivalentKernel(EquivalentKernel):
    """On a sample of m points, Eq. 13 and 14 are the ordinary formulas with noise σ² m / n."""

    def __init__(self, post: Posterior, n: float, noise: float) -> None:
        super().__init__(n, noise, len(post.x))
        self._posterior = post

    @cached_property
    def parameters(self) -> float:
        return estimate_effective_parameters(self._posterior)

    def at(self, n: float) -> EquivalentKernel:
        n = validation.validate_positive("n", n)
        post = refit_posterior(self._posterior, self.noise * self._sample_size / n)
        return _SampleEquivalentKernel(post, n, self.noise)

    def mean(self, x_test: ArrayLike) -> Float[np.ndarray, " n_test *outputs"]:
        return self._posterior.mean(x_test)

    def discrepancy(self, target: Any = None) -> Float[np.ndarray, " m *outputs"]:
        post = self._posterior
        if target is not None:
            post = posterior(post.net, post.x, target, noise=post.noise)
        return post.y - post.mean(post.x)

    def correction(self, x_test: ArrayLike, **options: Any) -> Correction:
        return self._posterior.correction(x_test, **options)


class _HarmonicExpansion:
    """The parts of an equivalent kernel on a sphere that depend on neither n nor the target."""

    def __init__(self, net: Sequential, sphere: Sphere) -> None:
        self.net, self.sphere = net, sphere
        self.spectrum = sphere_spectrum(net, sphere)

    @cached_property
    def unit_grids(self) -> list[SphericalUnits]:
        """The hidden units on a fine quadrature grid, and on one with half as many nodes."""
        stages, sphere = split_dense_stack(self.net) or [], self.sphere
        if len(stages) != 1:
            raise WidthwiseError(
                "On a Sphere, the correction needs a network with one hidden Dense layer. For "
                "this network pass a sample, such as x = sphere.sample(2000) and y = target(x), "
                "or pass correction=False to ww.learning_curve."
            )
        sizes = DEGREE_COUNT, DEGREE_COUNT // 2
        return [SphericalUnits(stages[0], sphere.dimension, sphere.radius, size) for size in sizes]


class _SphereEquivalentKernel(EquivalentKernel):
    """On a sphere, Eq. 13 and 14 are sums over the degrees of spherical harmonics."""

    def __init__(self, expansion: _HarmonicExpansion, target: Any, n: float, noise: float) -> None:
        super().__init__(n, noise)
        if not isinstance(target, QuadraticTarget):
            raise WidthwiseError(
                "On a Sphere, the equivalent kernel takes a ww.QuadraticTarget. For another "
                "target pass a sample, such as x = sphere.sample(2000) and y = target(x)."
            )
        self._expansion, self._sphere = expansion, expansion.sphere
        self._target, self._harmonics = target, target.harmonics(expansion.sphere)
        self._unlearned_fractions = expansion.spectrum.discrepancy(n=n, noise=noise)[:3]

    @property
    def parameters(self) -> float:
        return self._expansion.spectrum.parameters(n=self.n, noise=self.noise)

    def at(self, n: float) -> EquivalentKernel:
        n = validation.validate_positive("n", n)
        return _SphereEquivalentKernel(self._expansion, self._target, n, self.noise)

    def mean(self, x_test: ArrayLike) -> Float[np.ndarray, " n_test"]:
        directions = self._sphere.directions(x_test)
        return (1 - self._unlearned_fractions) @ self._harmonics.evaluate(directions)

    def discrepancy(self, target: Any = None) -> QuadraticTarget:
        if target is not None:
            other = _SphereEquivalentKernel(self._expansion, target, self.n, self.noise)
            return other.discrepancy()
        factors = self._unlearned_fractions / self._sphere.radius ** np.arange(3)
        constant, vector, matrix = map(np.multiply, factors, self._harmonics)
        return QuadraticTarget(matrix, vector, float(constant))

    def correction(self, x_test: ArrayLike, **options: Any) -> SphereCorrection:
        expansion, directions = self._expansion, self._sphere.directions(x_test)
        ridge, scale = self.noise / self.n, expansion.net.readout.weight_var**2
        eigenvalues, parts = expansion.spectrum.eigenvalues, []
        with np.errstate(over="ignore", invalid="ignore"):
            for grid in expansion.unit_grids:
                terms = grid.compute_moments(eigenvalues, ridge, self._harmonics, directions)
                parts.append(require_no_overflow(scale * np.hstack([terms.linear, terms.cubic])))
        fine, coarse = np.sum(parts, axis=2)
        return SphereCorrection(fine, np.abs(fine - coarse), *parts[0].T)


def equivalent_kernel(
    net: Sequential,
    x: ArrayLike | Inputs | Sphere,
    y: ArrayLike | QuadraticTarget,
    *,
    n: float,
    noise: float,
) -> EquivalentKernel:
    """Average a network's predictions over training sets of about `n` points.

    The approximation holds when `n` is large relative to the effective number of parameters, which
    the result's `holds` reports.

    Args:
        net: The network.
        x: A sample of inputs, of shape (m, *features), with m well above `n` if possible. Or a
            `Sphere`, on which the cost does not depend on `n`.
        y: The sample's targets, of shape (m, *outputs), or a `QuadraticTarget` with a `Sphere`.
        n: The expected number of training points. It need not be an integer.
        noise: The noise variance σ², in the targets' units squared.

    Returns:
        An object that gives the averaged mean, its discrepancy and its 1/N correction.

    Raises:
        WidthwiseError: If the data are invalid, `n` or `noise` is not positive, or on a `Sphere` if
            the kernel is not rotation invariant.

    Examples:
        >>> x = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])
        >>> sphere, target = ww.Sphere(2, radius=1), ww.QuadraticTarget(np.diag([1.0, -1.0]))
        >>> average = ww.equivalent_kernel(ww.mlp(), sphere, target, n=200, noise=0.1)
        >>> average.mean(x[:2]).round(3), average.holds
        (array([ 0.988, -0.277]), True)
    """
    net = validate_network(net)
    n = validation.validate_positive("n", n)
    noise = validation.validate_positive("noise", noise)
    if net.traits.reads_same_example:
        raise WidthwiseError(
            "The equivalent kernel weights each point as n / m identical examples, but with "
            "dropout every example has its own mask. Use learning_curve with the method draws."
        )
    if isinstance(x, Sphere):
        return _SphereEquivalentKernel(_HarmonicExpansion(net, x), y, n, noise)
    sample_size = len(validate_inputs(net, x))
    post = posterior(net, x, y, noise=noise * sample_size / n)  # type: ignore[arg-type]
    return _SampleEquivalentKernel(post, n, noise)
