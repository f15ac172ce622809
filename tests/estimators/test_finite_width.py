"""The estimators and the commands at a finite width, which sample once and keep the networks."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.base import clone

import widthwise as ww
from tests.cli.helpers import read_csv, run_command, run_for_error, run_for_summary, write_csv
from tests.helpers import (
    assert_within_errors,
    draw_normal,
    estimate_by_importance_sampling,
    mark_unconverged,
)
from widthwise.core.archive import read_archive, write_archive
from widthwise.estimators.finite_width import TargetGroup, WidthFit
from widthwise.estimators.model import Model
from widthwise.sklearn import NetworkClassifier, NetworkRegressor


def draw_data(row_count, seed):
    """Return a target with one relevant feature of six, and a noise variance of 4."""
    x = draw_normal(row_count, 6, seed=seed)
    return x, 100 + 20 * np.abs(x[:, 0]) + 2 * draw_normal(row_count, seed=seed + 1)


(X, Y), (X_TEST, Y_TEST) = draw_data(60, 0), draw_data(200, 2)
TABLE = "train.csv", "--target", "y"
#: All fits have these options, so that they share their compiled code.
WIDTH, FINITE = 8, ("--width", 8, "--rtol", 0.2)


def write_table(path, x, y):
    write_csv(path, **dict(zip("abcdef", x.T, strict=True)), y=y)


def forbid_sampling(monkeypatch):
    for name in ("sample", "sample_networks"):
        monkeypatch.setattr(f"widthwise.mcmc.api.{name}", None)


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table("train.csv", X, Y)
    write_table("test.csv", X_TEST, Y_TEST)


@pytest.fixture(scope="module", autouse=True)
def limit_sampling_budget():
    """Stop every run after a small number of operations, which unlike a timeout is reproducible."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("widthwise.mcmc.sampler._INFERENCE_FLOPS_RANGE", (5e10, 5e10))
        patch.setattr("widthwise.mcmc.sampler.DEFAULT_MAX_FLOPS", 1e11)
        yield


@pytest.fixture(scope="module")
def regressor():
    return NetworkRegressor(width=WIDTH, rtol=0.2).fit(X, Y)


def test_a_narrow_network_beats_the_gp_and_infers_the_noise(regressor):
    limit = NetworkRegressor().fit(X, Y)
    assert (regressor.method_, limit.method_) in [("sampler", "gp"), ("ensemble of chains", "gp")]
    finite, infinite = (m.predict_log_density(X_TEST, Y_TEST).mean() for m in (regressor, limit))
    assert finite > infinite + 0.3
    mean, std = regressor.predict(X_TEST, return_std=True)
    assert np.mean(np.abs(mean - Y_TEST) < 1.96 * std) > 0.85
    assert 2 < regressor.noise_ < 8
    assert regressor.net_.layers[0].weight_var != limit.net_.layers[0].weight_var


def test_predictions_need_neither_the_sampler_nor_the_training_data(regressor, monkeypatch):
    forbid_sampling(monkeypatch)
    expected, restored = regressor.predict(X_TEST), pickle.loads(pickle.dumps(regressor))
    restored._model.problem.x[:] = np.nan
    restored._model.known_posteriors.clear()
    assert np.array_equal(restored.predict(X_TEST), expected)
    np.testing.assert_allclose(restored.predict(X_TEST[5:6]), expected[5:6], rtol=1e-13)
    assert clone(regressor).get_params()["rtol"] == 0.2


def test_the_density_integrates_to_one_with_the_predicted_moments(regressor):
    (mean,), (std,) = regressor.predict(X_TEST[:1], return_std=True)
    grid = mean + std * np.linspace(-12, 12, 250)
    density = np.exp(regressor.predict_log_density(np.repeat(X_TEST[:1], 250, axis=0), grid))
    total, first, second = (np.trapezoid(density * (grid - mean) ** k, grid) for k in range(3))
    error = regressor._model.predict(X_TEST[:1]).mean_error[0]
    assert (total, first) == pytest.approx((1, 0), abs=1e-3)
    assert error > 0 and second + error**2 == pytest.approx(std**2, rel=error**2 / std**2 / 2)


