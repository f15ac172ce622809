"""E φ(u)φ(v) for any function φ, by adaptive choice between a series and quadrature.

Mehler's series in the correlation costs a short polynomial for each pair, and Parseval's identity
bounds its remainder. Pairs whose bound is too large (nearly parallel, with a kink or a large
variance) take a double quadrature instead, on panels that follow φ's smooth pieces. The panels move
with the variances, so automatic derivatives are right even across jumps.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from widthwise.core import devices
from widthwise.numerics import coincidence
from widthwise.numerics.closed_forms import compute_sqrt_and_inverse
from widthwise.numerics.coincidence import Operand, Result, is_coincident, replace_value
from widthwise.numerics.smoothness import ScalarFunction, find_pieces

_TERM_COUNT = 64
_SERIES_TOLERANCE = 1e-10
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(14)
_EDGES = np.array([-10, -6, -3, 0, 3, 6, 10.0])
# The last Hermite polynomials oscillate too fast for _EDGES.
_FINE_EDGES = np.linspace(-11, 11, 17)
# A kink, once smoothed, is resolved by panels at these multiples of the smoothing width.
_GRADING = np.array([-7, -2.5, 2.5, 7])
# The pairs that are integrated at once, on a CPU and on accelerators.
_BATCH_SIZES = 8, 256
# Within this distance of ±1, the second derivative by ρ is set to 0.
_POLE_DISTANCE = 1e-8


def compute_mean_square(function: ScalarFunction, a: Operand) -> Result:
    """Return E φ(u)² at variance `a`, or NaN where φ oscillates or grows too fast to integrate."""
    z, weights, u = _build_fine_rule(function, a)
    terms = weights * function(u) ** 2
    total = terms.sum(-1)
    is_unresolved = (jnp.abs(z) > 9) | (jnp.abs(u) > find_pieces(function).max_input)
    return jnp.where(jnp.where(is_unresolved, terms, 0).sum(-1) <= 1e-8 * total, total, jnp.nan)


def compute_mean_product(
    function: ScalarFunction, a: Operand, c: Operand, b: Operand, has_jump: bool
) -> Result:
    """Return E φ(u)φ(v) for variances `a` and `b` and covariance `c`, or NaN as for E φ(u)².

    `has_jump` states that φ is discontinuous, so that no derivative exists at correlation ±1.
    """
    (root_a, inverse_a), (root_b, inverse_b) = map(compute_sqrt_and_inverse, (a, b))
    rho = c * inverse_a * inverse_b
    if has_jump:
        rho = jnp.where(coincidence.is_unit_correlation(rho), jnp.sign(rho), rho)
    # One expansion for both sides compiles in half the time of two.
    both = _expand_hermite(function, jnp.append(a, b))
    left, slope_a, tail_a, square_a = (
        part[..., : a.size].reshape(part.shape[:-1] + a.shape) for part in both
    )
    right, slope_b, tail_b, square_b = (
        part[..., a.size :].reshape(part.shape[:-1] + b.shape) for part in both
    )
    # Horner's rule. Fully unrolled, its second derivatives take over ten seconds to compile.
    series, _ = jax.lax.scan(
        lambda total, pair: (total * rho + pair[0] * pair[1], None),
        jnp.zeros_like(rho),
        (left[2:], right[2:]),
        reverse=True,
        unroll=8,
    )
    # The linear term is written in c, so that its derivative is defined at zero variance.
    series = series * rho * rho + slope_a * slope_b * c + left[0] * right[0]

    tolerance = max(_SERIES_TOLERANCE, coincidence.get_coincidence_tolerance(c))
    needs_quadrature = tail_a * tail_b * jax.lax.stop_gradient(rho) ** _TERM_COUNT > tolerance

    def apply_quadrature() -> Array:
        integrate_pair = partial(_integrate_pair, function, has_jump)
        integrals = _integrate_where(needs_quadrature, integrate_pair, root_a, rho, root_b)
        return jnp.where(needs_quadrature, integrals, series)

    value = jax.lax.cond(needs_quadrature.any(), apply_quadrature, lambda: series)
    # Equal inputs, and opposite ones of an odd or even φ, must agree with `compute_mean_square` to
    # rounding, which the integration error exceeds.
    square = square_a / 2 + square_b / 2
    is_symmetric = jnp.abs(jnp.abs(value) - square) <= 100 * tolerance * square
    is_exact = is_coincident(a, c, b) | (is_coincident(a, -c, b) & is_symmetric)
    value = replace_value(value, jnp.where(is_exact, jnp.copysign(square, value), value))
    return jnp.where(jnp.isnan(tail_a + tail_b), jnp.nan, value)


def _cast_like(constant: np.ndarray, array: Array | np.ndarray) -> Array:
    # A copy, since JAX caches its conversion of an array object, with that precision.
    return jnp.asarray(constant.astype(array.dtype))


def _build_normal_rule(edges: np.ndarray, breaks: Array) -> tuple[Array, Array]:
    """Return nodes and weights for a standard normal, with panels cut at `edges` and `breaks`."""
    fixed = jnp.broadcast_to(_cast_like(edges, breaks), (*breaks.shape[:-1], len(edges)))
    inside = jnp.clip(breaks, float(edges[0]), float(edges[-1]))
    cuts = jnp.sort(jnp.concatenate([fixed, inside], -1), -1)
    half = jnp.diff(cuts)[..., None] / 2
    z = cuts[..., :-1, None] + half * _cast_like(_NODES + 1, breaks)
    weights = half * _cast_like(_WEIGHTS / np.sqrt(2 * np.pi), breaks) * jnp.exp(-z * z / 2)
    return z.reshape(*z.shape[:-2], -1), weights.reshape(*z.shape[:-2], -1)


def _build_fine_rule(function: ScalarFunction, a: Operand) -> tuple[Array, Array, Array]:
    """Return nodes z, weights and inputs √a z, on panels that follow φ's pieces."""
    root, inverse = compute_sqrt_and_inverse(a)
    breaks = _cast_like(find_pieces(function).breaks, a)
    z, weights = _build_normal_rule(_FINE_EDGES, inverse[..., None] * breaks)
    return z, weights, root[..., None] * z


