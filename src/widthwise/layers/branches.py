"""Parallel branches that get the same input, and whose outputs are combined."""

import abc
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from widthwise.core.errors import WidthwiseError
from widthwise.layers.base import Layer, Scalar, Traits, is_independent
from widthwise.layers.containers import (
    Chain,
    add_branches,
    apply_kernel_rule,
    forward_layer,
    name_layer_in_errors,
    require_equal_shapes,
)
from widthwise.layers.covariance import Covariance, Units
from widthwise.layers.inputs import Inputs, Shape
from widthwise.layers.network import Sequential


class Parallel(Chain):
    """A container whose layers are branches. Its parameters have one entry for each."""

    def __init__(self, *branches: Layer | Sequence[Layer]) -> None:
        if len(branches) < 2:
            name = type(self).__name__
            raise WidthwiseError(
                f"{name} needs at least two branches, as separate arguments; got {len(branches)}. "
                f"For example: {name}(Sequential(Dense(), ReLU(), Dense()), Dense())."
            )
        super().__init__(*(Sequential(*b) if isinstance(b, Sequence) else b for b in branches))

    @abc.abstractmethod
    def _merge_values(self, outputs: Sequence[Array]) -> Array:
        """Return the finite output from those of the branches."""

    def _merge_shapes(self, shapes: Sequence[Shape]) -> Shape:
        require_equal_shapes(shapes)
        return shapes[0]

    @property
    def traits(self) -> Traits:
        return replace(super().traits, pointwise=False, vocabulary_size=0)

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        results = []
        for index, (branch, own) in enumerate(self._assign_widths(widths)):
            with name_layer_in_errors(index, branch):
                results.append(branch.parameters(shape, own))
        tree, shapes = zip(*results, strict=True)
        return tree, self._merge_shapes(shapes)

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        pairs = enumerate(zip(self.layers, params, strict=True))
        outputs = [forward_layer(index, branch, own, inputs) for index, (branch, own) in pairs]
        return replace(outputs[0], x=self._merge_values([output.x for output in outputs]))

    def propagate(self, covariance: Covariance) -> Covariance:
        outputs = []
        for index, branch in enumerate(self.layers):
            with name_layer_in_errors(index, branch, has_mask=covariance.left_mask is not None):
                outputs.append(apply_kernel_rule(branch, covariance))
        return self._merge_branches(covariance, outputs)

    def compute_skip_gain(self, positions: Shape) -> Scalar | None:
        return 0 if all(map(is_independent, self._compute_gains(positions))) else None

    def _compute_gains(self, positions: Shape) -> list[Scalar | None]:
        return [branch.compute_skip_gain(positions) for branch in self.layers]

    def _list_branches(self) -> Sequence[Sequence[Layer]]:
        return [(branch,) for branch in self.layers]

    def _estimate_lipschitz_constant(self) -> Scalar:
        return sum(branch._estimate_lipschitz_constant() for branch in self.layers)

    def _estimate_flops(self, shape: Shape, widths: Sequence[int]) -> float:
        return sum(
            branch._estimate_flops(shape, own) for branch, own in self._assign_widths(widths)
        )


class Sum(Parallel):
    """The sum of branches, such as a residual block with a projection shortcut.

    Args:
        *branches: Two or more layers, or lists of layers, with outputs of one shape. At most one
            may end with an activation. `Identity()` passes the input through.

    Raises:
        WidthwiseError: There are fewer than two branches.

    Examples:
        >>> block = ww.Sum([ww.Dense(), ww.ReLU(), ww.Dense()], ww.Dense())
        >>> ww.kernel(ww.Sequential(block, ww.Dense()), np.ones((1, 3)))
        array([[1.5]])
    """

    def __init__(self, *branches: Layer | Sequence[Layer]) -> None:
        super().__init__(*branches)

    def compute_skip_gain(self, positions: Shape) -> Scalar | None:
        gains: list[Scalar] = self._compute_gains(positions)
        return None if any(gain is None for gain in gains) else sum(gains)

    def _merge_values(self, outputs: Sequence[Array]) -> Array:
        return reduce(operator.add, outputs)

    def _merge_branches(self, source: Covariance, outputs: Sequence[Covariance]) -> Covariance:
        require_equal_shapes([output.positions for output in outputs])
        return add_branches(source, outputs, self._compute_gains(source.positions))


