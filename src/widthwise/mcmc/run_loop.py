"""The loop around a `ChainAlgorithm`: warm-up, blocks of draws, stopping and checkpoints."""

import math
import time
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from widthwise.core.cluster import get_active_cluster
from widthwise.core.monte_carlo import StoppingCriterion
from widthwise.core.progress import ProgressCallback
from widthwise.core.results import Moments, compute_rms
from widthwise.mcmc.checkpoint import Checkpoint, RunState
from widthwise.mcmc.diagnostics import (
    MIN_EFFECTIVE_SAMPLE_SIZE,
    MIN_TRACE_LENGTH,
    Diagnostics,
    estimate_standard_error,
)
from widthwise.mcmc.history import (
    ChainHistory,
    apply_control_variate,
    estimate_moments,
    estimate_step_bias,
)
from widthwise.mcmc.results import NetworkDraws, Run
from widthwise.mcmc.transition import ChainAlgorithm, DrawAverage, get_max_block_draws, run_blocks

_MIN_BLOCK_FLOPS = 4e9 / 3
# A run with a given number of steps is divided into at least this many draws and blocks.
_MIN_DRAW_COUNT, _MIN_BLOCK_COUNT = 256, 64
_FIRST_CHECKED_BLOCK = 16
_MAX_BLOCKS_PER_TASK = 64
# Larger values count as diverged, since their squares would overflow.
_MAX_MAGNITUDE = 1e150
# Chains that differ by this R-hat after this many blocks are probably in separate modes.
_SEPARATE_MODES_R_HAT, _SEPARATE_MODES_BLOCK = 1.1, 64
# A run that has spent more than this fraction of a limit keeps its draws and its settings.
_MAX_RESTART_FRACTION = 0.6
# Up to this many times the requested positions are stored, since thinning and burn-in each drop up
# to half of them. The limit is on the stored numbers.
_POSITION_SURPLUS, _MAX_POSITION_VALUES = 4, 2**26


