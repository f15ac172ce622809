"""Regression, and all of its callers, need only the `Solver` interface."""

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.gp.cholesky import TiledCholeskySolver
from widthwise.gp.solver import Solver

pytestmark = pytest.mark.optimised(False)
X, Y, X_TEST = draw_normal(6, 3), draw_normal(6, 2, seed=1), draw_normal(4, 3, seed=2)


class DenseSolver(Solver):
    """A minimal implementation, from the explicit inverse of NumPy's Cholesky factor."""

    max_rhs_count = 3

    def __init__(self, kernel, size, noise, dtype):
        rows = slice(0, size)
        self._lower = np.linalg.cholesky(kernel(rows, rows) + noise * np.eye(size))
        self._inverse = np.linalg.inv(self._lower)

    @property
    def factor_diagonal(self):
        return self._lower.diagonal()

    def solve(self, rhs):
        return self._inverse.T @ self._inverse @ rhs

    def solve_triangular(self, rhs):
        return self._inverse @ rhs

    def compute_quadratic_forms(self, rhs):
        return np.sum((self._inverse @ rhs) ** 2, axis=0)

    def compute_inverse_diagonal(self, indices):
        return np.sum(self._inverse[:, indices] ** 2, axis=0)

    def export_arrays(self):
        return {"tile_0_0": self._lower}


def test_another_solver_gives_the_same_results_and_stored_format(monkeypatch, tmp_path):
    def compute_results(post):
        prediction = post.predict(X_TEST, covariance=True)
        moments = prediction.mean, prediction.variance, prediction.covariance
        return post.log_evidence, *moments, post.leave_one_out().mean

    net = ww.mlp()
    expected = compute_results(ww.posterior(net, X, Y, noise=0.1))
    monkeypatch.setattr(TiledCholeskySolver, "from_kernel", DenseSolver)
    post = ww.posterior(net, X, Y, noise=0.1)
    assert isinstance(post._process.solver, DenseSolver)
    post.save(tmp_path / "post")
    for candidate in (post, ww.load(tmp_path / "post")):
        for actual, reference in zip(compute_results(candidate), expected, strict=True):
            np.testing.assert_allclose(actual, reference, atol=1e-12)
