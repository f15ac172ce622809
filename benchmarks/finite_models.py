"""The finite models whose empirical NTK widthwise and the peers compute. It imports only NumPy."""

import numpy as np

#: Each model's input shape, and the shape of each layer's weight. Four axes mean a convolution,
#: which is followed by 2 × 2 max pooling.
MODELS = {
    "mlp": ((784,), [(784, 1024), (1024, 1024), (1024, 10)]),
    "small_mlp": ((20,), [(20, 128), (128, 128), (128, 3)]),
    "cnn": ((28, 28, 1), [(3, 3, 1, 16), (3, 3, 16, 32), (7 * 7 * 32, 10)]),
}


def make_problem(name, n):
    """Return each layer's weight and bias, and inputs whose first rows do not depend on n."""
    (input_shape, weight_shapes), rng = MODELS[name], np.random.default_rng(0)
    params = [
        (rng.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape), rng.normal(0, 0.1, shape[-1]))
        for shape in weight_shapes
    ]
    return params, rng.standard_normal((n, *input_shape))


def create_apply(jax):
    """Return `apply(params, x)` in the caller's version of JAX."""
    lax, window = jax.lax, (1, 2, 2, 1)

    def apply(params, x):
        for weight, bias in params[:-1]:
            if weight.ndim == 2:
                x = jax.nn.relu(x @ weight + bias)
                continue
            layout = "NHWC", "HWIO", "NHWC"
            x = lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=layout)
            x = lax.reduce_window(jax.nn.relu(x + bias), -np.inf, lax.max, window, window, "VALID")
        return x.reshape(len(x), -1) @ params[-1][0] + params[-1][1]

    return apply


def select_corner(matrix):
    """Return the entries that every number of points shares, for checking that results agree."""
    return np.array(matrix[:4, :4])
