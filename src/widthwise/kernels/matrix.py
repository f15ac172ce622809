"""Kernels as functions of resident arrays, with error control and the choice of an evaluator."""

import abc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core import devices, validation
from widthwise.core.cluster import get_active_cluster
from widthwise.core.devices import Resident, get_namespace
from widthwise.core.distributed import DistributedMap
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import map_tasks, split_range
from widthwise.core.precision import use_precision, validate_dtype
from widthwise.core.resources import require_memory
from widthwise.kernels import evaluators, interpolation, tiling
from widthwise.kernels.evaluators import DirectEvaluator, FlatEvaluator, TileEvaluator
from widthwise.kernels.image_evaluator import ImageEvaluator
from widthwise.kernels.pair_evaluator import MAX_LEAF_COUNT, PairEvaluator
from widthwise.kernels.tiling import MAX_CHUNK_SIDE, NotFiniteError, Tile, TileGrid, assemble_matrix
from widthwise.layers.activations import explain_integration_limit
from widthwise.layers.inputs import (
    Batch,
    Inputs,
    Shape,
    align_batches,
    as_inputs,
    concatenate_batches,
)
from widthwise.layers.network import Sequential, is_ntk, validate_input_pair, validate_network
from widthwise.layers.shared_weights import refine_solvers
from widthwise.layers.static_analysis import count_pair_entries

#: A user's kernel k(x1, x2), which returns a matrix of shape (n1, n2).
KernelFunction = Callable[[np.ndarray, np.ndarray], ArrayLike]
#: Returns the kernel of two sets of inputs, which is exactly symmetric if they are one object. The
#: result may stay on the accelerators if the third argument is true.
BlockFunction = Callable[[Any, Any, bool], Resident]

# A task's inputs pass through the Dask scheduler, which this keeps small.
_MAX_TASK_SIDE = 1024
_FUNCTION_DIAGONAL_SIDE = 128
# For the relative change between two resolutions of a solver. Its error is under twice this.
_SOLVER_TOLERANCE = 4e-7
_PROBE_COUNT = 4
# A solver that is too coarse can overflow too, so only this many overflows are final.
_MAX_OVERFLOW_COUNT = 3


@dataclass(frozen=True, eq=False)
class KernelMatrix:
    """The kernel between two sets of inputs, computed on demand. `BaseKernel.bind` creates it."""

    x1: Batch
    x2: Batch
    _compute: BlockFunction

    def compute_block(
        self, rows: slice = slice(None), columns: slice = slice(None)
    ) -> Float[Resident, "rows columns"]:
        """Return a new array with these rows and columns. It may be on the accelerators."""
        with use_precision(self.x1.dtype):
            left, right = self.x1[rows], self.x2[columns]
        if self.x1 is self.x2 and rows == columns:
            return self._compute(left, left, True)
        if len(right) <= MAX_CHUNK_SIDE:
            return self._compute(left, right, True)

        def compute_chunk(tile: Tile) -> Resident:
            return self._compute(left, right[tile.columns], True)

        # An evaluator holds copies of all the inputs that it is given.
        grid = TileGrid((len(left), len(right)), (len(left), MAX_CHUNK_SIDE))
        return assemble_matrix(grid, compute_chunk, left.dtype, is_resident=True, is_nested=True)


class BaseKernel(abc.ABC):
    """A covariance function of validated inputs in the precision `dtype`."""

    dtype: np.dtype

    def bind(self, x1: Batch, x2: Batch) -> KernelMatrix:
        """Return the matrix between these inputs, to compute block by block."""
        x1, x2 = self._transfer_inputs(x1, x2)
        return KernelMatrix(x1, x2, self._create_block_function(x1, x2))

    def __call__(self, x1: Any, x2: Any) -> Float[np.ndarray, "n1 n2"]:
        """Return the whole matrix on the host. It is exactly symmetric if `x2` is `x1`."""
        return np.asarray(self.compute_matrix(x1, x2, is_resident=False))

    def compute_matrix(self, x1: Any, x2: Any, *, is_resident: bool) -> Float[Resident, "n1 n2"]:
        """Return the whole matrix. With `is_resident`, it may stay on the accelerators."""
        require_memory(
            len(x1) * len(x2) * self.dtype.itemsize,
            f"A kernel of {len(x1):,} × {len(x2):,} points",
            "Use fewer points, or write it to disk with ww.store_kernel.",
        )
        x1, x2 = self._transfer_inputs(x1, x2)
        return self._create_block_function(x1, x2)(x1, x2, is_resident)

    @abc.abstractmethod
    def compute_diagonal(self, x: Batch) -> Float[np.ndarray, " n"]:
        """Return the kernel of each input with itself."""

    @abc.abstractmethod
    def _create_block_function(self, x1: Any, x2: Any) -> BlockFunction:
        """Return a function that is accurate for any rows of `x1` against any rows of `x2`."""

    def _reads_on_device(self, size: int) -> bool:
        """Return whether inputs of `size` bytes should be on the accelerators, not on the host."""
        return False

    def _transfer_inputs(self, x1: Any, x2: Any) -> tuple[Any, Any]:
        """Return the inputs where the block function reads them, as one object if they are one."""
        if x1.shape[1:] != x2.shape[1:] or isinstance(x1, Inputs) or isinstance(x2, Inputs):
            with use_precision(self.dtype):
                x1, x2 = align_batches(x1, x2)
        if not devices.get_accelerators():
            return x1, x2
        sets = [x1] if x2 is x1 else [x1, x2]
        is_on_device = self._reads_on_device(sum(leaf.nbytes for leaf in jax.tree.leaves(sets)))
        with use_precision(self.dtype):
            sets = devices.replicate(sets) if is_on_device else jax.device_get(sets)
        return sets[0], sets[-1]


