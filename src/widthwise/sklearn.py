"""A regressor, a classifier and a kernel for scikit-learn."""

import warnings
from collections.abc import Collection
from typing import Any, Self, cast

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process.kernels import Kernel as SklearnKernel
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    check_random_state,
    validate_data,
)

from widthwise.core import validation
from widthwise.core.results import Width
from widthwise.estimators.finite_width import DEFAULT_RTOL, WidthSettings
from widthwise.estimators.model import TUNING_FAILURE_MESSAGE, Model, prepare_problem
from widthwise.estimators.predictions import ClassificationForecast, RegressionForecast
from widthwise.estimators.preprocessing import Weights
from widthwise.estimators.weights import apply_sample_weights
from widthwise.kernels.matrix import Kernel, kernel
from widthwise.layers.inputs import Inputs
from widthwise.layers.network import Sequential, validate_inputs, validate_network
from widthwise.layers.presets import mlp


def _resolve_network(net: Sequential | None) -> Sequential:
    return mlp() if net is None else validate_network(net)


class _NetworkEstimator(BaseEstimator):
    """The parameters and the fitting procedure that the regressor and the classifier share."""

    def __init__(
        self,
        net: Sequential | None = None,
        *,
        width: Width | None = None,
        noise: float | None = None,
        preprocess: str | None = None,
        tune: bool = False,
        fixed: Collection[str] = (),
        random_state: int | np.random.RandomState | None = 0,
        rtol: float = DEFAULT_RTOL,
        max_seconds: float | None = None,
    ) -> None:
        self.net = net
        self.width = width
        self.noise = noise
        self.preprocess = preprocess
        self.tune = tune
        self.fixed = fixed
        self.random_state = random_state
        self.rtol = rtol
        self.max_seconds = max_seconds

    def _validate_training_data(self, X: Any, y: ArrayLike, **options: bool) -> tuple[Any, Any]:
        if not isinstance(X, Inputs):
            return validate_data(self, X, y, allow_nd=True, **options)
        x, targets = (
            validate_inputs(_resolve_network(self.net), X),
            validate_data(self, y=y, **options),
        )
        check_consistent_length(range(len(x)), targets)
        self.n_features_in_ = x.shape[1]
        return x, targets

    def _fit_model(self, x: Any, y: np.ndarray, weights: Weights, task: str) -> Self:
        net = _resolve_network(self.net)
        seed, settings = int(check_random_state(self.random_state).randint(2**31 - 1)), None
        if self.width is not None:
            settings = WidthSettings.create(net, self.width, self.rtol, self.max_seconds, seed)
        options = {name: getattr(self, name) for name in ("preprocess", "noise", "fixed", "tune")}
        problem = prepare_problem(net, x, y, task=task, seed=seed, weights=weights, **options)
        if not problem.has_converged:
            warnings.warn(TUNING_FAILURE_MESSAGE, ConvergenceWarning, stacklevel=3)
        # A sampled regression needs no factorisation of the kernel, whose cost is cubic in n.
        is_lazy = settings is not None and task == "regression"
        model = Model(problem) if is_lazy else Model.fit(problem, seed=seed)
        self._model = model.fit_width(settings)
        problem, self.method_ = self._model.inferred_problem, self._model.method
        self.net_, self.noise_ = problem.net, problem.unscaled_noise
        return self

    def _validate_test_inputs(self, X: ArrayLike | Inputs) -> Any:
        check_is_fitted(self, "net_")
        if isinstance(X, Inputs) or isinstance(self._model.problem.x, Inputs):
            return validate_inputs(self.net_, X, "X")
        return validate_data(self, X, reset=False, allow_nd=True)


