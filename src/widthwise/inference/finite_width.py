"""A finite width's posterior: first order in 1/N where it holds, and the sampler elsewhere.

The term that first order omits is about `min_width` / N times the term that it keeps.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import (
    Deadline,
    DeadlineExceededError,
    StoppingCriterion,
    enforce_deadline,
)
from widthwise.core.resources import require_memory
from widthwise.core.results import Moments, Prediction, Width, compute_rms, validate_widths
from widthwise.corrections.route import DEFAULT_MAX_MULTIPLICATIONS, ErrorTarget, is_resolved
from widthwise.gp.noise import Noise
from widthwise.gp.regression import draw_functions
from widthwise.inference import ensemble as ensembles
from widthwise.inference.ensemble import BATCH_COUNT, Ensemble, MemberCost
from widthwise.layers.inputs import Batch, Inputs, align_batches
from widthwise.layers.network import Sequential, validate_network

if TYPE_CHECKING:
    from widthwise.inference.posterior import Posterior

# First order is used from this multiple of `min_width`. The measured widths at which it becomes
# more accurate than the GP are within about three times `min_width`.
MIN_WIDTH_FACTOR = 4
# Fitted so that the errors against the sampler have unit variance, for one and two hidden layers.
_TRUNCATION_FACTOR = 1.5
# A lower bound on the first-order term, in units of the posterior's scale × `min_width` / N.
_MIN_RELATIVE_SHIFT = 0.05
#: The Monte Carlo error to reach in the mean's first-order term, as a fraction of that term.
SHIFT_RTOL = 0.2
# Whole networks are too costly to resolve a term below this fraction of the requested error.
_MIN_COUPLED_TOLERANCE = 0.01
# N times the order of a hidden layer's effect on the prior. Its excess kurtosis is 15 / N for ReLU.
_PRIOR_EFFECT = 10
# A run measures up to this many test points itself. Otherwise it monitors a subset.
_MAX_RUN_ROWS, _MONITORED_ROW_COUNT = 10_000, 256
# The limits on the number of networks to keep, and on the work of evaluating them.
_MIN_MEMBER_COUNT, _MAX_MEMBER_COUNT, _MAX_ENSEMBLE_FLOPS = 512, 8192, 4e12
# The fraction of a time limit that is planned for evaluating an ensemble, and not for sampling it.
_ENSEMBLE_TIME_FRACTION = 0.3


class FirstOrder(NamedTuple):
    """A first-order prediction, and whether it is valid and within the tolerance."""

    prediction: Prediction
    is_accurate: bool


@dataclass(frozen=True, eq=False)
class FiniteWidthPredictor:
    """One request at a finite width, which chooses and runs its method.

    Attributes:
        post: The posterior at infinite width.
        x: Its training inputs, padded like `x_test`.
        x_test: The test inputs.
        widths: The width of each hidden layer.
        rtol: The error to reach, in posterior standard deviations.
        seed: The random seed.
        deadline: The time limit.
    """

    post: "Posterior"
    x: Batch
    x_test: Batch
    widths: tuple[int, ...]
    rtol: float
    seed: int
    deadline: Deadline

    @classmethod
    def create(
        cls,
        post: "Posterior",
        x_test: ArrayLike | Inputs,
        width: Width,
        rtol: float,
        seed: int,
        max_seconds: float | None,
    ) -> Self:
        """Validate the arguments of a public method, and start the deadline."""
        deadline = Deadline(max_seconds).exclude_compilation()
        x_test = post._validate_test_inputs(x_test)
        rtol = validation.validate_positive("rtol", rtol)
        seed = validation.validate_integer("seed", seed, 0)
        _ = post._expansion  # Raises for a kernel function.
        widths = validate_widths(width, validate_network(post.net).depth)
        x, padded = align_batches(post.x, x_test)
        return cls(post, x, padded, widths, rtol, seed, deadline)

    @property
    def net(self) -> Sequential:
        """The network."""
        return validate_network(self.post.net)

    @property
    def prior_effect(self) -> float:
        """The order of the relative difference between this width's prior and the GP."""
        return _PRIOR_EFFECT * sum(1 / width for width in self.widths)

    @property
    def _is_separable(self) -> bool:
        """Whether the correction is a sum over layers, which a mask of `x_test` also rules out."""
        return self.post._expansion.supports_unequal_widths and not isinstance(self.x, Inputs)

    @cached_property
    def limit(self) -> Prediction:
        """The prediction at infinite width."""
        deadline = self.deadline.scale_limit(0.5).allow_overrun()
        with enforce_deadline(deadline, "The GP's prediction", "use fewer test points"):
            return self.post._predict_limit(self.x_test)

    def predict(self) -> Prediction:
        """Return the first-order prediction if it is accurate, and otherwise the sampler's."""
        if prediction := self.try_first_order():
            return prediction
        if len(self.x_test) > _MAX_RUN_ROWS:
            return self._predict_from_ensemble()
        # The sampler's libraries are slow to import, and infinite width does not need them.
        from widthwise.mcmc.api import reraise_interrupt, sample

        post, options = self.post, self._get_sampler_options(0)
        data = self.net, self.x, post.y, self.x_test
        run = reraise_interrupt(sample(*data, width=self.widths, dtype=post.x.dtype, **options))
        self._require_convergence(run)
        return run

    def predict_with_covariance(self) -> Prediction:
        """Return the prediction with each output's covariance, whose diagonal is its variance."""
        row_count, output_count = len(self.x_test), self.post.y[0].size
        require_memory(
            8 * (3 * output_count + 1) * row_count**2,
            f"The covariance of {row_count:,} test points",
            "Pass fewer test points at a time.",
        )
        if prediction := self._try_gaussian_limit():
            covariance = self.post._predict_covariance(self.x_test)[..., None]
        else:
            prediction, ensemble = self.sample_ensemble(self.x_test, row_count)
            ensemble = ensemble.fit_readouts(self.x, self.post.y, self.seed, self.post.noise)
            covariance = ensemble.compute_covariance(self.x_test)
        # The prediction's own variance is the more accurate, so only the correlations are kept.
        variance = prediction.variance.reshape(row_count, -1)
        factors = _compute_deviation_ratio(variance, covariance.diagonal().T)
        covariance = (covariance * (factors[:, None] * factors)).astype(variance.dtype)
        covariance[np.diag_indices(row_count)] = variance
        shape = self.post.y.shape[1:] if output_count > 1 else ()
        return replace(prediction, covariance=covariance.reshape(row_count, row_count, *shape))

    def draw(self, count: int) -> Float[np.ndarray, "count n_test *outputs"]:
        """Return `count` joint draws of the network's output."""
        post, x_test, count = self.post, self.x_test, validation.validate_integer("count", count)
        subject = f"Drawing {count:,} functions at {len(x_test):,} points"
        require_memory(32 * count * len(x_test) * post.y[0].size, subject, "Lower count.")
        if prediction := self._try_gaussian_limit():
            zeros, covariance = np.zeros_like(prediction.mean), post._predict_covariance(x_test)
            factors = _compute_deviation_ratio(prediction.variance, self.limit.variance)
            return prediction.mean + factors * draw_functions(zeros, covariance, count, self.seed)
        # At this error, autocorrelation adds at most a quarter to the variance of the draws' mean.
        request = replace(self, rtol=min(self.rtol, 0.5 / math.sqrt(count)))
        _, ensemble = request.sample_ensemble(self.select_monitored_rows(), len(x_test), count)
        values = ensemble.draw_functions(self.x, post.y, x_test, count, self.seed, post.noise)
        return values.astype(post.y.dtype, copy=False)

    def is_first_order_possible(self) -> bool:
        """Return False if a test that costs much less than the correction rules first order out."""
        expansion, widths = self.post._expansion, self.widths
        if len(set(widths)) > 1 and not self._is_separable:
            return False
        # The score's deviation is a lower bound on `min_width`.
        try:
            deadline = self.deadline.scale_limit(0.5)
            score_variance = expansion.estimate_score_variance(len(self.x_test), deadline)
        except DeadlineExceededError:
            return False
        return not widths or min(widths) >= MIN_WIDTH_FACTOR * score_variance.value**0.5

    def try_first_order(self) -> Prediction | None:
        """Return the first-order prediction, or None if it does not hold or exceeds `rtol`."""
        if not self.widths:
            return self.limit
        if not self.is_first_order_possible():
            return None
        # Half of the time is reserved for the sampler.
        try:
            prediction, is_accurate = self.compute_first_order(self.deadline.scale_limit(0.5))
        except DeadlineExceededError:
            # At so many test points, sampled networks of this width would take longer still.
            if len(self.x_test) > _MAX_RUN_ROWS:
                raise
            return None
        return prediction if is_accurate else None

    def compute_first_order(self, deadline: Deadline) -> FirstOrder:
        """Return the first-order prediction, whose errors include the omitted terms."""
        x_test, limit, widths, rtol = self.x_test, self.limit, self.widths, self.rtol
        limit_std = np.sqrt(limit.variance)
        mean_tolerance, variance_tolerance = self._compute_tolerances()

        min_tolerance = 0.0 if self._is_separable else _MIN_COUPLED_TOLERANCE * mean_tolerance

        def compute_tolerances(shift: Moments) -> tuple[float, float]:
            tolerance = max(SHIFT_RTOL * compute_rms(shift.mean), min_tolerance)
            return min(mean_tolerance, tolerance), variance_tolerance

        target = ErrorTarget([1 / width for width in widths], compute_tolerances)
        criterion = StoppingCriterion(rtol, deadline, max_cost=DEFAULT_MAX_MULTIPLICATIONS)
        correction = self.post._expansion.compute_correction(
            x_test, limit, criterion, self.seed, target=target
        )
        result, ratio = correction.at(widths), correction.min_width / min(widths)
        shift, variance_shift = result.mean - limit.mean, result.variance - limit.variance
        mean_truncation = _estimate_truncation_error(shift, limit_std, ratio)
        variance_truncation = _estimate_truncation_error(variance_shift, limit.variance, ratio)
        if not is_resolved(shift, result.mean_error):
            # A limit stopped it early. The shift would add more error than it removes.
            omitted = max(compute_rms(shift) ** 2 - compute_rms(result.mean_error) ** 2, 0) ** 0.5
            result = replace(
                result, mean=limit.mean, mean_error=np.hypot(result.mean_error, omitted)
            )
        sampling_error = compute_rms(result.mean_error)
        is_accurate = (
            ratio <= 1 / MIN_WIDTH_FACTOR
            and max(compute_rms(mean_truncation), sampling_error) <= mean_tolerance
            and compute_rms(variance_truncation) <= variance_tolerance
            and compute_rms(result.variance_error) <= variance_tolerance
            and np.all(result.variance >= limit.variance / 2 - 1e-12 * limit.variance.max())
        )
        result = replace(
            result,
            variance=np.maximum(result.variance, 0),
            mean_error=np.hypot(result.mean_error, mean_truncation),
            variance_error=np.hypot(result.variance_error, variance_truncation),
        )
        return FirstOrder(result, bool(is_accurate))

    def select_monitored_rows(self) -> Batch:
        """Return the test inputs at which a run checks its error and its convergence."""
        return ensembles.select_probe_rows(self.x_test, _MONITORED_ROW_COUNT, self.seed)

    def sample_ensemble(
        self, monitored: Batch, row_count: int, count: int | None = None
    ) -> tuple[Prediction, Ensemble]:
        """Return a converged run and its networks, with time left to evaluate them.

        Args:
            monitored: The run's test inputs.
            row_count: The number of rows that the caller evaluates each network on.
            count: The number of networks to keep, if the limits allow. Default: as `rtol` needs.
        """
        post, cost = self.post, MemberCost.estimate(self.net, self.x, self.post.y, self.widths)
        flops = cost.fit_flops + row_count * cost.row_flops
        count = count or int(np.clip(self.rtol**-2, _MIN_MEMBER_COUNT, _MAX_MEMBER_COUNT))
        max_count, member_seconds = _MAX_ENSEMBLE_FLOPS / flops, 0.0
        if not self.deadline.is_unlimited:
            member_seconds = cost.estimate_seconds(row_count)
            if row_count > _MAX_RUN_ROWS:
                self._require_time(BATCH_COUNT * member_seconds, 0.5)
            max_count = _ENSEMBLE_TIME_FRACTION * self.deadline.max_seconds / member_seconds
        count = cost.limit_count(min(count, max_count))
        options = self._get_sampler_options(count * member_seconds)
        run, ensemble = ensembles.sample_ensemble(
            self.net, self.x, post.y, monitored, widths=self.widths, count=count, **options
        )
        self._require_convergence(run)
        return run, ensemble

    def _compute_tolerances(self) -> tuple[float, float]:
        """Return the absolute errors of the mean and of the variance that `rtol` allows."""
        variance = self.limit.variance
        return self.rtol * compute_rms(np.sqrt(variance)), 2 * self.rtol * compute_rms(variance)

    def _try_gaussian_limit(self) -> Prediction | None:
        """Return the first-order prediction, if it differs from the GP by less than `rtol`."""
        if self.prior_effect > self.rtol or not (prediction := self.try_first_order()):
            return None
        mean_tolerance, variance_tolerance = self._compute_tolerances()
        is_close = (
            compute_rms(prediction.mean - self.limit.mean) <= mean_tolerance
            and compute_rms(prediction.variance - self.limit.variance) <= variance_tolerance
        )
        return prediction if is_close else None

    def _predict_from_ensemble(self) -> Prediction:
        """Return the prediction at many test points, from a run that monitors a few of them."""
        x_test, dtype = self.x_test, self.post.y.dtype
        _, ensemble = self.sample_ensemble(self.select_monitored_rows(), len(x_test))
        ensemble = ensemble.fit_readouts(self.x, self.post.y, self.seed, self.post.noise)
        if not self.deadline.is_unlimited:
            seconds = _measure_member_seconds(ensemble.select_evenly(BATCH_COUNT), x_test)
            self._require_time(BATCH_COUNT * seconds, 0.5)
            count = _ENSEMBLE_TIME_FRACTION * self.deadline.max_seconds / seconds
            ensemble = ensemble.select_evenly(max(int(count), BATCH_COUNT))
        result, _ = ensemble.predict(x_test)
        moments = {
            field.name: getattr(result, field.name).astype(dtype) for field in fields(Moments)
        }
        return replace(result, **moments, noise=self.post._test_noise)

    def _get_sampler_options(self, reserved_seconds: float) -> dict[str, Any]:
        """Return the options of a run that leaves `reserved_seconds` of the time limit."""
        require_sampler_noise(self.post.noise, self.widths)
        seconds = max(self.deadline.remaining_seconds, 1e-3)
        seconds = max(seconds - reserved_seconds, seconds / 2)
        max_seconds = None if self.deadline.is_unlimited else seconds
        return dict(noise=self.post.noise, rtol=self.rtol, seed=self.seed, max_seconds=max_seconds)

    def _require_convergence(self, run: Any) -> None:
        if not run.converged:
            raise WidthwiseError(
                f"The sampler, which width {_format_widths(self.widths)} needs, did not converge "
                f"in {self.deadline.elapsed_seconds:.0f} s: {'; '.join(run.diagnostics.problems)}. "
                "Increase max_seconds, or use more noise, fewer training points or a larger width. "
                "ww.sample returns an unconverged run."
            )

    def _require_time(self, seconds: float, fraction: float) -> None:
        """Raise if a pass over the test points takes more than `fraction` of the time limit."""
        if seconds > fraction * self.deadline.max_seconds:
            raise WidthwiseError(
                f"Predicting at {len(self.x_test):,} test points does not fit in max_seconds="
                f"{self.deadline.max_seconds:g}. Pass fewer test points, or max_seconds of "
                f"about {math.ceil(2 * seconds / fraction):,} or more."
            )


