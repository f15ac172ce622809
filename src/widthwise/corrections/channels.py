"""Monte Carlo estimates for hidden layers with positions, in which each channel is one sample.

A channel's pre-activations are Gaussian jointly over the images and the positions. That covariance
is too large to factorise, so channels are drawn from finite networks, and all channels of all
layers of one network are a batch. `widthwise.corrections.sensitivity` carries each channel's Δ to
the final kernel. The terms that are quadratic in Δ are then covariances over a layer's channels.

After the first layer, channels that read only M channels are biased by O(1/M). Three steps handle
that bias.

1. Each layer's input is rescaled, at each image and position, to its infinite-width mean square.
   This removes most of the bias, and the heavy tails of the estimate.
2. Networks whose channels read only a quarter of the channels have four times the remaining bias,
   so Richardson extrapolation cancels it.
3. What is left is of the order of the two levels' squared difference, and is added to the error.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from widthwise.core.compilation import task_jit
from widthwise.core.results import Moments, compute_rms, compute_weighted_sum
from widthwise.corrections.monte_carlo_route import BatchEstimate, TermEstimator, average_samples
from widthwise.corrections.route import ExpansionPoint
from widthwise.corrections.sensitivity import (
    PositionSensitivity,
    Sensitivity,
    get_moments,
    pull_back_positions,
    replace_moments,
)
from widthwise.layers.containers import Chain
from widthwise.layers.covariance import Covariance
from widthwise.layers.inputs import Shape
from widthwise.layers.static_analysis import LayerStack, estimate_forward_flops
from widthwise.numerics.closed_forms import compute_sqrt_and_inverse
from widthwise.numerics.random import PRNGKey, fold_in, sample_normal_like

#: The width of the networks that are drawn.
CHANNEL_COUNT = 64
# The extrapolation's second level reads one channel in this many.
_LEVEL_RATIO = 4
_MAX_IMAGES_PER_CHUNK = 32
# In multiplications of a matrix product: one channel's contraction with one entry of χ, the second
# derivatives for one entry and one layer, and the fixed overhead of one network.
_CONTRACTION_COST, _CURVATURE_COST, _NETWORK_OVERHEAD = 6, 300, 3e5
# The work in one batch, in multiplications.
_BATCH_COST = 1e8
# The peak memory, in float64 values: for each entry of the layers' covariances, each entry of the
# channels' D, each activation, each weight, and each variance that a quadrature rule reads.
_VALUES_PER_ENTRY, _VALUES_PER_CHANGE, _VALUES_PER_ACTIVATION, _VALUES_PER_WEIGHT = 12, 6, 2, 3
_VALUES_PER_QUADRATURE = 2000
# A layer's kernel rule that costs more, in multiples of ReLU's, is a quadrature.
_MAX_CLOSED_FORM_COST = 10


class ChannelCost(NamedTuple):
    """The size of the work for the layers of a network that have positions."""

    #: The multiplications of one network, for one image and for each of its pairs.
    per_image: float
    per_pair: float
    #: The memory in bytes, likewise, with two networks at a time.
    bytes_per_image: float
    bytes_per_pair: float
    #: The memory for their weights.
    weight_bytes: float

    @classmethod
    def estimate(cls, stack: LayerStack, shape: Shape) -> "ChannelCost":
        """Return the cost for inputs of this shape."""
        shapes, forward_cost, weight_count = [stack.preprocessing.parameters(shape, ())[1]], 0.0, 0
        for block in stack.channel_blocks:
            x = np.broadcast_to(0.0, (1, *shapes[-1]))
            forward_cost += estimate_forward_flops(block, x, (), CHANNEL_COUNT) / 2
            tree, output_shape = block.parameters(shapes[-1], [CHANNEL_COUNT])
            weight_count += sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))
            shapes.append(output_shape)
        positions = np.array([math.prod(each[:-1]) for each in shapes], float)
        entries, counts = positions ** (1 + stack.is_paired), np.array([s[-1] for s in shapes[1:]])
        rule_cost = Chain(*stack.channel_blocks).traits.cost
        pair_cost = _CONTRACTION_COST * counts @ entries[1:]
        pair_cost += (
            _CURVATURE_COST * max(rule_cost / 100, 1) * np.arange(len(counts)) @ entries[:-1]
        )
        has_quadrature = rule_cost > _MAX_CLOSED_FORM_COST * len(counts)
        arrays = _VALUES_PER_ACTIVATION * counts + _VALUES_PER_QUADRATURE * has_quadrature
        pair_arrays = _VALUES_PER_ENTRY * entries[:-1].sum() + _VALUES_PER_CHANGE * counts.max(
            initial=0
        )
        sizes = arrays @ positions[:-1], pair_arrays, _VALUES_PER_WEIGHT * weight_count
        return cls(forward_cost, pair_cost, *(8.0 * size for size in sizes))

    def count_multiplications(self, joint_count: int, n: int) -> float:
        """Return the cost of one network."""
        pair_cost = self.per_pair + 3 * n * CHANNEL_COUNT
        return joint_count * (self.per_image + n * pair_cost) + _NETWORK_OVERHEAD

    def count_row_bytes(self, n: int) -> float:
        """Return the memory for each joint point."""
        return self.bytes_per_image + n * self.bytes_per_pair


class _ChannelSampler(eqx.Module):
    """Finite networks up to the last layer with positions, and the kernel's derivatives there."""

    point: ExpansionPoint
    blocks: tuple[Chain, ...]
    flatten: Chain
    #: The inputs of the first block, in the precision of the forward pass.
    images: Float[Array, " joint *features"]
    #: E φφᵀ of each block.
    products: tuple[Covariance, ...]
    sensitivities: tuple[PositionSensitivity, ...]
    #: The sensitivity to the products after `flatten`.
    flat_sensitivity: Sensitivity

    def sample_network(self, input_fraction: Array, key: PRNGKey) -> BatchEstimate:
        """Return each layer's estimates from one network, for one channel of that layer."""
        channels, n = self._sample_channels(input_fraction, key), self.point.n
        estimates = []
        for phi, sensitivity in zip(channels, self.sensitivities, strict=True):
            changes = _contract_channels(sensitivity, phi)
            count = phi.shape[-1]
            change, diagonal = (each - each.mean(axis=-1, keepdims=True) for each in changes)
            shifts = jax.vmap(self.point.compute_shifts, -1)(change, diagonal[n:])
            estimates.append([shift.sum(axis=0) / (count - 1) for shift in shifts])
        mean, variance, score_variance = map(jnp.stack, zip(*estimates, strict=True))
        curvature, diagonal = self._sample_curvature(channels)
        slopes = jax.vmap(self.point.differentiate_moments)(curvature, diagonal[:, n:, 0])
        return mean + slopes[0], variance + slopes[1], score_variance

    def _sample_channels(self, input_fraction: Array, key: PRNGKey) -> list[Array]:
        """Return each block's activations. A block reads `input_fraction` of the channels."""
        images, shape, declared, value_count = self.images, self.images.shape[1:], [], 0
        for block in self.blocks:
            tree, shape = block.parameters(shape, [CHANNEL_COUNT])
            declared.append(tree)
            value_count += math.prod(shape)
        params = sample_normal_like(key, declared, images.dtype)
        blocks = jax.tree.map(lambda value: jnp.asarray(value, images.dtype), self.blocks)

        def forward(rows: Array) -> list[Array]:
            values, outputs = images[rows], []
            for block, own, products in zip(blocks, params, self.products, strict=True):
                outputs.append(block.forward(own, values))
                count = outputs[-1].shape[-1]
                values = outputs[-1] * (jnp.arange(count) < input_fraction * count)
                variance = jnp.moveaxis(products.same_position(products.left), -2, 0)[rows]
                square = jnp.mean(values.astype(float) ** 2, axis=-1, keepdims=True)
                values *= (jnp.sqrt(variance) * compute_sqrt_and_inverse(square)[1]).astype(
                    values.dtype
                )
            return outputs

        # A chunk has about as many activations as there are weights, which each chunk reads.
        size = sum(leaf.size for leaf in jax.tree.leaves(params)) / value_count
        chunk_count = math.ceil(len(images) / int(np.clip(size, 1, _MAX_IMAGES_PER_CHUNK)))
        rows = np.arange(len(images) + -len(images) % chunk_count).clip(max=len(images) - 1)
        chunks = jax.lax.map(forward, rows.reshape(chunk_count, -1))
        return [each.reshape(-1, *each.shape[2:])[: len(images)].astype(float) for each in chunks]

    def _sample_curvature(self, channels: Sequence[Array]) -> tuple[Array, Array]:
        """Return the second-order change of the kernel and of its diagonal, for each layer.

        It is small and costly, so each layer has one direction: its channels' Δ, summed with
        alternating signs and scaled to the covariance of one.
        """
        # The first and second derivatives of a block's outputs, by each direction so far.
        derivatives: PyTree = ()
        for index, (phi, products) in enumerate(zip(channels, self.products, strict=True)):
            count = phi.shape[-1]
            signed = phi * (math.sqrt(count) * (-1.0) ** np.arange(count))
            direction = _compute_bilinear_moments(signed, phi, self.point.n, products.paired)
            new = jax.tree.map(lambda m: m[None], (direction, [0 * m for m in direction]))
            if index:
                later = _push_derivatives(self.blocks[index], self.products[index - 1], derivatives)
                new = jax.tree.map(lambda *parts: jnp.concatenate(parts), later, new)
            derivatives = new
        first, second = _push_derivatives(self.flatten, self.products[-1], derivatives)

        def expand_kernel(first: Sequence[Array], second: Sequence[Array]) -> tuple[Array, Array]:
            # The terms that are odd in the direction have mean 0. Its two signs cancel them.
            sides = (
                self.flat_sensitivity.expand_kernel([sign * m for m in first]) for sign in (1, -1)
            )
            linear = self.flat_sensitivity.compute_linear_change(second)
            return jax.tree.map(lambda *parts: sum(parts) / 2, linear, *sides)

        return jax.vmap(expand_kernel)(first, second)


