"""The phase diagram of signal propagation."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from widthwise.core import validation
from widthwise.kernels.signal_propagation import (
    analyze_signal_propagation,
    find_critical_weight_var,
)
from widthwise.layers.activation_names import ActivationLike, create_activation

_COLUMN_COUNT, _ROW_COUNT = 64, 24
# The colour scale's range of depth scales, in layers.
_MIN_DEPTH, _MAX_DEPTH = 1.0, 100.0
_LEVEL_COUNT = 13


def plot_phase_diagram(
    axes: Axes,
    activation: ActivationLike,
    *,
    max_weight_var: float = 4.0,
    max_bias_var: float = 0.3,
    initial_variance: float = 1.0,
) -> None:
    """Plot the correlation's depth scale over `weight_var` and `bias_var`, with the critical line.

    Args:
        axes: The axes to draw on.
        activation: A name such as "tanh", an activation layer, or an elementwise JAX function.
        max_weight_var: The end of the x axis. Default: 4.
        max_bias_var: The end of the y axis. Default: 0.3.
        initial_variance: As for `ww.analyze_signal_propagation`. Default: 1.

    Raises:
        WidthwiseError: An argument is invalid.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> axes = Figure().subplots()
        >>> plot_phase_diagram(axes, "relu")
        >>> [text.get_text() for text in axes.texts]
        ['ordered', 'chaotic']
    """
    activation = create_activation(activation)
    width = validation.validate_positive("max_weight_var", max_weight_var)
    height = validation.validate_positive("max_bias_var", max_bias_var)
    weights = np.linspace(width / 1000, width, _COLUMN_COUNT)
    # The critical line is steepest near bias_var = 0.
    biases = height * np.linspace(0, 1, _ROW_COUNT) ** 2
    result = analyze_signal_propagation(
        activation, weight_var=weights, bias_var=biases[:, None], initial_variance=initial_variance
    )
    depths = np.clip(result.correlation_depth, _MIN_DEPTH, _MAX_DEPTH)
    levels = np.geomspace(_MIN_DEPTH, _MAX_DEPTH, _LEVEL_COUNT)
    contours = axes.contourf(weights, biases, depths, levels, norm=LogNorm(), cmap="Blues")
    colorbar = axes.figure.colorbar(contours, ax=axes, label="correlation depth scale, in layers")
    colorbar.set_ticks([1, 10, 100], labels=["≤ 1", "10", "≥ 100"])

    regions = {name: np.asarray(result.phase == name) for name in ("ordered", "chaotic")}
    if all(region.any() for region in regions.values()):
        critical = find_critical_weight_var(
            activation, bias_var=biases, initial_variance=initial_variance
        )
        axes.plot(critical, biases, color="#d55e00", linewidth=2, label="critical line")
        axes.legend(loc="upper left")
    background = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8}
    for name, region in regions.items():
        if region.any():
            rows, columns = np.nonzero(region)
            # Weighting by the rows' spacing gives the centroid of the region's area.
            center = np.average([weights[columns], biases[rows]], 1, rows + 0.5)
            axes.text(center[0], center[1], name, ha="center", va="center", bbox=background)
    axes.set(xlabel="weight_var", ylabel="bias_var", xlim=(0, width), ylim=(0, height))
    axes.set_title("Phase diagram")
