"""The fourth cumulant of a finite network's prior, and the shift of its covariance.

Given the hidden weights, the output is Gaussian with a random kernel K̂. So the fourth cumulant is

    U(a, b, c, d) / N = Cov(K̂ab, K̂cd) + Cov(K̂ac, K̂bd) + Cov(K̂ad, K̂bc)

and the covariance is E K̂. For one hidden layer this is Eq. 9 of the finite-width paper. At greater
depth each hidden layer adds a term. Let Δ be the products φ(a)φ(b) of one of its channels minus
their means, and let primes be derivatives along Δ through all later layers. The layer adds
E[K′ab K′cd] to N Cov(K̂ab, K̂cd), and E[½K″] to N (E K̂ − K). Both depend only on the covariance of Δ,
which has a closed form for powers and threshold powers, and is sampled otherwise.

A dense layer's unit is a channel with one position. A *site* is one position of one input.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32
from numpy.typing import ArrayLike, DTypeLike
from scipy.linalg import lapack

from widthwise.core import validation
from widthwise.core.compilation import bounded_jit
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import StoppingCriterion
from widthwise.core.parallel import pad_to_shape, split_range
from widthwise.core.precision import use_precision
from widthwise.core.progress import track_progress
from widthwise.core.resources import require_memory
from widthwise.core.results import Moments, compute_rms, compute_weighted_sum
from widthwise.corrections import route
from widthwise.corrections.monte_carlo_route import (
    TermEstimator,
    choose_batch_size,
    refine_estimates,
)
from widthwise.corrections.route import Points, require_no_overflow
from widthwise.kernels.matrix import kernel
from widthwise.layers.base import Layer
from widthwise.layers.containers import Chain, list_leaves
from widthwise.layers.covariance import Covariance
from widthwise.layers.inputs import Inputs, Shape
from widthwise.layers.network import Sequential, validate_inputs, validate_network
from widthwise.layers.static_analysis import split_dense_stack
from widthwise.numerics.four_point import PowerActivation

# The kernel is singular if a point's conditional variance is below this fraction of its variance.
_MIN_CONDITIONAL_VARIANCE = 1e-10
# The Gaussian density underflows to 0 long before this many standard deviations.
_MAX_WHITENED_OUTPUT = 1e3
_ENTRIES_PER_CHUNK, _MAX_ROWS_PER_CHUNK = 2**18, 64

#: One layer's part of U, and of the kernel's shift.
type _Term = tuple[Float[np.ndarray, "n n n n"], Float[np.ndarray, "n n"]]


@dataclass(frozen=True, repr=False, eq=False)
class Cumulant:
    """One output's prior to first order in 1/N, when every hidden layer has width N.

    `ww.cumulant` returns it. The fourth cumulant is `tensor` / N, and the covariance is
    `kernel` + `kernel_shift` / N. Indexing and `np.asarray` act on `tensor`.

    Attributes:
        tensor: N times the fourth cumulant, of shape (n, n, n, n).
        error: The standard errors of `tensor`, which are 0 where it is exact.
        kernel: The infinite-width kernel, of shape (n, n).
        kernel_shift: The coefficient of 1/N in the covariance, of shape (n, n).
        kernel_shift_error: The standard errors of `kernel_shift`.
        method: "exact", or "monte-carlo" if any layer was sampled.

    Examples:
        >>> result = ww.cumulant(ww.mlp(), np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]))
        >>> result.shape, result.method
        ((3, 3, 3, 3), 'exact')
    """

    tensor: Float[np.ndarray, "n n n n"]
    error: Float[np.ndarray, "n n n n"]
    kernel: Float[np.ndarray, "n n"]
    kernel_shift: Float[np.ndarray, "n n"]
    kernel_shift_error: Float[np.ndarray, "n n"]
    method: str

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `tensor`."""
        return self.tensor.shape

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.tensor, dtype, copy=copy)

    def __getitem__(self, index: Any) -> Any:
        return self.tensor[index]

    def __repr__(self) -> str:
        error = compute_rms(self.error)
        accuracy = f"typical standard error {error:.2g}" if error else "no sampling error"
        return (
            f"Fourth cumulant of {len(self.kernel):,} points, times the width: "
            f"{self.tensor.min():.4g} to {self.tensor.max():.4g}, {accuracy}"
        )

    def density(self, outputs: ArrayLike, *, width: int) -> Float[np.ndarray, "..."]:
        """Return the prior's probability density, by the first-order Edgeworth expansion.

        This is Eq. 7 of the finite-width paper, with the kernel's shift added. It can be negative
        far in the tails.

        Args:
            outputs: The network's outputs at the n points, of shape (..., n). If n is 1, the last
                axis may be omitted.
            width: The width N of every hidden layer.

        Returns:
            The densities, in the shape of `outputs` without the axis of the points.

        Raises:
            WidthwiseError: An argument is invalid, or `kernel` is singular.

        Examples:
            >>> result = ww.cumulant(ww.mlp(), np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]))
            >>> result.density([[0.0, 0.0, 0.0], [1.0, 0.0, -1.0]], width=8).round(3)
            array([0.332, 0.011])
        """
        width, n = validation.validate_integer("width", width), len(self.kernel)
        values = validation.validate_array("outputs", cast(ArrayLike, [outputs]))[0]
        if n == 1 and (values.ndim < 2 or values.shape[-1] != 1):
            values = values[..., None]
        if values.shape[-1:] != (n,):
            raise WidthwiseError(
                f"outputs needs a value for each of the {n} points on its last axis; got shape "
                f"{values.shape}."
            )
        whitener, bound = self._compute_whitener(), _MAX_WHITENED_OUTPUT
        with np.errstate(over="ignore", invalid="ignore"):
            z = np.nan_to_num(values.reshape(-1, n) @ whitener.T, nan=bound).clip(-bound, bound)
        u, shift = self.tensor, whitener @ self.kernel_shift @ whitener.T
        for _ in range(4):
            u = np.tensordot(u, whitener, (0, 1))
        # In whitened coordinates, contract U and the shift with the Hermite tensors of z.
        squares, traced = (z[:, :, None] * z[:, None]).reshape(len(z), -1), np.trace(u)
        quartic = np.sum((squares @ u.reshape(n * n, -1)) * squares, axis=1)
        hermite = (quartic - 6 * squares @ traced.ravel() + 3 * np.trace(traced)) / 24
        hermite += (squares @ shift.ravel() - np.trace(shift)) / 2
        log_gaussian = np.linalg.slogdet(whitener)[1] - (z**2 + np.log(2 * np.pi)).sum(axis=1) / 2
        return (np.exp(log_gaussian) * (1 + hermite / width)).reshape(values.shape[:-1])

    def _compute_whitener(self) -> Float[np.ndarray, "n n"]:
        """Return the inverse of the kernel's Cholesky factor."""
        lower, info = lapack.dpotrf(self.kernel, lower=1)
        min_variances = _MIN_CONDITIONAL_VARIANCE * self.kernel.diagonal()
        if info or np.any(lower.diagonal() ** 2 <= min_variances):
            raise WidthwiseError(
                "The outputs at these points have no joint density, because their kernel is "
                "singular. Remove inputs that are repeated, parallel or zero."
            )
        return np.linalg.inv(lower)