class PreparedInputs(NamedTuple):
    """Inputs in an evaluator's form, for use in several blocks."""

    point_count: int
    blocks: list[Any]


@dataclass(frozen=True, eq=False)
class KernelPlan:
    """All that decides how a network's tiles are computed. `Kernel.create_plan` creates it.

    It can be pickled. Every worker then uses the same table, and sizes tiles for its own memory.
    """

    net: Sequential
    ntk: bool
    dtype: np.dtype
    input_shape: Shape
    #: Whether the inputs have a mask or an adjacency.
    is_structured: bool
    #: Whether no set has more than `SMALL_TILE_SIDE` inputs.
    is_small: bool = False
    table: interpolation.ChebyshevTable | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "evaluator"}

    @cached_property
    def evaluator(self) -> TileEvaluator:
        """The fastest evaluator that is right for this network and device."""
        network = evaluators.prepare_network(
            self.net, self.dtype, self.input_shape, validate=not self.is_structured
        )
        info = network.info
        # The blocks of the faster evaluators are too small to fill an accelerator.
        uses_blocks = not (devices.get_accelerators() or info.is_costly)
        if info.reads_only_products and not self.is_structured:
            if len(self.input_shape) == 1:
                return FlatEvaluator(network, self.ntk, self.table, self.is_small)
            if uses_blocks and not info.reads_own_covariances:
                return ImageEvaluator(network, self.ntk)
        if uses_blocks and info.leaf_count <= MAX_LEAF_COUNT:
            return PairEvaluator(network, self.ntk)
        return DirectEvaluator(network, self.ntk)

    def prepare_inputs(self, x: Any) -> PreparedInputs:
        """Return `x` in the form that `assemble` takes."""
        with use_precision(self.dtype):
            return PreparedInputs(len(x), self.evaluator.prepare_blocks(x))

    def assemble(
        self, left: PreparedInputs, right: PreparedInputs, is_resident: bool = False
    ) -> Float[Resident, "n1 n2"]:
        """Return the kernel of prepared inputs, computed in this process. See `assemble_matrix`."""
        evaluator = self.evaluator

        def compute_tile(tile: Tile) -> Resident:
            blocks = left.blocks[tile.row_index], right.blocks[tile.column_index]
            return tiling.require_finite(evaluator.compute_tile(*blocks))

        grid = TileGrid((left.point_count, right.point_count), (evaluator.side,) * 2, left is right)
        with self._explain_overflow():
            return assemble_matrix(grid, compute_tile, self.dtype, is_resident=is_resident)

    def compute_block(
        self, x1: Any, x2: Any, is_resident: bool = False
    ) -> Float[Resident, "n1 n2"]:
        """Return the kernel of two sets of inputs, as `assemble` does."""
        left = self.prepare_inputs(x1)
        return self.assemble(left, left if x2 is x1 else self.prepare_inputs(x2), is_resident)

    def compute_diagonal(self, x: Any) -> Float[np.ndarray, " n"]:
        """Return the kernel of each input with itself."""
        with self._explain_overflow(), use_precision(self.dtype):
            return tiling.require_finite(self.evaluator.compute_diagonal(x))

    @contextmanager
    def _explain_overflow(self) -> Iterator[None]:
        """Distinguish an activation that cannot be integrated from a true overflow."""
        try:
            yield
        except NotFiniteError:
            if explanation := explain_integration_limit(self.net):
                raise NotFiniteError(explanation) from None
            raise


