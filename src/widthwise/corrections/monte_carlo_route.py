"""Monte Carlo estimation of a sum of independent terms, and the base class of such routes.

Each term is the mean of independent batches, whose scatter gives its standard error. A term is a
part of the coefficients of one hidden layer, or of several. A batch's key depends only on the seed
and the batch's index, so the result does not depend on the number of cores or workers. New batches
go to the term where they remove the most variance per unit of cost, which approaches Neyman's
optimal allocation.

With a time limit, batches start only if their measured duration fits in it. The set-up and
`_MIN_BATCHES` of each term are the least work that gives a result with a standard error.
"""

import abc
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from widthwise.core import cost_model
from widthwise.core.distributed import DistributedMap, get_cluster_thread_count
from widthwise.core.monte_carlo import Accumulator, Deadline, StoppingCriterion, enforce_deadline
from widthwise.core.parallel import split_range
from widthwise.core.precision import use_precision
from widthwise.core.progress import track_progress, track_subtask
from widthwise.core.resources import get_core_count
from widthwise.core.results import Measured, Moments, compute_rms, compute_weighted_sum
from widthwise.corrections import route
from widthwise.corrections.route import AnyPoints, CorrectionRequest, CorrectionRoute, ErrorTarget
from widthwise.layers.network import Sequential

#: Maps a key to one batch's estimates of the mean's coefficient, of the variance's coefficient and,
#: optionally, of the score variance E ℓ′². The coefficients' first axis is the term's layers.
#: It must be picklable, to run on a cluster.
type BatchSampler = Callable[[Any], Sequence[Any]]
#: Those three estimates, from compiled code.
type BatchEstimate = tuple[Array, Array, Array]
type _Batch = list[np.ndarray]

_MIN_BATCHES, _PILOT_BATCHES, _BATCHES_PER_ROUND = 4, 8, 8
# The scatter of fewer batches is too unreliable a standard error to stop on.
_MIN_BATCHES_TO_STOP = 32
# A time limit should hold at least this many batches, over all terms.
_MIN_BATCHES_PER_LIMIT = 128
_BATCH_COST, _MAX_BATCH_SIZE = 1.5e8, 2**13
_MAX_BATCHES_PER_TASK, _MAX_PREFETCHED_BYTES = 32, 2**27
_REPLICATE_COUNT = 32
# The set-up and the first batches take at least this multiple of the set-up's estimated time.
_MIN_WORK_PER_SETUP = 1.5
# The subject and the remedy in the message of a `DeadlineExceededError`.
_TIMEOUT_WORDING = "The correction", "use fewer training or test points"


def choose_batch_size(sample_cost: float, minimum: int) -> int:
    """Return the samples per batch: a power of two, so that similar sizes share compiled code."""
    exponent = np.log2(np.clip(_BATCH_COST / sample_cost, 1, _MAX_BATCH_SIZE))
    return max(2 ** int(exponent), minimum)


def average_samples(sample: Callable[[Array], BatchEstimate], count: Array) -> BatchEstimate:
    """Return the mean of `sample` at the first `count` indices. A new count does not recompile."""
    # With `jit`, the loop and `eval_shape` share one trace.
    sample = jax.jit(sample)

    def add_sample(index: Array, total: BatchEstimate) -> BatchEstimate:
        return jax.tree.map(lambda old, new: old + new / count, total, sample(index))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(sample, count))
    return jax.lax.fori_loop(0 * count, count, add_sample, zeros)


def _sample_batches(sampler: BatchSampler, seed: list[int], indices: list[int]) -> list[_Batch]:
    """Return the estimates of the batches at `indices`. This is the task that workers run."""
    keys = (np.random.SeedSequence([*seed, index]).generate_state(2) for index in indices)
    return [[route.require_no_overflow(np.asarray(part)) for part in sampler(key)] for key in keys]


