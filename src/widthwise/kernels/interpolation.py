"""Chebyshev interpolation of a kernel on flat inputs, so that a pair's cost is free of depth.

A table has three axes: each input's log x·x/d, and the "angle" √(1 + ρ) − √(1 − ρ) for their
correlation ρ. That is smooth in the true angle, as ReLU's kernel is, and needs no arccos. A table
spans most of the data's pairs. It returns NaN for the rest, mostly nearly parallel pairs, which the
caller evaluates directly.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from widthwise.core import devices
from widthwise.core.compilation import task_jit
from widthwise.core.devices import Resident, get_namespace
from widthwise.core.parallel import map_tasks, pad_to_shape, split_range
from widthwise.numerics import chebyshev
from widthwise.numerics.coincidence import get_coincidence_tolerance

#: The kernel from x·x/d, x·x′/d and x′·x′/d.
MomentKernel = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
Vector = Float[np.ndarray, " n"]

#: The side of a tile of flat inputs on a CPU.
TILE_SIDE = 256

_SAMPLE_SIZE = 4096
_CHECK_PAIR_COUNT = 32
# Nodes are added to an axis in these steps, up to these counts.
_NORM_STEP, _MAX_NORM_NODES = 8, 32
_ANGLE_STEP, _MAX_ANGLE_NODES = 16, 96
_PARALLEL_ANGLE = 2**0.5
# The rows and the angle terms that are summed at once, which stay in the cache.
_STRIP_HEIGHT, _TERM_GROUP_SIZE = 32, 4
# The domains to try: the quantile trimmed from each end, and whether parallel pairs are included.
_DOMAINS = ((0.0, True), (0.0, False), (0.002, False), (0.01, False))
# Trimming leaves uncovered pairs in every tile, so it saves time only above this cost of the rule.
_MIN_COST_FOR_TRIMMING = 200


class PairSample(NamedTuple):
    """The moments of random pairs of the data, and x·x/d of all inputs."""

    a: np.ndarray
    c: np.ndarray
    b: np.ndarray
    squares: np.ndarray


class ChebyshevTable(NamedTuple):
    """The kernel as two inputs' standard deviations times their output correlation."""

    #: The centre and the half-width of each axis.
    norm_domain: np.ndarray
    angle_domain: np.ndarray
    #: The coefficients of the log standard deviation.
    log_scale: np.ndarray
    #: The few linear combinations of a norm's polynomials that the correlation needs.
    norm_basis: np.ndarray
    #: Of the correlation, by angle and by the two norms' basis functions, padded with zeros.
    coefficients: np.ndarray
    angle_term_count: np.ndarray

    def evaluate_tile(
        self, a: np.ndarray, gram: Resident, b: np.ndarray
    ) -> Float[Resident, "n1 n2"]:
        """Return the kernel of a padded tile, with NaN for the pairs outside the domain."""
        return devices.as_resident(_interpolate_tile(self, a, gram, b, choose_strip_height(len(a))))

    def evaluate_pairs(self, a: Vector, c: Vector, b: Vector) -> Vector:
        """Return the kernel of at most `TILE_SIDE` pairs, as the diagonal of a tile."""
        a, diagonal, b = (pad_to_shape(moment, TILE_SIDE) for moment in (a, c, b))
        return np.asarray(self.evaluate_tile(a, np.diag(diagonal), b)).diagonal()[: len(c)]

    def evaluate_deviations(self, squares: Vector) -> Vector:
        """Return the output's standard deviation for inputs with these values of x·x/d."""
        position = (np.log(squares) - self.norm_domain[0]) / self.norm_domain[1]
        return np.exp(np.polynomial.chebyshev.chebval(position, self.log_scale))


def choose_strip_height(row_count: int) -> int:
    """Return the rows of a tile that are evaluated at once: few enough for a CPU's cache."""
    return devices.select_size(_STRIP_HEIGHT, row_count)


