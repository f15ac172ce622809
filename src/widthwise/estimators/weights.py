"""Sample weights, and their equivalence to repeated rows.

A row of weight w has the noise variance σ² / w, which gives the posterior of w copies of it. But
as independent observations, exact copies would imply that there is no noise, and the evidence
would drive σ² to 0. So copies are merged into one weighted row before anything is fitted.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.estimators.preprocessing import Weights
from widthwise.layers.batches import join_channels

# In fewer rows than this, a discrete feature can easily have no repeated value.
_MIN_DISTINCT_ROWS = 8


def apply_sample_weights(
    x: Any, y: np.ndarray, sample_weight: ArrayLike | None, is_noise_fitted: bool
) -> tuple[Any, np.ndarray, Weights]:
    """Return the rows of positive weight with copies merged, and their weights or None for 1.

    If the noise is fitted, only the ratios of the weights matter, and their mean is set to 1.
    """
    weights = np.ones(len(y))
    if sample_weight is not None:
        weights = _validate_weights(sample_weight, len(y))
        if not weights.all():
            x, y, weights = x[weights > 0], y[weights > 0], weights[weights > 0]
    if merged := _merge_copies(join_channels(x).reshape(len(y), -1), y, weights):
        rows, weights = merged
        x, y = x[rows], y[rows]
    if is_noise_fitted:
        weights = weights / weights.mean() if np.ptp(weights) else np.ones(len(y))
    return x, y, None if (weights == 1).all() else weights


def _validate_weights(sample_weight: ArrayLike, row_count: int) -> np.ndarray:
    if isinstance(sample_weight, int | float):
        sample_weight = np.full(row_count, sample_weight)
    weights = validation.validate_array("sample_weight", sample_weight)
    if weights.shape != (row_count,):
        raise WidthwiseError(
            f"sample_weight has shape {weights.shape}, but X has {row_count:,} rows. Pass one "
            "weight for each row."
        )
    if weights.min() < 0:
        raise WidthwiseError(f"sample_weight must not be negative; got an entry {weights.min():g}.")
    if not weights.any():
        raise WidthwiseError("Every sample_weight is zero. Pass at least one non-zero weight.")
    return weights


def _merge_copies(
    values: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the indices of the distinct rows and their total weights, or None to keep all rows.

    The order of the result does not depend on that of the rows. Equal rows count as copies only if
    some feature distinguishes all other rows, since discrete inputs also repeat by chance.
    """
    direction = np.random.default_rng(0).standard_normal(values.shape[1])
    keys = np.einsum("nd,d->n", values, direction, dtype=float)
    _, rows, labels = np.unique(keys, return_index=True, return_inverse=True)
    if len(rows) == len(y):
        return (rows, weights[rows]) if np.ptp(weights) else None
    originals = rows[labels]
    are_copies = np.array_equal(y[originals], y) and np.array_equal(values[originals], values)
    if not are_copies or len(rows) < _MIN_DISTINCT_ROWS:
        return None
    if not (np.diff(np.sort(values[rows].astype(float), axis=0), axis=0) > 0).all(axis=0).any():
        return None
    return rows, np.bincount(labels, weights)
