"""The neural tangent kernel of a finite model at given parameters."""

import logging
import math

import numpy as np
from jaxtyping import Float, PyTree
from numpy.typing import DTypeLike

from widthwise.core import validation
from widthwise.core.precision import use_precision, validate_dtype
from widthwise.core.resources import require_memory
from widthwise.training import models
from widthwise.training.jacobian_factors import TiledTangentKernel, mirror_lower_triangle
from widthwise.training.linearization import TangentOperator
from widthwise.training.models import Apply, BoundModel, RowArrays
from widthwise.training.row_independence import CoupledRowsError, analyze_model, verify_model

logger = logging.getLogger(__name__)


def compute_empirical_ntk(
    apply: Apply,
    params: PyTree,
    x: PyTree,
    x2: PyTree | None = None,
    *,
    full: bool = False,
    tile_size: int | None = None,
    dtype: DTypeLike = np.float64,
) -> Float[np.ndarray, "n n2 *outputs"]:
    """Compute the neural tangent kernel J(x) J(x2)ᵀ of any JAX model, for its Jacobian J.

    It works in tiles, and forms no Jacobian of a dense, convolutional or embedding layer whose
    inputs and cotangents give the result for less. A model whose rows depend on their batch, as
    with batch normalisation or dropout, gets all of `x` as one batch, which is much slower.

    Args:
        apply: The model, `apply(params, x)`, which returns an array of shape (n, *outputs).
        params: A pytree. The Jacobian is by its floating-point arrays, and by Python floats outside
            Equinox modules. Its other leaves are passed on unchanged.
        x: An array with n rows, or a pytree of such arrays, such as `ww.Inputs`. Integers and
            booleans keep their type.
        x2: Inputs like `x`, with n2 rows. Default: `x`.
        full: Whether to return the kernel between all pairs of outputs. Default: False, for the
            mean over outputs of each output's own kernel.
        tile_size: The most rows on a side of a tile. It affects only the rounding. Default: as
            many as fit in 0.8 GB.
        dtype: The precision to which `params` and `x` are converted, float64 or float32. Default:
            float64.

    Returns:
        The kernel, of shape (n, n2), or with `full` (n, n2, *outputs, *outputs). Without `x2` it is
        exactly symmetric.

    Raises:
        WidthwiseError: An argument is invalid, `apply` fails, the kernel is not finite or does not
            fit in memory, or `x2` is given and the model's rows depend on their batch.

    Examples:
        >>> x = np.array([[1.0, 0.0], [1.0, 2.0]])
        >>> ww.compute_empirical_ntk(lambda w, x: x @ w, np.ones((2, 3)), x)
        array([[1., 1.],
               [1., 5.]])
    """
    dtype = validate_dtype(dtype)
    if tile_size is not None:
        tile_size = validation.validate_integer("tile_size", tile_size)
    left, right = models.validate_row_pair(apply, x, x2, "x2", dtype)
    with use_precision(dtype):
        model = models.bind_model(apply, params, left, dtype)
        try:
            return compute_tiled_ntk(model, left, right, is_full=full, tile_size=tile_size)
        except CoupledRowsError:
            # With `x2`, the caller may be assembling a matrix from blocks, which would not match.
            if x2 is not None:
                raise
        return _compute_coupled_ntk(model, left, full)


def compute_tiled_ntk(
    model: BoundModel,
    left: RowArrays,
    right: RowArrays,
    *,
    is_full: bool = False,
    tile_size: int | None = None,
) -> Float[np.ndarray, "n n2 *outputs"]:
    """Return `compute_empirical_ntk`'s result, or raise `CoupledRowsError`."""
    analysis = analyze_model(model.function, len(left))
    shape = _get_result_shape(model, left, right, analysis.output_shape if is_full else ())
    verify_model(model, analysis, left, right)
    kernel = TiledTangentKernel(
        model,
        analysis,
        max(len(left), len(right)),
        analysis.output_count,
        is_full=is_full,
        is_symmetric=left is right,
        tile_size=tile_size,
    )
    result = kernel.compute_matrix(model, left, right)
    if not is_full:
        result /= analysis.output_count
    return models.require_finite_kernel(result.reshape(shape))


def _compute_coupled_ntk(model: BoundModel, rows: RowArrays, is_full: bool) -> np.ndarray:
    logger.info("The model's rows depend on their batch. Computing its NTK column by column.")
    output_shape = models.infer_output_shape(model.function, len(rows))
    shape = _get_result_shape(model, rows, rows, output_shape if is_full else ())
    ntk = TangentOperator(model, rows, rows, math.prod(output_shape), len(rows))
    result = ntk.compute_matrix(is_full)
    mirror_lower_triangle(result)
    return models.require_finite_kernel(result.reshape(shape))


def _get_result_shape(
    model: BoundModel, left: RowArrays, right: RowArrays, output_shape: tuple[int, ...]
) -> tuple[int, ...]:
    """Return the kernel's shape, or raise if it does not fit in memory."""
    shape = (len(left), len(right), *output_shape, *output_shape)
    require_memory(
        math.prod(shape) * model.function.dtype.itemsize,
        f"An empirical NTK of shape {shape}",
        "Use fewer points, ww.store_empirical_ntk or ww.compute_ntk_vector_product.",
    )
    return shape