def require_sampler_noise(noise: Noise, widths: tuple[int, ...]) -> None:
    """Raise if `noise` is 0 at any point, for which the sampler has no posterior density."""
    if not np.all(noise):
        raise WidthwiseError(
            f"Width {_format_widths(widths)} needs the sampler, and the sampler needs noise. Pass "
            "a positive noise, or a larger width."
        )


def _format_widths(widths: tuple[int, ...]) -> str:
    return str(widths[0] if len(set(widths)) == 1 else list(widths))


def _measure_member_seconds(ensemble: Ensemble, x: Batch) -> float:
    """Return the time of a prediction at `x` for each network, extrapolated from some rows."""
    rows = x[:_MAX_RUN_ROWS]
    ensemble.predict(rows)  # Compiles it.
    timer = Deadline()
    ensemble.predict(rows)
    return timer.elapsed_seconds * len(x) / len(rows) / len(ensemble)


def _compute_deviation_ratio(variance: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return √(`variance` / `reference`), or 0 where `reference` is 0."""
    ratio = np.divide(variance, reference, out=np.zeros_like(variance), where=reference > 0)
    return np.sqrt(ratio)


def _estimate_truncation_error(shift: np.ndarray, scale: np.ndarray, ratio: float) -> np.ndarray:
    """Return the size of the 1/N² term at each entry, from the 1/N term `shift`.

    `ratio` is `min_width` / N. The next term does not vanish where `shift` happens to, so each
    entry also gets the typical shift, in proportion to its own posterior `scale`.
    """
    relative_shift = np.divide(shift, scale, out=np.zeros_like(shift), where=scale > 0)
    typical_shift = max(compute_rms(relative_shift), _MIN_RELATIVE_SHIFT * ratio)
    return _TRUNCATION_FACTOR * ratio * np.hypot(shift, typical_shift * scale)
