"""Scaling inputs and targets, by statistics of the training data alone."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Shaped

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.resources import require_memory
from widthwise.datasets.splitting import MAX_CLASSES
from widthwise.layers.inputs import Inputs, as_inputs, validate_mask
from widthwise.layers.network import Sequential
from widthwise.layers.static_analysis import analyze_network

METHODS = ("standard", "global", "unit", "norm", "zca", "none")
# Added to every eigenvalue of the covariance before whitening, as a fraction of their mean.
_ZCA_RIDGE = 0.1

type _Batch = Shaped[np.ndarray, " n *features"] | Inputs
#: Each row's weight, or None if all are 1.
type Weights = Float[np.ndarray, " n"] | None


def choose_method(net: Sequential, x: _Batch, method: str | None) -> str:
    """Return `method`, or by default "none" for tokens, "global" for images, else "standard"."""
    if not analyze_network(net).layout.vocabulary_size:
        default = "global" if x.ndim > 2 or as_inputs(x).mask is not None else "standard"
        return default if method is None else method
    if method not in (None, "none"):
        raise WidthwiseError(
            f"preprocess is {method!r}, but the network's inputs are token indices, which cannot "
            "be scaled. Omit it, or pass none."
        )
    return "none"


@dataclass(frozen=True, eq=False)
class InputScaler:
    """The map (x − `shift`) × `factor` on flattened inputs, or on the channels of `Inputs`.

    The scaler of `Inputs` is the same at every position, and fitted to the valid ones. It leaves
    the mask and the adjacency as they are.

    Attributes:
        method: One of `METHODS`. "norm" instead divides each input by its own root mean square.
        shift: A scalar, or one value for each feature.
        factor: A scalar, one value for each feature, or for "zca" a matrix.
        is_positionwise: Whether the features are the channels of one position.
    """

    method: str
    shift: Float[np.ndarray, "..."]
    factor: Float[np.ndarray, "..."]
    is_positionwise: bool = False

    @classmethod
    def fit(cls, method: str, x: _Batch, weights: Weights = None) -> Self:
        """Return the scaler of the training inputs `x`."""
        validation.validate_choice("preprocess", method, METHODS)
        values, mask = _validate_values(x)
        if method in ("norm", "none"):
            return cls(method, np.zeros(()), np.ones(()))
        flat = values.reshape(len(x), -1)
        if isinstance(x, Inputs):
            mask = np.ones(values.shape[: max(x.ndim - 1, 2)], bool) if mask is None else mask
            flat = values[mask].reshape(mask.sum(), -1)
            weights = None if weights is None else weights[np.nonzero(mask)[0]]
        mean, std = compute_mean_and_std(
            flat, 0 if method in ("standard", "zca") else None, weights
        )
        is_varying, factor = std > 0, _invert_scale(std)
        if method == "zca":
            factor = is_varying[:, None] * _compute_zca_matrix((flat - mean) * is_varying, weights)
        elif method == "unit":
            mean, factor = np.asarray(flat.min()), _invert_scale(np.ptp(flat) * is_varying)
        return cls(method, mean, factor, isinstance(x, Inputs))

    def __call__(self, x: _Batch) -> Any:
        values, mask = _validate_values(x)
        flat = values.reshape(len(x), -1)
        if self.is_positionwise and self.shift.ndim:
            has_channels = x.ndim > (2 if mask is None else mask.ndim)
            flat = values.reshape(-1, x.shape[-1] if has_channels else 1)
        if self.shift.ndim and flat.shape[1] != self.shift.size:
            raise WidthwiseError(
                f"x has rows of shape {x.shape[1:]}, but preprocess={self.method!r} was fitted "
                f"to {self.shift.size} {'channels' if self.is_positionwise else 'features'}."
            )
        flat = flat - self.shift
        if self.method == "zca":
            flat = flat @ self.factor
        elif self.method == "norm":
            fractions = 1 if mask is None else mask.reshape(len(x), -1).mean(axis=1, keepdims=True)
            flat *= _invert_scale(np.sqrt(np.mean(flat**2, axis=1, keepdims=True) / fractions))
        else:
            flat *= self.factor
        scaled = flat.reshape(x.shape)
        return replace(x, x=scaled) if isinstance(x, Inputs) else scaled


def _validate_values(x: _Batch) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the finite values of `x` with 0 as padding, and its mask."""
    inputs = as_inputs(x)
    if inputs.mask is None:
        return validation.validate_array("x", inputs.x), None
    values, mask = validation.convert_array("x", inputs.x), validate_mask("x.mask", inputs.mask)
    if mask.ndim < 2 or mask.shape not in (values.shape, values.shape[:-1]):
        raise WidthwiseError(
            f"x.mask has shape {mask.shape}, but x.x has shape {values.shape}. The mask needs one "
            "entry for each position of each row."
        )
    values = np.where(mask.reshape(*mask.shape, *[1] * (values.ndim - mask.ndim)), values, 0)
    return validation.validate_array("x", values), mask


