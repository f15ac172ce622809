"""Less common activations with closed-form kernel rules, most of them with parameters."""

import math
from collections.abc import Sequence
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.layers import base
from widthwise.layers.activations import MAX_ORDER, Moment, PiecewiseLinear, Pointwise
from widthwise.layers.base import POSITIONWISE, Activations, Layer, Scalar, Traits
from widthwise.layers.covariance import Covariance
from widthwise.numerics import closed_forms


def _set_real_fields(layer: Layer, **values: float) -> None:
    """Validate hyperparameters of either sign, and assign them in the layer's constructor."""
    for name, value in values.items():
        setattr(layer, name, base.validate_hyperparameter(name, value, is_signed=True))


class ABReLU(PiecewiseLinear):
    """The activation `negative_slope` × min(z, 0) + `positive_slope` × max(z, 0).

    Args:
        negative_slope: The slope for negative z.
        positive_slope: The slope for positive z.

    Examples:
        >>> ww.ABReLU(0.5, 2.0).function(jnp.array([-1.0, 2.0])).tolist()
        [-0.5, 4.0]
    """

    negative_slope: Scalar
    positive_slope: Scalar

    def __init__(self, negative_slope: float, positive_slope: float) -> None:
        _set_real_fields(self, negative_slope=negative_slope, positive_slope=positive_slope)

    @property
    def _slopes(self) -> tuple[Scalar, Scalar]:
        return self.negative_slope, self.positive_slope


class Sign(Pointwise):
    """The sign function. It has no gradient, and so no NTK.

    Examples:
        >>> ww.Sign().function(jnp.array([-3.0, 0.0, 2.0])).tolist()
        [-1.0, 0.0, 1.0]
    """

    _product_snaps_covariance = True

    @property
    def traits(self) -> Traits:
        return replace(super().traits, differentiable=False)

    def function(self, x: Array) -> Array:
        return jnp.sign(x)

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        both_positive = closed_forms.compute_threshold_power_kernel(0, a, c, b)
        return jnp.where((a > 0) & (b > 0), 4 * both_positive - 1, 0)


class ScaledErf(Pointwise):
    """The activation `amplitude` × erf(`scale` × z) + `offset`.

    `ScaledErf(0.5, 0.4163, 0.5)` is within 0.01 of the logistic sigmoid.

    Args:
        amplitude: The factor of the output. Default: 1.
        scale: The factor of the input. Default: 1.
        offset: The constant term. Default: 0.

    Examples:
        >>> ww.ScaledErf(0.5, 1.0, 0.5).function(jnp.array([0.0, 9.0])).tolist()
        [0.5, 1.0]
    """

    _is_smooth = True

    amplitude: Scalar
    scale: Scalar
    offset: Scalar

    def __init__(self, amplitude: float = 1.0, scale: float = 1.0, offset: float = 0.0) -> None:
        _set_real_fields(self, amplitude=amplitude, scale=scale, offset=offset)

    def function(self, x: Array) -> Array:
        return self.amplitude * jax.lax.erf(self.scale * x) + self.offset

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        scaled = (self.scale**2 * moment for moment in (a, c, b))
        return self.amplitude**2 * closed_forms.compute_erf_kernel(*scaled) + self.offset**2


class Sinusoid(Pointwise):
    """The activation `amplitude` × sin(`frequency` × z + `phase`).

    Args:
        amplitude: The factor of the output. Default: 1.
        frequency: The angular frequency. Default: 1.
        phase: The phase in radians. Default: 0.

    Examples:
        >>> float(ww.Sinusoid(3.0, 30.0, np.pi / 2).function(jnp.array(0.0)))
        3.0
    """

    _is_smooth = True

    amplitude: Scalar
    frequency: Scalar
    phase: Scalar

    def __init__(self, amplitude: float = 1.0, frequency: float = 1.0, phase: float = 0.0) -> None:
        _set_real_fields(self, amplitude=amplitude, frequency=frequency, phase=phase)

    def function(self, x: Array) -> Array:
        return self.amplitude * jnp.sin(self.frequency * x + self.phase)

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        odd = closed_forms.compute_sin_kernel(a, c, b, self.frequency**2)
        even = closed_forms.compute_cos_kernel(a, c, b, self.frequency**2)
        odd_share, even_share = jnp.cos(self.phase) ** 2, jnp.sin(self.phase) ** 2
        return self.amplitude**2 * (odd_share * odd + even_share * even)


class Cos(Sinusoid):
    """The cosine.

    Examples:
        >>> float(ww.Cos().function(jnp.array(0.0)))
        1.0
    """

    def __init__(self) -> None:
        super().__init__(phase=math.pi / 2)


class RBF(Pointwise):
    """The activation √2 sin(√(2 `gamma`) z + π/4), whose kernel is exp(−`gamma` E (z − z′)²).

    Args:
        gamma: 1 / (2 ℓ²) for the length scale ℓ. Default: 1.

    Examples:
        >>> net = ww.Sequential(ww.Dense(), ww.RBF(0.5), ww.Dense())
        >>> ww.kernel(net, [[0.0]], [[2.0]]).round(4)
        array([[0.1353]])
    """

    _is_smooth = True

    gamma: Scalar

    def __init__(self, gamma: float = 1.0) -> None:
        self.gamma = base.validate_hyperparameter("gamma", gamma)

    def function(self, x: Array) -> Array:
        return math.sqrt(2) * jnp.sin(base.compute_deviation(2 * self.gamma) * x + math.pi / 4)

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        return jnp.exp(self.gamma * (2 * c - (a + b)))


