"""Mapping tasks over the active Dask cluster, with retries for those of lost workers."""

import pickle
import queue
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import cloudpickle
import jax
import numpy as np
from numpy.typing import DTypeLike

from widthwise.core.cluster import get_active_cluster, run_worker_task
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import map_tasks
from widthwise.core.progress import logger
from widthwise.core.resources import format_size

if TYPE_CHECKING:
    from distributed import Client, Future, KilledWorker

# The scheduler holds only the pending tasks, however many the job has.
_MAX_PENDING_PER_THREAD = 3
# The maximum delay before a worker that joins gets tasks.
_POLL_INTERVAL_SECONDS = 2.0
# A smaller value is sent with every task, which leaves Dask free to pick any worker.
_MAX_INLINE_BYTES = 2**18
# For one task, while the job makes no progress. Preemption stays far below this.
_MAX_LOST_WORKERS = 20
# Dask logs an event under this topic when it stops a worker for exceeding its memory limit.
_MEMORY_EVENT_TOPIC = "worker-restart-memory"


def get_cluster_thread_count() -> int:
    """Return the active cluster's threads: 0 without a cluster, and 1 until workers join."""
    active = get_active_cluster()
    return 0 if active is None else max(sum(active.client.nthreads().values()), 1)


@dataclass
class _PendingTask:
    """A submitted item, and the count of workers that were lost while they held it."""

    label: Any
    item: object
    #: Reset whenever the job's result count exceeds `result_count`.
    lost_worker_count: int = 0
    result_count: int = 0

    def record_loss(self, client: "Client", error: "KilledWorker", result_count: int) -> None:
        """Count the workers of `error`, and raise if a retry cannot succeed.

        Dask fails a task after a few lost workers, even if it only waited in their queues.
        """
        address = error.last_worker.address
        for _, event in client.get_events(_MEMORY_EVENT_TOPIC):
            if event["worker"] == address:
                raise WidthwiseError(
                    f"Dask stopped the worker {address} for exceeding its memory limit, at "
                    f"{format_size(event['rss'])}, and {error.allowed_failures} others were lost "
                    "on the same task. Use fewer workers, or give them more memory."
                ) from None
        if result_count > self.result_count:
            self.lost_worker_count, self.result_count = 0, result_count
        self.lost_worker_count += error.allowed_failures + 1
        if self.lost_worker_count >= _MAX_LOST_WORKERS:
            raise WidthwiseError(
                f"{self.lost_worker_count} consecutive workers were lost while they held one task, "
                f"and no task finished meanwhile. The last, {address}, crashed or was killed from "
                "outside Dask. Check the logs of the workers, the batch system and the kernel "
                "for a crash, a time limit shorter than one task, or the out-of-memory killer."
            ) from None


class DistributedMap:
    """Evaluates `function(*shared, item)` for many items, each as one task.

    Args:
        function: A function that cloudpickle can serialise.
        *shared: Pytrees that all tasks take. Large ones are sent to the cluster once.
        dtype: The precision of the tasks.
    """

    def __init__(
        self, function: Callable[..., Any], *shared: Any, dtype: DTypeLike = np.float64
    ) -> None:
        self._function, self._shared, self._dtype = function, shared, dtype
        self._client: Client | None = None
        self._uploads: list[Future | bytes] = []

    def map_in_order(self, items: Iterable[object]) -> Iterable[Any]:
        """Return the results in order. Without a cluster, this process's threads compute them."""
        if get_active_cluster() is None:
            return map_tasks(partial(self._function, *self._shared), items, self._dtype)
        results = dict(self.map_as_completed(enumerate(items)))
        return [results[index] for index in range(len(results))]

    def map_as_completed[Label](
        self, labeled_items: Iterable[tuple[Label, object]]
    ) -> Iterator[tuple[Label, Any]]:
        """Yield `(label, result)` for each `(label, item)` as it completes. Needs a cluster."""
        import distributed

        from widthwise.core.local_cluster import LocalWorkers

        active, remaining = get_active_cluster(), iter(labeled_items)
        assert active is not None
        client, memory_bytes = active
        pending: dict[Future, _PendingTask] = {}
        finished: queue.SimpleQueue[Future] = queue.SimpleQueue()

        def submit_task(task: _PendingTask) -> None:
            arguments = self._dtype, worker_bytes, pickle.dumps(task.item), *self._upload(client)
            future = client.submit(run_worker_task, *arguments, key=f"widthwise-{uuid.uuid4().hex}")
            pending[future] = task
            future.add_done_callback(finished.put)

        result_count, had_workers = 0, True
        try:
            while True:
                if isinstance(client.cluster, LocalWorkers):
                    client.cluster.replace_lost_workers()
                thread_counts = client.nthreads().values()
                worker_bytes = memory_bytes and memory_bytes // max(len(thread_counts), 1)
                max_pending = _MAX_PENDING_PER_THREAD * max(sum(thread_counts), 1)
                for label, item in islice(remaining, max(max_pending - len(pending), 0)):
                    submit_task(_PendingTask(label, item))
                if not pending:
                    return
                if had_workers and not thread_counts:
                    logger.warning("The Dask cluster has no workers. Waiting for some to join.")
                had_workers = bool(thread_counts)
                ready = _drain_queue(finished)
                try:
                    results = client.gather(ready)
                except distributed.KilledWorker:
                    for future in ready:
                        error = future.exception() if future.status == "error" else None
                        if isinstance(error, distributed.KilledWorker):
                            task = pending.pop(future)
                            task.record_loss(client, error, result_count)
                            submit_task(task)
                        else:
                            finished.put(future)
                    continue
                result_count += len(results)
                for future, result in zip(ready, results, strict=True):
                    yield pending.pop(future).label, result
        except (OSError, CancelledError, distributed.client.ClosedClientError) as error:
            raise WidthwiseError(f"The connection to the Dask cluster is lost: {error}") from None
        finally:
            for future in pending:
                future.release()

    def _upload(self, client: "Client") -> "list[Future | bytes]":
        """Return the `code` and `leaves` of `run_worker_task`, sending them to `client` once."""
        # The tasks that hold these values can fail through lost workers too.
        has_failed = any(getattr(upload, "status", None) == "error" for upload in self._uploads)
        if self._client is not client or has_failed:
            # The code is separate from the leaves, so that new values do not recompile it.
            code = self._function, jax.tree.map(lambda _: 0, self._shared)
            # A task, unlike scattered data, can be rerun if the workers that hold it are lost.
            self._uploads = [
                client.submit(bytes, value, pure=False) if len(value) > _MAX_INLINE_BYTES else value
                for value in map(cloudpickle.dumps, (code, jax.tree.leaves(self._shared)))
            ]
            self._client = client
        return self._uploads


def _drain_queue[Item](source: queue.SimpleQueue[Item]) -> list[Item]:
    """Return all queued items, after waiting at most one poll interval for the first."""
    items = []
    with suppress(queue.Empty):
        items.append(source.get(timeout=_POLL_INTERVAL_SECONDS))
        while True:
            items.append(source.get_nowait())
    return items
