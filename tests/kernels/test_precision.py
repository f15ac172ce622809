"""Results in float32 against those in float64."""

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.gp import regression

pytestmark = pytest.mark.optimised(False)


@pytest.mark.parametrize(
    ("depth", "shape", "noise", "dtype"),
    [
        (20, (1500, 2), 1e-4, np.float64),
        (20, (1500, 2), 0.1, np.float32),
        (1, (600, 1), 3e-4, np.float64),
        (3, (500, 40), 0, np.float32),
    ],
)
def test_a_float32_posterior_is_within_its_stated_tolerance(depth, shape, noise, dtype):
    x, x_test = draw_normal(*shape), draw_normal(200, shape[1], seed=1)
    y = np.sin(2 * x[:, 0]) + 0.1 * draw_normal(len(x), seed=2)
    single, double = (
        ww.posterior(ww.mlp(depth), x, y, noise=noise, dtype=precision).predict(x_test)
        for precision in ("float32", "float64")
    )
    assert single.mean.dtype == dtype
    assert np.all(np.abs(single.mean - double.mean) <= 0.05 * np.sqrt(double.variance + noise))
    np.testing.assert_allclose(single.variance + noise, double.variance + noise, rtol=0.05)


def test_refinement_keeps_a_posterior_in_float32_that_would_be_too_coarse(monkeypatch, tmp_path):
    monkeypatch.setattr(regression, "MAX_BLOCK_SIZE", 400)
    x, x_test = draw_normal(1000, 5), draw_normal(200, 5, seed=1)
    y = 15 * np.sin(2 * x[:, 0])
    expected = ww.posterior(ww.mlp(3), x, y, noise=0.01).mean(x_test)
    refined = ww.posterior(ww.mlp(3), x, y, noise=0.01, dtype="float32")
    refined.save(tmp_path / "post")
    means = [post.mean(x_test) for post in (refined, ww.load(tmp_path / "post"))]
    monkeypatch.setattr(regression.GaussianProcess, "refine_weights", lambda *_: None)
    assert ww.posterior(ww.mlp(3), x, y, noise=0.01, dtype="float32").x.dtype == np.float64
    unrefined_error = np.abs(ww.load(tmp_path / "post").mean(x_test) - expected).max()
    for mean in means:
        assert mean.dtype == np.float32
        assert np.abs(mean - expected).max() < min(unrefined_error / 2, 0.05 * np.sqrt(0.01))


def test_a_float32_store_that_is_too_coarse_for_the_noise_is_refused(tmp_path):
    x = draw_normal(300, 2)
    stored = ww.store_kernel(ww.mlp(), x, path=tmp_path / "kernel.zarr", dtype="float32")
    with pytest.raises(ww.WidthwiseError, match=r"too coarse.*float64"):
        ww.posterior(stored, x, draw_normal(300, seed=1), noise=1e-4, dtype="float32")


def test_float32_sampling_that_rounding_would_distort_is_refused():
    x = draw_normal(200, 2)
    with pytest.raises(ww.WidthwiseError, match=r"noise=1e-05.*float64"):
        ww.sample(ww.mlp(), x, x[:, 0], x[:1], width=300, noise=1e-5, dtype="float32")
