"""The preconditioner's coordinates, and the curvatures that it estimates."""

import jax
import numpy as np
import pytest

from tests.helpers import draw_normal
from widthwise.core.precision import use_precision
from widthwise.mcmc.preconditioner import _MAX_STIFFNESS, estimate_preconditioner
from widthwise.mcmc.problem import Position

pytestmark = pytest.mark.optimised(False)
#: The standard deviations of the first layer's gradient along its rows.
SCALES = np.r_[30.0, 10.0, np.ones(18)]


def draw_gradient(seed):
    """Return a gradient whose second layer has a curvature of 25 × 6 + 1 along the rows' mean."""
    first = {"weight": SCALES[:, None] * draw_normal(20, 6, seed=seed), "bias": draw_normal(6)}
    second = draw_normal(6, 40, seed=seed + 1000) + 5 * draw_normal(40, seed=seed + 2000)
    return Position((first, (), {"weight": second}), draw_normal(3, 1, seed=seed))


PRECONDITIONER = estimate_preconditioner([draw_gradient(seed) for seed in range(400)], 10)


def test_decoding_inverts_encoding_and_keeps_the_prior():
    position = draw_gradient(0)
    with use_precision():
        decode = jax.jit(lambda coordinates: PRECONDITIONER.decode(coordinates, position))
        coordinates = jax.jit(PRECONDITIONER.encode)(position)
        decoded, jacobian = jax.device_get((decode(coordinates), jax.jacfwd(decode)(coordinates)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-12), decoded, position)
    matrix = np.vstack([part.reshape(-1, len(coordinates)) for part in jax.tree.leaves(jacobian)])
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(len(matrix)), atol=1e-12)


def test_the_stiff_directions_get_their_curvatures():
    _, first_axes, second_axes, _ = PRECONDITIONER.axes
    np.testing.assert_allclose(np.abs(first_axes[:2, :2]), np.eye(2), atol=0.03)
    assert not second_axes.size
    largest = np.unique(PRECONDITIONER.curvatures)[::-1][:3]
    np.testing.assert_allclose(largest, [900, 100, 151 / _MAX_STIFFNESS], rtol=0.1)
