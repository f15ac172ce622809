"""Fitting a network's hyperparameters by maximising the evidence (type-II maximum likelihood).

The file runs from the top down: `tune`, the choice of starting points, the local search, and the
gradient of the evidence.
"""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike
from scipy.optimize import minimize

from widthwise.core import devices, validation
from widthwise.core.compilation import task_jit
from widthwise.core.devices import Resident
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import Deadline, DeadlineExceededError
from widthwise.core.parallel import pad_to_shape
from widthwise.core.precision import use_precision
from widthwise.core.progress import track_progress, track_subtask
from widthwise.core.resources import limit_blas_threads, require_memory
from widthwise.gp.evidence import ScaleNoiseEvidence
from widthwise.gp.noise import PointNoise, compute_row_scales, validate_point_noise
from widthwise.inference.posterior import posterior
from widthwise.kernels.matrix import Kernel
from widthwise.kernels.store import StoreBackedKernel, StoredKernel
from widthwise.kernels.surrogate import TOLERANCE, KernelSurrogate
from widthwise.kernels.tiling import Tile, TileGrid, run_tiles
from widthwise.layers.batches import join_channels
from widthwise.layers.inputs import Batch, Inputs, Shape
from widthwise.layers.network import Sequential, compute_kernel, validate_inputs, validate_network
from widthwise.layers.static_analysis import (
    analyze_network,
    count_pair_entries,
    list_hyperparameter_names,
)
from widthwise.numerics import linalg

#: The default number of rows that hyperparameters are fitted to.
MAX_POINTS = 2000
_MIN_SEARCH_POINTS = 100
# A network whose `estimate_pair_cost` exceeds this is searched on fewer than `MAX_POINTS` rows.
_MAX_FULL_SEARCH_COST = 10
# Outside this range of noise / (noise + signal variance), the search gets a second start.
_MIN_NOISE_FRACTION, _MAX_NOISE_FRACTION = 2e-6, 0.9
_FIXED_NAMES = ("weight_var", "bias_var", "readout_var", "time")
# The endings of the fitted hyperparameters' names.
_FREE_SUFFIXES = ("_var", "time", "score_scale")
# The limits on a tile's pairs × `estimate_pair_cost`, which bounds the memory of its backward pass,
# and on its side. They are for a CPU and for accelerators.
_TILE_LIMITS = (2**18, 128), (2**26, 512)
# The limit on the change of a hyperparameter's logarithm, in either direction.
_MAX_LOG_CHANGE = math.log(1e6)
# The jitter that is added to a fitted noise variance, as a fraction of the kernel's mean diagonal.
_RELATIVE_JITTER = 1e-8
_BYTES_PER_PAIR = 48
# An interpolated kernel is used only if it can change the log evidence by at most this.
_MAX_INTERPOLATION_ERROR = 1e-2
_MAX_ITERATIONS = 100
_MAX_ATTEMPTS = 3
# The limit on the gradient at a maximum, in units of its standard deviation, √(number of targets).
_MAX_STATIONARY_GRADIENT = 0.3
# From this number of rows, a search on a quarter of them gives the start and the preconditioner.
_MIN_ROWS_FOR_SUBSET = 800
# The variance of that search's Gaussian prior on each log change.
_SUBSET_PRIOR_VARIANCE = 25.0
_FINITE_DIFFERENCE_STEP = 1e-3
_MIN_CURVATURE = 2e-3

type _NoiseFactors = Float[np.ndarray, " n"] | None
type _Targets = Float[np.ndarray, " n *outputs"]
type _Vector = Float[np.ndarray, " free"]
type _Matrix = Float[np.ndarray, "size size"]
type _Loss = Callable[[_Vector], tuple[float, _Vector]]


class Tuned(NamedTuple):
    """The result of `ww.tune`.

    Attributes:
        net: The network with its fitted hyperparameters.
        noise: The noise variance σ², fitted or as given.
        log_evidence: The log evidence of the `points` rows, summed over points and outputs.
        points: The number of rows that the hyperparameters were last fitted to.
        converged: False if the search reached its limit of steps or time, or stopped where the
            gradient is not small.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> tuned = ww.tune(ww.mlp(), x, y, noise=0.1)
        >>> tuned.noise, tuned.points, tuned.converged
        (0.1, 3, True)
    """

    net: Sequential
    noise: PointNoise
    log_evidence: float
    points: int
    converged: bool


