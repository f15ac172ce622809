"""Help texts and usage errors."""

import re
import subprocess
import sys

import pytest

from tests.cli.helpers import run_command
from widthwise.cli import COMMANDS


@pytest.mark.parametrize(("option", "status"), [("--help", 0), ("--unknown", 2)])
def test_help_and_usage_errors_import_no_numerical_library(option, status):
    code = (
        "import sys, atexit; from widthwise.cli import main;"
        "atexit.register(lambda: print({'jax', 'numpy', 'sklearn'} & set(sys.modules)));"
        f"main(['predict', {option!r}])"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == status and process.stdout.endswith("set()\n")


def get_help_sections(command):
    """Return the names of the options in each section of a command's help."""
    parts = re.split(r"(?m)^([\w ]+):$", run_command(command, "--help").out)[1:]
    return {
        title: re.findall(r"(?m)^  (?:-h, )?(--[\w-]+)", text)
        for title, text in zip(parts[::2], parts[1::2], strict=True)
    }


def test_help_groups_the_options_by_topic():
    sections = get_help_sections("predict")
    assert sections["Table columns"] == ["--target", "--drop", "--keep", "--categories"]
    assert sections["Finite width"] == ["--width", "--rtol", "--max-seconds"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_specific_option_has_a_topic(command):
    assert get_help_sections(command)["General"] == ["--seed", "--yes", "--dry-run", "--help"]
