"""Training curves at many times, and dataset distillation through the differentiable posterior."""

from dataclasses import replace

import data
import numpy as np
from harness import (
    create_limit_row,
    create_ratio_row,
    create_speedup_row,
    measure,
    measure_peer,
    select_fastest,
)

import widthwise as ww

TIMES = np.geomspace(0.1, 1e5, 100).tolist()


def prepare_training_curves(n, n_test, activation, times, covariance):
    net, (x, y) = ww.mlp(3, activation, weight_var=2.0, bias_var=0.1), data.make_regression_data(n)
    x_test = data.make_regression_data(n_test, seed=1)[0]

    def call():
        curves = ww.gradient_flow(net, x, y, x_test, time=times, covariance=covariance)
        columns = [curves.mean, curves.variance[..., :1]]
        if covariance:
            columns.append(curves.covariance[..., :2])
        return np.concatenate(columns, axis=2)[:, ::37]

    return call


def prepare_posterior_gradient(n, n_test):
    import jax

    jax.config.update("jax_enable_x64", True)
    (x, y), (x_test, y_test) = (
        data.make_regression_data(n),
        data.make_regression_data(n_test, seed=1),
    )

    def compute_loss(x, y, x_test):
        post = ww.mlp(3).fit_posterior(x, y, noise=0.1)
        return ((post.predict(x_test).mean - y_test) ** 2).mean()

    compute_gradient = jax.jit(jax.grad(compute_loss))
    return lambda: np.asarray(compute_gradient(x, y, x_test))[::7]


def prepare_distillation(mnist, step_count=1000, batch_size=1000):
    """Learn ten images and their targets, so that their GP predicts the training set."""
    import jax
    import optax

    x, y, x_test, labels = data.load_mnist(mnist, 60_000, 10_000)
    x, y, net = x.astype(np.float32), y.astype(np.float32), ww.mlp()
    optimizer = optax.adam(optax.cosine_decay_schedule(0.04, step_count))

    def compute_loss(support, x, y):
        return ((net.fit_posterior(*support, noise=1e-3).predict(x).mean - y) ** 2).mean()

    @jax.jit
    def take_step(support, state, x, y):
        updates, state = optimizer.update(jax.grad(compute_loss)(support, x, y), state)
        return optax.apply_updates(support, updates), state

    def call():
        first_of_each_class = np.argmax(y, axis=0)
        support = x[first_of_each_class], y[first_of_each_class]
        state = optimizer.init(support)
        for rows in np.random.default_rng(0).integers(len(x), size=(step_count, batch_size)):
            support, state = take_step(support, state, x[rows], y[rows])
        mean = ww.posterior(net, *support, noise=1e-3).mean(x_test)
        return np.mean(mean.argmax(axis=1) == labels)

    return call


def generate_rows(options):
    # Neural Tangents computes variances only as the diagonals of covariances. Its NTK for relu has
    # a rounding error of 1e-8 on the diagonal, which takes up much of the tolerance.
    for n_test, activation, jit_options in ((1000, "erf", [True]), (100, "relu", [True, False])):
        arguments = {"n": 1000, "n_test": n_test, "activation": activation, "times": TIMES}
        workload = "neural_tangents_dynamics", "prepare_training_curves"
        peer = select_fastest(
            measure_peer(*workload, 1, is_jitted=is_jitted, **arguments)
            for is_jitted in jit_options
        )
        for covariance, name in ((True, "covariances"), (False, "variances")):
            timing = measure(prepare_training_curves, 1, covariance=covariance, **arguments)
            label = f"100 times, {activation}, n = 1,000, {name} at {n_test:,} test points"
            expected = replace(peer, result=peer.result[..., : timing.result.shape[2]])
            yield create_speedup_row(label, timing, "Neural Tangents", expected, 2, 1e-9)
    sizes = {"n": 1000, "n_test": 1000}
    timing = measure(prepare_posterior_gradient, **sizes)
    peer = measure_peer("neural_tangents_dynamics", "prepare_posterior_gradient", **sizes)
    label = "Gradient of a posterior's test loss by its 1,000 training inputs"
    yield create_speedup_row(label, timing, "Neural Tangents", peer, 2, 1e-6)
    if options.mnist:
        timing = measure(prepare_distillation, 0, mnist=options.mnist)
        label, accuracy = "Distilling MNIST to 10 images", float(timing.result)
        yield create_ratio_row(
            f"{label}: test accuracy", f"{accuracy:.1%}", "85%", accuracy / 0.85, minimum=1
        )
        seconds = timing.setup_seconds + timing.first_seconds
        yield create_limit_row(f"{label}: time, with loading and compilation", seconds, 300, "s")
