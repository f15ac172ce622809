"""The moments across time of a residual stream with shared weights, from its field's kernel rule.

The stream of one input at each time is treated as a separate input of the field. This module
converts between the field's `Covariance`, whose positions come first, and the Goursat solver's
arrays, whose times come first.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from widthwise.core import devices
from widthwise.core.resources import get_core_count, require_memory
from widthwise.layers.base import Scalar, Traits
from widthwise.layers.covariance import Covariance
from widthwise.layers.inputs import Shape
from widthwise.numerics.coincidence import get_coincidence_tolerance, is_coincident, replace_value
from widthwise.numerics.goursat import (
    CollocationScheme,
    GoursatSolution,
    GoursatSolver,
    StreamMoments,
)

_TIME_AXES = (0, 1, 2)
# The entries of one row of the solver for the pairs that are solved at once, on a CPU and on
# accelerators. It applies to streams with positions.
_CHUNK_ENTRY_COUNTS = 2**18, 2**25
# How many arrays of a row's size the solver holds, without and with the NTK.
_LIVE_ROW_COUNTS = 8, 24


class VectorField(NamedTuple):
    """The kernel rule and the traits of a field, and the coefficient of its linear term if any."""

    propagate: Callable[[Covariance], Covariance]
    traits: Traits
    drift: Scalar | None


class _Structure(NamedTuple):
    """The masks and the adjacency of one side's inputs, which the last axis indexes."""

    mask: Array | None = None
    adjacency: Array | None = None


