"""Masks, graphs, tokens and dropout in posteriors, stores, tuning and the finite network."""

import json

import jax
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import (
    assert_matches_case,
    assert_within_errors,
    draw_normal,
    estimate_by_importance_sampling,
)
from widthwise.core.archive import open_archive
from widthwise.gp import cholesky
from widthwise.inference.ensemble import Members
from widthwise.inference.hidden_kernels import _compute_inputs, _compute_limit
from widthwise.inference.tuning import compute_evidence_gradient
from widthwise.kernels import matrix, tiling
from widthwise.layers.inputs import concatenate_batches
from widthwise.layers.network import validate_inputs
from widthwise.layers.static_analysis import list_hyperparameter_names

pytestmark = pytest.mark.optimised(False)
LENGTHS, Y = [3, 1, 2, 3, 2, 4, 2], draw_normal(5, seed=9)
SEQUENCES = [draw_normal(length, 2, seed=index) for index, length in enumerate(LENGTHS)]
EDGES = [draw_normal(length, length, seed=index) > 0 for index, length in enumerate(LENGTHS)]
TOKENS = [(sequence[:, 0] * 2).astype(int) % 5 for sequence in SEQUENCES]
ATTENTION = ww.Sequential(
    *(ww.Embedding(5), ww.PositionalEmbedding(), ww.SelfAttention(2.0, bias_var=0.1)),
    *(ww.Erf(), ww.GlobalAvgPool(), ww.Dense()),
)
BRANCHES = ww.Sequential(
    ww.Sum(ww.Dense(), [ww.Dense(), ww.GraphAggregate(normalize=True)]),
    ww.Product(ww.Erf(), [ww.Dense(bias_var=0.5), ww.Erf()]),
    ww.Concat(ww.GlobalSumPool(), ww.LastStep()),
    ww.Dense(),
)
#: Each network with the arguments of `Inputs.from_sequences`. The last two rows are test points.
FAMILIES = {
    "rnn": (ww.rnn(), [SEQUENCES]),
    "attention": (ATTENTION, [TOKENS]),
    "graph": (ww.gcn(1), [SEQUENCES, EDGES]),
    "branches": (BRANCHES, [SEQUENCES, EDGES]),
}
DROPOUT = ww.Sequential(ww.Dense(bias_var=0.1), ww.ReLU(), ww.Dropout(0.3), ww.Dense())
#: Row 5 repeats row 1, and the first test point repeats both.
X, X_TEST = draw_normal(5, 3)[[0, 1, 2, 3, 4, 1]], draw_normal(6, 3)[[1, 5]]
X_TARGETS = draw_normal(6, seed=1)


def select_rows(name, rows):
    """Return these rows of a family's inputs, padded to their own greatest length."""
    return ww.Inputs.from_sequences(*(values[rows] for values in FAMILIES[name][1]))


def split_family(name):
    return FAMILIES[name][0], select_rows(name, slice(5)), select_rows(name, slice(5, 7))


def assert_matches_joint_kernel(post, x_test, joint, atol=1e-9):
    """Compare with the dense solution from the kernel of the training and then the test points."""
    n = len(post.y)
    smoother = np.linalg.solve(joint[:n, :n] + post.noise * np.eye(n), joint[:n, n:]).T
    covariance = joint[n:, n:] - smoother @ joint[:n, n:]
    prediction = post.predict(x_test, covariance=True)
    np.testing.assert_allclose(prediction.mean, smoother @ post.y, atol=atol)
    np.testing.assert_allclose(prediction.variance, covariance.diagonal(), atol=atol)
    np.testing.assert_allclose(prediction.covariance, covariance, atol=atol)


@pytest.mark.parametrize("name", FAMILIES)
def test_files_stores_and_added_points_keep_the_structure(name, tmp_path, monkeypatch):
    net, x, x_test = split_family(name)
    joint = ww.kernel(net, select_rows(name, slice(7)))
    ww.posterior(net, x, Y, noise=0.1).save(tmp_path / "post")
    with open_archive(tmp_path / "post", "posterior", 3) as archive:
        assert archive.version == 3
    assert_matches_joint_kernel(ww.load(tmp_path / "post"), x_test, joint)
    first = ww.posterior(net, select_rows(name, slice(1, 3)), Y[1:3], noise=0.1)
    extended = first.add_points(x[np.array([0, 3, 4])], Y[[0, 3, 4]])
    order = [1, 2, 0, 3, 4, 5, 6]
    assert_matches_joint_kernel(extended, x_test, joint[np.ix_(order, order)])

    # The first store lacks the longer test points. The second pads the training points to them.
    post = ww.posterior(ww.store_kernel(net, x, path=tmp_path / "train"), x, Y, noise=0.1)
    assert_matches_joint_kernel(post, x_test, joint)
    stored = ww.store_kernel(net, x, x_test, path=tmp_path / "both", chunk=3)
    assert json.loads((tmp_path / "both/zarr.json").read_text())["attributes"]["version"] == 2
    np.testing.assert_allclose(ww.kernel(net, stored.inputs()[0]), np.asarray(stored), atol=1e-12)
    expected = post.predict(x_test)
    monkeypatch.setattr(matrix.KernelPlan, "assemble", None)
    actual = ww.posterior(ww.open_kernel(tmp_path / "both"), x, Y, noise=0.1).predict(x_test)
    np.testing.assert_allclose([actual.mean, actual.variance], [expected.mean, expected.variance])


