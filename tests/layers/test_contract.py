"""The layer contract: `ww.kernel` agrees with sampled finite networks.

Add one line to `LAYERS` for a new layer, and add it to `Composer` to test it in random
compositions. `COMPOSITION_COUNT=200 pytest tests/layers/test_contract.py` tries more of those.
"""

import inspect
import itertools
import os
import re
from functools import cache, partial

import jax
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import Gain, draw_normal
from tests.layers.helpers import CustomDense

pytestmark = pytest.mark.default_compiler

DENSE = ww.Dense(weight_var=1.5, bias_var=0.2)
VARIANCES = {"weight_var": 1.5, "bias_var": 0.2}
BRANCH = (ww.ReLU(), ww.Dense(weight_var=1.2, bias_var=0.1))
RECURRENT = ww.RNN("relu", input_var=0.8, **VARIANCES)
SEQUENCES = ww.Inputs(draw_normal(3, 4, 2), np.arange(4) < np.array([[4], [2], [3]]))


def create_flat_case(*layers):
    """Return a network with `layers` between two dense layers, and its inputs."""
    return ww.Sequential(DENSE, *layers, DENSE), draw_normal(3, 4)


def create_image_case(*layers, shape=(4, 3, 2)):
    """Return a network with `layers` and a readout, and input images of this shape."""
    return ww.Sequential(*layers, DENSE), draw_normal(3, *shape)