@dataclass(frozen=True, eq=False)
class StreamProblem:
    """The stream that starts with the moments `start`, and takes the steps of `scheme`.

    Args:
        start: The moments at time 0.
        field: The vector field.
        scheme: The discretisation of time.
        step: The length of a panel.
        fractions: The times of the result, as fractions of the total time.
    """

    start: Covariance
    field: VectorField
    scheme: CollocationScheme
    step: Scalar
    fractions: np.ndarray

    def solve(self) -> Covariance:
        """Return the moments between each two of the times, which are two new leading axes."""
        start, axis_count = self.start, self._position_axis_count
        # The inputs of both sides share one axis, and these arrays index it.
        shapes = start.left.shape[axis_count:], start.right.shape[axis_count:]
        left_count = math.prod(shapes[0])
        left_index = np.arange(left_count).reshape(shapes[0])
        right_index = left_count + np.arange(math.prod(shapes[1])).reshape(shapes[1])

        def join_sides(left: Array | None, right: Array | None) -> Array | None:
            if left is None or right is None:
                return None
            sides = zip((left, right), shapes, strict=True)
            return jnp.concatenate([_flatten_batch(*side) for side in sides], -1)

        def select_side(tree: PyTree, index: np.ndarray) -> PyTree:
            rows = slice(index.min(), index.max() + 1)
            return jax.tree.map(lambda x: x[..., rows].reshape(x.shape[:-1] + index.shape), tree)

        structure = _Structure(
            join_sides(start.left_mask, start.right_mask),
            join_sides(start.left_adjacency, start.right_adjacency),
        )
        is_equal, is_opposite = self._is_coincident(1), self._is_coincident(-1)
        own_ntk = self._select_own_ntk(is_equal, is_opposite)
        own_start = StreamMoments(
            jnp.asarray(join_sides(start.left, start.right)),
            join_sides(own_ntk, jnp.zeros_like(start.right)),
        )
        variances, own = self._solve_inputs(own_start, structure)
        if start.rank:
            pairs = self._solve_image_pairs(variances, structure, left_index, right_index)
        else:
            pairs = self._create_solver(structure, structure).solve_covariance(
                select_side(variances, left_index),
                StreamMoments(start.cross, start.ntk),
                select_side(variances, right_index),
                self.fractions,
            )
        left, right = select_side(own, left_index), select_side(own, right_index)

        # A chaotic stream separates the two solutions for equal inputs, of which only an input's
        # own is stable. Opposite inputs stay opposite if the field is odd.
        mean = jax.tree.map(lambda a, b: a / 2 + b / 2, left, right)
        is_odd = self._is_close(-pairs.initial_slope, mean.initial_slope)
        is_stable, sign = is_equal | (is_opposite & is_odd), jnp.where(is_equal, 1, -1)
        cross, ntk = pairs.moments
        cross = replace_value(cross, jnp.where(is_stable, sign * mean.moments.covariance, cross))
        if ntk is not None:
            assert start.ntk is not None and own_ntk is not None
            is_stable &= self._is_close(sign * start.ntk, own_ntk)
            ntk = replace_value(ntk, jnp.where(is_stable, sign * left.moments.ntk, ntk))
        own_left, own_right = left.moments.covariance, right.moments.covariance
        return replace(start, cross=cross, left=own_left, right=own_right, ntk=ntk)

    @property
    def _position_axis_count(self) -> int:
        return self.start.rank * (1 + self.start.paired)

    def _is_close(self, values: Array, expected: Array) -> Array:
        """Return, for each pair of inputs, whether two moments agree at all positions."""
        axes = tuple(range(self._position_axis_count))
        tolerance = max(1e-9, get_coincidence_tolerance(values))
        return jnp.abs(values - expected).max(axes) <= tolerance * jnp.abs(expected).max(axes)

    def _is_coincident(self, sign: int) -> Array:
        """Return, for each pair of inputs, whether one's stream starts at `sign` × the other's."""
        start = self.start
        a, c, b = map(start.same_position, (start.left, sign * start.cross, start.right))
        matches = jnp.all(is_coincident(a, c, b), tuple(range(start.rank)))
        # An evaluator may supply `left` and `right` that are valid only between equal positions.
        return matches & self._is_close(sign * start.cross, start.left) if start.paired else matches

    def _select_own_ntk(self, is_equal: Array, is_opposite: Array) -> Array | None:
        """Return each left input's NTK with itself, from an equal or opposite right input, or 0."""
        if (ntk := self.start.ntk) is None:
            return None
        shape = self.start.left.shape
        axes = tuple(np.flatnonzero(np.array((1,) * (ntk.ndim - len(shape)) + shape) == 1).tolist())

        def select(is_selected: Array, values: Array, default: Array | float) -> Array:
            largest = jnp.where(is_selected, values, -jnp.inf).max(axes).reshape(shape)
            return jnp.where(jnp.isneginf(largest), default, largest)

        ntk = jax.lax.stop_gradient(ntk)
        return select(is_equal, ntk, select(is_opposite, -ntk, 0.0))

    def _solve_inputs(
        self, start: StreamMoments, structure: _Structure
    ) -> tuple[Array, GoursatSolution]:
        """Return `GoursatSolver.solve_variances` for the inputs on the last axis."""

        def solve_chunk(start: StreamMoments, own: _Structure) -> tuple[Array, GoursatSolution]:
            return self._create_solver(own, own).solve_variances(start, self.fractions)

        if not self.start.rank:
            return solve_chunk(start, structure)
        return self._map_chunks(
            lambda rows: solve_chunk(*_take((start, structure), rows)), start.covariance.shape[-1]
        )

    def _solve_image_pairs(
        self,
        variances: Array,
        structure: _Structure,
        left_index: np.ndarray,
        right_index: np.ndarray,
    ) -> GoursatSolution:
        """Return `GoursatSolver.solve_covariance` for all pairs of inputs with positions."""
        shape = self.start.cross.shape[self._position_axis_count :]
        moments = StreamMoments(self.start.cross, self.start.ntk)
        moments = jax.tree.map(lambda moment: _flatten_batch(moment, shape), moments)
        indices = [jnp.broadcast_to(index, shape).ravel() for index in (left_index, right_index)]

        def solve_chunk(pairs: Array) -> GoursatSolution:
            left, right = (_take((variances, structure), index[pairs]) for index in indices)
            solver = self._create_solver(left[1], right[1])
            return solver.solve_covariance(left[0], _take(moments, pairs), right[0], self.fractions)

        solution = self._map_chunks(solve_chunk, math.prod(shape))
        return jax.tree.map(lambda array: array.reshape(array.shape[:-1] + shape), solution)

    def _map_chunks(self, solve_chunk: Callable[[Array], PyTree], count: int) -> PyTree:
        """Call `solve_chunk` on chunks of the indices below `count`, and join the last axes."""
        start, (panels, nodes) = self.start, self.scheme
        row_size = math.prod(start.cross.shape[: self._position_axis_count])
        row_size *= panels * max(nodes, 1) ** 2
        live_size = row_size * _LIVE_ROW_COUNTS[start.ntk is not None] * get_core_count()
        require_memory(
            live_size * start.cross.dtype.itemsize,
            f"the covariance across time of two inputs with the positions {start.positions}",
            "Use smaller inputs, a ResNet with fewer steps, or Flatten in place of pooling.",
        )
        chunk_count = -(-count // max(devices.select_size(*_CHUNK_ENTRY_COUNTS) // row_size, 1))
        indices = np.arange(count + -count % chunk_count).clip(max=count - 1)
        chunks = jax.lax.map(jax.checkpoint(solve_chunk), indices.reshape(chunk_count, -1))
        return jax.tree.map(
            lambda x: jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1)[..., :count], chunks
        )

    def _create_solver(self, left: _Structure, right: _Structure) -> GoursatSolver:
        """Return the solver for pairs of inputs with these masks and adjacencies."""
        start, (propagate, traits, drift) = self.start, self.field
        time_axes = tuple(self._position_axis_count + axis for axis in _TIME_AXES)
        left, right = jax.tree.map(lambda array: array[..., None, None, None, :], (left, right))
        layout = replace(
            start,
            left_mask=left.mask,
            right_mask=right.mask,
            left_adjacency=left.adjacency,
            right_adjacency=right.adjacency,
            same_example=None,
        )

        def evaluate_field(a: Array, c: Array, b: Array, ntk: Array | None) -> Array:
            a, c, b, ntk = jax.tree.map(
                lambda moment: jnp.moveaxis(moment, _TIME_AXES, time_axes), (a, c, b, ntk)
            )
            velocity = propagate(replace(layout, cross=c, left=a, right=b, ntk=ntk))
            moment, slope = (c, velocity.cross) if ntk is None else (ntk, velocity.ntk)
            assert slope is not None
            slope = slope if drift is None else slope - drift**2 * moment
            return jnp.moveaxis(slope, time_axes, _TIME_AXES)

        return GoursatSolver(
            evaluate_field,
            self.scheme,
            self.step,
            start.cross.dtype,
            drift,
            self._position_axis_count,
            is_paired=start.paired,
            is_elementwise=not (start.rank and traits.spatial),
            is_smooth=traits.smooth,
        )


def _flatten_batch(array: Array, batch_shape: Shape) -> Array:
    """Broadcast the last axes of `array` to `batch_shape`, and merge them into one."""
    leading_shape = array.shape[: array.ndim - len(batch_shape)]
    return jnp.broadcast_to(array, leading_shape + batch_shape).reshape(*leading_shape, -1)


def _take(tree: PyTree, indices: Array) -> PyTree:
    """Return these entries of the last axis of each array."""
    return jax.tree.map(lambda array: array[..., indices], tree)
