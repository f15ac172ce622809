"""The distance of a finite network from its GP, and from the 1/N correction."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

import widthwise as ww
from widthwise.experiments import chains, plotting, statistics
from widthwise.experiments.plotting import BLUE, GRAY, GREEN, ORANGE, plot_loglog
from widthwise.experiments.problems import ACTIVATIONS, NOISE, create_quadratic_problem
from widthwise.experiments.runner import Experiment, ExperimentContext
from widthwise.experiments.statistics import Results, compute_ratio, fit_slope, get_column
from widthwise.experiments.verdicts import ClaimResults, evaluate_claim, evaluate_limiting_slope

# The paper's slope approaches −2 from about the first width. Its largest networks have the second.
_MIN_FITTED_WIDTH, _TYPICAL_WIDTH = 500, 1000


@dataclass(frozen=True)
class ErrorAgainstWidthExperiment(Experiment):
    """The sampled network's mean and variance against both theories, on the quadratic problem.

    Attributes:
        steps: The sampler's steps per chain, by width.
        chains: The number of chains.
        points: The number of training points.
        rtol: The correction's relative standard error, where it is not exact.
    """

    name, source = "error-against-width", "finite-width paper, Fig. 2c"
    title = "The GP's error falls as 1/N², and the correction removes most of it"

    steps: dict[int, int]
    chains: int = 2
    points: int = 110
    rtol: float = 0.02

    scales = (
        ({32: 200, 1024: 128, 4096: 64}, 2, 110, 0.1),
        ({32: 400, 128: 500, 256: 500, 512: 600, 1024: 1500, 4096: 300, 16_384: 160}, 2),
        ({2**k: 20_000 for k in range(5, 16)}, 8, 110, 0.01),
    )

    def estimate_flops(self) -> float:
        unit_steps = sum(width * steps for width, steps in self.steps.items()) * self.chains
        sampling_flops = chains.STARTUP_FLOPS * len(self.steps) + 1e6 * unit_steps
        return 2 * sampling_flops + 4e8 / self.rtol**2

    def measure(self, context: ExperimentContext) -> Results:
        return {activation: self._measure_widths(activation, context) for activation in ACTIVATIONS}

    def _measure_widths(self, activation: str, context: ExperimentContext) -> list[Results]:
        problem = create_quadratic_problem(activation, context.seed, n=self.points, normalize=False)

        @cache  # Lazy, since a resumed run may have no width left to measure.
        def get_correction() -> ww.Correction:
            posterior = problem.fit_posterior()
            return posterior.correction(problem.x_test, rtol=self.rtol, seed=context.seed)

        def measure_width(width: int) -> Results:
            correction = get_correction()
            options = {"noise": NOISE, "steps": self.steps[width], "chains": self.chains}
            run = chains.run_chains(ww.sample, problem, context, width=width, **options)
            return _compare_with_theory(run, correction, width, problem.y_test)

        return [context.run_part(f"{activation}, width {w}", measure_width, w) for w in self.steps]

    def evaluate_claims(self, results: Results) -> ClaimResults:
        for activation, name in ACTIVATIONS.items():
            yield from _evaluate_activation(name, results[activation], activation == "square")

    def plot_results(self, results: Results) -> Figure:
        figure, panels = plotting.create_grid(2, 2)
        for index, (activation, name) in enumerate(ACTIVATIONS.items()):
            rows, mean_axes, var_axes = results[activation], panels[index], panels[2 + index]
            widths = get_column(rows, "width")
            plot_loglog(mean_axes, widths, get_column(rows, "labels"), "targets", GRAY, "D-")
            for key, label, color in (("gp", "GP", BLUE), ("corrected", "corrected", ORANGE)):
                fitted = plotting.append_slope(label, fit_slope(_select_wide(rows), "width", key))
                plot_loglog(mean_axes, widths, get_column(rows, key), fitted, color)
                plot_loglog(var_axes, widths, get_column(rows, f"variance_{key}"), label, color)
            paper = get_column(rows, "variance_paper")
            plot_loglog(var_axes, widths, paper, "the paper's Eq. 10", GREEN, "s-")
            if crossing := _find_crossing(rows):
                mean_axes.axvspan(
                    *crossing, color=GRAY, alpha=0.12, lw=0, label="GP and corrected cross"
                )
            for axes, moment, x_label in (
                (mean_axes, "mean", f"width (slopes fitted from {_MIN_FITTED_WIDTH})"),
                (var_axes, "variance", "width"),
            ):
                plotting.mark_unmixed_runs(axes, widths, rows)
                title = f"The output's {moment}, {name} activation"
                y_label = "relative squared distance from the network"
                plotting.label_axes(axes, title, x_label, y_label, widths)
        return figure


def _compare_with_theory(
    run: ww.Run, correction: ww.Correction, width: int, y_test: Float[np.ndarray, " n_test"]
) -> Results:
    """Return the row of one width: the relative squared distances of the run's two moments."""
    limit, corrected = correction.limit, correction.at(width)
    row = {"width": width, "min_width": correction.min_width, **chains.summarize_convergence(run)}
    for key, distance in (
        ("labels", chains.compute_distance(run, y_test)),
        ("gp", ww.distance(run, limit)),
        ("corrected", ww.distance(run, corrected)),
    ):
        row[key] = statistics.scale_estimate(distance, 1 / np.mean(run.mean**2))
    for key, variance in (
        ("variance_gp", limit.variance),
        ("variance_corrected", corrected.variance),
        # Eq. 10 subtracts 2 f_GP f_U from what is already the variance's coefficient.
        ("variance_paper", corrected.variance - 2 * limit.mean * correction.mean / width),
    ):
        # A run has no batch means of its variance, so the error assumes fully correlated points.
        biased = ww.Measured(float(np.mean((run.variance - variance) ** 2)), 0.0)
        distance = biased.less_noise(run.variance_error)
        row[key] = statistics.scale_estimate(distance, 1 / np.mean(run.variance**2))
    return row


