"""Learned vectors for tokens and for positions."""

import math
from collections.abc import Sequence
from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.layers import base
from widthwise.layers.base import POSITIONWISE, Activations, Layer, Parameter, Scalar, Traits
from widthwise.layers.covariance import Covariance, broadcast_positions
from widthwise.layers.inputs import Inputs, Shape

# Tokens are stored as floats, and float32 holds every integer up to this.
_MAX_VOCABULARY_SIZE = 2**24


class Embedding(Layer):
    """As a network's first layer, replace each token by its own Gaussian vector.

    The inputs are integers of shape (n, length).

    Args:
        vocabulary_size: The number of distinct tokens, at most 2²⁴. They count from 0.
        weight_var: The prior variance of each entry of a vector. Default: 1.

    Raises:
        WidthwiseError: An argument is out of range.

    Examples:
        >>> net = ww.Sequential(ww.Embedding(10), ww.Flatten(), ww.Dense())
        >>> ww.kernel(net, [[7, 2], [7, 3]]).tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """

    vocabulary_size: int = eqx.field(static=True)
    weight_var: Scalar

    def __init__(self, vocabulary_size: int, *, weight_var: float = 1.0) -> None:
        self.vocabulary_size = validation.validate_integer(
            "vocabulary_size", vocabulary_size, maximum=_MAX_VOCABULARY_SIZE
        )
        self.weight_var = base.validate_hyperparameter("weight_var", weight_var)

    @property
    def traits(self) -> Traits:
        traits = replace(POSITIONWISE, widths=1, spatial=True, rank=1, linear=True, cost=0)
        return replace(traits, supports_mask=True, vocabulary_size=self.vocabulary_size)

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        table = Parameter((self.vocabulary_size, widths[0]), self.weight_var)
        return {"weight": table}, (*shape[:-1], widths[0])

    def forward(self, params: PyTree, x: Activations) -> Activations:
        vectors = params["weight"].at[x[..., 0].astype(jnp.int32)].get(mode="clip")
        return base.compute_deviation(self.weight_var) * vectors + self._flag_invalid(x)

    def compute_input_covariance(
        self, left: Inputs, right: Inputs, *, paired: bool = False, ntk: bool = False
    ) -> Covariance:
        def compare(_: Array, first: Array, second: Array) -> Array:
            first, second = broadcast_positions(first, second, 1) if paired else (first, second)
            return (first == second) + self._flag_invalid(first) + self._flag_invalid(second)

        tokens = left.x[..., 0].T[:, :, None], right.x[..., 0].T[:, None]
        covariance = Covariance.from_inputs(left, right, paired).map_pairs(compare, *tokens)
        return replace(covariance, ntk=jnp.zeros_like(covariance.cross) if ntk else None)

    def propagate(self, covariance: Covariance) -> Covariance:
        return covariance.weighted(self.weight_var, 0.0)

    def compute_skip_gain(self, positions: Shape) -> int:
        return 0

    def _flag_invalid(self, x: Array) -> Array:
        """Return 0 for a token, and NaN for any other value, which cannot raise if it is traced."""
        is_token = (x >= 0) & (x < self.vocabulary_size) & (x == jnp.round(x))
        return jnp.where(is_token, jnp.zeros_like(x), jnp.nan)

    def _estimate_flops(self, shape: Shape, widths: Sequence[int]) -> float:
        return (base.FLOPS_PER_VALUE * shape[0]) * widths[0]


class PositionalEmbedding(Layer):
    """Add an independent Gaussian vector at each position. Its input must be Gaussian.

    A finite network has vectors for the positions of the inputs that it was initialised with, and
    accepts any inputs that are no longer.

    Args:
        weight_var: The prior variance of each entry of a vector. Default: 1.

    Examples:
        >>> ww.PositionalEmbedding().parameters((10, 16), [])[0]["weight"].shape
        (10, 16)
    """

    weight_var: Scalar

    def __init__(self, *, weight_var: float = 1.0) -> None:
        self.weight_var = base.validate_hyperparameter("weight_var", weight_var)

    @property
    def traits(self) -> Traits:
        return Traits(mixes_positions=False, linear=True, smooth=True, supports_mask=True, cost=0)

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        return {"weight": Parameter(shape, self.weight_var)}, shape

    def forward(self, params: PyTree, x: Activations) -> Activations:
        vectors = params["weight"][tuple(map(slice, x.shape[1:-1]))]
        if vectors.shape != x.shape[1:]:
            raise WidthwiseError(
                f"it has vectors for positions of shape {params['weight'].shape[:-1]}, but its "
                f"input has {x.shape[1:-1]}. Initialise or fit with inputs padded to that length."
            )
        return x + base.compute_deviation(self.weight_var) * vectors

    def propagate(self, covariance: Covariance) -> Covariance:
        base.require_gaussian(covariance)
        identity = jnp.asarray(covariance.create_position_identity(), covariance.cross.dtype)
        return covariance.map(lambda moment: moment + self.weight_var * identity)

    def compute_skip_gain(self, positions: Shape) -> int:
        return 1

    def _estimate_flops(self, shape: Shape, widths: Sequence[int]) -> float:
        return base.FLOPS_PER_VALUE * math.prod(shape)
