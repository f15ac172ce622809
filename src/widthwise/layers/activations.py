"""Activations. Each needs only its function, and a closed-form kernel rule is an override."""

import abc
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from widthwise.core import validation
from widthwise.core.compilation import ElementwiseFunction
from widthwise.core.errors import WidthwiseError
from widthwise.core.precision import use_precision
from widthwise.layers import base
from widthwise.layers.base import POSITIONWISE, Activations, Layer, Scalar, Traits
from widthwise.layers.covariance import Covariance
from widthwise.layers.inputs import Shape
from widthwise.numerics import closed_forms, gaussian
from widthwise.numerics.coincidence import snap_covariance
from widthwise.numerics.smoothness import find_pieces, has_jump

#: Second moments of a pair of Gaussian variables. Arrays of them broadcast.
Moment = Float[Array, "*#pairs"]
#: The time of a kernel rule that integrates numerically, in multiples of ReLU's.
QUADRATURE_COST = 300

MAX_ORDER = 12


class Pointwise(Layer):
    """The base class of activations φ. Subclass it to give one a closed-form kernel rule.

    A subclass defines `function` and `product`. The tangent kernel follows by differentiation.

    Examples:
        >>> class Cosine(ww.Pointwise):
        ...     def function(self, x):
        ...         return jnp.cos(x)
        ...
        ...     def product(self, a, c, b):
        ...         return jnp.exp(-(a + b) / 2) * jnp.cosh(c)
        >>> float(Cosine().square(jnp.zeros(())))
        1.0
    """

    _is_smooth: ClassVar[bool] = False
    #: Whether `product` itself removes the rounding error between equal inputs.
    _product_snaps_covariance: ClassVar[bool] = False

    @abc.abstractmethod
    def function(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Return φ of each element.

        Args:
            x: An array of any shape.

        Examples:
            >>> ww.ReLU().function(jnp.array([-1.0, 2.0])).tolist()
            [0.0, 2.0]
        """

    @abc.abstractmethod
    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        """Return E φ(u)φ(v) for jointly Gaussian u and v with mean 0.

        Args:
            a: The variance of u.
            c: The covariance of u and v. The three arrays broadcast.
            b: The variance of v.

        Examples:
            >>> float(ww.Square().product(*jnp.array([1.0, 0.5, 2.0])))
            2.5
        """

    def square(self, a: Moment) -> Moment:
        """Return E φ(u)² for Gaussian u with mean 0. By default it calls `product`.

        Args:
            a: The variance of u, of any shape.

        Examples:
            >>> float(ww.ReLU().square(jnp.array(3.0)))
            1.5
        """
        return self.product(a, a, a)

    @property
    def traits(self) -> Traits:
        return replace(POSITIONWISE, pointwise=True, smooth=self._is_smooth)

    def forward(self, params: PyTree, x: Activations) -> Activations:
        return self.function(x).astype(x.dtype)

    def propagate(self, covariance: Covariance) -> Covariance:
        base.require_gaussian(covariance)
        a, b = covariance.variances(covariance.left, covariance.right)
        c = self._snap_covariance(a, covariance.cross, b)
        if covariance.ntk is None:
            cross, ntk = self.product(a, c, b), None
        elif self.traits.differentiable:
            # Price's theorem: E φ′(u)φ′(v) is the derivative by the covariance.
            cross, ntk = jax.jvp(lambda c: self.product(a, c, b), (c,), (covariance.ntk,))
        else:
            raise WidthwiseError('it has no gradient, so it has no NTK. Use kind="nngp".')

        def propagate_self_covariance(moment: Array) -> Array:
            if not covariance.paired:
                return self.square(moment)
            first, second = covariance.variances(moment, moment)
            return self.product(first, self._snap_covariance(first, moment, second), second)

        left, right = (
            propagate_self_covariance(covariance.left),
            propagate_self_covariance(covariance.right),
        )
        return replace(covariance, cross=cross, left=left, right=right, ntk=ntk, gaussian=False)

    def _snap_covariance(self, a: Moment, c: Moment, b: Moment) -> Moment:
        return c if self._product_snaps_covariance else snap_covariance(a, c, b)


class Activation(Pointwise):
    """An activation from any function of one number. Its kernel rule is computed by quadrature.

    Args:
        fn: An elementwise function, written with `jax.numpy`. It may have kinks and jumps. It is
            traced at once, so the layer keeps the current values of its globals and closure.

    Raises:
        WidthwiseError: JAX cannot trace `fn`, or it is not elementwise or not finite.

    Examples:
        >>> ww.Activation(jnp.sign).traits.differentiable
        False
    """

    fn: Callable[[Array], Array] = eqx.field(static=True)
    differentiable: bool = eqx.field(static=True, repr=False)

    def __init__(self, fn: Callable[[Array], Array]) -> None:
        try:
            _require_elementwise(fn)
            self.fn = ElementwiseFunction(fn)
        except WidthwiseError:
            raise
        except Exception as error:
            raise WidthwiseError(
                f"Activation(fn) needs a function of an array that JAX can trace, and {fn!r} "
                f"raised {type(error).__name__}. Write it with jax.numpy, and use jnp.where "
                "for branches."
            ) from error
        self.differentiable = _is_differentiable(self.fn)

    @property
    def traits(self) -> Traits:
        return replace(
            super().traits, differentiable=self.differentiable, cost=QUADRATURE_COST, tolerance=1e-9
        )

    def function(self, x: Array) -> Array:
        return self.fn(x)

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        return gaussian.compute_mean_product(self.fn, a, c, b, has_jump=not self.differentiable)

    def square(self, a: Moment) -> Moment:
        return gaussian.compute_mean_square(self.fn, a)


def _require_elementwise(fn: Callable[[Array], Array]) -> None:
    """Raise unless `fn` is finite and acts on each element separately."""
    grid = np.linspace(-8, 8, 2**14).reshape(2, -1)
    compiled = jax.jit(lambda u: fn(u))
    with jax.core.eval_context(), use_precision():
        values, shuffled = (np.asarray(compiled(u)) for u in (grid, grid.T.reshape(2, -1)))
    if values.shape == grid.shape and not np.isfinite(values).all():
        raise WidthwiseError(
            f"Activation(fn) must be finite everywhere, but fn({grid[~np.isfinite(values)][0]:.3g})"
            " is not."
        )
    if values.shape != grid.shape or not np.allclose(shuffled.ravel(), values.T.ravel()):
        raise WidthwiseError(
            "Activation(fn) must act on each number separately, as jnp.tanh does and softmax "
            "does not."
        )


@lru_cache(maxsize=256)
def _is_differentiable(fn: Callable[[Array], Array]) -> bool:
    return not has_jump(fn)


def explain_integration_limit(net: Layer) -> str | None:
    """Return a message if an activation of `net` can be integrated over only a limited range."""
    for layer in jax.tree.leaves(net, is_leaf=lambda node: isinstance(node, Activation)):
        if isinstance(layer, Activation) and (limit := find_pieces(layer.fn).max_input) < np.inf:
            return (
                f"The activation {layer.fn!r} grows, decays or oscillates too fast to integrate "
                f"beyond ±{limit:.3g}, and its inputs are larger. Use a smoother function, lower "
                "the variances or the inputs, or subclass ww.Pointwise with its Gaussian "
                "expectation."
            )
    return None


def _apply_tanh(x: Array) -> Array:
    """Return `jnp.tanh(x)`. Unlike `jnp.tanh`, this function can be pickled by name."""
    return jnp.tanh(x)


class Tanh(Activation):
    """The hyperbolic tangent. Its kernel rule is computed by quadrature.

    Examples:
        >>> float(ww.Tanh().function(jnp.array(20.0)))
        1.0
    """

    _is_smooth = True

    def __init__(self) -> None:
        self.fn, self.differentiable = _apply_tanh, True


class Identity(Pointwise):
    """The function φ(z) = z: a linear activation, or the shortcut among parallel branches.

    Unlike other activations, it accepts any input, and a Gaussian input stays Gaussian.

    Examples:
        >>> float(ww.Identity().function(jnp.array(-2.0)))
        -2.0
    """

    _is_smooth = True

    @property
    def traits(self) -> Traits:
        return replace(super().traits, linear=True)

    def function(self, x: Array) -> Array:
        return x

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        return c

    def propagate(self, covariance: Covariance) -> Covariance:
        return covariance

    def compute_skip_gain(self, positions: Shape) -> int:
        return 1


class ThresholdPower(Pointwise):
    """The activation z to the power `order` for positive z, and otherwise 0.

    Its kernel rule is the arc-cosine kernel of Cho and Saul (2009).

    Args:
        order: From 0 to 12. The step function is 0, ReLU is 1 and ReQU is 2.

    Examples:
        >>> ww.ThresholdPower(2).function(jnp.array([-1.0, 2.0])).tolist()
        [0.0, 4.0]
    """

    _product_snaps_covariance = True

    order: int = eqx.field(static=True)

    def __init__(self, order: int) -> None:
        self.order = validation.validate_integer("order", order, minimum=0, maximum=MAX_ORDER)

    @property
    def traits(self) -> Traits:
        form = f"threshold-power-{self.order}"
        return replace(super().traits, differentiable=self.order > 0, exact_form=form)

    def function(self, x: Array) -> Array:
        return jnp.where(x > 0, x**self.order, 0)

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        return closed_forms.compute_threshold_power_kernel(self.order, a, c, b)

    def square(self, a: Moment) -> Moment:
        if self.order == 0:
            return jnp.where(a > 0, 0.5, jnp.zeros_like(a))
        return float(np.prod(np.arange(1, 2 * self.order, 2))) / 2 * a**self.order


class ReLU(ThresholdPower):
    """The rectified linear unit, max(z, 0).

    Examples:
        >>> ww.ReLU().function(jnp.array([-1.0, 2.0])).tolist()
        [0.0, 2.0]
    """

    def __init__(self) -> None:
        self.order = 1


class PiecewiseLinear(Pointwise):
    """An activation with one slope on each side of 0."""

    _product_snaps_covariance = True

    @property
    @abc.abstractmethod
    def _slopes(self) -> tuple[Scalar, Scalar]:
        """The slopes for negative and for positive z."""

    def function(self, x: Array) -> Array:
        negative, positive = self._slopes
        return jnp.where(x > 0, positive * x, negative * x)

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        negative, positive = self._slopes
        rectified = closed_forms.compute_threshold_power_kernel(1, a, c, b)
        return (positive - negative) ** 2 * rectified + positive * negative * c

    def square(self, a: Moment) -> Moment:
        negative, positive = self._slopes
        return (positive**2 + negative**2) / 2 * a


class LeakyReLU(PiecewiseLinear):
    """The activation z for positive z, and otherwise `slope` × z.

    Args:
        slope: The slope for negative z. Default: 0.01.

    Examples:
        >>> ww.LeakyReLU(0.5).function(jnp.array([-1.0, 2.0])).tolist()
        [-0.5, 2.0]
    """

    slope: Scalar

    def __init__(self, slope: float = 0.01) -> None:
        self.slope = base.validate_hyperparameter("slope", slope, is_signed=True)

    @property
    def _slopes(self) -> tuple[Scalar, Scalar]:
        return self.slope, 1.0


class Abs(LeakyReLU):
    """The absolute value.

    Examples:
        >>> ww.Abs().function(jnp.array([-1.0, 2.0])).tolist()
        [1.0, 2.0]
    """

    def __init__(self) -> None:
        self.slope = -1.0


class Erf(Pointwise):
    """The error function. Its kernel rule is the arcsine kernel of Williams (1997).

    Examples:
        >>> float(ww.Erf().function(jnp.array(0.0)))
        0.0
    """

    _is_smooth = True

    def function(self, x: Array) -> Array:
        return jax.lax.erf(x)

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        return closed_forms.compute_erf_kernel(a, c, b)


class GELU(Pointwise):
    """The Gaussian error linear unit z Φ(z), without the tanh approximation.

    Examples:
        >>> round(float(ww.GELU().function(jnp.array(1.0))), 4)
        0.8413
    """

    _is_smooth = True

    def function(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=False)

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        return closed_forms.compute_gelu_kernel(a, c, b)


class Sin(Pointwise):
    """The sine.

    Examples:
        >>> round(float(ww.Sin().function(jnp.array(1.0))), 4)
        0.8415
    """

    _is_smooth = True

    def function(self, x: Array) -> Array:
        return jnp.sin(x)

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        return closed_forms.compute_sin_kernel(a, c, b)


class Square(Pointwise):
    """The activation φ(z) = z².

    Examples:
        >>> float(ww.Square().function(jnp.array(-3.0)))
        9.0
    """

    _is_smooth = True

    @property
    def traits(self) -> Traits:
        return replace(super().traits, exact_form="square")

    def function(self, x: Array) -> Array:
        return x * x

    def product(self, a: Moment, c: Moment, b: Moment) -> Moment:
        return a * b + 2 * c * c


def smooth_kinks[Network: Layer](net: Network, relative_width: Scalar) -> Network:
    """Return `net` with the kink of each piecewise linear activation replaced by a parabola.

    The result has no kernel rule. It gives the sampler smooth forces for its proposals.

    Args:
        net: A network or a layer.
        relative_width: The parabola's half-width, in units of the layer's root mean square input.
    """

    def smooth(node: object) -> object:
        if isinstance(node, PiecewiseLinear):
            return _SmoothLeakyReLU(*node._slopes, relative_width)
        is_relu = isinstance(node, ThresholdPower) and node.order == 1
        return _SmoothLeakyReLU(0.0, 1.0, relative_width) if is_relu else node

    return jax.tree.map(smooth, net, is_leaf=lambda node: isinstance(node, Pointwise))


class _SmoothLeakyReLU(Layer):
    slope: Scalar
    positive_slope: Scalar
    relative_width: Scalar

    def forward(self, params: PyTree, x: Activations) -> Activations:
        input_rms = jnp.sqrt(jnp.vdot(x, x) / x.size + jnp.finfo(x.dtype).tiny)
        half_width = jax.lax.stop_gradient(self.relative_width * input_rms)
        return self.slope * x + (self.positive_slope - self.slope) * _apply_smooth_relu(
            x, half_width
        )

    def propagate(self, covariance: Covariance) -> Covariance:
        raise WidthwiseError("a smoothed activation has no kernel rule.")


@jax.custom_jvp
def _apply_smooth_relu(x: Array, half_width: Array) -> Array:
    return jnp.maximum(x, half_width * _compute_ramp(x, half_width) ** 2)


def _compute_ramp(x: Array, half_width: Array) -> Array:
    return jnp.clip(0.5 + x * (0.5 / half_width), 0, 1)


_apply_smooth_relu.defjvps(lambda tangent, _, x, width: tangent * _compute_ramp(x, width), None)
