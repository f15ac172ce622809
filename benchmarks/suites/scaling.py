"""Time and peak memory when one size grows tenfold, against the algorithm's complexity."""

import data
from harness import Row, measure
from suites.langevin import prepare_langevin

import widthwise as ww

BASE_SIZES = {"n": 600, "n_test": 600, "depth": 3, "outputs": 3}
# The exponent of each size in the leading term of the cost.
EXPONENTS = {"n": 3, "n_test": 1, "depth": 1, "outputs": 1}
# The factor by which timing noise may exceed the target.
NOISE_ALLOWANCE = 1.3


def prepare_prediction(n, n_test, depth, outputs):
    (x, y), x_test = (
        data.make_regression_data(n, outputs),
        data.make_regression_data(n_test, seed=1)[0],
    )
    return lambda: ww.posterior(ww.mlp(depth), x, y, noise=0.1).predict(x_test).mean[0]


def create_scaling_row(label, base, scaled, exponent):
    ratio, maximum = scaled.warm_seconds / base.warm_seconds, 10**exponent
    measured, reference = (f"{t.warm_seconds:.3g} s, {t.peak_gb:.2f} GB" for t in (scaled, base))
    meets_target = ratio <= NOISE_ALLOWANCE * maximum
    return Row(label, measured, f"base size {reference}", ratio, f"≤ {maximum:,}×", meets_target)


def generate_rows(options):
    base = measure(prepare_prediction, 2, **BASE_SIZES)
    for name, size in BASE_SIZES.items():
        scaled = measure(prepare_prediction, 1, **BASE_SIZES | {name: 10 * size})
        label = f"Fit and predict, {name} = {size} × 10"
        yield create_scaling_row(label, base, scaled, EXPONENTS[name])
    base, scaled = (
        measure(prepare_langevin, 1, width=200, steps=steps, chains=4) for steps in (8192, 81_920)
    )
    yield create_scaling_row("Training, steps = 8,192 × 10", base, scaled, 1)
