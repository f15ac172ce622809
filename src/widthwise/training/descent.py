"""Training finite networks with an optimiser, without noise or weight decay."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import Deadline
from widthwise.core.precision import use_precision, validate_dtype
from widthwise.core.progress import track_progress
from widthwise.core.resources import get_core_count, require_memory
from widthwise.core.results import Width, validate_widths
from widthwise.layers.inputs import Batch, Inputs, as_inputs
from widthwise.layers.network import Sequential, validate_input_pair, validate_network
from widthwise.layers.static_analysis import estimate_live_values
from widthwise.training.curves import (
    TimeAxis,
    TrainingCurves,
    validate_test_targets,
    validate_time_axis,
)
from widthwise.training.trainer import (
    TEST_BATCH_SIZE,
    OptimizerFactory,
    Trainer,
    TrainingProblem,
    TrainingSnapshot,
)

_DEFAULT_STEPS = 1000
_DEFAULT_RECORD_COUNT = 32
# The copies of the recorded outputs that their statistics need.
_RECORD_COPIES = 4
# A lower bound on the memory of one network's Python objects, in bytes.
_NETWORK_OVERHEAD_BYTES = 4096


@dataclass(frozen=True, repr=False, eq=False)
class Descent:
    """One trained network or an ensemble, as `descend` returns it.

    With an `ensemble_size`, `outputs`, `losses` and each array of `params` have a leading axis of
    networks.

    Attributes:
        outputs: The final outputs at the test points, with `y`'s shape after the first axis.
        params: The trained parameters, for `net.apply`.
        losses: The mean squared error on each step's batch, before that step. Shape (steps,).
        curves: The mean outputs and losses at the recorded steps, with their standard errors. It
            is None for one network without `y_test`, unless `time` or `steps` is an array.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> descent = ww.descend(ww.mlp(), x, y, x[:2], width=8, steps=100)
        >>> descent.outputs.shape, descent.losses.shape
        ((2,), (100,))
    """

    outputs: Float[np.ndarray, "..."]
    params: PyTree
    losses: Float[np.ndarray, "*networks steps"]
    curves: TrainingCurves | None = None

    def __repr__(self) -> str:
        losses = np.atleast_2d(self.losses)
        first, last = losses.mean(axis=0)[[0, -1]]
        networks = f" for {len(losses):,} networks" * (self.losses.ndim > 1)
        return f"Descent of {losses.shape[1]:,} steps{networks}, loss {first:.4g} to {last:.4g}"


def descend(
    net: Sequential,
    x: ArrayLike | Inputs,
    y: ArrayLike,
    x_test: ArrayLike | Inputs,
    *,
    width: Width,
    y_test: ArrayLike | None = None,
    time: ArrayLike | None = None,
    steps: ArrayLike | None = None,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    ensemble_size: int | None = None,
    max_seconds: float | None = None,
    seed: int = 0,
    dtype: DTypeLike = np.float64,
) -> Descent:
    """Train finite networks from draws of the prior, minimising half the mean squared error.

    The optimiser acts on the standard normal parameters, so a wide network follows `gradient_flow`
    with the same `time`, `steps` and `learning_rate`. With `Dropout`, each network keeps one mask
    for each training and test point, as `gradient_flow` assumes, unless `optimizer` decays the
    parameters that seed the masks.

    Args:
        net: The network. It must end with a `Dense` readout.
        x: The training inputs, of shape (n, features) or (n, *positions, channels), or `Inputs`.
        y: The training targets, of shape (n,) or (n, outputs).
        x_test: The test inputs, of shape (n_test, ...) with the other axes of `x`.
        width: The number of units or channels: one integer, or one for each hidden layer.
        y_test: The test targets, for `curves.test_loss`. Default: None.
        time: `learning_rate` × `steps`, in place of `steps`. It is rounded to whole steps.
            Default: None.
        steps: The number of updates, or an array of the step counts at which to record `curves`.
            For one number, they are recorded at 0 and at up to 32 geometrically spaced steps.
            Default: 1000.
        learning_rate: The step size of plain gradient descent, in place of `optimizer`.
            Default: None.
        optimizer: Any Optax optimiser. Default: Adam, with a learning rate that decays from 0.1 on
            a cosine schedule.
        batch_size: The number of points for each update, drawn with replacement. Default: None,
            for the whole training set.
        ensemble_size: The number of independent networks, which are trained in parallel. Default:
            None, for one network without a leading axis.
        max_seconds: Stop training after about this wall time, in seconds, not counting
            compilation. The outputs at `x_test` are computed afterwards, and `curves` ends at the
            last completed step. Default: None.
        seed: A non-negative integer for the initial parameters and the batches. Default: 0.
        dtype: The precision of the training and the results, float64 or float32. Default: float64.

    Returns:
        The test outputs, the trained parameters, each step's loss and the training curves.

    Raises:
        WidthwiseError: An argument is invalid, the networks do not fit in memory, or training
            diverges.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> descent = ww.descend(ww.mlp(), x, y, x[:2], width=8, steps=100)
        >>> bool(descent.losses[-1] < 0.1 * descent.losses[0])
        True
        >>> options = {"time": [0, 1, 10], "learning_rate": 0.5, "ensemble_size": 4}
        >>> ww.descend(ww.mlp(), x, y, x[:2], width=8, **options).curves.mean.shape
        (3, 2)
    """
    axis, step_count = _validate_schedule(time, steps, learning_rate)
    create_optimizer, setting = _select_optimizer(optimizer, axis.learning_rate, step_count)
    deadline = Deadline(max_seconds).exclude_compilation()
    seed, dtype = validation.validate_integer("seed", seed, 0), validate_dtype(dtype)
    network_count = 1 if ensemble_size is None else ensemble_size
    network_count = validation.validate_integer("ensemble_size", network_count)
    net = validate_network(net)
    inputs, tests = validate_input_pair(net, x, x_test, "x_test", dtype, is_resident=True)
    targets = validation.validate_targets(y, len(inputs), dtype)
    shape, targets = (len(tests), *targets.shape[1:]), targets.reshape(len(inputs), -1)
    test_targets = validate_test_targets(y_test, shape, dtype)
    if batch_size is not None:
        batch_size = validation.validate_integer("batch_size", batch_size, 1, len(inputs))
    given_steps = np.asarray(axis.steps)
    recorded_steps = given_steps if given_steps.ndim else np.empty(0)
    if not recorded_steps.size and (ensemble_size or y_test is not None):
        grid = np.geomspace(1, float(step_count), _DEFAULT_RECORD_COUNT).round()
        recorded_steps = np.unique([0, *grid])
    widths = validate_widths(width, net.depth)
    record_size = (recorded_steps.size + 1) * math.prod(shape)
    _require_ensemble_memory(net, inputs, tests, widths, targets, network_count, record_size)

    with use_precision(dtype), track_progress("Descent") as report_progress:
        arrays = jax.device_put((inputs, targets, tests))
        problem = TrainingProblem(net, *arrays, optimizer_setting=setting)  # type: ignore[misc]
        trainer = Trainer(problem, create_optimizer, widths, batch_size, network_count, seed)
        trainer.train(step_count, recorded_steps, deadline, report_progress)
    curves, last_step = None, trainer.step_count
    if recorded_steps.size:
        if last_step < step_count:
            recorded_steps = np.append(recorded_steps[recorded_steps < last_step], last_step)
        snapshots = [trainer.snapshots[int(step)] for step in recorded_steps]
        axis = validate_time_axis(None, recorded_steps, learning_rate)
        curves = _summarize_snapshots(snapshots, axis, test_targets, shape)
    outputs = trainer.snapshots[last_step].outputs.reshape(-1, *shape)
    results = [(state.params, np.frombuffer(state.losses, dtype)) for state in trainer.networks]
    if ensemble_size is None:
        params, losses = jax.device_get(results[0])
        return Descent(outputs[0], params, losses, curves)
    params, losses = jax.tree.map(lambda *leaves: np.stack(jax.device_get(leaves)), *results)
    return Descent(outputs, params, losses, curves)


def _validate_schedule(time: Any, steps: Any, learning_rate: Any) -> tuple[TimeAxis, int]:
    """Return the axis of a user's arguments, and the number of steps to train for."""
    if time is None and not isinstance(steps, list | tuple) and np.ndim(steps) == 0:
        steps = float(
            validation.validate_integer("steps", _DEFAULT_STEPS if steps is None else steps)
        )
    axis = validate_time_axis(time, steps, learning_rate)
    if axis.steps is None:
        raise WidthwiseError("time needs a learning_rate. With an optimizer, pass steps instead.")
    if not 1 <= (step_count := axis.steps.max()) < math.inf:
        raise WidthwiseError(
            f"Training needs a finite number of steps, at least 1; got {step_count:g}. That number "
            "is the largest of steps, or of time / learning_rate."
        )
    return axis, int(step_count)


