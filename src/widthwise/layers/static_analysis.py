"""Static analysis of a network: its traits, its cost, and changes to its custom layers."""

import math
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTreeDef

from widthwise.core.compilation import clear_compiled_code, compute_digest, trace_function
from widthwise.core.precision import use_precision
from widthwise.core.results import Width, validate_widths
from widthwise.layers.base import Layer, Scalar, Traits
from widthwise.layers.containers import (
    Chain,
    fold_leaves,
    is_custom,
    list_leaves,
    require_equal_shapes,
)
from widthwise.layers.convolution import ChannelsLast, Conv, Flatten
from widthwise.layers.covariance import Covariance
from widthwise.layers.dense import Dense
from widthwise.layers.inputs import Batch, InputLayout, Shape
from widthwise.layers.pooling import Pool
from widthwise.layers.window import TransposedWindow

# A kernel rule is costly above this mean cost for each layer, in multiples of ReLU's.
_MAX_CHEAP_COST = 10
_EXAMPLE_SIZE = 8
# The layers that act on positions, and on each channel separately.
_CHANNELWISE_LAYERS = (Pool, Flatten, ChannelsLast)


class NetworkInfo(NamedTuple):
    """What follows from a network's structure, whatever the values of its hyperparameters."""

    traits: Traits
    layout: InputLayout
    leaf_count: int
    #: Whether the kernel rule integrates or solves, with much work for each variance.
    is_costly: bool
    #: Whether a rule may read `left` or `right` between two different positions.
    reads_own_covariances: bool
    #: Whether the kernel depends on the inputs only through their mean products.
    reads_only_products: bool
    has_custom_layers: bool
    #: Why the order of its layers is invalid, or None if it is valid.
    error_message: str | None
    has_unpadded_windows: bool
    #: Whether a layer has more positions in its output than in its input.
    upsamples: bool
    #: Whether unmasked sequences of different lengths are comparable.
    accepts_any_length: bool


class FlatNetwork(NamedTuple):
    """A network with its pytree form."""

    net: Layer
    structure: PyTreeDef
    leaves: tuple[Scalar, ...]
    #: Whether all leaves are Python floats, so that none is traced and the leaves are hashable.
    has_only_floats: bool


_last_flattened: deque[FlatNetwork] = deque(maxlen=1)


def flatten_network(net: Layer) -> FlatNetwork:
    """Return the pytree form of `net`. The last result is kept, since networks are immutable."""
    # One call of the library needs it several times, and each takes 5% of a small kernel's time.
    if _last_flattened and (last := _last_flattened[0]).net is net:
        return last
    leaves, structure = jax.tree.flatten(net)
    flat = FlatNetwork(net, structure, tuple(leaves), all(isinstance(v, float) for v in leaves))
    if flat.has_only_floats:
        _last_flattened.append(flat)
    return flat


def analyze_network(net: Chain) -> NetworkInfo:
    """Return the properties of a network that is not empty."""
    # Deriving them at each call would take longer than a small kernel does.
    return _analyze_structure(flatten_network(net).structure)


@lru_cache(maxsize=256)
def _analyze_structure(structure: PyTreeDef) -> NetworkInfo:
    chain = Chain(*jax.tree.unflatten(structure, [1.0] * structure.num_leaves).layers)
    traits, first, leaves = chain.traits, chain.layers[0], list_leaves(chain)
    parts = [leaf.traits for leaf in leaves]
    if traits.reads_last_position and not all(map(_commutes_with_shifts, parts)):
        # Sequences cannot be shifted to end together, so their last positions differ.
        traits = replace(traits, mixes_positions=True)
    is_flat = not traits.spatial or isinstance(first, Flatten)
    input_rule = type(leaves[0]).compute_input_covariance
    has_default_input = input_rule in (
        Layer.compute_input_covariance,
        Chain.compute_input_covariance,
    )
    return NetworkInfo(
        traits=traits,
        layout=InputLayout(
            is_flat, traits.rank, isinstance(first, ChannelsLast), traits.vocabulary_size
        ),
        leaf_count=len(leaves),
        is_costly=traits.cost > _MAX_CHEAP_COST * len(leaves),
        reads_own_covariances=traits.recurrent
        or any(x.mixes_positions and not x.linear for x in parts),
        reads_only_products=has_default_input and not traits.reads_same_example,
        has_custom_layers=bool(_find_custom_layers(chain)),
        error_message=_check_layer_order(chain),
        has_unpadded_windows=any(x.window and x.window.padding == "valid" for x in parts),
        upsamples=any(isinstance(x.window, TransposedWindow) for x in parts),
        accepts_any_length=all(x.supports_mask or not x.spatial for x in parts)
        and not any(isinstance(leaf, Flatten) for leaf in leaves),
    )


