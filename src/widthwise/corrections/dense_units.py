"""Monte Carlo estimates for dense hidden layers, in which each unit is one sample.

`widthwise.corrections.layerwise` defines a layer's term. A batch of units costs a few matrix
products. A term is the sum of parts that differ in cost and in noise, and are sampled
independently, so that each gets the number of units that it needs. `inner_layer` and `last_layer`
define the parts.
"""

import abc
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.linalg import lapack, solve_triangular

from widthwise.core.compilation import task_jit
from widthwise.corrections.monte_carlo_route import BatchEstimate, TermEstimator, choose_batch_size
from widthwise.corrections.polynomial_control import PolynomialControl, QuadraticForm, fit_control
from widthwise.corrections.route import Coefficient, ExpansionPoint, Points
from widthwise.layers.base import Layer
from widthwise.layers.covariance import Covariance
from widthwise.layers.static_analysis import DenseBlock
from widthwise.numerics.four_point import PowerActivation
from widthwise.numerics.random import PRNGKey, sample_normal_like

# Matrix products with fewer columns are less efficient. A batch has fewer only if it would cost
# more than the time limit allows, and more multiplications than `_MAX_UNSPLIT_COST`.
_MIN_COLUMN_COUNT, _MAX_UNSPLIT_COST = 1024, 2e9
# A regression on control variates needs this many units.
_MIN_UNITS_PER_BATCH = 16
# With a fixed number of samples, a costlier part draws up to this many times fewer.
_MAX_THINNING = 8
#: With fewer training points, the polynomial control variate takes longer to compile than it saves.
MIN_POINTS_FOR_CONTROL = 200
# A factor has one column for the test points' residuals for this many of its other columns.
_RANK_PER_RESIDUAL_COLUMN = 16
# A smaller fraction of a test point's variance is rounding error.
_NEGLIGIBLE_RESIDUAL = 1e-13

#: One column for each unit.
type Units = Float[Array, "_ units"]


def estimate_stack_bytes(n: int, test_count: int, depth: int) -> int:
    """Return the memory of the matrices between joint and training points, over all layers."""
    return 8 * (16 * depth + 12) * n * (n + test_count)


def compute_input_products(joint: Points, n: int) -> Covariance:
    """Return x·x′/d between the joint points and the first `n` of them."""
    joint = joint.astype(np.float64)
    squares = np.mean(joint**2, axis=1, keepdims=True)
    cross = joint @ joint[:n].T / joint.shape[1]
    return Covariance.from_moments(*jax.device_put((squares, cross, squares[:n].T)))


@task_jit()
def propagate_block(block: DenseBlock, products: Covariance) -> tuple[Covariance, Covariance]:
    """Return the second moments of a hidden layer's pre-activations and of its activations."""
    inputs = block.dense.propagate(products)
    outputs = block.activation.propagate(inputs)
    return inputs, Covariance.from_moments(outputs.left, outputs.cross, outputs.right)


