"""Reference cases, statistical assertions and independent estimates that several tests use."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import widthwise as ww
from widthwise.core.results import Moments
from widthwise.layers.inputs import concatenate_batches
from widthwise.layers.network import validate_inputs

#: The modules with public names that `widthwise` itself does not export.
PUBLIC_MODULES = [
    "widthwise.sklearn",
    *(f"widthwise.report.{name}" for name in ("plots", "training_plots", "phase_diagram")),
]


class Gain(ww.Layer):
    """A user's layer with default traits."""

    factor: float

    def forward(self, params, x):
        return self.factor * x

    def propagate(self, covariance):
        return covariance.map(lambda moment: self.factor**2 * moment)


def load_reference(name):
    """Return the cases of one file of independent results."""
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())


def parametrize_reference(name, predicate=lambda case: True):
    cases = [case for case in load_reference(name) if predicate(case)]
    ids = [case.get("name") or case["activation"] for case in cases]
    parameters = [pytest.param(case, marks=pytest.mark.default_compiler) for case in cases]
    return pytest.mark.parametrize("case", parameters, ids=ids)


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def assert_within_errors(value, error, expected, expected_error=0.0, sigmas=4):
    scores = (value - np.asarray(expected)) / np.hypot(error, expected_error)
    assert np.abs(scores).max() < sigmas, f"{value} against {expected}: {scores} standard errors"


def run_case(method, case, **options):
    """Run `ww.train` or `ww.sample` on a reference case."""
    net, data = ww.from_description(case["layers"]), (case["x"], case["y"], case["x_test"])
    return method(net, *data, width=case["width"], noise=case["noise"], **options)


def assert_matches_case(run, case):
    assert_within_errors(run.mean, run.mean_error, case["mean"], case["mean_error"])
    assert_within_errors(run.variance, run.variance_error, case["variance"], case["variance_error"])


def estimate_by_importance_sampling(net, x, y, x_test, *, width, noise, draws=200_000, seed=0):
    """Estimate the finite posterior of one output from prior kernels, weighted by evidence."""
    n = len(x)
    joint = concatenate_batches([validate_inputs(net, x), validate_inputs(net, x_test)])
    kernels = ww.empirical_kernel(net, joint, width=width, draws=draws, seed=seed)
    noisy, cross = kernels[:, :n, :n] + noise * np.eye(n), kernels[:, n:, :n]
    inverse = np.linalg.inv(noisy)
    log_weights = -(inverse @ y @ y + np.linalg.slogdet(noisy)[1]) / 2
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    means = cross @ inverse @ y
    variances = np.einsum("sii->si", kernels[:, n:, n:]) - np.sum(cross @ inverse * cross, axis=2)
    moments = [means, variances + (means - weights @ means) ** 2]
    errors = [np.sqrt(weights**2 @ (values - weights @ values) ** 2) for values in moments]
    return Moments(*(weights @ values for values in moments), *errors)


def assert_matches_extrapolation(net, x, y, tests, widths, draws=100_000):
    """Compare the 1/N coefficients at one test point with N × (posterior − GP) at infinite N."""
    correction = ww.posterior(net, x, y, noise=0.3).correction(tests, rtol=0.08)
    truths = [
        estimate_by_importance_sampling(net, x, y, tests, width=N, noise=0.3, draws=draws)
        for N in widths
    ]
    widths = np.array(widths)
    for name in ("mean", "variance"):
        shifts = np.ravel([getattr(t, name) - getattr(correction.limit, name) for t in truths])
        errors = np.ravel([getattr(truth, f"{name}_error") for truth in truths])
        line, covariance = np.polyfit(
            1 / widths, widths * shifts, 1, w=1 / (widths * errors), cov="unscaled"
        )
        value, error = getattr(correction, name)[0], getattr(correction, f"{name}_error")[0]
        assert max(error, np.sqrt(covariance[1, 1])) < 0.15 * abs(value)
        assert_within_errors(value, error, line[1], np.sqrt(covariance[1, 1]), sigmas=3)
    return correction


def mark_unconverged(monkeypatch):
    """Make every run that keeps its networks report that it has not converged."""
    from widthwise.mcmc import api  # Slow to import, and most tests do not need it.

    sample_networks = api.sample_networks

    def sample_unconverged(*arguments, **options):
        run, draws = sample_networks(*arguments, **options)
        monkeypatch.setattr(type(run.diagnostics), "problems", ["R-hat is 2, above 1.05"])
        return replace(run, converged=False), draws

    monkeypatch.setattr(api, "sample_networks", sample_unconverged)
