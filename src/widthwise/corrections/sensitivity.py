"""The derivatives of the final kernel with respect to a hidden layer's second moments.

The kernel rules act pair by pair: the final kernel at points (a, b) depends only on a layer's
products φφᵀ at (a, a), (a, b) and (b, b). So a change Δ of those changes it, to first order, by

    D(a, b) = χ_row Δ(a, a) + χ_pair Δ(a, b) + χ_column Δ(b, b)

with fixed arrays χ. For a layer with positions, each product is also summed over the positions, or
over their pairs if a pool follows. One backward pass gives χ for every layer.

Activations are differentiated in forward mode. In reverse mode, a quadrature rule's work for each
variance would be repeated for each pair.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from widthwise.core.compilation import task_jit
from widthwise.core.precision import use_precision
from widthwise.layers.base import Layer
from widthwise.layers.containers import Chain
from widthwise.layers.covariance import Covariance
from widthwise.layers.dense import Dense
from widthwise.numerics.coincidence import is_coincident

#: The distinct second derivatives, as pairs of indices into (row, pair, column).
DERIVATIVE_PAIRS = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))


def get_moments(covariance: Covariance) -> tuple[Array, Array, Array]:
    """Return the arrays in the order (row, pair, column)."""
    return covariance.left, covariance.cross, covariance.right


def replace_moments(covariance: Covariance, moments: Sequence[Array]) -> Covariance:
    """Return `covariance` with new arrays, given in the order of `get_moments`."""
    left, cross, right = moments
    return replace(covariance, left=left, cross=cross, right=right)


def _sum_products(factors: Array, values: Sequence[Array]) -> Array:
    first, *rest = (factor * value for factor, value in zip(factors, values, strict=True))
    return sum(rest, first)


class Sensitivity(NamedTuple):
    """The first and second derivatives with respect to products that have no positions."""

    #: χ_row, χ_pair and χ_column
    first: Float[Array, "3 joint n"]
    #: In the order of `DERIVATIVE_PAIRS`.
    second: Float[Array, "6 joint n"]
    #: Of the kernel's diagonal, which depends on one product only.
    diagonal_first: Float[Array, "joint 1"]
    diagonal_second: Float[Array, "joint 1"]

    @classmethod
    def from_readout(cls, weight_var: float, joint_count: int, n: int) -> Self:
        """Return the last hidden layer's sensitivity: the readout is linear in the products."""
        first, second = np.zeros((3, joint_count, n)), np.zeros((6, joint_count, n))
        first[1] = weight_var
        diagonal = np.full((joint_count, 1), weight_var)
        return cls(*jax.device_put((first, second, diagonal, 0 * diagonal)))

    def compute_linear_change(self, change: Sequence[Array]) -> tuple[Array, Array]:
        """Return D and its diagonal, for a `change` in the order of `get_moments`."""
        return _sum_products(self.first, change), self.diagonal_first * change[0]

    def compute_curvature(self, products: Sequence[Array]) -> tuple[Array, Array]:
        """Return the second-order change and its diagonal, from products for `DERIVATIVE_PAIRS`."""
        halved = [p / (1 + (i == j)) for (i, j), p in zip(DERIVATIVE_PAIRS, products, strict=True)]
        return _sum_products(self.second, halved), self.diagonal_second * halved[0]

    def expand_kernel(self, change: Sequence[Array]) -> tuple[Array, Array]:
        """Return the change of the kernel and of its diagonal, to second order in `change`."""
        curvature = self.compute_curvature([change[i] * change[j] for i, j in DERIVATIVE_PAIRS])
        return jax.tree.map(jnp.add, self.compute_linear_change(change), curvature)