LAYERS = {
    "relu": create_flat_case(ww.ReLU()),
    "leaky-relu": create_flat_case(ww.LeakyReLU(0.3)),
    "abs": create_flat_case(ww.Abs()),
    "erf": create_flat_case(ww.Erf()),
    "gelu": create_flat_case(ww.GELU()),
    "tanh": create_flat_case(ww.Tanh()),
    "sin": create_flat_case(ww.Sin()),
    "square": create_flat_case(ww.Square()),
    "identity": create_flat_case(ww.Identity()),
    "step": create_flat_case(ww.ThresholdPower(0)),
    "requ": create_flat_case(ww.ThresholdPower(2)),
    "activation": create_flat_case(ww.Activation(jax.nn.elu)),
    "ab-relu": create_flat_case(ww.ABReLU(-0.3, 1.2)),
    "sign": create_flat_case(ww.Sign()),
    "scaled-erf": create_flat_case(ww.ScaledErf(0.7, 1.3, 0.4)),
    "sinusoid": create_flat_case(ww.Sinusoid(1.2, 0.8, 0.6)),
    "cos": create_flat_case(ww.Cos()),
    "rbf": create_flat_case(ww.RBF(0.4)),
    "exp": create_flat_case(ww.Exp(1.5, 0.3)),
    "gaussian": create_flat_case(ww.Gaussian(2.0, -0.7)),
    "gabor": create_flat_case(ww.Gabor()),
    "polynomial": create_flat_case(ww.Polynomial([0.5, 1.0, 0.3, 0.05])),
    "hermite": create_flat_case(ww.LayerNorm(), ww.Hermite(2)),
    "exp-normalized": create_flat_case(ww.ExpNormalized(0.7, -0.5)),
    "conv-resnet": create_image_case(
        DENSE,
        ww.ResNet(ww.ReLU(), ww.Conv((2,), padding="same"), depth=2),
        ww.GlobalAvgPool(),
        shape=(3, 2),
    ),
    "layer-norm": create_flat_case(ww.LayerNorm()),
    "residual": create_flat_case(ww.Residual(ww.ReLU(), DENSE)),
    "custom": create_flat_case(Gain(3.0)),
    "strided-conv": create_image_case(
        ww.ChannelsLast(), ww.Conv((2, 2), 2, "same", **VARIANCES), ww.ReLU(), ww.Flatten()
    ),
    "circular-conv": create_image_case(
        ww.Conv((3, 2), 1, "circular", **VARIANCES), ww.Abs(), ww.GlobalAvgPool()
    ),
    "locally-connected": create_image_case(
        ww.LocallyConnected((2, 2), **VARIANCES), ww.LayerNorm(), ww.ReLU(), ww.GlobalAvgPool()
    ),
    "avg-pool": create_image_case(
        ww.Conv((2, 2), 1, "same", **VARIANCES), ww.AvgPool((2, 2), 1), ww.ReLU(), ww.Flatten()
    ),
    "conv-3d": create_image_case(
        ww.Conv((2, 1, 2), 1, "same", **VARIANCES),
        ww.ReLU(),
        ww.AvgPool((2, 2, 2), 1),
        ww.Flatten(),
        shape=(3, 2, 2, 2),
    ),
    "sum": create_flat_case(ww.Sum(ww.Identity(), ww.Residual(*BRANCH), [DENSE, ww.ReLU()])),
    "product": create_flat_case(ww.Product(ww.Erf(), [DENSE, ww.ReLU()], DENSE), ww.LayerNorm()),
    "concat": create_flat_case(ww.Concat(ww.Identity(), [ww.Dense(width_factor=2), ww.ReLU()])),
    "dropout": create_flat_case(ww.Residual(*BRANCH, ww.Dropout(0.4)), ww.LayerNorm()),
    "dropout-on-positions": create_image_case(DENSE, ww.Dropout(0.4), ww.GlobalAvgPool()),
    "sum-pools": create_image_case(
        ww.ConvTranspose((3, 2), (2, 1), "circular", **VARIANCES, width_factor=2),
        ww.ReLU(),
        ww.SumPool((2, 2)),
        ww.GlobalSumPool(),
        shape=(2, 2, 2),
    ),
    "attention-on-images": create_image_case(
        ww.SelfAttention(2.0, **VARIANCES, heads=3), ww.ReLU(), ww.Flatten(), shape=(2, 3, 2)
    ),
    "attention-on-tokens": (
        ww.Sequential(
            ww.Embedding(4, weight_var=0.7),
            ww.PositionalEmbedding(weight_var=0.4),
            ww.Residual(ww.LayerNorm(), ww.SelfAttention(3.0, **VARIANCES)),
            ww.Flatten(),
            DENSE,
        ),
        ww.Inputs.from_sequences([[0, 3, 3, 1], [3, 2], [0, 1, 2]]),
    ),
    "deep-rnn": (
        ww.Sequential(RECURRENT, ww.RNN("erf", **VARIANCES), ww.LastStep(), DENSE),
        SEQUENCES,
    ),
    "pooled-rnn": (
        ww.Sequential(RECURRENT, ww.Concat(ww.GlobalAvgPool(), ww.LastStep()), DENSE),
        SEQUENCES,
    ),
    "graph": (
        ww.Sequential(DENSE, ww.GraphAggregate(), ww.gcn(1)),
        ww.Inputs(SEQUENCES.x, SEQUENCES.mask, draw_normal(3, 4, 4, seed=1)),
    ),
}
NESTED_BLOCKS = [
    ww.Residual(ww.Residual(*BRANCH)),
    ww.Residual(ww.Residual(ww.Residual(*BRANCH)), ww.Residual(BRANCH[1], ww.Erf())),
    ww.Residual(ww.ResNet(*BRANCH, depth=3)),
    ww.ResNet(ww.Residual(*BRANCH), depth=3),
    ww.ResNet(ww.Residual(*BRANCH), depth=3, time=0.5, shared=False, scaling="sqrt"),
    ww.Residual(ww.NeuralODE(ww.Residual(ww.Erf(), BRANCH[1]), steps=2)),
    ww.ResNet(ww.Residual(*BRANCH), *BRANCH, depth=2),
    ww.Residual(ww.Residual(ww.ReLU(), CustomDense(), Gain(2.0))),
]
COMPOSITION_COUNT = int(os.environ.get("COMPOSITION_COUNT", "24"))
OUTPUT_COUNT = 256
BATCH_SIZE = 64
# The causes for which a well-formed composition may have no kernel.
REFUSAL = re.compile(
    r"Layer \d+ \(\w+\): .*(must be Gaussian|means would interact|no kernel rule"
    r"|ends with an activation|cannot have a skip connection)"
)


