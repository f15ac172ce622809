"""The phase diagram."""

import numpy as np
from matplotlib.figure import Figure

from widthwise.report.phase_diagram import plot_phase_diagram


def test_the_critical_line_separates_the_labels():
    axes = Figure().subplots()
    plot_phase_diagram(axes, "relu")
    np.testing.assert_allclose(axes.lines[0].get_xdata(), 2)
    positions = {text.get_text(): text.get_position()[0] for text in axes.texts}
    assert positions["ordered"] < 2 < positions["chaotic"]


def test_a_diagram_with_one_phase_has_no_critical_line():
    axes = Figure().subplots()
    plot_phase_diagram(axes, "step")
    assert not axes.lines and [text.get_text() for text in axes.texts] == ["chaotic"]
