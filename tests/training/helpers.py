"""The empirical NTK from explicit Jacobians, and small models."""

import equinox as eqx
import jax
import numpy as np

from widthwise.core.precision import use_precision


def sample_arrays(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape) for shape in shapes]


def compute_explicit_ntk(apply, params, x, x2=None):
    """Return the NTK of shape (n, n2, outputs, outputs), from the Jacobian of each whole batch."""
    arrays, others = eqx.partition(params, eqx.is_inexact_array)

    @jax.jit
    def compute_jacobians(arrays, x):
        def evaluate(arrays):
            outputs = apply(eqx.combine(arrays, others), x)
            return outputs.reshape(len(outputs), -1)

        parts = jax.tree.leaves(jax.jacrev(evaluate)(arrays))
        return jax.numpy.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], -1)

    with use_precision():
        left = np.asarray(compute_jacobians(arrays, x))
        right = left if x2 is None else np.asarray(compute_jacobians(arrays, x2))
    return np.einsum("iap,jbp->ijab", left, right)


def average_outputs(kernel):
    return np.einsum("ijaa->ij", kernel) / kernel.shape[-1]


def assert_kernels_match(actual, expected, rtol=1e-10):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= rtol * np.abs(expected).max()


def apply_mlp(params, x):
    return jax.numpy.tanh(x @ params[0] + params[1]) @ params[2] + params[3]


def apply_normalized(params, x):
    """Normalise over the batch, as batch normalisation does in training mode."""
    return apply_mlp(params, (x - x.mean(0)) / (x.std(0) + 0.1))


def create_mlp_problem():
    """Return `apply_mlp`'s parameters for two outputs, and two sets of inputs."""
    *params, x, x2 = sample_arrays((3, 40), (40,), (40, 2), (2,), (11, 3), (4, 3))
    return params, x, x2
