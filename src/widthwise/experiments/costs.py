"""The CPU time that would resolve an unresolved claim, extrapolated from the measured runs."""

import math
from collections.abc import Iterable

from widthwise.experiments.statistics import Results
from widthwise.experiments.verdicts import MARGIN, UNRESOLVED, ClaimResult
from widthwise.mcmc.diagnostics import MAX_R_HAT

# The distance to reach between a measurement and the nearest limit of its range, in standard
# errors. At exactly `MARGIN`, half of the longer runs would still be unresolved.
_TARGET_MARGIN = MARGIN + 1


def add_sampling_cost(result: ClaimResult, runs: Iterable[Results]) -> ClaimResult:
    """Return `result` with the cost of repeating `runs` with enough samples for a verdict.

    The squared error is taken to fall as 1 / time, and the measurement to stay where it is.
    """
    factor = 1.0
    if result.value is not None and result.error is not None:
        limits = (limit for limit in (result.low, result.high) if limit is not None)
        gap = min(abs(result.value - limit) for limit in limits)
        factor = (_TARGET_MARGIN * result.error / gap) ** 2 if gap else math.inf
    return add_cost(result, sum(extrapolate_core_seconds(run, factor) for run in runs))


def add_cost(result: ClaimResult, core_seconds: float) -> ClaimResult:
    """Return `result` with this cost, if it is unresolved and the cost is finite."""
    if result.verdict != UNRESOLVED or not math.isfinite(core_seconds):
        return result
    return result._replace(extrapolated_core_seconds=core_seconds)


def extrapolate_core_seconds(run: Results, factor: float = 1.0) -> float:
    """Return the CPU time of a run that has mixed, and is at least `factor` times as long as `run`.

    The result is NaN for a row of format 1, which has no "core_seconds".
    """
    if not run.get("mixed", True):
        # R-hat² − 1 falls as 1 / steps. It saturates far from equilibrium, so a row can state a
        # larger factor.
        mixing_factor = (run["r_hat"] ** 2 - 1) / (MAX_R_HAT**2 - 1)
        factor = max(factor, mixing_factor, run.get("mixing_factor", 1.0))
    return run.get("core_seconds", math.nan) * max(factor, 1.0)
