"""The fourth cumulant, the kernel's shift and the Edgeworth density, against finite networks."""

from itertools import permutations

import jax
import numpy as np
import pytest
from scipy import integrate, stats

import widthwise as ww
from tests.helpers import assert_within_errors, draw_normal
from widthwise.layers.network import compute_features, declare_parameters, validate_inputs

pytestmark = pytest.mark.optimised(False)


def sample_network_kernels(net, x, width, count):
    """Return K̂ of `count` finite networks, from their own forward pass."""
    x = validate_inputs(net, x)
    leaves, tree = jax.tree.flatten(declare_parameters(net, x.shape[1:], width, 1)[:-1])
    features = jax.jit(jax.vmap(lambda hidden: compute_features(net, hidden, x)))
    rng, kernels = np.random.default_rng(0), []
    for _ in range(count // 1000):
        draws = [rng.standard_normal((1000, *leaf.shape), np.float32) for leaf in leaves]
        psi = np.asarray(features(jax.tree.unflatten(tree, draws)), float)
        kernels.append(psi @ psi.mT)
    return np.concatenate(kernels)


def sample_layerwise_kernels(function, x, depth, width, count):
    """Return K̂ of `ww.mlp`, by drawing each layer's pre-activations rather than its weights."""
    rng, kernels = np.random.default_rng(0), 2 * x @ x.T / x.shape[1] + 0.1
    for _ in range(depth):
        phi = function(np.linalg.cholesky(kernels) @ rng.standard_normal((count, len(x), width)))
        kernels = 2 * phi @ phi.mT / width + 0.1
    return kernels


def assert_matches_sampled_kernels(result, kernels, width, precision):
    change = kernels - kernels.mean(axis=0)
    v = width * np.einsum("sab,scd->sabcd", change, change)
    u = v + v.transpose(0, 1, 3, 2, 4) + v.transpose(0, 1, 4, 3, 2)
    for samples, value, error in (
        (u, result.tensor, result.error),
        (width * (kernels - result.kernel), result.kernel_shift, result.kernel_shift_error),
    ):
        assert_within_errors(samples.mean(axis=0), stats.sem(samples), value, error)
    assert stats.sem(u).max() < precision * np.abs(result.tensor).max()


@pytest.mark.parametrize(
    ("activation", "function", "depth", "width"),
    [
        ("relu", lambda z: np.maximum(z, 0), 1, 20),
        ("square", np.square, 1, 100),
        ("relu", lambda z: np.maximum(z, 0), 3, 300),
        ("sin", np.sin, 3, 100),
    ],
)
def test_agrees_with_sampled_networks(activation, function, depth, width):
    x = draw_normal(3, 4) / 2
    result = ww.cumulant(ww.mlp(depth, activation), x)
    assert result.method == ("monte-carlo" if activation == "sin" else "exact")
    assert_matches_sampled_kernels(
        result, sample_layerwise_kernels(function, x, depth, width, 20_000), width, 0.02
    )


def test_every_layer_counts_where_recursion_c4_keeps_only_the_last():
    result = ww.cumulant(ww.mlp(3, "relu", bias_var=0.0), [[0.5**0.5]])
    assert result[0, 0, 0, 0] == pytest.approx(45, rel=1e-12)
    assert not result.error.any()


def test_two_square_layers_have_the_known_shift():
    # K̂₁ is a mean of z⁴, with variance (105 − 9)/N, and the next kernel is 3 K̂₁².
    result = ww.cumulant(ww.mlp(2, "square", weight_var=1.0, bias_var=0.0), [[1.0]])
    assert result.kernel_shift[0, 0] == pytest.approx(3 * 96, rel=1e-12)
    assert result[0, 0, 0, 0] == pytest.approx(3 * (96 * 3**4 + 96 * 18**2), rel=1e-12)


def test_the_shift_between_relu_inputs_is_resolved_by_finite_networks():
    x = np.array([[1.0, 0.2], [-1.0, 0.3]])
    result = ww.cumulant(ww.mlp(2), x)
    kernels = sample_layerwise_kernels(lambda z: np.maximum(z, 0), x, 2, 32, 200_000)
    shifts = 32 * (kernels - result.kernel)[:, 0, 1]
    assert abs(result.kernel_shift[0, 1]) > 8 * stats.sem(shifts)
    assert_within_errors(shifts.mean(), stats.sem(shifts), result.kernel_shift[0, 1])


def build_network(*hidden_layers):
    return ww.Sequential(*hidden_layers, ww.Dense(weight_var=2.0))


@pytest.mark.parametrize(
    ("net", "shape", "width"),
    [
        (build_network(ww.Conv((3,), bias_var=0.2), ww.ReLU(), ww.Flatten()), (7, 1), 8),
        (
            build_network(ww.LocallyConnected((3,), bias_var=0.2), ww.ReLU(), ww.Flatten()),
            (7, 1),
            8,
        ),
        (
            build_network(ww.Conv((2, 2)), ww.AvgPool((2, 1)), ww.Erf(), ww.GlobalAvgPool()),
            (5, 3, 2),
            8,
        ),
        (
            build_network(ww.Conv((2,)), ww.ReLU(), ww.Conv((2,)), ww.Flatten()),
            (4, 1),
            24,
        ),
    ],
    ids=["conv", "locally-connected", "pooled", "deep"],
)
def test_convolutional_networks_agree_with_sampled_networks(net, shape, width):
    x = draw_normal(2, *shape)
    assert_matches_sampled_kernels(
        ww.cumulant(net, x), sample_network_kernels(net, x, width, 20_000), width, 0.03
    )


def test_the_cumulant_distinguishes_shared_from_local_weights():
    shared, local = (
        ww.cumulant(build_network(layer((2,)), ww.ReLU(), ww.Flatten()), np.ones((1, 5, 1)))
        for layer in (ww.Conv, ww.LocallyConnected)
    )
    np.testing.assert_allclose(shared.kernel, local.kernel)
    # The four positions are one random variable, or four independent ones.
    assert (shared[0, 0, 0, 0], local[0, 0, 0, 0]) == pytest.approx((15, 15 / 4))


@pytest.mark.parametrize("activation", ["relu", "step"])
def test_degenerate_inputs_give_a_symmetric_tensor_that_agrees_with_sampling(activation):
    x = draw_normal(6, 3)
    x[1], x[2], x[3], x[4] = x[0], -2 * x[0], 0, x[0] + x[5]
    net = ww.mlp(2, activation, bias_var=0.0)
    exact, sampled = ww.cumulant(net, x), ww.cumulant(net, x, method="monte-carlo")
    u = np.asarray(exact)
    for order in permutations(range(4)):
        np.testing.assert_allclose(u.transpose(order), u, atol=1e-10)
    np.testing.assert_allclose(u[1], u[0], atol=1e-10)
    assert not u[3].any()
    assert_within_errors(sampled.tensor, sampled.error + 1e-9, u, sigmas=4.5)
    assert_within_errors(
        sampled.kernel_shift, sampled.kernel_shift_error + 1e-9, exact.kernel_shift
    )


def test_no_hidden_layer_is_gaussian():
    assert not np.any(ww.cumulant(ww.mlp(0), draw_normal(3, 2)))


def test_density_approaches_the_true_one_at_second_order():
    # One linear hidden layer gives exactly a Gaussian with variance χ²(N) / N.
    result, outputs = ww.cumulant(ww.Sequential(ww.Dense(), ww.Dense()), [[1.0]]), np.arange(4.0)

    def compute_error(width):
        mixing = stats.chi2(width, scale=1 / width)
        true = integrate.quad_vec(
            lambda v: stats.norm.pdf(outputs, 0, v**0.5) * mixing.pdf(v), 0, 4
        )
        return np.abs(result.density(outputs, width=width) - true[0]).max()

    assert compute_error(50) / compute_error(100) == pytest.approx(4, rel=0.05)


def test_density_has_the_moments_that_it_was_built_from():
    result, grid = ww.cumulant(ww.mlp(2, "relu"), draw_normal(2, 3)), np.linspace(-15, 15, 301)
    f = np.stack(np.meshgrid(grid, grid), axis=-1).reshape(-1, 2)
    mass, k, shift = result.density(f, width=10) * 0.1**2, result.kernel, result.kernel_shift
    assert mass.sum() == pytest.approx(1)
    np.testing.assert_allclose((f.T * mass) @ f, k + shift / 10, rtol=1e-8)
    first_order = result[0, 0, 0, 1] + 3 * (k[0, 0] * shift[0, 1] + shift[0, 0] * k[0, 1])
    expected = 3 * k[0, 0] * k[0, 1] + first_order / 10
    assert mass @ (f[:, 0] ** 3 * f[:, 1]) == pytest.approx(expected)
    assert result.density([1e300, -1e300], width=10) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ww.cumulant(ww.mlp(), draw_normal(2000, 2)),
            r"128,000.0 GB.*correction\(x_test\)",
        ),
        (
            lambda: ww.cumulant(ww.mlp(1, "erf"), draw_normal(2, 2), method="exact"),
            "ThresholdPower",
        ),
        (lambda: ww.cumulant(ww.mlp(1, "square"), 1e50 * draw_normal(2, 2)), "overflows"),
        (lambda: ww.cumulant(ww.mlp(), np.ones((2, 2))).density([0, 0], width=9), "singular"),
        (lambda: ww.cumulant(ww.mlp(), draw_normal(2, 2)).density([0, 0, 0], width=9), "last axis"),
    ],
)
def test_invalid_requests_raise_errors(call, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        call()


@pytest.mark.parametrize(
    "net",
    [
        build_network(ww.Dense(), ww.LayerNorm(), ww.ReLU()),
        build_network(ww.Dense(), ww.Residual(ww.ReLU(), ww.Dense())),
        ww.resnet(2),
        ww.neural_ode(),
    ],
)
def test_coupled_units_raise_an_error(net):
    with pytest.raises(ww.WidthwiseError, match="Layer 2 couples the units"):
        ww.cumulant(net, draw_normal(2, 3))


def test_a_width_factor_divides_the_cumulant():
    x = np.random.default_rng(0).standard_normal((2, 3, 1))
    narrow, wide = (
        ww.cumulant(ww.Sequential(conv, ww.ReLU(), ww.GlobalSumPool(), ww.Dense()), x)
        for conv in (ww.Conv((2,)), ww.Conv((2,), width_factor=2))
    )
    np.testing.assert_allclose(np.asarray(wide), np.asarray(narrow) / 2)


@pytest.mark.parametrize(
    "layer",
    [ww.RNN(), ww.SelfAttention(), ww.Product(ww.Identity(), ww.Dense()), ww.Dropout(0.5)],
    ids=lambda layer: type(layer).__name__,
)
def test_recurrence_attention_branches_and_dropout_are_refused(layer):
    net = ww.Sequential(ww.Dense(), layer, ww.GlobalAvgPool(), ww.Dense())
    with pytest.raises(ww.WidthwiseError, match="sum over layers"):
        ww.cumulant(net, np.ones((2, 3, 1)))
