"""The commands that study one network on one data set, at several widths or training sizes."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import typer

from widthwise.cli import preparation
from widthwise.cli.options import CompareOptions, LearningCurveOptions, RequiredWidthOptions
from widthwise.cli.output import IncrementalOutput, Summary, print_summary, print_warning
from widthwise.cli.preparation import CommandInputs, fit_problem, parse_positive_integers
from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.progress import track_phase
from widthwise.core.results import Measured, compute_rms
from widthwise.datasets.splitting import Samples
from widthwise.estimators.model import Model, ScaledProblem
from widthwise.inference import comparison as comparisons
from widthwise.inference import learning_curves, required_width
from widthwise.inference.comparison import DEFAULT_MAX_SECONDS, Comparison, compare
from widthwise.inference.learning_curves import METHODS, LearningCurve, get_default_sizes
from widthwise.inference.posterior import posterior
from widthwise.layers.network import validate_inputs
from widthwise.report import rendering
from widthwise.report.formatting import format_label, rescale_comparison

AnalysisOptions = CompareOptions | LearningCurveOptions | RequiredWidthOptions

_DEFAULT_WIDTHS, _DEFAULT_TEST_SIZE = ["512"], 200


def _load_inputs(
    options: AnalysisOptions, *outputs: Path | None, test_size: int = _DEFAULT_TEST_SIZE
) -> CommandInputs:
    """Validate the plot's path, and load the data with a default limit on the test size."""
    rendering.validate_plot_path(options.plot)
    size = test_size if options.data.test_size is None else options.data.test_size
    options = replace(options, data=replace(options.data, test_size=size))
    return preparation.load_inputs(options, options.plot, *outputs)


def _bind_problem[Result](
    function: Callable[..., Result], problem: ScaledProblem, test: Samples, seed: int
) -> Callable[..., Result]:
    """Return `function` with the network, the scaled data, the noise and the seed applied."""
    data = problem.x, problem.y, problem.scaler(test.x)
    return partial(function, problem.net, *data, noise=problem.noise, seed=seed)


def _fit_with_progress(
    inputs: CommandInputs,
    settings: Summary,
    estimate_seconds: Callable[..., float],
    printer: IncrementalOutput,
) -> tuple[ScaledProblem, Summary]:
    """Print the settings at once, fit the hyperparameters, and print those too.

    `estimate_seconds` takes the network and the data, and returns the time after the fit.
    """
    net, train, test = inputs.net, inputs.split.train, inputs.split.test
    assert train.y is not None
    output_count = len(np.unique(train.y)) if train.task == "classification" else train.y[0].size
    x, x_test = validate_inputs(net, train.x), validate_inputs(net, test.x, "x_test")
    seconds = estimate_seconds(net, x, np.zeros((len(x), output_count)), x_test)
    del x, x_test

    def announce() -> AbstractContextManager[object]:
        sizes = {"train_size": len(train), "test_size": len(test)}
        printer.print_entries({"data": inputs.options.data.source} | sizes | settings)
        return track_phase("Fitting the hyperparameters")

    problem, summary = fit_problem(inputs, seconds=seconds, shared_noise=True, announce=announce)
    printer.print_entries(summary)
    return problem, summary


