"""Counts that are too large to compute or to store."""

import numpy as np
import pytest

import widthwise as ww
from tests.cli.helpers import run_for_error
from tests.helpers import draw_normal

pytestmark = pytest.mark.optimised(False)
NET, X, Y = ww.mlp(), draw_normal(6, 3), draw_normal(6, seed=1)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_descent_with_a_huge_step_count_stops_at_max_seconds(dtype):
    descent = ww.descend(NET, X, Y, X, width=4, steps=10**12, max_seconds=2, dtype=dtype)
    assert 0 < len(descent.losses) < 10**9 and descent.losses.dtype == dtype
    assert descent.losses[-1] < descent.losses[0]


@pytest.mark.parametrize("count", [10**12, 10**30, 10**400], ids=["1e12", "1e30", "1e400"])
@pytest.mark.parametrize(
    "compute",
    [
        lambda count: ww.Sphere(3).sample(count),
        lambda count: ww.Sphere(count).sample(1),
        lambda count: ww.draw_prior(NET, X, count),
        lambda count: ww.draw_prior(NET, X, outputs=count),
        lambda count: ww.initial_outputs(NET, X, width=4, draws=count),
        lambda count: ww.descend(NET, X, Y, X, width=count),
        lambda count: ww.learning_curve(NET, X, Y, noise=0.1, method="draws", draws=count),
        lambda count: ww.learning_curve(
            NET, ww.Sphere(3), lambda x: x[:, 0], noise=0.1, method="draws", sizes=[count]
        ),
    ],
)
def test_a_count_that_exceeds_memory_is_rejected(compute, count):
    with pytest.raises(ww.WidthwiseError, match=r"GB of memory|must be (at most|below)"):
        compute(count)


def test_a_huge_draw_count_on_the_command_line_gets_its_estimate(tmp_path):
    options = "--sizes", 10, "--draws", 10**12, "--plot", tmp_path / "curve.png"
    assert "--yes" in run_for_error("learning-curve", "quadratic", *options)