class Composer:
    """A generator of networks for inputs with `rank` spatial axes of length 3."""

    def __init__(self, seed):
        self.rng = np.random.default_rng([seed, 1])
        self.rank = self.choose([0, 0, 0, 1, 2])

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def draw_variances(self):
        return {"weight_var": self.rng.uniform(0.4, 1.2), "bias_var": self.choose([0, 0.1, 0.3])}

    def draw_weights(self):
        """Return a layer with weights that keeps the positions."""
        if self.rng.random() < 0.08:
            return CustomDense()
        if not self.rank or self.rng.random() < 0.25:
            return ww.Dense(**self.draw_variances())
        kind = self.choose([ww.Conv, ww.Conv, ww.LocallyConnected])
        size = (self.choose([2, 3]), 1) if kind is ww.Conv else (2, 1)
        size = size[:: self.choose([1, -1])] if self.rank == 2 else size[:1]
        padding = self.choose(["same", "same", "circular"])
        return kind(size, padding=padding, **self.draw_variances())

    def draw_activation(self, closed_form=False):
        common = [ww.ReLU(), ww.LeakyReLU(0.3), ww.Abs(), ww.Erf(), ww.GELU(), ww.Sin()]
        others = [ww.Identity(), ww.ThresholdPower(0), ww.Tanh(), ww.Activation(jax.nn.elu)]
        return self.choose(common if closed_form or self.rank == 2 else common + others)

    def draw_block(self, nesting, in_flow):
        """Return layers that keep the shape, and usually keep a Gaussian input Gaussian."""
        kinds = ["plain"] * 4 + ["normalized", "gain", "non-gaussian"] + ["residual"] * 4 * nesting
        kinds += ["sum", "product", "concat"] * min(nesting, 1) + ["attention", "rnn"] * (
            self.rank == 1
        )
        kind = self.choose(kinds + ["resnet", "resnet", "ode"] * nesting * (not in_flow))
        if kind == "plain":
            return [self.draw_activation(in_flow), self.draw_weights()]
        if kind == "normalized":
            polynomial = self.choose([ww.Square(), ww.ThresholdPower(2), ww.ReLU()])
            return [ww.LayerNorm(), polynomial, Gain(0.5), self.draw_weights()]
        if kind == "gain":
            return [self.draw_weights(), Gain(self.choose([-0.7, 1.2]))]
        if kind == "non-gaussian":
            last = self.choose([self.draw_activation(in_flow), ww.LayerNorm()])
            return [self.choose([self.draw_weights(), ww.Residual(self.draw_weights())]), last]
        if kind == "attention":
            return [ww.SelfAttention(self.rng.uniform(0, 2), **self.draw_variances())]
        if kind == "rnn":
            return [
                ww.RNN(self.draw_activation(True), **self.draw_variances()),
                self.draw_weights(),
            ]
        if kind in ("sum", "product", "concat"):
            other = self.choose([[], self.draw_block(0, in_flow)])
            merged = getattr(ww, kind.title())(self.draw_block(nesting - 1, in_flow), other)
            return [merged] if kind == "sum" else [merged, self.draw_weights()]
        inner = self.draw_blocks(nesting - 1, in_flow or kind != "residual")
        if kind == "residual":
            return [ww.Residual(*inner)]
        if not inner[-1].traits.widths:
            inner.append(self.draw_weights())
        shared = self.rng.random() < (0.1 if self.rank else 0.65)
        options = {"time": self.rng.uniform(0.3, 0.8), "shared": shared}
        if kind == "ode":
            return [ww.NeuralODE(*inner, **options, steps=2)]
        scaling = "linear" if shared else self.choose(["linear", "sqrt"])
        return [ww.ResNet(*inner, **options, depth=self.choose([1, 2, 3]), scaling=scaling)]

    def draw_blocks(self, nesting, in_flow=False):
        blocks = [self.draw_block(nesting, in_flow) for _ in range(self.choose([1, 1, 2]))]
        return [layer for block in blocks for layer in block]

    def draw_network(self):
        layers, size = [self.draw_weights(), *self.draw_blocks(3)], (2,) * self.rank
        if self.rank:
            reductions = [
                ww.AvgPool(size),
                ww.AvgPool(size, 1),
                ww.Conv(size, 2, "same"),
                ww.Conv(size),
            ]
            layers += [self.choose(reductions), *self.draw_block(0, False)]
        layers += self.choose([[], [self.draw_activation()]])
        if self.rank:
            layers += [self.choose([ww.Flatten(), ww.GlobalAvgPool()])]
        return ww.Sequential(*layers, ww.Dense(**self.draw_variances()))


@cache
def get_normal_pool():
    return np.random.default_rng(1).standard_normal(2**25, np.float32)


def draw_normal_tree(shapes, rng):
    """Return independent standard normal arrays, in the form of the tree `shapes`.

    They are adjacent slices of one pool, from a random offset. Generating the values for each
    network would take most of the test's time, in compilation and in execution.
    """
    pool, (leaves, structure) = get_normal_pool(), jax.tree.flatten(shapes)
    bounds = np.cumsum([0, *(leaf.size for leaf in leaves)])
    bounds += rng.integers(len(pool) - bounds[-1])
    slices = [pool[start:stop] for start, stop in itertools.pairwise(bounds)]
    return structure.unflatten(
        s.reshape(leaf.shape) for s, leaf in zip(slices, leaves, strict=True)
    )


def get_parameter_shapes(net, x, width):
    key = jax.eval_shape(jax.random.key, 0)
    return jax.eval_shape(partial(net.init, width=width, outputs=OUTPUT_COUNT), key, x)


