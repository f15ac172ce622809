"""The interfaces that the run loop uses, and the compiled loop that applies a transition kernel.

A *step* is one transition of one chain. A *draw* is a measurement of the state, after `thinning`
steps. A *block* is the draws of one call to compiled code.
"""

import abc
import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree, Scalar

from widthwise.core import devices
from widthwise.core.cluster import get_active_cluster
from widthwise.core.compilation import task_jit
from widthwise.core.distributed import DistributedMap
from widthwise.core.monte_carlo import StoppingCriterion
from widthwise.core.parallel import map_tasks
from widthwise.core.precision import use_precision
from widthwise.mcmc.problem import FiniteProblem
from widthwise.numerics.random import PRNGKey, fold_in

_MAX_BLOCK_DRAWS, _MAX_RECORDED_VALUES = 512, 2**21
# On the CPU, chains are divided among this many tasks, unless one chain's data exceed the cache.
_TASK_COUNT, _MAX_BATCHED_VALUES = 4, 2**14
_MAX_TRACED_OUTPUTS = 32
_TRACED_WEIGHTS_PER_LAYER = 8

#: The series that `Run.traces` lists, by name.
Traces = dict[str, Float[np.ndarray, "..."]]


class Measurement(NamedTuple):
    """What one draw records of a chain's state."""

    #: The test outputs' moments given the state. Where the state includes the readout, these are
    #: the outputs themselves and 0.
    mean: Float[Array, "n_test outputs"]
    variance: Float[Array, "n_test _"]
    #: A term with expectation 0 that is anticorrelated with `mean`.
    control_variate: Float[Array, "n_test outputs"]
    #: The test outputs of the network with `params`.
    outputs: Float[Array, "n_test outputs"]
    params: PyTree
    loss: Scalar
    #: The negative log-likelihood of the chain's target distribution.
    energy: Scalar
    #: The sampler's `Position`, with the resolved hidden parameters.
    position: PyTree = None


class DrawAverage(NamedTuple):
    """Averages over consecutive draws. A checkpoint stores the fields in this order."""

    mean: Any
    #: The variance of the draws' means about `mean`.
    variance_of_means: Any
    conditional_variance: Any
    control_variate: Any
    observed: PyTree


class Block(NamedTuple):
    """What the draws of one block leave behind. Its arrays have chains on their first axis."""

    average: DrawAverage
    traces: PyTree
    #: Each draw's position in float32, if the problem records positions.
    positions: PyTree


class TransitionKernel[ChainState](eqx.Module):
    """A Markov transition, as pure functions of an explicit state."""

    problem: FiniteProblem

    def init(self, state: ChainState) -> ChainState:
        """Return the state in the form that the other methods take. By default it is unchanged."""
        return state

    def get_chain_state(self, state: ChainState) -> ChainState:
        """Return the state in the form that persists between blocks and in checkpoints."""
        return state

    @abc.abstractmethod
    def step(self, key: PRNGKey, state: ChainState) -> ChainState:
        """Return the state after one transition."""

    @abc.abstractmethod
    def measure(self, key: PRNGKey, state: ChainState) -> Measurement:
        """Return the values at `state`."""

    def draw(self, key: PRNGKey, state: ChainState) -> tuple[ChainState, Measurement]:
        """Return the state after a draw, and its values. By default a draw only measures."""
        return state, self.measure(key, state)


class StepCost(NamedTuple):
    """Floating-point operations for one chain, with fixed overheads converted to that unit.

    Block sizes, thinning and budgets follow these counts and not measured times, so that a seed
    gives the same result on every machine.
    """

    step_flops: float
    measure_flops: float
    #: The number of steps between draws that loses little information.
    min_thinning: int = 1
    #: The number above which further steps add little to a draw.
    max_thinning: float = math.inf
    #: The number of draws that amortises a block's copies of the state.
    min_block_draws: int = 1

    def count_draw_flops(self, thinning: int) -> float:
        """Return the cost of `thinning` steps and one measurement."""
        return thinning * self.step_flops + self.measure_flops


class ChainSummary(NamedTuple):
    """The fields of `Run` that depend on the algorithm."""

    step_size: float
    params: list[PyTree]
    acceptance: float | None = None
    #: Reasons against convergence that the traces cannot show.
    problems: tuple[str, ...] = ()