def test_a_store_or_checkpoint_refuses_another_mask_or_adjacency(tmp_path):
    net, x, _ = split_family("graph")
    # The added position holds zeros, so that only the mask tells it from padding.
    others = ww.Inputs(x.x, x.mask | True, x.adjacency), ww.Inputs(x.x, x.mask, x.adjacency.mT)
    stored = ww.store_kernel(net, x, path=tmp_path / "store")
    options = {"width": 4, "noise": 0.3, "chains": 1, "checkpoint": tmp_path / "run"}
    ww.train(net, x, Y, x[:1], steps=16, step_size=1e-3, **options)
    assert ww.train(net, x, Y, x[:1], steps=4096, step_size=1e-3, **options).steps >= 4096
    for other in others:
        with pytest.raises(ww.WidthwiseError, match="other inputs"):
            ww.store_kernel(net, other, path=tmp_path / "store")
        with pytest.raises(ww.WidthwiseError, match="other inputs"):
            ww.posterior(stored, other, Y, noise=0.1)
        with pytest.raises(ww.WidthwiseError, match="another network, data"):
            ww.train(net, other, Y, x[:1], steps=16, step_size=1e-3, **options)


@pytest.mark.parametrize(("name", "leaf"), [("rnn", "input_var"), ("attention", "score_scale")])
def test_tuning_fits_the_new_hyperparameters_unless_they_are_fixed(name, leaf):
    net, x, _ = split_family(name)
    index = list_hyperparameter_names(net).index(leaf)
    tuned, kept = (ww.tune(net, x, Y, noise=0.1, fixed=fixed) for fixed in ([], [leaf]))
    values = [jax.tree.leaves(each)[index] for each in (net, kept.net, tuned.net)]
    assert values[0] == values[1] != values[2]
    expected = ww.posterior(tuned.net, x, Y, noise=0.1).log_evidence
    assert tuned.log_evidence == pytest.approx(expected, abs=1e-8)


@pytest.mark.optimised(True)
def test_the_sampler_matches_importance_sampling_with_longer_test_sequences():
    net, x, x_test = split_family("attention")
    expected = estimate_by_importance_sampling(net, x, Y, x_test, width=8, noise=0.3, draws=50_000)
    post = ww.posterior(net, x, Y, noise=0.3)
    prediction = post.predict(x_test, width=8, covariance=True, rtol=0.03)
    assert prediction.method == "sampler"
    assert_matches_case(prediction, vars(expected))


def test_branches_on_graphs_have_one_finite_posterior_by_every_method():
    net, x, x_test = split_family("branches")
    options = {"width": 8, "noise": 0.3}
    expected = estimate_by_importance_sampling(net, x, Y, x_test, **options, draws=50_000)
    for method in (ww.sample, ww.train):
        assert_matches_case(method(net, x, Y, x_test, **options, rtol=0.05), vars(expected))
    # Larger targets give a shift that is well resolved.
    y = 1.5 * Y
    expected = estimate_by_importance_sampling(net, x, y, x_test, width=48, noise=0.3, draws=40_000)
    correction = ww.posterior(net, x, y, noise=0.3).correction(x_test, rtol=0.15)
    shift, error = 48 * (expected.mean - correction.limit.mean), 48 * expected.mean_error
    assert np.abs(shift / np.hypot(error, correction.mean_error)).max() > 5
    assert_within_errors(correction.mean, correction.mean_error, shift, error)


def test_sampled_hidden_kernels_are_normalised_like_their_limits():
    net, x, _ = split_family("rnn")
    x = validate_inputs(net, x)
    hidden = net.init(jax.random.key(0), x, width=512)[:-1]
    members = jax.tree.map(lambda leaf: np.asarray(leaf)[None], Members(net, hidden, 0.1))
    steps = np.asarray(_compute_inputs(members, x, (1,))[0][0])
    expected = _compute_limit(net, 1, x, (512,))
    np.testing.assert_allclose(steps @ steps.T / steps.shape[1], expected, atol=0.08)


