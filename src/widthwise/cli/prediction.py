"""`widthwise predict`, and the commands whose files it reads: `fit` and `kernel`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from widthwise.cli import output, preparation
from widthwise.cli.options import FitOptions, KernelOptions, PredictOptions, WidthOptions
from widthwise.cli.output import Summary
from widthwise.cli.preparation import CommandInputs, load_inputs, parse_positive_integers
from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.progress import track_phase
from widthwise.core.results import Width
from widthwise.datasets.loading import load_test_points
from widthwise.datasets.splitting import Samples, SplitOptions
from widthwise.estimators.finite_width import WidthSettings
from widthwise.estimators.model import Model, list_free_names, prepare_pilot_problem
from widthwise.estimators.predictions import ClassificationForecast, RegressionForecast
from widthwise.estimators.preprocessing import InputScaler, choose_method
from widthwise.inference.ensemble import select_probe_rows
from widthwise.kernels.store import StoredKernel, open_kernel
from widthwise.kernels.store_format import KERNEL_ARRAYS
from widthwise.kernels.store_writer import StoreJob
from widthwise.layers.inputs import Inputs
from widthwise.report.formatting import format_value

Forecast = RegressionForecast | ClassificationForecast

# The order of magnitude of the library's default time limits for a finite width.
_FINITE_WIDTH_SECONDS = 120.0
_ERROR_ROW_COUNT = 256
_FORMAT_OPTIONS = ("missing", "decimal", "encoding", "date_order", "header", "sheet")
# A store does not record these, since paths differ between machines.
_PATH_OPTIONS = ("source", "test", "labels")


def run_predict(options: PredictOptions) -> None:
    """Fit or load a model, predict at the test points, and write the requested files."""
    width, run = _parse_width(options.finite), options.run
    if options.model is None:
        stored = None if options.kernel is None else open_kernel(options.kernel)
        if stored is not None:
            options = _apply_stored_options(options, stored)
        inputs = load_inputs(options, options.out, options.report, options.save, stored=stored)
        (model, summary), test = _fit_model(inputs, options.finite, width), inputs.split.test
    else:
        model, test, summary = _load_model(options, options.model, width)
    if options.save is not None:
        model.save(options.save)
    forecast = model.predict(test.x, test.y)
    columns = forecast.build_columns(summary["target"] or ())
    numbered = [("row", test.rows.tolist()), *columns]
    if options.out is not None:
        has_rows = options.with_rows or not test.is_aligned
        output.write_table(options.out, numbered if has_rows else columns)
    scores = _compute_scores(model, forecast, test.x, test.y)
    if options.report is not None:
        _write_report(options.report, summary, _format_scores(scores), model, forecast, test)
    paths = {"out": options.out, "report": options.report, "model": options.save or options.model}
    summary |= scores if run.json else _format_scores(scores)
    summary |= {key: path and str(path) for key, path in paths.items()}
    output.print_summary(summary, run.json)
    if options.out is None and not run.json:
        output.print_preview(numbered)


def _parse_width(finite: WidthOptions) -> Width | None:
    """Validate the options of the width. Return the width, or None if it is infinite or absent."""
    for option, value in (("--rtol", finite.rtol), ("--max-seconds", finite.max_seconds)):
        if value is not None:
            validation.validate_positive(option, value)
    if finite.width in (None, "infinite"):
        return None
    widths = parse_positive_integers("--width", str(finite.width))
    return widths[0] if len(widths) == 1 else widths


def _fit_model(
    inputs: CommandInputs, finite: WidthOptions, width: Width | None
) -> tuple[Model, Summary]:
    """Return the model that is fitted to the training data at `width`, and its summary."""
    network, run, settings, seconds = inputs.options.network, inputs.options.run, None, 0.0
    fixed, train = {*inputs.fixed}, inputs.split.train
    if (network.net or "").lower().endswith(".toml") and not network.tune:
        # A file states the hidden layers' variances, as --weight-var and --bias-var would.
        fixed |= {"weight_var", "bias_var"}
    if width is not None:
        settings = WidthSettings.create(
            inputs.net, width, finite.rtol, finite.max_seconds, run.seed
        )
        seconds = finite.max_seconds or _FINITE_WIDTH_SECONDS
    if settings is not None and run.dry_run:
        assert train.y is not None
        pilot = prepare_pilot_problem(
            *(inputs.net, train.x, train.y),
            task=train.task,
            preprocess=inputs.options.data.preprocess,
            noise=network.noise,
            fixed=fixed,
        )
        seconds = Model(pilot).estimate_width_seconds(settings, len(inputs.split.test))
    free_names = list_free_names(network.noise, fixed)

    def announce() -> AbstractContextManager[object]:
        if settings is None:
            return nullcontext()
        sizes = {"train_size": len(train), "test_size": len(inputs.split.test)}
        _print_settings({"data": inputs.options.data.source} | sizes, free_names, settings)
        return track_phase("Fitting the hyperparameters at infinite width")

    problem, summary = preparation.fit_problem(inputs, seconds=seconds, announce=announce)
    with _track_width(settings):
        model = Model.fit(replace(problem, free_names=free_names), inputs.split.schema, run.seed)
        model = model.fit_width(settings)
    return model, _describe_width(summary, model)


def _print_settings(summary: Summary, free_names: Sequence[str], settings: WidthSettings) -> None:
    """Print the settings of a fit at a finite width to standard error, before it starts."""
    entries: Summary = {"width": _get_width(settings), "rtol": settings.rtol}
    entries |= {"max_seconds": settings.max_seconds, "not fixed": list(free_names)}
    output.IncrementalOutput(as_json=True).print_entries(summary | entries)


def _track_width(settings: WidthSettings | None) -> AbstractContextManager[object]:
    """Return the context that shows the progress of a fit at a finite width."""
    if settings is None:
        return nullcontext()
    return track_phase(f"Fitting at width {format_value(_get_width(settings))}")


def _get_width(settings: WidthSettings) -> Width:
    widths = settings.widths
    return widths[0] if len(set(widths)) == 1 else list(widths)


def _describe_width(summary: Summary, model: Model) -> Summary:
    """Return `summary` with the model's width, its method and the posterior's hyperparameters."""
    summary = summary | preparation.describe_problem(
        summary["data"], model.inferred_problem, model.schema
    )
    summary |= {"width": model.settings and _get_width(model.settings), "method": model.method}
    if not model.ensembles:
        return summary
    free_names = model.problem.free_names
    if fitted := summary.get("fitted_by_evidence"):
        summary["fitted_by_evidence"] = [name for name in fitted if name not in free_names]
    problems = [problem for ensemble in model.ensembles for problem in ensemble.problems]
    if problems:
        summary["notes"] = [
            *summary["notes"],
            f"the chains have not converged ({'; '.join(problems)}), so the result is their "
            "ensemble and not the exact posterior; the intervals include the chains' spread",
        ]
    return summary | {
        "inferred": list(free_names),
        "networks": sum(map(len, model.ensembles)),
        "converged": not problems,
    }


def _compute_scores(
    model: Model, forecast: Forecast, x: np.ndarray | Inputs, y: np.ndarray | None
) -> Summary:
    """Return the test scores. A finite width adds its Monte Carlo error and the GP's scores."""
    scores: Summary = forecast.compute_scores(y)
    if model.settings is None or forecast.error is None:
        return scores
    if scores:
        limit = model.fit_width(None).predict(x, y).compute_scores(y)
        limit.pop("labels_not_in_training", None)
        scores |= {f"gp_{key}": value for key, value in limit.items()}
    absolute, relative = forecast.error
    return {"monte_carlo_error": absolute, "relative_monte_carlo_error": relative} | scores


