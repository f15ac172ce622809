"""A command's output: the printed summary, warnings and CSV files."""

import csv
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import typer

from widthwise.core.atomic import write_atomically
from widthwise.core.errors import WidthwiseError
from widthwise.layers.network import Sequential
from widthwise.layers.serialization import describe
from widthwise.report.formatting import format_label, format_value

#: The JSON object that `--json` prints. Its keys are part of the public interface.
Summary = dict[str, Any]

# Text that a spreadsheet would evaluate. The lookahead excludes negative numbers.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r])")
_MAX_PRINTED_LAYERS = 12
_INCREMENTAL_LABEL_WIDTH = 20
_DEFAULT_FACTOR = ("width_factor", 1)
_MAX_PREVIEW_ROWS, _MAX_PREVIEW_COLUMNS = 5, 12


def print_summary(summary: Summary, as_json: bool) -> None:
    """Print `summary` as one JSON object, or else one line for each value that is not None."""
    if as_json:
        typer.echo(json.dumps(summary, default=lambda value: np.asarray(value).tolist()))
        return
    for line in _format_summary(summary, max(len(format_label(key)) for key in summary) + 2):
        typer.echo(line)


def _format_summary(summary: Summary, label_width: int) -> list[str]:
    return [
        f"{format_label(key):{label_width}}{format_value(entry)}"
        for key, value in summary.items()
        for entry in (value if key == "notes" else [value])
        if entry is not None
    ]


class IncrementalOutput:
    """Prints the parts of a long command's result as they become known.

    With `as_json` they go to standard error, so that standard output is one JSON object.
    """

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._printed_keys: set[str] = set()

    def print_text(self, text: str) -> None:
        """Print `text` at once."""
        typer.echo(text, err=self._as_json)

    def print_entries(self, summary: Summary) -> None:
        """Print the entries of `summary` that earlier calls have not printed."""
        new = {key: value for key, value in summary.items() if key not in self._printed_keys}
        self._printed_keys.update(new)
        for line in _format_summary(new, _INCREMENTAL_LABEL_WIDTH):
            self.print_text(line)


def print_warning(message: str) -> None:
    """Print `message` to standard error."""
    typer.secho(f"WARNING: {message}", err=True, fg="red", bold=True)


def print_preview(columns: Sequence[tuple[str, Sequence[object]]]) -> None:
    """Print the first rows and columns of a table of predictions."""
    shown = [(name, *values[:_MAX_PREVIEW_ROWS]) for name, values in columns[:_MAX_PREVIEW_COLUMNS]]
    cells = [list(map(format_value, column)) for column in shown]
    aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
    typer.echo("\n" + "\n".join("  ".join(row) for row in zip(*aligned, strict=True)))
    typer.echo(f"--out FILE.csv writes all {len(columns[0][1]):,} predictions.")


def format_network(net: Sequential) -> str:
    """Return the layers and their hyperparameters on one line."""
    return _format_layers(describe(net))


def _format_layers(layers: list[dict[str, Any]]) -> str:
    def format_argument(name: str, value: Any) -> str:
        if name == "layers":
            return _format_layers(value)
        if isinstance(value, dict):
            return f"{name}={_format_layers([value])}"
        return f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"

    parts = []
    for layer in layers:
        shown = [item for item in layer.items() if item[0] != "layer" and item != _DEFAULT_FACTOR]
        arguments = ", ".join(format_argument(name, value) for name, value in shown)
        parts.append(f"{layer['layer']}({arguments})" if arguments else layer["layer"])
    if len(parts) > _MAX_PRINTED_LAYERS:
        parts[4:-2] = [f"{len(parts) - 6} more layers"]
    return " > ".join(parts)


def validate_output_paths(outputs: Iterable[Path | None], *inputs: Path | str | None) -> None:
    """Raise if an output is not writable, or would overwrite an input or another output."""
    sources = [Path(source) for source in inputs if source and Path(source).exists()]
    seen = set()
    for path in filter(None, outputs):
        resolved = path.resolve()
        for source in sources:
            if resolved.exists() and resolved.samefile(source):
                raise WidthwiseError(f"Writing {path} would overwrite an input. Use another name.")
            require_outside_directory(path, source)
        if resolved in seen:
            raise WidthwiseError(f"Two outputs are both named {path}. Give each its own name.")
        if resolved.exists() and not resolved.is_file():
            raise WidthwiseError(f"Cannot write {path}: it is not a regular file.")
        if not (parent := resolved.parent).is_dir() or not os.access(parent, os.W_OK):
            raise WidthwiseError(f"Cannot write {path}: {parent} is not a writable directory.")
        seen.add(resolved)


def require_outside_directory(output: Path, source: Path) -> None:
    """Raise if `source` is a directory that contains `output`."""
    if source.is_dir() and output.resolve().is_relative_to(source.resolve()):
        raise WidthwiseError(f"{output} is inside the input {source}. Write it elsewhere.")


def write_table(path: Path, columns: Sequence[tuple[str, Iterable[object]]]) -> None:
    """Write named columns atomically as CSV, or tab-separated if `path` ends in .tsv."""
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    names, values = zip(*columns, strict=True)
    with write_atomically(path) as new, open(new, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerows(map(_escape_formula, row) for row in (names, *zip(*values, strict=True)))


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
