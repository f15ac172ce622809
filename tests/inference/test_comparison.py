"""Distances between predictions and the finite network."""

from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.inference.comparison import Comparison, Measured, distance, fitted_slope
from widthwise.report import plots

X, Y, X_TEST = draw_normal(6, 4), 2 * draw_normal(6, seed=1), draw_normal(3, 4, seed=2)


@pytest.fixture(scope="module")
def comparison():
    return ww.compare(ww.mlp(), X, Y, X_TEST, widths=[64, 256], noise=0.2)


@pytest.mark.parametrize("plot", [plots.plot_error_against_width, plots.plot_shifts])
def test_plots_omit_an_unresolved_correction(comparison, plot):
    noisy = replace(comparison.correction, mean_error=np.abs(comparison.correction.mean))
    point_counts = []
    for correction in (comparison.correction, noisy):
        plot(axes := Figure().subplots(), replace(comparison, correction=correction))
        point_counts.append(sum(len(line.get_xdata()) for line in axes.lines))
    labels = [*axes.get_legend_handles_labels()[1], *(text.get_text() for text in axes.texts)]
    assert point_counts[1] < point_counts[0] and "not resolved" in " ".join(labels)


def test_the_comparison_finds_the_gps_slope_and_the_corrections_gain(comparison):
    assert comparison.gp_slope.value == pytest.approx(-2, abs=0.5)
    assert min(comparison.gains) > 4
    assert "256" in repr(comparison)


def test_distances_have_no_sampling_bias():
    # Without hidden layers the GP is exact, so the whole raw distance is sampling noise.
    net, x_test = ww.mlp(0), draw_normal(20, 4, seed=2)
    exact = ww.posterior(net, X, Y, noise=0.2).predict(x_test)
    runs = [ww.train(net, X, Y, x_test, width=1, noise=0.2, steps=2048, seed=s) for s in range(30)]
    raw = np.mean([np.mean((run.mean - exact.mean) ** 2) for run in runs])
    assert abs(np.mean([distance(run, exact).value for run in runs])) < 0.4 * raw
    assert np.mean([run.sampling_bias for run in runs]) == pytest.approx(raw, rel=0.4)


def test_the_error_of_a_distance_includes_that_of_the_prediction():
    shared = 0.5 * draw_normal(20_000)
    distances = [Measured((1 + z) ** 2, 0).less_noise(np.full(3, 0.5)) for z in shared]
    values = [measured.value for measured in distances]
    assert np.mean(values) == pytest.approx(1, abs=0.03)
    assert Measured(1.25, 0).less_noise(np.full(3, 0.5)).error == pytest.approx(
        np.std(values), rel=0.03
    )


def test_slopes_leave_out_unresolved_points():
    points = [Measured(3 / width**2, 0.01 / width**2) for width in (10, 20, 40)]
    slope = fitted_slope([10, 20, 40, 80], [*points, Measured(-1e-5, 1e-4)])
    assert slope.value == pytest.approx(-2)
    assert fitted_slope([10], points[:1]) is None


def test_an_unresolved_gain_is_measured_against_the_distances_upper_bound():
    gp, corrected = [Measured(100, 1)] * 3, [Measured(4, 1), Measured(4, 3), Measured(-1, 10)]
    assert Comparison((8, 16, 32), (), None, gp, corrected).gains == (25, 10, 5)
