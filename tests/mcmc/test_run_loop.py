"""Stopping: limits, interrupts and invalid arguments."""

from dataclasses import replace

import numpy as np
import pytest

import widthwise as ww
from tests.mcmc.helpers import DATA, assert_converged_to
from widthwise.mcmc import run_loop


def sample(**options):
    return ww.sample(ww.mlp(), *DATA, **({"width": 8, "noise": 0.3} | options))


def test_ctrl_c_returns_the_draws_so_far(monkeypatch):
    expected, run_blocks = sample(), run_loop.run_blocks

    def interrupt_block_32(kernel, states, seeds, *counts):
        if seeds[0][-1] == 32:
            raise KeyboardInterrupt
        return run_blocks(kernel, states, seeds, *counts)

    monkeypatch.setattr(run_loop, "run_blocks", interrupt_block_32)
    run = sample(rtol=1e-6)
    assert run.interrupted
    assert_converged_to(run, expected)


@pytest.mark.parametrize("options", [{"steps": 1}, {"steps": 5, "chains": 1}])
def test_the_shortest_runs_are_finite_and_not_converged(options):
    run = sample(noise=1e-3, **options)
    assert np.isfinite([run.mean_error, run.variance]).all()
    assert not run.converged


def test_an_expired_deadline_stops_the_run_at_the_first_four_batches():
    run = sample(noise=1e-3, max_seconds=1e-3)
    assert np.isfinite([run.mean_error, run.variance]).all()
    assert run.batches.shape[1] <= 4


def test_a_time_limit_below_the_shortest_run_is_refused():
    x = np.ones((5000, 2))
    with pytest.raises(ww.WidthwiseError, match="exceeds max_seconds=1"):
        ww.sample(ww.mlp(), x, x[:, 0], x[:1], width=3000, noise=0.3, max_seconds=1)


def test_the_averaged_test_loss_excludes_the_sampling_error():
    moments = {"mean": [1.0, 3.0], "mean_error": [0.1, 0.3], "variance": [0.5, 1.5]}
    run = replace(sample(steps=1), **{name: np.array(value) for name, value in moments.items()})
    assert run.sampling_bias == pytest.approx(0.05)
    assert run.test_loss([0.0, 1.0]) == pytest.approx((2.45, 3.45))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": 0}, "noise must be positive"),
        ({"chains": 0}, "chains"),
        ({"width": 10**10}, "GB of memory"),
        ({"observe": 3}, "observe"),
        ({"checkpoint": "no/such/directory/run"}, "Cannot write"),
    ],
)
def test_invalid_arguments_are_explained(options, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        sample(**options)
