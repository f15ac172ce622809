"""Saving and loading a posterior."""

import jax.numpy as jnp
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.core import archive
from widthwise.gp import cholesky

X, Y, X_TEST = draw_normal(30, 3), draw_normal(30, 2, seed=1), draw_normal(5, 3, seed=2)


class Sine(ww.Sin):
    def function(self, x):
        return jnp.sin(x)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_loaded_posterior_is_the_same_without_factorising(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(cholesky, "MAX_BLOCK_SIZE", 8)
    post = ww.posterior(ww.mlp(), X, Y, noise=0.1, dtype=dtype)
    post.save(tmp_path / "post")
    monkeypatch.undo()
    monkeypatch.delattr(cholesky.TiledCholeskySolver, "_factorize")
    loaded = ww.load(tmp_path / "post")
    assert loaded.log_evidence == post.log_evidence and loaded.net == post.net
    for name in ("mean", "variance"):
        before, after = (getattr(p.predict(X_TEST), name) for p in (post, loaded))
        assert after.dtype == dtype and np.array_equal(before, after)


@pytest.mark.parametrize("net", [ww.mlp(activation=Sine()), lambda a, b: (1 + a @ b.T) ** 2])
def test_your_own_code_is_passed_again_and_checked(tmp_path, net):
    post = ww.posterior(net, X, Y, noise=0.1)
    post.save(tmp_path / "post")
    assert np.array_equal(ww.load(tmp_path / "post", net=net).mean(X_TEST), post.mean(X_TEST))
    with pytest.raises(ww.WidthwiseError, match="custom code"):
        ww.load(tmp_path / "post")
    with pytest.raises(ww.WidthwiseError, match="not the one"):
        ww.load(tmp_path / "post", net=ww.mlp())


def test_format_1_stays_readable(tmp_path):
    """One point and a linear network: k = 4, so with noise 5 the factor is 3."""
    notes = {"layers": [{"layer": "Dense", "weight_var": 1.0}], "noise": 5.0}
    arrays = {"x": [[2.0]], "y": [9.0], "probe": [[4.0]], "tile_0_0": [[3.0]]}
    archive.write_archive(tmp_path / "post", "posterior", 1, notes, arrays)
    assert ww.load(tmp_path / "post").mean([[1.0]]) == pytest.approx([2.0])


def test_corrupt_and_newer_files_are_rejected(tmp_path):
    path = tmp_path / "post"
    ww.posterior(ww.mlp(), X, Y, noise=0.1).save(path)
    notes, arrays = archive.read_archive(path, "posterior", 2)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ww.WidthwiseError, match="corrupt"):
        ww.load(path)
    archive.write_archive(path, "posterior", 1, notes, arrays | {"tile_0_0": np.eye(7)})
    with pytest.raises(ww.WidthwiseError, match="corrupt"):
        ww.load(path)
    archive.write_archive(path, "posterior", 4, notes, arrays)
    with pytest.raises(ww.WidthwiseError, match="format 4"):
        ww.load(path)
