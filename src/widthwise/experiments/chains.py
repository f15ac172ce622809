"""Running a finite network's Markov chains within an experiment, and summarising the run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

import widthwise as ww
from widthwise.core.cost_model import COMPILATION_FLOPS, LAYER_OVERHEAD_FLOPS
from widthwise.experiments.problems import NOISE, RegressionProblem
from widthwise.experiments.runner import ExperimentContext
from widthwise.experiments.statistics import Results, jackknife
from widthwise.mcmc.api import reraise_interrupt
from widthwise.mcmc.diagnostics import Diagnostics

# Gelman and Rubin's threshold. Errors here come from the variation between long segments of the
# chains, so they do not need the large effective sample size that `Run.converged` also requires.
_MAX_R_HAT = 1.1
#: Compiling and warming up one run.
STARTUP_FLOPS = 8 * COMPILATION_FLOPS
#: The time of a CNN's gradient over that of its forward pass.
PASSES_PER_GRADIENT = 2.5


def run_chains(
    method: Callable[..., ww.Run],
    problem: RegressionProblem,
    context: ExperimentContext,
    **options: Any,
) -> ww.Run:
    """Call `ww.train` or `ww.sample` with the context's seed and checkpoint."""
    options |= {"seed": context.seed, "checkpoint": context.checkpoint_path}
    return reraise_interrupt(method(*problem[:4], **options))


def train_network(problem: RegressionProblem, context: ExperimentContext, **options: Any) -> ww.Run:
    """Run `ww.train` with the paper's noise, in float32, whose rounding is far below that noise."""
    return run_chains(ww.train, problem, context, noise=NOISE, dtype=np.float32, **options)


def estimate_training_flops(width: int, total_steps: int) -> float:
    """Return the cost of training on the quadratic problem, for steps summed over chains."""
    # The measured time of a unit is about 2.5 times as long at width 1,024 as at 256.
    unit_flops = 1.5e4 * float(np.clip(width / 400, 1, 2.5))
    return STARTUP_FLOPS + total_steps * (10 * LAYER_OVERHEAD_FLOPS + unit_flops * width)


def jackknife_chains(
    run: ww.Run, statistic: Callable[[Diagnostics], ArrayLike]
) -> Float[np.ndarray, "*shape 2"]:
    """Return a statistic of the run's diagnostics, with its jackknife error over chains."""

    def evaluate_subset(chains: np.ndarray) -> ArrayLike:
        traces = {name: trace[chains] for name, trace in run.traces.items()}
        return statistic(replace(run.diagnostics, traces=traces))

    return jackknife(evaluate_subset, np.arange(len(run.params)))


def summarize_convergence(run: ww.Run) -> Results:
    """Return the entries "r_hat", "mixed" and "converged" of a run's row."""
    r_hat = min(run.diagnostics.r_hat, 1e9)  # JSON has no infinity.
    return {"r_hat": r_hat, "mixed": r_hat < _MAX_R_HAT, "converged": run.converged}


def compute_distance(run: ww.Run, values: Float[np.ndarray, " n_test *outputs"]) -> ww.Measured:
    """Return the run's mean squared distance from exact values, without its sampling bias."""
    zero = np.zeros_like(values)
    return ww.distance(run, ww.Prediction(values, zero, zero, zero, method="exact", noise=0.0))
