"""The 1/N expansion of a finite network's posterior, and the choice of the route that computes it.

Symbols, for n training points, C outputs and hidden width N:

    K, K̂    the infinite-width kernel, and a finite network's kernel given its hidden weights
    K̃, ỹ    K + σ²I on the training points, and K̃⁻¹y
    k*      the kernel between a test point and the training points
    m, v    a GP's posterior mean and variance at a test point, as functions of its kernel
    ℓ       that GP's log evidence, summed over the outputs
    Δ       a random change of the kernel. A prime is the directional derivative along Δ.

Given its hidden weights, a network with a Gaussian readout is exactly a GP with kernel K̂. Its
posterior is the mixture of these GPs with weights exp ℓ(K̂). Expanding in Δ = K̂ − K, which is of
order 1/√N, gives

    mean     = m + E[m′ + ½m″ + m′ℓ′]       + O(1/N²)
    variance = v + E[v′ + ½v″ + v′ℓ′ + m′²] + O(1/N²)

Both expectations are of order 1/N. Their coefficients are f_U and Σ_U in Eq. 10 of the finite-width
paper. For one hidden layer and one output they are its Eq. 11, whose second line is already Σ_U.
No route stores the n⁴ entries of the fourth cumulant U that the paper contracts.

ℓ′ = ½(tr ỹᵀΔỹ − C tr K̃⁻¹Δ) is the *score*: the change in a network's log weight. The expansion
holds at widths well above the standard deviation of one unit's score.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from jaxtyping import Float

from widthwise.core import results, validation
from widthwise.core.cost_model import COMPILATION_FLOPS, estimate_seconds
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import Deadline, DeadlineExceededError, StoppingCriterion
from widthwise.core.results import (
    Measured,
    Moments,
    Prediction,
    Width,
    compute_rms,
    compute_weighted_sum,
)
from widthwise.corrections import route
from widthwise.corrections.exact_route import ExactRoute
from widthwise.corrections.layerwise import LayerwiseRoute
from widthwise.corrections.monte_carlo_route import MonteCarloRoute
from widthwise.corrections.quadratic import QuadraticRoute
from widthwise.corrections.route import AnyPoints, CorrectionRequest, CorrectionRoute, RouteResult
from widthwise.corrections.threshold_power import EnumerationRoute
from widthwise.corrections.whole_networks import WholeNetworkRoute
from widthwise.gp.regression import GaussianProcess
from widthwise.kernels.matrix import Kernel
from widthwise.layers.inputs import Inputs, align_batches
from widthwise.layers.network import Sequential

#: In order of preference within each method. The last one supports every network, and only it
#: takes inputs with a mask or an adjacency.
ROUTES = (QuadraticRoute, EnumerationRoute, LayerwiseRoute, WholeNetworkRoute)
# Up to this many multiplications between the inputs, most of a correction's time is compilation.
_MAX_COMPILATION_BOUND_SIZE = 2**21
# The fraction of a time limit in which an exact route that "auto" chose must finish.
_EXACT_TIME_FRACTION = 0.8
# The flops of one modelled multiplication, with the elementwise work around it, and the compiled
# functions for each of the first hidden layers.
_FLOPS_PER_COST, _COMPILATION_COUNT_PER_LAYER = 3, 2


@dataclass(frozen=True, repr=False, eq=False)
class Correction(Moments):
    """The coefficients of 1/N in the posterior mean and variance, for hidden layers of width N.

    `Posterior.correction` returns it. All arrays have the shape of the prediction's mean.

    Attributes:
        mean: The coefficient of 1/N in the mean.
        variance: The coefficient of 1/N in the variance.
        mean_error: The standard error of `mean`, which is 0 where it is exact.
        variance_error: The standard error of `variance`.
        by_layer: Each hidden layer's part of those four arrays, to be divided by that layer's
            width. It has one entry in all if the network couples its units, as `Residual` does, or
            is a CNN beyond the memory limit of sampling single channels.
        min_width: The width from which first order is closer to the finite network than the GP
            is, to within a factor of about 3.
        min_width_error: The standard error of `min_width`, from sampling only.
        limit: The prediction at infinite width.
        samples: The number of units, channels or networks drawn, over all layers.
        method: "exact" or "monte-carlo".
        linear: The part of `mean` that is linear in y, or None unless `method` is "exact".
        cubic: The part of `mean` that is cubic in y, or None unless `method` is "exact".

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> correction = ww.posterior(ww.mlp(), x, y, noise=0.1).correction(x[:2])
        >>> correction.method, correction.mean.round(2)
        ('exact', array([-0.58,  0.02]))
    """

    by_layer: tuple[Moments, ...]
    min_width: int
    limit: Prediction
    samples: int
    method: str = "monte-carlo"
    linear: Float[np.ndarray, " n_test *outputs"] | None = None
    cubic: Float[np.ndarray, " n_test *outputs"] | None = None
    min_width_error: float = 0.0

    @property
    def resolved(self) -> bool:
        """Whether the root mean square of `mean` is at least twice that of `mean_error`."""
        return route.is_resolved(self.mean, self.mean_error)

    def at(self, width: Width) -> Prediction:
        """Return the first-order prediction at `width`, without checking that it is valid there.

        Below `min_width` it is misleading, and its variance can be negative. Unless the correction
        is `resolved`, its mean differs from the GP's mostly by noise.

        Args:
            width: One width for all hidden layers, or a sequence with one for each.

        Returns:
            `limit` plus each layer's term divided by its width. The errors are the Monte Carlo
            errors only, without the terms of order 1/N².

        Raises:
            WidthwiseError: `width` is invalid, or its entries differ and `by_layer` has one entry
                for several layers.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
            >>> correction = ww.posterior(ww.mlp(), x, y, noise=0.1).correction(x[:2])
            >>> correction.at(50).mean.round(3)
            array([ 0.892, -0.067])
        """
        weights = [1 / units for units in results.validate_widths(width, len(self.by_layer))]
        total = compute_weighted_sum([self.limit, *self.by_layer], [1, *weights])
        return Prediction(**vars(total), method="first order", noise=self.limit.noise)

    def _format_heading(self) -> str:
        error = f" ± {math.ceil(self.min_width_error):,}" if self.min_width_error >= 0.5 else ""
        status = "" if self.resolved else ", not resolved from their noise"
        return f"Coefficients of 1/N{status}, for widths from {self.min_width:,}{error}"


@dataclass(frozen=True, repr=False, eq=False)
class EqualWidthCorrection(Correction):
    """The correction of a route that is not separable, whose one term covers all layers."""

    def at(self, width: Width) -> Prediction:
        if len(set(np.ravel(width).tolist())) != 1:
            raise WidthwiseError(
                f"This network's correction is for equal widths; got width={width!r}. Use "
                "predict(width=), which samples the network instead."
            )
        return super().at(np.ravel(width)[0])


def _find_route_class(net: Sequential, x: AnyPoints, method: str) -> type[CorrectionRoute] | None:
    routes = ROUTES[-1:] if isinstance(x, Inputs) else ROUTES
    matches = (r for r in routes if r.method == method and r.supports_network(net))
    return next((r for r in matches if r.supports_inputs(net, x)), None)


def create_route(problem: route.CorrectionProblem, method: str) -> CorrectionRoute | None:
    """Return the first of `ROUTES` that has `method` and supports the problem, if there is one."""
    route_class = _find_route_class(problem.net, problem.x, method)
    return route_class(problem) if route_class else None


def _estimate_min_width(total: Moments, limit: Prediction, score_variance: Measured) -> Measured:
    """Return the larger of the score's deviation and the width at which the variance doubles."""
    # The second dominates with depth and few data.
    scale = max(compute_rms(limit.variance), 1e-300)
    size, error = (
        min(compute_rms(a) / scale, 1e18) for a in (total.variance, total.variance_error)
    )
    # The noise of the coefficients adds to their mean square.
    doubling_width = Measured(math.sqrt(max(size**2 - error**2, 0)), error)
    deviation = math.sqrt(max(score_variance.value, 0))
    deviation_error = math.sqrt(deviation**2 + score_variance.error) - deviation
    candidates = Measured(deviation, deviation_error), doubling_width, Measured(2.0, 0.0)
    value = max(each.value for each in candidates)
    # A smaller candidate counts if it could be the larger within its error.
    return Measured(value, max(each.value + each.error for each in candidates) - value)


