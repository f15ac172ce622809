"""The CNN experiments' statistics, on synthetic parts for which first order is exact."""

import numpy as np
import pytest

from widthwise.experiments import EXPERIMENTS
from widthwise.experiments.finite_cnns import _predict_excess_loss, summarize_parts
from widthwise.experiments.statistics import convert_to_json, restore_estimates
from widthwise.experiments.verdicts import HOLDS, UNRESOLVED

EXPERIMENT = EXPERIMENTS["cnn-few-images"].get_scales()[0]
# Every test image is the same, so their choice adds no error. The coefficient is −2 × the residual.
GP, TARGETS = np.tile([1.0, -1.0, 1.0], (5, 1)), np.zeros((5, 3))
COEFFICIENT = -2 * GP


def make_results(deviation, seed=0, reported_error=None):
    """Return results whose replicates have errors of this size, shared by all outputs."""
    noise = deviation * np.random.default_rng(seed).standard_normal(16)
    shared = {
        "mean_error": 0 * GP + (reported_error or deviation),
        "min_width": 2,
        "core_seconds": 1,
    }
    replicates = [shared | {"mean": COEFFICIENT + value * GP} for value in noise]
    runs = [
        {"channels": c, "mean": GP + COEFFICIENT / c, "mean_error": 0 * GP, "loss_error": 0.0}
        | {"gp": (4 / c**2, 1e-6), "mixed": True, "core_seconds": 1.0}
        for c in (8, 16)
    ]
    results = summarize_parts(convert_to_json(runs), convert_to_json(replicates), GP, TARGETS)
    return restore_estimates(convert_to_json({"points": 10} | results))


def get_legend_labels(results):
    figure = EXPERIMENT.plot_results(results)
    return [label for axes in figure.axes for label in axes.get_legend_handles_labels()[1]]


def test_the_corrected_loss_is_unbiased_and_its_error_matches_the_scatter():
    corrections = [make_results(0.5, seed)["correction"] for seed in range(300)]
    for expected, estimates in (
        (-4, [correction["loss_coefficient"] for correction in corrections]),
        ((1 - 2 / 8) ** 2 - 1, [c["predictions"][0]["excess_loss"] for c in corrections]),
    ):
        values, errors = np.transpose(estimates)
        assert abs(values.mean() - expected) < 4 * values.std() / len(values) ** 0.5
        assert values.std() == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.2)


def test_a_resolved_correction_is_compared_with_the_runs_and_plotted():
    results = make_results(1e-3)
    widest = results["runs"][-1]
    assert widest["projection"].value == pytest.approx(1, abs=1e-3)
    assert abs(widest["corrected"].value) < 1e-8
    assert widest["excess_loss"].value == pytest.approx((7 / 8) ** 2 - 1)
    assert widest["excess_over_narrowest"].value == pytest.approx((7 / 8) ** 2 - (3 / 4) ** 2)
    assert [claim.verdict for claim in EXPERIMENT.evaluate_claims(results)][-3:] == [HOLDS] * 3
    assert get_legend_labels(results).count("corrected") == 2


@pytest.mark.parametrize("deviation", [100.0, 1e-3])
def test_a_correction_that_is_lost_in_its_noise_is_not_used_or_plotted(deviation):
    results = make_results(deviation, reported_error=100.0)
    assert "predictions" not in results["correction"] and "corrected" not in results["runs"][-1]
    assert "corrected" not in get_legend_labels(results)
    for claim in list(EXPERIMENT.evaluate_claims(results))[-3:]:
        assert (claim.verdict, claim.value) == (UNRESOLVED, None) and "noise" in claim.note
        assert claim.extrapolated_core_seconds >= 16


def test_results_of_format_1_are_evaluated_and_plotted_without_their_correction():
    results = make_results(1e-3)
    keys = "channels", "mixed", "gp", "corrected", "excess_loss", "min_width"
    runs = [{key: run[key] for key in keys} for run in results["runs"]]
    stored = {"points": 10, "gp_loss": results["gp_loss"], "runs": runs}
    verdicts = [claim.verdict for claim in EXPERIMENT.evaluate_claims(stored)]
    assert verdicts[:2] == [HOLDS] * 2 and verdicts[-3:] == [UNRESOLVED] * 3
    assert "corrected" not in get_legend_labels(stored)


def test_the_square_of_a_shift_has_only_products_of_distinct_replicates():
    shifts = np.array([1.0, 2.0, 3.0])[:, None, None] * np.ones((2, 1))
    assert _predict_excess_loss(np.zeros((2, 1)), shifts, 1.0).value == pytest.approx(11 / 3)
