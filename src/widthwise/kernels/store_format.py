"""The Zarr layout of a stored kernel. Each tile has a checksum, which is written last."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from widthwise.core.atomic import copy_permissions, write_atomically
from widthwise.core.cluster import import_cluster_dependency
from widthwise.core.errors import WidthwiseError
from widthwise.kernels.tiling import TileGrid
from widthwise.layers.batches import split_channels
from widthwise.layers.serialization import Description

#: In format 2, each position's mask and edges follow its channels in the arrays of inputs. A store
#: of inputs without those is written in format 1.
FORMAT, VERSION = "widthwise kernel", 2
INPUT_ARRAYS, KERNEL_ARRAYS = ("x_train", "x_test"), ("train", "test", "test_diagonal")
# The checksums of the array NAME are in the array NAME_seals.
_CHECKSUM_SUFFIX = "_seals"


class StoreHeader(NamedTuple):
    """The Zarr group's attributes. Their names and their order are part of the format."""

    #: None for a network with custom code, which `probe` then identifies.
    layers: Description | None
    #: The kernel of the first training inputs.
    probe: list[list[float]] | None
    #: The readout's weight and bias variances.
    readout: list[float]
    kind: str
    dtype: str
    input_shape: list[int]
    train_size: int
    test_size: int
    fingerprint: str
    #: The side of a tile, in points.
    chunk: int
    #: Any JSON values.
    notes: dict[str, Any]

    @property
    def structure(self) -> list[str]:
        """Which of "mask" and "adjacency" the inputs have."""
        return self.notes.get("structure", [])


class StoreTile(NamedTuple):
    """One Zarr chunk: the name of its array, and its indices in that array's grid."""

    array: str
    indices: tuple[int, ...]


class CorruptStoreError(WidthwiseError):
    """Stored data do not match their checksum."""


