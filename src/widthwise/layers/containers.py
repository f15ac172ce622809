"""Layers made of layers: chains and skip connections."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import ClassVar, TypeGuard

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from widthwise.core.errors import WidthwiseError
from widthwise.layers.base import (
    Layer,
    Scalar,
    StructuredLayer,
    Traits,
    is_independent,
    require_rank,
)
from widthwise.layers.covariance import Covariance, Units
from widthwise.layers.inputs import Inputs, Shape, pack_sequences

MAX_LAYERS = 10_000
MAX_NESTING = 32
_MAX_PERIOD = 4
_DEPENDENT_SUM_MESSAGE = (
    "its input reaches two terms of a sum around the weights, once through a nonlinear, spatial or "
    "custom layer. The sum of such dependent terms has no kernel rule. End that term with a Dense "
    "or Conv layer, outside any inner skip connection."
)

#: A replacement for a layer's `propagate`.
KernelRule = Callable[[Layer, Covariance], Covariance]


class Chain(StructuredLayer):
    """Layers applied in order. Its parameters are a tuple with one entry for each layer."""

    #: Whether the layers are applied repeatedly, so that the container counts as one leaf.
    _is_iterated: ClassVar[bool] = False

    layers: tuple[Layer, ...]

    def __init__(self, *layers: Layer) -> None:
        name = type(self).__name__
        if len(layers) > MAX_LAYERS:
            raise WidthwiseError(
                f"{name} takes at most {MAX_LAYERS:,} layers; got {len(layers):,}."
            )
        for index, layer in enumerate(layers):
            if not isinstance(layer, Layer):
                raise WidthwiseError(
                    f"Layer {index + 1} of {name} is {layer!r}, which is not a layer. Pass layers "
                    "as separate arguments, as in Sequential(Dense(), ReLU(), Dense())."
                )
        self.layers = layers
        if _count_nesting(layers) > MAX_NESTING:
            raise WidthwiseError(f"Layers nest at most {MAX_NESTING} deep. Flatten the network.")

    @property
    def traits(self) -> Traits:
        parts = [layer.traits for layer in self.layers]
        return Traits(
            widths=sum(part.widths for part in parts),
            pointwise=all(part.pointwise for part in parts),
            spatial=any(part.spatial for part in parts),
            rank=next((part.rank for part in parts if part.rank), None),
            mixes_positions=any(part.mixes_positions for part in parts),
            differentiable=all(part.differentiable for part in parts),
            smooth=all(part.smooth for part in parts),
            cost=sum(part.cost for part in parts),
            solves=any(part.solves for part in parts),
            tolerance=max((part.tolerance for part in parts), default=0.0),
            exact_form=parts[0].exact_form if len(parts) == 1 else None,
            # Each layer is checked when a mask reaches it.
            supports_mask=True,
            reads_same_example=any(part.reads_same_example for part in parts),
            vocabulary_size=parts[0].vocabulary_size if parts else 0,
            ties_widths=any(part.ties_widths for part in parts),
            recurrent=any(part.recurrent for part in parts),
            reads_last_position=any(part.reads_last_position for part in parts),
        )

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        tree = []
        for index, (layer, own) in enumerate(self._assign_widths(widths)):
            with name_layer_in_errors(index, layer):
                parameters, shape = layer.parameters(shape, own)
            tree.append(parameters)
        return tuple(tree), shape

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        for index, (layer, own) in enumerate(zip(self.layers, params, strict=True)):
            inputs = forward_layer(index, layer, own, inputs)
        return inputs

    def compute_input_covariance(
        self, left: Inputs, right: Inputs, *, paired: bool = False, ntk: bool = False
    ) -> Covariance:
        if not paired and left.mask is not None and self.traits.reads_last_position:
            left, right = (pack_sequences(side, at_end=True) for side in (left, right))
        if not self.layers:
            return Covariance.from_inputs(left, right, paired, ntk)
        return self.layers[0].compute_input_covariance(left, right, paired=paired, ntk=ntk)

    def propagate(self, covariance: Covariance) -> Covariance:
        # A repeated pattern runs in a loop, so that compilation time does not grow with depth.
        structures = [jax.tree.structure(layer) for layer in self.layers]
        start = 0
        while start < len(structures):
            period, count = _find_repetition(structures, start) if covariance.gaussian else (1, 1)
            if count > 1 and _keeps_layout(self.layers[start : start + period], start, covariance):
                layers = self.layers[start : start + period * count]
                covariance = _scan_pattern(layers, period, start, covariance)
            else:
                layers = self.layers[start : start + 1]
                covariance = propagate_in_order(layers, start, covariance)
            start += len(layers)
        return covariance

    def compute_skip_gain(self, positions: Shape) -> Scalar | None:
        gains = []
        for layer in reversed(self.layers):
            gains.append(layer.compute_skip_gain(positions))
            if is_independent(gains[-1]):
                return 0
        return None if any(gain is None for gain in gains) else math.prod(gains)  # type: ignore[arg-type]

    def _require_branch_gain(self, positions: Shape) -> Scalar:
        """Return the skip gain of the layers in order, whose output is added to their input."""
        gain = Chain.compute_skip_gain(self, positions)
        if gain is None:
            raise WidthwiseError(_DEPENDENT_SUM_MESSAGE)
        return gain

    def _assign_widths(self, widths: Sequence[int]) -> Iterator[tuple[Layer, Sequence[int]]]:
        """Yield each layer with its own entries of `widths`."""
        start = 0
        for layer in self.layers:
            yield layer, widths[start : (start := start + layer.traits.widths)]

    def _list_branches(self) -> Sequence[Sequence[Layer]]:
        """Return the sequences of layers that each get the container's input."""
        return [self.layers]

    def _merge_branches(self, source: Covariance, outputs: Sequence[Covariance]) -> Covariance:
        """Return the container's output from its input and the output of each branch."""
        return outputs[0]

    def _estimate_lipschitz_constant(self) -> Scalar:
        return math.prod(layer._estimate_lipschitz_constant() for layer in self.layers)

    def _estimate_flops(self, shape: Shape, widths: Sequence[int]) -> float:
        total = 0.0
        for layer, own in self._assign_widths(widths):
            total += layer._estimate_flops(shape, own)
            shape = layer.parameters(shape, own)[1]
        return total


