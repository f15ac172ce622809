"""Unbiased distances between means, in the targets' units or in posterior standard deviations."""

import math
from typing import TYPE_CHECKING

import numpy as np

from widthwise.core.monte_carlo import estimate_mean_square
from widthwise.core.results import Measured, Outputs, Prediction, compute_rms

if TYPE_CHECKING:
    from widthwise.mcmc.results import Run

# The number of chain segments that the jackknife uses, if the run has enough batches.
_MIN_SEGMENT_COUNT = 8
# A smaller fraction of the largest variance is rounding error.
_MIN_RELATIVE_VARIANCE = 1e-12


def compute_inverse_deviations(limit: Prediction) -> Outputs:
    """Return the factors that convert outputs to the posterior standard deviations of `limit`.

    An output without variance, such as that of a zero input, is the same at every width. Its factor
    is 0.
    """
    variance = limit.variance.astype(np.float64)
    has_variance = variance > _MIN_RELATIVE_VARIANCE * variance.max()
    return has_variance / np.sqrt(np.where(has_variance, variance, 1))


def estimate_squared_distance(
    run: "Run", prediction: Prediction, factors: Outputs | float = 1.0
) -> Measured:
    """Return `ww.distance`, with each output first multiplied by its entry of `factors`."""
    chain_count, batch_count = run.batches.shape[:2]
    segments_per_chain = min(math.ceil(_MIN_SEGMENT_COUNT / chain_count), batch_count)
    segments = np.array_split(run.batches, segments_per_chain, axis=1)
    differences = np.concatenate([segment.mean(axis=1) for segment in segments]) - prediction.mean
    value, error = estimate_mean_square([factors * differences])
    # All segments share the bias of the sampler's step size, so their scatter does not show it.
    relative_bias = run.diagnostics.step_bias or 0.0
    bias = relative_bias * compute_rms(factors * np.sqrt(np.maximum(run.variance, 0)))
    error = math.hypot(error, 2 * math.sqrt(max(value, 0)) * bias + bias**2)
    return Measured(value, error).less_noise(factors * prediction.mean_error)


def compute_square_root(square: Measured) -> Measured:
    """Return the root of a mean square. It is `resolved` only if `square` is.

    The `upper_bound` of an unresolved root is at least the root of that of `square`.
    """
    value = math.sqrt(max(square.value, 0)) if math.isfinite(square.value) else math.nan
    if square.resolved:
        return Measured(value, square.error / (2 * value))
    return Measured(value, max(value, math.sqrt(square.upper_bound) - value) / 2)


def format_distance(distance: Measured) -> str:
    """Return a distance with its error, or its upper bound if it is not resolved."""
    if not distance.error:
        return f"{distance.value:.3g}"
    return repr(distance) if distance.resolved else f"≤ {distance.upper_bound:.3g}"
