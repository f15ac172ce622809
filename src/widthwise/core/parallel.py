"""Splitting work into batches of one shape, and mapping tasks over this process's cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core import devices
from widthwise.core.devices import Resident
from widthwise.core.precision import use_precision
from widthwise.core.resources import get_core_count

# This bounds both the memory of unread results and the delay after Ctrl-C.
_MAX_PENDING_PER_THREAD = 4


def split_range(length: int, size: int) -> list[slice]:
    """Return consecutive slices of at most `size` indices that cover `range(length)`."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def pad_to_shape[Values: Resident](array: Values, *shape: int) -> Values:
    """Return `array` with its leading axes zero-padded to `shape`, to avoid recompilation."""
    if array.shape[: len(shape)] == shape:
        return array
    shape += array.shape[len(shape) :]
    if not isinstance(array, np.ndarray):
        widths = [(0, new - old) for new, old in zip(shape, array.shape, strict=True)]
        return jnp.pad(array, widths)  # type: ignore[return-value]
    result = np.zeros(shape, array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result  # type: ignore[return-value]


def map_tasks[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], dtype: DTypeLike = np.float64
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computed by a pool of threads.

    Each task inherits the caller's context variables, and runs with JAX's precision set to `dtype`.
    With accelerators, tasks run one at a time: each may fill their memory, and concurrent programs
    on several devices can deadlock.
    """

    def run_task(item: Item) -> Result:
        with use_precision(dtype):
            return function(item)

    is_single_task = isinstance(items, Sized) and len(items) == 1
    thread_count = 1 if is_single_task or devices.get_accelerators() else get_core_count()
    if thread_count == 1:
        yield from map(run_task, items)
        return
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, run_task, item))
            if len(pending) > _MAX_PENDING_PER_THREAD * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_batches(function: Callable[..., ArrayLike], size: int, *arrays: Resident) -> np.ndarray:
    """Return `function(*arrays)` for a row-wise function, from parallel batches of `size` rows."""

    def evaluate_batch(rows: slice) -> np.ndarray:
        values = function(*(pad_to_shape(array[rows], size) for array in arrays))
        return np.asarray(values)[: rows.stop - rows.start]

    batches = split_range(len(arrays[0]), size)
    return np.concatenate(list(map_tasks(evaluate_batch, batches, arrays[0].dtype)))
