"""Writing a kernel to a store, resumably, in this process or on a cluster."""

import abc
import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core import validation
from widthwise.core.cluster import get_active_cluster, import_cluster_dependency
from widthwise.core.distributed import DistributedMap
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import map_tasks
from widthwise.core.precision import validate_dtype
from widthwise.core.progress import track_progress
from widthwise.core.resources import clip_to_available_memory, require_disk_space
from widthwise.kernels import store, store_format
from widthwise.kernels.matrix import Kernel, KernelPlan, PreparedInputs
from widthwise.kernels.store import StoredKernel, compare_sketches, compute_sketch, open_kernel
from widthwise.kernels.store_format import INPUT_ARRAYS, StoreHeader, StoreTile, ZarrStore
from widthwise.kernels.tiling import choose_chunk_side, run_tiles
from widthwise.layers.batches import join_channels, list_structure
from widthwise.layers.inputs import Batch, Inputs
from widthwise.layers.network import Sequential, validate_input_pair, validate_network
from widthwise.layers.static_analysis import count_pair_entries

_MAX_TILE_SIDE = 8192
# Inputs stay prepared between tiles, up to this size. Prepared, they take several times as much.
_CACHED_INPUT_BYTES = 2**26
_PREPARED_SIZE_FACTOR = 16


def store_kernel(
    net: Sequential,
    x: ArrayLike | Inputs,
    x_test: ArrayLike | Inputs | None = None,
    *,
    path: str | os.PathLike[str],
    kind: str = "nngp",
    dtype: DTypeLike = np.float64,
    chunk: int | None = None,
) -> StoredKernel:
    """Write a kernel to a Zarr store, with all that prediction at `x_test` needs.

    The kernel need not fit in memory. A rerun computes only the missing and corrupt tiles.

    Args:
        net: The network.
        x: Training inputs of shape (n, *features), or `ww.Inputs`.
        x_test: Test inputs of shape (n_test, *features). Default: none.
        path: The store's directory. Its parent must exist.
        kind: "nngp" or "ntk". Default: "nngp".
        dtype: float64 or float32. Default: float64.
        chunk: The side of a tile in points, at most 8,192. An existing store keeps its own.
            Default: from the problem's size.

    Returns:
        The finished store.

    Raises:
        WidthwiseError: `path` holds anything but this kernel, the disk is too small, or the
            `cluster` extra is not installed.

    Examples:
        >>> ww.store_kernel(ww.mlp(), np.eye(2), path="kernel.zarr").shape
        (2, 2)
    """
    StoreJob(Path(path), net, x, x_test, kind, dtype, chunk).run()
    return open_kernel(path)


class StoreWriter(abc.ABC):
    """Writes the missing tiles of a store, which a subclass computes. Only `run` writes.

    Args:
        path: The store's directory.
        train: The validated training inputs, whose dtype is the kernel's.
        test: The validated test inputs, aligned with `train`. It may have no rows.
        identity: What identifies the network.
        kind: The kernel's name.
        chunk: The side of a new store's tiles.
        notes: JSON values to record in a new store.
    """

    def __init__(
        self,
        path: Path,
        train: Batch,
        test: Batch,
        identity: store.NetworkIdentity,
        kind: str,
        chunk: int,
        notes: dict[str, Any] | None = None,
    ) -> None:
        import_cluster_dependency("zarr")
        self._inputs, dtype = {"x_train": train, "x_test": test}, train.dtype
        if structure := list_structure(train):
            notes = (notes or {}) | {"structure": structure}
        expected = StoreHeader(
            *identity,
            kind=kind,
            dtype=dtype.name,
            input_shape=list(train.shape[1:]),
            train_size=len(train),
            test_size=len(test),
            fingerprint=_compute_fingerprint(train, test),
            chunk=validation.validate_integer("chunk", chunk, 1, _MAX_TILE_SIDE),
            notes=(notes or {}) | {"kernel_revision": store.KERNEL_REVISION},
        )
        if not path.resolve().parent.is_dir():
            raise WidthwiseError(f"Cannot write {path}: {path.parent} is not a directory.")
        self._is_new = not path.exists() or (path.is_dir() and not any(path.iterdir()))
        self.store = ZarrStore(path, expected) if self._is_new else ZarrStore.open(path)
        mismatch = self._describe_mismatch(expected)
        if mismatch or not identity.matches_header(self.store.header):
            raise WidthwiseError(
                f"{path} was made for {mismatch or 'another network'}, and was not changed. Use "
                "another path, or the network and data that created it."
            )

    @cached_property
    def missing_tiles(self) -> list[StoreTile]:
        """The tiles that are absent or corrupt. Finding them reads the whole store."""
        tiles = list(self.store.list_tiles(*self.store.point_shapes))
        if self._is_new:
            return tiles
        missing = []
        with track_progress("Checking") as report:
            for index, is_intact in enumerate(map_tasks(self.store.is_intact, tiles)):
                if not is_intact:
                    missing.append(tiles[index])
                report(index / len(tiles))
        return missing

    def count_pairs(self, tile: StoreTile) -> float:
        """Return the number of pairs of inputs whose kernel the tile needs."""
        size = math.prod(axis.stop - axis.start for axis in self.store.get_slices(tile))
        is_diagonal = tile.array == "train" and tile.indices[0] == tile.indices[1]
        return 0 if tile.array in INPUT_ARRAYS else size / (1 + is_diagonal)

    def require_disk_space(self) -> None:
        """Raise unless the disk can hold the missing tiles."""
        path, header = self.store.path, self.store.header
        absent = [tile for tile in self.missing_tiles if not self.store.is_written(tile)]
        require_disk_space(
            sum(self.store.get_tile_bytes(tile.array) for tile in absent),
            path.resolve().parent if self._is_new else path,
            f"The kernel of {header.train_size:,} training and {header.test_size:,} test points",
            "Write it to a larger disk, or use fewer points.",
        )

    def run(self) -> None:
        """Create the store if it is new, and write the missing tiles."""
        self.require_disk_space()
        if self._is_new:
            self.store.create()
        for tile in self.missing_tiles:
            if tile.array in INPUT_ARRAYS:
                self.store.write(tile, self._get_inputs(tile))
        if tiles := [tile for tile in self.missing_tiles if tile.array not in INPUT_ARRAYS]:
            task, dtype = self._create_tile_task(), np.dtype(self.store.header.dtype)
            compute = task if get_active_cluster() is None else DistributedMap(task, dtype=dtype)
            sizes = list(map(self.count_pairs, tiles))
            run_tiles(tiles, compute, lambda *_: None, dtype, is_nested=True, sizes=sizes)
        self.store.remove_partial_files()

    @abc.abstractmethod
    def _create_tile_task(self) -> Callable[[StoreTile], None]:
        """Return a function that computes and writes a tile. A cluster needs it picklable."""

    def _get_inputs(self, tile: StoreTile) -> np.ndarray:
        return join_channels(self._inputs[tile.array][self.store.get_slices(tile)])

    def _describe_mismatch(self, expected: StoreHeader) -> str | None:
        actual = self.store.header
        for field in ("kind", "dtype", "train_size", "test_size", "input_shape", "structure"):
            if getattr(actual, field) != getattr(expected, field):
                name = field.replace("_", " ")
                return f"the {name} {getattr(actual, field)}, not {getattr(expected, field)}"
        is_same = actual.fingerprint == expected.fingerprint or self._has_close_inputs()
        return None if is_same else "other inputs"

    def _has_close_inputs(self) -> bool:
        """Return whether the stored inputs equal the given ones up to rounding."""
        try:
            for tile in self.store.list_tiles(*INPUT_ARRAYS):
                x, stored = self._get_inputs(tile), self.store.read(tile)
                if not compare_sketches(x, compute_sketch(x), compute_sketch(stored)).all():
                    return False
        except store_format.CorruptStoreError:
            return False
        return True


