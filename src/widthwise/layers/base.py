"""The layer interface: what a layer must define, and what it may declare."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.layers.covariance import Covariance
from widthwise.layers.inputs import Inputs, Shape

if TYPE_CHECKING:
    from widthwise.layers.window import Window

#: A hyperparameter: a Python float, or a tracer under a JAX transformation.
Scalar = Any
#: A layer's values: (n, *positions, units).
Activations = Float[Array, "n ..."]

#: Moving a value through memory takes as long as this many floating-point operations.
FLOPS_PER_VALUE = 10


@dataclass(frozen=True)
class Parameter:
    """The declaration of an array of independent standard normal parameters.

    Attributes:
        shape: The array's shape. For a weight matrix it ends with (fan-in, units).
        variance: The prior variance to which the layer's `forward` scales the array.

    Examples:
        >>> ww.Dense(weight_var=2.0).parameters((4,), [16])[0]["weight"]
        Parameter(shape=(4, 16), variance=0.5)
    """

    shape: Shape
    variance: Scalar


@dataclass(frozen=True)
class Traits:
    """What the library may assume of a layer, whatever the values of its hyperparameters.

    The defaults are safe for any layer without weights. A layer with weights declares `widths`.
    The fields from `keeps_offsets` on are scheduling hints, which a custom layer can leave alone.

    Attributes:
        widths: How many entries of the network's `width` the layer takes: one for each hidden
            layer in it. `parameters` receives them.
        pointwise: Each output depends only on the same unit of the input.
        fully_connected: Each output unit is its own Gaussian combination of all input units.
        spatial: The layer distinguishes positions from channels.
        rank: The number of spatial axes, if the layer works with only one number.
        mixes_positions: The kernel rule reads covariances between different positions. Unless it
            is also `linear`, it gets each input's own covariance between all positions too.
        linear: The kernel rule is affine in the covariance, and never reads the variances.
        width_factor: The layer's units for each unit of its width.
        differentiable: The forward pass has a useful gradient.
        smooth: The forward pass has no kinks.
        supports_mask: The layer ignores masked positions. Other spatial layers refuse a mask.
        reads_same_example: The kernel rule reads `Covariance.same_example`, as for dropout.
        vocabulary_size: If not 0, the layer reads token indices below this, and must come first.
        ties_widths: The kernel rule holds only if all of the network's widths are equal.
        keeps_offsets: The rule commutes with shifts: between two output positions, it reads only
            pairs of input positions whose offset is theirs times the stride.
        recurrent: The rule runs along a sequence, and reads its own earlier variances.
        reads_last_position: The rule needs all sequences to end together, unless it is paired.
        pools: The layer averages over its `window`, or over all positions if it has none.
        sums: A pool returns the sum, not the average.
        window: The geometry of a convolution or a pool.
        cost: The kernel rule's time for one pair, in multiples of ReLU's.
        solves: The kernel rule solves a differential equation at an adjustable resolution.
        tolerance: The relative error that interpolation may add to the kernel rule.
        exact_form: "square" or "threshold-power-K", if the four-point moments are known.

    Examples:
        >>> ww.Dense().traits.widths, ww.ReLU().traits.pointwise
        (1, True)
    """

    widths: int = 0
    pointwise: bool = False
    fully_connected: bool = False
    spatial: bool = True
    rank: int | None = None
    mixes_positions: bool = True
    linear: bool = False
    keeps_offsets: bool = False
    pools: bool = False
    window: "Window | None" = None
    width_factor: int = 1
    differentiable: bool = True
    smooth: bool = False
    cost: float = 1.0
    solves: bool = False
    tolerance: float = 1e-10
    exact_form: str | None = None
    supports_mask: bool = False
    reads_same_example: bool = False
    vocabulary_size: int = 0
    recurrent: bool = False
    reads_last_position: bool = False
    sums: bool = False
    ties_widths: bool = False

    @property
    def reads_tokens(self) -> bool:
        """Whether the inputs are token indices, which must not be scaled."""
        return self.vocabulary_size > 0


#: The traits of a layer that treats all positions alike and separately.
POSITIONWISE = Traits(spatial=False, mixes_positions=False, keeps_offsets=True, smooth=True)


class Layer(eqx.Module):
    """The base class of layers.

    A subclass defines `forward` and `propagate`. If it has weights, it also defines `parameters`
    and declares `traits`. It then works in kernels, corrections, training and sampling. Its
    hyperparameters are dataclass fields.

    Examples:
        >>> class Gain(ww.Layer):
        ...     factor: float
        ...
        ...     def forward(self, params, x):
        ...         return self.factor * x
        ...
        ...     def propagate(self, covariance):
        ...         return covariance.map(lambda moment: self.factor**2 * moment)
        >>> ww.kernel(ww.Sequential(Gain(3.0), ww.Dense()), np.ones((1, 2)))
        array([[9.]])
    """

    @abc.abstractmethod
    def forward(self, params: PyTree, x: Activations) -> Activations:
        """Apply the finite layer.

        Args:
            params: Standard normal arrays, in the tree that `parameters` declares.
            x: The input, of shape (n, *positions, units).

        Returns:
            The output, of shape (n, *output positions, output units).

        Examples:
            >>> ww.Flatten().forward((), jnp.ones((2, 3, 4))).shape
            (2, 12)
        """

    @abc.abstractmethod
    def propagate(self, covariance: Covariance) -> Covariance:
        """Apply the kernel rule: the layer at infinite width. It must be differentiable by JAX.

        Args:
            covariance: The second moments of an input unit.

        Returns:
            The second moments of an output unit.

        Examples:
            >>> ww.Dense(weight_var=2.0).propagate(ww.Covariance(0.5, 1.0, 1.0)).cross
            1.0
        """

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        """Declare the layer's parameters. By default it has none.

        Args:
            shape: The shape of one input, (*positions, units).
            widths: The layer's widths, `traits.widths` in number.

        Returns:
            A tree of `Parameter`, and the shape of one output.

        Examples:
            >>> ww.Flatten().parameters((3, 4), [])
            ((), (12,))
        """
        example = jax.ShapeDtypeStruct((1, *shape), jnp.float32)
        return (), jax.eval_shape(lambda x: self.forward((), x), example).shape[1:]

    @property
    def traits(self) -> Traits:
        """What the library may assume of this layer."""
        return Traits()

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        """Apply the finite layer to values with their mask and adjacency.

        Override it if the layer reads or changes those. By default it calls `forward`.

        Args:
            params: As for `forward`.
            inputs: The input values, with their structure.

        Returns:
            The output values. They keep the structure while they have positions.

        Examples:
            >>> inputs = ww.Inputs(jnp.array([[[1.0], [9.0]]]), jnp.array([[True, False]]))
            >>> ww.GlobalAvgPool().forward_inputs((), inputs).x.tolist()
            [[1.0]]
        """
        output = self.forward(params, inputs.x)
        return replace(inputs, x=output) if output.ndim > 2 else Inputs(output)

    def compute_input_covariance(
        self, left: Inputs, right: Inputs, *, paired: bool = False, ntk: bool = False
    ) -> Covariance:
        """Return the covariance that `propagate` gets if this layer is a network's first.

        By default it holds the inputs' mean products. An embedding of tokens would override it.

        Args:
            left: The inputs of the kernel's rows, of shape (n1, *positions, channels).
            right: The inputs of its columns, of shape (n2, *positions, channels).
            paired: Whether to hold all pairs of positions. Default: False.
            ntk: Whether to carry the tangent kernel. Default: False.

        Examples:
            >>> inputs = ww.Inputs(np.eye(2))
            >>> ww.Dense().compute_input_covariance(inputs, inputs).cross.tolist()
            [[0.5, 0.0], [0.0, 0.5]]
        """
        return Covariance.from_inputs(left, right, paired, ntk)

    def compute_skip_gain(self, positions: Shape) -> Scalar | None:
        """Return s, where each output unit is s × the same input unit plus an independent term.

        A sum of the layer's input and output needs s for its cross terms. By default, a layer
        with weights that can change the number of units has 0, and any other layer has None.

        Args:
            positions: The size of each spatial axis of the input.

        Returns:
            The integer 0 if the input reaches the output only through independent weights, None
            if the dependence is nonlinear or unknown, and otherwise s.

        Examples:
            >>> ww.Dense().compute_skip_gain(()), ww.Residual(ww.Dense()).compute_skip_gain(())
            (0, 1)
        """
        if not self.traits.widths:
            return None
        input_units, width = 7, 5

        def apply_zero_weights(x: Array) -> Array:
            tree = self.parameters(x.shape[1:], [width] * self.traits.widths)[0]
            return self.forward(jax.tree.map(lambda p: jnp.zeros(p.shape, x.dtype), tree), x)

        try:
            example = jax.ShapeDtypeStruct((1, *positions, input_units), jnp.float32)
            output_units = jax.eval_shape(apply_zero_weights, example).shape[-1]
        except (TypeError, ValueError):
            return None
        return 0 if output_units % width == 0 else None

    def _estimate_flops(self, shape: Shape, widths: Sequence[int]) -> float:
        """Return the approximate operation count of `forward` for one input of this shape."""
        tree, output = self.parameters(shape, widths)
        fan_in = sum(leaf.shape[-2] for leaf in jax.tree.leaves(tree) if len(leaf.shape) > 1)
        return math.prod(output) * (2 * fan_in + FLOPS_PER_VALUE)

    def _estimate_lipschitz_constant(self) -> Scalar:
        """Return the approximate factor by which the layer scales a change of its input."""
        return 1.0


class StructuredLayer(Layer):
    """A layer whose finite form is `forward_inputs`, since it reads the mask or the adjacency."""

    def forward(self, params: PyTree, x: Activations) -> Activations:
        return self.forward_inputs(params, Inputs(x)).x

    @abc.abstractmethod
    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs: ...


class AffineLayer(Layer):
    """A layer with weights N(0, `weight_var` / fan-in) and biases N(0, `bias_var`)."""

    weight_var: Scalar
    bias_var: Scalar

    def compute_skip_gain(self, positions: Shape) -> int:
        return 0

    def _set_variances(self, weight_var: float, bias_var: float) -> None:
        self.weight_var = validate_hyperparameter("weight_var", weight_var)
        self.bias_var = validate_hyperparameter("bias_var", bias_var)

    def _estimate_lipschitz_constant(self) -> Scalar:
        return compute_deviation(self.weight_var)

    def _declare_weights(self, fan_in: int, units: int, copies: Shape = ()) -> dict[str, Parameter]:
        weight = Parameter((*copies, fan_in, units), self.weight_var / fan_in)
        return {"weight": weight, "bias": Parameter((*copies, units), self.bias_var)}

    def _compute_scales(self, fan_in: int) -> tuple[Scalar, Scalar]:
        """Return the standard deviations of a weight and of a bias."""
        return compute_deviation(self.weight_var / fan_in), compute_deviation(self.bias_var)


def validate_hyperparameter(name: str, value: object, *, is_signed: bool = False) -> Scalar:
    """Return a tracer unchanged, or else a Python float, which keeps full precision."""
    validate = validation.validate_real if is_signed else validation.validate_non_negative
    return value if isinstance(value, jax.core.Tracer) else validate(name, value)


def compute_deviation(variance: Scalar) -> Scalar:
    """Return the square root, with a finite gradient at 0."""
    if isinstance(variance, float):
        return math.sqrt(variance)
    return jnp.sqrt(jnp.where(variance > 0, variance, 1.0)) * (variance > 0)


def is_independent(skip_gain: Scalar | None) -> bool:
    """Return whether a result of `compute_skip_gain` says that the output is independent."""
    return isinstance(skip_gain, int) and skip_gain == 0


def require_rank(rank: int, expected: int) -> None:
    """Raise unless a layer's input has the `expected` number of spatial axes."""
    if rank != expected:
        raise WidthwiseError(f"it needs {expected} spatial axes, but its input has {rank}.")


def require_gaussian(covariance: Covariance) -> None:
    """Raise unless the units are Gaussian."""
    if not covariance.gaussian:
        raise WidthwiseError(
            "its input must be Gaussian, so it cannot come first, after an activation or after "
            "Flatten, Concat, Product or Dropout. Put a Dense or Conv layer before it, or merge "
            "two activations into one Activation(fn)."
        )
