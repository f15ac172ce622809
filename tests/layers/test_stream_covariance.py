"""Shared weights: the NTK, and streams with positions."""

import itertools

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal, parametrize_reference
from widthwise.core.resources import limit_resources

pytestmark = pytest.mark.optimised(False)

WEIGHT_VAR, BIAS_VAR = 1.5, 0.2
DENSE = ww.Dense(weight_var=WEIGHT_VAR, bias_var=BIAS_VAR)
CONV = ww.Conv((2,), padding="circular", weight_var=WEIGHT_VAR, bias_var=BIAS_VAR)


def compute_erf_moments(a, c, b):
    """Return E φφ and E φ′φ′."""
    determinant = (1 + 2 * a) * (1 + 2 * b)
    product = 2 / np.pi * np.arcsin(2 * c / np.sqrt(determinant))
    return product, 4 / np.pi / np.sqrt(determinant - 4 * c * c)


def extrapolate_resnets(compute_kernel, depth):
    """Return the limit of infinite depth, with an error of third order in 1 / `depth`."""
    first, second, third = (compute_kernel(factor * depth) for factor in (1, 2, 4))
    return (first - 6 * second + 8 * third) / 3


@parametrize_reference("shared-weights", lambda case: "preset" in case)
def test_reference_kernels(case):
    net = getattr(ww, case["preset"])(**case["arguments"])
    for kind in ("nngp", "ntk"):
        kernel = ww.kernel(net, case["x"], kind=kind)
        np.testing.assert_allclose(kernel, case[kind], rtol=case["rtol"])


def test_the_ntk_of_a_kinked_field_with_a_drift_is_accurate_for_nearly_parallel_inputs():
    x = np.array([[1.0, 0.0], [2.0, 0.0], [1.0, 0.05], [0.0, 1.0], [0.0, 0.0]])

    def compute_ntk(block_class, **options):
        block = block_class(ww.Residual(ww.ReLU(), DENSE), time=1.2, **options)
        return ww.kernel(ww.Sequential(DENSE, block, ww.ReLU(), DENSE), x, kind="ntk")

    expected = extrapolate_resnets(lambda depth: compute_ntk(ww.ResNet, depth=depth), 200)
    np.testing.assert_allclose(compute_ntk(ww.NeuralODE, panels=2), expected, rtol=2e-6)


def test_a_chaotic_stream_keeps_the_ntk_of_equal_and_opposite_inputs():
    depth, step, x = 200, 0.2, draw_normal(1, 3)
    # The recursions for one input, in which each variance is C[l, l] itself.
    covariance, ntk = np.full((2, depth + 1, depth + 1), np.mean(x**2))

    def compute_sin_moments(index):
        mean_variance, c = np.diag(covariance)[list(index)].mean(), covariance[index]
        near, far = np.exp(c - mean_variance) / 2, np.exp(-c - mean_variance) / 2
        return near - far, near - far + (near + far) * ntk[index]

    for i, j in zip(*np.tril_indices(depth), strict=True):
        for moment, slope in zip((covariance, ntk), compute_sin_moments((i, j)), strict=True):
            known = moment[i, j + 1] + moment[i + 1, j] - moment[i, j]
            moment[i + 1, j + 1] = moment[j + 1, i + 1] = known + 4 * step**2 * slope
    expected = compute_sin_moments((depth, depth))[1]
    assert expected > 1e16
    net = ww.resnet(depth, depth * step, "sin", weight_var=4)
    kernel = ww.kernel(net, x, [x[0], -x[0]], kind="ntk")
    np.testing.assert_allclose(kernel[0], [expected, -expected], rtol=1e-8)


def compute_sequence_resnet_kernels(x, depth, step):
    """Return the NNGP and the NTK between all positions of all inputs after Erf, as (n, p, n, p).

    The network is Dense, and `depth` steps of the field (Erf, CONV). The NTK comes from the
    backward recursion, which the library does not use.
    """
    size = x.shape[0] * x.shape[1]
    shifted = np.roll(np.arange(size).reshape(x.shape[:2]), -1, axis=1).ravel()
    rows = x.reshape(size, -1)
    start = WEIGHT_VAR * rows @ rows.T / x.shape[-1] + BIAS_VAR
    covariance = np.tile(start, (depth + 1, depth + 1, 1, 1))

    def compute_moments(i, j):
        a, b = np.diag(covariance[i, i]), np.diag(covariance[j, j])
        return compute_erf_moments(a[:, None], covariance[i, j], b)

    def convolve(moment):
        return WEIGHT_VAR * step**2 * (moment + moment[np.ix_(shifted, shifted)]) / 2

    steps = sorted(itertools.product(range(depth), repeat=2), key=max)
    sources = {}
    for i, j in steps:
        sources[i, j] = convolve(compute_moments(i, j)[0]) + step**2 * BIAS_VAR
        covariance[i + 1 :, j + 1 :] += sources[i, j]
    nngp, derivative = compute_moments(depth, depth)
    # The sensitivity of each output entry to each entry of the field's output at two steps.
    final = np.diag(derivative.ravel()).reshape(size**2, size, size)
    sensitivity = np.tile(final, (depth + 1, depth + 1, 1, 1, 1))
    unshifted, ntk = np.argsort(shifted), np.zeros(size**2)
    for i, j in reversed(steps):
        later = sensitivity[i + 1, j + 1]
        ntk += np.tensordot(later, sources[i, j])
        pulled = WEIGHT_VAR * step**2 * (later + later[:, unshifted][:, :, unshifted]) / 2
        sensitivity[: i + 1, : j + 1] += pulled * compute_moments(i, j)[1]
    ntk += np.tensordot(sensitivity[0, 0], start)
    return [kernel.reshape(x.shape[:2] * 2) for kernel in (nngp, ntk)]


