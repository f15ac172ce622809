"""The diagnostics, on autoregressive processes with known properties."""

import numpy as np
import pytest
from scipy.signal import lfilter

from tests.helpers import draw_normal
from widthwise.mcmc.diagnostics import Diagnostics


def simulate_ar1(coefficient):
    """Return 8 stationary series of 2,000 entries, for each of 4 chains."""
    return lfilter([1], [1, -coefficient], draw_normal(4, 2200, 8), axis=1)[:, 200:]


def diagnose_outputs(outputs):
    """Return the diagnostics of a run with a spacing of 10, whose other traces are white noise."""
    noise = draw_normal(*outputs.shape[:2], 1, 8, seed=5)
    traces = {"outputs": outputs, "weights": noise, "norms": noise[..., 0]}
    return Diagnostics(traces | {"loss": noise[..., 0, 1], "energy": noise[..., 0, 1]}, 10)


def test_the_autocorrelation_of_a_known_process_is_recovered():
    diagnostics = diagnose_outputs(simulate_ar1(0.8))
    assert diagnostics.output_time == pytest.approx(10 * 1.8 / 0.2, rel=0.1)
    np.testing.assert_allclose(
        diagnostics.output_autocorrelation[:5], 0.8 ** np.arange(5), atol=0.02
    )
    np.testing.assert_allclose(diagnostics.weight_times, [10], rtol=0.1)
    assert diagnostics.ergodicity.slope == pytest.approx(-1, abs=0.15)
    assert not diagnostics.problems


def test_a_chain_in_another_mode_fails_r_hat():
    diagnostics = diagnose_outputs(simulate_ar1(0.5) + np.array([0, 0, 0, 2])[:, None, None])
    assert "R-hat" in " ".join(diagnostics.problems)
    assert diagnostics.ergodicity.slope is None


def test_a_chain_that_is_ten_times_as_wide_fails_r_hat():
    diagnostics = diagnose_outputs(simulate_ar1(0.5) * np.array([1, 1, 1, 10])[:, None, None])
    assert diagnostics.r_hat > 1.2


def test_a_trend_is_a_problem():
    assert diagnose_outputs(simulate_ar1(0.5) + np.linspace(0, 4, 2000)[:, None]).problems


def test_slow_mixing_fails_the_effective_sample_size():
    assert "effective sample" in " ".join(diagnose_outputs(simulate_ar1(0.99)).problems)


def test_burn_in_removes_a_transient():
    transient = 30 * np.exp(-np.arange(2000) / 50)[:, None]
    diagnostics = diagnose_outputs(simulate_ar1(0.5) + transient)
    assert 2000 < diagnostics.burn_in < 5000
    assert not diagnostics.problems
