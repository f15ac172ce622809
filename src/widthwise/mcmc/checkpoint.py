"""The state of a run, and the file from which it resumes exactly where it stopped."""

import hashlib
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from widthwise.core import archive
from widthwise.core.errors import WidthwiseError
from widthwise.core.precision import use_precision
from widthwise.mcmc.history import ChainHistory
from widthwise.mcmc.preconditioner import Preconditioner
from widthwise.mcmc.problem import FiniteProblem
from widthwise.mcmc.transition import DrawAverage

FORMAT_VERSION = 3
# The file's key for each of these settings. Format 1 lacks "fraction".
_SETTINGS_KEYS = {"step_size": "step", "restart_count": "restarts", "target_stiffness": "fraction"}
_HISTORY_KEYS = {
    "blocks_per_batch": "batch_length",
    "block_count": "blocks",
    "trace_stride": "stride",
    "draw_count": "draws",
}
# The interval between saves is at least this long, and this multiple of the time that one takes.
_MIN_INTERVAL_SECONDS, _MIN_INTERVAL_RATIO = 1.0, 30


class RunState(NamedTuple):
    """Everything that determines how a run continues."""

    #: An instance of the algorithm's `settings_type`, or None if warm-up must be repeated.
    settings: Any
    draws_per_block: int
    thinning: int
    chain_states: list[PyTree]
    history: ChainHistory


class Checkpoint:
    """A checkpoint file for one run.

    Args:
        path: The file, which need not exist yet.
        problem: The run's problem.
        options: The other values that must match for this run to continue the stored one.
    """

    def __init__(
        self, path: str | os.PathLike[str], problem: FiniteProblem, options: list[object]
    ) -> None:
        self._path, self._next_save_time = Path(path), 0.0
        digest = hashlib.sha256(repr([problem.widths, options]).encode())
        for array in map(np.ascontiguousarray, jax.tree.leaves(problem)):
            digest.update(repr((array.shape, array.dtype.name)).encode() + array.tobytes())
        self._fingerprint = digest.hexdigest()
        # Functions have no stable name, so they are compared by their values at fixed parameters.
        with use_precision(problem.x.dtype):
            params = problem.draw_params(np.random.default_rng(0))
            self._observed = problem.observe(params) if problem.observe else ()
            probes = [problem.compute_loss(params), *jax.tree.leaves(self._observed)]
        self._probe = np.concatenate([np.ravel(probe) for probe in probes]).astype(np.float64)

    def save(self, state: RunState, force: bool = False) -> None:
        """Write `state` atomically, unless the last save was recent and `force` is false."""
        start = time.monotonic()
        if start < self._next_save_time and not force:
            return
        history = state.history
        leaves = jax.tree.leaves((state.chain_states, history.batches, history.partial_batch))
        arrays = {f"array/{index}": leaf for index, leaf in enumerate(leaves)}
        arrays |= {f"trace/{name}": rows for name, rows in history.traces.items()}
        arrays["probe"] = self._probe
        settings = state.settings._asdict()
        if preconditioner := settings.pop("preconditioner", None):
            arrays |= {f"axes/{index}": axes for index, axes in enumerate(preconditioner.axes)}
            arrays["curvatures"] = preconditioner.curvatures
        header = {
            "fingerprint": self._fingerprint,
            "settings": {_SETTINGS_KEYS.get(name, name): value for name, value in settings.items()},
            "draws": state.draws_per_block,
            "thin": state.thinning,
            "counts": {key: getattr(history, name) for name, key in _HISTORY_KEYS.items()},
        }
        archive.write_archive(self._path, "checkpoint", FORMAT_VERSION, header, arrays)
        interval = max(_MIN_INTERVAL_SECONDS, _MIN_INTERVAL_RATIO * (time.monotonic() - start))
        self._next_save_time = start + interval

    def load(self, settings_type: type, example_states: list[PyTree]) -> RunState | None:
        """Return the stored state, or None if there is no file.

        Args:
            settings_type: The class of the algorithm's settings.
            example_states: Chain states with the tree structure of the stored ones.

        Raises:
            WidthwiseError: The file is corrupt, or belongs to another run.
        """
        if not self._path.exists():
            return None
        header, arrays = archive.read_archive(self._path, "checkpoint", FORMAT_VERSION)
        probe = arrays["probe"]
        if not (
            header["fingerprint"] == self._fingerprint
            and probe.shape == self._probe.shape
            and np.allclose(probe, self._probe, rtol=1e-4, atol=0, equal_nan=True)
        ):
            raise WidthwiseError(
                f"{self._path} belongs to a run with another network, data, width, noise, seed or "
                "other setting. It was left untouched: pass the same arguments, or another path."
            )
        counts = {name: header["counts"][key] for name, key in _HISTORY_KEYS.items()}
        batch_count, partial_size = divmod(counts["block_count"], counts["blocks_per_batch"])
        batch = DrawAverage(0, 0, 0, 0, self._observed)
        # Before format 3, a sampler's state was its hidden weights and three other arrays.
        is_earlier_sampler = "move" in header["settings"]
        states = [(s.position.hidden, 0, 0, 0) if is_earlier_sampler else s for s in example_states]
        structure: Any = jax.tree.structure(
            (states, (batch,) * batch_count, batch if partial_size else None)
        )
        leaves = [arrays[f"array/{index}"] for index in range(structure.num_leaves)]
        states, batches, partial_batch = jax.tree.unflatten(structure, leaves)
        traces = {k.removeprefix("trace/"): v for k, v in arrays.items() if k.startswith("trace/")}
        # Nor was there a trace of draws. Those of training are its outputs.
        if "outputs" in traces:
            traces.setdefault("draws", traces["outputs"] * (np.nan if is_earlier_sampler else 1))
        history = ChainHistory(batches, partial_batch, traces=traces, **counts)
        if is_earlier_sampler:
            pairs = zip(example_states, states, strict=True)
            states = [s._replace(position=s.position._replace(hidden=old[0])) for s, old in pairs]
            return RunState(None, header["draws"], header["thin"], states, history)
        names = {key: name for name, key in _SETTINGS_KEYS.items()}
        settings = {names.get(key, key): value for key, value in header["settings"].items()}
        if "curvatures" in arrays:
            axes = [values for key, values in arrays.items() if key.startswith("axes/")]
            settings["preconditioner"] = Preconditioner(axes, arrays["curvatures"])
        return RunState(settings_type(**settings), header["draws"], header["thin"], states, history)
