"""Products with a model's Jacobian: the linearised model, and the NTK times a vector."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core import validation
from widthwise.core.compilation import bounded_jit
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import pad_to_shape, split_range
from widthwise.core.precision import use_precision, validate_dtype
from widthwise.core.progress import track_progress
from widthwise.training import models
from widthwise.training.jacobian_factors import choose_block_size
from widthwise.training.models import Apply, BoundModel, ModelFunction, RowArrays
from widthwise.training.row_independence import (
    CoupledRowsError,
    analyze_model,
    apply_to_batch,
    require_independent_rows,
    select_probe_rows,
)


def linearize_model(apply: Apply, params: PyTree) -> Apply:
    """Return a model's first-order Taylor expansion in its parameters.

    Its empirical NTK at any parameters is the model's at `params`.

    Args:
        apply: The model, `apply(params, x)`.
        params: The pytree of parameters to expand around.

    Returns:
        The function f(new_params, x) = apply(params, x) + J(x) (new_params − params). It is pure,
        follows JAX's precision setting, and works under `jax.jit`, `jax.grad` and `jax.vmap`.

    Raises:
        WidthwiseError: `params` has no floating-point array. The result raises it if the arrays of
            `new_params` have other shapes.

    Examples:
        >>> linear = ww.linearize_model(lambda w, x: w**2 * x, 1.0)
        >>> linear(1.5, jnp.array([1.0, 2.0])).tolist()
        [2.0, 4.0]
    """
    models.require_callable("apply", apply, "params, x")
    origin = models.split_parameters(params)

    def apply_linearized(new_params: PyTree, x: Any) -> Any:
        weights = models.split_parameters(new_params).weights
        actual, expected = (list(map(jnp.shape, w)) for w in (weights, origin.weights))
        if actual != expected:
            raise WidthwiseError(
                f"The new parameters have arrays of the shapes {actual}, but the model was "
                f"linearised at {expected}. Pass a pytree like the original params."
            )
        steps = [jnp.subtract(new, old) for new, old in zip(weights, origin.weights, strict=True)]
        start = [jnp.asarray(w, s.dtype) for w, s in zip(origin.weights, steps, strict=True)]

        def evaluate(weights: list) -> Any:
            return apply(models.merge_parameters(origin._replace(weights=weights)), x)

        return jax.tree.map(jnp.add, *_compute_jvp(evaluate, start, steps))

    return apply_linearized


def _compute_jvp(
    function: Callable[[list], Any], weights: list, direction: list
) -> tuple[Any, Any]:
    """Return `jax.jvp`'s result by reverse mode, which also supports `jax.custom_vjp`."""
    outputs, pull_back = jax.vjp(function, weights)
    return outputs, jax.vjp(pull_back, outputs)[1]((direction,))[0]


def compute_ntk_vector_product(
    apply: Apply,
    params: PyTree,
    x: PyTree,
    x2: PyTree | None = None,
    *,
    vector: ArrayLike,
    full: bool = False,
    dtype: DTypeLike = np.float64,
) -> Float[np.ndarray, " n *outputs"]:
    """Multiply the empirical NTK by a vector, in time and memory that are linear in the points.

    Args:
        apply: The model, as in `compute_empirical_ntk`.
        params: Its parameters.
        x: The inputs, with n rows.
        x2: Other inputs, with n2 rows. Default: `x`.
        vector: Of shape (n2,), or (n2, columns) for several vectors. With `full`, of shape
            (n2, *outputs).
        full: Whether to use the NTK between all pairs of outputs, which takes one backward and one
            forward pass. Its mean over the outputs takes those for each output. Default: False.
        dtype: The precision, float64 or float32. Default: float64.

    Returns:
        The product, with n rows and the other axes of `vector`.

    Raises:
        WidthwiseError: `vector` has another shape, or as in `compute_empirical_ntk`.

    Examples:
        >>> x = np.array([[1.0, 0.0], [1.0, 2.0]])
        >>> ww.compute_ntk_vector_product(lambda w, x: x @ w, np.ones(2), x, vector=[1.0, 1.0])
        array([2., 6.])
    """
    dtype = validate_dtype(dtype)
    left, right = models.validate_row_pair(apply, x, x2, "x2", dtype)
    vector = validation.validate_array("vector", vector, dtype)
    with use_precision(dtype):
        model, row_count = models.bind_model(apply, params, left, dtype), max(len(left), len(right))
        try:
            analysis = analyze_model(model.function, len(left))
            for rows in (left,) if right is left else (left, right):
                require_independent_rows(model, analysis, select_probe_rows(rows))
            output_shape = analysis.output_shape
            block_size = choose_block_size(model, 2 * analysis.program.activation_count, row_count)
        except CoupledRowsError:
            if x2 is not None:
                raise
            output_shape, block_size = (
                models.infer_output_shape(model.function, row_count),
                row_count,
            )
        expected = (len(right), *(output_shape if full else vector.shape[1:2]))
        if vector.shape != expected:
            raise WidthwiseError(
                f"vector has shape {vector.shape}, but with full={full} it must have shape "
                f"{expected}: one row for each point of {'x' if x2 is None else 'x2'}."
            )
        ntk = TangentOperator(model, left, right, math.prod(output_shape), block_size)
        columns = vector.reshape(len(vector), -1)
        result = ntk.multiply(columns) if full else ntk.multiply_mean(columns)
    return models.require_finite_kernel(result.reshape(len(left), *vector.shape[1:]))


