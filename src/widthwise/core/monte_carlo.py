"""The accumulator and the stopping rule that all Monte Carlo estimates use."""

import copy
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from jaxtyping import Float

from widthwise.core.compilation import compilation_timer
from widthwise.core.errors import WidthwiseError
from widthwise.core.progress import ProgressCallback, format_duration, track_progress, track_subtask
from widthwise.core.results import Measured
from widthwise.core.validation import validate_integer, validate_positive

type _Values = Float[np.ndarray, "..."] | np.floating | float

# Work without which there is no result may take this multiple of a time limit, and at least this
# many seconds.
_MAX_OVERRUN_FACTOR = 1.1
_min_allowed_seconds = ContextVar("min_allowed_seconds", default=1.0)
# A task's remaining time is extrapolated once it has run for this fraction of the limit. The
# extrapolation is trusted to within this factor.
_MIN_OBSERVED_FRACTION, _EXTRAPOLATION_MARGIN = 0.05, 2.0


class DeadlineExceededError(WidthwiseError):
    """The least work that gives a result does not fit in `max_seconds`."""


class Deadline:
    """A wall-clock limit of `max_seconds` from the time of construction. None means no limit."""

    def __init__(self, max_seconds: float | None = None) -> None:
        limit = math.inf if max_seconds is None else validate_positive("max_seconds", max_seconds)
        self.max_seconds, self._start_time = limit, time.monotonic()
        # The caller's limit, which derived deadlines name in their error messages.
        self._requested_seconds = limit
        self._initial_compilation_seconds = compilation_timer.seconds
        self._counts_compilation = True

    @property
    def elapsed_seconds(self) -> float:
        """The time since construction."""
        seconds = time.monotonic() - self._start_time
        if self._counts_compilation:
            return seconds
        return max(seconds - (compilation_timer.seconds - self._initial_compilation_seconds), 0.0)

    @property
    def elapsed_fraction(self) -> float:
        """The elapsed time divided by the limit."""
        return self.elapsed_seconds / self.max_seconds

    @property
    def remaining_seconds(self) -> float:
        """The time until the limit, which is negative after it."""
        return self.max_seconds - self.elapsed_seconds

    @property
    def is_unlimited(self) -> bool:
        """True if `max_seconds` was None."""
        return self.max_seconds == math.inf

    @property
    def has_expired(self) -> bool:
        """True if the limit has passed."""
        return self.elapsed_fraction >= 1

    def scale_limit(self, factor: float) -> Self:
        """Return a deadline with the same start time and `factor` times the limit."""
        scaled = copy.copy(self)
        scaled.max_seconds *= factor
        return scaled

    def exclude_compilation(self) -> Self:
        """Return this deadline with a clock that omits JAX's compilation in this process."""
        derived = copy.copy(self)
        derived._counts_compilation = False
        return derived

    def allow_overrun(self) -> Self:
        """Return the slightly later deadline of the work without which there is no result."""
        derived = self.exclude_compilation()
        derived.max_seconds = max(
            _MAX_OVERRUN_FACTOR * self.max_seconds, _min_allowed_seconds.get()
        )
        return derived

    def allot_remaining(self, fraction: float) -> Self:
        """Return a deadline that starts now, and has `fraction` of the remaining time."""
        derived = copy.copy(self)
        derived.max_seconds = max(fraction * self.remaining_seconds, 1e-9)
        derived._start_time = time.monotonic()
        derived._initial_compilation_seconds = compilation_timer.seconds
        return derived

    def require_seconds(self, seconds: float, task: str, remedy: str) -> None:
        """Raise `DeadlineExceededError` unless `seconds` more of `task` fit in the limit."""
        if seconds <= self.remaining_seconds:
            return
        limit, total = f"max_seconds={self._requested_seconds:g}", self.elapsed_seconds + seconds
        cause = f"exceeded {limit}"
        if seconds > 0:
            cause = f"needs {format_duration(max(total, 2))} or more, which exceeds {limit}"
        raise DeadlineExceededError(
            f"{task} {cause}; no partial result exists. Increase max_seconds, or {remedy}."
        )


@contextmanager
def allow_min_work(seconds: float) -> Iterator[None]:
    """Let the least work for a result take `seconds`, whatever the time limits inside the block.

    This is for a subtask whose `max_seconds` is only its planned share of a longer job.
    """
    token = _min_allowed_seconds.set(max(seconds, _min_allowed_seconds.get()))
    try:
        yield
    finally:
        _min_allowed_seconds.reset(token)


@contextmanager
def enforce_deadline(deadline: Deadline, task: str, remedy: str) -> Iterator[ProgressCallback]:
    """Stop work that has no partial result, once its progress shows that it cannot finish in time.

    It yields a progress callback, which also gets the progress of all work inside the block. The
    callback raises `DeadlineExceededError`, whose message names `task` and `remedy`.
    """
    origin_seconds, origin_fraction, last_fraction = 0.0, 0.0, math.inf

    def report_or_raise(fraction: float) -> None:
        nonlocal origin_seconds, origin_fraction, last_fraction
        now, remaining_seconds = deadline.elapsed_seconds, 0.0
        if fraction < last_fraction:
            # A new task has started. Its rate is measured from here, which omits its set-up.
            origin_seconds, origin_fraction = now, fraction
        last_fraction, observed_seconds = fraction, now - origin_seconds
        is_measured = observed_seconds > _MIN_OBSERVED_FRACTION * deadline.max_seconds
        if is_measured and fraction > origin_fraction:
            remaining_seconds = (1 - fraction) * observed_seconds / (fraction - origin_fraction)
        if fraction < 1:
            deadline.require_seconds(remaining_seconds / _EXTRAPOLATION_MARGIN, task, remedy)
        report(fraction)

    with track_progress(task) as report, track_subtask(report_or_raise, 0, 1):
        yield report_or_raise