def run_compare(options: CompareOptions) -> None:
    """Run the finite network at each width, and print and plot the theory's distance from it."""
    widths = sorted(set(parse_positive_integers("--width", *options.width or _DEFAULT_WIDTHS)))
    method = validation.validate_choice("--method", options.method, DEFAULT_MAX_SECONDS)
    max_seconds = (
        DEFAULT_MAX_SECONDS[method] if options.max_seconds is None else options.max_seconds
    )
    validation.validate_positive("--max-seconds", max_seconds)
    if options.rtol is not None:
        validation.validate_positive("--rtol", options.rtol)
    inputs, printer = _load_inputs(options, options.report), IncrementalOutput(options.run.json)
    arguments: Summary = {
        "widths": widths,
        "method": method,
        "rtol": options.rtol,
        "max_seconds": max_seconds,
    }
    estimate = partial(comparisons.estimate_comparison_seconds, **arguments)
    problem, summary = _fit_with_progress(inputs, arguments, estimate, printer)
    summary["method"], scale = method, compute_rms(problem.targets.scale)
    finished: list[Comparison] = []

    def print_row(comparison: Comparison) -> None:
        finished.append(scaled := rescale_comparison(comparison, scale))
        if len(finished) == 1:
            printer.print_entries(_describe_min_width(scaled))
            if not scaled.correction.resolved:
                print_warning(
                    "The correction is below twice its standard error, so the plot omits first "
                    "order, and its distances include that error. Increase --max-seconds, or use "
                    "fewer points."
                )
            printer.print_text(f"\n{comparisons.format_comparison_header()}")
        printer.print_text(comparisons.format_comparison_row(scaled, -1))
        if not (run := scaled.runs[-1]).converged:
            print_warning(
                f"The run at width {scaled.widths[-1]:,} did NOT converge, so it gives no "
                f"distances: {'; '.join(run.diagnostics.problems)}. Raise --max-seconds or "
                "--noise, or lower --train-size."
            )

    try:
        run = _bind_problem(compare, problem, inputs.split.test, options.run.seed)
        comparison = run(**arguments, callback=print_row)
        with track_phase("Drawing the plots"):
            rendering.save_figure(
                rendering.create_comparison_figure(comparison, scale), options.plot
            )
            if options.report is not None:
                model = Model.fit(problem, seed=options.run.seed)
                _write_report(options.report, summary, model, inputs.split.test, comparison, scale)
    except BaseException:
        printer.print_text(f"INCOMPLETE: stopped after {len(finished)} of {len(widths)} widths.")
        if finished and options.run.json:
            print_summary(summary | _describe_comparison(finished[-1], False), as_json=True)
        raise
    files = {"plot": str(options.plot), "report": options.report and str(options.report)}
    if options.run.json:
        print_summary(summary | files | _describe_comparison(finished[-1], True), as_json=True)
    else:
        printer.print_text("")
        printer.print_entries(_get_slopes(comparison) | files)


def _get_slopes(comparison: Comparison) -> dict[str, Measured | None]:
    return {"gp_slope": comparison.gp_slope, "corrected_slope": comparison.corrected_slope}


def _describe_comparison(comparison: Comparison, is_complete: bool) -> Summary:
    """Return the JSON entries of a comparison. The distances of an unconverged run are null."""
    rows, limit = [], comparison.correction.limit
    names = "gp", "corrected", "gp_deviations", "corrected_deviations"
    columns = {name: getattr(comparison, name) for name in names}
    for index, (width, run) in enumerate(zip(comparison.widths, comparison.runs, strict=True)):
        row = {name: column[index]._asdict() for name, column in columns.items()}
        row["gain"] = comparison.gains[index]
        row["gain_is_lower_bound"] = not comparison.corrected[index].resolved
        if not run.converged:
            provisional = comparisons.estimate_standardized_distance(run, limit, limit)
            row = dict.fromkeys(row) | {"unconverged_gp_deviations": provisional._asdict()}
        convergence = {"converged": run.converged, "problems": list(run.diagnostics.problems)}
        rows.append({"width": width} | row | convergence)
    slopes = {key: slope and slope._asdict() for key, slope in _get_slopes(comparison).items()}
    status = {"complete": is_complete, "correction_resolved": comparison.correction.resolved}
    return status | _describe_min_width(comparison) | slopes | {"widths": rows}


def _describe_min_width(comparison: Comparison) -> Summary:
    correction = comparison.correction
    return {"min_width": correction.min_width, "min_width_error": round(correction.min_width_error)}


def run_required_width(options: RequiredWidthOptions) -> None:
    """Print and plot the width from which the network's mean is within a tolerance of its GP's."""
    given = options.max_seconds
    max_seconds = required_width.DEFAULT_MAX_SECONDS if given is None else given
    arguments: Summary = {
        "tolerance": validation.validate_positive("--tolerance", options.tolerance),
        "rtol": validation.validate_positive("--rtol", options.rtol),
        "max_seconds": validation.validate_positive("--max-seconds", max_seconds),
    }
    # The Monte Carlo noise averages out over test points, which add little to the cost.
    inputs = _load_inputs(options, test_size=required_width.MAX_TEST_COUNT)
    printer = IncrementalOutput(options.run.json)
    estimate = partial(required_width.estimate_search_seconds, **arguments)
    problem, summary = _fit_with_progress(inputs, arguments, estimate, printer)
    with track_phase("Computing the GP"):
        post = posterior(problem.net, problem.x, problem.y, noise=float(problem.noise))
    x_test = problem.scaler(inputs.split.test.x)
    result = post.estimate_required_width(x_test, **arguments, seed=options.run.seed)
    rendering.save_figure(rendering.create_required_width_figure(result), options.plot)
    printer.print_entries({"plot": str(options.plot)})
    if not options.run.json:
        printer.print_text(f"\n{result}")
        return
    measurements = [{"width": n, "distance": d._asdict()} for n, d in result.measurements.items()]
    summary |= vars(result) | {
        "coefficient": result.coefficient._asdict(),
        "measurements": measurements,
        "notes": [*summary["notes"], *result.notes],
        "plot": str(options.plot),
    }
    print_summary(summary, as_json=True)


