"""Kernels that approach the limits of time, disk or an accelerator's memory."""

import os
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import widthwise as ww
from tests.cli.helpers import run_for_error, run_for_summary
from tests.helpers import draw_normal
from widthwise.core import devices, progress, resources
from widthwise.kernels.matrix import Kernel


class ProgressReported(Exception):
    pass


def test_a_pooled_cnn_on_ten_thousand_images_reports_its_costs_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = (draw_normal(10_000, 16, 16, 1) > 0).astype(np.uint8), np.arange(10_000) % 2
    layers = '{layer = "Conv", size = [3, 3]}, {layer = "ReLU"}, {layer = "GlobalAvgPool"}'
    (tmp_path / "net.toml").write_text(f'layers = [{layers}, {{layer = "Dense"}}]')
    net = ww.Sequential(ww.Conv((3, 3)), ww.ReLU(), ww.GlobalAvgPool(), ww.Dense())
    np.savez("images.npz", x=x, y=y)
    options = "images.npz", "--net", "net.toml", "--holdout", 0, "--out", "k.zarr"
    assert run_for_summary("kernel", *options, "--dry-run")["estimated_seconds"] > 60
    monkeypatch.setattr("widthwise.cli.preparation.SECONDS_PER_HOUR", 60)
    assert "Pass --yes" in run_for_error("kernel", *options)
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=2e8))
    assert "needs 0.5 GB of disk" in run_for_error("kernel", *options, "--yes")
    assert sorted(os.listdir()) == ["images.npz", "net.toml"]

    def stop_at_first_report(fraction):
        raise ProgressReported(fraction)

    # Progress is reported after one tile, as a fraction of all pairs of images.
    with (
        pytest.raises(ProgressReported) as reported,
        progress.track_subtask(stop_at_first_report, 0, 1),
    ):
        ww.posterior(net, x, y, noise=0.1)
    assert 0 < reported.value.args[0] < 1e-4
    with pytest.raises(ww.WidthwiseError, match=r"0\.8 GB of memory"):
        monkeypatch.setattr(resources, "get_available_memory", lambda: 5e8)
        ww.kernel(net, x)


def test_an_accelerators_tiles_follow_its_memory(monkeypatch):
    net, x, size = ww.cnn(1, pooled=True), draw_normal(7, 4, 4, 2), 2**19
    expected = ww.kernel(net, x, kind="ntk")
    monkeypatch.setattr(devices, "get_accelerators", lambda: tuple(jax.local_devices()[:1]))
    monkeypatch.setattr(devices, "get_tile_bytes", lambda: size)
    np.testing.assert_allclose(ww.kernel(net, x, kind="ntk"), expected, rtol=1e-10)
    assert Kernel(net, x, "ntk").create_plan(x, x).evaluator.side == 4
    size *= 16
    assert Kernel(net, x, "ntk").create_plan(x, x).evaluator.side == 16
    size = 1000
    with pytest.raises(ww.WidthwiseError, match=r"\(4, 4, 2\) needs .* on the device"):
        ww.kernel(net, x)
