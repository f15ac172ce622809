"""Residual streams driven by a vector field: ResNets and their limit, the Neural ODE.

With shared weights, the kernel depends on the stream's covariance C(s, t) over all pairs of times,
which `stream_covariance.py` computes.
"""

import abc
import math
from collections.abc import Sequence
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.layers import base
from widthwise.layers.activations import Identity
from widthwise.layers.base import Activations, Layer, Scalar, Traits, is_independent
from widthwise.layers.containers import Chain, require_same_shape
from widthwise.layers.covariance import Covariance
from widthwise.layers.inputs import Inputs, Shape
from widthwise.layers.stream_covariance import StreamProblem, VectorField
from widthwise.numerics.goursat import CollocationScheme

MAX_DEPTH = 4096
_MAX_TIME_POINTS = 640
# The typical number of Picard iterations for one panel.
_PICARD_ITERATION_COUNT = 12
_FLOPS_PER_LOOP_ITERATION = 2000


class ResidualFlow(Chain):
    """The flow dh/dt = field(h) for 0 ≤ t ≤ `time`. Its layers are the field."""

    _is_iterated = True

    time: Scalar
    shared: bool = eqx.field(static=True)
    scaling: str = eqx.field(static=True)

    def _initialize(self, layers: Sequence[Layer], time: float, shared: bool, scaling: str) -> None:
        Chain.__init__(self, *layers)
        if not layers or not layers[-1].traits.widths:
            raise WidthwiseError(
                f"The vector field of {type(self).__name__} must end with a layer that has "
                "weights, as in (ReLU(), Dense())."
            )
        self.time, self.shared = base.validate_hyperparameter("time", time), bool(shared)
        self.scaling = validation.validate_choice("scaling", scaling, ("linear", "sqrt"))
        if shared and scaling == "sqrt":
            raise WidthwiseError(
                'scaling="sqrt" needs shared=False: with shared weights the steps add up '
                "coherently, and would grow without limit."
            )

    @property
    @abc.abstractmethod
    def _scheme(self) -> CollocationScheme:
        """The discretization of time."""

    @abc.abstractmethod
    def _propagate_independent(self, covariance: Covariance) -> Covariance:
        """Apply the kernel rule for weights that are independent between steps."""

    @property
    def _step_size(self) -> Scalar:
        return (self.time / self._scheme.panels) ** (0.5 if self.scaling == "sqrt" else 1)

    @property
    def traits(self) -> Traits:
        field, (panels, nodes) = super().traits, self._scheme
        point_count = panels * max(nodes, 1)
        if self.shared:
            evaluation_count = point_count**2 * (_PICARD_ITERATION_COUNT if nodes else 1)
        else:
            evaluation_count = point_count * (4 if nodes else 1)
        cost, tolerance = (
            evaluation_count * (field.cost + 1),
            max(field.tolerance, 1e-7 * (nodes > 0)),
        )
        solves = field.solves or nodes > 0
        return replace(field, cost=cost, tolerance=tolerance, solves=solves, exact_form=None)

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        tree, output = super().parameters(shape, widths)
        require_same_shape(shape, output)
        return tree, output

    def propagate(self, covariance: Covariance) -> Covariance:
        base.require_gaussian(covariance)
        if not self.shared:
            return self._propagate_independent(covariance)
        final = self._solve(covariance, np.ones(1))
        return final.map(lambda moment: moment[0, 0])

    def compute_skip_gain(self, positions: Shape) -> Scalar | None:
        drift = super().compute_skip_gain(positions)
        if drift is None:
            return None
        if is_independent(drift):
            return 1
        return self._scheme.compute_growth(drift * self._step_size, 1.0)

    def _apply_field(self, params: PyTree, inputs: Inputs, state: Activations) -> Activations:
        return Chain.forward_inputs(self, params, replace(inputs, x=state)).x

    def _propagate_field(self, covariance: Covariance) -> Covariance:
        velocity = Chain.propagate(self, covariance)
        require_same_shape(covariance.positions, velocity.positions)
        if not velocity.gaussian:
            raise WidthwiseError(
                "its vector field ends with an activation, so the stream is not Gaussian. End the "
                "field, and each skip connection in it, with a Dense or Conv layer."
            )
        return velocity

    def _compute_drift(self, positions: Shape) -> Scalar:
        """Return s, where the field is s × h plus the output of weights."""
        drift = self._require_branch_gain(positions)
        if self.shared and not _has_only_outer_skips(self.layers, positions):
            raise WidthwiseError(
                "with shared weights, a skip connection must span the whole vector field or be "
                "followed by a Dense layer. Otherwise its sum is of dependent terms, and has no "
                "kernel rule."
            )
        return drift

    def _solve(self, covariance: Covariance, fractions: np.ndarray) -> Covariance:
        """Return the stream's moments, with two leading axes for these fractions of the time."""
        if self.traits.reads_same_example:
            raise WidthwiseError("a stochastic layer in its vector field needs shared=False.")
        drift = None if is_independent(gain := self._compute_drift(covariance.positions)) else gain
        field = VectorField(self._propagate_field, Chain(*self.layers).traits, drift)
        return StreamProblem(covariance, field, self._scheme, self._step_size, fractions).solve()