def _check_layer_order(chain: Chain) -> str | None:
    """Return the message for a layer that must, or must not, act on the network's inputs."""
    if _count_embeddings(chain) > chain.traits.reads_tokens:
        return "An embedding of tokens must be the network's first layer, outside any branch."
    hidden, raw, dropped, nonlinear = range(4)

    def update_state(leaf: Layer, state: int) -> int:
        traits = leaf.traits
        is_dropout = traits.reads_same_example and not traits.widths
        if state == raw:
            return dropped if is_dropout else hidden if traits.widths else raw
        is_linear = traits.linear or is_dropout
        return nonlinear if state == dropped and not is_linear else state

    if fold_leaves(chain, raw, update_state, lambda _, __, states: max(states)) == nonlinear:
        return (
            "Dropout acts on the network's inputs, whose number stays finite. The next layer's "
            "variance is then random at any width, so later nonlinear layers have no kernel rule. "
            "Put Dropout after a Dense or Conv layer."
        )
    return None


def _commutes_with_shifts(traits: Traits) -> bool:
    has_stride = traits.window is not None and set(traits.window.stride) != {1}
    return (traits.keeps_offsets and not has_stride) or traits.reads_last_position


class DenseBlock(NamedTuple):
    """A hidden layer whose units are independent given its input."""

    dense: Dense
    activation: Chain


class LayerStack(NamedTuple):
    """The hidden layers of a network whose units are independent given their layer's input."""

    #: The layers before the first one with weights.
    preprocessing: Chain
    #: For each hidden layer with positions: that layer, and those after it that keep its channels.
    channel_blocks: tuple[Chain, ...]
    #: The layers that then turn positions into units.
    flatten: Chain
    dense_blocks: tuple[DenseBlock, ...]

    @property
    def is_paired(self) -> bool:
        """Whether the channel blocks need the covariances between different positions."""
        return any(block.traits.mixes_positions for block in self.channel_blocks)

    def preprocess(self, x: Array) -> Array:
        """Return the input of the first layer with weights."""
        return self.preprocessing.forward([()] * len(self.preprocessing.layers), x)


def split_layer_stack(net: Chain) -> LayerStack | None:
    """Return the hidden layers of a plain dense or convolutional network, or None for any other."""
    groups: list[list] = [[]]
    for layer in net.layers[:-1]:
        traits = layer.traits
        if traits.fully_connected or isinstance(layer, Conv):
            groups.append([layer])
        elif traits.pointwise or isinstance(layer, _CHANNELWISE_LAYERS):
            groups[-1].append(layer)
        else:
            return None
    preprocessing, *blocks = groups
    # Layers have positions up to the last block that acts on them, which removes them.
    is_spatial = [any(isinstance(x, (Conv, *_CHANNELWISE_LAYERS)) for x in b) for b in blocks]
    spatial_count = max((index for index, value in enumerate(is_spatial, 1) if value), default=0)
    channel_blocks, flatten = blocks[:spatial_count], []
    while channel_blocks and isinstance(channel_blocks[-1][-1], Flatten):
        flatten.append(channel_blocks[-1].pop())
    spatial_layers = [layer for block in channel_blocks for layer in block]
    if any(isinstance(x, Flatten) or x.traits.reads_same_example for x in spatial_layers):
        return None
    if not all(block[0].traits.linear for block in channel_blocks):
        return None
    return LayerStack(
        Chain(*preprocessing),
        tuple(Chain(*block) for block in channel_blocks),
        Chain(*flatten),
        tuple(DenseBlock(dense, Chain(*rest)) for dense, *rest in blocks[spatial_count:]),
    )


def split_dense_stack(net: Chain) -> list[DenseBlock] | None:
    """Return the hidden layers of a plain stack of dense layers, or None for any other network."""
    stack = split_layer_stack(net)
    if stack is None or stack.preprocessing.layers or stack.channel_blocks:
        return None
    is_plain = all(block.dense.traits.width_factor == 1 for block in stack.dense_blocks)
    return list(stack.dense_blocks) if is_plain else None


def list_hyperparameter_names(net: Chain) -> list[str]:
    """Return the field name of each pytree leaf of a network. The readout's are "readout_var"."""
    paths = (path for path, _ in jax.tree.leaves_with_path(net.layers[:-1]))
    hidden_names = [jax.tree_util.keystr(path[-1:], simple=True) for path in paths]
    return hidden_names + ["readout_var"] * len(jax.tree.leaves(net.layers[-1]))