def sample_kernels(net, x, width):
    """Yield the NNGP kernel and the NTK of one finite network after another, as (2, n, n).

    The NTK is the covariance of the outputs' derivative along a standard normal direction.
    """

    @jax.jit
    def compute_outputs(params, direction, x):
        return jax.jvp(lambda params: net.apply(params, x), (params,), (direction,))

    shapes, rng = get_parameter_shapes(net, x, width), np.random.default_rng(width)
    while True:
        outputs = np.array(compute_outputs(*draw_normal_tree((shapes, shapes), rng), x), float)
        yield outputs @ outputs.mT / OUTPUT_COUNT


def compute_kernels(net, x):
    """Return the NNGP kernel, and the NTK unless the network has none for a documented reason."""
    kernels = {"nngp": ww.kernel(net, x)}
    try:
        kernels["ntk"] = ww.kernel(net, x, kind="ntk")
    except ww.WidthwiseError as error:
        assert "no NTK" in str(error)
        assert not net.traits.differentiable
    return kernels


def assert_matches_sampled_networks(net, x, kernels, min_draws=BATCH_SIZE):
    """Compare each entry, at a width and a draw count that resolve at least 10% of the kernel."""
    expected = np.array(list(kernels.values()))
    roots = np.sqrt(np.einsum("kii->ki", expected))
    scale = roots[:, :, None] * roots[:, None]
    for width in (256, 576):
        deviations = np.empty((0, *expected.shape))
        for batch in itertools.batched(sample_kernels(net, x, width), min_draws, strict=True):
            samples = np.array(batch)[:, : len(expected)]
            deviations = np.concatenate([deviations, (samples - expected) / scale])
            variances = deviations.var(axis=0)
            # A finite width's bias is of the order of the kernel's relative variance.
            bias = max(variances.max() - 2 / OUTPUT_COUNT, 4 / width) / 4
            tolerances = bias + 4.5 * np.sqrt(variances / len(deviations))
            if tolerances.max() < 0.1:
                np.testing.assert_array_less(np.abs(deviations.mean(axis=0)), tolerances, str(net))
                return
            if not bias < 0.06:
                break
    pytest.fail(f"The variance of sampled networks is too large to resolve the kernel of {net}")


@pytest.mark.parametrize(("net", "x"), LAYERS.values(), ids=list(LAYERS))
def test_a_layer_has_the_kernels_of_sampled_networks(net, x):
    kernels = compute_kernels(net, x)
    assert_matches_sampled_networks(net, x, kernels, min_draws=1024)

    # Level 0 halves the compile time of this check, which only compares the rule's two callers.
    @partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def compute_pure_kernels(x):
        return {kind: net.kernel(x, kind=kind) for kind in kernels}

    for kind, kernel in compute_pure_kernels(x).items():
        np.testing.assert_allclose(kernel, kernels[kind], atol=1e-3 * kernels[kind].max())
    # Training needs reverse-mode differentiation too.
    shapes = get_parameter_shapes(net, x, 8)
    jax.eval_shape(jax.grad(lambda params: net.apply(params, x).sum()), shapes)


def test_every_exported_layer_has_a_case():
    def collect_classes(layer):
        return {type(layer)}.union(*map(collect_classes, getattr(layer, "layers", ())))

    networks = [net for net, _ in LAYERS.values()] + NESTED_BLOCKS
    tested = set().union(*map(collect_classes, networks))
    classes = [value for name in ww.__all__ if inspect.isclass(value := getattr(ww, name))]
    exported = {cls for cls in classes if issubclass(cls, ww.Layer) and not inspect.isabstract(cls)}
    # MaxPool exists only to explain why it has no kernel.
    assert exported - tested - {ww.MaxPool} == set()


@pytest.mark.parametrize("block", NESTED_BLOCKS, ids=itertools.count())
def test_nested_skip_connections_have_the_kernels_of_sampled_networks(block):
    net, x = ww.Sequential(BRANCH[1], block, BRANCH[1]), draw_normal(3, 4)
    assert_matches_sampled_networks(net, x, compute_kernels(net, x))


@pytest.mark.parametrize("seed", range(COMPOSITION_COUNT))
def test_a_random_composition_matches_sampled_networks_or_is_refused_with_its_cause(seed):
    composer = Composer(seed)
    net, x = composer.draw_network(), draw_normal(3, *[3] * composer.rank, 3, seed=seed)
    try:
        kernels = compute_kernels(net, x)
    except ww.WidthwiseError as error:
        assert REFUSAL.match(str(error))
    else:
        assert_matches_sampled_networks(net, x, kernels)


def test_a_kernel_rule_with_a_small_error_is_detected():
    net, x = LAYERS["relu"]
    kernels = compute_kernels(net, x)
    for kind, kernel in kernels.items():
        with pytest.raises(AssertionError, match="not strictly ordered"):
            assert_matches_sampled_networks(net, x, kernels | {kind: 1.04 * kernel}, min_draws=1024)
