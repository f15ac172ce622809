"""Leave-one-out cross-validation at infinite width, from a posterior's own factorisation."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from widthwise.core.errors import WidthwiseError
from widthwise.core.results import Prediction
from widthwise.gp.noise import varies_by_point
from widthwise.inference.limit import LimitPosterior

# The number of diagonal entries from which a trace is estimated.
_MAX_TRACE_ROWS = 512


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class LeaveOneOut(Prediction):
    """The prediction at each training point from all the others, from `Posterior.leave_one_out`.

    Attributes:
        mean: The mean at infinite width, of shape (rows, *outputs).
        variance: The variance without the noise, of the same shape.
        mean_error: Zeros, since the result is exact.
        variance_error: Zeros too.
        method: "gp".
        noise: The noise variance σ², or an array of them that broadcasts against `mean`.
        covariance: None.
        mean_squared_error: The squared residual, averaged over points and outputs.
        log_density: The log predictive density of the targets, which includes the noise, averaged
            over points and outputs.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> round(ww.posterior(ww.mlp(), x, y, noise=0.1).leave_one_out().mean_squared_error, 3)
        0.32
    """

    mean_squared_error: float
    log_density: float

    def __repr__(self) -> str:
        return (
            f"{super().__repr__()}\n  mean squared error {self.mean_squared_error:.4g}, "
            f"mean log density {self.log_density:.4g}"
        )


def compute_leave_one_out(post: LimitPosterior, rows: ArrayLike | slice | None) -> LeaveOneOut:
    """Return the result of `Posterior.leave_one_out`."""
    try:
        indices = np.arange(len(post.y))[slice(None) if rows is None else rows].ravel()  # type: ignore[index]
    except IndexError:
        indices = np.arange(0)
    if not len(indices):
        raise WidthwiseError(f"rows must select some of the {len(post.y):,} training points.")
    results = [process.compute_leave_one_out(indices) for process in post._processes]
    residuals = post._merge_outputs([residuals for residuals, _ in results])
    variances = post._merge_outputs([variances[:, None] for _, variances in results])
    noise = np.asarray(post.noise)[indices] if varies_by_point(post.noise) else post.noise
    mean, variance = post.y[indices] - residuals, np.maximum(variances - noise, 0)
    moments = mean, variance.astype(mean.dtype), np.zeros_like(mean), np.zeros_like(mean)
    error = float(np.mean(residuals**2))
    log_density = -float(np.mean(residuals**2 / variances + np.log(2 * np.pi * variances))) / 2
    return LeaveOneOut(*moments, "gp", noise, mean_squared_error=error, log_density=log_density)


def estimate_effective_parameters(post: LimitPosterior) -> float:
    """Return the trace of K (K + σ²I)⁻¹, from at most `_MAX_TRACE_ROWS` of its diagonal entries."""
    if not np.any(post.noise):
        return len(post.y)
    rows = np.random.default_rng(0).permutation(len(post.y))[:_MAX_TRACE_ROWS]
    result = compute_leave_one_out(post, rows)
    return len(post.y) * float(np.mean(result.variance / (result.variance + result.noise)))
