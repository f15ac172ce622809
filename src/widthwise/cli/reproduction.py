"""`widthwise reproduce`: the papers' figures, with a verdict on each claim."""

import sys

import typer

from widthwise.cli.options import ReproduceOptions
from widthwise.cli.output import Summary, print_summary, validate_output_paths
from widthwise.cli.preparation import confirm_run_time
from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.progress import SECONDS_PER_HOUR, format_duration
from widthwise.experiments import EXPERIMENTS
from widthwise.experiments.runner import SCALES, ExperimentJob
from widthwise.experiments.verdicts import ClaimResult


def run_reproduce(options: ReproduceOptions) -> None:
    """Run or redraw the named experiments, or list all of them."""
    run, scale = options.run, validation.validate_choice("--scale", options.scale, SCALES)
    validation.validate_integer("--seed", run.seed, 0, 2**31)
    jobs = [ExperimentJob(experiment, scale, options.out) for experiment in EXPERIMENTS.values()]
    if options.name is None:
        _print_experiments(jobs, run.json)
        return
    name = validation.validate_choice("NAME", options.name, [*EXPERIMENTS, "all"])
    jobs = [job for job in jobs if name in ("all", job.experiment.name)]
    seconds = 0 if options.redraw else sum(job.estimated_seconds for job in jobs)
    confirm_run_time(run, seconds=seconds, remedy="choose a smaller --scale")
    # All data are loaded first, so that a missing file is reported before any work is done.
    sources = {"mnist": options.mnist, "cifar10": options.cifar10}
    datasets = [None if options.redraw else job.load_images(sources) for job in jobs]
    if not options.redraw:
        try:
            options.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            message = f"Cannot create the directory {options.out}: {error.strerror}."
            raise WidthwiseError(message) from None
        outputs = [job.get_path(suffix) for job in jobs for suffix in (".json", ".png")]
        validate_output_paths(outputs, *sources.values())
    # `confirm_run_time` has printed a longer estimate.
    if 0 < seconds <= SECONDS_PER_HOUR:
        typer.echo(f"The estimated time is {format_duration(seconds)}.", err=True)
    summaries = []
    for job, images in zip(jobs, datasets, strict=True):
        record = job.redraw() if options.redraw else job.run(run.seed, images, _print_step)
        summary = {key: record[key] for key in ("name", "source", "scale", "verdict", "findings")}
        summary |= {"figure": str(job.get_path(".png")), "numbers": str(job.get_path(".json"))}
        summaries.append(summary)
        if not run.json:
            _print_verdicts(summary)
    if run.json:
        print_summary({"experiments": summaries} if name == "all" else summaries[0], as_json=True)


def _print_experiments(jobs: list[ExperimentJob], as_json: bool) -> None:
    rows: list[Summary] = [
        {key: getattr(job.experiment, key) for key in ("name", "source", "title", "data")}
        | {"estimated_seconds": job.estimated_seconds}
        for job in jobs
    ]
    if as_json:
        print_summary({"experiments": rows}, as_json=True)
        return
    indent = max(len(row["name"]) for row in rows) + 2
    for row in rows:
        requirement = f", needs {row['data']}" if row["data"] else ""
        details = f"{row['source']}; {format_duration(row['estimated_seconds'])}{requirement}"
        typer.echo(f"{row['name']:{indent}}{row['title']}\n{'':{indent}}({details})")


def _print_step(name: str) -> None:
    if sys.stderr.isatty():
        typer.echo(f"Measuring {name}", err=True)


def _print_verdicts(summary: Summary) -> None:
    typer.echo(f"{summary['name']} ({summary['source']}): {summary['verdict']}")
    for result in (ClaimResult(**fields) for fields in summary["findings"]):
        note = f"; {result.note}" if result.note else ""
        values = f"{result.measured_text}; claimed {result.expected_text}"
        typer.echo(f"  {result.claim}{' (our addition)' * result.added}: {result.verdict}")
        typer.echo(f"      {result.quantity}: {values}{note}")
        if seconds := result.extrapolated_core_seconds:
            cost = f"{format_duration(seconds)} on one core"
            typer.echo(f"      A verdict would take {cost} (extrapolated from this run's times).")
    typer.echo(f"  Wrote {summary['figure']} and {summary['numbers']}.")
