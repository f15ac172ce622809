"""An empirical NTK in a store."""

import numpy as np
import pytest

import widthwise as ww
from tests.training.helpers import (
    apply_mlp,
    apply_normalized,
    assert_kernels_match,
    average_outputs,
    compute_explicit_ntk,
    create_mlp_problem,
)

pytestmark = pytest.mark.optimised(False)
PARAMS, X, X_TEST = create_mlp_problem()


def test_a_store_holds_the_ntk_and_is_repaired_only_for_the_same_model(tmp_path):
    path = tmp_path / "ntk.zarr"
    kernel = average_outputs(compute_explicit_ntk(apply_mlp, PARAMS, np.vstack([X, X_TEST])))
    ww.store_empirical_ntk(apply_mlp, PARAMS, X, X_TEST, path=path, chunk=4)
    (path / "train/c/2/1").write_bytes(b"corrupt")
    with pytest.raises(ww.WidthwiseError, match="was not changed"):
        ww.store_empirical_ntk(apply_mlp, [1.001 * p for p in PARAMS], X, X_TEST, path=path)
    stored = ww.store_empirical_ntk(apply_mlp, PARAMS, X, X_TEST, path=path)
    assert_kernels_match(np.asarray(stored), kernel[:11, :11])
    assert_kernels_match(stored.test_block(), kernel[11:, :11])
    assert_kernels_match(stored.test_diagonal(), kernel.diagonal()[11:])
    np.testing.assert_array_equal(stored.inputs()[0], X)


def test_every_array_of_a_pytree_identifies_the_inputs(tmp_path):
    def apply(params, x):
        return apply_mlp(params, x[0] * x[1][:, None])

    path, counts = tmp_path / "ntk.zarr", np.arange(len(X))
    stored = ww.store_empirical_ntk(apply, PARAMS, (X, counts), path=path)
    expected = average_outputs(compute_explicit_ntk(apply_mlp, PARAMS, X * counts[:, None]))
    assert_kernels_match(np.asarray(stored), expected)
    with pytest.raises(ww.WidthwiseError, match="other inputs"):
        ww.store_empirical_ntk(apply, PARAMS, (X, counts.clip(max=9)), path=path)


def test_a_coupled_model_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ww.WidthwiseError, match="depends on the other rows"):
        ww.store_empirical_ntk(apply_normalized, PARAMS, X, path=tmp_path / "ntk.zarr")
    assert not any(tmp_path.iterdir())