class Kernel(BaseKernel):
    """A network's kernel, for validated inputs with the channels and precision of `example`.

    Each use first refines any ODE solver for its inputs. The refined solver and any interpolation
    table are kept for later uses. `is_small` is as in `KernelPlan`.
    """

    def __init__(
        self,
        net: Sequential,
        example: Batch,
        kind: str = "nngp",
        *,
        is_small: bool = False,
    ) -> None:
        self.dtype, is_structured = example.dtype, isinstance(example, Inputs)
        self._plan = KernelPlan(
            net, is_ntk(kind), self.dtype, example.shape[1:], is_structured, is_small
        )
        self._has_solver = self._plan.evaluator.network.info.traits.solves
        #: The squared norms between which the solver's error is known to be small.
        self._verified_range = (math.inf, -math.inf)

    def create_plan(self, x1: Any, x2: Any) -> KernelPlan:
        """Return a plan that is accurate and fast for the pairs of these inputs."""
        self._adapt_plan(x1)
        self._refine_solver(*([x1] if x2 is x1 else [x1, x2]))
        plan, evaluator = self._plan, self._plan.evaluator
        table = evaluator.fit_table(x1, x2) if isinstance(evaluator, FlatEvaluator) else None
        if table is not plan.table:
            self._plan = replace(plan, table=table)
        return self._plan

    def compute_diagonal(self, x: Batch) -> Float[np.ndarray, " n"]:
        self._adapt_plan(x)
        self._refine_solver(x)
        return self._plan.compute_diagonal(x)

    def _adapt_plan(self, x: Batch) -> None:
        """Prepare for sequences with another length or structure than those of the last use."""
        shape, is_structured = x.shape[1:], isinstance(x, Inputs)
        if (shape, is_structured) != (self._plan.input_shape, self._plan.is_structured):
            self._plan = replace(self._plan, input_shape=shape, is_structured=is_structured)

    def _reads_on_device(self, size: int) -> bool:
        # Each accelerator holds all inputs, and a cluster receives them from the host.
        return get_active_cluster() is None and devices.has_capacity(size * devices.count_shards())

    def _create_block_function(self, x1: Any, x2: Any) -> BlockFunction:
        plan = self.create_plan(x1, x2)
        if get_active_cluster() is None:
            return plan.compute_block
        entry_count = count_pair_entries(plan.net, plan.input_shape)
        side = min(tiling.choose_chunk_side(entry_count, max(len(x1), len(x2))), _MAX_TASK_SIDE)
        tasks = DistributedMap(lambda pair: plan.compute_block(*pair), dtype=self.dtype)

        def compute_on_cluster(left: Any, right: Any, is_resident: bool) -> Resident:
            def load_inputs(tile: Tile) -> tuple[Any, Any]:
                first = left[tile.rows]
                return first, first if tile.is_diagonal else right[tile.columns]

            grid = TileGrid((len(left), len(right)), (side, side), left is right)
            if len(grid) == 1:
                return plan.compute_block(left, right, is_resident)
            return assemble_matrix(grid, tasks, plan.dtype, load=load_inputs)

        return compute_on_cluster

    def _refine_solver(self, *input_sets: Any) -> None:
        if not self._has_solver:
            return
        probes, (low, high) = [select_probes(x) for x in input_sets], self._verified_range
        norms = np.concatenate([_compute_squared_norms(x) for x in probes])
        if norms.min() >= low / 2 and norms.max() <= 2 * high:
            return
        coarse = self._plan

        def compute_gram(net: Sequential, x: Any) -> np.ndarray:
            plan = replace(coarse, net=net, table=None)
            return np.asarray(plan.compute_block(x, x))

        net = refine_until_converged(coarse.net, compute_gram, concatenate_batches(probes))
        if net is not coarse.net:
            self._plan = replace(coarse, net=net, table=None)
        self._verified_range = min(low, norms.min()), max(high, norms.max())


def _compute_squared_norms(x: Any) -> Float[np.ndarray, " n"]:
    with np.errstate(over="ignore"), use_precision():
        rows = as_inputs(x).x.reshape(len(x), -1)
        return np.asarray(get_namespace(rows).vecdot(rows, rows))


def select_probes(x: Any) -> Any:
    """Return rows that span the norms of `x`. Each against itself is a solver's hardest case."""
    order = np.argsort(_compute_squared_norms(x))
    with use_precision():
        return jax.device_get(x[order[np.linspace(0, len(x) - 1, _PROBE_COUNT).astype(int)]])


