"""Tuning by evidence and the estimators, against scikit-learn's Gaussian processes."""

import numpy as np
from harness import Row, create_limit_row, create_ratio_row, create_speedup_row, measure

import widthwise as ww

PEER_NAME = "scikit-learn's RBF GP"


def make_friedman_data(n):
    """Return Friedman's first regression problem, standardised."""
    from sklearn.datasets import make_friedman1

    x, y = make_friedman1(n, noise=1.0, random_state=0)
    return (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()


def build_rbf_regressor():
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    return GaussianProcessRegressor(
        kernels.ConstantKernel() * kernels.RBF() + kernels.WhiteKernel()
    )


def prepare_tuning(n, use_peer=False):
    """The call returns the log evidence."""
    x, y = make_friedman_data(n)
    if use_peer:
        model = build_rbf_regressor()
        return lambda: model.fit(x, y).log_marginal_likelihood_value_
    return lambda: ww.tune(ww.mlp(), x, y).log_evidence


def prepare_regressor(n, use_peer=False):
    """The call returns R² on 500 other points."""
    from sklearn.metrics import r2_score

    from widthwise.sklearn import NetworkRegressor

    x, y = make_friedman_data(n + 500)
    model = build_rbf_regressor() if use_peer else NetworkRegressor(tune=True)
    return lambda: r2_score(y[n:], model.fit(x[:n], y[:n]).predict(x[n:], return_std=True)[0])


def load_shuffled_digits():
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return ((x - x.mean()) / x.std())[order], y[order]


def prepare_ode_tuning(n):
    """The call returns the log evidence."""
    x, labels = load_shuffled_digits()
    return lambda: ww.tune(ww.neural_ode(), x[:n], np.eye(10)[labels[:n]] - 0.1).log_evidence


def prepare_classifier(n, use_peer=False):
    """The call returns the log loss on the other digits."""
    from sklearn.gaussian_process import GaussianProcessClassifier, kernels
    from sklearn.metrics import log_loss

    from widthwise.sklearn import NetworkClassifier

    x, y = load_shuffled_digits()
    peer = GaussianProcessClassifier(kernels.ConstantKernel() * kernels.RBF(8.0))
    model = peer if use_peer else NetworkClassifier(preprocess="none", tune=True)
    return lambda: log_loss(y[n:], model.fit(x[:n], y[:n]).predict_proba(x[n:]))


def measure_with_peer(workload, n):
    return measure(workload, 1, n=n), measure(workload, 1, n=n, use_peer=True)


def generate_rows(options):
    timing, peer = measure_with_peer(prepare_tuning, 2000)
    yield create_speedup_row("`ww.tune`, 2,000 points, 10 features", timing, PEER_NAME, peer, 2)

    timing, peer = measure_with_peer(prepare_regressor, 2000)
    label = "`NetworkRegressor` on those: tune, fit and predict"
    yield create_speedup_row(label, timing, PEER_NAME, peer, 2)
    scores = f"{timing.result:.3f}", f"{PEER_NAME} {peer.result:.3f}"
    ratio, meets_target = timing.result / peer.result, timing.result > peer.result - 0.03
    yield Row("Its held-out R²", *scores, ratio, "within 0.03", meets_target)

    timing, peer = measure_with_peer(prepare_classifier, 300)
    label = "`NetworkClassifier`, 300 digits: tune, fit and predict"
    yield create_speedup_row(label, timing, PEER_NAME, peer, 2)
    losses = f"{timing.result:.3f}", f"{PEER_NAME} {peer.result:.3f}"
    yield create_ratio_row("Its held-out log loss", *losses, peer.result / timing.result, minimum=1)

    timing = measure(prepare_ode_tuning, 1, n=300)
    label = "`ww.tune`, Neural ODE, 300 digits"
    yield create_limit_row(label, timing.warm_seconds, 10, "s", str(timing))