def _expand_hermite(function: ScalarFunction, a: Operand) -> tuple[Array, ...]:
    """Return the Hermite coefficients of φ(√a z), E φ′, the tail's relative norm, and E φ²."""
    (z, weights, inputs), inverse = _build_fine_rule(function, a), compute_sqrt_and_inverse(a)[1]

    def advance_recurrence(last_two: tuple[Array, Array], k: Array) -> tuple[tuple, Array]:
        previous, current = last_two
        following = (z * current - jnp.sqrt(k) * previous) * jax.lax.rsqrt(k + 1)
        return (current, following), current @ jnp.ones(z.shape[-1], z.dtype)

    weighted = weights * function(inputs)
    orders = jnp.arange(_TERM_COUNT, dtype=a.dtype)
    # Unrolling avoids the copies that swapping the pair would take.
    _, coefficients = jax.lax.scan(advance_recurrence, (0 * weighted, weighted), orders, unroll=4)
    zero = jnp.zeros(1, a.dtype)
    slope_at_zero = jax.jvp(lambda u: function(u).astype(u.dtype), (zero,), (zero + 1,))[1][0]
    slope = jnp.where(a > 0, coefficients[1] * inverse, jnp.nan_to_num(slope_at_zero))

    total = compute_mean_square(function, jax.lax.stop_gradient(a))
    remainder = jnp.abs(total - jnp.sum(jax.lax.stop_gradient(coefficients) ** 2, 0))
    return coefficients, slope, jnp.sqrt(remainder / jnp.where(total == 0, 1, total)), total


