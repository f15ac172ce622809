"""The tiled Cholesky solver when the factor exceeds memory."""

import errno
import os
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import widthwise as ww
from tests.cli.helpers import run_for_summary
from tests.helpers import draw_normal
from widthwise.core import resources, scratch
from widthwise.gp import cholesky
from widthwise.kernels.matrix import Kernel

X, Y, X_TEST = draw_normal(203, 4), draw_normal(203, 2, seed=1), draw_normal(19, 4, seed=2)


@pytest.fixture
def low_memory(monkeypatch):
    """Limit the available memory to a quarter of the kernel of `X`."""
    monkeypatch.setattr(resources, "_MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(resources, "get_available_memory", lambda: 2 * len(X) ** 2)
    monkeypatch.setattr(cholesky, "_MIN_TILE_SIZE", 8)


def set_free_disk_space(monkeypatch, size):
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=size))


def test_a_solve_on_disk_equals_a_dense_solve(low_memory, tmp_path, monkeypatch):
    post = ww.posterior(ww.mlp(), X, Y, noise=0.01)
    tiles = post._process.solver.export_arrays().values()
    resident_bytes = sum(tile.nbytes for tile in tiles if not isinstance(tile, scratch.DiskArray))
    assert 0 < resident_bytes < resources.get_available_memory()
    actual, leave_one_out = post.predict(X_TEST), post.leave_one_out([150, 3, 202, 3, 77])
    post.save(tmp_path / "post")
    monkeypatch.undo()
    k = ww.kernel(ww.mlp(), np.concatenate([X, X_TEST]))
    noisy, cross = k[:203, :203] + 0.01 * np.eye(203), k[203:, :203]
    inverse = np.linalg.inv(noisy)
    np.testing.assert_allclose(actual.mean, cross @ inverse @ Y, atol=1e-9)
    variance = np.diag(k[203:, 203:] - cross @ inverse @ cross.T)
    np.testing.assert_allclose(actual.variance[:, 0], variance, atol=1e-9)
    expected_variance = 1 / inverse.diagonal()[[150, 3, 202, 3, 77]]
    np.testing.assert_allclose(leave_one_out.variance[:, 0] + 0.01, expected_variance, rtol=1e-8)
    log_determinant = np.linalg.slogdet(2 * np.pi * noisy)[1]
    assert post.log_evidence == pytest.approx(
        -np.sum(Y * (inverse @ Y)) / 2 - log_determinant, rel=1e-9
    )
    for copy in (pickle.loads(pickle.dumps(post)), ww.load(tmp_path / "post")):
        np.testing.assert_allclose(copy.predict(X_TEST).variance, actual.variance, atol=1e-12)


def test_a_factor_that_exceeds_memory_and_disk_is_rejected_before_any_work(low_memory, monkeypatch):
    monkeypatch.setattr(Kernel, "create_plan", None)
    set_free_disk_space(monkeypatch, 100_000)
    with pytest.raises(ww.WidthwiseError, match=r"203 training points .* 0\.2 MB of disk"):
        ww.posterior(ww.mlp(), X, Y, noise=0.1)


def test_a_full_disk_raises_an_error_with_the_remedy(low_memory, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", raise_disk_full, raising=False)
    with pytest.raises(ww.WidthwiseError, match=r"No space left on device\. Set TMPDIR"):
        ww.posterior(ww.mlp(), X, Y, noise=0.1)


def test_a_memory_limit_sends_a_large_solve_to_disk(monkeypatch):
    set_free_disk_space(monkeypatch, 1e12)
    with ww.cluster(memory=resources.get_used_memory() + 1_000_000_000):
        assert not cholesky.plan_factorization(8000, np.dtype(float)).disk_bytes
        assert 1.6e9 < cholesky.plan_factorization(20_000, np.dtype(float)).disk_bytes < 1.8e9
        with pytest.raises(ww.WidthwiseError, match="even on disk"):
            cholesky.plan_factorization(400_000, np.dtype(float))


@pytest.mark.parametrize("saved_tile_size", [8, 64, 2048])
def test_a_saved_factor_that_exceeds_memory_loads_to_disk(
    saved_tile_size, request, tmp_path, monkeypatch
):
    monkeypatch.setattr(cholesky, "MAX_BLOCK_SIZE", saved_tile_size)
    post = ww.posterior(ww.mlp(), X, Y, noise=0.01)
    post.save(tmp_path / "post")
    expected = post.predict(X_TEST)
    request.getfixturevalue("low_memory")
    # As in real use, one saved tile is below the size that is checked against available memory.
    monkeypatch.setattr("widthwise.core.archive.require_memory", lambda *arguments: None)
    loaded = ww.load(tmp_path / "post")
    assert all(
        isinstance(tile, scratch.DiskArray)
        for tile in loaded._process.solver.export_arrays().values()
    )
    actual = loaded.predict(X_TEST)
    np.testing.assert_allclose(actual.mean, expected.mean, atol=1e-10)
    np.testing.assert_allclose(actual.variance, expected.variance, atol=1e-10)
    assert loaded.log_evidence == pytest.approx(post.log_evidence, rel=1e-11)


def test_a_model_loads_under_the_memory_limit_that_it_was_fitted_under(
    low_memory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=X, y=Y[:, 0])
    monkeypatch.setattr(cholesky, "MAX_BLOCK_SIZE", 8)
    options = "--noise", 0.1, "--readout-var", 1, "--test", "data.npz"
    expected = run_for_summary("predict", "data.npz", *options, "--save", "model.npz")
    assert os.path.getsize("model.npz") > resources.get_available_memory()
    actual = run_for_summary("predict", "data.npz", "--model", "model.npz")
    assert actual["r2"] == pytest.approx(expected["r2"], rel=1e-9)
