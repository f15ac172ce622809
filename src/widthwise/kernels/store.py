"""Reading a stored kernel, and verifying that it belongs to a network and its inputs."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import DTypeLike

from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import split_range
from widthwise.core.resources import require_memory
from widthwise.kernels.matrix import BlockFunction, Kernel
from widthwise.kernels.store_format import INPUT_ARRAYS, StoreHeader, StoreTile, ZarrStore
from widthwise.layers import serialization
from widthwise.layers.batches import convert_batch, join_channels, list_structure, split_channels
from widthwise.layers.dense import Dense
from widthwise.layers.inputs import Batch, Inputs, align_batches, as_inputs, concatenate_batches
from widthwise.layers.network import Sequential, require_compatible
from widthwise.layers.serialization import Description, describe, from_description, remove_layout

#: Incremented whenever a fix changes some network's kernel. A store records it in its notes.
KERNEL_REVISION = 2
_PROBE_ROW_COUNT = 8
_SKETCH_SIZE = 4
# The side of a block of which only the diagonal is used.
_DIAGONAL_BLOCK_SIDE = 32
# Scaling or whitening the same data differs by up to this much between machines.
_INPUT_TOLERANCE = 1e-11


class StoredKernel:
    """A finished store, from `ww.open_kernel`. `np.asarray` of it is the training block.

    Attributes:
        path: The store's directory.
        kind: "nngp" or "ntk".
        dtype: The precision of the values.
        shape: The shape of the training block, (n, n).
        test_size: The number of test points, which may be 0.

    Examples:
        >>> stored = ww.store_kernel(ww.mlp(), np.eye(2), path="kernel.zarr")
        >>> np.asarray(stored).shape
        (2, 2)
    """

    def __init__(self, store: ZarrStore) -> None:
        self.store, header = store, store.header
        self.path, self.kind, self.dtype = store.path, header.kind, np.dtype(header.dtype)
        self.shape, self.test_size = (header.train_size,) * 2, header.test_size

    def __repr__(self) -> str:
        return (
            f"Stored {self.kind} kernel of {self.shape[0]:,} training and {self.test_size:,} test "
            f"points, {self.dtype}, at {self.path}"
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._read_array("train"), dtype)

    @property
    def net(self) -> Sequential:
        """The store's network. It raises `WidthwiseError` if that has custom code."""
        header = self.store.header
        if header.layers is None:
            raise WidthwiseError(
                f"{self.path} was created with custom code, which a store cannot hold. Pass the "
                "network too, as in ww.posterior(net, x, y, noise=noise, kernel=stored)."
            )
        net = from_description(header.layers)
        return serialization.declare_layout(net, tuple(header.input_shape))

    @cached_property
    def sketches(self) -> Float[np.ndarray, "points projections"]:
        """Random projections of the training and then the test inputs, which identify them."""
        tiles = self.store.list_tiles(*INPUT_ARRAYS)
        return np.concatenate([compute_sketch(self.store.read(tile)) for tile in tiles])

    def test_block(self) -> Float[np.ndarray, "n_test n"]:
        """Read the kernel between the test and the training points.

        Returns:
            An array of shape (n_test, n).

        Raises:
            WidthwiseError: The store has no test points, or a tile is corrupt.

        Examples:
            >>> ww.store_kernel(ww.mlp(), np.eye(2), [[1, 1]], path="k.zarr").test_block().shape
            (1, 2)
        """
        return self._read_array("test")

    def test_diagonal(self) -> Float[np.ndarray, " n_test"]:
        """Read the kernel of each test point with itself.

        Returns:
            An array of shape (n_test,).

        Raises:
            WidthwiseError: The store has no test points, or a tile is corrupt.

        Examples:
            >>> ww.store_kernel(ww.mlp(), np.eye(2), [[1, 1]], path="k.zarr").test_diagonal()
            array([2.2])
        """
        return self._read_array("test_diagonal")

    def inputs(self) -> tuple[Any, Any]:
        """Read the inputs, as the network received them.

        Returns:
            The training inputs, and the test inputs or None. They are `ww.Inputs` if they have a
            mask or an adjacency.

        Examples:
            >>> ww.store_kernel(ww.mlp(), [[1, 0]], path="k.zarr").inputs()
            (array([[1., 0.]]), None)
        """
        return self._read_inputs("x_train"), self._read_inputs("x_test") if self.test_size else None

    def _read_inputs(self, name: str) -> Any:
        return split_channels(self._read_array(name), self.store.header.structure)

    def _read_array(self, name: str) -> np.ndarray:
        if name not in self.store.point_shapes:
            raise WidthwiseError(f"{self.path} was made without test points.")
        shape = self.store.get_shape(name)
        require_memory(
            np.prod(shape, dtype=float) * self.dtype.itemsize,
            f"An array of shape {shape}",
            "ww.posterior takes the store itself, and reads it in parts.",
        )
        result = np.empty(shape, self.dtype)
        for tile in self.store.list_tiles(name):
            slices = self.store.get_slices(tile)
            result[slices] = values = self.store.read(tile)
            if name == "train":
                result[slices[::-1]] = values.T
        return result


