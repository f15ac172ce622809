"""Fitting the settings of a model, with one target or several, and saving it."""

import json

import numpy as np
import pytest
from scipy.optimize import OptimizeResult
from sklearn.exceptions import ConvergenceWarning

import widthwise as ww
from tests.cli.helpers import read_csv, run_command, run_for_summary, write_csv
from tests.helpers import draw_normal
from widthwise.sklearn import NetworkRegressor

X, X_TEST = draw_normal(60, 3), draw_normal(9, 3, seed=1)
Y = np.abs(X[:, 0]) + 0.1 * draw_normal(60, seed=2)


@pytest.mark.parametrize("frequency", [16, 30])
def test_tuning_is_never_worse_than_its_start(frequency):
    x, x_test = np.linspace(0, 1, 60)[:, None], np.linspace(0, 1, 333)[:, None]
    y = np.sin(frequency * x[:, 0]) + 0.1 * draw_normal(60, seed=1)
    plain, tuned = (NetworkRegressor(tune=tune).fit(x, y) for tune in (False, True))
    before, after = (model._model.posteriors[0].log_evidence for model in (plain, tuned))
    assert after > before + 10
    assert tuned.score(x_test, np.sin(frequency * x_test[:, 0])) > 0.98


def test_a_failed_search_is_reported_by_every_interface(monkeypatch, tmp_path):
    def stop_immediately(function, start, **options):
        return OptimizeResult(x=start)

    monkeypatch.setattr("widthwise.inference.tuning.minimize", stop_immediately)
    x = np.linspace(0, 1, 60)
    y = np.sin(30 * x) + 0.1 * draw_normal(60)
    assert not ww.tune(ww.mlp(), (x - x.mean()) / x.std(), y).converged
    with pytest.warns(ConvergenceWarning, match="Tuning did not converge"):
        NetworkRegressor(tune=True).fit(x[:, None], y)
    table = write_csv(tmp_path / "table.csv", x=x, y=y)
    outcome = run_command(
        "fit", table, "--target", "y", "--tune", "--json", "--save", tmp_path / "model"
    )
    assert "Tuning did not converge" in outcome.err
    assert json.loads(outcome.out)["tuning_converged"] is False


@pytest.mark.parametrize("y", [Y, np.ones(60)], ids=["varying", "constant"])
def test_an_unknown_fixed_name_is_rejected(y):
    with pytest.raises(ww.WidthwiseError, match=r"fixed.*readout_var.*'readout'"):
        NetworkRegressor(fixed=["readout"]).fit(X, y)


def draw_two_targets(row_count, seed):
    x = draw_normal(row_count, 3, seed=seed)
    signal = np.c_[x[:, 0] * x[:, 1], np.sin(x[:, 2])]
    return x, signal + [1, 0.02] * draw_normal(row_count, 2, seed=seed + 1)


@pytest.mark.parametrize("tune", [False, True])
def test_each_target_has_its_own_noise(tune):
    model, (x_test, y_test) = NetworkRegressor(tune=tune), draw_two_targets(2000, seed=2)
    mean, std = model.fit(*draw_two_targets(400, seed=0)).predict(x_test, return_std=True)
    assert np.sqrt(model.noise_[0]) == pytest.approx(1, rel=0.15) and model.noise_[1] < 0.03**2
    assert np.median(std[:, 1]) < 0.07
    np.testing.assert_allclose(np.mean(np.abs(mean - y_test) < 1.96 * std, axis=0), 0.95, atol=0.04)


@pytest.mark.parametrize("options", [{}, {"noise": 0.01}, {"noise": 0}, {"fixed": ["readout_var"]}])
def test_several_targets_are_predicted_as_each_is_alone(options):
    x, y = draw_two_targets(150, seed=0)
    y = np.c_[y, 30 * y[:, 0]]
    mean, std = NetworkRegressor(**options).fit(x, y).predict(X_TEST, return_std=True)
    for column in range(3):
        alone = NetworkRegressor(**options).fit(x, y[:, column]).predict(X_TEST, return_std=True)
        assert np.all(np.abs(mean[:, column] - alone[0]) < 0.1 * alone[1])
        np.testing.assert_allclose(std[:, column], alone[1], rtol=0.1)


def test_a_saved_model_keeps_each_targets_noise(tmp_path):
    (x, y), model = draw_two_targets(100, seed=0), tmp_path / "model.npz"
    table = write_csv(tmp_path / "table.csv", a=x[:, 0], b=x[:, 1], c=x[:, 2], u=y[:, 0], v=y[:, 1])
    fitted = run_for_summary("fit", table, "--target", "u,v", "--save", model)
    loaded = run_for_summary("predict", table, "--model", model, "--out", tmp_path / "out.csv")
    assert loaded["noise"] == fitted["noise"] and fitted["noise"][0] > 100 * fitted["noise"][1]
    columns = read_csv(tmp_path / "out.csv")
    for name, expected in zip(
        ("mean", "std"), NetworkRegressor().fit(x, y).predict(x, True), strict=True
    ):
        actual = np.float64([columns[f"u_{name}"], columns[f"v_{name}"]]).T
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)
