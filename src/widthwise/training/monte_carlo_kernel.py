"""The NNGP kernel and the NTK of any model, as averages over its random initialisations."""

import logging
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import KW_ONLY, dataclass
from itertools import count, islice

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from numpy.typing import DTypeLike

from widthwise.core import validation
from widthwise.core.compilation import IdentifiedFunction, compute_digest, task_jit, trace_function
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import Accumulator, StoppingCriterion
from widthwise.core.parallel import map_tasks, split_range
from widthwise.core.precision import use_precision, validate_dtype
from widthwise.core.progress import track_progress, track_subtask
from widthwise.core.resources import (
    get_core_count,
    limit_blas_threads,
    limit_resources,
    require_memory,
)
from widthwise.core.results import compute_rms
from widthwise.layers.network import is_ntk
from widthwise.training import jacobian_factors, models, row_independence
from widthwise.training.models import Apply, BoundModel, ModelFunction, RowArrays

logger = logging.getLogger(__name__)

#: Returns a model's parameters for a JAX random key.
Init = Callable[[PRNGKeyArray], PyTree]

# Costs are in multiply-adds of a matrix product. The default limit is about a minute on one core.
_DEFAULT_MAX_COST = 1e12
_DRAW_COST, _RANDOM_NUMBER_COST, _ELEMENTWISE_COST = 5e6, 300, 50
# A larger draw uses all cores itself. Smaller ones run side by side.
_MAX_TASK_COST = 2e9
# With fewer draws, the standard error is too uncertain to stop on.
_MIN_DRAWS_FOR_RTOL = 32


@dataclass(frozen=True, eq=False)
class MonteCarloKernel:
    """A kernel function k(x1, x2, kind) that averages over the same networks at every call.

    Its blocks are therefore those of one positive semi-definite matrix, as `ww.posterior` and
    `ww.gradient_flow` require. The NNGP kernel's rank is at most `draws` times the number of
    outputs. `ww.estimate_kernel` defines both kinds, and finds `draws` for a given error.

    Attributes:
        init: The function `init(key)`, which draws the parameters from a JAX random key.
        apply: The model, as in `ww.compute_empirical_ntk`. Its rows must not depend on their batch.
        draws: The number of networks.
        seed: A non-negative integer that determines the networks. Default: 0.
        dtype: The precision, float64 or float32. Default: float64.

    Examples:
        >>> def init(key):
        ...     return jax.random.normal(key, (2, 64))
        >>> kernel = ww.MonteCarloKernel(init, lambda w, x: jnp.tanh(x @ w), draws=10)
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> ww.posterior(kernel, x, y, noise=0.1).mean(x[:2]).shape
        (2,)
    """

    init: Init
    apply: Apply
    _: KW_ONLY
    draws: int
    seed: int = 0
    dtype: DTypeLike = np.float64

    def __post_init__(self) -> None:
        models.require_callable("init", self.init, "key")
        models.require_callable("apply", self.apply, "params, x")
        validation.validate_integer("draws", self.draws)
        validation.validate_integer("seed", self.seed, 0)
        validate_dtype(self.dtype)

    def __call__(
        self, x1: PyTree, x2: PyTree | None = None, kind: str = "nngp"
    ) -> Float[np.ndarray, "n1 n2"]:
        """Return the kernel of `kind`, "nngp" or "ntk", between `x1` and `x2`, or `x1` itself."""
        sampler = _KernelSampler(self, x1, x2, kind)
        total = np.zeros(sampler.shape, self.dtype)
        with track_progress("Drawing networks") as report:
            for index, sample in enumerate(sampler.generate_samples(self.draws), 1):
                total += sample
                report(index / self.draws)
        total /= self.draws
        return total


@dataclass(frozen=True, eq=False, repr=False)
class KernelEstimate:
    """A Monte Carlo estimate of a kernel matrix, from `ww.estimate_kernel`.

    Attributes:
        value: The mean over the networks, of shape (n, n2).
        error: The standard error of each entry. It omits the effect of the finite width.
        kernel: The kernel function with the same networks, for other inputs and for either kind.

    Examples:
        >>> def init(key):
        ...     return jax.random.normal(key, (2, 64))
        >>> ww.estimate_kernel(init, lambda w, x: x @ w, np.eye(2), max_draws=9).draws
        9
    """

    value: Float[np.ndarray, "n n2"]
    error: Float[np.ndarray, "n n2"]
    kernel: MonteCarloKernel

    @property
    def draws(self) -> int:
        """The number of networks."""
        return self.kernel.draws

    @property
    def relative_error(self) -> float:
        """The root mean square of `error`, divided by that of `value`."""
        return _compute_relative_error(self.value, self.error)

    def __repr__(self) -> str:
        return (
            f"Kernel estimate of shape {self.value.shape} from {self.draws:,} networks, relative "
            f"standard error {self.relative_error:.2g}"
        )