def open_kernel(path: str | os.PathLike[str]) -> StoredKernel:
    """Open a store that `ww.store_kernel` or `widthwise kernel` wrote.

    Args:
        path: The store's directory.

    Returns:
        The stored kernel. Its tiles are read and verified when they are used.

    Raises:
        WidthwiseError: There is no store at `path`, or it is unfinished or corrupt.

    Examples:
        >>> _ = ww.store_kernel(ww.mlp(), np.eye(2), path="kernel.zarr")
        >>> ww.open_kernel("kernel.zarr").kind
        'nngp'
    """
    store = ZarrStore.open(Path(path))
    is_written = list(map(store.is_written, store.list_tiles(*store.point_shapes)))
    if not all(is_written):
        raise WidthwiseError(
            f"{path} is unfinished: it has {sum(is_written):,} of its {len(is_written):,} tiles. "
            "Run the job that created it again. It computes only the rest."
        )
    return StoredKernel(store)


class StoreBackedKernel(Kernel):
    """A network's kernel that reads the pairs that a store holds, and computes the others.

    `net` may differ from the store's in its readout, of which the kernel is an affine function.
    Points are identified by their values, so any of them can be requested in any order.
    """

    def __init__(self, net: Sequential, x: Batch, stored: StoredKernel) -> None:
        from scipy.spatial import KDTree

        super().__init__(net, x := convert_batch(x))
        self._example = _validate_store(net, x, stored)[:1]
        self._reads_same_example = net.traits.reads_same_example
        self._stored, sketches = stored, stored.sketches
        weight_var, bias_var = stored.store.header.readout
        self._scale = float(net.readout.weight_var) / weight_var
        self._offset = float(net.readout.bias_var) - self._scale * bias_var
        # Training points have their own tree, since a test point may repeat one.
        self._train_tree, self._full_tree = KDTree(sketches[: stored.shape[0]]), KDTree(sketches)
        if (is_missing := self._find_points(x, self._train_tree) < 0).any():
            raise WidthwiseError(
                f"{stored.path} was made for other inputs: row {np.argmax(is_missing)} of x is not "
                "among its training points. Use the same data, scaled in the same way."
            )

    def find_missing(self, x: Batch) -> Bool[np.ndarray, " n"]:
        """Return which rows of `x` are not in the store."""
        return self._find_points(x, self._full_tree) < 0

    def compute_diagonal(self, x: Batch) -> Float[np.ndarray, " n"]:
        x = convert_batch(x)
        indices = self._find_points(x, self._full_tree) - self._stored.shape[0]
        result, is_stored = np.empty(len(x), self.dtype), indices >= 0
        if is_stored.any():
            result[is_stored] = self._rescale(self._stored.test_diagonal()[indices[is_stored]])
        if not is_stored.all():
            result[~is_stored] = super().compute_diagonal(x[~is_stored])
        return result

    def _reads_on_device(self, size: int) -> bool:
        return False

    def _create_block_function(self, x1: Any, x2: Any) -> BlockFunction:
        if (self._find_points(x2, self._train_tree) < 0).any():
            return super()._create_block_function(x1, x2)
        missing = x1[self.find_missing(x1)]
        compute = super()._create_block_function(missing, x2) if len(missing) else None

        def read_block(left: Batch, right: Batch, is_resident: bool) -> np.ndarray:
            columns = self._find_points(right, self._train_tree)
            rows = columns if left is right else self._find_points(left, self._full_tree)
            values = self._rescale(_read_entries(self._stored.store, rows[rows >= 0], columns))
            if compute is not None and len(values) < len(left):
                stored, values = values, np.empty((len(left), len(right)), self.dtype)
                values[rows >= 0], values[rows < 0] = stored, compute(left[rows < 0], right, False)
            if self._reads_same_example:
                is_repeat = rows[:, None] == columns
                if left is right:
                    np.fill_diagonal(is_repeat, False)
                self._separate_examples(values, left, is_repeat)
            return values

        return read_block

    def _separate_examples(self, values: np.ndarray, x: Batch, is_repeat: np.ndarray) -> None:
        """Recompute the entries at `is_repeat`, which pair two examples with equal inputs.

        Those were read from the store's diagonal, which pairs an example with itself.
        """
        repeated = np.flatnonzero(is_repeat.any(axis=1))
        for part in split_range(len(repeated), _DIAGONAL_BLOCK_SIDE):
            rows = repeated[part]
            pair = x[rows], x[rows]
            distinct = np.asarray(super()._create_block_function(*pair)(*pair, False)).diagonal()
            values[rows] = np.where(is_repeat[rows], distinct[:, None], values[rows])

    def _find_points(self, x: Batch, tree: Any) -> Int[np.ndarray, " n"]:
        """Return each row's index in the store, with test points after training points, or -1."""
        rows, is_comparable = _join_like_example(x, self._example)
        sketch, stored = compute_sketch(rows), self._stored.sketches
        nearest = tree.query(sketch)[1].clip(max=len(stored) - 1)
        return np.where(
            is_comparable & compare_sketches(rows, sketch, stored[nearest]), nearest, -1
        )

    def _rescale(self, values: np.ndarray) -> np.ndarray:
        if (self._scale, self._offset) != (1, 0):
            values *= self._scale
            values += self._offset
        return values


