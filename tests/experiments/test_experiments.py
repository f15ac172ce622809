"""Each experiment runs from the command line at a tiny size."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.cli.helpers import run_command, run_for_error, run_for_summary
from tests.experiments.helpers import shrink_quick_scale, write_images
from widthwise.core.cost_model import COMPILATION_FLOPS
from widthwise.experiments import EXPERIMENTS

COMPUTE_BOUND = ("training-trace", "ergodicity", "cnn-few-images", "cnn-more-images")
# Properties of the results that hold even at the tiny sizes. Index 0 of an estimate is its value.
INVARIANTS = {
    "learning-curves": lambda n: n["curves"][0]["large"][-1]["rmse"][0] < 1e-4,
    "training-trace": lambda n: n["distance_to_gp"][0] < n["distance_to_target"][0] / 2,
    "error-against-width": lambda n: n["relu"][0]["gp"][0] < n["relu"][0]["labels"][0] / 10,
    "nngp-not-ntk": lambda n: n["square"][0]["nngp"][0] < n["square"][0]["ntk"][0],
    "ergodicity": lambda n: n["variances"][-1][0] < n["variances"][0][0] / 3,
    "learning-rate": lambda n: [rows[0]["diverged"] for rows in n["runs"]][::2] == [True, False],
    "cnn-learning-rate": lambda n: all(0 < row["gp"][0] < 1 for row in n["runs"]),
    "cnn-few-images": lambda n: n["runs"][0]["excess_loss"][0] > n["gp_loss"][0] > 0,
    "cnn-more-images": lambda n: n["runs"][0]["excess_loss"][0] > n["gp_loss"][0] > 0,
    "cnn-against-lcn": lambda n: n["cnn"]["runs"][0]["cumulant"] > n["lcn"]["runs"][0]["cumulant"],
    "ode-gaussian": lambda n: n["ode"]["excess_kurtosis"][0] > 1,
    "ode-convergence": lambda n: abs(n["euler"]["slope"][0] + 1) < 0.1,
    "ode-eigenvalues": lambda n: abs(n["antipodal"]) < 1e-10 < n["time"]["ode"][0]["finite"][0],
    "ode-mnist": lambda n: n["gp"][0] == 100 and n["networks"][0]["accuracy"][0] > 50,
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.optimised(name in COMPUTE_BOUND))
        for name in EXPERIMENTS
    ],
)
def test_an_experiment_writes_its_results_and_figure(name, image_paths, tmp_path, monkeypatch):
    shrink_quick_scale(monkeypatch, name)
    data = [argument for key, path in image_paths.items() for argument in (f"--{key}", path)]
    printed = run_for_summary("reproduce", name, "--scale", "quick", "--out", tmp_path, *data)
    assert {path.name for path in tmp_path.iterdir()} == {f"{name}-quick.json", f"{name}-quick.png"}
    record = json.loads((tmp_path / f"{name}-quick.json").read_text(), parse_constant=pytest.fail)
    assert record["findings"] == printed["findings"] and record["verdict"] == printed["verdict"]
    assert INVARIANTS[name](record["numbers"])
    assert np.asarray(Image.open(printed["figure"])).std() > 5


def test_the_list_names_every_experiment_with_its_estimated_time():
    rows, text = run_for_summary("reproduce")["experiments"], run_command("reproduce").out
    assert [row["name"] for row in rows] == list(EXPERIMENTS)
    assert all(name in text for name in EXPERIMENTS)
    total = run_for_summary("reproduce", "all", "--dry-run")["estimated_seconds"]
    assert total == pytest.approx(sum(row["estimated_seconds"] for row in rows))


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_estimated_cost_grows_with_the_scale(name):
    quick, default, paper = (scale.estimate_flops() for scale in EXPERIMENTS[name].get_scales())
    # A compilation takes about a second, so this is 20 minutes on two cores.
    assert quick < default < min(paper, 2 * 20 * 60 * COMPILATION_FLOPS)


def test_invalid_commands_are_rejected_before_any_work(image_paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    five_classes = write_images(tmp_path / "five.npz", (28, 28), class_count=5)
    for arguments, message in {
        ("fig-9",): "NAME must be one of",
        ("ergodicity", "--scale", "huge"): "--scale must be one of",
        ("ergodicity", "--seed", -1): "--seed",
        ("ergodicity", "--out", five_classes): "Cannot create the directory",
        ("ergodicity", "--redraw"): "without --redraw first",
        ("cnn-more-images", "--scale", "paper"): "The estimated time is",
        ("ode-mnist", "--mnist", "absent.npz"): "no file absent.npz",
        ("ode-mnist", "--mnist", image_paths["cifar10"]): "needs images of shape (28, 28, 1)",
        ("ode-mnist", "--mnist", five_classes): "needs 10 classes",
        ("ode-mnist", "--mnist", image_paths["mnist"]): "labelled training images",
    }.items():
        assert message in run_for_error("reproduce", *arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["five.npz"]
