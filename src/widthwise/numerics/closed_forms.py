"""E φ(u)φ(v) in closed form, for u and v with variances `a` and `b` and covariance `c`.

Roots and reciprocals are taken of `a` and `b` separately, so that they cost once per input, not
once per pair. Derivatives stay finite for parallel, opposite and zero inputs.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from widthwise.numerics import coincidence
from widthwise.numerics.chebyshev import fit_polynomial
from widthwise.numerics.coincidence import Operand, Result

#: A constant of an activation: a number, or a tracer under a JAX transformation.
Coefficient = Any


def compute_sqrt_and_inverse(variance: Operand) -> tuple[Result, Result]:
    """Return the standard deviation and its reciprocal, both 0 at variance 0."""
    is_zero = variance <= 0
    root = jnp.sqrt(jnp.where(is_zero, 1, variance))
    return jnp.where(is_zero, 0, root), jnp.where(is_zero, 0, 1 / root)


def _compute_relu_remainder(rho: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Return (sin θ − θ cos θ) / (2π (1 − ρ)^(3/2)) for ρ = cos θ, which is smooth on [0, 1]."""
    # sin θ − θ cos θ = ∫ t sin t dt, which has no cancellation at small angles.
    points, weights = np.polynomial.legendre.leggauss(12)
    angle = np.arccos(rho)
    t = np.outer(angle, (points + 1) / 2)
    return (t * np.sin(t)) @ weights * angle / 2 / (2 * np.pi * (1 - rho) ** 1.5)


_RELU_REMAINDER = fit_polynomial(_compute_relu_remainder, 1.0, 15)
_ARCSIN_RATIO = fit_polynomial(lambda z: np.arcsin(np.sqrt(z)) / np.sqrt(z), 0.25, 12)


def _differentiate_arcsin(rho: Array, tolerance: float) -> Array:
    """Return 1 / √(1 − ρ²), and 0 at the poles, where it only multiplies a zero change of ρ."""
    is_pole = 1 - jnp.abs(rho) <= tolerance
    return jnp.where(is_pole, 0, jnp.sqrt(1 / jnp.where(is_pole, 1, (1 - rho) * (1 + rho))))


@jax.custom_jvp
def arcsin(x: Operand) -> Result:
    """Return the arcsine to full precision, from a polynomial that XLA vectorises."""
    magnitude = jnp.minimum(jnp.abs(x), 1)
    is_small = magnitude < 0.5
    square = jnp.where(is_small, magnitude * magnitude, (1 - magnitude) / 2)
    reduced = jnp.where(is_small, magnitude, jnp.sqrt(square)) * _ARCSIN_RATIO(square)
    return jnp.copysign(jnp.where(is_small, reduced, np.pi / 2 - 2 * reduced), x)


arcsin.defjvps(lambda tangent, _, x: tangent * _differentiate_arcsin(x, 0.0))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def compute_arccosine_kernel(order: int, rho: Operand) -> Result:
    """Return Cho and Saul's arc-cosine kernel of `order`, halved, at unit variances."""
    # At ±1, order 0 would turn a rounding error of 1e-16 into 1e-8, and depth would add them up.
    magnitude = jnp.where(coincidence.is_unit_correlation(rho), 1, jnp.abs(rho))
    if order == 0:
        return 0.25 + arcsin(jnp.copysign(magnitude, rho)) / (2 * np.pi)
    gap = 1 - magnitude
    remainder = gap * jnp.sqrt(gap) * _RELU_REMAINDER(magnitude)
    current = jnp.where(rho > 0, magnitude, 0) / 2 + remainder
    if order == 1:
        return current
    previous = compute_arccosine_kernel(0, rho)
    for n in range(1, order):
        linear = (2 * n + 1) * jnp.copysign(magnitude, rho) * current
        previous, current = current, linear + n**2 * gap * (1 + magnitude) * previous
    return current


@compute_arccosine_kernel.defjvp
def _differentiate_arccosine_kernel(order: int, primals: tuple, tangents: tuple) -> tuple:
    # Price's theorem: the derivative by ρ is E φ′(u)φ′(v).
    (rho,), (tangent,) = primals, tangents
    if order == 0:
        slope = _differentiate_arcsin(rho, coincidence.get_coincidence_tolerance(rho)) / (2 * np.pi)
    else:
        slope = order**2 * compute_arccosine_kernel(order - 1, rho)
    return compute_arccosine_kernel(order, rho), slope * tangent


