"""Observation noise: one variance, or one for each point, for each output or for each target."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError

#: One variance, or an array with the axes of y. An axis along which it is constant has length 1.
type Noise = float | Float[np.ndarray, "..."]
#: The noise variance of one output: one value, or one for each point.
type PointNoise = float | Float[np.ndarray, " _"]


class NoiseGroup(NamedTuple):
    """Outputs with equal noise at every point, which share one factorisation."""

    noise: PointNoise
    #: Their indices among the flattened outputs.
    columns: Int[np.ndarray, " _"]


def validate_noise(noise: ArrayLike, shape: tuple[int, ...]) -> Noise:
    """Return a user's `noise` for targets of this `shape`. Equal variances become one float."""
    validation.require_concrete("noise", noise)
    if not isinstance(noise, list | tuple) and np.ndim(noise) == 0:
        return validation.validate_non_negative("noise", noise)
    values, (row_count, *outputs) = validation.validate_array("noise", noise), shape
    if values.min() < 0:
        raise WidthwiseError(f"noise must not be negative; got an entry {values.min():g}.")
    per_point, per_output = (row_count, *[1] * len(outputs)), (1, *outputs)
    if values.shape == (row_count,) == tuple(outputs) and np.ptp(values):
        raise WidthwiseError(
            f"noise of shape {values.shape} is ambiguous for y of shape {shape}. Pass the shape "
            f"{per_point} for a variance for each point, or {per_output} for each output."
        )
    if values.shape == (row_count,):
        values = values.reshape(per_point)
    elif values.shape == tuple(outputs):
        values = values.reshape(per_output)
    elif values.shape not in (shape, per_point, per_output):
        alternatives = f", {tuple(outputs)} for each output or {shape} for each target"
        raise WidthwiseError(
            f"noise has shape {values.shape}, but y has shape {shape}. Pass one number, or the "
            f"shape ({row_count},) for each point{alternatives if outputs else ''}."
        )
    if (values == values[:1]).all():
        values = values[:1]
    columns = values.reshape(len(values), -1)
    if (columns == columns[:, :1]).all():
        values = columns[:, 0].reshape(-1, *per_point[1:])
    return values.item() if values.size == 1 else values.copy()


def validate_point_noise(noise: ArrayLike, shape: tuple[int, ...], subject: str) -> PointNoise:
    """Return `noise` as one variance, or as a positive one for each point, as `subject` needs."""
    values = validate_noise(noise, shape)
    require_shared_noise(values, subject)
    if isinstance(values, float):
        return values
    if not values.min():
        raise WidthwiseError(
            f"noise is 0 at row {values.argmin()}, but {subject} weights each row by 1 / noise. "
            "Pass a small positive variance there."
        )
    return values.ravel()


def require_shared_noise(noise: Noise, subject: str) -> None:
    """Raise if `noise` differs between outputs. `subject` is what needs one factorisation."""
    if math.prod(np.shape(noise)[1:]) > 1:
        raise WidthwiseError(
            f"noise differs between outputs, but {subject} treats all outputs jointly, with one "
            "matrix K + noise. Pass one variance, or one for each point, or fit each output by "
            "itself."
        )


def varies_by_point(noise: Noise) -> bool:
    """Return whether `noise` differs between points."""
    return not isinstance(noise, float) and len(noise) > 1


def group_outputs(noise: Noise, output_count: int) -> list[NoiseGroup]:
    """Return the groups of outputs with equal noise, in an order that depends only on `noise`."""
    if isinstance(noise, float):
        return [NoiseGroup(noise, np.arange(output_count))]
    distinct, labels = np.unique(noise.reshape(len(noise), -1), axis=1, return_inverse=True)
    labels = np.broadcast_to(labels.ravel(), output_count)
    return [
        NoiseGroup(values.item() if values.size == 1 else values, np.flatnonzero(labels == index))
        for index, values in enumerate(distinct.T)
    ]


def concatenate_noise(parts: list[tuple[Noise, tuple[int, ...]]]) -> Noise:
    """Return the noise of concatenated targets, from each part's noise and the shape of its y."""
    values = np.concatenate([np.broadcast_to(noise, shape) for noise, shape in parts])
    return validate_noise(values, values.shape)


def select_noise(noise: PointNoise, rows: slice | np.ndarray) -> PointNoise:
    """Return the noise of these rows."""
    return noise[rows] if isinstance(noise, np.ndarray) else noise


def reshape_point_noise(noise: PointNoise, y: np.ndarray) -> Noise:
    """Return `noise` with the axes of `y`, so that it cannot be taken for that of the outputs."""
    return noise.reshape(-1, *[1] * (y.ndim - 1)) if isinstance(noise, np.ndarray) else noise


def compute_row_scales(
    noise: Float[np.ndarray, " n"],
) -> tuple[float, Float[np.ndarray, "n 1"]]:
    """Return one variance, and the factor that gives each row's targets that variance.

    The variance is the geometric mean of `noise`, so the factors do not change the evidence.
    """
    variance = float(np.exp(np.log(noise).mean())) if np.ptp(noise) else float(noise[0])
    return variance, np.sqrt(variance / noise)[:, None]


def format_noise(noise: Noise) -> str:
    """Return the variance, or the range of the variances."""
    low, high = np.min(noise), np.max(noise)
    return f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"
