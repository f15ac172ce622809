"""The infinite-width posterior as a pytree, for `jax.jit`, `jax.grad` and `jax.vmap`.

The formulas are Algorithm 2.1 of Rasmussen and Williams, Gaussian Processes for Machine Learning
(2006). The outputs form groups that share a factorisation: one group for each column of the noise.
"""

import math
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.layers.inputs import Inputs, as_inputs


class PureKernel(Protocol):
    """A pytree with a pure kernel method, such as a network."""

    def kernel(self, x1: Inputs, x2: Inputs | None, kind: str) -> Array:
        """Return the matrix between the rows, or between those of `x1` if `x2` is None."""


class PurePrediction(NamedTuple):
    """The result of `PurePosterior.predict`, as JAX arrays.

    Attributes:
        mean: The posterior mean, of shape (n_test, *outputs).
        variance: The posterior variance without the noise, of the same shape.
        covariance: The covariance between the test points, of shape (n_test, n_test), or
            (n_test, n_test, *outputs) if each output has its own noise. It is None unless
            `covariance=True` was passed.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> ww.mlp().fit_posterior(x, y, noise=0.1).predict(x[:2]).variance.shape
        (2,)
    """

    mean: Array
    variance: Array
    covariance: Array | None = None


class PurePosterior(eqx.Module):
    """A network's infinite-width posterior as a pytree, from `Sequential.fit_posterior`.

    Attributes:
        log_evidence: The log marginal likelihood, summed over points and outputs. A JAX scalar.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
        >>> ww.mlp().fit_posterior(x, y, noise=0.1)
        PurePosterior on 3 points with 1 output(s), log evidence -3.626
    """

    log_evidence: Array
    _net: PureKernel
    _x: Inputs
    #: The Cholesky factors of K + diag(noise), of shape (groups, n, n).
    _factors: Array
    #: (K + diag(noise))⁻¹ y, of shape (n, outputs).
    _weights: Array
    _kind: str = eqx.field(static=True)
    _output_shape: tuple[int, ...] = eqx.field(static=True)
    _column_names: tuple[str, ...] | None = eqx.field(static=True)

    def __repr__(self) -> str:
        if not isinstance(self.log_evidence, jax.Array) or _is_traced(self.log_evidence):
            return f"PurePosterior with log evidence {self.log_evidence!r}"
        point_count, output_count = self._weights.shape[-2:]
        evidence = np.array2string(np.asarray(self.log_evidence), precision=3)
        return (
            f"PurePosterior on {point_count:,} points with {output_count} output(s), "
            f"log evidence {evidence}"
        )

    def predict(self, x_test: ArrayLike | Inputs, *, covariance: bool = False) -> PurePrediction:
        """Predict the mean and the variance. Under `jax.jit`, an unused result costs nothing.

        Args:
            x_test: The test inputs, of shape (n_test, *features).
            covariance: Whether to compute the covariance between test points too. It must not be
                traced. Default: False.

        Returns:
            The mean and the variance without the noise, of shape (n_test, *outputs).

        Raises:
            WidthwiseError: `x_test` is invalid, or does not have the features of `x`.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
            >>> post = ww.mlp().fit_posterior(x, y, noise=0.1)
            >>> jax.grad(lambda point: post.predict(point[None]).mean[0])(jnp.ones(2)).shape
            (2,)
        """
        if self._column_names is not None:
            validation.require_same_columns("x_test", x_test, list(self._column_names))
        # This is a new object, so its rows are other examples than those of `_x`.
        tests = _convert_batch("x_test", x_test)
        cross = self._net.kernel(self._x, tests, self._kind)
        if covariance:
            prior = self._net.kernel(tests, None, self._kind)
        else:
            prior = jax.vmap(lambda row: self._net.kernel(row[None], None, self._kind)[0, 0])(tests)
        return _condition_prior(self._factors, self._weights, cross, prior, self._output_shape)


def fit_pure_posterior(
    net: PureKernel, kind: str, x: ArrayLike | Inputs, y: ArrayLike, noise: ArrayLike
) -> PurePosterior:
    """Condition `net` on the data. Shapes are always validated, and values unless traced."""
    inputs, targets = _convert_batch("x", x), _convert_array("y", y)
    if len(targets) != len(inputs):
        raise WidthwiseError(
            f"x has {len(inputs)} rows but y has {len(targets)}. Pass one target for each input."
        )
    variances = _convert_noise(noise, targets.shape)
    matrix = net.kernel(inputs, None, kind)
    factors, weights, log_evidence = _factorize_kernel(matrix, targets, variances)
    if not _is_traced(log_evidence) and not np.isfinite(log_evidence):
        remedy = ", or enable float64 with jax.enable_x64(True)" * (factors.dtype != np.float64)
        raise WidthwiseError(
            f"The kernel matrix plus the noise is singular in {factors.dtype}, or it overflows. "
            f"Raise noise, remove repeated inputs, or scale x and y down{remedy}."
        )
    names = validation.get_column_names(x)
    column_names = None if names is None else tuple(names)
    return PurePosterior(
        log_evidence, net, inputs, factors, weights, kind, targets.shape[1:], column_names
    )


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _convert_array(name: str, value: Any) -> Array:
    """Return a JAX array with at least one row, which is finite unless it is traced."""
    if not _is_traced(value):
        values = validation.validate_array(name, value)
        # A float32 array stays so, since the kernel's precision follows that of its inputs.
        return jnp.asarray(values, "float32" if getattr(value, "dtype", None) == "f4" else float)
    array = jnp.asarray(value)
    if array.ndim == 0 or array.size == 0:
        raise WidthwiseError(f"{name} must have one row per point; got the shape {array.shape}.")
    return array


