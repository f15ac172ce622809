"""The Monte Carlo route for plain stacks of dense and convolutional layers.

Given a layer's input its units, or channels, are independent, so each hidden layer adds its own
term, divided by its own width. Let φ be one unit's activations, with pre-activations drawn from the
infinite-width Gaussian, and let Δ = φφᵀ − E φφᵀ. With primes for derivatives along Δ, taken through
the kernel rules of all later layers, the layer's coefficients are

    mean:  E[½m″ + m′ℓ′]        variance:  E[½v″ + v′ℓ′ + m′²]

in the symbols of `widthwise.corrections.expansion`. The rules' own second derivatives shift the
mean kernel, and are part of m″ and v″. Every layer contributes at order 1/N, whereas App. E of the
finite-width paper gives the last layer's term only.

A forward pass gives each layer's E φφᵀ, and a backward pass its `sensitivity`. Layers with
positions are then sampled by `channels`, and the others by `dense_units`.
"""

from collections.abc import Sequence
from typing import cast

import jax
import numpy as np
from jaxtyping import Array

from widthwise.core import cost_model
from widthwise.core.progress import track_progress
from widthwise.core.resources import get_core_count, require_memory
from widthwise.core.results import Moments
from widthwise.corrections import channels, dense_units, inner_layer, last_layer
from widthwise.corrections.channels import CHANNEL_COUNT, ChannelCost
from widthwise.corrections.monte_carlo_route import MonteCarloRoute, TermEstimator
from widthwise.corrections.route import ExpansionPoint, Points
from widthwise.corrections.sensitivity import (
    Sensitivity,
    has_finite_derivatives,
    pull_back_sensitivity,
)
from widthwise.layers.containers import Chain, is_custom
from widthwise.layers.covariance import Covariance
from widthwise.layers.network import Sequential
from widthwise.layers.static_analysis import LayerStack, split_layer_stack

# The set-up's flops for one pair of points and one dense layer, in each of the two passes.
_FORWARD_FLOPS, _BACKWARD_FLOPS = 4e3, 1.2e4
# The typical variance of one unit's estimate over the squared coefficient, per target, with one
# hidden layer and with several.
_RELATIVE_UNIT_VARIANCES = (10, 200)
# The same for one channel, for any number of targets.
_RELATIVE_CHANNEL_VARIANCE = 200
# The memory for layers with positions. The test points are split into chunks to stay within the
# first figure. If the smallest chunk needs more than the second, the route does not apply. They are
# fixed, because the route determines the result.
_PREFERRED_BYTES, _MAX_BYTES = 1.5 * 2**30, 3 * 2**30
_MIN_CHUNK_SIZE = 16
# Samples are computed in float32 below this product of the largest entries of K and K̃⁻¹, which
# multiplies their rounding errors, and if all scales are within the second factor of 1.
_MAX_FLOAT32_CONDITION, _MAX_FLOAT32_SCALE = 1e4, 1e6


def _is_float32_accurate(
    point: ExpansionPoint, net: Sequential, variances: Sequence[Array]
) -> bool:
    """Return whether float32 samples are accurate, given each layer's `variances` in order."""
    scales = [
        np.abs(np.asarray(array)).max() for array in (point.weights, point.inverse, *variances)
    ]
    condition = scales[1] * (net.readout.weight_var * scales[-1] + net.readout.bias_var)
    is_in_range = all(1 / _MAX_FLOAT32_SCALE < scale < _MAX_FLOAT32_SCALE for scale in scales)
    return is_in_range and bool(condition < _MAX_FLOAT32_CONDITION)


def _get_stack(net: Sequential) -> LayerStack:
    return cast(LayerStack, split_layer_stack(net))


def _estimate_channel_cost(net: Sequential, x: Points) -> ChannelCost:
    return ChannelCost.estimate(_get_stack(net), x.shape[1:])


