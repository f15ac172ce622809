"""The tiled Cholesky solver, on the accelerators, in memory or out of core, and its memory plan.

Only the tiles of the lower triangle are stored. They stay on the accelerators if they fit, each
sharded by its rows. A factor that exceeds the host's memory too is factorised in panels, each a
range of tile rows that is in memory while the preceding rows stream from disk.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from widthwise.core import devices, resources
from widthwise.core.devices import Resident, get_namespace
from widthwise.core.parallel import pad_to_shape, split_range
from widthwise.core.precision import use_precision
from widthwise.core.progress import split_progress, track_progress, track_subtask
from widthwise.core.scratch import SCRATCH_REMEDY, DiskArray, ScratchFile, get_scratch_directory
from widthwise.gp.noise import PointNoise, select_noise
from widthwise.gp.solver import (
    MAX_BLOCK_SIZE,
    BlockFunction,
    Columns,
    SingularMatrixError,
    Solutions,
    Solver,
)
from widthwise.numerics import linalg

_MIN_TILE_SIZE = 256
# The workspace for predicting, in tile rows. It must fit in memory with the factor.
_WORKSPACE_ROWS = 2
# The fraction of memory reserved for compiling the kernel and for allocator overhead.
_RESERVED_FRACTION = 0.05


class TiledCholeskySolver(Solver):
    """A Cholesky factor in square tiles. Create it with one of the `from_` methods."""

    def __init__(self, size: int, tile_size: int, dtype: np.dtype, is_on_device: bool) -> None:
        self._dtype, self._blocks = dtype, split_range(size, tile_size)
        self._is_on_device = is_on_device
        self._tiles: dict[tuple[int, int], Resident | DiskArray] = {}

    def __getstate__(self) -> dict[str, Any]:
        # JAX would unpickle float64 as float32.
        return vars(self) | {
            "_tiles": jax.device_get(self._tiles) if self._is_on_device else self._tiles
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._is_on_device = _fits_on_device(
            self._blocks[-1].stop, self._dtype, self._blocks[0].stop
        )
        if self._is_on_device:
            self._tiles = {
                index: self._transfer_array(self._load_tile(*index)) for index in self._tiles
            }

    @classmethod
    def from_kernel(
        cls, kernel: BlockFunction, size: int, noise: PointNoise, dtype: np.dtype
    ) -> Self:
        """Evaluate `kernel`, which has `size` rows, and factorise it with `noise` added."""
        plan = plan_factorization(size, dtype)
        solver = cls(size, plan.tile_size, dtype, plan.is_on_device)
        scratch = ScratchFile(plan.disk_bytes) if plan.disk_bytes else None
        lengths = [block.stop - block.start for block in solver._blocks]
        areas = {(i, j): lengths[i] * lengths[j] for i, j in _list_tiles(range(len(lengths)))}
        # All tiles are evaluated first, since BLAS's spinning threads would slow the kernel's.
        with track_progress("Kernel") as report, use_precision(dtype):
            for (i, j), interval in zip(areas, split_progress(areas.values()), strict=True):
                with track_subtask(report, *interval):
                    # The transpose is in Fortran order, which BLAS overwrites without a copy.
                    tile = kernel(solver._blocks[j], solver._blocks[i]).T
                solver._store_tile(i, j, tile, scratch)
        costs = {(i, j): area * (j + 0.5) for (i, j), area in areas.items()}
        completed, total = 0.0, sum(costs.values())
        with track_progress("Factorising") as report, solver._use_linalg_settings():
            for panel in plan.panels:
                for index in solver._factorize(panel, noise):
                    completed += costs[index]
                    report(completed / total)
        return solver

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], size: int, prefix: str) -> Self:
        """Read exported tiles one at a time, to disk and in smaller tiles if memory requires."""
        first = arrays[f"{prefix}tile_0_0"]
        saved_blocks = split_range(size, len(first))
        tile_size, disk_bytes = len(first), 0
        if not (is_on_device := _fits_on_device(size, first.dtype, tile_size)):
            tile_size, disk_bytes = _plan_restoration(size, first.dtype, tile_size)
        solver = cls(size, tile_size, first.dtype, is_on_device)
        scratch = ScratchFile(disk_bytes) if disk_bytes else None
        for i, j in _list_tiles(range(len(saved_blocks))):
            rows, columns = saved_blocks[i], saved_blocks[j]
            height, width = rows.stop - rows.start, columns.stop - columns.start
            saved = arrays[f"{prefix}tile_{i}_{j}"].reshape(height, width)
            for top, left in product(range(0, height, tile_size), range(0, width, tile_size)):
                row, column = (rows.start + top) // tile_size, (columns.start + left) // tile_size
                if column <= row:
                    tile = saved[top : top + tile_size, left : left + tile_size]
                    solver._store_tile(row, column, tile, scratch)
        return solver

    @classmethod
    def from_extension(
        cls, solver: Solver, kernel: BlockFunction, noise: PointNoise, count: int
    ) -> Self:
        """Return the factor with `count` more rows of `kernel`, whose noise is `noise`.

        It shares all complete tile rows with `solver`, which is not modified.
        """
        old_size = len(solver.factor_diagonal)
        old_rows, new_rows = slice(0, old_size), slice(old_size, old_size + count)
        left = solver.solve_triangular(kernel(new_rows, old_rows).T).T
        corner: Any = np.array(kernel(new_rows, new_rows).T, order="F")
        with resources.limit_blas_threads():
            corner = _factorize_schur_complement(corner, noise, [left], old_size)
        appended, tiles = np.hstack([left, corner]), cast(dict[str, Any], solver.export_arrays())

        tile_size = tiles["tile_0_0"].shape[0]
        if len(tiles) == 1:
            tile_size = max(tile_size, MAX_BLOCK_SIZE - MAX_BLOCK_SIZE % devices.count_shards())
        shared_count, dtype = old_size // tile_size, appended.dtype
        entry_count = _count_factor_entries(new_rows.stop, tile_size)
        size = dtype.itemsize * (
            entry_count - _count_factor_entries(shared_count * tile_size, tile_size)
        )
        extended = cls(new_rows.stop, tile_size, dtype, isinstance(tiles["tile_0_0"], jax.Array))
        required = size + dtype.itemsize * _count_workspace_entries(new_rows.stop, tile_size)
        is_in_memory = (
            extended._is_on_device or resources.clip_to_available_memory(required) >= required
        )
        scratch = None if is_in_memory else ScratchFile(size)
        for i, j in _list_tiles(range(len(extended._blocks))):
            if i < shared_count:
                extended._tiles[i, j] = tiles[f"tile_{i}_{j}"]
                continue
            rows, columns = extended._blocks[i], extended._blocks[j]
            tile = np.zeros((rows.stop - rows.start, columns.stop - columns.start), dtype, "F")
            if old_count := max(old_size - rows.start, 0):
                old = np.asarray(tiles[f"tile_{i}_{j}"])
                tile[:old_count, : old.shape[1]] = old
            tile[old_count:] = appended[
                rows.start + old_count - old_size : rows.stop - old_size, columns
            ]
            extended._store_tile(i, j, tile, scratch)
        return extended

    def export_arrays(self) -> dict[str, ArrayLike]:
        return {f"tile_{i}_{j}": tile for (i, j), tile in self._tiles.items()}

    @property
    def max_rhs_count(self) -> int:
        return max(self._blocks[0].stop if len(self._blocks) > 1 else MAX_BLOCK_SIZE, 2) // 2

    @property
    def factor_diagonal(self) -> Float[np.ndarray, " n"]:
        with use_precision(self._dtype):
            parts = [self._load_tile(i, i).diagonal() for i in range(len(self._blocks))]
        return np.concatenate(parts, dtype=np.float64)

    def solve(self, rhs: Columns) -> Solutions:
        with self._use_linalg_settings():
            parts = self._substitute_forward(rhs[rows] for rows in self._blocks)
            for i in reversed(range(len(parts))):
                for k in range(i + 1, len(parts)):
                    tile = self._load_tile(k, i)
                    parts[i] = linalg.subtract_product(parts[i], tile, parts[k], transpose_a=True)
                parts[i] = linalg.solve_triangular(self._load_tile(i, i), parts[i], transpose=True)
        return np.concatenate(parts)

    def solve_triangular(self, rhs: Columns) -> Solutions:
        with self._use_linalg_settings():
            return np.concatenate(self._substitute_forward(rhs[rows] for rows in self._blocks))

    def compute_quadratic_forms(self, rhs: Columns) -> Float[np.ndarray, " m"]:
        with self._use_linalg_settings():
            return _sum_column_squares(self._substitute_forward(rhs[rows] for rows in self._blocks))

    def compute_bilinear_forms(self, rhs: Columns) -> Float[np.ndarray, "m m"]:
        with self._use_linalg_settings():
            parts = self._substitute_forward(rhs[rows] for rows in self._blocks)
            whitened = get_namespace(parts[0]).concatenate(parts)
            return np.asarray(whitened.T @ whitened)

    def compute_inverse_diagonal(self, indices: Int[np.ndarray, " m"]) -> Float[np.ndarray, " m"]:
        order, result = np.argsort(indices), np.empty(len(indices), self._dtype)
        for batch in split_range(len(indices), self.max_rhs_count):
            # L⁻¹ eᵢ is zero above row i, so with sorted indices most of the work is skipped.
            rows = indices[order[batch]]
            units = (np.r_[block][:, None] == rows[rows < block.stop] for block in self._blocks)
            if self._is_on_device:
                # Each number of columns would be compiled.
                units = (pad_to_shape(unit, len(unit), len(rows)) for unit in list(units))
            with self._use_linalg_settings():
                result[order[batch]] = _sum_column_squares(self._substitute_forward(units))
        return result

    @contextmanager
    def _use_linalg_settings(self) -> Iterator[None]:
        with use_precision(self._dtype), resources.limit_blas_threads():
            yield

    def _transfer_array(self, array: Resident) -> Resident:
        """Return `array` where the factor is."""
        if not self._is_on_device:
            return (
                np.asarray(array) if isinstance(array, np.ndarray) else np.array(array, order="F")
            )
        with use_precision(self._dtype):
            return devices.shard_rows(array)

    def _store_tile(self, i: int, j: int, tile: Resident, scratch: ScratchFile | None) -> None:
        self._tiles[i, j] = (
            scratch.append(np.asarray(tile)) if scratch else self._transfer_array(tile)
        )

    def _load_tile(self, i: int, j: int) -> Float[Resident, "rows columns"]:
        tile = self._tiles[i, j]
        return np.asarray(tile) if isinstance(tile, DiskArray) else tile

    def _factorize(self, panel: range, noise: PointNoise) -> Iterator[tuple[int, int]]:
        """Factorise `panel` in one pass over the preceding rows, yielding each finished tile."""
        stored = {index: self._tiles[index] for index in _list_tiles(panel)}
        self._tiles |= {index: self._load_tile(*index) for index in stored}
        for j in range(panel.stop):
            if j in panel:
                self._tiles[j, j] = self._factorize_diagonal_tile(j, noise)
                yield j, j
            rows_below = range(max(j + 1, panel.start), panel.stop)
            for k in range(j + 1 if rows_below else 0):
                pivot = self._load_tile(j, k)
                for i in rows_below:
                    tile = self._load_tile(i, j)
                    if k < j:
                        left = self._load_tile(i, k)
                        tile = linalg.subtract_product(tile, left, pivot, transpose_b=True)
                        self._tiles[i, j] = tile
                    else:
                        tile = linalg.solve_triangular(pivot, tile, transpose=True, from_right=True)
                        self._tiles[i, j] = self._transfer_array(tile)
                        yield i, j
        if panel.stop < len(self._blocks):
            for index, on_disk in stored.items():
                self._tiles[index] = cast(DiskArray, on_disk).overwrite(
                    np.asarray(self._tiles[index])
                )

    def _factorize_diagonal_tile(self, i: int, noise: PointNoise) -> Float[Resident, "rows rows"]:
        rows, preceding = self._blocks[i], (self._load_tile(i, k) for k in range(i))
        arguments = select_noise(noise, rows), preceding, rows.start
        return self._transfer_array(_factorize_schur_complement(self._load_tile(i, i), *arguments))

    def _substitute_forward(self, parts: Iterable[Resident]) -> list[Resident]:
        """Return L⁻¹ B by blocks of rows, from the same blocks of B.

        On the host, a block may omit its last columns if they are zero in it and in all preceding
        blocks.
        """
        solved: list[Any] = []
        for i, given in enumerate(parts):
            part: Any
            if self._is_on_device:
                part = self._transfer_array(given.astype(self._dtype))
            else:
                part = np.array(given, self._dtype, order="F")
            for k, previous in enumerate(solved):
                if previous.shape[1] == part.shape[1] > 0:
                    part = linalg.subtract_product(part, self._load_tile(i, k), previous)
                elif previous.size:
                    leading = part[:, : previous.shape[1]]
                    leading[:] = linalg.subtract_product(leading, self._load_tile(i, k), previous)
            solved.append(
                linalg.solve_triangular(self._load_tile(i, i), part) if part.size else part
            )
        return solved


def _factorize_schur_complement(
    block: Resident, noise: PointNoise, preceding: Iterable[Resident], first_row: int
) -> Float[Resident, "rows rows"]:
    """Return a diagonal block of L, from the kernel's `block` and the blocks of L to its left."""
    block = linalg.add_to_diagonal(block, noise)
    diagonal = np.array(block.diagonal())
    for left in preceding:
        block = linalg.add_gram(block, left, -1)
    block, failed_row = linalg.factorize(block)
    # LAPACK accepts a positive pivot that is pure rounding error, which gives a wrong result.
    is_singular = np.asarray(block.diagonal()) ** 2 <= 64 * np.finfo(diagonal.dtype).eps * diagonal
    if failed_row is not None:
        is_singular[failed_row] = True
    if is_singular.any():
        raise SingularMatrixError(first_row + int(np.argmax(is_singular)))
    return block