class NetworkRegressor(MultiOutputMixin, RegressorMixin, _NetworkEstimator):
    """A regressor that predicts a network's output after training, without training it.

    `fit` scales the inputs and standardises the targets. It then fits the readout's variance and
    the noise variance of each target by maximising the evidence.

    At a finite `width`, `fit` runs the sampler once, unless first order in 1/N holds. It samples
    the noise and the variances that are not fixed together with the weights, and keeps the
    networks. Predictions are then forward passes of those networks.

    Args:
        net: The network. Default: `ww.mlp()`.
        width: The width of every hidden layer, or a sequence with one for each. Default: infinite.
        noise: The noise variance, in the targets' units squared. Default: fitted.
        preprocess: How inputs are scaled: "standard", "global", "unit", "norm", "zca" or "none".
            Default: "standard" for vectors, "none" for tokens, and otherwise "global".
        tune: Whether to fit all other hyperparameters too, as `ww.tune` does. Default: False.
        fixed: The hyperparameters to keep as they are in `net`, from "weight_var", "bias_var",
            "readout_var" and "time". Default: none.
        random_state: The seed, or a `RandomState`, for finite widths and for the rows that
            hyperparameters are fitted to. Default: 0.
        rtol: The error to reach at a finite width, in posterior standard deviations. Default: 0.05.
        max_seconds: The time limit of the fit at a finite width, in seconds, after the fit at
            infinite width. Default: none, and a fixed operation budget applies.

    Attributes:
        net_: The network with its fitted hyperparameters, for scaled inputs and targets.
        noise_: The noise variance in the targets' units squared: a scalar, or one for each target.
        method_: "gp", "first order", "sampler", or "ensemble of chains" if the sampler's chains
            have not converged to one distribution.
        n_features_in_: The size of the second axis of the training inputs.
        feature_names_in_: The column names, if the training inputs were a data frame.

    Examples:
        >>> from widthwise.sklearn import NetworkRegressor
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> NetworkRegressor(noise=0.1).fit(x, y).predict(x[:2]).round(2)
        array([ 0.89, -0.06])
    """

    def fit(
        self, X: ArrayLike | Inputs, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the scalers, the hyperparameters and the posterior.

        If `tune` is set and the search does not converge, this gives a `ConvergenceWarning`.

        Args:
            X: The training inputs, of shape (n, *features), or `ww.Inputs`. Images are
                channels-last.
            y: The targets, of shape (n,) or (n, outputs).
            sample_weight: Each row's non-negative weight, of shape (n,), by which its noise
                variance is divided. A fitted noise is that of a row of average weight. Default: 1.

        Returns:
            This estimator.

        Raises:
            ValueError: If scikit-learn's validation rejects `X` or `y`.
            WidthwiseError: If a parameter is invalid, or the network cannot take these inputs.

        Examples:
            >>> from widthwise.sklearn import NetworkRegressor
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> print(NetworkRegressor(noise=0.1).fit(x, y).noise_.round(3))
            0.1
        """
        x, targets = self._validate_training_data(X, y, multi_output=True, y_numeric=True)
        data = apply_sample_weights(x, targets, sample_weight, self.noise is None)
        return self._fit_model(*data, "regression")

    def predict(
        self, X: ArrayLike | Inputs, return_std: bool = False
    ) -> Float[np.ndarray, " n_test *outputs"] | tuple[Float[np.ndarray, " n_test *outputs"], ...]:
        """Predict the targets at `width`.

        Args:
            X: The test inputs, of shape (n_test, *features).
            return_std: Whether to return the standard deviation too. Default: False.

        Returns:
            The mean in the targets' units, of shape (n_test,) or (n_test, outputs). With
            `return_std`, a tuple of the mean and the standard deviation of a new observation, which
            includes the noise, and at a finite width the Monte Carlo error of the mean.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` does not match the training inputs.

        Examples:
            >>> from widthwise.sklearn import NetworkRegressor
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> mean, std = NetworkRegressor(noise=0.1).fit(x, y).predict(x[:2], return_std=True)
            >>> std.round(2)
            array([0.43, 0.38])
        """
        x = self._validate_test_inputs(X)
        if not return_std:
            return self._model.predict_mean(x)
        forecast = cast(RegressionForecast, self._model.predict(x))
        return forecast.mean, forecast.std

    def predict_log_density(
        self, X: ArrayLike | Inputs, y: ArrayLike
    ) -> Float[np.ndarray, " n_test *outputs"]:
        """Compute the log predictive density of each test target. Its mean is the usual test score.

        The density includes the noise. For sampled networks it is the mixture of their Gaussians.

        Args:
            X: The test inputs, of shape (n_test, *features).
            y: The test targets, of shape (n_test,) or (n_test, outputs) as in `fit`.

        Returns:
            The natural logarithm of each target's marginal density, in the targets' units, with
            the shape of `y`.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` or `y` does not match the training data.

        Examples:
            >>> from widthwise.sklearn import NetworkRegressor
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
            >>> NetworkRegressor(noise=0.1).fit(x, y).predict_log_density(x, y).round(1)
            array([-0.1,  0. , -0.1])
        """
        x, targets = self._validate_test_inputs(X), validation.validate_array("y", y)
        log_density = cast(RegressionForecast, self._model.predict(x, targets)).log_density
        assert log_density is not None
        return log_density


class NetworkClassifier(ClassifierMixin, _NetworkEstimator):
    """A classifier that predicts a network's output after training, without training it.

    `fit` scales the inputs, and regresses on centred one-hot targets. It fits the readout's
    variance and the noise variance by maximising the evidence, and calibrates the probabilities on
    leave-one-out predictions. A finite `width` is fitted as by `NetworkRegressor`.

    Args:
        net: The network. Default: `ww.mlp()`.
        width: The width of every hidden layer, or a sequence with one for each. Default: infinite.
        noise: The noise variance of the one-hot targets. Default: fitted.
        preprocess: How inputs are scaled: "standard", "global", "unit", "norm", "zca" or "none".
            Default: "standard" for vectors, "none" for tokens, and otherwise "global".
        tune: Whether to fit all other hyperparameters too, as `ww.tune` does. Default: False.
        fixed: The hyperparameters to keep as they are in `net`, from "weight_var", "bias_var",
            "readout_var" and "time". Default: none.
        random_state: The seed, or a `RandomState`, for finite widths and for the rows that
            hyperparameters and the calibration are fitted to. Default: 0.
        rtol: The error to reach at a finite width, in posterior standard deviations. Default: 0.05.
        max_seconds: The time limit of the fit at a finite width, in seconds, after the fit at
            infinite width. Default: none, and a fixed operation budget applies.

    Attributes:
        classes_: The sorted labels, of shape (classes,).
        net_: The network with its fitted hyperparameters, for scaled inputs.
        noise_: The noise variance of the one-hot targets.
        method_: "gp", "first order", "sampler", or "ensemble of chains" if the sampler's chains
            have not converged to one distribution.
        n_features_in_: The size of the second axis of the training inputs.
        feature_names_in_: The column names, if the training inputs were a data frame.

    Examples:
        >>> from widthwise.sklearn import NetworkClassifier
        >>> inputs, labels = [[0.0], [1.0], [2.0], [3.0]], ["low", "low", "high", "high"]
        >>> NetworkClassifier().fit(inputs, labels).score(inputs, labels)
        1.0
    """

    def fit(
        self, X: ArrayLike | Inputs, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the scaler, the hyperparameters, the posterior and the calibration.

        If `tune` is set and the search does not converge, this gives a `ConvergenceWarning`.

        Args:
            X: The training inputs, of shape (n, *features), or `ww.Inputs`. Images are
                channels-last.
            y: The labels, of shape (n,), from 2 to 1,000 classes.
            sample_weight: Each row's non-negative weight, of shape (n,), by which its noise
                variance is divided. A fitted noise is that of a row of average weight. Default: 1.

        Returns:
            This estimator.

        Raises:
            ValueError: If scikit-learn's validation rejects `X` or `y`.
            WidthwiseError: If a parameter or the number of classes is invalid, or the network
                cannot take these inputs.

        Examples:
            >>> from widthwise.sklearn import NetworkClassifier
            >>> inputs, labels = [[0.0], [1.0], [2.0], [3.0]], ["low", "low", "high", "high"]
            >>> NetworkClassifier().fit(inputs, labels).classes_.tolist()
            ['high', 'low']
        """
        x, labels = self._validate_training_data(X, y)
        check_classification_targets(labels)
        classes, indices = np.unique(labels, return_inverse=True)
        x, indices, weights = apply_sample_weights(x, indices, sample_weight, self.noise is None)
        self.classes_, self._fitted_classes = classes, np.unique(indices)
        return self._fit_model(x, indices, weights, "classification")

    def predict_proba(self, X: ArrayLike | Inputs) -> Float[np.ndarray, "n_test classes"]:
        """Predict the calibrated probability of each class at `width`.

        Args:
            X: The test inputs, of shape (n_test, *features).

        Returns:
            The probabilities, of shape (n_test, classes), with columns in the order of `classes_`.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` does not match the training inputs.

        Examples:
            >>> from widthwise.sklearn import NetworkClassifier
            >>> inputs, labels = [[0.0], [1.0], [2.0], [3.0]], ["low", "low", "high", "high"]
            >>> NetworkClassifier().fit(inputs, labels).predict_proba([[3.0]]).round(1)
            array([[1., 0.]])
        """
        x = self._validate_test_inputs(X)
        values = cast(ClassificationForecast, self._model.predict(x)).values
        # A class whose rows all have the weight 0 was not fitted.
        probabilities = np.zeros((len(values), len(self.classes_)))
        probabilities[:, self._fitted_classes] = values
        return probabilities

    def predict(self, X: ArrayLike | Inputs) -> np.ndarray:
        """Predict the most probable class at `width`.

        Args:
            X: The test inputs, of shape (n_test, *features).

        Returns:
            One of `classes_` for each input, of shape (n_test,).

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` does not match the training inputs.

        Examples:
            >>> from widthwise.sklearn import NetworkClassifier
            >>> inputs, labels = [[0.0], [1.0], [2.0], [3.0]], ["low", "low", "high", "high"]
            >>> NetworkClassifier().fit(inputs, labels).predict([[0.5], [2.5]]).tolist()
            ['low', 'high']
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]


class NetworkKernel(SklearnKernel):
    """A network's infinite-width kernel, for scikit-learn's `GaussianProcessRegressor`.

    It does not scale inputs, and has no hyperparameters that scikit-learn fits. Multiply it by a
    `ConstantKernel` to fit its scale.

    Args:
        net: The network. Default: `ww.mlp()`.
        kind: "nngp" for the prior covariance, or "ntk" for the tangent kernel. Default: "nngp".

    Examples:
        >>> from sklearn.gaussian_process import GaussianProcessRegressor
        >>> from widthwise.sklearn import NetworkKernel
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> GaussianProcessRegressor(NetworkKernel(), alpha=0.1).fit(x, y).predict(x[:2]).round(3)
        array([ 0.904, -0.067])
    """

    def __init__(self, net: Sequential | None = None, kind: str = "nngp") -> None:
        self.net = net
        self.kind = kind

    def __call__(
        self, X: ArrayLike, Y: ArrayLike | None = None, eval_gradient: bool = False
    ) -> Float[np.ndarray, "n n2"] | tuple[Float[np.ndarray, "n n2"], Float[np.ndarray, "n n2 0"]]:
        """Compute the kernel matrix.

        Args:
            X: The first inputs, of shape (n, *features).
            Y: The second inputs, of shape (n2, *features). Default: `X`.
            eval_gradient: Whether to return the gradient too. Default: False.

        Returns:
            The matrix, of shape (n, n2). With `eval_gradient`, a tuple of the matrix and its empty
            gradient, of shape (n, n2, 0).

        Raises:
            WidthwiseError: If the network, `kind` or the inputs are invalid.

        Examples:
            >>> from widthwise.sklearn import NetworkKernel
            >>> x = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])
            >>> NetworkKernel()(x, x[:2]).shape
            (3, 2)
        """
        matrix = kernel(_resolve_network(self.net), X, Y, kind=self.kind)
        return (matrix, np.empty((*matrix.shape, 0))) if eval_gradient else matrix

    def diag(self, X: ArrayLike) -> Float[np.ndarray, " n"]:
        """Compute the diagonal of the kernel matrix, without its other entries.

        Args:
            X: The inputs, of shape (n, *features).

        Returns:
            K(x, x) for each input, of shape (n,).

        Raises:
            WidthwiseError: If the network, `kind` or the inputs are invalid.

        Examples:
            >>> from widthwise.sklearn import NetworkKernel
            >>> x = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])
            >>> NetworkKernel().diag(x).round(3)
            array([1.2, 1.2, 1.2])
        """
        net = _resolve_network(self.net)
        x = validate_inputs(net, X)
        return Kernel(net, x, self.kind).compute_diagonal(x)

    def is_stationary(self) -> bool:
        """Return False: a network's kernel is not a function of the inputs' difference alone.

        Examples:
            >>> from widthwise.sklearn import NetworkKernel
            >>> NetworkKernel().is_stationary()
            False
        """
        return False

    def __repr__(self) -> str:
        layers = ", ".join(type(layer).__name__ for layer in _resolve_network(self.net).layers)
        return f"NetworkKernel({layers}; {self.kind})"
