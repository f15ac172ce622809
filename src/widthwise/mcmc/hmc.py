"""Generalized Hamiltonian Monte Carlo (HMC) on all hidden weights, for any architecture.

A step refreshes part of the momentum (Horowitz, 1991), and then integrates a trajectory. The
Gaussian prior's part of the motion is an exact rotation, as in split HMC (Shahbaba, Lan, Johnson
and Neal, 2014), so only the likelihood limits the step size.

An *adjusted* step ends with a Metropolis test on the exact energy, so its gradient may be
approximate. An *unadjusted* step has no test. It is then the BAOAB scheme for underdamped Langevin
dynamics (Leimkuhler and Matthews, 2013), whose state is the position of the last gradient: its
distribution is exact for a Gaussian posterior, and otherwise biased by the step size.
"""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree, Scalar, ScalarLike

from widthwise.layers.activations import smooth_kinks
from widthwise.mcmc.preconditioner import Preconditioner
from widthwise.mcmc.problem import Position
from widthwise.mcmc.readout import (
    ReadoutPosterior,
    SwapControlVariate,
    fit_readout,
    measure_readout,
)
from widthwise.mcmc.transition import Measurement, TransitionKernel
from widthwise.numerics.random import PRNGKey, fold_in, sample_normal_like, sample_uniform

# The friction that every coordinate has, so that heavy ones also lose their excess energy.
_MIN_FRICTION = 0.04
# Each crossing of an activation's kink adds to the energy error. If kinks are smoothed over this
# multiple of the step size, only the two ends of a trajectory do.
_KINK_SMOOTHING = 1.1
# An unadjusted step is rejected if its energy error is this many times the tolerated one. The
# chain's next step is then smaller by a factor, to leave the stiff region.
_DIVERGENCE_RATIO, _RECOVERY_STEP_FACTOR = 30, 0.2
# In standard deviations of the momentum. At equilibrium an impulse is a fraction of that.
_MAX_IMPULSE = 4.0

Coordinates = Float[Array, " coordinates"]
Values = Float[Array | np.ndarray, " coordinates"]


class SamplerState(NamedTuple):
    """One chain's state. A checkpoint stores the fields in this order."""

    #: This and the next two are each a `Position` between blocks, and its coordinates inside one.
    position: PyTree
    momentum: PyTree
    #: The last gradient of the log-likelihood.
    gradient: PyTree
    #: NaN if it is not known. The next adjusted step then only evaluates it.
    log_likelihood: PyTree
    #: This chain's multiple of the kernel's step size.
    step_factor: PyTree
    #: The sum of the acceptance statistics of `step_count` steps.
    acceptance_sum: PyTree
    step_count: PyTree
    #: The probability with which the last annealing replaced the position.
    jump: PyTree


