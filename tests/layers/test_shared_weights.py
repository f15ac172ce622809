"""ResNets and Neural ODEs."""

import jax
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import i0

import widthwise as ww
from tests.helpers import (
    assert_within_errors,
    draw_normal,
    estimate_by_importance_sampling,
    parametrize_reference,
)
from widthwise.core.precision import use_precision
from widthwise.layers.shared_weights import refine_solvers

pytestmark = pytest.mark.optimised(False)

X = draw_normal(4, 3)
DENSE = ww.Dense(weight_var=1.5, bias_var=0.2)
TWO_LAYERS = (DENSE, ww.Erf(), DENSE)


def build_network(block):
    return ww.Sequential(DENSE, block, ww.ReLU(), DENSE)


@parametrize_reference("neural-odes")
def test_reference_kernels(case):
    options = {k: case[k] for k in ("activation", "time", "input_var", "weight_var", "readout_var")}
    for depth in (1, 7):
        kernel = ww.kernel(ww.resnet(depth, **options), case["x"])
        np.testing.assert_allclose(kernel, case[f"resnet_depth_{depth}"], rtol=1e-9)
    kernel = ww.kernel(ww.neural_ode(**options), case["x"])
    np.testing.assert_allclose(kernel, case["neural_ode"], rtol=1e-6)


@pytest.mark.parametrize("time", [1.3, 12.0])
def test_the_identity_activation_follows_the_bessel_solution(time):
    net, times = ww.neural_ode(time, "identity", weight_var=1.44), np.array([0, 0.3, 1]) * time
    start, growth = X @ X.T / 3, i0(2 * 1.2 * np.sqrt(np.outer(times, times)))
    np.testing.assert_allclose(ww.kernel(net, X), start * growth[-1, -1], rtol=1e-6)
    covariance = ww.time_covariance(net, X, X[:3], times=times)
    np.testing.assert_allclose(covariance, np.multiply.outer(growth, start[:, :3]), rtol=1e-6)


@pytest.mark.optimised(True)
def test_a_long_relu_ode_is_refined_to_its_tolerance():
    net = ww.neural_ode(5.0, weight_var=2.0, bias_var=0.3)
    first, second, third = (
        ww.kernel(ww.resnet(depth, 5.0, weight_var=2.0, bias_var=0.3), X)
        for depth in (512, 1024, 2048)
    )
    np.testing.assert_allclose(ww.kernel(net, X), (first - 6 * second + 8 * third) / 3, rtol=3e-5)
    finer = refine_solvers(refine_solvers(refine_solvers(net)))
    np.testing.assert_allclose(ww.kernel(net, X), ww.kernel(finer, X), rtol=1e-6)


@pytest.mark.parametrize(
    "block",
    [
        ww.ResNet(ww.ReLU(), DENSE, depth=3, time=1.5),
        ww.ResNet(ww.ReLU(), DENSE, depth=3, time=1.5, shared=False),
        ww.ResNet(ww.ReLU(), DENSE, depth=3, time=1.5, shared=False, scaling="sqrt"),
        ww.ResNet(*TWO_LAYERS, depth=3),
        ww.ResNet(*TWO_LAYERS, depth=3, shared=False),
        ww.NeuralODE(ww.GELU(), DENSE, steps=3),
        ww.NeuralODE(*TWO_LAYERS, steps=3),
        ww.NeuralODE(ww.ReLU(), DENSE, shared=False),
    ],
    ids=lambda block: f"{type(block).__name__}-{len(block.layers)}-{block.shared}-{block.scaling}",
)
@pytest.mark.default_compiler
def test_sampled_networks_converge_to_the_kernel(block):
    net = build_network(block)
    kernel, wide = ww.kernel(net, X), ww.empirical_kernel(net, X, width=256, draws=400)
    error = wide.std(axis=0) / 20
    assert error.max() < 0.02 * kernel.max()
    assert_within_errors(wide.mean(axis=0), error, kernel, kernel / 256)
    narrow = ww.empirical_kernel(net, X, width=64, draws=400)
    assert np.mean((narrow - kernel) ** 2) / np.mean((wide - kernel) ** 2) == pytest.approx(
        4, rel=0.35
    )
    assert ww.from_description(ww.describe(net)) == net


@pytest.mark.optimised(True)
def test_outputs_at_initialization_are_independent_with_the_kernels_covariance():
    net = ww.resnet(4)
    outputs = ww.initial_outputs(net, X, width=128, draws=4000, outputs=2)
    products = np.einsum("sia,sjb->sabij", outputs, outputs)
    expected = np.multiply.outer(np.eye(2), ww.kernel(net, X))
    assert_within_errors(products.mean(axis=0), products.std(axis=0) / np.sqrt(4000), expected)


@pytest.mark.parametrize("options", [{}, {"shared": False, "scaling": "sqrt"}, {"shared": False}])
def test_the_resnets_kernel_approaches_the_odes_at_first_order(options):
    options = options | {"time": 1.5, "bias_var": 0.1}
    limit = ww.kernel(ww.neural_ode(**options), X)
    errors = [
        np.abs(ww.kernel(ww.resnet(depth, **options), X) - limit).max() for depth in (64, 256)
    ]
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.05)