def _has_only_outer_skips(layers: Sequence[Layer], positions: Shape) -> bool:
    """Return whether `layers` are only skip connections around independent branches.

    The stream holds earlier outputs of the weights that end the field. A nonlinearity of the
    stream plus such an output would depend on their covariance across time.
    """
    layers = [layer for layer in layers if not isinstance(layer, Identity)]
    if not layers or is_independent(Chain(*layers).compute_skip_gain(positions)):
        return True
    if len(layers) != 1 or not isinstance(layers[0], Chain) or layers[0]._is_iterated:
        return False
    return all(_has_only_outer_skips(branch, positions) for branch in layers[0]._list_branches())


class ResNet(ResidualFlow):
    """A residual block that takes `depth` steps h ← h + β field(h).

    Args:
        *layers: The vector field. It must end with weights, and keep the shape of its input.
        depth: The number of steps, at most 4,096.
        time: The total time. Default: 1.
        shared: Whether all steps use the same weights. Default: True.
        scaling: "linear" for β = time / depth, or "sqrt" for its square root, which needs
            `shared=False`. Default: "linear".

    Raises:
        WidthwiseError: The field does not end with weights, or an argument is out of range.

    Examples:
        >>> block = ww.ResNet(ww.ReLU(), ww.Dense(), depth=8, shared=False)
        >>> block.parameters((16,), [16])[0][1]["weight"].shape
        (8, 16, 16)
    """

    depth: int = eqx.field(static=True)

    def __init__(
        self,
        *layers: Layer,
        depth: int,
        time: float = 1.0,
        shared: bool = True,
        scaling: str = "linear",
    ) -> None:
        self._initialize(layers, time, shared, scaling)
        self.depth = validation.validate_integer("depth", depth, maximum=MAX_DEPTH)

    @property
    def _scheme(self) -> CollocationScheme:
        return CollocationScheme(self.depth, 0)

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        tree, output = super().parameters(shape, widths)
        if not self.shared:
            tree = jax.tree.map(lambda leaf: replace(leaf, shape=(self.depth, *leaf.shape)), tree)
        return tree, output

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        def take_step(state: Array, step_params: PyTree) -> tuple[Array, None]:
            velocity = self._apply_field(params if self.shared else step_params, inputs, state)
            return state + self._step_size * velocity, None

        stacked = None if self.shared else params
        return replace(inputs, x=jax.lax.scan(take_step, inputs.x, stacked, length=self.depth)[0])

    def _estimate_flops(self, shape: Shape, widths: Sequence[int]) -> float:
        return self.depth * (super()._estimate_flops(shape, widths) + _FLOPS_PER_LOOP_ITERATION)

    def _propagate_independent(self, covariance: Covariance) -> Covariance:
        drift, step_size = self._compute_drift(covariance.positions), self._step_size

        def take_step(state: Covariance, _: None) -> tuple[Covariance, None]:
            with_cross_terms = state.add(state, 2 * step_size * drift)
            return with_cross_terms.add(self._propagate_field(state), step_size**2), None

        return jax.lax.scan(take_step, covariance, length=self.depth)[0]


