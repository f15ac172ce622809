"""Resuming an experiment, and redrawing its saved results."""

import json
from dataclasses import replace

import numpy as np
import pytest

import widthwise as ww
from tests.cli.helpers import run_command, run_for_error
from tests.experiments.helpers import make_precise, shrink_quick_scale
from widthwise.core import archive
from widthwise.experiments import EXPERIMENTS
from widthwise.experiments.chains import run_chains
from widthwise.experiments.problems import create_quadratic_problem
from widthwise.experiments.runner import (
    FORMAT_VERSION,
    ExperimentContext,
    ExperimentJob,
    ExperimentSettings,
)
from widthwise.experiments.verdicts import FAILS, HOLDS

pytestmark = pytest.mark.optimised(False)
SETTINGS = ExperimentSettings(seed=0, sizes={}, data=None)


def test_redraw_evaluates_the_saved_results(tmp_path):
    command = ("reproduce", "ergodicity", "--scale", "quick", "--out", tmp_path, "--redraw")
    path = tmp_path / "ergodicity-quick.json"
    results = {"windows": [1, 10], "variances": [make_precise(1), make_precise(0.3)]}
    results |= {"fitted": [True, True], "points": [], "slope": [-0.52, 0.013], "mixed": True}
    record = {"format": 1, "name": "ergodicity", "verdict": HOLDS, "numbers": results}
    path.write_text(json.dumps(record))
    output = run_command(*command).out
    assert f"F.1): {FAILS}" in output and "-0.52 ± 0.013; claimed -1.1 to -0.9" in output
    assert json.loads(path.read_text())["verdict"] == FAILS
    path.write_text(json.dumps(record | {"format": FORMAT_VERSION + 1}))
    assert f"format {FORMAT_VERSION + 1}" in run_for_error(*command)
    for content in ("{", "[]", json.dumps(record | {"numbers": {}})):
        path.write_text(content)
        assert "corrupt" in run_for_error(*command)


def test_an_interrupted_run_resumes_with_the_same_result(tmp_path, monkeypatch):
    shrink_quick_scale(monkeypatch, "learning-rate")
    job, started_parts = ExperimentJob(EXPERIMENTS["learning-rate"], "quick", tmp_path), []
    expected = job.run(0, None)["numbers"]

    def interrupt_third_part(name):
        started_parts.append(name)
        if len(started_parts) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job.run(0, None, interrupt_third_part)
    with pytest.raises(ww.WidthwiseError, match="another seed"):
        job.run(1, None)
    assert job.run(0, None, interrupt_third_part)["numbers"] == expected
    assert started_parts[3:] == started_parts[2:3] and not job.get_path(".progress").exists()


def test_interrupted_chains_leave_a_checkpoint_and_no_finished_part(tmp_path):
    problem, context = create_quadratic_problem("square", 0), ExperimentContext(tmp_path, SETTINGS)

    def train_and_interrupt(*data, **options):
        return replace(ww.train(*data, **options), interrupted=True)

    options = {"width": 16, "noise": 0.2, "steps": 500, "chains": 2, "dtype": np.float32}
    with pytest.raises(KeyboardInterrupt):
        context.run_part(
            "run", lambda: run_chains(train_and_interrupt, problem, context, **options).mean
        )
    resumed = ExperimentContext(tmp_path, SETTINGS)
    assert resumed.checkpoint_path.exists()
    assert resumed.run_part("run", lambda: "measured again") == "measured again"


def test_progress_in_a_newer_format_is_rejected(tmp_path):
    archive.write_archive(
        tmp_path / "parts.npz", "experiment's progress", FORMAT_VERSION + 1, [], {}
    )
    with pytest.raises(ww.WidthwiseError, match="format"):
        ExperimentContext(tmp_path, SETTINGS)