class TermEstimator:
    """The running estimate of one term.

    Args:
        sampler: Computes one batch.
        seed: The entropy of the batches' keys, which must differ between terms.
        size: The samples in a batch.
        cost: The multiplications for one sample.
        layers: The indices of the hidden layers that it contributes to.
        thinning: If the number of samples is fixed, this term draws so many times fewer.
    """

    def __init__(
        self,
        sampler: BatchSampler,
        seed: list[int],
        size: int,
        cost: float,
        layers: Sequence[int] = (0,),
        thinning: int = 1,
    ) -> None:
        self.batch_size, self.sample_cost, self.layers, self.thinning = size, cost, layers, thinning
        self._tasks = DistributedMap(partial(_sample_batches, sampler, seed))
        # For the mean's coefficient, the variance's coefficient and the score variance.
        self._accumulators = Accumulator(), Accumulator(), Accumulator()
        # For the two coefficients, summed over the layers if there are several.
        self._total_accumulators = (Accumulator(), Accumulator()) if len(layers) > 1 else ()
        self._prefetched: list[_Batch] = []
        self._replicates: list[Accumulator] = []
        # The last measured duration of a wave: one batch on each thread.
        self._wave_seconds: float | None = None

    @property
    def batch_count(self) -> int:
        """The number of batches in the estimate."""
        return self._accumulators[0].count

    @property
    def sample_count(self) -> int:
        """The number of samples in the estimate."""
        return self.batch_count * self.batch_size

    @property
    def moments(self) -> list[Moments]:
        """Each layer's two coefficients, with their standard errors.

        The layers' estimates are correlated, so their errors are scaled up to add in quadrature to
        the error of their sum.
        """
        errors = [accumulator.standard_error for accumulator in self._accumulators[:2]]
        for error, total in zip(errors, self._total_accumulators, strict=False):
            if independent := compute_rms(np.hypot.reduce(error, axis=0)):
                error *= max(compute_rms(total.standard_error) / independent, 1)
        return list(map(Moments, self._accumulators[0].mean, self._accumulators[1].mean, *errors))

    @property
    def score_variance(self) -> Measured:
        """The estimate of E ℓ′²."""
        accumulator = self._accumulators[2]
        if not accumulator.count:
            return Measured(0.0, 0.0)
        return Measured(float(accumulator.mean), float(accumulator.standard_error))

    @property
    def replicates(self) -> Float[np.ndarray, "replicates ..."]:
        """Estimates of the mean's coefficient from disjoint batches, after `keep_replicates`."""
        return np.array([replicate.mean for replicate in self._replicates if replicate.count])

    def keep_replicates(self) -> None:
        """Also average the batches in `_REPLICATE_COUNT` groups. Call it before the first batch."""
        self._replicates = [Accumulator() for _ in range(_REPLICATE_COUNT)]

    def estimate_seconds(self, batch_count: int) -> float:
        """Return the time to reach `batch_count`. Before the first batch, it is a lower bound."""
        missing_count = max(batch_count - self.batch_count - len(self._prefetched), 0)
        wave_seconds = self._wave_seconds
        if wave_seconds is None:
            wave_seconds = cost_model.estimate_seconds(self.batch_size * self.sample_cost, 1)
        return math.ceil(missing_count / _get_thread_count()) * wave_seconds

    def count_affordable_batches(self, deadline: Deadline) -> float:
        """Return how many more batches fit in `deadline`, which is infinite if it is unlimited."""
        if deadline.is_unlimited:
            return math.inf
        wave_count = max(deadline.remaining_seconds, 0) // max(self._wave_seconds or 0, 1e-6)
        return len(self._prefetched) + wave_count * _get_thread_count()

    def ensure_batch_count(self, batch_count: int, deadline: Deadline | None = None) -> None:
        """Add batches until the estimate has `batch_count`, or as many as fit in `deadline`."""
        affordable_count = math.inf if deadline is None else self.count_affordable_batches(deadline)
        count = int(max(min(batch_count - self.batch_count, affordable_count), 0))
        if count > (stored_count := len(self._prefetched)):
            self._fetch_batches(count - stored_count, affordable_count - stored_count)
        batches, self._prefetched = self._prefetched[:count], self._prefetched[count:]
        for batch in batches:
            if self._replicates:
                self._replicates[self.batch_count % _REPLICATE_COUNT].add_sample(batch[0].sum(0))
            for accumulator, value in zip(self._accumulators, batch, strict=False):
                accumulator.add_sample(value)
            for accumulator, value in zip(self._total_accumulators, batch, strict=False):
                accumulator.add_sample(value.sum(axis=0))

    def _fetch_batches(self, min_count: int, max_count: float) -> None:
        """Compute `min_count` batches, or more on a cluster, to amortise its round trips."""
        threads, stopwatch = get_cluster_thread_count(), Deadline().exclude_compilation()
        storable = _MAX_PREFETCHED_BYTES // sum(each.mean.nbytes for each in self._accumulators)
        prefetched = min(self.batch_count, threads * _MAX_BATCHES_PER_TASK, storable, max_count)
        count = max(min_count, int(prefetched))
        indices = self.batch_count + len(self._prefetched) + np.arange(count)
        tasks = [part.tolist() for part in np.array_split(indices, min(threads or count, count))]
        self._prefetched += chain.from_iterable(self._tasks.map_in_order(tasks))
        self._wave_seconds = stopwatch.elapsed_seconds / math.ceil(count / _get_thread_count())


