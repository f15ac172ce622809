"""The distance of the GP and of the first-order prediction from the finite network."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import allow_min_work
from widthwise.core.progress import track_phase
from widthwise.core.results import Measured, Prediction, compute_rms
from widthwise.corrections.expansion import Correction, estimate_correction_seconds
from widthwise.corrections.route import AnyPoints
from widthwise.inference.distances import (
    compute_inverse_deviations,
    compute_square_root,
    estimate_squared_distance,
    format_distance,
)
from widthwise.inference.posterior import posterior
from widthwise.inference.required_width import guess_coefficient
from widthwise.layers.inputs import Inputs
from widthwise.layers.network import Sequential
from widthwise.mcmc.api import (
    TRAINING_RTOL,
    estimate_sampling_seconds,
    reraise_interrupt,
    sample,
    train,
)
from widthwise.mcmc.results import Run

#: The default time limit of each width's run, by method.
DEFAULT_MAX_SECONDS = {"sampler": 25.0, "langevin": 230.0}
# The standard error that a run must reach, as a fraction of the correction that it tests.
_ERROR_PER_CORRECTION = 0.15
_CORRECTION_RTOL, _CORRECTION_SECONDS = 0.03, 30.0
_UNKNOWN = Measured(math.nan, math.nan)
_COLUMN_WIDTHS = (8, 19, 19, 10, 19, 19)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The result of `ww.compare`. Each tuple has one entry for each width.

    Attributes:
        widths: The widths.
        runs: The runs of the finite network.
        correction: The coefficients of 1/N. Its `limit` is the GP's prediction.
        gp: The mean squared distance of the GP's mean from the finite network's. It is NaN where
            the run did not converge, since that run's mean is not the posterior's.
        corrected: The same distance for the first-order mean.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> comparison = ww.compare(ww.mlp(), x, y, x[:2], widths=[8], noise=0.1)
        >>> comparison.gp[0].value > comparison.corrected[0].value
        True
    """

    widths: tuple[int, ...]
    runs: tuple[Run, ...]
    correction: Correction
    gp: tuple[Measured, ...]
    corrected: tuple[Measured, ...]

    @property
    def gains(self) -> tuple[float, ...]:
        """The ratios of `gp` to `corrected`: lower bounds where `corrected` is not `resolved`."""
        return tuple(
            max(gp.value, 0) / max(first.value if first.resolved else first.upper_bound, 1e-300)
            for gp, first in zip(self.gp, self.corrected, strict=True)
        )

    @property
    def gp_deviations(self) -> tuple[Measured, ...]:
        """The root mean square distances of the GP's mean, in its posterior standard deviations."""
        limit = self.correction.limit
        return tuple(
            estimate_standardized_distance(r, limit, limit) if r.converged else _UNKNOWN
            for r in self.runs
        )

    @property
    def corrected_deviations(self) -> tuple[Measured, ...]:
        """The distances of the first-order mean, in the unit of `gp_deviations`."""
        at, limit = self.correction.at, self.correction.limit
        return tuple(
            estimate_standardized_distance(run, at(width), limit) if run.converged else _UNKNOWN
            for width, run in zip(self.widths, self.runs, strict=True)
        )

    @property
    def gp_slope(self) -> Measured | None:
        """The `fitted_slope` of `gp`, which theory predicts to be −2."""
        return fitted_slope(self.widths, self.gp)

    @property
    def corrected_slope(self) -> Measured | None:
        """The `fitted_slope` of `corrected`, which theory predicts to be −4."""
        return fitted_slope(self.widths, self.corrected)

    def __repr__(self) -> str:
        rows = (format_comparison_row(self, index) for index in range(len(self.widths)))
        return "\n".join([format_comparison_header(), *rows])


def estimate_standardized_distance(run: Run, prediction: Prediction, limit: Prediction) -> Measured:
    """Return the root mean square distance of `prediction` from `run`, in deviations of `limit`."""
    factors = compute_inverse_deviations(limit)
    return compute_square_root(estimate_squared_distance(run, prediction, factors))


def _align_cells(*cells: object) -> str:
    return "".join(f"{cell!s:>{size}}" for cell, size in zip(cells, _COLUMN_WIDTHS, strict=False))


def format_comparison_header() -> str:
    """Return the lines above the rows of a comparison's table."""
    groups = f"{'mean squared distance':>{sum(_COLUMN_WIDTHS[:3])}}"
    groups += f"{'in posterior deviations':>{sum(_COLUMN_WIDTHS[3:])}}"
    columns = _align_cells("width", "GP", "first order", "gain", "GP", "first order")
    return f"Distance from the finite network\n{groups}\n{columns}"


