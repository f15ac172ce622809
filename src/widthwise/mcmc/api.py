"""The public functions that find a finite network's posterior, by sampling or by training."""

import math
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import PyTree
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core import validation
from widthwise.core.cost_model import COMPILATION_FLOPS, estimate_seconds
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import StoppingCriterion
from widthwise.core.precision import use_precision, validate_dtype
from widthwise.core.progress import track_progress, track_subtask
from widthwise.core.resources import get_core_count, limit_blas_threads
from widthwise.core.results import Width
from widthwise.layers.inputs import Inputs
from widthwise.layers.network import Sequential
from widthwise.mcmc.checkpoint import Checkpoint
from widthwise.mcmc.diagnostics import compile_estimators
from widthwise.mcmc.langevin import LangevinTraining
from widthwise.mcmc.problem import FiniteProblem, create_finite_problem
from widthwise.mcmc.results import NetworkDraws, Run, StepBias
from widthwise.mcmc.run_loop import RunLoop
from widthwise.mcmc.sampler import Sampler
from widthwise.mcmc.transition import ChainAlgorithm

TRAINING_RTOL, SAMPLING_RTOL = 0.02, 0.01
_CHAIN_COUNT, _MAX_CHAIN_COUNT = 4, 1024
# The typical part of a run that warm-up takes, and its compilation in small functions.
_WARM_UP_FRACTION, _COMPILATION_COUNT = 0.3, 4


def sample(
    net: Sequential,
    x: ArrayLike | Inputs,
    y: ArrayLike,
    x_test: ArrayLike | Inputs,
    *,
    width: Width,
    noise: ArrayLike,
    chains: int = 4,
    steps: int | None = None,
    rtol: float | None = None,
    max_seconds: float | None = None,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    observe: Callable[[PyTree], PyTree] | None = None,
    dtype: DTypeLike = np.float64,
) -> Run:
    """Sample the Bayesian posterior of a finite network by Markov chain Monte Carlo.

    The readout is integrated out. The hidden weights follow Hamiltonian Monte Carlo, or
    preconditioned Crank–Nicolson proposals if the network has no gradient. Every step passes a
    Metropolis test, unless the problem is too large for that. The step size's bias is then
    measured, and counted in the standard errors. `train` reaches the same distribution, more
    slowly. The run stops at the first of `rtol`, `steps` and `max_seconds` that it reaches.

    Args:
        net: The network. It must end with a `Dense` readout.
        x: The training inputs, of shape (n, features) or (n, *positions, channels), or `ww.Inputs`.
        y: The training targets, of shape (n,) or (n, outputs).
        x_test: The test inputs, of shape (n_test, ...) with the other axes of `x`.
        width: The number of units or channels: one integer, or one for each hidden layer.
        noise: The variance σ² of the observation noise, in the units of `y` squared. An array of
            shape (n,) gives one for each point.
        chains: The number of independent chains, from 1 to 1024. They run on all cores, or on the
            active cluster. Default: 4.
        steps: The number of steps of each chain after warm-up, rounded up to a multiple of the
            block size. Default: None, for no limit.
        rtol: Stop once the run has converged and every mean's standard error is at most this
            fraction of its posterior standard deviation. Default: 0.01, unless `steps` is given.
        max_seconds: Stop after about this wall time, in seconds. Without it and without `steps`, a
            fixed amount of work, about two minutes on two cores, is the limit. Default: None.
        seed: A non-negative integer that determines the result, unless `max_seconds` ends the run.
            Default: 0.
        checkpoint: The path of a file that the run saves to periodically, and resumes from if it
            exists. Only `rtol`, `steps` and `max_seconds` may differ on resuming. Default: None.
        observe: A JAX function of the parameters, as `net.apply` takes them, that returns a pytree
            of arrays. Its average is `Run.observed`. Default: None.
        dtype: The precision of the chains and the results, float64 or float32. Default: float64.

    Returns:
        The posterior mean and variance at `x_test`, with their standard errors and the convergence
        diagnostics. A run that reaches a limit before it converges has `converged` false. After
        Ctrl-C, the result holds the draws so far and has `interrupted` true.

    Raises:
        WidthwiseError: An argument is invalid, the chains do not fit in memory, `noise` is too
            small for `dtype`, `max_seconds` is too short for a few steps, or `checkpoint` is
            corrupt or belongs to another run.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> run = ww.sample(ww.mlp(), x, y, x[:2], width=8, noise=0.1, steps=512)
        >>> run.converged, np.allclose(run.mean, [0.85, -0.07], atol=0.05)
        (True, True)
    """
    criterion = _create_criterion(rtol, SAMPLING_RTOL, steps, max_seconds)
    create_problem = partial(create_finite_problem, net, x, y, x_test, width, noise, observe)
    return _run_chains(Sampler, create_problem, criterion, chains, seed, checkpoint, dtype)[0]


