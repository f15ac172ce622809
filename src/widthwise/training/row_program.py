"""A model's computation on one row, as a flat list of JAX primitives that can be instrumented."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params, primitives
from jaxtyping import Array

from widthwise.core.compilation import trace_function
from widthwise.training.models import ModelFunction

# Calls that do not change their body's values or derivatives.
_INLINED_PRIMITIVES = (primitives.jit_p, primitives.remat_p, primitives.closed_call_p)


@dataclass(eq=False)
class ProgramValue:
    """A variable of a `RowProgram`. A jaxpr's own variables repeat if it is inlined twice."""

    shape: tuple[int, ...]
    dtype: Any

    @property
    def size(self) -> int:
        """The number of entries."""
        return math.prod(self.shape)


@dataclass(eq=False)
class Operation:
    """One application of a primitive."""

    primitive: Any
    params: dict[str, Any]
    inputs: list[ProgramValue]
    outputs: list[ProgramValue]


class RowProgram:
    """The operations of `function` on a batch of one row, with nested calls inlined.

    Attributes:
        weights: The values of the function's first argument.
        output: The value of its result.
        consumers: For each value, the operations that read it, with the index of the operand.
        activation_count: About how many numbers that depend on the row the operations produce.
        epsilon: The machine epsilon of the least precise floating-point value.
    """

    def __init__(self, function: ModelFunction) -> None:
        jaxpr = trace_function(function.call, *function.create_arguments(1))
        self._operations: list[Operation] = []
        self._literals: dict[ProgramValue, Any] = {}
        self._arguments = list(map(_create_value, jaxpr.in_avals))
        self.weights = self._arguments[: len(function.weights)]
        (self.output,) = self._inline(jaxpr, self._arguments)
        self.consumers: dict[ProgramValue, list[tuple[Operation, int]]] = defaultdict(list)
        row_values = set(self._arguments[-len(function.row) :])
        self.activation_count, dtypes = sum(value.size for value in row_values), {function.dtype}
        for operation in self._operations:
            for index, value in enumerate(operation.inputs):
                self.consumers[value].append((operation, index))
            dtypes.update(value.dtype for value in operation.outputs)
            if not row_values.isdisjoint(operation.inputs):
                row_values.update(operation.outputs)
                self.activation_count += sum(value.size for value in operation.outputs)
                self.activation_count += _count_loop_values(operation.params)
        floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
        self.epsilon = max(float(jnp.finfo(dtype).eps) for dtype in floats)

    def evaluate(
        self, arguments: list, perturbations: Mapping[ProgramValue, Array]
    ) -> dict[ProgramValue, Array]:
        """Return all values for flat `arguments`, with `perturbations` added to some of them."""
        values = self._literals | dict(zip(self._arguments, arguments, strict=True))
        for operation in self._operations:
            results = _evaluate_operation(operation, [values[v] for v in operation.inputs])
            for value, result in zip(operation.outputs, results, strict=True):
                values[value] = result + perturbations[value] if value in perturbations else result
        return values

    def _inline(self, closed: Any, arguments: list[ProgramValue]) -> list[ProgramValue]:
        """Append the operations of a jaxpr, and return the values of its results."""
        jaxpr = getattr(closed, "jaxpr", closed)
        scope = dict(zip(jaxpr.invars, arguments, strict=True))

        def add_literal(variable: Any, constant: Any) -> ProgramValue:
            self._literals[value := _create_value(variable.aval)] = constant
            return value

        def read(atom: Any) -> ProgramValue:
            return add_literal(atom, atom.val) if isinstance(atom, Literal) else scope[atom]

        for variable, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            scope[variable] = add_literal(variable, constant)
        for equation in jaxpr.eqns:
            inputs, params = list(map(read, equation.invars)), equation.params
            if equation.primitive in _INLINED_PRIMITIVES:
                outputs = self._inline(params.get("jaxpr") or params["call_jaxpr"], inputs)
            else:
                outputs = [_create_value(variable.aval) for variable in equation.outvars]
                self._operations.append(Operation(equation.primitive, params, inputs, outputs))
            scope.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))


def _create_value(aval: Any) -> ProgramValue:
    return ProgramValue(getattr(aval, "shape", ()), getattr(aval, "dtype", np.dtype(bool)))


def _count_loop_values(params: dict[str, Any]) -> int:
    """Return how many numbers the nested jaxprs produce, over all steps of a scan."""
    count = 0
    for equation in (e for jaxpr in jaxprs_in_params(params) for e in jaxpr.eqns):
        count += sum(_create_value(variable.aval).size for variable in equation.outvars)
        count += _count_loop_values(equation.params)
    return count * params.get("length", 1)


def _evaluate_operation(operation: Operation, operands: list) -> list:
    primitive, params = operation.primitive, operation.params
    is_maximum = primitive is primitives.reduce_window_max_p
    if is_maximum or primitive is primitives.reduce_window_sum_p:
        window = tuple(params["window_dimensions"])
        is_dense = set(params["base_dilation"]) | set(params["window_dilation"]) == {1}
        if is_dense and tuple(params["window_strides"]) == window and not np.any(params["padding"]):
            return [_pool_disjoint_windows(operands[0], window, is_maximum)]
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _pool_disjoint_windows(x: Array, window: tuple[int, ...], is_maximum: bool) -> Array:
    """Return `reduce_window`'s result in a form whose gradient is a broadcast, not a scatter."""
    axes = [(length // size, size) for length, size in zip(x.shape, window, strict=True)]
    x = x[tuple(slice(count * size) for count, size in axes)].reshape(np.ravel(axes))
    window_axes = tuple(range(1, x.ndim, 2))
    if is_maximum:
        # As in `reduce_window`, the first of equal maxima gets the whole gradient.
        size = math.prod(window)
        offsets = np.expand_dims(np.arange(size).reshape(window), tuple(range(0, x.ndim, 2)))
        is_smaller = x < x.max(window_axes, keepdims=True)
        first = jnp.where(is_smaller, size, offsets).min(window_axes, keepdims=True)
        x = jnp.where((offsets == first) | jnp.isnan(x), x, jnp.zeros((), x.dtype))
    return x.sum(window_axes, dtype=x.dtype)