def _get_thread_count() -> int:
    return get_cluster_thread_count() or get_core_count()


def sample_min_batches(terms: list[TermEstimator], deadline: Deadline) -> None:
    """Give each term `_MIN_BATCHES`, or raise as soon as they are known to exceed `deadline`."""
    # The time in which a cluster's workers compile cannot be told from that of their batches.
    is_enforced = not (deadline.is_unlimited or get_cluster_thread_count())
    for term in terms:
        while term.batch_count < _MIN_BATCHES:
            batch_count = _MIN_BATCHES
            if is_enforced:
                seconds = sum(each.estimate_seconds(_MIN_BATCHES) for each in terms)
                deadline.allow_overrun().require_seconds(seconds, *_TIMEOUT_WORDING)
                batch_count = min(term.batch_count + get_core_count(), _MIN_BATCHES)
            term.ensure_batch_count(batch_count)


def _extend_terms(terms: list[TermEstimator], counts: Sequence[int], deadline: Deadline) -> None:
    """Give each term its number of batches in `counts`, or as many as fit in `deadline`."""
    for term, count in sorted(
        zip(terms, counts, strict=True), key=lambda pair: pair[0].sample_cost
    ):
        while term.batch_count < count and term.count_affordable_batches(deadline):
            # With a time limit, the duration is measured again whenever the count has doubled.
            step = count if deadline.is_unlimited else 2 * term.batch_count
            term.ensure_batch_count(min(count, step), deadline)


def _compute_error_ratios(terms: list[TermEstimator], target: ErrorTarget) -> np.ndarray:
    """Return each term's (error / tolerance)², for a `target` with one weight for each layer."""
    weights = [target.weights[layer] for term in terms for layer in term.layers]
    moments = [each for term in terms for each in term.moments]
    ratios = replace(target, weights=weights).compute_error_ratios(moments)
    return np.bincount([index for index, term in enumerate(terms) for _ in term.layers], ratios)


def _sum_score_variances(terms: list[TermEstimator]) -> Measured:
    """Return E ℓ′² summed over the layers."""
    values, errors = zip(*(term.score_variance for term in terms), strict=True)
    return Measured(sum(values), math.hypot(*errors))


