"""The same workloads in Neural Tangents, in float64."""

import data
import jax
import jax.numpy as jnp
import neural_tangents as nt
import numpy as np
from neural_tangents import stax

jax.config.update("jax_enable_x64", True)

ACTIVATIONS = {
    "relu": stax.Relu,
    "erf": stax.Erf,
    "gelu": stax.Gelu,
    "sin": stax.Sin,
    "tanh": lambda: stax.ElementwiseNumerical(jnp.tanh, 25),
}


def build_mlp_kernel(depth, activation, weight_var, batch_size, bias_var=0.1):
    dense = stax.Dense(1, weight_var**0.5, bias_var**0.5)
    kernel_fn = stax.serial(*[dense, ACTIVATIONS[activation]()] * depth, dense)[2]
    if batch_size:
        return nt.batch(kernel_fn, batch_size=batch_size, device_count=0)
    return jax.jit(kernel_fn, static_argnames="get")


def prepare_kernel(n, depth, activation, batch_size=0, mnist=None, bias_var=0.1):
    x, kernel_fn = (
        data.load_vectors(n, mnist),
        build_mlp_kernel(depth, activation, 2.0, batch_size, bias_var),
    )
    return lambda: data.subsample_matrix(np.asarray(kernel_fn(x, None, get="nngp")))


def prepare_mnist_prediction(mnist, n, n_test, variance, batch_size):
    x, y, x_test, _ = data.load_mnist(mnist, n, n_test)
    kernel_fn = build_mlp_kernel(3, "relu", 1.6, batch_size)

    def call():
        predict = nt.predict.gradient_descent_mse_ensemble(
            kernel_fn, x, y, diag_reg=1e-6, diag_reg_absolute_scale=True
        )
        result = jax.block_until_ready(predict(x_test=x_test, get="nngp", compute_cov=variance))
        return np.asarray(result.mean if variance else result)

    return call


def prepare_image_kernel(name, n):
    stds = {"W_std": 2**0.5, "b_std": {"paper": 1.0, "pooled": 0.1**0.5, "myrtle": 0.0}[name]}
    dense, pool = stax.Dense(1, **stds), stax.AvgPool((2, 2), (2, 2))
    convolution = [stax.Conv(1, (3, 3), padding="SAME", **stds), stax.Relu()]
    layers = {
        "paper": [stax.Conv(1, (5, 5), **stds), stax.Relu()] * 6
        + [stax.Flatten(), dense, stax.Relu()],
        "pooled": [*convolution * 3, stax.GlobalAvgPool()],
        "myrtle": [*convolution * 2, pool, *convolution, pool, *convolution, stax.GlobalAvgPool()],
    }[name]
    kernel_fn = jax.jit(stax.serial(*layers, dense)[2], static_argnames="get")
    x1, x2 = data.make_image_sets(n)
    return lambda: np.asarray(kernel_fn(x1, x2, get="nngp"))


def prepare_residual_kernel(n, kind):
    dense, x = stax.Dense(1, 2**0.5, 0.1**0.5), data.make_regression_data(n)[0]
    branch = stax.serial(stax.LayerNorm(), stax.LeakyRelu(0.2), dense)
    block = [stax.FanOut(2), stax.parallel(branch, stax.Identity()), stax.FanInSum()]
    kernel_fn = jax.jit(stax.serial(dense, *block * 3, stax.Abs(), dense)[2], static_argnames="get")
    return lambda: data.subsample_matrix(np.asarray(kernel_fn(x, None, get=kind)))


def prepare_jitted_kernel(n, gradient):
    kernel_fn = build_mlp_kernel(3, "relu", 2.0, 0)
    return data.prepare_jitted_kernel(
        jax, lambda x1, x2: kernel_fn(x1, x2, get="nngp"), n, gradient
    )


def prepare_regression(n, kind, time=None):
    kernel_fn, (x, y) = build_mlp_kernel(3, "relu", 2.0, 0), data.make_regression_data(n)
    x_test = data.make_regression_data(n, seed=1)[0]

    def call():
        predict = nt.predict.gradient_descent_mse_ensemble(
            kernel_fn, x, y, diag_reg=0.01, diag_reg_absolute_scale=True
        )
        mean, covariance = map(np.asarray, predict(time, x_test, kind, compute_cov=True))
        return np.column_stack([mean, covariance.diagonal()])

    return call


def prepare_signal_kernel(n):
    stds, x = {"W_std": 2**0.5, "b_std": 0.1**0.5}, data.make_signals(n)
    layers = [stax.Conv(1, (5,), (2,), "SAME", **stds), stax.Gelu()] * 2
    kernel_fn = stax.serial(*layers, stax.GlobalAvgPool(), stax.Dense(1, **stds))[2]
    kernel_fn = jax.jit(kernel_fn, static_argnames="get") if n < 29 else nt.batch(kernel_fn, 29, 0)
    return lambda: data.subsample_matrix(np.asarray(kernel_fn(x, None, get="nngp")))