class ChainAlgorithm[Settings, ChainState](abc.ABC):
    """The host side of a way to run chains: their warm-up, and the kernel that it selects.

    `Settings` is a named tuple of JSON values and arrays, from which the kernel is built.
    """

    #: The value of `Run.method`.
    name: ClassVar[str]
    settings_type: ClassVar[type]

    def __init__(self, problem: FiniteProblem) -> None:
        self.problem = problem

    @property
    def default_max_flops(self) -> float:
        """The limit on the cost of all chains, where neither `steps` nor `max_seconds` is given."""
        return 1.6e13

    @abc.abstractmethod
    def create_state(self, params: PyTree) -> ChainState:
        """Return the state of a chain that starts at `params`."""

    @abc.abstractmethod
    def warm_up(
        self, states: list[ChainState], seed: int, criterion: StoppingCriterion
    ) -> tuple[Settings, list[ChainState]]:
        """Return the adapted settings, and the chains' states after the adaptation."""

    @abc.abstractmethod
    def build_kernel(self, settings: Settings) -> TransitionKernel:
        """Return the transition kernel with these settings."""

    @abc.abstractmethod
    def estimate_cost(self, settings: Settings) -> StepCost:
        """Return the operation counts of the kernel with these settings."""

    @abc.abstractmethod
    def summarize(self, settings: Settings, states: list[ChainState]) -> ChainSummary:
        """Return what a finished run reports of its settings and final states."""

    @abc.abstractmethod
    def reduce_step_size(self, settings: Settings, states: list[ChainState]) -> Settings:
        """Return the settings to restart with, after a chain diverged from `states`.

        Raises:
            WidthwiseError: A restart would diverge too.
        """

    def is_stable(self, settings: Settings, states: list[ChainState]) -> bool:
        """Return whether the step size is below the limit of stability at `states`."""
        return True

    def has_step_bias(self, settings: Settings) -> bool:
        """Return whether every other chain has a smaller step size, to measure the steps' bias."""
        return False

    def enable_annealing(
        self, settings: Settings, states: list[ChainState], seed: int, criterion: StoppingCriterion
    ) -> tuple[Settings, list[ChainState]] | None:
        """Return a result like `warm_up`'s that lets chains in separate modes mix, or None."""
        return None

    def refine_settings(
        self, settings: Settings, states: list[ChainState], seed: int, criterion: StoppingCriterion
    ) -> Settings | None:
        """Return new settings if a checkpoint's `settings` are too coarse for this run, else None.

        The other arguments are those of `warm_up`.
        """
        return None


def select_traced_outputs(size: int) -> Int[np.ndarray, " traced"]:
    """Return the indices of the flattened test outputs that have a trace."""
    return np.sort(np.random.default_rng(0).permutation(size)[:_MAX_TRACED_OUTPUTS])


def get_max_block_draws(problem: FiniteProblem) -> int:
    """Return the length of a block's buffers, which bounds its number of draws."""
    recorded_size = problem.records_positions * problem.position_size
    return int(np.clip(_MAX_RECORDED_VALUES / (recorded_size + 1), 1, _MAX_BLOCK_DRAWS))


def map_chains(function: Callable[[int], PyTree], chain_count: int, dtype: np.dtype) -> list[Any]:
    """Return `function` of each chain's index, computed on all cores, as NumPy arrays."""
    return list(map_tasks(lambda chain: jax.device_get(function(chain)), range(chain_count), dtype))


