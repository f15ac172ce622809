"""Training curves in Neural Tangents, in float64."""

import data
import jax
import neural_tangents as nt
import numpy as np
from peers.neural_tangents import build_mlp_kernel


def prepare_training_curves(n, n_test, activation, times, is_jitted):
    kernel_fn, (x, y) = build_mlp_kernel(3, activation, 2.0, 0), data.make_regression_data(n)
    x_test, times = data.make_regression_data(n_test, seed=1)[0], np.array(times)

    def predict_curves(x, y, x_test, times):
        predict = nt.predict.gradient_descent_mse_ensemble(kernel_fn, x, y)
        return predict(times, x_test, "ntk", compute_cov=True)

    function = jax.jit(predict_curves) if is_jitted else predict_curves

    def call():
        mean, covariance = map(np.asarray, function(x, y, x_test, times))
        variance = covariance.diagonal(axis1=1, axis2=2)[..., None]
        return np.concatenate([mean, variance, covariance[..., :2]], axis=2)[:, ::37]

    return call


def prepare_posterior_gradient(n, n_test):
    kernel_fn = build_mlp_kernel(3, "relu", 2.0, 0)
    (x, y), (x_test, y_test) = (
        data.make_regression_data(n),
        data.make_regression_data(n_test, seed=1),
    )

    def compute_loss(x, y, x_test):
        predict = nt.predict.gradient_descent_mse_ensemble(
            kernel_fn, x, y, diag_reg=0.1, diag_reg_absolute_scale=True
        )
        return ((predict(x_test=x_test, get="nngp") - y_test) ** 2).mean()

    compute_gradient = jax.jit(jax.grad(compute_loss))
    return lambda: np.asarray(compute_gradient(x, y, x_test))[::7]
