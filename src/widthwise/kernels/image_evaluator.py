"""The fast evaluator for images, which processes pairs of positions one offset at a time.

Three optimisations make it faster than the layers' rules on whole covariances:

- Pairs of images lie on the last axis, where XLA vectorises.
- Each image's variances at each layer are recorded once, by running it against itself, and are
  replayed for all of its pairs.
- A convolution relates only pairs of positions with the same offset, and acts on each offset as it
  does between equal positions. So the layers' own rules apply to one offset's slice, which stays in
  the cache. The second image is extended periodically, with a gap of zeros as wide as any padding,
  which gives every slice the same shape. Before a stride, only offsets that are multiples of it
  matter, which saves three quarters of the work for a stride of 2 × 2.
"""

import math
import operator
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from widthwise.core.compilation import task_jit
from widthwise.core.parallel import map_batches, map_tasks, pad_to_shape, split_range
from widthwise.core.resources import clip_to_available_memory, get_core_count
from widthwise.kernels.evaluators import (
    ENTRIES_PER_CALL,
    LIVE_ARRAY_COUNT,
    MAX_IMAGE_TILE_SIDE,
    PreparedNetwork,
)
from widthwise.layers.base import Layer, Traits
from widthwise.layers.containers import Chain, apply_kernel_rule, fold_leaves, propagate_leaves
from widthwise.layers.covariance import Covariance, average_leading_axes
from widthwise.layers.inputs import Shape
from widthwise.layers.network import Sequential, get_kernel

#: Returns the two sides' variances at each position, for the next layer that reads them.
VarianceSource = Callable[[Covariance], tuple[Array, Array]]
#: Returns the covariance at the offset with these steps.
SliceFunction = Callable[[tuple[Array, ...]], Covariance]

# The images that are paired with one image at once, if a network mixes positions.
_POOLED_LANE_COUNT = 8
# A larger pooling window has too many pairs of taps to apply while the slices are joined.
_MAX_FUSED_POOL_SIZE = 4


class ImageBatch(NamedTuple):
    """Images with their recorded variances. All arrays have shape (*positions, 1, images)."""

    channels: list[Array]
    variances: list[Array]


