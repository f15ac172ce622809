"""Noisy gradient descent on the quadratic problem: its traces, its limit and its ergodicity."""

from dataclasses import asdict, dataclass, replace

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

import widthwise as ww
from widthwise.experiments import chains, plotting
from widthwise.experiments.plotting import BLUE, COLORS, GRAY, GREEN, ORANGE, label_axes
from widthwise.experiments.problems import ACTIVATIONS, NOISE, create_quadratic_problem
from widthwise.experiments.runner import Experiment, ExperimentContext
from widthwise.experiments.statistics import Results, compute_ratio, get_column
from widthwise.experiments.verdicts import ClaimResults, evaluate_claim, require_plateau
from widthwise.mcmc.diagnostics import Diagnostics

# With at most this many test points, a run keeps the trace of each one, in order.
_TRACED_TEST_COUNT = 32
_SERIES = ("outputs", "first layer's weights", "readout's weights")
_MAX_LAG_COUNT = 200
_LIMITS = {"nngp": "NNGP", "ntk": "NTK", "ridge": "NTK with the same noise"}
# In autocorrelation times τ. Even an ergodic series has a slope of about −1 + τ / window.
_MIN_FITTED_WINDOW = 10
_MIN_WINDOWS_PER_CHAIN, _PLOTTED_TEST_COUNT = 4, 6