def _integrate_where(mask: Array, integrate_pair: Callable[..., Array], *arguments: Array) -> Array:
    """Return the double integrals where `mask` is True, and 0 elsewhere.

    The selected pairs are gathered into the leading batches, and the other batches are skipped.
    """
    batch_size = devices.select_size(*_BATCH_SIZES)
    size = -(-mask.size // batch_size) * batch_size
    (index,) = jnp.nonzero(mask.ravel(), size=size, fill_value=mask.size)
    index = index.reshape(-1, batch_size)
    flat = (jnp.broadcast_to(x, mask.shape).ravel() for x in arguments)
    batches = [x.at[index].get(mode="clip") for x in flat]
    integrate_pairs = jax.vmap(integrate_pair)

    @jax.checkpoint
    def integrate_batch(batch: tuple[Array, list[Array]]) -> Array:
        is_needed, pairs = batch
        return jax.lax.cond(is_needed, integrate_pairs, lambda x, *_: jnp.zeros_like(x), *pairs)

    values = jax.lax.map(integrate_batch, (index[:, 0] < mask.size, batches))
    return jnp.zeros(mask.size, values.dtype).at[index].set(values, mode="drop").reshape(mask.shape)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _integrate_pair(
    function: ScalarFunction, has_jump: bool, root_a: Array, rho: Array, root_b: Array
) -> Array:
    return _apply_nested_rule(function, has_jump, root_a, rho, root_b)


@_integrate_pair.defjvp
def _differentiate_pair(
    function: ScalarFunction, has_jump: bool, primals: tuple, tangents: tuple
) -> tuple:
    (root_a, rho, root_b), integrate = primals, partial(_apply_nested_rule, function, has_jump)
    value, by_scale = jax.jvp(lambda a, b: integrate(a, rho, b), primals[::2], tangents[::2])
    # Near ±1 the second derivative by ρ is rounding error, and multiplies a vanishing change of ρ.
    frozen = jnp.where(1 - jnp.abs(rho) < _POLE_DISTANCE, jax.lax.stop_gradient(rho), rho)
    _, by_rho = jax.jvp(lambda r: integrate(root_a, r, root_b), (frozen,), (tangents[1],))
    return value, by_scale + by_rho


def _apply_nested_rule(
    function: ScalarFunction, has_jump: bool, root_a: Array, rho: Array, root_b: Array
) -> Array:
    """Return E φ(u) E[φ(v) | u] for one pair, from standard deviations and the correlation."""
    pieces = find_pieces(function)
    breaks, kinks = _cast_like(pieces.breaks, rho), _cast_like(pieces.kinks, rho)
    # Step just inside ±1, where the conditional deviation has a derivative.
    limit = 1 - 4 * float(jnp.finfo(rho.dtype).eps)
    is_pole = jnp.abs(rho) >= 1
    rho = rho + jax.lax.stop_gradient(jnp.clip(rho, -limit, limit) - rho)
    slope, deviation = rho * root_b, root_b * jnp.sqrt((1 - rho) * (1 + rho))
    if has_jump:
        # That step would change the result by its square root, and no derivative exists anyway.
        deviation = jnp.where(is_pole, 0, deviation)

    def divide_safely(x: Array, divisor: Array) -> Array:
        return x / jnp.where(divisor == 0, 1, divisor)

    graded = (kinks[:, None] + deviation * _cast_like(_GRADING, rho)).ravel()
    # The integrand is smooth across these cuts, so derivatives need not follow them.
    fixed_cuts = jax.lax.stop_gradient(divide_safely(jnp.concatenate([breaks, graded]), slope))
    z, outer = _build_normal_rule(_EDGES, jnp.append(divide_safely(breaks, root_a), fixed_cuts))
    center = slope * z[:, None]
    w, inner = _build_normal_rule(_EDGES, divide_safely(breaks - center, deviation))
    smoothed = (inner * function(center + deviation * w)) @ jnp.ones(w.shape[-1], w.dtype)
    return (outer * function(root_a * z)) @ smoothed
