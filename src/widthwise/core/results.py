"""The base classes of predictions and corrections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError

#: One width for all hidden layers, or one for each.
Width = int | Sequence[int]
#: Values with the shape of `y`, and the test points on the first axis.
Outputs = Float[np.ndarray, "*shape"]


def compute_rms(values: ArrayLike) -> float:
    """Return the root mean square of `values`, computed in float64."""
    return float(np.sqrt(np.mean(np.square(np.asarray(values), dtype=np.float64))))


def validate_widths(width: Width, layer_count: int) -> tuple[int, ...]:
    """Return one width for each of `layer_count` hidden layers."""
    if not isinstance(width, list | tuple) and np.ndim(width) == 0:
        return (validation.validate_integer("width", np.asarray(width).item()),) * layer_count
    entries = list(width)  # type: ignore[arg-type]
    if len(entries) != layer_count:
        raise WidthwiseError(
            f"width has {len(entries)} entries, but the network has {layer_count} hidden layers. "
            "Pass one number, or one for each hidden layer."
        )
    return tuple(validation.validate_integer("width", entry) for entry in entries)


class Measured(NamedTuple):
    """An estimate with its standard error.

    Attributes:
        value: The estimate.
        error: Its standard error.

    Examples:
        >>> ww.Measured(0.123, 0.02)
        0.123 ± 0.02
    """

    value: float
    error: float

    @property
    def resolved(self) -> bool:
        """True if `value` > 2 × `error`."""
        return self.value > 2 * self.error

    @property
    def upper_bound(self) -> float:
        """max(`value`, 0) + 2 × `error`."""
        return max(self.value, 0) + 2 * self.error

    def less_noise(self, errors: ArrayLike) -> "Measured":
        """Remove the bias that one side's standard errors add to a mean squared distance.

        Args:
            errors: The standard error of each entry of one of the two arrays that were compared.

        Returns:
            The distance minus the mean of `errors` squared. Its error includes the largest effect
            that `errors` can have, which is when they are fully correlated.

        Examples:
            >>> ww.Measured(1.25, 0.0).less_noise([0.5, 0.5])
            1 ± 1
        """
        bias = compute_rms(errors) ** 2
        value = self.value - bias
        return Measured(value, math.sqrt(self.error**2 + 4 * max(value, 0) * bias + 2 * bias**2))

    def __repr__(self) -> str:
        return f"{self.value:.3g} ± {float(f'{self.error:.1g}'):g}"


@dataclass(frozen=True, repr=False, eq=False)
class Moments:
    """Estimates of a mean and a variance, with their standard errors, which are 0 where exact."""

    mean: np.ndarray
    variance: np.ndarray
    mean_error: np.ndarray
    variance_error: np.ndarray

    def _format_heading(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        lines = [f"{self._format_heading()}, shape {self.mean.shape}"]
        for name in ("mean", "variance"):
            values, error = getattr(self, name), compute_rms(getattr(self, f"{name}_error"))
            accuracy = f"typical standard error {error:.2g}" if error else "no sampling error"
            lines.append(f"  {name:9}{values.min():.4g} to {values.max():.4g}, {accuracy}")
        return "\n".join(lines)


@dataclass(frozen=True, repr=False, eq=False)
class Prediction(Moments):
    """The distribution of a network's output at the test points.

    The four moments have the shape of `y`, with the test points on the first axis.

    Attributes:
        mean: The mean of the output, of shape (n_test, *outputs).
        variance: The variance of the output, without the observation noise.
        mean_error: The standard error of `mean`. It is 0 where the method is exact.
        variance_error: The standard error of `variance`. It is 0 where the method is exact.
        method: The method that computed the prediction, such as "gp" or "first order".
        noise: The variance σ² of the observation noise, in the squared units of `y`. Where it
            differs between outputs, an array that broadcasts against `mean`. It is None if each
            training point has its own, which leaves that of a test point unknown.
        covariance: The covariance between the test points, of shape (n_test, n_test). At
            infinite width, outputs with equal noise share it. Otherwise several outputs give the
            shape (n_test, n_test, *outputs). It is None unless `covariance=True` was passed.

    Examples:
        >>> x = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])
        >>> y = np.array([1.0, 0.0, -1.0])
        >>> prediction = ww.posterior(ww.mlp(), x, y, noise=0.1).predict(x[:2])
        >>> prediction.method, prediction.mean.round(2)
        ('gp', array([ 0.9 , -0.07]))
    """

    mean: Outputs
    variance: Outputs
    mean_error: Outputs
    variance_error: Outputs
    method: str
    noise: float | Float[np.ndarray, "..."] | None
    covariance: Float[np.ndarray, "n_test n_test *outputs"] | None = None

    def interval(
        self, level: float = 0.95, *, noise: ArrayLike | None = None
    ) -> tuple[Outputs, Outputs]:
        """Return the central Gaussian prediction interval of a new observation, noise included.

        Args:
            level: The probability of the interval, strictly between 0 and 1. Default: 0.95.
            noise: The noise variance of the new observations: one value, or an array that
                broadcasts against `mean`. Default: the attribute `noise`.

        Returns:
            The lower and the upper bound, each with the shape of `mean`.

        Raises:
            WidthwiseError: `level` is not between 0 and 1, or `noise` is invalid or unknown.

        Examples:
            >>> x = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])
            >>> y = np.array([1.0, 0.0, -1.0])
            >>> prediction = ww.posterior(ww.mlp(), x, y, noise=0.1).predict(x[:2])
            >>> lower, upper = prediction.interval(0.9)
            >>> lower.round(2), upper.round(2)
            (array([ 0.2 , -0.73]), array([1.61, 0.6 ]))
        """
        if not 0 < validation.validate_real("level", level) < 1:
            raise WidthwiseError(f"level must lie between 0 and 1, such as 0.95; got {level!r}.")
        deviation = np.sqrt(np.maximum(self.variance, 0) + self._resolve_noise(noise))
        half_width = NormalDist().inv_cdf((1 + level) / 2) * deviation
        return self.mean - half_width, self.mean + half_width

    def _resolve_noise(self, noise: ArrayLike | None) -> float | np.ndarray:
        if noise is None:
            if self.noise is None:
                raise WidthwiseError(
                    "Each training point has its own noise, so that of a new observation is "
                    "unknown. Pass it as interval(noise=), or 0 for the output without noise."
                )
            return self.noise
        if np.ndim(noise) == 0:
            return validation.validate_non_negative("noise", noise)
        values, shape = validation.validate_array("noise", noise), self.mean.shape
        sizes = zip(values.shape[::-1], shape[::-1], strict=False)
        if values.min() < 0 or values.ndim > len(shape) or any(a not in (1, b) for a, b in sizes):
            raise WidthwiseError(
                f"noise must be non-negative and broadcast against the mean's shape {shape}; got "
                f"the shape {values.shape} and the minimum {values.min():g}."
            )
        return values

    def _format_heading(self) -> str:
        return f"{type(self).__name__} by {self.method}"


def compute_weighted_sum(terms: Sequence[Moments], weights: Sequence[float]) -> Moments:
    """Return the weighted sum of independent estimates, with their errors added in quadrature."""
    pairs = list(zip(weights, terms, strict=True))
    return Moments(
        np.sum([weight * term.mean for weight, term in pairs], axis=0),
        np.sum([weight * term.variance for weight, term in pairs], axis=0),
        np.hypot.reduce([weight * term.mean_error for weight, term in pairs], axis=0),
        np.hypot.reduce([weight * term.variance_error for weight, term in pairs], axis=0),
    )