@dataclass(frozen=True)
class StoppingCriterion:
    """The limits of a Monte Carlo estimate, which stops at the first one that it reaches.

    Attributes:
        rtol: The standard error to reach, relative to a scale that the estimator defines. None if
            accuracy does not stop the estimate.
        deadline: The wall-clock limit.
        max_samples: The number of samples, or of steps of each Markov chain, or None.
        max_cost: The limit on the modelled cost, in the estimator's own unit. Unlike the deadline
            it does not depend on the machine, so a seeded estimate that it stops is reproducible.
    """

    rtol: float | None = None
    deadline: Deadline = field(default_factory=Deadline)
    max_samples: int | None = None
    max_cost: float = math.inf

    @classmethod
    def from_arguments(
        cls,
        rtol: float | None,
        max_seconds: float | None,
        *,
        default_max_cost: float,
        max_samples: int | None = None,
        samples_name: str = "samples",
    ) -> Self:
        """Validate a public function's arguments, and start the deadline.

        Args:
            rtol: The relative standard error to reach, or None.
            max_seconds: The wall-clock limit, or None.
            default_max_cost: The cost limit that applies if the caller set no other limit, that
                is, if both `max_seconds` and `max_samples` are None.
            max_samples: The number of samples or steps, or None.
            samples_name: The public name of `max_samples`, for error messages.
        """
        if rtol is not None:
            rtol = validate_positive("rtol", rtol)
        if max_samples is not None:
            max_samples = validate_integer(samples_name, max_samples)
        has_limit = max_seconds is not None or max_samples is not None
        max_cost = math.inf if has_limit else default_max_cost
        return cls(rtol, Deadline(max_seconds), max_samples, max_cost)

    def compute_spent_fraction(self, sample_count: float, cost: float) -> float:
        """Return the largest fraction of any limit that is spent. At 1 the estimate must stop."""
        sample_fraction = sample_count / (self.max_samples or math.inf)
        return max(sample_fraction, cost / self.max_cost, self.deadline.elapsed_fraction)

    def scale_limits(self, factor: float) -> Self:
        """Return the criterion of a subtask that gets `factor` times the time and the cost."""
        deadline = self.deadline.scale_limit(factor)
        return replace(self, deadline=deadline, max_cost=factor * self.max_cost)


def merge_moments(
    first: tuple[_Values, _Values], second: tuple[_Values, _Values], second_fraction: float
) -> tuple[_Values, _Values]:
    """Return the mean and the population variance of the union of two samples.

    This is the pairwise update of Chan, Golub and LeVeque. It subtracts no sums of squares, so it
    stays accurate when the mean is much larger than the standard deviation.

    Args:
        first: The mean and the population variance of the first sample.
        second: The same for the second sample.
        second_fraction: The size of the second sample divided by that of the union.
    """
    (first_mean, first_variance), (second_mean, second_variance) = first, second
    difference, first_fraction = second_mean - first_mean, 1 - second_fraction
    variance = first_fraction * (first_variance + second_fraction * difference**2)
    return first_mean + second_fraction * difference, variance + second_fraction * second_variance


class Accumulator:
    """The running mean of independent samples of one array, and its standard error."""

    def __init__(self) -> None:
        self.count = 0
        self._moments: tuple[_Values, _Values] = (0.0, 0.0)

    def add_sample(self, sample: _Values) -> None:
        """Update the mean and the variance, as in Welford's algorithm."""
        self.count += 1
        self._moments = merge_moments(self._moments, (sample, 0.0), 1 / self.count)

    @property
    def mean(self) -> Float[np.ndarray, "..."]:
        """The mean of the samples."""
        return np.asarray(self._moments[0])

    @property
    def standard_error(self) -> Float[np.ndarray, "..."]:
        """The standard error of `mean`, which needs at least two samples."""
        return np.asarray(np.sqrt(self._moments[1] / (self.count - 1)))


def estimate_mean_square(terms: Sequence[Float[np.ndarray, "..."]]) -> Measured:
    """Estimate the mean square of the entries of a sum of expectations, without bias.

    The estimate is a U-statistic: it has only products of distinct replicates, so their noise adds
    no bias, and it can be negative. Its error is the jackknife's, summed over the terms.

    Args:
        terms: For each independent term of the sum, at least two independent and unbiased
            estimates of it on the first axis. The error needs at least three.
    """
    terms = [term.reshape(len(term), -1).astype(np.float64) for term in terms]
    means = [term.mean(axis=0) for term in terms]
    total, size = np.sum(means, axis=0), means[0].size
    value, variance = total @ total, 0.0
    for term, mean in zip(terms, means, strict=True):
        count, deviations = len(term), term - mean
        squares = np.sum(deviations**2, axis=1)
        value -= squares.sum() / (count * (count - 1))
        # The estimate without each replicate in turn, up to a constant.
        jackknife = 2 * (squares / max(count - 2, 1) - deviations @ total) / (count - 1)
        variance += (count - 1) * jackknife.var()
    return Measured(float(value / size), float(math.sqrt(variance) / size))