def _compute_bilinear_moments(first: Array, second: Array, n: int, paired: bool) -> list[Array]:
    """Return the mean over channels of `first` × `second`, in the order of `get_moments`."""

    def multiply_row(a: Array, b: Array) -> Array:
        return Covariance.from_inputs(a[None], b[None], paired).cross[..., 0]

    left = jax.vmap(multiply_row, out_axes=-2)(first, second)
    return [left, Covariance.from_inputs(first, second[:n], paired).cross, left[..., :n, :].mT]


def _push_derivatives(layer: Chain, at: Covariance, derivatives: PyTree) -> PyTree:
    """Return stacked first and second derivatives of the moments, carried through `layer`."""

    def differentiate(moments: list[Array], first: list[Array]) -> list[Array]:
        def propagate(moments: list[Array]) -> list[Array]:
            return list(get_moments(layer.propagate(replace_moments(at, moments))))

        return jax.jvp(propagate, (moments,), (first,))[1]

    def propagate_derivatives(
        first: list[Array], second: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        return jax.jvp(differentiate, (list(get_moments(at)), first), (first, second))

    return jax.vmap(propagate_derivatives)(*derivatives)


def _contract_channels(
    sensitivity: PositionSensitivity, phi: Float[Array, "joint ..."]
) -> tuple[Float[Array, "joint n channels"], Float[Array, "joint channels"]]:
    """Return D and its diagonal for each channel's φφᵀ, from which no mean is subtracted."""
    layout, (joint_count, *_, count) = sensitivity.pairs, phi.shape
    n, rank, is_paired = layout.cross.shape[-1], layout.rank, layout.paired
    phi = phi.reshape(joint_count, -1, count).swapaxes(0, 1)

    def merge_positions(chi: Array) -> Array:
        """Return `chi` with one axis for the positions, or one for each side's."""
        order = [*range(0, 2 * rank, 2), *range(1, 2 * rank, 2), -2, -1]
        chi = chi.transpose(order) if is_paired else chi
        return chi.reshape((len(phi),) * (1 + is_paired) + chi.shape[-2:])

    def add_position(total: tuple[Array, Array], arrays: tuple) -> tuple[tuple, None]:
        own, row, pair, column, diagonal = arrays

        def apply_chi(chi: Array, side: str) -> Array:
            """Return χ times the activations of point `side`, summed over its positions."""
            if is_paired:
                return jnp.einsum(f"qab,q{side}c->abc", chi, phi if side == "a" else phi[:, :n])
            return chi[..., None] * (own[:, None] if side == "a" else own[:n])

        change = own[:, None] * (apply_chi(row, "a") + apply_chi(pair, "b")) + own[:n] * apply_chi(
            column, "b"
        )
        return (total[0] + change, total[1] + own * apply_chi(diagonal, "a")[:, 0]), None

    chis = map(merge_positions, (*get_moments(layout), sensitivity.diagonal))
    zeros = jnp.zeros((joint_count, n, count)), jnp.zeros((joint_count, count))
    return jax.lax.scan(add_position, zeros, (phi, *chis))[0]


@task_jit()
def _sample_batch(
    sampler: _ChannelSampler, input_fraction: float, weights: Array, count: Array, key: PRNGKey
) -> BatchEstimate:
    """Return the mean estimates of `count` networks, times each layer's entry of `weights`."""

    def sample_network(index: Array) -> BatchEstimate:
        return sampler.sample_network(jnp.asarray(input_fraction), fold_in(key, index))

    mean, variance, score_variance = average_samples(sample_network, count)
    return (
        weights[:, None, None] * mean,
        weights[:, None, None] * variance,
        weights @ score_variance,
    )


@task_jit(1)
def propagate_images(
    stack: LayerStack, n: int, joint: Array
) -> tuple[Array, list[Covariance], Covariance]:
    """Return the first block's inputs, each block's products, and the flattened products."""
    images = stack.preprocess(joint)
    products = [Covariance.from_inputs(images, images[:n], stack.is_paired)]
    for block in stack.channel_blocks:
        products.append(block.propagate(products[-1]))
    flat = stack.flatten.propagate(products[-1])
    return images, products[1:], Covariance.from_moments(*get_moments(flat))


def create_estimators(
    stack: LayerStack,
    point: ExpansionPoint,
    images: Float[Array, " joint *features"],
    products: Sequence[Covariance],
    flat_sensitivity: Sensitivity,
    *,
    allows_float32: bool,
    network_cost: float,
    seed: int,
) -> list[TermEstimator]:
    """Return the estimators of the two levels, or only the first if there is one layer.

    Args:
        stack: The network.
        point: The infinite-width posterior.
        images: The first result of `propagate_images`.
        products: Its second result.
        flat_sensitivity: The sensitivity to its third result.
        allows_float32: Whether the networks' forward pass may be in float32.
        network_cost: The multiplications for one network.
        seed: The random seed.
    """
    blocks = stack.channel_blocks
    flat_pairs = Covariance.from_moments(*np.asarray(flat_sensitivity.first))
    sensitivities = [PositionSensitivity(flat_pairs, flat_sensitivity.diagonal_first)]
    for block, inputs in zip((stack.flatten, *blocks[:0:-1]), products[::-1], strict=True):
        sensitivities.insert(0, pull_back_positions(sensitivities[0], block, inputs))

    images = jax.device_put(np.asarray(images, np.float32 if allows_float32 else np.float64))
    sampler = _ChannelSampler(
        point,
        blocks,
        stack.flatten,
        images,
        tuple(products),
        tuple(sensitivities[:-1]),
        flat_sensitivity,
    )

    count, layers = max(int(_BATCH_COST / network_cost), 1), range(len(blocks))
    # The first layer's channels have no bias.
    narrow = -np.minimum(layers, 1) / (_LEVEL_RATIO - 1)
    width_factors = np.array([max(x.traits.width_factor for x in b.layers) for b in blocks])
    estimators = []
    for ratio, weights in ((1, 1 - narrow), (_LEVEL_RATIO, narrow))[: len(blocks)]:
        arguments = sampler, 1 / ratio, weights / width_factors, np.int32(count)
        size, cost = count * CHANNEL_COUNT, network_cost / CHANNEL_COUNT
        sample = partial(_sample_batch, *arguments)
        estimators.append(TermEstimator(sample, [seed, 0, 1 + ratio], size, cost, layers, ratio))
    return estimators


def add_bias_bound(wide: Sequence[Moments], narrow: Sequence[Moments]) -> list[Moments]:
    """Return the `narrow` level's terms, with the extrapolation's bias added to their errors.

    If a level's estimate is c (1 + b/M + b²/M²), that bias is r/(r − 1)² d²/c, for the levels'
    difference d and the ratio r of their M. Only a significant d counts.
    """
    ratio, count = _LEVEL_RATIO, len(wide) - 1
    weight = (ratio - 1) / ratio
    value = compute_weighted_sum(wide[1:], [weight] * count)
    difference = compute_weighted_sum([value, *narrow[1:]], [1] + [ratio - 1] * count)

    def add_bias(name: str) -> Float[np.ndarray, "layers n_test outputs"]:
        """Return the errors of one coefficient, with the bias in proportion to each entry."""
        noise = compute_rms(getattr(difference, f"{name}_error"))
        square = max(compute_rms(getattr(difference, name)) ** 2 - 4 * noise**2, 0)
        bias = ratio / (ratio - 1) ** 2 * square / max(compute_rms(getattr(value, name)), 1e-300)
        sizes = np.array([getattr(term, name) for term in wide[1:]])
        shares = sizes / max(compute_rms(np.hypot.reduce(sizes, axis=0)), 1e-300)
        return np.hypot([getattr(term, f"{name}_error") for term in narrow[1:]], bias * shares)

    terms = zip(narrow[1:], add_bias("mean"), add_bias("variance"), strict=True)
    return [narrow[0], *(Moments(term.mean, term.variance, *errors) for term, *errors in terms)]
