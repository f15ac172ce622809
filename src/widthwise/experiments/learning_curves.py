"""The GP's error and the size of the correction, against the number of training points."""

from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import widthwise as ww
from widthwise.core.cost_model import COMPILATION_FLOPS
from widthwise.experiments import plotting
from widthwise.experiments.plotting import COLORS, GRAY, label_axes, plot_loglog, plot_power_law
from widthwise.experiments.runner import Experiment, ExperimentContext
from widthwise.experiments.statistics import Results, compute_ratio, fit_slope, get_column
from widthwise.experiments.verdicts import MARGIN, ClaimResults, evaluate_claim

_QUANTITIES = {"rmse": "the GP's RMS error", "correction": "the mean's coefficient of 1/N (RMS)"}
_EQUIVALENT_KERNEL_SIZES = tuple(4**power for power in range(4, 12))


@dataclass(frozen=True)
class LearningCurvesExperiment(Experiment):
    """Learning curves of a quadratic target, from drawn training sets and the equivalent kernel.

    Attributes:
        dimensions: The input dimensions.
        noises: The noise variances.
        draws: The number of training sets to draw, by their size.
    """

    name, source = "learning-curves", "finite-width paper, Fig. 1"
    title = "The correction grows with n, and then falls as 1/n"

    dimensions: tuple[int, ...]
    noises: tuple[float, ...]
    draws: dict[int, int]

    scales = (
        ((4, 16), (0.1, 1.0), {1: 40, 4: 40, 16: 20, 64: 10, 256: 6}),
        ((4, 8, 16), (0.01, 0.1, 1.0), {1: 64, 4: 64, 16: 32, 64: 16, 256: 8, 1024: 6}),
        ((4, 8, 16), (0.01, 0.1, 1.0), {2**k: 200 // (1 + k) for k in range(13)}),
    )

    def estimate_flops(self) -> float:
        curve_flops = sum(count * (3e8 + 50 * n**3) for n, count in self.draws.items())
        return len(self.dimensions) * (COMPILATION_FLOPS + len(self.noises) * curve_flops)

    def measure(self, context: ExperimentContext) -> Results:
        curves = []
        for d, noise in product(self.dimensions, self.noises):
            name = f"dimension {d}, noise {noise:g}"
            curves.append(context.run_part(name, self._measure_curve, d, noise, context.seed))
        return {"curves": curves}

    def _measure_curve(self, dimension: int, noise: float, seed: int) -> Results:
        # E z⁴ = 3, so the prior variance is 1, which is also the target's mean square.
        net = ww.mlp(1, "square", weight_var=1.0, bias_var=0.0, readout_var=1 / 3)
        sphere = ww.Sphere(dimension)
        matrix = np.random.default_rng(seed).standard_normal((dimension, dimension))
        rms = np.sqrt(np.mean(ww.QuadraticTarget(matrix)(sphere.sample(4000)) ** 2))
        target = ww.QuadraticTarget(matrix / rms)

        def compute_rows(**options: Any) -> list[Results]:
            curve = ww.learning_curve(net, sphere, target, noise=noise, seed=seed, **options)
            return [
                {"n": n} | {key: np.array(getattr(curve, key))[:, index] for key in _QUANTITIES}
                for index, n in enumerate(curve.sizes)
                if curve.holds[index]
            ]

        drawn = [compute_rows(sizes=n, method="draws", draws=k)[0] for n, k in self.draws.items()]
        large = compute_rows(sizes=_EQUIVALENT_KERNEL_SIZES)
        return {"dimension": dimension, "noise": noise, "drawn": drawn, "large": large}

    def evaluate_claims(self, results: Results) -> ClaimResults:
        curves = results["curves"]
        pairs = [pair for curve in curves for pair in pairwise(get_column(curve["drawn"], "rmse"))]
        yield evaluate_claim(
            "The GP's error falls steadily with n",
            "its largest ratio from one size to the next",
            _select_worst([compute_ratio(second, first) for first, second in pairs], 0),
            below=1.1,
        )
        # The paper finds the initial rise clearest at large dimension and noise.
        largest = max(curves, key=lambda curve: (curve["dimension"], curve["noise"]))
        max_n = _count_parameters(largest["dimension"]) / 2
        small = [row for row in largest["drawn"] if 1 < row["n"] <= max_n]
        yield evaluate_claim(
            "At small n the correction grows linearly",
            "slope up to half the target's parameters, at the largest d and noise",
            fit_slope(small, "n", "correction"),
            between=(0.7, 1.3),
        )
        for key, subject in (("rmse", "the GP's error"), ("correction", "the correction")):
            yield evaluate_claim(
                f"At large n {subject} falls as 1/n",
                "the equivalent kernel's last slope, in the worst setting",
                _select_worst([fit_slope(curve["large"][-2:], "n", key) for curve in curves], -1),
                between=(-1.1, -0.9),
            )
        series = [get_column(curve["drawn"] + curve["large"], "correction") for curve in curves]
        yield evaluate_claim(
            "The correction matters only at intermediate n",
            "its larger end over its peak, in the worst setting",
            _select_worst([compute_ratio(max(y[0], y[-1]), max(y)) for y in series], 0),
            below=0.5,
        )
        ratios = [
            compute_ratio(curve["drawn"][-1][key], row[key])
            for curve in curves
            for row, key in product(curve["large"], _QUANTITIES)
            if row["n"] == curve["drawn"][-1]["n"]
        ]
        yield evaluate_claim(
            "The equivalent kernel (Eq. 13 and 14) agrees with real training sets",
            "their worst ratio at the largest drawn n, where it applies",
            _select_worst(ratios, 1),
            between=(0.75, 1.33),
        )

    def plot_results(self, results: Results) -> Figure:
        dimensions = sorted(set(get_column(results["curves"], "dimension")))
        figure, panels = plotting.create_grid(2, len(dimensions))
        for (key, d), axes in zip(product(_QUANTITIES, dimensions), panels, strict=True):
            curves = [curve for curve in results["curves"] if curve["dimension"] == d]
            for curve, color in zip(curves, COLORS, strict=False):
                drawn, large, label = curve["drawn"], curve["large"], f"σ² = {curve['noise']:g}"
                x, y = get_column(drawn, "n"), get_column(drawn, key)
                plot_loglog(axes, x, y, label, color, "o:")
                axes.plot(get_column(large, "n"), [row[key].value for row in large], color=color)
            axes.plot([], [], color=GRAY, label="equivalent kernel")
            count = _count_parameters(d)
            axes.axvline(count, color=GRAY, lw=0.8, alpha=0.5, ls=(0, (6, 3)), label="d(d+1)/2")
            plot_power_law(axes, get_column(large[-4:], "n"), 3 * large[-1][key].value, -1)
            if key == "correction":
                plot_power_law(axes, [1, d], d * drawn[0][key].value / 4, 1, "-.")
            title = f"Dimension d = {d}"
            label_axes(axes, title, "training points n", _QUANTITIES[key], legend="lower left")
        return figure


def _count_parameters(dimension: int) -> int:
    """Return the number of independent coefficients of a quadratic form."""
    return dimension * (dimension + 1) // 2


def _select_worst(estimates: list[ww.Measured | None], ideal: float) -> ww.Measured | None:
    """Return the estimate whose interval reaches furthest from `ideal`, or None if any is None."""
    known = [estimate for estimate in estimates if estimate is not None]
    if not known or len(known) < len(estimates):
        return None
    return max(known, key=lambda estimate: abs(estimate.value - ideal) + MARGIN * estimate.error)
