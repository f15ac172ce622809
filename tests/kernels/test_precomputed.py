"""A posterior from a kernel matrix."""

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal

FEATURES, Y = draw_normal(12, 20), draw_normal(12, 2, seed=1)
MATRIX = FEATURES @ FEATURES.T / 20
TRAIN, CROSS, TEST = MATRIX[:8, :8], MATRIX[8:, :8], MATRIX[8:, 8:]
SMOOTHER = np.linalg.solve(TRAIN + 0.1 * np.eye(8), CROSS.T).T
TEST_INDICES = np.arange(8, 12)


def fit_blocks(*blocks):
    kernel = ww.PrecomputedKernel(*blocks)
    return ww.posterior(kernel, kernel.train_indices, Y[:8], noise=0.1)


def test_a_matrix_or_its_blocks_match_a_dense_solve_after_saving(tmp_path):
    order = np.array([5, 0, 7, 2, 1, 6])
    partial = ww.posterior(MATRIX, order, Y[order], noise=0.1)
    for post in (fit_blocks(TRAIN, CROSS, TEST), partial.add_points([3, 4], Y[3:5])):
        post.save(tmp_path / "post")
        prediction = ww.load(tmp_path / "post").predict(TEST_INDICES, covariance=True)
        np.testing.assert_allclose(prediction.mean, SMOOTHER @ Y[:8], atol=1e-12)
        np.testing.assert_allclose(prediction.covariance, TEST - SMOOTHER @ CROSS.T, atol=1e-12)
    np.testing.assert_array_equal(MATRIX, FEATURES @ FEATURES.T / 20)
    np.testing.assert_array_equal(post.net([11, 0], [1, 9]), MATRIX[np.ix_([11, 0], [1, 9])])


def test_only_the_blocks_that_a_result_needs_are_required():
    post = fit_blocks(TRAIN, CROSS)
    np.testing.assert_allclose(post.mean(post.net.test_indices), SMOOTHER @ Y[:8], atol=1e-12)
    with pytest.raises(ww.WidthwiseError, match="each test point with itself"):
        post.predict(TEST_INDICES)
    post = fit_blocks(TRAIN, CROSS, TEST.diagonal())
    expected = np.diag(TEST - SMOOTHER @ CROSS.T)
    np.testing.assert_allclose(post.predict(TEST_INDICES).variance[:, 1], expected, atol=1e-12)
    with pytest.raises(ww.WidthwiseError, match="between test points"):
        post.draw(TEST_INDICES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_blocks(CROSS), "must be square"),
        (lambda: fit_blocks(np.triu(TRAIN)), "not a covariance"),
        (lambda: fit_blocks(TRAIN, CROSS.T), r"shape \(m, 8\)"),
        (lambda: fit_blocks(TRAIN, CROSS, TRAIN), "cross has 4 rows"),
        (lambda: fit_blocks(TRAIN).mean([8]), "from 0 to 7"),
        (lambda: fit_blocks(TRAIN).mean([0.5]), "got 0.5"),
        (lambda: ww.posterior(MATRIX, FEATURES, Y, noise=0.1), "one index for each point"),
        (lambda: fit_blocks(TRAIN).predict([0], width=8), "only infinite width"),
    ],
)
def test_invalid_blocks_and_indices_are_refused(call, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        call()