@dataclass(frozen=True, eq=False)
class TargetScaler:
    """The map between the user's targets and the network's: y = `shift` + `scale` × output.

    Attributes:
        shift: A scalar, or one value for each target.
        scale: A scalar, or one value for each target.
        classes: The label of each one-hot column, or None for a regression.
        is_constant: True for each target whose training values differ only by rounding. Such a
            target is encoded as 0.
    """

    shift: Float[np.ndarray, "..."]
    scale: Float[np.ndarray, "..."]
    classes: np.ndarray | None = None
    is_constant: Bool[np.ndarray, "..."] | np.bool | bool = False

    @classmethod
    def fit_regression(
        cls, y: Shaped[np.ndarray, " n *outputs"], share_scale: bool, weights: Weights = None
    ) -> Self:
        """Return the scaler that standardises `y`, with one scale for all targets if asked."""
        mean, std = compute_mean_and_std(validation.validate_array("y", y), 0, weights)
        scale = np.sqrt(np.mean(std**2)) if share_scale else std
        return cls(mean, np.where(scale > 0, scale, 1.0), is_constant=std == 0)

    @classmethod
    def fit_classification(cls, labels: np.ndarray) -> Self:
        """Return the scaler that encodes `labels` as one-hot rows minus 1/classes."""
        classes = np.unique(labels)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise WidthwiseError(
                f"The training data have {len(classes):,} class{'es' * (len(classes) > 1)}, but "
                f"classification takes 2 to {MAX_CLASSES:,}. Check the target, and whether this "
                "is a regression."
            )
        # Numeric labels are sorted by value, even if they are strings.
        with suppress(ValueError):
            classes = classes[np.argsort(classes.astype(float), kind="stable")]
        return cls(np.asarray(1 / len(classes)), np.ones(()), classes)

    @property
    def task(self) -> str:
        """Either "regression" or "classification"."""
        return "regression" if self.classes is None else "classification"

    def encode(self, y: np.ndarray) -> Float[np.ndarray, " n *outputs"]:
        """Convert the user's targets or labels to the network's targets."""
        values = y if self.classes is None else y[:, None] == self.classes
        return np.where(self.is_constant, 0.0, (values.astype(float) - self.shift) / self.scale)

    def decode(self, outputs: Float[np.ndarray, " n *outputs"]) -> Float[np.ndarray, " n *outputs"]:
        """Convert the network's outputs to the user's units."""
        return self.shift + self.scale * outputs


def compute_mean_and_std(
    values: np.ndarray, axis: int | None, weights: Weights = None
) -> tuple[Float[np.ndarray, "*shape"], Float[np.ndarray, "*shape"]]:
    """Return the mean and the standard deviation along `axis`, or of all values for None.

    The deviation is exactly 0 where it is within the rounding error of the mean, which is the
    criterion for a constant feature in scikit-learn's `StandardScaler`.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        if weights is None:
            mean, std = values.mean(axis), values.std(axis)
        else:
            each = np.broadcast_to(weights, values.shape[::-1]).T
            mean = np.average(values, axis, each)
            std = np.sqrt(np.average((values - mean) ** 2, axis, each))
    if not np.isfinite(std).all():
        raise WidthwiseError(
            f"The data have values as large as {np.abs(values).max():.1e}, whose squares "
            "overflow. Scale them down."
        )
    rounding_error = values.size // mean.size * np.finfo(float).eps * np.abs(mean)
    return np.asarray(mean), np.where(std > rounding_error, std, 0)


def _invert_scale(scale: np.ndarray) -> Float[np.ndarray, "..."]:
    """Return 1 / `scale`, or 0 where it is 0: a constant feature has no known unit."""
    return np.divide(1, scale, out=np.zeros(np.shape(scale)), where=scale > 0)


def _compute_zca_matrix(
    centered: Float[np.ndarray, "n d"], weights: Weights
) -> Float[np.ndarray, "d d"]:
    """Return the symmetric whitening matrix, scaled to give a mean variance of 1."""
    row_count, feature_count = centered.shape
    require_memory(
        32 * feature_count**2, f"ZCA of {feature_count:,} features", "Use another preprocessing."
    )
    if weights is not None:
        centered = centered * np.sqrt(weights / weights.mean())[:, None]
    variances, axes = np.linalg.eigh(centered.T @ centered / row_count)
    variances = np.maximum(variances, 0)
    gains = _invert_scale(np.sqrt(variances + _ZCA_RIDGE * variances.mean()))
    return (axes * gains) @ axes.T * _invert_scale(np.sqrt(np.mean(variances * gains**2)))