def cumulant(
    net: Sequential,
    x: ArrayLike,
    *,
    rtol: float = 0.01,
    seed: int = 0,
    max_seconds: float | None = None,
    method: str = "auto",
) -> Cumulant:
    """Return N times the fourth cumulant of one output of a random network of width N.

    Args:
        net: A network whose channels are independent: it has no branches, shared weights,
            attention, embedding, dropout or `LayerNorm`.
        x: The n inputs, of shape (n, d) or (n, *positions, channels). The result has n⁴ entries.
        rtol: The standard error that sampled layers must reach, as a fraction of the cumulant's
            root mean square. Default: 0.01.
        seed: The seed for sampled layers. Default: 0.
        max_seconds: The time limit in seconds. Default: None, which limits the work to a fixed
            number of operations, about 30 seconds on two cores.
        method: "exact", "monte-carlo" or "auto". With "auto", layers of `Square`, `ReLU` or
            `ThresholdPower` are exact if that is within the limit, and others are sampled.
            Default: "auto".

    Returns:
        The cumulant of shape (n, n, n, n), with the kernel and its shift at order 1/N.

    Raises:
        WidthwiseError: An argument is invalid, a layer couples the channels, the result does not
            fit in memory, or `method` is "exact" and a layer would have to be sampled.

    Examples:
        >>> x = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])
        >>> ww.cumulant(ww.mlp(), x)[0, 0, 0].round(2)
        array([18.15, 11.71,  4.34])
    """
    net, rtol = validate_network(net), validation.validate_positive("rtol", rtol)
    max_cost = route.DEFAULT_MAX_MULTIPLICATIONS
    criterion = StoppingCriterion.from_arguments(rtol, max_seconds, default_max_cost=max_cost)
    inputs, seed = validate_inputs(net, x), validation.validate_integer("seed", seed, 0)
    validation.validate_choice("method", method, route.METHODS)
    if isinstance(inputs, Inputs) or net.traits.reads_tokens or net.traits.reads_same_example:
        raise WidthwiseError(
            "The cumulant's sum over layers takes real inputs without a mask or an adjacency, and "
            "a network without dropout. For tokens, masks and graphs, use "
            "ww.posterior(...).correction, which samples whole networks."
        )
    n = len(inputs)
    require_memory(
        64 * n**4,
        f"The fourth cumulant of {n:,} points has {n**4:.2g} entries ({8 * n**4 / 1e9:,.1f} GB), "
        "and building it",
        "Use fewer points, or ww.posterior(...).correction(x_test), which never stores it.",
    )
    limit = kernel(net, inputs)
    with use_precision(), track_progress("Cumulant") as report, np.errstate(all="ignore"):
        channels = _list_channels(net, inputs)
        # The layers share the limit on the cost equally.
        timed_cost = route.MULTIPLICATIONS_PER_ALLOWED_SECOND * criterion.deadline.max_seconds
        max_cost = 0 if method == "monte-carlo" else min(criterion.max_cost, timed_cost)
        exact = [channel for channel in channels if channel.exact_cost * len(channels) < max_cost]
        sampled = [channel for channel in channels if channel not in exact]
        if sampled and method == "exact":
            raise WidthwiseError(
                'method="exact" needs Square, ReLU or ThresholdPower in every layer, and at most '
                f'{max_cost:.2g} multiplications, a limit that max_seconds sets. Use method="auto".'
            )
        u, shift = np.zeros(2 * limit.shape), np.zeros_like(limit)
        for done_count, channel in enumerate(exact, 1):
            u, shift = map(np.add, (u, shift), channel.compute_exact_term())
            report(done_count / len(channels))
        if not sampled:
            return Cumulant(u, np.zeros_like(u), limit, shift, np.zeros_like(shift), "exact")
        description = f"Sampling the cumulant of {n:,} points in {len(sampled)} layers"
        require_memory(32 * len(sampled) * n**4, description, "Use fewer points.")
        terms = [channel.create_estimator([seed, index]) for index, channel in enumerate(sampled)]
        # In these `Moments`, U takes the role of the mean and the shift that of the variance.
        target = route.ErrorTarget([1.0], partial(_compute_tolerances, rtol, compute_rms(limit)))
        refine_estimates(terms, criterion, target, report)
        total = compute_weighted_sum([term.moments[0] for term in terms], [1] * len(terms))
    u, shift = u + total.mean, shift + total.variance
    return Cumulant(u, total.mean_error, limit, shift, total.variance_error, "monte-carlo")


