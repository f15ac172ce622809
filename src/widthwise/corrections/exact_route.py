"""The last hidden layer's term in closed form, and the base class of the routes that are exact.

Let φ be one unit's activations on the joint points. The readout sums N such units, so one unit
changes the kernel by Δ = φφᵀ − E φφᵀ, times the readout's `weight_var`. Because φφᵀ has rank one,
the derivatives in `widthwise.corrections.expansion` depend on φ only through

    s = ỹᵀφ              one value for each output
    h = φᵀK̃⁻¹φ
    δ = φ* − k*ᵀK̃⁻¹φ     one value for each test point

The score is ℓ′ = ½(|s|² − C h), minus its mean. The coefficients of 1/N are `weight_var`² times

    mean:      E[δφᵀ] K̃⁻¹ E[φs] − E[δs] E[h] − (1 + C/2) Cov(δs, h) + ½ Cov(δs, |s|²)
    variance:  E[δφᵀ] K̃⁻¹ E[φδ] + E[δ²] (E[s²] − E[h]) − E[δs]² − (1 + C/2) Cov(δ², h)
               + Cov(δ², s²) + ½ Cov(δ², |s|²)

For C = 1 this is Eq. 11 of the finite-width paper. The last term of the mean is cubic in y, and the
others are linear. The expectations involve two points, so the kernel gives them for any activation.
Only the covariances involve four points, and the routes differ in how they obtain those.
"""

import abc
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Float

from widthwise.core.compilation import bounded_jit
from widthwise.core.cost_model import estimate_seconds
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import enforce_deadline
from widthwise.core.precision import use_precision
from widthwise.core.progress import ProgressCallback, format_duration
from widthwise.core.results import Moments, compute_rms
from widthwise.corrections import route
from widthwise.corrections.route import Coefficient, CorrectionRequest, Points, SharedCoefficient
from widthwise.layers.covariance import Covariance
from widthwise.layers.dense import compute_design_matrix
from widthwise.layers.network import Sequential
from widthwise.layers.static_analysis import split_dense_stack
from widthwise.numerics.four_point import PowerActivation

# Rounding errors below this fraction of the coefficients are reported as 0.
_MIN_REPORTED_RELATIVE_ERROR = 1e-7
_MAX_EXACT_COST = 3600 * route.MULTIPLICATIONS_PER_ALLOWED_SECOND
# Without `jit`, each of its operations would compile separately.
_compute_design_matrix = bounded_jit()(compute_design_matrix)


class TwoPointMoments(NamedTuple):
    """The expectations in the coefficients. A 2 in a name is a square."""

    delta_s: Coefficient
    delta2: SharedCoefficient
    h: Float[Array | np.ndarray, ""]
    s2: Float[Array | np.ndarray, " outputs"]
    #: E[δφᵀ] K̃⁻¹ E[φs]
    coupled_delta_s: Coefficient
    #: E[δφᵀ] K̃⁻¹ E[φδ]
    coupled_delta2: SharedCoefficient


@jax.jit
def compute_two_point_moments(point: route.ExpansionPoint, products: Covariance) -> TwoPointMoments:
    """Return the expectations, from `products` = E φφᵀ between joint and training points."""
    n, cross = point.n, products.cross
    delta_s, delta2 = point.differentiate_moments(cross, products.left[n:, 0])
    delta_phi, phi_s = point.compute_residual(cross), cross[:n] @ point.weights
    h, s2 = (point.inverse * cross[:n]).sum(), (point.weights * phi_s).sum(axis=0)
    solved = delta_phi @ point.inverse
    coupled_delta2 = (solved * delta_phi).sum(axis=1, keepdims=True)
    return TwoPointMoments(delta_s, delta2, h, s2, solved @ phi_s, coupled_delta2)