class Exp(Pointwise):
    """The activation `amplitude` × exp(`rate` × z).

    Args:
        amplitude: The factor of the output. Default: 1.
        rate: The factor of the input. Default: 1.

    Examples:
        >>> float(ww.Exp(2.0).function(jnp.array(0.0)))
        2.0
    """

    _is_smooth = True

    amplitude: Scalar
    rate: Scalar

    def __init__(self, amplitude: float = 1.0, rate: float = 1.0) -> None:
        _set_real_fields(self, amplitude=amplitude, rate=rate)

    def function(self, x: Array) -> Array:
        return self.amplitude * jnp.exp(self.rate * x)

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        return self.amplitude**2 * jnp.exp(self.rate**2 * ((a + b) / 2 + c))


class Gaussian(Pointwise):
    """The activation `amplitude` × exp(`rate` × z²).

    Args:
        amplitude: The factor of the output. Default: 1.
        rate: The factor of z². If it is positive, the kernel is finite only for variances below
            1 / (4 `rate`). Default: −1.

    Examples:
        >>> round(float(ww.Gaussian().function(jnp.array(1.0))), 4)
        0.3679
    """

    _is_smooth = True

    amplitude: Scalar
    rate: Scalar

    def __init__(self, amplitude: float = 1.0, rate: float = -1.0) -> None:
        _set_real_fields(self, amplitude=amplitude, rate=rate)

    def function(self, x: Array) -> Array:
        return self.amplitude * jnp.exp(self.rate * x * x)

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        return self.amplitude**2 * closed_forms.compute_gaussian_kernel(a, c, b, self.rate)


class Gabor(Pointwise):
    """The activation exp(−z²) sin(z).

    Examples:
        >>> round(float(ww.Gabor().function(jnp.array(1.0))), 4)
        0.3096
    """

    _is_smooth = True

    def function(self, x: Array) -> Array:
        return jnp.exp(-x * x) * jnp.sin(x)

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        return closed_forms.compute_gabor_kernel(a, c, b)


class Polynomial(Pointwise):
    """A polynomial of degree at most 12.

    Args:
        coefficients: The coefficients of 1, z, z² and so on.

    Examples:
        >>> float(ww.Polynomial([1, 0, 0, 2]).function(jnp.array(2.0)))
        17.0
    """

    _is_smooth = True

    coefficients: tuple[Scalar, ...]

    def __init__(self, coefficients: Sequence[float] | np.ndarray | Array) -> None:
        is_vector = isinstance(coefficients, list | tuple) or getattr(coefficients, "ndim", 0) == 1
        if not (is_vector and 0 < len(coefficients) <= MAX_ORDER + 1):
            raise WidthwiseError(
                f"coefficients must be a list of 1 to {MAX_ORDER + 1} numbers, lowest power first, "
                f"such as [0, 0, 0, 1] for z³; got {coefficients!r}."
            )
        self.coefficients = tuple(
            base.validate_hyperparameter("Each coefficient", value, is_signed=True)
            for value in coefficients
        )

    def function(self, x: Array) -> Array:
        return jnp.polyval(jnp.array(self.coefficients[::-1], x.dtype), x, unroll=MAX_ORDER + 1)

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        return closed_forms.compute_polynomial_kernel(self.coefficients, a, c, b)


class Hermite(Polynomial):
    """The probabilists' Hermite polynomial, scaled to mean square 1 for a standard normal input.

    For inputs of variance 1, its kernel is their correlation to the power `degree`.

    Args:
        degree: From 0 to 12.

    Examples:
        >>> round(float(ww.Hermite(3).product(*jnp.array([1.0, 0.5, 1.0]))), 4)
        0.125
    """

    degree: int = eqx.field(static=True)

    def __init__(self, degree: int) -> None:
        self.degree = validation.validate_integer("degree", degree, minimum=0, maximum=MAX_ORDER)
        monic = np.polynomial.hermite_e.herme2poly([0] * self.degree + [1])
        super().__init__(monic / math.sqrt(math.factorial(self.degree)))


class ExpNormalized(Layer):
    """The normalised Gaussian kernel of Shankar et al. (2020): √(q q′) exp(`gamma` (ρ + `shift`)).

    q and q′ are the variances of its Gaussian input, and ρ is their correlation. The finite layer
    divides by the root mean square of the units, applies `RBF`, and restores the scale. Like
    `LayerNorm`, it couples the units.

    Args:
        gamma: The factor of the exponent. Default: 1.
        shift: The shift of the correlation. Default: −1, which keeps the variances.

    Examples:
        >>> net = ww.Sequential(ww.Dense(), ww.ExpNormalized(), ww.Dense())
        >>> ww.kernel(net, 2 * np.eye(2)).round(4)
        array([[2.    , 0.7358],
               [0.7358, 2.    ]])
    """

    gamma: Scalar
    shift: Scalar

    def __init__(self, gamma: float = 1.0, shift: float = -1.0) -> None:
        self.gamma = base.validate_hyperparameter("gamma", gamma)
        _set_real_fields(self, shift=shift)

    @property
    def traits(self) -> Traits:
        return POSITIONWISE

    @property
    def _gain(self) -> Array:
        return jnp.exp(self.gamma * (1 + self.shift) / 2)

    def forward(self, params: PyTree, x: Activations) -> Activations:
        root, inverse = closed_forms.compute_sqrt_and_inverse(jnp.mean(x * x, -1, keepdims=True))
        return (self._gain * root * RBF(self.gamma / 2).function(x * inverse)).astype(x.dtype)

    def propagate(self, covariance: Covariance) -> Covariance:
        (left, left_inverse), (right, right_inverse) = (
            closed_forms.compute_sqrt_and_inverse(covariance.same_position(own))
            for own in (covariance.left, covariance.right)
        )
        unit = RBF(self.gamma / 2).propagate(covariance.scale_sides(left_inverse, right_inverse))
        return unit.scale_sides(self._gain * left, self._gain * right)
