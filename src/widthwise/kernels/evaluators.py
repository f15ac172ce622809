"""Evaluating one tile of a kernel with the layers' own rules.

`DirectEvaluator` is right for every network. `FlatEvaluator` is its faster form for flat inputs,
and can use an interpolation table. On a CPU, `ImageEvaluator` is the faster form for images, and
`PairEvaluator` for most other networks.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Array, Float, PyTreeDef

from widthwise.core import devices
from widthwise.core.compilation import task_jit
from widthwise.core.devices import Resident, get_namespace
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import map_batches, pad_to_shape, split_range
from widthwise.core.precision import use_precision
from widthwise.core.resources import format_size, get_core_count, require_memory
from widthwise.kernels import interpolation
from widthwise.kernels.interpolation import TILE_SIDE, ChebyshevTable, compute_mean_products
from widthwise.kernels.tiling import MAX_CHUNK_SIDE
from widthwise.layers.activations import QUADRATURE_COST
from widthwise.layers.containers import list_leaves
from widthwise.layers.covariance import Covariance
from widthwise.layers.inputs import Batch, Shape, pad_rows
from widthwise.layers.network import Sequential, compute_kernel, get_kernel
from widthwise.layers.static_analysis import (
    NetworkInfo,
    analyze_network,
    count_pair_entries,
    flatten_network,
)

#: How many arrays of the largest covariance's size one task holds on a CPU.
LIVE_ARRAY_COUNT = 6
ENTRIES_PER_CALL = 2**20
MAX_IMAGE_TILE_SIDE = 32
#: The tile for a small kernel of flat inputs, which would be mostly padding in a full one.
SMALL_TILE_SIDE = 64

_DEVICE_LIVE_ARRAY_COUNT = 4

# The cost of one call for costly rules on a CPU, which bounds the work spent on padding.
_COST_PER_CALL = 4e6
# Accelerators take costly rules in blocks with this many times the side.
_DEVICE_BLOCK_FACTOR = 8
_SMALL_BLOCK_SIDE = 8
# Below this many multiplications, NumPy's product is faster than a padded one in JAX.
_MAX_HOST_MULTIPLICATIONS = 2**22
# Above this fraction of pairs outside a table, the whole tile is evaluated directly.
_MAX_UNCOVERED_FRACTION = 0.05


class TileEvaluator(Protocol):
    """A strategy for the kernel of at most `side` × `side` pairs."""

    network: "PreparedNetwork"
    side: int

    def prepare_blocks(self, x: Any) -> list[Any]:
        """Return, for each block of `side` inputs, whatever depends on that block alone."""

    def compute_tile(self, left: Any, right: Any) -> Resident:
        """Return the kernel of two blocks. They are one object on a symmetric matrix's diagonal."""

    def compute_diagonal(self, x: Any) -> np.ndarray:
        """Return the kernel of each input with itself."""


@dataclass(frozen=True, eq=False)
class PreparedNetwork:
    """A network whose hyperparameters have the precision `dtype`, for inputs of one shape."""

    net: Sequential
    info: NetworkInfo
    dtype: np.dtype
    input_shape: Shape

    @cached_property
    def device_leaves(self) -> tuple[PyTreeDef, list[Array]]:
        """Its structure and leaves. Transferring them would take longer than a small tile."""
        leaves, structure = jax.tree.flatten(self.net)
        with jax.core.eval_context():
            return structure, jax.device_put(leaves)

    def require_pair_memory(self) -> int:
        """Return the entries of one pair's largest covariance. Raise if they cannot fit."""
        entry_count = count_pair_entries(self.net, self.input_shape)
        require_memory(
            entry_count * self.dtype.itemsize * LIVE_ARRAY_COUNT * get_core_count(),
            f"The covariance between two inputs of shape {self.input_shape}",
            "Use smaller images, or a network without pooling.",
        )
        return entry_count


def prepare_network(
    net: Sequential, dtype: np.dtype, input_shape: Shape, *, validate: bool = True
) -> PreparedNetwork:
    """Return `net` in this precision. With `validate`, raise if it has no kernel on such inputs."""
    flat = flatten_network(net)
    prepare = _prepare_leaves if flat.has_only_floats else _prepare_leaves.__wrapped__
    return prepare(flat.structure, flat.leaves, dtype, input_shape, validate)