def _list_tiles(rows: range) -> list[tuple[int, int]]:
    """Return the indices of the lower triangle's tiles in these tile rows."""
    return [(i, j) for i in rows for j in range(i + 1)]


def _sum_column_squares(parts: list[Resident]) -> Float[np.ndarray, " m"]:
    total = np.zeros(parts[-1].shape[1], parts[-1].dtype)
    for part in parts:
        total[: part.shape[1]] += np.asarray(get_namespace(part).einsum("ij,ij->j", part, part))
    return total


class FactorizationPlan(NamedTuple):
    """How a factorisation is divided between the accelerators, memory and disk."""

    tile_size: int
    #: The tile rows that are in memory together. Only the last panel stays in memory.
    panels: list[range]
    #: The size of the scratch file, or 0 if there is none.
    disk_bytes: int
    is_on_device: bool = False


def plan_factorization(size: int, dtype: np.dtype) -> FactorizationPlan:
    """Return the plan for a matrix of `size` rows, or raise if memory and disk are too small."""
    tile_size = MAX_BLOCK_SIZE - MAX_BLOCK_SIZE % devices.count_shards()
    if _fits_on_device(size, dtype, tile_size):
        return FactorizationPlan(tile_size, [range(-(-size // tile_size))], 0, is_on_device=True)
    tile_size = MAX_BLOCK_SIZE
    if (capacity := _measure_capacity(size, dtype, tile_size)) is None:
        return FactorizationPlan(tile_size, [range(-(-size // tile_size))], 0)

    def count_min_entries() -> int:
        return _count_workspace_entries(size, tile_size) + tile_size * size

    # Each panel reads all preceding ones from disk, so small tiles are better than thin panels.
    while tile_size > _MIN_TILE_SIZE and capacity < 2 * count_min_entries():
        tile_size //= 2
    _require_entries(count_min_entries(), size, dtype)
    panels: list[range] = []
    remaining = 0.0
    for row, block in reversed(list(enumerate(split_range(size, tile_size)))):
        entry_count = (block.stop - block.start) * block.stop
        if panels and remaining >= entry_count:
            panels[0] = range(row, panels[0].stop)
        else:
            panels.insert(0, range(row, row + 1))
            remaining = capacity - _count_workspace_entries(size, tile_size)
        remaining -= entry_count
    disk_bytes = _require_scratch_space(size, dtype, tile_size) if len(panels) > 1 else 0
    return FactorizationPlan(tile_size, panels, disk_bytes)


def _plan_restoration(size: int, dtype: np.dtype, tile_size: int) -> tuple[int, int]:
    """Return the new tile size and the bytes on disk, for a factor saved with `tile_size`.

    The factor is entirely in memory or entirely on disk. That needs less memory than
    `plan_factorization` does, since no panel is factorised.
    """
    if (capacity := _measure_capacity(size, dtype, tile_size)) is None:
        return tile_size, 0
    is_single_tile = tile_size == size
    while tile_size > _MIN_TILE_SIZE and capacity < _count_workspace_entries(size, tile_size):
        # A new tile must lie inside one saved tile.
        if tile_size % 2 and not is_single_tile:
            break
        tile_size //= 2
    _require_entries(_count_workspace_entries(size, tile_size), size, dtype)
    return tile_size, _require_scratch_space(size, dtype, tile_size)


def _count_factor_entries(size: int, tile_size: int) -> int:
    full_rows = size // tile_size
    return tile_size**2 * full_rows * (full_rows + 1) // 2 + size % tile_size * size


def _count_workspace_entries(size: int, tile_size: int) -> int:
    return _WORKSPACE_ROWS * min(tile_size, size // 4) * size


def _fits_on_device(size: int, dtype: np.dtype, tile_size: int) -> bool:
    entry_count = _count_factor_entries(size, tile_size) + _count_workspace_entries(size, tile_size)
    return devices.has_capacity(entry_count * dtype.itemsize)


def _measure_capacity(size: int, dtype: np.dtype, tile_size: int) -> float | None:
    """Return how many entries fit in memory, or None if the whole factor and its workspace do."""
    entry_bytes = dtype.itemsize / (1 - _RESERVED_FRACTION)
    entry_count = _count_factor_entries(size, tile_size) + _count_workspace_entries(size, tile_size)
    available = resources.clip_to_available_memory(entry_count * entry_bytes)
    return None if available >= entry_count * entry_bytes else available / entry_bytes


def _require_entries(entry_count: int, size: int, dtype: np.dtype) -> None:
    required = entry_count * dtype.itemsize / (1 - _RESERVED_FRACTION)
    subject = f"The kernel of {size:,} training points, even on disk,"
    resources.require_memory(required, subject, "Use fewer points, or more memory.")


def _require_scratch_space(size: int, dtype: np.dtype, tile_size: int) -> int:
    """Return the factor's size in bytes, after checking that the scratch disk can hold it."""
    disk_bytes = _count_factor_entries(size, tile_size) * dtype.itemsize
    subject = f"The kernel of {size:,} training points exceeds memory. It"
    resources.require_disk_space(disk_bytes, get_scratch_directory(), subject, SCRATCH_REMEDY)
    return disk_bytes
