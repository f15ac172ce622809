"""Masks, sequences of unequal length, and custom layers that read the inputs' structure."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal


class NeighborSum(ww.Layer):
    """A user's version of `GraphAggregate`."""

    def forward(self, params, x):
        return x

    def forward_inputs(self, params, inputs):
        return replace(inputs, x=inputs.adjacency @ inputs.x)

    def propagate(self, covariance):
        def mix(moment, first, second):
            return jnp.einsum("ps...,st...,qt...->pq...", first, moment, second)

        return covariance.map_pairs(mix, covariance.left_adjacency, covariance.right_adjacency)


class OneHot(ww.Layer):
    """Encodes the one feature, an index below 5, with a mean square of 1."""

    def forward(self, params, x):
        return 5**0.5 * jax.nn.one_hot(x[:, 0].astype(int), 5, dtype=x.dtype)

    def compute_input_covariance(self, left, right, *, paired=False, ntk=False):
        is_equal = (left.x == right.x.T).astype(left.x.dtype)
        ones = jnp.ones_like(is_equal)
        return ww.Covariance.from_moments(ones[:, :1], is_equal, ones[:1], ntk=ntk)

    def propagate(self, covariance):
        return covariance


DENSE = ww.Dense(weight_var=1.5, bias_var=0.2)
POOLED = ww.Sequential(DENSE, ww.ReLU(), ww.GlobalAvgPool(), ww.Dense())
SEQUENCES, MASK = draw_normal(3, 4, 2), np.arange(4) < np.array([[2], [4], [2]])
RNN = ww.RNN("relu", bias_var=0.2)
SEQUENCE_NETWORKS = {
    "transformer": ww.transformer(1, "relu"),
    "deep-rnn": ww.rnn(2),
    "pooled-rnn": ww.Sequential(RNN, ww.SelfAttention(2.0), ww.GlobalSumPool(), DENSE),
    "conv-rnn": ww.Sequential(ww.Conv((2,), bias_var=0.3), RNN, ww.LastStep(), DENSE),
    "strided-rnn": ww.Sequential(ww.Conv((2,), 2, bias_var=0.3), RNN, ww.LastStep(), DENSE),
    "windows": ww.Sequential(
        ww.Conv((4,), 1, "same", bias_var=0.3), ww.Erf(), ww.AvgPool((2,)), ww.Flatten(), DENSE
    ),
}


def pad_with_nan(rows, mask):
    x = np.full((*mask.shape, rows[0].shape[-1]), np.nan)
    x[mask] = np.concatenate(rows)
    return ww.Inputs(x, mask)


@pytest.mark.parametrize("name", SEQUENCE_NETWORKS)
def test_padding_changes_nothing_wherever_it_is_and_whatever_it_holds(name):
    net, short, long = SEQUENCE_NETWORKS[name], draw_normal(2, 3, 2), draw_normal(1, 5, 2, seed=1)
    mask = np.array([[0, 0, 0, 0, 1, 1, 1], [1, 0, 1, 0, 0, 1, 0], [0, 1, 1, 1, 1, 1, 0]], bool)
    padded = pad_with_nan([*short, *long], mask)
    actual = ww.kernel(net, padded, kind="ntk")
    np.testing.assert_allclose(actual[:2, :2], ww.kernel(net, short, kind="ntk"), rtol=1e-11)
    np.testing.assert_allclose(ww.kernel(net, long, padded, kind="ntk"), actual[2:], rtol=1e-11)
    if name != "windows":  # The number of weights after Flatten depends on the padded length.
        with jax.enable_x64():
            params, apply = net.init(jax.random.key(0), padded, width=8), jax.jit(net.apply)
            np.testing.assert_allclose(apply(params, padded)[:2], apply(params, short), rtol=1e-10)


