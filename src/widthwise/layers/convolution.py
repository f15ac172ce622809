"""Convolutions, and the layers that arrange their inputs and outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from widthwise.core import validation
from widthwise.layers.base import (
    POSITIONWISE,
    Activations,
    AffineLayer,
    Layer,
    StructuredLayer,
    Traits,
)
from widthwise.layers.covariance import Covariance, Units, average_leading_axes
from widthwise.layers.inputs import Inputs, Shape
from widthwise.layers.window import TransposedWindow, Window, validate_window
from widthwise.numerics.closed_forms import compute_sqrt_and_inverse


class Conv(AffineLayer):
    """A convolution over one to three spatial axes. The network's width is its channel count.

    Args:
        size: The filter's size in positions, with one entry for each spatial axis.
        stride: The step in positions, for all axes or for each. Default: 1.
        padding: "valid" for none, "same" for zeros, or "circular". Default: "valid".
        weight_var: The prior variance of a weight, times the fan-in. The fan-in is the filter's
            size times the channel count, at padded edges too. Default: 1.
        bias_var: The prior variance of a bias. Default: 0.
        width_factor: The layer's channels for each unit of the network's width. Default: 1.

    Raises:
        WidthwiseError: The geometry is invalid, or a variance is negative.

    Examples:
        >>> ww.Conv((3, 3)).parameters((8, 8, 1), [16])[1]
        (6, 6, 16)
    """

    _window_class: ClassVar[type[Window]] = Window

    window: Window = eqx.field(static=True)
    width_factor: int = eqx.field(static=True, metadata={"omit_value": 1})

    def __init__(
        self,
        size: Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: str = "valid",
        *,
        weight_var: float = 1.0,
        bias_var: float = 0.0,
        width_factor: int = 1,
    ) -> None:
        self.window = validate_window(size, stride, padding, self._window_class)
        self.width_factor = validation.validate_integer("width_factor", width_factor)
        self._set_variances(weight_var, bias_var)

    @property
    def traits(self) -> Traits:
        traits = replace(POSITIONWISE, widths=1, spatial=True, linear=True, supports_mask=True)
        window = self.window
        return replace(traits, rank=len(window.size), window=window, width_factor=self.width_factor)

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        positions = self.window.compute_output_shape(shape[:-1])
        fan_in, copies = math.prod(self.window.size) * shape[-1], self._get_copies(positions)
        units = self.width_factor * widths[0]
        return self._declare_weights(fan_in, units, copies), (*positions, units)

    def forward(self, params: PyTree, x: Activations) -> Activations:
        # Patches span only the last spatial axis, which keeps them small and the products large.
        last, views = x.ndim - 3, [x]
        for dimension in range(last):
            views = [t for v in views for t in self.window.slice_taps(v, dimension + 1, dimension)]
        patches = (jnp.concatenate(self.window.slice_taps(v, last + 1, last), -1) for v in views)
        weights = jnp.split(params["weight"], len(views), axis=-2)
        weight_scale, bias_scale = self._compute_scales(params["weight"].shape[-2])
        total = sum(map(self._apply_filter, patches, weights))
        return weight_scale * total + bias_scale * params["bias"]

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        output = self.forward(params, inputs.clear_padding())
        return self.window.map_structure(replace(inputs, x=output))

    def propagate(self, covariance: Covariance) -> Covariance:
        self.window.compute_output_shape(covariance.positions)
        cleared = covariance.clear_padding()
        averaged = cleared.map(lambda moment: self.window.average_taps(moment, covariance.paired))
        return self.window.map_structure(averaged).weighted(self.weight_var, self.bias_var)

    def _get_copies(self, positions: Shape) -> Shape:
        """Return the shape of the array of independent filters."""
        return ()

    def _apply_filter(self, patches: Array, weight: Array) -> Array:
        return patches @ weight


class LocallyConnected(Conv):
    """A convolution with independent weights and biases at every position.

    Args:
        size: The filter's size in positions, with one entry for each spatial axis.
        stride: The step in positions, for all axes or for each. Default: 1.
        padding: "valid" for none, "same" for zeros, or "circular". Default: "valid".
        weight_var: The prior variance of a weight, times the fan-in. Default: 1.
        bias_var: The prior variance of a bias. Default: 0.
        width_factor: The layer's channels for each unit of the network's width. Default: 1.

    Examples:
        >>> ww.LocallyConnected((3, 3)).parameters((8, 8, 1), [16])[0]["weight"].shape
        (6, 6, 9, 16)
    """

    @property
    def traits(self) -> Traits:
        return replace(super().traits, keeps_offsets=False)

    def propagate(self, covariance: Covariance) -> Covariance:
        shared = super().propagate(covariance)

        return shared.map(lambda moment: moment * shared.create_position_identity())

    def _get_copies(self, positions: Shape) -> Shape:
        return positions

    def _apply_filter(self, patches: Array, weight: Array) -> Array:
        return jnp.einsum("n...i,...io->n...o", patches, weight)


class ConvTranspose(Conv):
    """A transposed convolution, with the output shapes of `jax.lax.conv_transpose`.

    Args:
        size: The filter's size in positions, with one entry for each spatial axis.
        stride: The factor of upsampling, for all axes or for each. Default: 1.
        padding: "same" and "circular" multiply each length by the stride. "valid" also adds
            `size` − `stride` positions, if that is positive. Default: "valid".
        weight_var: The prior variance of a weight, times the filter's size and the channel
            count. Default: 1.
        bias_var: The prior variance of a bias. Default: 0.
        width_factor: The layer's channels for each unit of the network's width. Default: 1.

    Examples:
        >>> ww.ConvTranspose((3, 3), 2, "same").parameters((8, 8, 1), [16])[1]
        (16, 16, 16)
    """

    _window_class = TransposedWindow

    @property
    def traits(self) -> Traits:
        return replace(super().traits, keeps_offsets=False, supports_mask=False)


class Flatten(StructuredLayer):
    """Make every channel at every position a unit.

    With a mask, the valid positions are scaled so that the padding does not count in the next
    layer's fan-in.

    Examples:
        >>> ww.Flatten().parameters((8, 8, 3), [])[1]
        (192,)
    """

    @property
    def traits(self) -> Traits:
        return Traits(mixes_positions=False, linear=True, cost=0, supports_mask=True)

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        x = inputs.clear_padding().reshape(len(inputs), -1)
        if inputs.mask is not None:
            fraction = jnp.mean(inputs.mask.reshape(len(x), -1), 1, x.dtype, keepdims=True)
            x *= compute_sqrt_and_inverse(fraction)[1]
        return Inputs(x)

    def propagate(self, covariance: Covariance) -> Covariance:
        if covariance.rank == 0:
            return covariance
        # Units from different positions differ in variance, so their mixture is not Gaussian.
        # With a mask, their number depends on the padding.
        count = math.prod(covariance.positions) if covariance.left_mask is None else 0
        factor = covariance.units.width_factor * count
        layout = {"rank": 0, "gaussian": False, "units": Units(factor, is_mixture=True)}
        aligned, rank = covariance.unpaired().clear_padding(), covariance.rank
        flat = aligned.map(lambda moment: average_leading_axes(moment, rank), **layout)
        fractions = covariance.compute_valid_fractions()
        return flat.scale_sides(
            *(1 if f is None else compute_sqrt_and_inverse(f)[1] for f in fractions)
        )


class ChannelsLast(Layer):
    """As a network's first layer, declare that its images are channels-last.

    It changes no value. Without it, a shape such as (n, 8, 16, 16) is refused as channels-first.

    Examples:
        >>> ww.Sequential(ww.ChannelsLast(), ww.cnn()).depth
        3
    """

    @property
    def traits(self) -> Traits:
        return replace(POSITIONWISE, spatial=True, linear=True, supports_mask=True, cost=0)

    def forward(self, params: PyTree, x: Activations) -> Activations:
        return x

    def propagate(self, covariance: Covariance) -> Covariance:
        return covariance
