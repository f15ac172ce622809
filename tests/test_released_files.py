"""Files that an earlier release stored still open, and give the results that they gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import widthwise as ww
from tests.cli.helpers import read_csv, run_for_summary

RELEASED = Path(__file__).parent / "released" / "format-1"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
X, Y, X_TEST = (np.array(EXPECTED[name]) for name in ("x", "y", "x_test"))
NET = ww.mlp(2, "erf", weight_var=1.5, bias_var=0.1)


@pytest.fixture(autouse=True)
def copy_released_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


def assert_released_posterior(post):
    expected, prediction = EXPECTED["posterior"], post.predict(X_TEST)
    np.testing.assert_allclose(prediction.mean, expected["mean"], rtol=1e-9)
    np.testing.assert_allclose(prediction.variance, expected["variance"], rtol=1e-9)
    assert post.log_evidence == pytest.approx(expected["log_evidence"], rel=1e-9)


@pytest.mark.parametrize("net", [None, NET])
def test_a_released_posterior_loads(net):
    assert_released_posterior(ww.load("posterior.npz", net=net))


def test_a_released_model_predicts_on_the_command_line():
    run_for_summary("predict", "new.csv", "--model", "model.npz", "--out", "out.csv")
    actual, expected = read_csv("out.csv"), read_csv("model-predictions.csv")
    for name, cells in expected.items():
        np.testing.assert_allclose(np.float64(actual[name]), np.float64(cells), rtol=1e-9)


def test_a_released_store_opens_and_resumes():
    stored = ww.open_kernel("kernel.zarr")
    assert np.array_equal(stored, EXPECTED["kernel"])
    assert_released_posterior(ww.posterior(stored, X, Y, noise=0.1))
    Path("kernel.zarr/test_seals/c/0/0").unlink()
    resumed = ww.store_kernel(NET, X, X_TEST, path="kernel.zarr")
    assert_released_posterior(ww.posterior(NET, X, Y, noise=0.1, kernel=resumed))


@pytest.mark.parametrize("name", ["sample", "train"])
def test_a_released_checkpoint_resumes(name):
    method, expected = getattr(ww, name), EXPECTED[name]
    options = expected["arguments"] | {"checkpoint": f"{name}-checkpoint.npz"}
    finished = method(ww.mlp(), X, Y, X_TEST, **options)
    assert finished.steps == expected["steps"]
    np.testing.assert_allclose(finished.mean, expected["mean"], rtol=1e-9)
    options |= {"rtol": None, "steps": 2 * finished.steps}
    extended = method(ww.mlp(), X, Y, X_TEST, **options)
    assert extended.steps == 2 * finished.steps and extended.step_size == finished.step_size
    assert np.all(np.abs(extended.mean - finished.mean) < 4 * finished.mean_error)


def test_a_released_training_checkpoint_takes_the_step_of_a_smaller_rtol():
    options = EXPECTED["train"]["arguments"] | {"rtol": 0.005, "steps": 512}
    resumed = ww.train(ww.mlp(), X, Y, X_TEST, checkpoint="train-checkpoint.npz", **options)
    assert resumed.step_size == ww.train(ww.mlp(), X, Y, X_TEST, **options).step_size
    assert resumed.steps == 512
