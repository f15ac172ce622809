"""The Monte Carlo route for any architecture, which samples whole finite networks.

Shared weights, residual connections and layer normalisation couple the units, so the correction is
not a sum over layers. This route, which also takes the CNNs that are too large for `layerwise`,
draws networks of width N from the prior, takes Δ = K̂ − K, and averages the shifts of
`widthwise.corrections.expansion` directly:

    mean:  E[m′ + ½m″ + m′ℓ′]        variance:  E[v′ + ½v″ + v′ℓ′ + m′²]

N times a shift is c(N) = c + O(1/N), for the coefficient c in Eq. 10 of the finite-width paper.
Richardson extrapolation, c ≈ 2 c(2N) − c(N), cancels the leading bias.

The terms m′ and v′ are of size 1/√N around a mean of size 1/N. Much of that noise comes from the
first layer, whose units are exactly Gaussian, so their moments' deviations are control variates.
"""

import sys
from dataclasses import replace
from functools import cached_property, partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from widthwise.core.compilation import task_jit
from widthwise.core.resources import get_core_count, require_memory
from widthwise.corrections.monte_carlo_route import (
    BatchEstimate,
    MonteCarloRoute,
    TermEstimator,
    average_samples,
)
from widthwise.corrections.route import AnyPoints, CorrectionRequest, ExpansionPoint, RouteResult
from widthwise.layers.activations import ReLU
from widthwise.layers.batches import convert_batch
from widthwise.layers.covariance import Covariance
from widthwise.layers.inputs import Batch, as_inputs, concatenate_batches
from widthwise.layers.network import Sequential, compute_features, declare_parameters
from widthwise.layers.static_analysis import estimate_forward_flops, estimate_live_values
from widthwise.numerics.closed_forms import compute_sqrt_and_inverse
from widthwise.numerics.random import PRNGKey, fold_in, sample_normal_like

_MIN_WIDTH, _MAX_WIDTH = 24, 256
# In multiplications: the work in one batch, and the fixed overhead of one network.
_BATCH_COST, _NETWORK_OVERHEAD = 2e8, 3e5
_IMAGES_PER_CHUNK = 8
# The typical variance of one network's estimate over the squared coefficient, per target.
_RELATIVE_NETWORK_VARIANCE = 100
# The median of |z| for standard normal z.
_NORMAL_MEDIAN_DEVIATION = 0.675
# The numbers of networks and of training points that determine the width and the controls' weights.
_PILOT_NETWORK_COUNT, _PILOT_POINT_COUNT = 64, 4
_RELATIVE_RIDGE = 0.01

#: A change of the kernel between joint and training points, and of its test diagonal.
type _Change = tuple[Array, Array]


