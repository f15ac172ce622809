"""The empirical NTK of a model with independent rows, from factors of its Jacobian, tile by tile.

A *block* is the rows of one call of compiled code. A *panel* is the factors of the rows on one side
of a tile, for a group of outputs. Two panels are in memory at a time.
"""

import math
import operator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from widthwise.core import devices
from widthwise.core.compilation import MAX_CACHED_STRUCTURES, task_jit
from widthwise.core.devices import Resident
from widthwise.core.parallel import map_tasks, pad_to_shape, split_range
from widthwise.core.progress import track_progress
from widthwise.core.resources import clip_to_available_memory, limit_resources, require_memory
from widthwise.kernels.tiling import TileGrid
from widthwise.training.linear_layers import LinearLayer
from widthwise.training.models import BoundModel, ModelFunction, RowArrays, explain_model_error
from widthwise.training.row_independence import (
    ModelAnalysis,
    apply_to_batch,
    require_independent_rows,
)

#: The most memory for all panels.
PANEL_BYTES = 800 * 10**6
# A block's temporary arrays: few enough for the cache, but enough to amortise reading the weights.
_BLOCK_BYTES, _ACCELERATOR_BLOCK_BYTES, _BLOCK_TO_WEIGHTS_RATIO = 2**25, 2**29, 4
_MAX_BLOCK_SIZE = 512
# From this many rows in a panel, its products cost more than computing it again for each tile.
_EFFICIENT_TILE_SIZE = 2048
_MAX_GRAM_ENTRIES = 2**20
# The cost of combining an entry of the two Gram matrices, in multiply-adds of a matrix product.
_ELEMENTWISE_COST = 30


class JacobianFactors(NamedTuple):
    """Part of a Jacobian: Σ_t `inputs`[t] ⊗ `cotangents`[t], or without inputs `cotangents`."""

    #: Of shape (rows, positions, outputs, units).
    cotangents: Resident
    #: Of shape (rows, positions, fan_in).
    inputs: Resident | None = None
    #: Of shape (rows, positions, 1). They represent one-hot `inputs`.
    indices: Resident | None = None


def _is_factored(layer: LinearLayer, group_size: int) -> bool:
    """Return whether a pair of rows costs less from the layer's factors than from its Jacobians."""
    width = group_size * layer.unit_count
    factored_cost = layer.position_count**2 * (layer.fan_in + width + _ELEMENTWISE_COST)
    return layer.is_lookup or factored_cost < layer.fan_in * width


@lru_cache(maxsize=MAX_CACHED_STRUCTURES)
def count_factor_values(analysis: ModelAnalysis, group_size: int) -> int:
    """Return the size of one row's factors for `group_size` outputs."""
    count = group_size * sum(analysis.program.weights[i].size for i in analysis.other_indices)
    for layer in analysis.layers:
        width, is_factored = group_size * layer.unit_count, _is_factored(layer, group_size)
        count += (
            layer.position_count * (layer.fan_in + width) if is_factored else layer.fan_in * width
        )
    return max(count, 1)


