"""Predictions in the user's units: calibrated probabilities, table columns and test scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize
from scipy.special import log_softmax

from widthwise.core.errors import WidthwiseError
from widthwise.core.results import compute_rms
from widthwise.estimators.preprocessing import Weights, compute_mean_and_std
from widthwise.inference.posterior import Posterior

#: The name and the cells of each column of a table.
Columns = list[tuple[str, list[Any]]]
type _ByClass = Float[np.ndarray, "n classes"]

_MAX_CALIBRATION_ROWS = 1000
# Below this argument, softplus equals the exponential to 13 digits.
_SOFTPLUS_TAIL = -30.0
# The half-width of a 95% interval, in standard deviations.
_Z_95 = NormalDist().inv_cdf(0.975)


class Calibration(NamedTuple):
    """The map p ∝ softplus(`sharpness` × f) ^ `power`, where f estimates the one-hot target.

    Where classes overlap, f is nearly a probability already, and a high sharpness preserves it.
    Where they are separable, a low sharpness and a high power give a softmax.
    """

    sharpness: float
    power: float

    @staticmethod
    def fit(post: Posterior, seed: int, weights: Weights = None) -> "Calibration":
        """Return the calibration that minimises the leave-one-out log loss on random rows."""
        rows = np.random.default_rng(seed).permutation(len(post.y))[:_MAX_CALIBRATION_ROWS]
        outputs, class_count = post.leave_one_out(rows).mean, post.y.shape[1]
        # Label smoothing by one pseudo-count keeps the optimum finite for separable classes.
        labels = ((post.y[rows] > 0) * len(rows) + 1 / class_count) / (len(rows) + 1)
        if weights is not None:
            labels *= weights[rows, None] / weights[rows].mean()

        def compute_loss(log_parameters: np.ndarray) -> float:
            calibration = Calibration(*np.exp(log_parameters))
            log_probabilities = calibration.compute_log_probabilities(outputs)
            return -float(np.sum(labels * log_probabilities)) / len(rows)

        bounds = [(-3, 4), (-5, 5)]
        result = minimize(compute_loss, [2.0, 0.0], jac="3-point", bounds=bounds, tol=1e-10)
        return Calibration(*np.exp(result.x).tolist())

    def compute_log_probabilities(self, outputs: _ByClass) -> _ByClass:
        """Return the log probabilities, from predictions of centred one-hot targets."""
        scores = self.sharpness * (outputs + 1 / outputs.shape[1])
        log_softplus = np.log(np.logaddexp(0, np.maximum(scores, _SOFTPLUS_TAIL)))
        logits = self.power * np.where(scores < _SOFTPLUS_TAIL, scores, log_softplus)
        return log_softmax(logits, axis=1)


class MonteCarloError(NamedTuple):
    """The root mean square of the means' standard errors, over the test points and the targets."""

    #: In the units of the user's targets, or of one-hot targets.
    absolute: float
    #: In posterior standard deviations.
    relative: float