def test_learning_curves_and_prior_draws_take_masks():
    net, x, x_test = split_family("rnn")
    expected = ww.posterior(net, x, Y, noise=0.1).mean(x_test)
    for method in ("draws", "equivalent-kernel"):
        options = {"sizes": [5], "method": method, "draws": 2, "correction": False}
        curve = ww.learning_curve(net, x, Y, x_test, Y[:2], noise=0.1, **options)
        np.testing.assert_allclose(curve.mean.value[0], expected, atol=1e-9)
    np.testing.assert_allclose(
        np.cov(ww.draw_prior(net, x, 50_000).T), ww.kernel(net, x), atol=0.02
    )


@pytest.mark.parametrize("route", ["tiles", "disk", "added", "store", "float32"])
def test_dropout_reaches_only_the_diagonal(route, monkeypatch, tmp_path):
    # With one hidden layer, dropout only divides each example's own variance by 1 − rate.
    joint = ww.kernel(ww.Sequential(*DROPOUT.layers[:2], ww.Dense()), np.r_[X, X_TEST])
    joint[np.diag_indices(8)] /= 0.7
    monkeypatch.setattr(cholesky, "MAX_BLOCK_SIZE", 4)
    monkeypatch.setattr(matrix, "MAX_CHUNK_SIDE", 4)
    options = {"dtype": "float32"} if route == "float32" else {}
    if route == "disk":
        plan = cholesky.FactorizationPlan(4, [range(1), range(1, 2)], 1024)
        monkeypatch.setattr(cholesky, "plan_factorization", lambda *_: plan)
    if route == "store":
        options = {"kernel": ww.store_kernel(DROPOUT, X, X_TEST, path=tmp_path / "k", chunk=4)}
        np.testing.assert_allclose(options["kernel"].test_block(), joint[6:, :6], atol=1e-12)
    count = 3 if route == "added" else 6
    post = ww.posterior(DROPOUT, X[:count], X_TARGETS[:count], noise=0.1, **options)
    post = post.add_points(X[3:], X_TARGETS[3:]) if route == "added" else post
    assert post.y.dtype == options.get("dtype", "float64")
    assert_matches_joint_kernel(post, X_TEST, joint, 1e-4 if route == "float32" else 1e-9)
    np.testing.assert_allclose(post.mean(post.x)[1], post.mean(X_TEST)[0], atol=1e-5)


def test_a_cluster_keeps_examples_and_masks_apart(monkeypatch, tmp_path):
    net, x, x_test = split_family("rnn")
    net = ww.Sequential(*net.layers[:-1], ww.Dropout(0.3), net.readout)
    x = x[np.array([0, 1, 2, 0, 4])]
    expected = ww.kernel(net, concatenate_batches([x, x_test]))
    assert expected[0, 0] > 1.2 * expected[0, 3]
    monkeypatch.setattr(tiling, "choose_chunk_side", lambda *_: 2)
    with ww.cluster(workers=1):
        assert_matches_joint_kernel(ww.posterior(net, x, Y, noise=0.1), x_test, expected)
        stored = ww.store_kernel(net, x, path=tmp_path / "store", chunk=2)
    np.testing.assert_allclose(np.asarray(stored), expected[:5, :5], atol=1e-12)


def test_tuning_keeps_the_rate_of_dropout_and_has_its_gradient():
    def compute_evidence(bias_var):
        net = ww.Sequential(ww.Dense(bias_var=bias_var), *DROPOUT.layers[1:])
        return ww.posterior(net, X, X_TARGETS, noise=0.1).log_evidence

    gradient = compute_evidence_gradient(DROPOUT, X, X_TARGETS[:, None], 0.1, 0.0)
    assert gradient.value == pytest.approx(compute_evidence(0.1), abs=1e-9)
    expected = (compute_evidence(0.1 + 1e-5) - compute_evidence(0.1 - 1e-5)) / 2e-5
    assert gradient.leaf_gradients[1] == pytest.approx(expected, rel=1e-4)
    assert ww.tune(DROPOUT, X, X_TARGETS).net.layers[2].rate == 0.3


def test_what_has_no_meaning_with_dropout_is_refused():
    post, data = ww.posterior(DROPOUT, X, X_TARGETS, noise=0.1), (DROPOUT, X, X_TARGETS, X_TEST)
    for call in (
        lambda: post.correction(X_TEST),
        lambda: post.predict(X_TEST, width=10**6),
        lambda: post.draw(X_TEST, width=8),
        lambda: post.estimate_log_evidence(width=8),
        lambda: post.estimate_required_width(X_TEST),
        lambda: ww.sample(*data, width=8, noise=0.1),
        lambda: ww.train(*data, width=8, noise=0.1),
        lambda: ww.compare(*data, widths=[8], noise=0.1),
        lambda: ww.equivalent_kernel(*data[:3], n=5, noise=0.1),
    ):
        with pytest.raises(ww.WidthwiseError, match="dropout"):
            call()
