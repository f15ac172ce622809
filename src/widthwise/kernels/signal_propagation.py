"""Signal propagation through a deep dense network at infinite width (Poole et al., 2016).

A layer maps the variance q to `weight_var` × E φ(u)² + `bias_var`, and a covariance likewise. This
module finds the fixed points of these maps, their slopes, and the critical line χ₁ = 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike
from scipy.optimize.elementwise import find_root

from widthwise.core import validation
from widthwise.core.compilation import bounded_jit
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import map_batches
from widthwise.core.precision import use_precision
from widthwise.core.resources import require_memory
from widthwise.layers.activation_names import ActivationLike, create_activation
from widthwise.layers.activations import explain_integration_limit
from widthwise.layers.base import Layer
from widthwise.layers.containers import apply_kernel_rule
from widthwise.layers.covariance import Covariance
from widthwise.layers.static_analysis import invalidate_stale_code

_Vector = Float[np.ndarray, " n"]

# The variances at which fixed points are bracketed. The ends stand for 0 and for infinity.
_VARIANCES = np.geomspace(1e-16, 1e12, 28 * 16 + 1)
# The values of weight_var at which the critical point is bracketed.
_WEIGHT_VARS = np.geomspace(1e-8, 1e8, 33)
# A relative change below this is rounding error, as for ReLU's variance at its critical point.
_ROUNDING_TOLERANCE = 1e-12
# The phase is "critical" if χ₁ is within this of 1.
_CRITICAL_TOLERANCE = 1e-6
_MAX_NEWTON_ITERATIONS = 60
_BATCH_SIZE = 64


@dataclass(frozen=True)
class SignalPropagation:
    """The limit of large depth. Each field is a scalar, or has the shape of the variances given.

    Attributes:
        variance: The fixed point q* of a unit's variance. It is 0 if the signal vanishes, and
            infinite if it grows without limit. The slopes are then taken at 1e-16 or at 1e12.
        correlation: The fixed point c* of the correlation between two inputs. It is NaN where
            `variance` is 0 or infinite.
        chi_1: χ₁ = `weight_var` × E φ′² at q*: the factor by which a layer scales the mean square
            of a gradient, or of a small difference between inputs. It is infinite if φ has a jump.
        variance_depth: The depth scale ξ_q, in layers, over which q − q* changes by a factor of e.
        correlation_depth: The same for c − c*, ξ_c. Where `correlation` is NaN, it is
            1 / |log χ₁|, the depth scale of a small difference between inputs.
        phase: "ordered" for χ₁ < 1, "chaotic" for χ₁ > 1, or "critical" within 1e-6 of 1.

    Examples:
        >>> ww.analyze_signal_propagation("relu", weight_var=1.0, bias_var=0.5)
        ordered: χ₁ 0.5, variance 1 (depth scale 1.443), correlation 1 (depth scale 1.443)
    """

    variance: Float[np.ndarray, "*grid"] | float
    correlation: Float[np.ndarray, "*grid"] | float
    chi_1: Float[np.ndarray, "*grid"] | float
    variance_depth: Float[np.ndarray, "*grid"] | float
    correlation_depth: Float[np.ndarray, "*grid"] | float
    phase: np.ndarray | str

    def __repr__(self) -> str:
        if shape := np.shape(self.phase):
            counts = zip(*np.unique(self.phase, return_counts=True), strict=True)
            phases = ", ".join(f"{count:,} {phase}" for phase, count in counts)
            return f"Signal propagation on a grid of shape {shape}: {phases}"
        return (
            f"{self.phase}: χ₁ {self.chi_1:.4g}, variance {self.variance:.4g} (depth scale "
            f"{self.variance_depth:.4g}), correlation {self.correlation:.4g} (depth scale "
            f"{self.correlation_depth:.4g})"
        )


def analyze_signal_propagation(
    activation: ActivationLike,
    *,
    weight_var: ArrayLike,
    bias_var: ArrayLike = 0.0,
    initial_variance: float = 1.0,
) -> SignalPropagation:
    """Compute the fixed points, χ₁ and the depth scales of a deep dense network.

    Args:
        activation: A name such as "tanh", an activation layer, or an elementwise JAX function.
        weight_var: The variance of a weight, times the fan-in: a positive number or an array.
        bias_var: The variance of a bias. It broadcasts against `weight_var`. Default: 0.
        initial_variance: The variance of the first layer's output. It matters only if the variance
            has several fixed points. Default: 1.

    Returns:
        The fixed points and their stability, for each pair of `weight_var` and `bias_var`.

    Raises:
        WidthwiseError: An argument is invalid, or the activation cannot be integrated at the
            variances that the network reaches.

    Examples:
        >>> ww.analyze_signal_propagation("erf", weight_var=[0.5, 3.0], bias_var=0.1).phase.tolist()
        ['ordered', 'chaotic']
    """
    weights = _validate_variances("weight_var", weight_var, validation.validate_positive)
    biases = _validate_variances("bias_var", bias_var, validation.validate_non_negative)
    try:
        shape = np.broadcast_shapes(weights.shape, biases.shape)
    except ValueError:
        raise WidthwiseError(
            f"weight_var, of shape {weights.shape}, and bias_var, of shape {biases.shape}, must "
            "broadcast. For a grid, pass bias_var[:, None]."
        ) from None
    maps = _LayerMaps(activation, initial_variance, int(np.prod(shape)))
    weights, biases = (np.broadcast_to(values, shape).ravel() for values in (weights, biases))

    variance = maps.find_variance(weights, biases)
    chi = maps.compute_chi(weights, variance)
    is_critical = np.abs(chi - 1) <= _CRITICAL_TOLERANCE
    phase = np.select([is_critical, chi < 1], ["critical", "ordered"], "chaotic")
    is_bounded = (variance > 0) & np.isfinite(variance)
    correlation, slope = np.where(is_bounded, 1.0, np.nan), np.where(is_critical, 1.0, chi)
    if (is_chaotic := is_bounded & (phase == "chaotic")).any():
        arguments = weights[is_chaotic], biases[is_chaotic], variance[is_chaotic]
        correlation[is_chaotic], slope[is_chaotic] = maps.find_correlation(*arguments)
    variance_slope = weights * maps.evaluate_square(variance)[1]
    depths = _compute_depth_scale(variance_slope), _compute_depth_scale(slope)
    fields = variance, correlation, chi, *depths, phase
    values: list[Any] = [field.reshape(shape) if shape else field.item() for field in fields]
    return SignalPropagation(*values)


def find_critical_weight_var(
    activation: ActivationLike, *, bias_var: ArrayLike = 0.0, initial_variance: float = 1.0
) -> Float[np.ndarray, "*grid"] | float:
    """Find the `weight_var` at which the ordered phase ends: the edge of chaos.

    There χ₁ = 1, unless the variance's fixed point jumps, as GELU's does, and χ₁ jumps past 1.

    Args:
        activation: A name such as "tanh", an activation layer, or an elementwise JAX function.
        bias_var: The variance of a bias. An array gives the critical line. Default: 0.
        initial_variance: As for `analyze_signal_propagation`. Default: 1.

    Returns:
        A number, or an array with the shape of `bias_var`.

    Raises:
        WidthwiseError: An argument is invalid, or the activation has only one phase.

    Examples:
        >>> ww.find_critical_weight_var("relu")
        2.0
    """
    values = _validate_variances("bias_var", bias_var, validation.validate_non_negative)
    maps, biases = _LayerMaps(activation, initial_variance, values.size), values.ravel()

    def compute_excess(weights: _Vector, biases: _Vector) -> _Vector:
        chi = maps.compute_chi(weights, maps.find_variance(weights, biases))
        # Without a bias, χ₁ − 1 is linear below the critical point and quadratic above it.
        return np.minimum(chi, 2) - (1 - _ROUNDING_TOLERANCE)

    upper, is_ordered = np.zeros(len(biases), int), np.ones(len(biases), bool)
    for index, weight in enumerate(_WEIGHT_VARS):
        if not (count := is_ordered.sum()):
            break
        upper[is_ordered] = index
        is_ordered[is_ordered] = compute_excess(np.full(count, weight), biases[is_ordered]) < 0
    if is_ordered.any() or not upper.all():
        cause = "" if maps.activation.traits.differentiable else " A jump makes χ₁ infinite."
        raise WidthwiseError(
            f"The activation {maps.activation!r} has no critical point: it is "
            f"{'ordered' if is_ordered.any() else 'chaotic'} for every weight_var from "
            f"{_WEIGHT_VARS[0]:g} to {_WEIGHT_VARS[-1]:g}.{cause}"
        )
    bracket = _WEIGHT_VARS[upper - 1], _WEIGHT_VARS[upper]
    tolerances = {"xrtol": _ROUNDING_TOLERANCE}
    critical = find_root(compute_excess, bracket, args=(biases,), tolerances=tolerances).x
    # Rounding to the accuracy reached gives exactly 2 for ReLU, whose variance then stays constant.
    critical = np.array([float(f"{value:.11g}") for value in critical])
    return critical.reshape(values.shape) if values.ndim else critical.item()


class _LayerMaps:
    """The variance and covariance maps of one activation, for `point_count` pairs of variances."""

    def __init__(
        self, activation: ActivationLike, initial_variance: float, point_count: int
    ) -> None:
        self.activation = create_activation(activation)
        if not self.activation.traits.pointwise:
            raise WidthwiseError(
                "activation must act on each unit separately, as ww.Tanh() does; got "
                f"{type(self.activation).__name__}."
            )
        self._start = validation.validate_positive("initial_variance", initial_variance)
        if not _VARIANCES[0] < self._start < _VARIANCES[-1]:
            raise WidthwiseError(
                f"initial_variance must lie between {_VARIANCES[0]:g} and {_VARIANCES[-1]:g}; got "
                f"{initial_variance!r}."
            )
        subject = f"Signal propagation at {point_count:,} points"
        require_memory(32.0 * point_count * len(_VARIANCES), subject, "Use a coarser grid.")
        invalidate_stale_code(self.activation)
        self._grid = np.union1d(_VARIANCES, [self._start])
        self._squares = self.evaluate_square(self._grid)[0]

    def evaluate_square(self, variance: _Vector) -> Float[np.ndarray, "2 n"]:
        """Return E φ(u)², and its derivative by the variance."""
        return self._evaluate(_differentiate_square, _clip_variance(variance))

    def find_variance(self, weights: _Vector, biases: _Vector) -> _Vector:
        """Return the first fixed point in the direction in which the initial variance moves."""
        grid, start = self._grid, np.searchsorted(self._grid, self._start)
        with np.errstate(over="ignore"):
            growth = (weights[:, None] * self._squares + biases[:, None]) / grid - 1
        self._require_integrable(growth[:, start])
        direction = np.where(growth[:, start] > 0, 1, -1)
        is_stationary = np.abs(growth[:, start]) <= _ROUNDING_TOLERANCE
        distance = direction[:, None] * (np.arange(len(grid)) - start)
        # The search also stops at NaN.
        is_past = (distance > 0) & ~(direction[:, None] * growth >= -_ROUNDING_TOLERANCE)
        end = np.where(is_past, distance, len(grid)).argmin(1)
        variance = np.where(is_stationary, self._start, np.where(direction > 0, np.inf, 0.0))
        if not (rows := np.flatnonzero(is_past.any(1) & ~is_stationary)).size:
            return variance
        self._require_integrable(growth[rows, end[rows]])

        def compute_growth(q: _Vector, weight: _Vector, bias: _Vector, sign: _Vector) -> _Vector:
            relative = (weight * self.evaluate_square(q)[0] + bias) / q - 1
            return sign * relative + _ROUNDING_TOLERANCE

        bracket = tuple(np.sort([grid[end[rows] - direction[rows]], grid[end[rows]]], axis=0))
        arguments = weights[rows], biases[rows], direction[rows].astype(float)
        variance[rows] = find_root(compute_growth, bracket, args=arguments).x
        return variance

    def compute_chi(self, weights: _Vector, variance: _Vector) -> _Vector:
        """Return χ₁ at this variance."""
        if not self.activation.traits.differentiable:
            return np.full_like(variance, np.inf)
        variance = _clip_variance(variance)
        slope = self._evaluate(_differentiate_product, variance, variance)[1]
        # A closed form that overflows may have the derivative NaN.
        slope[np.isinf(self.evaluate_square(variance)[0])] = np.inf
        self._require_integrable(slope)
        return weights * slope

    def find_correlation(
        self, weights: _Vector, biases: _Vector, variance: _Vector
    ) -> tuple[_Vector, _Vector]:
        """Return the correlation map's fixed point below 1, and its slope there."""
        # The map is convex on [0, 1], so Newton's method from 0 rises to its first fixed point.
        correlation, slope = np.zeros((2, len(variance)))
        total = weights * self.evaluate_square(variance)[0] + biases
        rows = np.arange(len(variance))
        for _ in range(_MAX_NEWTON_ITERATIONS):
            q, c = variance[rows], correlation[rows]
            product, derivative = self._evaluate(_differentiate_product, q, c * q)
            slope[rows] = weights[rows] * derivative
            residual = (weights[rows] * product + biases[rows]) / total[rows] - c
            is_active = (np.abs(residual) > _ROUNDING_TOLERANCE / 100) & (slope[rows] < 1)
            if not (rows := rows[is_active]).size:
                break
            step = residual[is_active] / (1 - slope[rows])
            correlation[rows] = np.clip(correlation[rows] + step, 0, 1)
        return correlation, slope

    def _evaluate(
        self, function: Callable[..., Array], *moments: _Vector
    ) -> Float[np.ndarray, "2 n"]:
        with use_precision():
            results = map_batches(
                lambda *batch: function(self.activation, *batch), _BATCH_SIZE, *moments
            )
        return np.array(results).T

    def _require_integrable(self, values: np.ndarray) -> None:
        if np.isnan(values).any():
            raise WidthwiseError(
                explain_integration_limit(self.activation)
                or f"The kernel rule of {self.activation!r} is not finite at the variances that "
                "the network reaches. Lower weight_var, bias_var or initial_variance."
            )


