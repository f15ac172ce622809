"""A costly kernel of fixed flat inputs, and its gradient by the hyperparameters, from few pairs.

Tuning needs the same pairs for many networks. The kernel over √(x·x x′·x′) is interpolated on the
axes of `interpolation`, but on the exact range of these pairs, and with as few as two norms. It is
linear in its values at the nodes, so finite differences there give its derivatives.
"""

from dataclasses import replace
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from numpy.polynomial.chebyshev import chebval, chebvander

from widthwise.core.parallel import map_tasks, split_range
from widthwise.kernels.evaluators import FlatEvaluator
from widthwise.kernels.matrix import Kernel, KernelPlan, select_probes
from widthwise.layers.network import Sequential
from widthwise.numerics import chebyshev
from widthwise.numerics.coincidence import is_coincident

#: The largest omitted Chebyshev coefficient, relative to the largest one.
TOLERANCE = 1e-10
# One call takes this many correlations at 2 × 2 norms. That is an 8 × 8 block, as for the solver's
# error control, so both share their compiled code. The last correlation is 1, for the diagonal.
_BATCH_SIZE = 16
_MAX_ANGLE_COUNT = 8 * _BATCH_SIZE - 1
_RELATIVE_STEP = 1e-6
_MIN_HALF_WIDTH = 1e-3
# A solver's resolution is kept until a hyperparameter changes by this fraction.
_MAX_UNVERIFIED_CHANGE = 0.1


class KernelSeries(NamedTuple):
    """Chebyshev coefficients of the kernel over √(x·x x′·x′), for distinct and for equal inputs."""

    pairs: Float[np.ndarray, "angles norms norms"]
    diagonal: Float[np.ndarray, " norms"]


