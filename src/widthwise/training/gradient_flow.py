"""Gradient flow of an infinitely wide network, in closed form from its neural tangent kernel."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core import devices, validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import split_range
from widthwise.core.precision import use_precision, validate_dtype
from widthwise.core.resources import require_memory
from widthwise.kernels.matrix import BaseKernel, FunctionKernel, Kernel
from widthwise.layers.base import Layer
from widthwise.layers.inputs import Inputs
from widthwise.layers.network import Sequential, validate_input_pair, validate_network
from widthwise.training.curves import TrainingCurves, validate_test_targets, validate_time_axis
from widthwise.training.linear_dynamics import LinearDynamics

_TEST_BATCH_SIZE = 1024
# The copies of an array of shape (times, points, outputs) that are in memory together.
_CURVE_COPIES = 6


def gradient_flow(
    net: Sequential | Callable[..., ArrayLike],
    x: ArrayLike | Inputs,
    y: ArrayLike,
    x_test: ArrayLike | Inputs,
    *,
    y_test: ArrayLike | None = None,
    time: ArrayLike | None = None,
    steps: ArrayLike | None = None,
    learning_rate: float | None = None,
    covariance: bool = False,
    ridge: float = 0.0,
    dtype: DTypeLike = np.float64,
) -> TrainingCurves:
    """Predict an infinitely wide network's output during gradient descent from the prior.

    The loss is half the mean squared error over points and outputs, without noise or weight decay.
    The output is then Gaussian over initialisations (Lee et al., 2019, "Wide neural networks of any
    depth evolve as linear models under gradient descent"). All times share one decomposition.

    Args:
        net: The network, which must end with a `Dense` readout. Or a function `k(x1, x2, kind=)`
            that returns the kernel of shape (n1, n2), for the kinds "nngp" and "ntk".
        x: The training inputs, of shape (n, features) or (n, *positions, channels), or `Inputs`.
        y: The training targets, of shape (n,) or (n, outputs).
        x_test: The test inputs, of shape (n_test, ...) with the other axes of `x`.
        y_test: The test targets, for `test_loss`. Default: None.
        time: The learning rate times the number of steps, on the standard normal parameters. An
            array of shape (times,) adds a leading axis to the results. It may be infinite.
            Default: None, which trains to convergence and omits `train_loss`.
        steps: The number of steps, or an array of them, in place of `time`. It needs a
            `learning_rate`. Default: None.
        learning_rate: The step size of full-batch gradient descent. Each `time` is rounded to a
            whole number of steps. Default: None, for continuous time.
        covariance: Whether to compute the covariance between test points too. Default: False.
        ridge: A non-negative constant that is added to the training NTK's diagonal. It penalises
            the parameters' distance from their initial values. Default: 0.
        dtype: The precision of the moments, float64 or float32. The computation is always in
            float64, since the NTK is too ill-conditioned for float32. Default: float64.

    Returns:
        The mean and the variance over initialisations at `x_test`, the expected losses and the
        largest stable learning rate. All standard errors are 0.

    Raises:
        WidthwiseError: An argument is invalid, five n × n matrices or the results do not fit in
            memory, or an unstable `learning_rate` makes the results overflow.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> np.allclose(ww.gradient_flow(ww.mlp(), x, y, x[:2]).mean, y[:2])
        True
        >>> ww.gradient_flow(ww.mlp(), x, y, x[:2], time=[1.0, 2.0]).mean.round(2)
        array([[ 0.45, -0.07],
               [ 0.72, -0.09]])
    """
    dtype, ridge = validate_dtype(dtype), validation.validate_non_negative("ridge", ridge)
    needs_loss = time is not None or steps is not None
    axis = validate_time_axis(time if needs_loss else math.inf, steps, learning_rate)
    if axis.time is None:
        raise WidthwiseError("steps needs a learning_rate. For continuous time, pass time instead.")
    ntk, nngp, inputs, tests = _create_kernels(net, x, x_test)
    targets, n = validation.validate_targets(y, len(inputs)), len(inputs)
    shape = (len(tests), *targets.shape[1:])
    test_targets, targets = validate_test_targets(y_test, shape), targets.reshape(n, -1)
    size, curve_size = 5 * n * n * 8, 8 * axis.time.size * (targets.size + math.prod(shape))
    require_memory(
        size + _CURVE_COPIES * curve_size,
        f"Gradient flow on {n:,} points at {axis.time.size:,} time(s)",
        "Use fewer points or times.",
    )
    # The factorisation is not sharded, so each accelerator holds all of it.
    is_resident = devices.has_capacity(size * devices.count_shards())

    def compute_kernel(kernel: BaseKernel, rows: Any = inputs) -> devices.Resident:
        return kernel.compute_matrix(rows, inputs, is_resident=is_resident)

    def predict_batch(indices: slice) -> tuple[np.ndarray, np.ndarray]:
        # A new object: with Dropout, a test point is another example than any training point.
        rows = tests[indices]
        prior = nngp(rows, rows) if covariance else nngp.compute_diagonal(rows)
        return flow.predict_moments(compute_kernel(ntk, rows), compute_kernel(nngp, rows), prior)

    with use_precision(), np.errstate(over="ignore", invalid="ignore"):
        flow = LinearDynamics(
            compute_kernel(ntk), partial(compute_kernel, nngp), targets, axis, ridge, needs_loss
        )
        batches = split_range(len(tests), len(tests) if covariance else _TEST_BATCH_SIZE)
        parts = zip(*map(predict_batch, batches), strict=True)
        mean, spread = (part[0] if len(part) == 1 else np.hstack(part) for part in parts)
        variance = spread.diagonal(axis1=1, axis2=2) if covariance else spread
        variance = np.repeat(variance[..., None], targets.shape[1], axis=2)
        losses = {"train_loss": flow.train_loss, "test_loss": None}
        if test_targets is not None:
            losses["test_loss"] = np.mean((mean - test_targets) ** 2 + variance, axis=(1, 2))
        mean, variance = (
            a.astype(dtype).reshape(axis.time.shape + shape) for a in (mean, variance)
        )
    if not all(a is None or np.isfinite(a).all() for a in (mean, variance, *losses.values())):
        raise WidthwiseError(
            f"The outputs or the losses overflow {dtype}. Scale y down, and keep any learning_rate "
            f"below the largest stable one, {flow.max_learning_rate:.6g}."
        )
    fields: dict[str, Any] = {}
    for name, loss in losses.items():
        fields[name] = None if loss is None else loss.reshape(axis.time.shape)
        fields[f"{name}_error"] = None if loss is None else np.zeros_like(axis.time)
    if covariance:
        matrices = spread.reshape(axis.time.shape + spread.shape[1:])
        fields["covariance"] = matrices.astype(dtype, copy=False)
    return TrainingCurves(
        mean,
        variance,
        np.zeros_like(mean),
        np.zeros_like(mean),
        method="gradient flow" if learning_rate is None else "gradient descent",
        noise=0.0,
        time=axis.time,
        steps=axis.steps,
        max_learning_rate=flow.max_learning_rate,
        **fields,
    )


def _create_kernels(net: Any, x: Any, x_test: Any) -> tuple[BaseKernel, BaseKernel, Any, Any]:
    """Return the NTK and the NNGP kernel of a network or a function, and the validated inputs."""
    if isinstance(net, Layer | type) or not callable(net):
        net = validate_network(net)
        inputs, tests = validate_input_pair(net, x, x_test, "x_test", is_resident=True)
        return Kernel(net, inputs, "ntk"), Kernel(net, inputs), inputs, tests
    validation.require_same_columns("x_test", x_test, validation.get_column_names(x))
    arrays = validation.validate_array("x", x), validation.validate_array("x_test", x_test)
    inputs, tests = (array[:, None] if array.ndim == 1 else array for array in arrays)
    validation.require_same_features("x_test", tests, inputs)
    ntk, nngp = (FunctionKernel(partial(net, kind=kind), inputs.dtype) for kind in ("ntk", "nngp"))
    return ntk, nngp, inputs, tests
