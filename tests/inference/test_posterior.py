"""The posterior at infinite width."""

import numpy as np
import pytest
from scipy import linalg, stats
from scipy.stats import norm
from sklearn.datasets import load_iris
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import widthwise as ww
from tests.helpers import draw_normal, parametrize_reference
from tests.inference.helpers import assert_joint_distribution
from widthwise.gp import cholesky

X, Y = draw_normal(30, 3), draw_normal(30, 2, seed=1)


@parametrize_reference("corrections")
def test_predictions_match_the_reference(case):
    net = ww.from_description(case["layers"])
    post = ww.posterior(net, case["x"], case["y"], noise=case["noise"])
    prediction = post.predict(case["x_test"])
    np.testing.assert_allclose(prediction.mean, case["gp_mean"], rtol=1e-9)
    np.testing.assert_allclose(prediction.variance[:, -1], case["gp_variance"], rtol=1e-9)
    assert post.log_evidence == pytest.approx(case["log_evidence"], rel=1e-10)
    assert not prediction.mean_error.any()


def test_several_tiles_and_batches_match_a_direct_solve(monkeypatch):
    # Three tiles of training points and four batches of test points. The last of each is partial.
    monkeypatch.setattr(cholesky, "MAX_BLOCK_SIZE", 256)
    monkeypatch.setattr("widthwise.kernels.matrix.MAX_CHUNK_SIDE", 256)
    monkeypatch.setattr("widthwise.inference.limit._MIN_BATCH_ENTRIES", 1)
    net, x, y, x_test = (
        ww.mlp(2),
        draw_normal(600, 6),
        draw_normal(600, 2, seed=1),
        draw_normal(400, 6, seed=2),
    )
    post = ww.posterior(net, x, y, noise=0.3)
    prediction = post.predict(x_test, covariance=True)
    matrix, cross = ww.kernel(net, x) + 0.3 * np.eye(len(x)), ww.kernel(net, x, x_test)
    factor = linalg.cho_factor(matrix)
    solved = linalg.cho_solve(factor, np.column_stack([y, cross]))
    covariance = ww.kernel(net, x_test) - cross.T @ solved[:, 2:]
    np.testing.assert_allclose(prediction.mean, cross.T @ solved[:, :2], atol=1e-9)
    np.testing.assert_allclose(post.mean(x_test), prediction.mean, atol=1e-12)
    np.testing.assert_allclose(prediction.covariance, covariance, atol=1e-10)
    np.testing.assert_allclose(prediction.variance[:, 0], covariance.diagonal(), atol=1e-10)
    complexity = np.log(2 * np.pi * factor[0].diagonal() ** 2).sum()
    assert post.log_evidence == pytest.approx(
        -np.sum(y * solved[:, :2]) / 2 - complexity, rel=1e-10
    )


@pytest.mark.parametrize("outputs", [(), (1,), (3,), (2, 2)])
@pytest.mark.optimised(False)
def test_results_have_the_shape_of_y(outputs):
    post = ww.posterior(ww.mlp(), draw_normal(6, 3), draw_normal(6, *outputs), noise=0.1)
    for result in (post.predict(draw_normal(1, 3)), post.correction(draw_normal(1, 3), samples=1)):
        parts = (result.mean, result.variance, result.mean_error, result.variance_error)
        assert {part.shape for part in parts} == {(1, *outputs)}
        assert "variance" in repr(result)


def test_intervals_include_the_noise():
    prediction = ww.posterior(ww.mlp(), draw_normal(6, 3), draw_normal(6), noise=0.5).predict(
        draw_normal(4, 3)
    )
    expected = stats.norm(prediction.mean, np.sqrt(prediction.variance + 0.5)).interval(0.9)
    np.testing.assert_allclose(prediction.interval(0.9), expected)
    with pytest.raises(ww.WidthwiseError, match="between 0 and 1"):
        prediction.interval(95)


