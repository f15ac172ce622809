"""Standard errors."""

import numpy as np
import pytest

from widthwise import Measured
from widthwise.experiments import statistics


def test_errors_match_the_standard_deviation_over_repetitions():
    repetitions = np.random.default_rng(0).exponential(size=(400, 2, 200))
    variances = [statistics.jackknife(np.var, first) for first, _ in repetitions]
    ratios = [statistics.compute_ratio(*map(statistics.estimate_mean, p)) for p in repetitions]
    for values, errors in (np.transpose(variances), np.transpose(ratios)):
        assert np.sqrt(np.mean(errors**2)) == pytest.approx(values.std(), rel=0.15)


def test_a_ratio_needs_a_resolved_denominator():
    assert statistics.compute_ratio(Measured(1, 0.1), Measured(1, 0.6)) is None


def test_estimates_survive_a_round_trip_through_json():
    results = {"runs": [{"gp": Measured(0.0, 0.5)}], "depths": (1, 32), "fitted": [True, False]}
    restored = statistics.restore_estimates(statistics.convert_to_json(results))
    assert restored["runs"][0]["gp"].error == 0.5
    assert (restored["depths"], restored["fitted"]) == ([1, 32], [True, False])
