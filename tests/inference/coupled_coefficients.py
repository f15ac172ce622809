"""The 1/N coefficients of three networks with coupled units, from finite networks alone.

Each is the limit of N × (finite posterior − GP), extrapolated linearly in 1/N from importance
sampling at four widths. `python -m tests.inference.coupled_coefficients` computes them again.
"""

from typing import NamedTuple

import numpy as np

import widthwise as ww
from tests.helpers import draw_normal, estimate_by_importance_sampling

X, Y = draw_normal(3, 4), np.array([2.5, -2.0, 1.5])
X_TEST = -2 * X[1:2] + draw_normal(1, 4, seed=2)


class CoupledCase(NamedTuple):
    layer: ww.Layer
    widths: tuple[int, ...]
    mean: ww.Measured
    variance: ww.Measured

    @property
    def net(self):
        dense = ww.Dense(weight_var=2.0, bias_var=0.1)
        return ww.Sequential(dense, self.layer, ww.ReLU(), dense)


CASES = {
    "layernorm": CoupledCase(
        ww.LayerNorm(), (8, 12, 18, 32), ww.Measured(2.492, 0.0679), ww.Measured(0.4225, 0.0483)
    ),
    "residual": CoupledCase(
        ww.Residual(ww.ReLU(), ww.Dense(weight_var=0.7)),
        (16, 24, 36, 64),
        ww.Measured(7.427, 0.502),
        ww.Measured(39.93, 2.69),
    ),
    "ode": CoupledCase(
        ww.NeuralODE(ww.Erf(), ww.Dense(), steps=1),
        (12, 18, 28, 48),
        ww.Measured(10.75, 0.367),
        ww.Measured(30.85, 1.59),
    ),
}


def print_coefficients(name, case):
    limit = ww.posterior(case.net, X, Y, noise=0.3).predict(X_TEST)
    finite = [
        estimate_by_importance_sampling(
            case.net, X, Y, X_TEST, width=width, noise=0.3, draws=100_000
        )
        for width in case.widths
    ]
    widths = np.array(case.widths)
    for moment in ("mean", "variance"):
        shifts = np.ravel([getattr(one, moment) - getattr(limit, moment) for one in finite])
        errors = np.ravel([getattr(one, f"{moment}_error") for one in finite])
        line, covariance = np.polyfit(
            1 / widths, widths * shifts, 1, w=1 / (widths * errors), cov="unscaled"
        )
        print(f"{name} {moment}: {line[1]:.4g} ± {np.sqrt(covariance[1, 1]):.3g}")


if __name__ == "__main__":
    for name, case in CASES.items():
        print_coefficients(name, case)
