"""The width from which a network's posterior mean is within a tolerance of its GP's.

Let d(N) be the root mean square distance between the two means at width N, in the GP's posterior
standard deviations. First order gives d = c / N. At narrow widths d saturates, and 1 / d stays
close to a line in N, which is how a distance that the sampler measured is extrapolated.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, stdtrit

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import (
    Deadline,
    StoppingCriterion,
    allow_min_work,
    enforce_deadline,
    estimate_mean_square,
)
from widthwise.core.progress import track_phase
from widthwise.core.results import Measured, Moments, Prediction, compute_rms
from widthwise.corrections.expansion import estimate_correction_seconds
from widthwise.corrections.route import AnyPoints, CorrectionRequest, ErrorTarget
from widthwise.inference import distances
from widthwise.inference.finite_width import MIN_WIDTH_FACTOR
from widthwise.layers.inputs import Inputs
from widthwise.layers.network import Sequential, validate_network

if TYPE_CHECKING:
    from widthwise.inference.posterior import Posterior
    from widthwise.mcmc.results import Run

#: The time limit without `max_seconds`.
DEFAULT_MAX_SECONDS = 150.0
#: More test points than this are represented by a random subset.
MAX_TEST_COUNT = 1000
# The subset is one chunk of the correction, unless that is too small to show its own variance.
_MIN_SUBSET_SIZE = 64
# N d / c is between 1 / (1 + 2x) and 1 + x for x = `min_width` / N, and at narrow widths between
# the roots of 1 / (1 + 10x) and 1 + 5x. These bounds are from measured posteriors.
_MAX_DECREASE, _MAX_INCREASE, _NARROW_FACTOR = 2.0, 1.0, 5.0
# If c is small by cancellation, the next order is that of a c of this multiple of `min_width`.
_MIN_RELATIVE_COEFFICIENT = 0.05
# The slope of 1 / d is within this factor of the range from 1 / c to 1 / (N d).
_SLOPE_FACTOR = 1.5
# A width is only computed from a squared distance of at least this many standard errors.
_MIN_SIGNIFICANCE = 3
# The fraction of the time that first order gets if the sampler may be needed too.
_FIRST_ORDER_TIME_FRACTION = 1 / 3
# A run starts if its estimated time is this fraction of the remaining time, or less. It may take
# this multiple of the estimate, or this many seconds.
_RUN_TIME_FRACTION, _RUN_TIMEOUT_FACTOR, _MIN_RUN_TIMEOUT_SECONDS = 0.6, 4, 30.0
_MAX_RUN_COUNT, _MAX_RUN_RTOL = 4, 0.1
# A run at this fraction of the expected width still narrows the interval.
_MIN_RUN_WIDTH_FRACTION = 1 / 16
_MAX_WIDTH = 1e18
# Below about this tolerance, the required width is one at which first order holds.
_MIN_SAMPLED_TOLERANCE = 0.03


@dataclass(frozen=True, repr=False, eq=False)
class RequiredWidth:
    """The result of `Posterior.estimate_required_width`.

    A distance is the root mean square difference between the network's posterior mean and the GP's,
    over test points and outputs, in the GP's posterior standard deviations.

    Attributes:
        width: The width of every hidden layer at which the distance falls to `tolerance`. It is
            None if Monte Carlo noise hides the distance, and then only `interval` is known.
        interval: The lower and the upper bound of that width, at a level of about 95%. From the
            upper bound, the network is within `tolerance`.
        tolerance: The distance that was requested.
        method: "first order" if that holds at `width`, "sampler" if the distance was measured
            within a factor of two of `width`, and otherwise "extrapolation".
        coefficient: The limit of width × distance at large widths, with its standard error.
        min_width: The `Correction.min_width` of this posterior.
        measurements: The distance at each width where a run of the sampler converged.
        notes: What limited the result, as sentences.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> post = ww.posterior(ww.mlp(), x, y, noise=0.1)
        >>> required = post.estimate_required_width(x[:2], tolerance=0.01)
        >>> required.method, required.interval[0] < required.width < required.interval[1]
        ('first order', True)
    """

    width: int | None
    interval: tuple[int, int]
    tolerance: float
    method: str
    coefficient: Measured
    min_width: int
    measurements: dict[int, Measured] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def first_order_width(self) -> int:
        """The width from which first order holds: four times `min_width`."""
        return MIN_WIDTH_FACTOR * self.min_width

    def __repr__(self) -> str:
        answer = "not resolved" if self.width is None else f"{self.width:,}, by {self.method}"
        lines = [
            f"Width for a mean within {self.tolerance:g} posterior deviations of the GP: {answer}",
            f"  95% interval {self.interval[0]:,} to {self.interval[1]:,}",
            f"  first order: distance ({distances.format_distance(self.coefficient)}) / width, "
            f"from width {self.first_order_width:,}",
        ]
        for width, distance in sorted(self.measurements.items()):
            lines.append(f"  sampler: distance {distances.format_distance(distance)} at {width:,}")
        return "\n  ".join(["\n".join(lines), *self.notes])


class _WidthEstimate(NamedTuple):
    """A width as a real number, or None if it is not resolved, and its bounds."""

    width: float | None
    lower: float
    upper: float


def bound_first_order_distance(
    coefficient: Measured, min_width: int, width: float
) -> tuple[float, float]:
    """Return the bounds of the distance at `width`, with the Monte Carlo and truncation errors."""

    def compute_factor(strength: float) -> float:
        ratio = strength * min_width / width
        return min(1 + ratio, math.sqrt(1 + _NARROW_FACTOR * ratio))

    lower, upper = _compute_confidence_interval(coefficient)
    scale = max(upper, _MIN_RELATIVE_COEFFICIENT * min_width)
    upper += scale * (compute_factor(_MAX_INCREASE) - 1)
    return lower / compute_factor(_MAX_DECREASE) / width, upper / width


def estimate_required_width(
    post: "Posterior",
    x_test: ArrayLike | Inputs,
    tolerance: float,
    rtol: float,
    seed: int,
    max_seconds: float | None,
) -> RequiredWidth:
    """Validate the arguments of `Posterior.estimate_required_width`, and return its result."""
    deadline = Deadline(DEFAULT_MAX_SECONDS if max_seconds is None else max_seconds)
    tolerance = validation.validate_positive("tolerance", tolerance)
    rtol = validation.validate_positive("rtol", rtol)
    seed = validation.validate_integer("seed", seed, 0)
    x_test, _ = post._validate_test_inputs(x_test), post._expansion
    if not validate_network(post.net).depth:
        return RequiredWidth(1, (1, 1), tolerance, "first order", Measured(0.0, 0.0), 0)
    test_count, deadline = len(x_test), deadline.exclude_compilation()
    max_count = min(MAX_TEST_COUNT, max(post._expansion.chunk_size, _MIN_SUBSET_SIZE))
    if test_count > max_count:
        x_test = x_test[np.random.default_rng(seed).choice(test_count, max_count, False)]
    with enforce_deadline(deadline.allow_overrun(), "The GP's prediction", "use fewer points"):
        limit = post._predict_limit(x_test)
    if not limit.variance.max() > 0:
        raise WidthwiseError(
            "The posterior has no variance at x_test, so a distance in posterior deviations is "
            "undefined. Pass other test points, or a positive noise."
        )
    return _WidthSearch(post, x_test, limit, tolerance, rtol, seed, deadline).run(test_count)


def estimate_search_seconds(
    net: Sequential,
    x: AnyPoints,
    y: np.ndarray,
    x_test: AnyPoints,
    tolerance: float,
    rtol: float,
    max_seconds: float,
) -> float:
    """Return the approximate time of `estimate_required_width`. Only the data's shapes matter."""
    x_test = x_test[:MAX_TEST_COUNT]
    entry_count, width = (
        len(x_test) * y[0].size,
        _round_width(guess_coefficient(len(x)) / tolerance),
    )
    # The error of c is that of one entry, averaged over correlated entries.
    entry_rtol = rtol * min(math.sqrt(entry_count), 10)
    seconds = estimate_correction_seconds(net, x, y[0].size, len(x_test), entry_rtol, max_seconds)
    if net.depth and tolerance >= _MIN_SAMPLED_TOLERANCE:
        run_rtol = choose_run_rtol(tolerance, rtol, entry_count)
        try:
            run_seconds = 2 * _estimate_run_seconds(net, x, y, x_test, width, run_rtol)
        except WidthwiseError:
            run_seconds = math.inf
        seconds += min(run_seconds, max(max_seconds - seconds, 0))
    return seconds


