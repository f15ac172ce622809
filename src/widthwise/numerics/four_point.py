"""E φ(z₁)φ(z₂)φ(z₃)φ(z₄) for Gaussian z, where φ is a power or a threshold power.

A power's moment follows from Wick's theorem. A threshold power has two methods:

- For small correlations, a Hermite series: Eq. D.2 of the finite-width paper, in real form. It
  diverges for close inputs.
- Otherwise, one integral of arcsines. The correlations grow from 0 to their values as t ρ. Price's
  theorem gives the moment's derivative in t, and Stein's identity reduces that to bivariate orthant
  probabilities and the quadrivariate one, whose own derivative is bivariate (Plackett's identity).
  Before t = 1 the covariance is never singular, so repeated, opposite and linearly dependent
  inputs are not special cases.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from itertools import combinations, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.special import eval_hermitenorm, factorial

from widthwise.core.compilation import task_jit
from widthwise.core.parallel import map_tasks, pad_to_shape, split_range
from widthwise.core.precision import use_precision
from widthwise.numerics.closed_forms import arcsin
from widthwise.numerics.coincidence import is_unit_correlation

#: One column for each moment. The rows are the pairs 12, 13, 14, 23, 24 and 34.
Correlations = Float[np.ndarray, "6 moments"]
MomentValues = Float[np.ndarray, " moments"]
_PairIndices = Int[np.ndarray, " pairs"]
# The exponents of the four variables, or a tuple of their indices.
_Indices = tuple[int, ...]
# The recursion runs on floats, NumPy arrays and JAX tracers alike.
_Value = Any

# The nodes in t and their weights.
_Rule = Float[np.ndarray, "nodes 2"]

_PAIRS = tuple(combinations(range(4), 2))
# The exponent that stands for δ(z), the derivative of the step function.
_DELTA = -1
# For fewer moments, compiling the integral takes longer than evaluating it in NumPy.
_MIN_COMPILED_MOMENTS = 50_000
_MOMENTS_PER_TASK, _BATCH_SIZE = 2**15, 1024
# Up to this correlation, the series truncated at this degree is as accurate as the integral.
_MAX_SERIES_CORRELATION, _SERIES_DEGREE = 0.1, 14


@dataclass(frozen=True)
class PowerActivation:
    """φ(z) = z to the power `order`. If `is_thresholded`, φ is 0 for negative z."""

    order: int
    is_thresholded: bool

    @staticmethod
    def from_exact_form(form: str | None) -> "PowerActivation | None":
        """Return the activation that a layer's `exact_form` names, or None if it has none."""
        if form is None:
            return None
        if form == "square":
            return PowerActivation(2, False)
        return PowerActivation(int(form.rpartition("-")[2]), True)

    @property
    def cost(self) -> float:
        """The amortised cost of one moment, in multiplications."""
        if not self.is_thresholded:
            return 2e4
        return {0: 4e4, 1: 2e4, 2: 8e4}.get(self.order, 3e3 * (self.order + 2) ** 4)

    def compute_scale(self, variance: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Return φ(σz) / φ(z) for σ² = `variance`, and 0 where the variance is 0."""
        return np.where(variance > 0, np.sqrt(np.maximum(variance, 0)) ** self.order, 0)

    def compute_moments(self, rho: Correlations, total_count: int = 0) -> MomentValues:
        """Return the moments at unit variances.

        `total_count`, the number of moments in the whole job, decides whether to compile.
        """
        if not self.is_thresholded:
            return _compute_wick_moment(self.order, rho)
        if self.order <= 2 and max(total_count, rho.shape[1]) > _MIN_COMPILED_MOMENTS:
            return integrate_moments(self.order, rho, is_compiled=True)
        is_weak = np.abs(rho).max(axis=0) <= _MAX_SERIES_CORRELATION
        result = np.empty(rho.shape[1])
        result[is_weak] = sum_moment_series(self.order, rho[:, is_weak])
        result[~is_weak] = integrate_moments(self.order, rho[:, ~is_weak])
        return result

    def compute_pair_moments(
        self, covariance: Float[np.ndarray, "n n"], a: _PairIndices, b: _PairIndices
    ) -> Float[np.ndarray, "pairs pairs"]:
        """Return E φ(z[aᵢ])φ(z[bᵢ]) φ(z[aⱼ])φ(z[bⱼ]) for all i and j, where z has `covariance`."""
        variance, count = covariance.diagonal(), len(a)
        rho = compute_correlations(covariance, variance, variance)
        result = np.empty((count, count))

        def fill_rows(rows: slice) -> None:
            i, j = np.nonzero(np.tri(rows.stop - rows.start, count, rows.start, bool))
            i += rows.start
            pairs = np.array([rho[p, q] for p, q in combinations((a[i], b[i], a[j], b[j]), 2)])
            result[i, j] = result[j, i] = self.compute_moments(pairs, count**2 // 2)

        list(map_tasks(fill_rows, split_range(count, max(_MOMENTS_PER_TASK // count, 1))))
        scale = self.compute_scale(variance)
        result *= scale[a] * scale[b]
        result *= (scale[a] * scale[b])[:, None]
        return result


def compute_correlations(
    covariance: Float[np.ndarray, "n m"], row_variances: np.ndarray, column_variances: np.ndarray
) -> Float[np.ndarray, "n m"]:
    """Return the correlations, which are 0 at variance 0 and exactly ±1 for parallel inputs."""
    scales = np.outer(np.sqrt(row_variances), np.sqrt(column_variances))
    rho = np.divide(covariance, scales, out=np.zeros_like(scales), where=scales > 0)
    return np.where(is_unit_correlation(rho), np.sign(rho), rho)


def compute_mean_derivative(order: int, derivative: int) -> float:
    """Return E φ⁽ˢ⁾(z) at unit variance, for a threshold power and s = `derivative`.

    G_s in the finite-width paper is this times (−i)ˢ, apart from a misprint.
    """
    if derivative > order:
        at_zero = eval_hermitenorm(derivative - order - 1, 0.0) / math.sqrt(2 * math.pi)
        return math.factorial(order) * at_zero
    k = order - derivative
    return math.perm(order, derivative) * 2 ** (k / 2 - 1) * math.gamma((k + 1) / 2) / math.pi**0.5


@cache
def _compute_series_coefficients(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the exponents of monomials in three correlations, and the series' coefficients.

    The coefficients' rows are the monomials in ρ₁₂, ρ₁₃, ρ₁₄, and the columns in ρ₂₃, ρ₂₄, ρ₃₄.
    """
    powers = np.indices((_SERIES_DEGREE + 1,) * 3).reshape(3, -1)
    powers = powers[:, powers.sum(axis=0) <= _SERIES_DEGREE]
    g = np.array([compute_mean_derivative(order, s) for s in range(2 * _SERIES_DEGREE + 1)])
    (k, m, n), (p, q, r) = powers[:, :, None], powers[:, None]
    orderings = factorial(powers).prod(axis=0)
    terms = g[k + m + n] * g[k + p + q] * g[m + p + r] * g[n + q + r]
    return powers, terms / np.outer(orderings, orderings)


def sum_moment_series(order: int, rho: Correlations) -> MomentValues:
    """Return a threshold power's moments at unit variances, from the Hermite series."""
    result = np.empty(rho.shape[1])
    for batch in split_range(len(result), _BATCH_SIZE):
        powers, coefficients = _compute_series_coefficients(order)
        raised = rho[:, None, batch] ** np.arange(_SERIES_DEGREE + 1)[:, None]
        first, second = (np.prod(raised[i + np.c_[:3], powers], axis=0) for i in (0, 3))
        result[batch] = np.sum(first * (coefficients @ second), axis=0)
    return result


def _decrement_power(powers: _Indices, index: int) -> _Indices:
    return (*powers[:index], powers[index] - 1, *powers[index + 1 :])


def _memoize(method: Callable[..., _Value]) -> Callable[..., _Value]:
    """Cache a method's results on its instance, so that they are freed with it."""

    def call_cached(self: "_SteinRecursion", *arguments: Hashable) -> _Value:
        if (key := (method, arguments)) not in self.cache:
            self.cache[key] = method(self, *arguments)
        return self.cache[key]

    return call_cached


class _SteinRecursion:
    """Moments E Π θ(zᵢ) zᵢ^kᵢ at correlations `rho`, with the orthant probability taken as 0.

    That probability's coefficient is `compute_wick_moment`.
    """

    def __init__(self, rho: _Value, inverse_sine: Callable = np.arcsin) -> None:
        self._rho, self._arcsin = dict(zip(_PAIRS, rho, strict=True)), inverse_sine
        self.cache: dict[Hashable, _Value] = {}

    @_memoize
    def _compute_covariance(self, i: int, j: int, given: _Indices) -> _Value:
        """Return the covariance of zᵢ and zⱼ, conditional on the variables in `given`."""
        if i > j:
            return self._compute_covariance(j, i, given)
        if not given:
            return 1.0 if i == j else self._rho[i, j]
        others, k = given[:-1], given[-1]
        ij, ik, jk = (self._compute_covariance(*pair, others) for pair in ((i, j), (i, k), (j, k)))
        return ij - ik * jk * self._compute_inverse_deviation(k, others) ** 2

    @_memoize
    def _compute_inverse_deviation(self, i: int, given: _Indices) -> _Value:
        variance = self._compute_covariance(i, i, given)
        # XLA turns 1 / √v into an operation that it cannot vectorise without AVX-512.
        return variance.__array_namespace__().sqrt(1 / variance.clip(1e-30)) if given else 1.0

    @_memoize
    def compute_wick_moment(self, powers: _Indices) -> _Value:
        """Return E Π zᵢ^kᵢ, without thresholds."""
        if not any(powers):
            return 1.0
        i = next(index for index, power in enumerate(powers) if power)
        rest = _decrement_power(powers, i)
        slopes = ((j, k * self._compute_covariance(i, j, ())) for j, k in enumerate(rest) if k)
        return sum(
            slope * self.compute_wick_moment(_decrement_power(rest, j)) for j, slope in slopes
        )

    @_memoize
    def _compute_moment(self, powers: _Indices) -> _Value:
        given = tuple(index for index, power in enumerate(powers) if power == _DELTA)
        free = [index for index in range(4) if index not in given]
        if max(powers) > 0:
            i = next(index for index in free if powers[index])
            rest = _decrement_power(powers, i)
            slopes = ((j, max(rest[j], 1) * self._compute_covariance(i, j, given)) for j in free)
            return sum(
                slope * self._compute_moment(_decrement_power(rest, j)) for j, slope in slopes
            )
        if not given:
            return 0.0
        factors = (self._compute_inverse_deviation(k, given[:n]) for n, k in enumerate(given))
        density = math.prod(factors) / (2 * math.pi) ** (len(given) / 2)
        if not free:
            return density
        i, j = free  # Each step lowers the total power by two, so deltas come in pairs.
        partial = self._compute_covariance(i, j, given) * self._compute_inverse_deviation(i, given)
        partial = (partial * self._compute_inverse_deviation(j, given)).clip(-1, 1)
        return density * (0.25 + self._arcsin(partial) / (2 * math.pi))

    def compute_derivative(self, order: int, direction: _Value) -> _Value:
        """Return the derivative of the moment of `order` along six correlations' `direction`."""
        return max(order, 1) ** 2 * sum(
            change * self._compute_moment(_decrement_power(_decrement_power((order,) * 4, i), j))
            for (i, j), change in zip(_PAIRS, direction, strict=True)
        )


def _compute_wick_moment(order: int, rho: _Value) -> _Value:
    """Return a power's moment. At order 2 this is Eq. E.3 of the finite-width paper."""
    return _SteinRecursion(rho).compute_wick_moment((order,) * 4)


def _build_rule(edges: list[float], node_counts: list[int]) -> _Rule:
    """Return nodes t and weights from Gauss panels in √(1 − t), which removes the root at t = 1."""
    panels = []
    for (low, high), count in zip(pairwise(edges), node_counts, strict=True):
        nodes, weights = np.polynomial.legendre.leggauss(count)
        root = low + (high - low) * (nodes + 1) / 2
        panels.append([1 - root**2, (high - low) * root * weights])
    return np.concatenate(panels, axis=1).T


# The integrand is singular where t ρ stops being a correlation matrix. That is far from t = 1 if
# the smallest eigenvalue exceeds _MIN_EIGENVALUE. Otherwise the panels are graded towards t = 1.
_MIN_EIGENVALUE = 0.08
_SINGLE_PANEL_RULE = _build_rule([0, 1], [16])
_GRADED_RULE = _build_rule([0, 4e-4, 4e-3, 0.04, 0.3, 1], [3, 7, 10, 12, 18])
# The integrand is unbounded at order 0, and steep above order 2.
_FINE_RULE = _build_rule([0, *np.geomspace(1e-6, 0.3, 9), 1], [1, 4, 5, 6, 7, 8, 9, 10, 12, 24])


def _evaluate_integrand(order: int, rho: _Value, t: _Value, inverse_sine: Callable) -> _Value:
    stein = _SteinRecursion([t * row for row in rho], inverse_sine)
    if order == 0:
        return stein.compute_derivative(0, rho)
    # The orthant probability's own term, integrated by parts.
    remainder = _compute_wick_moment(order, rho) - stein.compute_wick_moment((order,) * 4)
    return stein.compute_derivative(order, rho) + remainder * stein.compute_derivative(0, rho)


@task_jit(0)
def _apply_rule_compiled(order: int, rho: Array, rule: Array) -> Array:
    def add_node(total: Array, node: Array) -> tuple[Array, None]:
        return total + node[1] * _evaluate_integrand(order, list(rho), node[0], arcsin), None

    return jax.lax.scan(add_node, jnp.zeros(rho.shape[1]), rule)[0]


def _apply_rule(order: int, rho: Correlations, rule: _Rule, is_compiled: bool) -> MomentValues:
    result = np.empty(rho.shape[1])
    if is_compiled:
        with use_precision():
            device_rule = jnp.asarray(rule)
            for batch in split_range(len(result), _BATCH_SIZE):
                padded = pad_to_shape(rho[:, batch], 6, _BATCH_SIZE)
                values = np.asarray(_apply_rule_compiled(order, padded, device_rule))
                result[batch] = values[: batch.stop - batch.start]
        return result
    # The recursion holds about order⁴ arrays.
    batch_size = max(2**17 // (order + 2) ** 4, 8) if order > 2 else 256
    for batch in split_range(len(result), batch_size):
        values = _evaluate_integrand(order, rho[:, batch], rule[:, :1], np.arcsin)
        result[batch] = rule[:, 1] @ values
    return result


def _is_well_conditioned(rho: Correlations) -> Bool[np.ndarray, " moments"]:
    """Return where all eigenvalues exceed `_MIN_EIGENVALUE`, by Sylvester's criterion."""
    a, b, c, d, e, f = rho / (1 - _MIN_EIGENVALUE)
    # The Schur complement of the first variable.
    s22, s33, s44, s23, s24, s34 = 1 - a * a, 1 - b * b, 1 - c * c, d - a * b, e - a * c, f - b * c
    minor = s22 * s33 - s23**2
    scaled_determinant = minor * (s22 * s44 - s24**2) - (s22 * s34 - s23 * s24) ** 2
    return (s22 > 1e-6) & (minor > 1e-6) & (scaled_determinant > 0)


def integrate_moments(order: int, rho: Correlations, is_compiled: bool = False) -> MomentValues:
    """Return a threshold power's moments at unit variances, from the integral over t."""
    wick_change = _compute_wick_moment(order, rho) - _compute_wick_moment(order, np.zeros(6))
    result = np.full(rho.shape[1], compute_mean_derivative(order, 0) ** 4) + wick_change / 16
    if order not in (1, 2):
        return result + _apply_rule(order, rho, _FINE_RULE, is_compiled)
    is_regular = _is_well_conditioned(rho)
    for mask, rule in ((is_regular, _SINGLE_PANEL_RULE), (~is_regular, _GRADED_RULE)):
        result[mask] += _apply_rule(order, rho.compress(mask, axis=1), rule, is_compiled)
    return result
