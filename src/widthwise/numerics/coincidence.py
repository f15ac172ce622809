"""The rule for correlations that equal ±1 up to rounding.

In the chaotic phase, correlation ±1 is an unstable fixed point of the kernel recursion. Each layer
multiplies the rounding error between a pair's covariance and its variances, until an input is
uncorrelated with itself. A discontinuous activation also turns an error of 1e-16 into 1e-8.
Removing the error before each activation prevents both. All evaluators use one tolerance for this,
so that they agree on which inputs are equal.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

#: An operand of an elementwise function. The operands of one call broadcast together.
Operand = Float[Array | np.ndarray, "*#batch"]
#: The result of an elementwise function.
Result = Float[Array, "*#batch"]

# In multiples of the machine epsilon. Inputs within an angle of 7e-7 count as equal in float64, and
# within 3e-3 in float32.
_TOLERANCES = {"float64": 1024, "float32": 32}


def get_coincidence_tolerance(like: Array | np.ndarray) -> float:
    """Return the largest 1 − |ρ| that counts as rounding error, in the precision of `like`."""
    return _TOLERANCES.get(like.dtype.name, 1) * float(jnp.finfo(like.dtype).eps)


def is_unit_correlation(rho: Operand) -> Bool[Array | np.ndarray, "*#batch"]:
    """Return where the correlation `rho` is ±1 up to rounding."""
    return rho.__array_namespace__().abs(rho) >= 1 - get_coincidence_tolerance(rho)


def is_coincident(a: Operand, c: Operand, b: Operand) -> Bool[Array | np.ndarray, "*#batch"]:
    """Return where variables of variances `a`, `b` and covariance `c` are equal up to rounding."""
    return c >= (a / 2 + b / 2) * (1 - get_coincidence_tolerance(c))


@jax.custom_jvp
def replace_value(original: Array, value: Array) -> Array:
    """Return `value`, with the derivatives of `original`."""
    return value


replace_value.defjvp(lambda primals, tangents: (replace_value(*primals), tangents[0]))


def snap_covariance(a: Operand, c: Operand, b: Operand) -> Result:
    """Return `c`, set to exactly ± the variance where the variables are equal or opposite.

    Derivatives pass through unchanged, since they describe inputs that move apart.
    """
    exact = jnp.copysign(a / 2 + b / 2, c)
    snapped = jnp.where(is_coincident(a, jnp.abs(c), b), exact, c)
    return replace_value(jnp.broadcast_to(c, snapped.shape).astype(snapped.dtype), snapped)