def estimate_correction_seconds(
    net: Sequential,
    x: AnyPoints,
    output_count: int,
    test_count: int,
    rtol: float,
    max_seconds: float,
) -> float:
    """Return the approximate time of a correction and its compilation, without computing anything.

    The result exceeds `max_seconds` if the least work for a result does.
    """
    route.require_equilibrium(net)
    if not net.depth:
        return 0.0
    route_class = cast(type[MonteCarloRoute], _find_route_class(net, x, "monte-carlo"))
    min_cost, cost = route_class.estimate_sampling_costs(net, x, output_count, test_count, rtol)
    if net.depth == 1 and QuadraticRoute.supports_network(net):
        cost = min(cost, (len(x) + test_count) * len(x) * min(len(x), x.shape[-1]) ** 2)
    min_seconds, seconds = (estimate_seconds(_FLOPS_PER_COST * each) for each in (min_cost, cost))
    setup_seconds = route_class.estimate_setup_seconds(net, x, test_count)
    compilation_flops = _COMPILATION_COUNT_PER_LAYER * min(net.depth, 3) * COMPILATION_FLOPS
    sampling_seconds = max(min_seconds, min(seconds, max_seconds - setup_seconds))
    return estimate_seconds(compilation_flops, core_count=1) + setup_seconds + sampling_seconds


