"""Writing an empirical NTK to a store."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from jaxtyping import Float, PyTree
from numpy.typing import DTypeLike

from widthwise.core.parallel import split_range
from widthwise.core.precision import use_precision, validate_dtype
from widthwise.kernels.store import NetworkIdentity, StoredKernel, open_kernel
from widthwise.kernels.store_format import StoreTile, ZarrStore
from widthwise.kernels.store_writer import StoreWriter
from widthwise.kernels.tiling import MAX_CHUNK_SIDE
from widthwise.training import models
from widthwise.training.empirical_ntk import compute_tiled_ntk
from widthwise.training.models import Apply, RowArrays

# The kernel of this many rows identifies the model and its parameters.
_IDENTITY_ROW_COUNT = 8
_DIAGONAL_BLOCK_SIZE = 128


def store_empirical_ntk(
    apply: Apply,
    params: PyTree,
    x: PyTree,
    x_test: PyTree | None = None,
    *,
    path: str | os.PathLike[str],
    dtype: DTypeLike = np.float64,
    chunk: int = MAX_CHUNK_SIDE,
) -> StoredKernel:
    """Write a model's empirical NTK, the mean over its outputs, to a Zarr store.

    The kernel need not fit in memory. A rerun computes only the missing and corrupt tiles. The
    store holds the inputs, with several arrays flattened and joined, but not the model.

    Args:
        apply: The model, as in `compute_empirical_ntk`. Its rows must not depend on their batch.
        params: Its parameters.
        x: The training inputs: an array with n rows, or a pytree of such arrays.
        x_test: Test inputs like `x`, with n_test rows. Default: none.
        path: The store's directory. Its parent must exist.
        dtype: The precision, float64 or float32. Default: float64.
        chunk: The side of a tile in points, at most 8,192. An existing store keeps its own.
            Default: 2,048.

    Returns:
        The finished store, as from `ww.store_kernel`.

    Raises:
        WidthwiseError: `path` holds anything but this kernel, the disk is too small, the `cluster`
            extra is not installed, or as in `compute_empirical_ntk`.

    Examples:
        >>> x = np.array([[1.0, 0.0], [1.0, 2.0]])
        >>> np.asarray(ww.store_empirical_ntk(lambda w, x: x @ w, np.ones(2), x, path="ntk.zarr"))
        array([[1., 1.],
               [1., 5.]])
    """
    dtype = validate_dtype(dtype)
    train, test = models.validate_row_pair(apply, x, x_test, "x_test", dtype)
    source = _TileSource(apply, params, train, test[: 0 if x_test is None else None], dtype)
    _EmpiricalStoreWriter(Path(path), source, chunk).run()
    return open_kernel(path)


@dataclass(frozen=True, eq=False)
class _TileSource:
    """All that a worker needs to compute a tile."""

    apply: Apply
    params: PyTree
    train: RowArrays
    test: RowArrays
    dtype: np.dtype

    def compute_block(self, left: RowArrays, right: RowArrays) -> Float[np.ndarray, "n1 n2"]:
        with use_precision(self.dtype):
            model = models.bind_model(self.apply, self.params, self.train, self.dtype)
            return compute_tiled_ntk(model, left, right)

    def write_tile(self, store: ZarrStore, tile: StoreTile) -> None:
        slices = store.get_slices(tile)
        left = (self.train if tile.array == "train" else self.test)[slices[0]]
        if tile.array == "test_diagonal":
            blocks = (left[rows] for rows in split_range(len(left), _DIAGONAL_BLOCK_SIZE))
            values = np.concatenate([self.compute_block(b, b).diagonal() for b in blocks])
        else:
            is_diagonal = tile.array == "train" and slices[0] == slices[1]
            values = self.compute_block(left, left if is_diagonal else self.train[slices[1]])
        store.write(tile, values)


class _EmpiricalStoreWriter(StoreWriter):
    def __init__(self, path: Path, source: _TileSource, chunk: int) -> None:
        self._source, rows = source, source.train[:_IDENTITY_ROW_COUNT]
        identity = NetworkIdentity(None, source.compute_block(rows, rows).tolist(), [1.0, 0.0])
        train, test = (_join_arrays(rows, source.dtype) for rows in (source.train, source.test))
        super().__init__(path, train, test, identity, "ntk", chunk)

    def _create_tile_task(self) -> Callable[[StoreTile], None]:
        return partial(self._source.write_tile, self.store)


def _join_arrays(rows: RowArrays, dtype: np.dtype) -> np.ndarray:
    """Return one array with the values of each row. Masked padding that is not finite becomes 0."""
    if len(rows.leaves) == 1:
        return rows.leaves[0].astype(dtype, copy=False)
    columns = [leaf.reshape(len(rows), math.prod(leaf.shape[1:])) for leaf in rows.leaves]
    return np.nan_to_num(np.hstack(columns, dtype=dtype), copy=False, posinf=0, neginf=0)
