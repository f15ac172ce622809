"""Accuracy at every width: `predict(width=)` and raw first order, against long sampler runs."""

import numpy as np
from harness import Row, measure

import widthwise as ww

# The arguments of `ww.mlp`, the numbers of training points and outputs, and the noise.
PROBLEMS = [
    ({"depth": 1}, 20, 1, 0.1),
    ({"depth": 1, "activation": "erf"}, 10, 4, 0.02),
    ({"depth": 1, "activation": "square", "weight_var": 0.6}, 30, 2, 1.0),
    ({"depth": 2, "activation": "gelu"}, 8, 1, 0.2),
    ({"depth": 3}, 6, 2, 0.1),
]
WIDTHS = {1: (8, 24, 64, 160, 400, 1024, 4096), 2: (8, 16, 40, 100, 256), 3: (8, 16, 40, 100, 200)}


def evaluate_cases():
    """Yield the accuracy of the predictions for each problem and width."""
    for seed, (network, n, outputs, noise) in enumerate(PROBLEMS):
        net, rng = ww.mlp(**network), np.random.default_rng(seed)
        x, x_test = np.split(rng.standard_normal((n + 30, 5)), [n])
        y = 1.5 * np.sin(x @ rng.standard_normal((5, outputs)) / 2)
        posterior = ww.posterior(net, x, y, noise=noise)
        correction = posterior.correction(x_test)
        for width in WIDTHS[net.depth]:
            options = {"width": width, "noise": noise, "rtol": 1e-4, "max_seconds": 8, "seed": 1}
            reference = ww.sample(net, x, y, x_test, **options)
            prediction = posterior.predict(x_test, width=width)
            gp, predicted, first_order = (
                ww.distance(reference, p)
                for p in (correction.limit, prediction, correction.at(width))
            )
            # `ww.distance` subtracts the prediction's own sampling error, which should count here.
            excess = predicted.value + np.mean(prediction.mean_error**2) - gp.value
            yield {
                "excess": excess / np.hypot(gp.error, predicted.error),
                "min_variance": prediction.variance.min(),
                "relative_width": width / correction.min_width,
                "is_improved": first_order.value < gp.value,
                "is_resolved": gp.resolved and reference.converged,
            }


def prepare_cases():
    def call():
        cases = list(evaluate_cases())
        return {key: [case[key] for case in cases] for key in cases[0]}

    return call


def generate_rows(options):
    columns = measure(prepare_cases, 0).result
    count, excess = len(columns["excess"]), columns["excess"].max()
    min_variance = columns["min_variance"].min()
    yield Row(
        f"`predict(width=)` on {count} problems, N = 8 to 4,096: worst excess over the GP",
        f"{excess:+.1f} standard errors; minimum variance {min_variance:.1g}",
        "the sampler",
        None,
        "≤ 3",
        excess <= 3 and min_variance >= 0,
    )
    widths, is_improved = (
        columns[key][columns["is_resolved"]] for key in ("relative_width", "is_improved")
    )
    last_worse = widths[~is_improved].max(initial=0)
    yield Row(
        "Raw first order against the GP there, by width / `min_width`",
        f"better from {widths[is_improved].min():.2g}, last worse at {last_worse:.2g}",
        "the sampler",
        None,
        "always better from 4",
        last_worse < 4,
    )