@dataclass(frozen=True)
class TrainingTraceExperiment(Experiment):
    """One output during training, and the autocorrelation of the outputs and the weights.

    Attributes:
        steps: The number of steps per chain.
        chains: The number of chains.
        width: The network's width.
        step_size: One dt for all weights, as in Eq. 1. A step size for each layer would change
            the autocorrelation times that are compared.
    """

    name, source = "training-trace", "finite-width paper, Fig. 2a and 2b"
    title = "Noisy training fluctuates around the GP, and outputs mix faster than weights"

    steps: int
    chains: int
    width: int
    step_size: float

    scales = ((150_000, 6, 50, 5e-5), (250_000, 6, 100, 2.5e-5), (2_000_000, 500, 200, 1.25e-5))

    def estimate_flops(self) -> float:
        return chains.estimate_training_flops(self.width, self.steps * self.chains)

    def measure(self, context: ExperimentContext) -> Results:
        problem = create_quadratic_problem("square", context.seed, n_test=_TRACED_TEST_COUNT)
        gp, run = problem.compute_gp_mean(), chains.train_network(problem, context, **asdict(self))
        lag_count = min(len(run.diagnostics.lags) // 4, _MAX_LAG_COUNT)

        def stack_autocorrelations(diagnostics: Diagnostics) -> Float[np.ndarray, "series lags"]:
            series = [diagnostics.output_autocorrelation, diagnostics.weight_autocorrelation]
            return np.vstack(series)[:, :lag_count]

        return chains.summarize_convergence(run) | {
            "spacing": run.diagnostics.spacing,
            "burn_in": run.diagnostics.burn_in,
            "first_test_point": {
                "trace": run.traces["outputs"][0, :, 0].round(4),
                "average": (run.mean[0], run.mean_error[0]),
                "gp": gp[0],
                "target": problem.y_test[0],
            },
            "distance_to_gp": chains.compute_distance(run, gp),
            "distance_to_target": chains.compute_distance(run, problem.y_test),
            "autocorrelations": chains.jackknife_chains(run, stack_autocorrelations),
            "times": chains.jackknife_chains(run, lambda d: np.r_[d.output_time, d.weight_times]),
            "time_ratios": chains.jackknife_chains(run, lambda d: d.output_time / d.weight_times),
        }

    def evaluate_claims(self, results: Results) -> ClaimResults:
        yield evaluate_claim(
            "The time-averaged output is much closer to the GP than to the target",
            "squared distance from the GP over that from the target",
            compute_ratio(results["distance_to_gp"], results["distance_to_target"]),
            below=0.1,
            runs=[results],
        )
        quantity = "ratio of autocorrelation times"
        for name, ratio in zip(_SERIES[1:], results["time_ratios"], strict=True):
            claim = f"The outputs decorrelate faster than the {name}"
            yield evaluate_claim(claim, quantity, ratio, below=1, runs=[results])

    def plot_results(self, results: Results) -> Figure:
        figure, (left, right) = plotting.create_grid(1, 2)
        point, spacing = results["first_test_point"], results["spacing"] / 1000
        steps, (mean, error) = spacing * np.arange(len(point["trace"])), point["average"]
        left.plot(steps, point["trace"], color=GRAY, lw=0.4, alpha=0.6, label="one chain")
        left.axhspan(mean - error, mean + error, color=ORANGE, alpha=0.3, lw=0)
        left.axhline(mean, color=ORANGE, ls="--", label="average of all chains")
        left.axhline(point["gp"], color=BLUE, ls=":", lw=2, label="GP")
        left.axhline(point["target"], color=GREEN, ls="-.", label="target")
        left.margins(y=0.3)
        label_axes(left, "The first test point's output", "step, in thousands", "output")
        series = zip(_SERIES, results["autocorrelations"], results["times"], COLORS, strict=False)
        for name, estimates, (time, error), color in series:
            (values, errors), lags = np.transpose(estimates), spacing * np.arange(len(estimates))
            right.plot(lags, values, color=color, label=f"{name}, time {time:,.0f} ± {error:,.0f}")
            right.fill_between(lags, values - errors, values + errors, color=color, alpha=0.3, lw=0)
        label_axes(right, "Autocorrelation", "lag, in thousands of steps", "autocorrelation")
        return figure


@dataclass(frozen=True)
class NngpNotNtkExperiment(Experiment):
    """The trained network's distance from each infinite-width limit. `steps` is per chain."""

    name, source = "nngp-not-ntk", "finite-width paper, Section 2"
    title = "Noisy training converges to the NNGP, not the NTK"

    widths: tuple[int, ...]
    steps: int
    chains: int = 4

    scales = (((64, 256), 25_000), ((64, 256, 1024), 40_000), ((32, 128, 512, 2048), 2_000_000))

    def estimate_flops(self) -> float:
        total_steps = self.steps * self.chains
        return 2 * sum(chains.estimate_training_flops(w, total_steps) for w in self.widths)

    def measure(self, context: ExperimentContext) -> Results:
        def measure_run(activation: str, width: int) -> Results:
            problem = create_quadratic_problem(activation, context.seed)
            options = {"width": width, "steps": self.steps, "chains": self.chains}
            run = chains.train_network(problem, context, **options)
            means = {
                "nngp": problem.compute_gp_mean(),
                "ntk": ww.gradient_flow(*problem[:4]).mean,
                # The stricter comparison: this differs from the NNGP only in its kernel.
                "ridge": ww.gradient_flow(*problem[:4], ridge=NOISE).mean,
            }
            distances = {key: chains.compute_distance(run, mean) for key, mean in means.items()}
            return {"width": width, **chains.summarize_convergence(run), **distances}

        return {
            key: [context.run_part(f"{key}, width {w}", measure_run, key, w) for w in self.widths]
            for key in ACTIVATIONS
        }

    def evaluate_claims(self, results: Results) -> ClaimResults:
        for activation, name in ACTIVATIONS.items():
            row = results[activation][-1]
            result = evaluate_claim(
                f"{name}: noisy training converges to the NNGP, not the NTK",
                f"squared distance from the NNGP over the nearer NTK's, width {row['width']}",
                compute_ratio(row["nngp"], min(row["ntk"], row["ridge"])),
                below=0.25,
                runs=[row],
            )
            yield require_plateau(result, get_column(results[activation], "nngp"))

    def plot_results(self, results: Results) -> Figure:
        figure, panels = plotting.create_grid(1, 2)
        for (activation, name), axes in zip(ACTIVATIONS.items(), panels, strict=True):
            rows, widths = results[activation], get_column(results[activation], "width")
            for (key, label), color in zip(_LIMITS.items(), COLORS, strict=False):
                plotting.plot_loglog(axes, widths, get_column(rows, key), label, color)
            plotting.mark_unmixed_runs(axes, widths, rows)
            y_label = "squared distance from the trained network"
            label_axes(axes, f"Noisy training, {name} activation", "width", y_label, widths)
        return figure


@dataclass(frozen=True)
class ErgodicityExperiment(Experiment):
    """The variance of the outputs' time averages against their window. `steps` is per chain."""

    name, source = "ergodicity", "finite-width paper, Fig. F.1"
    title = "Time averages of the outputs converge as an ergodic process's do"

    steps: int
    chains: int
    width: int = 200

    scales = (100_000, 6), (160_000, 8), (2_000_000, 500)

    def estimate_flops(self) -> float:
        return chains.estimate_training_flops(self.width, self.steps * self.chains)

    def measure(self, context: ExperimentContext) -> Results:
        problem = create_quadratic_problem("square", context.seed, n_test=_TRACED_TEST_COUNT)
        run = chains.train_network(problem, context, **asdict(self))
        windows = run.diagnostics.ergodicity.windows
        windows = windows[windows * _MIN_WINDOWS_PER_CHAIN <= self.steps - run.diagnostics.burn_in]
        is_fitted = windows >= _MIN_FITTED_WINDOW * run.diagnostics.output_time

        def compute_variances(diagnostics: Diagnostics) -> Float[np.ndarray, " windows"]:
            return diagnostics.ergodicity.variances[: len(windows)]

        def compute_slope(diagnostics: Diagnostics) -> float:
            x, y = np.log(windows[is_fitted]), np.log(compute_variances(diagnostics)[is_fitted])
            return float(np.polyfit(x, y, 1, w=windows[is_fitted] ** -0.5)[0])

        point_traces = [
            run.traces | {"outputs": run.traces["outputs"][..., [index]]}
            for index in range(_PLOTTED_TEST_COUNT)
        ]
        return chains.summarize_convergence(run) | {
            "output_time": run.diagnostics.output_time,
            "windows": windows,
            "fitted": is_fitted,
            "variances": chains.jackknife_chains(run, compute_variances),
            "points": [compute_variances(replace(run.diagnostics, traces=t)) for t in point_traces],
            "slope": chains.jackknife_chains(run, compute_slope) if is_fitted.sum() >= 2 else None,
        }

    def evaluate_claims(self, results: Results) -> ClaimResults:
        yield evaluate_claim(
            "The variance of a time average falls as 1 / its length",
            f"slope over windows from {_MIN_FITTED_WINDOW} autocorrelation times",
            results["slope"],
            between=(-1.1, -0.9),
            runs=[results],
        )

    def plot_results(self, results: Results) -> Figure:
        figure, (axes,) = plotting.create_grid(1, 1)
        windows, variances = results["windows"], results["variances"]
        for index, point in enumerate(results["points"]):
            label = None if index else "single test points"
            axes.plot(windows, point, "o", ms=3, color=GRAY, alpha=0.4, label=label)
        label = plotting.append_slope("average", results["slope"])
        plotting.plot_loglog(axes, windows, variances, label, BLUE, "s")
        plotting.plot_power_law(axes, windows, variances[-1].value, -1)
        if len(fitted := np.array(windows)[results["fitted"]]):
            axes.axvspan(fitted[0], fitted[-1], color=GRAY, alpha=0.12, lw=0, label="fitted")
        label_axes(axes, "Ergodicity", "window, in steps", "variance of the window's average")
        return figure
