"""The CPU's evaluator for attention, graphs, masks, recurrence and dropout.

It applies the layers' own rules to blocks of a few pairs, which stay in the cache. In so small a
block, each input's own covariances would cost more than the pairs. So the rules are traced once,
and the operations that depend on only one side are moved out of the loop over pairs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun
from jaxtyping import Array, Float, PyTree

from widthwise.core.compilation import task_jit
from widthwise.kernels.evaluators import DirectEvaluator, PreparedNetwork
from widthwise.layers.inputs import Batch, Inputs, as_inputs, pad_rows
from widthwise.layers.network import Sequential, get_kernel, propagate_inputs

#: The rules are unrolled, so a network with more layers would compile for too long.
MAX_LEAF_COUNT = 200

# Covariance entries in a block, and for all inputs of a tile's side.
_BLOCK_ENTRIES, _SIDE_ENTRIES = 2**14, 2**20
# Up to this many pairs, a block is one column, whose shared input makes one large matrix product.
_MAX_COLUMN_HEIGHT = 16
# A recurrence holds one step at a time, which needs enough pairs to outweigh the loop's overhead.
_RECURRENT_PAIR_COUNT = 64
_MIN_TILE_SIDE, _BLOCKS_PER_SIDE = 32, 2
# The bits that mark an operation's dependence on each side.
_LEFT, _RIGHT = 1, 2


class PairEvaluator(DirectEvaluator):
    """The layers' own rules, block by block, with each input's own work done once for a tile."""

    def __init__(self, network: PreparedNetwork, ntk: bool) -> None:
        self.network, self._ntk = network, ntk
        entry_count, traits = network.require_pair_memory(), network.info.traits
        pair_count = _BLOCK_ENTRIES / entry_count
        if traits.recurrent and not traits.mixes_positions:
            pair_count = max(
                pair_count, min(_RECURRENT_PAIR_COUNT, 4 * _SIDE_ENTRIES / entry_count)
            )
        exponent = max(int(math.log2(pair_count)), 0)
        is_column = 2**exponent <= _MAX_COLUMN_HEIGHT
        self._block_shape = (2**exponent, 1) if is_column else (2 ** (exponent // 2),) * 2
        max_side = 2 ** max(int(math.log2(_SIDE_ENTRIES / entry_count)), 0)
        self.side = max(min(_MIN_TILE_SIDE, max_side), _BLOCKS_PER_SIDE * self._block_shape[0])

    def compute_tile(self, left: Batch, right: Batch) -> Float[np.ndarray, "n1 n2"]:
        x1, x2 = (as_inputs(pad_rows(x, self.side)) for x in (left, right))
        sizes = np.array([len(left), len(right)], np.int32)
        arguments = x1, x2, sizes, left is right, self._block_shape, self._ntk
        return np.asarray(_compute_tile(self.network.net, *arguments))[: len(left), : len(right)]


@task_jit(5, 6)
def _compute_tile(
    net: Sequential,
    x1: Inputs,
    x2: Inputs,
    sizes: Array,
    is_diagonal: Any,
    block_shape: tuple[int, int],
    ntk: bool,
) -> Float[Array, "side side"]:
    """Return the kernel of the first `sizes` rows: only its lower triangle if `is_diagonal`."""
    (height, width), indices = block_shape, jnp.arange(len(x1))

    def split_rows(rows: PyTree, size: int) -> PyTree:
        return jax.tree.map(lambda array: array.reshape(-1, size, *array.shape[1:]), rows)

    def select(blocks: PyTree, index: Array | int) -> PyTree:
        return jax.tree.map(lambda array: array[index], blocks)

    def compute_block(first: tuple[Inputs, Array], second: tuple[Inputs, Array]) -> Array:
        is_same = first[1][:, None] == second[1]
        return get_kernel(propagate_inputs(net, first[0], second[0], ntk, is_same, unroll=True))

    def compute_column(first: tuple[Inputs, Array], second: tuple[Inputs, Array]) -> Array:
        # With the pairs on the leading axis, products over positions need no transposition.
        return jax.vmap(lambda row: compute_block(row, second)[0])(split_rows(first, 1))

    left = split_rows((x1, indices), height)
    right = split_rows((x2, jnp.where(is_diagonal, indices, -1)), width)
    compute = compute_column if width == 1 else compute_block
    stages = _split_by_dependence(compute, select(left, 0), select(right, 0))
    columns = jax.lax.map(stages.prepare_right, right)

    def fill_rows(i: Array, tile: Array) -> Array:
        rows = stages.prepare_left(select(left, i))

        def fill_block(j: Array, tile: Array) -> Array:
            (values,) = stages.combine(rows, select(columns, j))
            return jax.lax.dynamic_update_slice(tile, values, (i * height, j * width))

        end = jnp.where(is_diagonal, jnp.minimum((i + 1) * height, sizes[1]), sizes[1])
        return jax.lax.fori_loop(0 * i, -(-end // width), fill_block, tile)

    zeros = jnp.zeros((len(x1), len(x2)), x1.dtype)
    return jax.lax.fori_loop(0 * sizes[0], -(-sizes[0] // height), fill_rows, zeros)


class _PairStages(NamedTuple):
    """A function f, in the form f(x, y) = combine(prepare_left(x), prepare_right(y))."""

    prepare_left: Callable[..., list[Array]]
    prepare_right: Callable[..., list[Array]]
    combine: Callable[..., list[Array]]


def _split_by_dependence(function: Callable, left: PyTree, right: PyTree) -> _PairStages:
    """Trace `function` for arguments like these, and group its operations by what they read."""
    traced, left_count = jax.make_jaxpr(function)(left, right), len(jax.tree.leaves(left))
    jaxpr, both = traced.jaxpr, _LEFT | _RIGHT
    inputs = {_LEFT: jaxpr.invars[:left_count], _RIGHT: jaxpr.invars[left_count:]}
    sides = {variable: side for side, variables in inputs.items() for variable in variables}

    def get_side(operand: object) -> int:
        return sides.get(operand, 0) if isinstance(operand, Var) else 0

    staged, paired_operands = [], list(jaxpr.outvars)
    for equation in jaxpr.eqns:
        side = int(np.bitwise_or.reduce([0, *map(get_side, equation.invars)]))
        sides |= dict.fromkeys(equation.outvars, side)
        staged.append((side, equation))
        paired_operands += equation.invars if side == both else []

    def build_stage(side: int, arguments: Sequence[Any], results: Sequence[Any]) -> Callable:
        part = jaxpr.replace(
            invars=arguments,
            outvars=results,
            eqns=[equation for own, equation in staged if own in (0, side)],
            debug_info=jaxpr.debug_info.with_unknown_names(),
        )
        evaluate = jaxpr_as_fun(ClosedJaxpr(part, traced.consts))
        return lambda *trees: evaluate(*jax.tree.leaves(trees))

    hoisted = {s: [*dict.fromkeys(v for v in paired_operands if get_side(v) == s)] for s in inputs}
    return _PairStages(
        build_stage(_LEFT, inputs[_LEFT], hoisted[_LEFT]),
        build_stage(_RIGHT, inputs[_RIGHT], hoisted[_RIGHT]),
        build_stage(both, hoisted[_LEFT] + hoisted[_RIGHT], jaxpr.outvars),
    )
