"""The user's cache directory, and the compiled code that the command line keeps in it."""

import logging
import os
from pathlib import Path

from platformdirs import user_cache_path

# Above this size, the compiled code is deleted.
_MAX_COMPILED_BYTES = 2**30


def get_cache_directory() -> Path:
    """Return the directory for downloads and compiled code, which may not exist yet."""
    return Path(os.environ.get("WIDTHWISE_CACHE") or user_cache_path("widthwise"))


def enable_compilation_cache() -> None:
    """Make JAX keep compiled code on disk, in this process and its children. Call it before JAX.

    JAX runs whatever the cache holds, so a directory that others can access is not used. The user's
    own settings of JAX's cache take precedence.
    """
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    directory = get_cache_directory().absolute() / "compiled"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.lstat()
        if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077):
            raise PermissionError("it must be a directory that you own, with mode 700")
        if not os.access(directory, os.W_OK):
            raise PermissionError("it is read-only")
        entries = list(directory.glob("*-cache"))
        if sum(entry.stat().st_size for entry in entries) > _MAX_COMPILED_BYTES:
            for entry in entries:
                entry.unlink(missing_ok=True)
    except OSError as error:
        logging.getLogger("widthwise").info("Not caching code in %s: %s.", directory, error)
        return
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
