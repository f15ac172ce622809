"""The steps that commands share: build the network, load the data, estimate the time, and fit."""

import inspect
import math
import tomllib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

import typer

from widthwise.cli import output
from widthwise.cli.options import DataOptions, NetworkOptions, ProblemOptions, RunOptions
from widthwise.core import cost_model, validation
from widthwise.core.distributed import get_cluster_thread_count
from widthwise.core.errors import WidthwiseError
from widthwise.core.progress import SECONDS_PER_HOUR, format_duration
from widthwise.core.resources import get_core_count
from widthwise.datasets.loading import DataSplit, load_dataset
from widthwise.datasets.schema import Schema
from widthwise.datasets.splitting import SplitOptions
from widthwise.datasets.tables import TableOptions, read_text
from widthwise.estimators.model import TUNING_FAILURE_MESSAGE, ScaledProblem, prepare_problem
from widthwise.estimators.preprocessing import METHODS
from widthwise.gp.regression import require_solver_capacity
from widthwise.inference.tuning import MAX_POINTS, estimate_pair_cost, get_search_point_count
from widthwise.kernels.store import StoreBackedKernel, StoredKernel
from widthwise.layers.dense import Dense
from widthwise.layers.inputs import Batch
from widthwise.layers.network import Sequential, validate_inputs
from widthwise.layers.presets import PRESETS
from widthwise.layers.serialization import declare_layout, from_description
from widthwise.layers.static_analysis import analyze_network

_STRUCTURE_OPTIONS = ("depth", "activation", "vocabulary_size")
_PRESET_OPTIONS = (*_STRUCTURE_OPTIONS, "time", "weight_var", "bias_var", "readout_var")
# On flat inputs a rule takes about five elementwise operations, and interpolation caps its cost.
_FLAT_RULE_OPERATIONS, _MAX_FLAT_RULE_COST = 5, 10
# Tuning takes about 30 steps, each with one kernel and a gradient that costs three more.
_TUNING_KERNEL_COUNT = 120


@dataclass(frozen=True, eq=False)
class CommandInputs:
    """A command's options, with the network and the data that they describe."""

    options: ProblemOptions
    net: Sequential
    #: The names of the hyperparameters that the user gave, which are not fitted.
    fixed: set[str]
    #: The data in the user's units.
    split: DataSplit
    stored: StoredKernel | None


def parse_positive_integers(option: str, *values: str) -> list[int]:
    """Return the integers of an option that is repeated or has comma-separated values."""
    text = ",".join(values)
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 16 and int(part) for part in parts):
        raise WidthwiseError(f"{option} takes positive integers, such as 64,256; got {text!r}.")
    return [int(part) for part in parts]


def load_inputs(
    options: ProblemOptions, *outputs: Path | None, stored: StoredKernel | None = None
) -> CommandInputs:
    """Validate the paths of the later `outputs`, build the network and load the data."""
    data, network, store = options.data, options.network, None if stored is None else stored.path
    output.validate_output_paths(outputs, data.source, data.test, data.labels, network.net, store)
    if data.preprocess is not None:
        validation.validate_choice("--preprocess", data.preprocess, METHODS)
    net, fixed = _build_network(network) if stored is None else _restore_network(stored, network)
    sizes = SplitOptions(data.train_size, data.test_size, data.holdout, options.run.seed)
    table = create_table_options(data)
    arguments = data.labels, data.task, sizes, table, reads_any_length(net)
    split = load_dataset(data.source, data.test, *arguments)
    if options.requires_test_points and not len(split.test):
        raise WidthwiseError("There are no test points. Pass --test, or a --holdout above 0.")
    return CommandInputs(options, net, fixed, split, stored)


def reads_any_length(net: Sequential) -> bool:
    """Return whether `net` has positions, and compares sequences of different lengths."""
    info = analyze_network(net)
    return info.accepts_any_length and not info.layout.is_flat


def create_table_options(data: DataOptions) -> TableOptions:
    """Return the options in `data` that apply to tables."""
    values = {field.name: getattr(data, field.name) for field in fields(TableOptions)}
    return TableOptions(**{name: value for name, value in values.items() if value is not None})