def refine_until_converged(
    net: Sequential, compute_gram: Callable[[Sequential, Any], np.ndarray], probes: Any
) -> Sequential:
    """Return the first refinement of `net` whose Gram matrix of `probes` the next one confirms.

    Raises:
        WidthwiseError: The kernel overflows, or a solver cannot be refined any further.
    """
    dtype = as_inputs(probes).x.dtype
    tolerance = max(_SOLVER_TOLERANCE, 100 * float(np.finfo(dtype).eps))

    def try_compute_gram(net: Sequential) -> np.ndarray | NotFiniteError:
        try:
            with use_precision(dtype):
                return compute_gram(net, probes)
        except NotFiniteError as error:
            return error

    finer = refine_solvers(net)
    results = list(map_tasks(try_compute_gram, [net, finer], dtype))
    while True:
        previous, current = results[-2:]
        if isinstance(current, NotFiniteError):
            if sum(isinstance(r, NotFiniteError) for r in results) >= _MAX_OVERFLOW_COUNT:
                raise current
        elif not isinstance(previous, NotFiniteError):
            scale = np.sqrt(np.abs(current.diagonal()))
            if np.all(np.abs(current - previous) <= tolerance * np.outer(scale, scale)):
                return net
        net, finer = finer, refine_solvers(finer)
        results.append(try_compute_gram(finer))


class FunctionKernel(BaseKernel):
    """A user's kernel function, whose results are validated."""

    def __init__(self, function: KernelFunction, dtype: np.dtype) -> None:
        self._function, self.dtype = function, dtype

    def compute_diagonal(self, x: Batch) -> Float[np.ndarray, " n"]:
        blocks = (np.asarray(x)[rows] for rows in split_range(len(x), _FUNCTION_DIAGONAL_SIDE))
        return np.concatenate([self._evaluate(block, block).diagonal() for block in blocks])

    def _create_block_function(self, x1: Any, x2: Any) -> BlockFunction:
        return lambda left, right, _: self._evaluate(left, right)

    def _evaluate(self, x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
        try:
            with use_precision(self.dtype):
                result = self._function(x1, x2)
        except (TypeError, ValueError) as error:
            raise WidthwiseError(
                "net must be a network, such as ww.mlp(), or a kernel function k(x1, x2); calling "
                f"{self._function!r} on two arrays failed: {error}"
            ) from error
        matrix = validation.validate_array("The kernel's result", result, self.dtype)
        if matrix.shape != (len(x1), len(x2)):
            raise WidthwiseError(
                f"The kernel function returned shape {matrix.shape} for {len(x1)} and {len(x2)} "
                "points. It must take two arrays of points and return the matrix between them."
            )
        if x2 is x1:
            tolerance = 1e-4 * np.abs(matrix).max()
            if np.abs(matrix - matrix.T).max() > tolerance or matrix.diagonal().min() < -tolerance:
                raise WidthwiseError(
                    "The kernel function is not a covariance: k(x, x) must be symmetric, with no "
                    "negative entry on its diagonal."
                )
        # The factorization overwrites its input, which the function may still hold.
        return matrix.copy()


def kernel(
    net: Sequential,
    x: ArrayLike | Inputs,
    x2: ArrayLike | Inputs | None = None,
    *,
    kind: str = "nngp",
    dtype: DTypeLike = np.float64,
) -> Float[np.ndarray, "n n2"]:
    """Compute a network's infinite-width kernel, in tiles, on all devices or on the active cluster.

    Args:
        net: The network.
        x: Inputs of shape (n, *features). Images are channels-last.
        x2: Inputs of shape (n2, *features). Default: `x`.
        kind: "nngp" for the prior covariance of one output, or "ntk" for the neural tangent
            kernel. Default: "nngp".
        dtype: float64 or float32. Default: float64.

    Returns:
        The kernel, of shape (n, n2). Without `x2` it is exactly symmetric.

    Raises:
        WidthwiseError: The inputs are invalid, the network has no such kernel, or the kernel
            overflows or does not fit in memory.

    Examples:
        >>> ww.kernel(ww.mlp(), np.array([[1.0, 0.0], [0.0, 1.0]])).round(3)
        array([[1.2  , 0.502],
               [0.502, 1.2  ]])
    """
    net, dtype = validate_network(net), validate_dtype(dtype)
    first, second = validate_input_pair(net, x, x2, "x2", dtype, is_resident=True)
    # Symmetry halves the work. For a stochastic layer, equal rows are still distinct examples.
    if not (second is first or isinstance(first, Inputs) or net.traits.reads_same_example):
        with use_precision(dtype):
            second = first if get_namespace(first).array_equal(first, second) else second
    is_small = max(len(first), len(second)) <= evaluators.SMALL_TILE_SIDE
    return Kernel(net, first, kind, is_small=is_small)(first, second)
