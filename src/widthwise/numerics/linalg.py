"""Dense linear algebra on resident arrays: SciPy's for a NumPy array, and XLA's for a JAX array.

The type of the first argument decides. An argument that a function *consumes* must not be used
again: SciPy overwrites it if it is in Fortran order, which XLA's CPU backend cannot do.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.linalg import eigh, get_blas_funcs, get_lapack_funcs

from widthwise.core.devices import Resident

Square = Float[Resident, "n n"]


def multiply(a: Float[Resident, "n k"], b: Float[Resident, "k m"]) -> Float[Resident, "n m"]:
    """Return `a` `b`."""
    if isinstance(a, np.ndarray):
        # The solves use SciPy's BLAS, and the spinning threads of NumPy's would slow them.
        return get_blas_funcs("gemm", (a, b))(1, a.T, b, trans_a=1)
    return a @ b


def subtract_product(
    c: Resident, a: Resident, b: Resident, *, transpose_a: bool = False, transpose_b: bool = False
) -> Resident:
    """Return `c` − `a` `b`, with either factor transposed. It consumes `c`."""
    if isinstance(c, np.ndarray):
        flags = {"trans_a": transpose_a, "trans_b": transpose_b}
        return get_blas_funcs("gemm", dtype=c.dtype)(-1, a, b, beta=1, c=c, overwrite_c=1, **flags)
    return _subtract_product(c, a, b, transpose_a, transpose_b)


@partial(jax.jit, static_argnums=(3, 4))
def _subtract_product(c: Array, a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> Array:
    return c - (a.T if transpose_a else a) @ (b.T if transpose_b else b)


def add_gram(c: Square, a: Float[Resident, "n k"], scale: float, c_scale: float = 1) -> Square:
    """Return `c_scale` `c` + `scale` `a` `a`ᵀ, valid in the lower triangle. It consumes `c`."""
    if isinstance(c, np.ndarray):
        syrk = get_blas_funcs("syrk", dtype=c.dtype)
        return syrk(scale, a, beta=c_scale, c=c, lower=1, overwrite_c=1)
    return _add_gram(c, a, scale, c_scale)


@partial(jax.jit, static_argnums=(2, 3))
def _add_gram(c: Array, a: Array, scale: float, c_scale: float) -> Array:
    return jnp.tril(c_scale * c + scale * (a @ a.T))


def add_to_diagonal(matrix: Square, values: Float[Resident, " n"] | float) -> Square:
    """Return `matrix` with `values` added to its diagonal. It consumes `matrix`."""
    if isinstance(matrix, np.ndarray):
        np.fill_diagonal(matrix, matrix.diagonal() + values)
        return matrix
    return _add_to_diagonal(matrix, values)


@jax.jit
def _add_to_diagonal(matrix: Array, values: Array) -> Array:
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + values, matrix).astype(matrix.dtype)


def factorize(matrix: Square) -> tuple[Square, int | None]:
    """Return the lower Cholesky factor, and the first row without a positive pivot, if any.

    It reads the lower triangle of `matrix`, and consumes it.
    """
    if isinstance(matrix, np.ndarray):
        potrf = get_lapack_funcs("potrf", dtype=matrix.dtype)
        lower, status = potrf(matrix, lower=1, overwrite_a=1)
        return lower, status - 1 if status else None
    lower, is_finite = _factorize(matrix)
    if is_finite:
        return lower, None
    # XLA returns only NaN, and LAPACK finds the row.
    lower, failed_row = factorize(np.array(matrix, order="F"))
    return jax.device_put(lower, matrix.sharding), failed_row


@jax.jit
def _factorize(matrix: Array) -> tuple[Array, Array]:
    lower = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    return lower, jnp.isfinite(lower.diagonal()).all()


def solve_triangular(
    lower: Square, b: Resident, *, transpose: bool = False, from_right: bool = False
) -> Resident:
    """Return L⁻¹ `b` or `b` L⁻¹, where L is `lower` or its transpose. It consumes `b`."""
    if isinstance(lower, np.ndarray):
        trsm = get_blas_funcs("trsm", dtype=lower.dtype)
        return trsm(1, lower, b, lower=1, overwrite_b=1, trans_a=transpose, side=from_right)
    options = {"left_side": not from_right, "lower": True, "transpose_a": transpose}
    return jax.lax.linalg.triangular_solve(lower, b, **options)


def solve_factorized(lower: Square, b: Float[Resident, "n m"]) -> Float[Resident, "n m"]:
    """Return (L Lᵀ)⁻¹ `b` for the Cholesky factor L = `lower`. It consumes `b`."""
    return solve_triangular(lower, solve_triangular(lower, b), transpose=True)


def invert_factorized(lower: Square) -> Square:
    """Return (L Lᵀ)⁻¹ for L = `lower`, valid in the lower triangle. It consumes `lower`."""
    if isinstance(lower, np.ndarray):
        return get_lapack_funcs("potri", dtype=lower.dtype)(lower, lower=1, overwrite_c=1)[0]
    return solve_factorized(lower, jnp.eye(len(lower), dtype=lower.dtype))


def estimate_inverse_norm(lower: Square) -> float:
    """Return about the 1-norm of (L Lᵀ)⁻¹, for the Cholesky factor L = `lower`."""
    if isinstance(lower, np.ndarray):
        reciprocal = get_lapack_funcs("pocon", dtype=lower.dtype)(lower, 1.0, uplo="L")[0]
        return 1 / reciprocal if reciprocal else np.inf
    return float(jnp.linalg.norm(invert_factorized(lower), 1))


def choose_eigh_driver(size: int) -> str:
    """Return the fastest of SciPy's drivers whose workspace LAPACK can count in 32 bits."""
    return "evd" if 1 + 6 * size + 2 * size**2 < 2**31 else "evr"


def decompose_symmetric(matrix: Square) -> tuple[Float[Resident, " n"], Square]:
    """Return the eigenvalues in ascending order, and the eigenvectors. It consumes `matrix`."""
    if isinstance(matrix, np.ndarray):
        driver = choose_eigh_driver(len(matrix))
        return eigh(matrix, driver=driver, overwrite_a=True, check_finite=False)
    return tuple(jnp.linalg.eigh(matrix, symmetrize_input=False))
