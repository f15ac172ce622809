"""Skip connections: exact kernels, and the compositions that have no rule."""

import dataclasses

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import Gain, draw_normal
from tests.layers.helpers import CustomBlock

pytestmark = pytest.mark.optimised(False)

DENSE = ww.Dense(weight_var=1.2, bias_var=0.1)
BRANCH = (ww.ReLU(), DENSE)


def test_a_nested_residual_adds_its_input_twice():
    x, dense = draw_normal(3, 4), ww.Dense()
    net = ww.Sequential(dense, ww.Residual(ww.Residual(ww.ReLU(), dense)), dense)
    np.testing.assert_allclose(ww.kernel(net, x).diagonal(), (4 + 1 / 2) * np.mean(x**2, axis=1))


def test_a_skip_connection_in_a_shared_field_has_the_linear_networks_covariance():
    # With h ← h + β (h + W h), the state after k steps is Σⱼ C(k, j) (1 + β)ᵏ⁻ʲ βʲ Wʲ h(0), and
    # the terms Wʲ h(0) are independent. Between steps it is linear in time.
    x, step = draw_normal(3, 4), 0.5
    block = ww.ResNet(ww.Residual(ww.Dense()), depth=3, time=3 * step)
    states = [np.polynomial.Polynomial([1 + step, step]) ** k for k in range(4)]
    states = [states[0], 0.6 * states[1] + 0.4 * states[2], states[3]]
    terms = np.array([np.pad(state.coef, (0, 3 - state.degree())) for state in states])
    net = ww.Sequential(ww.Dense(), block, ww.Dense())
    covariance = ww.time_covariance(net, x, times=[0, 1.4 * step, 3 * step])
    np.testing.assert_allclose(
        covariance, np.multiply.outer(terms @ terms.T, x @ x.T / 4), rtol=1e-12
    )


def test_a_skip_connection_in_an_odes_field_follows_the_bessel_solution():
    x = draw_normal(3, 4)
    net = ww.Sequential(ww.Dense(), ww.NeuralODE(ww.Residual(ww.Dense()), time=1.5), ww.Dense())
    np.testing.assert_allclose(ww.kernel(net, x), np.exp(3) * np.i0(3) * x @ x.T / 4, rtol=1e-6)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (ww.Residual(ww.Residual(*BRANCH), ww.ReLU()), "dependent terms"),
        (ww.Residual(ww.LayerNorm(), ww.Residual(*BRANCH)), "dependent terms"),
        (ww.Residual(Gain(2.0), ww.Residual(*BRANCH)), "dependent terms"),
        (ww.Residual(CustomBlock()), "dependent terms"),
        (ww.ResNet(ww.Residual(*BRANCH), ww.Residual(*BRANCH), depth=2), "whole vector field"),
        (ww.ResNet(ww.ResNet(*BRANCH, depth=2), depth=2), "whole vector field"),
        (ww.ResNet(ww.Sequential(DENSE, ww.ReLU()), depth=2), "ends with an activation"),
        (ww.NeuralODE(ww.Residual(*BRANCH), shared=False), "Use a ResNet"),
    ],
    ids=range(8),
)
def test_a_sum_of_dependent_terms_without_a_rule_is_refused(block, message):
    with pytest.raises(ww.WidthwiseError, match=f"Layer 2 .*{message}"):
        ww.kernel(ww.Sequential(DENSE, block, DENSE), draw_normal(2, 3))


class WithoutTangentKernel(ww.Layer):
    def forward(self, params, x):
        return x

    def propagate(self, covariance):
        return dataclasses.replace(covariance, ntk=None)


class WithoutWidths(WithoutTangentKernel):
    @property
    def traits(self):
        return ww.Traits(rank=2)

    def parameters(self, shape, widths):
        return (), (widths[0],)


@pytest.mark.parametrize("mixes_positions", [False, True])
def test_a_rule_that_drops_the_tangent_kernel_is_refused(mixes_positions):
    class Declared(WithoutTangentKernel):
        @property
        def traits(self):
            return ww.Traits(mixes_positions=mixes_positions)

    net = ww.Sequential(ww.Dense(), Declared(), ww.Flatten(), ww.Dense())
    for shape in [(2, 3), (2, 3, 3)]:
        with pytest.raises(ww.WidthwiseError, match=r"Declared\.propagate must.*ntk"):
            ww.kernel(net, np.ones(shape), kind="ntk")


def test_errors_in_a_custom_layer_name_the_layer():
    net = ww.Sequential(ww.Dense(), WithoutWidths(), ww.Dense())
    with pytest.raises(ww.WidthwiseError, match=r"Layer 2 .*needs 2 spatial axes.*has 0"):
        ww.kernel(net, np.ones((2, 3)))
    with pytest.raises(IndexError, match=r"Raised in layer 2 \(WithoutWidths\)"):
        net.parameters((3,), [4, 1])