class NeuralODE(ResidualFlow):
    """The limit of `ResNet` at infinite depth: dh/dt = field(h).

    The kernel is solved by Gauss–Legendre collocation on `panels` × `nodes` times. The library's
    functions raise that resolution until the kernel converges, but `net.kernel` keeps it.

    Args:
        *layers: The vector field. It must end with weights, and keep the shape of its input.
        time: The total time. Default: 1.
        shared: Whether the weights are constant in time. Default: True.
        scaling: As for `ResNet`. Default: "linear".
        panels: The number of equal intervals of time. Default: from the field's growth rate.
        nodes: The collocation nodes in a panel. Default: 10 for a smooth field, and otherwise 18.
        steps: The finite network's steps of Tsitouras's fifth-order Runge–Kutta method.
            Default: from the field's growth rate.

    Raises:
        WidthwiseError: The field does not end with weights, or needs more than 640 times.

    Examples:
        >>> block = ww.NeuralODE(ww.Erf(), ww.Dense(), time=6.0)
        >>> block.panels, block.nodes
        (2, 10)
    """

    panels: int = eqx.field(static=True)
    nodes: int = eqx.field(static=True)
    steps: int = eqx.field(static=True)

    def __init__(
        self,
        *layers: Layer,
        time: float = 1.0,
        shared: bool = True,
        scaling: str = "linear",
        panels: int | None = None,
        nodes: int | None = None,
        steps: int | None = None,
    ) -> None:
        self._initialize(layers, time, shared, scaling)
        field = Chain(*layers)
        rate = field._estimate_lipschitz_constant()
        growth = rate * self.time * (1 if shared else rate / 2)
        is_traced = isinstance(growth, jax.core.Tracer)
        default_panels = 2 if is_traced else max(math.ceil(min(growth, 1e6) / 3), 1)
        panels = default_panels if panels is None else panels
        nodes = (10 if field.traits.smooth else 18) if nodes is None else nodes
        steps = 8 * default_panels if steps is None else steps
        self.panels = validation.validate_integer("panels", panels)
        self.nodes = validation.validate_integer("nodes", nodes, maximum=64)
        self.steps = validation.validate_integer("steps", steps)
        if self.panels * self.nodes > _MAX_TIME_POINTS:
            raise WidthwiseError(
                f"Solving the Neural ODE to time {time:g} takes more than {_MAX_TIME_POINTS} nodes:"
                " it grows too fast, overflows or blows up. Lower the time or the variances."
            )

    @property
    def _scheme(self) -> CollocationScheme:
        return CollocationScheme(self.panels, self.nodes)

    @property
    def traits(self) -> Traits:
        if self.shared or self.scaling == "sqrt":
            return super().traits
        return replace(super().traits, cost=0, solves=False, tolerance=0)

    def parameters(self, shape: Shape, widths: Sequence[int]) -> tuple[PyTree, Shape]:
        if self.scaling == "sqrt":
            raise WidthwiseError(
                "with independent weights at every instant it has no finite form. Use a ResNet "
                'with scaling="sqrt" and a large depth.'
            )
        tree, output = super().parameters(shape, widths)
        return tree if self.shared else (), output

    def forward_inputs(self, params: PyTree, inputs: Inputs) -> Inputs:
        if not self.shared:
            return inputs
        import diffrax

        # Equal steps keep the output smooth in the weights, and independent of the other inputs.
        term = diffrax.ODETerm(lambda _, state, own: self._apply_field(own, inputs, state))
        solver = diffrax.Tsit5(scan_kind="bounded")
        end = jnp.asarray(self.time / self.steps, inputs.x.dtype)

        def take_step(carry: PyTree, _: None) -> tuple[PyTree, None]:
            result = solver.step(term, 0 * end, end, carry[0], params, carry[1], False)
            return (result[0], result[3]), None

        start = inputs.x, solver.init(term, 0 * end, end, inputs.x, params)
        return replace(inputs, x=jax.lax.scan(take_step, start, length=self.steps)[0][0])

    def _estimate_flops(self, shape: Shape, widths: Sequence[int]) -> float:
        stage_flops = 2 * super()._estimate_flops(shape, widths) + _FLOPS_PER_LOOP_ITERATION
        return 7 * self.steps * self.shared * stage_flops

    def _propagate_independent(self, covariance: Covariance) -> Covariance:
        # Steps of time / depth average out. Steps of its square root give dC/dt = field(C).
        if not is_independent(self._compute_drift(covariance.positions)):
            raise WidthwiseError(
                "with shared=False, its vector field cannot have a skip connection around all of "
                "its weights. Use a ResNet with a large depth."
            )
        if self.scaling == "linear":
            jax.eval_shape(lambda state: self._propagate_field(state), covariance)
            return covariance
        step_count = 2 * self.panels * self.nodes

        def take_runge_kutta_step(state: Covariance, _: None) -> tuple[Covariance, None]:
            def evaluate_stage(carry: PyTree, weights: Array) -> tuple[PyTree, None]:
                slope = self._propagate_field(carry[0])
                return (state.add(slope, weights[0]), carry[1].add(slope, weights[1])), None

            tableau = jnp.array([[3, 1], [3, 2], [6, 2], [0, 1]], state.cross.dtype) / 6
            weights = self.time / step_count * tableau
            return jax.lax.scan(evaluate_stage, (state, state), weights)[0][1], None

        return jax.lax.scan(take_runge_kutta_step, covariance, length=step_count)[0]


