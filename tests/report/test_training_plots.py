"""The plot of training curves."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.report.training_plots import plot_training_curves

pytestmark = pytest.mark.optimised(False)
PROBLEM = ww.mlp(), draw_normal(6, 3), draw_normal(6, 2, seed=1), draw_normal(3, 3, seed=2)


def test_a_prediction_and_an_ensemble_share_the_time_axis():
    options = {"y_test": draw_normal(3, 2, seed=3), "steps": [8, 0, 2], "learning_rate": 0.25}
    predicted = ww.gradient_flow(*PROBLEM, **options)
    descent = ww.descend(*PROBLEM, width=4, ensemble_size=3, **options)
    plot_training_curves(axes := Figure().subplots(), predicted, descent)
    artists, labels = axes.get_legend_handles_labels()
    line, points = (artists[labels.index(f"test, {m}")] for m in ("infinite width", "ensemble"))
    np.testing.assert_allclose(line.get_data(), [[0.5, 2], predicted.test_loss[[2, 0]]])
    loss, error = descent.curves.test_loss[2], descent.curves.test_loss_error[2]
    expected = [[0.5, loss - 1.96 * error], [0.5, loss + 1.96 * error]]
    np.testing.assert_allclose(points.lines[2][0].get_segments()[0], expected)


def test_results_without_a_common_curve_are_rejected():
    axes, flow = Figure().subplots(), ww.gradient_flow(*PROBLEM, time=[1, 2])
    with pytest.raises(ww.WidthwiseError, match="with loss curves"):
        plot_training_curves(axes, flow, ww.gradient_flow(*PROBLEM))
    with pytest.raises(ww.WidthwiseError, match="only times"):
        plot_training_curves(axes, flow, ww.descend(*PROBLEM, width=4, steps=[1, 2]))