def format_comparison_cells(comparison: Comparison, index: int) -> list[str]:
    """Return both squared distances, the gain, and both distances in deviations, of one row."""
    corrected = comparison.corrected[index]
    gain = f"{'' if corrected.resolved else '≥ '}{comparison.gains[index]:.3g}"
    run, limit = comparison.runs[index], comparison.correction.limit
    predictions = limit, comparison.correction.at(comparison.widths[index])
    deviations = (estimate_standardized_distance(run, each, limit) for each in predictions)
    return [repr(comparison.gp[index]), repr(corrected), gain, *map(format_distance, deviations)]


def format_comparison_row(comparison: Comparison, index: int) -> str:
    """Return one row of a comparison's table. An unconverged run has nothing in the columns."""
    width, run, limit = (
        comparison.widths[index],
        comparison.runs[index],
        comparison.correction.limit,
    )
    if run.converged:
        return _align_cells(width, *format_comparison_cells(comparison, index))
    provisional = format_distance(estimate_standardized_distance(run, limit, limit))
    status = f"not converged (chains so far: {provisional} deviations from the GP)"
    return f"{_align_cells(width)}  {status}"


def compare(
    net: Sequential,
    x: ArrayLike | Inputs,
    y: ArrayLike,
    x_test: ArrayLike | Inputs,
    *,
    widths: int | Sequence[int],
    noise: ArrayLike,
    method: str = "sampler",
    rtol: float | None = None,
    max_seconds: float | None = None,
    seed: int = 0,
    callback: Callable[[Comparison], object] | None = None,
) -> Comparison:
    """Measure how far the GP and the first-order prediction are from the finite network.

    Args:
        net: The network.
        x: The training inputs, of shape (n, *features).
        y: The training targets, of shape (n, *outputs).
        x_test: The test inputs, of shape (n_test, *features).
        widths: The widths to run. Each applies to every hidden layer.
        noise: The noise variance σ², in the targets' units squared. It must be positive. It can be
            an array with one for each point.
        method: "sampler" runs `ww.sample`, and "langevin" runs `ww.train`. Default: "sampler".
        rtol: Each run's standard error, in posterior standard deviations. Default: for the sampler,
            15% of the correction at that width; for "langevin", that of `ww.train`.
        max_seconds: The time limit of each run, in seconds. Default: 25 for "sampler", and 230 for
            "langevin".
        seed: The random seed. Default: 0.
        callback: A function that is called after each width with the comparison so far, which
            keeps the finished widths after Ctrl-C or an error. Default: none.

    Returns:
        The runs, and the distances at each width. A run that did not converge is included, with
        `converged` false, and its distances are NaN.

    Raises:
        WidthwiseError: If the data or an option is invalid.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> comparison = ww.compare(ww.mlp(), x, y, x[:2], widths=[8], noise=0.1)
        >>> comparison.widths, comparison.runs[0].method
        ((8,), 'sampler')
    """
    method = validation.validate_choice("method", method, DEFAULT_MAX_SECONDS)
    widths = tuple(validation.validate_integer("width", one) for one in np.ravel(widths).tolist())
    if not widths:
        raise WidthwiseError("widths is empty. Pass at least one width.")
    max_seconds = DEFAULT_MAX_SECONDS[method] if max_seconds is None else max_seconds
    max_seconds = validation.validate_positive("max_seconds", max_seconds)
    rtol = None if rtol is None else validation.validate_positive("rtol", rtol)
    # No width has a time limit that the correction's least work could count against.
    with track_phase("Computing the GP and its first-order correction"), allow_min_work(math.inf):
        if np.ndim(noise) == 0:
            validation.validate_positive("noise", noise)
        post = posterior(net, x, y, noise=noise)
        seconds = _get_correction_seconds(max_seconds)
        correction = post.correction(x_test, rtol=_CORRECTION_RTOL, seed=seed, max_seconds=seconds)

    finite_method, verb = (sample, "Sampling") if method == "sampler" else (train, "Training")
    run_network = partial(finite_method, noise=noise, max_seconds=max_seconds, seed=seed)
    posterior_std = max(compute_rms(np.sqrt(correction.limit.variance)), 1e-300)
    square = compute_rms(correction.mean) ** 2 - compute_rms(correction.mean_error) ** 2
    # An unresolved coefficient is at most about its error.
    coefficient = math.sqrt(max(square, compute_rms(correction.mean_error) ** 2)) / posterior_std
    comparison = Comparison((), (), correction, (), ())
    for count, width in enumerate(widths, 1):
        run_rtol = rtol or _get_default_rtol(method, coefficient, width)
        with track_phase(f"{verb} the network of width {width:,}, {count} of {len(widths)}"):
            run = reraise_interrupt(run_network(net, x, y, x_test, width=width, rtol=run_rtol))
        gp, corrected = (
            distance(run, prediction) if run.converged else _UNKNOWN
            for prediction in (correction.limit, correction.at(width))
        )
        distances = (*comparison.gp, gp), (*comparison.corrected, corrected)
        comparison = Comparison(widths[:count], (*comparison.runs, run), correction, *distances)
        if callback is not None:
            callback(comparison)
    return comparison


