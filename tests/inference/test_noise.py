"""Noise for each point and each output, and added points, against a dense solve."""

import copy

import numpy as np
import pytest
from scipy.special import ndtri

import widthwise as ww
from tests.helpers import (
    assert_matches_case,
    assert_within_errors,
    draw_normal,
    estimate_by_importance_sampling,
)
from widthwise.core.archive import open_archive
from widthwise.core.scratch import DiskArray
from widthwise.gp import cholesky
from widthwise.inference.tuning import compute_evidence_gradient

pytestmark = pytest.mark.optimised(False)
NET = ww.mlp()
X, Y, X_TEST = draw_normal(21, 3), draw_normal(21, 3, seed=1), draw_normal(4, 3, seed=2)
POINT_NOISE = 0.1 * np.exp(1.5 * draw_normal(21, seed=3))
#: Each form of `noise`, with its value for every target.
NOISES = {
    "shared": (0.1, np.full(Y.shape, 0.1)),
    "point": (POINT_NOISE, np.tile(POINT_NOISE[:, None], 3)),
    "output": ([0.3, 0.01, 0.3], np.tile([0.3, 0.01, 0.3], (21, 1))),
    "target": (POINT_NOISE[:, None] * [1, 0, 2],) * 2,
}


def assert_matches_dense_solve(post, noise, atol=1e-9):
    """Compare every result at infinite width with NumPy's solution, output by output."""
    train, cross, test = ww.kernel(NET, X), ww.kernel(NET, X_TEST, X), ww.kernel(NET, X_TEST)
    prediction, left_out = post.predict(X_TEST, covariance=True), post.leave_one_out()
    covariances = np.broadcast_to(prediction.covariance.reshape(4, 4, -1), (4, 4, 3))
    log_evidence = 0
    for output, y in enumerate(Y.T):
        matrix = train + np.diag(noise[:, output])
        covariance = test - cross @ np.linalg.solve(matrix, cross.T)
        smoother = np.linalg.solve(matrix[:-1, :-1], train[-1, :-1])
        pairs = [
            (prediction.mean[:, output], cross @ np.linalg.solve(matrix, y)),
            (prediction.variance[:, output], covariance.diagonal()),
            (covariances[..., output], covariance),
            (left_out.mean[-1, output], smoother @ y[:-1]),
            (left_out.variance[-1, output], train[-1, -1] - smoother @ train[-1, :-1]),
        ]
        for actual, expected in pairs:
            np.testing.assert_allclose(actual, expected, atol=atol, rtol=0)
        log_determinant = np.linalg.slogdet(2 * np.pi * matrix)[1]
        log_evidence -= (y @ np.linalg.solve(matrix, y) + log_determinant) / 2
    assert post.log_evidence == pytest.approx(log_evidence, rel=atol)


@pytest.mark.parametrize("name", NOISES)
def test_noise_matches_a_dense_solve_before_and_after_saving(name, monkeypatch, tmp_path):
    monkeypatch.setattr(cholesky, "MAX_BLOCK_SIZE", 8)
    noise, expanded = NOISES[name]
    post = ww.posterior(NET, X, Y, noise=noise)
    post.save(tmp_path / "post")
    with open_archive(tmp_path / "post", "posterior", 3) as archive:
        assert archive.version == (2 if name == "shared" else 3)
    for candidate in (post, ww.load(tmp_path / "post"), copy.deepcopy(post)):
        assert_matches_dense_solve(candidate, expanded)
    assert_matches_dense_solve(
        ww.posterior(NET, X, Y, noise=noise, dtype="float32"), expanded, 3e-3
    )


