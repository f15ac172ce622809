"""Compiling functions of networks: a bounded cache of compiled code, and keys for that cache.

`jax.jit` keeps thousands of executables, and each holds megabytes and over a hundred memory
mappings. A loop over new activations or architectures would exhaust either.

A user's function is identified by the computation that it traces to. Its identity is not a valid
key: a global or a closure that it reads may change, and an equal lambda has another identity.
"""

import hashlib
import pickle
import pkgutil
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial, wraps
from typing import Any, Self

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, subjaxprs
from jaxtyping import Array, Float, Shaped

from widthwise.core.errors import WidthwiseError
from widthwise.core.precision import use_precision

Function = Callable[..., Any]

#: For one core. Tasks already occupy all cores, so XLA's parallel loops only add synchronisation.
TASK_OPTIONS: dict[str, str | int] = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,
}
#: How many network structures each function keeps compiled code for.
MAX_CACHED_STRUCTURES = 32
_SAMPLE_POINTS = np.sinh(np.linspace(-4, 4, 100))
_cache_clearers: list[Callable[[], None]] = []
# Two threads that miss the cache together would both compile.
_lock = threading.Lock()


class CompilationTimer:
    """The wall time in which JAX traced, lowered or compiled a function, in any thread."""

    def __init__(self) -> None:
        self.seconds = 0.0
        # The latest disjoint intervals, in order.
        self._intervals: deque[tuple[float, float]] = deque(maxlen=2**14)
        self._lock = threading.Lock()

    def record_event(self, event: str, start_time: float, end_time: float, **_: object) -> None:
        """Add an event of `jax.monitoring`. Nested and concurrent events count once."""
        if not event.startswith("/jax/core/compile/"):
            return
        with self._lock:
            while self._intervals and self._intervals[-1][1] > start_time:
                start, end = self._intervals.pop()
                self.seconds -= end - start
                start_time, end_time = min(start, start_time), max(end, end_time)
            self._intervals.append((start_time, end_time))
            self.seconds += end_time - start_time


compilation_timer = CompilationTimer()
jax.monitoring.register_event_time_span_listener(compilation_timer.record_event)


@cache
def is_option_supported(name: str, value: str | int) -> bool:
    """Return whether XLA accepts this compiler option. It may remove one in any release."""
    try:
        jax.jit(lambda x: x).lower(np.float32(0)).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def bounded_jit(
    *static_argnums: int, donate_argnums: tuple[int, ...] = (), options: dict | None = None
) -> Callable[[Function], Function]:
    """Return a decorator like `jax.jit` that evicts the least recently used compiled code.

    Args:
        *static_argnums: The indices of the hashable arguments that are compile-time constants.
        donate_argnums: The indices of the arguments whose buffers the result may reuse.
        options: XLA's compiler options. Unsupported ones are omitted.
    """

    def decorate(function: Function) -> Function:
        @lru_cache(maxsize=MAX_CACHED_STRUCTURES)
        def get_compiled(constants: tuple[Any, ...], structure: Any) -> Function:
            def call_flat(*leaves: Any) -> Any:
                arguments = jax.tree.unflatten(structure, leaves)
                for index, value in zip(static_argnums, constants, strict=True):
                    arguments[index] = value
                return function(*arguments)

            call_flat.__name__ = function.__name__
            # The index of the argument that each leaf belongs to.
            owners = [i for i, c in enumerate(structure.children()) for _ in range(c.num_leaves)]
            donated = [leaf for leaf, owner in enumerate(owners) if owner in donate_argnums]
            supported = {k: v for k, v in (options or {}).items() if is_option_supported(k, v)}
            return jax.jit(call_flat, donate_argnums=donated, compiler_options=supported)

        @wraps(function)
        def call(*arguments: Any) -> Any:
            dynamic = [None if i in static_argnums else a for i, a in enumerate(arguments)]
            leaves, structure = jax.tree.flatten(dynamic)
            with _lock:
                compiled = get_compiled(tuple(arguments[i] for i in static_argnums), structure)
            return compiled(*leaves)

        _cache_clearers.append(get_compiled.cache_clear)
        return call

    return decorate


#: `bounded_jit` with `TASK_OPTIONS`. JAX rejects a call to the result from other compiled code.
task_jit = partial(bounded_jit, options=TASK_OPTIONS)


def clear_compiled_code() -> None:
    """Drop all code that `bounded_jit` compiled. The caller's own compiled code is unaffected."""
    for clear_cache in _cache_clearers:
        clear_cache()


