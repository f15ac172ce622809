"""Garriga-Alonso et al.'s ConvNet GP on 10,000 MNIST images. It takes a quarter of an hour."""

import numpy as np
from harness import Row, measure

import widthwise as ww

PUBLISHED_ERROR = 0.0103


def prepare_convnet_gp(mnist, n):
    """The call returns the error rate on every fifth test image."""
    arrays = np.load(mnist)
    x, x_test = arrays["x_train"][:n, ..., None] / 255, arrays["x_test"][::5, ..., None] / 255
    net = ww.cnn(7, size=(7, 7), weight_var=136.71, bias_var=7.86, readout_var=2.79)

    def call():
        posterior = ww.posterior(net, x, 2 * np.eye(10)[arrays["y_train"][:n]] - 1, noise=0)
        return np.mean(posterior.mean(x_test).argmax(axis=1) != arrays["y_test"][::5])

    return call


def generate_rows(options):
    if options.mnist:
        timing = measure(prepare_convnet_gp, 0, mnist=options.mnist, n=10_000)
        yield Row(
            "ConvNet GP, n = 10,000: error on 2,000 test images",
            f"{timing.result:.2%} in {timing}",
            f"published {PUBLISHED_ERROR:.2%} at 50,000",
            PUBLISHED_ERROR / timing.result,
        )