def compute_mean_products(x1: Float[Resident, "n d"], x2: Float[Resident, "n d"]) -> Vector:
    """Return x·x′/d for corresponding rows, on the host."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(get_namespace(x1).vecdot(x1, x2)) / x1.shape[1]


def _estimate_cost(angle_term_count: int, norm_term_count: int) -> float:
    """Return the time to interpolate one pair, in multiples of ReLU's kernel rule."""
    return angle_term_count * (0.7 + 0.09 * norm_term_count)


def is_interpolation_candidate(pair_count: float, cost: float) -> bool:
    """Return whether a table might be faster than a rule of this `cost` for so many pairs."""
    is_slow = cost > _estimate_cost(_ANGLE_STEP, _NORM_STEP)
    return is_slow and pair_count > 2e4 and pair_count * cost > 1e7


def sample_pairs(x1: Float[Resident, "n1 d"], x2: Float[Resident, "n2 d"]) -> PairSample:
    """Return a fixed random sample of the pairs of these inputs."""
    generator = np.random.default_rng(0)
    i, j = (generator.integers(len(x), size=_SAMPLE_SIZE) for x in (x1, x2))
    a, b = compute_mean_products(x1, x1), compute_mean_products(x2, x2)
    batches = split_range(_SAMPLE_SIZE, devices.select_size(TILE_SIDE, _SAMPLE_SIZE))
    c = np.concatenate([compute_mean_products(x1[i[batch]], x2[j[batch]]) for batch in batches])
    return PairSample(a[i], c, b[j], np.concatenate([a, b]))


def build_table(
    evaluate_grid: MomentKernel,
    evaluate_pairs: MomentKernel,
    sample: PairSample,
    tolerance: float,
    pair_count: float,
    cost: float,
) -> ChebyshevTable | None:
    """Return a table that is accurate and faster than the kernel rule, or None if none is.

    Args:
        evaluate_grid: The kernel rule on arrays that broadcast.
        evaluate_pairs: The kernel rule on vectors of any length.
        sample: Pairs that set the table's domain, and on which it is verified.
        tolerance: The largest error, relative to the two inputs' standard deviations.
        pair_count: How many pairs will be evaluated.
        cost: The rule's time for one pair, in multiples of ReLU's.
    """
    with np.errstate(all="ignore"):
        a, c, b, squares = (moment.astype(np.float64) for moment in sample)
        rho = c / np.sqrt(a) / np.sqrt(b)
        is_distinct = np.abs(rho) < 1 - 1e-9
        if is_distinct.mean() < 0.9 or not np.isfinite(squares).all():
            return None
        angles = np.sqrt(1 + rho[is_distinct]) - np.sqrt(1 - rho[is_distinct])
        log_norms = np.log(squares[squares > 0])
        a, c, b = _select_check_pairs(sample, np.flatnonzero(is_distinct)[np.argsort(angles)])
        for trim, has_parallel in _DOMAINS if cost > _MIN_COST_FOR_TRIMMING else _DOMAINS[:2]:
            domains = (
                _choose_domain(log_norms, trim, np.inf),
                _choose_domain(angles, trim, _PARALLEL_ANGLE, has_parallel),
            )
            table = _fit(evaluate_grid, evaluate_pairs, *domains, tolerance, pair_count / 4, cost)
            if table is None:
                continue
            if _estimate_cost(int(table.angle_term_count), table.coefficients.shape[1]) < cost:
                table = jax.tree.map(lambda array: array.astype(c.dtype), table)
                errors = np.abs(table.evaluate_pairs(a, c, b) - evaluate_pairs(a, c, b))
                scales = table.evaluate_deviations(a) * table.evaluate_deviations(b)
                if not np.any(errors > tolerance * scales):
                    return jax.device_put(table)
    return None


