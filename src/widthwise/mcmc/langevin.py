"""Training by Langevin dynamics: the finite-width paper's noisy gradient descent (its Eq. 1).

The update is Δw = −(γw + ∇L) dt + √(2T dt) ξ, with T = 2σ². Parameters are stored as
θ = w / √(prior variance). The weight decay γ = T / (prior variance) then turns the update into
Δθ = −h ∇U + √(2h) ξ, with U = |θ|²/2 + L/T and h = γ dt. The *stiffness* is h times the largest
eigenvalue of U's Hessian.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Scalar, ScalarLike

from widthwise.core.compilation import task_jit
from widthwise.core.cost_model import ELEMENTWISE_FLOPS, LAYER_OVERHEAD_FLOPS
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import StoppingCriterion
from widthwise.mcmc import transition
from widthwise.mcmc.problem import FiniteProblem, compute_inner_product, count_elements
from widthwise.mcmc.transition import ChainAlgorithm, ChainSummary, Measurement, StepCost
from widthwise.numerics.random import PRNGKey, sample_normal_like

_UNSTABLE_STIFFNESS = 2.0
# The range of the stiffness that the automatic step size targets.
_MIN_TARGET_STIFFNESS, _MAX_TARGET_STIFFNESS = 0.1, 0.8
_WARM_UP_STEP_COUNTS = (8, 24, 64, 128, 256)
_MAX_WARM_UP_TIME_FRACTION = 0.3
_POWER_ITERATION_COUNT = 16
_MAX_RESTART_COUNT = 8
# A step size that is smaller by less than this fraction is not worth discarding a run's averages.
_STEP_SIZE_RTOL = 0.01
_DIVERGENCE_MESSAGE = (
    "Training diverged at every step size that was tried. Scale the inputs and targets down, lower "
    "the variances, or raise the noise."
)


class LangevinState(NamedTuple):
    """One chain's state. A checkpoint stores the fields in this order."""

    params: PyTree
    #: The previous step's ξ, in float32.
    noise: PyTree


class LangevinSettings(NamedTuple):
    """The result of warm-up."""

    #: The user's dt, or else the h that all parameters share.
    step_size: float
    restart_count: int = 0
    #: What an automatic step size was chosen for. None in checkpoints of format 1.
    target_stiffness: float | None = None


class LangevinKernel(transition.TransitionKernel[LangevinState]):
    """One step of the discretised overdamped Langevin equation, with no Metropolis test."""

    #: h for each array of parameters.
    step_sizes: PyTree
    #: The weight of the previous step's noise. 0 gives the Euler–Maruyama scheme. ½ gives that of
    #: Leimkuhler and Matthews (2013), whose equilibrium is exact for a quadratic loss.
    previous_noise_weight: ScalarLike

    def step(self, key: PRNGKey, state: LangevinState) -> LangevinState:
        def update(theta: Array, gradient: Array, old: Array, new: Array, h: Scalar) -> Array:
            weight = self.previous_noise_weight
            noise = (weight * old + (1 - weight) * new).astype(theta.dtype)
            return theta - h * (theta + gradient) + jnp.sqrt(2 * h) * noise

        noise, gradient = sample_normal_like(key, state.noise), self.compute_gradient(state.params)
        params = jax.tree.map(update, state.params, gradient, state.noise, noise, self.step_sizes)
        return LangevinState(params, noise)

    def measure(self, key: PRNGKey, state: LangevinState) -> Measurement:
        outputs = self.problem.compute_outputs(state.params, self.problem.x_test)
        loss = self.problem.compute_loss(state.params)
        zeros, energy = jnp.zeros_like(outputs), loss / (2 * self.problem.noise)
        return Measurement(outputs, zeros[:, :1], zeros, outputs, state.params, loss, energy)

    def compute_gradient(self, params: PyTree) -> PyTree:
        """Return the gradient of L / T."""
        return jax.grad(lambda p: self.problem.compute_loss(p) / (2 * self.problem.noise))(params)


