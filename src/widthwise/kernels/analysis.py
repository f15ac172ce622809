"""Inspecting a kernel: its spectrum, and a residual stream's covariance across time."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.linalg import eigvalsh

from widthwise.core import validation
from widthwise.core.compilation import bounded_jit
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import pad_to_shape
from widthwise.core.resources import require_memory
from widthwise.kernels.matrix import refine_until_converged, select_probes
from widthwise.kernels.tiling import TileGrid, assemble_matrix, require_finite
from widthwise.layers.inputs import Inputs
from widthwise.layers.network import Sequential, validate_input_pair, validate_network
from widthwise.layers.shared_weights import compute_time_covariance, split_at_flow

_TILE_SIDE = 8
_compute_time_tile = bounded_jit(3)(compute_time_covariance)


class Spectrum(NamedTuple):
    """The eigenvalues of a symmetric matrix.

    Attributes:
        eigenvalues: In descending order, of shape (n,).

    Examples:
        >>> ww.spectrum(np.diag([1.0, 4.0]))
        2 eigenvalues from 4 down to 1, condition number 4
    """

    eigenvalues: Float[np.ndarray, " n"]

    @property
    def smallest(self) -> float:
        """The smallest eigenvalue. Below n × 1e-16 of the largest, it is only rounding error."""
        return float(self.eigenvalues[-1])

    @property
    def condition_number(self) -> float:
        """The largest eigenvalue over the smallest, or infinity if that is rounding error."""
        largest = float(self.eigenvalues[0])
        rounding = len(self.eigenvalues) * np.finfo(self.eigenvalues.dtype).eps * largest
        return largest / self.smallest if self.smallest > rounding else float("inf")

    def __repr__(self) -> str:
        return (
            f"{len(self.eigenvalues):,} eigenvalues from {self.eigenvalues[0]:.4g} down to "
            f"{self.smallest:.4g}, condition number {self.condition_number:.3g}"
        )


def spectrum(matrix: ArrayLike) -> Spectrum:
    """Compute the eigenvalues of a symmetric matrix.

    Args:
        matrix: Shape (n, n), such as `ww.kernel(net, x)` or an empirical kernel.

    Returns:
        The eigenvalues in descending order, with the smallest and the condition number.

    Raises:
        WidthwiseError: The matrix is not symmetric or not finite.

    Examples:
        >>> ww.spectrum(np.diag([1.0, 4.0])).eigenvalues
        array([4., 1.])
    """
    values = validation.validate_array("matrix", matrix)
    is_square = values.shape == (len(values),) * 2
    if not is_square or np.abs(values - values.T).max() > 1e-5 * np.abs(values).max():
        raise WidthwiseError(
            f"matrix, of shape {values.shape}, is not symmetric. Pass ww.kernel(net, x)."
        )
    return Spectrum(eigvalsh(values, check_finite=False)[::-1])


def time_covariance(
    net: Sequential, x: ArrayLike, x2: ArrayLike | None = None, *, times: ArrayLike
) -> Float[np.ndarray, "times times n n2"]:
    """Compute C(s, t) = Cov(h(x, s), h(x2, t)) for the stream h of a shared-weight block.

    Args:
        net: A network with exactly one shared-weight `ResNet` or `NeuralODE` block.
        x: Inputs of shape (n, features).
        x2: Inputs of shape (n2, features). Default: `x`.
        times: Times from 0 to the block's `time`. A ResNet is linear between its steps.

    Returns:
        An array of shape (times, times, n, n2).

    Raises:
        WidthwiseError: The network has no single such block, or a time is out of range.

    Examples:
        >>> net = ww.resnet(depth=1, activation="identity")
        >>> ww.time_covariance(net, np.ones((1, 2)), times=[0, 1])[:, :, 0, 0]
        array([[1., 1.],
               [1., 2.]])
    """
    net = validate_network(net)
    first, second = validate_input_pair(net, x, x2, "x2")
    if isinstance(first, Inputs):
        raise WidthwiseError(
            "time_covariance takes arrays of equal shape, without a mask or an adjacency. Call it "
            "for each length separately."
        )
    values, end = validation.validate_array("times", np.ravel(times)), split_at_flow(net)[1].time
    if values.min() < 0 or values.max() > end * (1 + 1e-12):
        raise WidthwiseError(f"times must lie between 0 and {end:g}; got {values.tolist()}.")
    fractions = tuple((values / (end or 1)).tolist())
    shape = (len(fractions), len(fractions), len(first), len(second))
    require_memory(8 * np.prod(shape, dtype=float), f"An array of shape {shape}", "Ask for fewer.")

    def compute_tile(net: Sequential, x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
        padded = pad_to_shape(x1, _TILE_SIDE), pad_to_shape(x2, _TILE_SIDE)
        tile = np.asarray(_compute_time_tile(net, *padded, fractions))
        return require_finite(tile[..., : len(x1), : len(x2)])

    def compute_gram(net: Sequential, x: np.ndarray) -> np.ndarray:
        return compute_tile(net, x, x).swapaxes(1, 2).reshape(len(fractions) * len(x), -1)

    if net.traits.solves:
        probes = np.concatenate([select_probes(first), select_probes(second)])
        net = refine_until_converged(net, compute_gram, probes)
    covariance = assemble_matrix(
        TileGrid(shape[2:], (_TILE_SIDE, _TILE_SIDE)),
        lambda tile: compute_tile(net, first[tile.rows], second[tile.columns]),
        first.dtype,
        shape[:2],
    )
    return np.asarray(covariance)