@dataclass(frozen=True, eq=False)
class TuningProblem:
    """Validated training data, and which hyperparameters to fit to them.

    Attributes:
        x: The inputs.
        y: The targets.
        noise: The noise variance to keep, or None to fit it.
        fixed: The names of the hyperparameters to keep.
        seed: The seed of the rows in `build_evidence`.
        stored: A stored kernel to read in place of computing the network's.
        noise_factors: Each point's multiple of the noise variance, or None if all are 1.
    """

    x: Batch
    y: _Targets
    noise: float | None
    fixed: Collection[str]
    seed: int = 0
    stored: StoredKernel | None = None
    noise_factors: _NoiseFactors = None

    @property
    def is_scale_fixed(self) -> bool:
        """True if the readout's scale is kept."""
        return "readout_var" in self.fixed

    def draw_rows(self, count: int, seed: int) -> Self:
        """Return up to `count` rows in random order, since the first may all be of one class."""
        return self.select_rows(np.random.default_rng(seed).permutation(len(self.x))[:count])

    def select_rows(self, rows: Int[np.ndarray, " _"]) -> Self:
        """Return the problem on these rows, with its targets as columns."""
        factors = None if self.noise_factors is None else self.noise_factors[rows]
        x, y = self.x[rows], self.y[rows].reshape(len(rows), -1)
        return replace(self, x=x, y=y, noise_factors=factors)

    def build_evidence(self, net: Sequential) -> ScaleNoiseEvidence:
        """Return the evidence of `MAX_POINTS` rows, as a function of readout scale and noise."""
        subset, stored = self.draw_rows(MAX_POINTS, self.seed), self.stored
        x = validate_inputs(net, subset.x)
        kernel = Kernel(net, x) if stored is None else StoreBackedKernel(net, x, stored)
        matrix = kernel.compute_matrix(x, x, is_resident=True)
        fixed_scale = 1.0 if self.is_scale_fixed else None
        return ScaleNoiseEvidence(matrix, subset.y, fixed_scale, self.noise, subset.noise_factors)

    def fit_readout_and_noise(self, net: Sequential) -> tuple[Sequential, float]:
        """Return `net` with its readout's scale fitted, and the noise. This needs one kernel."""
        if self.noise is not None and self.is_scale_fixed:
            return net, self.noise
        scale, noise = self.build_evidence(net).fit_shared_settings()
        return net.with_readout_scale(scale), noise


def tune(
    net: Sequential,
    x: ArrayLike | Inputs,
    y: ArrayLike,
    *,
    noise: ArrayLike | None = None,
    fixed: Collection[str] = (),
    max_points: int | None = None,
    max_seconds: float | None = None,
    seed: int = 0,
) -> Tuned:
    """Fit every layer's variances and time, and the noise, by maximising the evidence.

    The evidence is that of infinite width. The search is local: L-BFGS on the logarithms of the
    hyperparameters, so one that is 0 stays 0. The result is never worse than `net` with only its
    readout's scale and the noise fitted. An attention layer's `score_scale` is fitted too. A rate
    of dropout is not.

    Args:
        net: The network, whose hyperparameters are the starting point.
        x: The training inputs, of shape (n, *features), or `ww.Inputs`.
        y: The training targets, of shape (n, *outputs).
        noise: The noise variance σ² to keep, in the targets' units squared: one value, or a
            positive one for each point. Default: one value, fitted.
        fixed: The hyperparameters to keep: "weight_var" and "bias_var" of the hidden layers,
            "readout_var" for both of the readout's variances, "time", or the name of another of
            the network's, such as "input_var" or "score_scale". Default: none.
        max_points: The number of random rows to use. Default: 2,000. By default a costly kernel is
            searched on as few as 100, and only its scale and noise are then fitted on 2,000.
        max_seconds: The time limit of the search, in seconds. The first fit of the readout's scale
            and the noise always finishes, and so does their last fit after a search on fewer rows.
            Default: none.
        seed: The seed of the choice of rows. Default: 0.

    Returns:
        The fitted network and noise variance, with their log evidence.

    Raises:
        WidthwiseError: If the data or an option is invalid, the kernel or the targets are all zero,
            or the kernel is singular with the given `noise`.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> tuned = ww.tune(ww.mlp(), x, y, noise=0.1)
        >>> tuned.log_evidence > ww.posterior(ww.mlp(), x, y, noise=0.1).log_evidence
        True
    """
    net, deadline = validate_network(net), Deadline(max_seconds)
    seed = validation.validate_integer("seed", seed, 0)
    inputs = validate_inputs(net, x)
    targets = validation.validate_targets(y, len(inputs))
    given = None if noise is None else validate_point_noise(noise, targets.shape, "tuning")
    problem = TuningProblem(inputs, targets, None, validate_fixed(net, fixed), seed)
    if not isinstance(given, np.ndarray):
        return tune_problem(net, replace(problem, noise=given), max_points, deadline)
    variance = compute_row_scales(given)[0]
    problem = replace(problem, noise=variance, noise_factors=given / variance)
    return tune_problem(net, problem, max_points, deadline)._replace(noise=given)


