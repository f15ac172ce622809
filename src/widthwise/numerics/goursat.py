"""The Goursat problem for the covariance across time of a residual stream with shared weights.

    C(s, t) = C(0, 0) + ∫₀ˢ ∫₀ᵗ G(q(σ), C(σ, τ), q′(τ)) dτ dσ

q and q′ are the variances of the two inputs, and G, the integrand, is the covariance of the field.

Both integrals use one Runge–Kutta scheme. With Euler's, C is a ResNet's covariance. With
Gauss–Legendre collocation, it approaches the Neural ODE's at high order, and is itself the
covariance of a network stepped by that scheme, so the kernel is positive semi-definite at any
resolution.

A field s h + F(h) with a drift s is solved for h / e(t), where the growth factor e is the scheme's
solution of de/dt = s e. That stream has no drift, and G is F's covariance with each side scaled
by e.

The NTK Θ(s, t) is the covariance of the stream's derivative along a standard normal direction in
parameter space. It solves the same problem, with the field's NTK rule as the integrand. That rule
is affine in Θ, and reads C only at the same (s, t), so each row of Θ follows from that row of C and
no backward pass is needed.

Time axes come first. A row, one panel of s against all of t, has shape (nodes, panels, nodes).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial import legendre

from widthwise.core import devices

#: G from the first variance, the covariance and the second variance, if the fourth argument is
#: None. Otherwise that argument is Θ, and the result is Θ's integrand.
Integrand = Callable[[Array, Array, Array, Array | None], Array]
#: Times, as fractions of the total time.
Fractions = Float[np.ndarray, " times"]
#: A variance at every collocation node.
Nodal = Float[Array, "panels nodes ..."]

_MAX_PICARD_ITERATIONS = 60
# From this many panels, and entries in each, a loop is faster than `cumsum` on a CPU.
_MIN_SCAN_SIZE = 16


class SplitRule(NamedTuple):
    """For each node s of a panel, a quadrature in t that is accurate for a kink at t = s."""

    points: Float[np.ndarray, "nodes points"]
    #: From values at the nodes to values at `points`.
    interpolation: Float[np.ndarray, "nodes points nodes"]
    #: From values at `points` to the nodal values of their least-squares polynomial.
    projection: Float[np.ndarray, "nodes nodes points"]


class CollocationScheme(NamedTuple):
    """`panels` equal steps of Gauss–Legendre collocation with `nodes` each, or of Euler's for 0."""

    panels: int
    nodes: int

    @property
    def points(self) -> Float[np.ndarray, " nodes"]:
        """The collocation points of a panel of unit length."""
        return (legendre.leggauss(self.nodes)[0] + 1) / 2 if self.nodes else np.zeros(1)

    @property
    def _lagrange_coefficients(self) -> Float[np.ndarray, "nodes nodes"]:
        """The Legendre coefficients of each node's Lagrange polynomial, as columns."""
        return np.linalg.inv(legendre.legvander(2 * self.points - 1, len(self.points) - 1))

    def compute_panel_weights(self, ends: np.ndarray) -> Float[np.ndarray, "ends nodes"]:
        """Return the weights of the integrals from 0 to `ends`, in a panel of unit length."""
        integrals = legendre.legint(self._lagrange_coefficients, lbnd=-1) / 2
        return legendre.legvander(2 * ends - 1, len(self.points)) @ integrals

    def compute_split_rule(self) -> SplitRule:
        """Return, for each node, Gauss–Legendre rules on the panel's parts before and after it."""
        points, weights = self.points, self.compute_panel_weights(np.ones(1))[0]
        before, after = points[:, None], 1 - points[:, None]
        split_points = np.hstack([before * points, before + after * points])
        split_weights = np.hstack([before * weights, after * weights])
        polynomials = legendre.legvander(2 * split_points - 1, self.nodes - 1)
        interpolation = polynomials @ self._lagrange_coefficients
        projection = (interpolation * split_weights[..., None] / weights).mT
        return SplitRule(split_points, interpolation, projection)

    def compute_weights(self, fractions: Fractions) -> Float[np.ndarray, "times panels nodes"]:
        """Return the weights of the integrals up to `fractions`, for panels of unit length."""
        ends = np.clip(fractions[:, None] * self.panels - np.arange(self.panels), 0, 1)
        return self.compute_panel_weights(ends.ravel()).reshape(*ends.shape, -1)

    def compute_growth(self, rate: float | Array, fractions: float | np.ndarray) -> Array:
        """Return the growth factor e at `fractions`, for `rate` = drift × a panel's length."""
        steps = fractions * self.panels
        if self.nodes:
            return jnp.exp(rate * steps)
        return (1 + rate) ** np.floor(steps) * (1 + rate * (steps % 1))