def train(
    net: Sequential,
    x: ArrayLike | Inputs,
    y: ArrayLike,
    x_test: ArrayLike | Inputs,
    *,
    width: Width,
    noise: ArrayLike,
    chains: int = 4,
    steps: int | None = None,
    step_size: float | None = None,
    step_scale: float = 1.0,
    rtol: float | None = None,
    max_seconds: float | None = None,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    observe: Callable[[PyTree], PyTree] | None = None,
    dtype: DTypeLike = np.float64,
) -> Run:
    """Train a finite network by Langevin dynamics, and average its output after burn-in.

    This is gradient descent on the summed squared error, with weight decay and with Gaussian noise
    at the temperature 2σ²: Eq. 1 of the finite-width paper. Its equilibrium is the posterior that
    `sample` finds, up to a bias from the step size, which `step_bias` measures. The run stops at
    the first of `rtol`, `steps` and `max_seconds` that it reaches.

    Args:
        net: The network. It must end with a `Dense` readout.
        x: The training inputs, of shape (n, features) or (n, *positions, channels), or `ww.Inputs`.
        y: The training targets, of shape (n,) or (n, outputs).
        x_test: The test inputs, of shape (n_test, ...) with the other axes of `x`.
        width: The number of units or channels: one integer, or one for each hidden layer.
        noise: The variance σ² of the observation noise, in the units of `y` squared. An array of
            shape (n,) gives one for each point.
        chains: The number of independent chains, from 1 to 1024. They run on all cores, or on the
            active cluster. Default: 4.
        steps: The number of steps of each chain after warm-up, rounded up to a multiple of the
            block size. Default: None, for no limit.
        step_size: One dt for all weights, with the paper's Euler–Maruyama update. Default: None,
            which chooses a stable dt for each layer and uses the Leimkuhler–Matthews update.
        step_scale: A factor on the step size, whether given or chosen. Default: 1.
        rtol: Stop once the run has converged and every mean's standard error is at most this
            fraction of its posterior standard deviation. Default: 0.02, unless `steps` is given.
            A value below 0.02 also reduces the chosen step size.
        max_seconds: Stop after about this wall time, in seconds. Without it and without `steps`, a
            fixed amount of work, about two minutes on two cores, is the limit. Default: None.
        seed: A non-negative integer that determines the result, unless `max_seconds` ends the run.
            Default: 0.
        checkpoint: The path of a file that the run saves to periodically, and resumes from if it
            exists. Only `rtol`, `steps` and `max_seconds` may differ on resuming. Default: None.
        observe: A JAX function of the parameters, as `net.apply` takes them, that returns a pytree
            of arrays. Its average is `Run.observed`. Default: None.
        dtype: The precision of the chains and the results, float64 or float32. Default: float64.

    Returns:
        The posterior mean and variance at `x_test`, with their standard errors and the convergence
        diagnostics. A run that reaches a limit before it converges has `converged` false. After
        Ctrl-C, the result holds the draws so far and has `interrupted` true.

    Raises:
        WidthwiseError: An argument is invalid, the network has no gradient, the chains diverge or
            do not fit in memory, or `checkpoint` is corrupt or belongs to another run.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> run = ww.train(ww.mlp(), x, y, x[:2], width=8, noise=0.1, steps=8192)
        >>> run.converged, np.allclose(run.mean, [0.85, -0.07], atol=0.05)
        (True, True)
    """
    step_scale = validation.validate_positive("step_scale", step_scale)
    if step_size is not None:
        step_size = step_scale * validation.validate_positive("step_size", step_size)
    criterion = _create_criterion(rtol, TRAINING_RTOL, steps, max_seconds)
    rtol_ratio = (criterion.rtol or TRAINING_RTOL) / TRAINING_RTOL
    create_algorithm = partial(LangevinTraining, rtol_ratio=rtol_ratio)
    create_problem = partial(create_finite_problem, net, x, y, x_test, width, noise, observe)
    return _run_chains(
        create_algorithm,
        create_problem,
        criterion,
        chains,
        seed,
        checkpoint,
        dtype,
        step_size,
        step_scale,
    )[0]


