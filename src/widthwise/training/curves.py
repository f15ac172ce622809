"""The time axis that `gradient_flow` and `descend` share, and their curves along it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.results import Prediction

#: One value for each time. The shape is () for a single time.
type Curve = Float[np.ndarray, "*times"]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TrainingCurves(Prediction):
    """A network's outputs and losses during training, over its random initialisations.

    `gradient_flow` predicts them at infinite width, and `descend` measures them on an ensemble.
    For an array of times, every array has a leading axis of times. For one time it has none.

    Attributes:
        mean: The mean of the output at the test points, of shape (times, n_test, *outputs).
        variance: Its variance, of the same shape. It is NaN for an ensemble of one network.
        mean_error: The standard error of `mean`. It is 0 for `gradient_flow`, and NaN for one
            network, as the other errors are.
        variance_error: The standard error of `variance`.
        method: "gradient flow" or "gradient descent" at infinite width, or else "ensemble".
        noise: 0.
        covariance: The covariance between the test points, of shape (times, n_test, n_test),
            which all outputs share. It is None unless `covariance=True` was passed.
        time: The learning rate times the number of steps. It is None for an Optax optimiser.
        steps: The number of steps, as floats. It is None for continuous time.
        train_loss: The expected mean squared error of one network on the training set. It is None
            for `gradient_flow` at `time=None`, which computes no eigenvectors.
        test_loss: The same on the test set. It is None without `y_test`.
        train_loss_error: The standard error of `train_loss`, or None with it.
        test_loss_error: The standard error of `test_loss`, or None with it.
        max_learning_rate: The learning rate above which gradient descent diverges at infinite
            width. It is None for an ensemble.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> curves = ww.gradient_flow(ww.mlp(), x, y, x[:2], time=[0, 1, 10])
        >>> curves.mean.shape, curves.train_loss.round(2)
        ((3, 2), array([1.87, 0.34, 0.  ]))
    """

    covariance: Float[np.ndarray, "*times n_test n_test"] | None = None
    time: Curve | None
    steps: Curve | None
    train_loss: Curve | None
    test_loss: Curve | None
    train_loss_error: Curve | None
    test_loss_error: Curve | None
    max_learning_rate: float | None = None

    def __repr__(self) -> str:
        lines = [super().__repr__()]
        for name in ("time", "steps", "train_loss", "test_loss", "max_learning_rate"):
            if (values := getattr(self, name)) is not None:
                ends = np.ravel(values)[[0, -1][: np.size(values)]]
                lines.append(f"  {name} {' to '.join(f'{value:.4g}' for value in ends)}")
        return "\n".join(lines)


class TimeAxis(NamedTuple):
    """The times of a curve, as arrays of shape () or (times,) whose entries may be infinite."""

    #: None if there is no learning rate to multiply `steps` by.
    time: np.ndarray | None
    #: None for continuous time.
    steps: np.ndarray | None
    learning_rate: float | None


def validate_time_axis(time: Any, steps: Any, learning_rate: Any) -> TimeAxis:
    """Return the axis from a user's `time` or `steps`, of which exactly one must be None.

    With a `learning_rate`, each time is rounded to a whole number of steps.
    """
    if time is not None and steps is not None:
        raise WidthwiseError("Pass time or steps, not both: time is learning_rate × steps.")
    if steps is None:
        time = _validate_times("time", time)
    elif ((steps := _validate_times("steps", steps)) != np.round(steps)).any():
        raise WidthwiseError(
            "steps must be whole numbers. Round them, or pass time, which is rounded to steps."
        )
    if learning_rate is None:
        return TimeAxis(time, steps, None)
    rate = validation.validate_positive("learning_rate", learning_rate)
    with np.errstate(over="ignore"):
        steps = np.asarray(np.round(time / rate) if steps is None else steps)
        return TimeAxis(np.asarray(rate * steps), steps, rate)


def _validate_times(name: str, value: Any) -> np.ndarray:
    validation.require_concrete(name, value)
    try:
        values = np.asarray(value)
        is_valid = values.dtype.kind in "iuf" and values.ndim <= 1 and values.size > 0
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid or np.isnan(values).any():
        raise WidthwiseError(
            f"{name} must be a number or a non-empty one-dimensional array of numbers, without "
            f"NaN; got {value!r}."
        )
    if values.min() < 0:
        raise WidthwiseError(f"{name} must not be negative; got {values.min()}.")
    return values.astype(np.float64)


def validate_test_targets(
    y_test: ArrayLike | None, shape: tuple[int, ...], dtype: DTypeLike = np.float64
) -> Float[np.ndarray, "n_test outputs"] | None:
    """Return `y_test` as a matrix, or None. `shape` is that of the outputs at the test points."""
    if y_test is None:
        return None
    targets = validation.validate_array("y_test", y_test, dtype)
    if targets.shape != shape:
        raise WidthwiseError(
            f"y_test has shape {targets.shape}, but x_test and y imply {shape}. Pass one row for "
            "each test input, with the outputs of y."
        )
    return targets.reshape(len(targets), -1)