class StreamMoments(NamedTuple):
    """C, and Θ unless it is not requested. Also their integrands, or integrals of those."""

    covariance: Array
    ntk: Array | None = None


class GoursatSolution(NamedTuple):
    """The solution at the requested times."""

    #: Of shape (times, times, *positions, *batch).
    moments: StreamMoments
    #: G at the first pair of nodes, of shape (*positions, *batch).
    initial_slope: Array


@dataclass
class GoursatSolver:
    """Solves the Goursat problem row by row, for a batch of input pairs.

    A moment at one pair of times has the shape (*positions, *batch).

    Args:
        integrand: G, without the drift.
        scheme: The discretisation of both integrals.
        step: The length of a panel.
        dtype: The precision.
        drift: The coefficient s of the field's linear term, or None if it has none.
        position_axis_count: The number of position axes.
        is_paired: Whether those axes alternate between the two inputs.
        is_elementwise: Whether each entry of Θ's integrand reads only the same entry of Θ.
        is_smooth: Whether the field has no kinks.
    """

    integrand: Integrand
    scheme: CollocationScheme
    step: float | Array
    dtype: np.dtype
    drift: float | Array | None = None
    position_axis_count: int = 0
    is_paired: bool = False
    is_elementwise: bool = True
    is_smooth: bool = True

    def __post_init__(self) -> None:
        scheme, step, dtype = self.scheme, self.step, self.dtype
        # The matrix A and the vector b of the Butcher tableau, times the step.
        self._stage_weights = step * jnp.asarray(scheme.compute_panel_weights(scheme.points), dtype)
        self._step_weights = step * jnp.asarray(scheme.compute_panel_weights(np.ones(1))[0], dtype)
        self._grid_shape = (scheme.panels, len(scheme.points))

    def solve_variances(
        self, start: StreamMoments, fractions: Fractions
    ) -> tuple[Nodal, GoursatSolution]:
        """Return q at every node, without the growth factor, and each input's solution with itself.

        `start` holds each input's moments with itself at time 0.
        """
        weights, initial = self._prepare_output(start, fractions)
        indices, ndim = jnp.arange(self.scheme.panels), start.covariance.ndim
        panels = indices.reshape(-1, 1, *[1] * ndim)

        def solve_row(carry: tuple, index: Array) -> tuple[tuple, Array]:
            integrals, variances, totals = carry
            is_diagonal, is_lower = panels == index, panels <= index

            def integrate_columns(integral: Array, slopes: Array) -> Array:
                # By symmetry, the part of this row before the diagonal is also the column above it.
                before = jnp.where(panels < index, slopes, 0).sum(1)
                column = self._swap_inputs(_contract(self._step_weights, before, 1), ndim)
                return jnp.where(is_diagonal, column, integral)

            def integrate_row(start: Array, integral: Array, slopes: Array) -> Array:
                row = self._integrate_row(start, integrate_columns(integral, slopes), slopes)
                return jnp.where(is_lower, row, 0)

            def select_variances(cross: Array) -> tuple[Array, Array]:
                left = jnp.moveaxis(jnp.diagonal(cross[:, index]), -1, 0)
                return left, jnp.where(is_diagonal, left, variances)

            def accumulate_total(total: Array, slopes: Array) -> Array:
                halved = jnp.where(is_diagonal, 0.5, 1) * slopes
                lower = _integrate_output(weights[:, index], weights, halved)
                return total + lower + self._swap_inputs(lower.swapaxes(0, 1), ndim)

            def extend_integral(integral: Array, slopes: Array) -> Array:
                return integrate_columns(integral, slopes) + _contract(self._step_weights, slopes)

            slopes, variances = self._solve_row(
                index, start, integrals, integrate_row, select_variances, is_lower
            )
            integrals = jax.tree.map(extend_integral, integrals, slopes)
            totals = jax.tree.map(accumulate_total, totals, slopes)
            return (integrals, variances, totals), slopes.covariance[0, 0, 0]

        zeros = self._create_integrals(start)
        carry = (zeros, zeros.covariance + start.covariance, initial)
        (_, variances, totals), slopes = jax.lax.scan(jax.checkpoint(solve_row), carry, indices)
        return variances, GoursatSolution(totals, slopes[0])

    def solve_covariance(
        self, left: Nodal, start: StreamMoments, right: Nodal, fractions: Fractions
    ) -> GoursatSolution:
        """Return the moments at each pair of `fractions`, from both inputs' `solve_variances`."""
        weights, initial = self._prepare_output(start, fractions)

        def solve_row(carry: tuple, row: tuple[Array, ...]) -> tuple[tuple, Array]:
            (integrals, totals), (index, variances, row_weights) = carry, row
            slopes, _ = self._solve_row(
                index, start, integrals, self._integrate_row, lambda _: (variances, right), True
            )
            integrals = jax.tree.map(
                lambda integral, row: integral + _contract(self._step_weights, row),
                integrals,
                slopes,
            )
            totals = jax.tree.map(
                lambda total, row: total + _integrate_output(row_weights, weights, row),
                totals,
                slopes,
            )
            return (integrals, totals), slopes.covariance[0, 0, 0]

        carry = self._create_integrals(start), initial
        rows = jnp.arange(self.scheme.panels), left, weights.swapaxes(0, 1)
        (_, totals), slopes = jax.lax.scan(jax.checkpoint(solve_row), carry, rows)
        return GoursatSolution(totals, slopes[0])

    def _solve_row(
        self,
        index: Array,
        start: StreamMoments,
        integrals: StreamMoments,
        integrate_row: Callable[[Array, Array, Array], Array],
        select_variances: Callable[[Array], tuple[Array, Array]],
        is_solved: Array | bool,
    ) -> tuple[StreamMoments, Nodal]:
        """Return the integrands on the row at `index`, and q′ at every node.

        `integrate_row` is as `_integrate_row`. `select_variances` takes C on the row, and returns
        q there and q′ at every node. The integrands are 0 in the panels where `is_solved` is False.
        """

        def compute_arguments(slopes: Array) -> tuple[Array, Array, Array]:
            cross = integrate_row(start.covariance, integrals.covariance, slopes)
            left, right = select_variances(cross)
            return left[:, None, None], cross, right[None]

        def update_slopes(slopes: Array) -> Array:
            integrand = self._apply_growth(index, start.covariance.ndim)
            return jnp.where(is_solved, integrand(*compute_arguments(slopes), None), 0)

        slopes = self._iterate_picard(update_slopes, start.covariance)
        left, cross, right = compute_arguments(slopes)
        if start.ntk is None:
            return StreamMoments(slopes), right[0]
        apply_rule = self._create_row_ntk_rule(index, left, cross, right)

        def update_ntk_slopes(slopes: Array) -> Array:
            assert start.ntk is not None and integrals.ntk is not None
            ntk = integrate_row(start.ntk, integrals.ntk, slopes)
            return jnp.where(is_solved, apply_rule(ntk), 0)

        return StreamMoments(slopes, self._iterate_picard(update_ntk_slopes, start.ntk)), right[0]

    def _create_row_ntk_rule(
        self, index: Array, left: Array, cross: Array, right: Array
    ) -> Callable[[Array], Array]:
        """Return Θ's integrand on the row at `index`, as a function of Θ there."""
        ndim = cross.ndim - 3
        at_nodes = self._create_ntk_rule(self._apply_growth(index, ndim), left, cross, right)
        if self.is_smooth or not self.scheme.nodes:
            return at_nodes
        # For nearly parallel inputs, a kink in the field gives the integrand a kink at t = s, which
        # would limit collocation to second order. The diagonal panel is therefore split there.
        split = self.scheme.compute_split_rule()

        def apply_matrices(matrices: np.ndarray, panel: Array) -> Array:
            panel = jnp.broadcast_to(panel, (len(matrices), *panel.shape[1:]))
            return jnp.einsum("ikj,ipj...->ipk...", matrices.astype(self.dtype), panel)

        def interpolate(row: Array) -> Array:
            return apply_matrices(split.interpolation, row[:, index, None])

        integrand = self._apply_growth(index, ndim, split.points)
        at_points = self._create_ntk_rule(integrand, left, interpolate(cross), interpolate(right))

        def apply_split_rule(ntk: Array) -> Array:
            panel = apply_matrices(split.projection, at_points(interpolate(ntk)))
            return panel if self.scheme.panels == 1 else at_nodes(ntk).at[:, index].set(panel[:, 0])

        return apply_split_rule

    def _create_ntk_rule(
        self, integrand: Integrand, left: Array, cross: Array, right: Array
    ) -> Callable[[Array], Array]:
        """Return Θ's integrand as a function of Θ alone."""
        rule = partial(integrand, left, cross, right)
        if not (self.is_elementwise and self.scheme.nodes):
            return rule
        # With the affine rule's two coefficients, Picard iterations need not evaluate the field.
        offset, gain = jax.jvp(rule, (jnp.zeros_like(cross),), (jnp.ones_like(cross),))
        return lambda ntk: offset + gain * ntk

    def _create_integrals(self, start: StreamMoments) -> StreamMoments:
        """Return the integrals over no rows, for every node t."""
        return jax.tree.map(lambda x: jnp.zeros(self._grid_shape + x.shape, x.dtype), start)

    def _swap_inputs(self, array: Array, moment_ndim: int) -> Array:
        """Exchange the two inputs' positions. The last `moment_ndim` axes are those of a moment."""
        for axis in range(0, self.position_axis_count * self.is_paired, 2):
            array = array.swapaxes(axis - moment_ndim, axis + 1 - moment_ndim)
        return array

    def _compute_growth(self, fractions: np.ndarray) -> Array:
        assert self.drift is not None
        rate = self.drift * self.step
        return jnp.asarray(self.scheme.compute_growth(rate, fractions), self.dtype)

    def _compute_node_growth(self) -> tuple[Array, Array]:
        """Return e at each node, and at the time when that node's slope is added to the stream."""
        panels, nodes = self.scheme
        times = (np.arange(panels)[:, None] + self.scheme.points) / panels
        return self._compute_growth(times), self._compute_growth(times + (not nodes) / panels)

    def _apply_growth(
        self, index: Array, moment_ndim: int, split_points: np.ndarray | None = None
    ) -> Integrand:
        """Return the integrand of h / e on the row at `index`, at its nodes or `split_points`."""
        if self.drift is None:
            return self.integrand
        (s, t), (s_end, t_end) = (
            (e[index][:, None, None], e[None]) for e in self._compute_node_growth()
        )
        if split_points is not None:
            offsets = (split_points - self.scheme.points[:, None]) / self.scheme.panels
            t = t_end = s * self._compute_growth(offsets)[:, None]
        s, t, divisor = (
            jnp.expand_dims(e, range(3, 3 + moment_ndim)) for e in (s, t, s_end * t_end)
        )

        def evaluate_scaled(left: Array, cross: Array, right: Array, ntk: Array | None) -> Array:
            scaled_ntk = None if ntk is None else s * t * ntk
            return self.integrand(s * s * left, s * t * cross, t * t * right, scaled_ntk) / divisor

        return evaluate_scaled

    def _prepare_output(
        self, start: StreamMoments, fractions: Fractions
    ) -> tuple[Array, StreamMoments]:
        """Return the weights of G up to each fraction, and the terms that `start` gives."""
        weights = self.step * jnp.asarray(self.scheme.compute_weights(fractions), self.dtype)
        growth = jnp.ones(len(fractions), self.dtype)
        if self.drift is not None:
            growth = self._compute_growth(fractions)
            factor = growth[:, None, None]
            if not self.scheme.nodes:
                # Within its own step, Euler's slope has not grown yet.
                factor = jnp.maximum(factor, self._compute_node_growth()[1])
            weights *= factor
        products = jnp.expand_dims(jnp.outer(growth, growth), range(2, 2 + start.covariance.ndim))
        return weights, jax.tree.map(lambda moment: products * moment, start)

    def _integrate_row(self, start: Array, integral: Array, slopes: Array) -> Array:
        """Return C on one row, from G there (`slopes`) and its `integral` over preceding rows."""
        inner = integral[None]
        if self.scheme.nodes:
            inner = inner + _contract(self._stage_weights, slopes)
            cross = start + _contract(self._stage_weights, inner, 2)
        else:
            cross = start + 0 * inner
        if self.scheme.panels > 1:
            by_panel = _contract(self._step_weights, inner, 2)
            cross += _sum_earlier_panels(by_panel)[:, :, None]
        return cross

    def _iterate_picard(self, update: Callable[[Array], Array], start: Array) -> Array:
        """Return the fixed point of `update`, for the moment whose value at time 0 is `start`.

        The slopes are NaN for a pair that has not converged. It is a bounded scan, which has
        reverse-mode derivatives, unlike a while loop.
        """
        slopes = jnp.zeros((self._grid_shape[1], *self._grid_shape, *start.shape), start.dtype)
        if not self.scheme.nodes:
            return update(slopes)
        tolerance = max(1e-10, 100 * float(jnp.finfo(start.dtype).eps))
        position_axes = tuple(range(self.position_axis_count))
        floor = jnp.abs(jax.lax.stop_gradient(start / self.step**2)).max(position_axes) * tolerance

        def iterate_once(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            slopes = update(carry[0])
            old, new = jax.lax.stop_gradient((carry[0], slopes))
            change, size = (jnp.abs(x).max((0, 1, 2)).max(position_axes) for x in (new - old, new))
            return slopes, change > tolerance * size + jnp.nan_to_num(floor) / self.scheme.panels**2

        @jax.checkpoint
        def iterate_unless_converged(carry: tuple, _: None) -> tuple[tuple, None]:
            return jax.lax.cond(carry[1].any(), iterate_once, lambda final: final, carry), None

        carry = (slopes, jnp.ones(floor.shape, bool))
        carry, _ = jax.lax.scan(iterate_unless_converged, carry, length=_MAX_PICARD_ITERATIONS)
        slopes, is_unconverged = carry
        return jnp.where(is_unconverged, jnp.nan, slopes)


def _sum_earlier_panels(by_panel: Array) -> Array:
    """Return the exclusive cumulative sum along axis 1."""
    if devices.get_accelerators() or min(by_panel.shape[1], by_panel[:, 0].size) < _MIN_SCAN_SIZE:
        return jnp.cumsum(by_panel, axis=1) - by_panel
    # On a CPU, this halves the time of a deep ResNet's kernel.
    terms = by_panel.swapaxes(0, 1)
    _, sums = jax.lax.scan(
        lambda total, term: (total + term, total), jnp.zeros_like(terms[0]), terms
    )
    return sums.swapaxes(0, 1)


def _integrate_output(row_weights: Array, weights: Array, slopes: Array) -> Array:
    """Return one row's contribution to the solution at each pair of the requested times."""
    return _contract(row_weights, jnp.einsum("tjb,ajb...->at...", weights, slopes))


def _contract(weights: Array, array: Array, axis: int = 0) -> Array:
    """Return the product of a matrix or a vector `weights` with one axis of `array`."""
    product = jnp.tensordot(weights, array, (-1, axis))
    return jnp.moveaxis(product, 0, axis) if weights.ndim == 2 else product
