"""Finding the dense, convolutional and embedding layers in a `RowProgram`.

A weight W that is read only by products y_t = a_t W has the gradient Σ_t a_t ⊗ g_t, where g_t is
the cotangent of y_t. The index t runs over positions and over all uses of a shared weight. See
Novak, Sohl-Dickstein and Schoenholz, "Fast Finite Width Neural Tangent Kernel" (2022).
"""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives
from jaxtyping import Array, Float, Int

from widthwise.training.row_program import Operation, ProgramValue, RowProgram

#: Scalars, each with the exponent 1 or −1, whose product is a scale factor.
Scales = tuple[tuple[ProgramValue, int], ...]
Values = Mapping[ProgramValue, Array]

# They permute entries, if they keep the size and the type.
_PERMUTATIONS = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "rev"}
_COPIES = {"convert_element_type", "copy", "name"}


class WeightUse(NamedTuple):
    """An operation that reads a scaled weight as one of its operands."""

    operation: Operation
    operand_index: int
    scales: Scales


class LayerCall(NamedTuple):
    """A value that is a sum of terms, among them the products of `uses`."""

    output: ProgramValue
    #: A shape of the output, in which the weights supply `unit_axes`. The others are positions.
    shape: tuple[int, ...]
    unit_axes: tuple[int, ...]
    uses: tuple[WeightUse, ...]


@dataclass(frozen=True)
class LinearLayer:
    """All calls of one shared weight, or one call with all its weights and biases."""

    calls: tuple[LayerCall, ...]
    #: The length of each a_t.
    fan_in: int

    @cached_property
    def unit_count(self) -> int:
        """The length of each g_t."""
        return math.prod(self.calls[0].shape[axis] for axis in self.calls[0].unit_axes)

    @cached_property
    def position_count(self) -> int:
        """The number of terms in the sum over t."""
        return sum(call.output.size for call in self.calls) // self.unit_count

    @cached_property
    def is_lookup(self) -> bool:
        """True for an embedding. Each a_t is then one-hot, and is represented by its index."""
        return self.calls[0].uses[0].operation.primitive is primitives.gather_p

    def list_operands(self) -> list[ProgramValue]:
        """Return the values that `compute_inputs` and `arrange_cotangents` read."""
        uses = [use for call in self.calls for use in call.uses]
        scales = [value for use in uses for value, _ in use.scales]
        return scales + [use.operation.inputs[1 - use.operand_index] for use in uses]

    def compute_inputs(self, values: Values) -> Float[Array, "positions fan_in"]:
        """Return each a_t. The scales are included, except in a lookup."""

        def compute(use: WeightUse) -> Array:
            inputs = _compute_use_inputs(use, values)
            return inputs if self.is_lookup else inputs * _multiply_scales(use.scales, values)

        return jnp.vstack([jnp.hstack(list(map(compute, call.uses))) for call in self.calls])

    def arrange_cotangents(
        self, values: Values, cotangents: Values
    ) -> Float[Array, "positions units"]:
        """Return each g_t, from the cotangents of the calls' outputs."""

        def arrange(call: LayerCall) -> Array:
            matrix = _move_axes_to_columns(
                cotangents[call.output].reshape(call.shape), call.unit_axes
            )
            scales = call.uses[0].scales if self.is_lookup else ()
            return matrix * _multiply_scales(scales, values)

        return jnp.vstack(list(map(arrange, self.calls)))


def find_linear_layers(program: RowProgram) -> tuple[list[LinearLayer], list[int]]:
    """Return the layers, and the indices of the weights that they do not cover."""
    layers: list[LinearLayer] = []
    merged_layers: dict[Hashable, LinearLayer] = {}
    other_indices = []
    for index, weight in enumerate(program.weights):
        found = _follow_weight(program, [(weight, ())]) if weight.size else []
        if found is None:
            other_indices.append(index)
        for layer in found or ():
            if len(layer.calls) > 1 or layer.is_lookup:
                layers.append(layer)
                continue
            # Weights and biases that add to one value share its cotangent, and one Gram matrix.
            call, fan_in = _follow_output(program, layer.calls[0]), layer.fan_in
            if known := merged_layers.get(key := (call.output, call.shape, call.unit_axes)):
                call = call._replace(uses=known.calls[0].uses + call.uses)
                fan_in += known.fan_in
            merged_layers[key] = LinearLayer((call,), fan_in)
    return [*layers, *merged_layers.values()], other_indices


