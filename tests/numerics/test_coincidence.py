"""One tolerance decides which correlations are ±1, in every evaluator."""

import jax
import numpy as np
import pytest

from widthwise.core.precision import use_precision
from widthwise.numerics.closed_forms import compute_arccosine_kernel
from widthwise.numerics.coincidence import get_coincidence_tolerance, is_coincident
from widthwise.numerics.four_point import compute_correlations


@pytest.mark.optimised(False)
def test_two_point_and_four_point_moments_snap_the_same_correlations():
    rho = 1 - get_coincidence_tolerance(np.ones(1)) * np.array([0.5, 2])
    with use_precision():
        step_kernel = np.asarray(jax.jit(lambda r: compute_arccosine_kernel(0, r))(rho))
    correlations = compute_correlations(rho[None], np.ones(1), np.ones(2))[0]
    assert list(is_coincident(np.ones(2), rho, np.ones(2))) == [True, False]
    assert list(step_kernel == 0.5) == list(correlations == 1) == [True, False]
