"""The options of each command, as nested dataclasses.

The docstring of a command's dataclass is its description in `--help`.
"""

# ruff: noqa: RUF009 (each declaration returns a dataclass field)

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from widthwise.core.errors import WidthwiseError

#: The titles of the sections of `--help`, in order.
HELP_SECTIONS: list[str] = []


def _add_section(title: str) -> Callable[..., Any]:
    """Append a section to `--help`, and return the function that declares an option in it.

    That function returns a dataclass field whose metadata are Typer's keyword arguments. As in
    Typer, `default=...` makes the option required. A "{}" in `text` stands for `default`.
    """

    def declare_option(text: str, metavar: str | None = None, default: object = None) -> Any:
        metadata = {"help": text.format(default), "metavar": metavar, "rich_help_panel": title}
        return field(default=default, metadata=metadata)

    HELP_SECTIONS.append(title)
    return declare_option


_argument = _add_section("Arguments")
_data = _add_section("Data")
_columns = _add_section("Table columns")
_format = _add_section("Table format")
_network = _add_section("Network")
_width = _add_section("Finite width")
_curve = _add_section("Learning curve")
_store = _add_section("Kernel store")
_experiment = _add_section("Experiment")
_output = _add_section("Output")
_cluster = _add_section("Cluster")
_general = _add_section("General")


@dataclass(frozen=True)
class DataOptions:
    """The data and how to read them. A kernel store records these fields by name."""

    source: str = _argument(
        "A file, a directory of images with one subdirectory per class, or a data set: digits, "
        "diabetes, quadratic, mnist, fashion-mnist or cifar10.",
        "DATA",
        default=...,
    )
    target: list[str] | None = _columns(
        "The column to predict. Each option in this section takes names or numbers from 1, "
        "separated by commas, and can be repeated.",
        "COLUMN",
    )
    test: str | None = _data("The test points to predict at.", "FILE")
    labels: Path | None = _data("The targets for .npy or IDX inputs.", "FILE")
    task: str | None = _data("regression or classification. Default: inferred.")
    holdout: float | None = _data("The fraction of rows to test on. Default: 0.2 if no test data.")
    train_size: int | None = _data("The number of training points. Default: all.")
    test_size: int | None = _data("The maximum number of test points.")
    preprocess: str | None = _data(
        "Scaling: standard (default for tables), global (images), none (tokens), unit, norm or zca."
    )
    drop: list[str] | None = _columns("A column to exclude.", "COLUMN")
    keep: list[str] | None = _columns("A feature to use although it looks like an ID.", "COLUMN")
    categories: list[str] | None = _columns("A categorical column, read verbatim.", "COLUMN")
    missing: str = _format("For missing values: error (default), drop or fill.", default="error")
    decimal: str | None = _format("The decimal mark, . or ,. Default: inferred.")
    encoding: str = _format("The text encoding. Default: {}.", default="utf-8")
    date_order: str | None = _format("dmy, mdy or ymd, for dates like 01/02/24. Default: inferred.")
    header: bool | None = _format("Whether there is a header row. Default: inferred.")
    sheet: str | None = _format("The sheet to read from a workbook.", "NAME")


@dataclass(frozen=True)
class NetworkOptions:
    """The network, and which of its hyperparameters are fitted."""

    net: str | None = _network("A preset, or a TOML file of layers. Default: mlp.")
    depth: int | None = _network("The preset's number of hidden layers.")
    activation: str | None = _network("The preset's activation, such as relu.")
    vocabulary_size: int | None = _network("The number of distinct tokens, if x holds tokens.", "N")
    time: float | None = _network("The integration time of a ResNet or ODE.")
    weight_var: float | None = _network("The weight variance times the fan-in.")
    bias_var: float | None = _network("The bias variance.")
    readout_var: float | None = _network(
        "The readout variance, for standardised targets. Default: fitted."
    )
    noise: float | None = _network("The noise variance, in target units squared. Default: fitted.")
    tune: bool = _network("Fit all hyperparameters not given.", default=False)


@dataclass(frozen=True)
class WidthOptions:
    """The width that a model is fitted at."""

    width: str | None = _width(
        "A hidden width, one per layer (512,256), or infinite. Default: infinite, or the saved "
        "model's.",
        "N",
    )
    rtol: float | None = _width("The target error, in posterior deviations. Default: 0.05.")
    max_seconds: float | None = _width("The time limit for the finite width.")


@dataclass(frozen=True)
class RunOptions:
    """The options of every command."""

    seed: int = _general("The seed of the data split and of sampling. Default: {}.", default=0)
    json: bool = _output("Print the summary as one JSON object.", default=False)
    yes: bool = _general("Allow work estimated at over an hour.", default=False)
    dry_run: bool = _general("Print only the estimated time.", default=False)
    #: The names of all options that the command line gave, even with their default values.
    explicit_names: frozenset[str] = frozenset()