def estimate_comparison_seconds(
    net: Sequential,
    x: AnyPoints,
    y: np.ndarray,
    x_test: AnyPoints,
    widths: Sequence[int],
    method: str,
    rtol: float | None,
    max_seconds: float,
) -> float:
    """Return the approximate time of `compare`'s correction and runs. Only shapes matter."""
    limits = _CORRECTION_RTOL, _get_correction_seconds(max_seconds)
    seconds = estimate_correction_seconds(net, x, y[0].size, len(x_test), *limits)
    for width in widths:
        run_rtol = rtol or _get_default_rtol(method, guess_coefficient(len(x)), width)
        if method == "sampler":
            seconds += estimate_sampling_seconds(
                net, x, y, x_test, width=width, rtol=run_rtol, max_seconds=max_seconds
            )
        else:
            # Training mixes too slowly to predict, and usually ends at its limit.
            seconds += max_seconds
    return seconds


def _get_correction_seconds(max_seconds: float) -> float:
    return min(max_seconds / 2, max(_CORRECTION_SECONDS, max_seconds / 8))


def _get_default_rtol(method: str, coefficient: float, width: int) -> float:
    """Return the tolerance of a run, which for the sampler resolves `coefficient` / `width`."""
    if method == "langevin":
        return TRAINING_RTOL
    return float(np.clip(_ERROR_PER_CORRECTION * coefficient / width, 1e-5, 0.05))


def distance(run: Run, prediction: Prediction) -> Measured:
    """Estimate the mean squared distance between a run's mean and a prediction's, without bias.

    The estimate is a U-statistic: the mean product of the differences in distinct segments of the
    chains. Long segments are nearly independent, so their sampling error adds no bias.

    Args:
        run: A result of `ww.sample` or `ww.train`.
        prediction: A prediction at the same test points.

    Returns:
        The distance, in the targets' units squared, which can be negative if it is not resolved.
        Its error is the jackknife's, combined with the effect of `prediction.mean_error`.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> run = ww.sample(ww.mlp(), x, y, x[:2], width=8, noise=0.1)
        >>> limit = ww.posterior(ww.mlp(), x, y, noise=0.1).predict(x[:2])
        >>> ww.distance(run, limit).value < 0.01
        True
    """
    return estimate_squared_distance(run, prediction)


def fitted_slope(widths: Sequence[int], distances: Sequence[Measured]) -> Measured | None:
    """Fit the slope of log distance against log width, by weighted least squares.

    Args:
        widths: The widths.
        distances: The distance at each width. Those that are not `resolved` are left out.

    Returns:
        The slope with its standard error, or None if fewer than two distinct widths remain.

    Examples:
        >>> ww.fitted_slope([10, 100], [ww.Measured(1.0, 0.1), ww.Measured(0.01, 0.001)])
        -2 ± 0.06
    """
    points = [(width, *one) for width, one in zip(widths, distances, strict=True) if one.resolved]
    if len({point[0] for point in points}) < 2:
        return None
    resolved_widths, values, errors = np.array(points).T
    log_widths, log_values = np.log(resolved_widths), np.log(values)
    weights = values / np.maximum(errors, 1e-9 * values)
    line, covariance = np.polyfit(log_widths, log_values, 1, w=weights, cov="unscaled")
    # A reduced χ² above 1 means that the errors are underestimated, so it scales the variance.
    chi_squared = np.sum((weights * (np.polyval(line, log_widths) - log_values)) ** 2)
    inflation = max(chi_squared / max(len(points) - 2, 1), 1)
    return Measured(float(line[0]), float(np.sqrt(covariance[0, 0] * inflation)))
