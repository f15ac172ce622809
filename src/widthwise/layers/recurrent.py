"""Recurrent layers, and the readout of their last step."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from widthwise.core.errors import WidthwiseError
from widthwise.layers import base
from widthwise.layers.activation_names import ActivationLike, create_activation
from widthwise.layers.base import (
    POSITIONWISE,
    AffineLayer,
    Layer,
    Parameter,
    Scalar,
    StructuredLayer,
    Traits,
)
from widthwise.layers.containers import apply_kernel_rule
from widthwise.layers.covariance import Covariance
from widthwise.layers.inputs import Inputs, Shape


class RNN(StructuredLayer, AffineLayer):
    """An Elman network, h(t) = W φ(h(t − 1)) + U x(t) + b with φ(h(0)) = 0. It returns each φ(h).

    Its input has shape (n, length, channels). Several in a row form a deep RNN.

    Args:
        activation: φ, as for `mlp`. Default: "erf".
        input_var: The prior variance of an entry of U, times the fan-in. Default: 1.
        weight_var: The same for W. Default: 1.
        bias_var: The prior variance of a bias. Default: 0.

    Raises:
        WidthwiseError: The activation is unknown, or a variance is negative.

    Examples:
        >>> net = ww.Sequential(ww.RNN("relu"), ww.LastStep(), ww.Dense())
        >>> ww.kernel(net, np.ones((1, 2, 3)))
        array([[0.75]])
    """

    activation: Layer
    input_var: Scalar

    def __init__(
        self,
        activation: ActivationLike = "erf",
        *,
        input_var: float = 1.0,
        weight_var: float = 1.0,
        bias_var: float = 0.0,
    ) -> None:
        self.activation = create_activation(activation)
        if (traits := self.activation.traits).widths or traits.spatial or traits.reads_same_example:
            raise WidthwiseError(
                f"activation must have no weights, positions or randomness; got {activation!r}."
            )
        self.input_var = base.validate_hyperparameter("input_var", input_var)
        self._set_variances(weight_var, bias_var)

    @property
    def traits(self) -> Traits:
        inner = self.activation.traits
        traits = replace(POSITIONWISE, widths=1, spatial=True, rank=1, supports_mask=True)
        return replace(
            traits,
            recurrent=True,
            differentiable=inner.differentiable,
            smooth=inner.smooth,
            cost=inner.cost + 1,
        )

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        base.require_rank(len(shape) - 1, 1)
        (length, fan_in), units = shape, widths[0]
        tree = {"input": Parameter((fan_in, units), self.input_var / fan_in)}
        return tree | self._declare_weights(units, units), (length, units)

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        weight_scale, bias_scale = self._compute_scales(len(params["bias"]))
        input_scale = base.compute_deviation(self.input_var / inputs.shape[-1])
        steps = inputs.x.swapaxes(0, 1)
        no_params = self.activation.parameters(params["bias"].shape, ())[0]
        driven = input_scale * (steps @ params["input"]) + bias_scale * params["bias"]

        def take_step(previous: Array, step: tuple[Array, Array | None]) -> tuple[Array, Array]:
            hidden = step[0] + weight_scale * (previous @ params["weight"])
            output = Inputs(self.activation.forward(no_params, hidden), step[1]).clear_padding()
            return output, output

        mask = None if inputs.mask is None else inputs.mask.T
        outputs = jax.lax.scan(take_step, jnp.zeros_like(driven[0]), (driven, mask))[1]
        return replace(inputs, x=outputs.swapaxes(0, 1))

    def propagate(self, covariance: Covariance) -> Covariance:
        base.require_rank(covariance.rank, 1)
        driven, paired = covariance.weighted(self.input_var, self.bias_var), covariance.paired
        left = self._compute_variances(driven.same_position(driven.left), driven.left_mask)
        right = self._compute_variances(driven.same_position(driven.right), driven.right_mask)
        cross, ntk = self._scan_moments((driven.cross, driven.ntk), left, right, paired)
        own_left = self._scan_moments((driven.left, None), left, left, paired)[0]
        own_right = self._scan_moments((driven.right, None), right, right, paired)[0]
        return replace(driven, cross=cross, left=own_left, right=own_right, ntk=ntk, gaussian=False)

    def _compute_variances(self, driven: Array, mask: Array | None) -> tuple[Array, Array]:
        """Return the variance of h at each step, and 1 where the step is valid."""
        is_valid = jnp.ones_like(driven) if mask is None else mask.astype(driven.dtype)

        def take_step(previous: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            variance = step[0] + self.weight_var * previous
            hidden = Covariance(variance, variance, variance, gaussian=True)
            return apply_kernel_rule(self.activation, hidden).left * step[1], variance

        return jax.lax.scan(take_step, jnp.zeros_like(driven[0]), (driven, is_valid))[1], is_valid

    def _scan_moments(
        self, driven: PyTree, first: tuple[Array, Array], second: tuple[Array, Array], paired: bool
    ) -> PyTree:
        """Return E φ(h(s)) φ(h′(t)) and the NTK, from the input's terms and each side's variances.

        Both depend only on their values at (s − 1, t − 1). So the pairs with s = t are a recursion
        of their own, and for all pairs, each row is computed from the previous one.
        """

        def delay(row: Array) -> Array:
            return jnp.concatenate([jnp.zeros_like(row[:1]), row[:-1]]) if paired else row

        def take_step(previous: PyTree, step: PyTree) -> tuple[PyTree, PyTree]:
            (cross, ntk), (a, is_first_valid), aligned = step
            b, is_second_valid = second if paired else aligned
            feedback = jax.tree.map(lambda row: self.weight_var * delay(row), previous)
            ntk = None if ntk is None else ntk + feedback[0] + feedback[1]
            hidden = Covariance(cross + feedback[0], a, b, ntk, gaussian=True)
            output, is_valid = (
                apply_kernel_rule(self.activation, hidden),
                is_first_valid * is_second_valid,
            )
            moments = jax.tree.map(lambda moment: moment * is_valid, (output.cross, output.ntk))
            return moments, moments

        zeros = jax.tree.map(lambda moment: jnp.zeros_like(moment[0]), driven)
        return jax.lax.scan(take_step, zeros, (driven, first, second))[1]


class LastStep(StructuredLayer):
    """The values at the last valid position of each sequence.

    Examples:
        >>> inputs = ww.Inputs(jnp.array([[[1.0], [2.0], [9.0]]]), jnp.array([[True, True, False]]))
        >>> ww.LastStep().forward_inputs((), inputs).x.tolist()
        [[2.0]]
    """

    @property
    def traits(self) -> Traits:
        traits = Traits(rank=1, mixes_positions=False, linear=True, smooth=True, cost=0)
        return replace(traits, supports_mask=True, reads_last_position=True)

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        base.require_rank(inputs.ndim - 2, 1)
        if inputs.mask is None:
            return Inputs(inputs.x[:, -1])
        return Inputs(inputs.x[jnp.arange(len(inputs)), _find_last_index(inputs.mask.T)])

    def propagate(self, covariance: Covariance) -> Covariance:
        base.require_rank(covariance.rank, 1)

        def select(moment: Array, first: Array | None, second: Array | None) -> Array:
            if not covariance.paired:
                return moment[-1]
            for mask in (first, second):
                if mask is None:
                    moment = moment[-1]
                else:
                    index = jnp.expand_dims(
                        _find_last_index(mask), range(moment.ndim + 1 - mask.ndim)
                    )
                    moment = jnp.take_along_axis(moment, index, 0)[0]
            return moment

        masks = covariance.left_mask, covariance.right_mask
        return covariance.map_pairs(select, *masks, rank=0, paired=False)


def _find_last_index(mask: Array) -> Array:
    """Return the last true index along the first axis."""
    return len(mask) - 1 - jnp.argmax(mask[::-1], axis=0)