def _select_optimizer(
    optimizer: Any, learning_rate: float | None, step_count: int
) -> tuple[OptimizerFactory, float]:
    """Return the function that creates the optimiser, and its argument."""
    if optimizer is None:
        if learning_rate is None:
            return _create_default_optimizer, float(step_count)
        return optax.sgd, learning_rate
    if learning_rate is not None:
        raise WidthwiseError(
            "Pass optimizer or learning_rate, not both: learning_rate selects plain gradient "
            "descent, and an Optax optimizer has its own rate."
        )
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise WidthwiseError(
            f"optimizer must be an Optax optimizer, such as optax.adam(0.01); got {optimizer!r}."
        )
    return lambda _: optimizer, 0.0


def _create_default_optimizer(step_count: Any) -> optax.GradientTransformation:
    return optax.adam(lambda step: 0.1 * (1 + jnp.cos(jnp.pi * step / step_count)) / 2)


def _require_ensemble_memory(
    net: Sequential,
    inputs: Batch,
    tests: Batch,
    widths: tuple[int, ...],
    targets: Float[np.ndarray, "n outputs"],
    network_count: int,
    record_size: int,
) -> None:
    """Raise unless the networks, their activations and `record_size` outputs of each fit."""
    test_rows = tests if net.traits.reads_same_example else tests[:TEST_BATCH_SIZE]
    per_network, *per_thread = (
        estimate_live_values(net, as_inputs(rows).x, widths, targets.shape[1])
        for rows in (inputs[:0], inputs, test_rows)
    )
    per_network += _RECORD_COPIES * record_size + _NETWORK_OVERHEAD_BYTES / targets.itemsize
    value_count = (
        min(network_count, get_core_count()) * sum(per_thread) + network_count * per_network
    )
    require_memory(
        value_count * targets.itemsize,
        f"Training {network_count:,} network(s) of widths {widths} on {len(inputs):,} points",
        "Use a smaller width or ensemble_size, or fewer points or recorded steps.",
    )


