"""Every claim of every experiment can hold and can fail.

Each `make_*(agrees)` returns synthetic results that agree with all of an experiment's claims, or
contradict all of them.
"""

import pytest

from tests.experiments.helpers import make_precise
from widthwise.experiments import EXPERIMENTS
from widthwise.experiments.verdicts import FAILS, HOLDS, UNRESOLVED, combine_verdicts


def make_rows(key, values, **columns):
    """Return one row for each value of `key`, with each column's function of that value."""
    return [
        {key: value, "mixed": True} | {name: make_precise(f(value)) for name, f in columns.items()}
        for value in values
    ]


def make_learning_curves(agrees):
    functions = {
        "rmse": lambda n: 1 / (1 + n / 30) if agrees else n,
        "correction": lambda n: n / (1 + (n / 300) ** 2) if agrees else 1,
    }
    large = functions if agrees else {"rmse": lambda n: 1, "correction": lambda n: 1}
    curve = {
        "drawn": make_rows("n", (2, 8, 256), **functions),
        "large": make_rows("n", (256, 1e5, 1e6), **large),
    }
    return {"curves": [{"dimension": 16, "noise": 1} | curve]}


def make_training_trace(agrees):
    ratio = make_precise(0.05 if agrees else 2)
    distances = {"distance_to_gp": ratio, "distance_to_target": make_precise(1)}
    return distances | {"time_ratios": [ratio, ratio], "mixed": True}


def make_error_against_width(agrees, min_width=100):
    measured = make_rows(
        "width",
        (32, 512, 1024, 2048),
        gp=lambda w: w**-2 if agrees else 1 / w,
        corrected=lambda w: 2000 * w**-4 if agrees else 1e-2,
        variance_gp=lambda w: 1,
        variance_corrected=lambda w: 0.5 if agrees else 2,
        variance_paper=lambda w: 0.5 if agrees else 2,
    )
    return {key: [row | {"min_width": min_width} for row in measured] for key in ("square", "relu")}


def make_nngp_not_ntk(agrees):
    functions = {"nngp": lambda w: 0.1, "ntk": lambda w: 1, "ridge": lambda w: 1 if agrees else 0.1}
    return dict.fromkeys(("square", "relu"), make_rows("width", (128, 512), **functions))


def make_learning_rate(agrees):
    def make_runs(scale, unstable_width=None):
        series = make_rows("width", (16, 64), gp=lambda w: scale / w)
        return [row | {"diverged": row["width"] == unstable_width} for row in series]

    return {
        "runs": [make_runs(1, 64 if agrees else 16), make_runs(1), make_runs(1 if agrees else 3)]
    }


def make_cnn_channels(agrees, min_width=4):
    runs = make_rows(
        "channels",
        (4, 16, 64),
        gp=lambda c: c**-2 if agrees else 1,
        corrected=lambda c: c**-4 if agrees else 2,
        projection=lambda c: 1 if agrees else -1,
        excess_loss=lambda c: 8 / c**2 - 1 / c if agrees else 1 / c,
    )
    correction = {"resolved": True, "loss_coefficient": make_precise(-1 if agrees else 1)}
    rows = [row | {"min_width": min_width, "core_seconds": 100.0} for row in runs]
    return {"runs": rows, "correction": correction | {"core_seconds": 10.0}}


def make_cnn_against_lcn(agrees):
    def make_network(variance, cumulant, computed):
        runs = make_rows("channels", (2, 8, 32), variance=lambda c: variance, cumulant=cumulant)
        return {"kernel": [[variance]], "cumulant": make_precise(computed), "runs": runs}

    if agrees:
        return {
            "cnn": make_network(1, lambda c: 2 / c, 2),
            "lcn": make_network(1, lambda c: 1 / c, 1),
        }
    return {
        "cnn": make_network(1, lambda c: 2 if c < 32 else 0.5, 2),
        "lcn": make_network(2, lambda c: 1, 1),
    }


def make_ode_gaussian(agrees):
    statistics = {
        "p_value": 0.5 if agrees else 1e-5,
        "excess_kurtosis": make_precise(0.01 if agrees else 1),
        "dependence": make_precise(0.01 if agrees else 0.3),
        "computed_over_simulated": make_precise(1 if agrees else 1.3),
        "likeness_to_inputs": make_precise(0.95 if agrees else 0.1),
    }
    variances = {"ode": 1 if agrees else 2, "shared": 1, "independent": 0.5 if agrees else 1}
    return {
        kind: statistics | {"variance": make_precise(value)} for kind, value in variances.items()
    }


