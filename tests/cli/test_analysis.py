"""What `compare` and `required-width` print, and when."""

import json
import os
import sys
from dataclasses import replace

import numpy as np
import pytest

import widthwise as ww
from tests.cli.helpers import run_command, run_for_error, run_for_summary
from tests.helpers import draw_normal
from widthwise.cli import preparation
from widthwise.inference import comparison

X, Y, X_TEST = draw_normal(6, 4), draw_normal(6, seed=1), draw_normal(3, 4, seed=2)
DATA = "data.npz", "--noise", 0.2, "--readout-var", 2, "--preprocess", "none"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x_train=X, y_train=Y, x_test=X_TEST, y_test=Y[:3])


@pytest.fixture(scope="module")
def converged_run():
    return ww.sample(ww.mlp(), X, Y, X_TEST, width=8, noise=0.2, rtol=0.05)


@pytest.fixture
def script_runs(converged_run, monkeypatch):
    """Replace the sampler by one that calls `action(width)`, which returns whether it converges."""

    def install(action):
        def sample(net, x, y, x_test, *, width, noise, **options):
            # The mean is 4 / width posterior deviations from the GP's.
            limit, run = ww.posterior(net, x, y, noise=noise).predict(x_test), converged_run
            mean = limit.mean + 4 / width * np.sqrt(limit.variance)
            batches = mean + 0.01 * (run.batches - run.mean)
            return replace(run, mean=mean, batches=batches, converged=action(width))

        monkeypatch.setattr(comparison, "sample", sample)

    return install


def test_settings_phases_and_rows_are_printed_before_the_next_work(script_runs, monkeypatch):
    printed, prepare = {}, preparation.prepare_problem

    def record_output(name):
        printed[name] = sys.stdout.getvalue(), sys.stderr.getvalue()
        return True

    monkeypatch.setattr(
        preparation, "prepare_problem", lambda *a, **k: record_output("fit") and prepare(*a, **k)
    )
    script_runs(record_output)
    assert run_command("compare", *DATA, "--width", "8,16").status == 0
    assert "8, 16" in printed["fit"][0] and "Fitting" in printed["fit"][1]
    assert "noise variance" in printed[8][0] and "first-order correction" in printed[8][1]
    assert printed[8][1].endswith("width 8, 1 of 2\n") and "0.5 ±" not in printed[8][0]
    assert "0.5 ±" in printed[16][0].splitlines()[-1]


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("status", [130, 1])
def test_finished_rows_survive_a_later_stop(script_runs, status, as_json):
    def stop_at_second_width(width):
        if width == 16:
            raise KeyboardInterrupt if status == 130 else ww.WidthwiseError("Out of memory.")
        return True

    script_runs(stop_at_second_width)
    options = "--width", "8,16", "--report", "report.html", *["--json"] * as_json
    result = run_command("compare", *DATA, *options)
    assert (result.status, os.listdir()) == (status, ["data.npz"])
    text = result.err if as_json else result.out
    assert "0.5 ±" in text and "INCOMPLETE: stopped after 1 of 2 widths" in text
    if as_json:
        summary = json.loads(result.out)
        assert not summary["complete"] and "plot" not in summary
        assert [row["width"] for row in summary["widths"]] == [8]


def test_an_unconverged_run_gives_no_distance_slope_or_score(script_runs, tmp_path):
    script_runs(lambda width: width < 32)
    summary = run_for_summary("compare", *DATA, "--width", "8,16,32", "--report", "report.html")
    *converged, last = summary["widths"]
    assert summary["complete"] and summary["gp_slope"]["value"] == pytest.approx(-2, abs=0.01)
    deviations = [row["gp_deviations"]["value"] for row in converged]
    assert deviations == pytest.approx([0.5, 0.25], rel=0.01)
    assert not last["converged"] and last["gp"] is last["gain"] is last["gp_deviations"] is None
    assert last["unconverged_gp_deviations"]["value"] == pytest.approx(0.125, rel=0.01)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "By the network of width 16" in page and page.count("not converged") == 5
    assert run_for_summary("compare", *DATA, "--width", "16,32")["gp_slope"] is None


def test_a_report_without_a_converged_run_predicts_with_the_gp(script_runs, tmp_path):
    script_runs(lambda width: False)
    result = run_command("compare", *DATA, "--width", 8, "--report", "report.html")
    assert result.status == 0 and "not converged" in result.out
    assert "since no run converged" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_dry_run_adds_the_samplers_estimate_for_each_width(monkeypatch):
    def estimate_total(seconds_per_unit):
        monkeypatch.setattr(
            comparison, "estimate_sampling_seconds", lambda *_, width, **k: seconds_per_unit * width
        )
        return run_for_summary("compare", *DATA, "--width", "8,16", "--dry-run")[
            "estimated_seconds"
        ]

    assert estimate_total(10) - estimate_total(0) == pytest.approx(240)


def test_required_width_gives_the_librarys_result():
    summary = run_for_summary("required-width", *DATA, "--tolerance", 0.005)
    post = ww.posterior(ww.mlp(), X, (Y - Y.mean()) / Y.std(), noise=0.2 / Y.var())
    expected = post.estimate_required_width(X_TEST, tolerance=0.005)
    assert (summary["width"], summary["interval"]) == (expected.width, list(expected.interval))
    assert summary["method"] == "first order" and os.path.exists(summary["plot"])
    assert repr(expected) in run_command("required-width", *DATA, "--tolerance", 0.005).out
    assert "--tolerance" in run_for_error("required-width", *DATA, "--tolerance", 0)
