"""Chebyshev interpolation, and polynomial approximations of slow special functions."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial import chebyshev


def compute_nodes(count: int) -> Float[np.ndarray, " count"]:
    """Return the Chebyshev points of the first kind in (−1, 1), in ascending order."""
    return chebyshev.chebpts1(count)


def compute_transform_matrix(count: int) -> Float[np.ndarray, "count count"]:
    """Return the matrix from values at `compute_nodes(count)` to Chebyshev coefficients."""
    matrix = chebyshev.chebvander(compute_nodes(count), count - 1).T * (2 / count)
    matrix[0] /= 2
    return matrix


def fit_polynomial(function: Callable, upper: float, degree: int) -> Callable[[Array], Array]:
    """Return the Chebyshev interpolant of `function` on [0, `upper`], evaluated by Horner's rule.

    XLA vectorises a polynomial, but not functions such as `arccos`.
    """
    series = compute_transform_matrix(degree + 1) @ function(
        (compute_nodes(degree + 1) + 1) * upper / 2
    )
    coefficients = chebyshev.cheb2poly(series).tolist()

    def evaluate_polynomial(x: Array) -> Array:
        t = x * (2 / upper) - 1
        # Two independent chains of multiplications are pipelined, unlike one of twice the length.
        even, odd = (_evaluate_horner(coefficients[start::2], t * t) for start in (0, 1))
        return even + t * odd

    return evaluate_polynomial


def _evaluate_horner(coefficients: list[float], x: Array) -> Array:
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value