def make_ode_convergence(agrees):
    near, far = (lambda w: 0.01, lambda w: 0.5)[:: 1 if agrees else -1]
    functions = {
        "error": lambda w: w**-0.5 if agrees else 1,
        "excess_kurtosis": lambda w: 10 * far(w),
    }
    growth = {"fixed": 10, "scaled": 1} if agrees else {"fixed": 1, "scaled": 10}
    return {
        "depths": [64],
        "shared": [make_rows("width", (8, 512), average_from_ode=near, **functions)],
        "independent": [make_rows("width", [512], average_from_ode=far, average_from_shallow=near)],
        "euler": {"slope": make_precise(-1 if agrees else -0.5)},
        "growth": [{"time": 1, "fixed": 1, "scaled": 1}, {"time": 4} | growth],
    }


def make_ode_eigenvalues(agrees):
    def make_sweep(*values):
        return [{"finite": make_precise(value), "limit": value} for value in values]

    flat, rising = make_sweep(1, 1), make_sweep(1, 5)
    shared, independent = (rising, flat) if agrees else (flat, rising)
    return {
        "width": {"shared": make_sweep(2, 3), "independent": flat if agrees else make_sweep(0, 5)},
        "depth": {"shared": shared},
        "time": {"ode": shared, "shared": shared, "independent": independent},
        "antipodal": float(agrees),
    }


def make_ode_mnist(agrees, leads=None):
    leads = leads or ((4, 1) if agrees else (5, 5))
    networks = make_rows("width", (0, 1), lead=lambda index: leads[index])
    difference = make_precise(1 if agrees else -5)
    return {"average_lead": difference, "gain_with_width": difference, "networks": networks}


SYNTHETIC_RESULTS = {
    "learning-curves": make_learning_curves,
    "training-trace": make_training_trace,
    "error-against-width": make_error_against_width,
    "nngp-not-ntk": make_nngp_not_ntk,
    "ergodicity": lambda agrees: {"slope": make_precise(-1 if agrees else -0.5), "mixed": True},
    "learning-rate": make_learning_rate,
    "cnn-learning-rate": lambda agrees: {
        "runs": make_rows("k", (1, 2, 4), gp=lambda k: agrees or k)
    },
    "cnn-few-images": make_cnn_channels,
    "cnn-more-images": make_cnn_channels,
    "cnn-against-lcn": make_cnn_against_lcn,
    "ode-gaussian": make_ode_gaussian,
    "ode-convergence": make_ode_convergence,
    "ode-eigenvalues": make_ode_eigenvalues,
    "ode-mnist": make_ode_mnist,
}


def evaluate_claims(name, results):
    return list(EXPERIMENTS[name].get_scales()[0].evaluate_claims(results))


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_claim_can_hold_and_can_fail(name):
    agreeing, opposing = (evaluate_claims(name, SYNTHETIC_RESULTS[name](a)) for a in (True, False))
    for first, second in zip(agreeing, opposing, strict=True):
        # Here the Neural ODE paper's text contradicts its own theorem.
        expected = (FAILS, HOLDS) if "visibly larger" in first.claim else (HOLDS, FAILS)
        assert (first.verdict, second.verdict) == expected, first.claim
    assert combine_verdicts(opposing) == FAILS


@pytest.mark.parametrize("agrees", [True, False])
def test_the_slope_is_unresolved_for_cnns_below_min_width(agrees):
    slope = evaluate_claims("cnn-few-images", make_cnn_channels(agrees, min_width=100))[0]
    assert slope.verdict == UNRESOLVED


def test_a_claim_about_a_limit_does_not_fail_at_small_sizes():
    slope = evaluate_claims("error-against-width", make_error_against_width(False, 200))[0]
    assert slope.verdict == UNRESOLVED and "2,000" in slope.note
    assert evaluate_claims("ode-mnist", make_ode_mnist(False, (9, 5)))[-1].verdict == UNRESOLVED
    falling = make_rows("width", (64, 256), nngp=lambda w: 128 / w, ntk=bool, ridge=bool)
    claims = evaluate_claims("nngp-not-ntk", {"square": falling, "relu": falling})
    assert [(claim.value, claim.verdict) for claim in claims] == [(0.5, UNRESOLVED)] * 2


def test_the_cost_of_a_cnns_limit_grows_as_the_square_of_its_channels():
    slope, *_, accuracy = evaluate_claims("cnn-few-images", make_cnn_channels(False, 160))
    assert slope.verdict == accuracy.verdict == UNRESOLVED
    # Both need 640 channels, and the slope also 1,280. The run at 64 took 100 s, partly overhead.
    assert 0.5 < accuracy.extrapolated_core_seconds / (100 * 10**2) < 1
    assert slope.extrapolated_core_seconds == pytest.approx(
        5 * accuracy.extrapolated_core_seconds, rel=0.05
    )