def estimate_kernel(
    init: Init,
    apply: Apply,
    x: PyTree,
    x2: PyTree | None = None,
    *,
    kind: str = "nngp",
    rtol: float | None = 0.01,
    max_draws: int | None = None,
    max_seconds: float | None = None,
    seed: int = 0,
    dtype: DTypeLike = np.float64,
) -> KernelEstimate:
    """Estimate the kernel of a model that has no kernel rule, from random networks.

    The NNGP kernel is the expected product of an output at two inputs, and the NTK is the expected
    empirical NTK. Both are means over the outputs. A readout with hundreds of outputs lowers the
    NNGP kernel's error at little cost. The NTK takes one backward pass for any number of outputs,
    along a random combination of them.

    Args:
        init: The function `init(key)`, which draws the parameters from a JAX random key.
        apply: The model, as in `ww.compute_empirical_ntk`. Its rows must not depend on their batch.
        x: An array with n rows, or a pytree of such arrays.
        x2: Inputs like `x`, with n2 rows. Default: `x`.
        kind: "nngp" or "ntk". Default: "nngp".
        rtol: The `relative_error` at which to stop, or None. Default: 0.01.
        max_draws: The most networks to draw, at least 2. Default: no limit.
        max_seconds: The time after which to stop, once two networks are drawn. Default: none.
            Without it and `max_draws`, a fixed operation budget of about a minute applies.
        seed: A non-negative integer that determines the networks. Default: 0.
        dtype: The precision, float64 or float32. Default: float64.

    Returns:
        The estimate, its standard errors, and a kernel function with the same networks.

    Raises:
        WidthwiseError: An argument is invalid, `init` or `apply` fails, the model's rows depend on
            their batch, or the kernel is not finite or does not fit in memory.

    Examples:
        >>> def init(key):
        ...     return jax.random.normal(key, (2, 256))
        >>> ww.estimate_kernel(init, lambda w, x: x @ w, [[0.6, 0.8]]).value.round(1)
        array([[1.]])
    """
    if max_draws is not None:
        validation.validate_integer("max_draws", max_draws, 2)
    criterion = StoppingCriterion.from_arguments(
        rtol, max_seconds, default_max_cost=_DEFAULT_MAX_COST, max_samples=max_draws
    )

    def create_kernel(draw_count: int) -> MonteCarloKernel:
        return MonteCarloKernel(init, apply, draws=draw_count, seed=seed, dtype=dtype)

    sampler, moments = _KernelSampler(create_kernel(1), x, x2, kind), Accumulator()
    samples = sampler.generate_samples(max_draws)
    with closing(samples), track_progress("Drawing networks") as report:
        for sample in samples:
            moments.add_sample(sample)
            progress = criterion.compute_spent_fraction(moments.count, moments.count * sampler.cost)
            if criterion.rtol and moments.count % _MIN_DRAWS_FOR_RTOL == 0:
                error = _compute_relative_error(moments.mean, moments.standard_error)
                progress = max(progress, (criterion.rtol / max(error, criterion.rtol)) ** 2)
            if progress >= 1 and moments.count >= 2:
                break
            report(min(progress, 1))
    estimate = KernelEstimate(moments.mean, moments.standard_error, create_kernel(moments.count))
    if rtol and max_draws is None and max_seconds is None and estimate.relative_error > rtol:
        logger.warning("The operation budget ended before rtol=%g: %s.", rtol, estimate)
    return estimate


def _compute_relative_error(value: np.ndarray, error: np.ndarray) -> float:
    return compute_rms(error) / max(compute_rms(value), np.finfo(float).tiny)


