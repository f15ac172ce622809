"""Draws of functions from a network's prior at infinite width."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from widthwise.core import validation
from widthwise.gp.regression import draw_functions
from widthwise.kernels.matrix import kernel
from widthwise.layers.inputs import Inputs
from widthwise.layers.network import Sequential


def draw_prior(
    net: Sequential,
    x: ArrayLike | Inputs,
    count: int = 1,
    *,
    outputs: int | None = None,
    seed: int = 0,
) -> Float[np.ndarray, "count n *outputs"]:
    """Draw the outputs of independent, infinitely wide networks before training.

    Args:
        net: The network.
        x: The inputs, of shape (n, *features).
        count: The number of networks. Default: 1.
        outputs: The number of outputs of each network. Default: one, with no axis for it.
        seed: The random seed. Default: 0.

    Returns:
        Each network's values at all inputs, of shape (count, n), or (count, n, outputs).

    Raises:
        WidthwiseError: If an argument is invalid, or the draws exceed memory.

    Examples:
        >>> x = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])
        >>> ww.draw_prior(ww.mlp(), x, 5).shape
        (5, 3)
    """
    if outputs is not None:
        outputs = validation.validate_integer("outputs", outputs, maximum=2**40)
    covariance = kernel(net, x)
    shape = (len(covariance),) if outputs is None else (len(covariance), outputs)
    return draw_functions(np.broadcast_to(0.0, shape), covariance, count, seed)