def _join_like_example(x: Batch, example: Batch) -> tuple[np.ndarray, np.ndarray | bool]:
    """Return `join_channels` of `x` padded like `example`, and which rows that leaves unchanged."""
    if (x.shape[1:], list_structure(x)) == (example.shape[1:], list_structure(example)):
        return join_channels(x), True
    padded = align_batches(x, example)[0]
    positions = tuple(map(slice, example.shape[1:-1]))
    mask, edges = padded.mask[:, *positions], padded.adjacency
    counts = [each.reshape(len(x), -1).sum(axis=1) for each in (padded.mask, mask)]
    is_unchanged = counts[0] == counts[1]
    if as_inputs(example).mask is None:
        is_unchanged, mask = is_unchanged & (counts[1] == mask[0].size), None
    edges = None if edges is None else edges[:, *positions, *positions]
    return join_channels(Inputs(padded.x[:, *positions], mask, edges)), is_unchanged


def _read_entries(
    store: ZarrStore, rows: Int[np.ndarray, " n1"], columns: Int[np.ndarray, " n2"]
) -> Float[np.ndarray, "n1 n2"]:
    """Return the kernel between points by their indices. Only `rows` may have test points."""
    result = np.empty((len(rows), len(columns)), store.header.dtype)
    column_groups = list(_group_by_tile(store.header, columns))
    for name, i, output_rows, tile_rows in _group_by_tile(store.header, rows):
        for _, j, output_columns, tile_columns in column_groups:
            if name == "train" and i < j:
                values = store.read(StoreTile(name, (j, i))).T
            else:
                values = store.read(StoreTile(name, (i, j)))
            selected = values[_index_block(tile_rows, tile_columns)]
            result[_index_block(output_rows, output_columns)] = selected
    return result


def _group_by_tile(
    header: StoreHeader, points: np.ndarray
) -> Iterator[tuple[str, int, np.ndarray, np.ndarray]]:
    """Yield each tile's array and index, and its points' indices in `points` and in the tile."""
    n = header.train_size
    for name, is_in_array, start in (("train", points < n, 0), ("test", points >= n, n)):
        tile_indices, offsets = np.divmod(points - start, header.chunk)
        for index in np.unique(tile_indices[is_in_array]).tolist():
            selected = np.flatnonzero(is_in_array & (tile_indices == index))
            yield name, index, selected, offsets[selected]


def _index_block(rows: np.ndarray, columns: np.ndarray) -> tuple[Any, ...]:
    """Return `np.ix_(rows, columns)`, or equivalent slices, which copy many times faster."""
    if (np.diff(rows) == 1).all() and (np.diff(columns) == 1).all():
        return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
    return np.ix_(rows, columns)


def compute_sketch(x: Float[np.ndarray, "n ..."]) -> Float[np.ndarray, "n projections"]:
    """Return a few fixed random projections of each row."""
    rows = x.reshape(len(x), -1)
    directions = np.random.default_rng(0).standard_normal((_SKETCH_SIZE, rows.shape[1]))
    return np.einsum("nd,kd->nk", rows, directions)