class Residual(Chain):
    """A skip connection: the input plus the output of the layers.

    Args:
        *layers: The branch. It must contain weights, and keep the shape of its input.

    Raises:
        WidthwiseError: The branch has no weights.

    Examples:
        >>> block = ww.Residual(ww.ReLU(), ww.Dense())
        >>> ww.Sequential(ww.Dense(), block, block, ww.ReLU(), ww.Dense()).depth
        3
    """

    def __init__(self, *layers: Layer) -> None:
        super().__init__(*layers)

    def __check_init__(self) -> None:
        if not self.traits.widths:
            raise WidthwiseError("Residual needs a Dense or Conv layer among its layers.")

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        tree, output = super().parameters(shape, widths)
        require_same_shape(shape, output)
        return tree, output

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        return replace(inputs, x=inputs.x + super().forward_inputs(params, inputs).x)

    def propagate(self, covariance: Covariance) -> Covariance:
        return self._merge_branches(covariance, [super().propagate(covariance), covariance])

    def compute_skip_gain(self, positions: Shape) -> Scalar | None:
        gain = super().compute_skip_gain(positions)
        return None if gain is None else 1 + gain

    def _list_branches(self) -> Sequence[Sequence[Layer]]:
        return [self.layers, ()]

    def _merge_branches(self, source: Covariance, outputs: Sequence[Covariance]) -> Covariance:
        require_same_shape(source.positions, outputs[0].positions)
        gain = Chain.compute_skip_gain(self, source.positions)
        return add_branches(source, outputs, [gain, 1])


