"""The preset networks."""

from functools import partial

import jax
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal

pytestmark = pytest.mark.optimised(False)


def test_a_cnn_and_a_locally_connected_network_have_one_kernel_unless_pooled():
    x = draw_normal(3, 5, 5, 1)
    np.testing.assert_allclose(ww.kernel(ww.cnn(2), x), ww.kernel(ww.cnn(2, local=True), x))
    pooled = (ww.kernel(ww.cnn(2, pooled=True, local=local), x) for local in (False, True))
    assert np.all(np.subtract(*pooled) > 0.1)


def test_the_papers_network_has_25_dense_units_for_each_channel():
    initialize = partial(ww.paper_cnn().init, x=draw_normal(1, 32, 32, 3), width=2, outputs=10)
    params = jax.eval_shape(lambda: initialize(jax.random.key(0)))
    assert [p["weight"].shape for p in params if p][-3:] == [(50, 2), (128, 50), (50, 10)]


def test_myrtle_lists_its_depths():
    with pytest.raises(ww.WidthwiseError, match="5, 7 or 10"):
        ww.myrtle(6)
