"""Blocks with hoisted work give the kernel of the layers' rules on whole covariances."""

import jax
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.kernels.matrix import Kernel
from widthwise.kernels.pair_evaluator import PairEvaluator

DROPOUT = ww.Sequential(ww.Dense(), ww.Dropout(0.3), ww.transformer(1, "relu"))


@pytest.mark.parametrize(
    ("net", "length", "n"), [(DROPOUT, 40, 37), (DROPOUT, 5, 37), (ww.rnn(2), 9, 70)]
)
def test_partial_and_diagonal_tiles_equal_the_untiled_kernel(net, length, n):
    lengths = np.random.default_rng(0).integers(1, length + 1, (n, 1))
    x = ww.Inputs(draw_normal(n, length, 2), np.arange(length) < lengths)
    evaluator = Kernel(net, x).create_plan(x, x).evaluator
    assert isinstance(evaluator, PairEvaluator)
    assert evaluator.side < n
    with jax.enable_x64():
        expected = np.asarray(net.kernel(x))
    np.testing.assert_allclose(ww.kernel(net, x), expected, rtol=1e-11)
    np.testing.assert_allclose(ww.kernel(net, x[:3], x[3:]), expected[:3, 3:], rtol=1e-11)
