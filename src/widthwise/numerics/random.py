"""A counter-based random generator for the samplers' inner loops, where `jax.random` is too slow.

Its values have 24 random bits, and it is not cryptographic.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32
from numpy.typing import DTypeLike

#: Two 32-bit words that identify a sequence of random numbers.
PRNGKey = UInt32[Array | np.ndarray, "2"]


def _mix_bits(x: Array) -> Array:
    # An xorshift-multiply bijection, with the constants of Chris Wellons's search for low bias.
    x = (x ^ (x >> 16)) * jnp.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * jnp.uint32(0x846CA68B)
    return x ^ (x >> 16)


def _hash_counter(key: PRNGKey, counter: Array) -> Array:
    return _mix_bits(_mix_bits(_mix_bits(counter ^ key[0]) + key[1]) ^ key[0])


def fold_in(key: PRNGKey, index: int | Array) -> PRNGKey:
    """Return a new key, independent for each `index`."""
    counter = 2 * jnp.asarray(index).astype(jnp.uint32) + jnp.arange(2, dtype="uint32")
    return _hash_counter(key[::-1], counter)


def _sample_signed_uniform(key: PRNGKey, shape: tuple[int, ...]) -> Array:
    """Return uniform values in (−1, 1), on 2²⁴ symmetric levels."""
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    level = (_hash_counter(key, counter) >> 8).astype(jnp.int32)
    return (2 * level + (1 - 2**24)).astype(jnp.float32) * 2.0**-24


def sample_uniform(key: PRNGKey, shape: tuple[int, ...] = ()) -> Array:
    """Return uniform float32 values between 0 and 1."""
    return (_sample_signed_uniform(key, shape) + 1) / 2


def sample_normal_like(key: PRNGKey, tree: Any, dtype: DTypeLike | None = None) -> Any:
    """Return standard normal values like the leaves of `tree`, generated in float32."""

    def sample_leaf(index: int, size: int) -> Array:
        return math.sqrt(2) * jax.lax.erf_inv(_sample_signed_uniform(fold_in(key, index), (size,)))

    leaves, structure = jax.tree.flatten(tree)
    sizes = [math.prod(leaf.shape) for leaf in leaves]
    # The condition always holds. It keeps XLA from copying the generator into each use of the
    # values, which for convolutions makes compilation extremely slow. The values are flat until
    # after it, since XLA does not vectorise a loop over a short last axis.
    values = jax.lax.cond(
        key[0] | 1 > 0,
        lambda: [sample_leaf(index, size) for index, size in enumerate(sizes)],
        lambda: [jnp.zeros(size, jnp.float32) for size in sizes],
    )
    pairs = zip(values, leaves, strict=True)
    samples = [flat.reshape(leaf.shape).astype(dtype or leaf.dtype) for flat, leaf in pairs]
    return jax.tree.unflatten(structure, samples)
