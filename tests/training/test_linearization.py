"""The linearised model, and products of the NTK with vectors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import widthwise as ww
from tests.training.helpers import (
    apply_mlp,
    apply_normalized,
    assert_kernels_match,
    average_outputs,
    compute_explicit_ntk,
    create_mlp_problem,
    sample_arrays,
)
from widthwise.core.precision import use_precision
from widthwise.training import jacobian_factors

pytestmark = pytest.mark.optimised(False)
PARAMS, X, X2 = create_mlp_problem()


def test_the_linearised_models_error_is_of_second_order():
    linear = jax.jit(ww.linearize_model(apply_mlp, PARAMS))
    direction, errors = sample_arrays(*map(np.shape, PARAMS), seed=1), []
    with use_precision():
        for step in (1e-3, 1e-4):
            params = [p + step * d for p, d in zip(PARAMS, direction, strict=True)]
            errors.append(float(jnp.abs(linear(params, X) - apply_mlp(params, X)).max()))
    assert errors[0] / errors[1] == pytest.approx(100, rel=0.02)


def test_the_linearised_model_has_a_constant_ntk():
    linear, other = ww.linearize_model(apply_mlp, PARAMS), [3 * array for array in PARAMS]
    expected = average_outputs(compute_explicit_ntk(apply_mlp, PARAMS, X))
    assert_kernels_match(ww.compute_empirical_ntk(linear, other, X), expected)
    with pytest.raises(ww.WidthwiseError, match="linearised at"):
        linear(other[:-1], X)


@pytest.mark.parametrize(
    ("apply", "x2"), [(apply_mlp, None), (apply_mlp, X2), (apply_normalized, None)]
)
def test_a_product_equals_that_of_the_explicit_ntk(apply, x2, monkeypatch):
    monkeypatch.setattr(jacobian_factors, "_MAX_BLOCK_SIZE", 4)
    kernel = compute_explicit_ntk(apply, PARAMS, X, x2)
    (vector,) = sample_arrays((kernel.shape[1], 2))

    def multiply(vector, **options):
        return ww.compute_ntk_vector_product(apply, PARAMS, X, x2, vector=vector, **options)

    assert_kernels_match(multiply(vector, full=True), np.einsum("ijab,jb->ia", kernel, vector))
    assert_kernels_match(multiply(vector), average_outputs(kernel) @ vector)
    assert_kernels_match(multiply(vector[:, 0]), average_outputs(kernel) @ vector[:, 0])
    with pytest.raises(ww.WidthwiseError, match="must have shape"):
        multiply(vector[:, 0], full=True)


def test_a_product_between_two_sets_needs_independent_rows():
    with pytest.raises(ww.WidthwiseError, match="depends on the other rows"):
        ww.compute_ntk_vector_product(apply_normalized, PARAMS, X, X2, vector=np.ones(len(X2)))
