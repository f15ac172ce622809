"""Inputs with their targets: the split into training and test points, and the type of task."""

import re
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int, Shaped

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.layers.inputs import Inputs

Targets = Shaped[np.ndarray, "n ..."]
Indices = Int[np.ndarray, " _"]

DEFAULT_HOLDOUT = 0.2
TASKS = ("regression", "classification")
MAX_CLASSES = 1000
# Up to this many distinct integers, their frequencies do not show that they are a quantity.
_MAX_AMBIGUOUS_VALUES = 20
_CLASS_NAME = re.compile(r"(.* )?(class|label|category|digit|letter|species|type)( id)?")
_QUANTITY_NAME = re.compile(
    r"(n|num|number of) .*|(.* )?(count|price|cost|amount|duration|age"
    r"|(second|minute|hour|day|week|month|year)s)s?"
)


@dataclass(frozen=True, eq=False)
class Samples:
    """Points in the user's units.

    Attributes:
        x: The inputs.
        y: The targets, or None. Among test points, an unknown target is NaN, or "" for labels.
        rows: Each point's origin: a table's row number, an array's index or an image's path.
        is_aligned: Whether point i is row i of the source, so that predictions need no `rows`.
    """

    x: Shaped[np.ndarray, "n ..."] | Inputs
    y: Targets | None
    rows: Shaped[np.ndarray, " n"]
    is_aligned: bool = True

    def __len__(self) -> int:
        return len(self.x)

    @property
    def task(self) -> str:
        """The task: "classification" if the targets are labels, and otherwise "regression"."""
        return "classification" if np.asarray(self.y).dtype.kind == "U" else "regression"

    def take(self, index: Shaped[np.ndarray, " _"] | slice) -> "Samples":
        """Return the points that a slice, a mask or an array of indices selects."""
        rows, y = self.rows[index], None if self.y is None else self.y[index]
        is_prefix = np.array_equal(rows, self.rows[: len(rows)])
        return Samples(self.x[index], y, rows, self.is_aligned and is_prefix)

    def select_labeled(self) -> "Samples":
        """Return the points whose targets are all known."""
        if self.y is None:
            return self.take(slice(0))
        return self.take(~find_missing(self.y).reshape(len(self), -1).any(axis=1))


def find_missing(values: np.ndarray) -> np.ndarray:
    """Return an elementwise mask of the missing values: NaN for numbers, and "" for text."""
    return np.isnan(values) if values.dtype.kind == "f" else values == ""


@dataclass(frozen=True)
class SplitOptions:
    """The command-line options of the same names, which select training and test points."""

    train_size: int | None = None
    test_size: int | None = None
    holdout: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        validation.validate_integer("--seed", self.seed, 0)
        for name, size in (("--train-size", self.train_size), ("--test-size", self.test_size)):
            if size is not None:
                validation.validate_integer(name, size)
        if self.holdout is not None and not 0 <= self.holdout < 1:
            raise WidthwiseError(f"--holdout is a fraction from 0 to below 1; got {self.holdout}.")

    def split_indices(self, y: Targets) -> tuple[Indices, Indices]:
        """Return the sorted indices to train on and to hold out."""
        fraction = DEFAULT_HOLDOUT if self.holdout is None else self.holdout
        holdout_count = max(round(fraction * len(y)), 1) if fraction else 0
        order = np.random.default_rng(self.seed).permutation(len(y))
        holdout, train = order[:holdout_count], order[holdout_count:]
        if len(train) < (required_count := self.train_size or 2):
            raise WidthwiseError(
                f"Training needs {required_count:,} rows, but the data have {len(train):,}"
                + (f" after holding out {holdout_count:,}" if holdout_count else "")
                + (". Lower --train-size." if self.train_size else ". Add rows.")
            )
        if not holdout_count:
            return self._select_subset(y, len(y), self.train_size), holdout
        return np.sort(train[: self.train_size]), np.sort(holdout[: self.test_size])

    def limit_test_points(self, test: Samples) -> Samples:
        """Return at most `test_size` of the points."""
        return test.take(self._select_subset(test.y, len(test), self.test_size))

    def _select_subset(self, y: Targets | None, row_count: int, size: int | None) -> Indices:
        """Return the first indices, as published results use, or random ones if `y` is sorted."""
        if size is None or y is None or not _is_autocorrelated(y):
            return np.arange(row_count)[:size]
        return np.sort(np.random.default_rng(self.seed).permutation(row_count)[:size])


def _is_autocorrelated(y: Targets) -> bool:
    """Return whether the lag-1 rank autocorrelation exceeds 4 standard errors, or 0.5."""
    ranks = np.unique(y.reshape(len(y), -1)[:, 0], return_inverse=True)[1]
    centered = ranks - ranks.mean()
    threshold = min(4 / len(y) ** 0.5, 0.5)
    return bool(centered[1:] @ centered[:-1] > threshold * (centered @ centered))


def infer_task(y: Targets, description: str, name: str = "", has_images: bool = False) -> str:
    """Return "regression" or "classification".

    Args:
        y: The targets.
        description: Where they are, for the error message.
        name: Their column's name, as lower-case words.
        has_images: Whether the inputs are images, whose integer targets are labels.

    Raises:
        WidthwiseError: If the targets are integers that can be classes or quantities.
    """
    if y.dtype.kind in "USb":
        return "classification"
    if y.ndim > 1 or not len(y) or (y != np.round(y)).any():
        return "regression"
    values, counts = np.unique(y.astype(float), return_counts=True)
    if has_images and np.ptp(values) < MAX_CLASSES and y.dtype.kind in "iu":
        return "classification"
    if not 2 <= len(values) <= min(len(y) // 2, MAX_CLASSES):
        return "regression"
    if len(values) == 2 or _CLASS_NAME.fullmatch(name):
        return "classification"
    if _QUANTITY_NAME.fullmatch(name) or not (values % 100).any():
        return "regression"
    # Class codes are consecutive. The frequencies of a quantity rise and fall smoothly.
    is_dense = np.ptp(values) < 1.25 * len(values)
    is_balanced = counts.max() <= 5 * counts.min()
    if is_dense and values[0] in (-1, 0, 1) and len(values) <= (10 if is_balanced else 3):
        return "classification"
    is_smooth = not is_balanced and np.mean(np.diff(counts) ** 2) < 0.5 * counts.var()
    is_quantity = is_smooth or not is_dense or values[0] not in (0, 1)
    if is_quantity and len(values) > _MAX_AMBIGUOUS_VALUES:
        return "regression"
    raise WidthwiseError(
        f"{description} has {len(values)} distinct integers from {values[0]:g} to "
        f"{values[-1]:g}, which can be quantities or classes. Pass --task regression or "
        "--task classification."
    )


def convert_to_labels(y: Targets) -> Shaped[np.ndarray, " n"]:
    """Return the targets as strings, with 1.0 equal to 1. A one-hot row gives its index."""
    if y.ndim == 2 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all() and all(y.sum(1) == 1):
        y = y.argmax(1)
    if y.ndim != 1:
        raise WidthwiseError(f"Classification takes one label for each row; y has shape {y.shape}.")
    is_integral = y.dtype.kind == "f" and (y == np.round(y)).all()
    return (y.astype(np.int64) if is_integral else y).astype(str)
