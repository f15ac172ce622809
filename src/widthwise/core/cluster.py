"""Selecting a Dask cluster, and the entry point of a task on its workers.

The Dask scheduler imports this module to deserialise `run_worker_task`, and the command line
imports it at start-up, so JAX and Dask are imported only inside functions.
"""

import importlib
import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from numpy.typing import DTypeLike

from widthwise.core import resources, validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.progress import track_subtask

if TYPE_CHECKING:
    from distributed import Client, Security

# What a process needs to import JAX and compile a kernel.
_MIN_WORKER_BYTES = 6e8
# Cached between tasks, since a new copy of a user's function would be compiled again.
_unpickle_cached = lru_cache(maxsize=4)(pickle.loads)


class ActiveCluster(NamedTuple):
    """The cluster of the innermost `cluster` block."""

    client: "Client"
    #: The total for all workers, if the user set a limit.
    memory_bytes: int | None


_active: ContextVar[ActiveCluster | None] = ContextVar("active_cluster", default=None)


def get_active_cluster() -> ActiveCluster | None:
    """Return the cluster that tasks go to, or None if they run in this process."""
    return _active.get()


@contextmanager
def activate_cluster(active: ActiveCluster | None) -> Iterator[None]:
    """Send the tasks inside the block to `active`. With None, they run in this process."""
    token = _active.set(active)
    try:
        yield
    finally:
        _active.reset(token)


@contextmanager
def cluster(
    client: "Client | None" = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    security: "Security | None" = None,
    memory: str | int | None = None,
) -> Iterator["Client | None"]:
    """Run the kernels, chains and Monte Carlo batches of a `with` block on Dask workers.

    Pass at most one of `client`, `workers` and `scheduler`, which need the `cluster` extra. With
    none of them, the block only applies the `memory` limit.

    Args:
        client: An existing Dask client, which is left open. Default: None.
        workers: The number of single-core workers to start on this machine. They use TLS with
            temporary credentials, so only the yielded client can connect. Default: None.
        scheduler: The address of an existing scheduler, such as "tls://host:8786". Default: None.
        security: A `distributed.Security` with the TLS credentials for `scheduler`. Default: None,
            which uses Dask's configuration.
        memory: The total memory limit of this process and the workers, in bytes or as a string
            such as "16GB". Default: None, which uses the available memory.

    Yields:
        The Dask client, or None if the block selects no cluster.

    Raises:
        WidthwiseError: The arguments conflict, the scheduler is unreachable, or the workers have
            too little memory or fail to start.

    Examples:
        >>> x = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])
        >>> with ww.cluster(memory="64GB"):  # Add workers=4 to start four processes.
        ...     ww.kernel(ww.mlp(), x).shape
        (3, 3)
    """
    if sum(choice is not None for choice in (client, workers, scheduler)) > 1:
        raise WidthwiseError("Pass only one of a client, workers and a scheduler.")
    if security is not None and scheduler is None:
        raise WidthwiseError("TLS credentials need a scheduler. Pass its address too.")
    memory_bytes = None if memory is None else resources.parse_size("memory", memory)
    with ExitStack() as stack:
        stack.enter_context(resources.limit_resources(memory_bytes))
        if workers is not None:
            worker_count = validation.validate_integer("workers", workers)
            client = stack.enter_context(_start_local_cluster(worker_count, memory_bytes))
        elif scheduler is not None:
            client = stack.enter_context(_connect_to_scheduler(scheduler, security))
        if client is not None:
            if not isinstance(client, import_cluster_dependency("distributed").Client):
                remedy = "Pass other arguments by keyword, as in workers=4."
                raise WidthwiseError(f"client must be a Dask Client; got {client!r}. {remedy}")
            stack.enter_context(activate_cluster(ActiveCluster(client, memory_bytes)))
        yield client


def create_credentials() -> "Security":
    """Create temporary TLS credentials for a Dask cluster that you start.

    Returns:
        A `distributed.Security` with one new self-signed certificate for all roles, held in memory.
        Unlike with `Security.temporary()`, a lost connection does not break the process's others.

    Raises:
        WidthwiseError: The `cluster` extra is not installed.

    Examples:
        >>> ww.create_credentials().require_encryption
        True
    """
    import_cluster_dependency("distributed")
    import_cluster_dependency("cryptography")
    from widthwise.core.tls import IsolatedSecurity

    return IsolatedSecurity.temporary()