class KernelSurrogate:
    """Interpolates the kernel of the inputs `x`, for networks of one structure."""

    def __init__(self, x: Float[np.ndarray, "n d"]) -> None:
        self._probes, self._angle_count, self._norm_count = select_probes(x), _BATCH_SIZE - 1, 2
        self._verified: KernelPlan | None = None
        with np.errstate(all="ignore"):
            gram = x @ x.T / x.shape[1]
            squares = gram.diagonal()
            self._is_equal = is_coincident(squares[:, None], gram, squares)
            self._scales = np.sqrt(np.outer(squares, squares))
            rho = np.clip(gram / self._scales, -1, 1)
            # The entries of equal inputs take the smallest angle, which keeps the range narrow.
            rho[self._is_equal] = rho.min()
            self._angles, self._angle_domain = _normalize(np.sqrt(1 + rho) - np.sqrt(1 - rho))
            self._norms, self._norm_domain = _normalize(np.log(squares))
        self._is_usable = bool(np.isfinite(self._angles).all() and np.isfinite(self._norms).all())

    def fit(self, net: Sequential) -> KernelSeries | None:
        """Return the series of `net` with a refined solver, or None if its rules are faster."""
        # A node costs one evaluation for each hyperparameter, and a pair about as many as eight.
        max_node_count = self._scales.size / 4
        if not self._is_usable or self._count_nodes() > max_node_count:
            return None
        plan = self._create_refined_plan(net)
        while self._count_nodes() <= max_node_count and self._angle_count <= _MAX_ANGLE_COUNT:
            series = self._compute_series(plan)
            sizes = np.abs(series.pairs)
            if not (np.isfinite(sizes).all() and np.isfinite(series.diagonal).all()):
                return None
            threshold = TOLERANCE * sizes.max()
            needs_angles = sizes[-2:].max() > threshold
            needs_norms = max(sizes[:, -1].max(), abs(series.diagonal[-1])) > threshold
            if not (needs_angles or needs_norms):
                return series
            self._angle_count += _BATCH_SIZE * int(needs_angles)
            self._norm_count += 2 * int(needs_norms)
        self._is_usable = False
        return None

    def evaluate(self, series: KernelSeries) -> Float[np.ndarray, "n n"]:
        """Return the matrix of `series`, by Clenshaw's recurrence in the angle."""
        basis, t = chebvander(self._norms, self._norm_count - 1), self._angles
        current = previous = np.zeros_like(t)
        for coefficients in series.pairs[::-1]:
            current, previous = basis @ coefficients @ basis.T + 2 * t * current - previous, current
        diagonal = chebval(self._norms, series.diagonal)
        return self._scales * np.where(self._is_equal, diagonal, current - t * previous)

    def compute_vjp(
        self, net: Sequential, cotangent: Float[np.ndarray, "n n"]
    ) -> Float[np.ndarray, " leaves"]:
        """Return the gradient of Σ `cotangent` × kernel by the leaves that are not 0, after `fit`.

        It keeps the resolution of `net`'s solver, as `net.kernel` does.
        """
        plan = KernelPlan(net, False, self._probes.dtype, self._probes.shape[1:], False)
        (leaves, structure), series = jax.tree.flatten(net), self._compute_series(plan)
        gradient = np.zeros(len(leaves))
        for index in np.flatnonzero(leaves):
            step = _RELATIVE_STEP * float(leaves[index])
            values = [float(value) + step * (i == index) for i, value in enumerate(leaves)]
            shifted = self._compute_series(replace(plan, net=jax.tree.unflatten(structure, values)))
            difference = KernelSeries(*map(np.subtract, shifted, series))
            gradient[index] = np.sum(cotangent * self.evaluate(difference)) / step
        return gradient

    def _create_refined_plan(self, net: Sequential) -> KernelPlan:
        leaves = jax.tree.leaves(net)
        if self._verified is not None:
            verified_leaves, structure = jax.tree.flatten(self._verified.net)
            if np.allclose(leaves, verified_leaves, rtol=_MAX_UNVERIFIED_CHANGE, atol=0):
                return replace(self._verified, net=jax.tree.unflatten(structure, leaves))
        self._verified = Kernel(net, self._probes).create_plan(self._probes, self._probes)
        return self._verified

    def _count_nodes(self) -> int:
        return (self._angle_count + 1) * self._norm_count * (self._norm_count + 2) // 2

    def _compute_series(self, plan: KernelPlan) -> KernelSeries:
        evaluator, counts = plan.evaluator, (self._angle_count, self._norm_count)
        assert isinstance(evaluator, FlatEvaluator)
        angles, log_norms = (
            center + half_width * chebyshev.compute_nodes(count)
            for (center, half_width), count in zip(
                (self._angle_domain, self._norm_domain), counts, strict=True
            )
        )
        rho, squares = np.append(angles * np.sqrt(1 - angles**2 / 4), 1), np.exp(log_norms)
        values = np.empty((len(rho), len(squares), len(squares)))

        def fill_block(block: tuple[slice, tuple[slice, slice]]) -> None:
            k, (i, j) = block
            a, b = np.repeat(squares[i], 4)[:, None], np.repeat(squares[j], 4)[None]
            scales = np.sqrt(a * b)
            grid = evaluator.evaluate_grid(a, scales * np.tile(rho[k].reshape(4, 4), (2, 2)), b)
            values[k, i, j] = (
                (grid / scales).reshape(2, 4, 2, 4).transpose(1, 3, 0, 2).reshape(-1, 2, 2)
            )
            values[k, j, i] = values[k, i, j].mT

        norm_blocks = combinations_with_replacement(split_range(len(squares), 2), 2)
        list(map_tasks(fill_block, product(split_range(len(rho), _BATCH_SIZE), norm_blocks)))
        by_angle, by_norm = map(chebyshev.compute_transform_matrix, counts)
        pairs = np.tensordot(by_angle, by_norm @ values[:-1] @ by_norm.T, 1)
        return KernelSeries(pairs, by_norm @ values[-1].diagonal())


def _normalize(values: np.ndarray) -> tuple[np.ndarray, tuple[float, float]]:
    """Return `values` mapped into [−1, 1], and the centre and the half-width of their range."""
    low, high = values.min(), values.max()
    center, half_width = (low + high) / 2, max((high - low) / 2, _MIN_HALF_WIDTH)
    return (values - center) / half_width, (center, half_width)
