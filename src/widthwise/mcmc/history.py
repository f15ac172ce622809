"""Batch means and thinned traces of a run, in memory that does not grow with its length."""

from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, PyTree

from widthwise.core.monte_carlo import merge_moments
from widthwise.core.results import Moments
from widthwise.mcmc.diagnostics import estimate_standard_error
from widthwise.mcmc.transition import Block, DrawAverage, Traces

_MAX_BATCH_COUNT = 64
_MAX_TRACE_LENGTH = 2048
_MAX_CONTROL_COEFFICIENT = 1.5


class ChainHistory(NamedTuple):
    """An immutable accumulator of blocks. Its arrays have chains on their first axis.

    Whenever the batches or the traces reach their limit, their resolution is halved.
    """

    #: The complete batches, each the average of `blocks_per_batch` blocks.
    batches: tuple[DrawAverage, ...] = ()
    partial_batch: DrawAverage | None = None
    blocks_per_batch: int = 1
    block_count: int = 0
    #: Every `trace_stride`-th draw, along the second axis.
    traces: Traces = {}  # noqa: RUF012
    trace_stride: int = 1
    draw_count: int = 0
    #: The sampler's position at every `position_stride`-th draw. Checkpoints leave them out.
    positions: tuple[PyTree, ...] = ()
    position_stride: int = 1

    def add_block(self, block: Block, max_position_count: int = 0) -> Self:
        """Return the history with one more block, and at most this many positions of each chain."""
        history = self._add_positions(block, max_position_count) if max_position_count else self
        return history._add_average(block.average)._add_traces(block.traces)

    def _add_positions(self, block: Block, max_count: int) -> Self:
        stride = self.position_stride
        draws = range(-self.draw_count % stride, block.traces["loss"].shape[1], stride)
        new = (jax.tree.map(lambda v, i=i: v[:, i].copy(), block.positions) for i in draws)
        positions = (*self.positions, *new)
        while len(positions) > max_count:
            positions, stride = positions[::2], 2 * stride
        return self._replace(positions=positions, position_stride=stride)

    def _add_average(self, average: DrawAverage) -> Self:
        batches, size, block_count = self.batches, self.blocks_per_batch, self.block_count + 1
        partial_size = block_count - len(batches) * size
        if self.partial_batch is not None:
            average = _merge_averages(self.partial_batch, average, 1 / partial_size)
        if partial_size < size:
            return self._replace(partial_batch=average, block_count=block_count)
        batches += (average,)
        if len(batches) == _MAX_BATCH_COUNT:
            pairs = zip(batches[::2], batches[1::2], strict=True)
            batches, size = tuple(_merge_averages(a, b, 0.5) for a, b in pairs), 2 * size
        return self._replace(
            batches=batches, partial_batch=None, blocks_per_batch=size, block_count=block_count
        )

    def _add_traces(self, new: Traces) -> Self:
        draw_count, stride = self.draw_count + new["loss"].shape[1], self.trace_stride
        traces = {name: rows[:, -self.draw_count % stride :: stride] for name, rows in new.items()}
        if self.traces:
            traces = {k: np.concatenate([self.traces[k], v], axis=1) for k, v in traces.items()}
        while traces["loss"].shape[1] > _MAX_TRACE_LENGTH:
            traces, stride = {name: rows[:, ::2] for name, rows in traces.items()}, 2 * stride
        return self._replace(traces=traces, trace_stride=stride, draw_count=draw_count)


def _merge_averages(first: DrawAverage, second: DrawAverage, weight: float) -> DrawAverage:
    """Return the average over both sets of draws, of which `second` is the fraction `weight`."""
    merged = jax.tree.map(lambda a, b: a + weight * (b - a), first, second)
    _, variance = merge_moments(
        (first.mean, first.variance_of_means), (second.mean, second.variance_of_means), weight
    )
    return merged._replace(variance_of_means=variance)


def apply_control_variate(
    batches: DrawAverage,
) -> Float[np.ndarray, "chains batches n_test outputs"]:
    """Return the batch means plus the control variate, scaled to minimise their variance.

    All outputs share one coefficient, which keeps it from fitting their noise.
    """
    mean, control = (v - v.mean(axis=(0, 1)) for v in (batches.mean, batches.control_variate))
    coefficient = -np.sum(mean * control) / (np.sum(control**2) + 1e-300)
    coefficient = np.clip(coefficient, 0, _MAX_CONTROL_COEFFICIENT)
    return batches.mean + coefficient * batches.control_variate


def estimate_moments(batches: DrawAverage) -> Moments:
    """Return the posterior's moments, from batches stacked as (chains, batches, ...)."""
    means = apply_control_variate(batches)
    mean, mean_error = means.mean(axis=(0, 1)), np.asarray(estimate_standard_error(means))
    variances = (
        batches.conditional_variance + batches.variance_of_means + (batches.mean - mean) ** 2
    )
    # Deviations from the estimated mean omit that estimate's own variance.
    variance = variances.mean(axis=(0, 1)) + mean_error**2
    return Moments(mean, variance, mean_error, np.asarray(estimate_standard_error(variances)))


def estimate_step_bias(
    batches: DrawAverage, variance: Float[np.ndarray, "n_test outputs"]
) -> tuple[float, float]:
    """Return the root-mean-square bias of the means, and of the variances, relative to `variance`.

    Every other chain has a step size for which the chains' difference is about their mean's bias.
    The squared bias is the mean product of distinct pairs' differences, to which their sampling
    errors add nothing.
    """
    deviations = (batches.mean - batches.mean.mean(axis=(0, 1))) ** 2
    variances = batches.conditional_variance + batches.variance_of_means + deviations
    scale, biases = variance + 1e-300, []
    for values in (apply_control_variate(batches) / np.sqrt(scale), variances / scale):
        chains = values.mean(axis=1).reshape(len(values), -1)
        differences = chains[:-1:2] - chains[1::2]
        products = differences @ differences.T / variance.size
        biases.append(np.sqrt(max(products[np.triu_indices(len(products), 1)].mean(), 0)))
    return float(biases[0]), float(biases[1])