@dataclass(frozen=True, eq=False)
class RegressionForecast:
    """A regression's predictions in the units of the user's targets.

    Attributes:
        mean: The predictive mean.
        std: The standard deviation of a new observation, with the noise and `mean_error`.
        error: The typical Monte Carlo error at a finite width, and otherwise None.
        mean_error: The standard error of `mean` at a finite width, and otherwise None.
        log_density: The log predictive density of each test target, if those were given.
    """

    mean: Float[np.ndarray, " n_test *outputs"]
    std: Float[np.ndarray, " n_test *outputs"]
    error: MonteCarloError | None = None
    mean_error: Float[np.ndarray, " n_test *outputs"] | None = None
    log_density: Float[np.ndarray, " n_test *outputs"] | None = None

    def build_columns(self, names: Sequence[str] = ()) -> Columns:
        """Return each target's mean, std, 95% interval and any error, with its name if several."""
        mean, margin = self.mean, _Z_95 * self.std
        parts = {"mean": mean, "std": self.std, "lower": mean - margin, "upper": mean + margin}
        if self.mean_error is not None:
            parts["mean_error"] = self.mean_error
        if mean.ndim == 1:
            return [(key, values.tolist()) for key, values in parts.items()]
        return [
            (f"{name}_{key}", values[:, index].tolist())
            for index, name in enumerate(names or range(mean.shape[1]))
            for key, values in parts.items()
        ]

    def select_labeled_rows(self, y: np.ndarray | None) -> tuple[np.ndarray, ...] | None:
        """Return the targets, means and deviations of the rows with finite targets, or None."""
        if y is None:
            return None
        require_same_shape(y, self.mean.shape)
        rows = _find_finite_rows(y)
        return (y[rows], self.mean[rows], self.std[rows]) if rows.any() else None

    def compute_scores(self, y: np.ndarray | None) -> dict[str, float | None]:
        """Return R², the RMSE, the 95% interval's coverage and any mean log density.

        A constant target has no R².
        """
        if y is None or (labeled := self.select_labeled_rows(y)) is None:
            return {}
        density = {}
        if self.log_density is not None:
            density["log_density"] = float(self.log_density[_find_finite_rows(y)].mean())
        y, mean, std = labeled
        r2 = None
        if compute_mean_and_std(y, 0)[1].all():
            r2 = 1 - float(np.mean(np.mean((y - mean) ** 2, axis=0) / y.var(axis=0)))
        coverage = float(np.mean(np.abs(y - mean) <= _Z_95 * std))
        return {"r2": r2, "rmse": compute_rms(y - mean), "coverage": coverage} | density


@dataclass(frozen=True, eq=False)
class ClassificationForecast:
    """A classifier's predictions.

    Attributes:
        classes: The label of each class.
        values: The calibrated probability of each class.
        error: The typical Monte Carlo error of the outputs at a finite width, and otherwise None.
    """

    classes: np.ndarray
    values: Float[np.ndarray, "n_test classes"]
    error: MonteCarloError | None = None

    def build_columns(self, names: Sequence[str] = ()) -> Columns:
        """Return the most probable label and each class's probability. `names` is not used."""
        labels = self.classes[self.values.argmax(axis=1)]
        probabilities = zip(map(str, self.classes), self.values.T.tolist(), strict=True)
        return [("label", labels.tolist()), *probabilities]

    def select_labeled_rows(self, y: np.ndarray | None) -> tuple[np.ndarray, ...] | None:
        """Return the one-hot labels and the probabilities of the rows with labels, or None."""
        if y is None or not (rows := y != "").any():
            return None
        return y[rows, None] == self.classes, self.values[rows]

    def compute_scores(self, y: np.ndarray | None) -> dict[str, float | None]:
        """Return the accuracy, the log loss and the count of labels absent from training."""
        if (labeled := self.select_labeled_rows(y)) is None:
            return {}
        one_hot, probabilities = labeled
        is_correct = one_hot[np.arange(len(one_hot)), probabilities.argmax(axis=1)]
        scores: dict[str, float | None] = {"accuracy": float(is_correct.mean())}
        if one_hot.any():
            scores["log_loss"] = -float(np.log(np.maximum(probabilities[one_hot], 1e-300)).mean())
        if unseen_count := int((~one_hot.any(axis=1)).sum()):
            scores["labels_not_in_training"] = unseen_count
        return scores


type Forecast = RegressionForecast | ClassificationForecast


def require_same_shape(y: np.ndarray, shape: tuple[int, ...]) -> None:
    """Raise unless the test targets `y` have the predictions' `shape`."""
    if y.shape != shape:
        raise WidthwiseError(f"The test targets have shape {y.shape}, but the predictions {shape}.")


def _find_finite_rows(y: np.ndarray) -> np.ndarray:
    return np.isfinite(y).reshape(len(y), -1).all(axis=1)