def trace_function(function: Callable[..., Any], *arguments: Any) -> ClosedJaxpr:
    """Return the jaxpr of `function` as it is now, bypassing JAX's cache of traces."""
    traced = jax.make_jaxpr(lambda *values: function(*values))(*arguments)
    # While JAX's conversion of a NumPy array lives, later traces reuse its precision and values.
    constants = [np.array(c) if isinstance(c, np.ndarray) else c for c in traced.consts]
    return traced.replace(consts=constants)


def compute_digest(jaxpr: ClosedJaxpr) -> bytes:
    """Return a hash of the operations and constants of `jaxpr`."""
    digest = hashlib.sha256(str(jaxpr).encode())
    for constant in _list_constants(jaxpr):
        # The text omits the values of arrays.
        is_key = jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.digest()


def _list_constants(closed: Any) -> list[Any]:
    """Return the arrays that a jaxpr closes over, and those of its nested calls."""
    nested = map(_list_constants, subjaxprs(getattr(closed, "jaxpr", closed)))
    return [*getattr(closed, "consts", ()), *(array for arrays in nested for array in arrays)]


@dataclass(frozen=True)
class IdentifiedFunction:
    """`function`, with equality and hash by the `digest` of its trace."""

    function: Callable[..., Any] = field(compare=False)
    digest: bytes

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class ElementwiseFunction:
    """A snapshot of an elementwise `function`, which later changes to its globals do not affect.

    Snapshots of the same computation are equal. They can be pickled, lambdas included.
    """

    def __init__(self, function: Callable[[Array], Array]) -> None:
        self._name, self._source = repr(function), _serialize_function(function)
        self._jaxprs: dict[type, ClosedJaxpr] = {}

        def evaluate(x: Array) -> Array:
            return jnp.reshape(function(x), x.shape).astype(x.dtype)

        with jax.core.eval_context():
            for dtype in (np.float32, np.float64):
                # A nested `jax.jit` would keep its NumPy constants in the first precision.
                with use_precision(dtype), jax.disable_jit():
                    self._jaxprs[dtype] = trace_function(evaluate, np.zeros(1, dtype))
            with use_precision():
                # This also traces custom derivative rules, which JAX otherwise does lazily.
                derivative = trace_function(lambda x: jax.jvp(self, (x,), (x,)), np.zeros(1))
            self._digest = compute_digest(derivative)

    def __call__(self, x: Array) -> Array:
        dtype = np.float64 if x.dtype == np.float64 else np.float32
        evaluate = jaxpr_as_fun(self._jaxprs[dtype])
        return jnp.vectorize(lambda u: evaluate(u[None])[0][0])(x.astype(dtype))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ElementwiseFunction) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return self._name

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        if isinstance(self._source, Exception):
            raise pickle.PicklingError(f"Cannot pickle {self._name}: {self._source}")
        return _restore_function, (self._source, self._evaluate_samples())

    def _evaluate_samples(self) -> Float[np.ndarray, " samples"]:
        with jax.core.eval_context(), use_precision():
            return np.asarray(self(jnp.asarray(_SAMPLE_POINTS)))


def _serialize_function(function: Function) -> str | bytes | Exception:
    """Return an importable name, or else the code with the values that it reads."""
    # Pickle cannot find a compiled function such as jnp.tanh by its own name.
    with suppress(AttributeError, ImportError, ValueError):
        name = f"{function.__module__}:{function.__qualname__}"
        if function.__module__ != "__main__" and pkgutil.resolve_name(name) is function:
            return name
    try:
        return cloudpickle.dumps(function)
    except Exception as error:
        return error.with_traceback(None)


def _restore_function(source: str | bytes, expected: np.ndarray) -> ElementwiseFunction:
    """Unpickle a snapshot, and raise unless it reproduces the `expected` sample values."""
    load = pkgutil.resolve_name if isinstance(source, str) else pickle.loads
    restored = ElementwiseFunction(load(source))  # type: ignore[arg-type]
    actual = restored._evaluate_samples()
    if not np.allclose(actual, expected, rtol=1e-9, atol=1e-12, equal_nan=True):
        raise WidthwiseError(
            f"The activation {restored} computes other values than when its network was built, "
            "because its code or a global that it reads has changed. Restore that value, or bind "
            "it with functools.partial and build the network again."
        )
    return restored


def materialize_transpose(matrix: Shaped[Array, "n m"]) -> Shaped[Array, "m n"]:
    """Return the transpose as a new buffer. XLA would otherwise fuse it into a slower product."""
    return jax.lax.optimization_barrier(matrix.T)
