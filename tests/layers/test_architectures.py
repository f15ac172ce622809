"""Branches, attention, embeddings, recurrence, dropout and transposed convolutions."""

import ast
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal, parametrize_reference
from widthwise.layers.static_analysis import count_pair_entries

DENSE = ww.Dense(weight_var=1.5, bias_var=0.2)
HIDDEN = [DENSE, ww.ReLU()]


def load_inputs(case, side):
    x, mask, adjacency = (case.get(f"{name}{side}") for name in ("x", "mask", "adjacency"))
    return x if mask is None and adjacency is None else ww.Inputs(x, mask, adjacency)


def assert_matches_reference(case, *inputs):
    net = ww.from_description(case["layers"])
    for kind in ("nngp", "ntk"):
        actual = ww.kernel(net, *inputs, kind=kind)
        np.testing.assert_allclose(actual, case[kind], 0, case["rtol"] * np.max(case[kind]))


@parametrize_reference("architectures")
def test_kernels_match_neural_tangents(case):
    assert_matches_reference(case, load_inputs(case, 1), load_inputs(case, 2))


@parametrize_reference("shared-weights", lambda case: "layers" in case)
def test_recurrent_kernels_match_the_plain_recursion(case):
    assert_matches_reference(case, case["x"])


@pytest.mark.parametrize(
    "net",
    [
        ww.wide_resnet(width_factor=2),
        ww.transformer(vocabulary_size=7),
        ww.rnn(2, ww.LeakyReLU(0.2)),
        ww.gcn(),
        ww.Sequential(ww.Product(ww.Concat(HIDDEN, DENSE), DENSE), ww.Dropout(0.1), DENSE),
        ww.Sequential(ww.ConvTranspose((2,), 2), ww.SumPool((2,)), ww.GlobalSumPool(), DENSE),
    ],
)
def test_a_description_restores_the_network(net):
    assert ww.from_description(json.loads(json.dumps(ww.describe(net)))) == net


def test_a_sum_with_the_identity_is_a_residual_block():
    x, branch = draw_normal(3, 4), [ww.ReLU(), DENSE]
    expected = ww.kernel(ww.Sequential(DENSE, ww.Residual(ww.Residual(*branch)), DENSE), x)
    block = ww.Sum(ww.Identity(), ww.Sum(branch, []))
    np.testing.assert_allclose(ww.kernel(ww.Sequential(DENSE, block, DENSE), x), expected)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (ww.Sum(HIDDEN, HIDDEN), "means would interact"),
        (ww.Sum(ww.Identity(), ww.Erf()), "dependent terms"),
        (ww.Product(ww.Identity(), ww.Erf()), "dependent terms"),
        (ww.Product(*[ww.Concat(DENSE, ww.Dense())] * 2), "end with Concat"),
        (ww.Sequential(ww.Concat(DENSE, ww.Dense()), ww.ReLU()), "must be Gaussian"),
        (ww.Sequential(ww.Product(DENSE, DENSE), ww.ReLU()), "must be Gaussian"),
        (ww.Sequential(ww.Dropout(0.5), ww.ReLU()), "must be Gaussian"),
        (ww.Sequential(ww.ReLU(), ww.Dropout(0.5), ww.LayerNorm()), "must be Gaussian"),
        (ww.SelfAttention(), "no positions"),
        (ww.Embedding(3), "must be the network's first layer"),
    ],
)
def test_a_composition_without_a_kernel_is_refused_with_its_cause(block, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        ww.kernel(ww.Sequential(DENSE, block, DENSE), draw_normal(3, 4))


def test_concat_refuses_units_that_are_not_in_proportion_to_the_width():
    x = draw_normal(3, 4)
    with pytest.raises(ww.WidthwiseError, match="branch 1 has only the network's inputs"):
        ww.kernel(ww.Sequential(ww.Concat(ww.Identity(), DENSE), DENSE), x)
    with pytest.raises(ww.WidthwiseError, match="width must be one integer"):
        ww.Sequential(ww.Concat(DENSE, DENSE), DENSE).init(jax.random.key(0), x, width=[8, 16])


def test_branches_with_different_positions_are_refused():
    net = ww.Sequential(ww.Sum(ww.Conv((2,)), ww.Conv((3,))), ww.Flatten(), DENSE)
    with pytest.raises(ww.WidthwiseError, match=r"Layer 1 \(Sum\).*\(4,\), \(3,\)"):
        ww.kernel(net, draw_normal(2, 5, 1))


@pytest.mark.parametrize("token", [5, -1, 1.5])
def test_a_token_out_of_range_is_refused_unless_it_is_masked(token):
    net = ww.Sequential(ww.Embedding(5), ww.GlobalAvgPool(), ww.Dense())
    tokens = np.array([[0, 4], [2, token]])
    for compute in (lambda x: ww.kernel(net, x), net.kernel):
        with pytest.raises(ww.WidthwiseError, match=f"{token} in row 1.*from 0 to 4"):
            compute(tokens)
    assert np.isnan(jax.jit(net.kernel)(tokens)[1]).all()
    masked = ww.Inputs(tokens, [[True, True], [True, False]])
    np.testing.assert_allclose(ww.kernel(net, masked), [[0.5, 0], [0, 1]])


def test_an_embedding_is_a_dense_layer_on_one_hot_vectors():
    tokens = np.random.default_rng(0).integers(4, size=(3, 5))
    expected = ww.kernel(ww.rnn(), 2 * np.eye(4)[tokens])
    np.testing.assert_allclose(
        ww.kernel(ww.Sequential(ww.Embedding(4), ww.rnn()), tokens), expected
    )


def test_a_positional_embedding_refuses_inputs_longer_than_its_table():
    net, x = ww.transformer(0), draw_normal(2, 5, 3)
    with pytest.raises(ww.WidthwiseError, match=r"shape \(4,\), but its input has \(5,\)"):
        net.apply(net.init(jax.random.key(0), x[:, :4], width=4), x)


def test_only_the_diagonal_of_a_symmetric_kernel_has_dropout_variance():
    net, x = ww.Sequential(ww.Dropout(0.5), ww.Dense()), np.ones((300, 2))
    np.testing.assert_allclose(ww.kernel(net, x), 1 + np.eye(300))
    np.testing.assert_allclose(ww.kernel(net, x, x), 1)
    np.testing.assert_allclose(net.kernel(x, x), 1)
    prediction = ww.posterior(net, x[:1], [3.0], noise=1.0).predict(x[:1])
    np.testing.assert_allclose([prediction.mean, prediction.variance], [[1], [2 - 1 / 3]])


def test_dropout_of_the_inputs_is_refused_before_a_nonlinear_layer():
    for first in (ww.Dropout(0.5), ww.Sum(DENSE, [ww.Dropout(0.5), DENSE])):
        with pytest.raises(ww.WidthwiseError, match="number stays finite"):
            ww.kernel(ww.Sequential(first, ww.mlp()), np.ones((2, 2)))


@pytest.mark.parametrize("rate", [1, -0.1])
def test_a_dropout_rate_out_of_range_is_refused(rate):
    with pytest.raises(ww.WidthwiseError, match="rate"):
        ww.Dropout(rate)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("size", "stride"), [((3, 2), (2, 3)), ((4, 1), (1, 2)), ((5, 2), (3, 2))])
