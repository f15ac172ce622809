"""Convergence diagnostics, and the statistics of correlated series that they are built from.

A series has chains on its first axis and time on its second. A constant series counts as mixed.
The estimators are BlackJAX's. Every series is resampled to one shape, so that they compile once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from blackjax.diagnostics import effective_sample_size, rhat
from jaxtyping import Bool, Float, Int

from widthwise.core.compilation import bounded_jit
from widthwise.core.parallel import pad_to_shape, split_range
from widthwise.core.precision import use_precision

MAX_R_HAT = 1.05
MIN_EFFECTIVE_SAMPLE_SIZE = 100
#: Split R-hat needs this many entries.
MIN_TRACE_LENGTH = 4
# In standard deviations. One of 40 stationary series exceeds it in 2% of the runs.
_TRANSIENT_THRESHOLD = 3.5
# The entries and the series in one call of an estimator.
_RESAMPLED_LENGTH, _CHUNK_SIZE = 128, 48
_estimate_sample_size, _estimate_r_hat = map(
    bounded_jit(options={"xla_backend_optimization_level": 1}), (effective_sample_size, rhat)
)

Series = Float[np.ndarray, "chains time *shape"]


class Ergodicity(NamedTuple):
    """The variance of time averages as a function of their window.

    Attributes:
        windows: The lengths of the windows, in steps.
        variances: The variance of a window's average, averaged over the traced outputs.
        slope: The log-log slope over the windows of at least four autocorrelation times. It is −1
            for an ergodic run, and None if the run is too short to have two such windows.
    """

    windows: Int[np.ndarray, " windows"]
    variances: Float[np.ndarray, " windows"]
    slope: float | None


@dataclass(frozen=True, repr=False, eq=False)
class Diagnostics:
    """The convergence diagnostics of a run, computed on first use. Times are in steps.

    Attributes:
        traces: The series of `Run.traces`, each of shape (chains, time, ...).
        spacing: The number of steps between two entries of a trace.
        output_sample_size: The smallest ratio of an output's variance to the squared standard
            error of its mean. It covers the outputs that have no trace.
        step_bias: The estimated bias of the means that the sampler's step size causes, as a root
            mean square in posterior standard deviations. It is None with a Metropolis test, and
            for `train`, whose bias `ww.step_bias` estimates.
        other_problems: The reasons against convergence that do not come from the traces.
    """

    traces: dict[str, Float[np.ndarray, "..."]]
    spacing: int
    output_sample_size: float = math.inf
    step_bias: float | None = None
    other_problems: tuple[str, ...] = ()

    @property
    def burn_in(self) -> int:
        """The number of initial steps that the averages leave out: at most half of the run."""
        return self._burn_in_length * self.spacing

    @cached_property
    def r_hat(self) -> float:
        """The largest rank-normalised, folded R-hat of the outputs, the energy and the norms."""
        return float(_compute_r_hat(self._stack_monitored(self._burn_in_length)).max())

    @cached_property
    def effective_sample_size(self) -> float:
        """The smallest effective sample size, over the series of `r_hat` and every output."""
        monitored = self._stack_monitored(self._burn_in_length)
        traced = monitored[..., 0].size / _estimate_autocorrelation_time(monitored).max()
        return min(float(traced), self.output_sample_size)

    @property
    def problems(self) -> list[str]:
        """The reasons why the run does not count as converged. Empty if it does."""
        r_hat, size = self.r_hat, self.effective_sample_size
        problems = list(self.other_problems)
        if self._required_burn_in_length > self._burn_in_length:
            problems.append("burn-in takes over half of the run")
        if r_hat > MAX_R_HAT:
            problems.append(f"R-hat is {r_hat:.4g}, above {MAX_R_HAT}")
        if size < MIN_EFFECTIVE_SAMPLE_SIZE:
            problems.append(
                f"the effective sample size is {size:.0f}, below {MIN_EFFECTIVE_SAMPLE_SIZE}"
            )
        return problems

    @property
    def lags(self) -> Int[np.ndarray, " lags"]:
        """The lags of the autocorrelation functions, in steps."""
        return self.spacing * np.arange(self._drop_burn_in("loss").shape[1])

    @cached_property
    def output_autocorrelation(self) -> Float[np.ndarray, " lags"]:
        """The autocorrelation function at `lags`, averaged over the traced outputs."""
        return _compute_autocorrelation(self._drop_burn_in("outputs"))

    @cached_property
    def weight_autocorrelation(self) -> Float[np.ndarray, "layers lags"]:
        """The autocorrelation function at `lags`, for each layer that has weights."""
        layers = np.moveaxis(self._drop_burn_in("weights"), 2, 0)
        return np.array([_compute_autocorrelation(layer) for layer in layers])

    @cached_property
    def output_time(self) -> float:
        """The integrated autocorrelation time, averaged over the traced outputs."""
        times = _estimate_autocorrelation_time(self._drop_burn_in("outputs"))
        return self.spacing * float(times.mean())

    @cached_property
    def weight_times(self) -> Float[np.ndarray, " layers"]:
        """The integrated autocorrelation time, for each layer that has weights."""
        times = _estimate_autocorrelation_time(self._drop_burn_in("weights"))
        return self.spacing * times.mean(axis=1)

    @cached_property
    def ergodicity(self) -> Ergodicity:
        """The ergodicity test of the finite-width paper's Eq. F.3, on the traced outputs."""
        outputs = self._drop_burn_in("outputs")
        chains, length, _ = outputs.shape
        lengths = 2 ** np.arange(int(np.log2(min(length, max(chains * length / 8, 1)))) + 1)
        variances = np.empty(len(lengths))
        for index, size in enumerate(lengths):
            windows = outputs[:, : length - length % size].reshape(-1, size, outputs.shape[2])
            variances[index] = windows.mean(axis=1).var(axis=0, ddof=1).mean()
        is_fitted = (lengths * self.spacing >= 4 * self.output_time) & (variances > 0)
        slope = None
        if is_fitted.sum() >= 2:
            # There are fewer long windows, so their variances get less weight.
            x, y = np.log(lengths[is_fitted]), np.log(variances[is_fitted])
            slope = float(np.polyfit(x, y, 1, w=lengths[is_fitted] ** -0.5)[0])
        return Ergodicity(lengths * self.spacing, variances, slope)

    def __repr__(self) -> str:
        return (
            f"burn-in {self.burn_in:,} steps, autocorrelation time {self.output_time:,.3g} steps, "
            f"effective sample size {self.effective_sample_size:,.0f}, R-hat {self.r_hat:.3f}"
        ) + ("" if self.step_bias is None else f", step bias {self.step_bias:.1%}")

    @cached_property
    def _required_burn_in_length(self) -> int:
        return _estimate_burn_in(self._stack_monitored(0))

    @property
    def _burn_in_length(self) -> int:
        length = self.traces["loss"].shape[1]
        return max(min(self._required_burn_in_length, length // 2, length - MIN_TRACE_LENGTH), 0)

    def _drop_burn_in(self, name: str) -> Series:
        return self.traces[name][:, self._burn_in_length :]

    def _stack_monitored(self, start: int) -> Float[np.ndarray, "chains time series"]:
        """Return the series that decide convergence, from the entry `start` on.

        Single weights are left out: chains in symmetric modes differ in them, but not in output.
        """
        columns = [self.traces["outputs"], self.traces["energy"][..., None], self.traces["norms"]]
        return np.concatenate(columns, axis=2)[:, start:]


def compile_estimators(chain_count: int) -> None:
    """Compile the estimators for runs of this many chains, unless that has been done."""
    for estimator in (_estimate_sample_size, _estimate_r_hat):
        _apply_estimator(estimator, np.zeros((chain_count, _RESAMPLED_LENGTH, 1)))


def estimate_standard_error(series: Series) -> Float[np.ndarray, "*shape"] | np.floating:
    """Return the standard error of the mean over chains and time."""
    times = _estimate_autocorrelation_time(series)
    # One series gives a noisy estimate, so it is shrunk towards the mean over the run's series.
    times = (times + times.mean()) / 2
    return np.sqrt(series.var(axis=(0, 1), ddof=1) * times / (series.shape[0] * series.shape[1]))


def _compute_autocorrelation(series: Series) -> Float[np.ndarray, " time"]:
    """Return the autocorrelation by lag, averaged over the chains and the non-constant series."""
    length = series.shape[1]
    columns = series.swapaxes(0, 1).reshape(length, -1)
    columns = (columns - columns.mean(axis=0))[:, np.ptp(columns, axis=0) > 0]
    if not columns.size:
        return np.eye(1, length)[0]
    spectrum = np.abs(np.fft.rfft(columns / np.abs(columns).max(axis=0), 2 * length, axis=0)) ** 2
    sums = np.fft.irfft(spectrum, axis=0)[:length]
    return np.mean(sums / sums[0], axis=1) * length / np.arange(length, 0, -1)


def _estimate_autocorrelation_time(series: Series) -> Float[np.ndarray, "*shape"]:
    """Return the integrated autocorrelation time in entries, which is at least 1."""
    length = series.shape[1]
    # Averaging windows, or repeating entries, keeps the mean and so the variance of the mean.
    edges = np.linspace(0, length, _RESAMPLED_LENGTH + 1)
    windows = np.diff(np.clip(edges[:, None] - np.arange(length), 0, 1), axis=0) / edges[1]
    with np.errstate(all="ignore"):
        columns = _standardize(series)
        averages = windows @ columns
        sizes = _apply_estimator(_estimate_sample_size, averages)
        times = len(series) * length * averages.var(axis=(0, 1)) / sizes
    times = np.maximum(np.nan_to_num(times, nan=1, posinf=1), 1).reshape(series.shape[2:])
    return np.where(_is_constant(series), 1, times)


def _compute_r_hat(series: Series) -> Float[np.ndarray, "*shape"]:
    """Return the R-hat of Vehtari et al. (2021), with infinity where it is undefined."""
    entries = np.arange(_RESAMPLED_LENGTH) * series.shape[1] // _RESAMPLED_LENGTH
    values = _apply_estimator(_estimate_r_hat, _standardize(series[:, entries]))
    values = np.nan_to_num(values, nan=np.inf, posinf=np.inf).reshape(series.shape[2:])
    return np.where(_is_constant(series), 1, values)


def _standardize(series: Series) -> Float[np.ndarray, "chains time series"]:
    columns = series.reshape(*series.shape[:2], -1)
    return (columns - columns.mean(axis=(0, 1))) / (columns.std(axis=(0, 1)) + 1e-300)


def _apply_estimator(
    estimator: Callable, columns: Float[np.ndarray, "chains time series"]
) -> Float[np.ndarray, " series"]:
    """Return the estimator's value for each series, from calls with `_CHUNK_SIZE` of them."""
    shape, values = (*columns.shape[:2], _CHUNK_SIZE), [np.zeros(0)]
    with use_precision():
        for chunk in split_range(columns.shape[2], _CHUNK_SIZE):
            values.append(np.asarray(estimator(pad_to_shape(columns[..., chunk], *shape))))
    return np.concatenate(values)[: columns.shape[2]]


def _is_constant(series: Series) -> Bool[np.ndarray, "*shape"] | np.bool_:
    return np.ptp(series, axis=(0, 1)) <= 1e-12 * np.abs(series).max(axis=(0, 1))


def _estimate_burn_in(series: Float[np.ndarray, "chains time series"]) -> int:
    """Return the number of entries to drop.

    A series has a transient if the chains' average starts far from the mean of the second half. It
    ends two autocorrelation times after that average first crosses that mean.
    """
    second_half = series[:, series.shape[1] // 2 :]
    deviation = series.mean(axis=0) - second_half.mean(axis=(0, 1))
    typical_deviation = second_half.std(axis=(0, 1)) / math.sqrt(len(series))
    has_transient = abs(deviation[0]) > _TRANSIENT_THRESHOLD * typical_deviation
    has_transient &= ~_is_constant(series)
    if not has_transient.any():
        return 1
    crossings = np.argmax(deviation * deviation[0] <= 0, axis=0)
    times = _estimate_autocorrelation_time(second_half)
    return int(np.max((crossings + np.ceil(2 * times))[has_transient]))