def compare_sketches(
    x: np.ndarray, sketch: np.ndarray, other: np.ndarray
) -> Bool[np.ndarray, " n"]:
    """Return in which rows `sketch`, the sketch of `x`, equals `other` up to rounding."""
    rows = x.reshape(len(x), -1)
    norms = np.sqrt(np.einsum("nd,nd->n", rows, rows, dtype=np.float64))
    return np.abs(sketch - other).max(axis=1) <= _INPUT_TOLERANCE * norms


class NetworkIdentity(NamedTuple):
    """The first fields of `StoreHeader`. Code cannot be stored, so its kernel identifies it."""

    layers: Description | None
    probe: list[list[float]] | None
    readout: list[float]

    def matches_header(self, header: StoreHeader) -> bool:
        """Return whether the store was made for this network."""
        if self.probe is None or header.probe is None:
            return remove_layout(self.layers) == remove_layout(header.layers)
        actual, stored = np.array(self.probe), np.array(header.probe)
        tolerance = max(1e-10, 100 * float(np.finfo(header.dtype).eps)) * np.abs(stored).max()
        return actual.shape == stored.shape and bool(np.abs(actual - stored).max() <= tolerance)


def identify_network(net: Sequential, x: Batch) -> NetworkIdentity:
    """Return the identity of `net` for a store whose training inputs start with `x`."""
    readout = [float(net.readout.weight_var), float(net.readout.bias_var)]
    with suppress(WidthwiseError):
        text = json.dumps(describe(net), default=lambda value: np.asarray(value).tolist())
        return NetworkIdentity(json.loads(text), None, readout)
    rows = x[:_PROBE_ROW_COUNT]
    return NetworkIdentity(None, Kernel(net, rows)(rows, rows).tolist(), readout)


def require_current_kernel(net: Sequential, store: ZarrStore) -> None:
    """Raise if the store's values are from a kernel rule that has since been corrected."""
    corner, inputs = StoreTile("train", (0, 0)), StoreTile("x_train", (0,))
    is_current = store.header.notes.get("kernel_revision") == KERNEL_REVISION
    if is_current or not (store.is_intact(corner) and store.is_intact(inputs)):
        return
    rows = store.read_inputs(inputs)[:_PROBE_ROW_COUNT]
    stored = store.read(corner)[: len(rows), : len(rows)]
    error = np.abs(Kernel(net, rows, store.header.kind)(rows, rows) - stored).max()
    if error > max(1e-5, 1e4 * float(np.finfo(rows.dtype).eps)) * np.abs(stored).max():
        raise WidthwiseError(
            f"{store.path} holds a kernel that an earlier release computed wrongly for this "
            "network. It was not changed. Compute the kernel again, at another path."
        )


def _validate_store(net: Sequential, x: Batch, stored: object) -> Any:
    """Return the store's first inputs, or raise if it is not for `net` and inputs like `x`."""
    if not isinstance(stored, StoredKernel):
        raise WidthwiseError(f"kernel must come from ww.open_kernel; got {type(stored).__name__}.")
    store, header = stored.store, stored.store.header
    first_tiles = islice(store.list_tiles("x_train"), -(-_PROBE_ROW_COUNT // header.chunk))
    first_rows = concatenate_batches([store.read_inputs(tile) for tile in first_tiles])
    actual, shape = (header.kind, header.dtype, tuple(header.input_shape)), x.shape[1:]
    with suppress(WidthwiseError):
        require_compatible(net, "x", x, first_rows)
        shape = actual[-1]
    if actual != (expected := ("nngp", x.dtype.name, shape)):
        text = "the {} kernel in {} of inputs of shape {}"
        raise WidthwiseError(
            f"{store.path} holds {text.format(*actual)}, not {text.format(*expected)}."
        )
    weight_var, bias_var = header.readout
    if not weight_var:
        raise WidthwiseError(f"{store.path} has a readout variance of 0, so it cannot predict.")
    stored_net = Sequential(*net.layers[:-1], Dense(weight_var=weight_var, bias_var=bias_var))
    if not identify_network(stored_net, first_rows).matches_header(header):
        raise WidthwiseError(
            f"{store.path} was made for another network. Only the readout's variances may differ."
        )
    require_current_kernel(stored_net, store)
    return first_rows
