"""Versioned files of arrays, written atomically and read without pickle."""

import errno
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike

from widthwise.core.atomic import write_atomically
from widthwise.core.errors import WidthwiseError
from widthwise.core.resources import require_memory

_DIRECTORY_ENTRY_SIGNATURE = b"PK\x01\x02"


class Archive(Mapping[str, np.ndarray]):
    """The arrays of an open archive by name. Each lookup reads its array from disk."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._zip = path, zipfile.ZipFile(file)
        entries = self._zip.infolist()
        # NumPy parses an array's header before its checksum is known, and may stop reading short
        # of the checksum. A corrupt length in the zip directory hides the entries that follow.
        has_hidden = any(_DIRECTORY_ENTRY_SIGNATURE in e.extra + e.comment for e in entries)
        if self._zip.testzip() is not None or has_hidden:
            raise zipfile.BadZipFile("wrong checksum")
        self._entries = {entry.filename.removesuffix(".npy"): entry for entry in entries}
        header = json.loads(self["header"].item())
        del self._entries["header"]
        self.format: str = header["format"]
        self.version: int = header["version"]
        #: The JSON value that was written with the arrays.
        self.notes: Any = header["notes"]

    def __getitem__(self, name: str) -> np.ndarray:
        entry = self._entries[name]
        require_memory(entry.file_size, f"The array {name} of {self._path}", "Use more memory.")
        with self._zip.open(entry) as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def write_archive(
    path: Path, kind: str, version: int, notes: Any, arrays: Mapping[str, ArrayLike]
) -> None:
    """Write `arrays`, with a JSON header of `kind`, `version` and the JSON value `notes`."""
    header = json.dumps({"format": f"widthwise {kind}", "version": version, "notes": notes})
    with write_atomically(path) as temporary, open(temporary, "wb") as file:
        np.savez(file, header=header, allow_pickle=False, **arrays)


@contextmanager
def open_archive(path: Path, kind: str, version: int) -> Iterator[Archive]:
    """Yield a file's content, after verifying all of its checksums.

    Args:
        path: A file from `write_archive`.
        kind: The expected kind of content, such as "posterior".
        version: The newest format version that the caller reads. All older ones are accepted.

    Raises:
        WidthwiseError: The file is unreadable, corrupt, or of another kind or a newer version; or
            the block failed on a missing or malformed entry.
    """
    remedy = "Restore it from a copy, or create it again."
    corrupt = WidthwiseError(f"{path} is corrupt, or is not a widthwise {kind}. {remedy}")
    try:
        with open(path, "rb") as file:
            try:
                archive = Archive(path, file)
            except Exception as error:
                # zipfile and its decompressors raise many types for corrupt input.
                if isinstance(error, OSError) and error.errno == errno.EIO:
                    raise
                raise corrupt from error
            is_supported = archive.version in range(1, version + 1)
            if archive.format != f"widthwise {kind}" or not is_supported:
                raise WidthwiseError(
                    f"{path} is a {archive.format} of format {archive.version}, but this release "
                    f"expects a {kind} of format {version} or older. Check the path, or upgrade "
                    "widthwise."
                )
            yield archive
    except WidthwiseError:
        raise
    except OSError as error:
        raise WidthwiseError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    except (LookupError, TypeError, ValueError, AttributeError, zipfile.BadZipFile) as error:
        raise corrupt from error


def read_archive(path: Path, kind: str, version: int) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the notes and all arrays of a file. The arguments are those of `open_archive`."""
    with open_archive(path, kind, version) as archive:
        return archive.notes, dict(archive)