def _select_check_pairs(sample: PairSample, order: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return moments across the angles in `order`. Half are parallel or nearly so, the hardest."""
    quarter = _CHECK_PAIR_COUNT // 4
    selected = np.r_[order[:: -len(order) // (2 * quarter)], order[-quarter:], order[:quarter]]
    a, c, b = (moment[selected] for moment in sample[:3])
    b[-quarter:] = a[-quarter:]
    c[-quarter:] = a[-quarter:] * np.resize([1, 1, -1], quarter)
    return a, c, b


def _choose_domain(
    values: np.ndarray, trim: float, limit: float, reaches_limit: bool = False
) -> Float[np.ndarray, "2"]:
    """Return the centre and the half-width of an interval within ± `limit` around `values`."""
    low, high = np.quantile(values, [trim, 1 - trim])
    margin = 1e-3 + (0.05 * (high - low) if trim == 0 else 0)
    low, high = max(low - margin, -limit), limit if reaches_limit else min(high + margin, limit)
    return np.array([(low + high) / 2, (high - low) / 2])


def _fit(
    evaluate_grid: MomentKernel,
    evaluate_pairs: MomentKernel,
    norm_domain: np.ndarray,
    angle_domain: np.ndarray,
    tolerance: float,
    max_node_count: float,
    max_cost: float,
) -> ChebyshevTable | None:
    """Add nodes on each axis until its last coefficients are negligible, or return None."""

    @cache
    def fit_diagonal(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        squares = np.exp(norm_domain[0] + norm_domain[1] * chebyshev.compute_nodes(count))
        scale = np.sqrt(evaluate_pairs(squares, squares, squares).astype(np.float64))
        return squares, scale, chebyshev.compute_transform_matrix(count) @ np.log(scale)

    threshold = tolerance / 8
    # The diagonal is cheap, and shows when the smallest node count cannot be enough.
    is_smooth = np.abs(fit_diagonal(2 * _NORM_STEP)[2][_NORM_STEP - 2 :]).max() <= threshold
    norm_count, angle_count = _NORM_STEP * (1 if is_smooth else 2), _ANGLE_STEP
    while (
        norm_count <= _MAX_NORM_NODES
        and angle_count <= _MAX_ANGLE_NODES
        and angle_count * norm_count**2 / 2 <= max_node_count
        and _estimate_cost(_ANGLE_STEP, norm_count // 2) < max_cost
    ):
        squares, scale, log_scale = fit_diagonal(norm_count)
        angles = angle_domain[0] + angle_domain[1] * chebyshev.compute_nodes(angle_count)
        rho = angles * np.sqrt(1 - angles * angles / 4)
        values = _evaluate_nodes(evaluate_grid, squares, rho) / np.outer(scale, scale)
        if not np.isfinite(values).all():
            return None
        by_angle, by_norm = map(chebyshev.compute_transform_matrix, (angle_count, norm_count))
        series = np.tensordot(by_angle, by_norm @ values @ by_norm.T, 1)
        angle_sizes, norm_sizes = np.abs(series).max((1, 2)), np.abs(series).max((0, 2))
        required = (
            _estimate_node_count(angle_sizes, threshold, _ANGLE_STEP),
            _estimate_node_count(np.maximum(norm_sizes, np.abs(log_scale)), threshold, _NORM_STEP),
        )
        if required == (angle_count, norm_count):
            basis = _compute_norm_basis(series, threshold)
            return ChebyshevTable(
                norm_domain,
                angle_domain,
                pad_to_shape(log_scale, _MAX_NORM_NODES),
                pad_to_shape(basis, _MAX_NORM_NODES),
                pad_to_shape(basis.T @ series @ basis, _MAX_ANGLE_NODES),
                np.array(np.flatnonzero(angle_sizes > threshold / 4).max(initial=0) + 1),
            )
        angle_count, norm_count = required
    return None


def _compute_norm_basis(series: np.ndarray, threshold: float) -> np.ndarray:
    """Return orthonormal columns that span `series` on either norm's axis."""
    vectors, singular_values, _ = np.linalg.svd(np.hstack(list(series)), full_matrices=False)
    rank = int(np.sum(singular_values > threshold))
    # Rounding the rank up limits the number of compiled shapes.
    return vectors[:, : 1 if rank <= 1 else rank + -rank % 4]


def _estimate_node_count(sizes: np.ndarray, threshold: float, step: int) -> int:
    """Return the present count if it is enough, or extrapolate the coefficients' decay."""
    count, last = len(sizes), sizes[-2:].max()
    if last <= threshold:
        return count
    rate = max(np.log(sizes[count // 2 - 2 :].max() / last) / (count / 2), 1e-3)
    extra = np.log(last / threshold) / rate
    # Early coefficients understate the decay, so they can at most double the count.
    return count + step * int(np.ceil(min(extra, count if count <= 2 * step else np.inf) / step))


def _evaluate_nodes(
    evaluate_grid: MomentKernel, squares: Float[np.ndarray, " n"], rho: Float[np.ndarray, " angles"]
) -> Float[np.ndarray, "angles n n"]:
    """Return the kernel at all nodes, from blocks of one shape and its symmetry in the norms."""
    values = np.empty((len(rho), len(squares), len(squares)))

    def fill_block(block: tuple[slice, slice, slice]) -> None:
        k, i, j = block
        a, b = squares[None, i, None], squares[None, None, j]
        values[k, i, j] = evaluate_grid(a, rho[k, None, None] * np.sqrt(a) * np.sqrt(b), b)
        values[k, j, i] = values[k, i, j].transpose(0, 2, 1)

    angles, norms = split_range(len(rho), _ANGLE_STEP), split_range(len(squares), _NORM_STEP)
    blocks = [(k, i, j) for k in angles for i in norms for j in norms if j.start <= i.start]
    list(map_tasks(fill_block, blocks))
    return values


@task_jit(4)
def _interpolate_tile(
    table: ChebyshevTable,
    a: Float[Array, " n1"],
    gram: Float[Array, "n1 n2"],
    b: Float[Array, " n2"],
    strip_height: int,
) -> Float[Array, "n1 n2"]:
    def evaluate_basis(squares: Array) -> Array:
        position = (jnp.log(squares) - table.norm_domain[0]) / table.norm_domain[1]
        # arccos gives NaN outside the table's domain.
        polynomials = jnp.cos(jnp.arccos(position)[:, None] * jnp.arange(_MAX_NORM_NODES))
        scale = jnp.exp(polynomials @ table.log_scale)
        return scale[:, None] * (polynomials @ table.norm_basis)

    right, inverse_b = evaluate_basis(b).T, jax.lax.rsqrt(b)
    group_count = jnp.ceil(table.angle_term_count / _TERM_GROUP_SIZE).astype(jnp.int32)
    groups = table.coefficients.reshape(-1, _TERM_GROUP_SIZE, *table.coefficients.shape[1:])

    def interpolate_strip(rows: tuple[Array, Array, Array]) -> Array:
        left, inverse_a, products = rows
        rho = products * inverse_a[:, None] * inverse_b
        tolerance = get_coincidence_tolerance(rho)
        rho = jnp.where(jnp.abs(rho) >= 1 - tolerance, jnp.sign(rho), rho)
        t = (jnp.sqrt(1 + rho) - jnp.sqrt(1 - rho) - table.angle_domain[0]) / table.angle_domain[1]

        def apply_clenshaw_steps(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            current, previous = carry
            terms = (left @ groups[group_count - 1 - index]).reshape(-1, len(right)) @ right
            for term in jnp.split(terms, _TERM_GROUP_SIZE)[::-1]:
                current, previous = term + 2 * t * current - previous, current
            return current, previous

        current, previous = jax.lax.fori_loop(0, group_count, apply_clenshaw_steps, (0 * t, 0 * t))
        return jnp.where(jnp.abs(t) <= 1 + tolerance, current - t * previous, jnp.nan)

    arrays = evaluate_basis(a), jax.lax.rsqrt(a), gram
    strips = tuple(array.reshape(-1, strip_height, *array.shape[1:]) for array in arrays)
    return jax.lax.map(interpolate_strip, strips).reshape(gram.shape)
