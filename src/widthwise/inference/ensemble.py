"""An ensemble of finite networks from the posterior, and the statistics of its outputs.

Given its hidden weights, a network's readout has a Gaussian posterior. So the ensemble's output is
a mixture of Gaussians, with one component for each network.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int, PyTree, UInt32
from scipy.special import logsumexp

from widthwise.core import cost_model
from widthwise.core.compilation import task_jit
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import map_tasks, split_range
from widthwise.core.progress import track_progress
from widthwise.core.resources import limit_blas_threads, require_memory
from widthwise.core.results import Prediction
from widthwise.gp.noise import Noise, compute_row_scales
from widthwise.layers.batches import convert_batch
from widthwise.layers.inputs import Batch, concatenate_batches
from widthwise.layers.network import Sequential, compute_features, declare_parameters
from widthwise.layers.static_analysis import estimate_forward_flops, estimate_live_values

#: The `method` of an ensemble whose chains have not converged.
UNCONVERGED_METHOD = "ensemble of chains"
#: The number of batch means that standard errors are estimated from.
BATCH_COUNT = 16
# Up to this many features, a readout's covariance is stored exactly, and otherwise as random draws.
_MAX_EXACT_FEATURES, _DEVIATION_COUNT = 64, 16
_MAX_READOUT_BYTES = 2**28
# Products of narrow matrices take this multiple of the time that the cost model gives.
_NARROW_PRODUCT_FACTOR = 4
# The limits on one call of compiled code: its networks, its rows and their intermediate values.
_MAX_CHUNK_SIZE, _SMALL_ROW_COUNT, _LARGE_ROW_COUNT, _MAX_LIVE_VALUES = 16, 256, 2048, 2**23
# The averages over the networks take about as long as this many elementwise functions.
_AVERAGING_OPERATIONS = 4

type _Targets = Float[np.ndarray, " n *outputs"]
type _Indices = Int[np.ndarray, " _"]


class Members(NamedTuple):
    """The networks of an ensemble. Every leaf's first axis lists them, chain after chain."""

    #: The architecture, with an array for each hyperparameter.
    net: Sequential
    #: All parameters but the readout's.
    hidden: PyTree
    noise: Float[np.ndarray, " count"]
    #: The posterior mean of the readout's weights. None before `Ensemble.fit_readouts`.
    readout_mean: Float[np.ndarray, "count features outputs"] | None = None
    #: A matrix R, with R Rᵀ the posterior covariance of those weights or an unbiased estimate.
    readout_root: Float[np.ndarray, "count features rank"] | None = None


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Networks that Markov chains drew from the posterior. It computes in float64.

    Attributes:
        members: The networks. Each chain has equally many.
        widths: The width of each hidden layer.
        output_shape: The shape of one target.
        chain_count: The number of chains.
        problems: The reasons why the chains have not converged. Empty if they have.
        step_bias: The run's estimate of the bias from its step size, in posterior deviations.
    """

    members: Members
    widths: tuple[int, ...]
    output_shape: tuple[int, ...]
    chain_count: int
    problems: tuple[str, ...] = ()
    step_bias: float = 0.0

    def __len__(self) -> int:
        return len(self.members.noise)

    @property
    def method(self) -> str:
        """Either "sampler" or `UNCONVERGED_METHOD`."""
        return UNCONVERGED_METHOD if self.problems else "sampler"

    @cached_property
    def median_net(self) -> Sequential:
        """The network with each hyperparameter's posterior median."""
        return jax.tree.map(lambda values: float(np.median(values)), self.members.net)

    def list_batches(self) -> list[_Indices]:
        """Return groups of networks whose averages are nearly independent.

        Converged chains are split into consecutive parts. Otherwise each chain is one group, so
        that the standard errors reflect the differences between the chains.
        """
        chains = np.arange(len(self)).reshape(self.chain_count, -1)
        part_count = 1 if self.problems else math.ceil(BATCH_COUNT / self.chain_count)
        return [b for chain in chains for b in np.array_split(chain, min(part_count, len(chain)))]

    def select_evenly(self, count: int) -> Self:
        """Return at most `count` networks but one for each chain, evenly spaced in each chain."""
        chains = np.arange(len(self)).reshape(self.chain_count, -1)
        length, kept_length = chains.shape[1], max(count // self.chain_count, 1)
        if kept_length >= length:
            return self
        indices = chains[:, np.linspace(length - 1, 0, kept_length).astype(int)[::-1]].ravel()
        return replace(self, members=jax.tree.map(lambda leaf: leaf[indices], self.members))

    def scale_noise(self, factor: float) -> Self:
        """Return the fitted ensemble, for new observations with `factor` times its noise."""
        return replace(self, members=self.members._replace(noise=factor * self.members.noise))

    def map_chunks(
        self, function: Callable[[Members, _Indices], PyTree], x: Batch, indices: _Indices
    ) -> Iterator[PyTree]:
        """Yield `function(members, indices)` for consecutive chunks of `indices`, in parallel.

        Chunks are padded to one size, which depends on the inputs `x` that `function` evaluates.
        The leaves of its result must have the networks on their first axis.
        """
        size = self._choose_chunk_size(x)

        def evaluate_chunk(chunk: slice) -> PyTree:
            padded = np.resize(indices[chunk], size)
            members = jax.tree.map(lambda leaf: np.asarray(leaf[padded], float), self.members)
            count = chunk.stop - chunk.start
            return jax.tree.map(lambda leaf: np.asarray(leaf)[:count], function(members, padded))

        # The tasks occupy the cores, so LAPACK's own threads would only compete with them.
        with limit_blas_threads(1):
            yield from map_tasks(evaluate_chunk, split_range(len(indices), size))

    def fit_readouts(self, x: Batch, y: _Targets, seed: int, noise: Noise = 1.0) -> Self:
        """Return the ensemble with its readouts' posteriors, which replace the training data.

        Of `noise`, only the ratios between the points matter.
        """
        data, keys = _prepare_training_data(x, y, noise), self._create_keys(seed)
        mean, root = self._map_members(
            lambda members, indices: _fit_readouts(members, keys[indices], *data),
            x,
            "Fitting the readouts",
        )
        return replace(self, members=self.members._replace(readout_mean=mean, readout_root=root))

    def draw_functions(
        self, x: Batch, y: _Targets, x_test: Batch, count: int, seed: int, noise: Noise = 1.0
    ) -> Float[np.ndarray, "count n_test *outputs"]:
        """Return joint draws at `x_test` in random order, each with its own draw of the readout.

        The hidden weights repeat only if `count` exceeds the number of networks. `noise` is as in
        `fit_readouts`.
        """
        ensemble = self.select_evenly(count + self.chain_count - 1)
        repeat_count, keys = math.ceil(count / len(ensemble)), ensemble._create_keys(seed)
        data = *_prepare_training_data(x, y, noise), convert_batch(x_test, float)
        values = ensemble._map_members(
            lambda members, indices: _draw_outputs(members, keys[indices], *data, repeat_count),
            concatenate_batches([x, x_test]),
            "Drawing functions",
        )
        generator = np.random.default_rng(seed)
        values = values[generator.permutation(len(values))].swapaxes(0, 1)
        return values.reshape(-1, len(x_test), *self.output_shape)[:count]

    def predict(
        self, x: Batch, y: _Targets | None = None
    ) -> tuple[Prediction, Float[np.ndarray, " n *outputs"] | None]:
        """Return the moments at `x`, and the mixture's log density of each entry of `y`, if given.

        It needs `fit_readouts`. A row's result does not depend on the other rows.
        """
        batches, noise = self.list_batches(), self.members.noise[:, None, None]
        results = np.zeros((5, len(x), math.prod(self.output_shape)))
        for rows, means, variances in self._iterate_conditionals(x):
            mean = means.mean(axis=0)
            squares = variances + (means - mean) ** 2
            errors = (_estimate_batch_error(values, batches) for values in (means, squares))
            results[:4, rows] = mean, squares.mean(axis=0), *errors
            if y is not None:
                residuals = y[rows].reshape(mean.shape) - means
                log_densities = compute_gaussian_log_density(residuals, variances + noise)
                results[4, rows] = logsumexp(log_densities, axis=0) - math.log(len(self))
        mean, variance, mean_error, variance_error, log_density = (
            values.reshape(len(x), *self.output_shape) for values in results
        )
        # All networks share the bias, so their scatter does not show it.
        mean_error = np.hypot(mean_error, self.step_bias * np.sqrt(variance))
        variance_error = np.hypot(variance_error, 2 * self.step_bias * variance)
        moments = mean, variance, mean_error, variance_error
        prediction = Prediction(*moments, self.method, float(noise.mean()))
        return prediction, None if y is None else log_density

    def compute_covariance(self, x: Batch) -> Float[np.ndarray, "n n outputs"]:
        """Return each output's covariance between the rows of `x`. It needs `fit_readouts`.

        That is the mean conditional covariance plus the covariance of the conditional means.
        """
        x, means, conditional = convert_batch(x, float), [], np.zeros((len(x), len(x)))
        indices = np.arange(len(self))
        for mean, roots in self.map_chunks(lambda m, _: _project_readouts(m, x), x, indices):
            means.append(mean)
            conditional += np.tensordot(roots, roots, axes=((0, 2), (0, 2)))
        deviations = np.concatenate(means).T
        deviations = deviations - deviations.mean(axis=2, keepdims=True)
        return (conditional + deviations @ deviations.swapaxes(1, 2)).T / len(self)

    def pack(self, prefix: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the ensemble's JSON notes, and its arrays with names that start with `prefix`."""
        names = "widths", "chain_count", "problems", "step_bias"
        notes = {name: getattr(self, name) for name in names}
        leaves = jax.tree.leaves(self.members)
        return notes, {f"{prefix}{index}": leaf for index, leaf in enumerate(leaves)}

    @classmethod
    def unpack(
        cls,
        notes: Mapping[str, Any],
        arrays: Mapping[str, np.ndarray],
        prefix: str,
        problem: tuple[Sequential, Batch, np.ndarray],
    ) -> Self:
        """Return the ensemble that `pack` describes. `problem` is its network, `x` and `y`."""
        (net, x, y), widths = problem, tuple(notes["widths"])
        hidden, placeholder = declare_parameters(net, x.shape[1:], widths, 1)[:-1], np.zeros(())
        structure: Any = jax.tree.structure(Members(net, hidden, *[placeholder] * 3))
        members = structure.unflatten(arrays[f"{prefix}{i}"] for i in range(structure.num_leaves))
        diagnostics = tuple(notes["problems"]), notes["step_bias"]
        return cls(members, widths, y.shape[1:], notes["chain_count"], *diagnostics)

    def _create_keys(self, seed: int) -> UInt32[np.ndarray, "count 2"]:
        return np.random.default_rng([seed, 1]).integers(2**32, size=(len(self), 2), dtype="uint32")

    def _map_members(
        self, function: Callable[[Members, _Indices], PyTree], x: Batch, description: str
    ) -> PyTree:
        """Return the results of `map_chunks` for all networks, concatenated, and show progress."""
        chunks, finished_count = [], 0
        with track_progress(description) as report_progress:
            for chunk in self.map_chunks(function, x, np.arange(len(self))):
                chunks.append(chunk)
                finished_count += len(jax.tree.leaves(chunk)[0])
                report_progress(finished_count / len(self))
        return _concatenate_finite(chunks)

    def _choose_chunk_size(self, x: Batch) -> int:
        """Return the number of networks that one call of compiled code evaluates at `x`."""
        live_values = estimate_live_values(self.median_net, x, self.widths)
        return 2 ** int(math.log2(np.clip(_MAX_LIVE_VALUES / live_values, 1, _MAX_CHUNK_SIZE)))

    def _choose_row_count(self, x: Batch) -> int:
        """Return the size of a batch of the rows `x`: one of two, so that few shapes compile."""
        net, widths = self.median_net, self.widths
        row_values = estimate_live_values(net, x[:1], widths)
        row_values -= estimate_live_values(net, x[:0], widths)
        row_values = max(row_values, len(self) * math.prod(self.output_shape))
        limit = _LARGE_ROW_COUNT if len(x) >= 4 * _LARGE_ROW_COUNT else _SMALL_ROW_COUNT
        return 2 ** int(math.log2(np.clip(_MAX_LIVE_VALUES / 8 / row_values, 8, limit)))

    def _iterate_conditionals(self, x: Batch) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield batches of rows, with each network's conditional means and variances there."""
        row_count, indices = self._choose_row_count(x), np.arange(len(self))
        with track_progress("Predicting") as report_progress:
            for rows in split_range(len(x), row_count):
                batch = convert_batch(x[np.resize(np.r_[rows], row_count)], float)
                chunks = self.map_chunks(lambda m, _, b=batch: _predict(m, b), batch, indices)  # type: ignore[misc]
                means, variances = _concatenate_finite(list(chunks))
                size = rows.stop - rows.start
                yield rows, means[:, :size], variances[:, :size]
                report_progress(rows.stop / len(x))


def sample_ensemble(
    net: Sequential,
    x: Batch,
    y: _Targets,
    x_test: Batch,
    *,
    widths: tuple[int, ...],
    **options: Any,
) -> tuple[Any, Ensemble]:
    """Return the `Run` and the ensemble from `sample_networks`, which takes the `options`."""
    # The sampler's libraries are slow to import, and neither infinite width nor a saved ensemble
    # needs them.
    from widthwise.mcmc.api import sample_networks

    run, draws = sample_networks(net, x, y, x_test, width=widths, dtype=x.dtype, **options)
    chain_count, count = len(draws.noise), draws.noise.size
    members = Members(draws.net, draws.hidden, draws.noise)
    members = jax.tree.map(lambda leaf: np.reshape(leaf, (count, *leaf.shape[2:])), members)
    problems = () if run.converged else tuple(run.diagnostics.problems)
    step_bias = float(run.diagnostics.step_bias or 0)
    return run, Ensemble(members, widths, y.shape[1:], chain_count, problems, step_bias)


class MemberCost(NamedTuple):
    """The cost of one network of an ensemble with fitted readouts."""

    #: The operation count of `Ensemble.fit_readouts`.
    fit_flops: float
    #: The operation count of `Ensemble.predict`, for each row.
    row_flops: float
    readout_bytes: int

    @classmethod
    def estimate(cls, net: Sequential, x: Batch, y: _Targets, widths: tuple[int, ...]) -> Self:
        """Return the cost for the training data `x`, `y`."""
        feature_count = declare_parameters(net, x.shape[1:], widths, 1)[-1]["weight"].shape[0] + 1
        rank = feature_count if feature_count <= _MAX_EXACT_FEATURES else _DEVIATION_COUNT
        readout_size = feature_count * (rank + y[0].size)
        row_flops = estimate_forward_flops(net, x[:1], widths) + 2 * readout_size
        row_flops += _AVERAGING_OPERATIONS * cost_model.ELEMENTWISE_FLOPS * y[0].size
        gram_flops = 2 * feature_count * min(feature_count, len(x))
        return cls(len(x) * (row_flops + gram_flops), row_flops, 8 * readout_size)

    def estimate_seconds(self, row_count: int) -> float:
        """Return the time to fit one network's readout, and to predict at `row_count` rows."""
        flops = self.fit_flops + row_count * self.row_flops
        return cost_model.estimate_seconds(_NARROW_PRODUCT_FACTOR * flops)

    def limit_count(self, count: float) -> int:
        """Return the number of networks to keep: `count`, or fewer if memory limits it."""
        count = max(min(count, _MAX_READOUT_BYTES / self.readout_bytes), BATCH_COUNT)
        subject = f"Keeping the readouts of {count:,.0f} networks"
        require_memory(2 * count * self.readout_bytes, subject, "Use a smaller width.")
        return int(count)


def select_probe_rows(x: Batch, count: int, seed: int) -> Any:
    """Return up to `count` random rows, at which a run monitors its convergence."""
    return x[np.sort(np.random.default_rng(seed).permutation(len(x))[:count])]


def _estimate_batch_error(values: np.ndarray, batches: list[_Indices]) -> np.ndarray:
    """Return the standard error of the mean along the first axis, by the method of batch means."""
    means = np.array([values[batch].mean(axis=0) for batch in batches])
    return means.std(axis=0, ddof=1) / math.sqrt(len(batches))


def compute_gaussian_log_density(residuals: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return log N(`residuals`; 0, `variances`) for each entry."""
    return -(residuals**2 / variances + np.log(2 * np.pi * variances)) / 2


def _concatenate_finite(chunks: list[PyTree]) -> PyTree:
    result = jax.tree.map(lambda *leaves: np.concatenate(leaves), *chunks)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result)):
        raise WidthwiseError(
            "A sampled network's output is not finite. Scale the inputs down, or pass more noise."
        )
    return result


def _prepare_training_data(
    x: Batch, y: _Targets, noise: Noise
) -> tuple[Batch, np.ndarray, np.ndarray]:
    """Return `x` and `y` in float64 with the rows of `y` scaled, and the rows' scales."""
    scales = compute_row_scales(np.broadcast_to(np.ravel(noise), len(y)))[1]
    return convert_batch(x, float), scales * y.reshape(len(y), -1), scales


def _condition_readout(member: Members, psi: Array, y: Array) -> Any:
    from widthwise.mcmc.readout import ReadoutPosterior

    return ReadoutPosterior(psi, y, member.noise)


@task_jit()
def _fit_readouts(
    members: Members, keys: Array, x: Batch, y: Array, row_scales: Array
) -> tuple[Array, Array]:
    """Return `readout_mean` and `readout_root` of each network."""

    def fit_readout(member: Members, key: Array) -> tuple[Array, Array]:
        psi = row_scales * compute_features(member.net, member.hidden, x)
        if psi.shape[1] <= _MAX_EXACT_FEATURES:
            identity = jnp.eye(psi.shape[1])
            lower = jnp.linalg.cholesky(identity + psi.T @ psi / member.noise)
            root = solve_triangular(lower, identity, lower=True).T
            return root @ (root.T @ (psi.T @ y)) / member.noise, root
        # For targets of zero, a draw of the weights is a draw of their deviation from the mean.
        readout = _condition_readout(member, psi, jnp.pad(y, ((0, 0), (0, _DEVIATION_COUNT))))
        deviations = readout.draw_weights(key)[:, y.shape[1] :]
        return readout.mean[:, : y.shape[1]], deviations / math.sqrt(_DEVIATION_COUNT)

    return jax.lax.map(lambda pair: fit_readout(*pair), (members, keys))


@task_jit(6)
def _draw_outputs(
    members: Members,
    keys: Array,
    x: Batch,
    y: Array,
    row_scales: Array,
    x_test: Batch,
    repeat_count: int,
) -> Float[Array, "networks repeats n_test outputs"]:
    """Return each network's outputs for `repeat_count` independent draws of its readout."""

    def draw_output(member: Members, key: Array) -> Array:
        psi, psi_test = (compute_features(member.net, member.hidden, rows) for rows in (x, x_test))
        readout = _condition_readout(member, row_scales * psi, jnp.tile(y, repeat_count))
        weights = readout.draw_weights(key)
        return (psi_test @ weights).reshape(len(x_test), repeat_count, -1).swapaxes(0, 1)

    return jax.lax.map(lambda pair: draw_output(*pair), (members, keys))


def _project_readout(member: Members, x: Batch) -> tuple[Array, Array]:
    """Return one network's conditional mean at `x`, and a root of its conditional covariance."""
    assert member.readout_mean is not None and member.readout_root is not None
    psi = compute_features(member.net, member.hidden, x)
    return psi @ member.readout_mean, psi @ member.readout_root


@task_jit()
def _project_readouts(members: Members, x: Batch) -> tuple[Array, Array]:
    return jax.lax.map(lambda member: _project_readout(member, x), members)


@task_jit()
def _predict(members: Members, x: Batch) -> tuple[Array, Array]:
    """Return each network's conditional mean and variance at `x`."""

    def predict_member(member: Members) -> tuple[Array, Array]:
        mean, root = _project_readout(member, x)
        return mean, jnp.sum(root**2, axis=1, keepdims=True)

    return jax.lax.map(predict_member, members)
