"""Validation of user input.

Each `validate_` function returns the converted value, and each `require_` function returns None.
Both raise `WidthwiseError`, whose message refers to the argument by `name`.
"""

import math
import reprlib
import sys
from collections.abc import Collection
from itertools import zip_longest
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core.errors import WidthwiseError

Rows = Float[np.ndarray, " n *features"]

# Enough for a hash as a seed, while products of counts still convert to float.
_MAX_INTEGER_BITS = 256


def require_concrete(name: str, value: object) -> None:
    """Raise if `value` is a tracer, as under `jax.grad`, `jax.jit` or `jax.vmap`."""
    # The command line checks its options before it imports JAX.
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.core.Tracer):
        raise WidthwiseError(
            f"{name} is traced by jax.grad, jax.jit or jax.vmap, but widthwise's functions compute "
            "with NumPy arrays and cannot be transformed. Use the network's pure methods: "
            "net.kernel(x, x2), net.init and net.apply."
        )


def validate_array(name: str, value: ArrayLike, dtype: DTypeLike = np.float64) -> Rows:
    """Return `value` as a finite array of `dtype` with at least one row."""
    array = convert_array(name, value, dtype)
    require_finite_rows(name, array)
    return array


def convert_array(name: str, value: ArrayLike, dtype: DTypeLike = np.float64) -> Rows:
    """Return `value` as an array of `dtype` with at least one row. It may hold NaN."""
    require_concrete(name, value)
    if np.ma.is_masked(value):
        value = np.ma.asarray(value).astype(float).filled(np.nan)
    try:
        given = np.asarray(value)
        if given.dtype.kind in "cmM":
            raise TypeError(f"its type is {given.dtype}")
        with np.errstate(over="ignore"):
            # A view, since JAX caches its conversion of an array object, with that precision.
            array = given.astype(dtype, copy=False).view()
    except (TypeError, ValueError, RuntimeError) as error:
        is_ragged = "inhomogeneous" in str(error)
        remedy = " For sequences of unequal length, use ww.Inputs.from_sequences." * is_ragged
        raise WidthwiseError(f"{name} must be an array of real numbers: {error}{remedy}") from None
    if array.ndim == 0:
        raise WidthwiseError(f"{name} must be an array with one row per point; got {value!r}.")
    if array.size == 0:
        raise WidthwiseError(f"{name} is empty: its shape is {array.shape}. Pass at least one row.")
    return array


def require_finite_rows(name: str, array: Rows) -> None:
    """Raise if `array` holds NaN or infinity, and name the first such row."""
    is_finite = np.isfinite(array)
    if not is_finite.all():
        row = int(np.argmin(is_finite.reshape(len(array), -1).all(axis=1)))
        raise WidthwiseError(
            f"{name} has NaN or infinity (as {array.dtype}) in row {row}, counting from 0. "
            "Remove the row or fill in its value."
        )


def validate_targets(y: ArrayLike, point_count: int, dtype: DTypeLike = np.float64) -> Rows:
    """Return `y` as a finite array with `point_count` rows."""
    targets = validate_array("y", y, dtype)
    if len(targets) != point_count:
        raise WidthwiseError(
            f"x has {point_count} rows but y has {len(targets)}: row "
            f"{min(point_count, len(targets))} is unmatched. Pass one target for each input."
        )
    return targets


def require_same_features(name: str, x: Any, reference: Any, reference_name: str = "x") -> None:
    """Raise unless the arrays `x` and `reference` have rows of the same shape."""
    if x.shape[1:] != reference.shape[1:]:
        raise WidthwiseError(
            f"Each row of {name} has shape {x.shape[1:]}, but each row of {reference_name} has "
            f"shape {reference.shape[1:]}. Pass the same features, with the points on the first "
            "axis."
        )


def get_column_names(x: object) -> list[str] | None:
    """Return the names of a data frame's or Arrow table's columns, or None for an array."""
    names = getattr(x, "column_names" if hasattr(type(x), "column_names") else "columns", None)
    return None if names is None else [str(name) for name in names]


def require_same_columns(name: str, x: object, expected: list[str] | None) -> None:
    """Raise unless `x` has the `expected` column names in order. Arrays always pass."""
    actual = get_column_names(x)
    if actual is None or expected is None or actual == expected:
        return
    pairs = enumerate(zip_longest(actual, expected), 1)
    index, (column, reference) = next(pair for pair in pairs if pair[1][0] != pair[1][1])
    raise WidthwiseError(
        f"Column {index} of {name} is {'missing' if column is None else repr(column)}, but in x it "
        f"is {'absent' if reference is None else repr(reference)}. {name} has the columns "
        f"{reprlib.repr(actual)} and x has {reprlib.repr(expected)}. Select the same columns in "
        f"the same order, as in {name}[x.columns]."
    )


def validate_real(name: str, value: Any) -> float:
    """Return the finite scalar `value` as a float."""
    require_concrete(name, value)
    try:
        number = float(value) if np.ndim(value) == 0 and not isinstance(value, str) else math.nan
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise WidthwiseError(f"{name} must be one finite number; got {value!r}.")
    return number


def validate_non_negative(name: str, value: object) -> float:
    """Return `value` as a finite float that is at least 0."""
    if (number := validate_real(name, value)) < 0:
        raise WidthwiseError(f"{name} must not be negative; got {value!r}.")
    return number


def validate_positive(name: str, value: object) -> float:
    """Return `value` as a finite float above 0."""
    if (number := validate_real(name, value)) <= 0:
        raise WidthwiseError(f"{name} must be positive; got {value!r}.")
    return number


def validate_integer(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as an int from `minimum` to `maximum` inclusive. Booleans are rejected."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise WidthwiseError(f"{name} must be an integer, at least {minimum}; got {value!r}.")
    if int(value).bit_length() > _MAX_INTEGER_BITS:
        raise WidthwiseError(f"{name} must be below 2**{_MAX_INTEGER_BITS}; got a larger number.")
    if int(value) > maximum:
        raise WidthwiseError(f"{name} must be at most {maximum:,}; got {value!r}.")
    return int(value)


def validate_choice(name: str, value: object, options: Collection[str]) -> str:
    """Return `value`, which must be one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise WidthwiseError(f"{name} must be one of {', '.join(options)}; got {value!r}.")
    return value