def count_pair_entries(net: Chain, shape: Shape) -> int:
    """Return the size of the largest covariance between two arranged inputs of this shape."""
    shapes = list_positions(net, shape[:-1]) if analyze_network(net).upsamples else [shape[:-1]]
    return max(map(math.prod, shapes)) ** (1 + net.traits.mixes_positions)


def list_positions(net: Chain, positions: Shape) -> list[Shape]:
    """Return the input's `positions` and those after each window. Raise if they do not fit."""
    shapes = [positions]

    def apply_window(leaf: Layer, before: Shape | None) -> Shape | None:
        traits = leaf.traits
        if traits.window and before is not None:
            shapes.append(traits.window.compute_output_shape(before))
            return shapes[-1]
        is_removed = traits.pools or traits.reads_last_position or isinstance(leaf, Flatten)
        return None if is_removed or (is_custom(leaf) and traits.spatial) else before

    def merge(_: Chain, __: Shape | None, outputs: list[Shape | None]) -> Shape | None:
        require_equal_shapes([shape for shape in outputs if shape is not None])
        return outputs[0]

    start: Shape | None = positions
    fold_leaves(net, start, apply_window, merge)
    return shapes


def estimate_forward_flops(net: Chain, x: Batch, width: Width, outputs: int = 1) -> float:
    """Return the approximate operation count of the forward pass on arranged inputs."""
    widths = (*validate_widths(width, net.traits.widths - 1), outputs)
    return len(x) * net._estimate_flops(x.shape[1:], widths)


def estimate_live_values(net: Chain, x: Batch, width: Width, outputs: int = 1) -> float:
    """Return about how many numbers a forward and backward pass on arranged inputs holds."""
    widths = (*validate_widths(width, net.traits.widths - 1), outputs)
    parameters = jax.tree.leaves(net.parameters(x.shape[1:], widths)[0])
    parameter_count = sum(math.prod(parameter.shape) for parameter in parameters)
    unit_count = sum(widths) * (1 + 2 * net.traits.spatial)
    return 4.0 * parameter_count + 6.0 * math.prod(x.shape[:-1]) * unit_count


def invalidate_stale_code(net: Layer) -> None:
    """Drop the library's compiled code if a custom layer of `net` now traces differently.

    Compiled code is cached by a layer's class and fields, but its methods may also read globals.
    """
    distinct = {jax.tree.structure(layer): layer for layer in _find_custom_layers(net)}
    for structure, layer in distinct.items():
        digests, known = _compute_digests(layer), _get_known_digests(structure)
        if known and known != digests:
            clear_compiled_code()
        known[:] = digests


def _find_custom_layers(layer: Layer) -> list[Layer]:
    if is_custom(layer):
        return [layer]
    return [found for child in _list_children(layer) for found in _find_custom_layers(child)]


def _list_children(layer: Layer) -> list[Layer]:
    nodes = jax.tree.leaves(
        layer, is_leaf=lambda node: node is not layer and isinstance(node, Layer)
    )
    return [node for node in nodes if isinstance(node, Layer)]


def _count_embeddings(layer: Layer) -> int:
    children = layer.layers if isinstance(layer, Chain) else None
    return layer.traits.reads_tokens if children is None else sum(map(_count_embeddings, children))


@lru_cache(maxsize=4096)
def _get_known_digests(structure: PyTreeDef) -> list[bytes]:
    return []


def _compute_digests(layer: Layer) -> list[bytes]:
    """Return the digests of the kernel rule and the forward pass, on flat inputs or on images."""

    def propagate(layer: Layer, x: Array) -> Covariance:
        inputs = Covariance.from_inputs(x, x, layer.traits.mixes_positions)
        return layer.propagate(inputs.weighted(1.0, 0.0))

    def forward(layer: Layer, x: Array) -> Array:
        tree = layer.parameters(x.shape[1:], [_EXAMPLE_SIZE] * layer.traits.widths)[0]
        return layer.forward(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), tree), x)

    digests, rank = [], layer.traits.rank
    with jax.core.eval_context(), use_precision():
        abstract = jax.tree.map(lambda v: jax.ShapeDtypeStruct(jnp.shape(v), jnp.float64), layer)
        for method in (propagate, forward):
            for trial_rank in (rank,) if rank else (0, 2, 1):
                x = jax.ShapeDtypeStruct((_EXAMPLE_SIZE,) * (trial_rank + 2), jnp.float64)
                # A layer may refuse any example. Its real inputs raise its real errors.
                with suppress(Exception):
                    digests.append(compute_digest(trace_function(method, abstract, x)))
                    break
    return digests
