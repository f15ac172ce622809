"""Sampled corrections at the sizes of research problems: a deep CNN, and two layers on MNIST."""

import data
import numpy as np
from harness import create_limit_row, measure

import widthwise as ww


def summarize_correction(correction):
    """Return each coefficient's size without its noise, its relative error, and `min_width`."""
    summary = {"min_width": f"{correction.min_width:,} ± {correction.min_width_error:.0f}"}
    for name in ("mean", "variance"):
        noise = np.mean(getattr(correction, f"{name}_error") ** 2)
        square = np.mean(getattr(correction, name) ** 2) - noise
        summary[name] = [np.sqrt(square), np.sqrt(noise / square)]
    return summary


def prepare_cnn(path, rtol, seconds):
    """The finite-width paper's Fig. 3, with 10 training and 200 test images."""
    arrays = np.load(path)
    images, labels = arrays["x_train"], arrays["y_train"].ravel()
    x = images[[np.argmax(labels == label) for label in range(10)]]
    x, x_test = ((a - images.mean()) / images.std() for a in (x, arrays["x_test"][:200]))

    def call():
        posterior = ww.posterior(ww.paper_cnn(bias_var=0.1), x, np.eye(10), noise=0.1)
        return summarize_correction(posterior.correction(x_test, rtol=rtol, max_seconds=seconds))

    return call


def prepare_mnist(path, rtol, seconds):
    x, y, x_test, _ = data.load_mnist(path, 2000, 100)

    def call():
        posterior = ww.posterior(ww.mlp(2), x, y, noise=0.01)
        return summarize_correction(posterior.correction(x_test, rtol=rtol, max_seconds=seconds))

    return call


def generate_problem_rows(label, workload, path, max_error, max_seconds):
    # `max_seconds` excludes the fit and compilation, which the measured time includes.
    arguments = {"path": path, "rtol": 0.95 * max_error, "seconds": 0.9 * max_seconds}
    timing = measure(workload, 0, **arguments)
    for name in ("mean", "variance"):
        size, error = timing.result[name]
        text = f"{error:.1%} of {size:.3g}"
        yield create_limit_row(
            f"{label}: error of the {name}", 100 * error, 100 * max_error, "%", text
        )
    text = f"{timing.first_seconds:.0f} s, `min_width` {timing.result['min_width']}"
    yield create_limit_row(f"{label}: time", timing.first_seconds, max_seconds, "s", text)
    yield create_limit_row(f"{label}: memory", timing.peak_gb, 4, "GB")


def generate_rows(options):
    if options.mnist:
        yield from generate_problem_rows("MNIST", prepare_mnist, options.mnist, 0.2, 120)
    if options.cifar10:
        yield from generate_problem_rows("The paper's CNN", prepare_cnn, options.cifar10, 0.15, 600)
