"""A control variate for any covariance between a dense unit's score and its Δ.

A unit's pre-activations are z = F g, for standard normal g. On real data most of the score's
variance is in a few directions of g, such as the one that raises z at all points, and there
the score is close to the polynomial

    q = gᵀ B g − tr B + β₁ He₁(x) + β₃ He₃(x) + β₅ He₅(x),        x = uᵀg

He are Hermite polynomials, u is a unit vector, and B and β are the score's exact least-squares
coefficients. E[qΔ] is known without sampling, so only the covariance of score − q is sampled.

- For the quadratic part, E[qΔ] is the derivative of the kernel rule along 2 F B Fᵀ, by Price's
  theorem.
- The odd part needs the odd part of φφᵀ. That is α (z_a φ_b + φ_a z_b) plus even and linear terms
  if φ(z) − φ(−z) = 2αz, as for ReLU, leaky ReLU, GELU, SiLU and softplus. Integration by parts then
  leaves integrals over one variable. For any other activation β is 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial.hermite_e import hermevander

from widthwise.corrections.sensitivity import apply_slopes, linearize_activation, replace_moments
from widthwise.layers.base import Layer
from widthwise.layers.covariance import Covariance
from widthwise.numerics.closed_forms import compute_sqrt_and_inverse

_ODD_DEGREES = np.array([1, 3, 5])
# E He² for each degree, and the coefficients of x, x³ and x⁵ in each polynomial.
_HERMITE_NORMS = np.array([1.0, 6.0, 120.0])
_HERMITE_COEFFICIENTS = np.array([[1.0, 0.0, 0.0], [-3.0, 1.0, 0.0], [15.0, -10.0, 1.0]])
# Quadrature panels for a standard normal variable. They are graded towards the usual kink, at 0.
_PANEL_EDGES = np.array([0, 0.03, 0.1, 0.3, 0.7, 1.5, 3, 5, 7.5, 10.5])
_NODES_PER_PANEL = 14
# The relative error within which the odd part must be linear, and the quadrature must give E φ².
_TOLERANCE = 1e-11


class QuadraticForm(NamedTuple):
    """The function φᵀ `matrix` φ + `diagonal`ᵀφ² of a unit's activations on the training points."""

    matrix: Float[Array, "n n"]
    diagonal: Float[Array, "n 1"]

    def evaluate(self, phi: Float[Array, "joint units"]) -> Float[Array, " units"]:
        """Return the value for each unit."""
        phi = phi[: len(self.matrix)]
        return jnp.sum(phi * (self.matrix @ phi + self.diagonal * phi), axis=0)

    def compute_mean(self, products: Covariance) -> Float[Array, ""]:
        """Return the mean value, for units with E φφᵀ = `products`."""
        n = len(self.matrix)
        return jnp.vdot(self.matrix, products.cross[:n]) + jnp.vdot(
            self.diagonal, products.left[:n]
        )


class PolynomialControl(NamedTuple):
    """The polynomial q, whose mean is 0."""

    #: B
    quadratic: Float[Array, "dimension dimension"]
    #: u
    direction: Float[Array, " dimension"]
    #: β
    odd_coefficients: Float[Array, " degrees"]

    @property
    def variance(self) -> Float[Array, ""]:
        """E q²."""
        return 2 * jnp.sum(self.quadratic**2) + self.odd_coefficients**2 @ _HERMITE_NORMS

    def evaluate(self, normals: Float[Array, "dimension units"]) -> Float[Array, " units"]:
        """Return q for each column g of `normals`."""
        x = self.direction @ normals
        odd = x * jnp.polyval((self.odd_coefficients @ _HERMITE_COEFFICIENTS)[::-1], x**2)
        return jnp.sum(normals * (self.quadratic @ normals), 0) - jnp.trace(self.quadratic) + odd