def compute_threshold_power_kernel(order: int, a: Operand, c: Operand, b: Operand) -> Result:
    """Return the expectation for φ(u) = u to the power `order` if u > 0, and 0 otherwise."""
    (root_a, inverse_a), (root_b, inverse_b) = map(compute_sqrt_and_inverse, (a, b))
    unit = compute_arccosine_kernel(order, c * inverse_a * inverse_b)
    if order == 0:
        return jnp.where((a > 0) & (b > 0), unit, 0)
    return unit * root_a**order * root_b**order


def compute_erf_kernel(a: Operand, c: Operand, b: Operand) -> Result:
    """Return the expectation for φ = erf, the arcsine kernel."""
    return (2 / np.pi) * arcsin(c * jax.lax.rsqrt(0.5 + a) * jax.lax.rsqrt(0.5 + b))


def compute_gelu_kernel(a: Operand, c: Operand, b: Operand) -> Result:
    """Return the expectation for φ(u) = u Φ(u), where Φ is the standard normal CDF."""
    inverse_a, inverse_b = jax.lax.rsqrt(1 + a), jax.lax.rsqrt(1 + b)
    r = c * inverse_a * inverse_b
    gap = jnp.maximum((1 - r) * (1 + r), float(jnp.finfo(r.dtype).eps))
    bracket = r * r * inverse_a * inverse_b + (a * inverse_a) * (b * inverse_b) * gap
    # Dividing by the root would become `rsqrt`, which XLA vectorises only with AVX-512.
    return c / 4 + (c * arcsin(r) + bracket * jnp.sqrt(gap) / gap) / (2 * np.pi)


def compute_sin_kernel(a: Operand, c: Operand, b: Operand, gain: Coefficient = 1.0) -> Result:
    """Return the expectation for φ(u) = sin(√gain u). For gain 1 it is exp(−(a + b)/2) sinh(c)."""
    # This form neither overflows nor cancels.
    sign = jnp.where(c < 0, -1, 1)
    return -0.5 * sign * jnp.exp(gain * (sign * c - (a + b) / 2)) * jnp.expm1(-2 * gain * sign * c)


def compute_cos_kernel(a: Operand, c: Operand, b: Operand, gain: Coefficient) -> Result:
    """Return the expectation for φ(u) = cos(√gain u). For gain 1 it is exp(−(a + b)/2) cosh(c)."""
    return (jnp.exp(gain * (c - (a + b) / 2)) + jnp.exp(-gain * (c + (a + b) / 2))) / 2


def _compute_determinant(a: Operand, c: Operand, b: Operand) -> Result:
    """Return a b − c², which is exactly 0 for equal or opposite variables of any size."""
    magnitude = jnp.where(c < 0, -c, c)
    determinant = a * (b - magnitude) + magnitude * (a - magnitude)
    return coincidence.replace_value(determinant, jnp.maximum(determinant, 0))


def compute_gaussian_kernel(a: Operand, c: Operand, b: Operand, rate: Coefficient) -> Result:
    """Return the expectation for φ(u) = exp(rate u²), or infinity where E φ² diverges."""
    value = jax.lax.rsqrt(1 - 2 * rate * (a + b) + 4 * rate**2 * _compute_determinant(a, c, b))
    return jnp.where(4 * rate * jnp.maximum(a, b) < 1, value, jnp.inf)


def compute_gabor_kernel(a: Operand, c: Operand, b: Operand) -> Result:
    """Return the expectation for φ(u) = exp(−u²) sin(u)."""
    # The envelopes turn the covariance Σ into (Σ⁻¹ + 2 I)⁻¹, and scale the density.
    shift = 2 * _compute_determinant(a, c, b)
    inverse = 1 / (1 + 2 * (a + b + shift))
    moments = (a + shift) * inverse, c * inverse, (b + shift) * inverse
    return jnp.sqrt(inverse) * compute_sin_kernel(*moments)


def compute_polynomial_kernel(
    coefficients: Sequence[Coefficient], a: Operand, c: Operand, b: Operand
) -> Result:
    """Return the expectation for the polynomial with these `coefficients`, lowest power first.

    By Wick's theorem, it is the sum over k of cᵏ / k! × E φ⁽ᵏ⁾(u) × E φ⁽ᵏ⁾(v).
    """

    def compute_mean_derivative(order: int, variance: Operand) -> Result:
        total = jnp.zeros_like(variance)
        for power in reversed(range(order, len(coefficients), 2)):
            pair_count = (power - order) // 2
            factor = math.factorial(power) / math.factorial(pair_count) / 2**pair_count
            total = total * variance + factor * coefficients[power]
        return total

    total = jnp.zeros_like(c)
    for order in reversed(range(len(coefficients))):
        left, right = (compute_mean_derivative(order, variance) for variance in (a, b))
        total = total * c + left / float(math.factorial(order)) * right
    return total
