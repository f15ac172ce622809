"""The convergence of a ResNet's kernel to the Neural ODE's, in width and in depth."""

from dataclasses import dataclass
from itertools import product

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure

import widthwise as ww
from widthwise.core.cost_model import COMPILATION_FLOPS
from widthwise.experiments import plotting, problems, statistics
from widthwise.experiments.plotting import BLUE, COLORS, GREEN, ORANGE, label_axes, plot_loglog
from widthwise.experiments.runner import Experiment, ExperimentContext
from widthwise.experiments.statistics import Results, estimate_mean, get_column, jackknife
from widthwise.experiments.verdicts import ClaimResults, evaluate_claim
from widthwise.layers.network import compute_features

# For the error of Euler's method: the networks' width and number, and the reference's step count.
_EULER_WIDTH, _EULER_DRAWS, _REFERENCE_STEPS = 64, 20, 64


@dataclass(frozen=True)
class OdeConvergenceExperiment(Experiment):
    """Sampled ResNets against the Neural ODE.

    Attributes:
        draws: The number of networks to draw, by width.
        depths: The depths at which kernels are compared.
        euler_depths: The depths at which hidden states are compared.
        times: The integration times at which the output's variance is measured.
    """

    name, source = "ode-convergence", "Neural ODE paper, Fig. 2"
    title = "A shared-weight ResNet's kernel converges to the Neural ODE's"

    draws: dict[int, int]
    depths: tuple[int, ...]
    euler_depths: tuple[int, ...] = (8, 16, 32, 64, 128)
    times: tuple[float, ...] = (0.5, 1.0, 2.0, 4.0)

    scales = (
        ({8: 2000, 128: 200}, (1, 32)),
        ({8: 4000, 48: 800, 256: 160}, (1, 8, 64)),
        ({8: 20_000, 32: 5000, 128: 2000, 512: 1000, 1024: 500}, (1, 4, 16, 64, 128)),
    )

    def estimate_flops(self) -> float:
        grid = product(self.draws, self.depths)
        flops = sum(problems.estimate_resnet_flops(w, depth, self.draws[w]) for w, depth in grid)
        return 30 * COMPILATION_FLOPS + flops

    def measure(self, context: ExperimentContext) -> Results:
        seed, x = context.seed, problems.sample_ode_inputs(8, context.seed)
        limit = ww.kernel(ww.neural_ode(), x)
        shallow = ww.kernel(ww.mlp(1, weight_var=1.0, bias_var=0.0), x)

        def measure_kernels(kind: str, depth: int, width: int) -> Results:
            net = problems.build_ode_network(kind, depth)
            kernels = ww.empirical_kernel(net, x, width=width, draws=self.draws[width], seed=seed)
            variances = kernels.diagonal(axis1=1, axis2=2)
            return {
                "width": width,
                "error": jackknife(lambda k: _compute_error(k, limit), kernels),
                "average_from_ode": jackknife(lambda k: _compute_error(k.mean(0), limit), kernels),
                "average_from_shallow": jackknife(
                    lambda k: _compute_error(k.mean(0), shallow), kernels
                ),
                # Given the hidden weights, an output is Gaussian with the drawn variance.
                "excess_kurtosis": jackknife(lambda v: 3 * v.var() / v.mean() ** 2, variances),
            }

        def measure_setting(kind: str, depth: int, width: int) -> Results:
            name = f"{kind}, depth {depth}, width {width}"
            return context.run_part(name, measure_kernels, kind, depth, width)

        results: Results = {
            kind: [[measure_setting(kind, depth, w) for w in self.draws] for depth in self.depths]
            for kind in ("shared", "independent")
        }
        euler = context.run_part("Euler's error", _measure_euler, x, self.euler_depths, seed)
        growth = [context.run_part(f"time {t:g}", _measure_growth, x, t, seed) for t in self.times]
        return results | {"depths": self.depths, "euler": euler, "growth": growth}

    def evaluate_claims(self, results: Results) -> ClaimResults:
        shared, independent = results["shared"][-1], results["independent"][-1]
        yield evaluate_claim(
            "Wide, deep ResNets with shared weights have the Neural ODE's kernel",
            "relative distance of their average kernel from it",
            shared[-1]["average_from_ode"],
            below=0.1,
        )
        yield evaluate_claim(
            "Each one's kernel converges to it as the width grows",
            "slope of the error against width, at the largest depth",
            statistics.fit_slope(shared, "width", "error"),
            below=-0.25,
        )
        yield evaluate_claim(
            "With independent weights the kernel is a different one",
            "relative distance of their average kernel from the Neural ODE's",
            independent[-1]["average_from_ode"],
            above=0.1,
        )
        yield evaluate_claim(
            "That kernel is one hidden layer's (Prop. 4.6)",
            "relative distance of their average kernel from it",
            independent[-1]["average_from_shallow"],
            below=0.1,
        )
        claim = "A ResNet approaches its Neural ODE as 1 / depth (Prop. 4.1)"
        yield evaluate_claim(claim, "slope", results["euler"]["slope"], between=(-1.1, -0.9))
        yield evaluate_claim(
            "Narrow, deep ResNets are not Gaussian",
            f"excess kurtosis at width {shared[0]['width']}, depth {results['depths'][-1]}",
            shared[0]["excess_kurtosis"],
            above=0.5,
        )
        first, last = results["growth"][0], results["growth"][-1]
        quantity = f"variance at T = {last['time']:g} over that at T = {first['time']:g}"
        claim = "With σ_w = 1 the variance grows with time (Remark 4.7)"
        yield evaluate_claim(claim, quantity, last["fixed"] / first["fixed"], above=2)
        claim = "σ_w = 1/T stops that growth"
        yield evaluate_claim(claim, quantity, last["scaled"] / first["scaled"], between=(0.9, 1.1))

    def plot_results(self, results: Results) -> Figure:
        figure, (shared, independent, average, euler, tails, growth) = plotting.create_grid(2, 3)
        widths, depths = get_column(results["shared"][0], "width"), results["depths"]
        error_label = "relative error from the Neural ODE's kernel"
        for axes, kind, key, y_label in (
            (shared, "shared", "error", error_label),
            (independent, "independent", "error", error_label),
            (tails, "shared", "excess_kurtosis", "the output's excess kurtosis"),
        ):
            for depth, rows, color in zip(depths, results[kind], COLORS, strict=False):
                plot_loglog(axes, widths, get_column(rows, key), f"depth {depth}", color)
            label_axes(axes, problems.ODE_NETWORKS[kind], "width", y_label, widths)
        independent.sharey(shared)

        for kind, color in (("shared", ORANGE), ("independent", GREEN)):
            errors = [rows[-1]["average_from_ode"] for rows in results[kind]]
            plot_loglog(average, depths, errors, problems.ODE_NETWORKS[kind], color)
        title = f"The average kernel at width {widths[-1]}"
        label_axes(average, title, "depth", error_label, depths)

        depths, errors = results["euler"]["depths"], results["euler"]["errors"]
        label = plotting.append_slope("same weights", results["euler"]["slope"])
        plot_loglog(euler, depths, errors, label, BLUE, "o")
        plotting.plot_power_law(euler, depths, errors[-1].value, -1)
        label_axes(euler, "ResNet against Neural ODE", "depth", "relative error of h(T)", depths)

        rows, times = results["growth"], get_column(results["growth"], "time")
        for key, label, color in (("fixed", "$σ_w$ = 1", BLUE), ("scaled", "$σ_w$ = 1/T", ORANGE)):
            growth.plot(times, get_column(rows, key), color=color, lw=1)
            plot_loglog(growth, times, get_column(rows, f"{key}_simulated"), label, color, "o")
        title = "Simulated (points) and computed (lines)"
        label_axes(growth, title, "time T", "the Neural ODE's output variance", times)
        return figure


