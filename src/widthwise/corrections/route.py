"""The interface of a route, that is, of one algorithm for the coefficients of 1/N.

`widthwise.corrections.expansion` defines the symbols. A *joint* array has one row for each of the n
training points, followed by one for each test point. Costs are counts of multiplications, so that
the choice of a route does not depend on the machine.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import StoppingCriterion
from widthwise.core.results import Measured, Moments, compute_rms, compute_weighted_sum
from widthwise.gp.regression import GaussianProcess
from widthwise.kernels.matrix import Kernel
from widthwise.layers.network import Sequential

METHODS = ("auto", "exact", "monte-carlo")
#: The cost limit without `max_seconds` or `samples`: about half a minute on two cores.
DEFAULT_MAX_MULTIPLICATIONS = 1.5e12
#: The cost that each second of `max_seconds` allows an exact route. It is a fixed rate, not a
#: measured one, because the route determines the result.
MULTIPLICATIONS_PER_ALLOWED_SECOND = 5e10

#: Network inputs, one for each row.
type Points = Float[np.ndarray, " _ *features"]
#: `Points` or `Inputs`. Only the route that samples whole networks gets the latter.
type AnyPoints = Any
#: A coefficient, or one of its terms, at each test point.
type Coefficient = Float[Array | np.ndarray, "n_test outputs"]
#: The same for a quantity that all outputs share.
type SharedCoefficient = Float[Array | np.ndarray, "n_test 1"]


def require_equilibrium(net: Sequential) -> None:
    """Raise unless training `net` with noise leads to a Bayesian posterior over its weights."""
    if net.traits.reads_same_example:
        raise WidthwiseError(
            "This network has dropout, which draws new masks at every step. Training it has no "
            "fixed loss, so its equilibrium is not a Bayesian posterior, and it has no prediction, "
            "correction or sampler at a finite width. Remove the dropout, or use infinite width."
        )


def require_no_overflow[Values: (np.ndarray, float)](values: Values) -> Values:
    """Return `values`, or raise `WidthwiseError` if any is NaN or too large to square."""
    if not np.abs(values).max() < 1e150:
        raise WidthwiseError(
            "The correction overflows float64. Scale the inputs and targets down, or lower "
            "the variances or the depth."
        )
    return values


def is_resolved(values: np.ndarray, errors: np.ndarray) -> bool:
    """Return whether the root mean square of `values` is at least twice that of their `errors`."""
    return compute_rms(values) >= 2 * compute_rms(errors)


class ExpansionPoint(NamedTuple):
    """The matrices of the infinite-width posterior, around which the corrections expand."""

    #: K̃⁻¹
    inverse: Float[Array, "n n"]
    #: L⁻¹, for the Cholesky factorisation K̃ = L Lᵀ
    whitener: Float[Array, "n n"]
    #: ỹ = K̃⁻¹ y
    weights: Float[Array, "n outputs"]
    #: k*ᵀ K̃⁻¹
    smoother: Float[Array, "n_test n"]

    @property
    def n(self) -> int:
        """The number of training points."""
        return len(self.inverse)

    @property
    def output_count(self) -> int:
        """The number of outputs, C."""
        return self.weights.shape[1]

    def compute_residual(self, joint: Float[Array, "joint ..."]) -> Float[Array, "n_test ..."]:
        """Return the test rows minus the GP's prediction of them from the training rows."""
        return joint[self.n :] - jnp.tensordot(self.smoother, joint[: self.n], 1)

    def differentiate_moments(self, change: Array, test_diagonal: Array) -> tuple[Array, Array]:
        """Return m′ and v′ along a change of the joint kernel and test diagonal."""
        residual = self.compute_residual(change)
        explained = jnp.sum((change[self.n :] + residual) * self.smoother, axis=1)
        return residual @ self.weights, (test_diagonal - explained)[:, None]

    def compute_shifts(
        self, change: Float[Array, "joint n"], test_diagonal: Float[Array, " n_test"]
    ) -> tuple[Float[Array, "n_test outputs"], Float[Array, "n_test outputs"], Float[Array, ""]]:
        """Return m′ + ½m″ + m′ℓ′, v′ + ½v″ + v′ℓ′ + m′² and ℓ′², along one change of the kernel."""
        mean_slope, variance_slope = self.differentiate_moments(change, test_diagonal)
        residual, change_weights = self.compute_residual(change), change[: self.n] @ self.weights
        trace = jnp.sum(self.inverse * change[: self.n])
        score = (jnp.sum(self.weights * change_weights) - self.output_count * trace) / 2
        solved = residual @ self.inverse
        # ½m″ and ½v″ are the terms with `solved`.
        mean = mean_slope * (1 + score) - solved @ change_weights
        variance = variance_slope * (1 + score) - jnp.sum(solved * residual, axis=1, keepdims=True)
        return mean, variance + mean_slope**2, score**2


