"""A finite network with its data, as the pytree that compiled code takes."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Scalar
from numpy.typing import ArrayLike

from widthwise.core import devices, validation
from widthwise.core.compilation import IdentifiedFunction, compute_digest, trace_function
from widthwise.core.errors import WidthwiseError
from widthwise.core.resources import get_core_count, require_memory
from widthwise.core.results import Width, validate_widths
from widthwise.corrections.route import require_equilibrium
from widthwise.gp.noise import compute_row_scales, validate_point_noise
from widthwise.layers.base import Parameter
from widthwise.layers.dense import compute_design_matrix
from widthwise.layers.inputs import Batch, Inputs, as_inputs
from widthwise.layers.network import (
    Sequential,
    compute_features,
    declare_parameters,
    validate_input_pair,
    validate_network,
)
from widthwise.layers.static_analysis import (
    estimate_forward_flops,
    estimate_live_values,
    list_hyperparameter_names,
)

# The singular value decomposition of the inputs holds this many copies of them.
_INPUT_COPIES = 6
# The values that a chain's batch averages hold for each test output.
_HISTORY_VALUES_PER_OUTPUT = 400
# The prior standard deviation of an inferred variance's logarithm.
_LOG_DEVIATIONS = {"noise": 3.0, "readout_var": 2.0, "weight_var": 1.0, "bias_var": 2.0}
# Of the targets' mean square.
_MIN_INITIAL_NOISE_FRACTION = 0.1
# For standardised targets. Without it, targets that a network fits exactly would make K̃ singular.
_MIN_INFERRED_NOISE = 1e-7
_MEAN_SHIFT = 0.03


class Position(NamedTuple):
    """The variables that the sampler moves. All are standard normal under the prior.

    A later layer's likelihood is far stiffer along its mean input than in any other direction, and
    that direction moves with the earlier layers. The weights' component along it is therefore a
    separate variable, which can have its own mass. `FiniteProblem.resolve_position` substitutes it,
    which leaves the weights standard normal given the earlier layers.
    """

    #: All parameters but the readout's.
    hidden: PyTree
    #: The standardised logarithms of the inferred hyperparameters, of shape (inferred, 1), or None.
    log_scales: PyTree = None
    #: Those components, by the index of the layer.
    mean_weights: dict[int, PyTree] = {}  # noqa: RUF012


class FiniteProblem(eqx.Module):
    """A network, its widths and its data. A checkpoint hashes the leaves in this order."""

    net: Sequential
    x: Batch
    #: The targets times `row_scales`.
    y: Float[Array, "n outputs"]
    x_test: Batch
    noise: float
    widths: tuple[int, ...] = eqx.field(static=True)
    observe: Callable[[PyTree], PyTree] | None = eqx.field(static=True)
    #: The number of values in a `Position`.
    position_size: int = eqx.field(static=True)
    #: For each inferred leaf of `(net, noise)`, its index and its logarithm's prior deviation.
    inferred: tuple[tuple[int, float], ...] = eqx.field(static=True, default=())
    #: Whether draws record the sampler's position.
    records_positions: bool = eqx.field(static=True, default=False)
    #: Where the noise differs between points, the factors after which each has `noise`.
    row_scales: Float[Array, "n 1"] | None = None

    @property
    def prior(self) -> PyTree:
        """The tree of `Parameter`, with each array's shape and prior variance."""
        return declare_parameters(self.net, self.x.shape[1:], self.widths, self.y.shape[1])

    @property
    def position_prior(self) -> Position:
        """The tree of `Parameter` for a position."""
        log_scales = Parameter((len(self.inferred), 1), 1.0) if self.inferred else None
        return _declare_position(self.prior[:-1], log_scales)

    @property
    def constrained_dimension(self) -> int:
        """The number of directions of a position that the data can constrain."""
        return min(self.position_size, self.y.size)

    def create_position(self, hidden: PyTree) -> Position:
        """Return a chain's first position, with the given hyperparameters but for the noise."""
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, self.x.dtype), self.position_prior)
        index, deviation = self.inferred[-1] if self.inferred else (-1, 1.0)
        if index == len(jax.tree.leaves(self.net)):
            # Random features fit badly. A noise that starts large then falls, like a temperature.
            ratio = _MIN_INITIAL_NOISE_FRACTION * np.mean(np.square(self.y)) / self.noise
            zeros.log_scales[-1] = math.log(max(ratio, 1)) / deviation
        return zeros._replace(hidden=hidden)

    def resolve_position(
        self, position: Position, net: Sequential
    ) -> tuple[PyTree, Float[Array, "n features"]]:
        """Return the hidden parameters at `position`, and `net`'s design matrix Ψ with them."""
        inputs, hidden = as_inputs(self.x), list(position.hidden)
        for index, layer in enumerate(net.layers[:-1]):
            if index in position.mean_weights:
                weight = hidden[index]["weight"]
                matrix = weight.reshape(-1, weight.shape[-1])
                mean = inputs.x.reshape(-1, inputs.shape[-1]).mean(axis=0)
                # The shift keeps the direction continuous where the mean passes through 0.
                axis = jnp.resize(mean + _MEAN_SHIFT, matrix.shape[:1])
                axis /= jnp.linalg.norm(axis)
                matrix += axis[:, None] * (position.mean_weights[index] - axis @ matrix)
                hidden[index] = hidden[index] | {"weight": matrix.reshape(weight.shape)}
            inputs = layer.forward_inputs(hidden[index], inputs)
        return tuple(hidden), self.scale_rows(compute_design_matrix(net.readout, inputs.x))

    def scale_rows(self, values: Float[Array, "n columns"]) -> Float[Array, "n columns"]:
        """Return values at the training points in the units of `y`."""
        return values if self.row_scales is None else self.row_scales * values

    def compute_design(self, hidden: PyTree) -> Float[Array, "n features"]:
        """Return the design matrix Ψ of the training points, in the units of `y`."""
        return self.scale_rows(compute_features(self.net, hidden, self.x))

    def compute_outputs(self, params: PyTree, x: Batch) -> Float[Array, "rows outputs"]:
        """Return the finite network's outputs."""
        return self.net.forward_inputs(params, as_inputs(x)).x

    def apply_hyperparameters(self, position: Position) -> tuple[Sequential, Any]:
        """Return the network and the noise at `position`, which may have leading batch axes."""
        leaves, structure = jax.tree.flatten((self.net, self.noise))
        for row, (index, deviation) in enumerate(self.inferred):
            leaves[index] *= math.e ** (deviation * position.log_scales[..., row, 0])
            leaves[index] += _MIN_INFERRED_NOISE * (index == len(leaves) - 1)
        return jax.tree.unflatten(structure, leaves)

    def draw_params(self, generator: np.random.Generator) -> PyTree:
        """Return standard normal parameters, as NumPy arrays."""
        return jax.tree.map(
            lambda leaf: generator.standard_normal(leaf.shape, self.x.dtype), self.prior
        )

    def compute_loss(self, params: PyTree) -> Scalar:
        """Return the summed squared error on the training set, with no factor ½."""
        return jnp.sum((self.scale_rows(self.compute_outputs(params, self.x)) - self.y) ** 2)

    def count_forward_flops(self) -> float:
        """Return the floating-point operations of a forward pass on one point."""
        return estimate_forward_flops(self.net, self.x[:1], self.widths, self.y.shape[1])