@dataclass(frozen=True)
class ClusterOptions:
    """The Dask cluster and the memory limit, which are active for the whole command."""

    workers: int | None = _cluster("Start N local one-core Dask workers.", "N")
    scheduler: str | None = _cluster("Use an existing Dask cluster.", "ADDRESS")
    memory: str | None = _cluster("The memory limit, workers included, such as 16GB.", "SIZE")
    tls_ca_file: Path | None = _cluster("The certificate authority of a tls:// scheduler.", "FILE")
    tls_cert: Path | None = _cluster("The client certificate for a tls:// scheduler.", "FILE")
    tls_key: Path | None = _cluster("The private key, unless --tls-cert contains it.", "FILE")

    def open_cluster(self) -> AbstractContextManager[object]:
        """Return the context in which these options are active."""
        from widthwise.core.cluster import cluster, import_cluster_dependency

        scheduler, memory, security = self.scheduler, self.memory, None
        keywords = "tls_ca_file", "tls_client_cert", "tls_client_key"
        paths = self.tls_ca_file, self.tls_cert, self.tls_key
        if files := {key: str(path) for key, path in zip(keywords, paths, strict=True) if path}:
            if self.tls_ca_file is None or self.tls_cert is None:
                raise WidthwiseError("TLS needs both --tls-ca-file and --tls-cert. Pass them.")
            if absent := [path for path in paths if path and not path.is_file()]:
                raise WidthwiseError(f"The TLS file {absent[0]} does not exist. Check its path.")
            distributed = import_cluster_dependency("distributed")
            security = distributed.Security(require_encryption=True, **files)
        return cluster(workers=self.workers, scheduler=scheduler, security=security, memory=memory)


@dataclass(frozen=True)
class ProblemOptions:
    """The options of every command that applies a network to data."""

    data: DataOptions
    network: NetworkOptions
    run: RunOptions
    requires_test_points = True


@dataclass(frozen=True)
class PredictOptions(ProblemOptions):
    """Predict a network's outputs, with error bars."""

    cluster: ClusterOptions
    finite: WidthOptions
    out: Path | None = _output("Write the predictions as CSV.", "FILE")
    with_rows: bool = _output("Always write each point's row in its source.", default=False)
    report: Path | None = _output("Write a self-contained HTML report.", "FILE")
    save: Path | None = _output("Save the fitted model.", "FILE")
    model: Path | None = _network("Load a saved model, and predict at all of DATA.", "FILE")
    kernel: Path | None = _store("Read the kernel that `widthwise kernel` wrote.", "STORE")


@dataclass(frozen=True)
class FitOptions(ProblemOptions):
    """Fit all the training data, and save the model."""

    cluster: ClusterOptions
    finite: WidthOptions
    save: Path = _output("The model file to write, for predict --model.", "FILE", default=...)
    requires_test_points = False


@dataclass(frozen=True)
class KernelOptions(ProblemOptions):
    """Compute a kernel into a store. Run it again to resume."""

    cluster: ClusterOptions
    out: Path = _store("The Zarr store to write or to resume.", "STORE", default=...)
    kind: str = _store("nngp (default), which predict needs, or ntk.", default="nngp")
    chunk: int | None = _store("A new store's tile size. Default: chosen by the network's cost.")
    requires_test_points = False


@dataclass(frozen=True)
class CompareOptions(ProblemOptions):
    """Measure the theory's error against the finite network."""

    cluster: ClusterOptions
    width: list[str] | None = _width("A hidden width, or several: 64,256. Default: 512.", "N")
    method: str = _width("sampler (default), or langevin to train.", default="sampler")
    rtol: float | None = _width("The target standard error, in posterior standard deviations.")
    max_seconds: float | None = _width("The time limit for each width.")
    plot: Path = _output("The plot. Default: {}.", "FILE", Path("widthwise-compare.png"))
    report: Path | None = _output("Write a self-contained HTML report.", "FILE")


@dataclass(frozen=True)
class RequiredWidthOptions(ProblemOptions):
    """Estimate the width from which the network is near its GP."""

    cluster: ClusterOptions
    tolerance: float = _width(
        "The RMS distance from the GP's mean, in posterior deviations. Default: {}.", default=0.1
    )
    rtol: float = _width("The relative error of that distance. Default: {}.", default=0.05)
    max_seconds: float | None = _width("The time limit after the fit. Default: 150.")
    plot: Path = _output("The plot. Default: {}.", "FILE", Path("widthwise-required-width.png"))


@dataclass(frozen=True)
class LearningCurveOptions(ProblemOptions):
    """Plot error and finite-width effects against training size."""

    sizes: list[str] | None = _curve("Training sizes: 10,100. Default: seven, up to all rows.", "N")
    method: str = _curve("draws, equivalent-kernel or both (default).", default="both")
    draws: int = _curve("The number of random training sets per size. Default: {}.", default=4)
    no_correction: bool = _width("Skip the finite-width correction, for speed.", default=False)
    max_seconds: float = _width("The time limit for all corrections. Default: {}.", default=60)
    plot: Path = _output("The plot. Default: {}.", "FILE", Path("widthwise-learning-curve.png"))


@dataclass(frozen=True)
class ReproduceOptions:
    """Reproduce the two papers' figures, and test their claims."""

    run: RunOptions
    cluster: ClusterOptions
    name: str | None = _argument("An experiment, or all. Omit it to list them.", "[NAME]")
    scale: str = _experiment("The problem size: quick, default or paper.", default="default")
    out: Path = _output("The directory. Default: {}.", "DIRECTORY", Path("widthwise-figures"))
    mnist: str = _data("A local copy of MNIST. Default: downloaded.", "FILE", "mnist")
    cifar10: str = _data("A local copy of CIFAR-10. Default: downloaded.", "FILE", "cifar10")
    redraw: bool = _experiment("Evaluate and plot saved results, without measuring.", default=False)