@task_jit()
def pull_back_sensitivity(later: Sensitivity, block: Layer, products: Covariance) -> Sensitivity:
    """Return the sensitivity to the `products` that enter `block`, from that to its outputs."""
    primals = get_moments(products)

    def expand_kernel(*inputs: Array) -> tuple[Array, Array]:
        outputs = block.propagate(Covariance.from_moments(*inputs))
        # Equal inputs stay equal in any finite network. The derivatives of their covariance
        # would grow with depth in the chaotic phase, and then cancel.
        mean_variance = outputs.left / 2 + outputs.right / 2
        cross = jnp.where(is_coincident(*primals), mean_variance, outputs.cross)
        moments = outputs.left, cross, outputs.right
        return later.expand_kernel([x - jax.lax.stop_gradient(x) for x in moments])

    def differentiate_twice(pair: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        inner, outer = (tuple(map(jnp.full_like, primals, i == np.arange(3))) for i in pair)
        return jax.jvp(lambda *at: jax.jvp(expand_kernel, at, inner)[1], primals, outer)

    # A loop over the six pairs compiles the block's derivatives once.
    first, second = jax.lax.map(differentiate_twice, jnp.array(DERIVATIVE_PAIRS))
    return Sensitivity(first[0][:3], second[0], first[1][0], second[1][0])


def has_finite_derivatives(activation: Layer) -> bool:
    """Return whether the kernel rule has a finite sensitivity, for equal and for other inputs."""
    with use_precision():
        moments = jax.device_put((np.ones((2, 1)), np.array([[1.0], [0.5]]), np.ones((1, 1))))
        block, readout = Chain(Dense(), activation), Sensitivity.from_readout(1.0, 2, 1)
        sensitivity = pull_back_sensitivity(readout, block, Covariance.from_moments(*moments))
    return all(np.isfinite(np.asarray(array)).all() for array in sensitivity)


def linearize_activation(activation: Layer, inputs: Covariance) -> Covariance:
    """Return the derivatives of each output moment by its two variances and its covariance.

    They are on a new first axis, in the order of `get_moments`. The right points must be the first
    of the left points.
    """

    def differentiate(at: Covariance) -> Covariance:
        def differentiate_along(is_selected: Array) -> Covariance:
            tangent = replace_moments(at, list(map(jnp.full_like, get_moments(at), is_selected)))
            return jax.jvp(activation.propagate, (at,), (tangent,))[1]

        return jax.lax.map(differentiate_along, jnp.eye(3))

    slopes = differentiate(inputs)
    if not inputs.paired:
        return slopes
    # Between two positions, an input's own moment also depends on three others.
    own = differentiate(replace(inputs, cross=inputs.left, right=inputs.left)).cross
    return replace(slopes, left=own, right=own[..., : inputs.cross.shape[-1], :].mT)


def apply_slopes(slopes: Covariance, change: Covariance) -> Covariance:
    """Return the change after an activation, from the result of `linearize_activation`."""

    def apply_chain_rule(factors: Array, first: Array, moment: Array, second: Array) -> Array:
        first, second = change.variances(first, second)
        return _sum_products(factors, (first, moment, second))

    left, cross, right = get_moments(change)
    own_left, own_right = (
        apply_chain_rule(s, m, m, m) for s, m in ((slopes.left, left), (slopes.right, right))
    )
    return replace_moments(
        change, (own_left, apply_chain_rule(slopes.cross, left, cross, right), own_right)
    )


class PositionSensitivity(NamedTuple):
    """The first derivatives with respect to products, which have the positions of a layer."""

    #: χ_row, χ_pair and χ_column, as `left`, `cross` and `right`. All have the shape of `cross`.
    pairs: Covariance
    #: Of the kernel's diagonal, with the shape of the products' `left`.
    diagonal: Array


@task_jit()
def pull_back_positions(
    later: PositionSensitivity, block: Chain, products: Covariance
) -> PositionSensitivity:
    """Return the sensitivity to the `products` that enter `block`, from that to its outputs.

    Each layer of `block` must be linear or pointwise.
    """
    slopes, covariance = [], products
    for layer in block.layers:
        slopes.append(None if layer.traits.linear else linearize_activation(layer, covariance))
        covariance = layer.propagate(covariance)

    def propagate_change(moments: Sequence[Array]) -> tuple[Array, Array, Array]:
        change = replace_moments(products, moments)
        for layer, own in zip(block.layers, slopes, strict=True):
            change = layer.propagate(change) if own is None else apply_slopes(own, change)
        return get_moments(change)

    # With a copy of the variances for each pair, the pairs' derivatives are not summed.
    _, pull_back_pairs = jax.vjp(propagate_change, [products.cross] * 3)
    _, pull_back_diagonal = jax.vjp(
        lambda left: propagate_change([left, products.cross, products.right])[0], products.left
    )
    (pairs,), (diagonal,) = (
        pull_back_pairs(get_moments(later.pairs)),
        pull_back_diagonal(later.diagonal),
    )
    return PositionSensitivity(replace_moments(products, pairs), diagonal)