@pytest.mark.parametrize("tile_size", [4, 2048])
@pytest.mark.parametrize("name", NOISES)
def test_added_points_match_a_dense_solve(name, tile_size, monkeypatch, tmp_path):
    monkeypatch.setattr(cholesky, "MAX_BLOCK_SIZE", tile_size)
    noise = NOISES[name][1]
    post = first = ww.posterior(NET, X[:1], Y[:1], noise=noise[:1])
    expected_mean = first.mean(X_TEST)
    for rows in map(slice, [1, 4, 5, 18], [4, 5, 18, 21]):
        options = {} if name in ("shared", "output") else {"noise": noise[rows]}
        post = post.add_points(X[rows], Y[rows], **options)
        assert first.add_points(X[rows], Y[rows], **options).y.shape[0] == 1 + len(X[rows])
    post.save(tmp_path / "post")
    for candidate in (post, ww.load(tmp_path / "post")):
        assert_matches_dense_solve(candidate, noise)
    np.testing.assert_array_equal(first.mean(X_TEST), expected_mean)


def test_adding_a_point_computes_one_row_and_shares_complete_tiles(monkeypatch):
    monkeypatch.setattr(cholesky, "MAX_BLOCK_SIZE", 8)
    matrix, pair_counts = ww.kernel(NET, X), []

    def compute_kernel(x1, x2):
        pair_counts.append(len(x1) * len(x2))
        return matrix[np.ix_(x1[:, 0].astype(int), x2[:, 0].astype(int))]

    post = ww.posterior(compute_kernel, range(20), Y[:-1], noise=0.1)
    pair_counts.clear()
    # Without memory for them, the new tiles go to disk.
    monkeypatch.setattr(cholesky.resources, "clip_to_available_memory", lambda size: 0)
    extended = post.add_points([20], Y[-1:])
    assert sum(pair_counts) == len(X)
    old, new = (each._process.solver.export_arrays() for each in (post, extended))
    assert new["tile_1_1"] is old["tile_1_1"] and isinstance(new["tile_2_0"], DiskArray)
    expected = matrix @ np.linalg.solve(matrix + 0.1 * np.eye(21), Y)
    np.testing.assert_allclose(extended.mean(range(21)), expected, atol=1e-9, rtol=0)


def test_points_are_added_on_accelerators_and_in_float32(accelerators, monkeypatch):
    monkeypatch.setattr(cholesky, "MAX_BLOCK_SIZE", 16)
    for dtype, atol in (("float64", 1e-9), ("float32", 3e-3)):
        post = ww.posterior(NET, X[:18], Y[:18], noise=POINT_NOISE[:18], dtype=dtype)
        extended = post.add_points(X[18:], Y[18:], noise=POINT_NOISE[18:, None])
        assert extended.y.dtype == dtype
        assert_matches_dense_solve(extended, NOISES["point"][1], atol)


