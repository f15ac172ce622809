"""The dependence of noisy training on its step size, for a dense network and for a CNN."""

import time
from dataclasses import dataclass
from functools import partial

from matplotlib.figure import Figure

import widthwise as ww
from widthwise.experiments import chains, costs, plotting, problems
from widthwise.experiments.runner import Experiment, ExperimentContext
from widthwise.experiments.statistics import Results, compute_ratio, compute_sum, get_column
from widthwise.experiments.verdicts import ClaimResult, ClaimResults, evaluate_claim
from widthwise.mcmc.diagnostics import MIN_EFFECTIVE_SAMPLE_SIZE

# The largest step size over each of the paper's: 0.003, 0.001 and 0.0005 for the dense network,
# and 0.002, 0.001 and 0.0005 for the CNN.
_DENSE_DIVISORS, _CNN_DIVISORS = (1, 3, 6), (1, 2, 4)
_PROBE_STEPS = 4
# In gradients: the warm-up of `ww.train`, and the stability checks of one run. It measures the test
# outputs this many times.
_WARM_UP_GRADIENTS, _STABILITY_GRADIENTS, _DRAW_COUNT = 800, 300, 256
# The largest prior variance of the CNN's weights, which is the first layer's: 2 / fan-in.
_MAX_WEIGHT_VARIANCE = 2 / 75
_Y_LABEL = "squared distance from the GP"
# The automatic location can cover the markers of diverged and unmixed runs.
_LEGEND_CORNER = (0.02, 0.08)


@dataclass(frozen=True)
class LearningRateExperiment(Experiment):
    """The distance from the GP on the quadratic problem, at three step sizes.

    Attributes:
        widths: The network's widths.
        largest_step: The largest step size. The readout is stable below about 0.008 / width,
            which this exceeds at the largest width.
        steps: The steps per chain at `largest_step`. Smaller step sizes cover the same time.
        chains: The number of chains.
    """

    name, source = "learning-rate", "finite-width paper, Fig. G.1"
    title = "Small steps agree, and a large step is unstable in wide networks"

    widths: tuple[int, ...]
    largest_step: float
    steps: int
    chains: int = 4

    scales = (
        ((16, 64), 1.8e-4, 25_000),
        ((16, 32, 64), 1.8e-4, 45_000),
        ((125, 250, 500, 1000, 2000), 9e-6, 2_000_000),
    )

    def estimate_flops(self) -> float:
        total_steps = self.steps * self.chains * sum(_DENSE_DIVISORS)
        return sum(chains.estimate_training_flops(width, total_steps) for width in self.widths)

    def measure(self, context: ExperimentContext) -> Results:
        problem = problems.create_quadratic_problem("square", context.seed)
        gp = problem.compute_gp_mean()
        train = partial(chains.train_network, problem, context, chains=self.chains)

        def measure_run(width: int, divisor: int) -> Results:
            steps, step_size = self.steps * divisor, self.largest_step / divisor
            try:
                run = train(width=width, steps=steps, step_size=step_size)
            except ww.WidthwiseError as error:
                if "diverged" not in str(error):
                    raise
                return {"width": width, "diverged": True}
            row = {"width": width, "diverged": False, "gp": chains.compute_distance(run, gp)}
            return row | chains.summarize_convergence(run)

        runs = [
            [context.run_part(f"width {w}, step / {k}", measure_run, w, k) for w in self.widths]
            for k in _DENSE_DIVISORS
        ]
        return {"step_sizes": [self.largest_step / k for k in _DENSE_DIVISORS], "runs": runs}

    def evaluate_claims(self, results: Results) -> ClaimResults:
        large, middle, small = results["runs"]
        pairs = zip(middle, small, strict=True)
        stable = [pair for pair in pairs if not any(get_column(pair, "diverged"))]
        yield _evaluate_agreement(stable, ", summed over widths")
        diverged = get_column(large, "diverged")
        has_threshold = diverged == sorted(diverged) and not diverged[0]
        yield evaluate_claim(
            "The largest step is unstable, but only in wide networks",
            "count of the widest networks in which only that step diverges",
            sum(diverged) if has_threshold and len(stable) == len(large) else 0,
            above=0,
        )

    def plot_results(self, results: Results) -> Figure:
        figure, (axes,) = plotting.create_grid(1, 1)
        series = zip(results["step_sizes"], results["runs"], plotting.COLORS, strict=False)
        for index, (step_size, rows, color) in enumerate(series):
            # A horizontal offset keeps the error bars from overlapping.
            offset, label = 1.03 ** (index - 1), f"dt = {step_size:.2g}"
            stable = [row for row in rows if not row["diverged"]]
            x = [offset * row["width"] for row in stable]
            plotting.plot_loglog(axes, x, get_column(stable, "gp"), label, color)
            plotting.mark_unmixed_runs(axes, x, stable)
            if x := [offset * row["width"] for row in rows if row["diverged"]]:
                y, transform = [0.96] * len(x), axes.get_xaxis_transform()
                axes.plot(x, y, "X", ms=9, c=color, transform=transform, label=f"{label} diverges")
        widths = get_column(results["runs"][0], "width")
        plotting.label_axes(axes, "Three learning rates", "width", _Y_LABEL, widths, _LEGEND_CORNER)
        return figure