def fit_control(
    form: QuadraticForm,
    factor: Float[Array, "joint dimension"],
    activation: Layer,
    inputs: Covariance,
) -> tuple[PolynomialControl, Covariance]:
    """Return the polynomial q that is closest to `form`, and E[qΔ].

    Args:
        form: The score, or a similar function.
        factor: F.
        activation: φ.
        inputs: The covariance of the pre-activations, between joint and training points.
    """
    n, slopes = len(form.matrix), linearize_activation(activation, inputs)

    def compute_quadratic_response(quadratic: Array) -> Covariance:
        scaled = 2 * factor @ quadratic
        variances = jnp.sum(scaled * factor, axis=1, keepdims=True)
        moments = variances, scaled @ factor[:n].T, variances[:n].T
        return apply_slopes(slopes, replace_moments(inputs, moments))

    compute_odd_response = _create_odd_response(factor, activation, inputs)

    # The basis is orthogonal, so each coefficient is a covariance with the form over a variance.
    def project(compute_response: Callable[[Array], Covariance], shape: tuple[int, ...]) -> Array:
        return jax.grad(lambda at: form.compute_mean(compute_response(at)))(jnp.zeros(shape))

    dimension = factor.shape[1]
    quadratic = project(compute_quadratic_response, (dimension, dimension))
    gradient = project(lambda u: compute_odd_response(u, jnp.eye(3)[0]), (dimension,))
    direction = gradient * compute_sqrt_and_inverse(gradient @ gradient)[1]
    odd = project(lambda beta: compute_odd_response(direction, beta), (3,)) / _HERMITE_NORMS
    control = PolynomialControl((quadratic + quadratic.T) / 4, direction, odd)
    response = compute_quadratic_response(control.quadratic).add(
        compute_odd_response(direction, odd)
    )
    # A custom kernel rule may have no finite derivative between equal inputs.
    is_finite = jnp.isfinite(response.cross.sum() + response.left.sum() + control.variance)
    return jax.tree.map(lambda array: jnp.where(is_finite, array, 0), (control, response))


def _create_odd_response(
    factor: Float[Array, "joint dimension"], activation: Layer, inputs: Covariance
) -> Callable[[Array, Array], Covariance]:
    """Return the function from u and β to E[qΔ] for the odd part of q, or to 0 if it is unknown."""
    n, (deviation, inverse) = inputs.cross.shape[1], compute_sqrt_and_inverse(inputs.left)
    points, point_weights = np.polynomial.legendre.leggauss(_NODES_PER_PANEL)
    half_lengths = np.diff(_PANEL_EDGES)[:, None] / 2
    nodes = (_PANEL_EDGES[:-1, None] + half_lengths * (points + 1)).ravel()
    # Each node stands for itself and its negative.
    weights = (half_lengths * point_weights).ravel() * np.exp(-(nodes**2) / 2) * np.sqrt(2 / np.pi)
    z, params = deviation * nodes, activation.parameters((1,), ())[0]
    positive, negative = activation.forward(params, z), activation.forward(params, -z)
    even, odd = (positive + negative) / 2, (positive - negative) / 2
    slope = jnp.vdot(odd, z) * compute_sqrt_and_inverse(jnp.vdot(z, z))[1] ** 2
    squares = activation.propagate(inputs).left[:, 0]
    is_linear = (odd - slope * z) ** 2 @ weights <= _TOLERANCE**2 * squares
    is_resolved = jnp.abs((even**2 + odd**2) @ weights - squares) <= _TOLERANCE * squares
    # α E[φ(z) He(z / deviation)], for the degrees 0, 2, 4 and 6.
    moments = even @ (weights[:, None] * hermevander(nodes, 6)[:, ::2])
    moments = jnp.where(jnp.all(is_linear & is_resolved), slope * moments, 0)

    def compute_response(direction: Array, coefficients: Array) -> Covariance:
        covariances = factor @ direction[:, None]
        rho = covariances * inverse
        powers = jnp.hstack([rho ** int(degree - 1) for degree in _ODD_DEGREES])
        by_covariance = rho * inverse * ((powers * moments[:, 1:]) @ coefficients[:, None])
        by_direction = (powers * moments[:, :-1]) @ (_ODD_DEGREES * coefficients)[:, None]
        left = 2 * (inputs.left * by_covariance + covariances * by_direction)
        cross = inputs.cross * (by_covariance + by_covariance[:n].T)
        cross += covariances * by_direction[:n].T + by_direction * covariances[:n].T
        return Covariance.from_moments(left, cross, left[:n].T)

    return compute_response