def step_bias(
    net: Sequential,
    x: ArrayLike | Inputs,
    y: ArrayLike,
    x_test: ArrayLike | Inputs,
    *,
    step_scale: float = 1.0,
    seed: int = 0,
    **options: Any,
) -> StepBias:
    """Estimate the bias of `train`, by Richardson extrapolation from its step size and half of it.

    Args:
        net: The network. It must end with a `Dense` readout.
        x: The training inputs, of shape (n, features) or (n, *positions, channels), or `ww.Inputs`.
        y: The training targets, of shape (n,) or (n, outputs).
        x_test: The test inputs, of shape (n_test, ...) with the other axes of `x`.
        step_scale: The factor on the first run's step size. Default: 1.
        seed: A non-negative integer, from which each run gets its own seed. Default: 0.
        **options: The other arguments of `train`, except `checkpoint`. `width` and `noise` are
            required. `rtol`, `steps` and `max_seconds` apply to each of the two runs.

    Returns:
        The bias of the first run's mean and variance, with standard errors, and both runs.

    Raises:
        WidthwiseError: `train` raises it, `checkpoint` is given, or a run does not converge.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> linear = ww.Sequential(ww.Dense())
        >>> bias = ww.step_bias(linear, x, y, x[:2], width=1, noise=0.1, step_size=0.2, steps=2048)
        >>> bias.significant
        True
    """
    if options.get("checkpoint") is not None:
        raise WidthwiseError("step_bias makes two runs, which cannot share a checkpoint.")
    step_scale = validation.validate_positive("step_scale", step_scale)
    seed = validation.validate_integer("seed", seed, 0)
    run, halved = (
        reraise_interrupt(
            train(net, x, y, x_test, step_scale=step_scale / 2**k, seed=2 * seed + k, **options)
        )
        for k in range(2)
    )
    if problems := run.diagnostics.problems or halved.diagnostics.problems:
        raise WidthwiseError(
            "The step size's bias cannot be estimated, because training did not converge: "
            f"{'; '.join(problems)}. Increase steps or max_seconds."
        )
    return StepBias(
        2 * (run.mean - halved.mean),
        2 * (run.variance - halved.variance),
        2 * np.hypot(run.mean_error, halved.mean_error),
        2 * np.hypot(run.variance_error, halved.variance_error),
        run,
        halved,
    )


def reraise_interrupt(run: Run) -> Run:
    """Return `run`, or raise the KeyboardInterrupt that ended it early.

    Every function that computes its result from a run calls this, since only `Run` can report
    that it was interrupted.
    """
    if run.interrupted:
        raise KeyboardInterrupt
    return run


def _create_criterion(
    rtol: float | None, default_rtol: float, steps: int | None, max_seconds: float | None
) -> StoppingCriterion:
    """Validate a run's limits, and start its deadline. A cost limit of 0 is the algorithm's own."""
    return StoppingCriterion.from_arguments(
        default_rtol if rtol is None and steps is None else rtol,
        max_seconds,
        default_max_cost=0,
        max_samples=steps,
        samples_name="steps",
    )


