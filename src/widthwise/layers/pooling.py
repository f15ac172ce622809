"""Pools: averages and sums over positions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NoReturn

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from widthwise.core.errors import UNSUPPORTED_LAYERS, WidthwiseError
from widthwise.layers.base import StructuredLayer, Traits
from widthwise.layers.covariance import Covariance, average_leading_axes
from widthwise.layers.inputs import Inputs
from widthwise.layers.window import Window, validate_window


class Pool(StructuredLayer):
    """The average or the sum over the valid positions of a region."""

    _sums: ClassVar[bool] = False

    def _compute_factor(self, valid_fraction: Array | None, size: int) -> Array | int:
        """Return the factor from the average over `size` positions, with zeros as padding."""
        if self._sums or valid_fraction is None:
            return size if self._sums else 1
        return 1 / jnp.where(valid_fraction > 0, valid_fraction, 1)


class WindowPool(Pool):
    """A pool over a sliding window, without padding."""

    window: Window = eqx.field(static=True)

    def __init__(self, size: Sequence[int], stride: int | Sequence[int] | None = None) -> None:
        self.window = validate_window(size, size if stride is None else stride, "valid")

    @property
    def traits(self) -> Traits:
        traits = Traits(linear=True, pools=True, sums=self._sums, supports_mask=True)
        return replace(traits, rank=len(self.window.size), window=self.window)

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        self.window.compute_output_shape(inputs.shape[1:-1])
        x, mask = inputs.clear_padding(), None if inputs.mask is None else inputs.mask[..., None]
        output = self.window.average(x, 1) * self._compute_window_factor(mask, x, 1)
        return self.window.map_structure(replace(inputs, x=output))

    def propagate(self, covariance: Covariance) -> Covariance:
        self.window.compute_output_shape(covariance.positions)
        averaged = covariance.clear_padding().map(lambda m: self.window.average(m, is_paired=True))
        masks = covariance.left_mask, covariance.right_mask
        factors = (self._compute_window_factor(mask, covariance.cross, 0) for mask in masks)
        return self.window.map_structure(averaged.scale_sides(*factors))

    def _compute_window_factor(self, mask: Array | None, like: Array, axis: int) -> Array | int:
        fraction = None if mask is None else self.window.average(mask.astype(like.dtype), axis)
        return self._compute_factor(fraction, math.prod(self.window.size))


class AvgPool(WindowPool):
    """The average over the valid positions of a sliding window, without padding.

    Args:
        size: The window's size in positions, with one entry for each spatial axis.
        stride: The step in positions, for all axes or for each. Default: `size`.

    Examples:
        >>> ww.AvgPool((2, 2)).parameters((8, 8, 3), [])[1]
        (4, 4, 3)
    """

    def __init__(self, size: Sequence[int], stride: int | Sequence[int] | None = None) -> None:
        super().__init__(size, stride)


class SumPool(WindowPool):
    """The sum over the valid positions of a sliding window, without padding.

    Args:
        size: The window's size in positions, with one entry for each spatial axis.
        stride: The step in positions, for all axes or for each. Default: `size`.

    Examples:
        >>> ww.SumPool((2,)).forward((), jnp.ones((1, 4, 1))).ravel().tolist()
        [2.0, 2.0]
    """

    _sums = True


class GlobalPool(Pool):
    """A pool over all positions."""

    @property
    def traits(self) -> Traits:
        return Traits(linear=True, pools=True, sums=self._sums, supports_mask=True)

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        x, axes = inputs.clear_padding(), tuple(range(1, inputs.ndim - 1))
        fraction = None if inputs.mask is None else inputs.mask.mean(axes, x.dtype)[:, None]
        return Inputs(x.mean(axes) * self._compute_factor(fraction, math.prod(x.shape[1:-1])))

    def propagate(self, covariance: Covariance) -> Covariance:
        rank, size = covariance.rank, math.prod(covariance.positions)
        factors = [self._compute_factor(f, size) for f in covariance.compute_valid_fractions()]
        averaged = covariance.clear_padding().map(
            lambda moment: average_leading_axes(moment, 2 * rank), rank=0, paired=False
        )
        return averaged.scale_sides(*factors)


class GlobalAvgPool(GlobalPool):
    """The average over all valid positions.

    Examples:
        >>> ww.GlobalAvgPool().parameters((8, 8, 3), [])[1]
        (3,)
    """


class GlobalSumPool(GlobalPool):
    """The sum over all valid positions.

    Examples:
        >>> ww.GlobalSumPool().forward((), jnp.ones((1, 4, 1))).tolist()
        [[4.0]]
    """

    _sums = True


def MaxPool(*args: object, **kwargs: object) -> NoReturn:
    """Refuse max pooling, which has no kernel rule.

    Args:
        *args: Ignored.
        **kwargs: Ignored.

    Raises:
        WidthwiseError: Always. The message names the alternatives.

    Examples:
        >>> ww.MaxPool((2, 2))  # doctest: +IGNORE_EXCEPTION_DETAIL
        Traceback (most recent call last):
        WidthwiseError: MaxPool has no closed infinite-width kernel.
    """
    raise WidthwiseError(UNSUPPORTED_LAYERS["MaxPool"])
