"""A network conditioned on training data: the posterior and its predictions."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import StoppingCriterion, enforce_deadline
from widthwise.core.precision import use_precision, validate_dtype
from widthwise.core.progress import logger
from widthwise.core.results import Measured, Prediction, Width
from widthwise.corrections.expansion import Correction, Expansion
from widthwise.corrections.route import DEFAULT_MAX_MULTIPLICATIONS
from widthwise.gp import regression
from widthwise.gp.noise import (
    concatenate_noise,
    format_noise,
    group_outputs,
    require_shared_noise,
    validate_noise,
)
from widthwise.inference.finite_width import FiniteWidthPredictor
from widthwise.inference.hidden_kernels import HiddenKernels, estimate_hidden_kernels
from widthwise.inference.leave_one_out import LeaveOneOut, compute_leave_one_out
from widthwise.inference.limit import LimitPosterior, Prior, validate_prior, validate_prior_inputs
from widthwise.inference.required_width import RequiredWidth, estimate_required_width
from widthwise.kernels.matrix import Kernel
from widthwise.kernels.store import StoredKernel
from widthwise.layers.base import Layer
from widthwise.layers.batches import convert_batch
from widthwise.layers.inputs import Batch, Inputs, concatenate_batches
from widthwise.layers.serialization import declare_layout

_FLOAT64_NOTICE = "With noise=%s, float32 is too coarse. Computing the posterior in float64."


class Posterior(LimitPosterior):
    """A network conditioned on training data, from `ww.posterior` or `ww.load`.

    All its predictions share one factorisation of the kernel, or one for each distinct noise of its
    outputs. Its methods take `ww.Inputs` in place of any array of inputs.

    Attributes:
        net: The network, the kernel function or the precomputed kernel.
        y: A copy of the training targets, of shape (n, *outputs).
        noise: The noise variance σ². Where it varies, an array that broadcasts against `y`.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> ww.posterior(ww.mlp(), x, y, noise=0.1)
        Posterior on 3 points with 1 output(s), noise 0.1, log evidence -3.62557
    """

    def __repr__(self) -> str:
        return (
            f"Posterior on {len(self._x):,} points with {self.y[0].size} output(s), noise "
            f"{format_noise(self.noise)}, log evidence {self.log_evidence:.6g}"
        )

    @property
    def x(self) -> Any:
        """A copy of the training inputs, of shape (n, *features): an array, or `ww.Inputs`."""
        return convert_batch(self._x)

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood at infinite width, summed over points and outputs."""
        return sum(process.log_evidence for process in self._processes)

    def mean(self, x_test: ArrayLike | Inputs) -> Float[np.ndarray, " n_test *outputs"]:
        """Predict only the mean at infinite width, which for large n is much faster than `predict`.

        Args:
            x_test: The test inputs, of shape (n_test, *features).

        Returns:
            The posterior mean, of shape (n_test, *outputs).

        Raises:
            WidthwiseError: If `x_test` is invalid, or does not have the features of `x`.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> ww.posterior(ww.mlp(), x, y, noise=0.1).mean(x[:2]).round(3)
            array([ 0.904, -0.067])
        """
        return self._predict_mean(self._validate_resident_inputs(x_test))

    def predict(
        self,
        x_test: ArrayLike | Inputs,
        *,
        width: Width | None = None,
        covariance: bool = False,
        rtol: float = 0.01,
        seed: int = 0,
        max_seconds: float | None = None,
    ) -> Prediction:
        """Predict the mean and the variance of the network's output, at infinite or finite width.

        A finite width uses the first-order expansion in 1/N if that is accurate to `rtol`, and
        the sampler otherwise. The errors of first order include an estimate of the omitted terms.

        Args:
            x_test: The test inputs, of shape (n_test, *features).
            width: The width of every hidden layer, or a sequence with one for each. Default:
                infinite.
            covariance: Whether to compute the covariance between test points too. At a finite
                width that needs the sampler, unless the network is within `rtol` of its GP.
                Default: False.
            rtol: The error to reach at a finite width, in posterior standard deviations.
                Default: 0.01.
            seed: The random seed at a finite width. Default: 0.
            max_seconds: The time limit at a finite width, in seconds. Default: none, and a fixed
                operation budget applies.

        Returns:
            The mean and the variance without the noise, of shape (n_test, *outputs), with their
            standard errors. Its `method` is "gp", "first order" or "sampler".

        Raises:
            WidthwiseError: If `x_test` or an option is invalid; if `width` is given for a kernel
                function; if the test points are too many for `max_seconds`; or if the sampler is
                needed, and `noise` is 0 or it does not converge.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> post = ww.posterior(ww.mlp(), x, y, noise=0.1)
            >>> post.predict(x[:2]).variance.round(3)
            array([0.084, 0.065])
            >>> post.predict(x[:2], width=1000).method
            'first order'
        """
        if width is None:
            if max_seconds is not None:
                validation.validate_positive("max_seconds", max_seconds)
            return self._predict_limit(self._validate_resident_inputs(x_test), covariance)
        predictor = FiniteWidthPredictor.create(self, x_test, width, rtol, seed, max_seconds)
        return predictor.predict_with_covariance() if covariance else predictor.predict()

    def correction(
        self,
        x_test: ArrayLike | Inputs,
        *,
        rtol: float = 0.02,
        seed: int = 0,
        max_seconds: float | None = None,
        samples: int | None = None,
        method: str = "auto",
    ) -> Correction:
        """Compute the coefficients of 1/N in the posterior mean and variance, for width N.

        Args:
            x_test: The test inputs, of shape (n_test, *features).
            rtol: The standard error to reach, relative to the coefficients' root mean square.
                Default: 0.02.
            seed: The random seed. Default: 0.
            max_seconds: The time limit, in seconds, without compilation. Default: none, and a
                fixed operation budget applies.
            samples: The minimum number of units or channels to draw for each layer, or of whole
                networks at each of two widths if the units are coupled. The costly parts of a
                layer's term use as few as an eighth. It replaces `rtol`. Default: as `rtol` needs.
            method: "exact", "monte-carlo", or "auto" for the exact route where it exists and is
                affordable. Default: "auto".

        Returns:
            The coefficients, of shape (n_test, *outputs), with their standard errors, each layer's
            contribution and the width from which first order holds.

        Raises:
            WidthwiseError: If `x_test` or an option is invalid, `net` is a kernel function,
                "exact" is not available for this network, or no result fits in `max_seconds`.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> ww.posterior(ww.mlp(), x, y, noise=0.1).correction(x[:2]).mean.round(2)
            array([-0.58,  0.02])
        """
        rtol = validation.validate_positive("rtol", rtol)
        criterion = StoppingCriterion.from_arguments(
            rtol, max_seconds, default_max_cost=DEFAULT_MAX_MULTIPLICATIONS, max_samples=samples
        )
        seed = validation.validate_integer("seed", seed, 0)
        x_test = self._validate_test_inputs(x_test)
        expansion, remedy = self._expansion, "use fewer test points"
        with enforce_deadline(criterion.deadline.allow_overrun(), "The GP's prediction", remedy):
            limit = self._predict_limit(x_test)
        return expansion.compute_correction(x_test, limit, criterion, seed, method)

    def estimate_required_width(
        self,
        x_test: ArrayLike | Inputs,
        tolerance: float = 0.1,
        *,
        rtol: float = 0.05,
        seed: int = 0,
        max_seconds: float | None = None,
    ) -> RequiredWidth:
        """Estimate the width from which the network's mean is within `tolerance` of the GP's.

        It uses first order in 1/N where that holds at the resulting width. Elsewhere it measures
        the distance with the sampler if that fits in `max_seconds`, or else widens the interval.

        Args:
            x_test: The test inputs, of shape (n_test, *features). Of more than 1,000, it uses a
                random subset, which for a large CNN can be as small as 64.
            tolerance: The root mean square distance between the two means over test points and
                outputs, in the GP's posterior standard deviations. Default: 0.1.
            rtol: The relative Monte Carlo error to reach in that distance. Default: 0.05.
            seed: The random seed. Default: 0.
            max_seconds: The time limit, in seconds, without compilation. Default: 150.

        Returns:
            The width of every hidden layer, with a 95% interval that includes the Monte Carlo
            error and the truncation error. The width is None if noise hides the distance.

        Raises:
            WidthwiseError: If `x_test` or an option is invalid, `net` is a kernel function, or no
                estimate fits in `max_seconds`.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> post = ww.posterior(ww.mlp(), x, y, noise=0.1)
            >>> post.estimate_required_width(x[:2], tolerance=0.01).width
            142
        """
        return estimate_required_width(self, x_test, tolerance, rtol, seed, max_seconds)

    def leave_one_out(self, rows: ArrayLike | slice | None = None) -> LeaveOneOut:
        """Predict each training point from all the others, at infinite width, without refitting.

        Args:
            rows: The training points to predict, as indices, a Boolean mask or a slice.
                Default: all.

        Returns:
            The predictions, of shape (rows, *outputs), with their mean squared error and mean log
            density.

        Raises:
            WidthwiseError: If `rows` is empty or out of range.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> ww.posterior(ww.mlp(), x, y, noise=0.1).leave_one_out([0, 2]).mean.round(3)
            array([ 0.383, -0.264])
        """
        return compute_leave_one_out(self, rows)

    def add_points(
        self, x: ArrayLike | Inputs, y: ArrayLike, *, noise: ArrayLike | None = None
    ) -> Self:
        """Return the posterior with further training points, without factorising the kernel again.

        Each new point costs O(n²) operations and one row of the kernel. This posterior is not
        modified, and shares most of its factorisation with the result.

        Args:
            x: The new inputs, of shape (m, *features).
            y: Their targets, of shape (m, *outputs).
            noise: Their noise variance, in any form that `ww.posterior` takes. Default: that of
                this posterior, unless it differs between points.

        Returns:
            The posterior on this one's points followed by the new ones. It reads no stored kernel.

        Raises:
            WidthwiseError: If the data or `noise` are invalid, or the kernel becomes singular.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> ww.posterior(ww.mlp(), x[:2], y[:2], noise=0.1).add_points(x[2:], y[2:])
            Posterior on 3 points with 1 output(s), noise 0.1, log evidence -3.62557
        """
        new_x = self._validate_resident_inputs(x, "the new x")
        new_y = validation.validate_targets(y, len(new_x), self.y.dtype)
        validation.require_same_features("the new y", new_y, self.y, "y")
        new_noise = self._test_noise if noise is None else validate_noise(noise, new_y.shape)
        if new_noise is None:
            raise WidthwiseError("Each training point has its own noise. Pass the new points' too.")
        with use_precision(self._x.dtype):
            all_x, all_y = concatenate_batches([self._x, new_x]), np.concatenate([self.y, new_y])
        all_noise = concatenate_noise([(self.noise, self.y.shape), (new_noise, new_y.shape)])
        # Outputs that have equal noise at all points have it at the old ones.
        pairs = zip(self._groups, self._processes, strict=True)
        old = {column: process.solver for group, process in pairs for column in group.columns}
        solvers = [old[group.columns[0]] for group in group_outputs(all_noise, self.y[0].size)]
        names = self._column_names
        post = type(self)(self.net, all_x, all_y, all_noise, solvers=solvers, column_names=names)
        if all_y.dtype == np.float64:
            return post
        data = convert_batch(all_x, np.float64), all_y.astype(np.float64)
        if post._control_rounding(*data):
            return post
        logger.info(_FLOAT64_NOTICE, format_noise(all_noise))
        return type(self)(self.net, *data, all_noise, column_names=names)

    def draw(
        self,
        x_test: ArrayLike | Inputs,
        count: int = 1,
        *,
        width: Width | None = None,
        rtol: float = 0.01,
        seed: int = 0,
        max_seconds: float | None = None,
    ) -> Float[np.ndarray, "count n_test *outputs"]:
        """Draw functions from the posterior, at infinite or finite width, without noise.

        At a finite width, each function is a network from the sampler, with its own exact draw of
        the readout. The run continues until the draws are nearly independent. If a limit on time
        or memory prevents that, the run must still have converged. Each draw then has the right
        distribution, but draws are correlated, and several can share their hidden weights.
        A network that is within `rtol` of its GP is not sampled, and its draws are Gaussian.

        Args:
            x_test: The test inputs, of shape (n_test, *features).
            count: The number of functions. Default: 1.
            width: The width of every hidden layer, or a sequence with one for each. Default:
                infinite.
            rtol: The error to reach at a finite width, in posterior standard deviations. The
                sampler reaches 0.5 / √`count` if that is less. Default: 0.01.
            seed: The random seed. Default: 0.
            max_seconds: The time limit at a finite width, in seconds. Default: none, and a fixed
                operation budget applies.

        Returns:
            Each function's values at all test points, of shape (count, n_test, *outputs).

        Raises:
            WidthwiseError: If an argument is invalid or the draws exceed memory; or if the sampler
                is needed, and `noise` is 0 or it does not converge.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> ww.posterior(ww.mlp(), x, y, noise=0.1).draw(x[:2], 5).shape
            (5, 2)
        """
        if width is not None:
            predictor = FiniteWidthPredictor.create(self, x_test, width, rtol, seed, max_seconds)
            return predictor.draw(count)
        x_test = self._validate_resident_inputs(x_test)
        mean, covariance = self._predict_mean(x_test), self._predict_covariance(x_test)
        return regression.draw_functions(mean, covariance, count, seed)

    def estimate_log_evidence(
        self, *, width: Width, rtol: float = 0.02, seed: int = 0, max_seconds: float | None = None
    ) -> Measured:
        """Estimate the log marginal likelihood of the finite network, to compare widths or priors.

        It uses the expansion to first order in 1/N where that holds, and annealed importance
        sampling elsewhere. `log_evidence` is its limit at infinite width.

        Args:
            width: The width of every hidden layer, or a sequence with one for each.
            rtol: The relative standard error of the evidence to reach, which is the absolute one of
                its logarithm. Default: 0.02.
            seed: The random seed. Default: 0.
            max_seconds: The time limit, in seconds. Default: none, and a fixed operation budget
                applies.

        Returns:
            The log evidence, summed over points and outputs, with the standard error that was
            reached. The error of first order includes an estimate of the omitted terms.

        Raises:
            WidthwiseError: If an argument is invalid, `net` is a kernel function, `noise` is 0, or
                neither method applies within the limits.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> post = ww.posterior(ww.mlp(), x, y, noise=0.1)
            >>> round(post.estimate_log_evidence(width=10**6).value, 3), round(post.log_evidence, 3)
            (-3.626, -3.626)
        """
        # The sampler's libraries are slow to import, and infinite width does not need them.
        from widthwise.inference.evidence import estimate_log_evidence

        return estimate_log_evidence(
            FiniteWidthPredictor.create(self, self.x[:1], width, rtol, seed, max_seconds)
        )

    def estimate_hidden_kernels(
        self,
        x: ArrayLike | Inputs | None = None,
        *,
        width: Width,
        rtol: float = 0.01,
        seed: int = 0,
        max_seconds: float | None = None,
    ) -> HiddenKernels:
        """Estimate the posterior mean of each hidden layer's kernel, which shows feature learning.

        There is one kernel at the input h of each top-level layer with weights after the first,
        the readout included. It is the mean of h(x) h(x′) over units and positions.

        Args:
            x: The inputs, of shape (m, *features). Default: the training inputs.
            width: The width of every hidden layer, or a sequence with one for each.
            rtol: The error that the sampler reaches in the outputs, in posterior standard
                deviations. If the kernels' relative change is less, the network is not sampled.
                Default: 0.01.
            seed: The random seed. Default: 0.
            max_seconds: The time limit, in seconds. Default: none, and a fixed operation budget
                applies.

        Returns:
            The kernels, of shape (layers, m, m), with their standard errors and their values at
            infinite width.

        Raises:
            WidthwiseError: If an argument is invalid, `net` is a kernel function or has no hidden
                layer, or the kernels exceed memory; or if the sampler is needed, and `noise` is 0
                or it does not converge.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> post = ww.posterior(ww.mlp(), x, y, noise=0.1)
            >>> post.estimate_hidden_kernels(width=10**6).kernels.shape
            (1, 3, 3)
        """
        x = self.x if x is None else x
        return estimate_hidden_kernels(
            FiniteWidthPredictor.create(self, x, width, rtol, seed, max_seconds)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the network, the training data and the factorisation to a file, for `ww.load`.

        Args:
            path: The file to write, which is replaced atomically. It is a NumPy `.npz` archive.

        Raises:
            WidthwiseError: If the file cannot be written.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> ww.posterior(ww.mlp(), x, y, noise=0.1).save("posterior.npz")
        """
        from widthwise.inference.saving import save_posterior  # That module imports this one.

        save_posterior(self, Path(path))

    @cached_property
    def _expansion(self) -> Expansion:
        if not isinstance(self.net, Layer) or not isinstance(self._kernel, Kernel):
            raise WidthwiseError(
                "A kernel function or matrix describes only infinite width. For a finite width or "
                "a correction, pass a network to ww.posterior."
            )
        require_shared_noise(self.noise, "a finite network's posterior")
        return Expansion(self.net, self.x, self._process, self._kernel)


def posterior(
    net: Prior | StoredKernel | ArrayLike,
    x: ArrayLike | Inputs,
    y: ArrayLike,
    *,
    noise: ArrayLike,
    dtype: DTypeLike = np.float64,
    kernel: StoredKernel | None = None,
) -> Posterior:
    """Condition a network on training data.

    The data are not rescaled. A kernel that does not fit in memory is factorised on disk.

    Args:
        net: The network, or a stored kernel, which stands for its network and `kernel`. For
            infinite width only: a function k(x1, x2) that returns a matrix of shape (n1, n2); or a
            `PrecomputedKernel` or a square matrix, whose inputs are indices of its rows.
        x: The training inputs, of shape (n, *features), or `ww.Inputs`. Images are channels-last.
        y: The training targets, of shape (n, *outputs).
        noise: The noise variance σ², in the targets' units squared. It can be 0. It can be an
            array, of shape (n,) for each point, (*outputs) for each output, or that of `y`.
        dtype: The precision, float64 or float32. With float32, means are within 5% of the
            predictive deviation, and predictive variances within 5%, of their float64 values. The
            solve is refined in float64 if necessary. Where that would not be enough, the posterior
            is computed and returned in float64. Default: float64.
        kernel: A stored kernel, whose pairs are read in place of being computed. `net` may differ
            from its network in the readout. Default: none.

    Returns:
        The posterior, whose `predict` gives the network's output at any width.

    Raises:
        WidthwiseError: If the network or the data are invalid, the kernel is singular with this
            `noise`, or a stored float32 kernel is too imprecise for it.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> post = ww.posterior(ww.mlp(), x, y, noise=0.1)
        >>> post.predict(x[:2]).mean.round(3)
        array([ 0.904, -0.067])
    """
    if isinstance(net, StoredKernel):
        kernel, net = net, net.net
    prior, dtype = validate_prior(net), validate_dtype(dtype)
    if isinstance(kernel, StoredKernel) and isinstance(prior, Layer):
        prior = declare_layout(prior, tuple(kernel.store.header.input_shape))

    def copy_data(dtype: DTypeLike) -> tuple[Batch, np.ndarray]:
        inputs = validate_prior_inputs(prior, x, "x", np.dtype(dtype))
        # A JAX array is immutable.
        inputs = jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, inputs)
        return inputs, validation.validate_targets(y, len(inputs), dtype).copy()

    column_names, data = validation.get_column_names(x), copy_data(dtype)
    variances = validate_noise(noise, data[1].shape)
    post = Posterior(prior, *data, variances, stored=kernel, column_names=column_names)
    if dtype == np.float64 or post._control_rounding(*copy_data(np.float64)):
        return post
    if kernel is not None:
        raise WidthwiseError(
            f"With noise={format_noise(variances)}, the float32 kernel in {kernel.path} is too "
            "coarse: its rounding would change the predictions. Pass more noise, or store it in "
            "float64."
        )
    del post, data  # Two factorisations may not fit in memory.
    logger.info(_FLOAT64_NOTICE, format_noise(variances))
    return Posterior(prior, *copy_data(np.float64), variances, column_names=column_names)


def refit_posterior(post: Posterior, noise: float) -> Posterior:
    """Return the posterior of the same network and data with another noise variance."""
    return Posterior(post.net, post._x, post.y, noise, column_names=post._column_names)