@dataclass(frozen=True)
class CnnLearningRateExperiment(Experiment):
    """The paper's CNN on CIFAR-10: its distance from its GP at three step sizes.

    `steps` is per chain, at the largest step size. Smaller step sizes cover the same time.
    """

    name, source, data = "cnn-learning-rate", "finite-width paper, Fig. G.2", "cifar10"
    title = "A CNN's distance from its GP converges as the step shrinks"

    points: int
    tests: int
    channels: int
    steps: int
    bias_var: float
    chains: int = 2

    scales = ((10, 10, 4, 32, 0.1), (10, 20, 8, 128, 0.1), (1000, 1000, 48, 125_000, 1.0, 4))

    def estimate_flops(self) -> float:
        steps = [self.steps * divisor for divisor in _CNN_DIVISORS]
        gradient_count = _WARM_UP_GRADIENTS + sum(steps) + len(steps) * _STABILITY_GRADIENTS
        draw_count = sum(min(count, _DRAW_COUNT) for count in steps)
        pass_count = chains.PASSES_PER_GRADIENT * gradient_count * self.points
        pass_count += draw_count * (self.points + self.tests)
        flops = self.chains * pass_count * problems.estimate_cnn_flops(self.channels)
        return 2 * chains.STARTUP_FLOPS + flops

    def measure(self, context: ExperimentContext) -> Results:
        problem = problems.create_cnn_problem(context.images, self.bias_var)
        gp, options = problem.compute_gp_mean(), {"width": self.channels, "chains": self.chains}
        train = partial(chains.train_network, problem, context, **options)
        # The smallest step size that `ww.train` chooses for any layer is stable for all of them.
        max_step = context.run_part("a stable step", lambda: train(steps=_PROBE_STEPS).step_size)

        def measure_run(divisor: int) -> Results:
            start, step_size = time.process_time(), max_step / divisor
            run = train(steps=self.steps * divisor, step_size=step_size)
            # With one step size, weight decay relaxes a weight in prior variance / (T dt) steps.
            relaxation_steps = _MAX_WEIGHT_VARIANCE / (2 * problems.NOISE * step_size)
            mixing_steps = MIN_EFFECTIVE_SAMPLE_SIZE * relaxation_steps / self.chains
            return chains.summarize_convergence(run) | {
                "core_seconds": time.process_time() - start,
                "mixing_factor": mixing_steps / run.steps,
                "step_size": step_size,
                "gp": chains.compute_distance(run, gp),
            }

        runs = [context.run_part(f"step / {k}", measure_run, k) for k in _CNN_DIVISORS]
        return {"channels": self.channels, "runs": runs}

    def evaluate_claims(self, results: Results) -> ClaimResults:
        _, middle, small = results["runs"]
        yield costs.add_sampling_cost(_evaluate_agreement([(middle, small)]), [middle, small])

    def plot_results(self, results: Results) -> Figure:
        figure, (axes,) = plotting.create_grid(1, 1)
        rows, label = results["runs"], f"{results['channels']} channels"
        step_sizes = get_column(rows, "step_size")
        plotting.plot_errorbars(axes, step_sizes, get_column(rows, "gp"), label, plotting.BLUE)
        plotting.mark_unmixed_runs(axes, step_sizes, rows)
        axes.update_datalim([(0, 0)])
        axes.ticklabel_format(axis="x", scilimits=(0, 0))
        plotting.label_axes(axes, "The paper's CNN on CIFAR-10", "dt", _Y_LABEL, (), _LEGEND_CORNER)
        return figure


def _evaluate_agreement(pairs: list[tuple[Results, Results]], detail: str = "") -> ClaimResult:
    """Test that the runs at two step sizes are equally far from the GP, within a factor of 1.5."""
    larger, smaller = ([pair[index] for pair in pairs] for index in (0, 1))
    return evaluate_claim(
        "The two smaller steps give the same result",
        f"ratio of their squared distances from the GP{detail}",
        compute_ratio(*(compute_sum(get_column(rows, "gp")) for rows in (larger, smaller))),
        between=(0.67, 1.5),
        runs=larger + smaller,
    )
