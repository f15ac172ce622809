"""The Neural ODE's GP against trained Neural ODEs, on MNIST."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import optax
from jaxtyping import Float
from matplotlib.figure import Figure

import widthwise as ww
from widthwise.core.cost_model import COMPILATION_FLOPS
from widthwise.experiments import plotting
from widthwise.experiments.problems import CLASS_COUNT
from widthwise.experiments.runner import Experiment, ExperimentContext
from widthwise.experiments.statistics import Results, estimate_mean, get_column
from widthwise.experiments.verdicts import ClaimResults, evaluate_claim, require_plateau
from widthwise.layers.static_analysis import estimate_forward_flops

_NOISE, _BATCH_SIZE, _PIXEL_COUNT = 1e-4, 100, 784
# This gives the prior about the targets' variance of 0.09. With a larger one, a trained network
# keeps much of its random initial function, which the GP's mean averages out.
_READOUT_VARIANCE = 0.1
# Weight decay alone would shrink the initial weights by exp(−this) over the training.
_TOTAL_WEIGHT_DECAY = 3.0
_VALIDATION_FRACTION = 0.2


@dataclass(frozen=True)
class OdeMnistExperiment(Experiment):
    """The test accuracy of the GP, and of networks trained with AdamW.

    Attributes:
        points: The number of training images, of which the last fifth is held out for validation.
        tests: The number of test images.
        widths: The trained networks' widths.
        steps: The number of optimiser steps.
        learning_rates: The initial learning rates, from which validation selects one per width.
        solver_steps: The number of fifth-order Runge–Kutta steps in a finite network.
    """

    name, source, data = "ode-mnist", "Neural ODE paper, Fig. 3, right", "mnist"
    title = "The GP beats trained Neural ODEs, which approach it as they widen"

    points: int
    tests: int
    widths: tuple[int, ...]
    steps: int
    learning_rates: tuple[float, ...] = (0.03, 0.1, 0.3)
    solver_steps: int = 2

    scales = (
        (625, 2000, (16, 128), 300, (0.1, 0.3)),
        (2500, 5000, (8, 32, 128, 512), 600),
        (25_000, 10_000, (8, 32, 128, 512, 2048), 20_000, (0.003, 0.01, 0.03, 0.1, 0.3), 8),
    )

    def _build_network(self) -> ww.Sequential:
        block = ww.NeuralODE(ww.ReLU(), ww.Dense(), steps=self.solver_steps)
        return ww.Sequential(ww.Dense(), block, ww.ReLU(), ww.Dense(weight_var=_READOUT_VARIANCE))

    def estimate_flops(self) -> float:
        net, image = self._build_network(), np.zeros((1, _PIXEL_COUNT))
        pass_count, n = 3 * _BATCH_SIZE * self.steps + self.tests, self.points
        flops = sum(pass_count * estimate_forward_flops(net, image, width) for width in self.widths)
        flops = (
            flops * len(self.learning_rates) + n**3 / 3 + 2 * _PIXEL_COUNT * n * (n + self.tests)
        )
        run_count = len(self.widths) * len(self.learning_rates)
        return 4 * COMPILATION_FLOPS * (run_count + 1) + 0.4 * flops

    def measure(self, context: ExperimentContext) -> Results:
        images, net = context.images, self._build_network()
        validation_count = round(_VALIDATION_FRACTION * self.points)
        n = self.points - validation_count
        # Without centring, the inputs are so aligned that one step can disable a ReLU for all.
        pixels = np.concatenate([images.x, images.x_test]) - images.x[:n].mean(axis=0)
        x, x_held_out = np.split(_normalize_images(pixels), [n])
        labels, held_out_labels = np.split(np.r_[images.labels, images.test_labels], [n])
        y = np.eye(CLASS_COUNT)[labels] - 1 / CLASS_COUNT
        options: dict[str, Any] = {"steps": self.steps, "batch_size": min(_BATCH_SIZE, n)}
        options |= {"seed": context.seed, "dtype": np.float32}

        def score_outputs(outputs: Float[np.ndarray, "held_out classes"]) -> Results:
            """Return the validation accuracy, and 100 or 0 for each test image."""
            scores = 100 * (outputs.argmax(axis=1) == held_out_labels)
            validation, test = np.split(scores, [validation_count])
            return {"validation": validation.mean(), "test": test}

        def score_gp() -> Results:
            return score_outputs(ww.posterior(net, x, y, noise=_NOISE).mean(x_held_out))

        def score_network(width: int, rate: float) -> Results:
            schedule = optax.cosine_decay_schedule(rate, self.steps)
            # The schedule's mean is half of its initial value.
            weight_decay = 2 * _TOTAL_WEIGHT_DECAY / (rate * self.steps)
            optimizer = optax.adamw(schedule, weight_decay=weight_decay)
            descent = ww.descend(net, x, y, x_held_out, width=width, optimizer=optimizer, **options)
            return score_outputs(descent.outputs) | {"learning_rate": rate}

        def select_network(width: int) -> Results:
            candidates = [
                context.run_part(f"width {width}, rate {rate:g}", score_network, width, rate)
                for rate in self.learning_rates
            ]
            return max(candidates, key=lambda candidate: candidate["validation"])

        gp = np.array(context.run_part("the GP", score_gp)["test"])
        selected = [select_network(width) for width in self.widths]
        networks = np.array(get_column(selected, "test"))
        # The differences are paired by image, since the models' errors are correlated.
        return {
            "gp": estimate_mean(gp),
            "average_lead": estimate_mean(gp - networks.mean(axis=0)),
            "gain_with_width": estimate_mean(networks[-1] - networks[0]),
            "learning_rates": get_column(selected, "learning_rate"),
            "networks": [
                {"width": w, "accuracy": estimate_mean(scores), "lead": estimate_mean(gp - scores)}
                for w, scores in zip(self.widths, networks, strict=True)
            ],
        }

    def evaluate_claims(self, results: Results) -> ClaimResults:
        yield evaluate_claim(
            "The GP generally beats trained Neural ODEs",
            "its lead in accuracy, in points, averaged over widths",
            results["average_lead"],
            above=0,
        )
        yield evaluate_claim(
            "Wider networks are more accurate",
            "the widest's lead over the narrowest, in points",
            results["gain_with_width"],
            above=0,
        )
        widest = results["networks"][-1]
        convergence = evaluate_claim(
            "Their accuracy converges to the GP's",
            f"the GP's lead at width {widest['width']}, in points",
            widest["lead"],
            between=(-2, 2),
        )
        yield require_plateau(convergence, get_column(results["networks"], "lead"))

    def plot_results(self, results: Results) -> Figure:
        figure, (axes,) = plotting.create_grid(1, 1)
        rows, (gp, error) = results["networks"], results["gp"]
        widths, accuracies = get_column(rows, "width"), get_column(rows, "accuracy")
        plotting.plot_errorbars(axes, widths, accuracies, "trained Neural ODE", plotting.ORANGE)
        axes.axhline(gp, color=plotting.BLUE, ls="--", label="its GP")
        axes.axhspan(gp - error, gp + error, color=plotting.BLUE, alpha=0.2, lw=0)
        axes.set_xscale("log")
        plotting.label_axes(axes, "MNIST", "width", "test accuracy, %", widths)
        return figure


def _normalize_images(images: Float[np.ndarray, "n h w c"]) -> Float[np.ndarray, "n pixels"]:
    """Flatten each image, and scale it to a root mean square of 1."""
    flat = images.reshape(len(images), -1)
    return flat / np.maximum(np.sqrt(np.mean(flat**2, axis=1, keepdims=True)), 1e-12)
