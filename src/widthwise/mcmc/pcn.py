"""The kernel without gradients, for one hidden layer of independent units.

Each unit in turn is rotated towards a standard normal draw, which preserves the prior. This is the
preconditioned Crank–Nicolson (pCN) proposal of Cotter, Roberts, Stuart and White (2013).
"""

from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Scalar, ScalarLike

from widthwise.core.compilation import materialize_transpose
from widthwise.mcmc.hmc import HMC, SamplerState, is_accepted
from widthwise.mcmc.problem import FiniteProblem, Position
from widthwise.mcmc.readout import UnitSwap, invert_cholesky
from widthwise.numerics.random import PRNGKey, fold_in, sample_normal_like, sample_uniform

# The number of units whose updates share matrix products.
_GROUP_SIZE = 16


class PCNWithinGibbs(HMC):
    """The sampler with a pCN sweep in place of a trajectory. `step_size` is the typical angle."""

    target_acceptance: ClassVar[float] = 0.35
    # With independent proposals only, the units that carry the fit would almost never move.
    max_step_size: ClassVar[float] = 1.1

    def step(self, key: PRNGKey, state: SamplerState, beta: ScalarLike = 1.0) -> SamplerState:
        hidden = self.decode(state.position).hidden
        hidden, acceptance = sweep_units(key, self.problem, hidden, self.step_size)
        return state._replace(
            position=self.preconditioner.encode(Position(hidden)),
            acceptance_sum=state.acceptance_sum + acceptance,
            step_count=state.step_count + 1,
        )


def sweep_units(
    key: PRNGKey, problem: FiniteProblem, hidden: PyTree, step_size: ScalarLike
) -> tuple[PyTree, Scalar]:
    """Return the hidden weights after a pCN proposal for each unit, and the mean acceptance.

    Replacing a unit changes the kernel by rank two. Units are taken in groups: matrix products give
    the group's small Gram matrix under K̃⁻¹, each decision updates only that matrix, and K̃⁻¹ is
    updated once for the group.
    """
    (width,) = problem.widths
    jitter, uniforms = sample_uniform(fold_in(key, 0), (2, width)).astype(problem.x.dtype)
    angles = jnp.minimum(step_size * jnp.exp(1.4 * jitter - 0.7), jnp.pi / 2)
    proposed = jax.tree.map(
        lambda old, noise: jnp.cos(angles) * old + jnp.sin(angles) * noise,
        hidden,
        sample_normal_like(fold_in(key, 1), hidden),
    )
    old, new = map(problem.compute_design, (hidden, proposed))
    whitener = invert_cholesky(old @ old.T, problem.noise)

    size = min(_GROUP_SIZE, width)
    padding = -width % size
    rows = jnp.stack([old.T[:width], new.T[:width]], axis=1)
    rows = jnp.pad(rows, ((0, padding), (0, 0), (0, 0))).reshape(-1, 2 * size, len(old))
    thresholds = jnp.log(uniforms)
    groups = (rows, jnp.pad(thresholds, (0, padding)).reshape(-1, size))
    _, log_ratios = jax.lax.scan(partial(_update_group, problem.y), whitener.T @ whitener, groups)
    log_ratios = log_ratios.ravel()[:width]
    hidden = jax.tree.map(partial(jnp.where, is_accepted(thresholds, log_ratios)), proposed, hidden)
    acceptance = jnp.where(jnp.isfinite(log_ratios), jnp.exp(jnp.minimum(log_ratios, 0)), 0)
    return hidden, acceptance.mean()


def decide_swaps(
    gram: Float[Array, "rows columns"], thresholds: Float[Array, " group"], output_count: int
) -> tuple[Float[Array, " group"], Float[Array, "group 4 columns"]]:
    """Apply the Metropolis test to each unit of a group in turn, by block Gaussian elimination.

    Args:
        gram: Rows alternate between a unit's current and proposed activations. The columns are
            their products under K̃⁻¹ with one another, then with y, then with any other vectors.
        thresholds: The log ratio that each swap must exceed.
        output_count: The number of columns of y.

    Returns:
        Each swap's log evidence ratio, given the decisions before it; and its two pivot rows with
        their two multipliers, which are 0 for a rejected swap.
    """
    row_count = len(gram)
    signs = np.eye(row_count, gram.shape[1]) * np.resize([-1, 1], (row_count, 1))
    slice_pair = partial(jax.lax.dynamic_slice_in_dim, slice_size=2, allow_negative_indices=False)

    def decide_swap(gram: Array, unit: tuple[Scalar, Scalar]) -> tuple[Array, tuple[Scalar, Array]]:
        start, threshold = unit
        pivots = slice_pair(gram, start)
        (removed, cross), (_, added) = slice_pair(pivots, start, axis=1)
        swap = UnitSwap(removed, cross, added)
        log_ratio = swap.compute_log_ratio(*pivots[:, row_count : row_count + output_count])
        solution = jnp.where(is_accepted(threshold, log_ratio), jnp.stack(swap.solve(*pivots)), 0)
        # Without the barrier, XLA recomputes the solution for every row of the update.
        update = jax.lax.optimization_barrier(jnp.concatenate([pivots, solution]))
        old, new, first, second = update
        gram = gram - old[:row_count, None] * first - new[:row_count, None] * second
        return gram, (log_ratio, update)

    units = (jnp.arange(0, row_count, 2), thresholds)
    return jax.lax.scan(decide_swap, gram + signs.astype(gram.dtype), units)[1]


def _update_group(
    y: Float[Array, "n outputs"],
    inverse: Float[Array, "n n"],
    group: tuple[Float[Array, "rows n"], Float[Array, " group"]],
) -> tuple[Float[Array, "n n"], Float[Array, " group"]]:
    """Return K̃⁻¹ after a group's accepted swaps, and each swap's log ratio."""
    rows, thresholds = group
    row_count = len(rows)
    solved = rows @ inverse
    gram = solved @ jnp.concatenate([rows.T, y], axis=1)
    # Columns of the identity record the eliminations, from which the update of K̃⁻¹ follows.
    gram = jnp.concatenate([gram, jnp.eye(row_count, dtype=rows.dtype)], axis=1)
    log_ratios, updates = decide_swaps(gram, thresholds, y.shape[1])
    pivots, solutions = (
        part.reshape(row_count, row_count) for part in jnp.split(updates[..., -row_count:], 2, 1)
    )
    return inverse - materialize_transpose(solved) @ (
        materialize_transpose(pivots) @ solutions @ solved
    ), log_ratios
