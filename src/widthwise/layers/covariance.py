"""The second moments that kernel rules pass from layer to layer."""

import math
import string
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from widthwise.core import devices
from widthwise.layers.inputs import Batch, Shape, as_inputs

_POSITION_FIELDS = ("left_mask", "right_mask", "left_adjacency", "right_adjacency")
_MAX_UNROLLED_CHANNELS = 4


class Units(NamedTuple):
    """What branching layers must know about a layer's units, beyond their second moments."""

    #: Their number for each unit of the network's width, or 0 if it is not proportional to that.
    width_factor: int = 0
    #: Whether they are groups with different distributions, whose moments have been averaged.
    is_mixture: bool = False
    #: Whether their mean is 0 although they are not Gaussian.
    is_centered: bool = False


class Covariance(eqx.Module):
    """Second moments of one unit's values on two sets of inputs, the left and the right.

    Every array has its position axes first. If `paired`, each spatial axis has two: the left
    input's position and then the right input's. Otherwise it has one, which both inputs share.
    The remaining axes index the inputs and broadcast: usually (n1, n2) for `cross`, (n1, 1) for
    `left` and (1, n2) for `right`. A rule must not rely on their number.

    Attributes:
        cross: The moments between the left and the right inputs.
        left: The moments of each left input with itself.
        right: The moments of each right input with itself.
        ntk: The neural tangent kernel, with the shape of `cross`, or None if not requested.
        rank: The number of spatial axes.
        paired: Whether the arrays hold all pairs of positions.
        gaussian: Whether the unit is Gaussian, as it is after a layer with weights.
        left_mask: True at valid positions, of shape (*positions, n1, 1), or None without masks.
        right_mask: The same, of shape (*positions, 1, n2).
        left_adjacency: Edge weights, of shape (nodes, nodes, n1, 1), or None without graphs.
        right_adjacency: The same, of shape (nodes, nodes, 1, n2).
        same_example: True where both inputs are one example, of shape (n1, n2). It is None unless
            a layer declares `Traits(reads_same_example=True)`, and may be None if no pair is.
        units: The library's record of the units' number and distribution. A rule passes it on.

    Examples:
        >>> covariance = ww.Covariance.from_inputs(np.ones((4, 6, 3)), np.ones((5, 6, 3)), True)
        >>> covariance.cross.shape, covariance.left.shape
        ((6, 6, 4, 5), (6, 6, 4, 1))
    """

    cross: Array
    left: Array
    right: Array
    ntk: Array | None = None
    rank: int = eqx.field(static=True, default=0)
    paired: bool = eqx.field(static=True, default=False)
    gaussian: bool = eqx.field(static=True, default=False)
    left_mask: Array | None = None
    right_mask: Array | None = None
    left_adjacency: Array | None = None
    right_adjacency: Array | None = None
    same_example: Array | None = None
    units: Units = eqx.field(static=True, default=Units())

    @staticmethod
    def from_moments(left: Array, cross: Array, right: Array, *, ntk: bool = False) -> "Covariance":
        """Return the covariance of flat inputs with d features.

        Args:
            left: x·x/d.
            cross: x·x′/d. The three arrays broadcast.
            right: x′·x′/d.
            ntk: Whether to carry the tangent kernel, which starts at 0. Default: False.

        Examples:
            >>> ww.Covariance.from_moments(1.0, 0.5, 2.0).right
            2.0
        """
        return Covariance(cross, left, right, jnp.zeros_like(cross) if ntk else None)

    @staticmethod
    def from_inputs(x1: Batch, x2: Batch, paired: bool = False, ntk: bool = False) -> "Covariance":
        """Return the mean products over channels of two sets of inputs.

        Args:
            x1: An array or `Inputs`, of shape (n1, *positions, channels).
            x2: The same, of shape (n2, *positions, channels).
            paired: Whether to hold all pairs of positions. Default: False.
            ntk: Whether to carry the tangent kernel, which starts at 0. Default: False.

        Examples:
            >>> ww.Covariance.from_inputs(np.eye(2), np.eye(2)).cross.tolist()
            [[0.5, 0.0], [0.0, 0.5]]
        """
        first, second = as_inputs(x1), as_inputs(x2)
        rank = first.x.ndim - 2
        own = string.ascii_uppercase[:rank]
        other = string.ascii_uppercase[rank : 2 * rank] if paired else own
        axes = "".join(a + b for a, b in zip(own, other, strict=True)) if paired else own

        def contract(x: Array, y: Array, row: str, rows: str) -> Array:
            return jnp.einsum(f"i{own}c,{row}{other}c->{axes}{rows}", x, y) / x.shape[-1]

        def move_rows_last(array: Array | None, new_axis: int) -> Array | None:
            return None if array is None else jnp.expand_dims(jnp.moveaxis(array, 0, -1), new_axis)

        masks = [first.mask, second.mask]
        if any(mask is not None for mask in masks):
            masks = [
                jnp.ones(side.x.shape[:-1], bool) if side.mask is None else side.mask
                for side in (first, second)
            ]
        if rank and first.x.shape[-1] <= _MAX_UNROLLED_CHANNELS and devices.get_accelerators():
            moments = Covariance.from_moments(*_multiply_images(first.x, second.x, paired), ntk=ntk)
        else:
            left, right = (contract(side.x, side.x, "i", "i") for side in (first, second))
            if paired:
                # einsum would swap the operands, which under vmap costs a transposition.
                products = jnp.tensordot(first.x, second.x, (-1, -1)) / first.shape[-1]
                cross = jnp.einsum(f"i{own}j{other}->{axes}ij", products)
            else:
                cross = contract(first.x, second.x, "j", "ij")
            moments = Covariance.from_moments(left[..., None], cross, right[..., None, :], ntk=ntk)
        return replace(
            moments,
            rank=rank,
            paired=paired and rank > 0,
            left_mask=move_rows_last(masks[0], -1),
            right_mask=move_rows_last(masks[1], -2),
            left_adjacency=move_rows_last(first.adjacency, -1),
            right_adjacency=move_rows_last(second.adjacency, -2),
        )

    @property
    def positions(self) -> Shape:
        """The size of each spatial axis."""
        step = 1 + self.paired
        return self.cross.shape[: step * self.rank : step]

    @property
    def has_zero_mean(self) -> bool:
        """Whether the unit's mean is known to be 0."""
        return self.gaussian or self.units.is_centered

    def map(self, linear: Callable[[Array], Array], **layout: Any) -> "Covariance":
        """Apply one linear map to `cross`, `left`, `right` and `ntk`.

        Args:
            linear: A function of one array.
            **layout: New values of other fields, such as `rank=0, paired=False` after pooling.

        Examples:
            >>> ww.Covariance.from_moments(1.0, 0.5, 2.0).map(lambda moment: 4 * moment).cross
            2.0
        """
        return self.map_pairs(lambda moment, *_: linear(moment), None, None, **layout)

    def map_pairs(
        self, linear: Callable[[Array, Any, Any], Array], left: Any, right: Any, **layout: Any
    ) -> "Covariance":
        """Apply a linear map that depends on the two inputs of each pair.

        Args:
            linear: A function of a moment and of the data of its two sides. It is called with
                (`left`, `right`) for `cross` and `ntk`, and with one side twice for the rest.
            left: Data of the left inputs, such as `left_mask`.
            right: The same for the right inputs.
            **layout: New values of other fields, as for `map`.

        Examples:
            >>> covariance = ww.Covariance.from_moments(1.0, 1.0, 1.0)
            >>> scaled = covariance.map_pairs(lambda moment, a, b: a * moment * b, 2, 3)
            >>> scaled.left, scaled.cross, scaled.right
            (4.0, 6.0, 9.0)
        """
        if layout.get("rank") == 0:
            layout = dict.fromkeys(_POSITION_FIELDS) | layout
        cross, ntk = jax.tree.map(
            lambda moment: linear(moment, left, right), (self.cross, self.ntk)
        )
        own_left, own_right = linear(self.left, left, left), linear(self.right, right, right)
        return replace(self, cross=cross, left=own_left, right=own_right, ntk=ntk, **layout)

    def scale_sides(self, left: Array | int, right: Array | int) -> "Covariance":
        """Return the covariance after each side's values are multiplied by a factor.

        Args:
            left: A number, or an array of shape (*positions, n1, 1).
            right: The same, of shape (*positions, 1, n2).

        Examples:
            >>> ww.Covariance.from_moments(1.0, 1.0, 1.0).scale_sides(2, 3).cross
            6.0
        """

        def scale(moment: Array, first: Any, second: Any) -> Array:
            if self.paired and jnp.ndim(first):
                first, second = broadcast_positions(first, second, self.rank)
            return moment * (float(first * second) if isinstance(first, int) else first * second)

        return self.map_pairs(scale, left, right)

    def clear_padding(self) -> "Covariance":
        """Return the covariance with zeros wherever either side's position is masked.

        Examples:
            >>> inputs = ww.Inputs(np.ones((1, 2, 1)), np.array([[True, False]]))
            >>> ww.Covariance.from_inputs(inputs, inputs).clear_padding().cross.ravel().tolist()
            [1.0, 0.0]
        """
        if self.left_mask is None or self.right_mask is None:
            return self
        return self.scale_sides(self.left_mask, self.right_mask)

    def compute_valid_fractions(self) -> list[Array | None]:
        """Return the fraction of each side's positions that is valid, or None without masks.

        Examples:
            >>> inputs = ww.Inputs(np.ones((1, 2, 1)), np.array([[True, False]]))
            >>> ww.Covariance.from_inputs(inputs, inputs).compute_valid_fractions()[0].tolist()
            [[0.5]]
        """
        masks, axes = (self.left_mask, self.right_mask), tuple(range(self.rank))
        return [None if mask is None else mask.mean(axes, self.cross.dtype) for mask in masks]

    def create_position_identity(self) -> np.ndarray:
        """Return a boolean array that broadcasts against `cross`, true between equal positions.

        Examples:
            >>> covariance = ww.Covariance.from_inputs(np.ones((4, 6, 3)), np.ones((5, 6, 3)), True)
            >>> covariance.create_position_identity().shape
            (6, 6, 1, 1)
        """
        factors = [np.eye(length, dtype=bool) for length in self.positions if self.paired]
        identity = reduce(np.logical_and.outer, factors, np.array(True))
        return np.expand_dims(identity, tuple(range(identity.ndim, self.cross.ndim)))

    def add(self, other: "Covariance", scale: float | Array = 1.0) -> "Covariance":
        """Return these moments plus `scale` times those of `other`, as for independent terms.

        Args:
            other: Moments with the same layout. Its other fields are ignored.
            scale: The factor of `other`. Default: 1.

        Examples:
            >>> covariance = ww.Covariance.from_moments(1.0, 0.5, 2.0)
            >>> covariance.add(covariance, 2).cross
            1.5
        """
        moments = ((c.cross, c.left, c.right, c.ntk) for c in (self, other))
        cross, left, right, ntk = jax.tree.map(lambda own, term: own + scale * term, *moments)
        return replace(self, cross=cross, left=left, right=right, ntk=ntk)

    def weighted(self, weight_var: float | Array, bias_var: float | Array) -> "Covariance":
        """Return the covariance after independent Gaussian weights and biases.

        Args:
            weight_var: The variance of a weight, times the fan-in.
            bias_var: The variance of a bias.

        Examples:
            >>> after = ww.Covariance.from_moments(1.0, 0.5, 2.0).weighted(2.0, 0.25)
            >>> after.cross, after.gaussian
            (1.25, True)
        """
        cross, left, right = (
            weight_var * m + bias_var for m in (self.cross, self.left, self.right)
        )
        ntk = None if self.ntk is None else weight_var * self.ntk + cross
        return replace(self, cross=cross, left=left, right=right, ntk=ntk, gaussian=True)

    def same_position(self, array: Array) -> Array:
        """Return the entries of `array` at which both inputs have the same position.

        Args:
            array: An array with the layout of `cross`.

        Returns:
            An array with one axis for each spatial axis.

        Examples:
            >>> covariance = ww.Covariance.from_inputs(np.ones((4, 6, 3)), np.ones((5, 6, 3)), True)
            >>> covariance.same_position(covariance.cross).shape
            (6, 4, 5)
        """
        for axis in range(self.rank if self.paired else 0):
            array = jnp.moveaxis(jnp.diagonal(array, axis1=axis, axis2=axis + 1), -1, axis)
        return array

    def unpaired(self) -> "Covariance":
        """Return the moments between equal positions only.

        Examples:
            >>> covariance = ww.Covariance.from_inputs(np.ones((4, 6, 3)), np.ones((5, 6, 3)), True)
            >>> covariance.unpaired().cross.shape
            (6, 4, 5)
        """
        return self.map(self.same_position, paired=False)

    def with_variances(self, left: Array, right: Array) -> "Covariance":
        """Return this covariance with new self-covariances, valid only between equal positions.

        Args:
            left: The variances of the left inputs, of shape (*positions, n1, 1).
            right: Those of the right inputs, of shape (*positions, 1, n2).

        Examples:
            >>> ww.Covariance.from_moments(1.0, 0.5, 2.0).with_variances(3.0, 4.0).left
            3.0
        """

        def expand(variances: Array) -> Array:
            expanded = jnp.expand_dims(variances, range(1, 2 * self.rank, 2))
            return jnp.broadcast_to(expanded, self.cross.shape[:-2] + variances.shape[-2:])

        own_left, own_right = map(expand, (left, right)) if self.paired else (left, right)
        return replace(self, left=own_left, right=own_right)

    def variances(self, first: Array, second: Array) -> tuple[Array, Array]:
        """Return two sides' variances, shaped to broadcast against the moments between them.

        Args:
            first: The self-covariances of the first side, such as `left`.
            second: Those of the second side, such as `right`.

        Examples:
            >>> covariance = ww.Covariance.from_inputs(np.ones((4, 6, 3)), np.ones((5, 6, 3)), True)
            >>> [v.shape for v in covariance.variances(covariance.left, covariance.right)]
            [(6, 1, 4, 1), (1, 6, 1, 5)]
        """
        if not self.paired:
            return first, second
        return broadcast_positions(self.same_position(first), self.same_position(second), self.rank)


