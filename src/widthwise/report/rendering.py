"""Composing plots into figure files and the HTML report.

Figures need neither a display nor pyplot's global state. The report is one self-contained file,
without scripts or external resources.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from widthwise.core.atomic import write_atomically
from widthwise.core.errors import WidthwiseError
from widthwise.datasets.splitting import Samples
from widthwise.estimators.predictions import ClassificationForecast, Columns, RegressionForecast
from widthwise.inference.comparison import Comparison, format_comparison_cells
from widthwise.inference.learning_curves import LearningCurve
from widthwise.inference.required_width import RequiredWidth
from widthwise.mcmc.results import Run
from widthwise.report import plots
from widthwise.report.formatting import format_label, format_value, rescale_comparison

_PLOT_SUFFIXES = (".png", ".pdf", ".svg")
_MAX_TABLE_ROWS, _MAX_TABLE_COLUMNS = 20, 14
_DPI = 150


def create_figure(axes_count: int = 1) -> Figure:
    """Return a figure with one row of axes."""
    figure = Figure(figsize=(5.2 * axes_count, 4), layout="constrained")
    figure.subplots(1, axes_count)
    return figure


def create_comparison_figure(comparison: Comparison, scale: float) -> Figure:
    """Return the figure of `widthwise compare`, with outputs multiplied by `scale`."""
    figure = create_figure(2)
    plots.plot_error_against_width(figure.axes[0], comparison, scale)
    plots.plot_shifts(figure.axes[1], comparison, scale)
    return figure


def create_required_width_figure(result: RequiredWidth) -> Figure:
    """Return the figure of `widthwise required-width`."""
    figure = create_figure()
    plots.plot_required_width(figure.axes[0], result)
    return figure


def create_prediction_figure(
    forecast: RegressionForecast | ClassificationForecast, y: np.ndarray | None
) -> Figure:
    """Return a figure of the predictions, and of their calibration if targets `y` are given."""
    labeled = forecast.select_labeled_rows(y)
    figure = create_figure(1 if labeled is None else 2)
    first, second = figure.axes[0], figure.axes[-1]
    if isinstance(forecast, RegressionForecast):
        if labeled is None:
            plots.plot_predictions(first, forecast.mean, forecast.std)
        else:
            observed, mean, std = labeled
            plots.plot_predictions(first, mean, std, observed)
            plots.plot_calibration(second, mean, std, observed)
    elif labeled is None:
        plots.plot_confidence(first, forecast.values.max(axis=1))
    else:
        one_hot, probabilities = labeled
        is_correct = one_hot[np.arange(len(one_hot)), probabilities.argmax(axis=1)]
        plots.plot_confidence(first, probabilities.max(axis=1), is_correct)
        plots.plot_reliability(second, probabilities.max(axis=1), is_correct)
    return figure


def create_learning_curve_figure(curves: list[LearningCurve]) -> Figure:
    """Return a figure of the curves' errors, and of their corrections if they have any."""
    figure = create_figure(1 if curves[0].correction is None else 2)
    for axes, quantity in zip(figure.axes, ("rmse", "correction"), strict=False):
        for curve in curves:
            plots.plot_learning_curve(axes, curve, quantity)
    return figure


def create_run_figure(run: Run) -> Figure:
    """Return a figure of the run's energy traces and autocorrelation."""
    figure = create_figure(2)
    plots.plot_traces(figure.axes[0], run)
    plots.plot_autocorrelation(figure.axes[1], run)
    return figure


def validate_plot_path(path: Path) -> None:
    """Raise `WidthwiseError` unless the suffix of `path` is a supported image format."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise WidthwiseError(f"A plot's name must end in {', '.join(_PLOT_SUFFIXES)}; got {path}.")


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format that the suffix of `path` names."""
    with write_atomically(path) as temporary:
        figure.savefig(temporary, dpi=_DPI)