@task_jit()
def _estimate_stiffness(kernel: LangevinKernel, params: PyTree) -> Scalar:
    """Return the largest eigenvalue of √h H √h for U's Hessian H, by power iteration."""
    _, apply_hessian = jax.linearize(kernel.compute_gradient, params)

    def scale(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda v, h: jnp.sqrt(h) * v, tree, kernel.step_sizes)

    def iterate(_: Scalar, vector: PyTree) -> PyTree:
        norm = jnp.sqrt(compute_inner_product(vector, vector))
        unit = scale(jax.tree.map(lambda v: v / norm, vector))
        return scale(jax.tree.map(jnp.add, unit, apply_hessian(unit)))

    start = sample_normal_like(jnp.ones(2, jnp.uint32), params)
    vector = jax.lax.fori_loop(0, _POWER_ITERATION_COUNT, iterate, start)
    return jnp.sqrt(compute_inner_product(vector, vector))


class LangevinTraining(ChainAlgorithm[LangevinSettings, LangevinState]):
    """The algorithm of `ww.train`.

    Args:
        problem: The network and its data.
        step_size: One dt for all weights, with the Euler–Maruyama scheme. With None, warm-up
            chooses one h for all parameters, which then relax at the same rate.
        step_scale: A factor on the automatic step size.
        rtol_ratio: The run's `rtol` over its default.
    """

    name = "langevin"
    settings_type = LangevinSettings

    def __init__(
        self, problem: FiniteProblem, step_size: float | None, step_scale: float, rtol_ratio: float
    ) -> None:
        if not problem.net.traits.differentiable:
            raise WidthwiseError(
                "Training needs gradients, and this network has a discontinuous activation, such "
                "as the step function. Use ww.sample, which reaches the same equilibrium."
            )
        super().__init__(problem)
        self._fixed_step_size, self._step_scale = step_size, step_scale
        # A smaller rtol would resolve a smaller bias, so it takes a smaller step size.
        stiffness = _MAX_TARGET_STIFFNESS * min(rtol_ratio, 1) ** 0.5
        self._target_stiffness = step_scale * max(stiffness, _MIN_TARGET_STIFFNESS)
        self._forward_flops = problem.count_forward_flops()
        self._parameter_count = count_elements(problem.prior)
        self._variances = jax.tree.map(lambda leaf: float(leaf.variance), problem.prior)
        self._temperature = 2 * float(problem.noise)

    def create_state(self, params: PyTree) -> LangevinState:
        return LangevinState(params, jax.tree.map(lambda p: np.zeros(p.shape, np.float32), params))

    def build_kernel(self, settings: LangevinSettings) -> LangevinKernel:
        step_sizes = jax.tree.map(self.problem.x.dtype.type, self._expand_step_size(settings))
        previous_noise_weight = np.float32(0.5 if self._fixed_step_size is None else 0)
        return LangevinKernel(self.problem, step_sizes, previous_noise_weight)

    def warm_up(
        self, states: list[LangevinState], seed: int, criterion: StoppingCriterion
    ) -> tuple[LangevinSettings, list[LangevinState]]:
        if self._fixed_step_size is not None:
            return LangevinSettings(self._fixed_step_size), states
        curvatures = [self._estimate_curvature(states)]
        for index, step_count in enumerate(_WARM_UP_STEP_COUNTS):
            step_size = min(self._target_stiffness, 0.5) / max(curvatures[-2:])
            kernel = self.build_kernel(LangevinSettings(step_size))
            advanced, _ = transition.run_blocks(kernel, states, [[seed, 1, index]], 1, step_count)
            curvature = self._estimate_max_stiffness(LangevinSettings(1.0), advanced)
            if curvature * step_size < _UNSTABLE_STIFFNESS:
                states = advanced
                curvatures.append(curvature)
            else:
                curvatures.append(4 * max(curvatures[-2:]))
            if criterion.deadline.elapsed_fraction > _MAX_WARM_UP_TIME_FRACTION:
                break
        # With few data the prior sets the curvature and the loss is far from quadratic, so the
        # constant bounds the step size.
        step_size = self._target_stiffness / (max(curvatures[-3:]) + 10)
        return LangevinSettings(step_size, 0, self._target_stiffness), states

    def refine_settings(
        self,
        settings: LangevinSettings,
        states: list[LangevinState],
        seed: int,
        criterion: StoppingCriterion,
    ) -> LangevinSettings | None:
        # Format 1 does not store the target. There, a new warm-up shows whether it has changed.
        stored_target = settings.target_stiffness or self._step_scale * _MAX_TARGET_STIFFNESS
        if self._fixed_step_size is not None or self._target_stiffness >= stored_target:
            return None
        refined, _ = self.warm_up(states, seed, criterion)
        step_size = refined.step_size / 2**settings.restart_count
        if step_size > (1 - _STEP_SIZE_RTOL) * settings.step_size:
            return None
        return refined._replace(step_size=step_size, restart_count=settings.restart_count)

    def is_stable(self, settings: LangevinSettings, states: list[LangevinState]) -> bool:
        return self._estimate_max_stiffness(settings, states) < _UNSTABLE_STIFFNESS

    def reduce_step_size(
        self, settings: LangevinSettings, states: list[LangevinState]
    ) -> LangevinSettings:
        step_size, restart_count, _ = settings
        if self._fixed_step_size is not None:
            suggestion = min(0.25 / self._estimate_curvature(states), step_size / 4)
            raise WidthwiseError(
                f"Training diverged with step_size={step_size:g}. Try step_size={suggestion:.1e}, "
                "or omit step_size to have it chosen automatically."
            )
        if restart_count >= _MAX_RESTART_COUNT:
            raise WidthwiseError(_DIVERGENCE_MESSAGE)
        return settings._replace(step_size=step_size / 2, restart_count=restart_count + 1)

    def estimate_cost(self, settings: LangevinSettings) -> StepCost:
        n, n_test = len(self.problem.x), len(self.problem.x_test)
        step_flops = 3 * self._forward_flops * n + ELEMENTWISE_FLOPS * self._parameter_count
        max_step_size = max(jax.tree.leaves(self._expand_step_size(settings)))
        return StepCost(
            step_flops=step_flops + 2 * LAYER_OVERHEAD_FLOPS * len(self.problem.net.layers),
            measure_flops=8 * self._forward_flops * (n + n_test),
            # The prior relaxes in 1 / h steps.
            min_thinning=int(0.02 / max(max_step_size, 1e-6)),
        )

    def summarize(self, settings: LangevinSettings, states: list[LangevinState]) -> ChainSummary:
        min_variance = min(filter(None, jax.tree.leaves(self._variances)), default=0.0)
        step_size = self._fixed_step_size or settings.step_size * min_variance / self._temperature
        return ChainSummary(step_size, jax.tree.map(np.array, [state.params for state in states]))

    def _expand_step_size(self, settings: LangevinSettings) -> PyTree:
        """Return h for each array of parameters."""
        if self._fixed_step_size is None:
            return jax.tree.map(lambda _: settings.step_size, self._variances)
        numerator = self._temperature * settings.step_size
        return jax.tree.map(lambda v: numerator / v if v else 0.0, self._variances)

    def _estimate_max_stiffness(
        self, settings: LangevinSettings, states: list[LangevinState]
    ) -> float:
        """Return the largest stiffness over the chains, or infinity if one has overflowed."""
        kernel = self.build_kernel(settings)
        values = transition.map_chains(
            lambda chain: _estimate_stiffness(kernel, states[chain].params),
            len(states),
            self.problem.x.dtype,
        )
        return float(np.nan_to_num(np.max(values), nan=np.inf, posinf=np.inf))

    def _estimate_curvature(self, states: list[LangevinState]) -> float:
        """Return the stiffness at a step size of 1, or raise WidthwiseError if it overflows."""
        curvature = self._estimate_max_stiffness(LangevinSettings(1.0), states)
        if not np.isfinite(curvature):
            raise WidthwiseError(_DIVERGENCE_MESSAGE)
        return curvature
