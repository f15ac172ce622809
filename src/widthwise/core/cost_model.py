"""Run-time estimates: machine-independent operation counts, converted by one measurement.

Work is counted in flops: floating-point operations of a large float64 matrix product. The constants
below give other kinds of work in the same unit. A choice that changes a result must compare counts,
never estimated seconds, so that a seed gives the same result on every machine.
"""

import time
from functools import cache

import numpy as np

from widthwise.core.resources import get_core_count, limit_blas_threads

#: One pseudo-random number or transcendental function, for one element of a large array.
ELEMENTWISE_FLOPS = 100
#: The fixed overhead of one layer on tiny arrays, inside a compiled loop.
LAYER_OVERHEAD_FLOPS = 1.4e5 / 3
#: Tracing and compiling one small JAX function.
COMPILATION_FLOPS = 5e10

# A lower bound for any supported machine. It only decides whether to measure.
_MIN_FLOPS_PER_SECOND = 1e9
_MATRIX_SIZE, _REPEAT_COUNT = 256, 20


def estimate_seconds(flops: float, core_count: int | None = None) -> float:
    """Return the approximate wall time of `flops` on this machine.

    Args:
        flops: The operation count.
        core_count: The cores that share the work. Default: all available cores.
    """
    return flops / measure_flops_per_second() / (core_count or get_core_count())


def exceeds_seconds(flops: float, seconds: float, core_count: int | None = None) -> bool:
    """Return whether `estimate_seconds` is above `seconds`. Short work needs no measurement."""
    return flops > seconds * _MIN_FLOPS_PER_SECOND and estimate_seconds(flops, core_count) > seconds


@cache
def measure_flops_per_second() -> float:
    """Return the speed of one core. It is measured once per process, in about 20 ms."""
    matrix = np.ones((_MATRIX_SIZE, _MATRIX_SIZE))
    product, durations = np.empty_like(matrix), []
    with limit_blas_threads(1):
        for _ in range(_REPEAT_COUNT):
            start = time.perf_counter()
            np.matmul(matrix, matrix, out=product)
            durations.append(time.perf_counter() - start)
    # The minimum excludes warm-up and preemption by other processes.
    return 2 * _MATRIX_SIZE**3 / min(durations)
