"""The algorithm of `ww.sample`: its kernels, what they cost, and how they are chosen."""

import math
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree, Scalar

from widthwise.core.compilation import task_jit
from widthwise.core.cost_model import LAYER_OVERHEAD_FLOPS, estimate_seconds
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import StoppingCriterion
from widthwise.layers.dense import unstack_parameters
from widthwise.layers.static_analysis import estimate_live_values, split_dense_stack
from widthwise.mcmc import tempering
from widthwise.mcmc.hmc import HMC, SamplerState
from widthwise.mcmc.pcn import PCNWithinGibbs
from widthwise.mcmc.problem import FiniteProblem, Position
from widthwise.mcmc.readout import SwapControlVariate, build_control_variate, fit_readout
from widthwise.mcmc.transition import ChainAlgorithm, ChainSummary, StepCost, map_chains
from widthwise.mcmc.warm_up import SamplerSettings, WarmUp
from widthwise.numerics.random import PRNGKey

#: The cost of all chains after warm-up, where neither `steps` nor `max_seconds` limits a run.
DEFAULT_MAX_FLOPS = 7e12
MISSING_MODE_PROBLEM = "annealing does not reach the posterior, so a mode can be missing"
# With inferred hyperparameters that cost is this many gradients instead, within these limits.
_INFERENCE_GRADIENT_COUNT, _INFERENCE_FLOPS_RANGE = 32_000, (4e11, 3e12)
# The elementwise work of a gradient, for each value that it holds and for each coordinate.
_FLOPS_PER_LIVE_VALUE, _FLOPS_PER_COORDINATE = 35, 40
# Gradients are in float32 if they cost enough to gain from it, and K̃ is well conditioned.
_MIN_FLOAT32_GRADIENT_FLOPS, _MAX_FLOAT32_GRADIENT_CONDITION = 2e7 / 3, 3e5
# Above this, float32 changes the log evidence by over 0.2, and means by a tenth of the noise.
_MAX_FLOAT32_CONDITION = 2e6
# Unadjusted steps tolerate this energy error for each constrained dimension and unit of accuracy.
_ENERGY_ERROR_PER_DIMENSION = 0.05
# Below this tolerance, the Metropolis test costs less than a factor of 2 in the step size.
_MIN_UNADJUSTED_TOLERANCE = 6
# The estimators' chains often stay in separate modes. Their error is then about this, and falls
# with the distance that the chains cover, so they take larger steps.
_ENSEMBLE_RTOL, _MAX_ENSEMBLE_TOLERANCE = 0.4, 15
# The accuracy that the default budget reaches, at about this many gradients for each draw.
_GRADIENTS_PER_DRAW, _MAX_UNADJUSTED_RTOL = 10, 0.05
# The bias is estimated from the differences in at least two pairs of chains.
_MIN_UNADJUSTED_CHAIN_COUNT = 4
# Narrower layers often have separate modes. Below the second width there are few of them, so that
# all chains can be in the same one. A readout with many positions has neither.
_MAX_ANNEALED_WIDTH, _MAX_FEW_MODES_WIDTH, _MAX_MULTIMODAL_FEATURES = 7, 3, 64
_MAX_CHEAP_LEVEL_COUNT, _MAX_LEVEL_COUNT, _MAX_ANNEALING_FLOPS = 16, 1024, 3e10
# The fixed costs of one unit in a pCN sweep, and of one gradient of an annealed particle.
_UNIT_OVERHEAD_FLOPS, _PARTICLE_OVERHEAD_FLOPS = 2e5, 1e5
_MAX_ANNEALED_THINNING = 4
# A block with fewer leapfrog steps than this would spend a fifth of its time copying the state.
_SHORT_TRAJECTORY = 8
# The shortest run has this many gradients and draws for each chain. A time limit that is too short
# for it is refused, unless the run is quick anyway.
_MIN_GRADIENT_COUNT, _MIN_REFUSED_SECONDS = 8, 3.0