def _evaluate_activation(name: str, rows: list[Results], is_quadratic: bool) -> ClaimResults:
    """Yield the claims about one activation. The paper claims a tenfold gain for the quadratic."""
    yield evaluate_limiting_slope(f"{name}: the GP's error tends to 1/N²", rows, "width", 0.2)
    narrowest, typical = rows[0], min(rows, key=lambda row: abs(row["width"] - _TYPICAL_WIDTH))
    yield evaluate_claim(
        f"{name}: the correction is {'over ten times ' * is_quadratic}closer than the GP",
        f"correction's error over the GP's, at width {typical['width']}",
        # The correction's error can be lost in the run's noise, so it cannot be the denominator.
        compute_ratio(typical["corrected"], typical["gp"]),
        below=0.1 if is_quadratic else 1,
        runs=[typical],
        added=not is_quadratic,
    )
    yield evaluate_claim(
        f"{name}: in narrow networks the correction is worse than the GP",
        f"correction's error over the GP's, at width {narrowest['width']}",
        compute_ratio(narrowest["corrected"], narrowest["gp"]),
        above=1,
        runs=[narrowest],
    )
    for key, formula in (("paper", "the paper's Eq. 10"), ("corrected", "the library's formula")):
        yield evaluate_claim(
            f"{name}: {formula} improves on the GP's variance",
            f"its relative squared error minus the GP's, at width {typical['width']}",
            statistics.compute_difference(typical[f"variance_{key}"], typical["variance_gp"]),
            below=0,
            runs=[typical],
            added=True,
        )


def _select_wide(rows: list[Results]) -> list[Results]:
    """Return the rows over which slopes are fitted."""
    return [row for row in rows if row["width"] >= _MIN_FITTED_WIDTH]


def _find_crossing(rows: list[Results]) -> tuple[int, int] | None:
    """Return the last width at which the GP is closer than the correction, and the next width."""
    worse = [index for index, row in enumerate(rows) if row["corrected"].value > row["gp"].value]
    if not worse or worse[-1] == len(rows) - 1:
        return None
    return rows[worse[-1]]["width"], rows[worse[-1] + 1]["width"]
