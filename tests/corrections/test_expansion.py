"""The choice between the exact and the Monte Carlo routes."""

from types import SimpleNamespace

import numpy as np
import pytest

import widthwise as ww
from tests.corrections.helpers import build_degenerate_inputs
from tests.helpers import assert_within_errors, draw_normal
from widthwise.corrections.expansion import create_route
from widthwise.corrections.route import CorrectionProblem

X_TEST = draw_normal(50, 8, seed=1)


@pytest.fixture(scope="module")
def posterior():
    """Return a posterior for which the exact route is cheaper only at a small `rtol`."""
    x = draw_normal(40, 8)
    return ww.posterior(ww.mlp(), x, x[:, 0] * x[:, 1], noise=0.1)


@pytest.fixture(scope="module")
def accurate_correction(posterior):
    return posterior.correction(X_TEST, rtol=1e-3)


@pytest.mark.parametrize(
    ("net", "expected"),
    [
        (ww.mlp(1, "square"), ["QuadraticRoute", "LayerwiseRoute"]),
        (ww.mlp(1, "relu"), ["EnumerationRoute", "LayerwiseRoute"]),
        (ww.mlp(1, "erf"), ["NoneType", "LayerwiseRoute"]),
        (ww.mlp(2, "relu"), ["NoneType", "LayerwiseRoute"]),
        (ww.resnet(2), ["NoneType", "WholeNetworkRoute"]),
    ],
)
def test_each_network_gets_its_most_specific_routes(net, expected):
    process = SimpleNamespace(weights=np.zeros((2, 1)))
    problem = CorrectionProblem(net, draw_normal(2, 3), process, kernel=None)
    routes = [create_route(problem, method) for method in ("exact", "monte-carlo")]
    assert [type(route).__name__ for route in routes] == expected


def test_auto_takes_the_cheaper_route(posterior, accurate_correction):
    assert accurate_correction.method == "exact"
    assert posterior.correction(X_TEST, rtol=0.5).method == "monte-carlo"
    assert posterior.correction(X_TEST, rtol=1e-3, max_seconds=0.01).method == "monte-carlo"


def test_standard_errors_match_the_distance_from_the_exact_result(posterior, accurate_correction):
    runs = [posterior.correction(X_TEST, samples=100_000, seed=seed) for seed in range(12)]
    for name in ("mean", "variance"):
        expected = getattr(accurate_correction, name)
        scores = [(getattr(run, name) - expected) / getattr(run, f"{name}_error") for run in runs]
        assert 0.75 < np.sqrt(np.mean(np.square(scores))) < 1.3


@pytest.mark.optimised(False)
def test_rounding_on_a_nearly_singular_kernel_is_reported_and_avoided():
    x, y, x_test = draw_normal(10, 5), draw_normal(10, seed=1), draw_normal(5, 5, seed=2)
    x[1] = x[0]
    merged_y = np.append(y[:2].mean(), y[2:])
    expected = ww.posterior(ww.mlp(), x[1:], merged_y, noise=1e-7).correction(
        x_test, method="exact"
    )
    post = ww.posterior(ww.mlp(), x, y, noise=1e-7)
    forced, chosen = post.correction(x_test, method="exact"), post.correction(x_test)
    assert chosen.method == "monte-carlo"
    for result in (forced, chosen):
        assert_within_errors(result.mean, result.mean_error, expected.mean)
        assert_within_errors(result.variance, result.variance_error, expected.variance)


@pytest.mark.parametrize(
    ("net", "n", "options", "message"),
    [
        (ww.mlp(2), 9, {}, "one hidden Dense layer"),
        (ww.mlp(1, "erf"), 9, {}, "Square, ReLU or ThresholdPower"),
        (ww.mlp(), 9, {"samples": 100}, "draws no samples. Omit samples=100"),
        (ww.mlp(), 9, {"max_seconds": 1e-6}, "exceeded max_seconds=1e-06"),
        (ww.mlp(), 1000, {}, "1,000 training and 5 test points needs .* multiplications"),
    ],
)
@pytest.mark.optimised(False)
def test_impossible_exact_requests_raise_errors(net, n, options, message):
    x, x_test = build_degenerate_inputs(n, 5, seed=5)
    post = ww.posterior(net, x, draw_normal(n), noise=0.1)
    with pytest.raises(ww.WidthwiseError, match=message):
        post.correction(x_test, method="exact", **options)


@pytest.mark.parametrize("net", [ww.mlp(0), ww.Sequential(ww.Flatten(), ww.Dense())])
@pytest.mark.optimised(False)
def test_a_network_without_hidden_layers_has_no_correction(net):
    correction = ww.posterior(net, draw_normal(5, 3), draw_normal(5), noise=0.2).correction(
        draw_normal(2, 3)
    )
    assert not correction.mean.any() and not correction.variance.any()
    np.testing.assert_array_equal(correction.at(8).mean, correction.limit.mean)
