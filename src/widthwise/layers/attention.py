"""Layers that mix positions with weights from each input: attention and graph aggregation."""

import math
from collections.abc import Sequence
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.layers import base
from widthwise.layers.base import AffineLayer, Parameter, Scalar, StructuredLayer, Traits
from widthwise.layers.covariance import Covariance, mix_positions
from widthwise.layers.inputs import Inputs, Shape
from widthwise.numerics.closed_forms import compute_sqrt_and_inverse


class SelfAttention(StructuredLayer, AffineLayer):
    """Multi-head self-attention over all valid positions, with an output projection.

    Queries equal keys, and scores are divided by a head's size, not by its root. That gives a
    Gaussian limit (Hron et al., 2020), in which the attention weights are the softmax of
    `score_scale` times the input's own covariance between positions.

    Args:
        score_scale: The factor of the scores. At 0, attention is uniform. Default: 1.
        weight_var: The prior variance of a weight of the output projection, times the fan-in.
            That of the queries and values is 1. Default: 1.
        bias_var: The prior variance of a bias. Default: 0.
        heads: The finite network's heads, each of width / `heads` units, rounded up. The kernel
            does not depend on it. Default: 1.

    Raises:
        WidthwiseError: An argument is out of range.

    Examples:
        >>> ww.SelfAttention(heads=4).parameters((10, 3), [16])[1]
        (10, 16)
    """

    score_scale: Scalar
    heads: int = eqx.field(static=True)

    def __init__(
        self,
        score_scale: float = 1.0,
        *,
        weight_var: float = 1.0,
        bias_var: float = 0.0,
        heads: int = 1,
    ) -> None:
        self.score_scale = base.validate_hyperparameter("score_scale", score_scale, is_signed=True)
        self.heads = validation.validate_integer("heads", heads)
        self._set_variances(weight_var, bias_var)

    @property
    def traits(self) -> Traits:
        return Traits(widths=1, smooth=True, supports_mask=True, cost=4)

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        _require_positions(len(shape) - 1)
        head_units = self.heads * -(-widths[0] // self.heads)
        projection = Parameter((shape[-1], head_units), 1 / shape[-1])
        tree = {"query": projection, "value": projection}
        return tree | self._declare_weights(head_units, widths[0]), (*shape[:-1], widths[0])

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        n, *positions, fan_in = inputs.shape
        x = inputs.x.reshape(n, -1, fan_in) / math.sqrt(fan_in)
        queries, values = (
            (x @ params[name]).reshape(*x.shape[:2], self.heads, -1) for name in ("query", "value")
        )
        scores = jnp.einsum("nshu,nthu->nhst", queries, queries) / queries.shape[-1]
        is_key = None if inputs.mask is None else inputs.mask.reshape(n, 1, 1, -1)
        attention = _compute_softmax(self.score_scale * scores, -1, is_key)
        heads = jnp.einsum("nhst,nthu->nshu", attention, values).reshape(n, *positions, -1)
        weight_scale, bias_scale = self._compute_scales(heads.shape[-1])
        output = weight_scale * (heads @ params["weight"]) + bias_scale * params["bias"]
        return replace(inputs, x=output)

    def propagate(self, covariance: Covariance) -> Covariance:
        _require_positions(rank := covariance.rank)
        positions, count = covariance.positions, math.prod(covariance.positions)
        # From the axes of pairs to all of the left input's axes and then the right input's.
        order = [*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)]

        def merge_axes(moment: Array) -> Array:
            moved = jnp.moveaxis(moment, order, range(2 * rank))
            return moved.reshape(count, count, *moment.shape[2 * rank :])

        def attend(own: Array, mask: Array | None) -> Array:
            is_key = None if mask is None else mask.reshape(count, *mask.shape[rank:])
            return _compute_softmax(self.score_scale * merge_axes(own), 1, is_key)

        def mix(moment: Array, first: Array, second: Array) -> Array:
            mixed = mix_positions(merge_axes(moment), first, second)
            split = mixed.reshape(*positions * 2, *mixed.shape[2:])
            return jnp.moveaxis(split, range(2 * rank), order)

        left = attend(covariance.left, covariance.left_mask)
        right = attend(covariance.right, covariance.right_mask)
        # The values have weights of variance 1. The queries' gradient vanishes at infinite width.
        values = covariance.weighted(1.0, 0.0).map_pairs(mix, left, right)
        return values.weighted(self.weight_var, self.bias_var)

    def _estimate_flops(self, shape: Shape, widths: Sequence[int]) -> float:
        return super()._estimate_flops(shape, widths) + 4 * math.prod(shape[:-1]) ** 2 * widths[0]


def _require_positions(rank: int) -> None:
    if not rank:
        raise WidthwiseError(
            "its input has no positions. Pass sequences of shape (n, length, channels), and put it "
            "before any global pool or Flatten."
        )


def _compute_softmax(scores: Array, axis: int, is_key: Array | None) -> Array:
    """Return the softmax over valid keys. It and its gradient are finite even without any."""
    if is_key is not None:
        scores = jnp.where(is_key, scores, jnp.finfo(scores.dtype).min)
    return jax.nn.softmax(scores, axis)


class GraphAggregate(StructuredLayer):
    """For each node i, the sum over nodes j of `adjacency[i, j]` times the values at j.

    The inputs must be `ww.Inputs(x, adjacency=...)`. The adjacency may be asymmetric.

    Args:
        normalize: Whether to use D^(−1/2) (A + I) D^(−1/2) for the adjacency A, as Kipf and
            Welling (2017) do. D holds the absolute sums of A + I, over rows on the left and over
            columns on the right. Default: False.

    Examples:
        >>> graph = ww.Inputs(jnp.array([[[1.0], [2.0]]]), adjacency=np.eye(2, k=1)[None])
        >>> ww.GraphAggregate().forward_inputs((), graph).x.ravel().tolist()
        [2.0, 0.0]
    """

    normalize: bool = eqx.field(static=True)

    def __init__(self, *, normalize: bool = False) -> None:
        if normalize not in (True, False):
            raise WidthwiseError(f"normalize must be True or False; got {normalize!r}.")
        self.normalize = bool(normalize)

    @property
    def traits(self) -> Traits:
        return Traits(rank=1, linear=True, smooth=True, supports_mask=True, cost=2)

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        return (), shape

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        edges = None if inputs.adjacency is None else jnp.moveaxis(inputs.adjacency, 0, -1)
        weights = self._compute_weights(edges).astype(inputs.dtype)
        return replace(inputs, x=jnp.einsum("ijn,nju->niu", weights, inputs.x))

    def propagate(self, covariance: Covariance) -> Covariance:
        sides = map(self._compute_weights, (covariance.left_adjacency, covariance.right_adjacency))
        return covariance.map_pairs(mix_positions, *sides)

    def _compute_weights(self, edges: Array | None) -> Float[Array, "nodes nodes ..."]:
        if edges is None:
            raise WidthwiseError(
                "its input has no adjacency. Pass ww.Inputs(x, adjacency=a), with a of shape "
                "(n, nodes, nodes), and put it before any layer that changes the positions."
            )
        if not self.normalize:
            return edges
        edges += jnp.expand_dims(jnp.eye(len(edges), dtype=edges.dtype), range(2, edges.ndim))
        degrees = (jnp.abs(edges).sum(axis, keepdims=True) for axis in (0, 1))
        return edges * math.prod(compute_sqrt_and_inverse(degree)[1] for degree in degrees)

    def _estimate_flops(self, shape: Shape, widths: Sequence[int]) -> float:
        return 2 * shape[0] * math.prod(shape)