def _write_report(
    path: Path, summary: Summary, model: Model, test: Samples, comparison: Comparison, scale: float
) -> None:
    """Write the HTML report. `scale` converts the network's outputs to the targets' units."""
    runs = dict(zip((f"{width:,}" for width in comparison.widths), comparison.runs, strict=True))
    converged = {width: run for width, run in runs.items() if run.converged}
    predictions = converged | {"infinite": comparison.correction.limit}
    forecasts = {width: model.create_forecast(result) for width, result in predictions.items()}
    scores = [forecast.compute_scores(test.y) for forecast in forecasts.values()]
    sections = [rendering.Section("Settings", facts=summary)]
    sections.append(rendering.create_comparison_section(comparison, scale))
    if metrics := [(format_label(key), [row[key] for row in scores]) for key in scores[-1]]:
        sections.append(rendering.Section("Metrics", table=[("width", list(forecasts)), *metrics]))
    widest, names = ["infinite", *converged][-1], summary["target"] or ()
    source = f"the network of width {widest}" if converged else "the GP, since no run converged"
    sections.append(rendering.create_prediction_section(forecasts[widest], test, names, source))
    sections += [rendering.create_run_section(result, width) for width, result in runs.items()]
    rendering.write_report(path, f"widthwise compare: {summary['data']}", sections)


def run_learning_curve(options: LearningCurveOptions) -> None:
    """Print and plot the GP's error and its finite-width correction at each training size."""
    given = options.sizes
    sizes = sorted(set(parse_positive_integers("--sizes", *given))) if given else None
    validation.validate_choice("--method", options.method, (*METHODS, "both"))
    methods = [method for method in METHODS if options.method in (method, "both")]
    validation.validate_integer("--draws", options.draws, 2)
    validation.validate_positive("--max-seconds", options.max_seconds)
    inputs = _load_inputs(options)
    x, test_count, flops = inputs.split.train.x, len(inputs.split.test), 0.0
    for size in sizes or get_default_sizes(len(x)):
        for method in methods:
            points, fit_count = (x[:size], options.draws) if method == "draws" else (x, 1)
            flops += fit_count * preparation.count_posterior_flops(inputs.net, points, test_count)
    seconds = 0 if options.no_correction else options.max_seconds
    problem, summary = fit_problem(inputs, flops, seconds, shared_noise=True)
    test = inputs.split.test.select_labeled()
    if test.y is None or not len(test):
        raise WidthwiseError("A learning curve needs test points with targets. Use --holdout.")
    run = _bind_problem(learning_curves.learning_curve, problem, test, options.run.seed)
    run = partial(run, sizes=sizes, draws=options.draws, correction=not options.no_correction)
    y_test, scale = problem.targets.encode(test.y), compute_rms(problem.targets.scale)
    limit = options.max_seconds / len(methods)
    curves = [run(y_test, method=method, max_seconds=limit).scaled(scale) for method in methods]
    rendering.save_figure(rendering.create_learning_curve_figure(curves), options.plot)
    summary["plot"] = str(options.plot)
    if options.run.json:
        print_summary(summary | {"curves": list(map(_describe_curve, curves))}, as_json=True)
    else:
        print_summary(summary, as_json=False)
        typer.echo("\n" + "\n\n".join(map(repr, curves)))


def _describe_curve(curve: LearningCurve) -> Summary:
    entries = {key: getattr(curve, key) for key in ("method", "sizes", "parameters", "holds")}
    correction = curve.correction and {
        # JSON has no NaN, which marks a correction that timed out.
        key: [None if math.isnan(value) else value for value in values.tolist()]
        for key, values in curve.correction._asdict().items()
    }
    return entries | {"rmse": curve.rmse._asdict(), "correction": correction}
