"""`Sequential.fit_posterior`: its values, its derivatives and JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from scipy.stats import multivariate_normal

import widthwise as ww
from tests.helpers import draw_normal

pytestmark = pytest.mark.optimised(False)
X, Y, X_TEST = draw_normal(6, 3), draw_normal(6, 2, seed=1), draw_normal(4, 3, seed=2)


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


def assert_equals_dense_solve(post, net, x, x_test, noise, kind="nngp"):
    """Compare each output with NumPy's solve. `noise` broadcasts to the shape of `Y`."""
    train, cross, prior = (
        ww.kernel(net, *inputs, kind=kind) for inputs in ([x], [x_test, x], [x_test])
    )
    marginal, joint = post.predict(x_test), post.predict(x_test, covariance=True)
    covariances = np.broadcast_to(np.atleast_3d(joint.covariance), (*prior.shape, 2))
    log_evidence = 0
    for index, variances in enumerate(np.broadcast_to(noise, Y.shape).T):
        noisy = train + np.diag(variances)
        smoother = np.linalg.solve(noisy, cross.T).T
        covariance = prior - smoother @ cross.T
        log_evidence += multivariate_normal(cov=noisy).logpdf(Y[:, index])
        np.testing.assert_allclose(covariances[..., index], covariance, atol=1e-10)
        for result in (marginal, joint):
            np.testing.assert_allclose(result.mean[:, index], smoother @ Y[:, index], atol=1e-10)
            np.testing.assert_allclose(result.variance[:, index], covariance.diagonal(), atol=1e-10)
    assert post.log_evidence == pytest.approx(log_evidence, rel=1e-10)


@pytest.mark.parametrize(
    ("shape", "kind"), [((), "ntk"), ((6,), "nngp"), ((1, 2), "nngp"), ((6, 2), "nngp")], ids=str
)
def test_the_posterior_equals_a_dense_solve(shape, kind):
    net, noise = ww.mlp(), np.random.default_rng(0).uniform(0.05, 1, shape)
    post = net.fit_posterior(X, Y, noise=noise, kind=kind)
    assert_equals_dense_solve(
        post, net, X, X_TEST, noise[:, None] if shape == (6,) else noise, kind
    )


def test_with_dropout_the_training_inputs_as_test_inputs_are_new_examples():
    net = ww.Sequential(ww.Dense(), ww.ReLU(), ww.Dropout(0.3), ww.Dense())
    post = net.fit_posterior(X, Y, noise=0.1)
    assert_equals_dense_solve(post, net, X, X.copy(), 0.1)
    np.testing.assert_array_equal(post.predict(X).mean, post.predict(X.copy()).mean)


def test_the_padding_of_masked_inputs_has_no_effect_and_no_gradient():
    net, x_test = ww.rnn(), ww.Inputs.from_sequences([draw_normal(k, 2, seed=k) for k in (2, 5)])
    mask = np.arange(3) < np.array([1, 2, 3, 3, 2, 1])[:, None]
    x = ww.Inputs(np.where(mask[..., None], draw_normal(6, 3, 2), np.nan), mask)
    assert_equals_dense_solve(net.fit_posterior(x, Y, noise=0.1), net, x, x_test, 0.1)
    gradient = jax.grad(lambda values: net.fit_posterior(ww.Inputs(values, mask), Y).log_evidence)
    values = np.asarray(jax.jit(gradient)(x.x))
    assert np.isfinite(values).all() and values[mask].all() and not values[~mask].any()