def _declare_position(hidden: PyTree, log_scales: Parameter | None) -> Position:
    """Return a position's tree of `Parameter`, given that of the hidden layers."""
    later = [(index, layer) for index, layer in enumerate(hidden) if jax.tree.leaves(layer)][1:]
    weights = {i: layer.get("weight") for i, layer in later if isinstance(layer, dict)}
    shapes = {i: w.shape for i, w in weights.items() if isinstance(w, Parameter)}
    means = {i: Parameter(s[-1:], 1.0) for i, s in shapes.items() if math.prod(s[:-1]) > 1}
    return Position(hidden, log_scales, means)


def count_elements(tree: PyTree) -> int:
    """Return the total size of the leaves, which need only a `shape`."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def compute_inner_product(first: PyTree, second: PyTree) -> Scalar:
    """Return the dot product of two trees with the same structure."""
    return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, first, second)), jnp.zeros((), "float32"))


def create_finite_problem(
    net: Sequential,
    x: ArrayLike | Inputs,
    y: ArrayLike,
    x_test: ArrayLike | Inputs,
    width: Width,
    noise: ArrayLike,
    observe: Any = None,
    *,
    dtype: np.dtype,
    chain_count: int = 1,
    inferred: Collection[str] = (),
    records_positions: bool = False,
) -> tuple[FiniteProblem, tuple[int, ...]]:
    """Validate a user's arguments, and return the problem and the shape of its predictions.

    Raises:
        WidthwiseError: An argument is invalid, or `chain_count` chains do not fit in memory.
    """
    net = validate_network(net)
    require_equilibrium(net)
    inputs, tests = validate_input_pair(net, x, x_test, "x_test", dtype, is_resident=True)
    targets = validation.validate_targets(y, len(inputs), dtype)
    if observe is not None and not callable(observe):
        raise WidthwiseError(f"observe must be a function of the parameters; got {observe!r}.")
    widths, output_count = validate_widths(width, net.depth), targets[0].size
    per_thread = sum(
        estimate_live_values(net, rows, widths, output_count) for rows in (inputs, tests)
    )
    per_chain = estimate_live_values(net, inputs[:0], widths, output_count)
    per_chain += _HISTORY_VALUES_PER_OUTPUT * len(tests) * output_count
    value_count = min(chain_count, get_core_count()) * per_thread + chain_count * per_chain
    require_memory(
        (value_count + _INPUT_COPIES * count_elements(inputs)) * dtype.itemsize,
        f"Running {chain_count} chain(s) of width {width} on {len(inputs) + len(tests):,} points",
        "Use a smaller width, or fewer chains or points.",
    )
    prior = declare_parameters(net, inputs.shape[1:], widths, output_count)
    if observe is not None:
        params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), prior)
        observe = IdentifiedFunction(observe, compute_digest(trace_function(observe, params)))
    variances = validate_point_noise(noise, targets.shape, "a finite network's posterior")
    columns, row_scales = targets.reshape(len(inputs), -1), None
    if isinstance(variances, np.ndarray):
        variances, row_scales = compute_row_scales(variances)
        columns, row_scales = (row_scales * columns).astype(dtype), row_scales.astype(dtype)
    noise = validation.validate_positive("noise", variances)
    *arrays, row_scales = jax.device_put(devices.replicate((inputs, columns, tests, row_scales)))
    leaves = zip(
        [*list_hyperparameter_names(net), "noise"], jax.tree.leaves((net, noise)), strict=True
    )
    scales = tuple(
        (index, _LOG_DEVIATIONS[name])
        for index, (name, value) in enumerate(leaves)
        if name in inferred and value
    )
    size = count_elements(_declare_position(prior[:-1], None)) + len(scales)
    options = observe, size, scales, records_positions, row_scales
    problem = FiniteProblem(net, *arrays, noise, widths, *options)  # type: ignore[call-arg]
    return problem, (len(tests), *targets.shape[1:])