def _estimate_run_seconds(
    net: Sequential, x: AnyPoints, y: np.ndarray, x_test: AnyPoints, width: int, rtol: float
) -> float:
    """Return the time in which the sampler reaches `rtol` at `width`, without a time limit."""
    # The sampler's libraries are slow to import, and first order does not need them.
    from widthwise.mcmc.api import estimate_sampling_seconds

    return estimate_sampling_seconds(net, x, y, x_test, width=width, rtol=rtol, max_seconds=1e9)


def choose_run_rtol(distance: float, rtol: float, entry_count: int) -> float:
    """Return the error of each mean with which a run measures `distance` to within `rtol`."""
    # The errors of the entries average out, though they are correlated.
    return min(distance * rtol * min(math.sqrt(entry_count), 3), _MAX_RUN_RTOL)


def guess_coefficient(row_count: int) -> float:
    """Return the order of c for `row_count` training points, to plan the time before c is known."""
    return 0.25 + row_count / 16


class _WidthSearch:
    """One request: first order, and then runs of the sampler where that does not hold."""

    def __init__(
        self,
        post: "Posterior",
        x_test: AnyPoints,
        limit: Prediction,
        tolerance: float,
        rtol: float,
        seed: int,
        deadline: Deadline,
    ) -> None:
        self._post, self._limit, self._deadline = post, limit, deadline
        self._tolerance, self._rtol, self._seed = tolerance, rtol, seed
        self._data = validate_network(post.net), post.x, post.y, x_test
        self._factors = distances.compute_inverse_deviations(limit)
        self._measurements: dict[int, Measured] = {}
        self._notes: list[str] = []

    def run(self, test_count: int) -> RequiredWidth:
        """Return the result for all `test_count` test points, of which this has a subset."""
        with track_phase("Computing the first-order correction"):
            coefficient, min_width, subset_error = self._estimate_coefficient()
        estimate = first_order = _solve_first_order(coefficient, min_width, self._tolerance)
        method = "first order"
        if first_order.width is None or first_order.width < MIN_WIDTH_FACTOR * min_width:
            estimate = self._measure_distances(first_order, coefficient)
            method = self._explain_method(estimate, min_width)
        width, lower, upper = estimate
        if (subset_count := len(self._limit.mean)) < test_count:
            factor = 1 + 2 * subset_error * math.sqrt(1 - subset_count / test_count)
            lower, upper = lower / factor, upper * factor
            self._notes.append(
                f"It used {subset_count:,} random test points of {test_count:,}, which the "
                "interval allows for."
            )
        return RequiredWidth(
            None if width is None else _round_width(width),
            (_round_width(lower), _round_width(upper)),
            *(self._tolerance, method, coefficient, min_width),
            *(self._measurements, tuple(self._notes)),
        )

    def _estimate_coefficient(self) -> tuple[Measured, int, float]:
        """Return c, `min_width`, and the relative error of c as a sample of the test points."""
        net, x, _, x_test = self._data
        rtol, deadline, factors = self._rtol, self._deadline, self._factors.reshape(len(x_test), -1)

        def estimate_square(replicates: Sequence[np.ndarray]) -> Measured:
            value, error = estimate_mean_square([factors[: r.shape[1]] * r for r in replicates])
            # With Student's t, two errors of few replicates have the coverage of two exact ones.
            degrees_of_freedom = min(map(len, replicates)) - 1
            return Measured(value, error * float(stdtrit(degrees_of_freedom, ndtr(2))) / 2)

        def compute_replicate_ratio(replicates: Sequence[np.ndarray]) -> float:
            value, error = estimate_square(replicates)
            return (error / max(2 * min(rtol, 0.1) * value, 1e-150 * error, 1e-300)) ** 2

        def compute_tolerances(total: Moments) -> tuple[float, float]:
            return rtol * compute_rms(total.mean), math.inf

        # The sampler gets time only if it can measure near the width that is expected.
        expected_width = guess_coefficient(len(x)) / self._tolerance
        plan = self._plan_run(expected_width, 1 - _FIRST_ORDER_TIME_FRACTION)
        share = _FIRST_ORDER_TIME_FRACTION if plan and plan[0] >= expected_width / 2 else 1
        criterion = StoppingCriterion(rtol, deadline.scale_limit(share))
        target = ErrorTarget([1.0] * net.depth, compute_tolerances, compute_replicate_ratio)
        request = CorrectionRequest(x_test, criterion, target, self._seed)
        with allow_min_work(deadline.allow_overrun().max_seconds):
            correction, result = self._post._expansion.run_request(request, self._limit)
        scaled = factors * correction.mean.reshape(factors.shape)
        scaled_errors = factors * correction.mean_error.reshape(factors.shape)
        square = Measured(compute_rms(scaled) ** 2, 0.0).less_noise(scaled_errors)
        if result.replicates:
            square = estimate_square(result.replicates)
        point_squares = np.mean(scaled**2 - scaled_errors**2, axis=1)
        subset_error = point_squares.std() / math.sqrt(len(x_test)) / (square.upper_bound or 1) / 2
        return distances.compute_square_root(square), correction.min_width, float(subset_error)

    def _measure_distances(
        self, first_order: _WidthEstimate, coefficient: Measured
    ) -> _WidthEstimate:
        """Return the estimate after runs of the sampler, each at the width that is expected."""
        estimate, tolerance = first_order, self._tolerance
        for index in range(_MAX_RUN_COUNT):
            expected_width = estimate.upper / 2 if estimate.width is None else estimate.width
            if (plan := self._plan_run(expected_width)) is None:
                break
            (width, run_rtol, seconds), goal = plan, _round_width(expected_width)
            if any(abs(earlier - goal) <= goal - width for earlier in self._measurements):
                break
            if (run := self._run_sampler(width, run_rtol, seconds, index)) is None:
                break
            square = distances.estimate_squared_distance(run, self._limit, self._factors)
            self._measurements[width] = distance = distances.compute_square_root(square)
            estimate = _combine_estimates(self._measurements, first_order, coefficient, tolerance)
            if abs(distance.value - tolerance) <= max(2 * self._rtol * tolerance, distance.error):
                break
        return estimate

    def _run_sampler(self, width: int, rtol: float, seconds: float, index: int) -> "Run | None":
        """Return run number `index`, estimated to take `seconds`, or None unless it converges."""
        from widthwise.mcmc.api import reraise_interrupt, sample

        timeout = max(_RUN_TIMEOUT_FACTOR * seconds, _MIN_RUN_TIMEOUT_SECONDS)
        try:
            with track_phase(f"Sampling the network of width {width:,}"):
                run = sample(
                    *self._data,
                    width=width,
                    noise=self._post.noise,
                    rtol=rtol,
                    max_seconds=max(min(timeout, self._deadline.remaining_seconds), 1e-3),
                    seed=_MAX_RUN_COUNT * self._seed + index,
                    dtype=self._post.x.dtype,
                )
        except WidthwiseError as error:
            self._notes.append(f"The run at width {width:,} failed: {error}")
            return None
        if reraise_interrupt(run).converged:
            return run
        problems = "; ".join(run.diagnostics.problems)
        self._notes.append(
            f"The run at width {width:,} did not converge, and is not used: {problems}."
        )
        return None

    def _plan_run(
        self, expected_width: float, time_fraction: float = 1.0
    ) -> tuple[int, float, float] | None:
        """Return the width, `rtol` and seconds of the widest affordable run that is of use."""
        max_seconds = _RUN_TIME_FRACTION * time_fraction * self._deadline.remaining_seconds
        width = _round_width(expected_width)
        while np.all(self._post.noise) and width >= max(
            _MIN_RUN_WIDTH_FRACTION * expected_width, 1
        ):
            distance = self._tolerance * math.sqrt(max(expected_width / width, 1))
            rtol = choose_run_rtol(distance, self._rtol, self._limit.mean.size)
            # The estimate raises if the chains do not fit in memory.
            with suppress(WidthwiseError):
                if (seconds := _estimate_run_seconds(*self._data, width, rtol)) <= max_seconds:
                    return width, rtol, seconds
            width //= 2
        return None

    def _explain_method(self, estimate: _WidthEstimate, min_width: int) -> str:
        """Return the method of an estimate beyond first order, and add the notes that it needs."""
        width = estimate.width and _round_width(estimate.width)
        if width and any(0.5 <= width / measured <= 2 for measured in self._measurements):
            return "sampler"
        remedy = "Increase max_seconds, or use fewer training points."
        if not np.all(self._post.noise):
            remedy = "The sampler needs a positive noise."
        cause = "Monte Carlo noise hides the distance, so only the interval is known."
        if width:
            cause = (
                f"First order only holds from width {MIN_WIDTH_FACTOR * min_width:,}, and the "
                f"sampler did not measure near {width:,}. The interval is widened for that."
            )
        self._notes.append(f"{cause} {remedy}")
        return "extrapolation"


