"""The posterior mean of each hidden layer's kernel at a finite width."""

import math
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Array, Float

from widthwise.core.compilation import task_jit
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import Accumulator
from widthwise.core.progress import track_progress
from widthwise.core.resources import require_memory
from widthwise.core.results import compute_rms
from widthwise.inference.ensemble import Ensemble, Members
from widthwise.inference.finite_width import FiniteWidthPredictor
from widthwise.kernels.matrix import Kernel
from widthwise.layers.batches import convert_batch
from widthwise.layers.containers import Chain
from widthwise.layers.convolution import Flatten
from widthwise.layers.dense import Dense
from widthwise.layers.inputs import Batch, as_inputs
from widthwise.layers.network import Sequential, declare_parameters

# The standard deviation of one unit's kernel, relative to its mean. It is √5 for ReLU.
_UNIT_DEVIATION = 2.5
# The arrays of the result's size that are alive at once.
_LIVE_ARRAY_COUNT = 10

type _Kernels = Float[np.ndarray, "layers m m"]


@dataclass(frozen=True, repr=False, eq=False)
class HiddenKernels:
    """The kernel of each hidden layer, from `Posterior.estimate_hidden_kernels`.

    A kernel is the mean of h(x) h(x′) over the units and positions of a hidden representation h.
    The data do not change it at infinite width, so `kernels - limits` shows feature learning.

    Attributes:
        kernels: The posterior means, of shape (layers, m, m).
        errors: Their Monte Carlo standard errors, without any bias from the sampler's step size.
            With the method "gp", the order of the omitted 1/N term.
        limits: The kernels at infinite width, of the same shape.
        layer_indices: For each kernel, the index in `net.layers` of the layer whose input is h.
        method: "sampler", or "gp" if the network is so wide that `kernels` is `limits`.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> hidden = ww.posterior(ww.mlp(), x, y, noise=0.1).estimate_hidden_kernels(width=10**6)
        >>> hidden.layer_indices, hidden.limits[0, 0].round(2)
        ((2,), array([0.55, 0.39, 0.2 ]))
    """

    kernels: _Kernels
    errors: _Kernels
    limits: _Kernels
    layer_indices: tuple[int, ...]
    method: str

    def __repr__(self) -> str:
        lines = [f"HiddenKernels by {self.method}, shape {self.kernels.shape}"]
        parts = zip(self.layer_indices, self.kernels, self.errors, self.limits, strict=True)
        for index, kernel, error, limit in parts:
            scale = compute_rms(limit) or 1.0
            lines.append(
                f"  input of layers[{index}]: {compute_rms(kernel - limit) / scale:.2%} from "
                f"infinite width, typical standard error {compute_rms(error) / scale:.2%}"
            )
        return "\n".join(lines)


def estimate_hidden_kernels(request: FiniteWidthPredictor) -> HiddenKernels:
    """Return the hidden kernels at the request's test inputs."""
    net, x, widths = request.net, request.x_test, request.widths
    parameters = declare_parameters(net, x.shape[1:], widths, 1)
    indices = tuple(index for index, own in enumerate(parameters) if jax.tree.leaves(own))[1:]
    if not indices:
        raise WidthwiseError("The network has no hidden layer, so it has no hidden kernels.")
    require_memory(
        8 * _LIVE_ARRAY_COUNT * len(indices) * len(x) ** 2,
        f"Estimating {len(indices)} hidden kernel(s) of {len(x):,} points",
        "Pass fewer points as x.",
    )
    limits = np.array([_compute_limit(net, index, x, widths) for index in indices])
    if (effect := _estimate_relative_change(request)) <= request.rtol:
        deviations = np.sqrt(limits.diagonal(axis1=1, axis2=2))
        errors = effect * deviations[:, :, None] * deviations[:, None]
        return HiddenKernels(limits.copy(), errors, limits, indices, "gp")
    # Each network's kernels cost about as much as a forward pass on this many rows.
    row_count = len(x) + math.ceil(len(x) ** 2 / math.prod(x.shape[1:]) / 16)
    _, ensemble = request.sample_ensemble(request.select_monitored_rows(), min(row_count, 10_000))
    kernels, errors = (v.astype(x.dtype) for v in _average_kernels(ensemble, x, indices))
    return HiddenKernels(kernels, errors, limits, indices, ensemble.method)


def _estimate_relative_change(request: FiniteWidthPredictor) -> float:
    """Return the order of the kernels' 1/N term, relative to their diagonals.

    The data's part is the covariance of one unit's kernel with its score, divided by N. The
    Cauchy–Schwarz inequality bounds it by the product of their standard deviations.
    """
    if request.prior_effect > request.rtol:
        return request.prior_effect
    if not request.is_first_order_possible():
        return math.inf
    score_variance = request.post._expansion.estimate_score_variance(len(request.x_test)).value
    return request.prior_effect + _UNIT_DEVIATION * math.sqrt(score_variance) / min(request.widths)


def _compute_limit(
    net: Sequential, index: int, x: Batch, widths: tuple[int, ...]
) -> Float[np.ndarray, "m m"]:
    """Return the infinite-width kernel of the input of `net.layers[index]`."""
    layers = net.layers[:index]
    has_positions = len(Chain(*layers).parameters(x.shape[1:], widths)[1]) > 1
    return Kernel(Sequential(*layers, *[Flatten()] * has_positions, Dense()), x)(x, x)


def _average_kernels(
    ensemble: Ensemble, x: Batch, indices: tuple[int, ...]
) -> tuple[_Kernels, _Kernels]:
    """Return the ensemble's mean kernels, and their standard errors by batch means."""
    x, accumulator, batches = convert_batch(x, float), Accumulator(), ensemble.list_batches()
    with track_progress("Averaging the kernels") as report_progress:
        for batch in batches:
            total = np.zeros((len(indices), len(x), len(x)))
            for chunk in ensemble.map_chunks(lambda m, _: _compute_inputs(m, x, indices), x, batch):
                for layer_total, values in zip(total, chunk, strict=True):
                    rows = values.swapaxes(0, 1).reshape(len(x), -1)
                    layer_total += rows @ rows.T / values.shape[2]
            accumulator.add_sample(total / len(batch))
            report_progress(accumulator.count / len(batches))
    return accumulator.mean, accumulator.standard_error


@task_jit(2)
def _compute_inputs(members: Members, x: Batch, indices: tuple[int, ...]) -> list[Array]:
    """Return the flattened input of each layer in `indices`, of shape (networks, m, values)."""

    def run_member(member: Members) -> list[Array]:
        batch, inputs = as_inputs(x), []
        for start, stop in zip((0, *indices), indices, strict=False):
            layers = Chain(*member.net.layers[start:stop])
            batch = layers.forward_inputs(member.hidden[start:stop], batch)
            values = batch.x
            if batch.mask is not None:
                # As in `Flatten`, each input is normalised by its own number of valid positions.
                mask = batch.mask[..., None].astype(values.dtype)
                values *= mask / mask.mean(range(1, mask.ndim), keepdims=True) ** 0.5
            inputs.append(values.reshape(len(x), -1))
        return inputs

    return jax.lax.map(run_member, members)