def tune_problem(
    net: Sequential, problem: TuningProblem, max_points: int | None, deadline: Deadline
) -> Tuned:
    """Return the result of `tune`. Its noise is that of a point whose noise factor is 1."""
    seed, problem = problem.seed, replace(problem, x=validate_inputs(net, problem.x), seed=0)
    if max_points is None:
        max_points, search_count = MAX_POINTS, get_search_point_count(net, problem.x.shape[1:])
    else:
        max_points = search_count = validation.validate_integer("max_points", max_points, 2)
    problem = problem.draw_rows(max_points, seed)
    x, y, row_count = problem.x, problem.y, min(search_count, len(problem.x))
    require_memory(
        _BYTES_PER_PAIR * row_count**2, f"Tuning on {row_count:,} points", "Lower max_points."
    )
    tuned = _search_from_starts(net, problem.draw_rows(row_count, seed), deadline)
    if row_count == len(x):
        return tuned
    # One kernel on all rows is affordable. Comparing with `net` detects overfitting to the subset.
    fits = [problem.fit_readout_and_noise(candidate) for candidate in (tuned.net, net)]
    factors = 1.0 if problem.noise_factors is None else problem.noise_factors[:, None]
    values = [
        posterior(fitted, x, y, noise=variance * factors).log_evidence for fitted, variance in fits
    ]
    return Tuned(*fits[int(np.argmax(values))], max(values), len(x), tuned.converged)


def validate_fixed(net: Sequential, fixed: Collection[str]) -> list[str]:
    """Return the names in `fixed`, each of which must be a standard one or a leaf of `net`."""
    known = dict.fromkeys([*_FIXED_NAMES, *list_hyperparameter_names(net)])
    is_collection = isinstance(fixed, Collection) and not isinstance(fixed, str)
    names: Collection[object] = fixed if is_collection else [fixed]
    return [validation.validate_choice("Each name in fixed", name, known) for name in names]


def get_search_point_count(net: Sequential, input_shape: Shape) -> int:
    """Return the default number of rows for the gradient search, which bounds its cost."""
    count = MAX_POINTS * math.sqrt(_MAX_FULL_SEARCH_COST / estimate_pair_cost(net, input_shape))
    return int(np.clip(count, _MIN_SEARCH_POINTS, MAX_POINTS))


