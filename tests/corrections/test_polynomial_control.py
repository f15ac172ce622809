"""The polynomial control variate, against sampled units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import widthwise as ww
from tests.corrections.helpers import assert_moments_agree
from tests.helpers import assert_within_errors, draw_normal
from widthwise.core.precision import use_precision
from widthwise.core.results import compute_rms
from widthwise.corrections import dense_units, layerwise
from widthwise.corrections.polynomial_control import QuadraticForm, fit_control


class ShiftedSquare(ww.Pointwise):
    """z² + z³, whose odd part is not linear."""

    def function(self, x):
        return x**2 + x**3

    def product(self, a, c, b):
        return a * b + 2 * c**2 + 9 * a * b * c + 6 * c**3


@pytest.mark.parametrize(
    ("activation", "has_odd_part"),
    [(ww.ReLU(), True), (ww.GELU(), True), (ww.Erf(), False), (ShiftedSquare(), False)],
    ids=["relu", "gelu", "erf", "cubic"],
)
@pytest.mark.optimised(False)
def test_the_exact_covariances_match_sampled_units(activation, has_odd_part):
    factor, n = 0.3 * draw_normal(5, 3) + 0.4, 4
    factor[1], factor[2] = factor[0], 0
    matrix, variances = draw_normal(n, n, seed=1), np.sum(factor**2, axis=1, keepdims=True)
    normals = draw_normal(3, 400_000, seed=2)
    with use_precision():
        form = QuadraticForm(jnp.array(matrix @ matrix.T), jnp.array(draw_normal(n, 1, seed=3)))
        inputs = ww.Covariance(factor @ factor[:n].T, variances, variances[:n].T, gaussian=True)
        control, response = jax.jit(fit_control)(form, factor, activation, inputs)
        phi = activation.function(jnp.array(factor @ normals))
        q, values, phi = map(
            np.array, (control.evaluate(jnp.array(normals)), form.evaluate(phi), phi)
        )
        variance = float(control.variance)

    def assert_mean(samples, expected):
        error = samples.std(axis=-1) / samples.shape[-1] ** 0.5 + 1e-12
        assert_within_errors(samples.mean(axis=-1), error, expected)

    assert np.any(np.abs(np.asarray(control.odd_coefficients)) > 1e-9) == has_odd_part
    assert_mean(q * phi[:, None] * phi[:n], response.cross)
    assert_mean(q * phi**2, np.asarray(response.left)[:, 0])
    # q is an orthogonal projection of the form.
    assert_mean(q**2, variance)
    assert_mean(q * values, variance)


@pytest.mark.optimised(False)
def test_the_control_and_float32_change_only_the_errors(monkeypatch):
    # Inputs with a common component switch a unit on or off together, as images do.
    points, y = draw_normal(44, 12) + 1, 0.3 * draw_normal(40, 2, seed=1)

    def compute_correction():
        post = ww.posterior(ww.mlp(2), points[:40], y, noise=0.01)
        return post.correction(points[40:], samples=2**18)

    with monkeypatch.context() as patch:
        patch.setattr(dense_units, "MIN_POINTS_FOR_CONTROL", 0)
        controlled = compute_correction()
    monkeypatch.setattr(layerwise, "_MAX_FLOAT32_CONDITION", 0)
    plain = compute_correction()
    for terms in zip(controlled.by_layer, plain.by_layer, strict=True):
        assert_moments_agree(*terms)
    errors = [compute_rms(each.by_layer[-1].variance_error) for each in (controlled, plain)]
    assert errors[0] < 0.7 * errors[1]
    assert compute_rms(plain.mean_error) < 0.1 * compute_rms(plain.mean)
