"""Fitting a model's targets at a finite width, once, so that predictions need no sampling."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from widthwise.core import cost_model, validation
from widthwise.core.monte_carlo import Deadline
from widthwise.core.results import Prediction, Width, validate_widths
from widthwise.corrections.expansion import estimate_correction_seconds
from widthwise.gp.noise import PointNoise, reshape_point_noise, select_noise
from widthwise.inference.ensemble import (
    UNCONVERGED_METHOD,
    Ensemble,
    MemberCost,
    sample_ensemble,
    select_probe_rows,
)
from widthwise.inference.finite_width import SHIFT_RTOL, FiniteWidthPredictor, require_sampler_noise
from widthwise.inference.posterior import Posterior, posterior
from widthwise.layers.inputs import Batch
from widthwise.layers.network import Sequential

DEFAULT_RTOL = 0.05
#: The hyperparameters that the sampler can infer with the weights.
INFERABLE_NAMES = ("noise", "readout_var", "weight_var", "bias_var")
#: In order of precedence, where the groups of targets differ.
METHODS = (UNCONVERGED_METHOD, "sampler", "first order", "gp")
_MEMBER_COUNT = 512
# The number of training rows at which a fit checks first order, or a run checks its convergence.
_PROBE_ROW_COUNT = 48
#: The bound on `min_width` grows with the training size, so a subset can rule out first order.
SCREENING_ROW_COUNT = 256
# First order's Monte Carlo error is `rtol` divided by this, and leaves the rest to its truncation.
_FIRST_ORDER_RTOL_DIVISOR = 5
# The largest fractions of a time limit for checking first order, and for fitting the readouts.
_FIRST_ORDER_TIME_FRACTION, _READOUT_TIME_FRACTION = 0.5, 0.15
# The work of ruling out first order, which is mostly compilation.
_CHECK_FLOPS = 2 * cost_model.COMPILATION_FLOPS

type _Targets = Float[np.ndarray, " n *outputs"]


@dataclass(frozen=True)
class WidthSettings:
    """The validated options of a fit at a finite width.

    Attributes:
        widths: The width of each hidden layer.
        rtol: The error to reach, in posterior standard deviations.
        max_seconds: The time limit, or None for the sampler's default budget.
        seed: The random seed.
    """

    widths: tuple[int, ...]
    rtol: float
    max_seconds: float | None
    seed: int

    @classmethod
    def create(
        cls, net: Sequential, width: Width, rtol: float | None, max_seconds: float | None, seed: int
    ) -> Self:
        """Validate a user's options. `rtol` is `DEFAULT_RTOL` for None."""
        if max_seconds is not None:
            max_seconds = validation.validate_positive("max_seconds", max_seconds)
        rtol = DEFAULT_RTOL if rtol is None else validation.validate_positive("rtol", rtol)
        return cls(validate_widths(width, net.depth), rtol, max_seconds, seed)

    def has_same_target(self, other: Self) -> bool:
        """Return whether both settings ask for the same widths and the same accuracy."""
        return (self.widths, self.rtol) == (other.widths, other.rtol)

    def split_time_limit(self, part_count: int) -> Self:
        """Return the settings of one of `part_count` tasks that share the time limit."""
        return replace(self, max_seconds=self.max_seconds and self.max_seconds / part_count)


