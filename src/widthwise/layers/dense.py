"""Layers that treat all positions alike: fully connected layers, normalization and dropout."""

from collections.abc import Sequence
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.layers import base
from widthwise.layers.base import (
    POSITIONWISE,
    Activations,
    AffineLayer,
    Layer,
    Parameter,
    Scalar,
    Traits,
)
from widthwise.layers.covariance import Covariance
from widthwise.layers.inputs import Shape

_NORMALIZATION_EPSILON = 1e-12


class Dense(AffineLayer):
    """A fully connected layer on the last axis, with the same weights at every position.

    Args:
        *size: Must be empty. A network holds no sizes: pass `width` where it is used.
        weight_var: The prior variance of a weight, times the fan-in. Default: 1.
        bias_var: The prior variance of a bias. Default: 0.
        width_factor: The layer's units for each unit of the network's width. Default: 1.

    Raises:
        WidthwiseError: A size is given, or a variance is negative.

    Examples:
        >>> ww.Dense(weight_var=2.0, width_factor=4).parameters((10,), [8])[1]
        (32,)
    """

    width_factor: int = eqx.field(static=True)

    def __init__(
        self, *size: object, weight_var: float = 1.0, bias_var: float = 0.0, width_factor: int = 1
    ) -> None:
        if size:
            raise WidthwiseError(
                f"Dense({size[0]!r}): a network holds no sizes. Write Dense(weight_var=..., "
                f"bias_var=...), with keywords, and pass width={size[0]!r}, if that is the "
                "number of units, to predict, train or sample."
            )
        self._set_variances(weight_var, bias_var)
        self.width_factor = validation.validate_integer("width_factor", width_factor)

    @property
    def traits(self) -> Traits:
        traits = replace(POSITIONWISE, widths=1, fully_connected=True, linear=True, cost=0)
        return replace(traits, width_factor=self.width_factor)

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        units = self.width_factor * widths[0]
        return self._declare_weights(shape[-1], units), (*shape[:-1], units)

    def forward(self, params: PyTree, x: Activations) -> Activations:
        if (fan_in := params["weight"].shape[-2]) != x.shape[-1]:
            raise WidthwiseError(
                f"its parameters are for {fan_in} inputs, but it got {x.shape[-1]}. Pass inputs "
                "with the features, and before Flatten the padded length, that `init` was given."
            )
        weight_scale, bias_scale = self._compute_scales(fan_in)
        return weight_scale * (x @ params["weight"]) + bias_scale * params["bias"]

    def propagate(self, covariance: Covariance) -> Covariance:
        return covariance.weighted(self.weight_var, self.bias_var)


def compute_design_matrix(
    layer: Dense, x: Float[Array | np.ndarray, "n d"]
) -> Float[Array, "n d+1"]:
    """Return the matrix whose product with `stack_parameters(params)` is the layer's output."""
    weight_scale, bias_scale = layer._compute_scales(x.shape[-1])
    return jnp.concatenate([weight_scale * x, bias_scale * jnp.ones_like(x[:, :1])], axis=1)


def stack_parameters(params: dict[str, Array]) -> Float[Array, "rows units"]:
    """Return a dense layer's weights, with its biases as the last row."""
    return jnp.concatenate([params["weight"], params["bias"][None]])


def unstack_parameters(matrix: Float[Array, "rows units"]) -> dict[str, Array]:
    """Return a dense layer's parameters from the result of `stack_parameters`."""
    return {"weight": matrix[:-1], "bias": matrix[-1]}


class LayerNorm(Layer):
    """Layer normalization over the units, or over the channels at each position.

    It has no learned scale or offset, and its input must have mean 0, as after `Dense`.

    Examples:
        >>> ww.LayerNorm().forward((), jnp.array([[1.0, 5.0]])).round(3).tolist()
        [[-1.0, 1.0]]
    """

    @property
    def traits(self) -> Traits:
        return replace(POSITIONWISE, cost=0.2)

    def forward(self, params: PyTree, x: Activations) -> Activations:
        centered = x - x.mean(-1, keepdims=True)
        return centered * _compute_inverse_deviation(jnp.mean(centered**2, -1, keepdims=True))

    def propagate(self, covariance: Covariance) -> Covariance:
        if not covariance.has_zero_mean:
            base.require_gaussian(covariance)

        def normalize(moment: Array, first: Array, second: Array) -> Array:
            a, b = map(_compute_inverse_deviation, covariance.variances(first, second))
            return moment * a * b

        return covariance.map_pairs(normalize, covariance.left, covariance.right)


def _compute_inverse_deviation(variance: Array) -> Array:
    return jax.lax.rsqrt(variance + _NORMALIZATION_EPSILON)


class Dropout(Layer):
    """Set each unit to 0 with probability `rate`, and divide the others by 1 − `rate`.

    Each example has its own mask, so only the diagonal of `kernel(net, x)` has the extra variance.
    In a finite network, the layer's two parameters seed the masks, one for each row of a batch.

    Args:
        rate: The probability of dropping a unit, from 0 to below 1.

    Raises:
        WidthwiseError: `rate` is out of range.

    Examples:
        >>> ww.kernel(ww.Sequential(ww.Dropout(0.5), ww.Dense()), np.ones((2, 3))).tolist()
        [[2.0, 1.0], [1.0, 2.0]]
    """

    rate: Scalar

    def __init__(self, rate: float) -> None:
        self.rate = base.validate_hyperparameter("rate", rate)
        if isinstance(self.rate, float) and self.rate >= 1:
            raise WidthwiseError(f"rate, the probability of dropping, must be below 1; got {rate}.")

    @property
    def traits(self) -> Traits:
        return replace(POSITIONWISE, reads_same_example=True, cost=0.2)

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        return {"seed": Parameter((2,), 1.0)}, shape

    def forward(self, params: PyTree, x: Activations) -> Activations:
        seed = jax.lax.stop_gradient(params["seed"]).astype(jnp.float32).view(jnp.uint32)
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")

        def draw_row(index: Array) -> Array:
            return jax.random.uniform(jax.random.fold_in(key, index), x.shape[1:], jnp.float32)

        is_kept = jax.vmap(draw_row)(jnp.arange(len(x))) >= self.rate
        return jnp.where(is_kept, x / (1 - self.rate), 0)

    def propagate(self, covariance: Covariance) -> Covariance:
        is_same_position = covariance.create_position_identity()

        def scale(moment: Array, is_same_example: Array | bool) -> Array:
            return jnp.where(is_same_position & is_same_example, moment / (1 - self.rate), moment)

        cross, ntk = covariance.cross, covariance.ntk
        if (is_same_example := covariance.same_example) is not None:
            cross, ntk = jax.tree.map(lambda moment: scale(moment, is_same_example), (cross, ntk))
        left, right = scale(covariance.left, True), scale(covariance.right, True)
        units = covariance.units._replace(is_centered=covariance.has_zero_mean)
        return replace(
            covariance, cross=cross, left=left, right=right, ntk=ntk, gaussian=False, units=units
        )
