"""Locating the smooth pieces, kinks and jumps of an activation function numerically."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial import chebyshev

from widthwise.core.precision import use_precision

ScalarFunction = Callable[[Array], Array]

_DEGREE = 16
_TOLERANCE = 1e-8
_MAX_PIECES_PER_SIDE = 24
_MAX_PIECE_LENGTH = 1e6
# The endpoints are excluded, since a jump may lie exactly on one.
_SAMPLE_POINTS = chebyshev.chebpts2(129) * (1 - 1e-10)
_BASIS = np.linalg.qr(chebyshev.chebvander(_SAMPLE_POINTS, _DEGREE))[0]

# Cells are 1e-3 wide around 0, and grow in proportion out to ±1e6.
_CELL_EDGES = np.sinh(np.linspace(-14.5, 14.5, 2**15))
_BISECTION_COUNT = 50
# Changes below this fraction of the function's local magnitude may be rounding, even in float32.
_ROUNDING_TOLERANCE = 1e-6
# A slope that grows by this factor under bisection is unbounded.
_UNBOUNDED_GROWTH = 1e5
_MAX_CENTRAL_INPUT = 8


class Pieces(NamedTuple):
    """A partition of the real line into pieces on which a function is close to a polynomial."""

    #: The boundaries between the pieces, in ascending order.
    breaks: Float[np.ndarray, " breaks"]
    #: The breaks at which the function is not smooth, and 0.
    kinks: Float[np.ndarray, " kinks"]
    #: The partition covers only inputs up to this magnitude.
    max_input: float


@lru_cache(maxsize=256)
def find_pieces(function: ScalarFunction) -> Pieces:
    """Return the pieces of `function`, from a search outwards from 0 in both directions."""
    with jax.core.eval_context(), use_precision(), np.errstate(all="ignore"):
        compiled = jax.jit(lambda u: function(u).astype(u.dtype))

        def evaluate_interval(start: float, end: float) -> np.ndarray:
            return np.asarray(compiled((start + end) / 2 + (end - start) / 2 * _SAMPLE_POINTS))

        def is_smooth(start: float, end: float) -> bool:
            piece = evaluate_interval(start, end)
            inner = max(abs(start), 1.0)
            allowed = _TOLERANCE * np.abs(evaluate_interval(-inner, inner)).max()
            residual = np.abs(piece - _BASIS @ (_BASIS.T @ piece)).max()
            return bool(residual <= allowed + 1e-13 * np.abs(piece).max())

        below, lowest = _find_breaks(is_smooth, -1.0)
        above, highest = _find_breaks(is_smooth, 1.0)
        kinks = [u for u in below + above if abs(u) > 0.01 and not is_smooth(u - 0.01, u + 0.01)]
    return Pieces(np.sort([0.0, *below, *above]), np.sort([0.0, *kinks]), min(lowest, highest))


def _find_breaks(is_smooth: Callable, direction: float) -> tuple[list[float], float]:
    """Return the breaks between maximal pieces on one side of 0, and the magnitude they cover."""
    breaks: list[float] = []
    start = 0.0
    while len(breaks) < _MAX_PIECES_PER_SIDE:
        accepted, rejected = 0.0, 0.25
        while is_smooth(start, start + direction * rejected):
            if rejected > _MAX_PIECE_LENGTH:
                return breaks, math.inf
            accepted, rejected = rejected, 2 * rejected
        for _ in range(44):
            middle = (accepted + rejected) / 2
            is_accepted = is_smooth(start, start + direction * middle)
            accepted, rejected = (middle, rejected) if is_accepted else (accepted, middle)
        start += direction * rejected
        breaks.append(start)
    return breaks, abs(start)


def has_jump(function: ScalarFunction) -> bool:
    """Return whether `function` changes anywhere by more than a bounded derivative accounts for.

    Each cell is bisected towards the half whose change differs most from the trapezoidal integral
    of the derivative. A change that does not shrink with the cell is a jump. A cusp such as √|u|
    counts too, since its squared derivative has no integral.
    """
    compiled = jax.jit(lambda x: jnp.stack([x, *jax.jvp(function, (x,), (jnp.ones_like(x),))]))

    def compute_defect(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        width, change, _ = end - start
        return np.abs(change - np.nan_to_num(width * (start[2] + end[2]) / 2, posinf=0, neginf=0))

    with jax.core.eval_context(), use_precision(), np.errstate(all="ignore"):
        # Rows are the points, the values and the slopes.
        start, end = np.asarray(compiled(_CELL_EDGES[:-1])), np.asarray(compiled(_CELL_EDGES[1:]))
        points, values, _ = np.abs(end)
        widths, changes, _ = np.abs(end - start)
        explained = np.maximum(np.abs(start[2]), np.abs(end[2])) * widths
        # A derivative that is wrong over whole cells, as after stop_gradient.
        is_central = points < _MAX_CENTRAL_INPUT
        if np.any(is_central & (changes > 2 * explained + 1e-4 * values[is_central].max())):
            return True
        for _ in range(_BISECTION_COUNT):
            middle = np.asarray(compiled((start[0] + end[0]) / 2))
            in_first_half = compute_defect(start, middle) > compute_defect(middle, end)
            start, end = (
                np.where(in_first_half, start, middle),
                np.where(in_first_half, middle, end),
            )
        width, change, _ = np.abs(end - start)
        rounding = _ROUNDING_TOLERANCE * (values + (1 + points) * values[points < 1].max())
        max_slope = _UNBOUNDED_GROWTH * (np.maximum(changes, explained) + rounding) / widths
        slope = np.minimum(np.abs(start[2]), np.abs(end[2]))
        return bool(np.any((change > max_slope * width + rounding) | (slope > max_slope)))