def _search_from_starts(net: Sequential, problem: TuningProblem, deadline: Deadline) -> Tuned:
    """Return the best result of local searches from one or two starting points."""
    target_power = float(np.mean(problem.y**2))
    kernel_scale = float(Kernel(net, problem.x).compute_diagonal(problem.x).mean())
    if not target_power or not kernel_scale:
        raise WidthwiseError("The evidence has no maximum: the kernel or the targets are all zero.")
    fitted_net, fitted_noise = problem.fit_readout_and_noise(net)
    starts = [(fitted_net, fitted_noise)]
    signal = kernel_scale * fitted_net.readout.weight_var / (net.readout.weight_var or 1)
    if not _MIN_NOISE_FRACTION < fitted_noise / (fitted_noise + signal) < _MAX_NOISE_FRACTION:
        # The gradient by the logarithm of a negligible term vanishes, so that term cannot recover.
        # In the second start, both the signal and the noise are significant.
        if not problem.is_scale_fixed:
            net = net.with_readout_scale(target_power / kernel_scale)
        starts.append((net, target_power / 10 if problem.noise is None else problem.noise))
    results = [_maximize_evidence(*starts[0], problem, deadline)]
    for start in starts[1:]:
        # A search that timed out has used more than half of the time.
        if deadline.elapsed_fraction > (1 if results[0].converged else 0.5):
            return results[0]._replace(converged=False)
        results.append(_maximize_evidence(*start, problem, deadline))
    return max(results, key=lambda tuned: tuned.log_evidence)


class _Evaluation(NamedTuple):
    """One point of a search, with the gradient of the log evidence by `log_changes`."""

    log_changes: _Vector
    gradient: _Vector
    result: Tuned


class _EvidenceLoss:
    """The negative gain in log evidence per target, by the log changes of the free hyperparameters.

    The hyperparameters are the network's leaves and then the noise variance. Every evaluation after
    the first raises `DeadlineExceededError` if it would end after the deadline.

    Attributes:
        is_free: Whether each hyperparameter is fitted.
        evaluations: Every successful evaluation so far. Gains are relative to the first.
    """

    def __init__(
        self, net: Sequential, noise: float, problem: TuningProblem, deadline: Deadline
    ) -> None:
        self._deadline, self._evaluation_seconds = deadline, 0.0
        leaves, self._treedef = jax.tree.flatten(net)
        is_free_leaf = [
            value > 0 and name not in problem.fixed and name.endswith(_FREE_SUFFIXES)
            for name, value in zip(list_hyperparameter_names(net), leaves, strict=True)
        ]
        self.is_free = np.array([*is_free_leaf, problem.noise is None])
        self._initial_values = np.array([*leaves, noise], float)
        self._x, self._y, self.target_count = problem.x, problem.y, problem.y.size
        self._noise_factors = problem.noise_factors
        self.evaluations: list[_Evaluation] = []
        info = analyze_network(net)
        can_interpolate = info.is_costly and info.reads_only_products and problem.x.ndim == 2
        self._surrogate = KernelSurrogate(np.asarray(problem.x)) if can_interpolate else None

    @property
    def best(self) -> _Evaluation:
        """The evaluation with the highest evidence."""
        return max(self.evaluations, key=lambda evaluation: evaluation.result.log_evidence)

    def __call__(self, log_changes: _Vector) -> tuple[float, _Vector]:
        if self.evaluations:
            self._deadline.require_seconds(self._evaluation_seconds, "Tuning", "lower max_points")
        stopwatch = Deadline().exclude_compilation()
        try:
            evaluation = self._evaluate_point(log_changes)
        except WidthwiseError:
            if not self.evaluations:
                raise
            # A point that overflows counts as worse than the start, so the line search backtracks.
            return 1.0, np.zeros_like(log_changes)
        self._evaluation_seconds = stopwatch.elapsed_seconds
        self.evaluations.append(evaluation)
        gain = evaluation.result.log_evidence - self.evaluations[0].result.log_evidence
        return -gain / self.target_count, -evaluation.gradient / self.target_count

    def _evaluate_point(self, log_changes: _Vector) -> _Evaluation:
        values = self._initial_values.copy()
        values[self.is_free] *= np.exp(np.clip(log_changes, -_MAX_LOG_CHANGE, _MAX_LOG_CHANGE))
        net, noise = jax.tree.unflatten(self._treedef, values[:-1].tolist()), values[-1]
        jitter = _RELATIVE_JITTER if self.is_free[-1] else 0.0
        try:
            evidence = compute_evidence_gradient(
                net, self._x, self._y, noise, jitter, self._surrogate, self._noise_factors
            )
        except np.linalg.LinAlgError:
            raise WidthwiseError(
                f"With noise={noise:g} the kernel is singular. Pass a larger noise, or omit it."
            ) from None
        gradient = np.append(evidence.leaf_gradients, evidence.noise_gradient)
        log_gradient = (gradient * values)[self.is_free]
        if not np.isfinite(log_gradient).all():
            raise WidthwiseError("The kernel has no finite gradient at these hyperparameters.")
        is_in_range = np.abs(log_changes) < _MAX_LOG_CHANGE
        result = Tuned(net, evidence.noise, evidence.value, len(self._x), converged=True)
        return _Evaluation(log_changes.copy(), log_gradient * is_in_range, result)