@pytest.mark.parametrize(
    ("depth", "readout", "subscripts", "term_count"),
    [
        (5, ww.Flatten(), "ipjp->ij", 3),
        (5, ww.GlobalAvgPool(), "ipjq->ij", 9),
        (2, ww.GlobalAvgPool(), "ipjq->ij", 9),
    ],
    ids=["flattened", "pooled", "image-evaluator"],
)
def test_a_convolutional_resnet_follows_the_explicit_recursion(
    depth, readout, subscripts, term_count
):
    x, block = draw_normal(3, 3, 2), ww.ResNet(ww.Erf(), CONV, depth=depth, time=1.5)
    net = ww.Sequential(DENSE, block, ww.Erf(), readout, ww.Dense())
    kernels = compute_sequence_resnet_kernels(x, depth, 1.5 / depth)
    nngp, ntk = (np.einsum(subscripts, kernel) / term_count for kernel in kernels)
    np.testing.assert_allclose(ww.kernel(net, x, kind="ntk"), nngp + ntk, rtol=1e-11)


def test_a_convolutional_ode_is_the_limit_of_resnets():
    x = draw_normal(2, 3, 2)

    def compute_ntk(block_class, **options):
        block = block_class(ww.ReLU(), CONV, **options)
        net = ww.Sequential(DENSE, block, ww.ReLU(), ww.GlobalAvgPool(), DENSE)
        return ww.kernel(net, x, kind="ntk")

    expected = extrapolate_resnets(lambda depth: compute_ntk(ww.ResNet, depth=depth), 32)
    np.testing.assert_allclose(compute_ntk(ww.NeuralODE), expected, rtol=1e-5)


def test_masks_and_adjacency_reach_the_field():
    # One step has no weights to share, so the rule for independent weights is a reference.
    mask, adjacency = np.tri(3, dtype=bool), draw_normal(3, 3, 3, seed=1)
    x = ww.Inputs(draw_normal(3, 3, 2), mask, adjacency)
    field = ww.Erf(), ww.GraphAggregate(), ww.SelfAttention()
    kernels = (
        ww.kernel(ww.Sequential(DENSE, block, ww.GlobalAvgPool(), DENSE), x, kind="ntk")
        for block in (ww.ResNet(*field, depth=1), ww.Residual(*field))
    )
    np.testing.assert_allclose(*kernels, rtol=1e-11)


def test_a_stream_that_cannot_fit_in_memory_is_refused():
    block = ww.NeuralODE(ww.ReLU(), ww.Conv((3, 3), padding="same"))
    net = ww.Sequential(DENSE, block, ww.GlobalAvgPool(), DENSE)
    with (
        limit_resources(4 * 10**9),
        pytest.raises(ww.WidthwiseError, match=r"across time.*\(32, 32\) needs .* GB.*Flatten"),
    ):
        ww.kernel(net, np.ones((2, 32, 32, 3)))


def test_the_covariance_across_time_of_images_is_refused():
    net = ww.Sequential(DENSE, ww.ResNet(ww.Erf(), CONV, depth=2), ww.Flatten(), DENSE)
    with pytest.raises(ww.WidthwiseError, match="stream without positions"):
        ww.time_covariance(net, np.ones((2, 3, 2)), times=[0.5])


def test_a_sum_in_the_field_may_not_hide_an_inner_skip_connection():
    inner = ww.Residual(ww.Erf(), DENSE)
    net = ww.Sequential(DENSE, ww.ResNet(ww.Sum([inner, inner], DENSE), depth=2), DENSE)
    with pytest.raises(ww.WidthwiseError, match="must span the whole vector field"):
        ww.kernel(net, np.ones((2, 3)))
