"""The estimators and the kernel for scikit-learn."""

import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, WhiteKernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.sklearn import NetworkClassifier, NetworkKernel, NetworkRegressor

X, X_TEST = draw_normal(60, 3), draw_normal(9, 3, seed=1)
Y = np.abs(X[:, 0]) + 0.1 * draw_normal(60, seed=2)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", [NetworkRegressor, NetworkClassifier])
def test_scikit_learns_checks_pass(estimator):
    results = check_estimator(estimator())
    assert sum(result["status"] == "passed" for result in results) > 45


@pytest.mark.parametrize(
    ("estimator", "y"),
    [(NetworkRegressor, Y), (NetworkClassifier, np.where(Y > 0.7, "far", "near"))],
)
def test_a_grid_search_prefers_the_nonlinear_network(estimator, y):
    pipeline = Pipeline([("scale", StandardScaler()), ("model", estimator())])
    grid = {"model__net": [ww.mlp(0), ww.mlp(1)]}
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(X, y)
    assert search.best_params_["model__net"].depth == 1 and search.best_score_ > 0.8


def test_the_deviation_includes_the_noise_in_the_targets_units():
    y = 20_000 + 300 * Y
    model = NetworkRegressor(noise=900.0, preprocess="none").fit(X, y)
    kernel = ConstantKernel(y.var()) * NetworkKernel(model.net_) + WhiteKernel(900.0)
    reference = GaussianProcessRegressor(kernel, optimizer=None).fit(X, y - y.mean())
    mean, std = reference.predict(X_TEST, return_std=True)
    np.testing.assert_allclose(model.predict(X_TEST, return_std=True), [y.mean() + mean, std])
    np.testing.assert_allclose(model.predict(X_TEST), y.mean() + mean)


def test_scikit_learn_finds_the_same_scale_and_noise():
    model = NetworkRegressor(preprocess="none").fit(X, Y)
    kernel = ConstantKernel() * NetworkKernel() + WhiteKernel()
    reference = GaussianProcessRegressor(kernel, normalize_y=True).fit(X, Y)
    fitted = [model.net_.readout.weight_var / 2, model.noise_ / Y.var()]
    np.testing.assert_allclose(np.exp(reference.kernel_.theta), fitted, rtol=1e-3)


def test_a_width_moves_the_mean_by_the_correction():
    model = NetworkRegressor(width=5000, noise=0.05, preprocess="none").fit(X, Y)
    post = ww.posterior(model.net_, X, (Y - Y.mean()) / Y.std(), noise=0.05 / Y.var())
    shift = (model.predict(X_TEST) - Y.mean()) / Y.std() - post.mean(X_TEST)
    expected = post.correction(X_TEST, rtol=0.1).mean / 5000
    assert np.linalg.norm(shift - expected) < 0.5 * np.linalg.norm(expected)


def test_a_network_without_biases_classifies_iris():
    x, y = load_iris(return_X_y=True)
    model = NetworkClassifier(ww.mlp(bias_var=0), preprocess="none").fit(x[::2], y[::2])
    assert model.score(x[1::2], y[1::2]) > 0.93


def test_the_diagonal_of_an_odes_kernel_is_refined_too():
    net = ww.Sequential(ww.Dense(), ww.NeuralODE(ww.Dense(), time=2.0, nodes=2), ww.Dense())
    np.testing.assert_allclose(NetworkKernel(net).diag(X), np.i0(4) * np.mean(X**2, 1), rtol=1e-6)