class ImageEvaluator:
    """Computes a tile column by column: a vector of left images against one right image.

    Only the single image is shifted by each offset, and the vector's roots are loop invariants.
    """

    def __init__(self, network: PreparedNetwork, ntk: bool) -> None:
        self.network, self._ntk = network, ntk
        entry_count = network.require_pair_memory()
        pair_bytes = 2 * entry_count * network.dtype.itemsize * LIVE_ARRAY_COUNT * get_core_count()
        available = int(clip_to_available_memory(MAX_IMAGE_TILE_SIDE * pair_bytes))
        self.side = self._lane_count = max(available // pair_bytes, 1)
        if network.info.traits.mixes_positions:
            self._lane_count = min(self._lane_count, _POOLED_LANE_COUNT)
            # Small images need several vectors in a tile, to outweigh a call's overhead.
            exponent = np.clip(np.log2(ENTRIES_PER_CALL / 64 / entry_count) / 2, 0, 2)
            self.side = self._lane_count * 2 ** int(exponent)

    def prepare_blocks(self, x: np.ndarray) -> list[tuple[ImageBatch, int]]:
        def prepare_block(rows: slice) -> tuple[ImageBatch, int]:
            return self._compute_variances(pad_to_shape(x[rows], self.side))[0], len(x[rows])

        return list(map_tasks(prepare_block, split_range(len(x), self.side), self.network.dtype))

    def compute_tile(
        self, left: tuple[ImageBatch, int], right: tuple[ImageBatch, int]
    ) -> Float[np.ndarray, "n1 n2"]:
        (first, n1), (second, n2) = left, right
        sizes = np.array([n1, n2], np.int32)
        tile = _compute_tile(self.network.net, first, second, sizes, self._lane_count, self._ntk)
        return np.asarray(tile)[:n1, :n2]

    def compute_diagonal(self, x: Float[np.ndarray, "n ..."]) -> Float[np.ndarray, " n"]:
        return map_batches(lambda rows: self._compute_variances(rows)[1], self.side, x)

    def _compute_variances(self, x: np.ndarray) -> tuple[ImageBatch, Array]:
        channels = list(np.moveaxis(x, (-1, 0), (0, -1))[..., None, :])
        return _record_variances(self.network.net, channels, self._ntk)


@task_jit(2)
def _record_variances(
    net: Sequential, channels: list[Array], ntk: bool
) -> tuple[ImageBatch, Array]:
    """Return the images with their variances, and the kernel's diagonal."""
    tape: list[Array] = []

    def record(covariance: Covariance) -> tuple[Array, Array]:
        tape.append(covariance.same_position(covariance.cross))
        return tape[-1], tape[-1]

    return ImageBatch(channels, tape), _compute_pairs(net, channels, channels, ntk, record)


@task_jit(4, 5)
def _compute_tile(
    net: Sequential, left: ImageBatch, right: ImageBatch, sizes: Array, lane_count: int, ntk: bool
) -> Float[Array, "side side"]:
    def slice_images(images: ImageBatch, index: Array, count: int) -> ImageBatch:
        return jax.tree.map(
            lambda a: jax.lax.dynamic_slice_in_dim(a, index * count, count, -1), images
        )

    def fill_rows(i: Array, tile: Array) -> Array:
        vector = slice_images(left, i, lane_count)

        def fill_column(j: Array, tile: Array) -> Array:
            image = slice_images(right, j, 1)
            tape = zip(vector.variances, image.variances, strict=True)
            values = _compute_pairs(net, vector.channels, image.channels, ntk, lambda _: next(tape))
            return jax.lax.dynamic_update_slice(tile, values[:, None], (i * lane_count, j))

        return jax.lax.fori_loop(0 * i, sizes[1], fill_column, tile)

    zeros = jnp.zeros((left.channels[0].shape[-1],) * 2, left.channels[0].dtype)
    return jax.lax.fori_loop(0 * sizes[0], -(-sizes[0] // lane_count), fill_rows, zeros)


class Offset(NamedTuple):
    """The second image's position minus the first's on each axis, modulo `periods`."""

    steps: tuple[Array, ...]
    periods: Shape

    def shift(self, array: Array) -> Array:
        """Return an array of the second image, indexed by the first image's positions."""
        gaps = [(0, period - n) for period, n in zip(self.periods, array.shape, strict=False)]
        doubled = jnp.tile(jnp.pad(array, [*gaps, (0, 0), (0, 0)]), (2,) * len(gaps) + (1, 1))
        return jax.lax.dynamic_slice(doubled, (*self.steps, *[0 * self.steps[0]] * 2), array.shape)

    def scale(self, factors: Shape) -> "Offset":
        """Return the same offset before layers with these total strides."""
        steps = tuple(step * factor for step, factor in zip(self.steps, factors, strict=True))
        return Offset(steps, tuple(map(operator.mul, self.periods, factors)))

    def mask_gap(self, covariance: Covariance) -> Covariance:
        """Return `covariance` with zeros where the second image has no position."""
        is_inside = self.shift(jnp.ones((*covariance.positions, 1, 1), covariance.cross.dtype))
        return covariance.map(lambda moment: moment * is_inside)

    def select_slice(self, paired: Covariance) -> Covariance:
        """Return this offset's slice of a covariance between all pairs of positions."""
        positions = np.indices(paired.positions, np.int32, sparse=True)
        axes = zip(positions, self.steps, self.periods, strict=True)
        index = tuple(side for at, step, period in axes for side in (at, (at + step) % period))
        return paired.map(lambda moment: moment.at[index].get(mode="clip"), paired=False)


def _compute_pairs(
    net: Sequential, left: list[Array], right: list[Array], ntk: bool, source: VarianceSource
) -> Array:
    """Return the kernel of pairs of images. Either side may be a single image."""
    layers, covariance = net.layers, _multiply_channels(left, right, ntk)
    if net.traits.mixes_positions:
        layers, covariance = _propagate_by_offsets(
            layers,
            covariance,
            lambda offset: _multiply_channels(left, list(map(offset.shift, right)), ntk),
            source,
        )
    # Covariances between positions are kept only until the last layer that reads them.
    while any(layer.traits.mixes_positions for layer in layers):
        if covariance.paired and _count_sliceable(layers, covariance.rank):
            get_slice = partial(Offset.select_slice, paired=covariance)
            aligned = covariance.unpaired()
            layers, covariance = _propagate_by_offsets(layers, aligned, get_slice, source)
        else:
            layers, covariance = layers[1:], _propagate_cross(layers[:1], covariance, source)
    return get_kernel(_propagate_cross(layers, covariance.unpaired(), source))[0]


def _multiply_channels(first: list[Array], second: list[Array], ntk: bool) -> Covariance:
    total = sum((a * b for a, b in zip(first, second, strict=True)), jnp.zeros((), first[0].dtype))
    return replace(Covariance.from_moments(*[total / len(first)] * 3, ntk=ntk), rank=total.ndim - 2)


def _discard_own_moments(covariance: Covariance) -> Covariance:
    """Replace `left` and `right` by a placeholder, so that XLA drops the work for them."""
    return replace(covariance, left=covariance.cross, right=covariance.cross)


def _propagate_cross(
    layers: Sequence[Layer],
    covariance: Covariance,
    source: VarianceSource,
    prepare: Callable[[Layer, Covariance], Covariance] = lambda _, covariance: covariance,
) -> Covariance:
    """Apply the layers' rules to `cross` and `ntk`, with the variances from `source`.

    `prepare` gets each leaf with its input, and returns the input to use.
    """

    def apply_rule(leaf: Layer, before: Covariance) -> Covariance:
        before = prepare(leaf, before)
        if not leaf.traits.linear:
            before = before.with_variances(*source(before))
        return _discard_own_moments(apply_kernel_rule(leaf, before))

    for layer in layers:
        covariance = propagate_leaves(layer, covariance, apply_rule)
    return covariance


def _list_strides(layers: Sequence[Layer], rank: int) -> list[Shape] | None:
    """Return the total stride before each leaf and after all, or None if offsets interact."""
    strides, is_circular = [], set()

    def apply_stride(leaf: Layer, stride: Shape | None) -> Shape | None:
        if stride is None or not (traits := leaf.traits).keeps_offsets:
            return None
        strides.append(stride)
        if traits.window is None:
            return stride
        is_circular.add(traits.window.padding == "circular")
        # A circular axis is its own period, which a stride need not divide.
        after = tuple(map(operator.mul, stride, traits.window.stride))
        return None if True in is_circular and (len(is_circular) > 1 or max(after) > 1) else after

    def merge(_: Layer, __: object, outputs: list[Shape | None]) -> Shape | None:
        return outputs[0] if len(set(outputs)) == 1 else None

    start: Shape | None = (1,) * rank
    total = fold_leaves(Chain(*layers), start, apply_stride, merge)
    return None if total is None else [*strides, total]


def _count_sliceable(layers: Sequence[Layer], rank: int) -> int:
    """Return how many of the first layers act on each offset alone."""
    counts = range(1, len(layers) + 1)
    return bisect(counts, False, key=lambda count: _list_strides(layers[:count], rank) is None)


def _propagate_by_offsets(
    layers: tuple[Layer, ...],
    aligned: Covariance,
    get_slice: Callable[[Offset], Covariance],
    source: VarianceSource,
) -> tuple[tuple[Layer, ...], Covariance]:
    """Apply as many layers as possible offset by offset. Return the rest, and the paired result.

    `aligned` is the input between equal positions, and `get_slice` returns it at any offset. A
    pool that follows is applied too, before the covariance of all pairs would exist.
    """
    count = _count_sliceable(layers, aligned.rank)
    strides = np.array(_list_strides(layers[:count], aligned.rank))
    # The length of one step of the output, in steps of each leaf's input and of the output.
    factors = strides[-1] // strides
    variances: list[tuple[Array, Array]] = []
    extents = []

    def record_variances(covariance: Covariance) -> tuple[Array, Array]:
        variances.append(source(covariance))
        return variances[-1]

    def record_extent(leaf: Layer, covariance: Covariance) -> Covariance:
        window = leaf.traits.window
        gap = np.array(window.size) // 2 if window and window.padding == "same" else 0
        extents.append(np.add(covariance.positions, gap))
        return covariance

    output = _propagate_cross(layers[:count], aligned, record_variances, record_extent)
    periods = tuple((-(-np.array([*extents, output.positions]) // factors)).max(axis=0).tolist())

    def compute_slice(steps: tuple[Array, ...]) -> Covariance:
        offsets = [Offset(steps, periods).scale(tuple(row)) for row in factors.tolist()]
        remaining, tape, offset = iter(offsets), iter(variances), offsets[0]

        def enter_leaf(leaf: Layer, covariance: Covariance) -> Covariance:
            nonlocal offset
            offset = next(remaining)
            return offset.mask_gap(covariance) if leaf.traits.window else covariance

        def replay_variances(_: Covariance) -> tuple[Array, Array]:
            left, right = next(tape)
            return left, offset.shift(right)

        output = _propagate_cross(layers[:count], get_slice(offset), replay_variances, enter_leaf)
        return _discard_own_moments(offsets[-1].mask_gap(output))

    pool = layers[count].traits
    if pool.pools and pool.window is None:
        pooled, size = _average_slices(compute_slice, periods), math.prod(output.positions)
    elif pool.pools and pool.window and max(pool.window.size) <= _MAX_FUSED_POOL_SIZE:
        pooled, size = _join_slices(compute_slice, periods, pool), math.prod(pool.window.size)
    else:
        return layers[count:], _join_slices(compute_slice, periods, None)
    return layers[count + 1 :], pooled.scale_sides(size, size) if pool.sums else pooled


def _average_slices(compute_slice: SliceFunction, periods: Shape) -> Covariance:
    """Return the global average over all pairs of positions."""

    def compute_term(steps: tuple[Array, ...]) -> Covariance:
        covariance = compute_slice(steps)
        count = math.prod(covariance.positions)
        return covariance.map(lambda m: average_leading_axes(m, len(periods)) / count, rank=0)

    all_steps = tuple(np.indices(periods, np.int32).reshape(len(periods), -1))
    return jax.lax.map(compute_term, all_steps).map(lambda moment: moment.sum(axis=0))


def _join_slices(
    compute_slice: SliceFunction, periods: Shape, pool: Traits | None, outer_steps: tuple = ()
) -> Covariance:
    """Loop over the next axis's offsets, and convert them to the second image's positions."""
    axis = len(outer_steps)
    if axis == len(periods):
        return compute_slice(outer_steps)
    stacked = jax.lax.map(
        lambda step: _join_slices(compute_slice, periods, pool, (*outer_steps, step)),
        np.arange(periods[axis], dtype=np.int32),
    )
    size, stride = 1, 1
    if pool is not None and pool.window is not None:
        size, stride = pool.window.size[axis], pool.window.stride[axis]

    def gather_pairs(moment: Array) -> Array:
        length = moment.shape[axis + 1]
        taps = [np.arange(tap, length - size + tap + 1, stride) for tap in range(size)]
        moment, leading = jnp.moveaxis(moment, 0, axis), (slice(None),) * axis
        terms = [
            moment[(*leading, (second - first[:, None]) % periods[axis], first[:, None])]
            for first in taps
            for second in taps
        ]
        return sum(terms[1:], terms[0]) * (1 / len(terms))

    return stacked.map(gather_pairs, paired=True)
