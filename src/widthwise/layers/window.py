"""The geometry of sliding windows, for convolutions and pools."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from widthwise.core import devices, validation
from widthwise.core.errors import WidthwiseError
from widthwise.layers.covariance import Covariance
from widthwise.layers.inputs import Inputs, Shape

_MAX_RANK = 3


@dataclass(frozen=True)
class Window:
    """The geometry of a sliding window.

    In its methods, `axis` is an axis of the array, and `dimension` is the spatial axis of the
    window that slides along it.
    """

    size: Shape
    stride: Shape
    padding: str

    def compute_output_shape(self, positions: Shape) -> Shape:
        """Return the output's positions, or raise if the window does not fit these."""
        axes = self._zip_axes(positions)
        if self.padding != "valid":
            return tuple(-(-length // stride) for length, _, stride in axes)
        if any(size > length for length, size, _ in axes):
            raise WidthwiseError(
                f"its size {self.size} is larger than its input, of shape {positions}. Use a "
                'smaller size, fewer layers or padding="same".'
            )
        return tuple((length - size) // stride + 1 for length, size, stride in axes)

    def slice_taps(self, array: Array, axis: int, dimension: int) -> list[Array]:
        """Return, for each filter tap, the values that it reads at all output positions."""
        array, zeros = self._extend_axis(array, axis, dimension)
        padded, size = jnp.pad(array, _fill_axes(array, axis, zeros, (0, 0))), self.size[dimension]
        span = padded.shape[axis] - size + 1
        return [
            jax.lax.slice_in_dim(padded, tap, tap + span, self._get_step(dimension), axis)
            for tap in range(size)
        ]

    def average(self, array: Array, first_axis: int = 0, *, is_paired: bool = False) -> Array:
        """Return the moving average over the spatial axes, which start at `first_axis`.

        If `is_paired`, each has two axes, which are averaged independently.
        """
        for index in range(len(self.size) * (1 + is_paired)):
            dimension = index // (1 + is_paired)
            array = self._sum_axis(array, first_axis + index, dimension) * (
                1 / self.size[dimension]
            )
        return array

    def map_structure(self, output: Inputs | Covariance) -> Any:
        """Return `output`, whose mask and adjacency are still the input's, with its own."""
        keeps_positions = self.padding != "valid" and set(self.stride) == {1}
        keeps_positions |= set(self.size + self.stride) == {1}
        if isinstance(output, Inputs):
            mask = self._compute_output_mask(output.mask, 1)
            return replace(
                output, mask=mask, adjacency=output.adjacency if keeps_positions else None
            )
        masks = map(self._compute_output_mask, (output.left_mask, output.right_mask))
        fields: dict[str, Any] = dict(zip(("left_mask", "right_mask"), masks, strict=True))
        if not keeps_positions:
            fields |= {"left_adjacency": None, "right_adjacency": None}
        return replace(output, **fields)

    def _compute_output_mask(self, mask: Array | None, first_axis: int = 0) -> Array | None:
        """Return the output positions that exist without the padding, and read a valid position."""
        if mask is None or (self.padding == "same" and set(self.stride) == {1}):
            return mask
        if self.padding != "valid":
            raise WidthwiseError(
                f'with a mask, padding="{self.padding}" and stride {self.stride} would make the '
                'result depend on the padded length. Use padding="valid", or "same" with stride 1.'
            )
        values, axes = mask.astype(jnp.float32), range(first_axis, first_axis + len(self.size))
        bounding_box = jnp.ones_like(values)
        for axis in axes:
            profile = values.max([other for other in axes if other != axis], keepdims=True)
            bounding_box *= jax.lax.cummax(profile, axis) * jax.lax.cummax(profile, axis, True)
        is_inside = self.average(1 - bounding_box, first_axis) == 0
        return is_inside & (self.average(values, first_axis) > 0)

    def _zip_axes(self, positions: Shape) -> list[tuple[int, int, int]]:
        """Return the length, size and stride of each spatial axis."""
        if len(positions) != len(self.size):
            raise WidthwiseError(
                f"its size {self.size} has {len(self.size)} spatial axes, but its input has "
                f"{len(positions)}, of shape {positions}. Images are channels-last."
            )
        return list(zip(positions, self.size, self.stride, strict=True))

    def _get_step(self, dimension: int) -> int:
        """Return the distance between two windows in the result of `_extend_axis`."""
        return self.stride[dimension]

    def average_taps(self, moment: Array, is_paired: bool) -> Array:
        """Return a covariance's moving average, with the same tap on both axes of a pair."""
        dimensions = range(len(self.size))
        if devices.get_accelerators():
            # One sum over all taps has more terms than one axis at a time, but no intermediate
            # array, so it fuses with the activation into one pass through memory. The barrier keeps
            # XLA from recomputing the previous layer for each tap.
            views = [jax.lax.optimization_barrier(moment)]
            for dimension in dimensions:
                views = [t for v in views for t in self._slice_moment(v, dimension, is_paired)]
            return sum(views[1:], views[0]) * (1 / len(views))
        for dimension in reversed(dimensions):
            # The last sum fuses with the activation as slices, which is faster without padding.
            if is_paired or (dimension == 0 and self.padding == "valid"):
                first, *others = self._slice_moment(moment, dimension, is_paired)
                moment = sum(others, first)
            else:
                moment = self._sum_axis(moment, dimension, dimension)
        return moment * (1 / math.prod(self.size))

    def _sum_axis(self, array: Array, axis: int, dimension: int) -> Array:
        array, zeros = self._extend_axis(array, axis, dimension)
        sizes = _fill_axes(array, axis, self.size[dimension], 1)
        strides = _fill_axes(array, axis, self._get_step(dimension), 1)
        padding = _fill_axes(array, axis, zeros, (0, 0))
        return jax.lax.reduce_window(array, 0.0, jax.lax.add, sizes, strides, padding)

    def _slice_moment(self, moment: Array, dimension: int, is_paired: bool) -> list[Array]:
        """Return `slice_taps` of a covariance, with the same tap on both axes of a pair."""
        axis = dimension * (1 + is_paired)
        views = self.slice_taps(moment, axis, dimension)
        if not is_paired:
            return views
        return [self.slice_taps(view, axis + 1, dimension)[tap] for tap, view in enumerate(views)]

    def _extend_axis(
        self, array: Array, axis: int, dimension: int
    ) -> tuple[Array, tuple[int, int]]:
        """Return the array with any circular padding, and the zeros still to add at each end."""
        length, size, stride = array.shape[axis], self.size[dimension], self.stride[dimension]
        (output_length,) = Window((size,), (stride,), self.padding).compute_output_shape((length,))
        missing = max((output_length - 1) * stride + size - length, 0)
        return self._pad_circular(array, axis, (missing // 2, missing - missing // 2))

    def _pad_circular(
        self, array: Array, axis: int, ends: tuple[int, int]
    ) -> tuple[Array, tuple[int, int]]:
        if self.padding != "circular":
            return array, ends
        return jnp.pad(array, _fill_axes(array, axis, ends, (0, 0)), "wrap"), (0, 0)


@dataclass(frozen=True)
class TransposedWindow(Window):
    """A window with step 1 over an input with `stride` − 1 zeros after each position."""

    def compute_output_shape(self, positions: Shape) -> Shape:
        return tuple(
            length * stride + max(size - stride, 0) * (self.padding == "valid")
            for length, size, stride in self._zip_axes(positions)
        )

    def _get_step(self, dimension: int) -> int:
        return 1

    def _extend_axis(
        self, array: Array, axis: int, dimension: int
    ) -> tuple[Array, tuple[int, int]]:
        size, stride = self.size[dimension], self.stride[dimension]
        gaps = _fill_axes(array, axis, (0, stride - 1, stride - 1), (0, 0, 0))
        dilated = jax.lax.pad(array, jnp.zeros((), array.dtype), gaps)
        if self.padding == "valid":
            return dilated, (size - 1, max(size - stride, 0))
        start = min((size + stride - 1) // 2, size - 1)
        return self._pad_circular(dilated, axis, (start, size - 1 - start))


def _fill_axes[Value](array: Array, axis: int, value: Value, default: Value) -> list[Value]:
    """Return one entry for each axis of `array`: `value` at `axis`, and otherwise `default`."""
    return [value if index == axis else default for index in range(array.ndim)]


def validate_window(size: Any, stride: Any, padding: str, kind: type[Window] = Window) -> Window:
    """Return a window of this `kind` from a user's arguments."""
    if np.ndim(size) != 1 or not 1 <= len(size) <= _MAX_RANK:
        raise WidthwiseError(
            f"size needs one entry for each of 1 to {_MAX_RANK} spatial axes, such as (3, 3); got "
            f"{size!r}. The number of channels is not part of a network: pass it as width=."
        )
    strides = [stride] * len(size) if np.ndim(stride) == 0 else stride
    if len(strides) != len(size):
        raise WidthwiseError(f"stride {stride!r} needs as many entries as size {size!r}.")
    return kind(
        tuple(validation.validate_integer("size", entry) for entry in size),
        tuple(validation.validate_integer("stride", entry) for entry in strides),
        validation.validate_choice("padding", padding, ("valid", "same", "circular")),
    )
