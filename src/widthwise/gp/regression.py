"""Gaussian-process regression, the choice of its solver, and joint draws.

The formulas are Algorithm 2.1 and Eq. 5.12 of Rasmussen and Williams, Gaussian Processes for
Machine Learning (2006).
"""

from collections.abc import Mapping
from itertools import combinations_with_replacement

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import DTypeLike

from widthwise.core import validation
from widthwise.core.devices import Resident
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import split_range
from widthwise.core.precision import use_precision
from widthwise.core.resources import require_memory
from widthwise.gp.cholesky import TiledCholeskySolver, plan_factorization
from widthwise.gp.noise import PointNoise, select_noise
from widthwise.gp.solver import MAX_BLOCK_SIZE, BlockFunction, Solver
from widthwise.numerics import linalg

#: The kernel between test and training points.
Cross = Float[Resident, "n_test n"]
Targets = Float[np.ndarray, "n outputs"]
TestVector = Float[np.ndarray, " n_test"]
TestMatrix = Float[np.ndarray, "n_test n_test"]


def require_solver_capacity(size: int, dtype: DTypeLike = np.float64) -> None:
    """Raise `WidthwiseError` if no solver has the memory or disk for a matrix of `size` rows."""
    plan_factorization(size, np.dtype(dtype))


def create_solver(kernel: BlockFunction, size: int, noise: PointNoise, dtype: np.dtype) -> Solver:
    """Return a factorisation of `kernel` + diag(`noise`), which has `size` rows.

    Raises:
        SingularMatrixError: The matrix is not positive definite in `dtype`.
    """
    return TiledCholeskySolver.from_kernel(kernel, size, noise, dtype)


def extend_solver(solver: Solver, kernel: BlockFunction, size: int, noise: PointNoise) -> Solver:
    """Return `create_solver`'s result from `solver`, which factorises the first rows of `kernel`.

    Each further row costs O(`size`²) operations.

    Raises:
        SingularMatrixError: The matrix is not positive definite.
    """
    while (start := len(solver.factor_diagonal)) < size:
        rows = slice(start, min(start + solver.max_rhs_count, size))
        arguments = select_noise(noise, rows), rows.stop - start
        solver = TiledCholeskySolver.from_extension(solver, kernel, *arguments)
    return solver


def restore_solver(arrays: Mapping[str, np.ndarray], size: int, prefix: str = "") -> Solver:
    """Return the solver of `size` rows whose exported arrays have names starting with `prefix`."""
    return TiledCholeskySolver.from_arrays(arrays, size, prefix)


class GaussianProcess:
    """A zero-mean Gaussian process conditioned on training targets.

    In the methods, `prior` is the kernel of the test points, or its diagonal.

    Args:
        solver: A factorisation of K + σ²I, for the kernel matrix K of the training points.
        targets: The targets y. Their dtype is the precision of the computation.
        noise: The noise variance σ², or one for each point.

    Attributes:
        weights: (K + σ²I)⁻¹ y, of shape (n, outputs).
        log_evidence: The log marginal likelihood, summed over the outputs.
    """

    def __init__(self, solver: Solver, targets: Targets, noise: PointNoise) -> None:
        self.solver, self.noise, self._targets = solver, noise, targets
        self._set_weights(solver.solve(targets))

    def refine_weights(self, kernel: BlockFunction) -> None:
        """Take one step of iterative refinement in float64, which evaluates `kernel` again.

        That removes the rounding error of a float32 factor from the weights, but not the kernel's.
        """
        weights = self.weights.astype(np.float64)
        residuals = self._targets - np.reshape(self.noise, (-1, 1)) * weights
        blocks = split_range(len(weights), MAX_BLOCK_SIZE)
        with use_precision():
            for rows, columns in combinations_with_replacement(blocks, 2):
                block = kernel(rows, columns).astype(np.float64)
                residuals[rows] -= np.asarray(linalg.multiply(block, weights[columns]))
                if rows != columns:
                    residuals[columns] -= np.asarray(linalg.multiply(block.T, weights[rows]))
        self._set_weights(weights + self.solver.solve(residuals))

    def _set_weights(self, weights: Targets) -> None:
        self.weights, targets = weights, self._targets
        with np.errstate(over="ignore", invalid="ignore"):
            data_fit = float(np.sum(weights * targets, dtype=np.float64))
        if not np.isfinite(data_fit):
            raise WidthwiseError(f"y is so large that it overflows {targets.dtype}. Scale it down.")
        complexity = targets.shape[1] * self.solver.log_determinant
        self.log_evidence = -(data_fit + complexity + targets.size * float(np.log(2 * np.pi))) / 2

    def predict_mean(self, cross: Cross) -> Float[np.ndarray, "n_test outputs"]:
        """Return the posterior mean at the test points."""
        with use_precision():
            return np.asarray(linalg.multiply(cross, self.weights))

    def predict_variance(self, cross: Cross, prior: TestVector) -> TestVector:
        """Return the posterior variance at the test points, without the noise."""
        return np.maximum(prior - self.solver.compute_quadratic_forms(cross.T), 0)

    def predict_covariance(self, cross: Cross, prior: TestMatrix) -> TestMatrix:
        """Return the posterior covariance between the test points, without the noise."""
        covariance = prior - self.solver.compute_bilinear_forms(cross.T)
        np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), 0))
        return covariance

    def compute_leave_one_out(
        self, indices: Int[np.ndarray, " m"]
    ) -> tuple[Float[np.ndarray, "m outputs"], Float[np.ndarray, " m"]]:
        """Return the leave-one-out residuals at `indices`, and their variances with the noise."""
        variances = 1 / self.solver.compute_inverse_diagonal(indices)
        return self.weights[indices] * variances[:, None], variances


def draw_functions(
    mean: Float[np.ndarray, " n_test *outputs"],
    covariance: Float[np.ndarray, "n_test n_test ..."],
    count: int,
    seed: int,
) -> Float[np.ndarray, "count n_test *outputs"]:
    """Return `count` joint draws of independent outputs.

    They share a `covariance` that has two axes. Otherwise its further axes are those of `mean`.
    """
    count, point_count = validation.validate_integer("count", count), len(mean)
    size = 8 * (3 * count * mean.size + 3 * covariance.size)
    require_memory(size, f"Drawing {count:,} functions at {point_count:,} points", "Lower count.")
    # A Cholesky factor would need jitter, since the covariance of close points is singular.
    stacked = np.moveaxis(covariance.reshape(point_count, point_count, -1), -1, 0)
    eigenvalues, eigenvectors = np.linalg.eigh(stacked)
    roots = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None]
    rng = np.random.default_rng(validation.validate_integer("seed", seed, 0))
    normal = rng.standard_normal((point_count, count * mean[0].size), covariance.dtype)
    draws = roots @ np.moveaxis(normal.reshape(point_count, -1, len(roots)), -1, 0)
    draws = np.moveaxis(draws, 0, -1).reshape(point_count, count, *mean.shape[1:])
    return mean + np.moveaxis(draws, 1, 0)
