"""Each channel's effect on the final kernel, against the derivative of the layers' own rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.core.precision import use_precision
from widthwise.corrections.channels import _contract_channels
from widthwise.corrections.sensitivity import (
    PositionSensitivity,
    get_moments,
    pull_back_positions,
    replace_moments,
)
from widthwise.layers.containers import Chain

CONV = ww.Conv((2, 2), padding="same", weight_var=2.0, bias_var=0.1)
BLOCKS = {
    "flattened": (ww.Conv((2, 1), (1, 2)), ww.ReLU(), ww.Flatten()),
    "pooled": (CONV, ww.Erf(), ww.AvgPool((2, 1), 1), CONV, ww.ReLU(), ww.GlobalAvgPool()),
}


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.optimised(False)
def test_the_contraction_is_the_derivative_of_the_kernel(name):
    block, n = Chain(*BLOCKS[name]), 2
    images, phi = draw_normal(3, 3, 2, 4), draw_normal(3, 3, 2, 2, seed=1)
    first, diagonal = draw_normal(3, 3, n, seed=2), draw_normal(3, 1, seed=3)

    def compute_products(values):
        return ww.Covariance.from_inputs(values, values[:n], block.traits.mixes_positions)

    @jax.jit
    def differentiate(channel):
        products = compute_products(images)
        tangent = replace_moments(products, get_moments(compute_products(channel[..., None])))
        change = get_moments(jax.jvp(block.propagate, (products,), (tangent,))[1])
        return sum(map(jnp.multiply, first, change)), (diagonal * change[0])[:, 0]

    with use_precision():
        later = PositionSensitivity(
            ww.Covariance.from_moments(*jnp.array(first)), jnp.array(diagonal)
        )
        sensitivity = pull_back_positions(later, block, jax.jit(compute_products)(images))
        actual = jax.jit(_contract_channels)(sensitivity, phi)
        for index in range(phi.shape[-1]):
            for value, expected in zip(actual, differentiate(phi[..., index]), strict=True):
                np.testing.assert_allclose(np.asarray(value)[..., index], expected, rtol=1e-9)