def _factorize_covariance(
    covariance: Covariance,
) -> tuple[Float[np.ndarray, "joint dimension"], Float[np.ndarray, "n_test residuals"]]:
    """Return F, such that a unit's pre-activations are F g for standard normal g.

    Each test point has the right joint law with the training points, which is all that its
    prediction needs. Pivoting handles repeated inputs, and leaves few columns in a first layer. The
    second result is the last block of F, which is independent of the training points.
    """
    joint = np.asarray(covariance.cross)
    n = joint.shape[1]
    lower, pivots, rank, _ = lapack.dpstrf(joint[:n], lower=1)
    shared = solve_triangular(lower[:rank, :rank], joint[:, pivots[:rank] - 1].T, lower=True).T
    residual_variance = np.asarray(covariance.left)[:, 0] - np.sum(shared**2, axis=1)
    residual_variance[:n] = 0
    if np.all(residual_variance <= _NEGLIGIBLE_RESIDUAL * np.asarray(covariance.left)[:, 0]):
        return shared, shared[n:, :0]
    # With one column for all residuals, the Monte Carlo errors of the test points would be almost
    # fully correlated, and would not average out in a mean over them.
    rows, column_count = np.arange(len(joint)), max(rank // _RANK_PER_RESIDUAL_COLUMN, 1)
    residuals = np.zeros((len(joint), column_count))
    residuals[rows, rows % column_count] = np.sqrt(np.maximum(residual_variance, 0))
    return np.hstack([shared, residuals]), residuals[n:]


class UnitLaw(NamedTuple):
    """The distribution of one hidden layer's units at infinite width."""

    #: F, such that a unit's pre-activations are F g for standard normal g.
    factor: Float[Array, "joint dimension"]
    #: The last block of F: the part of the test points that the training points do not determine.
    residual_factor: Float[Array, "n_test residuals"]
    block: DenseBlock
    #: E φφᵀ
    products: Covariance
    #: The same for the layer's input.
    input_products: Covariance

    @property
    def activation(self) -> Layer:
        """φ."""
        return self.block.activation

    @property
    def power(self) -> PowerActivation | None:
        """φ, if it is homogeneous and has closed forms."""
        return PowerActivation.from_exact_form(self.activation.traits.exact_form)

    def activate(self, z: Units) -> Units:
        """Return φ(z)."""
        return self.activation.forward(self.activation.parameters((1,), ())[0], z)

    def average_activations(
        self, normals: Units, function: Callable[[Array], Array] | None = None
    ) -> tuple[Units, Units]:
        """Return φ and φ² for each column g of `normals`, or else `function` and its square.

        At the test points they are averages over both signs of the residual. Such antithetic pairs
        remove most of its noise from any estimate that is linear in them.
        """
        function, z = function or self.activate, self.factor @ normals
        values, (test_count, column_count) = function(z), self.residual_factor.shape
        if not column_count:
            return values, values**2
        train, first = values[:-test_count], values[-test_count:]
        second = function(z[-test_count:] - 2 * self.residual_factor @ normals[-column_count:])
        mean, square = (first + second) / 2, (first**2 + second**2) / 2
        return jnp.vstack([train, mean]), jnp.vstack([train**2, square])

    def fit_control(self, form: QuadraticForm) -> tuple[PolynomialControl, Covariance]:
        """Return the polynomial q that is closest to `form`, and E[qΔ]."""
        inputs = self.block.dense.propagate(self.input_products)
        return fit_control(form, self.factor, self.activation, inputs)


def create_unit_law(block: DenseBlock, input_products: Covariance) -> UnitLaw:
    """Return the distribution of the units of `block`."""
    inputs, products = propagate_block(block, input_products)
    factor, residual_factor = jax.device_put(_factorize_covariance(inputs))
    return UnitLaw(factor, residual_factor, block, products, input_products)


class UnitSampler(eqx.Module):
    """Estimates one part of a layer's term from a batch of units."""

    point: ExpansionPoint
    law: UnitLaw

    @property
    @abc.abstractmethod
    def unit_cost(self) -> float:
        """The multiplications for one unit."""

    @property
    def normal_count(self) -> int:
        """The number of standard normal values for one unit."""
        return self.law.factor.shape[1]

    @property
    def columns_per_unit(self) -> int:
        """The number of columns that one unit has in the largest matrix products."""
        return 1

    @abc.abstractmethod
    def estimate_batch(self, normals: Units) -> tuple[Coefficient, Coefficient, Array | float]:
        """Return both coefficients and E ℓ′², for the units that `normals` defines."""

    def _count_cost(self, product_count: float, has_control: bool) -> float:
        """Return the cost of a unit's activations and control, and of more products with K."""
        (rows, dimension), n = self.law.factor.shape, self.point.n
        return (rows + has_control * dimension + 50) * dimension + product_count * rows * (n + 30)


def create_estimators(
    parts: Sequence[UnitSampler], layer: int, seed: int, max_batch_cost: float, allows_float32: bool
) -> list[TermEstimator]:
    """Return an estimator for each of the `parts` of hidden layer `layer`.

    With `allows_float32`, the units' matrix products are in float32, and so twice as fast.
    """
    estimators = []
    for index, part in enumerate(parts):
        cost = part.unit_cost
        max_size = max(max_batch_cost, _MAX_UNSPLIT_COST) / cost
        min_size = min(_MIN_COLUMN_COUNT / part.columns_per_unit, max_size)
        size = choose_batch_size(cost, max(2 ** round(np.log2(min_size)), _MIN_UNITS_PER_BATCH))
        thinning = int(np.clip(cost / parts[0].unit_cost, 1, _MAX_THINNING))
        sample = partial(_sample_batch, part, size, "F32_F32_F32" if allows_float32 else "highest")
        estimators.append(
            TermEstimator(sample, [seed, layer, index], size, cost, [layer], thinning)
        )
    return estimators


@task_jit(1, 2)
def _sample_batch(
    part: UnitSampler, unit_count: int, precision: str, key: PRNGKey
) -> BatchEstimate:
    shape = jax.ShapeDtypeStruct((part.normal_count, unit_count), float)
    # The barrier keeps XLA from fusing the generator into each use of its values.
    normals = jax.lax.optimization_barrier(sample_normal_like(key, shape))
    with jax.default_matmul_precision(precision):
        estimates = part.estimate_batch(normals)
    mean, variance, score_variance = (
        jnp.asarray(value) / part.law.block.dense.traits.width_factor for value in estimates
    )
    return mean[None], variance[None], score_variance
