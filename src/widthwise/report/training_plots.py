"""The plot of predicted and measured training curves."""

from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from widthwise.core.errors import WidthwiseError
from widthwise.report.plots import _BLUE, _ORANGE, _Z_95
from widthwise.training.curves import TrainingCurves
from widthwise.training.descent import Descent

_LOSS_COLORS = {"train": _BLUE, "test": _ORANGE}
# A training loss decays exponentially, and would otherwise compress the rest of the plot.
_MIN_RELATIVE_LOSS = 1e-6


def plot_training_curves(axes: Axes, *results: TrainingCurves | Descent) -> None:
    """Plot training and test losses on logarithmic axes, which omit the times 0 and infinity.

    Predictions are lines, and ensembles are points with 95% intervals of their mean. The horizontal
    axis is the time, or the step if some result has no time.

    Args:
        axes: The axes to draw on.
        *results: Results of `ww.gradient_flow` and of `ww.descend`.

    Raises:
        WidthwiseError: A result has no losses at a positive finite time, or the results have
            neither times nor steps in common.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> axes = Figure().subplots()
        >>> plot_training_curves(axes, ww.gradient_flow(ww.mlp(), x, y, x, time=[1, 2, 4]))
        >>> axes.get_legend_handles_labels()[1]
        ['train, infinite width']
    """
    all_curves = [result.curves if isinstance(result, Descent) else result for result in results]
    valid = [c for c in all_curves if isinstance(c, TrainingCurves) and c.train_loss is not None]
    if not valid or len(valid) < len(results):
        raise WidthwiseError(
            "results must be one or more results of ww.gradient_flow or ww.descend with loss "
            "curves. Compute each with an array for time or steps."
        )
    name = "time" if all(curves.time is not None for curves in valid) else "steps"
    markers, line_styles = cycle("os^v"), cycle(["-", "--", ":", "-."])
    for curves in valid:
        if (positions := getattr(curves, name)) is None:
            raise WidthwiseError(
                "One result has only times, and another has only steps. Pass learning_rate to "
                "ww.descend in place of optimizer, or to ww.gradient_flow."
            )
        style = next(markers if curves.method == "ensemble" else line_styles)
        _plot_losses(axes, curves, np.ravel(positions), style)
    label = "time = learning rate × steps" if name == "time" else "steps"
    axes.set(xscale="log", yscale="log", xlabel=label, ylabel="mean squared error")
    low, high = axes.dataLim.intervaly
    if low < _MIN_RELATIVE_LOSS * high:
        axes.set_ylim(_MIN_RELATIVE_LOSS * high, 2 * high)
    axes.set_title("Training curves")
    axes.legend()


def _plot_losses(axes: Axes, curves: TrainingCurves, positions: np.ndarray, style: str) -> None:
    order = np.argsort(positions)
    order = order[(positions[order] > 0) & np.isfinite(positions[order])]
    if not order.size:
        raise WidthwiseError("A result has no positive finite time, so there is nothing to plot.")
    for name, color in _LOSS_COLORS.items():
        losses, errors = getattr(curves, f"{name}_loss"), getattr(curves, f"{name}_loss_error")
        if losses is None:
            continue
        points = positions[order], np.ravel(losses)[order]
        if curves.method == "ensemble":
            radii = _Z_95 * np.nan_to_num(np.ravel(errors)[order])
            axes.errorbar(
                *points, radii, fmt=style, markersize=3, color=color, label=f"{name}, ensemble"
            )
        else:
            axes.plot(*points, style, color=color, linewidth=1, label=f"{name}, infinite width")
