"""The data that widthwise's workloads and the peers' share. It imports only NumPy."""

import numpy as np


def load_vectors(n, mnist=None):
    """Return MNIST's first `n` images, flattened and in [0, 1], or else normal vectors."""
    if mnist:
        return np.load(mnist)["x_train"][:n].reshape(n, -1) / 255
    return np.random.default_rng(0).standard_normal((n, 784))


def load_mnist(path, n, n_test):
    """Return images of norm 28, centred one-hot targets, test images and test labels."""
    arrays = np.load(path)
    x, x_test = arrays["x_train"][:n].reshape(n, -1), arrays["x_test"][:n_test].reshape(n_test, -1)
    x, x_test = (28.0 * rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (x, x_test))
    return x, np.eye(10)[arrays["y_train"][:n]] - 0.1, x_test, arrays["y_test"][:n_test]


def make_quadratic_data(n=110, d=16, n_test=100):
    """Return x, y and x_test for the finite-width paper's quadratic target on a sphere."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((n + n_test, d))
    x *= np.sqrt(d) / np.linalg.norm(x, axis=1, keepdims=True)
    y = np.einsum("ni,ij,nj->n", x, rng.standard_normal((d, d)), x)
    return x[:n], y[:n, None], x[n:]


def match_readout_variance(y, activation):
    """Return the readout variance for which K(x, x) is the mean of y², as in the paper's Fig. 2."""
    return float(np.mean(y**2)) / {"square": 3, "relu": 0.5}[activation]


def make_sampling_problem(name):
    """Return bias-free layers as (kind, weight_var), the activation, the data, width and noise."""
    x, y, x_test = make_quadratic_data()
    if name in ("square", "relu"):
        layers = [("dense", 1.0), ("dense", match_readout_variance(y, name))]
        return layers, name, (x, y, x_test), 1000, 0.2
    y = (y - y.mean()) / y.std()
    if name == "deep":
        return [("dense", 2.0)] * 4, "relu", (x[:40], y[:40], x_test), 64, 0.05
    signals = (x[:40, :, None], y[:40], x_test[:, :, None])
    return [("conv", 2.0), ("conv", 2.0), ("dense", 2.0)], "relu", signals, 16, 0.05


def make_image_sets(n):
    """Return two independent sets of 32 × 32 × 3 images, whose first images do not depend on n."""
    return [np.random.default_rng(seed).standard_normal((n, 32, 32, 3)) for seed in (0, 1)]


def make_regression_data(n, outputs=3, seed=0):
    """Return inputs with 37 features, and smooth targets."""
    x = np.random.default_rng(seed).standard_normal((n, 37))
    return x, np.sin(x @ np.random.default_rng(9).standard_normal((37, outputs)) / 6)


def make_signals(n):
    """Return one-dimensional inputs with 61 positions and 2 channels."""
    return np.random.default_rng(0).standard_normal((n, 61, 2))


def subsample_matrix(matrix):
    """Return about 40 evenly spaced rows and columns, for checking that two results agree."""
    stride = max(len(matrix) // 40, 1)
    return np.array(matrix[::stride, ::stride])


def prepare_jitted_kernel(jax, kernel, n, gradient):
    """Return a call of `kernel`, or of its sum's gradient, under the caller's own `jax.jit`."""
    x1, x2 = (jax.numpy.asarray(make_regression_data(n, seed=seed)[0]) for seed in (0, 1))
    function = jax.jit(jax.grad(lambda a, b: kernel(a, b).sum()) if gradient else kernel)
    return lambda: subsample_matrix(np.asarray(function(x1, x2)))


def make_architecture_inputs(name, n, seed):
    """Return `n` inputs for the suite `architectures`, and their adjacency or None."""
    shape = {"wide-resnet": (32, 32, 3), "transformer": (64, 32), "graph": (30, 8)}[name]
    x = np.random.default_rng(seed).standard_normal((n, *shape))
    if name != "graph":
        return x, None
    edges = np.random.default_rng(seed + 2).random((n, 30, 30)) < 0.1
    return x, (edges | edges.transpose(0, 2, 1) | np.eye(30, dtype=bool)) / 6.0