class _KernelSampler:
    """The kernel of each network of `kernel`, between two sets of inputs."""

    def __init__(self, kernel: MonteCarloKernel, x: PyTree, x2: PyTree | None, kind: str) -> None:
        self._is_ntk, self._dtype = is_ntk(kind), np.dtype(kernel.dtype)
        self._seed = kernel.seed
        self._key_data = np.random.SeedSequence(kernel.seed).generate_state(2)
        left, right = models.validate_row_pair(kernel.apply, x, x2, "x2", self._dtype)
        self._row_sets = (left,) if right is left else (left, right)
        self.shape = len(left), len(right)
        size = 8 * len(left) * len(right) * self._dtype.itemsize
        require_memory(size, f"Estimating a kernel of shape {self.shape}", "Use fewer points.")
        with use_precision(self._dtype):
            self._init, layout = _trace_init(kernel.init, self._dtype)
            weights, constants = _draw_parameters(self._init, self._key_data, 0)
            params = models.merge_parameters(models.SplitParameters(weights, constants, layout))
            model = models.bind_model(kernel.apply, params, left, self._dtype)
            self._analysis = analysis = row_independence.analyze_model(model.function, len(left))
            for rows in self._row_sets:
                batch = row_independence.select_probe_rows(rows)
                row_independence.require_independent_rows(
                    model, analysis, batch, compare_gradients=self._is_ntk
                )
        self._model, weight_count = model, sum(weight.size for weight in model.weights)
        activation_count, feature_count = analysis.program.activation_count, analysis.output_count
        row_cost = weight_count + _ELEMENTWISE_COST * activation_count
        if self._is_ntk:
            row_cost, feature_count = (
                3 * row_cost,
                jacobian_factors.count_factor_values(analysis, 1),
            )
        #: The modelled cost of one draw.
        self.cost = (
            _DRAW_COST
            + _RANDOM_NUMBER_COST * weight_count
            + row_cost * sum(map(len, self._row_sets))
            + len(left) * len(right) * (feature_count + 10 * _ELEMENTWISE_COST)
        )
        self._thread_count = get_core_count() if self.cost < _MAX_TASK_COST else 1
        self._block_size = jacobian_factors.choose_block_size(
            model, activation_count, max(self.shape)
        )
        if self._is_ntk:
            self._tangent_kernel = jacobian_factors.TiledTangentKernel(
                model,
                analysis,
                max(self.shape),
                1,
                is_symmetric=left is right,
                concurrency=self._thread_count,
            )

    def generate_samples(self, draw_count: int | None) -> Generator[np.ndarray]:
        """Yield the kernels of the first `draw_count` networks in order, or of all without one."""

        def compute_on_one_core(index: int) -> np.ndarray:
            with limit_resources(None, 1):
                return self._compute_sample(index)

        indices = islice(count(), draw_count)
        if self._thread_count == 1:
            yield from map(self._compute_sample, indices)
            return
        with limit_blas_threads(1):
            yield from map_tasks(compute_on_one_core, indices, self._dtype)

    def _compute_sample(self, index: int) -> Float[np.ndarray, "n1 n2"]:
        output_count = self._analysis.output_count
        # One network's progress is not the estimate's.
        with use_precision(self._dtype), track_subtask(lambda _: None, 0, 1):
            weights, constants = _draw_parameters(self._init, self._key_data, index)
            constants += self._model.constants[len(constants) :]
            model = BoundModel(self._model.function, weights, constants)
            if self._is_ntk:
                # Random signs s have E[s sᵀ] = I, so this is unbiased for the trace.
                bits = np.random.default_rng([self._seed, index]).integers(
                    2, size=(1, output_count)
                )
                signs, sets = (2 * bits - 1).astype(self._dtype), self._row_sets
                sample = self._tangent_kernel.compute_matrix(model, sets[0], sets[-1], signs)
            else:
                outputs = [self._compute_outputs(model, rows) for rows in self._row_sets]
                with np.errstate(all="ignore"):
                    sample = outputs[0] @ outputs[-1].T
        return models.require_finite_kernel(sample.reshape(self.shape) / output_count)

    def _compute_outputs(
        self, model: BoundModel, rows: RowArrays
    ) -> Float[np.ndarray, "n outputs"]:
        size = self._block_size

        def compute_block(block: slice) -> np.ndarray:
            batch = rows.select_block(block, size)
            return np.asarray(_apply_to_block(model.function, size, *model[1:], batch))

        blocks = map_tasks(compute_block, split_range(len(rows), size), self._dtype)
        return np.concatenate(list(blocks))[: len(rows)]


def _trace_init(init: Init, dtype: np.dtype) -> tuple[IdentifiedFunction, tuple]:
    """Return the function from a key to the weights and the constants, and their layout."""
    layouts, weight_counts = [], []

    def draw_arrays(key: PRNGKeyArray) -> list:
        weights, constants, layout = models.split_parameters(init(key))
        layouts.append(layout)
        weight_counts.append(len(weights))
        return [jnp.asarray(weight, dtype) for weight in weights] + constants

    try:
        jaxpr = trace_function(draw_arrays, jax.random.key(0, impl="threefry2x32"))
    except Exception as error:
        raise WidthwiseError(
            f"init(key) failed: {type(error).__name__}: {error}\nIt must take only a JAX random "
            "key, return the parameters, and work under jax.jit. Bind any other arguments, as in "
            "lambda key: net.init(key, x, width=256)."
        ) from error
    (key,) = jaxpr.jaxpr.invars
    if not any(atom is key for equation in jaxpr.eqns for atom in equation.invars):
        raise WidthwiseError(
            "init(key) does not use its key, so all networks would be equal. Draw the parameters "
            "with jax.random, or use ww.compute_empirical_ntk for fixed ones."
        )

    def draw_parameters(key: PRNGKeyArray) -> tuple[list, list]:
        arrays = list(jaxpr_as_fun(jaxpr)(key))
        return arrays[: weight_counts[0]], arrays[weight_counts[0] :]

    return IdentifiedFunction(draw_parameters, compute_digest(jaxpr)), layouts[0]


@task_jit(0)
def _draw_parameters(init: IdentifiedFunction, key_data: Array, index: Array) -> tuple[list, list]:
    return init(jax.random.fold_in(jax.random.wrap_key_data(key_data, impl="threefry2x32"), index))


@task_jit(0, 1)
def _apply_to_block(
    function: ModelFunction, row_count: int, weights: list, constants: list, batch: list
) -> Float[Array, "rows outputs"]:
    return row_independence.apply_to_each_row(function, weights, constants, batch)