def test_the_density_at_infinite_width_is_gaussian_in_each_targets_units():
    y, y_test = np.c_[Y, 1e3 * X[:, 1]], np.c_[Y_TEST, 1e3 * X_TEST[:, 1]]
    model = NetworkRegressor().fit(X, y)
    expected = norm.logpdf(y_test, *model.predict(X_TEST, return_std=True))
    np.testing.assert_allclose(model.predict_log_density(X_TEST, y_test), expected)
    with pytest.raises(ww.WidthwiseError, match="shape"):
        model.predict_log_density(X_TEST, Y_TEST)


def test_fixed_hyperparameters_give_the_posterior_of_importance_sampling():
    x, x_test, y = X[:5, :2], X_TEST[:3, :2], Y[:5]
    options = {"fixed": ["weight_var", "bias_var", "readout_var"], "preprocess": "none"}
    model = NetworkRegressor(width=3, noise=0.3 * y.var(), **options).fit(x, y)
    assert (model.net_, model.method_) == (ww.mlp(), "sampler")
    assert model.noise_ == pytest.approx(0.3 * y.var())
    scaled = (y - y.mean()) / y.std()
    truth = estimate_by_importance_sampling(ww.mlp(), x, scaled, x_test, width=3, noise=0.3)
    forecast = model._model.predict(x_test)
    assert_within_errors(
        forecast.mean, forecast.mean_error, y.mean() + y.std() * truth.mean, sigmas=5
    )
    np.testing.assert_allclose(forecast.std**2, y.var() * (truth.variance + 0.3), rtol=0.2)


def test_a_wide_network_uses_first_order_and_never_samples(monkeypatch):
    forbid_sampling(monkeypatch)
    fitted = run_for_summary("fit", *TABLE, "--width", 10**6, "--save", "model.npz")
    loaded = run_for_summary("predict", "test.csv", "--model", "model.npz")
    assert fitted["method"] == loaded["method"] == "first order" and loaded["width"] == 10**6
    assert loaded["rmse"] == pytest.approx(loaded["gp_rmse"], rel=1e-3)


def test_a_saved_model_keeps_its_networks(monkeypatch):
    arguments = *TABLE, *FINITE, "--test", "test.csv"
    direct = run_for_summary("predict", *arguments, "--out", "direct.csv", "--save", "model.npz")
    forbid_sampling(monkeypatch)
    for options in [(), FINITE]:
        saved = "predict", "test.csv", "--model", "model.npz", *options
        loaded = run_for_summary(*saved, "--out", "later.csv")
        assert read_csv("later.csv") == read_csv("direct.csv")
        for key in ("width", "method", "noise", "network", "inferred", "log_density", "gp_rmse"):
            assert loaded[key] == direct[key]
    limit = run_for_summary("predict", "test.csv", "--model", "model.npz", "--width", "infinite")
    assert (limit["method"], limit["log_density"]) == ("gp", direct["gp_log_density"])
    assert direct["inferred"] == ["noise", "readout_var", "weight_var", "bias_var"]
    assert direct["fitted_by_evidence"] == []
    assert direct["log_density"] > direct["gp_log_density"] and direct["noise"] != limit["noise"]


def test_a_model_of_format_2_opens_and_keeps_its_hyperparameters():
    expected = run_for_summary("fit", *TABLE, "--save", "model.npz")
    notes, arrays = read_archive("model.npz", "model", 3)
    notes = {key: value for key, value in notes.items() if key not in ("free", "width", "fits")}
    write_archive(Path("model.npz"), "model", 2, notes, arrays)
    assert run_for_summary("predict", "test.csv", "--model", "model.npz")["method"] == "gp"
    summary = run_for_summary("predict", "test.csv", "--model", "model.npz", *FINITE)
    assert (summary["inferred"], summary["noise"]) == ([], expected["noise"])