def _get_min_chunk_size(x: Points) -> int:
    # Each chunk repeats the work for the training points.
    return max(len(x) // 4, _MIN_CHUNK_SIZE)


class LayerwiseRoute(MonteCarloRoute):
    """Estimates one term for each hidden layer."""

    @classmethod
    def supports_network(cls, net: Sequential) -> bool:
        if split_layer_stack(net) is None:
            return False
        # With one hidden layer, no kernel rule is differentiated.
        activations = (
            x for x in net.layers if x.traits.pointwise and is_custom(x) and net.depth > 1
        )
        return all(map(has_finite_derivatives, activations))

    @classmethod
    def supports_inputs(cls, net: Sequential, x: Points) -> bool:
        row_bytes = _estimate_channel_cost(net, x).count_row_bytes(len(x))
        return (len(x) + _get_min_chunk_size(x)) * row_bytes <= _MAX_BYTES

    @property
    def chunk_size(self) -> int:
        net, x = self._problem.net, self._problem.x
        row_count = _PREFERRED_BYTES / max(
            _estimate_channel_cost(net, x).count_row_bytes(len(x)), 1
        )
        return int(min(max(row_count - len(x), _get_min_chunk_size(x)), self.max_test_count))

    @classmethod
    def estimate_setup_seconds(cls, net: Sequential, x: Points, test_count: int) -> float:
        n, depth = len(x), len(_get_stack(net).dense_blocks)
        entry_count = n * (n + test_count)
        seconds = cost_model.estimate_seconds((8 * depth + 2) * n * entry_count)
        pair_flops = depth * _FORWARD_FLOPS + max(depth - 1, 0) * _BACKWARD_FLOPS
        pair_flops += _estimate_channel_cost(net, x).bytes_per_pair * 20
        return seconds + cost_model.estimate_seconds(entry_count * pair_flops, core_count=1)

    @classmethod
    def estimate_sampling_costs(
        cls, net: Sequential, x: Points, output_count: int, test_count: int, rtol: float
    ) -> tuple[float, float]:
        stack, n, joint_count = _get_stack(net), len(x), len(x) + test_count
        if stack.channel_blocks:
            cost = _estimate_channel_cost(net, x).count_multiplications(joint_count, n)
            return 8 * cost, _RELATIVE_CHANNEL_VARIANCE / rtol**2 / CHANNEL_COUNT * cost
        last_cost = joint_count * (n + 100)
        earlier_cost = (net.depth - 1) * joint_count * (n + 30) * (6 + 5 * output_count)
        unit_count = _RELATIVE_UNIT_VARIANCES[net.depth > 1] * n * output_count / rtol**2
        # Optimal allocation gives the costly earlier layers fewer units.
        cost = unit_count * (last_cost**0.5 + earlier_cost**0.5 / 3) ** 2
        return 256 * (4 * last_cost + earlier_cost), cost

    def create_estimators(
        self, x_test: Points, seed: int, max_batch_cost: float, needs_only_score: bool
    ) -> list[TermEstimator]:
        problem, stack, n = self._problem, _get_stack(self._problem.net), len(self._problem.x)
        blocks, joint = stack.dense_blocks, np.concatenate([problem.x, x_test], dtype=np.float64)
        channel_cost = _estimate_channel_cost(problem.net, joint)
        size = dense_units.estimate_stack_bytes(n, len(x_test), len(blocks))
        channel_bytes = len(joint) * channel_cost.count_row_bytes(n) + channel_cost.weight_bytes
        size += int(channel_bytes * max(get_core_count() / 2, 1))
        description = f"The correction for {n:,} training points at depth {problem.net.depth}"
        require_memory(size, description, "Use fewer points.")
        point = problem.create_point(problem.kernel(x_test, problem.x))
        readout_var, first_index = problem.net.readout.weight_var, len(stack.channel_blocks)
        estimators: list[TermEstimator] = []
        channel_products: list[Covariance] = []

        # Each dense layer has one step in each pass.
        fractions = iter(np.linspace(0, 1, 2 * len(blocks) + 1).tolist())
        with track_progress("Preparing the correction") as report:
            report(next(fractions))
            if stack.channel_blocks:
                images, channel_products, flat = channels.propagate_images(stack, n, joint)
            else:
                inputs = np.asarray(stack.preprocess(jax.device_put(joint)))
                flat = dense_units.compute_input_products(inputs, n)
            products, laws = [flat], []
            for block in blocks:
                laws.append(dense_units.create_unit_law(block, products[-1]))
                products.append(laws[-1].products)
                report(next(fractions))

            variances = [each.left for each in (*channel_products, *products)]
            allows_float32 = _is_float32_accurate(point, problem.net, variances)
            sensitivity = None
            for index, law in reversed(list(enumerate(laws))):
                if sensitivity is None:
                    parts = last_layer.create_parts(point, law, readout_var, needs_only_score)
                else:
                    parts = inner_layer.create_parts(point, law, sensitivity, needs_only_score)
                estimators[:0] = dense_units.create_estimators(
                    parts, first_index + index, seed, max_batch_cost, allows_float32
                )
                if index or stack.channel_blocks:
                    later = sensitivity or Sensitivity.from_readout(readout_var, len(joint), n)
                    sensitivity = pull_back_sensitivity(
                        later, Chain(*blocks[index]), products[index]
                    )
                report(next(fractions))

        if not stack.channel_blocks:
            return estimators
        if sensitivity is None:
            later = Sensitivity.from_readout(readout_var, len(joint), n)
            sensitivity = pull_back_sensitivity(later, Chain(), flat)
        levels = channels.create_estimators(
            *(stack, point, images, channel_products, sensitivity),
            allows_float32=allows_float32,
            network_cost=channel_cost.count_multiplications(len(joint), n),
            seed=seed,
        )
        return levels + estimators

    def _get_estimates(self, terms: list[TermEstimator]) -> list[list[Moments]]:
        estimates = super()._get_estimates(terms)
        if len(terms[0].layers) > 1:
            estimates[1] = channels.add_bias_bound(*estimates[:2])
        return estimates
