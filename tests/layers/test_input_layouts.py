"""Which axes of an input are positions and channels, and the order of a table's columns."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import widthwise as ww
from tests.helpers import draw_normal

pytestmark = pytest.mark.optimised(False)

DENSE = ww.Dense(weight_var=1.5, bias_var=0.2)
FRAME, Y = pd.DataFrame(draw_normal(6, 3), columns=["age", "dose", "mass"]), draw_normal(6, seed=1)
SWAPPED = FRAME[["age", "mass", "dose"]]


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
@pytest.mark.parametrize("shape", [(5, 2), (2, 3, 4)])
def test_dense_acts_on_the_last_axis_before_flatten_or_a_pool(kind, shape):
    x, count = draw_normal(3, *shape), np.prod(shape[:-1])
    pixels = ww.kernel(ww.Sequential(DENSE, ww.ReLU(), DENSE), x.reshape(-1, shape[-1]), kind=kind)
    pixels = pixels.reshape(3, count, 3, count)
    flattened, pooled = (
        ww.kernel(ww.Sequential(DENSE, ww.ReLU(), reduction, DENSE), x, kind=kind)
        for reduction in (ww.Flatten(), ww.GlobalAvgPool())
    )
    np.testing.assert_allclose(flattened, np.einsum("ipjp->ij", pixels) / count)
    np.testing.assert_allclose(pooled, pixels.mean(axis=(1, 3)))


@pytest.mark.parametrize("shape", [(3, 8, 8), (2, 3, 4, 5)])
def test_a_leading_flatten_takes_any_shape(shape):
    x, net = draw_normal(3, *shape), ww.mlp()
    expected = ww.kernel(net, x.reshape(3, -1))
    np.testing.assert_allclose(ww.kernel(ww.Sequential(ww.Flatten(), net), x), expected, rtol=1e-13)
    assert np.array_equal(ww.kernel(net, x), expected)


def test_short_sequences_with_many_channels_are_accepted():
    x, net = draw_normal(2, 3, 50), ww.Sequential(ww.Conv((3,)), ww.Flatten(), ww.Dense())
    np.testing.assert_allclose(ww.kernel(net, x), np.einsum("ipc,jpc->ij", x, x) / 150)


@pytest.mark.parametrize("shape", [(13, 32, 32), (3, 8, 9)])
def test_channels_last_overrides_the_channels_first_heuristic(shape):
    x, net = draw_normal(2, *shape), ww.Sequential(ww.Conv((1, 1)), ww.Flatten(), ww.Dense())
    with pytest.raises(ww.WidthwiseError, match=r"channels-first.*ww\.ChannelsLast"):
        ww.kernel(net, x)
    declared, rows = ww.Sequential(ww.ChannelsLast(), net), x.reshape(2, -1)
    np.testing.assert_allclose(ww.kernel(declared, x), rows @ rows.T / rows.shape[1])
    assert ww.initial_outputs(declared, x, width=2).shape == (1, 2, 1)
    assert ww.from_description(ww.describe(declared)) == declared


def predict_after_loading(x_test):
    ww.posterior(ww.mlp(), FRAME, Y, noise=0.1).save("posterior.npz")
    return ww.load("posterior.npz").predict(x_test)


@pytest.mark.parametrize(
    "predict",
    [
        lambda x_test: ww.posterior(ww.mlp(), FRAME, Y, noise=0.1).predict(x_test),
        lambda x_test: ww.posterior(ww.mlp(), pa.table(FRAME), Y, noise=0.1).mean(pa.table(x_test)),
        lambda x_test: ww.posterior(lambda a, b: a @ b.T, FRAME, Y, noise=0.1).draw(x_test),
        predict_after_loading,
        lambda x_test: ww.kernel(ww.mlp(), FRAME, x_test),
        lambda x_test: ww.mlp().kernel(FRAME, x_test),
        lambda x_test: ww.gradient_flow(ww.mlp(), FRAME, Y, x_test),
        lambda x_test: ww.sample(ww.mlp(), FRAME, Y, x_test, width=2, noise=0.1),
        lambda x_test: ww.store_kernel(ww.mlp(), FRAME, x_test, path="kernel.zarr"),
        lambda x_test: ww.time_covariance(ww.resnet(), FRAME, x_test, times=[1]),
        lambda x_test: ww.learning_curve(ww.mlp(), FRAME, Y, x_test, Y, noise=0.1),
        lambda x_test: ww.equivalent_kernel(ww.mlp(), FRAME, Y, n=3, noise=0.1).at(2).mean(x_test),
    ],
    ids=range(12),
)
def test_swapped_columns_are_named(predict, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ww.WidthwiseError, match=r"Column 2 of .* is 'mass', but in x it is 'dose'"):
        predict(SWAPPED)


def test_the_same_columns_or_a_plain_array_are_accepted():
    post = ww.posterior(ww.mlp(), FRAME, Y, noise=0.1)
    expected = ww.posterior(ww.mlp(), FRAME.to_numpy(), Y, noise=0.1).mean(FRAME)
    assert np.array_equal(post.mean(SWAPPED[FRAME.columns]), expected)
    assert np.array_equal(post.mean(FRAME.to_numpy()), expected)
    with pytest.raises(ww.WidthwiseError, match=r"Column 3 of x_test is missing.*'mass'"):
        post.mean(FRAME[["age", "dose"]])