def _convert_batch(name: str, batch: Any) -> Inputs:
    """Return `batch` as a new `Inputs` of JAX arrays."""
    given = as_inputs(batch)
    mask, adjacency = (None if a is None else jnp.asarray(a) for a in (given.mask, given.adjacency))
    # The padding may hold NaN.
    values = _convert_array(name, given.x) if mask is None else jnp.asarray(given.x)
    return Inputs(values, mask, adjacency)


def _convert_noise(noise: Any, shape: tuple[int, ...]) -> Any:
    """Return the noise for targets of this `shape`, as a scalar or a (rows, groups) array."""
    if _is_traced(noise):
        variances = jnp.asarray(noise)
    elif np.ndim(noise) == 0:
        return validation.validate_non_negative("noise", noise)
    else:
        values = validation.validate_array("noise", noise)
        validation.validate_non_negative("noise", float(values.min()))
        variances = jnp.asarray(values)
    shapes = dict.fromkeys([shape[:1], (1, *shape[1:]), shape])
    if variances.ndim and variances.shape not in shapes:
        raise WidthwiseError(
            f"noise has shape {variances.shape}, but y has shape {shape}. Pass one number, or an "
            f"array of shape {' or '.join(map(str, shapes))}."
        )
    return variances.reshape(len(variances), -1) if variances.ndim else variances


@jax.jit
def _factorize_kernel(
    matrix: Float[Array, "n n"], targets: Array, noise: Array
) -> tuple[Float[Array, "groups n n"], Float[Array, "n outputs"], Float[Array, ""]]:
    """Return the Cholesky factors, the weights and the log evidence, in the kernel's precision."""
    n, noise = len(matrix), jnp.atleast_2d(noise).astype(matrix.dtype)
    group_count = noise.shape[1]

    def fit_group(variances: Array, columns: Array) -> tuple[Array, Array, Array]:
        noisy = matrix + jnp.eye(n, dtype=matrix.dtype) * variances
        lower = jnp.linalg.cholesky(noisy)
        weights, log_determinant = _solve_with_log_determinant(noisy, lower, columns)
        return lower, weights, jnp.sum(weights * columns) + columns.shape[1] * log_determinant

    groups = targets.astype(matrix.dtype).reshape(n, group_count, -1)
    with jax.default_matmul_precision("highest"):
        factors, weights, terms = jax.vmap(fit_group, 1, (0, 1, 0))(noise, groups)
    log_evidence = -(terms.sum() + targets.size * math.log(2 * math.pi)) / 2
    return factors, weights.reshape(n, -1), log_evidence


@jax.custom_jvp
def _solve_with_log_determinant(matrix: Array, lower: Array, rhs: Array) -> tuple[Array, Array]:
    """Return `matrix`⁻¹ `rhs` and log det `matrix`, given its Cholesky factor `lower`."""
    return cho_solve((lower, True), rhs), 2 * jnp.log(lower.diagonal()).sum()


@_solve_with_log_determinant.defjvp
def _differentiate_solve(primals: tuple, tangents: tuple) -> tuple:
    # This avoids the costly derivative of the factorisation. Higher orders still use it.
    (_, lower, _), (matrix_tangent, _, rhs_tangent) = primals, tangents
    solution, log_determinant = _solve_with_log_determinant(*primals)
    with jax.default_matmul_precision("highest"):
        solution_tangent = cho_solve((lower, True), rhs_tangent - matrix_tangent @ solution)
        inverse = cho_solve((lower, True), jnp.eye(len(lower), dtype=lower.dtype))
    return (solution, log_determinant), (solution_tangent, jnp.sum(inverse * matrix_tangent))


@jax.jit(static_argnums=4)
def _condition_prior(
    factors: Float[Array, "groups n n"],
    weights: Float[Array, "n outputs"],
    cross: Float[Array, "n n_test"],
    prior: Float[Array, " n_test"] | Float[Array, "n_test n_test"],
    output_shape: tuple[int, ...],
) -> PurePrediction:
    """Return the posterior moments, with a covariance if `prior` is a matrix."""
    with jax.default_matmul_precision("highest"):
        mean = cross.T @ weights
        whitened = jax.vmap(lambda lower: solve_triangular(lower, cross, lower=True))(factors)
        covariance = None
        if prior.ndim == 2:
            covariance = jnp.moveaxis(prior - whitened.mT @ whitened, 0, -1)
            covariance = covariance.reshape(prior.shape + output_shape * (len(factors) > 1))
            prior = prior.diagonal()
    variance = jnp.maximum(prior - jnp.sum(whitened**2, axis=1), 0).T
    shape = (len(mean), *output_shape)
    variance = jnp.broadcast_to(variance, mean.shape)
    return PurePrediction(mean.reshape(shape), variance.reshape(shape), covariance)
