"""Kernels that widthwise evaluates by interpolation. They use MNIST if it is given."""

from dataclasses import replace

import data
import numpy as np
from harness import create_ratio_row, create_speedup_row, measure, require_agreement
from suites.dense import measure_neural_tangents, prepare_kernel

# The activation, the bias variance and the target time, as a multiple of the Gram matrix's.
ODE_TARGETS = [("relu", 0.0, 3), ("relu", 0.1, 8), ("erf", 0.0, 8), ("tanh", 0.0, 8)]


def prepare_gram_matrix(n, mnist=None):
    x = data.load_vectors(n, mnist)
    return lambda: data.subsample_matrix(x @ x.T)


def prepare_resnet_recursion(n, depth, mnist=None):
    """Compute the bias-free ReLU ResNet's kernel in NumPy, vectorised over pairs of inputs."""
    x = data.load_vectors(n, mnist)

    def apply_relu(left_variance, covariance, right_variance):
        scale = np.sqrt(np.outer(left_variance, right_variance))
        angle = np.arccos(np.clip(covariance / scale, -1, 1))
        return (scale * np.sin(angle) + (np.pi - angle) * covariance) / (2 * np.pi)

    def call():
        initial = x @ x.T / x.shape[1]
        previous, variances = [initial] * (depth + 1), [initial.diagonal()]
        for layer in range(1, depth + 1):
            row = [initial]
            for k in range(1, layer + 1):
                above = previous[k] if k < layer else row[k - 1].T
                field = apply_relu(variances[layer - 1], previous[k - 1], variances[k - 1])
                row.append(above + row[k - 1] - previous[k - 1] + field / depth**2)
            previous = row
            variances.append(row[-1].diagonal())
        return apply_relu(variances[-1], previous[-1], variances[-1])

    return call


def extrapolate_timing(timing, n):
    """Scale the warm time from `n` inputs to 4,000, by the number of pairs."""
    return replace(timing, warm_seconds=timing.warm_seconds * (4000 / n) ** 2)


def generate_rows(options):
    gram = measure(prepare_gram_matrix, 5, n=4000, mnist=options.mnist)
    for activation, bias_var, maximum in ODE_TARGETS:
        ode = {"preset": "neural_ode", "activation": activation, "bias_var": bias_var}
        timing = measure(prepare_kernel, n=4000, mnist=options.mnist, **ode)
        label = f"Neural ODE kernel, 4,000 images, {activation}, bias {bias_var}: time over limit"
        ratio = timing.warm_seconds / gram.warm_seconds
        yield create_ratio_row(label, timing, f"`x @ x.T` {gram}", ratio, maximum=maximum)
        if (activation, bias_var) == ("relu", 0.0):
            peer = measure(prepare_resnet_recursion, 0, n=150, depth=100, mnist=options.mnist)
            name, peer = "NumPy at L = 100, from 150 images", extrapolate_timing(peer, 150)
            yield create_speedup_row("The same, bias-free relu", timing, name, peer, 1000)

    deep = {"n": 4000, "depth": 50, "activation": "relu", "mnist": options.mnist}
    for bias_var in (0.0, 0.1):
        timing = measure(prepare_kernel, bias_var=bias_var, **deep)
        peer = measure_neural_tangents([1000], 1, bias_var=bias_var, **deep)
        label = f"Kernel, 4,000 images, relu, depth 50, bias {bias_var}"
        yield create_speedup_row(label, timing, "Neural Tangents", peer, 40, 1e-9)

    tanh = {"depth": 3, "activation": "tanh", "mnist": options.mnist}
    label, peer = (
        "Kernel, 4,000 images, tanh, depth 3",
        measure_neural_tangents((0, 100), n=400, **tanh),
    )
    require_agreement(label, measure(prepare_kernel, 0, n=400, **tanh), peer, 1e-4)
    timing, name = measure(prepare_kernel, n=4000, **tanh), "Neural Tangents, from 400 images"
    yield create_speedup_row(label, timing, name, extrapolate_timing(peer, 400), 200)
