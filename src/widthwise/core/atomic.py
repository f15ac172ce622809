"""The atomic writer for every file and directory that the library creates."""

import os
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from widthwise.core.errors import WidthwiseError

_LOCK_NAME = "lock"


@contextmanager
def write_atomically(path: Path, *, directory: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends without an exception.

    A symbolic link is followed, and an existing target's permissions are kept. Until the rename,
    only the current user can read the new content. Temporary files of killed writes to the same
    target are removed.

    Args:
        path: The target. Its parent directory must exist.
        directory: If True, the yielded path is an empty directory, and the target must be absent
            or an empty directory. Otherwise the caller creates a file at the yielded path.

    Raises:
        WidthwiseError: The target has another type, or writing raised an OSError.
    """
    target = Path(os.path.realpath(path))
    try:
        _validate_target_type(path, directory)
        with _create_staging_directory(target) as staging:
            # Matplotlib chooses its format by the suffix.
            temporary = staging / f"new{path.suffix}"
            if directory:
                temporary.mkdir()
                # Before its content is written, which inherits the group and the default ACL.
                copy_permissions(target, temporary)
            yield temporary
            if not directory:
                with open(temporary, "r+b") as file:
                    os.fsync(file.fileno())
                copy_permissions(target, temporary)
            temporary.replace(target)
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror or error}. Fix that, or use another path."
        raise WidthwiseError(message) from None


def copy_permissions(source: Path, destination: Path) -> None:
    """Give `destination` the owner, group, mode and ACL of `source`, if that exists."""
    try:
        expected = source.stat()
    except FileNotFoundError:
        return
    mode, actual = stat.S_IMODE(expected.st_mode), destination.stat()
    if actual.st_uid != expected.st_uid:
        # Only a privileged process may change the owner.
        with suppress(OSError):
            os.chown(destination, expected.st_uid, -1)
    if actual.st_gid != expected.st_gid:
        try:
            os.chown(destination, -1, expected.st_gid)
        except OSError:
            # The group bits would apply to another group, which gets only what all users have.
            mode = (mode & ~stat.S_IRWXG) | (mode & stat.S_IRWXO) << 3
    if sys.platform == "linux":
        _copy_access_control_lists(source, destination)
    # Some network file systems have fixed modes, and refuse every chmod.
    if stat.S_IMODE(destination.stat().st_mode) != mode:
        destination.chmod(mode)


def _copy_access_control_lists(source: Path, destination: Path) -> None:
    for name in ("system.posix_acl_access", "system.posix_acl_default", "system.nfs4_acl"):
        # An inherited ACL that `source` lacks would grant access that it denied.
        with suppress(OSError):
            os.removexattr(destination, name)
        with suppress(OSError):
            os.setxattr(destination, name, os.getxattr(source, name))


def _validate_target_type(path: Path, directory: bool) -> None:
    """Raise if `path` has another type, since the rename would replace a device or a pipe."""
    with suppress(FileNotFoundError):
        if not (stat.S_ISDIR if directory else stat.S_ISREG)(path.stat().st_mode):
            expected = "directory" if directory else "regular file"
            raise OSError(f"it exists and is not a {expected}")


@contextmanager
def _create_staging_directory(target: Path) -> Iterator[Path]:
    """Yield a private directory beside `target`, which is locked while its writer is alive."""
    # A hash, since the target's name may already have the maximum length.
    prefix = f".widthwise-{zlib.crc32(os.fsencode(target.name)):08x}-"
    for stale in target.parent.glob(f"{prefix}*"):
        with suppress(OSError), open(stale / _LOCK_NAME, "r+b") as lock:
            if _try_lock(lock):
                # NFS cannot remove a directory that holds an open file.
                lock.close()
                shutil.rmtree(stale)
    with (
        tempfile.TemporaryDirectory("", prefix, target.parent, ignore_cleanup_errors=True) as name,
        open(Path(name, "unlocked"), "wb") as new_lock,
    ):
        # Other writers must never see the lock file before it is locked.
        if _try_lock(new_lock):
            os.rename(new_lock.name, Path(name, _LOCK_NAME))
        yield Path(name)


def _try_lock(file: IO[bytes]) -> bool:
    """Return False if another writer holds the lock, or if the system has no such locks."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True
