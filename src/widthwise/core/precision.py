"""Computing in a chosen precision without changing JAX's global setting."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import jax
import numpy as np
from numpy.typing import DTypeLike

from widthwise.core.errors import WidthwiseError


def validate_dtype(dtype: DTypeLike) -> np.dtype:
    """Return `dtype` as a NumPy dtype, which must be float64 or float32."""
    with suppress(TypeError):
        if np.dtype(dtype) in (np.float32, np.float64):
            return np.dtype(dtype)
    raise WidthwiseError(f"dtype must be float64 or float32; got {dtype!r}.")


@contextmanager
def use_precision(dtype: DTypeLike = np.float64) -> Iterator[None]:
    """Make JAX compute in `dtype` inside the block, whatever its global configuration.

    JAX's settings are thread-local, so every public function and every task must enter this.
    """
    x64 = jax.enable_x64(np.dtype(dtype) == np.float64)
    with x64, jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        yield