class Product(Parallel):
    """The elementwise product of branches, as in a gated linear unit. It is not Gaussian.

    Args:
        *branches: Two or more layers, or lists of layers, with outputs of one shape. All but one
            must have weights.

    Raises:
        WidthwiseError: There are fewer than two branches.

    Examples:
        >>> gate = ww.Product([ww.Dense(), ww.ReLU()], ww.Dense(weight_var=3.0))
        >>> ww.kernel(ww.Sequential(gate, ww.Dense()), np.ones((1, 3)))
        array([[1.5]])
    """

    def _merge_values(self, outputs: Sequence[Array]) -> Array:
        return reduce(operator.mul, outputs)

    def _merge_branches(self, source: Covariance, outputs: Sequence[Covariance]) -> Covariance:
        require_equal_shapes([output.positions for output in outputs])
        mixture_count = sum(output.units.is_mixture for output in outputs)
        gains = self._compute_gains(source.positions)
        if mixture_count > 1 or sum(not is_independent(gain) for gain in gains) > 1:
            raise WidthwiseError(
                "two of its branches pass the input around their weights, or end with Concat or "
                "Flatten. The product of such dependent terms has no kernel rule. End them with "
                "Dense, or use one Activation(fn) for a product of activations."
            )
        factor = max(output.units.width_factor for output in outputs)
        units = Units(factor, mixture_count > 0, any(output.has_zero_mean for output in outputs))
        return replace(reduce(_multiply_independent, outputs), gaussian=False, units=units)


def _multiply_independent(a: Covariance, b: Covariance) -> Covariance:
    ntk = None if a.ntk is None or b.ntk is None else a.ntk * b.cross + a.cross * b.ntk
    return replace(
        a, cross=a.cross * b.cross, left=a.left * b.left, right=a.right * b.right, ntk=ntk
    )


class Concat(Parallel):
    """The units or channels of all branches, side by side. The result is not Gaussian.

    The kernel weights each branch by its `width_factor`, so the network takes a single `width`.

    Args:
        *branches: Two or more layers, or lists of layers, whose outputs have the same positions.
            Each must have weights, or follow a layer that has.

    Raises:
        WidthwiseError: There are fewer than two branches.

    Examples:
        >>> both = ww.Concat(ww.Dense(width_factor=3), ww.Dense(weight_var=5.0))
        >>> ww.kernel(ww.Sequential(both, ww.Dense()), np.ones((1, 3)))
        array([[2.]])
    """

    @property
    def traits(self) -> Traits:
        return replace(super().traits, ties_widths=True)

    def _merge_values(self, outputs: Sequence[Array]) -> Array:
        return jnp.concatenate(outputs, axis=-1)

    def _merge_shapes(self, shapes: Sequence[Shape]) -> Shape:
        require_equal_shapes([shape[:-1] for shape in shapes])
        return (*shapes[0][:-1], sum(shape[-1] for shape in shapes))

    def _merge_branches(self, source: Covariance, outputs: Sequence[Covariance]) -> Covariance:
        require_equal_shapes([output.positions for output in outputs])
        factors = [output.units.width_factor for output in outputs]
        if not all(factors):
            raise WidthwiseError(
                f"its branch {factors.index(0) + 1} has only the network's inputs, or flattens "
                "masked ones, so its units are not in proportion to the width. End that branch "
                "with a Dense layer."
            )
        total = outputs[0].map(lambda moment: factors[0] / sum(factors) * moment)
        for output, factor in zip(outputs[1:], factors[1:], strict=True):
            total = total.add(output, factor / sum(factors))
        units = Units(sum(factors), True, all(output.has_zero_mean for output in outputs))
        return replace(total, gaussian=False, units=units)
