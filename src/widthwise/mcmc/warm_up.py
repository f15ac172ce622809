"""The sampler's warm-up, which adapts the preconditioner, the step size and the annealing.

It runs in rounds, between which the chains pool what they measured. Rejections would only slow the
approach to equilibrium, so the first phase is unadjusted, and lasts while the energy falls.
"""

import math
import time
from typing import NamedTuple, cast

import jax
import numpy as np
from blackjax.adaptation.step_size import dual_averaging_adaptation

from widthwise.core.monte_carlo import StoppingCriterion
from widthwise.core.progress import track_progress
from widthwise.mcmc.hmc import HMC, SamplerState, average_frequencies, compute_frequencies
from widthwise.mcmc.preconditioner import Preconditioner, estimate_preconditioner
from widthwise.mcmc.transition import ChainAlgorithm, run_blocks

# Every other chain of an unadjusted run takes this multiple of the step size.
_REDUCED_STEP_FACTOR = 0.6
_INITIAL_STEP_SIZE = 0.25
# A trajectory has about the length π/2, which gives an independent draw from the prior.
_TRAJECTORY_LENGTH, _MAX_LEAPFROG_COUNT = 1.5, 512
# The leapfrog steps to which an energy tolerance refers, and the most in an unadjusted trajectory.
_BURN_IN_LEAPFROG_COUNT, _MAX_UNADJUSTED_COUNT = 6, 12
_FRICTION = 0.4
# The first phase tolerates this energy error, or else this fraction of the energy's fall.
_BURN_IN_TOLERANCE_PER_DIMENSION, _TOLERATED_FALL_FRACTION = 0.02, 0.3
_MIN_BURN_IN_ROUNDS, _ROUND_GROWTH, _ADJUSTED_ROUND_COUNT = 6, 1.2, 10
_FLOPS_PER_ROUND, _MAX_INITIAL_STEP_COUNT, _MAX_DRAWS_PER_ROUND = 4e8, 16, 8
# The preconditioner is estimated from at most this many rounds, and this many numbers.
_MAX_POOLED_ROUNDS, _MAX_POOLED_VALUES = 8, 2**22
# The fractions of the run's limits at which the first phase and the whole warm-up end.
_BURN_IN_FRACTION, _WARM_UP_FRACTION = 0.22, 0.36
# A run with a time limit fits at least this many steps.
_MIN_TIMED_STEP_COUNT = 64
# The probability with which annealing must replace a chain's state.
_MIN_JUMP_PROBABILITY, _PILOT_DRAW_COUNT, _MIN_LEVEL_COUNT = 0.55, 4, 4

# The target of the mean acceptance is passed with each update, as a difference from 0.
_init_adaptation, _update_adaptation, _ = dual_averaging_adaptation(0.0, gamma=0.1)


class SamplerSettings(NamedTuple):
    """The result of warm-up. The kernels document the fields that they share with it."""

    is_adjusted: bool
    energy_tolerance: float
    has_float32_gradients: bool
    step_size: float = _INITIAL_STEP_SIZE
    leapfrog_count: int = _BURN_IN_LEAPFROG_COUNT
    friction: float = _FRICTION
    #: Whether the kernel is `AnnealedHMC`, which does not anneal while `level_count` is 0.
    can_anneal: bool = False
    level_count: int = 0
    log_beta_range: float = 1.0
    preconditioner: Preconditioner = Preconditioner([], np.zeros(0))


