"""The command line's entry point: from arguments to a command's options and its function."""

import gc
import logging
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, is_dataclass
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from widthwise.cli import options
from widthwise.cli.interrupts import exit_on_interrupt
from widthwise.core.cache import enable_compilation_cache
from widthwise.core.errors import WidthwiseError

#: Each command's options and function. The function is imported only when the command runs, so that
#: `--help` and usage errors do not import JAX or NumPy.
COMMANDS: dict[str, tuple[type, str]] = {
    "predict": (options.PredictOptions, "prediction:run_predict"),
    "fit": (options.FitOptions, "prediction:run_fit"),
    "kernel": (options.KernelOptions, "prediction:run_kernel"),
    "compare": (options.CompareOptions, "analysis:run_compare"),
    "required-width": (options.RequiredWidthOptions, "analysis:run_required_width"),
    "learning-curve": (options.LearningCurveOptions, "analysis:run_learning_curve"),
    "reproduce": (options.ReproduceOptions, "reproduction:run_reproduce"),
}


class _GroupedHelpCommand(TyperCommand):
    """A command whose `--help` has the sections in `options.HELP_SECTIONS`.

    Typer's own panels need Rich, whose import doubles the time of `--help`.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the arguments and options to `formatter`."""
        sections = {title: list[tuple[str, str]]() for title in options.HELP_SECTIONS}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                sections[getattr(parameter, "rich_help_panel", None) or "General"].append(record)
        for title in filter(sections.get, sections):
            with formatter.section(title):
                formatter.write_dl(sections[title])


def _list_parameters(group: Any) -> Iterator[Parameter]:
    """Yield a Typer parameter for each declared field, with nested dataclasses flattened."""
    for field in fields(group):
        if is_dataclass(field.type):
            yield from _list_parameters(field.type)
        elif section := field.metadata.get("rich_help_panel"):
            declare: Any = typer.Argument if section == "Arguments" else typer.Option
            # Naming a flag suppresses its --no-NAME form.
            flags = [f"--{field.name.replace('_', '-')}"] if field.default is False else []
            info = declare(field.default, *flags, show_default=False, **field.metadata)
            yield Parameter(field.name, Parameter.KEYWORD_ONLY, default=info, annotation=field.type)


def _build_options(group: Any, values: Mapping[str, object], name: str = "") -> Any:
    """Return the nested dataclass `group` from flat `values`, or else the field `name`'s value."""
    if not (isinstance(group, type) and is_dataclass(group)):
        return values[name]
    return group(*(_build_options(field.type, values, field.name) for field in fields(group)))


def _import_command(function_name: str) -> Callable[[Any], None]:
    """Import a command's function. A new process excludes the imports from garbage collection.

    Traversing their objects, which live until exit, takes a fifth of a short command's time.
    """
    with ExitStack() as stack:
        if "jax" not in sys.modules:
            gc.disable()
            stack.callback(gc.enable)
            stack.callback(gc.freeze)
        return pkgutil.resolve_name(f"{__name__}.{function_name}")


def _create_callback(group: type, function_name: str) -> Callable[..., None]:
    """Return a command as a function with one parameter for each option, which Typer requires."""

    def run_command(context: typer.Context, **values: object) -> None:
        sources = {name: getattr(context.get_parameter_source(name), "name", "") for name in values}
        values["explicit_names"] = frozenset(key for key in values if sources[key] == "COMMANDLINE")
        given = _build_options(group, values)
        enable_compilation_cache()
        with getattr(given, "cluster", options.ClusterOptions()).open_cluster():
            _import_command(function_name)(given)

    parameters = [signature(run_command).parameters["context"], *_list_parameters(group)]
    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run_command


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print("widthwise", version("widthwise"))
        raise typer.Exit


_VERSION_OPTION = typer.Option("--version", callback=_print_version, help="Show the version.")


def _declare_global_options(version: Annotated[bool, _VERSION_OPTION] = False) -> None:
    """Predict what a neural network will output without training it."""


def build_app() -> typer.Typer:
    """Return the Typer application with all commands."""
    app = typer.Typer(
        callback=_declare_global_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, (group, function_name) in COMMANDS.items():
        register = app.command(name, cls=_GroupedHelpCommand, help=group.__doc__)
        register(_create_callback(group, function_name))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command that `arguments` give, and exit. Default: `sys.argv[1:]`."""
    # Without a terminal, as in a batch job, progress is reported as log lines.
    logger, handler = logging.getLogger("widthwise"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with exit_on_interrupt():
            build_app()(arguments, prog_name="widthwise")
    except WidthwiseError as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: Out of memory. Use fewer points, with --train-size or --test-size.")
    finally:
        logger.removeHandler(handler)