class _NetworkSampler(eqx.Module):
    """Finite networks of one width on the joint inputs, and the infinite-width kernel there."""

    net: Sequential
    joint: Batch
    kernel: Float[Array, "joint n"]
    test_diagonal: Float[Array, " n_test"]
    #: The second moments of a dense first layer's units z and of ReLU(z), or None for other layers.
    first_layer: tuple[Covariance, Covariance] | None
    width: int = eqx.field(static=True)

    def sample_deviation(self, key: PRNGKey) -> tuple[_Change, _Change]:
        """Return one network's Δ, and its control variates on a new first axis."""
        n = self.kernel.shape[1]
        prior = declare_parameters(self.net, self.joint.shape[1:], self.width, 1)
        hidden_params = sample_normal_like(key, prior[:-1], float)
        psi = jax.lax.map(
            lambda row: compute_features(
                self.net, hidden_params, jax.tree.map(lambda a: a[None], row)
            )[0],
            self.joint,
            batch_size=_IMAGES_PER_CHUNK if self.joint.ndim > 2 else len(self.joint),
        )
        change = psi @ psi[:n].T - self.kernel, jnp.sum(psi[n:] ** 2, axis=1) - self.test_diagonal
        if self.first_layer is None:
            return change, (
                jnp.zeros((0, *self.kernel.shape)),
                jnp.zeros((0, len(self.test_diagonal))),
            )
        return change, self._compute_controls(hidden_params[0], *self.first_layer)

    def _compute_controls(
        self, params: PyTree, inputs: Covariance, rectified: Covariance
    ) -> _Change:
        """Return four changes of the kernel that have mean 0, from the first layer's units z.

        They are the deviations of the products of z and of ReLU(z), at the kernel's scale, and the
        kernel times those of the mean and the mean square of z, to which `LayerNorm` responds.
        """
        n, z = self.kernel.shape[1], self.net.layers[0].forward(params, as_inputs(self.joint).x)
        variance = jnp.append(jnp.diagonal(self.kernel), self.test_diagonal)[:, None]
        inverse = compute_sqrt_and_inverse(inputs.left)[1]
        scale, controls = compute_sqrt_and_inverse(variance)[0] * inverse, []
        for units, expected in ((z, inputs), (jnp.maximum(z, 0), rectified)):
            cross = units @ units[:n].T / units.shape[1] - expected.cross
            own = jnp.mean(units**2, axis=1, keepdims=True) - expected.left
            controls.append((scale * cross * scale[:n].T, scale**2 * own))
        for moment in (z * inverse, (z**2 - inputs.left) * inverse**2):
            deviation = jnp.mean(moment, axis=1, keepdims=True)
            controls.append((self.kernel * (deviation + deviation[:n].T), 2 * variance * deviation))
        cross, own = map(jnp.stack, zip(*controls, strict=True))
        return cross, own[:, n:, 0]


@task_jit(1)
def _propagate_first_layer(net: Sequential, n: int, joint: Array) -> tuple[Covariance, Covariance]:
    inputs = net.layers[0].propagate(Covariance.from_inputs(joint, joint[:n]))
    return inputs, ReLU().propagate(inputs)


@task_jit()
def _sample_batch(
    sampler: _NetworkSampler,
    point: ExpansionPoint,
    control_weights: Float[Array, " controls"],
    weight: float,
    count: Array,
    key: PRNGKey,
) -> BatchEstimate:
    """Return `weight` times c(N) from `count` networks, and this level's half of E ℓ′²."""

    def sample_shifts(index: Array) -> BatchEstimate:
        change, controls = sampler.sample_deviation(fold_in(key, index))
        mean, variance, score2 = point.compute_shifts(*change)
        slopes = point.differentiate_moments(
            *(jnp.tensordot(control_weights, c, 1) for c in controls)
        )
        mean, variance = mean - slopes[0], variance - slopes[1]
        scale = weight * sampler.width
        return scale * mean[None], scale * variance[None], sampler.width / 2 * score2

    return average_samples(sample_shifts, count)


@task_jit()
def _sample_deviations(sampler: _NetworkSampler, keys: Array) -> tuple[_Change, _Change]:
    return jax.lax.map(sampler.sample_deviation, keys)


def _fit_control_weights(
    kernel: Float[np.ndarray, "n n"],
    changes: Float[np.ndarray, "networks n n"],
    controls: Float[np.ndarray, "networks controls n n"],
) -> Float[np.ndarray, " controls"]:
    """Return the least-squares weights of `controls` for `changes`, both whitened by `kernel`."""
    if not np.isfinite(changes).all() or not np.isfinite(controls).all() or not kernel.any():
        return np.zeros(controls.shape[1])
    # Like a prediction, whitened matrices depend on the differences between points.
    ridge = _RELATIVE_RIDGE * np.abs(kernel).max() * np.eye(len(kernel))
    whitener = np.linalg.inv(np.linalg.cholesky(kernel + ridge))
    target, design = (whitener @ array @ whitener.T for array in (changes, controls))
    return np.linalg.lstsq(
        np.moveaxis(design, 1, -1).reshape(target.size, controls.shape[1]), target.ravel()
    )[0]


