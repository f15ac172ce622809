"""The term of the last hidden layer, if it is dense.

Its Δ reaches the kernel unchanged and has rank one, so the term needs only the covariances that
`widthwise.corrections.exact_route` defines.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from widthwise.core.compilation import task_jit
from widthwise.corrections import control_variate, dense_units, exact_route
from widthwise.corrections.dense_units import UnitLaw, Units, UnitSampler
from widthwise.corrections.polynomial_control import PolynomialControl, QuadraticForm
from widthwise.corrections.route import Coefficient, ExpansionPoint

# Without its own control variate, the part that is cubic in y is sampled separately only if a unit
# then costs this many times less.
_MIN_CUBIC_SAVING = 4
# Units are processed this many at a time, so that they stay in the cache, unless F has too many
# columns to stay there.
_UNITS_PER_CHUNK, _MAX_CACHED_DIMENSION = 128, 512


class _FormControl(NamedTuple):
    """The polynomial control variate q for h and s²."""

    polynomial: PolynomialControl
    #: The covariances of q with δs, δ², h and s².
    covariances: exact_route.TwoPointMoments


class _CubicMoment(UnitSampler):
    """The part of the mean's coefficient that is cubic in y.

    It needs no product with K̃⁻¹, and has most of the noise if the targets are large.
    """

    weight_var: float
    means: exact_route.TwoPointMoments
    #: E φ s
    phi_s: Float[Array, "joint outputs"]
    sphere: control_variate.SamplingSphere | None
    control: control_variate.QuadraticControlVariate | None

    def __init__(
        self,
        point: ExpansionPoint,
        law: UnitLaw,
        weight_var: float,
        means: exact_route.TwoPointMoments,
    ) -> None:
        self.point, self.law, self.weight_var, self.means = point, law, weight_var, means
        factor, weights = np.asarray(law.factor), np.asarray(point.weights)
        self.phi_s = jax.device_put(np.asarray(law.products.cross) @ weights)
        self.sphere = self.control = None
        if (power := law.power) is not None:
            self.sphere = control_variate.create_sphere(power, factor.shape[1])
            self.control = control_variate.create_control_variate(power, factor, weights)

    @property
    def unit_cost(self) -> float:
        rows, dimension = self.law.factor.shape
        return rows * (dimension + 4 * self.point.output_count + 10) + 50 * dimension

    def estimate_batch(self, normals: Units) -> tuple[Coefficient, Coefficient, float]:
        normals = _project_to_sphere(normals, self.sphere)
        moment = self.point.compute_residual(_average_in_chunks(self._estimate_moment, normals))
        mean = self.weight_var**2 / 2 * (moment - self.means.delta_s * self.means.s2.sum())
        return mean, jnp.zeros_like(mean), 0.0

    def _estimate_moment(self, normals: Units) -> Float[Array, "joint outputs"]:
        """Return E φ s |s|²."""
        phi, weights = self.law.average_activations(normals)[0], self.point.weights
        ratio = 1.0 if self.sphere is None else self.sphere.two_point_ratio
        moment = _average_cubic_moment(phi, weights, ratio * self.phi_s)
        if (control := self.control) is None:
            return moment
        psi = self.law.average_activations(normals, control.evaluate_fit)[0]
        fitted = _average_cubic_moment(psi, weights, jnp.asarray(control.linear_moment))
        return moment + control.cubic_moment - fitted


class _FormCovariances(UnitSampler):
    """The layer's term, from the covariances of δs and δ² with h and s².

    Every product is centred on moments that are known exactly.
    """

    weight_var: float
    means: exact_route.TwoPointMoments
    control: _FormControl | None
    #: Only without a control, whose moments are the Gaussian's.
    sphere: control_variate.SamplingSphere | None
    #: 1 to include the part that is cubic in y, and 0 if `_CubicMoment` samples it.
    cubic_weight: float = 1.0

    @property
    def unit_cost(self) -> float:
        return self._count_cost(1, self.control is not None)

    def estimate_batch(self, normals: Units) -> tuple[Coefficient, Coefficient, Array]:
        normals = _project_to_sphere(normals, self.sphere)
        delta_s, delta2, score_variance = _average_in_chunks(self._estimate_covariances, normals)
        covariances = delta_s[0], delta_s[1], delta2[:, :1], delta2[:, 1:]
        terms = exact_route.LastLayerMoments(self.means, *covariances)
        scale, mean = self.weight_var**2, terms.linear + self.cubic_weight * terms.cubic
        return scale * mean, scale * terms.variance, scale * score_variance

    def _estimate_covariances(self, normals: Units) -> tuple[list[Array], Array, Array]:
        """Return the covariances of δs with h and |s|², of δ² with h and each s², and E ℓ′²."""
        point, means, n = self.point, self.means, self.point.n
        (phi, squares), count = self.law.average_activations(normals), normals.shape[1]
        delta, s = point.compute_residual(phi), phi[:n].T @ point.weights
        delta2 = delta**2 + (squares - phi**2)[n:]
        h = jnp.sum((point.whitener @ phi[:n]) ** 2, axis=0)[:, None]
        # Products are centred on the sphere's moments, and `offset` restores the Gaussian's.
        ratio = 1.0 if self.sphere is None else self.sphere.two_point_ratio
        form_means, offset = jnp.append(means.h, means.s2), ratio**2 - 1
        forms = jnp.hstack([h, s**2]) - ratio * form_means
        score_weights = jnp.append(-point.output_count, jnp.ones(point.output_count)) / 2
        score_variance = jnp.mean((forms * score_weights).sum(axis=1) ** 2)
        score_variance += offset * (form_means @ score_weights) ** 2
        # Each covariance is sampled, plus multiples of exact moments: one for each form.
        exact_parts = []
        if self.control is not None:
            polynomial, known = self.control
            slopes = jnp.append(known.h, known.s2) / jnp.maximum(polynomial.variance, 1e-300)
            forms -= polynomial.evaluate(normals)[:, None] * slopes
            exact_parts.append((known, slopes))
        exact_parts.append((means, offset * form_means - ratio * forms.mean(axis=0)))
        delta_s = [
            delta @ (s * forms[:, columns].sum(axis=1, keepdims=True)) / count
            + sum(moments.delta_s * factors[columns].sum() for moments, factors in exact_parts)
            for columns in (slice(1), slice(1, None))
        ]
        exact_delta2 = sum(moments.delta2 * factors for moments, factors in exact_parts)
        return delta_s, delta2 @ forms / count + exact_delta2, score_variance


@task_jit()
def _fit_control(point: ExpansionPoint, law: UnitLaw) -> _FormControl:
    # The combination of h and s² in the variance's coefficient, averaged over the outputs.
    matrix = point.weights @ point.weights.T / point.output_count - point.inverse
    polynomial, response = law.fit_control(QuadraticForm(matrix, jnp.zeros((point.n, 1))))
    return _FormControl(polynomial, exact_route.compute_two_point_moments(point, response))


def _project_to_sphere(normals: Units, sphere: control_variate.SamplingSphere | None) -> Units:
    if sphere is None:
        return normals
    return normals * (sphere.radius / jnp.linalg.norm(normals, axis=0))


def _average_in_chunks[Result](average: Callable[[Array], Result], normals: Units) -> Result:
    """Return `average(normals)`, evaluated on `_UNITS_PER_CHUNK` units at a time."""
    if len(normals) > _MAX_CACHED_DIMENSION:
        return average(normals)
    chunk_size = min(normals.shape[1], _UNITS_PER_CHUNK)
    chunks = normals.reshape(len(normals), -1, chunk_size).swapaxes(0, 1)
    return jax.tree.map(lambda values: values.mean(axis=0), jax.lax.map(average, chunks))


def _average_cubic_moment(phi: Units, weights: Array, phi_s: Array) -> Array:
    """Return E φ s |s|², with the exactly known `phi_s` = E φ s as a control variate."""
    n, unit_count = len(weights), phi.shape[1]
    s = weights.T @ phi[:n]
    exact, sampled = weights.T @ phi_s[:n], s @ s.T / unit_count
    centered = s * (jnp.sum(s**2, axis=0) - jnp.trace(exact)) - 2 * exact @ s
    remainder = 2 * exact - sampled
    return phi @ centered.T / unit_count + phi_s * jnp.trace(remainder) + 2 * phi_s @ remainder


def create_parts(
    point: ExpansionPoint, law: UnitLaw, weight_var: float, needs_only_score: bool
) -> list[UnitSampler]:
    """Return the parts of the layer's term, the cheaper first, or only the one that gives E ℓ′².

    `weight_var` is the readout's.
    """
    means, control, sphere = exact_route.compute_two_point_moments(point, law.products), None, None
    if point.n >= dense_units.MIN_POINTS_FOR_CONTROL and not needs_only_score:
        control = _fit_control(point, law)
    elif law.power is not None:
        sphere = control_variate.create_sphere(law.power, law.factor.shape[1])
    covariances = _FormCovariances(point, law, weight_var, means, control, sphere)
    if needs_only_score:
        return [covariances]
    cubic = _CubicMoment(point, law, weight_var, means)
    if cubic.control is None and cubic.unit_cost * _MIN_CUBIC_SAVING > covariances.unit_cost:
        return [covariances]
    return [cubic, replace(covariances, cubic_weight=0.0)]