def _compute_tolerances(rtol: float, kernel_scale: float, total: Moments) -> tuple[float, float]:
    """Return the standard errors allowed in U and in the shift."""
    # The shift may be 0, so its scale is at least U / K, which changes the density as much.
    u_scale, shift_scale = compute_rms(total.mean), compute_rms(total.variance)
    return rtol * u_scale, rtol * max(shift_scale, u_scale / max(kernel_scale, 1e-300))


class _Channel:
    """One channel of a hidden layer: Gaussian after `before`, and then passed to `activation`.

    The layers `after` read the products φ(a)φ(b) for the pairs of sites in `_a` and `_b`.
    """

    def __init__(self, before: Chain, activation: Chain, after: Chain, x: Points) -> None:
        self._activation, self._after, self._n = activation, after, len(x)
        self._width_factor = [each for each in before.layers if each.traits.widths][
            -1
        ].traits.width_factor
        power = PowerActivation.from_exact_form(activation.traits.exact_form)
        self._power = power if activation.layers else PowerActivation(1, is_thresholded=False)
        positions = before.parameters(x.shape[1:], [1] * before.traits.widths)[1][:-1]
        paired = bool(positions) or before.traits.mixes_positions
        size = 80 * len(x) ** 2 * math.prod(x.shape[1:-1]) ** (1 + paired)
        description = f"The covariance of a channel over {len(x):,} images"
        require_memory(size, description, "Use fewer or smaller images.")
        inputs, outputs = _propagate_inputs(before, activation, x, paired)
        self._covariance = _convert_to_matrix(inputs)
        site_count = len(self._covariance)
        rows, columns = np.ogrid[:site_count, :site_count]
        pair_ids = np.maximum(rows, columns) * site_count + np.minimum(rows, columns)
        layout = _convert_to_layout(pair_ids, len(x), positions, after.traits.mixes_positions)
        used_ids = np.unique(layout.cross)
        self._a, self._b = np.divmod(used_ids, site_count)
        # For each entry of the covariance that `after` receives, the index of its pair.
        self._pair_indices = layout.map(lambda ids: jax.device_put(np.searchsorted(used_ids, ids)))
        self._means = _convert_to_matrix(outputs)[self._a, self._b]

    @property
    def exact_cost(self) -> float:
        """The multiplications for the exact term, or infinity if there is no closed form."""
        count, power = len(self._a), self._power
        return math.inf if power is None else count**2 * (power.cost / 2 + count)

    def compute_exact_term(self) -> _Term:
        """Return this layer's term, from the closed form of the covariance of Δ."""
        assert self._power is not None
        covariance = self._power.compute_pair_moments(self._covariance, self._a, self._b)
        covariance -= np.outer(self._means, self._means)
        return self._compute_term(_compute_root(covariance))

    def create_estimator(self, seed: list[int]) -> TermEstimator:
        """Return the Monte Carlo estimator of this layer's term."""
        root, pair_count = _compute_root(self._covariance), len(self._a)
        cost = root.size + pair_count * min(pair_count + 50, 2000) + 2000
        batch_size = choose_batch_size(cost, minimum=1)
        return TermEstimator(partial(self._sample_batch, root, batch_size), seed, batch_size, cost)

    def _sample_batch(self, root: np.ndarray, batch_size: int, key: np.ndarray) -> list[np.ndarray]:
        return [part[None] for part in self._sample_term(root, batch_size, key)]

    def _sample_term(self, root: np.ndarray, count: int, key: UInt32[np.ndarray, "2"]) -> _Term:
        """Return the term from `count` channels, whose pre-activations are g × `root`."""
        z = np.random.default_rng(key).standard_normal((count, len(root))) @ root
        phi = np.asarray(_apply_activation(self._activation, z))
        with np.errstate(over="ignore", invalid="ignore"):
            changes = (phi[:, self._a] * phi[:, self._b] - self._means) / np.sqrt(count)
            if count > len(self._a):
                # Only their covariance matters, so one row for each pair is enough.
                changes = _compute_root(changes.T @ changes)
            return self._compute_term(changes)

    def _compute_term(self, changes: Float[np.ndarray, "rows pairs"]) -> _Term:
        """Return this layer's term, if the covariance of Δ is `changes`ᵀ `changes`."""
        n, indices = self._n, self._pair_indices
        chunk_size = int(np.clip(_ENTRIES_PER_CHUNK // indices.cross.size, 1, _MAX_ROWS_PER_CHUNK))
        lower = np.tril_indices(n)
        slopes, shift = np.empty((len(changes), len(lower[0]))), np.zeros((n, n))
        for rows in split_range(len(changes), chunk_size):
            chunk = pad_to_shape(changes[rows], chunk_size)
            first, second = _differentiate_kernel(self._after, indices, self._means, chunk)
            slopes[rows] = np.asarray(first)[: len(slopes[rows]), *lower]
            shift += np.asarray(second) / 2
        # For each (a, b), the index of that entry or its transpose in the lower triangle.
        entry = np.empty((n, n), np.intp)
        entry[lower] = entry.T[lower] = np.arange(len(lower[0]))
        covariance = (slopes.T @ slopes)[entry][..., entry]
        u = covariance + covariance.transpose(0, 2, 1, 3)
        u += covariance.transpose(0, 3, 2, 1)
        u, shift = u / self._width_factor, (shift + shift.T) / 2 / self._width_factor
        return require_no_overflow(u), require_no_overflow(shift)


def _compute_root(covariance: Float[np.ndarray, "m m"]) -> Float[np.ndarray, "rank m"]:
    """Return R with RᵀR = `covariance` and the fewest rows, by a pivoted Cholesky factorisation.

    It factorises the correlations, so that entries of small variance keep their accuracy.
    """
    scale = np.sqrt(np.maximum(require_no_overflow(covariance).diagonal(), 0))
    divisor = np.where(scale > 0, scale, np.inf)
    upper, pivots, rank, _ = lapack.dpstrf(covariance / divisor / divisor[:, None], overwrite_a=1)
    return np.triu(upper[:rank])[:, np.argsort(pivots)] * scale


@bounded_jit()
def _apply_activation(activation: Layer, z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return activation.forward(activation.parameters((1,), ())[0], z)


@bounded_jit(3)
def _propagate_inputs(before: Chain, activation: Chain, x: Array, paired: bool) -> tuple:
    """Return the second moments of a channel's pre-activations and of its activations."""
    inputs = before.propagate(before.compute_input_covariance(Inputs(x), Inputs(x), paired=paired))
    return inputs, activation.propagate(inputs)


@bounded_jit()
def _differentiate_kernel(after: Chain, indices: Covariance, means: Array, changes: Array) -> tuple:
    """Return K′ along each row of `changes` in the products, and the sum of K″ over the rows."""

    def compute_kernel(products: Array) -> Array:
        return after.propagate(indices.map(lambda index: products[index])).cross

    def differentiate_twice(change: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda at: jax.jvp(compute_kernel, (at,), (change,))[1], (means,), (change,))

    first, second = jax.vmap(differentiate_twice)(changes)
    return first, second.sum(axis=0)


def _order_site_axes(rank: int) -> list[int]:
    """Return a paired covariance's axes: one side's input and positions, and then the other's."""
    return [2 * rank, *range(0, 2 * rank, 2), 2 * rank + 1, *range(1, 2 * rank, 2)]


def _convert_to_matrix(covariance: Covariance) -> Float[np.ndarray, "sites sites"]:
    cross = np.asarray(covariance.cross).transpose(_order_site_axes(covariance.rank))
    return cross.reshape(math.isqrt(cross.size), -1)


def _convert_to_layout(matrix: np.ndarray, n: int, positions: Shape, paired: bool) -> Covariance:
    """Return `matrix` in a covariance's layout. Unless `paired`, only equal positions remain."""
    rank = len(positions)
    cross: Any = matrix.reshape(2 * (n, *positions)).transpose(*np.argsort(_order_site_axes(rank)))
    own: Any = np.diagonal(cross, axis1=-2, axis2=-1)
    full = Covariance(cross, own[..., None], own[..., None, :], rank=rank, paired=rank > 0)
    return full if paired else full.map(full.same_position, paired=False)


def _list_channels(net: Sequential, x: Points) -> list[_Channel]:
    """Return one channel for each hidden layer, by splitting `net` around its activation."""
    if split_dense_stack(net) is None:
        _require_independent_channels(net, x.shape[1:])
    layers, channels = net.layers, []
    weighted_indices = [index for index, layer in enumerate(layers) if layer.traits.widths]
    for first, following in pairwise(weighted_indices):
        pointwise = [index for index in range(first, following) if layers[index].traits.pointwise]
        start, stop = (pointwise[0], pointwise[-1] + 1) if pointwise else (first + 1, first + 1)
        before, after = Chain(*layers[:start]), Chain(*layers[stop:])
        channels.append(_Channel(before, Chain(*layers[start:stop]), after, x))
    return channels


def _require_independent_channels(net: Sequential, shape: Shape) -> None:
    for index, layer in enumerate(net.layers, 1):
        if not _has_independent_channels(layer, shape):
            raise WidthwiseError(
                f"Layer {index} couples the units, as branches, recurrence and LayerNorm do. The "
                "cumulant's sum over layers needs them independent. For this network's finite "
                "width, use ww.posterior(...).correction or ww.sample."
            )
        shape = layer.parameters(shape, [shape[-1]] * layer.traits.widths)[1]


def _has_independent_channels(layer: Layer, shape: Shape) -> bool:
    """Return whether `layer` keeps channels independent, by a trial on inputs of `shape`.

    A layer with weights must give 0 when they are 0, so that no path bypasses them. A layer
    without weights must satisfy its kernel rule exactly at a finite width.
    """
    traits = layer.traits
    if traits.pointwise or traits.fully_connected:
        return True
    couples_units = traits.recurrent or (traits.mixes_positions and not traits.linear)
    has_branches = list_leaves(layer)[0] is not layer
    if traits.widths > 1 or traits.solves or (traits.widths and (couples_units or has_branches)):
        return False
    x = np.random.default_rng(0).standard_normal((2, *shape[:-1], 3))
    return bool(_run_independence_trial(layer, x))


@bounded_jit()
def _run_independence_trial(layer: Layer, x: Float[Array, " n *features"]) -> Array:
    traits = layer.traits
    prior = layer.parameters(x.shape[1:], [x.shape[-1]] * traits.widths)[0]
    output = layer.forward(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), prior), x)
    if traits.widths:
        return ~output.any()
    inputs = Covariance.from_inputs(x, x, traits.mixes_positions)
    expected = Covariance.from_inputs(output, output, traits.mixes_positions).cross
    return jnp.allclose(layer.propagate(replace(inputs, gaussian=True)).cross, expected)