class Sampler(ChainAlgorithm[SamplerSettings, SamplerState]):
    """Sampling of the hidden weights, with the readout integrated out."""

    name = "sampler"
    settings_type = SamplerSettings

    def __init__(self, problem: FiniteProblem) -> None:
        super().__init__(problem)
        stages = split_dense_stack(problem.net)
        self._has_independent_units = len(stages or ()) == 1 and not problem.inferred
        n, n_test = len(problem.x), len(problem.x_test)
        self._feature_count = feature_count = problem.prior[-1]["weight"].shape[0] + 1
        is_eligible = feature_count <= _MAX_MULTIMODAL_FEATURES and not problem.inferred
        self._min_width = min(problem.widths) if problem.widths and is_eligible else math.inf
        self._uses_pcn = (
            self._has_independent_units
            and not problem.net.traits.differentiable
            and self._min_width > _MAX_ANNEALED_WIDTH
        )

        point_flops, rank = problem.count_forward_flops(), min(n, feature_count)
        self._overhead_flops = 5 * LAYER_OVERHEAD_FLOPS * (len(problem.net.layers) + 2)
        live_values = estimate_live_values(problem.net, problem.x, problem.widths)
        self._forward_flops = point_flops * n + _FLOPS_PER_LIVE_VALUE * live_values / 3
        self.fit_flops = self._forward_flops + 2 * rank * n * feature_count + 3 * rank**3
        self._gradient_flops = 2 * self.fit_flops + self._forward_flops
        self._gradient_flops += _FLOPS_PER_COORDINATE * problem.position_size
        self._predict_flops = n_test * (point_flops + 2 * rank * feature_count)

    @cached_property
    def _control_variate(self) -> SwapControlVariate | None:
        # It needs the factorisation over points, which is used where there are more features.
        problem, is_dual = self.problem, self._feature_count >= len(self.problem.x)
        if self._has_independent_units and is_dual and problem.row_scales is None:
            return build_control_variate(problem)
        return None

    @property
    def default_max_flops(self) -> float:
        if not self.problem.inferred:
            return DEFAULT_MAX_FLOPS
        flops = _INFERENCE_GRADIENT_COUNT * (self._gradient_flops + self._overhead_flops)
        return float(np.clip(flops, *_INFERENCE_FLOPS_RANGE))

    def estimate_flops(self, rtol: float) -> float:
        """Return the approximate cost of reaching `rtol` after warm-up, from the sizes alone."""
        problem = self.problem
        # An empirical rule for the gradients that one independent draw takes.
        crowding = max(len(problem.x) / min(problem.widths, default=math.inf) / 2, 1)
        gradient_count = 4 * len(problem.widths) ** 3 * crowding**2 * max(rtol**-2, 400)
        is_costly = self._gradient_flops >= _MIN_FLOAT32_GRADIENT_FLOPS
        scale = 0.5 if is_costly and not problem.inferred else 1
        return gradient_count * (scale * self._gradient_flops + self._overhead_flops)

    def create_state(self, params: PyTree) -> SamplerState:
        position, zero = self.problem.create_position(params[:-1]), self.problem.x.dtype.type(0)
        zeros = jax.tree.map(np.zeros_like, position)
        return SamplerState(position, zeros, zeros, zero + np.nan, zero + 1, zero, zero, zero)

    def build_kernel(self, settings: SamplerSettings) -> HMC:
        # Settings that change during warm-up are array leaves, so that they do not recompile.
        to_scalar = self.problem.x.dtype.type
        fields: dict[str, Any] = {
            "problem": self.problem,
            "preconditioner": settings.preconditioner,
            "control_variate": None if settings.can_anneal else self._control_variate,
            "step_size": to_scalar(settings.step_size),
            "leapfrog_count": np.int32(settings.leapfrog_count),
            "friction": to_scalar(settings.friction),
            "is_adjusted": np.bool_(settings.is_adjusted),
            "energy_tolerance": to_scalar(settings.energy_tolerance),
            "has_float32_gradients": settings.has_float32_gradients,
        }
        if not settings.can_anneal:
            return (PCNWithinGibbs if self._uses_pcn else HMC)(**fields)
        return tempering.AnnealedHMC(
            **fields,
            level_count=np.int32(settings.level_count),
            log_beta_range=to_scalar(settings.log_beta_range),
        )

    def warm_up(
        self, states: list[SamplerState], seed: int, criterion: StoppingCriterion
    ) -> tuple[SamplerSettings, list[SamplerState]]:
        is_narrow = self._min_width <= _MAX_ANNEALED_WIDTH
        settings = self.create_settings(criterion.rtol, states)._replace(can_anneal=is_narrow)
        cost = self.estimate_cost(settings._replace(leapfrog_count=1)).count_draw_flops(1)
        seconds = estimate_seconds(_MIN_GRADIENT_COUNT * len(states) * cost)
        if seconds > _MIN_REFUSED_SECONDS:
            remedy = "use fewer points or a smaller width"
            criterion.deadline.allow_overrun().require_seconds(seconds, "Sampling", remedy)
        warm_up = WarmUp(self, settings, states, seed, criterion)
        warm_up.adapt_kernel()
        if is_narrow:
            has_few_modes = self._min_width <= _MAX_FEW_MODES_WIDTH
            max_level_count = _MAX_LEVEL_COUNT if has_few_modes else _MAX_CHEAP_LEVEL_COUNT
            warm_up.adapt_annealing(max_level_count, _MAX_ANNEALING_FLOPS)
        return warm_up.settings, warm_up.states

    def create_settings(self, rtol: float | None, states: list[SamplerState]) -> SamplerSettings:
        """Return the settings from which warm-up starts, for chains at `states`."""
        problem, is_differentiable = self.problem, self.problem.net.traits.differentiable
        condition = float(_bound_condition_number(problem, states[0].position.hidden))
        if problem.x.dtype == np.float32 and condition > _MAX_FLOAT32_CONDITION:
            min_noise = 2 * problem.noise * condition / _MAX_FLOAT32_CONDITION
            raise WidthwiseError(
                f"With noise={problem.noise:g}, rounding in float32 would distort the posterior. "
                f"Use float64, or a noise of at least {min_noise:.1g}."
            )
        # Inferred hyperparameters can raise the condition number without bound.
        condition = math.inf if problem.inferred else condition
        reachable_rtol = math.sqrt(_GRADIENTS_PER_DRAW * self._gradient_flops / DEFAULT_MAX_FLOPS)
        accuracy = min(max(rtol or 0, reachable_rtol), _MAX_UNADJUSTED_RTOL)
        tolerance = _ENERGY_ERROR_PER_DIMENSION * problem.constrained_dimension * accuracy
        if problem.inferred:
            coarse = _ENERGY_ERROR_PER_DIMENSION * problem.constrained_dimension * _ENSEMBLE_RTOL
            tolerance = max(tolerance, min(coarse, _MAX_ENSEMBLE_TOLERANCE))
        is_adjusted = (
            tolerance < _MIN_UNADJUSTED_TOLERANCE
            or len(states) < _MIN_UNADJUSTED_CHAIN_COUNT
            or self._min_width <= _MAX_ANNEALED_WIDTH
            or not is_differentiable
        )
        return SamplerSettings(
            is_adjusted=is_adjusted,
            energy_tolerance=1.0 if is_adjusted else tolerance,
            has_float32_gradients=is_differentiable
            and self._gradient_flops >= _MIN_FLOAT32_GRADIENT_FLOPS
            and condition < _MAX_FLOAT32_GRADIENT_CONDITION,
        )

    def enable_annealing(
        self,
        settings: SamplerSettings,
        states: list[SamplerState],
        seed: int,
        criterion: StoppingCriterion,
    ) -> tuple[SamplerSettings, list[SamplerState]] | None:
        if settings.level_count or not settings.is_adjusted or self._uses_pcn:
            return None
        warm_up = WarmUp(self, settings._replace(can_anneal=True), states, seed, criterion)
        warm_up.adapt_annealing(_MAX_LEVEL_COUNT, _MAX_ANNEALING_FLOPS)
        return (warm_up.settings, warm_up.states) if warm_up.settings.level_count else None

    def reduce_step_size(
        self, settings: SamplerSettings, states: list[SamplerState]
    ) -> SamplerSettings:
        if settings.is_adjusted or settings.step_size < 1e-6:
            # Proposals that are not finite are rejected, so the step size cannot be the cause.
            raise WidthwiseError(
                f"The finite network's kernel overflows or is singular in {self.problem.x.dtype}. "
                "Raise the noise, scale the inputs down, or lower the variances."
            )
        return settings._replace(step_size=settings.step_size / 2)

    def has_step_bias(self, settings: SamplerSettings) -> bool:
        return not settings.is_adjusted

    def estimate_cost(self, settings: SamplerSettings) -> StepCost:
        scale, overhead = (0.5 if settings.has_float32_gradients else 1), self._overhead_flops
        measure_flops = scale * (self.fit_flops + self._predict_flops)
        if self._uses_pcn and not settings.can_anneal:
            unit_flops = _UNIT_OVERHEAD_FLOPS + 10 * len(self.problem.x) ** 2
            sweep_flops = 2 * self._forward_flops + self._feature_count * unit_flops
            return StepCost(sweep_flops + 2 * overhead, measure_flops + overhead)

        def count_step_flops(leapfrog_count: int, overhead: float) -> float:
            test_flops = settings.is_adjusted * (self.fit_flops + overhead)
            return leapfrog_count * (scale * self._gradient_flops + overhead) + test_flops

        step_flops = count_step_flops(settings.leapfrog_count, overhead)
        if not settings.level_count:
            is_short = not settings.is_adjusted and 1 < settings.leapfrog_count < _SHORT_TRAJECTORY
            return StepCost(step_flops, measure_flops + overhead, min_block_draws=1 + is_short)
        level_flops = count_step_flops(tempering.LEAPFROG_COUNT, _PARTICLE_OVERHEAD_FLOPS)
        particle_flops = (settings.level_count + 1) * level_flops + measure_flops
        annealing_flops = tempering.PARTICLE_COUNT * particle_flops
        return StepCost(step_flops, annealing_flops, max_thinning=_MAX_ANNEALED_THINNING)

    def summarize(self, settings: SamplerSettings, states: list[SamplerState]) -> ChainSummary:
        def draw_params(chain: int) -> PyTree:
            key = np.array([chain, 1], np.uint32)
            return _append_readout(key, self.problem, states[chain].position)

        acceptance_sum = sum(state.acceptance_sum for state in states)
        acceptance = float(acceptance_sum / max(sum(state.step_count for state in states), 1))
        may_miss_modes = self._min_width <= _MAX_FEW_MODES_WIDTH and not settings.level_count
        return ChainSummary(
            step_size=2 * math.atan(settings.step_size / 2),
            params=map_chains(draw_params, len(states), self.problem.x.dtype),
            acceptance=acceptance if settings.is_adjusted else None,
            problems=(MISSING_MODE_PROBLEM,) if may_miss_modes else (),
        )


@task_jit()
def _bound_condition_number(problem: FiniteProblem, hidden: PyTree) -> Scalar:
    """Return the kernel's trace over the noise, which bounds the condition number of K̃."""
    return (problem.compute_design(hidden) ** 2).sum() / problem.noise


@task_jit()
def _append_readout(key: PRNGKey, problem: FiniteProblem, position: Position) -> PyTree:
    """Return all parameters, with the readout drawn from its posterior at `position`."""
    hidden, readout = fit_readout(problem, position)
    return (*hidden, unstack_parameters(readout.draw_weights(key)))
