"""Resuming from a checkpoint. The released formats are tested in test_released_files.py."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import widthwise as ww
from tests.mcmc.helpers import DATA
from widthwise.mcmc.run_loop import RunLoop

# It saves after every block, and is killed while it writes the 68th. The 67th has a partial batch.
KILLED_SCRIPT = """
import itertools, json, os, signal, sys
import widthwise as ww
from widthwise.mcmc import checkpoint

checkpoint._MIN_INTERVAL_SECONDS = checkpoint._MIN_INTERVAL_RATIO = 0
save_counts = itertools.count(1)
os.fsync = lambda _: next(save_counts) == 68 and os.kill(os.getpid(), signal.SIGKILL)
method, data, options = json.loads(sys.argv[1])
getattr(ww, method)(ww.mlp(), *data, **options, observe=lambda params: params[0]["bias"])
"""


def read_header(path):
    with np.load(path) as archive:
        return json.loads(archive["header"].item())["notes"]


# Code that other tests compiled at a lower level would round differently from the subprocess's.
@pytest.mark.default_compiler
@pytest.mark.parametrize(
    ("method", "limits"),
    # These step counts divide into about 128 blocks, of which rtol needs about 100.
    [("sample", {"steps": 1016, "rtol": 0.0048}), ("train", {"steps": 7991, "rtol": 0.039})],
)
def test_a_killed_run_resumes_to_the_same_result(tmp_path, method, limits):
    path, options = str(tmp_path / "run"), {"width": 8, "noise": 0.3} | limits
    arguments = json.dumps([method, [v.tolist() for v in DATA], options | {"checkpoint": path}])
    process = subprocess.run([sys.executable, "-c", KILLED_SCRIPT, arguments])
    assert process.returncode == -signal.SIGKILL
    assert read_header(path)["counts"]["blocks"] == 67

    options["observe"] = lambda params: params[0]["bias"]
    resumed, expected = (
        getattr(ww, method)(ww.mlp(), *DATA, **options, checkpoint=checkpoint)
        for checkpoint in (path, None)
    )
    assert expected.steps < limits["steps"], "rtol must end the run"
    for name in ("mean", "variance_error", "observed", "steps"):
        assert np.array_equal(getattr(resumed, name), getattr(expected, name))


def test_a_checkpoint_from_just_after_a_restart_resumes(tmp_path, monkeypatch):
    options = {"width": 8, "noise": 0.3, "steps": 64, "checkpoint": tmp_path / "run"}

    def restart_and_stop(loop):
        loop._restart_chains(loop._state.chain_states)
        loop._checkpoint.save(loop._state, force=True)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RunLoop, "_advance_chains", restart_and_stop)
        ww.train(ww.mlp(), *DATA, **options)
    assert read_header(tmp_path / "run")["counts"]["blocks"] == 0
    assert ww.train(ww.mlp(), *DATA, **options).steps == 64


def test_the_checkpoint_of_another_run_is_refused_and_unchanged(tmp_path):
    path, options = tmp_path / "run", {"width": 8, "noise": 0.3, "steps": 64}
    ww.sample(ww.mlp(), *DATA, checkpoint=path, **options)
    content = path.read_bytes()
    for net, change in [
        (ww.mlp(), {"seed": 1}),
        (ww.mlp(), {"noise": 0.2}),
        (ww.mlp(1, "erf"), {}),
    ]:
        with pytest.raises(ww.WidthwiseError, match="left untouched"):
            ww.sample(net, *DATA, checkpoint=path, **(options | change))
    assert path.read_bytes() == content
    path.write_bytes(content[:100])
    with pytest.raises(ww.WidthwiseError, match="corrupt"):
        ww.sample(ww.mlp(), *DATA, checkpoint=path, **options)


@pytest.mark.parametrize(
    ("method", "expected_keys"),
    [
        (
            ww.sample,
            "is_adjusted energy_tolerance has_float32_gradients step leapfrog_count friction "
            "can_anneal level_count log_beta_range",
        ),
        (ww.train, "step restarts fraction"),
    ],
)
def test_the_stored_keys_are_those_of_format_3(tmp_path, method, expected_keys):
    method(ww.mlp(), *DATA, width=8, noise=0.3, steps=4, checkpoint=tmp_path / "run")
    header = read_header(tmp_path / "run")
    assert set(header) == {"fingerprint", "settings", "draws", "thin", "counts"}
    assert set(header["counts"]) == {"batch_length", "blocks", "stride", "draws"}
    assert set(header["settings"]) == set(expected_keys.split())


def test_resuming_with_a_smaller_rtol_reduces_the_step_size_and_restarts_the_averages(tmp_path):
    def train(rtol, steps, checkpoint=tmp_path / "run"):
        options = {"rtol": rtol, "steps": steps, "checkpoint": checkpoint}
        return ww.train(ww.mlp(), *DATA, width=8, noise=0.3, **options)

    coarse, resumed, new = train(0.02, 1024), train(0.005, 512), train(0.005, 512, None)
    assert resumed.step_size == new.step_size == pytest.approx(coarse.step_size / 2, rel=0.3)
    assert resumed.steps == 512
    for rtol in (0.005, 0.02):
        again = train(rtol, 512)
        assert again.step_size == resumed.step_size and np.array_equal(again.mean, resumed.mean)
