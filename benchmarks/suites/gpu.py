"""Regression, convolutional kernels and the sampler on a GPU. It needs --mnist and --cifar10."""

import subprocess
import sys

import data
import numpy as np
from harness import (
    Row,
    create_limit_row,
    create_speedup_row,
    measure,
    measure_peer,
    select_fastest,
)
from suites import commands, convolutions, finite_widths
from suites.mnist import prepare_mnist_prediction

PEER, PEER_NAME = "neural_tangents-cuda", "Neural Tangents"
# The training images of the timed run and of the comparison with the peer, and the test images.
MNIST_SIZES = 60_000, 20_000, 10_000
# For each network, widthwise's number of images and the peer's batch sizes.
IMAGE_COUNTS = {"paper": (1024, (128, 512)), "myrtle": (128, (8, 16))}
MYRTLE_FLAGS = "--net myrtle --preprocess zca --train-size 1280 --test-size 2000 --yes"
# The arguments of `create_mnist_row`. The time limit is in seconds.
SAMPLER_RUN = {"n": 10_000, "depth": 2, "width": 512, "noise": 0.1, "seconds": 300}


def describe_devices():
    """Return JAX's GPUs. Another process asks, since this one must not reserve their memory."""
    code = "import jax; print(*(device.device_kind for device in jax.devices('gpu')), sep=', ')"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError("JAX finds no GPU. Install the extra `cuda`.")
    return process.stdout.strip()


def generate_regression_rows(mnist):
    full_size, peer_size, test_size = MNIST_SIZES
    arguments = {"mnist": mnist, "n_test": test_size, "variance": True}
    timing = measure(prepare_mnist_prediction, 1, n=full_size, **arguments)
    accuracy = np.mean(timing.result.argmax(axis=1) == data.load_mnist(mnist, 1, test_size)[3])
    label = f"Fit {full_size:,} MNIST images, with {test_size:,} means and variances: first call"
    yield create_limit_row(
        label, timing.first_seconds, 30, "s", f"{timing}, accuracy {accuracy:.2%}"
    )
    timing = measure(prepare_mnist_prediction, 1, n=peer_size, **arguments)
    peer = measure_peer(PEER, "prepare_mnist_prediction", 1, n=peer_size, batch_size=0, **arguments)
    yield create_speedup_row(f"The same for {peer_size:,}", timing, PEER_NAME, peer, 3, 1e-6)


def generate_convolution_rows(cifar10):
    for name, (n, batch_sizes) in IMAGE_COUNTS.items():
        timing = measure(convolutions.prepare_image_kernel, 1, name=name, n=n)
        peers = (measure_peer(PEER, "prepare_image_kernel", 2, name=name, n=k) for k in batch_sizes)
        peer = select_fastest(map(convolutions.divide_by_pairs, peers))
        label, timing = (
            f"{convolutions.NETWORKS[name][0]}, per pair",
            convolutions.divide_by_pairs(timing),
        )
        yield create_speedup_row(label, timing, PEER_NAME, peer, 10, 1e-9)
    line = f"predict {{path}} {MYRTLE_FLAGS}"
    timing = measure(commands.prepare_command, 0, line=line, keys=["accuracy"], path=cifar10)
    text = f"{timing.result['accuracy']:.1%} in {timing}"
    yield Row("Myrtle-5's accuracy with ZCA on 1,280 images", text, "published 60.5%", None)


def generate_rows(options):
    yield Row("Devices", describe_devices(), "", None)
    if options.mnist:
        yield from generate_regression_rows(options.mnist)
    if options.cifar10:
        yield from generate_convolution_rows(options.cifar10)
    if options.mnist:
        yield finite_widths.create_mnist_row(options.mnist, **SAMPLER_RUN)