def refine_estimates(
    terms: list[TermEstimator], criterion: StoppingCriterion, target: ErrorTarget, report: Callable
) -> None:
    """Add batches until the sum of the terms meets `target`, or a limit of `criterion` is reached.

    If `criterion.max_samples` is set, every term gets that many samples, whatever its error.
    """
    deadline = criterion.deadline
    sample_min_batches(terms, deadline)
    report(deadline.elapsed_fraction)
    _extend_terms(terms, [_PILOT_BATCHES] * len(terms), deadline)
    while True:
        costs = [term.sample_count * term.sample_cost for term in terms]
        priorities = -np.array([term.sample_count * term.thinning for term in terms], float)
        progress = criterion.compute_spent_fraction(-priorities.max(), sum(costs))
        if criterion.max_samples is None:
            batch_counts = np.array([term.batch_count for term in terms], float)
            ratios = _compute_error_ratios(terms, target)
            priorities, ratio = ratios / costs, ratios.sum()
            if batch_counts.min() >= _MIN_BATCHES_TO_STOP:
                if target.compute_replicate_ratio:
                    ratio = target.compute_replicate_ratio([term.replicates for term in terms])
                progress = max(progress, 1 / max(ratio, 1))
            else:
                progress = min(progress, batch_counts.min() / _MIN_BATCHES_TO_STOP)
                # If equal counts took most of the time, a cheap and noisy term would get too few.
                seconds = sum(term.estimate_seconds(_MIN_BATCHES_TO_STOP) for term in terms)
                if 2 * seconds < deadline.remaining_seconds:
                    priorities = -batch_counts
        report(max(progress, deadline.elapsed_fraction))
        is_affordable = [term.count_affordable_batches(deadline) > 0 for term in terms]
        if progress >= 1 or not any(is_affordable):
            return
        selected = terms[int(np.argmax(np.where(is_affordable, priorities, -np.inf)))]
        selected.ensure_batch_count(selected.batch_count + _BATCHES_PER_ROUND, deadline)


