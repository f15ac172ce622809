"""Fitting and predicting on MNIST. It needs --mnist."""

import data
import numpy as np
from harness import Row, create_speedup_row, measure, measure_peer

import widthwise as ww

# The numbers of training and test images, and the published accuracy.
PUBLISHED = [(100, 1000, 0.657), (1000, 1000, 0.910), (10_000, 10_000, 0.9739)]


def prepare_mnist_prediction(mnist, n, n_test, variance):
    x, y, x_test, _ = data.load_mnist(mnist, n, n_test)

    def call():
        posterior = ww.posterior(ww.mlp(3, weight_var=1.6, bias_var=0.1), x, y, noise=1e-6)
        return posterior.predict(x_test).mean if variance else posterior.mean(x_test)

    return call


def generate_rows(options):
    if not options.mnist:
        return
    for n, n_test, published in PUBLISHED:
        timing = measure(
            prepare_mnist_prediction, 0, mnist=options.mnist, n=n, n_test=n_test, variance=False
        )
        labels = data.load_mnist(options.mnist, n, n_test)[3]
        accuracy = np.mean(timing.result.argmax(axis=1) == labels)
        label, is_equal = f"Accuracy with {n:,} training images", round(accuracy, 4) == published
        ratio = accuracy / published
        yield Row(label, f"{accuracy:.4f}", f"published {published}", ratio, "equal", is_equal)
    for variance, moments in ((False, "mean"), (True, "mean and variance")):
        arguments = {"mnist": options.mnist, "n": 10_000, "n_test": 10_000, "variance": variance}
        timing = measure(prepare_mnist_prediction, 0, **arguments)
        peer = measure_peer(
            "neural_tangents", "prepare_mnist_prediction", 0, batch_size=1000, **arguments
        )
        label = f"Fit 10,000, predict 10,000, first call: {moments}"
        yield create_speedup_row(label, timing, "Neural Tangents", peer, 2, 1e-6)
        ratio = peer.peak_gb / timing.peak_gb
        memory = f"{timing.peak_gb:.2f} GB", f"Neural Tangents {peer.peak_gb:.2f} GB"
        meets_target = ratio >= 2 and timing.peak_gb < 2.5
        yield Row("Its peak memory", *memory, ratio, "≥ 2×, < 2.5 GB", meets_target)