def _round_width(width: float) -> int:
    return math.ceil(min(max(width, 1), _MAX_WIDTH))


def _is_significant(root: Measured) -> bool:
    """Return whether the square of `root` is `_MIN_SIGNIFICANCE` standard errors or more."""
    return root.value >= 2 * _MIN_SIGNIFICANCE * root.error


def _compute_confidence_interval(root: Measured) -> tuple[float, float]:
    """Return the 95% interval of a `compute_square_root` result, symmetric in its square."""
    lower_square = root.value**2 - 4 * root.value * root.error
    return math.sqrt(max(lower_square, 0)), root.upper_bound


def _solve_first_order(coefficient: Measured, min_width: int, tolerance: float) -> _WidthEstimate:
    """Return the widths at which the first-order distance and its bounds equal `tolerance`."""

    def solve_bound(index: int) -> float:
        # Both bounds decrease with the width.
        narrow, wide = 1.0, _MAX_WIDTH
        for _ in range(64):
            middle = math.sqrt(narrow * wide)
            bound = bound_first_order_distance(coefficient, min_width, middle)[index]
            narrow, wide = (middle, wide) if bound > tolerance else (narrow, middle)
        return narrow

    width = coefficient.value / tolerance if _is_significant(coefficient) else None
    return _WidthEstimate(width, solve_bound(0), solve_bound(1))