class LastLayerMoments(NamedTuple):
    """All moments in the coefficients. The properties omit the factor `weight_var`²."""

    means: TwoPointMoments
    #: Cov(δs, h)
    cov_delta_s_h: Coefficient
    #: Cov(δs, |s|²)
    cov_delta_s_s2: Coefficient
    #: Cov(δ², h)
    cov_delta2_h: SharedCoefficient
    #: Cov(δ², s²), for each output
    cov_delta2_s2: Coefficient
    #: The rounding errors of the mean's and the variance's coefficients, if they are known.
    errors: Float[np.ndarray, "2 n_test outputs"] | float = 0.0

    @property
    def _h_weight(self) -> float:
        return 1 + len(self.means.s2) / 2

    @property
    def linear(self) -> Coefficient:
        """The part of the mean's coefficient that is linear in y."""
        means = self.means
        return means.coupled_delta_s - means.delta_s * means.h - self._h_weight * self.cov_delta_s_h

    @property
    def cubic(self) -> Coefficient:
        """The part of the mean's coefficient that is cubic in y."""
        return self.cov_delta_s_s2 / 2

    @property
    def variance(self) -> Coefficient:
        """The variance's coefficient."""
        means, with_s2 = self.means, self.cov_delta2_s2
        two_point = means.coupled_delta2 + means.delta2 * (means.s2 - means.h) - means.delta_s**2
        with_norm = with_s2.sum(axis=1, keepdims=True)
        return two_point + with_s2 + with_norm / 2 - self._h_weight * self.cov_delta2_h


def find_power_activation(net: Sequential) -> PowerActivation | None:
    """Return the activation if `net` has one hidden dense layer of a power or threshold power."""
    blocks = split_dense_stack(net) or []
    form = blocks[0].activation.traits.exact_form if len(blocks) == 1 else None
    return PowerActivation.from_exact_form(form)


class ExactRoute(route.CorrectionRoute):
    """A route for one hidden dense layer, whose four-point moments have closed forms."""

    method = "exact"

    def __init__(self, problem: route.CorrectionProblem) -> None:
        super().__init__(problem)
        (self._block,) = split_dense_stack(problem.net) or []
        self._power = cast(PowerActivation, find_power_activation(problem.net))
        self._n, self._output_count = problem.process.weights.shape
        self._scale = problem.net.readout.weight_var**2

    @abc.abstractmethod
    def _compute_moments(self, x_test: Points, report: ProgressCallback) -> LastLayerMoments:
        """Return the moments at `x_test`, calling `report` with the fraction that is done."""

    def compute_score_variance(self) -> float | None:
        """Return E ℓ′², or None if sampling it is cheaper."""
        return None

    def validate_request(self, request: CorrectionRequest) -> None:
        """Raise `WidthwiseError` if `request` sets a sample count, or is over an hour's work."""
        if (samples := request.criterion.max_samples) is not None:
            raise WidthwiseError(f'method="exact" draws no samples. Omit samples={samples}.')
        if (cost := self.estimate_cost(request)) > _MAX_EXACT_COST:
            duration = format_duration(estimate_seconds(2 * cost))
            raise WidthwiseError(
                f"The exact correction for {self._n:,} training and {len(request.x_test):,} test "
                f"points needs {cost:.2g} multiplications ({duration}), and the limit is "
                f'{_MAX_EXACT_COST:.2g}. Use method="auto", or fewer points.'
            )

    def compute_coefficients(self, request: CorrectionRequest) -> route.RouteResult:
        deadline = request.criterion.deadline.exclude_compilation()
        wording = "The exact correction", 'use method="auto"'
        with enforce_deadline(deadline, *wording) as report, np.errstate(all="ignore"):
            report(0)
            moments = self._compute_moments(request.x_test, report)
            parts = self._scale * np.array([moments.linear, moments.cubic, moments.variance])
            errors = self._scale * np.broadcast_to(moments.errors, parts[1:].shape)
        linear, cubic, variance = route.require_no_overflow(parts)
        values = linear + cubic, variance
        for value, error in zip(values, route.require_no_overflow(errors), strict=True):
            error *= compute_rms(error) > _MIN_REPORTED_RELATIVE_ERROR * compute_rms(value)
        return route.RouteResult([Moments(*values, *errors)], linear=linear, cubic=cubic)

    def _compute_design(self, x: Points) -> Float[np.ndarray, "points p"]:
        """Return F, such that a unit's pre-activations at `x` are F g for standard normal g."""
        with use_precision():
            return np.asarray(_compute_design_matrix(self._block.dense, x.astype(np.float64)))