def _follow_weight(
    program: RowProgram, copies: list[tuple[ProgramValue, Scales]]
) -> list[LinearLayer] | None:
    """Return the layers that read scaled `copies` of one array, or None if anything else does."""
    uses = [use for copy in copies for use in _list_uses(program, *copy)]
    if None in uses:
        return None
    known = [use for use in uses if use is not None]
    if not known:
        return []
    first = known[0].operation
    if _is_permutation(first) or first.primitive.name == "split":
        if any(
            (u.operation.primitive, u.operation.params) != (first.primitive, first.params)
            for u in known
        ):
            return None
        layers = []
        for part in range(len(first.outputs)):
            found = _follow_weight(program, [(u.operation.outputs[part], u.scales) for u in known])
            if found is None:
                return None
            layers += found
        return layers
    layouts, unit_axes = zip(*map(_describe_product, known), strict=True)
    if None in layouts or len(set(layouts)) > 1:
        return None
    calls = tuple(map(_create_call, known, unit_axes))
    layer = LinearLayer(calls, 1)
    fan_in = first.inputs[known[0].operand_index].size // layer.unit_count
    if layer.is_lookup:
        return [layer] if layer.position_count**2 <= fan_in else None
    return [LinearLayer(calls, fan_in)]


def _create_call(use: WeightUse, unit_axes: tuple[int, ...]) -> LayerCall:
    """Return the call with adjacent axes of one kind joined, so equal layouts compare equal."""
    (output,) = use.operation.outputs
    axes = [(axis in unit_axes, size) for axis, size in enumerate(output.shape) if size > 1]
    runs = [(key, math.prod(size for _, size in run)) for key, run in groupby(axes, itemgetter(0))]
    joined_axes = tuple(axis for axis, (is_unit, _) in enumerate(runs) if is_unit)
    return LayerCall(output, tuple(size for _, size in runs), joined_axes, (use,))


def _list_uses(
    program: RowProgram, value: ProgramValue, scales: Scales
) -> Iterator[WeightUse | None]:
    """Yield the uses of `value` and of its multiples. None stands for the program's result."""
    if value is program.output:
        yield None
    for operation, index in program.consumers.get(value, ()):
        if (scale := _get_scale(operation, index)) is not None:
            yield from _list_uses(program, operation.outputs[0], scales + scale)
        elif operation.primitive is not primitives.stop_gradient_p:
            yield WeightUse(operation, index, scales)


def _follow_output(program: RowProgram, call: LayerCall) -> LayerCall:
    """Return `call` with the last value whose cotangent is a multiple of its own."""
    value, (use,) = call.output, call.uses
    # The order of the units does not affect the kernel, so with one position any order will do.
    has_positions = len(call.unit_axes) < len(call.shape)
    while value is not program.output and len(program.consumers.get(value, ())) == 1:
        ((operation, index),) = program.consumers[value]
        if (scale := _get_scale(operation, index)) is not None:
            use = use._replace(scales=use.scales + scale)
        elif operation.primitive is primitives.add_p:
            if operation.outputs[0].size != value.size:
                break
        elif not _is_permutation(operation) or (has_positions and _changes_order(operation)):
            break
        value = operation.outputs[0]
    return call._replace(output=value, uses=(use,))


def _get_scale(operation: Operation, index: int) -> Scales | None:
    """Return the scale if `operation` returns a scalar multiple of operand `index`, else None."""
    name = operation.primitive.name
    if name not in (*_COPIES, "mul", "div"):
        return None
    operand, result = operation.inputs[index], operation.outputs[0]
    if (result.shape, result.dtype) != (operand.shape, operand.dtype):
        return None
    if name in _COPIES:
        return ()
    other = operation.inputs[1 - index]
    is_scaling = other.size == 1 and (name == "mul" or index == 0)
    return ((other, 1 if name == "mul" else -1),) if is_scaling else None


def _is_permutation(operation: Operation) -> bool:
    name, inputs = operation.primitive.name, operation.inputs
    return name in _PERMUTATIONS and [v.size for v in inputs] == [operation.outputs[0].size]


def _changes_order(permutation: Operation) -> bool:
    """Return whether the entries may change their row-major order."""
    name, params = permutation.primitive.name, permutation.params
    if name == "broadcast_in_dim":
        return list(axes := params["broadcast_dimensions"]) != sorted(axes)
    return name in ("transpose", "rev") or (name == "reshape" and bool(params["dimensions"]))


