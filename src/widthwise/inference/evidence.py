"""The log evidence at a finite width: first order in 1/N where it holds, and annealing elsewhere.

The evidence is E exp ℓ, where ℓ is the log evidence of the GP that a prior draw of the hidden
weights defines. The mean of ℓ differs from its limit by O(1/N), and its k-th cumulant is of order
1/Nᵏ⁻¹. So to first order the log evidence is E ℓ + ½ Var ℓ.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
from jaxtyping import Array, Float
from scipy.special import logsumexp

from widthwise.core.compilation import task_jit
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import StoppingCriterion
from widthwise.core.parallel import map_tasks
from widthwise.core.precision import use_precision
from widthwise.core.progress import track_progress
from widthwise.core.resources import limit_blas_threads, require_memory
from widthwise.core.results import Measured
from widthwise.inference.ensemble import MemberCost
from widthwise.inference.finite_width import (
    MIN_WIDTH_FACTOR,
    FiniteWidthPredictor,
    require_sampler_noise,
)
from widthwise.layers.static_analysis import estimate_live_values
from widthwise.mcmc import tempering
from widthwise.mcmc.problem import FiniteProblem, Position, create_finite_problem
from widthwise.mcmc.readout import fit_readout
from widthwise.mcmc.sampler import DEFAULT_MAX_FLOPS, Sampler
from widthwise.mcmc.warm_up import WarmUp
from widthwise.numerics.random import PRNGKey, sample_normal_like

# A wider network is extrapolated from this multiple of the score's deviation, or from this width.
_PILOT_WIDTH_FACTOR, _MIN_PILOT_WIDTH = 32, 512
# The omitted terms are at most this multiple of the kept ones, times the deviation over the width.
_TRUNCATION_FACTOR = 1.5
_MIN_NETWORK_COUNT, _NETWORKS_PER_ROUND = 64, 16
# With fewer chains than an unadjusted run needs, warm-up adapts to the Metropolis test.
_CHAIN_COUNT = 3
_MIN_ROUND_COUNT, _MAX_LEVEL_COUNT = 6, 4096
# The rate is fixed, since the sizes that it allows determine the result. The second value is a
# lower bound on the cost of a level.
_FLOPS_PER_ALLOWED_SECOND, _FLOPS_PER_LIVE_VALUE = 6e10, 30


def estimate_log_evidence(request: FiniteWidthPredictor) -> Measured:
    """Return the more accurate of the two methods' results, from the first if it meets `rtol`."""
    post, widths, deadline = request.post, request.widths, request.deadline
    if not widths:
        return Measured(post.log_evidence, 0.0)
    require_sampler_noise(post.noise, widths)
    max_flops = DEFAULT_MAX_FLOPS if deadline.is_unlimited else math.inf
    criterion, results = StoppingCriterion(request.rtol, deadline, max_cost=max_flops), []
    with use_precision(), limit_blas_threads(1):
        if request.is_first_order_possible():
            results.append(_expand_to_first_order(request, criterion.scale_limits(0.4)))
        if not results or results[0].error > request.rtol:
            # Warm-up takes a fraction of its time limit, which must therefore start now.
            criterion = replace(criterion, deadline=deadline.allot_remaining(1))
            results += filter(None, [_anneal(request, criterion)])
    if not results:
        raise WidthwiseError(
            f"First order does not hold at width {min(widths)}, and annealing from the prior does "
            f"not reach the posterior of {post.y.size:,} target values within the limits. Increase "
            "max_seconds, or use fewer training points, more noise or a larger width."
        )
    return min(results, key=lambda result: result.error)


def _create_problem(request: FiniteWidthPredictor, widths: tuple[int, ...]) -> FiniteProblem:
    post = request.post
    data = request.x, post.y, request.x[:1]
    return create_finite_problem(request.net, *data, widths, post.noise, dtype=np.dtype(float))[0]


def _compute_normalization(problem: FiniteProblem) -> float:
    """Return the term of ℓ that the sampler's log-likelihood leaves out."""
    (n, output_count), feature_count = problem.y.shape, problem.prior[-1]["weight"].shape[0] + 1
    null_term = max(n - feature_count, 0) * math.log(problem.noise)
    return -output_count * (n * math.log(2 * math.pi) + null_term) / 2


@task_jit()
def _draw_log_likelihood(problem: FiniteProblem, key: PRNGKey) -> Float[Array, ""]:
    hidden = sample_normal_like(key, problem.prior[:-1], problem.x.dtype)
    return fit_readout(problem, Position(hidden))[1].log_evidence


