"""Time widthwise's own workloads on a baseline source tree and on this one.

Every measurement is a new process, and the two trees alternate. A round measures each workload once
per tree, and the table has the minimum over all rounds. Ratios are this tree's value over the
baseline's, so above 1 is worse. Stochastic workloads take a fixed number of steps or samples.
"""

import argparse
import compileall
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import DIRECTORY, add_dataset_options, format_seconds, measure
from suites import (
    commands,
    convolutions,
    corrections,
    dense,
    interfaces,
    langevin,
    large,
    loading,
    sampler,
    tuning,
)

SOURCE = DIRECTORY.parent / "src"
MAX_RATIO = 1.1
COLUMNS = (
    "workload",
    "rounds",
    "warm: baseline",
    "current",
    "ratio",
    "first call: baseline",
    "current",
    "ratio",
    "with imports and set-up: ratio",
    "peak memory: ratio",
    "relative difference of results",
)


class Case(NamedTuple):
    """A workload with its arguments, and its number of warm calls in each process."""

    workload: object
    repeats: int
    arguments: dict


def list_cases(mnist, cifar10):
    """Return the cases by name. Those whose dataset is not given are omitted."""

    def case(workload, repeats, **arguments):
        return Case(workload, repeats, arguments)

    kernel, image_kernel = dense.prepare_kernel, convolutions.prepare_image_kernel
    vectors = {"n": 4000, "mnist": mnist}
    cases = {
        "dense/relu": case(kernel, 5, n=4000, depth=3),
        "dense/erf": case(kernel, 4, n=4000, depth=3, activation="erf"),
        "dense/residual-ntk": case(interfaces.prepare_residual_kernel, 4, n=3001, kind="ntk"),
        "dense/gradient": case(interfaces.prepare_jitted_kernel, 3, n=2000, gradient=True),
        "interpolation/depth-50": case(kernel, 2, depth=50, **vectors),
        "interpolation/tanh": case(kernel, 2, depth=3, activation="tanh", **vectors),
        "ode/relu": case(kernel, 2, preset="neural_ode", bias_var=0.1, **vectors),
        "ode/small": case(kernel, 5, preset="neural_ode", n=50),
        "convolutions/paper": case(image_kernel, 3, name="paper", n=320),
        "convolutions/pooled": case(image_kernel, 2, name="pooled", n=12),
        "convolutions/myrtle": case(image_kernel, 2, name="myrtle", n=12),
        "convolutions/signals": case(interfaces.prepare_signal_kernel, 3, n=203),
        "small/kernel": case(kernel, 300, n=50, depth=3),
        "small/jit": case(interfaces.prepare_jitted_kernel, 300, n=50, gradient=False),
        "small/signals": case(interfaces.prepare_signal_kernel, 50, n=7),
        "small/posterior": case(interfaces.prepare_regression, 200, n=50, kind="nngp"),
        "small/gradient-flow": case(interfaces.prepare_regression, 100, n=50, kind="ntk"),
        "regression/posterior": case(interfaces.prepare_regression, 2, n=3001, kind="nngp"),
        "regression/gradient-flow": case(
            interfaces.prepare_regression, 2, n=1500, kind="ntk", time=100.0
        ),
        "tuning/tune": case(tuning.prepare_tuning, 2, n=1000),
        "estimators/small": case(interfaces.prepare_estimator, 30, n=50),
        "estimators/regressor": case(interfaces.prepare_estimator, 2, n=2000),
        "estimators/classifier": case(tuning.prepare_classifier, 2, n=300),
        "corrections/quadratic": case(corrections.prepare_exact, 20, activation="square", n=110),
        "corrections/relu": case(corrections.prepare_exact, 2, activation="relu", n=40),
        "corrections/sampled": case(corrections.prepare_sampled, 2, n=110, samples=500_000),
        "corrections/deep": case(corrections.prepare_deep_correction, 1, n=120, samples=4096),
        "sampler/relu": case(sampler.prepare_fixed_steps, 1, name="relu", steps=60),
        "sampler/deep": case(sampler.prepare_fixed_steps, 1, name="deep", steps=100),
        "sampler/cnn": case(sampler.prepare_fixed_steps, 1, name="cnn", steps=100),
        "langevin/four-chains": case(
            langevin.prepare_langevin, 2, width=200, steps=16_384, chains=4
        ),
        "langevin/one-chain": case(langevin.prepare_langevin, 2, width=1000, steps=2048, chains=1),
        "loading/long": case(loading.prepare_dry_run, 2, row_count=200_000, column_count=20),
        "loading/wide": case(loading.prepare_dry_run, 2, row_count=200, column_count=4000),
        "stores/dense": case(large.prepare_store, 2, n=4000, convolutional=False),
        "stores/cnn": case(large.prepare_store, 2, n=512, convolutional=True),
        "stores/out-of-core": case(large.prepare_solve, 0, n=9000, memory=800_000_000),
        "commands/help": case(commands.prepare_command, 5, line="--help"),
        "commands/diabetes": case(
            commands.prepare_command, 1, line="predict diabetes", keys=["r2"]
        ),
    }
    for name, path, flags in (
        ("mnist", mnist, "--net neural-ode --train-size 2000 --test-size 1000"),
        ("cifar10", cifar10, "--net paper-cnn --train-size 400 --test-size 200"),
    ):
        if path:
            line = f"predict {{path}} {flags}"
            cases[f"commands/{name}"] = case(
                commands.prepare_command, 0, line=line, keys=["accuracy"], path=path
            )
    return cases