def test_the_training_data_are_copied():
    x, y = draw_normal(6, 3), draw_normal(6)
    post = ww.posterior(ww.mlp(), x, y, noise=0.1)
    before = post.mean(draw_normal(2, 3))
    x[:], y[:] = 0, 0
    assert np.array_equal(post.mean(draw_normal(2, 3)), before)


def test_duplicate_and_parallel_rows_give_finite_results():
    x, labels = load_iris(return_X_y=True)
    post = ww.posterior(ww.mlp(2, bias_var=0), x[::2], np.eye(3)[labels[::2]], noise=1e-3)
    prediction = post.predict(x)
    assert np.mean(prediction.mean.argmax(axis=1)[1::2] == labels[1::2]) > 0.93
    assert np.all(prediction.variance >= 0)
    assert np.isfinite(post.correction(x, samples=1).mean).all()


@pytest.mark.parametrize("seed", range(5))
def test_equal_rows_without_noise_are_identified(seed):
    x = draw_normal(8, 3, seed=seed)
    x[5] = x[2]
    with pytest.raises(ww.WidthwiseError, match=r"Rows 2 and 5 .* more noise"):
        ww.posterior(ww.mlp(3), x, draw_normal(8), noise=0)


def test_distinct_rows_without_noise_are_interpolated():
    x, y = draw_normal(8, 3), draw_normal(8)
    np.testing.assert_allclose(ww.posterior(ww.mlp(), x, y, noise=0).mean(x), y, atol=1e-10)


def test_points_on_a_line_match_an_extended_precision_solve():
    x, x_test = np.linspace(-3, 3, 200), np.array([-3.5, 0.123, 2.0])
    prediction = ww.posterior(ww.mlp(2), x, np.sin(2 * x), noise=1e-4).predict(x_test)

    points, pi = np.longdouble([*x, *x_test]), np.arccos(np.longdouble(-1))
    kernel = 2 * np.outer(points, points) + 0.1
    for _ in range(2):
        scale = np.sqrt(np.outer(kernel.diagonal(), kernel.diagonal()))
        angle = np.arccos(np.minimum(kernel / scale, 1))
        kernel = (scale * np.sin(angle) + (pi - angle) * kernel) / pi + 0.1
    matrix, cross = kernel[:200, :200] + 1e-4 * np.eye(200), kernel[200:, :200]
    rhs = np.column_stack([np.sin(2 * x), cross.T])
    solved = np.zeros_like(rhs)
    # Iterative refinement, with residuals in extended precision.
    for _ in range(3):
        solved += np.linalg.solve(matrix.astype(float), (rhs - matrix @ solved).astype(float))
    mean, variance = cross @ solved[:, 0], np.diag(kernel[200:, 200:] - cross @ solved[:, 1:])
    np.testing.assert_allclose(prediction.mean, mean.astype(float), atol=1e-8)
    np.testing.assert_allclose(prediction.variance, variance.astype(float), rtol=1e-6)


def test_variances_are_never_negative_for_close_inputs_and_large_targets():
    x = 1 + 1e-4 * draw_normal(60, 2)
    post = ww.posterior(ww.mlp(20, "erf"), x, 20_000 + draw_normal(60), noise=1e-12)
    prediction = post.predict(x, covariance=True)
    assert np.all(prediction.variance >= 0)
    assert np.all(prediction.covariance.diagonal() >= 0)
    np.testing.assert_allclose(prediction.mean, 20_000, atol=5)


def test_leave_one_out_matches_refitting():
    post = ww.posterior(ww.mlp(), X, Y, noise=0.1)
    refits = [
        ww.posterior(ww.mlp(), np.delete(X, i, 0), np.delete(Y, i, 0), noise=0.1).predict(X[[i]])
        for i in range(len(X))
    ]
    mean, variance = np.vstack([r.mean for r in refits]), np.vstack([r.variance for r in refits])
    scores = post.leave_one_out()
    np.testing.assert_allclose([scores.mean, scores.variance], [mean, variance], rtol=1e-8)
    assert scores.mean_squared_error == pytest.approx(np.mean((mean - Y) ** 2))
    assert scores.log_density == pytest.approx(norm.logpdf(Y, mean, (variance + 0.1) ** 0.5).mean())
    np.testing.assert_allclose(post.leave_one_out([7, 2]).mean, mean[[7, 2]])