def test_draws_and_intervals_use_the_noise_of_each_output():
    post = ww.posterior(NET, X, Y, noise=[3.0, 0.01, 3.0])
    prediction, draws = post.predict(X_TEST), post.draw(X_TEST, 20_000)
    np.testing.assert_allclose(draws.var(axis=0), prediction.variance, rtol=0.05)
    deviation = np.sqrt(prediction.variance + np.array([3.0, 0.01, 3.0]))
    np.testing.assert_allclose(prediction.interval()[1], prediction.mean + ndtri(0.975) * deviation)
    prediction = ww.posterior(NET, X, Y, noise=POINT_NOISE).predict(X_TEST)
    with pytest.raises(ww.WidthwiseError, match=r"interval\(noise=\)"):
        prediction.interval()
    expected = prediction.mean + ndtri(0.975) * np.sqrt(prediction.variance + 0.5)
    np.testing.assert_allclose(prediction.interval(noise=np.full((4, 1), 0.5))[1], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ww.posterior(NET, X[:3], Y[:3], noise=[1, 2, 3]), "ambiguous"),
        (lambda: ww.posterior(NET, X, Y, noise=[1, 2]), r"shape \(2,\)"),
        (lambda: ww.posterior(NET, X, Y, noise=[1, -2, 3]), "negative"),
        (lambda: ww.posterior(NET, X, Y, noise=[1, np.nan, 3]), "NaN"),
        (lambda: ww.posterior(NET, X, Y, noise=[1, 2, 3]).correction(X), "between outputs"),
        (lambda: ww.posterior(NET, X, Y, noise=[1, 2, 3]).predict(X, width=9), "between outputs"),
        (lambda: ww.sample(NET, X, Y, X, width=9, noise=[1, 2, 3]), "between outputs"),
        (lambda: ww.tune(NET, X, Y, noise=[1, 2, 3]), "between outputs"),
        (lambda: ww.train(NET, X, Y, X, width=9, noise=np.arange(21)), "0 at row 0"),
        (lambda: ww.posterior(NET, X, Y, noise=POINT_NOISE).add_points(X, Y), "new points'"),
        (lambda: ww.posterior(NET, X, Y, noise=0).add_points(X[2:3], Y[:1]), "Rows 2 and 21"),
        (lambda: ww.posterior(NET, X, Y, noise=1).add_points(X, Y[:, 0]), "new y has shape"),
    ],
)
def test_invalid_noise_is_refused_with_the_reason(call, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        call()


def test_tuning_keeps_each_points_noise_and_finds_a_maximum():
    y = np.abs(X[:, :1]) + np.sqrt(POINT_NOISE)[:, None] * Y[:, :1] / 3
    tuned = ww.tune(NET, X, y, noise=POINT_NOISE / 9)
    np.testing.assert_array_equal(tuned.noise, POINT_NOISE / 9)

    def compute_evidence(scale, noise_scale=1.0):
        net = tuned.net.with_readout_scale(scale)
        return ww.posterior(net, X, y, noise=noise_scale * tuned.noise).log_evidence

    assert tuned.log_evidence == pytest.approx(compute_evidence(1.0), abs=1e-9)
    assert tuned.log_evidence > max(compute_evidence(0.9), compute_evidence(1.1))
    gradient = compute_evidence_gradient(tuned.net, X, y, 1.0, 0.0, None, tuned.noise)
    expected = (compute_evidence(1.0, 1 + 1e-5) - compute_evidence(1.0, 1 - 1e-5)) / 2e-5
    assert gradient.noise_gradient == pytest.approx(expected, rel=1e-5)


SMALL_DATA, SMALL_NOISE = (X[:4], 2 * Y[:4, 0], X[:2]), np.array([0.1, 1.0, 0.3, 2.0])


@pytest.mark.optimised(True)
def test_a_finite_width_uses_each_points_noise():
    expected = estimate_by_importance_sampling(NET, *SMALL_DATA, width=8, noise=SMALL_NOISE)
    post = ww.posterior(NET, *SMALL_DATA[:2], noise=SMALL_NOISE)
    trained = ww.train(NET, *SMALL_DATA, width=8, noise=SMALL_NOISE, rtol=0.03)
    for run in (post.predict(X[:2], width=8), trained):
        assert run.noise is None
        assert_matches_case(run, vars(expected))
    draws = post.draw(X[:2], 1000, width=8)
    assert_within_errors(draws.mean(axis=0), 1.2 * draws.std(axis=0) / 1000**0.5, expected.mean)
    np.testing.assert_allclose(draws.var(axis=0), expected.variance, rtol=0.2)


def test_a_correction_with_halved_noise_equals_that_of_a_repeated_point():
    x, y, rows = X[:4], Y[:4, 0], [0, 1, 2, 3, 1]
    actual = ww.posterior(NET, x, y, noise=[0.2, 0.1, 0.2, 0.2]).correction(X_TEST)
    expected = ww.posterior(NET, x[rows], y[rows], noise=0.2).correction(X_TEST)
    np.testing.assert_allclose(actual.mean, expected.mean, atol=1e-7)
    np.testing.assert_allclose(actual.variance, expected.variance, atol=1e-7)