def _combine_estimates(
    measurements: dict[int, Measured],
    first_order: _WidthEstimate,
    coefficient: Measured,
    tolerance: float,
) -> _WidthEstimate:
    """Return the estimate from the measured distance that is nearest to `tolerance`."""

    def extrapolate(distance: float, slope: float) -> float:
        return max(width + slope * (1 / tolerance - 1 / max(distance, 1e-100)), 1)

    width, measured = min(
        measurements.items(),
        key=lambda item: max(
            abs(math.log(max(b, 1e-100) / tolerance)) for b in _compute_confidence_interval(item[1])
        ),
    )
    slopes = [*_compute_confidence_interval(coefficient), width * measured.value]
    slopes = [max(min(slopes), 1e-50) / _SLOPE_FACTOR, max(slopes) * _SLOPE_FACTOR]
    ends = [
        extrapolate(distance, slope)
        for distance in _compute_confidence_interval(measured)
        for slope in slopes
    ]
    lower, upper = min(ends), max(ends)
    # Where the two intervals are disjoint, the measurement overrules first order.
    if lower <= first_order.upper and first_order.lower <= upper:
        lower, upper = max(lower, first_order.lower), min(upper, first_order.upper)
    if not _is_significant(measured):
        is_determined = _round_width(lower) == _round_width(upper)
        return _WidthEstimate(upper if is_determined else None, lower, upper)
    slope = coefficient.value if _is_significant(coefficient) else width * measured.value
    return _WidthEstimate(min(max(extrapolate(measured.value, slope), lower), upper), lower, upper)
