"""The GP's error, and the size of its 1/N correction, against the number of training points."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import Deadline, DeadlineExceededError, allow_min_work
from widthwise.core.progress import logger, track_progress
from widthwise.core.resources import require_memory
from widthwise.inference.equivalent_kernel import EquivalentKernel, equivalent_kernel
from widthwise.inference.leave_one_out import estimate_effective_parameters
from widthwise.inference.posterior import Posterior, posterior
from widthwise.inference.sphere import Sphere
from widthwise.layers.inputs import Batch, Inputs
from widthwise.layers.network import Sequential, validate_inputs, validate_network

METHODS = ("equivalent-kernel", "draws")
_DEFAULT_SIZE_COUNT = 7
# The largest default training size on a sphere, by method.
_MAX_DEFAULT_SPHERE_SIZES = {"equivalent-kernel": 1_000_000, "draws": 1000}
_SPHERE_TEST_SIZE = 100
_MAX_HOLDOUT_SIZE = 1000

type _Draws = Float[np.ndarray, "sizes draws *shape"]


class TrainingSetAverage(NamedTuple):
    """An average over training sets, with the training sizes on the first axis.

    Attributes:
        value: The average.
        error: Its standard error.
    """

    value: Float[np.ndarray, " sizes *shape"]
    error: Float[np.ndarray, " sizes *shape"]


@dataclass(frozen=True, repr=False, eq=False)
class LearningCurve:
    """The result of `ww.learning_curve`. Every array has one row for each of `sizes`.

    `rmse`, `mean`, `correction` and `coefficient` each have a `value` and its standard `error`.

    Attributes:
        sizes: The numbers of training points.
        method: "equivalent-kernel" or "draws".
        rmse: The root mean square distance of the GP's mean from the test targets.
        mean: The GP's mean at each test point, of shape (sizes, n_test, *outputs).
        correction: The root mean square of `coefficient` over training sets and test points,
            without the bias from Monte Carlo error. None with `correction=False`.
        coefficient: The coefficient of 1/N in the mean, with the shape of `mean`. None with
            `correction=False`.
        parameters: The GP's effective number of parameters.
        holds: False where the equivalent kernel has under ten points for each parameter.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> curve = ww.learning_curve(ww.mlp(), x, y, noise=0.1, sizes=[3, 30], correction=False)
        >>> curve.parameters.round(1)
        array([1.8, 2. ])
    """

    sizes: Int[np.ndarray, " sizes"]
    method: str
    rmse: TrainingSetAverage
    mean: TrainingSetAverage
    correction: TrainingSetAverage | None
    coefficient: TrainingSetAverage | None
    parameters: Float[np.ndarray, " sizes"]
    holds: Bool[np.ndarray, " sizes"]

    def scaled(self, factor: float) -> "LearningCurve":
        """Return the same curve in other units of the outputs.

        Args:
            factor: The positive number that multiplies the outputs.

        Returns:
            A curve whose `rmse`, `mean`, `correction` and `coefficient` are multiplied by `factor`.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> curve = ww.learning_curve(ww.mlp(), x, y, noise=0.1, sizes=[3], correction=False)
            >>> (curve.scaled(10).rmse.value / curve.rmse.value).round(6)
            array([10.])
        """
        changes: dict[str, Any] = {
            name: TrainingSetAverage(factor * field.value, factor * field.error)
            for name, field in vars(self).items()
            if isinstance(field, TrainingSetAverage)
        }
        return replace(self, **changes)

    def __repr__(self) -> str:
        columns = {"GP's RMSE": self.rmse}
        if self.correction is not None:
            columns["N × correction"] = self.correction
        header = f"{'n':>11}{'parameters':>12}" + "".join(f"{name:>22}" for name in columns)
        lines = [f"Learning curve by {self.method}", header]
        for row, n in enumerate(self.sizes):
            cells = "".join(f"{_format_cell(column, row):>22}" for column in columns.values())
            warning = "" if self.holds[row] else "  too few points for this method"
            lines.append(f"{n:>11,}{self.parameters[row]:>12,.1f}{cells}{warning}")
        return "\n".join(lines)


def _format_cell(column: TrainingSetAverage, row: int) -> str:
    value, error = column.value[row], column.error[row]
    if math.isnan(value):
        return "timed out"
    return f"{value:.4g} ± {error:.2g}" if error > 1e-6 * value else f"{value:.4g}"


class _DataSource:
    """The sample or sphere that training sets are drawn from, and the test data."""

    def __init__(
        self, net: Sequential, x: Any, y: Any, x_test: Any, y_test: Any, seed: int
    ) -> None:
        validation.require_same_columns("x_test", x_test, validation.get_column_names(x))
        self._rng = np.random.default_rng(seed)
        if isinstance(x, Sphere):
            if not callable(y):
                raise WidthwiseError("With a Sphere as x, y must be a function of the inputs.")
            x_test = x.sample(_SPHERE_TEST_SIZE, seed=seed) if x_test is None else x_test
            y_test = y(validation.validate_array("x_test", x_test)) if y_test is None else y_test
        else:
            x = validate_inputs(net, x)
            y = validation.validate_targets(y, len(x))
            if x_test is None and y_test is None and len(x) > 2:
                holdout_size = min(max(len(x) // 5, 1), _MAX_HOLDOUT_SIZE)
                test, train = np.split(self._rng.permutation(len(x)), [holdout_size])
                x, y, x_test, y_test = x[train], y[train], x[test], y[test]
            if x_test is None or y_test is None:
                raise WidthwiseError("Pass both x_test and y_test, or neither and 3 or more rows.")
        self.x, self.y = x, y
        self.x_test = validate_inputs(net, x_test, "x_test")
        self.y_test = validation.validate_array("y_test", y_test)
        self.max_size = math.inf if isinstance(x, Sphere) else len(x)

    def draw_training_set(self, size: int) -> tuple[Batch, np.ndarray]:
        """Return random inputs and their targets. A sample is drawn from without replacement."""
        if isinstance(self.x, Sphere):
            x = self.x.sample(size, seed=int(self._rng.integers(2**62)))
            return x, self.y(x)
        rows = self._rng.choice(len(self.x), size, replace=False)
        return self.x[rows], self.y[rows]


def learning_curve(
    net: Sequential,
    x: ArrayLike | Inputs | Sphere,
    y: ArrayLike | Callable[[np.ndarray], np.ndarray],
    x_test: ArrayLike | Inputs | None = None,
    y_test: ArrayLike | None = None,
    *,
    noise: float,
    sizes: ArrayLike | None = None,
    method: str = "equivalent-kernel",
    draws: int = 8,
    correction: bool = True,
    rtol: float = 0.1,
    seed: int = 0,
    max_seconds: float | None = None,
) -> LearningCurve:
    """Compute the GP's test error and its 1/N correction for several numbers of training points.

    Args:
        net: The network.
        x: A sample of inputs, of shape (m, *features), or a `Sphere`.
        y: The sample's targets, of shape (m, *outputs). With a `Sphere`, a function from inputs to
            targets, which for the equivalent kernel must be a `QuadraticTarget`.
        x_test: The test inputs, of shape (n_test, *features). Default: a fifth of the sample, at
            most 1,000 rows, is held out; or 100 points are drawn from the sphere.
        y_test: The test targets, of shape (n_test, *outputs). Default: those of the held-out rows,
            or `y(x_test)` on a sphere.
        noise: The noise variance σ², in the targets' units squared.
        sizes: The numbers of training points. Default: up to seven in geometric progression, ending
            at the sample's size, or on a sphere at 1,000,000 (1,000 for "draws").
        method: "equivalent-kernel" holds at large sizes. "draws" holds at any size, and averages
            the ordinary posterior over random training sets. Default: "equivalent-kernel".
        draws: The number of training sets of each size for "draws", at least 2. Default: 8.
        correction: Whether to compute the 1/N correction. Default: True.
        rtol: The relative tolerance of corrections that need Monte Carlo. Default: 0.1.
        seed: The random seed, of the data and of the corrections. Default: 0.
        max_seconds: The time limit of all Monte Carlo corrections together, in seconds. One
            that does not fit in it is NaN, with a logged warning. Default: none, and each has a
            fixed operation budget.

    Returns:
        The error, the correction and the effective number of parameters at each size.

    Raises:
        WidthwiseError: If the data or an option is invalid, or a size for "draws" exceeds the
            sample's.

    Examples:
        >>> sphere, target = ww.Sphere(3), ww.QuadraticTarget(np.diag([1.0, 0.0, -1.0]))
        >>> ww.learning_curve(ww.mlp(), sphere, target, noise=0.1, sizes=[1000], correction=False)
        Learning curve by equivalent-kernel
                  n  parameters             GP's RMSE
              1,000        51.1              0.003611
    """
    net, remaining_seconds = validate_network(net), Deadline(max_seconds).max_seconds
    seed = validation.validate_integer("seed", seed, 0)
    rtol = validation.validate_positive("rtol", rtol)
    method = validation.validate_choice("method", method, METHODS)
    noise = validation.validate_non_negative("noise", noise)
    source = _DataSource(net, x, y, x_test, y_test, seed)
    sizes = _validate_sizes(sizes, source.max_size, method)
    draws = validation.validate_integer("draws", draws, 2) if method == "draws" else 1
    x_test, y_test, fit_count = source.x_test, source.y_test, draws * len(sizes)
    require_memory(
        fit_count * 64 * (y_test.size + 16),
        f"Keeping the predictions of {fit_count:,} training sets",
        "Use fewer draws or sizes.",
    )

    means, parameters, holds, coefficients = [], [], [], []
    # A batch of a correction costs about n², and an equivalent kernel always has the whole sample.
    costs = np.repeat(np.array(sizes, float) ** 2 if method == "draws" else [1] * len(sizes), draws)
    shares = costs / np.cumsum(costs[::-1])[::-1]
    # Half of each share is equal, so that small sizes get more than their fixed overhead.
    shares = (shares + 1 / np.arange(fit_count, 0, -1)) / 2
    with track_progress("Learning curve") as report:
        for index, fit in enumerate(_generate_fits(net, source, noise, sizes, method, draws)):
            means.append(fit.mean(x_test))
            if means[-1].shape != y_test.shape:
                raise WidthwiseError(
                    f"y_test has shape {y_test.shape}, but the predictions at x_test have shape "
                    f"{means[-1].shape}. Pass one target like y's for each test point."
                )
            parameters.append(_count_parameters(fit))
            holds.append(isinstance(fit, Posterior) or fit.holds)
            if correction:
                stopwatch = Deadline().exclude_compilation()
                correct = partial(fit.correction, x_test, rtol=rtol, seed=seed + index)
                result = _run_within_limit(correct, shares[index], remaining_seconds)
                remaining_seconds -= stopwatch.elapsed_seconds
                missing = np.full_like(means[-1], np.nan)
                coefficients.append((result.mean, result.mean_error) if result else (missing,) * 2)
            report((index + 1) / fit_count)

    def stack(values: Sequence[Any]) -> np.ndarray:
        return np.reshape(values, (len(sizes), draws, *np.shape(values)[1:]))

    if missing_count := sum(np.isnan(values).any() for values, _ in coefficients):
        logger.warning(
            "%d of %d corrections do not fit in max_seconds=%g, and are NaN. Increase max_seconds.",
            *(missing_count, fit_count, max_seconds),
        )
    mean = stack(means)
    coefficient = [stack(part) for part in zip(*coefficients, strict=True)]
    return LearningCurve(
        sizes=np.array(sizes),
        method=method,
        rmse=_compute_unbiased_rms(mean - y_test, np.zeros_like(mean)),
        mean=_average_draws(mean, np.zeros_like(mean)),
        correction=_compute_unbiased_rms(*coefficient) if correction else None,
        coefficient=_average_draws(*coefficient) if correction else None,
        parameters=stack(parameters).mean(axis=1),
        holds=stack(holds)[:, 0],
    )


def _run_within_limit(correct: Callable[..., Any], share: float, seconds: float) -> Any:
    """Return a correction from `share` of the remaining `seconds`, or None if none fits in them."""
    if math.isinf(seconds):
        return correct()
    if seconds > 0:
        with suppress(DeadlineExceededError), allow_min_work(seconds):
            return correct(max_seconds=share * seconds)
    return None


def get_default_sizes(max_size: float) -> list[int]:
    """Return distinct training sizes in geometric progression up to `max_size`."""
    sizes = np.geomspace(np.clip(max_size / 2, 1, 10), max_size, _DEFAULT_SIZE_COUNT)
    return np.unique(sizes.round().astype(int)).tolist()


def _validate_sizes(sizes: ArrayLike | None, max_size: float, method: str) -> list[int]:
    """Return the training sizes. `max_size` is the sample's size, or infinite on a sphere."""
    if sizes is None:
        is_sphere = math.isinf(max_size)
        return get_default_sizes(_MAX_DEFAULT_SPHERE_SIZES[method] if is_sphere else max_size)
    sizes = [validation.validate_integer("Each of sizes", n) for n in np.ravel(sizes).tolist()]
    if not sizes:
        raise WidthwiseError("sizes is empty. Pass numbers of training points, such as [10, 100].")
    if method == "draws" and max(sizes) > max_size:
        raise WidthwiseError(
            f"Training sets of {max(sizes):,} points cannot be drawn from {max_size:,}. Use "
            "smaller sizes, or the equivalent kernel."
        )
    return sizes