class ZarrStore:
    """The arrays at `path`. It holds no open file, so it can be sent to a worker."""

    def __init__(self, path: Path, header: StoreHeader) -> None:
        self.path, self.header = path.absolute(), header
        n, m = header.train_size, header.test_size
        shapes = zip(INPUT_ARRAYS + KERNEL_ARRAYS, [(n,), (m,), (n, n), (m, n), (m,)], strict=True)
        #: The lengths of each array's axes that run over points. An empty array is left out.
        self.point_shapes = {name: shape for name, shape in shapes if all(shape)}

    def __reduce__(self) -> tuple[Any, ...]:
        return ZarrStore, (self.path, self.header)

    @staticmethod
    def open(path: Path) -> "ZarrStore":
        """Return the store at `path`, after verifying its header."""
        if not path.exists():
            raise WidthwiseError(f"There is no stored kernel at {path}.")
        try:
            attributes = dict(json.loads((path / "zarr.json").read_bytes())["attributes"])
            format_name, version = attributes.pop("format"), attributes.pop("version")
        except PermissionError as error:
            raise WidthwiseError(f"Cannot read {path}: {error.strerror}.") from None
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            format_name = version = None
        if format_name != FORMAT:
            raise WidthwiseError(
                f"{path} is not a widthwise kernel store, or its zarr.json is corrupt. It was not "
                "changed. Use another path."
            )
        if version not in range(1, VERSION + 1):
            raise WidthwiseError(
                f"{path} is a store of format {version}, but this release reads format {VERSION} "
                "or older. Upgrade widthwise, or use another path."
            )
        if attributes.pop("checksum", None) != _compute_header_checksum(attributes):
            raise CorruptStoreError(
                f"{path}/zarr.json is corrupt. Restore it, or use another path."
            )
        return ZarrStore(path, StoreHeader(**attributes))

    def create(self) -> None:
        """Create the empty store atomically. This fails if `path` already has any content."""
        zarr, fields = import_cluster_dependency("zarr"), self.header._asdict()
        checksum = _compute_header_checksum(fields)
        version = VERSION if self.header.structure else 1
        attributes = {"format": FORMAT, "version": version, "checksum": checksum, **fields}
        with write_atomically(self.path, directory=True) as temporary:
            group = zarr.create_group(temporary, zarr_format=3, attributes=attributes)
            for name, layout in self._layouts.items():
                # Kernels hardly compress.
                group.create_array(name, compressors=None, **layout)

    def get_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of an array."""
        if name not in INPUT_ARRAYS:
            return self.point_shapes[name]
        shape, structure = (
            [*self.point_shapes[name], *self.header.input_shape],
            self.header.structure,
        )
        if structure:
            shape[-1] += ("mask" in structure) + ("adjacency" in structure) * shape[1]
        return tuple(shape)

    def list_tiles(self, *names: str) -> Iterator[StoreTile]:
        """Yield the tiles of these arrays. The training block has only its lower triangle."""
        for name in filter(self.point_shapes.__contains__, names):
            shape = self.point_shapes[name]
            grid = TileGrid((shape[0], (*shape, 1)[1]), (self.header.chunk,) * 2, name == "train")
            yield from (StoreTile(name, tile[: len(shape)]) for tile in grid)  # type: ignore[arg-type]

    def get_slices(self, tile: StoreTile) -> tuple[slice, ...]:
        """Return the tile's range on each axis that runs over points."""
        side, axes = (
            self.header.chunk,
            zip(tile.indices, self.point_shapes[tile.array], strict=True),
        )
        return tuple(slice(i * side, min((i + 1) * side, length)) for i, length in axes)

    def get_tile_bytes(self, name: str) -> int:
        """Return the file size of each tile of an array. Zarr pads the tiles at its edges."""
        return int(np.prod(self._layouts[name]["chunks"])) * np.dtype(self.header.dtype).itemsize

    def is_written(self, tile: StoreTile) -> bool:
        """Return whether the tile was ever completed, without verifying it."""
        return self._get_file(tile.array + _CHECKSUM_SUFFIX, tile.indices).exists()

    def is_intact(self, tile: StoreTile) -> bool:
        """Return whether the tile is complete and matches its checksum."""
        try:
            return self.is_written(tile) and self.read(tile) is not None
        except CorruptStoreError:
            return False

    def write(self, tile: StoreTile, values: np.ndarray) -> None:
        """Write a tile, and then its checksum."""
        array, checksums = self._arrays[tile.array], self._arrays[tile.array + _CHECKSUM_SUFFIX]
        values_file = self._get_file(tile.array, (*tile.indices, *[0] * array.ndim)[: array.ndim])
        with self._explain_write_error():
            # Zarr reads a chunk before it writes a part of it, which fails on a corrupt one.
            self._get_file(checksums.path, tile.indices).unlink(missing_ok=True)
            values_file.unlink(missing_ok=True)
            array[self.get_slices(tile)] = values
            # Another worker may be writing the same tile, after Dask took this one for lost.
            with suppress(FileNotFoundError):
                copy_permissions(self.path / "zarr.json", values_file)
            checksums[tile.indices] = self._compute_checksum(tile, values)

    def read(self, tile: StoreTile) -> np.ndarray:
        """Return a tile's values, or raise `CorruptStoreError`."""
        array, checksums = self._arrays[tile.array], self._arrays[tile.array + _CHECKSUM_SUFFIX]
        try:
            values = array[self.get_slices(tile)]
            if checksums[tile.indices] == self._compute_checksum(tile, values):
                return values
        except OSError as error:
            raise WidthwiseError(f"Cannot read {self.path}: {error.strerror}.") from None
        except (ValueError, LookupError, TypeError):
            pass
        raise CorruptStoreError(
            f"Tile {list(tile.indices)} of {tile.array} in {self.path} is corrupt or missing. Run "
            "the job that created the store again. It recomputes only such tiles."
        )

    def read_inputs(self, tile: StoreTile) -> Any:
        """Return a tile of inputs as a `Batch`."""
        return split_channels(self.read(tile), self.header.structure)

    def remove_partial_files(self) -> None:
        """Delete the temporary files of writers that were killed."""
        with self._explain_write_error():
            for name in self._layouts:
                for file in self.path.glob(f"{name}/c/**/*.partial"):
                    file.unlink(missing_ok=True)

    def _get_file(self, name: str, indices: tuple[int, ...]) -> Path:
        return self.path.joinpath(name, "c", *map(str, indices))

    def _compute_checksum(self, tile: StoreTile, values: np.ndarray) -> int:
        """Return a CRC that covers the header and the indices, so a misplaced tile fails too."""
        origin = zlib.crc32(json.dumps([self.header, tile], sort_keys=True).encode())
        portable = np.ascontiguousarray(values, np.dtype(self.header.dtype).newbyteorder("<"))
        return zlib.crc32(portable.data, origin)

    @cached_property
    def _layouts(self) -> dict[str, dict[str, Any]]:
        """The arguments of `zarr.create_array` for each array, checksums included."""
        layouts, side = {}, self.header.chunk
        for name, points in self.point_shapes.items():
            shape = self.get_shape(name)
            layouts[name] = {
                "shape": shape,
                "chunks": (*(min(side, length) for length in points), *shape[len(points) :]),
                "dtype": self.header.dtype,
                # Other programs then read NaN, not zero, where nothing is stored.
                "fill_value": np.nan,
            }
            layouts[name + _CHECKSUM_SUFFIX] = {
                "shape": tuple(-(-length // side) for length in points),
                "chunks": (1,) * len(points),
                "dtype": "int64",
                "fill_value": -1,
            }
        return layouts

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        if not self.path.is_dir():
            raise WidthwiseError(
                f"Cannot find {self.path}. Every worker must see the store at that path, so put it "
                "on a shared file system."
            )
        zarr = import_cluster_dependency("zarr")
        for name, layout in self._layouts.items():
            _require_layout(self.path / name / "zarr.json", layout)
        try:
            # Zarr's format 2 could name pickle as a codec.
            group = zarr.open_group(self.path, mode="r+", zarr_format=3, use_consolidated=False)
            return {name: group[name] for name in self._layouts}
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise WidthwiseError(
                f"The metadata of an array in {self.path} is corrupt or missing: {error!r}. "
                "Restore its zarr.json, or use another path."
            ) from None

    @contextmanager
    def _explain_write_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WidthwiseError(
                f"Cannot write to {self.path}: {error.strerror}. Finished tiles are kept, so fix "
                "that and run again."
            ) from None


def _require_layout(path: Path, layout: dict[str, Any]) -> None:
    """Raise on wrong metadata, with which a rerun would find all tiles corrupt and replace them."""
    expected = {
        "shape": list(layout["shape"]),
        "data_type": layout["dtype"],
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(layout["chunks"])}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
    }
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        metadata = json.loads(path.read_bytes())
        if all(metadata[key] == value for key, value in expected.items()):
            return
    raise WidthwiseError(
        f"{path} is corrupt, missing or unreadable. Restore it, or use another path for the store."
    )


def _compute_header_checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
