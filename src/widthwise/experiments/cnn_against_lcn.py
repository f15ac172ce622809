"""The fourth cumulant of a CNN's prior, against that of a locally connected network."""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

import widthwise as ww
from widthwise.core.cost_model import COMPILATION_FLOPS
from widthwise.experiments import plotting, statistics
from widthwise.experiments.plotting import BLUE, ORANGE, plot_errorbars, plot_loglog
from widthwise.experiments.runner import Experiment, ExperimentContext
from widthwise.experiments.statistics import Results, compute_ratio, estimate_mean, get_column
from widthwise.experiments.verdicts import ClaimResults, evaluate_claim

_NETWORKS = {"cnn": "convolutional", "lcn": "locally connected"}


@dataclass(frozen=True)
class CnnAgainstLcnExperiment(Experiment):
    """Weight sharing changes the fourth cumulant but not the kernel, in `draws` prior samples."""

    name, source = "cnn-against-lcn", "finite-width paper, App. I"
    title = "The fourth cumulant distinguishes a CNN from a locally connected network"

    channels: tuple[int, ...]
    draws: int

    scales = (((2, 8, 32), 50_000), ((1, 4, 16, 64), 100_000), ((1, 4, 16, 64, 256), 10**6))

    def estimate_flops(self) -> float:
        draw_flops = sum(1e6 + 5e4 * count for count in self.channels)
        return (1 + len(self.channels)) * COMPILATION_FLOPS + self.draws * draw_flops * 0.7

    def measure(self, context: ExperimentContext) -> Results:
        return {
            kind: context.run_part(name, self._measure_network, kind, context.seed)
            for kind, name in _NETWORKS.items()
        }

    def _measure_network(self, kind: str, seed: int) -> Results:
        x = np.random.default_rng(seed).standard_normal((4, 12, 1))
        net = ww.cnn(1, size=(3,), padding="valid", local=kind == "lcn", bias_var=0.0)
        computed, runs = ww.cumulant(net, x, seed=seed), []
        for count in self.channels:
            kernels = ww.empirical_kernel(net, x, width=count, draws=self.draws, seed=seed)
            # Given the hidden weights, the output is Gaussian with the drawn variance.
            cumulant = statistics.jackknife(lambda sample: 3 * sample.var(ddof=1), kernels[:, 0, 0])
            variance = estimate_mean(kernels[:, 0, 0])
            runs.append({"channels": count, "cumulant": cumulant, "variance": variance})
        entry = computed.tensor[0, 0, 0, 0], computed.error[0, 0, 0, 0]
        return {"kernel": computed.kernel, "cumulant": entry, "runs": runs}

    def evaluate_claims(self, results: Results) -> ClaimResults:
        cnn, lcn = results["cnn"], results["lcn"]
        yield evaluate_claim(
            "The two networks have the same kernel",
            "largest difference between the computed kernels",
            np.abs(np.subtract(cnn["kernel"], lcn["kernel"])).max().item(),
            below=1e-10,
        )
        yield evaluate_claim(
            "So do finite ones",
            "ratio of their sampled variances, at the fewest channels",
            compute_ratio(cnn["runs"][0]["variance"], lcn["runs"][0]["variance"]),
            between=(0.97, 1.03),
        )
        channels = get_column(cnn["runs"], "channels")
        shared, local = (get_column(network["runs"], "cumulant") for network in (cnn, lcn))
        yield evaluate_claim(
            "The fourth cumulant distinguishes them",
            f"the CNN's over the other's, sampled at {channels[-1]} channels",
            compute_ratio(shared[-1], local[-1]),
            above=1,
        )
        slope = ww.fitted_slope(channels, list(map(statistics.compute_difference, shared, local)))
        claim = "The difference falls as 1 / channels"
        yield evaluate_claim(claim, "slope", slope, between=(-1.1, -0.9))
        yield evaluate_claim(
            "The computed cumulant is the CNN's",
            "sampled over computed",
            compute_ratio(statistics.scale_estimate(shared[-1], channels[-1]), cnn["cumulant"]),
            between=(0.95, 1.05),
            added=True,
        )

    def plot_results(self, results: Results) -> Figure:
        figure, (left, right) = plotting.create_grid(1, 2)
        for kind, color, exponent, style in (("cnn", BLUE, -1, "-"), ("lcn", ORANGE, 1, "--")):
            network, name = results[kind], _NETWORKS[kind]
            rows, channels = network["runs"], get_column(network["runs"], "channels")
            offset_channels = np.multiply(channels, 1.06**exponent)
            plot_errorbars(left, offset_channels, get_column(rows, "variance"), name, color, "o")
            left.axhline(network["kernel"][0][0], color=color, lw=1, ls=style)
            plot_loglog(right, channels, get_column(rows, "cumulant"), name, color, "o")
            right.plot(channels, np.divide(network["cumulant"].value, channels), color=color, lw=1)
        left.set_xscale("log")
        title = "Sampled (points) and computed (lines)"
        for axes, label in ((left, "an output's variance"), (right, "its fourth cumulant")):
            plotting.label_axes(axes, title, "channels", label, channels)
        return figure