def import_cluster_dependency(name: str) -> ModuleType:
    """Return the module `name` of the `cluster` extra, or raise with installation instructions."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise WidthwiseError(
            f"Stored kernels and clusters need {name}. Install widthwise with its cluster extra, "
            "as in: pip install '.[cluster]'."
        ) from None


def _connect_to_scheduler(address: str, security: "Security | None") -> "Client":
    distributed = import_cluster_dependency("distributed")
    from widthwise.core.tls import IsolatedSecurity

    if security is not None and not isinstance(security, distributed.Security):
        raise WidthwiseError(f"security must be a distributed.Security; got {security!r}.")
    if security is not None and type(security) is distributed.Security:
        security = IsolatedSecurity.copy_from(security)
    try:
        if not isinstance(address, str) or not address:
            raise ValueError("expected an address, such as tls://host:8786")
        return distributed.Client(address, security=security, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        # Dask raises TypeError for TLS without credentials, and RuntimeError for the reverse.
        remedy = "Check the address. With TLS credentials, it must start with tls://."
        if str(address).startswith("tls://"):
            remedy = (
                "Check the address, and pass the scheduler's credentials with --tls-ca-file, "
                "--tls-cert and --tls-key, or with security=."
            )
        cause = " ".join(str(error).split()).rstrip(".")
        message = f"Cannot reach a Dask scheduler at {address!r}: {cause}. {remedy}"
        raise WidthwiseError(message) from None


@contextmanager
def _start_local_cluster(worker_count: int, memory_bytes: int | None) -> Iterator["Client"]:
    distributed, security = import_cluster_dependency("distributed"), create_credentials()
    from widthwise.core.local_cluster import LocalWorkers

    worker_bytes = resources.get_available_memory() // worker_count
    if memory_bytes is not None:
        worker_bytes = min(worker_bytes, memory_bytes // (worker_count + 1))
    if worker_bytes < _MIN_WORKER_BYTES:
        actual, required = map(resources.format_size, (worker_bytes, _MIN_WORKER_BYTES))
        raise WidthwiseError(
            f"{worker_count} workers would have {actual} of memory each, and each needs "
            f"{required}. Use fewer workers, or more memory."
        )
    start_workers = partial(LocalWorkers, worker_count, worker_bytes, security)
    with ExitStack() as stack:
        # In a thread, since Dask cannot close a cluster whose start was interrupted by Ctrl-C.
        with ThreadPoolExecutor(1) as pool:
            local = pool.submit(lambda: stack.enter_context(start_workers())).result()
        yield stack.enter_context(distributed.Client(local, set_as_default=False))


def run_worker_task(
    dtype: DTypeLike, worker_bytes: int | None, item: bytes, code: bytes, leaves: bytes
) -> object:
    """Return `function(*shared, item)` on a Dask worker, within one thread's resources.

    Values arrive pickled, since JAX rounds an array that is unpickled outside `use_precision`.

    Args:
        dtype: The precision of the task.
        worker_bytes: The worker's part of the user's memory limit, or None.
        item: The task's own argument.
        code: `function`, and the pytree `shared` with placeholders as leaves.
        leaves: The leaves of `shared`.
    """
    import jax
    from distributed import get_worker

    from widthwise.core.precision import use_precision

    worker, used = get_worker(), resources.get_used_memory()
    limit = min(filter(None, (worker_bytes, worker.memory_manager.memory_limit)), default=None)
    task_bytes = limit and used + (limit - used) // worker.state.nthreads
    task_limits = resources.limit_resources(task_bytes, core_count=1)
    no_progress = track_subtask(lambda fraction: None, 0, 1)
    with use_precision(dtype), activate_cluster(None), task_limits, no_progress:
        function, template = _unpickle_cached(code)
        shared = jax.tree.unflatten(jax.tree.structure(template), _unpickle_cached(leaves))
        return function(*shared, pickle.loads(item))
