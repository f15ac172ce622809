"""Training a model that is linear in its parameters, from its kernel matrices.

With the training NTK Θ, the output at time t is f₀(x*) + S (y − f₀(x)), where f₀ has the NNGP
kernel K as its covariance. The smoother is S = Θ(x*, x) V diag(g) Vᵀ, for the eigenvectors V of
Θ + ridge × I. Each gain g is the fitted fraction of an eigenvector, divided by its eigenvalue.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.sparse.linalg import LinearOperator, eigsh

from widthwise.core.devices import Resident, get_namespace
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import split_range
from widthwise.core.resources import require_memory
from widthwise.numerics import linalg
from widthwise.training.curves import TimeAxis

type _Cross = Float[Resident, "n_test n"]
type _Square = Float[Resident, "n n"]

# A more negative eigenvalue, relative to the largest, is not a rounding error even in float32.
_MAX_NEGATIVE_EIGENVALUE = 1e-4
# The square of this bounds the variance's truncation error, relative to the NTK's diagonal.
_LEADING_SINGULAR_VALUE = 1e-6
_MAX_DENSE_EIGENVALUE_SIZE = 128
_TIME_BATCH_SIZE = 16


class GainFactors(NamedTuple):
    """The gains as `coefficients` @ `modes`, up to rounding.

    Gains are smooth in the time and the eigenvalue, so their rank is about 30 for any number of
    times. Products with K then cost once for each mode, not for each time.
    """

    coefficients: Float[np.ndarray, "times rank"]
    modes: Float[np.ndarray, "rank n"]
    #: The product of any two modes after this many is negligible.
    leading_count: int


class LinearDynamics:
    """The outputs of a linear model along a time axis. All methods must run in `use_precision`.

    Args:
        ntk: Θ, which is consumed.
        compute_nngp: Returns K. It is called after the factorisation has released its workspace.
        targets: y.
        axis: The times.
        ridge: The constant that is added to the diagonal of Θ.
        needs_loss: Whether to compute `train_loss`. Otherwise `axis` must be one infinite time,
            for which a Cholesky factorisation usually suffices.

    Attributes:
        max_learning_rate: 2 `targets.size` / the largest eigenvalue of Θ + `ridge` × I.
        train_loss: The expected mean squared error at each time, or None.
    """

    def __init__(
        self,
        ntk: Float[Resident, "n n"],
        compute_nngp: Callable[[], Resident],
        targets: Float[np.ndarray, "n outputs"],
        axis: TimeAxis,
        ridge: float,
        needs_loss: bool,
    ) -> None:
        # The transpose is in Fortran order, which LAPACK overwrites without a copy.
        ntk = linalg.add_to_diagonal(ntk.T, ridge)
        self.train_loss: np.ndarray | None = None
        # `_transform` maps Θ(x*, x) and K(x*, x) to the basis of the other three attributes, in
        # which S = transformed Θ(x*, x) × diag(gains). For one time, it includes the gains.
        self._targets, self._gains = targets, np.ones((1, len(targets)))
        if not needs_loss and (lower := _factorize_if_regular(ntk)) is not None:
            self._set_max_learning_rate(_compute_largest_eigenvalue(ntk), axis)
            self._transform = lambda a, b: (linalg.solve_factorized(lower, a.T).T, b)
            self._nngp = compute_nngp()
            return
        values, vectors = linalg.decompose_symmetric(ntk)
        eigenvalues = np.asarray(values)
        self._set_max_learning_rate(eigenvalues[-1], axis)
        gains, self._inverses = _compute_gains(eigenvalues, axis, targets.size)
        self._nngp, rotated_targets = compute_nngp(), np.asarray(vectors.T @ targets)
        product = self._nngp @ vectors if needs_loss else None
        if product is not None:
            variances = np.asarray(get_namespace(vectors).einsum("ij,ij->j", vectors, product))
            powers = np.mean(rotated_targets**2, axis=1) + np.maximum(variances, 0)
            self.train_loss = (1 - gains * (eigenvalues - ridge)) ** 2 @ powers / len(targets)
        if product is None or len(gains) == 1:
            self._transform = lambda a, b: ((a @ vectors * gains) @ vectors.T, b)
            return
        self._transform = lambda a, b: (a @ vectors, b @ vectors)
        self._nngp, self._targets, self._gains = vectors.T @ product, rotated_targets, gains

    def _set_max_learning_rate(self, eigenvalue: float, axis: TimeAxis) -> None:
        limit = 2 * self._targets.size / float(eigenvalue) if eigenvalue > 0 else math.inf
        self.max_learning_rate = limit
        if axis.learning_rate and axis.learning_rate >= limit:
            # The loss is multiplied by this factor in each step, and must stay far from overflow.
            growth = (2 * axis.learning_rate / limit - 1) ** 2
            if (steps := np.max(axis.steps)) == math.inf or steps * math.log10(growth) > 200:  # type: ignore[arg-type]
                raise WidthwiseError(
                    f"Training diverges: learning_rate is {axis.learning_rate:.6g}, and the "
                    f"largest stable learning rate is {limit:.6g}. Pass a lower one."
                )

    @cached_property
    def _factors(self) -> GainFactors:
        if len(self._gains) == 1:
            return GainFactors(np.ones((1, 1)), self._gains, 1)
        return _factorize_gains(self._gains, self._inverses)

    def predict_moments(
        self,
        ntk_cross: Float[Resident, "n_test n"],
        nngp_cross: Float[Resident, "n_test n"],
        prior: Float[np.ndarray, " n_test"] | Float[np.ndarray, "n_test n_test"],
    ) -> tuple[Float[np.ndarray, "times n_test outputs"], Float[np.ndarray, "times n_test ..."]]:
        """Return the mean, and the variance or the covariance as `prior` is a vector or a matrix.

        The arguments are Θ(x*, x), which is consumed, K(x*, x) and K(x*, x*).
        """
        smoother, cross = self._transform(ntk_cross, nngp_cross)
        weights = self._gains.T[:, :, None] * self._targets[:, None]
        mean = np.asarray(smoother @ weights.reshape(len(weights), -1))
        mean = mean.reshape(len(mean), *weights.shape[1:]).swapaxes(0, 1)
        predict = self._predict_variance if prior.ndim == 1 else self._predict_covariance
        return mean, predict(smoother, cross, prior)

    def _predict_variance(self, smoother: _Cross, cross: _Cross, prior: np.ndarray) -> np.ndarray:
        """Return the diagonal of `prior` − 2 S K(x, x*) + S K Sᵀ, of shape (times, n_test)."""
        coefficients, modes, leading_count = self._factors
        variance = prior - 2 * self._gains @ np.asarray(smoother * cross).T
        # For leading modes h and the rest e, (h + e) K (h + e) = h K (h + 2e) + a negligible e K e.
        doubled = coefficients * np.where(np.arange(len(modes)) < leading_count, 1, 2)
        for index in range(leading_count):
            forms = np.asarray(((smoother * modes[index]) @ self._nngp * smoother) @ modes.T)
            variance += coefficients[:, [index]] * (doubled @ forms.T)
        return np.maximum(variance, 0)

    def _predict_covariance(self, smoother: _Cross, cross: _Cross, prior: np.ndarray) -> np.ndarray:
        """Return the whole of that matrix, symmetrised, of shape (times, n_test, n_test)."""
        (coefficients, modes, _), xp = self._factors, get_namespace(smoother)
        time_count, batch_size = len(coefficients), min(len(coefficients), _TIME_BATCH_SIZE)
        require_memory(
            (2 * len(modes) + batch_size) * smoother.nbytes + (time_count + 2) * prior.nbytes,
            f"The covariance of {len(prior):,} test points at {time_count:,} times",
            "Use fewer test points or times, or pass covariance=False.",
        )
        products = xp.stack([((smoother * mode) @ self._nngp).ravel() for mode in modes])
        covariance = np.empty((time_count, *prior.shape))
        for times in split_range(time_count, batch_size):
            batch = (coefficients[times] / 2 @ products).reshape(-1, *smoother.shape)
            for result, gains, product in zip(
                covariance[times], self._gains[times], batch, strict=True
            ):
                half = np.asarray(((product - cross) * gains) @ smoother.T)
                np.add(half, half.T, out=result)
                result += prior
                np.fill_diagonal(result, np.maximum(result.diagonal(), 0))
        return covariance


def _factorize_if_regular(matrix: _Square) -> _Square | None:
    """Return the Cholesky factor of `matrix`, or None unless it has full numerical rank."""
    xp = get_namespace(matrix)
    tolerance = len(matrix) * np.finfo(matrix.dtype).eps * float(xp.linalg.norm(matrix, 1))
    lower, failed_row = linalg.factorize(xp.copy(matrix))
    is_regular = failed_row is None and linalg.estimate_inverse_norm(lower) * tolerance < 1
    return lower if is_regular else None


def _compute_largest_eigenvalue(matrix: _Square) -> float:
    """Return the largest eigenvalue of a positive definite matrix, by Lanczos if it is large."""
    if len(matrix) <= _MAX_DENSE_EIGENVALUE_SIZE:
        return float(np.linalg.eigvalsh(np.asarray(matrix))[-1])

    def multiply(vector: np.ndarray) -> np.ndarray:
        return np.asarray(linalg.multiply(matrix.T, vector.reshape(-1, 1)))

    operator = LinearOperator(matrix.shape, multiply, dtype=np.float64)
    start = np.random.default_rng(0).standard_normal(len(matrix))
    return float(eigsh(operator, 1, which="LA", v0=start, tol=1e-8)[0][0])


def _compute_gains(
    eigenvalues: Float[np.ndarray, " n"], axis: TimeAxis, target_count: int
) -> tuple[Float[np.ndarray, "times n"], Float[np.ndarray, " n"]]:
    """Return the gains, and the inverses of the ascending `eigenvalues`: 0 in the null space."""
    smallest, largest = eigenvalues[[0, -1]]
    if smallest < -_MAX_NEGATIVE_EIGENVALUE * largest:
        raise WidthwiseError(
            f"The NTK is not positive semi-definite: its eigenvalues range from {smallest:.3g} to "
            f"{largest:.3g}. Pass a kernel function that is a covariance."
        )
    # The null space, as from repeated inputs, is orthogonal to the test points' kernel.
    is_regular = eigenvalues > max(len(eigenvalues) * np.finfo(float).eps * largest, -smallest)
    inverses = is_regular / np.where(is_regular, eigenvalues, 1)
    rates = eigenvalues[is_regular] / target_count
    if axis.learning_rate is None:
        fractions = -np.expm1(-np.outer(axis.time, rates))  # type: ignore[arg-type]
    else:
        rates, steps = rates * axis.learning_rate, np.reshape(axis.steps, (-1, 1))  # type: ignore[arg-type]
        # 1 − rate would round a small rate, and has no logarithm for a large one.
        small, large = np.split(rates, [np.searchsorted(rates, 0.5)])
        fractions = np.hstack([-np.expm1(steps * np.log1p(-small)), 1 - (1 - large) ** steps])
    gains = np.zeros((len(fractions), len(eigenvalues)))
    gains[:, is_regular] = fractions * inverses[is_regular]
    return gains, inverses


def _factorize_gains(
    gains: Float[np.ndarray, "times n"], inverses: Float[np.ndarray, " n"]
) -> GainFactors:
    """Return the truncated singular value decomposition of the fitted fractions, as gains."""
    fractions = gains / np.where(inverses > 0, inverses, 1)
    # An unstable learning rate gives fractions far above 1, which must not hide the other times.
    scales = np.maximum(np.abs(fractions).max(axis=1, keepdims=True), 1)
    left, values, right = np.linalg.svd(fractions / scales, full_matrices=False)
    rank = np.count_nonzero(values >= 4 * np.finfo(float).eps * values[0]) if values[0] else 1
    leading_count = int(np.count_nonzero(values[:rank] > _LEADING_SINGULAR_VALUE))
    coefficients = scales * left[:, :rank] * values[:rank]
    return GainFactors(coefficients, right[:rank] * inverses, leading_count)