@dataclass(frozen=True, eq=False)
class WidthFit:
    """A group of targets with one noise variance, fitted at a finite width.

    Attributes:
        method: One of `METHODS`.
        ensemble: The sampled networks with their readouts, or None if nothing was sampled.
        run: The sampler's run, for its diagnostics. A file does not store it.
    """

    method: str
    ensemble: Ensemble | None = None
    run: Any = field(default=None, repr=False)

    def predict(
        self,
        get_posterior: Callable[[], Posterior],
        x: Batch,
        y: _Targets | None,
        settings: WidthSettings,
    ) -> tuple[Prediction, Float[np.ndarray, " n *outputs"] | None]:
        """Return the prediction at `x`, and an ensemble's log density of `y` if that is given."""
        if self.ensemble is not None:
            return self.ensemble.predict(x, y)
        if self.method == "gp":
            return get_posterior().predict(x), None
        settings = replace(settings, rtol=settings.rtol / _FIRST_ORDER_RTOL_DIVISOR)
        request = _create_request(get_posterior(), x, settings)
        return request.compute_first_order(request.deadline).prediction, None

    def pack(self, prefix: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the fit's JSON notes, and its arrays with names that start with `prefix`."""
        notes, arrays = (None, {}) if self.ensemble is None else self.ensemble.pack(prefix)
        return {"method": self.method, "ensemble": notes}, arrays

    @classmethod
    def unpack(
        cls, notes: Mapping[str, Any], arrays: Mapping[str, np.ndarray], prefix: str, post: Any
    ) -> Self:
        """Return the fit that `pack` describes. `post` is the group's posterior."""
        problem = post.net, post.x, post.y
        ensemble = notes["ensemble"] and Ensemble.unpack(notes["ensemble"], arrays, prefix, problem)
        return cls(notes["method"], ensemble)


@dataclass(frozen=True, eq=False)
class TargetGroup:
    """Targets that share one noise variance, and so one network.

    Attributes:
        net: The network, with the hyperparameters that were fitted at infinite width.
        x: The validated training inputs.
        y: The group's training targets.
        noise: The noise variance, or one for each point.
        inferred: The hyperparameters to sample with the weights, from `INFERABLE_NAMES`.
        get_posterior: Returns the posterior at infinite width, which the sampler does not need.
    """

    net: Sequential
    x: Batch
    y: _Targets
    noise: PointNoise
    inferred: tuple[str, ...]
    get_posterior: Callable[[], Posterior]

    def fit_width(self, settings: WidthSettings) -> WidthFit:
        """Choose the method, and run the sampler unless first order holds."""
        # Targets that are all zero have the mean zero at any width, and no scale to infer.
        if not settings.widths or not self.y.any():
            return WidthFit("gp")
        deadline = Deadline(settings.max_seconds).exclude_compilation()
        if self._is_first_order_accurate(settings):
            return WidthFit("first order")
        require_sampler_noise(self.noise, settings.widths)
        cost = MemberCost.estimate(self.net, self.x, self.y, settings.widths)
        count, max_seconds = cost.limit_count(_MEMBER_COUNT), None
        if not deadline.is_unlimited:
            member_seconds = cost.estimate_seconds(0)
            max_count = _READOUT_TIME_FRACTION * deadline.max_seconds / member_seconds
            count = cost.limit_count(min(count, max_count))
            # The check of first order can overrun, since it includes the kernel's factorisation.
            min_seconds = (1 - _FIRST_ORDER_TIME_FRACTION) * deadline.max_seconds
            max_seconds = max(deadline.remaining_seconds - count * member_seconds, min_seconds)
        run, ensemble = sample_ensemble(
            *(self.net, self.x, self.y, self._select_probes(settings)),
            widths=settings.widths,
            noise=reshape_point_noise(self.noise, self.y),
            count=count,
            inferred=self.inferred,
            rtol=settings.rtol,
            max_seconds=max_seconds,
            seed=settings.seed,
        )
        ensemble = ensemble.fit_readouts(self.x, self.y, settings.seed, self.noise)
        return WidthFit(ensemble.method, ensemble, run)

    def estimate_seconds(self, settings: WidthSettings, test_count: int) -> float:
        """Return the time of `fit_width` and of a prediction. A subset chooses the method."""
        if not settings.widths or not self.y.any():
            return 0.0
        check_seconds = cost_model.estimate_seconds(_CHECK_FLOPS, core_count=1)
        # `min_width` grows about as the training size does.
        ratio = min(SCREENING_ROW_COUNT / len(self.x), 1)
        scaled = replace(settings, widths=tuple(math.ceil(ratio * w) for w in settings.widths))
        if self._create_subset_request(scaled).is_first_order_possible():
            counts = _PROBE_ROW_COUNT, test_count
            return sum(self.estimate_prediction_seconds("first order", settings, n) for n in counts)
        # The sampler's libraries are slow to import.
        from widthwise.mcmc.api import estimate_sampling_seconds

        sampling_seconds = estimate_sampling_seconds(
            *(self.net, self.x, self.y, self._select_probes(settings)),
            width=settings.widths,
            rtol=settings.rtol,
            max_seconds=settings.max_seconds,
            inferred=self.inferred,
        )
        prediction_seconds = self.estimate_prediction_seconds("sampler", settings, test_count)
        return check_seconds + sampling_seconds + prediction_seconds

    def estimate_prediction_seconds(
        self, method: str, settings: WidthSettings, test_count: int
    ) -> float:
        """Return the time that `method` adds to a prediction at infinite width."""
        if method == "gp" or not test_count:
            return 0.0
        if method == "first order":
            sizes, max_seconds = (self.y[0].size, test_count), settings.max_seconds or math.inf
            return estimate_correction_seconds(self.net, self.x, *sizes, SHIFT_RTOL, max_seconds)
        cost = MemberCost.estimate(self.net, self.x, self.y, settings.widths)
        row_seconds = cost.estimate_seconds(test_count) - cost.estimate_seconds(0)
        return cost.limit_count(_MEMBER_COUNT) * row_seconds

    def _select_probes(self, settings: WidthSettings) -> Batch:
        return select_probe_rows(self.x, _PROBE_ROW_COUNT, settings.seed)

    def _create_subset_request(self, settings: WidthSettings) -> FiniteWidthPredictor:
        rows = select_probe_rows(np.arange(len(self.x)), SCREENING_ROW_COUNT, 0)
        x, y = self.x[rows], self.y[rows]
        noise = reshape_point_noise(select_noise(self.noise, rows), y)
        subset = posterior(self.net, x, y, noise=noise)
        return _create_request(subset, self._select_probes(settings), settings)

    def _is_first_order_accurate(self, settings: WidthSettings) -> bool:
        is_large = len(self.x) > 2 * SCREENING_ROW_COUNT
        if is_large and not self._create_subset_request(settings).is_first_order_possible():
            return False
        request = _create_request(self.get_posterior(), self._select_probes(settings), settings)
        return request.try_first_order() is not None


def _create_request(post: Posterior, x: Batch, settings: WidthSettings) -> FiniteWidthPredictor:
    options = settings.widths, settings.rtol, settings.seed, settings.max_seconds
    return FiniteWidthPredictor.create(post, x, *options)
