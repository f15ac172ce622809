"""The training loop of `descend`: independent networks that advance by the same steps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PyTree, Scalar

from widthwise.core.compilation import bounded_jit
from widthwise.core.errors import WidthwiseError
from widthwise.core.monte_carlo import Deadline
from widthwise.core.parallel import map_tasks, split_range
from widthwise.core.progress import ProgressCallback
from widthwise.layers.inputs import Batch, as_inputs, concatenate_batches
from widthwise.layers.network import Sequential, declare_parameters

TEST_BATCH_SIZE = 1024
_STEPS_PER_CALL = 16

#: Maps a number, which may be traced, to an optimiser. New numbers then do not recompile.
type OptimizerFactory = Callable[[Any], optax.GradientTransformation]


class TrainingProblem(NamedTuple):
    """A network with validated data."""

    net: Sequential
    x: Batch
    y: Float[Array, "n outputs"]
    x_test: Batch
    #: The argument of the `OptimizerFactory`.
    optimizer_setting: float


class TrainingSnapshot(NamedTuple):
    """The results of all networks after one number of steps."""

    outputs: Float[np.ndarray, "networks n_test outputs"]
    #: The mean squared error on the whole training set, or 0 if no curve is recorded.
    train_losses: Float[np.ndarray, " networks"]


@dataclass
class NetworkState:
    """One network during training."""

    generator: np.random.Generator
    params: PyTree
    optimizer_state: optax.OptState
    #: The rows of the current block of minibatches, or None for the whole training set.
    batches: np.ndarray | None = None
    #: A buffer that grows: the number of steps may be far more than a time limit allows.
    losses: bytearray = field(default_factory=bytearray)


class Trainer:
    """Trains `network_count` networks, one on each core. It must run in `use_precision`.

    A network's parameters and minibatches depend only on `seed` and on its index.

    Attributes:
        networks: The state of each network.
        step_count: The number of steps that every network has taken.
        snapshots: The recorded results, by the number of steps.
    """

    def __init__(
        self,
        problem: TrainingProblem,
        create_optimizer: OptimizerFactory,
        widths: tuple[int, ...],
        batch_size: int | None,
        network_count: int,
        seed: int,
    ) -> None:
        self._problem, self._batch_size, self._dtype = problem, batch_size, problem.y.dtype
        self._create_optimizer = create_optimizer
        self._test_batches = _split_test_inputs(problem)
        prior = declare_parameters(problem.net, problem.x.shape[1:], widths, problem.y.shape[1])
        optimizer = create_optimizer(problem.optimizer_setting)

        def initialize_network(index: int) -> NetworkState:
            sequence = np.random.SeedSequence(seed, spawn_key=(index,) if index else ())
            generator = np.random.default_rng(sequence)
            params = jax.tree.map(lambda p: generator.standard_normal(p.shape, self._dtype), prior)
            return NetworkState(generator, params, optimizer.init(params))

        self.networks = list(map_tasks(initialize_network, range(network_count), self._dtype))
        self.step_count = 0
        self.snapshots: dict[int, TrainingSnapshot] = {}

    def train(
        self,
        step_count: int,
        recorded_steps: Float[np.ndarray, " records"],
        deadline: Deadline,
        report_progress: ProgressCallback,
    ) -> None:
        """Train until `step_count` or `deadline`, with snapshots at `recorded_steps` and last."""
        pending = sorted({step_count, *(min(int(s), step_count) for s in recorded_steps)})[::-1]
        call_size = _STEPS_PER_CALL if deadline.is_unlimited else 1
        while self.step_count < step_count and call_size:
            if self.step_count == pending[-1]:
                self._record_snapshot()
                pending.pop()
            start = self.step_count % _STEPS_PER_CALL
            stop = min(start + min(call_size, pending[-1] - self.step_count), _STEPS_PER_CALL)
            stopwatch = Deadline().exclude_compilation()
            list(map_tasks(partial(self._train_steps, start, stop), self.networks, self._dtype))
            self.step_count += stop - start
            report_progress(max(self.step_count / step_count, deadline.elapsed_fraction))
            step_seconds = max(stopwatch.elapsed_seconds / (stop - start), 1e-9)
            call_size = int(np.clip(deadline.remaining_seconds / step_seconds, 0, _STEPS_PER_CALL))
        self._record_snapshot(has_loss=recorded_steps.size > 0)

    def _train_steps(self, start: int, stop: int, network: NetworkState) -> None:
        # Minibatches are drawn in blocks, so that they do not depend on the sizes of the calls.
        if start == 0 and self._batch_size:
            shape = (_STEPS_PER_CALL, self._batch_size)
            network.batches = network.generator.integers(len(self._problem.y), size=shape)
        state = network.params, network.optimizer_state
        (network.params, network.optimizer_state), losses = _run_steps(
            self._create_optimizer, self._problem, state, network.batches, start, stop
        )
        network.losses += _require_finite(np.asarray(losses)[start:stop]).tobytes()

    def _record_snapshot(self, has_loss: bool = True) -> None:
        net, x, y, *_ = self._problem

        def evaluate_network(network: NetworkState) -> tuple[np.ndarray, np.ndarray]:
            outputs = [_compute_outputs(net, network.params, rows) for rows in self._test_batches]
            # With minibatches, the whole training set may be far more work than the training.
            fits = np.asarray(_compute_outputs(net, network.params, x) if has_loss else y)
            return np.concatenate(outputs)[-len(self._problem.x_test) :], fits

        parts = zip(*map_tasks(evaluate_network, self.networks, self._dtype), strict=True)
        outputs, fits = (_require_finite(np.stack(part)) for part in parts)
        with np.errstate(over="ignore"):
            losses = np.mean((fits - np.asarray(y)) ** 2, axis=(1, 2), dtype=np.float64)
        self.snapshots[self.step_count] = TrainingSnapshot(outputs, losses)


def _split_test_inputs(problem: TrainingProblem) -> list[Batch]:
    """Return batches whose last rows together are the test inputs."""
    if problem.net.traits.reads_same_example:
        # A row's index selects its dropout mask, which must differ from every other point's.
        return [concatenate_batches([problem.x, problem.x_test])]
    return [problem.x_test[rows] for rows in split_range(len(problem.x_test), TEST_BATCH_SIZE)]


@bounded_jit()
def _compute_outputs(net: Sequential, params: PyTree, x: Batch) -> Float[Array, "n outputs"]:
    return net.forward_inputs(params, as_inputs(x)).x


@bounded_jit(0)
def _run_steps(
    create_optimizer: OptimizerFactory,
    problem: TrainingProblem,
    state: tuple[PyTree, optax.OptState],
    batches: Int[Array, "steps batch"] | None,
    start: Scalar,
    stop: Scalar,
) -> tuple[tuple[PyTree, optax.OptState], Float[Array, " steps"]]:
    """Return the parameters and the optimiser's state after steps `start:stop`, and the losses."""
    net, x, y = problem.net, as_inputs(problem.x), problem.y
    optimizer = create_optimizer(problem.optimizer_setting)

    def compute_loss(params: PyTree, index: Scalar) -> Scalar:
        rows = slice(None) if batches is None else batches[index]
        if net.traits.reads_same_example:
            outputs = net.forward_inputs(params, x).x[rows]
        else:
            outputs = net.forward_inputs(params, x[rows]).x
        return jnp.mean((outputs - y[rows]) ** 2) / 2

    def take_step(index: Scalar, carry: PyTree) -> PyTree:
        (params, optimizer_state), losses = carry
        loss, gradient = jax.value_and_grad(compute_loss)(params, index)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state, params)
        state = optax.apply_updates(params, updates), optimizer_state
        return state, losses.at[index].set(2 * loss)

    return jax.lax.fori_loop(start, stop, take_step, (state, jnp.zeros(_STEPS_PER_CALL, y.dtype)))


def _require_finite(values: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Return `values`, or raise WidthwiseError if training has diverged."""
    if not np.isfinite(values).all():
        raise WidthwiseError(
            "Training diverged. Pass a lower learning_rate, or an optimizer with one. For plain "
            "gradient descent, the limit is about ww.gradient_flow(...).max_learning_rate."
        )
    return values