def _summarize_snapshots(
    snapshots: Sequence[TrainingSnapshot],
    axis: TimeAxis,
    test_targets: Float[np.ndarray, "n_test outputs"] | None,
    shape: tuple[int, ...],
) -> TrainingCurves:
    """Return the means over networks, with their standard errors. `shape` is one output's."""
    outputs, train_losses = (np.stack(part, axis=1) for part in zip(*snapshots, strict=True))
    count = len(outputs)
    # Bessel's correction. One network gives no estimate of the spread.
    correction = count / (count - 1) if count > 1 else math.nan

    def estimate_mean(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values.mean(axis=0), values.std(axis=0) * math.sqrt(correction / count)

    # An unstable learning rate may leave outputs whose fourth power overflows.
    with np.errstate(over="ignore", invalid="ignore"):
        train_loss, train_loss_error = estimate_mean(train_losses)
        test_loss = test_loss_error = None
        if test_targets is not None:
            test_losses = np.mean((outputs - test_targets) ** 2, axis=(2, 3), dtype=np.float64)
            test_loss, test_loss_error = estimate_mean(test_losses)
        outputs = outputs.reshape(count, len(snapshots), *shape)
        mean, mean_error = estimate_mean(outputs)
        variance = count * mean_error**2
    return TrainingCurves(
        mean,
        variance,
        mean_error,
        # For Gaussian outputs. The fourth moment of a small ensemble is too noisy to use.
        variance * math.sqrt(2 * correction / count),
        method="ensemble",
        noise=0.0,
        time=axis.time,
        steps=axis.steps,
        train_loss=train_loss,
        test_loss=test_loss,
        train_loss_error=train_loss_error,
        test_loss_error=test_loss_error,
    )
