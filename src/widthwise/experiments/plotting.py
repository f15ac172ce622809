"""The plotting functions and colours that the experiments' figures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from numpy.typing import ArrayLike

from widthwise import Measured
from widthwise.experiments.statistics import Results
from widthwise.experiments.verdicts import MARGIN

# Okabe and Ito's palette, which colour-blind readers can distinguish.
BLUE, ORANGE, GREEN, PURPLE, GRAY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#666666"
COLORS = (BLUE, ORANGE, GREEN, PURPLE, "#e69f00", "#56b4e9")


def create_grid(row_count: int, column_count: int) -> tuple[Figure, list[Axes]]:
    """Return a figure and its axes, row by row."""
    figure = Figure(figsize=(4.8 * column_count, 3.9 * row_count), layout="constrained")
    figure.subplots(row_count, column_count)
    return figure, list(figure.axes)


def plot_errorbars(
    axes: Axes, x: ArrayLike, estimates: ArrayLike, label: str, color: str, style: str = "o-"
) -> None:
    """Plot (value, error) pairs with bars of one standard error."""
    values, errors = np.reshape(estimates, (-1, 2)).T
    axes.errorbar(x, values, errors, fmt=style, color=color, label=label, ms=4, lw=1.2, capsize=2)


def plot_loglog(
    axes: Axes, x: ArrayLike, estimates: ArrayLike, label: str, color: str, style: str = "o-"
) -> None:
    """Plot (value, error) pairs on log-log axes, and unresolved ones as upper bounds."""
    x, estimates = np.array(x, float), np.reshape(estimates, (-1, 2))
    values, errors = estimates.T
    is_resolved = values > MARGIN * errors
    axes.set(xscale="log", yscale="log")
    plot_errorbars(axes, x[is_resolved], estimates[is_resolved], label, color, style)
    if not is_resolved.all():
        bounds = np.maximum(values, 0) + MARGIN * errors
        axes.plot(x[~is_resolved], bounds[~is_resolved], "v", color=color, fillstyle="none")
        _add_legend_entry(axes, "upper bound", marker="v", color=GRAY, fillstyle="none")


def mark_unmixed_runs(axes: Axes, x: Sequence[float], runs: Sequence[Results]) -> None:
    """Draw a cross on the x axis for each run whose chains have not mixed."""
    for position, run in zip(x, runs, strict=True):
        if not run["mixed"]:
            # The margin keeps the data clear of the crosses.
            axes.set_ymargin(0.12)
            axes.plot(position, 0.03, "x", color="red", transform=axes.get_xaxis_transform())
            _add_legend_entry(axes, "chains not mixed", marker="x", color="red")


def _add_legend_entry(axes: Axes, label: str, **marker: Any) -> None:
    """Add a marker to the legend, unless it has an entry with this label."""
    if label not in axes.get_legend_handles_labels()[1]:
        axes.plot([], [], ls="", label=label, **marker)


def plot_power_law(
    axes: Axes, x: Sequence[float], last_y: float, exponent: float, style: str = "--"
) -> None:
    """Plot a reference line over the range of `x`, through the point (`x[-1]`, `last_y`)."""
    if last_y > 0:
        ends = np.array([x[0], x[-1]], float)
        label = f"slope {exponent:g}".replace("-", "−")
        y = last_y * (ends / ends[-1]) ** exponent
        axes.plot(ends, y, style, color="black", lw=0.8, label=label)


def append_slope(label: str, slope: Measured | None) -> str:
    """Return a legend label with its fitted slope, if there is one."""
    if slope is None:
        return label
    digits = 2 if slope.error >= 0.005 else 3
    text = f"{label}, slope {slope.value:.{digits}f} ± {slope.error:.{digits}f}"
    return text.replace(" -", " −")


def label_axes(
    axes: Axes, title: str, x: str, y: str, ticks: Sequence[float] = (), legend: Any = "best"
) -> None:
    """Set the title, the labels `x` and `y`, the x ticks and the location of the legend."""
    axes.set(xlabel=x, ylabel=y)
    axes.set_title(title, fontsize=11)
    if len(ticks):
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
    if axes.get_legend_handles_labels()[1]:
        axes.legend(loc=legend, fontsize=8.5, framealpha=0.7)
