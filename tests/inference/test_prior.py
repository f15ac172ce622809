"""Draws from the prior."""

import widthwise as ww
from tests.helpers import draw_normal
from tests.inference.helpers import assert_joint_distribution


def test_draws_have_the_prior_distribution():
    x = draw_normal(3, 3, seed=3)[[0, 1, 2, 2]]
    draws = ww.draw_prior(ww.mlp(), x, 100_000, outputs=2)
    assert_joint_distribution(draws, 0, ww.kernel(ww.mlp(), x))
    assert ww.draw_prior(ww.mlp(), x).shape == (1, 4)