@dataclass(frozen=True)
class Section:
    """One section of the HTML report. Empty parts are omitted.

    Attributes:
        title: The heading.
        text: An introductory paragraph.
        warning: A message for the top of the report.
        facts: A summary, shown as a definition list.
        figure: A figure, embedded as a PNG image.
        table: The name and the values of each column.
    """

    title: str
    text: str = ""
    warning: str = ""
    facts: Mapping[str, object] = field(default_factory=dict)
    figure: Figure | None = None
    table: Columns = field(default_factory=list)


def write_report(path: Path, title: str, sections: Sequence[Section]) -> None:
    """Write the HTML report atomically. All text is escaped."""
    environment = Environment(loader=PackageLoader("widthwise.report", "."), autoescape=True)
    environment.filters |= {f.__name__: f for f in (format_label, format_value, encode_png)}
    page = environment.get_template("page.html").render(title=title, sections=sections)
    with write_atomically(path) as temporary:
        temporary.write_text(page, encoding="utf-8")


def encode_png(figure: Figure) -> str:
    """Return `figure` as a base64-encoded PNG image."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=_DPI)
    return base64.b64encode(image.getvalue()).decode()


def create_prediction_section(
    forecast: RegressionForecast | ClassificationForecast,
    test_samples: Samples,
    names: Sequence[str],
    source: str,
) -> Section:
    """Return the section that plots the predictions and tabulates the first of them.

    Args:
        forecast: The predictions, in the user's units.
        test_samples: The test points.
        names: The names of the targets.
        source: The model that made the predictions, as a noun phrase.
    """
    columns = [("row", [str(row) for row in test_samples.rows[:_MAX_TABLE_ROWS]])]
    if test_samples.y is not None and test_samples.y.ndim == 1:
        columns.append(("observed", test_samples.y.tolist()))
    columns = (columns + forecast.build_columns(names))[:_MAX_TABLE_COLUMNS]
    text = f"By {source}. "
    if isinstance(forecast, RegressionForecast):
        text += "Standard deviations and intervals include the noise of a new observation. "
    if len(test_samples) > _MAX_TABLE_ROWS:
        text += f"The table has the first {_MAX_TABLE_ROWS} of {len(test_samples):,} test points."
    return Section(
        "Predictions and calibration",
        text,
        figure=create_prediction_figure(forecast, test_samples.y),
        table=[(name, values[:_MAX_TABLE_ROWS]) for name, values in columns],
    )


def create_comparison_section(comparison: Comparison, scale: float) -> Section:
    """Return the section on the error against width, with outputs multiplied by `scale`."""
    scaled = rescale_comparison(comparison, scale)
    names = "GP", "first order", "gain", "GP, in deviations", "first order, in deviations"
    rows = [
        format_comparison_cells(scaled, index) if run.converged else ["not converged"] * len(names)
        for index, run in enumerate(comparison.runs)
    ]
    return Section(
        "Error against width",
        "The mean squared distance of each theory from the real network's mean output, with the "
        "sampling bias removed. The gain is how many times closer first order is than the GP. The "
        "last distances are root mean squares, in the GP's posterior standard deviations.",
        figure=create_comparison_figure(comparison, scale),
        table=[
            ("width", list(comparison.widths)),
            *zip(names, map(list, zip(*rows, strict=True)), strict=True),
            ("converged", [run.converged for run in comparison.runs]),
        ],
    )


def create_run_section(run: Run, width: str) -> Section:
    """Return the section on the convergence of the run at `width`."""
    diagnostics = run.diagnostics
    return Section(
        f"Diagnostics at width {width}",
        warning="" if run.converged else f"Not converged: {'; '.join(diagnostics.problems)}.",
        facts={
            "method": run.method,
            "steps_per_chain": run.steps,
            "burn-in": diagnostics.burn_in,
            "acceptance": run.acceptance,
            "autocorrelation_time": diagnostics.output_time,
            "effective_sample_size": diagnostics.effective_sample_size,
            "R-hat": diagnostics.r_hat,
        },
        figure=create_run_figure(run),
    )