class MonteCarloRoute(CorrectionRoute):
    """A route that samples. A subclass implements `supports_network` and `create_estimators`."""

    method = "monte-carlo"
    #: More test points than this are processed in chunks, to bound the memory.
    max_test_count: ClassVar[int] = 1024

    @property
    def chunk_size(self) -> int:
        """The number of test points in a chunk, for this problem."""
        return self.max_test_count

    @classmethod
    def estimate_setup_seconds(cls, net: Sequential, x: AnyPoints, test_count: int) -> float:
        """Return about the least time of `create_estimators`, for the training inputs `x`."""
        return cost_model.estimate_seconds(2 * len(x) ** 2 * (len(x) + test_count))

    @classmethod
    @abc.abstractmethod
    def estimate_sampling_costs(
        cls, net: Sequential, x: AnyPoints, output_count: int, test_count: int, rtol: float
    ) -> tuple[float, float]:
        """Return rough multiplication counts for the least result, and for one within `rtol`."""

    @abc.abstractmethod
    def create_estimators(
        self, x_test: AnyPoints, seed: int, max_batch_cost: float, needs_only_score: bool
    ) -> list[TermEstimator]:
        """Return an estimator without batches for each term. JAX is in 64-bit mode.

        `max_batch_cost` is what the time limit allows one batch, if the route can make it smaller.
        With `needs_only_score`, only the sum of the estimators' `score_variance` must be right.
        """

    def estimate_score_variance(self, probes: AnyPoints, deadline: Deadline) -> Measured:
        """Return E ℓ′² summed over the layers. Only the number of test inputs `probes` matters."""
        return _sum_score_variances(self._run_pilot(probes, 0, deadline, needs_only_score=True))

    def estimate_cost(self, request: CorrectionRequest) -> float:
        first_chunk = request.x_test[: self.chunk_size]
        terms = self._run_pilot(first_chunk, request.seed, request.criterion.deadline)
        ratios = _compute_error_ratios(terms, request.target)
        pilot_cost = sum(term.sample_count * term.sample_cost for term in terms)
        return pilot_cost * ratios.sum() * len(request.x_test) / len(first_chunk)

    def compute_coefficients(self, request: CorrectionRequest) -> route.RouteResult:
        chunks = split_range(len(request.x_test), self.chunk_size)
        criterion, deadline = request.criterion, request.criterion.deadline
        keeps_replicates = request.target.compute_replicate_ratio is not None
        results, replicates, min_chunk_seconds = [], [], math.inf
        with track_progress("Correction") as report:
            for index, rows in enumerate(chunks):
                start_seconds, later_count = deadline.elapsed_seconds, len(chunks) - index - 1
                share = deadline.allot_remaining(1 / (later_count + 1))
                with track_subtask(report, index / len(chunks), index / len(chunks)):
                    terms = self._set_up_terms(request.x_test[rows], request.seed, deadline)
                for term in terms if keeps_replicates else ():
                    term.keep_replicates()
                sample_min_batches(terms, deadline)
                min_chunk_seconds = min(min_chunk_seconds, deadline.elapsed_seconds - start_seconds)
                if index == 0:
                    # The first chunk determines the numbers of samples, which the others repeat.
                    max_cost = criterion.max_cost / len(chunks)
                    limits = replace(criterion, deadline=share, max_cost=max_cost)
                    refine_estimates(
                        terms, limits, request.target, lambda f: report(f / len(chunks))
                    )
                    batch_counts = [term.batch_count for term in terms]
                    sample_count = sum(term.sample_count for term in terms)
                    score_variance = _sum_score_variances(terms)
                elif later_count:
                    # The first chunk's time alone is too long, since it includes inverting K̃.
                    seconds = later_count * min_chunk_seconds
                    deadline.allow_overrun().require_seconds(seconds, *_TIMEOUT_WORDING)
                _extend_terms(terms, batch_counts, share)
                results.append([list(vars(each).values()) for each in self._sum_by_layer(terms)])
                replicates.append([term.replicates for term in terms if keeps_replicates])
                report((index + 1) / len(chunks))
                del terms  # Frees their matrices before the next chunk allocates its own.
        # Each chunk's result has shape (layers, fields, test points, outputs).
        moments = [Moments(*fields) for fields in np.concatenate(results, axis=2)]
        # The chunks share their keys, so replicates with different indices stay independent.
        joined = [
            np.concatenate([part[: min(map(len, parts))] for part in parts], axis=1)
            for parts in zip(*replicates, strict=True)
        ]
        return route.RouteResult(
            moments, sample_count, score_variance=score_variance, replicates=joined
        )

    def _get_estimates(self, terms: list[TermEstimator]) -> list[list[Moments]]:
        """Return each term's `moments`. A subclass may add a bound on their bias to the errors."""
        return [term.moments for term in terms]

    def _sum_by_layer(self, terms: list[TermEstimator]) -> list[Moments]:
        """Return each layer's coefficients."""
        parts = defaultdict(list)
        for term, estimates in zip(terms, self._get_estimates(terms), strict=True):
            for layer, estimate in zip(term.layers, estimates, strict=True):
                parts[layer].append(estimate)
        return [compute_weighted_sum(parts[i], [1] * len(parts[i])) for i in sorted(parts)]

    def _set_up_terms(
        self, x_test: AnyPoints, seed: int, deadline: Deadline, needs_only_score: bool = False
    ) -> list[TermEstimator]:
        """Return the result of `create_estimators`, or raise if it does not fit in `deadline`."""
        max_cost = route.MULTIPLICATIONS_PER_ALLOWED_SECOND * deadline.max_seconds
        deadline = deadline.allow_overrun()
        if not deadline.is_unlimited:
            seconds = self.estimate_setup_seconds(self._problem.net, self._problem.x, len(x_test))
            deadline.require_seconds(_MIN_WORK_PER_SETUP * seconds, *_TIMEOUT_WORDING)
        # An overflow here is reported as an error by the first batch.
        with (
            use_precision(),
            np.errstate(over="ignore", invalid="ignore"),
            enforce_deadline(deadline, *_TIMEOUT_WORDING),
        ):
            return self.create_estimators(
                x_test, seed, max_cost / _MIN_BATCHES_PER_LIMIT, needs_only_score
            )

    def _run_pilot(
        self, x_test: AnyPoints, seed: int, deadline: Deadline, needs_only_score: bool = False
    ) -> list[TermEstimator]:
        """Return estimators with the few batches that give a first standard error."""
        terms = self._set_up_terms(x_test, seed, deadline, needs_only_score)
        sample_min_batches(terms, deadline)
        _extend_terms(terms, [_PILOT_BATCHES] * len(terms), deadline)
        return terms
