"""`widthwise compare`, and the figure and HTML report that it writes."""

import base64
import io
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import widthwise as ww
from tests.cli.helpers import run_command, run_for_summary, write_csv
from tests.helpers import draw_normal

X = draw_normal(26, 3)
Y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2]
SCRIPT_LABEL = "<script>document.title='ran'</script>"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chrome"))), None)


@pytest.fixture(scope="module")
def comparison_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compare")
    np.savez(
        directory / "data.npz", x_train=X[:20], y_train=50 * Y[:20], x_test=X[20:], y_test=Y[20:]
    )
    settings = "--noise", 250, "--readout-var", 2, "--preprocess", "none", "--rtol", 0.05
    files = "--plot", directory / "plot.png", "--report", directory / "report.html"
    # The default time limit could shorten warm-up on a busy machine.
    options = "--width", 16, "--max-seconds", 600
    return (
        directory,
        settings,
        run_for_summary("compare", directory / "data.npz", *options, *settings, *files),
    )


def test_compare_gives_the_librarys_distances_in_the_users_units(comparison_output):
    directory, _, printed = comparison_output
    # Trajectories amplify a difference in the last bit into an independent run, so these are
    # the command's own floating-point operations.
    targets = 50 * Y[:20]
    y, scale = (targets - targets.mean()) / targets.std(), targets.std()
    options = {"widths": 16, "noise": 250 / scale**2, "rtol": 0.05, "max_seconds": 600}
    expected = ww.compare(ww.mlp(), X[:20], y, X[20:], **options)
    (row,) = printed["widths"]
    assert row["converged"] and row["width"] == 16 and expected.gp[0].resolved
    assert row["gp"]["value"] == pytest.approx(scale**2 * expected.gp[0].value, rel=1e-9)
    assert row["gp"]["error"] == pytest.approx(scale**2 * expected.gp[0].error, rel=1e-9)
    assert Image.open(directory / "plot.png").format == "PNG"


def test_compare_warns_when_a_run_has_not_converged(comparison_output):
    directory = comparison_output[0]
    options = (
        "--noise",
        1e-4,
        "--width",
        16,
        "--max-seconds",
        0.001,
        "--plot",
        directory / "short.svg",
    )
    outcome = run_command("compare", directory / "data.npz", *options)
    assert "did NOT converge" in outcome.err and "not converged" in outcome.out


def test_the_report_has_every_part_and_loads_no_resources(comparison_output):
    page = (comparison_output[0] / "report.html").read_text(encoding="utf-8")
    titles = re.findall("<h2>(.*)</h2>", page)
    assert titles == [
        "Settings",
        "Error against width",
        "Metrics",
        "Predictions and calibration",
        "Diagnostics at width 16",
    ]
    sources = re.findall('(?:src|href)="([^"]*)"', page)
    assert len(sources) == 3
    for source in sources:
        content = base64.b64decode(source.removeprefix("data:image/png;base64,"), validate=True)
        assert np.asarray(Image.open(io.BytesIO(content))).std() > 10


@pytest.fixture(scope="module")
def script_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("script")
    table = write_csv(
        directory / "t.csv", a=X[:, 0], y=np.where(X[:, 0] > 0, SCRIPT_LABEL, r"$\frac$")
    )
    run_for_summary("predict", table, "--target", "y", "--report", directory / "report.html")
    return directory / "report.html"


def test_labels_are_escaped_in_the_report(script_report):
    page = script_report.read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page


@pytest.mark.skipif(BROWSER is None, reason="no Chromium or Chrome is installed")
def test_the_report_loads_in_a_browser(script_report, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom window-size=1100,1400"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    files = [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}"]
    command = [BROWSER, *(f"--{flag}" for flag in flags.split()), *files, script_report.as_uri()]
    page = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    assert "<title>widthwise predict" in page and "&lt;script&gt;document.title" in page
    # Only the plots are this blue.
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    assert (pixels == (0x00, 0x72, 0xB2)).all(axis=2).sum() > 500