class HMC(TransitionKernel[SamplerState]):
    """One trajectory of all hidden weights and inferred hyperparameters."""

    target_acceptance: ClassVar[float] = 0.75
    #: This rotates the prior by π/2, which gives an independent draw from it.
    max_step_size: ClassVar[float] = 2.0

    preconditioner: Preconditioner
    control_variate: SwapControlVariate | None
    step_size: ScalarLike
    leapfrog_count: ScalarLike
    #: The rate at which the momentum is refreshed, relative to each coordinate's frequency.
    friction: ScalarLike
    is_adjusted: Bool[Array | np.ndarray | np.bool, ""]
    #: The unit of the energy error in the acceptance statistic. It is 1 for adjusted steps.
    energy_tolerance: ScalarLike
    has_float32_gradients: bool = eqx.field(static=True)

    def init(self, state: SamplerState) -> SamplerState:
        position, momentum = map(self.preconditioner.encode, state[:2])
        return SamplerState(position, momentum, self._cast_for_gradient(0 * position), *state[3:])

    def get_chain_state(self, state: SamplerState) -> SamplerState:
        vectors = (self.decode(vector.astype(state.position.dtype)) for vector in state[:3])
        return SamplerState._make([*vectors, *state[3:]])

    def step(self, key: PRNGKey, state: SamplerState, beta: ScalarLike = 1.0) -> SamplerState:
        """Return the state after a step for the prior times the likelihood to the power `beta`."""
        is_adjusted, is_known = self.is_adjusted, ~jnp.isnan(state.log_likelihood)
        size_draw, test_draw = sample_uniform(fold_in(key, 0), (2,)).astype(state.momentum.dtype)
        jitter = jnp.where(is_adjusted, _jitter_step_size(size_draw), state.step_factor)
        curvatures, leapfrog_count = self.preconditioner.curvatures, self.leapfrog_count
        frequencies = compute_frequencies(curvatures)
        # The likelihood's curvature, which limits the steps, is proportional to beta.
        steps = self.step_size * frequencies
        steps *= jax.lax.rsqrt(beta + (1 - beta) * steps**2)
        smoothing = _KINK_SMOOTHING * average_frequencies(steps, curvatures)
        steps *= jitter * jnp.where(is_known, 1, ~is_adjusted * _RECOVERY_STEP_FACTOR)
        gradient_fn = partial(self._compute_gradient, jnp.where(is_adjusted, smoothing, 1e-12))

        # Half a step under the prior is a rotation whose angle has the tangent steps / 2.
        cos = jax.lax.rsqrt(1 + steps**2 / 4)
        sin = cos * steps / 2
        # An unadjusted step starts at a gradient, and an adjusted one midway between two. The
        # momentum is refreshed midway, where its distribution is exact.
        position, momentum = state.position, state.momentum
        midway = _rotate(position, momentum, cos, sin)
        position, momentum = _select(is_adjusted, (position, momentum), midway)
        # A friction that depended on beta would make a reversed annealing path inexact.
        friction = self.friction * frequencies + _MIN_FRICTION
        decay = jnp.exp(-friction * leapfrog_count * self.step_size)
        noise = sample_normal_like(fold_in(key, 1), momentum)
        momentum = decay * momentum + jnp.sqrt(1 - decay**2) * noise

        def take_step(_: Scalar, carry: tuple) -> tuple:
            position, momentum = _rotate(carry[0], carry[1], cos**2 - sin**2, 2 * cos * sin)
            value, gradient = gradient_fn(position)
            return position, momentum + _limit_impulse(beta * steps * gradient), value, gradient

        start = _rotate(position, momentum, cos, -sin)
        *end, value, gradient = jax.lax.fori_loop(
            0, leapfrog_count, take_step, (*start, state.log_likelihood, state.gradient)
        )
        # (a − b)·(a + b) avoids the cancellation in |a|² − |b|², which rotations do not change.
        work = sum(jnp.vdot(a - b, a + b) for a, b in zip(end, start, strict=True)) / 2
        # At a gradient, the energy counts only half of that gradient's impulse.
        impulse = _limit_impulse(steps * gradient)
        value += jnp.vdot(impulse, end[1] - impulse / 4) / 2
        end, end_momentum = _select(is_adjusted, _rotate(end[0], end[1], cos, sin), tuple(end))
        value = jax.lax.cond(is_adjusted, lambda: self._compute_log_likelihood(end), lambda: value)
        log_ratio = (beta * (value - state.log_likelihood) - work) / self.energy_tolerance
        has_passed = jnp.where(
            is_adjusted,
            is_accepted(jnp.log(test_draw), log_ratio),
            abs(log_ratio) < _DIVERGENCE_RATIO,
        )
        proposed = state._replace(
            position=end, momentum=end_momentum, log_likelihood=value, gradient=gradient
        )
        # A rejection reverses the momentum. After a divergence, that would only retrace the path.
        reversed_state = state._replace(momentum=-momentum)
        restarted = state._replace(momentum=noise, log_likelihood=jnp.nan * value)
        has_passed |= ~is_known & (is_adjusted | jnp.isfinite(value))
        state = _select(has_passed, proposed, _select(is_adjusted, reversed_state, restarted))
        # This has the mean of min(1, ratio) at equilibrium, and a smaller variance.
        acceptance = jnp.nan_to_num(2 * jax.nn.sigmoid(-abs(log_ratio)))
        return state._replace(
            acceptance_sum=state.acceptance_sum + is_known * acceptance,
            step_count=state.step_count + is_known,
        )

    def measure(self, key: PRNGKey, state: SamplerState) -> Measurement:
        position = self.decode(state.position)
        arguments = self._cast_for_gradient((self.problem, position, self.control_variate))
        draw = measure_readout(key, *arguments)
        return jax.tree.map(lambda value: value.astype(state.position.dtype), draw)

    def decode(self, coordinates: Coordinates) -> Position:
        """Return the position at `coordinates`, in their precision."""
        axes = [axes.astype(coordinates.dtype) for axes in self.preconditioner.axes]
        preconditioner = self.preconditioner._replace(axes=axes)
        return preconditioner.decode(coordinates, self.problem.position_prior)

    def _cast_for_gradient(self, tree: PyTree) -> PyTree:
        def cast(value: Any) -> Any:
            return jnp.asarray(value, jnp.float32) if jnp.result_type(value).kind == "f" else value

        return jax.tree.map(cast, tree) if self.has_float32_gradients else tree

    def _compute_log_likelihood(self, coordinates: Coordinates) -> Scalar:
        _, readout = fit_readout(self.problem, self.decode(coordinates))
        # A singular or overflowing kernel has no likelihood.
        value = readout.compute_log_likelihood(self.problem.noise)
        return jnp.where(jnp.isfinite(value), value, -jnp.inf)

    def _compute_gradient(
        self, smoothing: Scalar, coordinates: Coordinates
    ) -> tuple[Scalar, Coordinates]:
        """Return the log-likelihood and its gradient, for the network with smoothed kinks."""
        problem, smoothing, start = self._cast_for_gradient((self.problem, smoothing, coordinates))

        def compute_design(coordinates: Coordinates) -> tuple[Array, Array]:
            position = self.decode(coordinates)
            net, noise = problem.apply_hyperparameters(position)
            return problem.resolve_position(position, smooth_kinks(net, smoothing))[1], noise

        (psi, noise), pull_back = jax.vjp(compute_design, start)
        readout = ReadoutPosterior(psi, problem.y, noise)
        value = readout.compute_log_likelihood(problem.noise).astype(coordinates.dtype)
        return value, pull_back(readout.compute_evidence_gradient())[0]