def test_the_finite_resnet_approaches_the_finite_ode_at_first_order():
    with use_precision():
        ode = ww.neural_ode(1.5, "tanh")
        params = jax.jit(lambda: ode.init(jax.random.key(0), X, width=16))()
        limit = np.asarray(jax.jit(lambda p: ode.apply(p, X))(params))
        resnets = [ww.resnet(depth, 1.5, "tanh") for depth in (64, 256)]
        outputs = jax.jit(lambda p: [net.apply(p, X) for net in resnets])(params)
        errors = np.abs(np.array(outputs) - limit).max(axis=(1, 2))
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.05)
    u, w, v = (np.asarray(p["weight"]) for p in (params[0], params[1][1], params[3]))
    solution = solve_ivp(
        lambda _, h: np.tanh(h) @ w / 4, (0, 1.5), X[0] @ u / 3**0.5, rtol=1e-10, atol=1e-10
    )
    np.testing.assert_allclose(limit[0], np.tanh(solution.y[:, -1]) @ v / 4, atol=1e-5)


def test_independent_weights_have_the_tangent_kernel_of_unrolled_blocks():
    scaled = ww.Dense(weight_var=1.5 / 4, bias_var=0.2 / 4)
    unrolled = ww.Sequential(*[ww.Residual(ww.ReLU(), scaled)] * 2)
    looped = ww.ResNet(ww.ReLU(), DENSE, depth=2, shared=False)
    np.testing.assert_allclose(
        *(ww.kernel(build_network(b), X, kind="ntk") for b in (looped, unrolled))
    )


def test_the_kernel_is_singular_only_for_a_polynomial_or_for_opposite_inputs():
    x = draw_normal(30, 3)
    for net in (ww.neural_ode(), ww.neural_ode(1.0, "erf"), ww.resnet(7)):
        spectrum = ww.spectrum(ww.kernel(net, x))
        assert spectrum.smallest > 1e-9
        assert spectrum.condition_number == pytest.approx(
            np.linalg.cond(ww.kernel(net, x)), rel=1e-4
        )
    polynomial = ww.kernel(ww.neural_ode(1.3, "identity"), x)
    antipodal = ww.kernel(ww.neural_ode(1.0, "erf"), np.concatenate([X, -X]))
    assert (
        ww.spectrum(polynomial).condition_number
        == ww.spectrum(antipodal).condition_number
        == np.inf
    )


@pytest.mark.parametrize(
    "net",
    [ww.neural_ode(bias_var=0.1), ww.resnet(3, 1.2, "erf", bias_var=0.1)],
    ids=["ode", "resnet"],
)
def test_gradients_agree_with_finite_differences(net):
    @jax.jit
    def compute_total(net, x):
        return (net.kernel(x) * draw_normal(4, 4, seed=3)).sum()

    with use_precision():
        slopes = jax.device_get(jax.tree.leaves(jax.jit(jax.grad(compute_total, (0, 1)))(net, X)))
        leaves, tree = jax.tree.flatten((net, X))
        for index, (leaf, slope) in enumerate(zip(leaves, slopes, strict=True)):
            step = 1e-6 * (draw_normal(*X.shape, seed=4) if leaf is X else 1)
            perturbed = ([*leaves[:index], leaf + s, *leaves[index + 1 :]] for s in (step, -step))
            above, below = (
                compute_total(*jax.tree.unflatten(tree, each)).item() for each in perturbed
            )
            np.testing.assert_allclose(np.sum(slope * step), (above - below) / 2, rtol=1e-5)


@pytest.mark.parametrize(
    "block",
    [ww.ResNet(ww.Erf(), DENSE, depth=3), ww.NeuralODE(ww.Erf(), DENSE, steps=1)],
    ids=["resnet", "ode"],
)
def test_training_and_sampling_match_importance_sampling(block):
    net, data = build_network(block), (X[:3], draw_normal(3, seed=1), X[3:])
    expected = estimate_by_importance_sampling(net, *data, width=3, noise=0.5, draws=50_000)
    for method, rtol in ((ww.sample, 0.02), (ww.train, 0.05)):
        run = method(net, *data, width=3, noise=0.5, rtol=rtol, chains=2)
        assert_within_errors(run.mean, run.mean_error, expected.mean, expected.mean_error)
        assert_within_errors(
            run.variance, run.variance_error, expected.variance, expected.variance_error
        )


def test_gradient_descent_fits_the_data():
    x = draw_normal(40, 3)
    y = np.sin(x[:, :2])
    for batch_size in (None, 16):
        result = ww.descend(ww.neural_ode(), x, y, x, width=24, steps=150, batch_size=batch_size)
        assert np.mean((result.outputs - y) ** 2) < 0.03 * np.mean(y**2)
        assert len(result.losses) == 150


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ww.kernel(ww.neural_ode(3.0, "square"), X), "blows up"),
        (lambda: ww.initial_outputs(ww.neural_ode(9.0, "square"), 5 * X, width=8), "blows up"),
        (lambda: ww.kernel(ww.neural_ode(1e4), X), "overflows"),
        (lambda: ww.kernel(ww.resnet(50, weight_var=1e300), X), "overflows"),
        (lambda: ww.neural_ode(-1.0), "time must not be negative"),
        (lambda: ww.resnet(10**6), "depth must be at most"),
        (lambda: ww.resnet(scaling="sqrt"), "shared=False"),
        (lambda: ww.NeuralODE(DENSE, ww.ReLU()), "must end with a layer that has weights"),
        (lambda: ww.time_covariance(ww.mlp(), X, times=[0]), "has 0"),
        (lambda: ww.time_covariance(ww.resnet(), X, times=[2]), "between 0 and 1"),
        (lambda: ww.spectrum(X), "not symmetric"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        call()
