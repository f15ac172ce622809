"""Standard errors: estimating them, propagating them, and reading them from JSON."""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from widthwise import Measured, fitted_slope

#: An experiment's measurements, or one row of them, under the keys of its JSON file.
type Results = dict[str, Any]


def convert_to_json(value: object) -> Any:
    """Return `value` as it would be read back from a JSON file."""
    return json.loads(json.dumps(value, default=lambda array: np.asarray(array).tolist()))


def restore_estimates(value: object) -> Any:
    """Return a JSON value with every `[value, error]` pair as a `Measured`.

    The files do not tag these pairs. Any other list of two floats is converted too, which is
    harmless because `Measured` is a tuple.
    """
    match value:
        case dict():
            return {key: restore_estimates(entry) for key, entry in value.items()}
        case [float(first), float(second)]:
            return Measured(first, second)
        case list():
            return [restore_estimates(entry) for entry in value]
    return value


def get_column(rows: Iterable[Results], key: str) -> list[Any]:
    """Return the entry `key` of each row."""
    return [row[key] for row in rows]


def estimate_mean(samples: ArrayLike) -> Measured:
    """Return the mean of independent samples, with its standard error."""
    flat = np.ravel(samples)
    return Measured(float(flat.mean()), float(flat.std(ddof=1) / math.sqrt(len(flat))))


def jackknife(
    statistic: Callable[[np.ndarray], ArrayLike], samples: np.ndarray, group_count: int = 20
) -> Float[np.ndarray, "*shape 2"]:
    """Return a statistic and its delete-a-group jackknife error, stacked on the last axis.

    Args:
        statistic: A function of some of the samples.
        samples: Independent samples along the first axis.
        group_count: The maximum number of groups, each of which is left out once.
    """
    groups = np.array_split(np.arange(len(samples)), min(group_count, len(samples)))
    replicates = np.array([statistic(np.delete(samples, group, axis=0)) for group in groups])
    error = np.sqrt((len(groups) - 1) * replicates.var(axis=0))
    return np.stack([statistic(samples), error], axis=-1)


def compute_sum(terms: Iterable[Measured]) -> Measured:
    """Return the sum of independent estimates."""
    values, errors = np.reshape(list(terms), (-1, 2)).T
    return Measured(float(values.sum()), math.hypot(*errors))


def scale_estimate(estimate: Measured, factor: float) -> Measured:
    """Return an estimate times an exact factor."""
    return Measured(float(estimate.value * factor), float(estimate.error * abs(factor)))


def compute_difference(first: Measured, second: Measured) -> Measured:
    """Return `first` minus `second`, which must be independent."""
    return Measured(first.value - second.value, math.hypot(first.error, second.error))


def compute_ratio(numerator: Measured | None, denominator: Measured | None) -> Measured | None:
    """Return the ratio of independent estimates, with its error to first order.

    The result is None if either is None, or if the denominator is not `resolved`, in which case
    the ratio's error is unbounded.
    """
    if numerator is None or denominator is None or not denominator.resolved:
        return None
    value = numerator.value / denominator.value
    error = math.hypot(numerator.error, value * denominator.error) / denominator.value
    return Measured(value, error)


def fit_slope(rows: list[Results], x_key: str, y_key: str) -> Measured | None:
    """Return the log-log slope through the resolved estimates, or None if they are too few."""
    return fitted_slope(get_column(rows, x_key), get_column(rows, y_key))
