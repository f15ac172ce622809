"""The posterior at infinite width: a prior's kernel, its factorisations, and batched prediction."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from widthwise.core import devices, validation
from widthwise.core.devices import Resident
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import split_range
from widthwise.core.precision import use_precision
from widthwise.core.progress import track_progress, track_subtask
from widthwise.core.resources import clip_to_available_memory, require_memory
from widthwise.core.results import Prediction
from widthwise.gp import regression
from widthwise.gp.noise import Noise, format_noise, group_outputs, varies_by_point
from widthwise.gp.regression import GaussianProcess
from widthwise.gp.solver import BlockFunction, SingularMatrixError, Solver
from widthwise.kernels.matrix import BaseKernel, FunctionKernel, Kernel, KernelFunction
from widthwise.kernels.precomputed import IndexedKernel, PrecomputedKernel
from widthwise.kernels.store import StoreBackedKernel, StoredKernel
from widthwise.layers.base import Layer
from widthwise.layers.batches import convert_batch, join_channels
from widthwise.layers.inputs import Batch, Inputs
from widthwise.layers.network import (
    Sequential,
    require_compatible,
    validate_network,
    validate_resident_inputs,
)

# The least size of a batch of test points, in entries of its kernel or of its inputs.
_MIN_BATCH_ENTRIES = 2**21
_FLOAT32_CHECK_ROW_COUNT = 8
# A fifth of the 5% that `posterior` guarantees, since the check sees only a sample of the errors.
_FLOAT32_TOLERANCE = 0.01
# Refinement leaves the kernel's own rounding, so it reduces the residuals by at most about this.
_MAX_REFINEMENT_GAIN = 10

type Prior = Sequential | KernelFunction | PrecomputedKernel
type _Targets = Float[np.ndarray, " n *outputs"]


class LimitPosterior:
    """The state of a `Posterior`, with one GP for each group of outputs that have equal noise.

    Args:
        net: The validated prior.
        x: The validated training inputs.
        y: The validated targets.
        noise: A result of `validate_noise`.
        solvers: For each group, the factorisation of all rows, or of the first rows only. Default:
            none.
        stored: A stored kernel to read.
        column_names: The names of the features, if the inputs were a data frame.
    """

    def __init__(
        self,
        net: Prior,
        x: Batch,
        y: _Targets,
        noise: Noise,
        *,
        solvers: Sequence[Solver] | None = None,
        stored: StoredKernel | None = None,
        column_names: list[str] | None = None,
    ) -> None:
        self.net, self._x, self.y, self.noise = net, x, y, noise
        self._stored, self._column_names = stored, column_names
        self._groups, targets = group_outputs(noise, y[0].size), y.reshape(len(y), -1)
        try:
            solvers = self._factorize_kernel() if solvers is None else self._extend(solvers)
        except SingularMatrixError as error:
            raise WidthwiseError(self._explain_singular_row(error.row)) from None
        self._processes = [
            GaussianProcess(solver, targets.take(group.columns, axis=1), group.noise)
            for solver, group in zip(solvers, self._groups, strict=True)
        ]

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties from copies and pickles, since they hold compiled code."""
        state = {key: value for key, value in vars(self).items() if not hasattr(type(self), key)}
        return state | {"_x": convert_batch(self._x)}

    @property
    def _process(self) -> GaussianProcess:
        """The first group's GP, which has all outputs if they share their noise."""
        return self._processes[0]

    @property
    def _test_noise(self) -> Noise | None:
        """The noise of a new observation, or None if it is unknown."""
        return None if varies_by_point(self.noise) else self.noise

    @cached_property
    def _kernel(self) -> BaseKernel:
        if self._stored is not None:
            return StoreBackedKernel(validate_network(self.net), self._x, self._stored)
        return _create_kernel(self.net, self._x)

    def _factorize_kernel(self) -> list[Solver]:
        size, dtype = len(self._x), self._x.dtype
        # Binding may solve ODEs or fit a table, so the capacity is checked first.
        regression.require_solver_capacity(size, dtype)
        compute_block = self._bind_training_kernel(size**2)
        return [regression.create_solver(compute_block, size, g.noise, dtype) for g in self._groups]

    def _extend(self, solvers: Sequence[Solver]) -> Sequence[Solver]:
        size = len(self._x)
        if not (missing_count := size - len(solvers[0].factor_diagonal)):
            return solvers
        compute_block = self._bind_training_kernel(size * missing_count)
        with use_precision(self._x.dtype):
            return [
                regression.extend_solver(solver, compute_block, size, group.noise)
                for solver, group in zip(solvers, self._groups, strict=True)
            ]

    def _bind_training_kernel(self, entry_count: int) -> BlockFunction:
        """Return the kernel's blocks. Several groups share them, if `entry_count` entries fit."""
        compute_block = self._kernel.bind(self._x, self._x).compute_block
        size = (len(self._groups) + 2) * entry_count * self._x.dtype.itemsize
        if len(self._groups) == 1 or clip_to_available_memory(size) < size:
            return compute_block
        blocks: dict[tuple[int, ...], np.ndarray] = {}

        def copy_block(rows: slice, columns: slice) -> np.ndarray:
            if (key := (rows.start, rows.stop, columns.start, columns.stop)) not in blocks:
                blocks[key] = np.asarray(compute_block(rows, columns))
            return blocks[key].copy()

        return copy_block

    def _predict_mean(self, x_test: Batch) -> Float[np.ndarray, " n_test *outputs"]:
        means = self._map_test_batches(x_test, lambda cross, _: self._compute_mean(cross))
        return np.concatenate(means)

    def _predict_limit(self, x_test: Batch, has_covariance: bool = False) -> Prediction:
        """Return the prediction at infinite width."""

        def predict_batch(cross: Resident, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
            mean, prior = self._compute_mean(cross), self._kernel.compute_diagonal(batch)
            variances = [each.predict_variance(cross, prior)[:, None] for each in self._processes]
            return mean, self._merge_outputs(variances)

        batches = zip(*self._map_test_batches(x_test, predict_batch), strict=True)
        mean, variance = map(np.concatenate, batches)
        covariance = self._predict_covariance(x_test) if has_covariance else None
        errors = np.zeros_like(mean), np.zeros_like(mean)
        return Prediction(mean, variance, *errors, "gp", self._test_noise, covariance)

    def _predict_covariance(self, x_test: Batch) -> Float[np.ndarray, "n n ..."]:
        """Return the covariance, with the axes of the outputs too if they differ in noise."""
        test_count, is_shared = len(x_test), len(self._groups) == 1
        column_count = len(self._x) + test_count * (1 if is_shared else self.y[0].size)
        size = 3 * test_count * column_count * x_test.dtype.itemsize
        subject = f"The covariance of {test_count:,} test points"
        require_memory(size, subject, "Pass fewer test points at a time.")
        cross = self._kernel.compute_matrix(x_test, self._x, is_resident=devices.has_capacity(size))
        with use_precision(self._x.dtype):
            prior = self._kernel(x_test, x_test)
            parts = [process.predict_covariance(cross, prior) for process in self._processes]
        if is_shared:
            return parts[0]
        merged = self._merge_outputs([part.reshape(-1, 1) for part in parts])
        return merged.reshape(test_count, test_count, *self.y.shape[1:])

    def _compute_mean(self, cross: Resident) -> _Targets:
        return self._merge_outputs([process.predict_mean(cross) for process in self._processes])

    def _map_test_batches[T](self, x_test: Batch, function: Callable[..., T]) -> list[T]:
        """Call `function` on each batch's kernel with the training points, and on the batch."""
        matrix = self._kernel.bind(x_test, self._x)
        results, batch_size = [], min(process.solver.max_rhs_count for process in self._processes)
        if x_test.ndim == 2:
            # Each switch between the kernel's threads and BLAS's takes as long as a small batch.
            batch_size = max(batch_size, _MIN_BATCH_ENTRIES // max(self._x.shape))
        with track_progress("Predicting") as report, use_precision(self._x.dtype):
            for rows in split_range(len(x_test), batch_size):
                with track_subtask(report, rows.start / len(x_test), rows.stop / len(x_test)):
                    results.append(function(matrix.compute_block(rows), x_test[rows]))
        return results

    def _merge_outputs(self, parts: Sequence[np.ndarray]) -> _Targets:
        """Return an array like `y`, from each group's columns or their one shared column."""
        merged = np.empty((len(parts[0]), self.y[0].size), self.y.dtype)
        for part, group in zip(parts, self._groups, strict=True):
            merged[:, group.columns] = part
        return merged.reshape(len(merged), *self.y.shape[1:])

    def _validate_test_inputs(self, x_test: ArrayLike | Inputs) -> Any:
        return convert_batch(self._validate_resident_inputs(x_test))

    def _validate_resident_inputs(self, x: ArrayLike | Inputs, name: str = "x_test") -> Any:
        validation.require_same_columns(name, x, self._column_names)
        inputs = validate_prior_inputs(self.net, x, name, self._x.dtype)
        if isinstance(self.net, Layer):
            require_compatible(self.net, name, inputs, self._x)
        else:
            validation.require_same_features(name, inputs, self._x)
        return inputs

    def _control_rounding(self, x: Batch, y: _Targets) -> bool:
        """Return whether this posterior is accurate on a few rows of the float64 data `x`, `y`.

        Its weights are refined in float64 first, if that can make it so.
        """
        targets = y.reshape(len(y), -1)
        return all(
            self._control_process_rounding(process, x, targets[:, group.columns])
            for process, group in zip(self._processes, self._groups, strict=True)
        )

    def _control_process_rounding(self, process: GaussianProcess, x: Batch, y: _Targets) -> bool:
        """Apply `_control_rounding` to one group.

        A prediction that weights the targets by w has a variance of at least about v |w|², for the
        least conditional variance v of a training point. So errors in the residuals and in the
        kernel are measured against v.
        """
        deviations = process.solver.factor_diagonal
        random_rows = np.random.default_rng(0).integers(len(x), size=_FLOAT32_CHECK_ROW_COUNT - 2)
        rows = np.unique([*random_rows, deviations.argmin(), deviations.argmax()])
        with use_precision():
            exact = self._compute_training_rows(_create_kernel(self.net, x), x, rows)
            rounded = self._compute_training_rows(self._kernel, self._x, rows)
        rounding_error = np.finfo(self._x.dtype).eps * np.abs(exact).max()
        kernel_error = max(np.abs(rounded - exact).max(), rounding_error)
        if kernel_error > _FLOAT32_TOLERANCE * deviations.min() ** 2:
            return False

        def compute_residual_ratio() -> float:
            weights = process.weights.astype(np.float64)
            noise_term = np.reshape(process.noise, (-1, 1)) * weights
            residuals = y[rows] - exact @ weights - noise_term[rows]
            return float(np.abs(residuals).max() / (_FLOAT32_TOLERANCE * deviations.min()))

        if 1 < compute_residual_ratio() <= _MAX_REFINEMENT_GAIN:
            process.refine_weights(self._kernel.bind(self._x, self._x).compute_block)
        return compute_residual_ratio() <= 1

    def _compute_training_rows(self, kernel: BaseKernel, x: Batch, rows: np.ndarray) -> np.ndarray:
        """Return these `rows` of the kernel of `x` with itself."""
        values = np.array(kernel.bind(x[rows], x).compute_block())
        if isinstance(self.net, Layer) and self.net.traits.reads_same_example:
            values[np.arange(len(rows)), rows] = kernel.compute_diagonal(x[rows])
        return values

    def _explain_singular_row(self, row: int) -> str:
        """Return the error message for a factorisation that failed at `row`."""
        x, dtype = convert_batch(self._x), self._x.dtype
        values = join_channels(x[: row + 1]).reshape(row + 1, -1)
        cause = f"In this kernel, row {row} of x is a linear combination of the rows before it"
        if (is_duplicate := (values[:row] == values[row]).all(axis=1)).any():
            cause = f"Rows {is_duplicate.argmax()} and {row} of x are equal"
        kernel_scale = float(self._kernel.compute_diagonal(x).max()) or 1.0
        min_noise = 100 * len(x) * float(np.finfo(dtype).eps) * kernel_scale
        return (
            f"{cause} (counting from 0), so with noise={format_noise(self.noise)} the kernel is "
            f"singular in {dtype}. Pass more noise, at least "
            f"{max(min_noise, 10 * np.min(self.noise)):.0e}."
        )


def validate_prior(net: object) -> Prior:
    """Return a user's kernel function, kernel matrix or network as a `Prior`."""
    if callable(net) and not isinstance(net, Layer | type):
        return net
    if len(getattr(net, "shape", ())) == 2:
        return PrecomputedKernel(net)  # type: ignore[arg-type]
    return validate_network(net)


def validate_prior_inputs(net: Prior, x: Any, name: str, dtype: np.dtype) -> Any:
    """Return a user's inputs as the resident `Batch` that the kernel of `net` takes."""
    if isinstance(net, Layer):
        return validate_resident_inputs(net, x, name, dtype)
    x = validation.validate_array(name, x, dtype)
    return x[:, None] if x.ndim == 1 else x


def _create_kernel(net: Prior, x: Batch) -> BaseKernel:
    if isinstance(net, PrecomputedKernel):
        return IndexedKernel(net, x.dtype)
    return Kernel(net, x) if isinstance(net, Layer) else FunctionKernel(net, x.dtype)