def _maximize_evidence(
    net: Sequential, noise: float, problem: TuningProblem, deadline: Deadline
) -> Tuned:
    """Return the best point of a local search from `net` and `noise`, on rows in random order."""
    loss = _EvidenceLoss(net, noise, problem, deadline)
    loss(np.zeros(loss.is_free.sum()))
    if not loss.is_free.any():
        return loss.best.result
    try:
        return _search_locally(loss, net, noise, problem, deadline)
    except DeadlineExceededError:
        return loss.best.result._replace(converged=False)


def _search_locally(
    loss: _EvidenceLoss, net: Sequential, noise: float, problem: TuningProblem, deadline: Deadline
) -> Tuned:
    """Return the best point of L-BFGS on `loss`, whose origin is `net` and `noise`."""
    x, y, start = problem.x, problem.y, np.zeros(loss.is_free.sum())
    preconditioner, min_gain = np.eye(len(start)), 1e-3
    if len(x) >= _MIN_ROWS_FOR_SUBSET:
        subset = problem.select_rows(np.arange(len(x) // 4))
        subset_loss = _EvidenceLoss(net, noise, subset, deadline)
        start, preconditioner = optimize_on_subset(subset_loss, deadline)
        # With a preconditioner, a small gain in one step implies that little gain remains.
        min_gain = 1e-2
    max_gradient = max(1, _MAX_STATIONARY_GRADIENT * math.sqrt(y.size))
    for _ in range(_MAX_ATTEMPTS):
        _, is_within_limits = _run_lbfgs(loss, start, preconditioner, min_gain / y.size, deadline)
        # L-BFGS also stops after a failed line search, or one short step at a large gradient.
        start, gradient, result = loss.best
        is_stationary = bool(np.abs(gradient).max() <= max_gradient)
        if is_stationary or not is_within_limits:
            break
    return result._replace(converged=is_within_limits and is_stationary)


def optimize_on_subset(loss: _EvidenceLoss, deadline: Deadline) -> tuple[_Vector, _Matrix]:
    """Return the minimum of a subset's `loss`, and a basis in which its Hessian is about I."""

    def compute_regularized_loss(log_changes: _Vector) -> tuple[float, _Vector]:
        # The prior keeps a hyperparameter that the subset does not identify from drifting to where
        # its gradient vanishes.
        value, gradient = loss(log_changes)
        prior_gradient = log_changes / _SUBSET_PRIOR_VARIANCE / loss.target_count
        return value + float(prior_gradient @ log_changes) / 2, gradient + prior_gradient

    start, tolerance = np.zeros(loss.is_free.sum()), 1e-2 / loss.target_count
    identity = np.eye(len(start))
    minimum, _ = _run_lbfgs(compute_regularized_loss, start, identity, tolerance, deadline)
    points = minimum + _FINITE_DIFFERENCE_STEP * identity
    gradients = np.array([compute_regularized_loss(point)[1] for point in points])
    hessian = (gradients - compute_regularized_loss(minimum)[1]) / _FINITE_DIFFERENCE_STEP
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    return minimum, axes / np.sqrt(np.abs(curvatures) + _MIN_CURVATURE)


def _run_lbfgs(
    loss: _Loss, start: _Vector, preconditioner: _Matrix, tolerance: float, deadline: Deadline
) -> tuple[_Vector, bool]:
    """Minimise `loss` at `start` + `preconditioner` @ z, over z.

    Returns:
        The final point, and whether the search ended within `_MAX_ITERATIONS` and `deadline`.
    """
    iteration_count = 0

    def compute_preconditioned_loss(z: _Vector) -> tuple[float, _Vector]:
        value, gradient = loss(start + preconditioner @ z)
        return value, preconditioner.T @ gradient

    def finish_iteration(z: _Vector) -> None:
        nonlocal iteration_count
        iteration_count += 1
        report(max(deadline.elapsed_fraction, 1 - 0.9**iteration_count))
        if deadline.has_expired:
            raise StopIteration

    # The subtask discards the progress of each kernel, which would otherwise open its own bar.
    with track_progress("Tuning") as report, track_subtask(lambda fraction: None, 0, 1):
        result = minimize(
            compute_preconditioned_loss,
            np.zeros_like(start),
            jac=True,
            method="L-BFGS-B",
            # Without bounds, the first step would have length 1 however small the gradient.
            bounds=[(-1e3, 1e3)] * len(start),
            callback=finish_iteration,
            options={"maxiter": _MAX_ITERATIONS, "ftol": tolerance, "gtol": 1e-7, "maxcor": 30},
        )
    is_within_limits = iteration_count < _MAX_ITERATIONS and not deadline.has_expired
    return start + preconditioner @ result.x, is_within_limits


class EvidenceGradient(NamedTuple):
    """The log evidence and its derivatives.

    Attributes:
        value: The log evidence.
        leaf_gradients: Its derivative by each pytree leaf of the network.
        noise_gradient: Its derivative by the noise variance.
        noise: The noise variance, with the jitter added.
    """

    value: float
    leaf_gradients: Float[np.ndarray, " leaves"]
    noise_gradient: float
    noise: float


def estimate_pair_cost(net: Sequential, input_shape: Shape) -> float:
    """Return the cost of the kernel of one pair of inputs, in units of one ReLU's."""
    return max(net.traits.cost, 1) * count_pair_entries(net, input_shape)


def compute_evidence_gradient(
    net: Sequential,
    x: Batch,
    y: _Targets,
    noise: float,
    relative_jitter: float,
    surrogate: KernelSurrogate | None = None,
    noise_factors: _NoiseFactors = None,
) -> EvidenceGradient:
    """Return the log evidence and its gradient (Rasmussen and Williams, 2006, Eq. 5.9).

    `relative_jitter` times the kernel's mean diagonal is added to `noise`. A `surrogate` for `x`
    is used where it is faster and accurate enough. It gives no gradient for a leaf that is 0.
    `noise_factors` multiply the noise of each point.

    Raises:
        LinAlgError: The kernel with its noise is not positive definite.
    """
    if surrogate and (series := surrogate.fit(net)):
        with limit_blas_threads(1), suppress(np.linalg.LinAlgError):
            matrix = surrogate.evaluate(series)
            max_error = TOLERANCE * np.linalg.norm(matrix)
            evidence, cotangent = _differentiate_by_kernel(
                matrix, y, noise, relative_jitter, noise_factors
            )
            if max_error * np.linalg.norm(cotangent) <= _MAX_INTERPOLATION_ERROR:
                return evidence._replace(
                    leaf_gradients=surrogate.compute_vjp(net, np.asarray(cotangent))
                )
    is_resident = devices.has_capacity(_BYTES_PER_PAIR * len(x) ** 2 * devices.count_shards())
    # NumPy and SciPy each have a BLAS, and the spinning threads of one would slow the other.
    with limit_blas_threads(1):
        kernel = Kernel(net, x).compute_matrix(x, x, is_resident=is_resident)
    with use_precision():
        evidence, cotangent = _differentiate_by_kernel(
            kernel, y, noise, relative_jitter, noise_factors
        )
        return evidence._replace(leaf_gradients=_compute_kernel_vjp(net, x, cotangent))


def _differentiate_by_kernel(
    kernel: Float[Resident, "n n"],
    y: _Targets,
    noise: float,
    relative_jitter: float,
    noise_factors: _NoiseFactors,
) -> tuple[EvidenceGradient, Float[Resident, "n n"]]:
    """Return the evidence without `leaf_gradients`, and its derivative by `kernel`.

    That is by each entry of the lower triangle, which also stands for its transpose. `kernel` may
    be overwritten.
    """
    row_count, output_count = y.shape
    factors = np.ones(row_count) if noise_factors is None else noise_factors
    noise = float(noise + relative_jitter * float(kernel.diagonal().mean()))
    # The transpose is in Fortran order, which LAPACK overwrites without a copy.
    factor, failed_row = linalg.factorize(linalg.add_to_diagonal(kernel.T, noise * factors))
    if failed_row is not None:
        raise np.linalg.LinAlgError(f"Row {failed_row} has no positive pivot.")
    weights = linalg.solve_factorized(factor, y.copy())
    complexity = 2 * output_count * np.log(np.asarray(factor.diagonal())).sum()
    value = -(np.sum(np.asarray(weights) * y) + complexity + y.size * math.log(2 * math.pi)) / 2
    cotangent = linalg.add_gram(linalg.invert_factorized(factor), weights, 1, -output_count)
    halved = np.asarray(cotangent.diagonal()) / 2
    noise_gradient = float(np.sum(halved * factors))
    change = relative_jitter * noise_gradient / row_count - halved
    evidence = EvidenceGradient(float(value), np.zeros(0), noise_gradient, noise)
    return evidence, linalg.add_to_diagonal(cotangent, change)


def _compute_kernel_vjp(net: Sequential, x: Batch, cotangent: Float[Resident, "n n"]) -> _Vector:
    """Return the gradient of Σ `cotangent` × kernel by `net`'s leaves, over the lower triangle."""
    max_cost, max_size = devices.select_size(*_TILE_LIMITS)
    size = math.isqrt(int(max_cost / estimate_pair_cost(net, x.shape[1:])))
    size = int(np.clip(size, 8 if x.ndim == 2 else 1, max_size))
    size = size - size % devices.count_shards() or size
    grid = TileGrid((len(x), len(x)), (size, size), is_symmetric=True)
    net, labels = jax.tree.map(np.float64, net), _label_equal_rows(net, x)
    inputs, gradients = devices.replicate(x), dict[tuple[int, int], np.ndarray]()

    def compute_tile(tile: Tile) -> np.ndarray:
        # Padding repeats real inputs, at which the gradient is known to be finite.
        sides = tile.rows, tile.columns
        rows, columns = (np.resize(np.r_[side], size) for side in sides)
        x1, weights = devices.shard_rows((inputs[rows], pad_to_shape(cotangent[sides], size, size)))
        tile_labels = labels[rows], labels[columns]
        return np.asarray(_compute_tile_vjp(net, x1, inputs[columns], tile_labels, weights))

    def store_gradient(tile: Tile, gradient: np.ndarray) -> None:
        gradients[tile.row_index, tile.column_index] = gradient

    run_tiles(grid, compute_tile, store_gradient, x.dtype)
    # A fixed order of summation makes the rounding independent of the threads' timing.
    return np.sum([gradients[index] for index in sorted(gradients)], axis=0)


def _label_equal_rows(net: Sequential, x: Batch) -> Int[np.ndarray, " n"]:
    """Return the index of the first row that equals each row, as `compute_kernel` takes it."""
    if net.traits.reads_same_example:
        # For a stochastic layer, equal rows are still distinct examples.
        return np.arange(len(x))
    first_indices: dict[bytes, int] = {}
    return np.array(
        [first_indices.setdefault(row.tobytes(), i) for i, row in enumerate(join_channels(x))]
    )


@task_jit()
def _compute_tile_vjp(
    net: Sequential, x1: Batch, x2: Batch, labels: tuple[Array, Array], cotangent: Array
) -> Float[Array, " leaves"]:
    """Return the gradient of Σ `cotangent` × kernel for one tile."""
    _, pullback = jax.vjp(lambda net: compute_kernel(net, x1, x2, False, labels), net)
    return jnp.stack(jax.tree.leaves(pullback(cotangent)))
