"""Ctrl-C gives status 130, and no partial result or file."""

import gc
import os
import signal
import sys
import time

import numpy as np
import pytest

import widthwise as ww
from tests.cli.helpers import run_command
from tests.helpers import draw_normal
from widthwise.cli.interrupts import exit_on_interrupt
from widthwise.kernels.store_format import ZarrStore
from widthwise.mcmc.diagnostics import MIN_TRACE_LENGTH
from widthwise.mcmc.run_loop import RunLoop
from widthwise.sklearn import NetworkRegressor

pytestmark = pytest.mark.optimised(False)
NET, X, Y = ww.mlp(), draw_normal(6, 3), draw_normal(6, seed=1)
DATA = "data.npz", "--noise", 0.3


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x_train=X, y_train=Y, x_test=X, y_test=Y)
    # A shell starts background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def interrupt_chains(monkeypatch):
    """Send SIGINT once the first run is long enough to return a result."""
    advance = RunLoop._advance_chains

    def advance_then_interrupt(loop):
        advance(loop)
        if loop._state.history.block_count >= MIN_TRACE_LENGTH:
            monkeypatch.setattr(RunLoop, "_advance_chains", advance)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(RunLoop, "_advance_chains", advance_then_interrupt)


@pytest.mark.parametrize(
    "work",
    [
        lambda: ww.posterior(NET, X, Y, noise=0.3).predict(X, width=2),
        lambda: ww.compare(NET, X, Y, X, widths=[2, 3], noise=0.3),
        lambda: ww.step_bias(NET, X, Y, X, width=2, noise=0.3),
        lambda: NetworkRegressor(width=2, noise=0.3).fit(X, Y).predict(X),
    ],
    ids=["predict", "compare", "step_bias", "estimator"],
)
def test_an_interrupted_run_is_not_returned_as_a_result(work, interrupt_chains):
    with pytest.raises(KeyboardInterrupt):
        work()


def test_an_interrupted_prediction_prints_and_writes_nothing(interrupt_chains):
    result = run_command("predict", "--out", "out.csv", *DATA, "--width", 2, "--report", "r.html")
    assert (result.status, result.out, os.listdir()) == (130, "", ["data.npz"])


def test_an_interrupted_comparison_prints_no_row_and_writes_nothing(interrupt_chains):
    result = run_command("compare", *DATA, "--width", 2, "--report", "report.html")
    assert (result.status, os.listdir()) == (130, ["data.npz"])
    assert "±" not in result.out and result.out.endswith("stopped after 0 of 1 widths.\n")


@pytest.mark.parametrize(
    "command",
    [
        ("fit", "--save", "old.png"),
        ("predict", "--out", "old.png"),
        ("learning-curve", "--plot", "old.png", "--sizes", 4, "--no-correction"),
    ],
)
def test_an_interrupted_write_keeps_the_old_file(command, tmp_path, monkeypatch):
    (tmp_path / "old.png").write_text("old")
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGINT))
    result = run_command(*command, *DATA)
    assert (result.status, result.out, (tmp_path / "old.png").read_text()) == (130, "", "old")
    assert sorted(os.listdir()) == ["data.npz", "old.png"]


def test_an_interrupted_store_is_unfinished(monkeypatch):
    monkeypatch.setattr(
        ZarrStore, "_compute_checksum", lambda *call: signal.raise_signal(signal.SIGINT)
    )
    assert run_command("kernel", "data.npz", "--out", "k.zarr").status == 130
    with pytest.raises(ww.WidthwiseError, match="unfinished"):
        ww.open_kernel("k.zarr")


def test_an_interrupt_that_becomes_another_exception_gives_status_130():
    with pytest.raises(SystemExit, match="130"), exit_on_interrupt():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_interrupt_in_a_garbage_collection_callback_stops_the_work():
    def interrupt_once(phase, info):
        gc.callbacks.remove(interrupt_once)
        signal.raise_signal(signal.SIGINT)

    hook, finished = sys.unraisablehook, False
    with pytest.raises(SystemExit, match="130"), exit_on_interrupt():
        gc.callbacks.append(interrupt_once)
        gc.collect(0)
        for _ in range(1000):
            time.sleep(0.01)
        finished = True
    assert not finished and sys.unraisablehook is hook