class TangentOperator:
    """The NTK J(left) J(right)ᵀ as an operator. The model gets `block_size` rows at a time."""

    def __init__(
        self,
        model: BoundModel,
        left: RowArrays,
        right: RowArrays,
        output_count: int,
        block_size: int,
    ) -> None:
        self._model, self._left, self._right = model, left, right
        self._output_count, self._block_size = output_count, block_size

    def multiply(self, vector: Float[np.ndarray, "n2 outputs"]) -> Float[np.ndarray, "n1 outputs"]:
        """Return the product of the full NTK with `vector`."""
        (function, weights, constants), size = self._model, self._block_size

        def pull_back(rows: slice) -> list:
            batch, cotangent = (
                self._right.select_block(rows, size),
                pad_to_shape(vector[rows], size),
            )
            return jax.block_until_ready(
                _pull_back(function, size, weights, constants, batch, cotangent)
            )

        with models.explain_model_error(function.dtype):
            gradients = map(pull_back, split_range(len(self._right), size))
            direction = reduce(partial(jax.tree.map, operator.add), gradients)
            batches = (self._left.select_block(r, size) for r in split_range(len(self._left), size))
            parts = [
                np.asarray(_push_forward(function, size, weights, constants, batch, direction))
                for batch in batches
            ]
        return np.concatenate(parts)[: len(self._left)]

    def multiply_mean(self, vectors: Float[np.ndarray, "n2 k"]) -> Float[np.ndarray, "n1 k"]:
        """Return the product of the NTK's mean over the outputs with each column of `vectors`."""
        result = np.zeros((len(self._left), vectors.shape[1]), vectors.dtype)
        count = self._output_count
        with track_progress("Empirical NTK") as report:
            for index, (column, output) in enumerate(np.ndindex(vectors.shape[1], count)):
                vector = vectors[:, column, None] * (np.arange(count) == output)
                result[:, column] += self.multiply(vector)[:, output] / count
                report((index + 1) / (vectors.shape[1] * count))
        return result

    def compute_matrix(self, is_full: bool) -> Float[np.ndarray, "n1 n2 kept kept"]:
        """Return the NTK between all pairs of outputs, or their mean, one column at a time."""
        row_count, count, dtype = len(self._right), self._output_count, self._model.function.dtype
        if not is_full:
            return self.multiply_mean(np.eye(row_count, dtype=dtype))[..., None, None]
        result = np.empty((len(self._left), row_count, count, count), dtype)
        with track_progress("Empirical NTK") as report:
            for index, (row, output) in enumerate(np.ndindex(row_count, count)):
                vector = np.eye(1, row_count * count, index, dtype).reshape(row_count, count)
                result[:, row, :, output] = self.multiply(vector)
                report((index + 1) / vector.size)
        return result


@bounded_jit(0, 1)
def _pull_back(
    function: ModelFunction,
    row_count: int,
    weights: list,
    constants: list,
    batch: list,
    cotangent: Float[Array, "rows outputs"],
) -> list:
    _, pull_back = jax.vjp(lambda w: apply_to_batch(function, w, constants, batch), weights)
    return pull_back(cotangent)[0]


@bounded_jit(0, 1)
def _push_forward(
    function: ModelFunction,
    row_count: int,
    weights: list,
    constants: list,
    batch: list,
    direction: list,
) -> Float[Array, "rows outputs"]:
    return _compute_jvp(
        lambda w: apply_to_batch(function, w, constants, batch), weights, direction
    )[1]
