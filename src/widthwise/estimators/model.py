"""The fitted model: scaled data, hyperparameters chosen by evidence, and their posteriors."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from jaxtyping import Float, Shaped

from widthwise.core import archive, validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import Deadline
from widthwise.core.results import Prediction, compute_rms
from widthwise.datasets.schema import Schema
from widthwise.estimators import predictions as forecasts
from widthwise.estimators.finite_width import (
    INFERABLE_NAMES,
    METHODS,
    SCREENING_ROW_COUNT,
    TargetGroup,
    WidthFit,
    WidthSettings,
)
from widthwise.estimators.predictions import Calibration, Forecast, MonteCarloError
from widthwise.estimators.preprocessing import InputScaler, TargetScaler, Weights, choose_method
from widthwise.gp.noise import PointNoise, compute_row_scales, reshape_point_noise
from widthwise.inference import tuning
from widthwise.inference.ensemble import Ensemble, compute_gaussian_log_density, select_probe_rows
from widthwise.inference.posterior import Posterior, posterior
from widthwise.inference.saving import needs_newest_format, pack_posterior, unpack_posterior
from widthwise.kernels.store import StoredKernel
from widthwise.layers.inputs import Inputs, align_batches, as_inputs
from widthwise.layers.network import (
    Sequential,
    declare_parameters,
    require_compatible,
    validate_inputs,
    validate_network,
)

#: Format 4 adds masks, adjacency and weights. A model without those is written in format 3.
FORMAT_VERSION = 4
TUNING_FAILURE_MESSAGE = (
    "Tuning did not converge. The best settings that it found are used, and their evidence is at "
    "least that of the untuned network."
)
# The evidence of constant targets has no maximum, and every noise variance predicts them.
_CONSTANT_TARGET_NOISE = 1e-6
# The rounding error of a predictive variance, for standardised targets.
_MIN_VARIANCE = 1e-16

#: One noise variance for all targets, or one for each.
type Noise = float | Float[np.ndarray, "*outputs"]
type _Inputs = Shaped[np.ndarray, " n *features"] | Inputs


@dataclass(frozen=True, eq=False)
class ScaledProblem:
    """A network with fitted hyperparameters, and the training data in its units.

    Attributes:
        net: The network.
        x: The scaled inputs.
        y: The scaled targets.
        noise: The noise variance in the units of `y`.
        scaler: The map from the user's inputs to `x`.
        targets: The map between the user's targets and `y`.
        stored: The stored kernel of `x`, if there is one.
        has_converged: False if tuning ran and did not converge.
        free_names: The hyperparameters that the user did not fix, from `INFERABLE_NAMES`.
        weights: Each point's weight, by which its noise variance is divided.
    """

    net: Sequential
    x: _Inputs
    y: Float[np.ndarray, " n *outputs"]
    noise: Noise
    scaler: InputScaler
    targets: TargetScaler
    stored: StoredKernel | None = None
    has_converged: bool = True
    free_names: tuple[str, ...] = ()
    weights: Weights = None

    @property
    def unscaled_noise(self) -> Noise:
        """The noise variance in the user's units, for each target where their scales differ."""
        return self.noise * self.targets.scale**2

    @property
    def ensemble_noise_factor(self) -> float:
        """The ratio of the sampler's noise variance to that of a point of weight 1."""
        return 1.0 if self.weights is None else compute_row_scales(1 / self.weights)[0]

    def compute_point_noise(self, noise: float) -> PointNoise:
        """Return the training points' noise variances, given that of a point of weight 1."""
        return noise if self.weights is None else noise / self.weights


