"""Plots of predictions, runs and comparisons. Each function draws on the given Matplotlib axes."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter
from numpy.typing import ArrayLike
from scipy.special import erf

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.inference.required_width import RequiredWidth, bound_first_order_distance

if TYPE_CHECKING:
    from widthwise.inference.comparison import Comparison
    from widthwise.inference.learning_curves import LearningCurve
    from widthwise.mcmc.results import Run

_BLUE, _ORANGE, _GRAY = "#0072b2", "#d55e00", "#777777"
_MAX_PLOTTED_POINTS = 500
# The half-width of a central 95% interval, in standard deviations.
_Z_95 = 1.96
_LEARNING_CURVE_LABELS = {
    "rmse": ("Error at infinite width", "RMS error on the test points"),
    "correction": ("Size of the correction", "RMS shift of the mean, times the width"),
}


def plot_predictions(
    axes: Axes, mean: ArrayLike, std: ArrayLike, y: ArrayLike | None = None
) -> None:
    """Plot predicted means with 95% intervals, for a random subset of at most 500 entries.

    Args:
        axes: The axes to draw on.
        mean: The predicted means, of any shape, in the units of the targets.
        std: Their standard deviations, with the same shape and units.
        y: The observed targets for the x axis, with the same shape and units. Default: None, which
            plots the predictions against their rank.

    Raises:
        WidthwiseError: The arrays differ in shape, or are not finite numbers.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> axes = Figure().subplots()
        >>> plot_predictions(axes, mean=[1.0, 2.0], std=[0.2, 0.3], y=[1.1, 1.8])
        >>> axes.get_xlabel(), axes.get_ylabel()
        ('observed', 'predicted')
    """
    arrays = _validate_same_shape(mean=mean, std=std, y=mean if y is None else y)
    mean, std, observed = arrays[:, _choose_subset(arrays.shape[1])]
    x = np.argsort(np.argsort(mean)) + 1 if y is None else observed
    axes.errorbar(x, mean, _Z_95 * std, fmt=".", color=_BLUE, ecolor=(_BLUE, 0.25))
    if y is not None:
        axes.axline((x[0], x[0]), slope=1, color=_GRAY, linewidth=1)
    axes.set_xlabel("test points, in order of prediction" if y is None else "observed")
    axes.set(ylabel="predicted", title="Predictions with 95% intervals")
    axes.locator_params(nbins=5)


def plot_calibration(axes: Axes, mean: ArrayLike, std: ArrayLike, y: ArrayLike) -> None:
    """Plot the fraction of targets inside each central Gaussian interval, against its level.

    A curve below the diagonal means that the intervals are too narrow.

    Args:
        axes: The axes to draw on.
        mean: The predicted means, of any shape, in the units of the targets.
        std: The standard deviations of a new observation, so including the noise, with the same
            shape and units.
        y: The observed targets, with the same shape and units.

    Raises:
        WidthwiseError: The arrays differ in shape, or are not finite numbers.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> axes = Figure().subplots()
        >>> plot_calibration(axes, mean=[0.0, 0.0], std=[1.0, 1.0], y=[0.1, 3.0])
        >>> print(np.interp(0.95, *axes.lines[0].get_data()))
        0.5
    """
    mean, std, y = _validate_same_shape(mean=mean, std=std, y=y)
    min_levels = np.sort(erf(np.abs(y - mean) / np.maximum(std, 1e-150) / np.sqrt(2)))
    levels = np.linspace(0, 1, 101)
    coverage = np.searchsorted(min_levels, levels, side="right") / len(min_levels)
    axes.plot(levels, coverage, color=_BLUE, label="measured")
    _annotate_calibration_axes(axes, "level of the interval", "fraction of targets inside")


def plot_confidence(axes: Axes, confidence: ArrayLike, correct: ArrayLike | None = None) -> None:
    """Plot a histogram of the probability that a classifier gives to its predicted class.

    Args:
        axes: The axes to draw on.
        confidence: That probability for each test point, of shape (n_test,).
        correct: Whether each prediction is correct, of shape (n_test,), which splits the
            histogram in two. Default: None.

    Raises:
        WidthwiseError: The arrays differ in shape, or are not finite numbers.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> axes = Figure().subplots()
        >>> plot_confidence(axes, [0.6, 0.9, 0.99], correct=[False, True, True])
        >>> axes.get_legend_handles_labels()[1]
        ['correct', 'incorrect']
    """
    labels = confidence if correct is None else correct
    confidence, outcomes = _validate_same_shape(confidence=confidence, correct=labels)
    bins = np.linspace(0, 1, 21).tolist()
    if correct is None:
        axes.hist(confidence, bins, color=_BLUE)
    else:
        groups = [confidence[outcomes == 1], confidence[outcomes == 0]]
        axes.hist(groups, bins, color=[_BLUE, _ORANGE], label=["correct", "incorrect"])
        axes.legend()
    axes.set_yscale("symlog", linthresh=1, linscale=0.3)
    axes.set(xlabel="probability of the predicted class", ylabel="test points", title="Confidence")


def plot_reliability(axes: Axes, confidence: ArrayLike, correct: ArrayLike) -> None:
    """Plot a reliability diagram: accuracy in ten bins of confidence, with 95% Wilson intervals.

    Args:
        axes: The axes to draw on.
        confidence: The probability of the predicted class for each test point, of shape (n_test,).
        correct: Whether each prediction is correct, of shape (n_test,).

    Raises:
        WidthwiseError: The arrays differ in shape, or are not finite numbers.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> axes = Figure().subplots()
        >>> plot_reliability(axes, [0.62, 0.68, 0.95], correct=[True, False, True])
        >>> axes.lines[0].get_ydata()
        array([0.5, 1. ])
    """
    confidence, correct = _validate_same_shape(confidence=confidence, correct=correct)
    bins = np.minimum((confidence * 10).astype(int), 9)
    masks = [bins == index for index in np.unique(bins)]
    mean_confidence, accuracy, count = np.array(
        [(confidence[mask].mean(), correct[mask].mean(), mask.sum()) for mask in masks]
    ).T
    shrinkage = _Z_95**2 / count
    center = (accuracy + shrinkage / 2) / (1 + shrinkage)
    radius = np.sqrt(shrinkage * accuracy * (1 - accuracy) + shrinkage**2 / 4) / (1 + shrinkage)
    axes.vlines(mean_confidence, center - radius, center + radius, color=_BLUE, alpha=0.4)
    axes.plot(mean_confidence, accuracy, "o", color=_BLUE, label="measured")
    _annotate_calibration_axes(axes, "probability of the predicted class", "accuracy")


def plot_traces(axes: Axes, run: "Run") -> None:
    """Plot each chain's energy against the step, and shade the burn-in.

    Args:
        axes: The axes to draw on.
        run: The result of `ww.sample` or `ww.train`.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> run = ww.sample(ww.mlp(), x, y, x[:2], width=8, noise=0.1, rtol=0.1)
        >>> axes = Figure().subplots()
        >>> plot_traces(axes, run)
        >>> axes.get_title()
        'Traces of 4 chains'
    """
    diagnostics, energy = run.diagnostics, run.traces["energy"]
    axes.plot(diagnostics.spacing * np.arange(energy.shape[1]), energy.T, linewidth=0.6)
    if diagnostics.burn_in:
        axes.axvspan(0, diagnostics.burn_in, color=_GRAY, alpha=0.2, label="burn-in")
        axes.legend()
    axes.set(xlabel="step", ylabel="energy", title=f"Traces of {len(energy)} chains")


def plot_autocorrelation(axes: Axes, run: "Run") -> None:
    """Plot the autocorrelation of the outputs and of each layer's weights, against the lag.

    Args:
        axes: The axes to draw on.
        run: The result of `ww.sample` or `ww.train`.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> run = ww.sample(ww.mlp(), x, y, x[:2], width=8, noise=0.1, rtol=0.1)
        >>> axes = Figure().subplots()
        >>> plot_autocorrelation(axes, run)
        >>> axes.get_legend_handles_labels()[1][:2]
        ['outputs', 'layer 1']
    """
    diagnostics = run.diagnostics
    max_time = max([diagnostics.output_time, *diagnostics.weight_times])
    mask = diagnostics.lags <= max(4 * max_time, 10 * diagnostics.spacing)
    lags = diagnostics.lags[mask]
    axes.plot(lags, diagnostics.output_autocorrelation[mask], color="black", label="outputs")
    for index, values in enumerate(diagnostics.weight_autocorrelation, 1):
        axes.plot(lags, values[mask], linewidth=1, label=f"layer {index}" if index < 7 else None)
    axes.axhline(0, color=_GRAY, linewidth=0.5)
    axes.set(xlabel="lag, in steps", ylabel="autocorrelation", title="Autocorrelation")
    axes.legend()


def plot_error_against_width(axes: Axes, comparison: "Comparison", scale: float = 1.0) -> None:
    """Plot the squared distance of the GP and of first order from the finite network, by width.

    Both axes are logarithmic, with a fitted power law for each theory. A distance below twice its
    standard error is drawn as an upper bound, and a run that did not converge only as a label.

    Args:
        axes: The axes to draw on.
        comparison: The result of `ww.compare`.
        scale: A factor for the outputs, such as the targets' standard deviation if they were
            standardised. Default: 1.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> comparison = ww.compare(ww.mlp(), x, y, x[:2], widths=[8], noise=0.1, rtol=0.1)
        >>> axes = Figure().subplots()
        >>> plot_error_against_width(axes, comparison)
        >>> axes.get_xticks()
        array([8.])
    """
    widths = np.array(comparison.widths, float)
    limits = np.array([widths.min() / 1.5, widths.max() * 1.5])
    series = [("GP", comparison.gp, comparison.gp_slope, _BLUE)]
    if comparison.correction.resolved:
        series.append(("first order", comparison.corrected, comparison.corrected_slope, _ORANGE))
    else:
        axes.plot([], [], " ", label="first order: not resolved")
    for name, distances, slope, color in series:
        is_resolved = np.array([distance.resolved for distance in distances])
        is_bound = ~is_resolved & [run.converged for run in comparison.runs]
        x, (values, errors) = widths[is_resolved], np.array(distances)[is_resolved].T * scale**2
        if is_resolved.any():
            label = name if slope is None else f"{name}, slope {slope!r}"
            axes.errorbar(x, values, errors, fmt="o", color=color, capsize=3, label=label)
        if is_bound.any():
            bounds = np.array([distance.upper_bound for distance in distances])[is_bound] * scale**2
            axes.plot(widths[is_bound], bounds, "v", color=color, label=f"{name}, upper bound")
        if slope is not None:
            weights = (values / np.maximum(errors, 1e-9 * values)) ** 2
            intercept = np.average(np.log(values) - slope.value * np.log(x), weights=weights)
            axes.plot(limits, np.exp(intercept) * limits**slope.value, color=color, linewidth=1)
    transform = axes.get_xaxis_transform()
    for width, run in zip(widths, comparison.runs, strict=True):
        if not run.converged:
            axes.text(width, 0.03, " not converged", rotation=90, color="red", transform=transform)
    axes.set(xscale="log", yscale="log", xlim=limits, title="Error against width")
    axes.set_xticks(widths, [f"{width:,}" for width in comparison.widths])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="width", ylabel="mean squared distance from the network")
    if any(run.converged for run in comparison.runs):
        axes.legend()


def plot_required_width(axes: Axes, result: RequiredWidth) -> None:
    """Plot the distance from the GP against the width, with the tolerance and the required width.

    First order is a line, dotted where it does not hold, in a band of its Monte Carlo and
    truncation errors. The sampler's measurements have 95% intervals.

    Args:
        axes: The axes to draw on.
        result: The result of `Posterior.estimate_required_width`.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> post, axes = ww.posterior(ww.mlp(), x, y, noise=0.1), Figure().subplots()
        >>> plot_required_width(axes, post.estimate_required_width(x[:2], tolerance=0.01))
        >>> axes.get_title()
        'Required width: 142'
    """
    coefficient, marked_widths = result.coefficient, [*result.interval, *result.measurements]
    widths = np.geomspace(max(min(marked_widths) / 4, 0.8), 8 * max(marked_widths), 200)
    bounds = [bound_first_order_distance(coefficient, result.min_width, n) for n in widths]
    label = "first order's error"
    axes.fill_between(widths, *np.transpose(bounds), color=(_BLUE, 0.15), linewidth=0, label=label)
    if coefficient.resolved:
        holds = widths >= result.first_order_width
        axes.plot(widths[holds], coefficient.value / widths[holds], color=_BLUE)
        axes.plot(widths, coefficient.value / widths, ":", color=_BLUE, label="first order")
    if result.measurements:
        values, errors = np.array(list(result.measurements.values())).T
        points = list(result.measurements), values, _Z_95 * errors
        axes.errorbar(*points, fmt="o", color="black", capsize=3, label="sampler")
    axes.axhline(result.tolerance, color=_GRAY, linewidth=1, label="tolerance")
    axes.axvspan(*result.interval, color=(_ORANGE, 0.15), linewidth=0, label="95% interval")
    if result.width is not None:
        axes.axvline(result.width, color=_ORANGE, linewidth=1)
    answer = "not resolved" if result.width is None else f"{result.width:,}"
    axes.set(xscale="log", yscale="log", xlim=widths[[0, -1]], title=f"Required width: {answer}")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_ylim(result.tolerance / 20, result.tolerance * 20)
    axes.set(xlabel="width", ylabel="distance from the GP, in posterior deviations")
    axes.legend(fontsize="small")


def plot_shifts(axes: Axes, comparison: "Comparison", scale: float = 1.0) -> None:
    """Plot each test output's measured shift from the GP against the first-order shift.

    It shows the largest width whose run converged, and a random subset of at most 500 outputs. A
    correction that is not `resolved` is not plotted.

    Args:
        axes: The axes to draw on.
        comparison: The result of `ww.compare`.
        scale: A factor for the outputs, such as the targets' standard deviation if they were
            standardised. Default: 1.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> comparison = ww.compare(ww.mlp(), x, y, x[:2], widths=[8], noise=0.1, rtol=0.1)
        >>> axes = Figure().subplots()
        >>> plot_shifts(axes, comparison)
        >>> axes.get_title()
        'Test outputs at width 8'
    """
    is_converged = np.array([run.converged for run in comparison.runs])
    if not (is_converged.any() and comparison.correction.resolved):
        reason = "First order is not resolved" if is_converged.any() else "No run converged"
        axes.text(0.5, 0.5, reason, color="red", ha="center", transform=axes.transAxes)
        axes.set_axis_off()
        return
    index = int(np.argmax(is_converged * comparison.widths))
    width, limit = comparison.widths[index], comparison.correction.limit
    predicted, measured = (
        scale * (result.mean - limit.mean).ravel()[_choose_subset(limit.mean.size)]
        for result in (comparison.correction.at(width), comparison.runs[index])
    )
    axes.axhline(0, color=_BLUE, linewidth=1, label="GP")
    axes.axline((0, 0), slope=1, color=_ORANGE, linewidth=1, label="first order")
    axes.plot(predicted, measured, ".", color=_GRAY, alpha=0.5, label="real network")
    axes.set(xlabel="predicted shift from the GP", ylabel="measured shift from the GP")
    axes.set_title(f"Test outputs at width {width:,}")
    axes.locator_params(nbins=5)
    axes.legend()


def plot_learning_curve(axes: Axes, curve: "LearningCurve", quantity: str = "rmse") -> None:
    """Plot a learning curve against the number of training points.

    The equivalent kernel's line is dotted at the sizes where `curve.holds` is false.

    Args:
        axes: The axes to draw on.
        curve: The result of `ww.learning_curve`.
        quantity: "rmse" for the GP's error, or "correction" for the RMS coefficient of 1/N in the
            mean. Default: "rmse".

    Raises:
        WidthwiseError: `quantity` is unknown, or is "correction" and the curve has none.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> net = ww.mlp()
        >>> curve = ww.learning_curve(net, x, y, x, y, noise=0.1, sizes=[3, 30], correction=False)
        >>> axes = Figure().subplots()
        >>> plot_learning_curve(axes, curve)
        >>> axes.get_title()
        'Error at infinite width'
    """
    validation.validate_choice("quantity", quantity, _LEARNING_CURVE_LABELS)
    if getattr(curve, quantity) is None:
        raise WidthwiseError("This curve has no correction. Compute it with correction=True.")
    order = np.argsort(curve.sizes)
    sizes, holds = curve.sizes[order], curve.holds[order]
    values, errors = (array[order] for array in getattr(curve, quantity))
    if curve.method == "draws":
        axes.errorbar(sizes, values, errors, fmt="o", color=_BLUE, capsize=3, label="drawn sets")
    else:
        if not holds.all():
            axes.plot(sizes, values, ".:", color=_ORANGE, label="equivalent kernel, too few points")
        if holds.any():
            points = sizes[holds], values[holds], errors[holds]
            axes.errorbar(*points, fmt=".-", color=_ORANGE, label="equivalent kernel")
    low, high = axes.dataLim.intervaly
    y_scale = "log" if not (values <= 0).any() and high > 5 * low else "linear"
    title, y_label = _LEARNING_CURVE_LABELS[quantity]
    axes.set(xscale="log", yscale=y_scale, xlabel="training points", ylabel=y_label, title=title)
    axes.legend()


def _annotate_calibration_axes(axes: Axes, x_label: str, y_label: str) -> None:
    """Add the diagonal of perfect calibration, the labels and the legend."""
    axes.plot([0, 1], [0, 1], color=_GRAY, linewidth=1, label="ideal")
    axes.set(xlabel=x_label, ylabel=y_label, title="Calibration")
    axes.legend()


def _validate_same_shape(**arrays: ArrayLike) -> Float[np.ndarray, "arrays size"]:
    """Return the named arrays, flattened and stacked, or raise if their shapes differ."""
    validated = [validation.validate_array(name, values) for name, values in arrays.items()]
    if len(shapes := {values.shape for values in validated}) > 1:
        raise WidthwiseError(f"{', '.join(arrays)} must have one shape; got {sorted(shapes)}.")
    return np.array([values.ravel() for values in validated], float)


def _choose_subset(size: int) -> Int[np.ndarray, " subset"]:
    """Return at most `_MAX_PLOTTED_POINTS` random indices, the same on every call."""
    return np.random.default_rng(0).permutation(size)[:_MAX_PLOTTED_POINTS]
