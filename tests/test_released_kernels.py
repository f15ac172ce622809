"""Files from the first release, for networks whose kernel or input layout has changed since."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.estimators.model import Model

pytestmark = pytest.mark.optimised(False)

RELEASED = Path(__file__).parent / "released" / "changed-kernels"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
DENSE, Y = ww.Dense(), draw_normal(4, seed=1)
FLATTENED = ww.Sequential(DENSE, ww.ReLU(), ww.Flatten(), DENSE)
NESTED = ww.Sequential(DENSE, ww.Residual(ww.Residual(ww.ReLU(), DENSE)), DENSE)


@pytest.fixture(autouse=True)
def copy_released_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


@pytest.mark.parametrize(
    ("name", "shape"), [("flattened", (2, 2, 3)), ("many-channels", (5, 6, 6))]
)
def test_a_posterior_keeps_the_layout_that_it_was_fitted_with(name, shape):
    mean = ww.load(f"{name}.npz").mean(draw_normal(2, *shape, seed=2))
    np.testing.assert_allclose(mean, EXPECTED[name], rtol=1e-9)


def test_a_store_keeps_the_layout_that_it_was_made_with():
    stored, x = ww.open_kernel("flattened.zarr"), draw_normal(4, 2, 2, 3)
    upgraded = ww.Sequential(ww.Flatten(), FLATTENED)
    ww.store_kernel(upgraded, x, path="flattened.zarr")
    for net in (stored, FLATTENED, upgraded):
        mean = ww.posterior(net, x, Y, noise=0.1, kernel=stored).mean(
            draw_normal(2, 2, 2, 3, seed=2)
        )
        np.testing.assert_allclose(mean, EXPECTED["flattened"], rtol=1e-9)


def test_a_model_of_several_targets_predicts_the_same():
    forecast = Model.load(Path("two-targets.npz")).predict(draw_normal(2, 2, 2, 3, seed=2))
    np.testing.assert_allclose([forecast.mean, forecast.std], EXPECTED["two-targets"], rtol=1e-9)


def test_a_store_of_a_numerical_activation_is_still_recognised():
    net, x = ww.mlp(2, jax.nn.elu), draw_normal(4, 3)
    post = ww.posterior(net, x, Y, noise=0.1, kernel=ww.open_kernel("elu.zarr"))
    assert post.log_evidence == pytest.approx(ww.posterior(net, x, Y, noise=0.1).log_evidence)


def test_a_posterior_of_a_corrected_kernel_is_factorised_again(caplog):
    expected = ww.posterior(NESTED, draw_normal(4, 3), Y, noise=0.1)
    assert ww.load("nested.npz").log_evidence == expected.log_evidence
    assert "since been corrected" in caplog.text


def test_a_store_of_a_corrected_kernel_opens_but_does_not_predict():
    stored, x = ww.open_kernel("nested.zarr"), draw_normal(4, 3)
    np.testing.assert_allclose(np.asarray(stored).diagonal(), 2.5 * np.mean(x**2, axis=1))
    with pytest.raises(ww.WidthwiseError, match="computed wrongly"):
        ww.posterior(stored, x, Y, noise=0.1)
    with pytest.raises(ww.WidthwiseError, match="computed wrongly"):
        ww.store_kernel(NESTED, x, path="nested.zarr")
