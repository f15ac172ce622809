"""The equivalent kernel on a sphere, against evenly spaced samples."""

import numpy as np
import pytest

import widthwise as ww
from tests.inference.helpers import create_circle, create_homogeneous_target, create_target
from widthwise.core.results import compute_rms


def create_icosahedron():
    """Return twelve points that average any polynomial up to degree 5 as the sphere does."""
    corners = np.array([[0, a, b * (1 + 5**0.5) / 2] for a in (1, -1) for b in (1, -1)])
    points = np.vstack([np.roll(corners, shift, axis=1) for shift in range(3)])
    return points / np.linalg.norm(points[0])


@pytest.mark.parametrize(
    ("activation", "bias_var", "points", "rtol"),
    [
        ("square", 0.0, create_icosahedron(), 1e-9),
        ("square", 0.3, create_icosahedron(), 1e-9),
        ("relu", 0.3, create_circle(41), 3e-3),
        ("requ", 0.0, create_circle(21), 1e-3),
    ],
    ids=["square", "square-bias", "relu", "requ"],
)
def test_the_spectrum_and_an_even_sample_agree(activation, bias_var, points, rtol):
    d = points.shape[1]
    net = ww.mlp(1, activation, weight_var=1.3, bias_var=bias_var)
    sphere, function, x = ww.Sphere(d, radius=1.5), create_target(d), 1.5 * points
    x_test = sphere.sample(5)
    spectral = ww.equivalent_kernel(net, sphere, function, n=7, noise=0.2)
    sampled = ww.equivalent_kernel(net, x, function(x), n=7, noise=0.2)
    actual, expected = spectral.correction(x_test), sampled.correction(x_test, method="exact")
    other = create_homogeneous_target(d)
    for value, reference in (
        (spectral.mean(x_test), sampled.mean(x_test)),
        (spectral.discrepancy()(x), sampled.discrepancy()),
        (spectral.discrepancy(other)(x), sampled.discrepancy(other(x))),
        (spectral.parameters, sampled.parameters),
        (actual.linear, expected.linear),
        (actual.cubic, expected.cubic),
    ):
        assert compute_rms(value - reference) < rtol * compute_rms(reference)
    assert compute_rms(actual.mean_error) < rtol * compute_rms(actual.mean)