def test_padding_an_image_changes_nothing():
    layers = ww.Conv((2, 2), bias_var=0.3), ww.ReLU(), ww.SumPool((2, 2)), ww.GlobalAvgPool()
    net, images = ww.Sequential(*layers, DENSE), draw_normal(2, 6, 6, 1)
    mask = np.zeros((2, 6, 6), bool)
    mask[0, :4, :5] = mask[1, 1:5, 1:] = True
    expected = ww.kernel(net, np.stack([images[0, :4, :5], images[1, 1:5, 1:]]))
    np.testing.assert_allclose(ww.kernel(net, ww.Inputs(images, mask)), expected, rtol=1e-12)


def test_a_pool_averages_over_the_valid_positions_of_its_window():
    image, mask = np.array([[[[1.0], [9.0]], [[3.0], [5.0]]]]), np.array([[[1, 0], [1, 1]]])
    net = ww.Sequential(ww.AvgPool((2, 2)), ww.Flatten(), ww.Dense())
    np.testing.assert_allclose(ww.kernel(net, ww.Inputs(image, mask)), [[3.0**2]])


def test_sequences_of_unequal_length_need_no_manual_padding():
    net, short, long = ww.rnn(), draw_normal(2, 3), draw_normal(1, 5, seed=1)
    expected = ww.kernel(net, ww.Inputs.from_sequences([*short, *long]))[:2, 2:]
    np.testing.assert_allclose(ww.kernel(net, short, long), expected, rtol=1e-12)
    np.testing.assert_allclose(net.kernel(short, long), expected, atol=1e-5)


def test_padded_nodes_have_no_edges():
    x, edges = draw_normal(2, 3, 2), np.abs(draw_normal(2, 3, 3, seed=1))
    expected = ww.kernel(ww.gcn(), ww.Inputs(x, adjacency=edges))
    nodes = np.array([0, 2, 3])
    padded_edges = np.full((2, 5, 5), np.nan)
    padded_edges[:, nodes[:, None], nodes] = edges
    padded = pad_with_nan(x, np.tile(np.isin(np.arange(5), nodes), (2, 1)))
    actual = ww.kernel(ww.gcn(), replace(padded, adjacency=padded_edges))
    np.testing.assert_allclose(actual, expected, rtol=1e-12)
    ragged = ww.Inputs.from_sequences([*x, np.ones((5, 2))], [*edges, np.eye(5)])
    np.testing.assert_allclose(ww.kernel(ww.gcn(), ragged)[:2, :2], expected, rtol=1e-12)


@pytest.mark.parametrize("layer", [ww.GraphAggregate(), NeighborSum()])
def test_each_node_reads_its_row_of_an_asymmetric_adjacency(layer):
    adjacency = np.triu(np.ones((3, 4, 4)))
    graphs = ww.Inputs(SEQUENCES, adjacency=adjacency)
    net = ww.Sequential(layer, ww.GlobalSumPool(), ww.Dense())
    features = (adjacency @ SEQUENCES).sum(axis=1) / 2**0.5
    np.testing.assert_allclose(ww.kernel(net, graphs), features @ features.T)
    params = net.init(jax.random.key(0), graphs, width=1)
    np.testing.assert_allclose(net.apply(params, graphs), features @ params[2]["weight"], 1e-5)


def test_the_first_layer_builds_the_input_covariance():
    tokens = np.array([0.0, 3.0, 4.0, 3.0])
    expected = ww.kernel(ww.mlp(), 5**0.5 * np.eye(5)[tokens.astype(int)])
    np.testing.assert_allclose(ww.kernel(ww.Sequential(OneHot(), ww.mlp()), tokens), expected)