def _expand_to_first_order(request: FiniteWidthPredictor, limits: StoppingCriterion) -> Measured:
    """Return E ℓ + ½ Var ℓ from prior draws, with an error that includes the omitted terms."""
    post, min_width = request.post, min(request.widths)
    deviation = math.sqrt(post._expansion.estimate_score_variance(1).value) + len(request.widths)
    scale = min(max(_PILOT_WIDTH_FACTOR * deviation, _MIN_PILOT_WIDTH) / min_width, 1)
    # Costly networks are drawn narrower, down to the width from which first order holds.
    max_flops = min(limits.max_cost, _FLOPS_PER_ALLOWED_SECOND * limits.deadline.max_seconds)
    while scale * min_width > 2 * MIN_WIDTH_FACTOR * deviation:
        pilot = [math.ceil(scale * width) for width in request.widths]
        flops = MemberCost.estimate(request.net, post.x, post.y, tuple(pilot)).fit_flops
        if _MIN_NETWORK_COUNT * flops <= max_flops:
            break
        scale /= 2
    widths = tuple(math.ceil(scale * width) for width in request.widths)
    problem, scale = _create_problem(request, widths), min(widths) / min_width
    offset, flops = _compute_normalization(problem) - post.log_evidence, Sampler(problem).fit_flops
    values = np.zeros(0)
    with track_progress("Log evidence") as report:
        while True:
            indices = range(len(values), len(values) + max(_NETWORKS_PER_ROUND, len(values) // 8))
            keys = (np.random.SeedSequence([request.seed, i]).generate_state(2) for i in indices)
            draws = map_tasks(lambda key: offset + float(_draw_log_likelihood(problem, key)), keys)
            values = np.append(values, list(draws))
            halved_squares = (values - values.mean()) ** 2 / 2
            terms = scale * (values + halved_squares * len(values) / (len(values) - 1))
            error = terms.std() / math.sqrt(len(values) - 1)
            magnitude = scale * (abs(values.mean()) + halved_squares.mean())
            truncation = _TRUNCATION_FACTOR * magnitude * deviation / min(widths)
            spent = limits.compute_spent_fraction(0, len(values) * flops)
            # Below half of the truncation error, further draws gain nothing.
            progress = float(max(0.7 * request.rtol, truncation / 2) / (error + 1e-300)) ** 2
            progress = max(min(progress, len(values) / _MIN_NETWORK_COUNT), spent)
            report(progress)
            if progress >= 1:
                value = post.log_evidence + float(terms.mean())
                return Measured(value, math.hypot(error, truncation))


def _anneal(request: FiniteWidthPredictor, criterion: StoppingCriterion) -> Measured | None:
    """Return the log of the mean weight of annealed particles, or None if they are too few."""
    net, post, seed = request.net, request.post, request.seed
    affordable = min(criterion.max_cost, _FLOPS_PER_ALLOWED_SECOND * criterion.deadline.max_seconds)
    max_flops = affordable / _MIN_ROUND_COUNT / _CHAIN_COUNT
    # Annealing takes at least about one level for each target value.
    live_values = tempering.PARTICLE_COUNT * estimate_live_values(net, post.x, request.widths)
    if live_values * post.y.size * _FLOPS_PER_LIVE_VALUE > max_flops:
        return None
    require_memory(8 * _CHAIN_COUNT * live_values, "Annealing", "Use a smaller width.")
    problem = _create_problem(request, request.widths)
    sampler, generator = Sampler(problem), np.random.default_rng([seed, 4])
    states = [sampler.create_state(problem.draw_params(generator)) for _ in range(_CHAIN_COUNT)]
    settings = sampler.create_settings(None, states)._replace(can_anneal=True)
    warm_up = WarmUp(sampler, settings, states, seed, criterion)
    warm_up.adapt_kernel()
    warm_up.adapt_annealing(_MAX_LEVEL_COUNT, max_flops)
    if not warm_up.settings.level_count:
        return None
    kernel = sampler.build_kernel(warm_up.settings)
    flops = _CHAIN_COUNT * sampler.estimate_cost(warm_up.settings).measure_flops

    def compute_log_weights(key: np.ndarray) -> np.ndarray:
        # The first particle is a chain's state, and no draw from the prior.
        return np.asarray(tempering.compute_log_weights(kernel, key, warm_up.states[0]))[1:]

    log_weights = np.zeros(0)
    with track_progress("Log evidence") as report:
        for round_count in itertools.count(1):
            keys = generator.integers(2**32, size=(_CHAIN_COUNT, 2), dtype=np.uint32)
            log_weights = np.append(log_weights, list(map_tasks(compute_log_weights, keys)))
            value = logsumexp(log_weights) - math.log(len(log_weights))
            error = np.exp(log_weights - value).std(ddof=1) / math.sqrt(len(log_weights))
            progress = min((request.rtol / (error + 1e-300)) ** 2, round_count / _MIN_ROUND_COUNT)
            progress = max(progress, criterion.compute_spent_fraction(0, round_count * flops))
            report(progress)
            if progress >= 1:
                break
    return Measured(float(value + _compute_normalization(problem)), float(error))