class WarmUp:
    """The adaptation of `settings`, during which the chains' `states` advance.

    Args:
        sampler: Builds the kernel for any settings, and gives its cost.
        settings: The settings to start from.
        states: One for each chain.
        seed: The entropy of the steps.
        criterion: The run's limits, of which warm-up takes a fixed fraction at most.
    """

    def __init__(
        self,
        sampler: ChainAlgorithm,
        settings: SamplerSettings,
        states: list[SamplerState],
        seed: int,
        criterion: StoppingCriterion,
    ) -> None:
        self.settings, self.states = settings, states
        self._sampler, self._seed = sampler, seed
        self._deadline = criterion.deadline.exclude_compilation()
        self._max_flops = sampler.default_max_flops if self._deadline.is_unlimited else math.inf
        self._round_count, self._flops, self._seconds_per_flop = 0, 0.0, 0.0
        dimension = sampler.problem.constrained_dimension
        self._burn_in_tolerance = settings.energy_tolerance
        if settings.is_adjusted and sampler.problem.net.traits.differentiable:
            self._burn_in_tolerance += _BURN_IN_TOLERANCE_PER_DIMENSION * dimension
        self._gradients: list[list] = []

    def adapt_kernel(self) -> None:
        """Bring the chains to equilibrium, and adapt the preconditioner and the step size."""
        self._adapt_preconditioner()
        # The first step only evaluates the likelihood and its gradient, and draws the momentum.
        first = self.settings._replace(step_size=1e-30, leapfrog_count=1, friction=1e33)
        prior_energy = self._run_round(first, 1)
        with track_progress("Warm-up") as self._report_progress:
            energy = self._run_burn_in(prior_energy)
            if self.settings.is_adjusted:
                self._update_states(log_likelihood=np.nan)
                energy = self._adapt_adjusted_step()
            else:
                factors = np.resize([1, _REDUCED_STEP_FACTOR], len(self.states))
                self._update_states(step_factor=factors)
                self.settings = self._choose_trajectory(self.settings.step_size)
        energy_gap = np.nan_to_num(prior_energy - energy, nan=0, posinf=1e30, neginf=0)
        self.settings = self.settings._replace(log_beta_range=math.log(2 + max(energy_gap, 0)))
        self._update_states(acceptance_sum=0, step_count=0)

    def adapt_annealing(self, max_level_count: int, max_flops: float) -> None:
        """Choose the fewest levels with which the particles compete with the chains' states.

        The count stays 0 if that takes over `max_level_count` levels, or `max_flops` for a chain.
        """
        settings = self.settings._replace(level_count=_MIN_LEVEL_COUNT)
        while settings.level_count <= max_level_count:
            flops = self._sampler.estimate_cost(settings).measure_flops
            if flops > min(max_flops, self._get_max_step_flops()):
                break
            jumps = []
            for _ in range(_PILOT_DRAW_COUNT):
                self._run_round(settings, 1)
                jumps += [state.jump for state in self.states]
            if np.mean(jumps) >= _MIN_JUMP_PROBABILITY:
                self.settings = settings
                break
            settings = settings._replace(level_count=4 * settings.level_count)

    def _run_burn_in(self, energy: float) -> float:
        """Run the first phase from `energy`, and return the energy that it reaches."""
        energies = [energy]
        is_differentiable = self._sampler.problem.net.traits.differentiable
        tolerance = min_tolerance = self._burn_in_tolerance
        adaptation = _StepSizeAdaptation(_INITIAL_STEP_SIZE, self._sampler, self.settings)
        while True:
            self._adapt_preconditioner()
            settings = self.settings._replace(step_size=adaptation.step_size, leapfrog_count=1)
            if is_differentiable:
                settings = settings._replace(
                    is_adjusted=False,
                    energy_tolerance=tolerance,
                    leapfrog_count=min(2 * len(energies), _BURN_IN_LEAPFROG_COUNT),
                )
            growth = _ROUND_GROWTH ** max(len(energies) - _MIN_BURN_IN_ROUNDS, 0)
            step_count = self._count_steps(settings, _FLOPS_PER_ROUND, growth)
            energies.append(self._run_round(settings, step_count))
            adaptation.update(self.states)
            fall = np.nan_to_num(energies[-2] - energies[-1], nan=0, posinf=0, neginf=0)
            tolerance = max(min_tolerance, _TOLERATED_FALL_FRACTION * fall / step_count)
            is_falling = np.mean(energies[-3:]) < np.mean(energies[-6:-3] or [np.inf])
            if self._compute_spent_fraction() > _BURN_IN_FRACTION or not (
                is_falling or len(energies) <= _MIN_BURN_IN_ROUNDS
            ):
                self.settings = self.settings._replace(step_size=adaptation.step_size)
                return energies[-1]

    def _adapt_adjusted_step(self) -> float:
        """Adapt the step size to the Metropolis test, and return the energy at the end."""
        # The energy error is about the third power of the step size.
        step_size = self.settings.step_size / self._burn_in_tolerance ** (1 / 3)
        adaptation = _StepSizeAdaptation(step_size, self._sampler, self.settings)
        flops = self._flops / len(self.states) / _ADJUSTED_ROUND_COUNT / 4
        for _ in range(_ADJUSTED_ROUND_COUNT):
            settings = self._choose_trajectory(adaptation.step_size)
            step_count = self._count_steps(settings, max(flops, _FLOPS_PER_ROUND))
            energy = self._run_round(settings, step_count)
            adaptation.update(self.states)
            if self._compute_spent_fraction() > _WARM_UP_FRACTION:
                break
        self.settings = self._choose_trajectory(adaptation.average_step_size)
        return energy

    def _choose_trajectory(self, step_size: float) -> SamplerSettings:
        """Return the settings of trajectories with this step size."""
        settings = self.settings._replace(step_size=step_size, leapfrog_count=1)
        # One leapfrog step without a gradient is a preconditioned Crank–Nicolson proposal.
        if not self._sampler.problem.net.traits.differentiable:
            return settings
        curvatures = settings.preconditioner.curvatures
        frequency = float(average_frequencies(compute_frequencies(curvatures), curvatures))
        affordable = self._get_max_step_flops() / self._sampler.estimate_cost(settings).step_flops
        max_count = _MAX_LEAPFROG_COUNT if settings.is_adjusted else _MAX_UNADJUSTED_COUNT
        count = min(_TRAJECTORY_LENGTH / step_size / frequency, max_count, affordable)
        return settings._replace(leapfrog_count=max(round(count), 1))

    def _adapt_preconditioner(self) -> None:
        """Estimate the preconditioner from the gradients at the ends of the latest rounds."""
        problem = self._sampler.problem
        size = len(self.states) * problem.position_size + 1
        count = min(self._round_count // 3 + 1, _MAX_POOLED_ROUNDS, _MAX_POOLED_VALUES // size + 1)
        self._gradients = [*self._gradients, [state.gradient for state in self.states]][-count:]
        gradients = [gradient for gradients in self._gradients for gradient in gradients]
        self.settings = self.settings._replace(
            preconditioner=estimate_preconditioner(gradients, len(problem.x))
        )

    def _count_steps(self, settings: SamplerSettings, flops: float, growth: float = 1) -> int:
        """Return the number of steps that cost `flops`, within limits, times `growth`."""
        step_flops = self._sampler.estimate_cost(settings).step_flops
        count = growth * np.clip(flops / step_flops, 1, _MAX_INITIAL_STEP_COUNT)
        return max(int(min(count, 4 * self._get_max_step_flops() / step_flops)), 1)

    def _run_round(self, settings: SamplerSettings, step_count: int) -> float:
        """Advance every chain by about `step_count` steps, and return their mean energy."""
        cost, start = self._sampler.estimate_cost(settings), time.monotonic()
        affordable = step_count * cost.step_flops / cost.measure_flops / 8
        draw_count = int(np.clip(affordable, 1, min(_MAX_DRAWS_PER_ROUND, step_count)))
        self._update_states(acceptance_sum=0, step_count=0)
        kernel, seeds = self._sampler.build_kernel(settings), [[self._seed, 1, self._round_count]]
        thinning = step_count // draw_count
        self.states, [block] = run_blocks(kernel, self.states, seeds, draw_count, thinning)
        flops = draw_count * cost.count_draw_flops(thinning)
        # The first round compiles.
        if self._round_count:
            self._seconds_per_flop = (time.monotonic() - start) / flops
        self._round_count += 1
        self._flops += len(self.states) * flops
        return float(block.traces["energy"].mean())

    def _update_states(self, **fields: object) -> None:
        """Set fields of the states, each to one value or to one for each chain."""
        dtype, count = self._sampler.problem.x.dtype, len(self.states)
        arrays = {name: np.asarray(value, dtype) for name, value in fields.items()}
        rows = {name: v if v.ndim else np.full(count, v) for name, v in arrays.items()}
        self.states = [
            state._replace(**{name: values[chain] for name, values in rows.items()})
            for chain, state in enumerate(self.states)
        ]

    def _get_max_step_flops(self) -> float:
        """Return the cost of one chain's step that the time limit allows, at the last speed."""
        return (
            self._deadline.max_seconds / _MIN_TIMED_STEP_COUNT / (self._seconds_per_flop + 1e-300)
        )

    def _compute_spent_fraction(self) -> float:
        """Return the spent fraction of the run's limits, and report it as progress."""
        fraction = max(self._flops / self._max_flops, self._deadline.elapsed_fraction)
        self._report_progress(fraction / _WARM_UP_FRACTION)
        return fraction


class _StepSizeAdaptation:
    """Dual averaging (Hoffman and Gelman, 2014) of the step size, about its initial value."""

    _init = staticmethod(jax.jit(_init_adaptation))
    _update = staticmethod(jax.jit(_update_adaptation))

    def __init__(
        self, step_size: float, sampler: ChainAlgorithm, settings: SamplerSettings
    ) -> None:
        kernel = cast(HMC, sampler.build_kernel(settings))
        self._target, self._max_step_size = kernel.target_acceptance, kernel.max_step_size
        state = self._init(step_size)
        self._state = state._replace(mu=state.log_step_size)

    @property
    def step_size(self) -> float:
        return min(math.exp(self._state.log_step_size), self._max_step_size)

    @property
    def average_step_size(self) -> float:
        return min(math.exp(self._state.log_step_size_avg), self._max_step_size)

    def update(self, states: list[SamplerState]) -> None:
        """Take one step of the adaptation, from the acceptance since the counts were reset."""
        if step_count := sum(state.step_count for state in states):
            excess = (
                float(sum(state.acceptance_sum for state in states) / step_count) - self._target
            )
            # At the largest step size, an excess would build up and delay a later reduction.
            is_saturated = excess > 0 and self.step_size == self._max_step_size
            self._state = self._update(self._state, 0.0 if is_saturated else excess)
