"""Extrapolating the cost of a verdict."""

import json

import pytest

from tests.cli.helpers import run_command
from widthwise import Measured
from widthwise.experiments.costs import add_sampling_cost
from widthwise.experiments.verdicts import evaluate_claim

MIXED = {"mixed": True, "r_hat": 1.01, "core_seconds": 10.0}


@pytest.mark.parametrize(
    ("measured", "run", "expected"),
    [
        (Measured(-1.0, 0.1), MIXED, None),
        # The error must fall from 1 to 1/3, which takes 9 times the samples.
        (Measured(-1.0, 1.0), MIXED, 90),
        (Measured(0.5, 1.0), MIXED, 360),
        (Measured(0.0, 1.0), MIXED, None),
        (Measured(-1.0, 0.1), MIXED | {"mixed": False, "r_hat": 1.41**0.5}, 40),
        (Measured(-1.0, 0.1), MIXED | {"mixed": False, "r_hat": 2.0, "mixing_factor": 500}, 5000),
        (Measured(-1.0, 1.0), {"mixed": True}, None),
    ],
)
def test_the_cost_follows_the_error_and_the_mixing(measured, run, expected):
    result = add_sampling_cost(evaluate_claim("", "", measured, below=0, runs=[run]), [run])
    assert result.extrapolated_core_seconds == pytest.approx(expected)


def test_the_command_prints_the_cost_as_an_extrapolation(tmp_path):
    run = {"mixed": False, "r_hat": 2.0, "core_seconds": 54.0, "mixing_factor": 100}
    runs = [run | {"step_size": size, "gp": [1.0, 0.01]} for size in (4e-5, 2e-5, 1e-5)]
    record = {"format": 2, "name": "cnn-learning-rate", "numbers": {"channels": 8, "runs": runs}}
    (tmp_path / "cnn-learning-rate.json").write_text(json.dumps(record))
    output = run_command("reproduce", "cnn-learning-rate", "--out", tmp_path, "--redraw").out
    assert "about 3 hours on one core (extrapolated" in output