class RunLoop:
    """One run. Construction warms the chains up, or resumes them from `checkpoint`.

    Args:
        algorithm: The source of the transition kernel.
        chain_count: The number of independent chains.
        seed: The entropy for the initial states and for every step.
        criterion: When to stop. Its samples are the steps of each chain, and its cost is the
            floating-point operations of all chains.
        checkpoint: Where the state is saved, or None.
        position_count: The number of positions for `collect_draws`, over all chains.
    """

    def __init__(
        self,
        algorithm: ChainAlgorithm,
        chain_count: int,
        seed: int,
        criterion: StoppingCriterion,
        checkpoint: Checkpoint | None,
        position_count: int = 0,
    ) -> None:
        self._positions_per_chain = math.ceil(position_count / chain_count)
        size = chain_count * algorithm.problem.position_size + 1
        affordable = max(_MAX_POSITION_VALUES // size, _POSITION_SURPLUS)
        self._max_position_count = min(_POSITION_SURPLUS * self._positions_per_chain, affordable)
        self._algorithm, self._seed = algorithm, seed
        self._criterion, self._checkpoint = criterion, checkpoint
        generators = (np.random.default_rng([seed, chain]) for chain in range(chain_count))
        initial = [algorithm.create_state(algorithm.problem.draw_params(g)) for g in generators]
        state = checkpoint.load(algorithm.settings_type, initial) if checkpoint else None
        if state is None:
            state = self._create_state(*algorithm.warm_up(initial, seed, criterion))
        elif state.settings is None:
            # An earlier format's settings are for other kernels, but its averages are exact.
            settings, chain_states = algorithm.warm_up(state.chain_states, seed, criterion)
            state = state._replace(settings=settings, chain_states=chain_states)
        elif refined := algorithm.refine_settings(state.settings, initial, seed, criterion):
            # The stored averages have the bias of the larger step size, so they are discarded.
            state = self._create_state(refined, state.chain_states)
        # It is only ever replaced as a whole, so a KeyboardInterrupt leaves it consistent.
        self._state = state
        self._last_stable_states = state.chain_states
        self._expected_block_count, self._block_seconds = math.inf, 0.0

    def run(self, shape: tuple[int, ...], report_progress: ProgressCallback) -> Run:
        """Run until the criterion or Ctrl-C stops the chains. `shape` is the predictions'."""
        is_interrupted = False
        try:
            while not self._check_stopping():
                start = time.monotonic()
                self._advance_chains()
                self._block_seconds = time.monotonic() - start
                if self._checkpoint:
                    self._checkpoint.save(self._state)
                progress = self._state.history.block_count / self._expected_block_count
                report_progress(max(self._compute_spent_fraction(), progress))
        except KeyboardInterrupt:
            if self._state.history.block_count < MIN_TRACE_LENGTH:
                raise
            is_interrupted = True
        if self._checkpoint:
            self._checkpoint.save(self._state, force=True)
        return self._build_result(shape, is_interrupted)

    def collect_draws(self, burn_in: int) -> NetworkDraws:
        """Return evenly spaced networks from the finished run, after `burn_in` steps."""
        history, problem = self._state.history, self._algorithm.problem
        last = len(history.positions) - 1
        first = min(math.ceil(burn_in / self._state.thinning / history.position_stride), last)
        indices = np.unique(np.linspace(last, first, self._positions_per_chain).round().astype(int))
        positions = jax.tree.map(
            lambda *v: np.stack(v, 1), *(history.positions[i] for i in indices)
        )
        shape = (len(self._state.chain_states), len(indices))
        values = problem.apply_hyperparameters(positions)
        net, noise = jax.tree.map(lambda value: np.full(shape, value, np.float64), values)
        return NetworkDraws(net, positions.hidden, noise)

    def _create_state(self, settings: Any, chain_states: list[PyTree]) -> RunState:
        """Return a state with an empty history, and a block size that suits the kernel's cost."""
        cost, max_steps = self._algorithm.estimate_cost(settings), self._criterion.max_samples
        step_limit = max_steps or math.inf
        # Measurements take at most half of the work.
        thinning = max(cost.min_thinning, math.ceil(cost.measure_flops / cost.step_flops))
        thinning = int(max(min(thinning, cost.max_thinning, step_limit / _MIN_DRAW_COUNT), 1))
        max_draws = min(
            max(_MIN_BLOCK_FLOPS / cost.count_draw_flops(thinning), cost.min_block_draws),
            get_max_block_draws(self._algorithm.problem),
            step_limit / thinning / _MIN_BLOCK_COUNT,
        )
        draw_count = int(max(max_draws, 1))
        if max_steps:
            # With divisors, the run has exactly the requested number of steps.
            thinning = _round_to_divisor(thinning, max_steps)
            draw_count = _round_to_divisor(draw_count, max_steps // thinning)
        return RunState(settings, draw_count, thinning, chain_states, ChainHistory())

    def _advance_chains(self) -> None:
        """Add the next block, or several on a cluster, or restart if a chain diverges."""
        state, history = self._state, self._state.history
        block_count = 1 if get_active_cluster() is None else self._count_blocks_per_task()
        seeds = [[self._seed, 2, history.block_count + k] for k in range(block_count)]
        kernel = self._algorithm.build_kernel(state.settings)
        chain_states, blocks = run_blocks(
            kernel, state.chain_states, seeds, state.draws_per_block, state.thinning
        )
        for block in blocks:
            arrays = jax.tree.leaves((block.average._replace(observed=None), block.traces))
            if not all(np.abs(values).max() < _MAX_MAGNITUDE for values in arrays):
                self._restart_chains(self._last_stable_states)
                return
            history = history.add_block(block, self._max_position_count)
        self._state = state._replace(chain_states=chain_states, history=history)

    def _count_blocks_per_task(self) -> int:
        """Return enough blocks to amortise sending the chains, but none past a possible stop."""
        block_count = self._state.history.block_count
        for extra in range(1, _MAX_BLOCKS_PER_TASK):
            if self._compute_spent_fraction(extra) >= 1 or _is_check_due(block_count + extra):
                return extra
        return _MAX_BLOCKS_PER_TASK

    def _restart_chains(self, states: list[PyTree]) -> None:
        """Discard the history, and resume from `states` at a smaller step size."""
        settings = self._algorithm.reduce_step_size(self._state.settings, states)
        self._state = self._create_state(settings, states)

    def _compute_spent_fraction(self, extra_blocks: int = 0) -> float:
        """Return the largest fraction of any limit that is spent after `extra_blocks` more."""
        state = self._state
        draw_count = state.history.draw_count + extra_blocks * state.draws_per_block
        flops = self._count_flops(draw_count)
        return self._criterion.compute_spent_fraction(draw_count * state.thinning, flops)

    def _check_stopping(self) -> bool:
        """Return whether the run is finished. Restart the chains if they have become unstable."""
        state, rtol = self._state, self._criterion.rtol
        block_count = state.history.block_count
        is_at_limit = block_count >= MIN_TRACE_LENGTH and (
            self._compute_spent_fraction() >= 1
            or self._criterion.deadline.remaining_seconds < self._block_seconds
        )
        if not (is_at_limit or _is_check_due(block_count)):
            return False
        if is_at_limit or block_count.bit_count() == 1:
            if not self._algorithm.is_stable(state.settings, state.chain_states):
                self._restart_chains(self._last_stable_states)
                return False
            self._last_stable_states = state.chain_states
        if is_at_limit or rtol is None:
            return is_at_limit
        required_size = max(rtol**-2, MIN_EFFECTIVE_SAMPLE_SIZE)
        # The traces are checked first, since the errors of thousands of outputs take longer.
        growth = MIN_EFFECTIVE_SAMPLE_SIZE / self._diagnose_traces().effective_sample_size
        if growth <= 1 or block_count.bit_count() == 1:
            diagnostics, _, moments = self._summarize_history()
            growth = max(growth, required_size / diagnostics.output_sample_size)
            if growth <= 1 and not diagnostics.problems:
                return True
            if self._compute_spent_fraction() < _MAX_RESTART_FRACTION:
                self._revise_settings(diagnostics, moments, required_size**-0.5)
        self._expected_block_count = block_count * max(growth, 1.1)
        return False

    def _diagnose_traces(self) -> Diagnostics:
        history = self._state.history
        return Diagnostics(history.traces, history.trace_stride * self._state.thinning)

    def _revise_settings(self, diagnostics: Diagnostics, moments: Moments, rtol: float) -> None:
        """Restart the averages with another kernel, if more draws of this one would not help."""
        state, bias = self._state, diagnostics.step_bias or 0
        error = compute_rms(moments.mean_error / np.sqrt(moments.variance + 1e-300))
        # With few outputs, the estimate of the bias can exceed the sampling error by chance.
        significance = max(1.5, 8 * moments.mean.size**-0.25)
        if bias > 0.7 * rtol and bias**2 > significance**2 * (error**2 - bias**2):
            self._deduct_spent_cost()
            self._restart_chains(state.chain_states)
        elif state.history.block_count == _SEPARATE_MODES_BLOCK:
            arguments = state.settings, state.chain_states, self._seed + 1, self._criterion
            is_separated = diagnostics.r_hat > _SEPARATE_MODES_R_HAT
            if is_separated and (revised := self._algorithm.enable_annealing(*arguments)):
                self._deduct_spent_cost()
                self._state = self._create_state(*revised)

    def _deduct_spent_cost(self) -> None:
        """Deduct the cost of the draws so far from the budget, before they are discarded."""
        max_cost = self._criterion.max_cost - self._count_flops(self._state.history.draw_count)
        self._criterion = replace(self._criterion, max_cost=max_cost)

    def _count_flops(self, draw_count: int) -> float:
        state = self._state
        draw_flops = self._algorithm.estimate_cost(state.settings).count_draw_flops(state.thinning)
        return draw_count * len(state.chain_states) * draw_flops

    def _summarize_history(self) -> tuple[Diagnostics, DrawAverage, Moments]:
        """Return the diagnostics, the batches after burn-in, and the moments with their errors."""
        state, history = self._state, self._state.history
        diagnostics = self._diagnose_traces()
        steps_per_batch = history.blocks_per_batch * state.draws_per_block * state.thinning
        start = min(math.ceil(diagnostics.burn_in / steps_per_batch), len(history.batches) // 2)
        # A batch has one conditional variance for each output only if its kernel can anneal.
        kept = history.batches[start:]
        batches = jax.tree.map(lambda *v: np.stack(np.broadcast_arrays(*v), axis=1), *kept)
        moments, bias = estimate_moments(batches), None
        if self._algorithm.has_step_bias(state.settings):
            bias, variance_bias = estimate_step_bias(batches, moments.variance)
            moments = replace(
                moments,
                mean_error=np.hypot(moments.mean_error, bias * np.sqrt(moments.variance)),
                variance_error=np.hypot(moments.variance_error, variance_bias * moments.variance),
            )
        size = _compute_output_sample_size(moments)
        return replace(diagnostics, output_sample_size=size, step_bias=bias), batches, moments

    def _build_result(self, shape: tuple[int, ...], is_interrupted: bool) -> Run:
        state, problem = self._state, self._algorithm.problem
        diagnostics, batches, moments = self._summarize_history()
        summary = self._algorithm.summarize(state.settings, state.chain_states)._asdict()
        diagnostics = replace(diagnostics, other_problems=summary.pop("problems"))
        observed = batches.observed if problem.observe else None
        return Run(
            **{name: v.reshape(shape).astype(problem.x.dtype) for name, v in vars(moments).items()},
            **summary,
            method=self._algorithm.name,
            noise=float(problem.noise) if problem.row_scales is None else None,
            converged=not diagnostics.problems,
            interrupted=is_interrupted,
            steps=state.history.draw_count * state.thinning,
            diagnostics=diagnostics,
            observed=jax.tree.map(lambda values: values.mean(axis=(0, 1)), observed),
            observed_error=jax.tree.map(estimate_standard_error, observed),
            batches=apply_control_variate(batches).reshape(*batches.mean.shape[:2], *shape),
        )


def _is_check_due(block_count: int) -> bool:
    """Return whether a convergence check is due after `block_count` blocks.

    There are eight for each doubling of the run, at counts that a resumed run also reaches.
    """
    if block_count < _FIRST_CHECKED_BLOCK:
        return False
    return block_count % 2 ** (block_count.bit_length() - 4) == 0


def _compute_output_sample_size(moments: Moments) -> float:
    """Return the smallest variance over squared standard error. Constant outputs do not count."""
    variance = np.maximum(moments.variance, 1e-24 * moments.mean**2 + 1e-300)
    return 1 / max(float(np.max(moments.mean_error**2 / variance)), 1e-300)


def _round_to_divisor(value: int, total: int) -> int:
    """Return the largest divisor of `total` in (value / 4, value], or `value` if there is none."""
    return next((size for size in range(value, value // 4, -1) if total % size == 0), value)