class StoreJob(StoreWriter):
    """The work of `store_kernel`, with its arguments and JSON `notes`."""

    def __init__(
        self,
        path: Path,
        net: Sequential,
        x: ArrayLike | Inputs,
        x_test: ArrayLike | Inputs | None = None,
        kind: str = "nngp",
        dtype: DTypeLike = np.float64,
        chunk: int | None = None,
        notes: dict[str, Any] | None = None,
    ) -> None:
        net, dtype = validate_network(net), validate_dtype(dtype)
        train, test = validate_input_pair(net, x, x if x_test is None else x_test, "x_test", dtype)
        # Test points are further examples, even if they are the same object.
        test, self._kernel = test[: 0 if x_test is None else None], Kernel(net, train, kind)
        if chunk is None:
            entry_count = count_pair_entries(net, train.shape[1:])
            chunk = choose_chunk_side(entry_count, max(len(train), len(test)))
        super().__init__(path, train, test, store.identify_network(net, train), kind, chunk, notes)
        store.require_current_kernel(net, self.store)

    def _create_tile_task(self) -> Callable[[StoreTile], None]:
        # Whichever tiles are missing, the plans are those of the first run and of a posterior.
        train, test = self._inputs.values()
        train_plan = self._kernel.create_plan(train, train)
        test_plan = self._kernel.create_plan(test, train) if len(test) else train_plan
        return _TileTask(self.store, train_plan, test_plan)


def _compute_fingerprint(*inputs: Batch) -> str:
    digest = hashlib.sha256()
    for x in map(join_channels, inputs):
        digest.update(repr(x.shape).encode())
        digest.update(np.ascontiguousarray(x, x.dtype.newbyteorder("<")).reshape(-1).data)
    return digest.hexdigest()


@dataclass
class _TileTask:
    """Reads its inputs from the store and writes its tile there, so no data pass the scheduler."""

    store: ZarrStore
    train_plan: KernelPlan
    test_plan: KernelPlan

    def __call__(self, tile: StoreTile) -> None:
        is_train = tile.array == "train"
        plan = self.train_plan if is_train else self.test_plan
        rows = StoreTile("x_train" if is_train else "x_test", tile.indices[:1])
        columns = StoreTile("x_train", tile.indices[1:])
        if tile.array == "test_diagonal":
            values = plan.compute_diagonal(self.store.read_inputs(rows))
        else:
            left = self._load_inputs(plan, rows)
            right = left if columns == rows else self._load_inputs(plan, columns)
            values = np.asarray(plan.assemble(left, right))
        self.store.write(tile, values)

    @cached_property
    def _load_inputs(self) -> Callable[[KernelPlan, StoreTile], PreparedInputs]:
        """A cached reader. Preparing inputs for every tile adds a tenth to a cheap convolution."""
        zarr_store, budget = self.store, _PREPARED_SIZE_FACTOR * _CACHED_INPUT_BYTES
        tile_bytes = _PREPARED_SIZE_FACTOR * zarr_store.get_tile_bytes("x_train")
        capacity = max(int(clip_to_available_memory(budget) / tile_bytes), 2)
        return lru_cache(capacity)(
            lambda plan, tile: plan.prepare_inputs(zarr_store.read_inputs(tile))
        )