def _generate_fits(
    net: Sequential, source: _DataSource, noise: float, sizes: list[int], method: str, draws: int
) -> Iterator[Posterior | EquivalentKernel]:
    """Yield `draws` posteriors, or one equivalent kernel, for each size."""
    if method == "draws":
        for size in np.repeat(sizes, draws).tolist():
            yield posterior(net, *source.draw_training_set(size), noise=noise)
    else:
        first = equivalent_kernel(net, source.x, source.y, n=sizes[0], noise=noise)
        yield first
        yield from map(first.at, sizes[1:])


def _count_parameters(fit: Posterior | EquivalentKernel) -> float:
    return estimate_effective_parameters(fit) if isinstance(fit, Posterior) else fit.parameters


def _average_draws(values: _Draws, errors: _Draws) -> TrainingSetAverage:
    """Average over the draws. The variance between several draws already includes `errors`."""
    count = values.shape[1]
    error = errors[:, 0] if count == 1 else values.std(axis=1, ddof=1) / np.sqrt(count)
    return TrainingSetAverage(values.mean(axis=1), error)


def _compute_unbiased_rms(values: _Draws, errors: _Draws) -> TrainingSetAverage:
    """Return the root mean square over draws and test points, without the bias from `errors`."""
    test_axes = tuple(range(2, values.ndim))
    bias = np.mean(errors**2, axis=test_axes)
    squares = np.maximum(np.mean(values**2, axis=test_axes) - bias, 0)
    # The errors at different test points may be fully correlated, so they do not average out.
    square, error = _average_draws(squares, 2 * np.sqrt(squares * bias) + bias)
    return TrainingSetAverage(np.sqrt(square), np.sqrt(square + error) - np.sqrt(square))
