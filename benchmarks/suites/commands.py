"""Whole commands, including Python's start-up and all compilation."""

import json
import os
import subprocess
import sys
import tempfile

from harness import create_limit_row, create_ratio_row, measure

REPEATED_COMMANDS = [
    "predict diabetes",
    "predict digits --net neural-ode",
    "predict digits --activation tanh",
]


def prepare_command(line, keys=(), **paths):
    """Run `widthwise <line>`, with `paths` in place of its `{name}` fields.

    The call returns the entries `keys` of the JSON summary, or of its first width.
    """
    arguments = [argument.format(**paths) for argument in line.split()] + ["--json"] * bool(keys)

    def call():
        command = [sys.executable, "-m", "widthwise", *arguments]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        summary = json.loads(output) if keys else {}
        summary |= summary.get("widths", [{}])[0]
        return {key: summary[key] for key in keys}

    return call


def prepare_cached_command(line):
    """Run `widthwise <line>` with a compilation cache that is empty before the first call."""
    directory, run_command = tempfile.TemporaryDirectory(), prepare_command(line)
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "true"

    def call():
        os.environ["WIDTHWISE_CACHE"] = directory.name
        return run_command()

    return call


def measure_prediction(name, path, flags, max_seconds):
    """Return the timing and the row of `widthwise predict` on the dataset `name`."""
    timing = measure(
        prepare_command, 0, line=f"predict {{path}} {flags}", keys=["accuracy"], path=path
    )
    label = f"`widthwise predict {name}.npz {flags}`"
    text = f"{timing}, {timing.peak_gb:.1f} GB, accuracy {timing.result['accuracy']:.2%}"
    return timing, create_limit_row(label, timing.first_seconds, max_seconds, "s", text)


def generate_rows(options):
    for line, max_seconds in (("--help", 0.5), ("predict diabetes", 5)):
        seconds = measure(prepare_command, 2, line=line).warm_seconds
        yield create_limit_row(f"`widthwise {line}`", seconds, max_seconds, "s")
    for line in REPEATED_COMMANDS:
        timing = measure(prepare_cached_command, 1, line=line)
        label, ratio = f"`widthwise {line}`, repeated", timing.first_seconds / timing.warm_seconds
        yield create_ratio_row(label, timing, "its first run", ratio, minimum=2)
    line = "compare digits --train-size 100 --noise 0.01 --width 512"
    timing = measure(prepare_command, 0, line=line, keys=["gain"])
    gain = timing.result["gain"]
    row = create_limit_row(
        f"`widthwise {line}`", timing.first_seconds, 60, "s", f"{timing}, gain {gain:.0f}"
    )
    yield row._replace(target="≥ 1×, gain ≥ 10", meets_target=row.meets_target and gain >= 10)
    if options.mnist:
        yield measure_prediction("mnist", options.mnist, "--net neural-ode --train-size 10000", 60)[
            1
        ]
    if options.cifar10:
        flags = "--net paper-cnn --train-size 5000 --test-size 2000"
        timing, row = measure_prediction("cifar10", options.cifar10, flags, 300)
        meets_target = row.meets_target and timing.peak_gb < 2
        yield row._replace(target="≥ 1×, < 2 GB", meets_target=meets_target)