def compute_frequencies(curvatures: Values) -> Values:
    """Return each coordinate's frequency under the prior: the inverse root of its mass.

    With this mass, a Gaussian posterior has the frequency 1 in every direction.
    """
    return (1 + curvatures) ** -0.5


def average_frequencies(frequencies: Values, curvatures: Values) -> Any:
    """Return the root mean square of `frequencies`, weighted by their effect on the likelihood."""
    weights = curvatures + 1e-20
    return (((weights * frequencies**2).sum() + 1e-20) / (weights.sum() + 1e-20)) ** 0.5


def is_accepted(
    threshold: Float[Array, "*#shape"], log_ratio: Float[Array, "*#shape"]
) -> Bool[Array, "*#shape"]:
    """Return the Metropolis decision. A `log_ratio` that overflowed or is NaN is rejected."""
    return (threshold < log_ratio) & (log_ratio < jnp.inf)


def _jitter_step_size(uniform_draw: Scalar) -> Scalar:
    """Return a random factor on the step size, since trajectories of one length can be periodic.

    One in ten is much smaller, so that a chain can leave a region stiffer than those of warm-up.
    """
    return jnp.where(uniform_draw < 0.1, 0.1 + 6 * uniform_draw, 0.65 + 0.55 * uniform_draw)


def _limit_impulse(impulse: Coordinates) -> Coordinates:
    """Bound a change of momentum, so that a stiff region cannot throw a chain far off."""
    return jnp.clip(impulse, -_MAX_IMPULSE, _MAX_IMPULSE)


def _rotate(
    position: Coordinates, momentum: Coordinates, cos: Coordinates, sin: Coordinates
) -> tuple[Coordinates, Coordinates]:
    return cos * position + sin * momentum, cos * momentum - sin * position


def _select(condition: ScalarLike, first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(partial(jnp.where, condition), first, second)
