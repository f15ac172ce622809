"""A kernel's spectrum on the sphere, and quadratic targets."""

import numpy as np
import pytest

import widthwise as ww
from tests.inference.helpers import SQUARE, create_circle


@pytest.mark.parametrize("d", [2, 16, 784])
def test_the_quadratic_kernel_has_its_known_spectrum(d):
    # The kernel is 1 + 2 t², and t² has the mean 1/d.
    spectrum = ww.sphere_spectrum(SQUARE, ww.Sphere(d))
    expected = [1 + 2 / d, 0, 4 / (d * (d + 2)), 0, 0]
    np.testing.assert_allclose(spectrum.eigenvalues[:5], expected, atol=1e-13)
    assert spectrum.multiplicities[:3].tolist() == [1, d, d * (d + 1) // 2 - 1]
    assert spectrum.parameters(n=1e9, noise=1) == pytest.approx(d * (d + 1) / 2, rel=1e-3)


@pytest.mark.parametrize("net", [ww.mlp(3), ww.resnet(4)], ids=["deep", "resnet"])
def test_on_a_circle_the_spectrum_is_that_of_the_matrix(net):
    spectrum, x = ww.sphere_spectrum(net, ww.Sphere(2, radius=2)), 2 * create_circle(400)
    repeated = np.repeat(spectrum.eigenvalues[:9], spectrum.multiplicities[:9].astype(int))
    values = np.linalg.eigvalsh(ww.kernel(net, x))[::-1] / len(x)
    np.testing.assert_allclose(np.sort(repeated)[::-1][:9], values[:9], rtol=1e-5)
    expected = np.sum(values / (values + 1e-3))
    assert spectrum.parameters(n=100, noise=0.1) == pytest.approx(expected, rel=1e-3)


def test_a_kernel_that_is_not_rotation_invariant_is_rejected():
    net = ww.Sequential(ww.Conv((2,)), ww.ReLU(), ww.Flatten(), ww.Dense())
    with pytest.raises(ww.WidthwiseError, match="more than the angle"):
        ww.sphere_spectrum(net, ww.Sphere(5))


def test_a_target_needs_a_square_matrix():
    with pytest.raises(ww.WidthwiseError, match="must be square"):
        ww.QuadraticTarget(np.ones((2, 3)))