def test_unconverged_chains_are_named_and_their_error_is_in_the_interval(monkeypatch, tmp_path):
    mark_unconverged(monkeypatch)
    files = "--out", "out.csv", "--report", "report.html", "--save", "model.npz"
    result = run_command("predict", *TABLE, *FINITE, "--test", "test.csv", *files, "--json")
    summary, table = json.loads(result.out), read_csv("out.csv")
    assert (summary["method"], summary["converged"]) == ("ensemble of chains", False)
    assert "not fixed" in result.err and "R-hat is 2" in summary["notes"][-1]
    assert "By ensemble of chains at width 8" in (tmp_path / "report.html").read_text()
    model = Model.load(tmp_path / "model.npz")
    raw, _ = model.ensembles[0].predict(model.problem.scaler(X_TEST))
    mean, error, upper = (np.float64(table[name]) for name in ("mean", "mean_error", "upper"))
    np.testing.assert_allclose(error, Y.std() * raw.mean_error)
    variance = Y.var() * raw.variance + summary["noise"] + error**2
    np.testing.assert_allclose(upper - mean, 1.959964 * np.sqrt(variance), rtol=1e-6)
    assert 0 < summary["monte_carlo_error"] == pytest.approx(np.sqrt(np.mean(error**2)))
    text = run_command("predict", "test.csv", "--model", "model.npz").out
    for expected in ("ensemble of chains", "Monte Carlo error", "log density", "(GP: "):
        assert expected in text


def test_each_target_has_its_own_sampled_noise():
    y = np.c_[Y, 50 * X[:, 1] + 40 * draw_normal(60, seed=5)]
    model = NetworkRegressor(width=WIDTH, rtol=0.2).fit(X, y)
    np.testing.assert_allclose(np.sqrt(model.noise_), [2, 40], rtol=0.5)
    assert model.score(X_TEST, np.c_[Y_TEST, 50 * X_TEST[:, 1]]) > 0.85


def test_the_classifier_samples_once(monkeypatch):
    model = NetworkClassifier(width=WIDTH, noise=0.1, rtol=0.2)
    model.fit(X, np.where(Y > 114, "far", "near"))
    forbid_sampling(monkeypatch)
    assert model.method_ in ("sampler", "ensemble of chains")
    assert model.score(X_TEST, np.where(Y_TEST > 114, "far", "near")) > 0.75


def test_max_seconds_is_shared_by_the_groups_of_targets(monkeypatch):
    limits = []

    def record_limit(group, settings):
        limits.append(settings.max_seconds)
        return WidthFit("gp")

    monkeypatch.setattr(TargetGroup, "fit_width", record_limit)
    y = np.c_[X[:, 0], draw_normal(60, seed=5)]
    NetworkRegressor(width=WIDTH, max_seconds=10).fit(X, y)
    assert limits == [5, 5]


def test_constant_targets_are_not_sampled(monkeypatch):
    forbid_sampling(monkeypatch)
    assert np.all(NetworkRegressor(width=WIDTH).fit(X, np.full(60, 3.0)).predict(X_TEST) == 3)


def test_a_dry_run_includes_the_samplers_estimate_only_if_it_samples(monkeypatch):
    forbid_sampling(monkeypatch)
    monkeypatch.setattr("widthwise.mcmc.api.estimate_sampling_seconds", lambda *_, **__: 1e5)
    command = "fit", *TABLE, "--save", "model.npz", "--dry-run", "--width"
    narrow, wide = (run_for_summary(*command, n)["estimated_seconds"] for n in (WIDTH, 10**6))
    assert wide < 1e3 and narrow == pytest.approx(1e5, rel=0.01)


@pytest.mark.parametrize("name", ["rtol", "max_seconds"])
def test_limits_must_be_positive(name):
    with pytest.raises(ww.WidthwiseError, match=name):
        NetworkRegressor(width=WIDTH, **{name: 0}).fit(X, Y)
    option = f"--{name.replace('_', '-')}"
    assert option in run_for_error("fit", *TABLE, "--save", "model.npz", option, -1)
