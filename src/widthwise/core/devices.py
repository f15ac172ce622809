"""Where arrays live: on the host's accelerators if JAX uses any, and otherwise in NumPy.

A *resident* array is a NumPy array on the CPU, which shares its memory with XLA, and a JAX array on
accelerators. Code that takes one works with both, and must run inside `use_precision`, since JAX
would otherwise round float64 to float32. Several accelerators share a batch by its rows.
"""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core import validation
from widthwise.core.precision import use_precision

Resident = np.ndarray | Array

# The parts of an accelerator's memory for the tile in progress, and for the arrays that persist.
_TILE_FRACTION, _STORAGE_FRACTION = 0.25, 0.7
# For a device that does not report its memory.
_ASSUMED_BYTES = 2**32


@cache
def get_accelerators() -> tuple[Any, ...]:
    """Return this host's devices of JAX's default backend, or none if that is the CPU."""
    return () if jax.default_backend() == "cpu" else tuple(jax.local_devices())


def count_shards() -> int:
    """Return the number of parts that `shard_rows` divides a batch into."""
    return len(get_accelerators()) or 1


def select_size[Size](on_cpu: Size, on_accelerators: Size) -> Size:
    """Return the size of a tile or batch: one that fits a CPU's cache, or that fills a GPU."""
    return on_accelerators if get_accelerators() else on_cpu


def get_tile_bytes() -> int:
    """Return the memory of all accelerators for the temporary arrays of one tile."""
    return int(_TILE_FRACTION * sum(limit for limit, _ in _read_memory()))


def has_capacity(size: float) -> bool:
    """Return whether there are accelerators, and they can keep `size` more bytes between them."""
    free = [_STORAGE_FRACTION * limit - used for limit, used in _read_memory()]
    return bool(free) and size <= min(free) * len(free)


def _read_memory() -> list[tuple[int, int]]:
    """Return each accelerator's limit and usage, in bytes."""
    reports = (device.memory_stats() or {} for device in get_accelerators())
    return [(r.get("bytes_limit", _ASSUMED_BYTES), r.get("bytes_in_use", 0)) for r in reports]


def get_namespace(array: Resident) -> Any:
    """Return the module whose functions keep `array` where it is: NumPy or `jax.numpy`."""
    return np if isinstance(array, np.ndarray) else jnp


def as_resident(array: Resident) -> Resident:
    """Return a result of compiled code as a resident array, without a copy."""
    return array if get_accelerators() else np.asarray(array)


def replicate(tree: PyTree) -> PyTree:
    """Return the arrays of `tree` on every accelerator. On the CPU, return `tree`."""
    return jax.device_put(tree, _get_sharding()) if get_accelerators() else tree


def shard_rows(tree: PyTree) -> PyTree:
    """Return the arrays of `tree` with their rows divided among the accelerators, if any.

    An array whose length is not a multiple of `count_shards()` is replicated.
    """

    def shard(array: Resident) -> Array:
        is_divisible = len(array) % count_shards() == 0
        return jax.device_put(array, _get_sharding("rows") if is_divisible else _get_sharding())

    return jax.tree.map(shard, tree) if get_accelerators() else tree


def _get_sharding(*axes: str) -> NamedSharding:
    return _create_sharding(get_accelerators(), axes)


@cache
def _create_sharding(devices: tuple[Any, ...], axes: tuple[str, ...]) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), ("rows",)), PartitionSpec(*axes))


def validate_resident(name: str, value: ArrayLike, dtype: DTypeLike = np.float64) -> Resident:
    """Return `validate_array`'s result, but leave a JAX array on the accelerators."""
    validation.require_concrete(name, value)
    if get_accelerators() and isinstance(value, jax.Array) and value.ndim and value.size:
        with use_precision():
            if not jnp.iscomplexobj(value):
                array = replicate(value).astype(dtype)
                if jnp.isfinite(array).all():
                    return array
    return validation.validate_array(name, value, dtype)