@dataclass(frozen=True, eq=False)
class CorrectionProblem:
    """A network, its training inputs `x`, and its infinite-width posterior and kernel."""

    net: Sequential
    x: AnyPoints
    process: GaussianProcess
    kernel: Kernel

    @property
    def min_sampling_cost(self) -> float:
        """The cost of inverting K̃ and of the first batches, before any Monte Carlo result."""
        return 5e9 + 2 * len(self.x) ** 3

    @cached_property
    def _inverse_and_whitener(self) -> tuple[Float[np.ndarray, "n n"], Float[np.ndarray, "n n"]]:
        whitener = self.process.solver.solve_triangular(np.eye(len(self.x))).astype(np.float64)
        return whitener.T @ whitener, whitener

    def create_point(self, cross: Float[np.ndarray, "n_test n"]) -> ExpansionPoint:
        """Return the expansion point, given the kernel between test and training points."""
        inverse, whitener = self._inverse_and_whitener
        weights = self.process.weights.astype(np.float64)
        return ExpansionPoint(*jax.device_put((inverse, whitener, weights, cross @ inverse)))


@dataclass(frozen=True)
class ErrorTarget:
    """The standard errors to reach in a weighted sum of independent terms.

    Attributes:
        weights: Each term's weight, such as the reciprocal of its layer's width.
        compute_tolerances: Maps the current weighted sum to the root-mean-square standard errors
            that are allowed in its mean and in its variance.
        compute_replicate_ratio: Maps `RouteResult.replicates` to the (error / tolerance)² of a
            statistic of them. If it is given, it decides when sampling stops, and the tolerances
            only allocate the samples. It gets the first chunk of test points.
    """

    weights: Sequence[float]
    compute_tolerances: Callable[[Moments], tuple[float, float]]
    compute_replicate_ratio: Callable[[Sequence[np.ndarray]], float] | None = None

    def compute_error_ratios(self, terms: Sequence[Moments]) -> Float[np.ndarray, " terms"]:
        """Return each term's (error / tolerance)². The target is met if their sum is at most 1.

        The ratios are those of the mean or of the variance, whichever have the larger sum.
        """
        total = compute_weighted_sum(terms, self.weights)
        tolerances = np.maximum(self.compute_tolerances(total), 1e-100)
        errors = [[compute_rms(t.mean_error), compute_rms(t.variance_error)] for t in terms]
        ratios = (np.reshape(self.weights, (-1, 1)) * np.array(errors) / tolerances) ** 2
        return ratios[:, np.argmax(ratios.sum(axis=0))]


class CorrectionRequest(NamedTuple):
    """The test inputs of one correction, and its limits, accuracy and random seed."""

    x_test: AnyPoints
    criterion: StoppingCriterion
    target: ErrorTarget
    seed: int


class RouteResult(NamedTuple):
    """The coefficients of 1/N. Every array has shape (n_test, outputs)."""

    #: One for each hidden layer if the route is separable, and otherwise one in all.
    terms: Sequence[Moments]
    sample_count: int = 0
    #: The parts of the mean's coefficient that are linear and cubic in y, if the route has them.
    linear: Float[np.ndarray, "n_test outputs"] | None = None
    cubic: Float[np.ndarray, "n_test outputs"] | None = None
    #: E ℓ′² for one unit, summed over the hidden layers, if the route estimates it.
    score_variance: Measured | None = None
    #: For each independently sampled term, independent estimates of its part of the mean's
    #: coefficient, of shape (replicates, n_test, outputs). Only a target that uses them has them.
    replicates: Sequence[np.ndarray] = ()


class CorrectionRoute(abc.ABC):
    """One algorithm for the coefficients of 1/N. Its constructor does no costly work.

    To add a route, subclass `ExactRoute` or `MonteCarloRoute`, and list it in `expansion.ROUTES`.
    """

    #: "exact" or "monte-carlo".
    method: ClassVar[str]
    #: True if the correction is a sum of one term per hidden layer, so that widths may differ.
    is_separable: ClassVar[bool] = True

    def __init__(self, problem: CorrectionProblem) -> None:
        self._problem = problem

    @classmethod
    @abc.abstractmethod
    def supports_network(cls, net: Sequential) -> bool:
        """Return whether this route gives the correction of `net`."""

    @classmethod
    def supports_inputs(cls, net: Sequential, x: AnyPoints) -> bool:
        """Return whether the training inputs `x` are within its limits, if it supports `net`."""
        return True

    @abc.abstractmethod
    def estimate_cost(self, request: CorrectionRequest) -> float:
        """Return the multiplications that `compute_coefficients` would take."""

    @abc.abstractmethod
    def compute_coefficients(self, request: CorrectionRequest) -> RouteResult:
        """Return the coefficients of 1/N at the test points.

        Raises:
            DeadlineExceededError: The least work that gives a result exceeds the deadline.
        """
