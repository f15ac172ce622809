"""Temporary storage on disk for arrays that exceed memory."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import psutil
from numpy.typing import DTypeLike

from widthwise.core.errors import WidthwiseError

SCRATCH_REMEDY = "Set TMPDIR to a directory on a disk with free space, or use fewer points."


def get_scratch_directory() -> Path:
    """Return a writable temporary directory that is not backed by memory, as /tmp often is."""
    mounts = {Path(part.mountpoint): part.fstype for part in psutil.disk_partitions(all=True)}
    default = Path(tempfile.gettempdir()).resolve()
    for directory in (default, Path("/var/tmp")):
        ancestors = directory, *directory.parents
        file_system = next((mounts[path] for path in ancestors if path in mounts), "")
        if file_system not in ("tmpfs", "ramfs") and os.access(directory, os.W_OK):
            return directory
    cause = f"The computation exceeds memory, and {default} is backed by memory or is read-only."
    raise WidthwiseError(f"{cause} {SCRATCH_REMEDY}")


class ScratchFile:
    """An anonymous file of `size` bytes, which is deleted even if the process is killed."""

    def __init__(self, size: int) -> None:
        self._directory, self._lock, self._end = get_scratch_directory(), threading.Lock(), 0
        with self._translate_errors():
            self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            if hasattr(os, "posix_fallocate"):
                # Reserving the space now keeps the disk from filling hours into the computation.
                os.posix_fallocate(self._file.fileno(), 0, size)

    def append(self, array: np.ndarray) -> "DiskArray":
        """Write `array` after the previous one, and return a reference to it."""
        offset, self._end = self._end, self._end + array.nbytes
        return DiskArray(self, offset, array.shape, array.dtype).overwrite(array)

    @contextmanager
    def open_at(self, offset: int) -> Iterator[IO[bytes]]:
        """Yield the file for this thread's exclusive use, positioned at `offset`."""
        with self._translate_errors(), self._lock:
            self._file.seek(offset)
            yield self._file

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"Cannot use a temporary file in {self._directory}: {error.strerror or error}."
            raise WidthwiseError(f"{cause} {SCRATCH_REMEDY}") from None


@dataclass(frozen=True, eq=False)
class DiskArray:
    """An array in a scratch file. `np.asarray` and pickle read it, in Fortran order."""

    scratch: ScratchFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def overwrite(self, array: np.ndarray) -> Self:
        """Replace the content by `array`, which has the same shape and dtype."""
        with self.scratch.open_at(self.offset) as file:
            file.write(np.ascontiguousarray(array.T).data)
            file.flush()
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        array = np.empty(self.shape, self.dtype, order="F")
        with self.scratch.open_at(self.offset) as file:
            if file.readinto(array.T.data) != array.nbytes:  # type: ignore[attr-defined]
                raise OSError("the file is truncated")
        return array

    def __reduce__(self) -> str | tuple[Any, ...]:
        return np.asarray(self).__reduce__()
