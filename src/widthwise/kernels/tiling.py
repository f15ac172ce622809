"""The loop over the tiles of a matrix, on threads or on a cluster, into any destination.

A tile is a block that one call computes. A chunk is a large tile, itself computed tile by tile,
which is one task on a cluster or one file in a store.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from widthwise.core import devices
from widthwise.core.devices import Resident, get_namespace
from widthwise.core.distributed import DistributedMap
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import map_tasks, split_range
from widthwise.core.precision import use_precision
from widthwise.core.progress import track_progress, track_subtask

MAX_CHUNK_SIDE = 2048
_MIN_CHUNK_SIDE = 32
# Covariance entries in a chunk: enough to outweigh a task's overhead, and at most minutes of work.
_MIN_CHUNK_ENTRIES, _MAX_CHUNK_ENTRIES = 2**26, 2**36
# Chunks along a side, within those bounds, so that the workers finish at about the same time.
_CHUNKS_PER_SIDE = 6


class Tile(NamedTuple):
    """A block of a matrix, with its row and column index in the grid."""

    row_index: int
    column_index: int
    rows: slice
    columns: slice
    #: Whether it lies on the diagonal of a symmetric matrix.
    is_diagonal: bool


@dataclass(frozen=True)
class TileGrid:
    """The tiles of a matrix of this `shape`: only the lower triangle if it is symmetric."""

    shape: tuple[int, int]
    tile_shape: tuple[int, int]
    is_symmetric: bool = False

    def __len__(self) -> int:
        rows, columns = (-(-n // side) for n, side in zip(self.shape, self.tile_shape, strict=True))
        return rows * (rows + 1) // 2 if self.is_symmetric else rows * columns

    def __iter__(self) -> Iterator[Tile]:
        all_rows, all_columns = map(split_range, self.shape, self.tile_shape)
        for i, rows in enumerate(all_rows):
            for j, columns in enumerate(all_columns[: i + 1] if self.is_symmetric else all_columns):
                yield Tile(i, j, rows, columns, self.is_symmetric and i == j)


def run_tiles(
    tiles: TileGrid | Sequence[Any],
    compute: Callable[[Any], Any] | DistributedMap,
    write: Callable[[Any, Any], None],
    dtype: np.dtype,
    *,
    load: Callable[[Any], Any] = lambda tile: tile,
    is_nested: bool = False,
    sizes: Sequence[float] | None = None,
) -> None:
    """Call `write(tile, compute(load(tile)))` for every tile, in any order, and show progress.

    Args:
        tiles: The tiles.
        compute: Returns a tile's values. A `DistributedMap` runs on the active cluster.
        write: The destination. It must be safe to call from several threads for distinct tiles.
        dtype: JAX's precision inside `compute`.
        load: Returns the argument of `compute`, in this process. Default: the tile itself.
        is_nested: Whether `compute` uses all cores itself, so that tiles run one at a time.
        sizes: The relative work of each tile. Default: equal.
    """
    done, total = 0.0, len(tiles) if sizes is None else sum(sizes)
    weighted = zip(tiles, repeat(1.0) if sizes is None else sizes, strict=False)
    if isinstance(compute, DistributedMap):
        with track_progress("Kernel") as report:
            tasks = (((tile, size), load(tile)) for tile, size in weighted)
            for (tile, size), values in compute.map_as_completed(tasks):
                write(tile, values)
                report((done := done + size) / total)
        return

    def run(task: tuple[Any, float]) -> float:
        write(task[0], compute(load(task[0])))
        return task[1]

    if len(tiles) == 1:
        with use_precision(dtype):
            run(next(weighted))
        return
    with track_progress("Kernel") as report:
        if is_nested:
            for task in weighted:
                with (
                    track_subtask(report, done / total, (done + task[1]) / total),
                    use_precision(dtype),
                ):
                    done += run(task)
        else:
            for size in map_tasks(run, weighted, dtype):
                report((done := done + size) / total)


def assemble_matrix(
    grid: TileGrid,
    compute: Callable[[Any], Resident] | DistributedMap,
    dtype: np.dtype,
    leading_shape: tuple[int, ...] = (),
    *,
    is_resident: bool = False,
    **options: Any,
) -> Float[Resident, "*leading n1 n2"]:
    """Run the tiles into a new array, exactly symmetric if `grid` is. See `run_tiles`.

    With `is_resident`, the array stays on the accelerators. Otherwise it is NumPy's, and each tile
    is copied to it as it finishes.
    """
    is_on_device = is_resident and bool(devices.get_accelerators())
    matrix = np.empty((0,) if is_on_device else leading_shape + grid.shape, dtype)
    parts: dict[int, dict[int, Resident]] = defaultdict(dict)

    def store(rows: slice, columns: slice, values: Resident) -> None:
        if is_on_device:
            parts[rows.start][columns.start] = values
        else:
            matrix[..., rows, columns] = values

    def write(tile: Tile, values: Resident) -> None:
        if tile.is_diagonal:
            values = get_namespace(values).where(_get_lower_triangle(len(values)), values, values.T)
        elif grid.is_symmetric:
            store(tile.columns, tile.rows, values.T)
        store(tile.rows, tile.columns, values)

    run_tiles(grid, compute, write, dtype, **options)
    if not is_on_device:
        return matrix
    with use_precision(dtype):
        return jnp.block([[parts[i][j] for j in sorted(parts[i])] for i in sorted(parts)])


@lru_cache(maxsize=4)
def _get_lower_triangle(size: int) -> Bool[np.ndarray, "size size"]:
    return np.tri(size, dtype=bool)


def choose_chunk_side(entries_per_pair: int, point_count: int) -> int:
    """Return a power of two that depends on the problem alone, not on the machine."""
    low, high = (math.sqrt(n / entries_per_pair) for n in (_MIN_CHUNK_ENTRIES, _MAX_CHUNK_ENTRIES))
    side = max(point_count / _CHUNKS_PER_SIDE, min(low, MAX_CHUNK_SIDE / 2))
    return 2 ** int(math.log2(max(min(side, high, MAX_CHUNK_SIDE), _MIN_CHUNK_SIDE)))


class NotFiniteError(WidthwiseError):
    """A kernel has an infinite or undefined entry."""


def require_finite[Values: Resident](values: Values) -> Values:
    """Return `values`, or raise `NotFiniteError`."""
    if not get_namespace(values).isfinite(values).all():
        raise NotFiniteError(
            f"The kernel overflows {values.dtype}: it grows too large, or its ODE blows up. Scale "
            "the inputs down, or lower the variances, the depth or the time"
            + (", or use float64." if values.dtype == np.float32 else ".")
        )
    return values