def test_a_transposed_convolution_equals_that_of_lax(size, stride, padding):
    layer = ww.ConvTranspose(size, stride, padding)
    x, weight = jnp.asarray(draw_normal(2, 3, 4, 2)), jnp.asarray(draw_normal(*size, 2, 3, seed=1))
    expected = (
        jax.lax.conv_transpose(x, weight, stride, padding.upper()) / weight[..., 0].size ** 0.5
    )
    actual = jax.jit(layer.forward)({"weight": weight.reshape(-1, 3), "bias": jnp.zeros(3)}, x)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert layer.parameters(x.shape[1:], [3])[1] == expected.shape[1:]


def test_the_size_of_a_covariance_counts_upsampling_and_only_the_pairs_that_are_needed():
    upsampled = ww.Sequential(ww.ConvTranspose((2,), 3), ww.GlobalAvgPool(), DENSE)
    assert count_pair_entries(upsampled, (10, 1)) == 30**2
    assert count_pair_entries(ww.rnn(3), (1000, 1)) == 1000
    assert count_pair_entries(ww.rnn(3, pooled=True), (1000, 1)) == 1000**2


def create_strided_networks():
    def convolve(size, stride=1, padding="same"):
        return ww.Conv(size, stride, padding, bias_var=0.1)

    shortcut = ww.Sum([ww.ReLU(), convolve((3, 2), 2)], convolve((1, 1), 2))
    mismatched = ww.Sum(convolve((1, 1), 2), convolve((4, 3), 1, "valid"))
    return [
        [convolve((3, 3)), shortcut, ww.Erf(), convolve((4, 3), (3, 1)), ww.GlobalSumPool()],
        [
            convolve((2, 2), (2, 1), "valid"),
            ww.ReLU(),
            ww.SumPool((2, 2)),
            convolve((2, 2), 2),
            ww.GlobalAvgPool(),
        ],
        [mismatched, ww.ReLU(), convolve((2, 2), 2, "circular"), ww.GlobalAvgPool()],
        [ww.Concat([convolve((2, 3), 3), ww.Abs()], convolve((5, 1), 3)), ww.GlobalAvgPool()],
    ]


@pytest.mark.parametrize("layers", create_strided_networks())
def test_slices_by_offset_equal_the_whole_covariance_with_strides_and_branches(layers):
    net, x = ww.Sequential(*layers, DENSE), draw_normal(3, 7, 5, 2)
    with jax.enable_x64():
        expected = net.kernel(x, kind="ntk")
    np.testing.assert_allclose(ww.kernel(net, x, kind="ntk"), expected, rtol=1e-11)


def test_no_code_outside_the_layers_package_refers_to_these_layers():
    names = {"Sum", "Product", "Concat", "SelfAttention", "Embedding", "PositionalEmbedding", "RNN"}
    names |= {"LastStep", "GraphAggregate", "Dropout", "ConvTranspose", "SumPool", "GlobalSumPool"}
    for path in Path(ww.__file__).parent.rglob("*.py"):
        if path.parent.name != "layers":
            nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            identifiers = {
                vars(node).get(field) for node in nodes for field in ("id", "attr", "name")
            }
            assert not names & identifiers, path