@lru_cache(maxsize=64)
def _prepare_leaves(
    structure: PyTreeDef, leaves: tuple[Any, ...], dtype: np.dtype, shape: Shape, validate: bool
) -> PreparedNetwork:
    if validate:
        _trace_kernel(structure, tuple(map(np.shape, leaves)), shape)
    net = jax.tree.unflatten(structure, map(dtype.type, leaves))
    return PreparedNetwork(net, analyze_network(net), dtype, shape)


@lru_cache(maxsize=256)
def _trace_kernel(structure: PyTreeDef, leaf_shapes: tuple[Shape, ...], shape: Shape) -> None:
    *leaves, x = (jax.ShapeDtypeStruct(s, np.float32) for s in (*leaf_shapes, (1, *shape)))
    net = jax.tree.unflatten(structure, leaves)
    jax.eval_shape(lambda net, x: compute_kernel(net, x, x, False, None), net, x)


def _choose_padded_size(size: int, min_size: int, max_size: int) -> int:
    """Return the rows to pad a block to, which the accelerators can divide among them.

    One shape for each factor of four bounds both the compilations and the padding.
    """
    padded = max(4 ** math.ceil(math.log2(size) / 2), min_size)
    return min(padded + -padded % devices.count_shards(), max_size)


class DirectEvaluator:
    """The layers' own rules on whole covariances.

    On a CPU, tiles fit the cache. On accelerators, they are the largest that fit the memory.
    """

    def __init__(self, network: PreparedNetwork, ntk: bool) -> None:
        self.network, self._ntk = network, ntk
        if devices.get_accelerators():
            self.side = _choose_device_side(network, ntk)
        else:
            entry_count = network.require_pair_memory()
            side = math.isqrt(ENTRIES_PER_CALL // entry_count)
            # A rule over pairs of times would spend minutes on the padding of a full tile.
            if (cost := max(x.traits.cost for x in list_leaves(network.net))) > QUADRATURE_COST:
                side = min(side, max(math.isqrt(int(_COST_PER_CALL / cost / entry_count)), 4))
            self.side = min(max(side, 1), MAX_IMAGE_TILE_SIDE)

    def prepare_blocks(self, x: Batch) -> list[Batch]:
        return [x[rows] for rows in split_range(len(x), self.side)]

    def compute_tile(self, left: Batch, right: Batch) -> Float[Resident, "n1 n2"]:
        x1, x2, labels = (
            devices.shard_rows(self._pad(left)),
            devices.replicate(self._pad(right)),
            None,
        )
        if self.network.info.traits.reads_same_example:
            labels = np.arange(len(x1)), np.arange(len(x2)) + len(x1) * (left is not right)
        tile = compute_kernel(self.network.net, x1, x2, self._ntk, labels)
        return devices.as_resident(tile)[: len(left), : len(right)]

    def compute_diagonal(self, x: Batch) -> Float[np.ndarray, " n"]:
        arrays, structure = jax.tree.flatten(x)

        def compute_batch(*batch: Resident) -> Array:
            return _compute_diagonal(
                self.network.net, jax.tree.unflatten(structure, batch), self._ntk
            )

        return map_batches(compute_batch, self.side, *arrays)

    def _pad(self, x: Batch) -> Batch:
        return pad_rows(
            x, _choose_padded_size(len(x), devices.select_size(self.side, 1), self.side)
        )


def _choose_device_side(network: PreparedNetwork, ntk: bool) -> int:
    shape, info, device_bytes = network.input_shape, network.info, devices.get_tile_bytes()
    entry_count = count_pair_entries(network.net, shape) * _DEVICE_LIVE_ARRAY_COUNT * (1 + ntk)
    if (pair_bytes := entry_count * network.dtype.itemsize) > device_bytes:
        raise WidthwiseError(
            f"The covariance between two inputs of shape {shape} needs {format_size(pair_bytes)} "
            f"on the device, which has {format_size(device_bytes)} for it. Use smaller images, or "
            "the CPU, with JAX_PLATFORMS=cpu."
        )
    # A rule that integrates may hold its values at every quadrature node.
    node_count = info.traits.cost / info.leaf_count if info.is_costly else 1
    exponent = math.log2(device_bytes / pair_bytes / node_count) / 2
    side = 2 ** int(np.clip(exponent, 0, math.log2(MAX_CHUNK_SIDE)))
    return side - side % devices.count_shards() or side


@task_jit(2)
def _compute_diagonal(net: Sequential, x: Batch, ntk: bool) -> Float[Array, " n"]:
    labels = (np.zeros(1, int),) * 2 if net.traits.reads_same_example else None
    return jax.lax.map(lambda row: compute_kernel(net, row[None], row[None], ntk, labels)[0, 0], x)


@dataclass
class FlatBlock:
    """Flat inputs, with x·x/d padded to the side of their tiles."""

    x: Resident
    squares: np.ndarray

    @cached_property
    def device_inputs(self) -> Array:
        """The padded inputs."""
        return jax.device_put(devices.shard_rows(pad_to_shape(self.x, len(self.squares))))


class FlatEvaluator:
    """For flat inputs, whose kernel depends only on x·x, x·x′ and x′·x′.

    Pairs that `table` covers are interpolated. The rest are evaluated with the layers' rules.
    """

    def __init__(
        self, network: PreparedNetwork, ntk: bool, table: ChebyshevTable | None, is_small: bool
    ) -> None:
        self.network, self._ntk, self._table = network, ntk, table
        self.side = devices.select_size(
            SMALL_TILE_SIDE if is_small else TILE_SIDE,
            MAX_CHUNK_SIDE + -MAX_CHUNK_SIDE % devices.count_shards(),
        )

    def fit_table(self, x1: Resident, x2: Resident) -> ChebyshevTable | None:
        """Return the table for all pairs of these inputs: the present one, a new one, or None."""
        pair_count, traits = len(x1) * len(x2) / (1 + (x2 is x1)), self.network.info.traits
        if not interpolation.is_interpolation_candidate(pair_count, traits.cost):
            return self._table
        tolerance = max(traits.tolerance, 100 * float(np.finfo(self.network.dtype).eps))
        rules = self.evaluate_grid, self._evaluate_pairs
        with use_precision(self.network.dtype):
            sample = interpolation.sample_pairs(x1, x2)
            if self._table is not None:
                values = self._table.evaluate_pairs(*(moment[:TILE_SIDE] for moment in sample[:3]))
                if np.isnan(values).mean() < _MAX_UNCOVERED_FRACTION:
                    return self._table
            return interpolation.build_table(*rules, sample, tolerance, pair_count, traits.cost)

    def prepare_blocks(self, x: Float[Resident, "n d"]) -> list[FlatBlock]:
        squares = compute_mean_products(x, x)

        def prepare_block(rows: slice) -> FlatBlock:
            size = _choose_padded_size(rows.stop - rows.start, TILE_SIDE, self.side)
            return FlatBlock(x[rows], pad_to_shape(squares[rows], size))

        return list(map(prepare_block, split_range(len(x), self.side)))

    def compute_tile(self, left: FlatBlock, right: FlatBlock) -> Float[Resident, "n1 n2"]:
        n1, n2, a, b = len(left.x), len(right.x), left.squares, right.squares
        gram = _compute_padded_gram(left, right)
        if self._table is None:
            return self._evaluate_tile(a, gram, b, n1, n2)
        tile = self._table.evaluate_tile(a, gram, b)[:n1, :n2]
        is_uncovered = get_namespace(tile).isnan(tile)
        if (uncovered_count := int(is_uncovered.sum())) > _MAX_UNCOVERED_FRACTION * n1 * n2:
            return self._evaluate_tile(a, gram, b, n1, n2)
        if not uncovered_count:
            return tile
        i, j = np.nonzero(np.asarray(is_uncovered))
        if isinstance(tile, np.ndarray):
            tile = tile.copy()
            tile[i, j] = self._evaluate_pairs(a[i], np.asarray(gram)[i, j], b[j])
            return tile
        # Repeating pairs up to a few lengths avoids a compilation for each count.
        size = _choose_padded_size(uncovered_count, TILE_SIDE, tile.size)
        pairs = np.resize(i, size), np.resize(j, size)
        values = self._evaluate_pairs(a[i], np.asarray(gram[pairs])[:uncovered_count], b[j])
        return tile.at[pairs].set(np.resize(values, size))

    def compute_diagonal(self, x: Float[Resident, "n d"]) -> Float[np.ndarray, " n"]:
        squares = compute_mean_products(x, x)
        if self._table is None:
            return self._evaluate_pairs(squares, squares, squares)
        values = map_batches(self._table.evaluate_pairs, TILE_SIDE, squares, squares, squares)
        if (is_uncovered := np.isnan(values)).any():
            values[is_uncovered] = self._evaluate_pairs(*[squares[is_uncovered]] * 3)
        return values

    @property
    def _high_cost_block_side(self) -> int:
        exponent = int(math.log(_COST_PER_CALL / max(self.network.info.traits.cost, 1), 4))
        return min(
            2 ** min(max(exponent, 2), 6) * devices.select_size(1, _DEVICE_BLOCK_FACTOR), TILE_SIDE
        )

    def _evaluate_tile(
        self, a: np.ndarray, gram: Resident, b: np.ndarray, n1: int, n2: int
    ) -> Resident:
        if not self.network.info.is_costly:
            height = interpolation.choose_strip_height(len(a))
            arguments = np.concatenate([a, b]), gram, np.int32(-(-n1 // height)), height, self._ntk
            tile = _evaluate_strips(*self.network.device_leaves, *arguments)
            return devices.as_resident(tile)[:n1, :n2]
        c, side = devices.as_resident(gram), self._high_cost_block_side
        if max(n1, n2) <= _SMALL_BLOCK_SIDE:
            side = min(side, _SMALL_BLOCK_SIDE)
        rows, columns = (split_range(n + -n % side, side) for n in (n1, n2))

        def evaluate_block(i: slice, j: slice) -> Resident:
            moments = a[i, None], devices.shard_rows(c[i, j]), b[None, j]
            return devices.as_resident(_propagate_compiled(self.network.net, *moments, self._ntk))

        parts = [[evaluate_block(i, j) for j in columns] for i in rows]
        return get_namespace(parts[0][0]).block(parts)[:n1, :n2]

    def evaluate_grid(self, *moments: np.ndarray) -> np.ndarray:
        """Return the kernel from x·x/d, x·x′/d and x′·x′/d, which broadcast."""
        arrays = (moment.astype(self.network.dtype, copy=False) for moment in moments)
        return np.asarray(_propagate_compiled(self.network.net, *arrays, self._ntk))

    def _evaluate_pairs(self, *moments: np.ndarray) -> np.ndarray:
        """Return the kernel from three vectors of moments, of any length."""
        size = max(self._high_cost_block_side // 2, 4) if self.network.info.is_costly else TILE_SIDE
        size *= devices.select_size(1, _DEVICE_BLOCK_FACTOR)
        arrays = (moment.astype(self.network.dtype, copy=False) for moment in moments)
        return map_batches(self.evaluate_grid, size, *arrays)


def _compute_padded_gram(left: FlatBlock, right: FlatBlock) -> Float[Resident, "rows columns"]:
    n1, n2, feature_count = len(left.x), len(right.x), left.x.shape[1]
    is_small = n1 * n2 * feature_count <= _MAX_HOST_MULTIPLICATIONS or max(n1, n2) < TILE_SIDE
    if devices.get_accelerators() or not is_small:
        return _compute_gram(left.device_inputs, right.device_inputs)
    with np.errstate(over="ignore", invalid="ignore"):
        return pad_to_shape(
            left.x @ right.x.T / feature_count, len(left.squares), len(right.squares)
        )


@task_jit()
def _compute_gram(x1: Float[Array, "n1 d"], x2: Float[Array, "n2 d"]) -> Float[Array, "n1 n2"]:
    return x1 @ x2.T / x1.shape[1]


def _propagate_moments(net: Sequential, a: Array, c: Array, b: Array, ntk: bool) -> Array:
    return get_kernel(net.propagate(Covariance.from_moments(a, c, b, ntk=ntk)))


_propagate_compiled = task_jit(4)(_propagate_moments)


@task_jit(0, 5, 6, donate_argnums=(3,))
def _evaluate_strips(
    structure: PyTreeDef,
    leaves: list[Array],
    squares: Float[Array, " both"],
    gram: Float[Array, "rows columns"],
    strip_count: Array,
    strip_height: int,
    ntk: bool,
) -> Float[Array, "rows columns"]:
    """Overwrite `gram` with the kernel. A new buffer would cost as much as several layers.

    `squares` holds x·x/d of the rows and then of the columns. Strips of only padding are skipped.
    """
    net = jax.tree.unflatten(structure, leaves)
    a, b = squares[: len(gram)].reshape(-1, strip_height, 1), squares[None, len(gram) :]

    def evaluate_strip(index: Array, tile: Array) -> Array:
        return tile.at[index].set(_propagate_moments(net, a[index], tile[index], b, ntk))

    strips = gram.reshape(len(a), strip_height, -1)
    return jax.lax.fori_loop(0, strip_count, evaluate_strip, strips).reshape(gram.shape)
