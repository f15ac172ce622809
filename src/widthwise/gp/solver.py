"""The interface between Gaussian-process regression and its linear algebra.

A new solver subclasses `Solver`, and `widthwise.gp.regression` chooses it. No other module names
an implementation. Arguments may be on the accelerators. Results are NumPy arrays, wherever the
factor is held.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from widthwise.core.devices import Resident
from widthwise.core.errors import WidthwiseError

#: Maps a slice of rows and a slice of columns to that block of a kernel matrix. Each result is a
#: new array, which the solver may overwrite.
BlockFunction = Callable[[slice, slice], Resident]
#: Right-hand sides, one in each column, and their solutions.
Columns = Float[Resident, "n m"]
Solutions = Float[np.ndarray, "n m"]
#: The maximum number of rows or columns that a solver requests in one block.
MAX_BLOCK_SIZE = 2048


class SingularMatrixError(WidthwiseError):
    """The row at index `row` is a linear combination of the preceding rows, up to rounding."""

    def __init__(self, row: int) -> None:
        super().__init__(f"Row {row} is a linear combination of the preceding rows.")
        self.row = row


class Solver(ABC):
    """A factorisation K + σ²I = L Lᵀ of a kernel matrix with noise, with L lower triangular."""

    @property
    @abstractmethod
    def max_rhs_count(self) -> int:
        """The number of right-hand sides per call for which memory is reserved."""

    @property
    @abstractmethod
    def factor_diagonal(self) -> Float[np.ndarray, " n"]:
        """The diagonal of L in float64: each row's standard deviation given the preceding rows."""

    @property
    def log_determinant(self) -> float:
        """The logarithm of det(K + σ²I)."""
        return 2 * float(np.log(self.factor_diagonal).sum())

    @abstractmethod
    def solve(self, rhs: Columns) -> Solutions:
        """Return (K + σ²I)⁻¹ `rhs`."""

    @abstractmethod
    def solve_triangular(self, rhs: Columns) -> Solutions:
        """Return L⁻¹ `rhs`."""

    @abstractmethod
    def compute_quadratic_forms(self, rhs: Columns) -> Float[np.ndarray, " m"]:
        """Return bᵀ (K + σ²I)⁻¹ b for each column b of `rhs`."""

    def compute_bilinear_forms(self, rhs: Columns) -> Float[np.ndarray, "m m"]:
        """Return `rhs`ᵀ (K + σ²I)⁻¹ `rhs`."""
        whitened = self.solve_triangular(np.asarray(rhs))
        return whitened.T @ whitened

    @abstractmethod
    def compute_inverse_diagonal(self, indices: Int[np.ndarray, " m"]) -> Float[np.ndarray, " m"]:
        """Return the diagonal entries of (K + σ²I)⁻¹ at `indices`."""

    @abstractmethod
    def export_arrays(self) -> dict[str, ArrayLike]:
        """Return L in the stored format, which `restore_solver` reads.

        The key `tile_{i}_{j}`, for j ≤ i, holds the tile at row i and column j of a square grid.
        One tile may cover the whole factor. A value may defer its data until `np.asarray`.
        """
