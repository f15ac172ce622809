"""The memory, cores and disk space that this process may use, and checks against them.

The limits come from the machine, from Linux control groups (version 1 or 2), from the environment
and from `limit_resources`. This module does not import JAX.
"""

import math
import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import psutil
from threadpoolctl import get_cached_controller

from widthwise.core.errors import WidthwiseError

# Smaller allocations are assumed to fit, since measuring the available memory is slow.
_MAX_UNCHECKED_BYTES = 2**26
_SIZE_PATTERN = re.compile(r"(\d+\.?\d*) *([kmgt])(i?)b?", re.IGNORECASE)
_CGROUP_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Above memory.high the kernel throttles a group until it nearly stops.
_MEMORY_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
# The entries of memory.stat that the kernel cannot reclaim, in version 2 and in version 1.
_UNRECLAIMABLE_KEYS = (("anon", "shmem"), ("total_rss", "total_shmem"))
# Version 1 writes "no limit" as a number above this.
_UNLIMITED_BYTES = 2**60


# The memory in bytes, and the number of cores.
_limits: ContextVar[tuple[int | None, ...]] = ContextVar("resource_limits", default=(None, None))
_blas_lock = threading.RLock()


@contextmanager
def limit_resources(memory_bytes: int | None, core_count: int | None = None) -> Iterator[None]:
    """Lower the limits that work inside the block is planned for. None keeps the current limit.

    Args:
        memory_bytes: The total for this process and its children.
        core_count: The number of cores.
    """
    token = _limits.set(tuple(map(_select_limit, _limits.get(), (memory_bytes, core_count))))
    try:
        yield
    finally:
        _limits.reset(token)


def _select_limit(*limits: int | None) -> int | None:
    """Return the smallest limit, where None and 0 mean no limit."""
    return min(filter(None, limits), default=None)


def parse_size(name: str, size: str | float) -> int:
    """Return the bytes in `size`, which is a number or a string such as "16GB" or "1.5 GiB"."""
    number = size
    if isinstance(size, str) and (match := _SIZE_PATTERN.fullmatch(size.strip())):
        number = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2].lower())
    if not isinstance(number, int | float) or not 1e6 <= number < 1e18:
        raise WidthwiseError(f"{name} must be a size with its unit, such as 16GB; got {size!r}.")
    return int(number)


def format_size(size: float) -> str:
    """Return `size` bytes as text, in GB or MB."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"


def get_used_memory() -> int:
    """Return the resident bytes of this process and its children, local Dask workers included."""
    process, used = psutil.Process(), 0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            used += member.memory_info().rss
    return used


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate under all of its limits."""
    process = psutil.Process()
    available = [psutil.virtual_memory().available]
    available += [limit - (used or get_used_memory()) for limit, used in _read_memory_limits()]
    if (limit := _limits.get()[0]) is not None:
        available.append(limit - get_used_memory())
    if hasattr(psutil, "RLIMIT_AS"):
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            available.append(address_space - process.memory_info().vms)
    return max(min(available), 0)


def clip_to_available_memory(size: float) -> float:
    """Return the smaller of `size` and the available memory, in bytes."""
    return size if size <= _MAX_UNCHECKED_BYTES else min(size, get_available_memory())


def require_memory(size: float, subject: str, remedy: str) -> None:
    """Raise unless `size` bytes are available, with a message from `subject` and `remedy`."""
    if size > (available := clip_to_available_memory(size)):
        sizes = f"{size / 1e9:,.1f} GB of memory, and {format_size(available)} is available"
        raise WidthwiseError(f"{subject} needs {sizes}. {remedy}")


def require_disk_space(size: float, directory: Path, subject: str, remedy: str) -> None:
    """Raise unless `directory` has `size` bytes free. The message is as in `require_memory`."""
    if size > (free := shutil.disk_usage(directory).free):
        sizes = f"{format_size(size)} of disk, and {directory} has {format_size(free)} free"
        raise WidthwiseError(f"{subject} needs {sizes}. {remedy}")


def get_core_count() -> int:
    """Return the minimum of the CPU affinity, the CPU quota, OMP_NUM_THREADS and the block's limit.

    joblib sets OMP_NUM_THREADS in its workers, to divide the cores between them.
    """
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # A list gives the threads of each level of nesting.
    variable = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    requested = int(variable) if variable.isdecimal() else None
    return _select_limit(available, _read_cpu_limit(), requested, _limits.get()[1]) or 1


@contextmanager
def limit_blas_threads(count: int | None = None) -> Iterator[None]:
    """Lower BLAS to at most `count` threads inside the block. A lower limit is never raised.

    The default is `get_core_count()`, since BLAS itself ignores a container's CPU quota.

    The setting is process-wide. While another thread has lowered it, this one changes nothing: it
    would save that thread's temporary limit as the value to restore.
    """
    count = count or get_core_count()
    with ExitStack() as stack:
        blas = get_cached_controller().select(user_api="blas")
        excessive = [pool.filepath for pool in blas.lib_controllers if pool.num_threads > count]
        if excessive and _blas_lock.acquire(blocking=False):
            stack.callback(_blas_lock.release)
            stack.enter_context(blas.select(filepath=excessive).limit(limits=count))
        yield


def _read_memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each cgroup's limit and unreclaimable usage, in bytes. Unknown usage is 0."""
    for directory in _list_cgroups("memory"):
        for name in _MEMORY_LIMIT_FILES:
            limit = _read_text(directory / name)
            if limit.isdigit() and int(limit) < _UNLIMITED_BYTES:
                usage = dict(map(str.split, _read_text(directory / "memory.stat").splitlines()))
                totals = (sum(int(usage.get(k, 0)) for k in keys) for keys in _UNRECLAIMABLE_KEYS)
                yield int(limit), max(totals)


@cache
def _read_cpu_limit() -> int | None:
    """Return the smallest cgroup CPU quota, rounded up to an integer, or None without one."""
    limits = []
    for directory in _list_cgroups("cpu"):
        fields = _read_text(directory / "cpu.max").split() or [
            _read_text(directory / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        # The quota is "max" or -1 where there is no limit.
        if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
            limits.append(math.ceil(int(fields[0]) / int(fields[1])))
    return _select_limit(*limits)


def _list_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, for `controller`.

    A container's limit is at the root, and a batch job's may be on any ancestor.
    """
    for line in _read_text(_CGROUP_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