def _describe_product(use: WeightUse) -> tuple[Hashable, tuple[int, ...]]:
    """Return how `use` reads the weight as a matrix, or None if it does not, and the unit axes."""
    operation, index, _ = use
    primitive, params, weight = operation.primitive, operation.params, operation.inputs[index]
    if len(operation.outputs) != 1 or not (output := operation.outputs[0]).size:
        return None, ()
    axes = tuple(range(len(output.shape)))
    if output.dtype != weight.dtype:
        return None, ()
    if primitive is primitives.add_p:
        return "bias", tuple(axis for axis, size in enumerate(weight.shape) if size > 1)
    if primitive is primitives.dot_general_p:
        contracted, (batch_axes, _) = params["dimension_numbers"]
        count = len(weight.shape) - len(contracted[index])
        unit_axes = axes[len(axes) - count :] if index else axes[:count]
        return (None, ()) if batch_axes else (("dense", tuple(contracted[index])), unit_axes)
    if primitive is primitives.conv_general_dilated_p and index == 1:
        numbers = params["dimension_numbers"]
        if params["feature_group_count"] == params["batch_group_count"] == 1:
            return ("convolution", numbers.rhs_spec), (numbers.out_spec[1],)
    if primitive is primitives.gather_p and len(weight.shape) == 2:
        row_lookup = jax.lax.GatherDimensionNumbers(axes[-1:], (0,), (0,))
        if (params["dimension_numbers"], params["slice_sizes"]) == (
            row_lookup,
            (1, weight.shape[1]),
        ):
            return "lookup", axes[-1:]
    return None, ()


def _multiply_scales(scales: Scales, values: Values) -> Array | int:
    return math.prod(jnp.reshape(values[value], ()) ** exponent for value, exponent in scales)


def _move_axes_to_columns(array: Array, axes: tuple[int, ...]) -> Array:
    """Return the matrix whose columns run over `axes`, and whose rows run over the other axes."""
    others = [axis for axis in range(array.ndim) if axis not in axes]
    return array.transpose(*others, *axes).reshape(math.prod(array.shape[a] for a in others), -1)


def _compute_use_inputs(use: WeightUse, values: Values) -> Float[Array, "positions fan_in"]:
    """Return each a_t of one product, without the scales."""
    operation, index, _ = use
    primitive, params, weight = operation.primitive, operation.params, operation.inputs[index]
    if primitive is primitives.add_p:
        return jnp.ones((operation.outputs[0].size // weight.size, 1), weight.dtype)
    other = jnp.asarray(values[operation.inputs[1 - index]])
    if primitive is primitives.gather_p:
        # An index that is out of bounds gives NaN, which equals no index.
        table = jnp.arange(weight.shape[0], dtype=weight.dtype)[:, None]
        numbers, mode = params["dimension_numbers"], params["mode"]
        return jax.lax.gather(table, other, numbers, (1, 1), mode=mode).reshape(-1, 1)
    other = other.astype(weight.dtype)
    if primitive is primitives.dot_general_p:
        return _move_axes_to_columns(other, tuple(params["dimension_numbers"][0][1 - index]))
    batch_axis, channel_axis, *spatial_axes = params["dimension_numbers"].lhs_spec
    image = _move_axes_to_columns(
        other.transpose(batch_axis, *spatial_axes, channel_axis), (other.ndim - 1,)
    )
    indices = _index_patches(operation)
    return jnp.pad(image, ((0, 1), (0, 0)))[indices].reshape(len(indices), -1)


def _index_patches(convolution: Operation) -> Int[np.ndarray, "positions taps"]:
    """Return the input pixel under each tap of each output position. Padding follows the last.

    Pixels are in the order (batch, *spatial axes), and positions in that of the output's axes.
    """
    params, (image, weight), (output,) = convolution.params, convolution.inputs, convolution.outputs
    image_axes, weight_axes, output_axes = params["dimension_numbers"]
    shape = [1 if axis == output_axes[1] else size for axis, size in enumerate(output.shape)]
    grid = np.indices((*shape, *(weight.shape[axis] for axis in weight_axes[2:])), sparse=True)
    indices, is_valid = grid[output_axes[0]], np.True_
    for i, tap in enumerate(grid[len(shape) :]):
        start = grid[output_axes[2 + i]] * params["window_strides"][i] - params["padding"][i][0]
        pixel, gap = np.divmod(start + tap * params["rhs_dilation"][i], params["lhs_dilation"][i])
        length = image.shape[image_axes[2 + i]]
        indices = indices * length + pixel
        is_valid = is_valid & (gap == 0) & (pixel >= 0) & (pixel < length)
    padding_index = image.size // image.shape[image_axes[1]]
    return np.where(is_valid, indices, padding_index).reshape(math.prod(shape), -1)
