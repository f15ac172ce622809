"""A mass matrix that all units of a layer share, estimated from the chains' gradients.

Each array of parameters is a matrix with a column for each unit. Units are exchangeable, so the
mass acts on the rows only. At equilibrium the gradient's second moment is about the likelihood's
mean curvature. In the first layer it is large along the data's principal axes, which get their own
masses. A later layer's rows are exchangeable too, so they share one mass.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from widthwise.mcmc.problem import Position

# More axes than this, or than this fraction of the training points, slow a gradient noticeably.
_MAX_AXIS_COUNT, _MIN_POINTS_PER_AXIS, _MIN_AXIS_COUNT = 64, 8, 16
_SUBSPACE_ITERATION_COUNT = 3
# The largest ratio of a direction's curvature to its mass.
_MAX_STIFFNESS = 4


class Preconditioner(NamedTuple):
    """Coordinates in which the mass matrix is diagonal, and the prior is still standard normal.

    An array w with orthonormal axes V has the coordinates a = Vᵀw and b, with w = b + V(a − Vᵀb).
    The part Vᵀb has no effect, and b is left out if the axes are complete.
    """

    #: V for each array of a position.
    axes: Sequence[Float[Array | np.ndarray, "_ _"]]
    #: The likelihood's curvature along each coordinate.
    curvatures: Float[Array | np.ndarray, " coordinates"]

    def encode(self, position: PyTree) -> Float[Array, " coordinates"]:
        """Return the coordinates of `position`."""
        parts = [jnp.zeros(0)]
        for leaf, axes in zip(jax.tree.leaves(position), self.axes, strict=True):
            matrix = leaf.reshape(len(axes), -1)
            parts += [axes.T @ matrix] * bool(axes.size) + [matrix] * _has_remainder(axes)
        return jnp.concatenate([part.ravel() for part in parts])

    def decode(self, coordinates: Float[Array, " coordinates"], like: PyTree) -> PyTree:
        """Return the position at `coordinates`, with the structure and the shapes of `like`."""
        (examples, structure), leaves = jax.tree.flatten(like), []
        for example, axes in zip(examples, self.axes, strict=True):
            (row_count, axis_count), unit_count = axes.shape, _count_units(example)
            sizes = unit_count * np.cumsum([axis_count, row_count * _has_remainder(axes)])
            projection, remainder, coordinates = jnp.split(coordinates, sizes)
            matrix = remainder.reshape(-1, unit_count)
            if axis_count:
                projection = projection.reshape(axis_count, unit_count)
                has_remainder = _has_remainder(axes)
                change = axes @ (projection - axes.T @ matrix if has_remainder else projection)
                matrix = matrix + change if has_remainder else change
            leaves.append(matrix.reshape(example.shape))
        return jax.tree.unflatten(structure, leaves)


def estimate_preconditioner(gradients: list[Position], point_count: int) -> Preconditioner:
    """Return the preconditioner for a sample of the log-likelihood's gradients, in NumPy."""
    max_axis_count = np.clip(point_count // _MIN_POINTS_PER_AXIS, _MIN_AXIS_COUNT, _MAX_AXIS_COUNT)
    first = next((layer for layer in gradients[0].hidden if jax.tree.leaves(layer)), ())
    fixed_leaves = jax.tree.leaves((first, gradients[0].log_scales))
    all_axes, curvatures = [], [np.zeros(0, np.float32)]
    for samples in zip(*map(jax.tree.leaves, gradients), strict=True):
        matrices = np.stack(samples).reshape(len(samples), -1, _count_units(samples[0]))
        matrices = np.nan_to_num(matrices, posinf=0, neginf=0)
        (_, row_count, unit_count), pooled = matrices.shape, np.hstack(matrices)
        if row_count > 1 and any(samples[0] is leaf for leaf in fixed_leaves):
            axes = _find_principal_axes(pooled, min(row_count, max_axis_count))
            values = np.mean((axes.T @ pooled) ** 2, axis=1)
            # With few samples, an axis can seem flat only because no gradient had a part on it.
            values += values.mean() * min(len(values) / pooled.shape[1], 1) ** 2
            curvatures.append(np.repeat(values, unit_count))
            remaining = values.min()
        else:
            # The stiffest direction changes with time, so all must be heavy enough for it.
            largest = np.mean([np.mean((_find_principal_axes(m, 1).T @ m) ** 2) for m in matrices])
            axes, remaining = (
                pooled[:, :0].copy(),
                max(np.mean(pooled**2), largest / _MAX_STIFFNESS),
            )
        curvatures.append(np.full(row_count * unit_count * _has_remainder(axes), remaining))
        all_axes.append(axes)
    return Preconditioner(all_axes, np.concatenate(curvatures))


def _count_units(leaf: PyTree) -> int:
    return leaf.shape[-1] if leaf.shape else 1


def _has_remainder(axes: Float[Array | np.ndarray, "rows axes"]) -> bool:
    return axes.shape[1] < axes.shape[0]


def _find_principal_axes(
    matrix: Float[np.ndarray, "rows columns"], count: int
) -> Float[np.ndarray, "rows count"]:
    """Return the leading left singular vectors, by subspace iteration."""
    axes = np.random.default_rng(0).standard_normal((len(matrix), count), matrix.dtype)
    for _ in range(_SUBSPACE_ITERATION_COUNT):
        axes = np.linalg.svd(matrix @ (matrix.T @ axes), full_matrices=False)[0]
    return axes