def _format_scores(scores: Summary) -> Summary:
    """Return the result of `_compute_scores` for display, with the GP's beside the network's."""
    lines = {}
    for key, value in scores.items():
        if key == "monte_carlo_error":
            percentage = 100 * scores["relative_monte_carlo_error"]
            relative = f"{percentage:.3g}% of the posterior deviation"
            lines["Monte Carlo error"] = f"{format_value(value)} ({relative})"
        elif (limit := scores.get(f"gp_{key}")) is not None:
            lines[key] = f"{format_value(value)} (GP: {format_value(limit)})"
        elif not key.startswith(("gp_", "relative_")):
            lines[key] = value
    return lines


def _apply_stored_options(options: PredictOptions, stored: StoredKernel) -> PredictOptions:
    """Return the options, with the store's values for those that the command line omits."""
    data, run, notes = options.data, options.run, stored.store.header.notes
    # A store that was written from Python has unscaled inputs.
    recorded = notes.get("data_options", {"preprocess": "none"})
    omitted = (recorded.keys() & vars(data).keys()) - run.explicit_names
    data = replace(data, **{name: recorded[name] for name in omitted})
    if "seed" not in run.explicit_names:
        run = replace(run, seed=notes.get("seed", run.seed))
    return replace(options, data=data, run=run)


