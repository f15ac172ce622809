"""Measuring workloads in separate processes, and building the rows of the printed tables.

A workload is a function that does the untimed set-up and returns the callable to time. The callable
returns a small array, or a dictionary of them, with which results are checked.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

DIRECTORY = Path(__file__).parent
#: The packages of each environment. The modules `peers/NAME.py` and `peers/NAME_*.py` run in NAME.
PEER_REQUIREMENTS = {
    "neural_tangents": [
        "neural-tangents==0.6.5",
        "jax==0.4.30",
        "jaxlib==0.4.30",
        "tensorflow==2.17.1",
        "tf2jax==0.3.6",
        "numpy<2",
    ],
    "pytorch": ["torch", "botorch"],
    "blackjax": ["blackjax", "numpyro"],
}
# A suffix names another environment for the same module.
PEER_REQUIREMENTS["neural_tangents-cuda"] = [*PEER_REQUIREMENTS["neural_tangents"], "jax[cuda12]"]


@dataclass(frozen=True)
class Timing:
    """The measurements of one process.

    Attributes:
        setup_seconds: The time to import and set up the workload.
        first_seconds: The time of the first call, which includes compilation.
        warm_seconds: The minimum time of the later calls, or `first_seconds` if there are none.
        peak_gb: The peak resident memory of the process or any child, in GB.
        result: What the last call returned.
    """

    setup_seconds: float
    first_seconds: float
    warm_seconds: float
    peak_gb: float
    result: np.ndarray | dict[str, np.ndarray]

    def __str__(self):
        warm, first = map(format_seconds, (self.warm_seconds, self.first_seconds))
        return warm if self.warm_seconds == self.first_seconds else f"{warm} ({first})"


class Row(NamedTuple):
    """One row of a table. `ratio` is above 1 if widthwise is better, unless the row says "over"."""

    label: str
    measured: object
    reference: object
    ratio: float | None
    target: str = ""
    meets_target: bool = True


def measure(workload, repeats=3, *, source=None, **arguments):
    """Time the first call of a workload and `repeats` more, in a new process.

    Args:
        workload: A function in `suites/`.
        repeats: The number of warm calls.
        source: A directory to import widthwise from. Default: the installed package.
        **arguments: The workload's arguments, which must be JSON values.
    """
    function = workload.__module__, workload.__name__
    return _run_worker(sys.executable, *function, repeats, arguments, source)


def measure_peer(peer, workload, repeats=3, **arguments):
    """Time the function named `workload` in `peers/<peer>.py`, in that peer's environment."""
    module, separator, suffix = peer.partition("-")
    (environment,) = (name for name in PEER_REQUIREMENTS if f"{module}_".startswith(f"{name}_"))
    python = _install_peer(environment + separator + suffix)
    return _run_worker(python, f"peers.{module}", workload, repeats, arguments)


def select_fastest(timings):
    return min(timings, key=lambda timing: timing.warm_seconds)


def require_agreement(label, timing, reference, tolerance):
    """Raise unless the two results agree to `tolerance` times the largest entry."""
    difference = np.abs(timing.result - reference.result).max() / np.abs(reference.result).max()
    if not difference <= tolerance:
        raise AssertionError(f"{label}: the results differ by a relative {difference:.1e}")


def create_ratio_row(label, measured, reference, ratio, *, minimum=None, maximum=None):
    """Return a row whose target is a `minimum` or a `maximum` of `ratio`."""
    if maximum is None:
        return Row(label, measured, reference, ratio, f"≥ {minimum:,}×", ratio >= minimum)
    return Row(label, measured, reference, ratio, f"≤ {maximum:,}×", ratio <= maximum)


def create_speedup_row(label, timing, peer_name, peer, minimum, tolerance=None):
    """Return the row that compares two warm times, and check the results if given a `tolerance`."""
    if tolerance is not None:
        require_agreement(f"{label}, against {peer_name}", timing, peer, tolerance)
    speedup = peer.warm_seconds / timing.warm_seconds
    return create_ratio_row(label, timing, f"{peer_name} {peer}", speedup, minimum=minimum)


def create_limit_row(label, value, limit, unit, text=None):
    """Return the row for a `value` that should not exceed `limit`. `text` replaces the value."""
    text = text or f"{value:.3g} {unit}"
    return create_ratio_row(label, text, f"{limit:g} {unit}", limit / value, minimum=1)


def format_seconds(seconds):
    scale, unit = (1, "s") if seconds >= 0.1 else (1e3, "ms") if seconds >= 1e-4 else (1e6, "µs")
    return f"{float(f'{scale * seconds:.3g}'):,g} {unit}"


def add_dataset_options(parser):
    parser.add_argument("--mnist", help="an .npz file with x_train, y_train, x_test and y_test")
    parser.add_argument("--cifar10", help="CIFAR-10, or a subset of it, in the same format")
    parser.add_argument("--uci", help="an .npz file with NAME_x, NAME_y and NAME_test_indices")


def _install_peer(peer):
    """Return the interpreter of a peer's virtual environment, which is created on first use."""
    directory = Path(os.environ.get("WIDTHWISE_PEERS", DIRECTORY / ".peers")) / peer
    python = directory / "bin" / "python"
    if not (directory / "ready").exists():
        subprocess.run(["uv", "venv", "-q", "--clear", "--python", "3.11", directory], check=True)
        install = ["uv", "pip", "install", "-q", "--compile-bytecode", "-p", python]
        subprocess.run([*install, *PEER_REQUIREMENTS[peer]], check=True)
        (directory / "ready").touch()
    return python


def _run_worker(python, module, function, repeats, arguments, source=None):
    request = {"module": module, "function": function, "repeats": repeats, "arguments": arguments}
    # A persistent compilation cache would hide the compilation in the first call.
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    if source is not None:
        environment["PYTHONPATH"] = str(source)
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "timing.json")
        command = [python, DIRECTORY / "worker.py", json.dumps(request), output_path]
        process = subprocess.run(command, capture_output=True, text=True, env=environment)
        if process.returncode:
            raise RuntimeError(f"{module}.{function} failed:\n{process.stderr[-3000:]}")
        fields = json.loads(output_path.read_text())
    result = fields.pop("result")
    if isinstance(result, dict):
        return Timing(**fields, result={key: np.array(value) for key, value in result.items()})
    return Timing(**fields, result=np.array(result))