@pytest.mark.parametrize("rows", [[], [30], slice(0)])
def test_leave_one_out_rejects_rows_that_select_nothing(rows):
    with pytest.raises(ww.WidthwiseError, match="30 training points"):
        ww.posterior(ww.mlp(), X, Y, noise=0.1).leave_one_out(rows)


def test_draws_have_the_posterior_distribution():
    x_test = draw_normal(3, 3, seed=3)[[0, 1, 2, 2]]
    post = ww.posterior(ww.mlp(), X, Y, noise=0.1)
    expected = post.predict(x_test, covariance=True)
    assert_joint_distribution(post.draw(x_test, 100_000), expected.mean, expected.covariance)
    assert np.array_equal(post.draw(x_test, seed=1), post.draw(x_test, seed=1))


def test_a_kernel_function_matches_scikit_learn():
    x_test = draw_normal(5, 3, seed=3)
    reference = GaussianProcessRegressor(RBF(2.0), alpha=0.1, optimizer=None).fit(X, Y)
    post = ww.posterior(RBF(2.0), X, Y, noise=0.1)
    prediction = post.predict(x_test)
    np.testing.assert_allclose(
        [prediction.mean, prediction.variance**0.5], reference.predict(x_test, True)
    )
    assert post.log_evidence == pytest.approx(reference.log_marginal_likelihood_value_)
    with pytest.raises(ww.WidthwiseError, match="only infinite width"):
        post.predict(x_test, width=100)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: np.sum(a * b, axis=1), "returned shape"),
        (lambda a, b: a @ b.T + a[:, :1], "symmetric"),
        (lambda a, b: np.nan * (a @ b.T), "NaN"),
        (ww.mlp, "must be a network"),
    ],
)
def test_an_invalid_kernel_function_is_rejected(function, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        ww.posterior(function, X, Y, noise=0.1)


def replace_row(array, row, value):
    array[row] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": replace_row(draw_normal(5, 2), 3, np.nan)}, "x has NaN.* row 3"),
        ({"y": replace_row(draw_normal(5), 4, np.inf)}, "y has NaN or infinity.* row 4"),
        ({"x": np.ma.masked_greater(np.arange(10.0).reshape(5, 2), 6)}, "row 3"),
        ({"x": np.zeros((0, 2))}, "x is empty"),
        ({"y": draw_normal(4)}, "x has 5 rows but y has 4"),
        ({"y": list("abcde")}, "y must be an array of real numbers"),
        ({"x": draw_normal(5, 2) * 1j}, "real numbers"),
        ({"noise": -1}, "noise must not be negative"),
        ({"dtype": "int32"}, "dtype"),
    ],
)
def test_invalid_data_are_rejected(change, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        ww.posterior(
            ww.mlp(), **({"x": draw_normal(5, 2), "y": draw_normal(5), "noise": 0.1} | change)
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_test": draw_normal(2, 3)}, r"x_test has shape \(3,\)"),
        ({"x_test": replace_row(draw_normal(2, 2), 1, np.nan)}, "x_test has NaN.* row 1"),
        ({"width": -4}, "width must be an integer"),
        ({"width": 2.5}, "width must be an integer"),
        ({"width": [8, 8]}, "2 entries.* 1 hidden"),
    ],
)
def test_invalid_prediction_arguments_are_rejected(change, message):
    post = ww.posterior(ww.mlp(), draw_normal(5, 2), draw_normal(5), noise=0.1)
    with pytest.raises(ww.WidthwiseError, match=message):
        post.predict(**({"x_test": draw_normal(2, 2)} | change))
