"""Annealed importance sampling (Neal, 2001), which gives separate modes their right weights.

A particle is drawn from the prior, and takes one adjusted step at each of a rising sequence of
inverse temperatures β. Its weight has the evidence as its expectation. A trajectory at β = 1 enters
a mode of little mass so rarely that a run looks converged without it, but the particles reach every
mode, whatever the number of training points.
"""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar, ScalarLike

from widthwise.core.compilation import task_jit
from widthwise.mcmc.hmc import HMC, SamplerState
from widthwise.mcmc.transition import Measurement
from widthwise.numerics.random import PRNGKey, fold_in, sample_normal_like, sample_uniform

PARTICLE_COUNT = 32
#: The leapfrog steps at each inverse temperature.
LEAPFROG_COUNT = 2
_FRICTION = 1.0


class AnnealedHMC(HMC):
    """HMC in which each draw resamples the state from itself and from annealed particles.

    This is iterated sampling importance resampling (Andrieu, Lee and Vihola, 2018). The current
    state gets its weight from the reversed annealing path, which keeps the kernel exact. A draw's
    moments are averaged over all particles, so they include modes that no chain moves to.
    """

    #: The number of inverse temperatures strictly between 0 and 1.
    level_count: Scalar | np.integer
    #: The logarithm of the ratio of 1 to the β below which the likelihood has little effect.
    log_beta_range: ScalarLike
    particle_count: int = eqx.field(static=True, default=PARTICLE_COUNT)

    def draw(self, key: PRNGKey, state: SamplerState) -> tuple[SamplerState, Measurement]:
        def measure_state() -> tuple[SamplerState, Measurement]:
            draw = self.measure(key, state)
            return state, draw._replace(variance=jnp.broadcast_to(draw.variance, draw.mean.shape))

        return jax.lax.cond(self.level_count > 0, lambda: self._resample(key, state), measure_state)

    def _resample(self, key: PRNGKey, state: SamplerState) -> tuple[SamplerState, Measurement]:
        particles, log_weights = self.anneal(fold_in(key, 0), state)
        # The first particle ended at the prior, and stands for the state that it started from.
        particles = jax.tree.map(lambda all, first: all.at[0].set(first), particles, state)
        weights = jax.nn.softmax(log_weights)
        draws = jax.vmap(self.measure, (None, 0))(fold_in(key, 1), particles)

        def average(values: Array) -> Array:
            return jnp.tensordot(weights, jnp.where(weights[:, None, None] > 0, values, 0), 1)

        mean = average(draws.mean)
        variance = average(draws.variance + (draws.mean - mean) ** 2)
        index = jnp.argmax(log_weights - jnp.log(-jnp.log(sample_uniform(key, weights.shape))))
        chosen, draw = jax.tree.map(lambda values: values[index], (particles, draws))
        state = state._replace(
            position=chosen.position, log_likelihood=chosen.log_likelihood, jump=1 - weights[0]
        )
        return state, draw._replace(mean=mean, variance=variance)

    def anneal(
        self, key: PRNGKey, state: SamplerState
    ) -> tuple[SamplerState, Float[Array, " particles"]]:
        """Return the particles at the ends of their paths, and their log weights.

        The first particle starts at `state` and takes the path in reverse.
        """
        kernel = replace(self, leapfrog_count=LEAPFROG_COUNT, friction=_FRICTION)

        def run_particle(index: Scalar) -> tuple[SamplerState, Scalar]:
            particle_key = fold_in(key, index)

            def compute_beta(level: Scalar) -> Scalar:
                fraction = (level / (self.level_count + 1)).astype(state.position.dtype)
                exponent = self.log_beta_range * jnp.where(index == 0, 1 - fraction, fraction)
                return jnp.expm1(exponent) / jnp.expm1(self.log_beta_range)

            def take_step(level: Scalar, carry: tuple[SamplerState, Scalar]) -> tuple:
                beta = compute_beta(level)
                particle = kernel.step(fold_in(particle_key, level + 1), carry[0], beta)
                increment = abs(compute_beta(level + 1) - beta) * particle.log_likelihood
                return particle, carry[1] + increment

            position, momentum = sample_normal_like(fold_in(particle_key, 0), (state.position,) * 2)
            zero = jnp.zeros_like(state.log_likelihood)
            start = state._replace(
                position=jnp.where(index == 0, state.position, position),
                momentum=momentum,
                log_likelihood=zero + jnp.nan,
            )
            return jax.lax.fori_loop(0, self.level_count + 1, take_step, (start, zero))

        return jax.vmap(run_particle)(jnp.arange(self.particle_count))


@task_jit()
def compute_log_weights(
    kernel: AnnealedHMC, key: PRNGKey, state: SamplerState
) -> Float[Array, " particles"]:
    """Return the log weights of `kernel.anneal`, for a chain's state between blocks."""
    return kernel.anneal(key, kernel.init(state))[1]
