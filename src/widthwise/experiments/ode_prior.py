"""The prior of wide Neural ODEs and ResNets: its Gaussianity, and its kernel's eigenvalues."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy import stats

import widthwise as ww
from widthwise.core.cost_model import COMPILATION_FLOPS
from widthwise.experiments import plotting, problems, statistics
from widthwise.experiments.plotting import COLORS, label_axes
from widthwise.experiments.problems import ODE_NETWORKS
from widthwise.experiments.runner import Experiment, ExperimentContext
from widthwise.experiments.statistics import Results, compute_ratio, get_column, jackknife
from widthwise.experiments.verdicts import ClaimResults, evaluate_claim

_INPUT_COUNT, _OUTPUT_COUNT, _MAX_PLOTTED_DRAWS = 8, 16, 500
_BIN_EDGES = np.linspace(-3.5, 3.5, 29)
_LAYERS_PER_TIME = 8
# Far above the rounding error of an eigenvalue, for kernels of order 1.
_MIN_POSITIVE_EIGENVALUE = 1e-10
_SWEEP_TITLES = {
    "width": f"Depth {_LAYERS_PER_TIME}, time 1",
    "depth": "Time 1, at the largest width",
    "time": f"{_LAYERS_PER_TIME} layers for each unit of time",
}


@dataclass(frozen=True)
class OdeGaussianExperiment(Experiment):
    """The distribution of the outputs of `draws` networks of each kind, at initialisation."""

    name, source = "ode-gaussian", "Neural ODE paper, Fig. 1"
    title = "A wide Neural ODE's outputs are independent Gaussians with the computed covariance"

    width: int
    depth: int
    draws: int

    scales = (256, 8, 2000), (512, 16, 2000), (1024, 64, 10_000)

    def estimate_flops(self) -> float:
        flops = problems.estimate_resnet_flops(self.width, self.depth, self.draws)
        return 5 * COMPILATION_FLOPS + flops

    def measure(self, context: ExperimentContext) -> Results:
        x = problems.sample_ode_inputs(_INPUT_COUNT, context.seed)
        gram = x @ x.T / x.shape[1]

        def measure_network(kind: str, seed: int) -> Results:
            net = problems.build_ode_network(kind, self.depth)
            outputs = ww.initial_outputs(
                net, x, width=self.width, draws=self.draws, outputs=_OUTPUT_COUNT, seed=seed
            )
            return _summarize_outputs(outputs, ww.kernel(net, x), gram)

        return {"inputs": gram} | {
            kind: context.run_part(name, measure_network, kind, seed)
            for seed, (kind, name) in enumerate(ODE_NETWORKS.items(), 3 * context.seed)
        }

    def evaluate_claims(self, results: Results) -> ClaimResults:
        for kind, name in ODE_NETWORKS.items():
            claim, p_value = f"{name}: outputs are Gaussian", results[kind]["p_value"]
            yield evaluate_claim(claim, "Kolmogorov–Smirnov p-value", p_value, above=0.01)
            claim, kurtosis = f"{name}: their tails are Gaussian", results[kind]["excess_kurtosis"]
            yield evaluate_claim(claim, "excess kurtosis", kurtosis, between=(-0.2, 0.2))
            claim, dependence = f"{name}: outputs are independent", results[kind]["dependence"]
            yield evaluate_claim(claim, "correlation of squares", dependence, between=(-0.05, 0.05))
        ode, shared, independent = (results[kind] for kind in ODE_NETWORKS)
        yield evaluate_claim(
            "The Neural ODE and the shared-weight ResNet have the same variance",
            "ratio of variances",
            compute_ratio(shared["variance"], ode["variance"]),
            between=(0.9, 1.1),
        )
        yield evaluate_claim(
            "Independent weights give a clearly smaller variance than shared ones",
            "ratio of variances",
            compute_ratio(independent["variance"], shared["variance"]),
            below=0.9,
        )
        yield evaluate_claim(
            "The outputs' covariance has the pattern of the inputs'",
            "correlation of the off-diagonal entries",
            ode["likeness_to_inputs"],
            above=0.9,
        )
        quantity, ratio = "computed over simulated", ode["computed_over_simulated"]
        claim = "The computed covariance is the simulated one (Theorem 4.5)"
        yield evaluate_claim(claim, quantity, ratio, between=(0.95, 1.05))
        claim = "The computed covariance is visibly larger (the figure's discussion)"
        yield evaluate_claim(claim, quantity, ratio, above=1.05)

    def plot_results(self, results: Results) -> Figure:
        figure, (density, scatter, entries, *heatmaps) = plotting.create_grid(2, 3)
        centers, upper = (_BIN_EDGES[1:] + _BIN_EDGES[:-1]) / 2, np.triu_indices(_INPUT_COUNT)
        grid = np.linspace(_BIN_EDGES[0], _BIN_EDGES[-1], 200)
        for (kind, name), color in zip(ODE_NETWORKS.items(), COLORS, strict=False):
            network = results[kind]
            computed, simulated = np.array(network["computed"]), np.array(network["simulated"])
            plotting.plot_errorbars(density, centers, network["density"], name, color, "o")
            density.plot(grid, stats.norm.pdf(grid, 0, computed[0, 0] ** 0.5), color=color, lw=0.8)
            plotting.plot_errorbars(entries, computed[upper], simulated[upper], name, color, "o")
        density.margins(y=0.3)
        density.set_ylim(bottom=0)
        label_axes(density, "Simulated (points) and computed (lines)", "output", "density")
        entries.axline((0, 0), slope=1, color="black", lw=0.8, ls="--", label="equal")
        label_axes(entries, "Entries of the covariance", "computed", "simulated")
        ode, gram = results["ode"], results["inputs"]
        scatter.plot(*np.transpose(ode["two_outputs"]), ".", color=plotting.BLUE, alpha=0.5, ms=4)
        label_axes(scatter, "Two outputs of the Neural ODE", "first output", "second output")
        limits = np.min(ode["computed"]), np.max(ode["computed"])
        matrices = (
            ("Neural ODE, simulated", np.array(ode["simulated"])[..., 0], limits),
            ("Neural ODE, computed", ode["computed"], limits),
            ("The inputs", gram, (np.min(gram), 1)),
        )
        for axes, (title, matrix, (low, high)) in zip(heatmaps, matrices, strict=True):
            image = axes.imshow(matrix, vmin=float(low), vmax=float(high), aspect="auto")
            figure.colorbar(image, label="covariance")
            label_axes(axes, title, "input", "input")
        return figure


def _summarize_outputs(
    outputs: Float[np.ndarray, "draws n outputs"],
    kernel: Float[np.ndarray, "n n"],
    gram: Float[np.ndarray, "n n"],
) -> Results:
    """Return the statistics of one kind of network. Only the draws are independent."""
    at_x0, off_diagonal = outputs[:, 0], np.triu_indices(_INPUT_COUNT, 1)
    products = outputs @ outputs.swapaxes(1, 2) / _OUTPUT_COUNT

    def correlate_squares(values: np.ndarray) -> float:
        # Outputs are uncorrelated at any width, so only their squares can show dependence.
        return np.corrcoef(values[:, ::2].ravel() ** 2, values[:, 1::2].ravel() ** 2)[0, 1]

    def estimate_density(values: np.ndarray) -> np.ndarray:
        return np.histogram(values, _BIN_EDGES)[0] / values.size / np.diff(_BIN_EDGES)

    def correlate_with_gram(sample: np.ndarray) -> float:
        return np.corrcoef(sample.mean(axis=0)[off_diagonal], gram[off_diagonal])[0, 1]

    def fit_scale(sample: np.ndarray) -> float:
        return np.sum(kernel**2) / np.sum(kernel * sample.mean(axis=0))

    return {
        "p_value": stats.kstest(outputs[:, 0, 0], stats.norm(0, kernel[0, 0] ** 0.5).cdf).pvalue,
        "excess_kurtosis": jackknife(lambda f: np.mean(f**4) / np.mean(f**2) ** 2 - 3, at_x0),
        "dependence": jackknife(correlate_squares, at_x0),
        "variance": jackknife(np.mean, at_x0**2),
        "computed_over_simulated": jackknife(fit_scale, products),
        "likeness_to_inputs": jackknife(correlate_with_gram, products),
        "computed": kernel,
        "simulated": jackknife(lambda sample: sample.mean(axis=0), products),
        "density": jackknife(estimate_density, at_x0),
        "two_outputs": at_x0[:_MAX_PLOTTED_DRAWS, :2].round(3),
    }


@dataclass(frozen=True)
class OdeEigenvaluesExperiment(Experiment):
    """The kernel's smallest eigenvalue against width, depth and time, over `draws` networks."""

    name, source = "ode-eigenvalues", "Neural ODE paper, Fig. 3, left and middle"
    title = "The kernel is strictly positive definite, and more so with shared weights"

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    times: tuple[int, ...]
    draws: int

    scales = (
        ((32, 128), (1, 32), (1, 4), 40),
        ((32, 96, 256), (1, 8, 32), (1, 2, 4), 60),
        ((32, 128, 512, 1024), (1, 4, 16, 64), (1, 2, 4, 8), 1000),
    )

    def _list_sweeps(self) -> dict[str, list[tuple[int, int, int]]]:
        """Return the (width, depth, time) of each point of each sweep."""
        return {
            "width": [(width, _LAYERS_PER_TIME, 1) for width in self.widths],
            "depth": [(self.widths[-1], depth, 1) for depth in self.depths],
            "time": [(self.widths[-1], _LAYERS_PER_TIME * time, time) for time in self.times],
        }

    def estimate_flops(self) -> float:
        points = [point for sweep in self._list_sweeps().values() for point in sweep]
        flops = sum(problems.estimate_resnet_flops(w, depth, self.draws) for w, depth, _ in points)
        return 10 * COMPILATION_FLOPS + 1.1 * flops

    def measure(self, context: ExperimentContext) -> Results:
        # There are more inputs than dimensions, so their own Gram matrix is singular.
        x = problems.sample_ode_inputs(16, context.seed)

        def measure_point(kind: str, width: int, depth: int, time: int) -> Results:
            net = problems.build_ode_network(kind, depth, float(time))
            kernels = ww.empirical_kernel(net, x, width=width, draws=self.draws, seed=context.seed)
            finite = statistics.estimate_mean([ww.spectrum(kernel).smallest for kernel in kernels])
            limit = ww.spectrum(ww.kernel(net, x)).smallest
            return {"width": width, "depth": depth, "time": time, "finite": finite, "limit": limit}

        def measure_sweep(sweep: str, kind: str) -> list[Results]:
            # A Neural ODE has no depth to vary.
            points = [] if (sweep, kind) == ("depth", "ode") else self._list_sweeps()[sweep]
            name = kind + ", width {}, depth {}, time {}"
            return [context.run_part(name.format(*p), measure_point, kind, *p) for p in points]

        antipodal = ww.kernel(ww.neural_ode(activation="erf"), np.concatenate([x[:1], -x[:1]]))
        return {
            sweep: {kind: measure_sweep(sweep, kind) for kind in ODE_NETWORKS}
            for sweep in _SWEEP_TITLES
        } | {"antipodal": ww.spectrum(antipodal).smallest}

    def evaluate_claims(self, results: Results) -> ClaimResults:
        def compute_growth(sweep: str, kind: str) -> ww.Measured | None:
            eigenvalues = get_column(results[sweep][kind], "finite")
            return compute_ratio(eigenvalues[-1], eigenvalues[0])

        rows = [row for sweep in _SWEEP_TITLES for rows in results[sweep].values() for row in rows]
        yield evaluate_claim(
            "The limiting kernels are strictly positive definite",
            "their smallest eigenvalue, over all settings",
            min(get_column(rows, "limit")),
            above=_MIN_POSITIVE_EIGENVALUE,
        )
        yield evaluate_claim(
            "So are the finite networks' kernels",
            "their smallest eigenvalue, in the worst setting",
            min(get_column(rows, "finite")),
            above=_MIN_POSITIVE_EIGENVALUE,
        )
        widest = {kind: rows[-1]["finite"] for kind, rows in results["width"].items()}
        yield evaluate_claim(
            "Shared weights give a larger smallest eigenvalue than independent ones",
            "their ratio, at the largest width",
            compute_ratio(widest["shared"], widest["independent"]),
            above=1,
        )
        for kind, name in ODE_NETWORKS.items():
            claim = f"{name}: as time and depth grow together, it"
            quantity, growth = "factor over the range of times", compute_growth("time", kind)
            if kind == "independent":
                yield evaluate_claim(f"{claim} hardly changes", quantity, growth, between=(0.5, 2))
            else:
                yield evaluate_claim(f"{claim} rises", quantity, growth, above=2)
        yield evaluate_claim(
            "It depends on these more than on the width",
            "factor over the times, over that over the widths",
            compute_ratio(compute_growth("time", "shared"), compute_growth("width", "shared")),
            above=1,
        )
        yield evaluate_claim(
            "With shared weights it also rises with depth alone, at a fixed time",
            "factor over the range of depths",
            compute_growth("depth", "shared"),
            above=2,
            added=True,
        )
        yield evaluate_claim(
            "Theorem 4.8 covers antipodal inputs",
            "smallest eigenvalue for x and −x, with erf",
            results["antipodal"],
            above=_MIN_POSITIVE_EIGENVALUE,
            added=True,
        )

    def plot_results(self, results: Results) -> Figure:
        figure, panels = plotting.create_grid(1, 3)
        for (sweep, title), axes in zip(_SWEEP_TITLES.items(), panels, strict=True):
            for (kind, name), color in zip(ODE_NETWORKS.items(), COLORS, strict=False):
                if rows := results[sweep][kind]:
                    x = get_column(rows, sweep)
                    plotting.plot_loglog(axes, x, get_column(rows, "finite"), name, color)
                    axes.plot(x, get_column(rows, "limit"), ":", color=color)
            axes.plot([], [], ":", color=plotting.GRAY, label="infinite width")
            label_axes(axes, title, sweep, "smallest eigenvalue", x)
        return figure