def refine_solvers[Network: Layer](net: Network) -> Network:
    """Return `net` with a higher resolution in each `NeuralODE`. Raise if one is at its limit."""

    def refine(block: object) -> object:
        if not isinstance(block, NeuralODE):
            return block
        panels, factor = (block.panels, 1.4) if block.nodes < 20 else (2 * block.panels, 0.7)
        options = {name: getattr(block, name) for name in ("time", "shared", "scaling", "steps")}
        return NeuralODE(*block.layers, panels=panels, nodes=round(factor * block.nodes), **options)

    return jax.tree.map(refine, net, is_leaf=lambda node: isinstance(node, NeuralODE))


def split_at_flow(net: Chain) -> tuple[Chain, ResidualFlow]:
    """Return the layers before the network's only shared-weight block, and that block."""
    found = [
        (Chain(*net.layers[:index]), layer)
        for index, layer in enumerate(net.layers)
        if isinstance(layer, ResidualFlow) and layer.shared
    ]
    if len(found) != 1:
        raise WidthwiseError(
            "The covariance across time needs a network with one shared-weight ResNet or "
            f"NeuralODE block, and this one has {len(found)}."
        )
    return found[0]


def compute_time_covariance(
    net: Chain, x1: Float[Array, "n1 ..."], x2: Float[Array, "n2 ..."], fractions: tuple[float, ...]
) -> Float[Array, "times times n1 n2"]:
    """Return C(s, t) of the shared-weight block's stream, at these fractions of its time."""
    before, flow = split_at_flow(net)
    paired = before.traits.mixes_positions
    inputs = before.compute_input_covariance(Inputs(x1), Inputs(x2), paired=paired)
    if (start := before.propagate(inputs)).rank:
        raise WidthwiseError(
            "The covariance across time needs a stream without positions, and this block's input "
            f"has the positions {start.positions}. Use vector inputs, or pool before the block."
        )
    return flow._solve(start, np.array(fractions)).cross
