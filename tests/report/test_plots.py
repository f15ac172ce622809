"""The public plotting functions."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.report import plots


def test_the_calibration_curve_shows_overconfidence():
    y, axes = draw_normal(20_000), Figure().subplots()
    plots.plot_calibration(axes, np.zeros_like(y), np.full_like(y, 0.5), y)
    levels, coverage = axes.lines[0].get_data()
    # An interval of 1.96 × 0.5 true standard deviations contains 67.3%.
    assert np.interp(0.95, levels, coverage) == pytest.approx(0.673, abs=0.01)


def test_the_reliability_plot_bins_by_confidence():
    axes = Figure().subplots()
    plots.plot_reliability(axes, [0.62, 0.68, 0.95, 1.0], [True, False, True, True])
    np.testing.assert_allclose(axes.lines[0].get_data(), [[0.65, 0.975], [0.5, 1]])


def test_arrays_of_different_shapes_are_rejected():
    with pytest.raises(ww.WidthwiseError, match="one shape"):
        plots.plot_predictions(Figure().subplots(), [1, 2], [1, 2, 3])