@bounded_jit()
def _differentiate_square(activation: Layer, variance: Float[Array, " n"]) -> Float[Array, "n 2"]:
    def compute_square(q: Array) -> Array:
        return apply_kernel_rule(activation, Covariance(q, q, q, gaussian=True)).left

    return jnp.stack(jax.jvp(compute_square, (variance,), (jnp.ones_like(variance),)), -1)


@bounded_jit()
def _differentiate_product(
    activation: Layer, variance: Float[Array, " n"], covariance: Float[Array, " n"]
) -> Float[Array, "n 2"]:
    """Return E φ(u)φ(v) for equal variances, and its derivative by the covariance."""

    def compute_product(c: Array) -> Array:
        return apply_kernel_rule(activation, Covariance(c, variance, variance, gaussian=True)).cross

    return jnp.stack(jax.jvp(compute_product, (covariance,), (jnp.ones_like(covariance),)), -1)


def _clip_variance(variance: _Vector) -> _Vector:
    """Replace 0 and infinity by the variances that stand for them."""
    return np.clip(variance, _VARIANCES[0], _VARIANCES[-1])


def _compute_depth_scale(slope: _Vector) -> _Vector:
    """Return the layers over which a deviation changes by a factor of e, for a map's `slope`."""
    with np.errstate(divide="ignore"):
        rate = np.abs(np.log(np.abs(slope)))
        return np.where(rate <= _ROUNDING_TOLERANCE, np.inf, 1 / rate)


def _validate_variances(
    name: str, values: ArrayLike, validate: Callable[[str, object], float]
) -> np.ndarray:
    """Return `values` as an array of any shape, whose smallest entry passes `validate`."""
    if np.isscalar(values) or getattr(values, "ndim", None) == 0:
        return np.array(validate(name, values))
    array = np.asarray(validation.validate_array(name, values))
    validate(name, float(array.min()))
    return array
