"""The outputs and the kernels of finite networks at initialisation."""

import jax
import numpy as np
from jaxtyping import Array, Float, Scalar
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core import validation
from widthwise.core.compilation import task_jit
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import map_tasks
from widthwise.core.precision import validate_dtype
from widthwise.core.progress import track_progress
from widthwise.core.resources import get_core_count, require_memory
from widthwise.core.results import Width, validate_widths
from widthwise.layers.inputs import Batch, Inputs, as_inputs
from widthwise.layers.network import (
    Sequential,
    compute_features,
    declare_parameters,
    validate_inputs,
    validate_network,
)
from widthwise.layers.static_analysis import estimate_forward_flops, estimate_live_values
from widthwise.numerics.random import PRNGKey, fold_in, sample_normal_like

# The limits on one task's batch of networks.
_MAX_BATCH_FLOPS, _MAX_BATCH_VALUES, _MAX_BATCH_SIZE = 1e8, 2**20, 512


def initial_outputs(
    net: Sequential,
    x: ArrayLike | Inputs,
    *,
    width: Width,
    draws: int = 1,
    outputs: int = 1,
    seed: int = 0,
    dtype: DTypeLike = np.float64,
) -> Float[np.ndarray, "draws n outputs"]:
    """Draw independent finite networks from the prior, and return their outputs.

    With `Dropout`, each row of `x` has its own mask in each network.

    Args:
        net: The network. It must end with a `Dense` readout.
        x: The inputs, of shape (n, features) or (n, *positions, channels), or `ww.Inputs`.
        width: The number of units or channels: one integer, or one for each hidden layer.
        draws: The number of networks. Default: 1.
        outputs: The size of the readout. Default: 1.
        seed: A non-negative integer that determines the networks. Default: 0.
        dtype: The precision of the networks and the result, float64 or float32. Default: float64.

    Returns:
        The outputs, of shape (draws, n, outputs).

    Raises:
        WidthwiseError: An argument is invalid, the result does not fit in memory, or a network
            overflows.

    Examples:
        >>> x = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])
        >>> ww.initial_outputs(ww.mlp(), x, width=8, draws=5).shape
        (5, 3, 1)
    """
    output_count = validation.validate_integer("outputs", outputs)
    return _evaluate_networks(net, x, width, draws, output_count, seed, dtype)


def empirical_kernel(
    net: Sequential,
    x: ArrayLike | Inputs,
    *,
    width: Width,
    draws: int = 1,
    seed: int = 0,
    dtype: DTypeLike = np.float64,
) -> Float[np.ndarray, "draws n n"]:
    """Draw independent finite networks from the prior, and return their empirical NNGP kernels.

    A network's kernel is the covariance of its output given its hidden weights and any dropout
    masks. It converges to `kernel(net, x)` as the width grows.

    Args:
        net: The network. It must end with a `Dense` readout.
        x: The inputs, of shape (n, features) or (n, *positions, channels), or `ww.Inputs`.
        width: The number of units or channels: one integer, or one for each hidden layer.
        draws: The number of networks. Default: 1.
        seed: A non-negative integer that determines the networks. Default: 0.
        dtype: The precision of the networks and the result, float64 or float32. Default: float64.

    Returns:
        The kernels, of shape (draws, n, n).

    Raises:
        WidthwiseError: An argument is invalid, the result does not fit in memory, or a network
            overflows.

    Examples:
        >>> x = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])
        >>> kernels = ww.empirical_kernel(ww.mlp(), x, width=8, draws=4000)
        >>> np.allclose(kernels.mean(axis=0), ww.kernel(ww.mlp(), x), rtol=0.1)
        True
    """
    return _evaluate_networks(net, x, width, draws, None, seed, dtype)


def _evaluate_networks(
    net: Sequential,
    x: ArrayLike | Inputs,
    width: Width,
    draw_count: int,
    output_count: int | None,
    seed: int,
    dtype: DTypeLike,
) -> Float[np.ndarray, "draws n columns"]:
    """Return the outputs of drawn networks, or their kernels if `output_count` is None."""
    net, dtype = validate_network(net), validate_dtype(dtype)
    inputs, widths = validate_inputs(net, x, "x", dtype), validate_widths(width, net.depth)
    draw_count = validation.validate_integer("draws", draw_count)
    seed = validation.validate_integer("seed", seed, 0)
    shape = (draw_count, len(inputs), output_count or len(inputs))
    working_value_count = get_core_count() * estimate_live_values(
        net, inputs, widths, output_count or 1
    )
    require_memory(
        (np.prod(shape, dtype=float) + working_value_count) * dtype.itemsize,
        f"Drawing an array of shape {shape}",
        "Use fewer draws or points, or a smaller width.",
    )
    size_limit = min(
        _MAX_BATCH_FLOPS / estimate_forward_flops(net, inputs, widths),
        _MAX_BATCH_VALUES / np.prod(shape[1:]),
        _MAX_BATCH_SIZE,
    )
    batch_size = 2 ** int(np.log2(max(size_limit, 1)))
    result = np.empty(shape, dtype)

    def fill_batch(start: int) -> int:
        key = np.random.SeedSequence([seed, start]).generate_state(2)
        values = np.asarray(_evaluate_batch(key, net, inputs, widths, output_count, batch_size))
        result[start : start + batch_size] = values[: draw_count - start]
        return start + batch_size

    with track_progress("Drawing networks") as report_progress:
        for finished_count in map_tasks(fill_batch, range(0, draw_count, batch_size), dtype):
            report_progress(finished_count / draw_count)
    if not np.isfinite(result).all():
        raise WidthwiseError(
            f"A drawn network overflows {dtype}, or its ODE blows up. Scale the inputs down, or "
            "lower the variances, the depth or the time."
        )
    return result


@task_jit(3, 4, 5)
def _evaluate_batch(
    key: PRNGKey,
    net: Sequential,
    x: Batch,
    widths: tuple[int, ...],
    output_count: int | None,
    batch_size: int,
) -> Float[Array, "batch n columns"]:
    """Return the outputs or the kernels of `batch_size` networks, drawn one at a time."""

    def evaluate_network(index: Scalar) -> Array:
        prior = declare_parameters(net, x.shape[1:], widths, output_count or 1)
        params = sample_normal_like(fold_in(key, index), prior, x.dtype)
        if output_count:
            return net.forward_inputs(params, as_inputs(x)).x
        psi = compute_features(net, params[:-1], x)
        return psi @ psi.T

    return jax.lax.map(evaluate_network, np.arange(batch_size))