def choose_block_size(model: BoundModel, row_values: int, row_count: int) -> int:
    """Return one of a few block sizes for `row_count` rows that each need `row_values` numbers."""
    target = devices.select_size(_BLOCK_BYTES, _ACCELERATOR_BLOCK_BYTES)
    weight_bytes = sum(weight.nbytes for weight in model.weights)
    target = max(target, min(_BLOCK_TO_WEIGHTS_RATIO * weight_bytes, PANEL_BYTES // 8))
    limit = min(target / (row_values * model.function.dtype.itemsize), _MAX_BLOCK_SIZE)
    return min(2 ** int(math.log2(max(limit, 1))), 2 * 4 ** ((row_count - 1).bit_length() // 2))


@task_jit(0, 1, 2)
def _compute_block(
    function: ModelFunction,
    analysis: ModelAnalysis,
    row_count: int,
    weights: list,
    constants: list,
    batch: list,
    projections: Float[Array, "group outputs"],
) -> tuple[list[JacobianFactors], Array]:
    """Return each row's factors, and whether the whole batch gives its single rows' outputs."""
    program, layers, group_size = analysis.program, analysis.layers, len(projections)
    outputs = list(dict.fromkeys(call.output for layer in layers for call in layer.calls))
    operands = [value for layer in layers for value in layer.list_operands()]

    def compute_row(row: list) -> tuple[list[JacobianFactors], Array]:
        def evaluate(perturbations: list, other_weights: list) -> tuple[Array, list]:
            replaced = dict(zip(analysis.other_indices, other_weights, strict=True))
            arguments = [replaced.get(index, weight) for index, weight in enumerate(weights)]
            arguments += [*constants, *(leaf[None] for leaf in row)]
            result = program.evaluate(arguments, dict(zip(outputs, perturbations, strict=True)))
            return jnp.ravel(result[program.output]), [result[value] for value in operands]

        zeros = [jnp.zeros(value.shape, value.dtype) for value in outputs]
        other_weights = [weights[index] for index in analysis.other_indices]
        result, pull_back, saved = jax.vjp(evaluate, zeros, other_weights, has_aux=True)
        values = dict(zip(operands, saved, strict=True))

        def compute_gradients(projection: Array) -> tuple[list, list]:
            cotangents, gradients = pull_back(projection)
            by_output = dict(zip(outputs, cotangents, strict=True))
            return [layer.arrange_cotangents(values, by_output) for layer in layers], gradients

        cotangents, jacobians = jax.vmap(compute_gradients)(projections)
        factors = []
        for layer, cotangent in zip(layers, cotangents, strict=True):
            inputs = layer.compute_inputs(values)
            if _is_factored(layer, group_size):
                role = "indices" if layer.is_lookup else "inputs"
                factors.append(JacobianFactors(cotangent.swapaxes(0, 1), **{role: inputs}))
            else:
                # One product for all outputs. An einsum would transpose positions and units.
                columns = cotangent.swapaxes(0, 1).reshape(len(inputs), -1)
                jacobian = jax.lax.optimization_barrier(inputs).T @ columns
                jacobians.append(jacobian.reshape(layer.fan_in, group_size, -1).swapaxes(0, 1))
        factors += [
            JacobianFactors(part.reshape(1, group_size, -1)) for part in jacobians if part.size
        ]
        return factors, result

    factors, expected = jax.vmap(compute_row)(batch)
    difference = jnp.abs(apply_to_batch(function, weights, constants, batch) - expected).max()
    return factors, difference < analysis.tolerance * jnp.abs(expected).max()


class TiledTangentKernel:
    """The NTK of a verified model, for sets of up to `row_count` rows.

    Args:
        model: The model. `compute_matrix` takes any with the same function.
        analysis: Its structure.
        row_count: The number of rows of the larger set, which decides the sizes.
        output_count: The number of outputs, or of their projections.
        is_full: Whether the result has all pairs of outputs, or their trace.
        is_symmetric: Whether both sets are one, so that a single panel may be enough.
        tile_size: The most rows in a panel. Default: as many as fit in `PANEL_BYTES`.
        concurrency: The number of matrices that are computed at once, and share the memory.
    """

    def __init__(
        self,
        model: BoundModel,
        analysis: ModelAnalysis,
        row_count: int,
        output_count: int,
        *,
        is_full: bool = False,
        is_symmetric: bool = False,
        tile_size: int | None = None,
        concurrency: int = 1,
    ) -> None:
        self._analysis, self._is_full, self._dtype = analysis, is_full, model.function.dtype
        activation_count, itemsize = analysis.program.activation_count, self._dtype.itemsize

        def count_working_values(group_size: int) -> int:
            return count_factor_values(analysis, group_size) + (1 + group_size) * activation_count

        # Measuring the available memory takes longer than a small kernel does.
        required = 8 * row_count * count_working_values(output_count) * itemsize
        limit = 3 * PANEL_BYTES if tile_size is None else math.inf
        budget = clip_to_available_memory(min(concurrency * required, limit)) / (3 * concurrency)

        def fit_tile_size(group_size: int) -> int:
            if 2 * count_working_values(group_size) * itemsize > min(budget, PANEL_BYTES):
                return 0
            size = int(budget / (count_factor_values(analysis, group_size) * itemsize))
            return row_count if is_symmetric and size >= row_count else size // 2

        # Fewer outputs at a time repeat only the forward pass, but smaller tiles repeat both.
        group_size, expected = output_count, min(row_count, tile_size or _EFFICIENT_TILE_SIZE)
        while group_size > 1 and fit_tile_size(group_size) < (1 if is_full else expected):
            group_size = math.ceil(output_count / math.ceil(output_count / (group_size - 1)))
        working_values = count_working_values(group_size)
        require_memory(
            3 * working_values * itemsize,
            "The gradients of one pair of points",
            "Use a smaller model or dtype=np.float32, or differentiate by fewer parameters.",
        )
        self._group_size = group_size
        self._tile_size = min(max(fit_tile_size(group_size), 1), tile_size or row_count)
        self._block_size = choose_block_size(model, working_values, self._tile_size)
        block_bytes = self._block_size * working_values * itemsize
        self._max_thread_count = max(int(max(budget / 2, 2 * _BLOCK_BYTES) / block_bytes), 1)

    def compute_matrix(
        self,
        model: BoundModel,
        left: RowArrays,
        right: RowArrays,
        projections: Float[np.ndarray, "count outputs"] | None = None,
    ) -> Float[np.ndarray, "n1 n2 kept kept"]:
        """Return the NTK of the `projections` of the outputs: all pairs, or else the trace.

        The default is the outputs themselves. The result is exactly symmetric if `right` is `left`.
        """
        output_count = self._analysis.output_count
        count = output_count if projections is None else len(projections)
        kept_count, size = count if self._is_full else 1, self._group_size
        result = np.zeros((len(left), len(right), kept_count, kept_count), self._dtype)

        def compute_panel(rows: RowArrays, group: slice) -> list[JacobianFactors]:
            if projections is None:
                matrix = np.eye(size, output_count, group.start, self._dtype)
            else:
                matrix = pad_to_shape(projections[group], size)
            with limit_resources(None, self._max_thread_count):
                return self._compute_panel(model, rows, matrix)

        groups = split_range(count, size)
        pairs = list(product(groups, groups) if self._is_full else zip(groups, groups, strict=True))
        grid = TileGrid((len(left), len(right)), (self._tile_size,) * 2, left is right)
        with track_progress("Empirical NTK") as report, np.errstate(all="ignore"):
            for index, ((first, second), tile) in enumerate(product(pairs, grid)):
                if tile.column_index == 0:
                    # Release the previous panels before computing the next.
                    panel = other = []
                    panel = compute_panel(left[tile.rows], first)
                other = panel
                if not (tile.is_diagonal and first == second):
                    other = compute_panel(right[tile.columns], second)
                outputs = (first, second) if self._is_full else ()
                target = result[tile.rows, tile.columns, *outputs]
                for part in range(len(panel)):
                    _add_products(target, panel[part], other[part], self._is_full)
                report((index + 1) / (len(pairs) * len(grid)))
        if left is right:
            mirror_lower_triangle(result)
        return result

    def _compute_panel(
        self, model: BoundModel, rows: RowArrays, projections: np.ndarray
    ) -> list[JacobianFactors]:
        analysis, size = self._analysis, self._block_size

        def compute_block(block: slice) -> list[JacobianFactors]:
            batch = rows.select_block(block, size)
            with explain_model_error(self._dtype):
                factors, has_equal_outputs = _compute_block(
                    model.function, analysis, size, *model[1:], batch, projections
                )
            # Outputs that are zero or mere rounding errors prove nothing, so gradients decide.
            if not np.asarray(has_equal_outputs):
                require_independent_rows(model, analysis, batch)
            count = block.stop - block.start
            return jax.tree.map(lambda array: devices.as_resident(array)[:count], factors)

        blocks = split_range(len(rows), size)
        parts = map_tasks(compute_block, blocks, self._dtype)
        if len(blocks) == 1:
            return next(parts)
        if devices.get_accelerators():
            return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
        panel: list[JacobianFactors] = []
        for block, part in zip(blocks, parts, strict=True):
            panel = panel or jax.tree.map(
                lambda a: np.empty((len(rows), *a.shape[1:]), a.dtype), part
            )
            for target, values in zip(*map(jax.tree.leaves, (panel, part)), strict=True):
                target[block] = values
        return panel


def _add_products(
    target: np.ndarray, left: JacobianFactors, right: JacobianFactors, is_full: bool
) -> None:
    """Add the NTK of two sets of factors to `target`: only its lower triangle if they are one."""
    _, position_count, group_size, _ = left.cotangents.shape
    kept_count = group_size if is_full else 1

    def multiply(first: Any, second: Any, kept: int = 1, combine: Any = operator.matmul) -> Any:
        """Return the Gram matrix, with the axes (row, position, output) for each side."""
        first_shape, second_shape = ((len(side), position_count, kept) for side in (first, second))
        gram = combine(
            first.reshape(math.prod(first_shape), -1), second.reshape(math.prod(second_shape), -1).T
        )
        return gram.reshape(*first_shape, *second_shape)

    side = max(math.isqrt(_MAX_GRAM_ENTRIES) // (position_count * kept_count), 1)
    for _, _, rows, columns, _ in TileGrid(target.shape[:2], (side, side), left is right):
        products = multiply(left.cotangents[rows], right.cotangents[columns], kept_count)
        if left.inputs is not None and right.inputs is not None:
            products *= multiply(left.inputs[rows], right.inputs[columns])
        if left.indices is not None and right.indices is not None:
            products *= multiply(left.indices[rows], right.indices[columns], 1, operator.eq)
        summed = products[:, 0, :, :, 0] if position_count == 1 else products.sum(1).sum(3)
        values = np.asarray(summed).transpose(0, 2, 1, 3)
        target[rows, columns] += values[..., : target.shape[2], : target.shape[3]]


def mirror_lower_triangle(kernel: Float[np.ndarray, "n n kept kept"]) -> None:
    """Make `kernel` exactly symmetric in place, from its entries on and below the diagonal."""
    kept_count = kernel.shape[2]
    for rows in split_range(len(kernel), max(256 // kept_count, 1)):
        kernel[: rows.start, rows] = kernel[rows, : rows.start].transpose(1, 0, 3, 2)
        corner = kernel[rows, rows].transpose(0, 2, 1, 3)
        is_lower = np.tri(len(corner) * kept_count, dtype=bool).reshape(corner.shape)
        corner[...] = np.where(is_lower, corner, corner.transpose(2, 3, 0, 1))
