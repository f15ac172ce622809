"""The data and the assertions that the tests of the samplers share."""

from tests.helpers import assert_within_errors, draw_normal

#: x, y and x_test. Tests with equal shapes, networks and widths share compiled code.
DATA = (draw_normal(4, 3), draw_normal(4, seed=1), draw_normal(2, 3, seed=2))


def assert_converged_to(run, expected):
    assert run.converged
    assert_within_errors(run.mean, run.mean_error, expected.mean, expected.mean_error)
    assert_within_errors(
        run.variance, run.variance_error, expected.variance, expected.variance_error
    )