class CaseTimings:
    """All timings of one case, on the baseline and on the current tree."""

    def __init__(self, case):
        self.case, self.baseline, self.current = case, [], []

    def measure_round(self, baseline_source):
        workload, repeats, arguments = self.case
        trees = [(baseline_source, self.baseline), (SOURCE, self.current)]
        # Reversing the order in every other round cancels drift in the machine's speed.
        for source, timings in reversed(trees) if len(self.baseline) % 2 else trees:
            timings.append(measure(workload, repeats, source=source, **arguments))

    def compare(self, *fields):
        """Return both trees' minima of the sum of these `Timing` fields, and their ratio."""
        baseline, current = (
            min(sum(getattr(timing, field) for field in fields) for timing in timings)
            for timings in (self.baseline, self.current)
        )
        return baseline, current, current / baseline

    @property
    def worst_ratio(self):
        return max(self.compare("warm_seconds")[2], self.compare("first_seconds")[2])

    def format_row(self, name):
        cells = [name, str(len(self.current))]
        for field in ("warm_seconds", "first_seconds"):
            *seconds, ratio = self.compare(field)
            cells += [*map(format_seconds, seconds), format_ratio(ratio)]
        cells.append(format_ratio(self.compare("setup_seconds", "first_seconds")[2]))
        cells.append(format_ratio(self.compare("peak_gb")[2]))
        cells.append(format_difference(self.baseline[0].result, self.current[0].result))
        return f"| {' | '.join(cells)} |"


def format_ratio(ratio):
    return f"**{ratio:.2f}**" if ratio > MAX_RATIO else f"{ratio:.2f}"


def format_difference(baseline, current):
    """Return the largest difference between two results, relative to the largest entry."""
    if isinstance(baseline, dict):
        return ", ".join(f"{k} {format_difference(baseline[k], current[k])}" for k in baseline)
    return f"{np.abs(current - baseline).max() / np.abs(baseline).max():.0e}"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="the baseline's src directory")
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="a case, such as dense/relu, or a group, such as dense",
    )
    add_dataset_options(parser)
    parser.add_argument("--list", action="store_true", help="print the names of the cases")
    parser.add_argument("--rounds", type=int, default=3, help="the maximum. Default: 3")
    parser.add_argument(
        "--max-minutes",
        type=float,
        default=15,
        help="the limit for repeating cases after the first round. Default: 15",
    )
    options = parser.parse_intermixed_args()
    if not (options.baseline / "widthwise" / "__init__.py").exists():
        parser.error(f"{options.baseline} does not contain the package widthwise")
    cases = list_cases(options.mnist, options.cifar10)
    selectors = {name: {name, name.split("/")[0]} for name in cases}
    if unknown := set(options.names).difference(*selectors.values()):
        parser.error(f"no case or group named {', '.join(unknown)}; see --list")
    names = [name for name in cases if not options.names or selectors[name] & set(options.names)]
    return options, {name: cases[name] for name in names}


def main():
    options, cases = parse_options()
    if options.list:
        print(*cases, sep="\n")
        return
    baseline, deadline = options.baseline.resolve(), time.monotonic() + 60 * options.max_minutes
    for source in (baseline, SOURCE):
        # Otherwise only a tree without bytecode would compile its source in every process.
        compileall.compile_dir(source, quiet=1)
    results = {name: CaseTimings(case) for name, case in cases.items()}
    for index in range(options.rounds):
        # If time runs out, the repetitions have gone to the cases that look slowest.
        order = (
            sorted(results, key=lambda name: -results[name].worst_ratio) if index else [*results]
        )
        for name in order:
            if index and time.monotonic() > deadline:
                break
            try:
                results[name].measure_round(baseline)
                print(results[name].format_row(name), file=sys.stderr, flush=True)
            except RuntimeError as error:
                print(f"{name}: {error}", file=sys.stderr)
                del results[name]
    print(f"\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    print(*(timings.format_row(name) for name, timings in results.items()), sep="\n")
    if failed := [name for name in cases if name not in results]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