def _build_network(options: NetworkOptions) -> tuple[Sequential, set[str]]:
    """Return the network, and the names of the hyperparameters that the options fix."""
    name = options.net or "mlp"
    given = {key: value for key in _PRESET_OPTIONS if (value := getattr(options, key)) is not None}
    preset = PRESETS.get(name.lower().replace("_", "-"))
    if preset is None and not name.lower().endswith(".toml"):
        raise WidthwiseError(f"--net takes {', '.join(PRESETS)} or a .toml file; got {name!r}.")
    for key in given:
        if preset is None or key not in inspect.signature(preset).parameters:
            raise WidthwiseError(f"--net {name} does not take --{key.replace('_', '-')}.")
    if preset is not None:
        return preset(**given), set(given) - set(_STRUCTURE_OPTIONS)
    try:
        content = tomllib.loads(read_text(Path(name)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise WidthwiseError(f"{name} is not valid TOML: {error}.") from None
    if list(content) != ["layers"]:
        raise WidthwiseError(f'{name} must have only [[layers]] tables, such as layer = "Dense".')
    net = from_description(content["layers"])
    _ = net.readout  # Raises unless the last layer is Dense.
    is_readout_fixed = "weight_var" in content["layers"][-1] and not options.tune
    return net, {"readout_var"} if is_readout_fixed else set()


def _restore_network(stored: StoredKernel, options: NetworkOptions) -> tuple[Sequential, set[str]]:
    """Return the result of `_build_network`, with the store's network as the default."""
    if options.tune:
        raise WidthwiseError("--tune would change the stored kernel's network. Omit it.")
    if replace(options, readout_var=None, noise=None) != NetworkOptions():
        net, fixed = _build_network(options)
        return declare_layout(net, tuple(stored.store.header.input_shape)), fixed
    net = stored.net
    if options.readout_var is None:
        return net, set(stored.store.header.notes.get("fixed", ()))
    readout = Dense(weight_var=options.readout_var, bias_var=net.readout.bias_var)
    return Sequential(*net.layers[:-1], readout), {"readout_var"}


def count_kernel_flops(net: Sequential, x: Batch, pair_count: float) -> float:
    """Return the flops of a kernel at `pair_count` pairs of inputs like `x`, with compilation.

    On a cluster the count is scaled as if each worker's thread were a core of this machine.
    """
    shape, core_count = validate_inputs(net, x[:1]).shape[1:], get_core_count()
    cost = estimate_pair_cost(net, shape)
    if len(shape) == 1:
        cost = _FLAT_RULE_OPERATIONS * min(cost, _MAX_FLAT_RULE_COST)
    flops = pair_count * (2 * math.prod(shape) + cost * cost_model.ELEMENTWISE_FLOPS)
    thread_count = get_cluster_thread_count() or core_count
    # Compilation is serial, so it occupies all cores.
    return core_count * (2 * cost_model.COMPILATION_FLOPS + flops / thread_count)


def count_posterior_flops(net: Sequential, x: Batch, test_count: int, tune: bool = False) -> float:
    """Return the flops to fit the hyperparameters, condition on `x` and predict."""
    n, fitted_count = len(x), min(len(x), MAX_POINTS)
    pair_count = (n**2 + fitted_count**2) / 2 + n * test_count
    solver_flops = n**3 / 3 + 10 * fitted_count**3 + n**2 * test_count
    if tune:
        tuned_count = min(n, get_search_point_count(net, validate_inputs(net, x[:1]).shape[1:]))
        pair_count += _TUNING_KERNEL_COUNT * tuned_count**2 / 2
        solver_flops += _TUNING_KERNEL_COUNT * tuned_count**3 / 4
    return count_kernel_flops(net, x, pair_count) + solver_flops


def confirm_run_time(
    run: RunOptions,
    flops: float = 0,
    seconds: float = 0,
    remedy: str = "lower --train-size",
    require_capacity: Callable[[], object] = lambda: None,
) -> None:
    """End a dry run with the estimated time, and reject work of over an hour without `--yes`.

    Args:
        run: The options `--dry-run`, `--yes` and `--json` apply.
        flops: The operation count of the work.
        seconds: Additional time, such as a time limit for sampling.
        remedy: How to shorten the work, for the error message.
        require_capacity: Raises if the work fits neither in memory nor on disk.
    """
    if not (run.dry_run or cost_model.exceeds_seconds(flops, SECONDS_PER_HOUR - seconds)):
        require_capacity()
        return
    seconds += cost_model.estimate_seconds(flops)
    if run.dry_run:
        estimate = {"estimated_time": format_duration(seconds)}
        summary = estimate | {"estimated_seconds": seconds} if run.json else estimate
        output.print_summary(summary, run.json)
        raise typer.Exit
    notice = f"The estimated time is {format_duration(seconds)}."
    try:
        require_capacity()
    except WidthwiseError as error:
        if run.yes:
            raise
        raise WidthwiseError(f"{error} {notice} That also needs --yes.") from None
    if not run.yes:
        raise WidthwiseError(f"{notice} Pass --yes to continue, or {remedy}.")
    typer.echo(notice, err=True)


def fit_problem(
    inputs: CommandInputs,
    extra_flops: float = 0,
    seconds: float = 0,
    shared_noise: bool = False,
    announce: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> tuple[ScaledProblem, output.Summary]:
    """Confirm the run time, scale the data and fit the hyperparameters that are not fixed.

    Args:
        inputs: The result of `load_inputs`.
        extra_flops: The command's work beyond one prediction at infinite width.
        seconds: The command's time limits for sampling.
        shared_noise: Whether all targets have one noise variance and one scale.
        announce: Called once the run time is confirmed. It returns the context of the fit.

    Returns:
        The problem, and a summary of what was inferred and fitted.
    """
    data, network, run = inputs.options.data, inputs.options.network, inputs.options.run
    net, split, stored = inputs.net, inputs.split, inputs.stored
    x, y, test_count = split.train.x, split.train.y, len(split.test)
    assert y is not None
    create_problem = partial(
        prepare_problem,
        net,
        x,
        y,
        task=split.train.task,
        preprocess=data.preprocess,
        noise=network.noise,
        fixed=inputs.fixed,
        tune=network.tune,
        seed=run.seed,
        stored=stored,
        shared_noise=shared_noise,
    )
    if stored is None:
        problem, flops = None, count_posterior_flops(net, x, test_count, network.tune)
    else:
        # Fitting from a store is fast, and only scaled points can be looked up in it.
        problem = create_problem()
        kernel = StoreBackedKernel(net, validate_inputs(net, problem.x), stored)
        if new_count := int(
            kernel.find_missing(validate_inputs(net, problem.scaler(split.test.x), "x_test")).sum()
        ):
            split.notes.append(f"computed the kernel of {new_count:,} test points not in the store")
        solver_flops = len(x) ** 2 * (len(x) / 3 + test_count)
        flops = count_kernel_flops(net, x, len(x) * new_count) + solver_flops
    require_capacity = partial(require_solver_capacity, len(x))
    confirm_run_time(run, flops + extra_flops, seconds, require_capacity=require_capacity)
    with announce():
        problem = problem or create_problem()
    is_fitted = {
        "noise": network.noise is None,
        "readout_var": "readout_var" not in inputs.fixed,
        "other settings": network.tune,
    }
    summary = describe_problem(data.source, problem, split.schema)
    summary["fitted_by_evidence"] = [name for name in is_fitted if is_fitted[name]]
    summary |= {"test_size": test_count, "notes": split.notes}
    if network.tune:
        summary["tuning_converged"] = problem.has_converged
    if not problem.has_converged:
        output.print_warning(TUNING_FAILURE_MESSAGE)
    if stored is not None:
        summary["kernel"] = str(stored.path)
    return problem, summary


def describe_problem(source: str, problem: ScaledProblem, schema: Schema | None) -> output.Summary:
    """Return the summary entries for the training data and the fitted network."""
    return {
        "data": source,
        "target": schema and [column.name for column in schema.targets],
        "features": schema and [column.name for column in schema.features],
        "task": problem.targets.task,
        "classes": problem.targets.classes,
        "input_shape": list(problem.x.shape[1:]),
        "train_size": len(problem.x),
        "preprocess": problem.scaler.method,
        "network": output.format_network(problem.net),
        "readout_var": problem.net.readout.weight_var,
        "noise": problem.unscaled_noise,
    }