def _load_model(
    options: PredictOptions, path: Path, width: Width | None
) -> tuple[Model, Samples, Summary]:
    """Return the model saved at `path`, the test points in the data and the summary.

    The model is fitted again only if `--width` or `--rtol` differs from its own.
    """
    data, run, finite = options.data, options.run, options.finite
    if options.kernel is not None:
        raise WidthwiseError("--model has its own kernel. Pass only one of --model and --kernel.")
    # Only the options that select and parse the test points apply.
    for group in (data, options.network):
        for field in fields(group):
            is_changed = getattr(group, field.name) != field.default
            if is_changed and field.name not in ("source", "test_size", *_FORMAT_OPTIONS):
                raise WidthwiseError(
                    f"--{field.name.replace('_', '-')} has no effect with --model, which has its "
                    "own settings and predicts at DATA. Omit it, or fit again."
                )
    output.validate_output_paths([options.out, options.report, options.save], data.source, path)
    model, table = Model.load(path), preparation.create_table_options(data)
    net, x, task = model.problem.net, model.problem.x, model.problem.targets.task
    arguments = task, x.shape[1:], model.schema, table, preparation.reads_any_length(net)
    test, notes = load_test_points(data.source, *arguments)
    test = SplitOptions(test_size=data.test_size, seed=run.seed).limit_test_points(test)
    flops = preparation.count_kernel_flops(net, x, len(x) * len(test)) + len(x) ** 2 * len(test)
    saved, settings, seconds = model.settings, None, 0.0
    if finite.width is None and saved is not None:
        width = saved.widths
    if width is not None:
        rtol = finite.rtol or (saved.rtol if saved else None)
        settings = WidthSettings.create(net, width, rtol, finite.max_seconds, run.seed)
    is_fitted = settings is not None and saved is not None and settings.has_same_target(saved)
    if settings is not None and is_fitted:
        # The seed and the time limit still apply to first order, which is computed on each use.
        model = replace(model, settings=settings)
        seconds = model.estimate_prediction_seconds(len(test)) if run.dry_run else 0
    elif settings is not None and run.dry_run:
        seconds = model.estimate_width_seconds(settings, len(test))
    elif settings is not None:
        seconds = finite.max_seconds or _FINITE_WIDTH_SECONDS
    preparation.confirm_run_time(run, flops, seconds)
    summary = preparation.describe_problem(data.source, model.problem, model.schema)
    summary |= {"test_size": len(test), "notes": notes}
    if not is_fitted:
        if settings is not None:
            _print_settings(summary, model.problem.free_names, settings)
        with _track_width(settings):
            model = model.fit_width(settings)
    return model, test, _describe_width(summary, model)