@pytest.mark.parametrize(("activation", "kind"), [("relu", "nngp"), ("erf", "ntk")])
def test_gradients_agree_with_finite_differences(activation, kind):
    # The second argument repeats a training input, has a test point on one, and has a zero input.
    repeated = np.vstack([X[:4], X[:1], 0 * X[:1]]), np.vstack([X_TEST[:3], X[1:2]])
    net, noise = ww.mlp(2, activation, weight_var=1.7, bias_var=0.2), np.linspace(0.1, 0.3, 6)
    unflatten = ravel_pytree((net, X, X_TEST, Y, noise))[1]

    def compute_results(vector):
        net, x, x_test, y, noise = unflatten(vector)
        post = net.fit_posterior(x, y, noise=noise, kind=kind)
        return ravel_pytree((post.log_evidence, post.predict(x_test)))[0]

    evaluate, differentiate = jax.jit(compute_results), jax.jit(jax.jacrev(compute_results))
    for inputs in ((X, X_TEST), repeated):
        vector = np.asarray(ravel_pytree((net, *inputs, Y, noise))[0])
        steps = 1e-5 * np.eye(len(vector))
        expected = np.array([evaluate(vector + s) - evaluate(vector - s) for s in steps]).T / 2e-5
        np.testing.assert_allclose(differentiate(vector), expected, rtol=1e-6, atol=1e-6)


def test_the_second_derivative_of_the_evidence_has_its_closed_form():
    def compute_evidence(noise):
        return ww.mlp().fit_posterior(X, Y, noise=noise).log_evidence

    inverse = np.linalg.inv(ww.kernel(ww.mlp(), X) + 0.2 * np.eye(6))
    expected = np.trace(inverse @ inverse) - np.trace(Y.T @ inverse @ inverse @ inverse @ Y)
    assert jax.jit(jax.hessian(compute_evidence))(0.2) == pytest.approx(expected, rel=1e-10)


def test_a_batch_of_posteriors_passes_through_jit_and_vmap():
    def fit(weight_var, y):
        return ww.mlp(weight_var=weight_var).fit_posterior(X, y, noise=0.1)

    weight_vars = np.array([1.0, 3.0])
    posts = jax.jit(jax.vmap(fit))(weight_vars, Y.T)
    actual = jax.jit(jax.vmap(lambda post: post.predict(X_TEST)))(posts)
    for index, weight_var in enumerate(weight_vars):
        expected = ww.posterior(ww.mlp(weight_var=weight_var), X, Y[:, index], noise=0.1)
        assert posts.log_evidence[index] == pytest.approx(expected.log_evidence, rel=1e-10)
        np.testing.assert_allclose(actual.mean[index], expected.predict(X_TEST).mean)
        np.testing.assert_allclose(actual.variance[index], expected.predict(X_TEST).variance)


def test_the_precision_follows_jax():
    expected = ww.posterior(ww.mlp(), X, Y, noise=0.1).mean(X_TEST)
    with jax.enable_x64(False):
        mean = ww.mlp().fit_posterior(X.tolist(), Y).predict(X_TEST).mean
    assert mean.dtype == jnp.float32
    np.testing.assert_allclose(mean, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y[:5]}, "x has 6 rows but y has 5"),
        ({"y": np.nan * Y}, "y has NaN"),
        ({"x": np.nan * X}, "x has NaN"),
        ({"noise": -0.1}, "noise must not be negative"),
        ({"noise": np.linspace(-1, 1, 6)}, "noise must not be negative"),
        ({"noise": np.ones(2)}, r"shape \(6,\) or \(1, 2\) or \(6, 2\)"),
        ({"noise": 0, "x": np.ones((6, 3))}, "singular in float64"),
        ({"kind": "gp"}, "kind must be one of"),
    ],
)
def test_invalid_arguments_are_rejected(changes, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        ww.mlp().fit_posterior(**{"x": X, "y": Y} | changes)


def test_test_inputs_must_have_the_training_features():
    frame = pd.DataFrame(X, columns=list("abc"))
    post = ww.mlp().fit_posterior(frame, Y)
    with pytest.raises(ww.WidthwiseError, match="Column 1 of x_test is 'b'"):
        post.predict(frame[list("bac")])
    with pytest.raises(ww.WidthwiseError, match=r"has shape \(2,\)"):
        post.predict(X[:, :2])