def prepare_problem(
    net: Sequential,
    x: _Inputs,
    y: np.ndarray,
    *,
    task: str,
    preprocess: str | None = None,
    noise: float | None = None,
    fixed: Collection[str] = (),
    tune: bool = False,
    seed: int = 0,
    stored: StoredKernel | None = None,
    shared_noise: bool = False,
    weights: Weights = None,
) -> ScaledProblem:
    """Scale the training data, and fit the network's free hyperparameters by evidence.

    Args:
        net: The network.
        x: The inputs, in the user's units.
        y: The targets or the labels.
        task: "regression" or "classification".
        preprocess: One of `preprocessing.METHODS`. Default: chosen by the shape of `x`.
        noise: The noise variance in the user's units. Default: fitted.
        fixed: The hyperparameters to keep, as in `ww.tune`.
        tune: Whether to fit all hyperparameters, not only the readout's scale and the noise.
        seed: The seed of the rows that hyperparameters are fitted to.
        stored: The stored kernel of the scaled inputs.
        shared_noise: Whether all targets of a regression get one scale and one noise, as training
            one finite network requires. Default: each target gets its own.
        weights: Each point's positive weight, by which its noise variance is divided. Default: 1.
    """
    net = validate_network(net)
    scaler = InputScaler.fit(choose_method(net, x, preprocess), x, weights)
    fixed = tuning.validate_fixed(net, fixed)
    if task == "classification":
        targets = TargetScaler.fit_classification(y)
    else:
        # A given noise variance is the same for every target only if they share a scale.
        targets = TargetScaler.fit_regression(y, noise is not None, weights)
    if noise is not None:
        noise = validation.validate_non_negative("noise", noise) / float(targets.scale) ** 2
    x, y = scaler(x), targets.encode(y)
    initial_noise = _CONSTANT_TARGET_NOISE if noise is None else noise
    problem = ScaledProblem(net, x, y, initial_noise, scaler, targets, stored)
    problem = replace(problem, free_names=list_free_names(noise, fixed), weights=weights)
    if not y.any():
        return problem

    factors = None if weights is None else 1 / weights
    search = tuning.TuningProblem(x, y, noise, fixed, seed, stored, factors)
    tuned = tuning.tune_problem(net, search, None, Deadline()) if tune else None
    problem = replace(problem, has_converged=tuned is None or tuned.converged)
    has_several_targets = task == "regression" and y[0].size > 1
    if has_several_targets and not shared_noise and (noise is None or not search.is_scale_fixed):
        # Tuning assumes one noise. With separate ones, its network may be worse than the given one.
        return _fit_per_target_settings(problem, search, [tuned.net, net] if tuned else [net])
    # All targets share one readout scale and one noise variance.
    net, noise = (tuned.net, float(tuned.noise)) if tuned else search.fit_readout_and_noise(net)
    return replace(problem, net=net, noise=noise)


def prepare_pilot_problem(
    net: Sequential, x: _Inputs, y: np.ndarray, **options: Any
) -> ScaledProblem:
    """Return an approximation of `prepare_problem`, with everything fitted to a few rows."""
    rows = select_probe_rows(np.arange(len(x)), SCREENING_ROW_COUNT, 0)
    if options["task"] == "classification":
        rows = np.union1d(rows, np.unique(y, return_index=True)[1])
    problem = prepare_problem(net, x[rows], y[rows], **options)
    return replace(problem, x=problem.scaler(x), y=problem.targets.encode(y))


def list_free_names(noise: float | None, fixed: Collection[str]) -> tuple[str, ...]:
    """Return the hyperparameters to infer at a finite width, given the user's options."""
    given = {*fixed} if noise is None else {*fixed, "noise"}
    return tuple(name for name in INFERABLE_NAMES if name not in given)


def _fit_per_target_settings(
    problem: ScaledProblem, search: tuning.TuningProblem, candidates: list[Sequential]
) -> ScaledProblem:
    """Return the problem with the best of `candidates`, and a scale and a noise for each target."""
    fits = [(net, search.build_evidence(net).fit_target_settings()) for net in candidates]
    net, (scales, noise_ratios, _) = max(fits, key=lambda fit: fit[1].log_evidence)
    # The network gets the median scale, and each target's units absorb the remaining factor.
    median_scale, shape = float(np.median(scales)), problem.y.shape[1:]
    factors = np.sqrt(scales / median_scale).reshape(shape)
    net, noise = net.with_readout_scale(median_scale), median_scale * noise_ratios.reshape(shape)
    targets = replace(problem.targets, scale=problem.targets.scale * factors)
    return replace(problem, net=net, y=problem.y / factors, noise=noise, targets=targets)