def _write_report(
    path: Path, summary: Summary, scores: Summary, model: Model, forecast: Forecast, test: Samples
) -> None:
    # Deferred, since importing Matplotlib and the sampler is slow.
    from widthwise.report import rendering

    width, source = "infinite", "the GP at infinite width"
    if summary["width"] is not None:
        width = format_value(summary["width"])
        source = f"{summary['method']} at width {width}"
    sections = [rendering.Section("Settings", facts=summary | {"width": width})]
    if scores:
        sections.append(rendering.Section("Metrics", facts=scores))
    target_names = summary["target"] or ()
    sections.append(rendering.create_prediction_section(forecast, test, target_names, source))
    sections += [rendering.create_run_section(fit.run, width) for fit in model.fits if fit.run]
    text = "This needs runs of the finite network. See the report of widthwise compare."
    sections.append(rendering.Section("Error against width", text))
    rendering.write_report(path, f"widthwise predict: {summary['data']}", sections)


def run_fit(options: FitOptions) -> None:
    """Fit a model and save it. By default no rows are held out."""
    data, run = replace(options.data, holdout=options.data.holdout or 0.0), options.run
    width = _parse_width(options.finite)
    inputs = load_inputs(replace(options, data=data), options.save)
    (model, summary), test = _fit_model(inputs, options.finite, width), inputs.split.test
    model.save(options.save)
    scores = {}
    if len(test):
        scores = _compute_scores(model, model.predict(test.x, test.y), test.x, test.y)
    elif model.ensembles:
        # Without test points, the Monte Carlo error is that at some training points.
        probes = select_probe_rows(inputs.split.train.x, _ERROR_ROW_COUNT, run.seed)
        scores = _compute_scores(model, model.predict(probes), probes, None)
    summary |= scores if run.json else _format_scores(scores)
    output.print_summary(summary | {"model": str(options.save)}, run.json)


def run_kernel(options: KernelOptions) -> None:
    """Write or resume a kernel store, and record in it the options for `predict --kernel`."""
    data, network, run = options.data, options.network, options.run
    if network.noise is not None:
        raise WidthwiseError("A kernel has no noise. Pass --noise to predict --kernel instead.")
    if network.tune:
        raise WidthwiseError(
            "A store is for one network. Tune on a subset with predict --tune --train-size N, and "
            "pass the hyperparameters that it prints."
        )
    output.require_outside_directory(options.out, Path(data.source))
    inputs = load_inputs(options)
    net, split = inputs.net, inputs.split
    scaler = InputScaler.fit(choose_method(net, split.train.x, data.preprocess), split.train.x)
    x, x_test = scaler(split.train.x), scaler(split.test.x) if len(split.test) else None
    recorded = {name: value for name, value in vars(data).items() if name not in _PATH_OPTIONS}
    recorded["preprocess"] = scaler.method
    notes = {"data_options": recorded, "seed": run.seed, "fixed": sorted(inputs.fixed)}
    job = StoreJob(options.out, net, x, x_test, options.kind, chunk=options.chunk, notes=notes)
    flops = preparation.count_kernel_flops(net, x, sum(map(job.count_pairs, job.missing_tiles)))
    preparation.confirm_run_time(run, flops, require_capacity=job.require_disk_space)
    job.run()
    tiles = set(job.store.list_tiles(*KERNEL_ARRAYS))
    summary = {
        "data": data.source,
        "input_shape": list(x.shape[1:]),
        "train_size": len(x),
        "test_size": len(split.test),
        "preprocess": scaler.method,
        "network": output.format_network(net),
        "kind": options.kind,
        "notes": split.notes,
        "chunk": job.store.header.chunk,
        "tiles": len(tiles),
        "tiles_computed": len(tiles.intersection(job.missing_tiles)),
        "out": str(options.out),
    }
    output.print_summary(summary, run.json)