def test_a_subclass_of_a_container_keeps_its_own_rules():
    class Doubled(ww.Residual):
        def forward(self, params, x):
            return 2 * super().forward(params, x)

        def propagate(self, covariance):
            return super().propagate(covariance).map(lambda moment: 4 * moment)

    plain, doubled = (
        ww.Sequential(ww.Dense(), block(ww.Dense()), ww.Flatten(), ww.Dense())
        for block in (ww.Residual, Doubled)
    )
    np.testing.assert_allclose(ww.kernel(doubled, SEQUENCES), 4 * ww.kernel(plain, SEQUENCES))
    params = plain.init(jax.random.key(0), SEQUENCES, width=8)
    expected = 2 * jax.jit(plain.apply)(params, SEQUENCES)
    np.testing.assert_allclose(jax.jit(doubled.apply)(params, SEQUENCES), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("net", "inputs", "message"),
    [
        (POOLED, ww.Inputs(SEQUENCES, MASK[:, :3]), r"x.mask has shape \(3, 3\).*\(3, 4\)"),
        (POOLED, ww.Inputs(SEQUENCES, MASK & MASK[:, -1:]), "no valid position in row 0"),
        (POOLED, ww.Inputs(SEQUENCES, 0.5 * MASK), "only True"),
        (POOLED, ww.Inputs(SEQUENCES, adjacency=np.ones((4, 4))), r"adjacency.*\(3, 4, 4\)"),
        (ww.mlp(), ww.Inputs(SEQUENCES, MASK), "needs inputs with positions"),
        (POOLED, ww.Inputs(np.where(MASK[..., None], np.nan, SEQUENCES), MASK), "NaN.*row 0"),
        (POOLED, [[1.0, 2.0], [3.0]], "from_sequences"),
        (
            ww.Sequential(DENSE, ww.Concat(ww.Flatten(), ww.GlobalSumPool()), DENSE),
            ww.Inputs(SEQUENCES, MASK),
            "flattens masked",
        ),
        (ww.gcn(), SEQUENCES, r"Layer 2 \(GraphAggregate\).*no adjacency"),
        (ww.cnn(1, size=(3,), padding="valid"), ww.Inputs(SEQUENCES, MASK), r"\(2,\).*larger than"),
        (ww.cnn(1, size=(3,), padding="circular"), ww.Inputs(SEQUENCES, MASK), "padded length"),
        (
            ww.Sequential(ww.ConvTranspose((2,)), POOLED),
            ww.Inputs(SEQUENCES, MASK),
            r"Layer 1 \(ConvTranspose\).*support masks",
        ),
    ],
)
def test_structure_that_would_be_ignored_or_misread_is_refused(net, inputs, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        ww.kernel(net, inputs)


def test_every_length_must_fit_the_windows_as_it_would_without_padding():
    net = ww.cnn(1, size=(3,), padding="valid", pooled=True)
    for compute in (partial(ww.kernel, net), net.kernel):
        for inputs in [(SEQUENCES, SEQUENCES[:, :2]), (ww.Inputs(SEQUENCES, MASK),)]:
            with pytest.raises(ww.WidthwiseError, match=r"\(2,\).*larger than"):
                compute(*inputs)
    net = ww.Sequential(ww.Sum(ww.Conv((3,), 2), ww.Conv((2,), 2)), POOLED)
    with pytest.raises(ww.WidthwiseError, match=r"\(4,\).*must be equal"):
        ww.kernel(net, ww.Inputs.from_sequences(np.ones(length) for length in (3, 4, 5)))


def test_a_masked_sequence_of_scalars_needs_no_channel_axis():
    expected = ww.kernel(POOLED, ww.Inputs(SEQUENCES[..., :1], MASK))
    np.testing.assert_allclose(ww.kernel(POOLED, ww.Inputs(SEQUENCES[..., 0], MASK)), expected)


def test_the_covariance_across_time_refuses_a_mask():
    net = ww.Sequential(ww.GlobalAvgPool(), ww.resnet(2))
    with pytest.raises(ww.WidthwiseError, match="without a mask"):
        ww.time_covariance(net, ww.Inputs(SEQUENCES, MASK), times=[1])


def test_two_sets_must_both_have_an_adjacency():
    with pytest.raises(ww.WidthwiseError, match="Only one"):
        ww.kernel(ww.gcn(), ww.Inputs(SEQUENCES, adjacency=np.ones((3, 4, 4))), SEQUENCES)


def test_structure_is_never_dropped_by_a_conversion():
    with pytest.raises(ww.WidthwiseError, match="structure would be lost"):
        ww.posterior(POOLED, SEQUENCES, ww.Inputs(SEQUENCES, MASK), noise=0.1)