def add_branches(
    source: Covariance, outputs: Sequence[Covariance], gains: Sequence[Scalar | None]
) -> Covariance:
    """Return the covariance of a sum of `outputs`, from their common `source` and skip `gains`."""
    if sum(not output.has_zero_mean for output in outputs) > 1:
        raise WidthwiseError(
            "two of the terms that it adds follow an activation, or are the network's input, so "
            "their means would interact. End its branches with a Dense or Conv layer."
        )
    total = reduce(Covariance.add, outputs)
    dependent: list[Scalar] = [gain for gain in gains if not is_independent(gain)]
    if len(dependent) > 1:
        if any(gain is None for gain in dependent):
            raise WidthwiseError(_DEPENDENT_SUM_MESSAGE)
        # Each output is gain × source plus an independent term.
        total = total.add(source, sum(dependent) ** 2 - sum(gain**2 for gain in dependent))
    is_gaussian = all(output.gaussian for output in outputs)
    units = Units(
        max(output.units.width_factor for output in outputs),
        is_mixture=any(output.units.is_mixture for output in outputs),
        is_centered=not is_gaussian and all(output.has_zero_mean for output in outputs),
    )
    return replace(total, gaussian=is_gaussian, units=units)


def require_same_shape(input_shape: Shape, output_shape: Shape) -> None:
    """Raise unless a branch's output can be added to its input."""
    if input_shape != output_shape:
        raise WidthwiseError(
            f"it cannot add its input, of shape {input_shape}, to its output, of shape "
            f"{output_shape}. Give both the same width, with a layer before it, and use "
            'padding="same".'
        )


def require_equal_shapes(shapes: Sequence[Shape]) -> None:
    """Raise unless the outputs of parallel branches have one shape."""
    if len(set(shapes)) > 1:
        raise WidthwiseError(
            f"its branches have outputs of the shapes {', '.join(map(str, shapes))}, which must be "
            "equal. Give them the same strides, padding and widths."
        )


def is_custom(layer: Layer) -> bool:
    """Return whether the layer's class is defined outside the library."""
    return not type(layer).__module__.startswith("widthwise.")


def _is_plain_container(layer: Layer) -> TypeGuard[Chain]:
    return isinstance(layer, Chain) and not layer._is_iterated and not is_custom(layer)


def list_leaves(layer: Layer) -> list[Layer]:
    """Return the innermost layers in order. A ResNet or Neural ODE block counts as one."""
    if not _is_plain_container(layer):
        return [layer]
    return [leaf for child in layer.layers for leaf in list_leaves(child)]


def fold_leaves[Value](
    layer: Layer,
    value: Value,
    rule: Callable[[Layer, Value], Value],
    merge: Callable[[Chain, Value, list[Value]], Value],
) -> Value:
    """Pass `value` through `rule` at each leaf, in the order of `list_leaves`.

    `merge` gets a container, its input, and the outputs of its branches.
    """
    if not _is_plain_container(layer):
        return rule(layer, value)
    outputs = [
        reduce(lambda current, child: fold_leaves(child, current, rule, merge), branch, value)
        for branch in layer._list_branches()
    ]
    return merge(layer, value, outputs)


def propagate_leaves(layer: Layer, covariance: Covariance, rule: KernelRule) -> Covariance:
    """Return `layer.propagate(covariance)`, with `rule` in place of each leaf's `propagate`."""
    return fold_leaves(layer, covariance, rule, lambda chain, *parts: chain._merge_branches(*parts))


def _count_nesting(layers: Sequence[Layer]) -> int:
    return 1 + max((_count_nesting(x.layers) for x in layers if isinstance(x, Chain)), default=0)


