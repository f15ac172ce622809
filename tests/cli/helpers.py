"""Running the command line in this process, and writing its input files."""

import contextlib
import csv
import io
import json
from typing import NamedTuple

from widthwise.cli import main


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def run_command(*arguments):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as error:
            status = error.code or 0
    if isinstance(status, str):
        # The interpreter prints a message that is passed to sys.exit, and exits with status 1.
        print(status, file=err)
        status = 1
    return CommandResult(status, out.getvalue(), err.getvalue())


def run_for_summary(*arguments):
    result = run_command(*arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def run_for_error(*arguments):
    """Return the error message of a command that must fail with one line and status 1."""
    result = run_command(*arguments)
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1), result
    return result.err


def write_csv(path, **columns):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))