def _compute_error(values: np.ndarray, reference: np.ndarray) -> float:
    """Return the RMS difference from `reference`, relative to its RMS."""
    return float(np.sqrt(np.mean((values - reference) ** 2) / np.mean(reference**2)))


def _measure_euler(x: Float[np.ndarray, "n d"], depths: tuple[int, ...], seed: int) -> Results:
    """Return ‖h^L − h(T)‖ / ‖h(T)‖, for ResNets and Neural ODEs with the same weights."""
    vector_field = (ww.ReLU(), ww.Dense())

    def sample_final_states(block: ww.Layer) -> Float[np.ndarray, "draws n width"]:
        net = ww.Sequential(ww.Dense(), block, ww.Dense())

        def sample_final_state(key: PRNGKeyArray) -> Float[Array, "n width"]:
            hidden_params = net.init(key, x, width=_EULER_WIDTH)[:-1]
            return compute_features(net, hidden_params, jax.numpy.asarray(x))

        with jax.enable_x64(True):
            keys = jax.random.split(jax.random.key(seed), _EULER_DRAWS)
            return np.asarray(jax.jit(jax.vmap(sample_final_state))(keys))

    reference = sample_final_states(ww.NeuralODE(*vector_field, steps=_REFERENCE_STEPS))
    states = [sample_final_states(ww.ResNet(*vector_field, depth=depth)) for depth in depths]
    errors = np.array([list(map(_compute_error, draws, reference)) for draws in states])
    slope = jackknife(lambda e: np.polyfit(np.log(depths), np.log(e.mean(0)), 1)[0], errors.T)
    return {"depths": depths, "errors": list(map(estimate_mean, errors)), "slope": slope}


def _measure_growth(x: Float[np.ndarray, "n d"], time: float, seed: int) -> Results:
    """Return the computed and simulated variance at `x[0]`, with σ_w = 1 and with σ_w = 1/T."""
    row: Results = {"time": time}
    for key, weight_var in (("fixed", 1.0), ("scaled", time**-2)):
        net = ww.neural_ode(time, weight_var=weight_var)
        variances = ww.empirical_kernel(net, x[:1], width=256, draws=64, seed=seed)
        row |= {key: ww.kernel(net, x[:1])[0, 0], f"{key}_simulated": estimate_mean(variances)}
    return row