class Expansion:
    """The corrections to one infinite-width posterior, by whichever route suits each request.

    Args:
        net: The network.
        x: The training inputs.
        gp: The GP, conditioned on the training targets.
        kernel: The network's infinite-width kernel.
    """

    def __init__(self, net: Sequential, x: AnyPoints, gp: GaussianProcess, kernel: Kernel) -> None:
        route.require_equilibrium(net)
        self._problem = problem = route.CorrectionProblem(net, x, gp, kernel)
        self._exact_route = cast(ExactRoute | None, create_route(problem, "exact"))
        self._sampling_route = cast(MonteCarloRoute, create_route(problem, "monte-carlo"))
        #: True if the hidden layers may have different widths.
        self.supports_unequal_widths = self._sampling_route.is_separable
        self._score_variances: dict[int, Measured] = {}

    @property
    def chunk_size(self) -> int:
        """The largest number of test points that sampling handles at once."""
        return self._sampling_route.chunk_size

    def estimate_score_variance(
        self, test_count: int, deadline: Deadline | None = None
    ) -> Measured:
        """Return E ℓ′² for one unit, summed over the hidden layers.

        Its square root is the width at which the data change a unit's weight by a factor of e.

        Args:
            test_count: The number of test points in the correction that follows. The score does
                not depend on them, but with equal shapes both share their compiled code.
            deadline: The time limit, if there is one.

        Raises:
            DeadlineExceededError: No estimate fits in `deadline`.
        """
        x = self._problem.x
        is_small = (len(x) + test_count) * math.prod(x.shape) <= _MAX_COMPILATION_BOUND_SIZE
        probe_count = test_count if is_small and test_count <= self.chunk_size else 1
        if probe_count not in self._score_variances:
            value = self._exact_route.compute_score_variance() if self._exact_route else None
            estimate = Measured(value or 0.0, 0.0)
            if value is None and self._problem.net.depth:
                probes = x[np.zeros(probe_count, int)]
                deadline = (deadline or Deadline()).exclude_compilation()
                estimate = self._sampling_route.estimate_score_variance(probes, deadline)
            self._score_variances[probe_count] = estimate
        return self._score_variances[probe_count]

    def compute_correction(
        self,
        x_test: AnyPoints,
        limit: Prediction,
        criterion: StoppingCriterion,
        seed: int,
        method: str = "auto",
        target: route.ErrorTarget | None = None,
    ) -> Correction:
        """Return the coefficients of 1/N at `x_test`.

        Args:
            x_test: The test inputs.
            limit: The infinite-width prediction at `x_test`.
            criterion: The limits. Its cost is in multiplications, and its samples are per term.
            seed: The seed of a Monte Carlo route.
            method: One of `METHODS`. "auto" is exact where that is cheaper than sampling.
            target: The accuracy, with one weight for each hidden layer. The default is
                `criterion.rtol` times the root mean square of each coefficient.

        Raises:
            DeadlineExceededError: No result fits in the deadline, compilation aside.
        """
        validation.validate_choice("method", method, route.METHODS)
        depth, rtol = self._problem.net.depth, criterion.rtol or 0.0

        def compute_tolerances(total: Moments) -> tuple[float, float]:
            return rtol * compute_rms(total.mean), rtol * compute_rms(total.variance)

        target = target or route.ErrorTarget([1.0] * depth, compute_tolerances)
        request = CorrectionRequest(x_test, criterion, target, seed)
        return self.run_request(request, limit, method)[0]

    def run_request(
        self, request: CorrectionRequest, limit: Prediction, method: str = "auto"
    ) -> tuple[Correction, RouteResult]:
        """Return the correction as `compute_correction` does, and the result of its route."""
        problem = self._problem
        x, x_test = align_batches(problem.x, request.x_test)
        request = request._replace(x_test=x_test)
        if x is not problem.x and (x.shape, type(x)) != (problem.x.shape, type(problem.x)):
            # Padding for longer or masked test sequences can change the route.
            padded = Expansion(problem.net, x, problem.process, problem.kernel)
            return padded.run_request(request, limit, method)
        deadline = request.criterion.deadline.exclude_compilation()
        request = request._replace(criterion=replace(request.criterion, deadline=deadline))
        result = self._run_route(request, method)
        return self._build_correction(result, limit), result

    def _run_route(self, request: CorrectionRequest, method: str) -> RouteResult:
        """Return the result of the route that `method` selects."""
        exact, depth = self._exact_route, self._problem.net.depth
        if method == "exact":
            if exact is None:
                raise WidthwiseError(
                    'method="exact" needs one hidden Dense layer with Square, ReLU or '
                    'ThresholdPower. Use method="auto" or method="monte-carlo" for other networks.'
                )
            exact.validate_request(request)
            return self._run_exact_route(exact, request)
        if exact and method == "auto" and self._is_exact_preferable(exact, request):
            with suppress(DeadlineExceededError):
                criterion = request.criterion.scale_limits(_EXACT_TIME_FRACTION)
                result = self._run_exact_route(exact, request._replace(criterion=criterion))
                # If K̃ is nearly singular, the exact sum can lose more to rounding than sampling.
                if request.target.compute_error_ratios(result.terms).sum() <= 1:
                    return result
        return self._sampling_route.compute_coefficients(request) if depth else RouteResult([])

    def _run_exact_route(self, exact: ExactRoute, request: CorrectionRequest) -> RouteResult:
        """Return the result of `exact`, with the score variance, which that route may lack."""
        score = self.estimate_score_variance(len(request.x_test), request.criterion.deadline)
        return exact.compute_coefficients(request)._replace(score_variance=score)

    def _is_exact_preferable(self, exact: ExactRoute, request: CorrectionRequest) -> bool:
        """Return whether `exact` is within the limits, and cheaper than sampling to the target."""
        cost, criterion = exact.estimate_cost(request), request.criterion
        # Half of the time is reserved for sampling, in case the exact result is rejected.
        timed_cost = route.MULTIPLICATIONS_PER_ALLOWED_SECOND * criterion.deadline.max_seconds / 2
        if criterion.max_samples is not None or cost > min(criterion.max_cost, timed_cost):
            return False
        is_negligible = cost <= self._problem.min_sampling_cost
        return is_negligible or cost <= self._sampling_route.estimate_cost(request)

    def _build_correction(self, result: RouteResult, limit: Prediction) -> Correction:
        """Return `result` in the shape and dtype of `limit`."""

        def convert(array: Any, like: np.ndarray = limit.mean) -> Any:
            return None if array is None else array.astype(like.dtype).reshape(like.shape)

        by_layer = tuple(Moments(*map(convert, vars(term).values())) for term in result.terms)
        # With weight 0, `limit` gives the sum its shape if there are no hidden layers.
        total = compute_weighted_sum([limit, *by_layer], [0] + [1] * len(by_layer))
        min_width = _estimate_min_width(total, limit, result.score_variance or Measured(0.0, 0.0))
        is_separable = self.supports_unequal_widths or not by_layer
        result_class: type[Correction] = Correction if is_separable else EqualWidthCorrection
        return result_class(
            **vars(total),
            by_layer=by_layer,
            min_width=math.ceil(min(min_width.value, 1e18)),
            min_width_error=min_width.error,
            limit=limit,
            samples=result.sample_count,
            method="monte-carlo" if result.linear is None else "exact",
            linear=convert(result.linear),
            cubic=convert(result.cubic),
        )
