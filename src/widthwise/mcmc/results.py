"""The results of `train`, `sample` and `step_bias`."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike
from scipy.special import ndtri

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.results import Moments, Prediction, compute_rms
from widthwise.layers.network import Sequential
from widthwise.mcmc.diagnostics import Diagnostics

_SIGNIFICANCE_LEVEL = 0.01


class TestLoss(NamedTuple):
    """Two mean squared errors on a test set.

    Attributes:
        averaged: The error of the posterior mean, corrected for the run's sampling error.
        single: The expected error of one network from the posterior.
    """

    averaged: float
    single: float


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Run(Prediction):
    """A finite network's output at equilibrium, averaged over time and chains.

    `sample` and `train` return it. The four moments have `y`'s shape, with the test points first.

    Attributes:
        mean: The posterior mean of the output.
        variance: The posterior variance of the output, without the noise.
        mean_error: The Monte Carlo standard error of `mean`, with `diagnostics.step_bias`.
        variance_error: The Monte Carlo standard error of `variance`.
        method: "sampler" or "langevin".
        noise: The noise variance σ².
        covariance: None, since a run does not estimate it.
        converged: True if `diagnostics.problems` is empty.
        interrupted: True if Ctrl-C ended the run.
        steps: The number of steps of each chain, after warm-up.
        step_size: For `train`, the smallest dt of any layer. For `sample`, the angle through which
            a leapfrog step rotates a weight that the data do not constrain, in radians.
        acceptance: The mean Metropolis acceptance probability. None without that test.
        params: Each chain's last parameters, for `net.apply`.
        diagnostics: R-hat, effective sample size, burn-in and autocorrelations.
        observed: The average of `observe(params)`, or None without `observe`.
        observed_error: The standard error of `observed`, with the same structure.
        batches: The means of consecutive batches of draws after burn-in, of shape
            (chains, batches, *mean.shape).

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> run = ww.sample(ww.mlp(), x, y, x[:2], width=8, noise=0.1, steps=512)
        >>> run.steps, run.converged, run.mean.shape
        (512, True, (2,))
        >>> ww.mlp().apply(run.params[0], x).shape
        (3, 1)
    """

    converged: bool
    interrupted: bool
    steps: int
    step_size: float
    acceptance: float | None = None
    params: list[PyTree]
    diagnostics: Diagnostics
    observed: PyTree
    observed_error: PyTree
    batches: Float[np.ndarray, "chains batches ..."] = field(repr=False)

    @property
    def traces(self) -> dict[str, Float[np.ndarray, "chains time ..."]]:
        """Series of shape (chains, time, ...), whose entries are `diagnostics.spacing` steps apart.

        "draws" has up to 32 test outputs of the network. "outputs" has the values that are averaged
        for those: for `sample`, their means given the hidden weights, which vary less than the
        draws. "loss" is the summed squared training error, "energy" the negative log-likelihood,
        "norms" each layer's mean squared weight, and "weights" eight weights of each layer.
        """
        return self.diagnostics.traces

    @property
    def sampling_bias(self) -> float:
        """The mean of `mean_error` squared: the bias of any mean squared distance from `mean`."""
        return float(np.mean(self.mean_error**2))

    def test_loss(self, y_test: ArrayLike) -> TestLoss:
        """Return the mean squared error of the averaged output, and that of a single network.

        Args:
            y_test: The test targets, with the shape of `mean`.

        Returns:
            A named tuple `(averaged, single)`. The two differ by the mean of `variance`.

        Raises:
            WidthwiseError: `y_test` has another shape, or is not finite.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
            >>> run = ww.sample(ww.mlp(), x, y, x[:2], width=8, noise=0.1, steps=512)
            >>> loss = run.test_loss(y[:2])
            >>> loss.averaged < loss.single
            True
        """
        targets = validation.validate_array("y_test", y_test)
        if targets.shape != self.mean.shape:
            raise WidthwiseError(
                f"y_test has shape {targets.shape}, but the predictions have {self.mean.shape}."
            )
        averaged = float(np.mean((self.mean - targets) ** 2)) - self.sampling_bias
        return TestLoss(averaged, averaged + float(self.variance.mean()))

    def __repr__(self) -> str:
        verdict = "converged" if self.converged else "NOT converged: "
        verdict += "; ".join(self.diagnostics.problems)
        suffix = ", interrupted" if self.interrupted else ""
        return (
            f"{super().__repr__()}\n  {len(self.params)} chains of {self.steps:,} steps{suffix}, "
            f"{verdict}\n  {self.diagnostics}"
        )


@dataclass(frozen=True, repr=False, eq=False)
class StepBias(Moments):
    """The bias that training's step size adds to the mean and the variance.

    `step_bias` returns it. It assumes that the bias is proportional to the step size.

    Attributes:
        mean: The bias of `run.mean`, with the same shape.
        variance: The bias of `run.variance`.
        mean_error: The standard error of `mean`.
        variance_error: The standard error of `variance`.
        run: The run at the full step size.
        halved: The run at half of that step size.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> linear = ww.Sequential(ww.Dense())
        >>> bias = ww.step_bias(linear, x, y, x[:2], width=1, noise=0.1, step_size=0.2, steps=2048)
        >>> corrected_variance = bias.run.variance - bias.variance
        >>> bool(np.all(corrected_variance < bias.run.variance))
        True
    """

    run: Run
    halved: Run

    @property
    def significant(self) -> bool:
        """True if any entry differs from 0 at the 1% level, with Bonferroni's correction."""
        threshold = -ndtri(_SIGNIFICANCE_LEVEL / (4 * self.mean.size))
        pairs = (self.mean, self.mean_error), (self.variance, self.variance_error)
        return any(np.any(np.abs(bias) > threshold * error) for bias, error in pairs)

    def __repr__(self) -> str:
        return (
            f"Step-size bias, {'significant' if self.significant else 'within its errors'}\n"
            f"  mean     {compute_rms(self.mean):.2g} ± {compute_rms(self.mean_error):.2g}\n"
            f"  variance {compute_rms(self.variance):.2g} ± {compute_rms(self.variance_error):.2g}"
        )


class NetworkDraws(NamedTuple):
    """States from a run, without their readouts. Every leaf has leading axes (chains, draws)."""

    #: The network of each draw, whose hyperparameters are arrays.
    net: Sequential
    #: All parameters but the readout's.
    hidden: PyTree
    noise: Float[np.ndarray, "chains draws"]