def _multiply_images(x1: Array, x2: Array, paired: bool) -> list[Array]:
    """Return `left`, `cross` and `right` as elementwise sums over the channels.

    On a GPU, a matrix product over so few channels and its transposition take two more passes.
    """
    rows, columns = (jnp.expand_dims(jnp.moveaxis(x, 0, -2), i) for x, i in ((x1, -2), (x2, -3)))
    moments = []
    for pair in ((rows, rows), (rows, columns), (columns, columns)):
        x, y = broadcast_positions(*pair, x1.ndim - 2) if paired else pair
        first, *others = (x[..., c] * y[..., c] for c in range(x.shape[-1]))
        moments.append(sum(others, first) / x.shape[-1])
    return moments


def broadcast_positions(first: Array, second: Array, rank: int) -> tuple[Array, Array]:
    """Return arrays over one side's positions, shaped to broadcast over pairs of positions."""
    axes = range(0, 2 * rank, 2)
    return jnp.expand_dims(first, [axis + 1 for axis in axes]), jnp.expand_dims(second, list(axes))


def mix_positions(moment: Array, first: Array, second: Array) -> Array:
    """Return A K Bᵀ for the two leading axes of a `moment` K, from A = `first` and B = `second`."""
    k, a, b = (jnp.moveaxis(array, (0, 1), (-2, -1)) for array in (moment, first, second))
    return jnp.moveaxis((a @ k) @ b.mT, (-2, -1), (0, 1))


def average_leading_axes(array: Float[Array, "..."], axis_count: int) -> Float[Array, "..."]:
    """Return the mean over the first `axis_count` axes."""
    # With `mean`, XLA fuses the preceding activation into a loop that is ten times slower.
    shape = array.shape[:axis_count]
    if array.size == math.prod(shape):
        # For one pair under vmap, the product would transpose the array.
        return jax.lax.optimization_barrier(array).mean(tuple(range(axis_count)))
    return jnp.tensordot(jnp.full(shape, 1 / math.prod(shape), array.dtype), array, axis_count)