def run_blocks[ChainState](
    kernel: TransitionKernel,
    states: list[ChainState],
    seeds: Sequence[list[int]],
    draw_count: int,
    thinning: int,
) -> tuple[list[ChainState], list[Block]]:
    """Advance every chain by one block for each seed, on all devices or on the active cluster.

    Args:
        kernel: The transition to apply.
        states: One for each chain.
        seeds: For each block, the entropy to which the chain's index is appended.
        draw_count: The draws in a block, which `get_max_block_draws` limits.
        thinning: The steps before each draw.

    Returns:
        The new states, whose arrays stay on any accelerators, and the blocks.
    """
    problem, chain_count = kernel.problem, len(states)
    draw_count = min(draw_count, get_max_block_draws(problem))
    # The batches do not depend on the number of cores, so neither does the rounding.
    is_small = math.prod(problem.x.shape) + problem.position_size <= _MAX_BATCHED_VALUES
    batch_size = devices.select_size(
        math.ceil(chain_count / _TASK_COUNT) if is_small else 1,
        chain_count + -chain_count % devices.count_shards(),
    )
    is_resident = bool(devices.get_accelerators()) and get_active_cluster() is None
    stack: Any = jnp.stack if is_resident else np.stack
    # A short last batch is filled with copies of the last chain, to share the compiled code.
    indices = np.arange(chain_count + -chain_count % batch_size).clip(max=chain_count - 1)
    with use_precision(problem.x.dtype):
        tasks = [
            (
                jax.tree.map(lambda *values: stack(values), *(states[chain] for chain in chains)),
                [
                    [np.random.SeedSequence([*seed, c]).generate_state(2) for c in chains]
                    for seed in seeds
                ],
                draw_count,
                thinning,
                is_resident,
            )
            for chains in indices.reshape(-1, batch_size).tolist()
        ]
        results = DistributedMap(_run_batch, kernel, dtype=problem.x.dtype).map_in_order(tasks)
        batches, blocks = zip(*results, strict=True)
        states = [
            jax.tree.map(itemgetter(chain % batch_size), batches[chain // batch_size])
            for chain in range(chain_count)
        ]
    return states, jax.tree.map(lambda *values: np.concatenate(values)[:chain_count], *blocks)


def _run_batch(
    kernel: TransitionKernel, task: tuple[PyTree, list[list[np.ndarray]], int, int, bool]
) -> tuple[PyTree, list[Block]]:
    """Return the states of a batch of chains after their blocks, and those blocks.

    The last entry of `task` says whether the states stay on the accelerators, except for scalars.
    """
    (states, keys_by_block, draw_count, thinning, is_resident), blocks = task, []
    for keys in map(np.stack, keys_by_block):
        batch = devices.shard_rows((keys, states))
        states, block = _run_block(kernel, *batch, np.int32(draw_count), np.int32(thinning))
        average, traces = jax.tree.map(lambda v: np.asarray(v, np.float64), block[:2])
        rows = jax.tree.map(lambda v: np.asarray(v)[:, :draw_count], (traces, block.positions))
        blocks.append(Block(average, *rows))
    return jax.tree.map(
        lambda v: v if is_resident and v.ndim > 1 else np.asarray(v), states
    ), blocks


@task_jit()
def _run_block(
    kernel: TransitionKernel, keys: Array, states: PyTree, draw_count: Scalar, thinning: Scalar
) -> tuple[PyTree, Block]:
    """Run one block. The counts are traced, so that warm-up and the run share one executable."""
    problem, observe = kernel.problem, kernel.problem.observe or (lambda params: ())

    # The inner jit lets `eval_shape` and the loop share one trace.
    @jax.jit
    def draw(key: PRNGKey, state: PyTree) -> tuple[PyTree, Block]:
        state, values = kernel.draw(key, state)
        mean = values.mean
        observed = jax.tree.map(lambda v: jnp.asarray(v, mean.dtype), observe(values.params))
        average = DrawAverage(mean, 0 * mean, values.variance, values.control_variate, observed)
        position = values.position if problem.records_positions else None
        position = jax.tree.map(lambda v: v.astype(jnp.float32), position)
        return state, Block(average, _extract_trace_row(values), position)

    def run_chain(key: PRNGKey, state: PyTree) -> tuple[PyTree, Block]:
        def add_draw(index: Scalar, carry: tuple[PyTree, Block]) -> tuple[PyTree, Block]:
            (state, block), draw_key = carry, fold_in(key, index)
            state = jax.lax.fori_loop(
                0, thinning, lambda step, s: kernel.step(fold_in(draw_key, step + 1), s), state
            )
            state, (new, *row) = draw(fold_in(draw_key, 0), state)
            # Welford's update.
            weight, old = 1 / (index + 1).astype(new.mean.dtype), block.average
            new = new._replace(variance_of_means=(1 - weight) * (new.mean - old.mean) ** 2)
            average = jax.tree.map(lambda a, b: a + weight * (b - a), old, new)
            rows = jax.tree.map(lambda a, b: a.at[index].set(b), list(block[1:]), row)
            return state, Block(average, *rows)

        state, length = kernel.init(state), get_max_block_draws(problem)
        average, *row = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw, key, state)[1])
        rows = jax.tree.map(lambda v: jnp.zeros((length, *v.shape), v.dtype), row)
        state, block = jax.lax.fori_loop(0, draw_count, add_draw, (state, Block(average, *rows)))
        return kernel.get_chain_state(state), block

    if len(keys) > 1:
        return jax.vmap(run_chain)(keys, states)
    # XLA's CPU code for a batch of one is slower than for none.
    return jax.tree.map(lambda v: v[None], run_chain(*jax.tree.map(itemgetter(0), (keys, states))))


def _extract_trace_row(draw: Measurement) -> dict[str, Array]:
    """Return a draw's entry in each trace. A layer's largest array counts as its weights."""
    layers = [jax.tree.leaves(layer) for layer in draw.params]
    weights = [max(leaves, key=jnp.size).ravel() for leaves in layers if leaves]
    traced = [w[np.linspace(0, len(w) - 1, _TRACED_WEIGHTS_PER_LAYER).astype(int)] for w in weights]
    indices = select_traced_outputs(draw.mean.size)
    return {
        "outputs": draw.mean.ravel()[indices],
        "draws": draw.outputs.ravel()[indices],
        "loss": draw.loss,
        "energy": draw.energy,
        "norms": jnp.stack([jnp.mean(w**2) for w in weights]),
        "weights": jnp.stack(traced),
    }
