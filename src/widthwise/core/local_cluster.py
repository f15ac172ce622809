"""Dask workers on this machine, which accept only this process's client. This imports Dask."""

import copy
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import dask
from distributed import LocalCluster, Nanny, Security, Status

from widthwise.core.errors import WidthwiseError

_LOOPBACK = "127.0.0.1"
# JAX in this process takes three quarters of a GPU's memory, so local workers divide a fifth.
_DEVICE_MEMORY_FRACTION = 0.2
_MAX_FAILED_RESTARTS = 4
_DASK_CONFIG = {
    # Workers hold no results, so spilling frees nothing, and one that paused would never resume.
    **{f"distributed.worker.memory.{key}": False for key in ("target", "spill", "pause")},
    # Dask serves logs, call stacks and a proxy over HTTP, without authentication.
    **{f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")},
    # These only feed the dashboard and log warnings, and keep idle processes using CPU time.
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.gil.enabled": False,
}


class _EnvironmentGuard:
    """Restores environment variables when the last of several overlapping blocks ends."""

    def __init__(self) -> None:
        self._lock, self._block_count = threading.Lock(), 0
        self._saved: dict[str, str | None] = {}

    @contextmanager
    def preserve_variables(self, names: Iterable[str]) -> Iterator[None]:
        with self._lock:
            self._block_count += 1
            self._saved = {name: os.environ.get(name) for name in names} | self._saved
        try:
            yield
        finally:
            with self._lock:
                self._block_count -= 1
                while self._saved and not self._block_count:
                    name, value = self._saved.popitem()
                    if value is None:
                        os.environ.pop(name, None)
                    else:
                        os.environ[name] = value


_environment = _EnvironmentGuard()
# Dask's configuration is shared by all threads.
_configuration_lock = threading.Lock()


class _IsolatedNanny(Nanny):
    """A worker supervisor that keeps signals and environment variables apart from this process."""

    async def instantiate(self) -> Status:
        # Ctrl-C goes to the whole process group, and only this process should act on it. Workers
        # inherit the signal mask of this thread, which runs only Dask's event loop.
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        # At each start and restart, Dask sets variables for the worker in this process.
        with _environment.preserve_variables([*self.pre_spawn_env, "__DASK_PARENT_PID"]):
            return await super().instantiate()


class LocalWorkers(LocalCluster):
    """Single-core workers and their scheduler, on the loopback interface.

    Args:
        count: The number of workers.
        worker_memory: The memory limit of each worker, in bytes.
        security: The TLS credentials of all processes.
    """

    def __init__(self, count: int, worker_memory: int, security: Security) -> None:
        self._failed_restarts = 0
        try:
            with _configuration_lock, dask.config.set(copy.deepcopy(_DASK_CONFIG)):
                super().__init__(
                    n_workers=count,
                    threads_per_worker=1,
                    worker_class=_IsolatedNanny,
                    memory_limit=worker_memory,
                    host=_LOOPBACK,
                    security=security,
                    dashboard_address=None,
                    # The scheduler opens an HTTP port even without a dashboard or routes.
                    scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0"},
                    silence_logs="CRITICAL",
                    # For replacement workers, which start after the settings are reverted.
                    config=copy.deepcopy(dask.config.config),
                    env={
                        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
                        # JAX refuses to start if the older name has a value too.
                        "XLA_PYTHON_CLIENT_MEM_FRACTION": "",
                        "XLA_CLIENT_MEM_FRACTION": f"{_DEVICE_MEMORY_FRACTION / count:.4f}",
                    },
                )
        except (RuntimeError, OSError) as error:
            raise WidthwiseError(
                f"The workers did not start ({error}). Each imports your script, so put its work "
                'under `if __name__ == "__main__":`.'
            ) from error

    def replace_lost_workers(self) -> None:
        """Replace the workers that Dask abandoned, as when a restart is killed or times out."""
        if len(self._get_live_nannies()) == len(self.worker_spec):
            return
        try:
            self.sync(self._start_missing_workers)
            self._failed_restarts = 0
        except (RuntimeError, OSError) as error:
            self._failed_restarts += 1
            if self._failed_restarts >= _MAX_FAILED_RESTARTS:
                raise WidthwiseError(
                    f"A lost worker failed to start again, {self._failed_restarts} times "
                    f"({error}). Check that your script can still be imported, and run it again."
                ) from error

    def _get_live_nannies(self) -> dict[Any, Nanny]:
        ended = Status.closed, Status.failed
        return {name: n for name, n in self.workers.copy().items() if n.status not in ended}

    async def _start_missing_workers(self) -> None:
        self.workers = self._get_live_nannies()
        await self
