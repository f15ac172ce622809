"""Checking that a model maps each row on its own, as computing in tiles requires."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from widthwise.core.compilation import MAX_CACHED_STRUCTURES, bounded_jit
from widthwise.core.errors import WidthwiseError
from widthwise.training.linear_layers import LinearLayer, find_linear_layers
from widthwise.training.models import (
    BoundModel,
    ModelFunction,
    RowArrays,
    explain_model_error,
    infer_output_shape,
)
from widthwise.training.row_program import RowProgram

_PROBE_ROW_COUNT = 8


class CoupledRowsError(WidthwiseError):
    """A model's result for a row depends on the batch."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "apply's result for a row depends on the other rows, on their number or on the row's "
            "index, as with batch normalisation in training mode or with dropout. Its kernel is "
            "then defined only within one batch. Use the model's inference mode, or join all "
            "points in x and call ww.compute_empirical_ntk without x2."
        )


@dataclass(eq=False)
class ModelAnalysis:
    """The structure of a model that can be traced on one row."""

    program: RowProgram
    layers: list[LinearLayer]
    #: The indices of the weights whose Jacobians come from automatic differentiation.
    other_indices: list[int]
    #: The shape of one row's outputs.
    output_shape: tuple[int, ...]
    #: Whether its gradients on a batch have matched those on the batch's single rows.
    is_verified: bool = False

    @property
    def output_count(self) -> int:
        """The number of outputs for each row."""
        return math.prod(self.output_shape)

    @property
    def tolerance(self) -> float:
        """The relative difference that rounding explains. In float32 it can flip a ReLU."""
        epsilon = self.program.epsilon
        return epsilon ** (0.5 if epsilon < np.finfo(np.float32).eps else 0.3)


def analyze_model(function: ModelFunction, row_count: int) -> ModelAnalysis:
    """Return the model's structure, or raise `CoupledRowsError` if it needs `row_count` rows."""
    try:
        return _analyze_function(function)
    except WidthwiseError:
        infer_output_shape(function, row_count)
        if row_count == 1:
            raise
        raise CoupledRowsError from None


@lru_cache(maxsize=MAX_CACHED_STRUCTURES)
def _analyze_function(function: ModelFunction) -> ModelAnalysis:
    # One row does not give the shape, since the model may squeeze it.
    output_shape = infer_output_shape(function, _PROBE_ROW_COUNT)
    with explain_model_error(function.dtype):
        program = RowProgram(function)
    if program.output.size != math.prod(output_shape):
        raise CoupledRowsError
    return ModelAnalysis(program, *find_linear_layers(program), output_shape)


def select_probe_rows(rows: RowArrays) -> list[np.ndarray]:
    """Return a fixed number of evenly spaced rows."""
    return rows[np.linspace(0, len(rows) - 1, _PROBE_ROW_COUNT).round().astype(int)].leaves


def verify_model(model: BoundModel, analysis: ModelAnalysis, *row_sets: RowArrays) -> None:
    """Compare the gradients on a few rows, unless an earlier call has verified this model."""
    if not analysis.is_verified:
        for rows in row_sets:
            require_independent_rows(model, analysis, select_probe_rows(rows))
        analysis.is_verified = max(map(len, row_sets)) > 1


def require_independent_rows(
    model: BoundModel, analysis: ModelAnalysis, batch: list, *, compare_gradients: bool = True
) -> None:
    """Raise `CoupledRowsError` unless `batch` gives its single rows' gradient or outputs."""
    function, size = model.function, len(batch[0])
    cotangent = np.random.default_rng(0).standard_normal((size, analysis.output_count))
    cotangents = [cotangent.astype(function.dtype)] if compare_gradients else []
    with explain_model_error(function.dtype):
        difference, norm = _compare_with_rows(function, size, *model[1:], batch, cotangents)
    # A model with NaN passes, since its kernel then gets a more precise error.
    if float(difference) > analysis.tolerance * float(norm):
        raise CoupledRowsError


def apply_to_each_row(
    function: ModelFunction, weights: list, constants: list, batch: list
) -> Float[Array, "rows outputs"]:
    """Return the flat outputs of each row of `batch`, taken as a batch of its own."""

    def apply_to_row(row: list) -> Array:
        return function.call(weights, constants, [leaf[None] for leaf in row]).ravel()

    return jax.vmap(apply_to_row)(batch)


def apply_to_batch(
    function: ModelFunction, weights: list, constants: list, batch: list
) -> Float[Array, "rows outputs"]:
    """Return the flat outputs of each row of `batch`."""
    return function.call(weights, constants, batch).reshape(len(batch[0]), -1)


@bounded_jit(0, 1)
def _compare_with_rows(
    function: ModelFunction,
    row_count: int,
    weights: list,
    constants: list,
    batch: list,
    cotangents: list,
) -> tuple[Array, Array]:
    """Return the norms of the difference and of the rows' result: outputs, without `cotangents`."""
    results = []
    for apply in (apply_to_batch, apply_to_each_row):
        evaluate = partial(apply, function, constants=constants, batch=batch)
        results.append(
            jax.vjp(evaluate, weights)[1](*cotangents)[0] if cotangents else [evaluate(weights)]
        )
    difference = sum(jnp.sum((a - b) ** 2) for a, b in zip(*results, strict=True))
    return jnp.sqrt(difference), jnp.sqrt(sum(jnp.sum(part**2) for part in results[1]))