def _find_repetition(structures: Sequence[object], start: int) -> tuple[int, int]:
    """Return the length and the count of the shortest pattern that repeats from `start`."""
    for period in range(1, _MAX_PERIOD + 1):
        end = start + period
        while end < len(structures) and structures[end] == structures[end - period]:
            end += 1
        if end - start >= 2 * period:
            return period, (end - start) // period
    return 1, 1


def _keeps_layout(layers: Sequence[Layer], first_index: int, covariance: Covariance) -> bool:
    """Return whether the covariance has the same structure and shapes after `layers`."""
    after = jax.eval_shape(lambda c: propagate_in_order(layers, first_index, c), covariance)
    trees = map(jax.tree.flatten, (covariance, after))
    first, second = ((structure, [leaf.shape for leaf in leaves]) for leaves, structure in trees)
    return first == second


def _scan_pattern(
    layers: Sequence[Layer], period: int, first_index: int, covariance: Covariance
) -> Covariance:
    patterns = [layers[start : start + period] for start in range(0, len(layers), period)]
    stacked = jax.tree.map(lambda *values: jnp.asarray(values, covariance.cross.dtype), *patterns)

    def apply_pattern(before: Covariance, pattern: Sequence[Layer]) -> tuple[Covariance, None]:
        return propagate_in_order(pattern, first_index, before), None

    return jax.lax.scan(apply_pattern, covariance, stacked, length=len(patterns))[0]


def propagate_in_order(
    layers: Sequence[Layer], first_index: int, covariance: Covariance
) -> Covariance:
    """Apply the rules of a container's layers from `first_index` on, without a loop in JAX."""
    for index, layer in enumerate(layers, first_index):
        with name_layer_in_errors(index, layer, has_mask=covariance.left_mask is not None):
            covariance = apply_kernel_rule(layer, covariance)
    return covariance


def forward_layer(index: int, layer: Layer, params: PyTree, inputs: Inputs) -> Inputs:
    """Apply the finite layer at this `index` of its container."""
    with name_layer_in_errors(index, layer, has_mask=inputs.mask is not None):
        if inputs.mask is None and inputs.adjacency is None:
            return Inputs(layer.forward(params, inputs.x))
        return layer.forward_inputs(params, inputs)


def apply_kernel_rule(layer: Layer, covariance: Covariance) -> Covariance:
    """Return `layer.propagate(covariance)` with its units. Raise if it breaks the interface."""
    if isinstance(layer, Chain) and not is_custom(layer):
        return layer.propagate(covariance)
    traits = layer.traits
    if not is_custom(layer):
        output = layer.propagate(covariance)
        return replace(output, units=Units(traits.width_factor)) if traits.widths else output
    if traits.rank is not None:
        require_rank(covariance.rank, traits.rank)
    output = layer.propagate(covariance)
    if not isinstance(output, Covariance) or (output.ntk is None) != (covariance.ntk is None):
        raise WidthwiseError(
            f"{type(layer).__name__}.propagate must return a Covariance, whose ntk is None only if "
            "its input's is. Build it with covariance.map, or transform covariance.ntk too."
        )
    units = Units(traits.width_factor) if traits.widths else output.units
    return replace(output, units=units._replace(is_centered=False))


@contextmanager
def name_layer_in_errors(index: int, layer: Layer, *, has_mask: bool = False) -> Iterator[None]:
    """Prefix errors with the layer's number and class. Refuse a mask that it would ignore."""
    try:
        if has_mask and layer.traits.spatial and not layer.traits.supports_mask:
            raise WidthwiseError(
                "it does not support masks. Pool with GlobalAvgPool before it. A custom layer "
                "declares Traits(supports_mask=True) or Traits(spatial=False)."
            )
        yield
    except WidthwiseError as error:
        raise WidthwiseError(f"Layer {index + 1} ({type(layer).__name__}): {error}") from None
    except Exception as error:
        error.add_note(f"Raised in layer {index + 1} ({type(layer).__name__}).")
        raise