def _run_chains(
    create_algorithm: Callable[..., ChainAlgorithm],
    create_problem: Callable[..., tuple[FiniteProblem, tuple[int, ...]]],
    criterion: StoppingCriterion,
    chains: int,
    seed: int,
    path: str | os.PathLike[str] | None,
    dtype: DTypeLike,
    *algorithm_options: float | None,
    position_count: int = 0,
) -> tuple[Run, RunLoop]:
    """Set up the precision, the threads and the checkpoint at `path`, and run the loop.

    `algorithm_options` go to `create_algorithm` after the problem, and must match the checkpoint's.
    """
    dtype = validate_dtype(dtype)
    chains = validation.validate_integer("chains", chains, 1, _MAX_CHAIN_COUNT)
    seed = validation.validate_integer("seed", seed, 0)
    # The chains already occupy the cores, so LAPACK's own threads would only compete with them.
    with use_precision(dtype), limit_blas_threads(1 if chains > 1 else get_core_count()):
        problem, shape = create_problem(dtype=dtype, chain_count=chains)
        algorithm = create_algorithm(problem, *algorithm_options)
        if not criterion.max_cost:
            criterion = replace(criterion, max_cost=algorithm.default_max_flops)
        options: list[object] = [algorithm.name, chains, seed, *algorithm_options]
        checkpoint = None if path is None else Checkpoint(path, problem, options)
        with track_progress(algorithm.name.capitalize()) as report, ThreadPoolExecutor(1) as pool:
            # A core is idle while the chains compile.
            pool.submit(compile_estimators, chains)
            with track_subtask(report, 0, _WARM_UP_FRACTION):
                loop = RunLoop(algorithm, chains, seed, criterion, checkpoint, position_count)
            with track_subtask(report, _WARM_UP_FRACTION, 1), track_progress("") as report_run:
                return loop.run(shape, report_run), loop


def sample_networks(
    net: Sequential,
    x: ArrayLike | Inputs,
    y: ArrayLike,
    x_test: ArrayLike | Inputs,
    *,
    width: Width,
    noise: ArrayLike,
    count: int,
    inferred: Collection[str] = (),
    rtol: float | None = None,
    max_seconds: float | None = None,
    seed: int = 0,
    dtype: DTypeLike = np.float64,
) -> tuple[Run, NetworkDraws]:
    """Return the result of `sample`, and up to `count` networks from its chains after burn-in.

    `inferred` names the hyperparameters that are sampled too, from "noise", "readout_var",
    "weight_var" and "bias_var". Each has a log-normal prior about its given value.
    """
    criterion = _create_criterion(rtol, SAMPLING_RTOL, None, max_seconds)
    arguments = net, x, y, x_test, width, noise
    create_problem = partial(
        create_finite_problem, *arguments, inferred=inferred, records_positions=True
    )
    run, loop = _run_chains(
        Sampler, create_problem, criterion, _CHAIN_COUNT, seed, None, dtype, position_count=count
    )
    return reraise_interrupt(run), loop.collect_draws(run.diagnostics.burn_in)


def estimate_sampling_seconds(
    net: Sequential,
    x: ArrayLike | Inputs,
    y: ArrayLike,
    x_test: ArrayLike | Inputs,
    *,
    width: Width,
    rtol: float | None,
    max_seconds: float | None,
    inferred: Collection[str] = (),
) -> float:
    """Return the approximate time of `sample_networks` or of `sample`, compilation included."""
    with use_precision():
        arguments = net, x, y, x_test, width, 1.0
        problem, _ = create_finite_problem(*arguments, dtype=np.dtype(float), inferred=inferred)
    sampler = Sampler(problem)
    max_flops = math.inf if max_seconds else sampler.default_max_flops
    flops = min(sampler.estimate_flops(rtol or SAMPLING_RTOL), max_flops) / (1 - _WARM_UP_FRACTION)
    compilation_seconds = estimate_seconds(_COMPILATION_COUNT * COMPILATION_FLOPS, core_count=1)
    seconds = compilation_seconds + estimate_seconds(flops, min(_CHAIN_COUNT, get_core_count()))
    return max(min(seconds, max_seconds or math.inf), compilation_seconds)