class WholeNetworkRoute(MonteCarloRoute):
    """Estimates −c(N) and 2 c(2N) as two independent terms, and returns their sum."""

    is_separable = False
    # Each chunk of test points would repeat the forward pass on the training points.
    max_test_count = sys.maxsize

    @classmethod
    def supports_network(cls, net: Sequential) -> bool:
        return True

    @classmethod
    def estimate_sampling_costs(
        cls, net: Sequential, x: AnyPoints, output_count: int, test_count: int, rtol: float
    ) -> tuple[float, float]:
        n, joint_count, width = len(x), len(x) + test_count, 3 * _MIN_WIDTH
        cost = estimate_forward_flops(net, x[:1], width) * joint_count
        cost += joint_count * n * (2 * n + width) + _NETWORK_OVERHEAD
        return 8 * cost, _RELATIVE_NETWORK_VARIANCE * n * output_count / rtol**2 * cost

    def compute_coefficients(self, request: CorrectionRequest) -> RouteResult:
        target = replace(request.target, weights=[max(request.target.weights)])
        return super().compute_coefficients(request._replace(target=target))

    @cached_property
    def _pilot(self) -> tuple[int, Float[np.ndarray, " controls"]]:
        """A width N at which Var K̂ / K² is small, and the weights of the control variates."""
        x = self._problem.x[:_PILOT_POINT_COUNT]
        sampler = self._create_sampler(x, x[:1], _MIN_WIDTH)
        keys = np.random.SeedSequence(0).generate_state(2 * _PILOT_NETWORK_COUNT).reshape(-1, 2)
        kernel = np.asarray(sampler.kernel)[: len(x)]
        changes, controls = (
            np.asarray(c[0])[..., : len(x), :] for c in _sample_deviations(sampler, keys)
        )
        # The deviations are heavy-tailed, so their median is more robust than their mean square.
        deviation = np.median(np.abs(changes)) / _NORMAL_MEDIAN_DEVIATION
        relative = deviation / max(np.abs(kernel).mean(), 1e-300)
        width = np.clip(np.nan_to_num(2 * _MIN_WIDTH * relative**2), _MIN_WIDTH, _MAX_WIDTH)
        return 8 * round(width / 8), _fit_control_weights(kernel, changes, controls)

    def _create_sampler(self, x: AnyPoints, x_test: AnyPoints, width: int) -> _NetworkSampler:
        net, kernel, joint = (
            self._problem.net,
            self._problem.kernel,
            concatenate_batches([x, x_test]),
        )
        activation_count = estimate_live_values(net, joint[:_IMAGES_PER_CHUNK], 2 * width)
        size = 8 * get_core_count() * (16 * len(joint) * len(x) + activation_count)
        description = f"The correction for {len(x):,} training and {len(x_test):,} test points"
        require_memory(size, description, "Use fewer points.")
        arrays = (joint, kernel(joint, x), kernel.compute_diagonal(x_test))
        points, cross, diagonal = (jax.device_put(convert_batch(a, np.float64)) for a in arrays)
        has_controls = net.layers[0].traits.fully_connected and joint.ndim == 2
        first_layer = _propagate_first_layer(net, len(x), points) if has_controls else None
        return _NetworkSampler(net, points, cross, diagonal, first_layer, width)

    def create_estimators(
        self, x_test: AnyPoints, seed: int, max_batch_cost: float, needs_only_score: bool
    ) -> list[TermEstimator]:
        problem, n = self._problem, len(self._problem.x)
        min_width, control_weights = self._pilot
        sampler = self._create_sampler(problem.x, x_test, min_width)
        point = problem.create_point(np.asarray(sampler.kernel)[n:])
        estimators = []
        for width, weight in ((min_width, -1), (2 * min_width, 2)):
            cost = estimate_forward_flops(problem.net, sampler.joint, width)
            cost += sampler.kernel.size * (2 * n + 3 * width) + _NETWORK_OVERHEAD
            batch_size = max(int(_BATCH_COST / cost), 1)
            arguments = replace(sampler, width=width), point, control_weights, float(weight)
            sample_batch = partial(_sample_batch, *arguments, np.int32(batch_size))
            estimators.append(TermEstimator(sample_batch, [seed, width], batch_size, cost))
        return estimators
