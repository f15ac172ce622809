"""Kernels of networks on images."""

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.core.precision import use_precision

DENSE = ww.Dense(weight_var=1.5, bias_var=0.2)
RELU, POOL = ww.ReLU(), ww.GlobalAvgPool()


def build_conv(*geometry, kind=ww.Conv):
    return kind(*geometry, weight_var=1.7, bias_var=0.1)


SAME = build_conv((3, 3), 1, "same")
NETWORKS = {
    "myrtle": ww.myrtle(bias_var=0.1).layers[:-1],
    "even-and-valid": (build_conv((4, 2), 1, "same"), ww.GELU(), build_conv((2, 3)), RELU, POOL),
    "mixed-wrapping": (build_conv((3, 2), 1, "circular"), RELU, SAME, ww.Erf(), POOL),
    "strided": (SAME, RELU, build_conv((3, 3), 2, "same"), RELU, SAME, RELU, POOL),
    "overlapping-pool": (SAME, ww.AvgPool((3, 2), (2, 1)), RELU, SAME, RELU, ww.Flatten()),
    "large-pool": (SAME, RELU, ww.AvgPool((5, 5), 2), ww.Flatten(), DENSE, RELU),
    "pool-first": (ww.AvgPool((2, 2)), SAME, RELU, POOL),
    "residual": (SAME, ww.Residual(ww.LayerNorm(), RELU, SAME, RELU, SAME), RELU, POOL),
    "flow": (SAME, ww.ResNet(RELU, SAME, depth=2, shared=False), POOL, RELU),
    "local": (build_conv((3, 3), 2, "circular", kind=ww.LocallyConnected), RELU, SAME, RELU, POOL),
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.optimised(False)
def test_the_tiled_kernel_equals_the_pure_kernel(name):
    net, x = ww.Sequential(*NETWORKS[name], DENSE), draw_normal(7, 8, 7, 2)
    with use_precision():
        expected = np.asarray(net.kernel(x, kind="ntk"))
    np.testing.assert_allclose(
        ww.kernel(net, x[:5], x[2:], kind="ntk"), expected[:5, 2:], rtol=1e-11
    )


@pytest.mark.parametrize(
    ("net", "shape"),
    [
        (ww.cnn(2), (5, 4, 3)),
        (ww.cnn(1, size=(4,), pooled=True), (130, 1)),
        (ww.cnn(2, pooled=True), (5, 4, 3)),
        (ww.cnn(1, "tanh"), (5, 4, 1)),
    ],
    ids=["flat", "signal", "pooled", "tanh"],
)
def test_any_number_of_images_gives_the_same_entries(net, shape):
    x = draw_normal(101, *shape)
    kernel = ww.kernel(net, x)
    assert np.array_equal(kernel, kernel.T)
    np.testing.assert_allclose(ww.kernel(net, x[:37], x), kernel[:37], rtol=1e-11, atol=1e-13)
    variance = ww.posterior(net, x[:1], [0.0], noise=1e30).predict(x).variance
    np.testing.assert_allclose(variance, kernel.diagonal(), rtol=1e-11)


def test_pooled_images_too_large_for_memory_are_refused_with_the_size():
    with pytest.raises(ww.WidthwiseError, match=r"\(1000, 1000, 1\) needs [\d,.]+ GB"):
        ww.kernel(ww.cnn(pooled=True), np.zeros((1, 1000, 1000, 1)))
