"""The data and networks of the two papers."""

import hashlib
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Real

import widthwise as ww
from widthwise.core.cost_model import COMPILATION_FLOPS, ELEMENTWISE_FLOPS
from widthwise.core.errors import WidthwiseError
from widthwise.datasets.loading import load_dataset
from widthwise.layers.static_analysis import estimate_forward_flops

#: The finite-width paper's noise variance.
NOISE = 0.2
#: The paper's name for each activation, by the library's name.
ACTIVATIONS = {"square": "quadratic", "relu": "ReLU"}
#: The label of each of the Neural ODE paper's networks, by its key in the results.
ODE_NETWORKS = {
    "ode": "Neural ODE",
    "shared": "ResNet, shared",
    "independent": "ResNet, independent",
}
CLASS_COUNT = 10
_IMAGE_SHAPES = {"mnist": (28, 28, 1), "cifar10": (32, 32, 3)}
# Copying an image's patches in the paper's CNN, for each channel. It dominates below 32 channels.
_PATCH_FLOPS = 5e6


class RegressionProblem(NamedTuple):
    """A network with training and test data. The first four fields are `ww.train`'s arguments."""

    net: ww.Sequential
    x: Float[np.ndarray, " n *input"]
    y: Float[np.ndarray, " n *outputs"]
    x_test: Float[np.ndarray, " n_test *input"]
    y_test: Float[np.ndarray, " n_test *outputs"]

    def fit_posterior(self, noise: float = NOISE) -> ww.Posterior:
        """Return the infinite-width posterior."""
        return ww.posterior(self.net, self.x, self.y, noise=noise)

    def compute_gp_mean(self) -> Float[np.ndarray, " n_test *outputs"]:
        """Return the infinite-width posterior mean at `x_test`, with the paper's noise."""
        return self.fit_posterior().mean(self.x_test)


def create_quadratic_problem(
    activation: str, seed: int, *, n: int = 110, n_test: int = 100, normalize: bool = True
) -> RegressionProblem:
    """Return the finite-width paper's toy problem, for a network with one hidden layer.

    The inputs lie on a sphere in 16 dimensions, and y = xᵀAx with a standard normal matrix A. With
    `normalize`, the targets are divided by their root mean square on the training set.
    """
    rng = np.random.default_rng(seed)
    matrix = rng.standard_normal((16, 16))
    x = rng.standard_normal((n + n_test, len(matrix)))
    x /= np.sqrt(np.mean(x**2, axis=1, keepdims=True))
    y = np.einsum("ni,ij,nj->n", x, matrix, x)
    if normalize:
        y /= np.sqrt(np.mean(y[:n] ** 2))
    # The paper gives no readout variance, only that the prior should match the target's scale.
    net = ww.mlp(1, activation, weight_var=1.0, bias_var=0.0)
    net = net.with_readout_scale(float(np.mean(y[:n] ** 2) / ww.kernel(net, x[:1])[0, 0]))
    return RegressionProblem(net, x[:n], y[:n], x[n:], y[n:])


class LabeledImages(NamedTuple):
    """Channels-last training and test images, with class indices from 0."""

    x: Real[np.ndarray, "n height width channels"]
    labels: Int[np.ndarray, " n"]
    x_test: Real[np.ndarray, "n_test height width channels"]
    test_labels: Int[np.ndarray, " n_test"]

    def compute_checksum(self) -> str:
        """Return the SHA-256 digest of all four arrays."""
        return hashlib.sha256(b"".join(array.tobytes() for array in self)).hexdigest()


def load_images(name: str, source: str, n: int, n_test: int) -> LabeledImages:
    """Return `n` training and `n_test` test images, with balanced classes.

    Args:
        name: "mnist" or "cifar10".
        source: A path, or the name of a dataset to download.
        n: The number of training images.
        n_test: The number of test images.
    """
    split, shape = load_dataset(source, task="classification"), _IMAGE_SHAPES[name]
    actual = split.train.x.shape[1:]
    if shape not in (actual, (*actual, 1)):
        raise WidthwiseError(
            f"--{name} needs images of shape {shape}, but those in {source} have shape {actual}."
        )
    assert split.train.y is not None
    classes = np.unique(split.train.y)
    if len(classes) != CLASS_COUNT:
        raise WidthwiseError(
            f"--{name} needs {CLASS_COUNT} classes, but {source} has {len(classes)}."
        )
    arrays = []
    for samples, count, kind in ((split.train, n, "training"), (split.test, n_test, "test")):
        labels = np.array([]) if samples.y is None else samples.y
        labeled = np.flatnonzero(np.isin(labels, classes))
        if len(labeled) < count:
            raise WidthwiseError(
                f"This scale needs {count:,} labelled {kind} images, but {source} has "
                f"{len(labeled):,}. Pass the whole set with --{name}, or a smaller --scale."
            )
        rows = labeled[_interleave_classes(labels[labeled])[:count]]
        arrays += [
            np.asarray(samples.x[rows]).reshape(count, *shape),
            np.searchsorted(classes, labels[rows]),
        ]
    return LabeledImages(*arrays)


def _interleave_classes(labels: np.ndarray) -> Int[np.ndarray, " n"]:
    """Return the permutation that takes each class's first image, then its second, and so on."""
    ranks = np.empty(len(labels), int)
    for label in np.unique(labels):
        ranks[labels == label] = np.arange(np.sum(labels == label))
    return np.argsort(ranks, kind="stable")


def create_cnn_problem(images: LabeledImages, bias_var: float) -> RegressionProblem:
    """Return the finite-width paper's CNN, with one-hot targets and standardised pixels."""
    pixels = images.x.astype(np.float64)
    mean, std, net = pixels.mean(), pixels.std() or 1.0, ww.paper_cnn(bias_var=bias_var)
    y, y_test = (np.eye(CLASS_COUNT)[labels] for labels in (images.labels, images.test_labels))
    return RegressionProblem(net, (pixels - mean) / std, y, (images.x_test - mean) / std, y_test)


def estimate_cnn_flops(channels: int) -> float:
    """Return the cost of one image's forward pass through the paper's CNN, in float32."""
    image = np.zeros((1, *_IMAGE_SHAPES["cifar10"]))
    flops = estimate_forward_flops(ww.paper_cnn(), image, channels, CLASS_COUNT)
    return flops + _PATCH_FLOPS * (channels + 1)


def build_ode_network(kind: str, depth: int, time: float = 1.0) -> ww.Sequential:
    """Return one of `ODE_NETWORKS`, with ReLU and unit variances: the paper gives no settings."""
    if kind == "ode":
        return ww.neural_ode(time)
    return ww.resnet(depth, time, shared=kind == "shared")


def sample_ode_inputs(n: int, seed: int) -> Float[np.ndarray, "n 8"]:
    """Return inputs for `ODE_NETWORKS`, uniform on a sphere."""
    return ww.Sphere(8).sample(n, seed=seed)


def estimate_resnet_flops(width: int, depth: int, draws: int) -> float:
    """Return the cost of compiling both kinds of ResNet and sampling `draws` of each."""
    return 2 * COMPILATION_FLOPS + 8 * ELEMENTWISE_FLOPS * width**2 * depth * draws
