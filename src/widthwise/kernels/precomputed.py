"""A kernel that is given as a matrix, whose points are identified by their indices."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import split_range
from widthwise.kernels.matrix import BaseKernel, BlockFunction

# Of the largest diagonal entry. It allows for a matrix that was computed in float32.
_SYMMETRY_TOLERANCE = 1e-4
_STRIP_HEIGHT = 256


class PrecomputedKernel:
    """A kernel matrix that `ww.posterior` takes in place of a network, at infinite width.

    Its inputs are indices: `train_indices` for the rows of `train`, followed by `test_indices` for
    those of `cross`. Any of them can be a training or a test point, if the blocks that it needs
    were given. Blocks in float64 are not copied, so they must not be modified afterwards.

    Args:
        train: The symmetric kernel of n points, of shape (n, n).
        cross: The kernel between m further points and those, of shape (m, n). Default: none.
        test: The kernel of the m points, of shape (m, m), or only its diagonal, of shape (m,),
            which is enough for variances. Default: none, which is enough for `Posterior.mean`.

    Raises:
        WidthwiseError: A block is not finite or has the wrong shape, or `train` or `test` is not
            symmetric with a non-negative diagonal.

    Examples:
        >>> kernel = ww.PrecomputedKernel([[2.0, 1.0], [1.0, 2.0]], [[1.0, 0.0]], [2.0])
        >>> post = ww.posterior(kernel, kernel.train_indices, [1.0, -1.0], noise=1.0)
        >>> post.predict(kernel.test_indices).mean.round(3)
        array([0.5])
    """

    def __init__(
        self, train: ArrayLike, cross: ArrayLike | None = None, test: ArrayLike | None = None
    ) -> None:
        self._train = validation.validate_array("The kernel matrix train", train)
        _require_covariance("train", self._train)
        n = len(self._train)
        self._cross = np.zeros((0, n)) if cross is None else _validate_block("cross", cross)
        self._test = None if test is None else _validate_block("test", test)
        m = len(self._cross)
        if self._cross.shape != (m, n):
            raise WidthwiseError(
                f"cross has shape {self._cross.shape}, but it needs the shape (m, {n}): a row for "
                "each test point, and a column for each row of train."
            )
        if self._test is not None:
            if self._test.shape not in ((m,), (m, m)):
                raise WidthwiseError(
                    f"test has shape {self._test.shape}, but cross has {m} rows. Pass the shape "
                    f"({m}, {m}), or ({m},) for the diagonal."
                )
            if self._test.ndim == 2:
                _require_covariance("test", self._test)
            elif self._test.min() < 0:
                raise WidthwiseError(f"test holds variances, but one is {self._test.min():g}.")

    def __repr__(self) -> str:
        return f"PrecomputedKernel of {len(self._train):,} + {len(self._cross):,} points"

    def __call__(self, x1: ArrayLike, x2: ArrayLike) -> Float[np.ndarray, "n1 n2"]:
        """Return the kernel between the points with the indices `x1` and `x2`."""
        rows, columns, n = self._validate_indices(x1), self._validate_indices(x2), len(self._train)
        if max(rows.max(), columns.max()) < n:
            return self._train[np.ix_(rows, columns)]
        result = np.empty((len(rows), len(columns)))
        is_test_row, is_test_column = rows >= n, columns >= n
        train_rows, train_columns = rows[~is_test_row], columns[~is_test_column]
        test_rows, test_columns = rows[is_test_row] - n, columns[is_test_column] - n
        ix = np.ix_
        result[ix(~is_test_row, ~is_test_column)] = self._train[ix(train_rows, train_columns)]
        result[ix(is_test_row, ~is_test_column)] = self._cross[ix(test_rows, train_columns)]
        result[ix(~is_test_row, is_test_column)] = self._cross[ix(test_columns, train_rows)].T
        if len(test_rows) and len(test_columns):
            if self._test is None or self._test.ndim == 1:
                raise WidthwiseError(
                    "This needs the kernel between test points. Pass it as the argument test of "
                    f"PrecomputedKernel, with the shape {(len(self._cross),) * 2}."
                )
            result[ix(is_test_row, is_test_column)] = self._test[ix(test_rows, test_columns)]
        return result

    @property
    def train_indices(self) -> Int[np.ndarray, " n"]:
        """The indices of the rows of `train`: 0 to n − 1."""
        return np.arange(len(self._train))

    @property
    def test_indices(self) -> Int[np.ndarray, " m"]:
        """The indices of the rows of `cross`: n to n + m − 1."""
        return len(self._train) + np.arange(len(self._cross))

    def _export_blocks(self) -> dict[str, np.ndarray]:
        """Return the arguments of the constructor that were given."""
        blocks = {"train": self._train, "cross": self._cross, "test": self._test}
        return {name: block for name, block in blocks.items() if block is not None and block.size}

    def _select_diagonal(self, x: ArrayLike) -> Float[np.ndarray, " n"]:
        indices, diagonal = self._validate_indices(x), self._train.diagonal()
        if self._test is not None:
            test = self._test if self._test.ndim == 1 else self._test.diagonal()
            diagonal = np.concatenate([diagonal, test])
        if indices.max() >= len(diagonal):
            raise WidthwiseError(
                "A variance needs the kernel of each test point with itself. Pass it as the "
                "argument test of PrecomputedKernel, or use Posterior.mean."
            )
        return diagonal[indices]

    def _validate_indices(self, x: ArrayLike) -> Int[np.ndarray, " n"]:
        values = validation.validate_array("x", x)
        point_count = len(self._train) + len(self._cross)
        is_index = (values % 1 == 0) & (values >= 0) & (values < point_count)
        if values.size != len(values) or not is_index.all():
            given = f"{values[~is_index][0]:g}" if values.size == len(values) else values.shape
            raise WidthwiseError(
                "The inputs of a precomputed kernel are one index for each point, from 0 to "
                f"{point_count - 1}, such as its train_indices and test_indices; got {given}."
            )
        return values.ravel().astype(int)


class IndexedKernel(BaseKernel):
    """A `PrecomputedKernel` in the precision `dtype`."""

    def __init__(self, blocks: PrecomputedKernel, dtype: np.dtype) -> None:
        self._blocks, self.dtype = blocks, dtype

    def compute_diagonal(self, x: Any) -> Float[np.ndarray, " n"]:
        return self._blocks._select_diagonal(x).astype(self.dtype)

    def _create_block_function(self, x1: Any, x2: Any) -> BlockFunction:
        return lambda left, right, _: self._blocks(left, right).astype(self.dtype, copy=False)


def _validate_block(name: str, block: ArrayLike) -> np.ndarray:
    return validation.validate_array(f"The kernel matrix {name}", block)


def _require_covariance(name: str, matrix: np.ndarray) -> None:
    if matrix.shape != (len(matrix),) * 2:
        raise WidthwiseError(
            f"The kernel matrix {name} has shape {matrix.shape}, but it must be square."
        )
    tolerance = _SYMMETRY_TOLERANCE * np.abs(matrix.diagonal()).max()
    strips = split_range(len(matrix), _STRIP_HEIGHT)
    asymmetry = max(np.abs(matrix[rows] - matrix[:, rows].T).max() for rows in strips)
    if asymmetry > tolerance or matrix.diagonal().min() < -tolerance:
        raise WidthwiseError(
            f"The kernel matrix {name} is not a covariance: it must be symmetric, with no "
            "negative entry on its diagonal."
        )