@dataclass(frozen=True, eq=False)
class Model:
    """A fitted problem, which takes inputs and gives predictions in the user's units.

    Targets with equal noise form a group. Groups are in order of increasing noise.

    Attributes:
        problem: The network, the scaled data and the scalers.
        calibration: The map from outputs to probabilities, or None for a regression.
        schema: The map from a table's columns to inputs, if the data came from a table.
        settings: The options of the finite width, or None at infinite width.
        fits: Each group's fit at that width.
        known_posteriors: The groups' posteriors by index, as far as they have been computed.
    """

    problem: ScaledProblem
    calibration: Calibration | None = None
    schema: Schema | None = None
    settings: WidthSettings | None = None
    fits: Sequence[WidthFit] = ()
    known_posteriors: dict[int, Posterior] = field(default_factory=dict)

    @classmethod
    def fit(cls, problem: ScaledProblem, schema: Schema | None = None, seed: int = 0) -> Self:
        """Compute the problem's posteriors, and calibrate a classifier on rows drawn by `seed`."""
        first = (model := cls(problem, schema=schema)).posteriors[0]
        is_regression = problem.targets.classes is None
        calibration = None if is_regression else Calibration.fit(first, seed, problem.weights)
        # The posterior has copied the inputs. Referring to its copy frees the original.
        problem = replace(problem, x=_reshape_values(first.x, problem.x.shape[1:]))
        return replace(model, problem=problem, calibration=calibration)

    @property
    def posteriors(self) -> list[Posterior]:
        """Each group's posterior at infinite width."""
        return [self._get_posterior(i) for i in range(len(_group_targets(self.problem.noise)))]

    @property
    def method(self) -> str:
        """The method of the predictions, which is one of `finite_width.METHODS`."""
        return min((fit.method for fit in self.fits), key=METHODS.index, default="gp")

    @property
    def ensembles(self) -> list[Ensemble]:
        """The ensembles of the groups that were sampled."""
        return [fit.ensemble for fit in self.fits if fit.ensemble is not None]

    @property
    def inferred_problem(self) -> ScaledProblem:
        """The problem with the posterior's hyperparameters, where the sampler inferred them.

        The noise is each group's posterior mean. The network has the posterior medians of the
        first group that was sampled.
        """
        problem = self.problem
        if not self.ensembles:
            return problem
        noise = np.array(problem.noise)
        for fit, (_, index) in zip(self.fits, _group_targets(problem.noise), strict=True):
            if fit.ensemble is not None and "noise" in problem.free_names:
                noise[None][index] = (
                    fit.ensemble.members.noise.mean() / problem.ensemble_noise_factor
                )
        return replace(problem, net=self.ensembles[0].median_net, noise=noise[()])

    def fit_width(self, settings: WidthSettings | None) -> Self:
        """Return the model at another width, which is infinite for None. This may sample."""
        if settings is None:
            return replace(self, settings=None, fits=())
        groups = self._list_groups()
        fits = [group.fit_width(settings.split_time_limit(len(groups))) for group in groups]
        return replace(self, settings=settings, fits=fits)

    def estimate_width_seconds(self, settings: WidthSettings, test_count: int) -> float:
        """Return the time of `fit_width` and of a prediction. It factorises no large kernel."""
        groups = self._list_groups()
        settings = settings.split_time_limit(len(groups))
        return sum(group.estimate_seconds(settings, test_count) for group in groups)

    def estimate_prediction_seconds(self, test_count: int) -> float:
        """Return the time that the fitted width adds to a prediction at `test_count` points."""
        if self.settings is None:
            return 0.0
        pairs = zip(self._list_groups(), self.fits, strict=True)
        return sum(
            g.estimate_prediction_seconds(f.method, self.settings, test_count) for g, f in pairs
        )

    def predict_mean(self, x: _Inputs) -> Float[np.ndarray, " n *outputs"]:
        """Return a regression's mean, at infinite width without the cost of its variance."""
        if self.settings is not None:
            return cast(forecasts.RegressionForecast, self.predict(x)).mean
        x = self.problem.scaler(x)
        means = [post.mean(x) for post in self.posteriors]
        return self.problem.targets.decode(_merge_targets(means, self.problem.noise))

    def predict(self, x: _Inputs, y: np.ndarray | None = None) -> Forecast:
        """Return the forecast at `x`. A regression's has the log density of `y`, if it is given."""
        problem, x = self.problem, self.problem.scaler(x)
        if self.calibration is not None:
            if self.settings is None:
                return self._classify_outputs(self.posteriors[0].mean(x), None)
            y = None
        if y is not None:
            forecasts.require_same_shape(y, (len(x), *problem.y.shape[1:]))
            y = (y - problem.targets.shift) / problem.targets.scale
        predictions, log_densities = [], []
        for group_index, (_, index) in enumerate(_group_targets(problem.noise)):
            prediction, log_density = self._predict_group(
                group_index, x, None if y is None else np.nan_to_num(y[index], posinf=0, neginf=0)
            )
            predictions.append(prediction)
            log_densities.append(log_density)
        forecast = self.create_forecast(*predictions)
        if y is None:
            return forecast
        log_density = _merge_targets(log_densities, problem.noise) - np.log(problem.targets.scale)
        return replace(cast(forecasts.RegressionForecast, forecast), log_density=log_density)

    def create_forecast(self, *predictions: Prediction) -> Forecast:
        """Convert one prediction for each group to the user's units."""
        targets, noise = self.problem.targets, self.problem.noise
        mean = _merge_targets([part.mean for part in predictions], noise)
        errors = _merge_targets([part.mean_error for part in predictions], noise)
        error = None
        if self.settings is not None:
            deviation = compute_rms([compute_rms(np.sqrt(part.variance)) for part in predictions])
            relative = compute_rms([compute_rms(part.mean_error) for part in predictions])
            error = MonteCarloError(
                compute_rms(targets.scale * errors), relative / (deviation or 1)
            )
        if self.calibration is not None:
            return self._classify_outputs(mean, error)
        variance = _merge_targets(list(map(_compute_predictive_variance, predictions)), noise)
        mean, std = targets.decode(mean), targets.scale * np.sqrt(variance)
        mean_error = None if error is None else targets.scale * errors
        return forecasts.RegressionForecast(mean, std, error, mean_error)

    def _list_groups(self) -> list[TargetGroup]:
        problem = self.problem
        net, x = problem.net, validate_inputs(problem.net, problem.x)
        return [
            TargetGroup(
                net,
                x,
                problem.y[index],
                problem.compute_point_noise(noise),
                problem.free_names,
                partial(self._get_posterior, i),
            )
            for i, (noise, index) in enumerate(_group_targets(problem.noise))
        ]

    def _get_posterior(self, group_index: int) -> Posterior:
        if group_index not in self.known_posteriors:
            problem = self.problem
            noise, index = _group_targets(problem.noise)[group_index]
            y = problem.y[index]
            variances = reshape_point_noise(problem.compute_point_noise(noise), y)
            post = posterior(problem.net, problem.x, y, noise=variances, kernel=problem.stored)
            self.known_posteriors[group_index] = post
        return self.known_posteriors[group_index]

    def _predict_group(
        self, group_index: int, x: _Inputs, y: np.ndarray | None
    ) -> tuple[Prediction, Any]:
        """Return a group's prediction, and the log density of its scaled targets `y` or None."""
        get_posterior, log_density = partial(self._get_posterior, group_index), None
        if self.settings is None:
            prediction = get_posterior().predict(x)
        else:
            x, settings = validate_inputs(self.problem.net, x), self.settings
            fit, settings = self.fits[group_index], settings.split_time_limit(len(self.fits))
            if fit.ensemble is not None:
                # A new observation has the weight 1.
                ensemble = fit.ensemble.scale_noise(1 / self.problem.ensemble_noise_factor)
                fit, x = replace(fit, ensemble=ensemble), self._pad_like_training(x)
            prediction, log_density = fit.predict(get_posterior, x, y, settings)
        if self.problem.weights is not None and (self.settings is None or fit.ensemble is None):
            prediction = replace(
                prediction, noise=_group_targets(self.problem.noise)[group_index][0]
            )
        if y is not None and log_density is None:
            # Without noise, the variance at a training point is 0.
            variance = np.maximum(_compute_predictive_variance(prediction), _MIN_VARIANCE)
            log_density = compute_gaussian_log_density(y - prediction.mean, variance)
        return prediction, log_density

    def _pad_like_training(self, x: _Inputs) -> Any:
        """Return validated inputs in a shape that the sampled networks' parameters fit."""
        net, widths = self.problem.net, cast(WidthSettings, self.settings).widths
        # Only the shapes and the structure of the training inputs are read.
        row = as_inputs(self.problem.x[:1])
        example = validate_inputs(net, replace(row, x=np.zeros(row.shape)))
        require_compatible(net, "x_test", x, example)
        padded = align_batches(x, example)[0]
        shapes = padded.shape[1:], example.shape[1:]
        actual, expected = (declare_parameters(net, shape, widths, 1) for shape in shapes)
        if actual != expected:
            raise WidthwiseError(
                f"The sampled networks have weights for each position of inputs of shape "
                f"{shapes[1]}, but x_test has rows of shape {shapes[0]}. Pad the training inputs "
                "to that length, and fit again."
            )
        return padded

    def _classify_outputs(self, outputs: np.ndarray, error: MonteCarloError | None) -> Forecast:
        assert self.problem.targets.classes is not None and self.calibration is not None
        probabilities = np.exp(self.calibration.compute_log_probabilities(outputs))
        return forecasts.ClassificationForecast(self.problem.targets.classes, probabilities, error)

    def save(self, path: Path) -> None:
        """Write the model as a posterior's file with the scalers, further posteriors and fits."""
        scaler, targets = self.problem.scaler, self.problem.targets
        notes, arrays = pack_posterior(self.posteriors[0])
        for index, post in enumerate(self.posteriors[1:], 1):
            arrays |= pack_posterior(post, _get_array_prefix(index))[1]
        notes |= {
            "target_noise": np.asarray(self.problem.noise).tolist(),
            "shape": self.problem.x.shape[1:],
            "preprocess": scaler.method,
            "calibration": self.calibration,
            "classes": None if targets.classes is None else targets.classes.tolist(),
            "table": self.schema and self.schema.describe(),
            "free": self.problem.free_names,
            "width": self.settings and asdict(self.settings),
            "fits": [],
        }
        for index, fit in enumerate(self.fits):
            fit_notes, fit_arrays = fit.pack(_get_ensemble_prefix(index))
            notes["fits"].append(fit_notes)
            arrays |= fit_arrays
        arrays |= {"x_shift": scaler.shift, "x_factor": scaler.factor}
        arrays |= {"y_shift": targets.shift, "y_scale": targets.scale}
        if scaler.is_positionwise:
            notes["positionwise"] = True
        if self.problem.weights is not None:
            arrays["weights"] = self.problem.weights
        is_newest = needs_newest_format(self.posteriors[0]) or "weights" in arrays
        archive.write_archive(path, "model", FORMAT_VERSION if is_newest else 3, notes, arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a model that `save` wrote, in this format or an older one."""
        with archive.open_archive(path, "model", FORMAT_VERSION) as arrays:
            notes = arrays.notes
            # Format 1 has one noise variance for all targets.
            noise = np.array(notes.get("target_noise", notes["noise"]))[()]
            posteriors = [
                unpack_posterior(notes | {"noise": value}, arrays, prefix=_get_array_prefix(index))
                for index, (value, _) in enumerate(_group_targets(noise))
            ]
            classes = None if notes["classes"] is None else np.array(notes["classes"])
            problem = ScaledProblem(
                validate_network(posteriors[0].net),
                _reshape_values(posteriors[0].x, notes["shape"]),
                _merge_targets([post.y for post in posteriors], noise),
                noise,
                InputScaler(
                    notes["preprocess"],
                    arrays["x_shift"],
                    arrays["x_factor"],
                    "positionwise" in notes,
                ),
                TargetScaler(arrays["y_shift"], arrays["y_scale"], classes),
                # Formats 1 and 2 do not say which hyperparameters the user fixed, so all are kept.
                free_names=tuple(notes.get("free", ())),
                weights=arrays.get("weights"),
            )
            calibration = None if classes is None else Calibration(*notes["calibration"])
            schema = notes["table"] and Schema.from_description(notes["table"])
            width = notes.get("width")
            settings = width and WidthSettings(**width | {"widths": tuple(width["widths"])})
            fits = [
                WidthFit.unpack(fit_notes, arrays, _get_ensemble_prefix(index), posteriors[index])
                for index, fit_notes in enumerate(notes.get("fits", ()))
            ]
            return cls(problem, calibration, schema, settings, fits, dict(enumerate(posteriors)))


def _reshape_values(x: _Inputs, shape: Sequence[int]) -> Any:
    """Return arranged inputs with the user's `shape` of a row."""
    return replace(x, x=x.x.reshape(-1, *shape)) if isinstance(x, Inputs) else x.reshape(-1, *shape)


def _get_array_prefix(posterior_index: int) -> str:
    return f"{posterior_index}/" if posterior_index else ""


def _get_ensemble_prefix(group_index: int) -> str:
    return f"{_get_array_prefix(group_index)}ensemble/"


def _compute_predictive_variance(prediction: Prediction) -> Float[np.ndarray, " n *outputs"]:
    """Return the variance of a new observation, with the squared error of the estimated mean."""
    assert prediction.noise is not None
    return prediction.variance + prediction.noise + prediction.mean_error**2


def _group_targets(noise: Noise) -> list[tuple[float, Any]]:
    """Return each distinct noise variance, with the index that selects its targets from `y`."""
    if np.ndim(noise) == 0:
        return [(float(noise), ...)]
    return [(value, (slice(None), noise == value)) for value in np.unique(noise).tolist()]


def _merge_targets(parts: list[np.ndarray], noise: Noise) -> Float[np.ndarray, " n *outputs"]:
    """Return the array in `y`'s shape, from its part for each group of `_group_targets`."""
    if np.ndim(noise) == 0:
        return parts[0]
    merged = np.empty((len(parts[0]), *np.shape(noise)))
    for part, (_, index) in zip(parts, _group_targets(noise), strict=True):
        merged[index] = part
    return merged
