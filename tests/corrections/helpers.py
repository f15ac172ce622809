"""Problems that several test modules use, so that they share compiled code."""

import numpy as np

import widthwise as ww
from tests.helpers import assert_within_errors, draw_normal


def build_degenerate_inputs(n, d, seed):
    """Return `x` and 5 test inputs, with equal, parallel, opposite, zero and dependent rows."""
    x = draw_normal(n, d, seed=seed)
    x[1], x[2], x[3], x[4], x[6] = x[0], 2 * x[0], -x[0], 0, x[0] - x[5]
    return x, np.vstack([draw_normal(2, d, seed=seed + 1), x[0], -x[5], 0 * x[0]])


def fit_reference_case(case):
    net = ww.from_description(case["layers"])
    return ww.posterior(net, case["x"], case["y"], noise=case["noise"])


def assert_moments_agree(first, second, sigmas=4):
    """Assert that two estimates differ by less than `sigmas` standard errors."""
    assert_within_errors(first.mean, first.mean_error, second.mean, second.mean_error, sigmas)
    assert_within_errors(
        first.variance, first.variance_error, second.variance, second.variance_error, sigmas
    )
