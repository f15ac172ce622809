"""The finite-width paper's CNN on CIFAR-10: its posterior against its GP and the correction."""

import math
import time
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator

import widthwise as ww
from widthwise.core.monte_carlo import estimate_mean_square
from widthwise.core.results import compute_rms
from widthwise.corrections import route
from widthwise.experiments import chains, costs, plotting, problems, statistics, verdicts
from widthwise.experiments.plotting import BLUE, GRAY, GREEN, ORANGE, plot_errorbars, plot_loglog
from widthwise.experiments.runner import Experiment, ExperimentContext
from widthwise.experiments.statistics import Results, compute_ratio, estimate_mean, get_column
from widthwise.experiments.verdicts import FAILS, MARGIN, ClaimResult, ClaimResults, evaluate_claim
from widthwise.inference.finite_width import MIN_WIDTH_FACTOR

type Outputs = Float[np.ndarray, "n_test classes"]
#: Independent estimates of the mean's coefficient of 1/C.
type Replicates = Float[np.ndarray, "replicates n_test classes"]

_PAPER_CHANNELS = (8, 16, 32, 48, 64, 80, 112)
_SLOPE_TOLERANCE = 0.5
# The relative error to which the cost of a correction that is lost in its noise is extrapolated.
_TARGET_CORRECTION_RTOL = 0.15
# The corrected loss is plotted up to this multiple of `min_width`.
_MAX_PLOTTED_WIDTH_FACTOR = 16
# The loss axis is linear within this distance of the GP's loss, and logarithmic beyond it.
_LINEAR_LOSS_RANGE = 0.01
_LOSS_TICKS = (-0.1, -0.01, -0.005, 0, 0.005, 0.01, 0.1, 1, 10, 100)
# For the time estimate: the sampler's gradients per step with ten images, its warm-up in steps, and
# the cost of one sample of the correction for one pair of images.
_GRADIENTS_PER_STEP, _WARM_UP_STEPS, _SAMPLE_FLOPS_PER_PAIR = 7, 20, 2e6


@dataclass(frozen=True)
class CnnFewImagesExperiment(Experiment):
    """Sampled CNNs against their GP, the correction and the labels, by channel count.

    Attributes:
        points: The number of training images.
        tests: The number of test images.
        steps: The sampler's steps per chain, by channel count.
        samples: The number of channels to draw for each replicate of the correction.
        replicates: The number of independent estimates of the correction. Its errors are correlated
            between outputs, so a loss gets its error from the scatter of these estimates.
        noise: The noise variance.
        bias_var: The bias variance.
        chains: The number of chains.
    """

    name, source, data = "cnn-few-images", "finite-width paper, Fig. 3", "cifar10"
    title = "With ten training images a CNN converges to its GP, and can beat it"

    points: int
    tests: int
    steps: dict[int, int]
    samples: int
    replicates: int
    noise: float
    bias_var: float
    chains: int = 2

    scales = (
        (10, 20, {4: 32, 8: 32}, 512, 3, 0.1, 0.1),
        (10, 200, {8: 128, 24: 112, 64: 72}, 512, 6, 0.1, 0.1),
        (10, 2000, dict.fromkeys(_PAPER_CHANNELS, 1000), 16_384, 16, 0.1, 0.1, 4),
    )

    def estimate_flops(self) -> float:
        # More images constrain the weights more, which shortens the leapfrog steps.
        gradient_count = _GRADIENTS_PER_STEP * (self.points / 10) ** 0.5
        step_passes = chains.PASSES_PER_GRADIENT * gradient_count * self.points + self.tests
        flops = sum(
            (steps + _WARM_UP_STEPS) * self.chains * step_passes * problems.estimate_cnn_flops(c)
            for c, steps in self.steps.items()
        )
        pair_count = self.points * (self.points + self.tests)
        flops += self.replicates * self.samples * pair_count * _SAMPLE_FLOPS_PER_PAIR
        return chains.STARTUP_FLOPS * (2 * len(self.steps) + 4) + flops

    def measure(self, context: ExperimentContext) -> Results:
        problem = problems.create_cnn_problem(context.images, self.bias_var)
        posterior = problem.fit_posterior(self.noise)
        gp = posterior.mean(problem.x_test)

        def sample_network(channels: int) -> Results:
            start = time.process_time()
            options = {"noise": self.noise, "steps": self.steps[channels], "chains": self.chains}
            # Gradients are in float32 anyway. With millions of weights, float32 positions would add
            # enough rounding error to the energy for the Metropolis test to reject most steps.
            run = chains.run_chains(ww.sample, problem, context, width=channels, **options)
            # The run's sampling error is common to all test images, so their variance omits it.
            batch_losses = 2 * np.mean(run.batches * (run.mean - problem.y_test), axis=(2, 3))
            segments = np.array_split(batch_losses, min(4, batch_losses.shape[1]), axis=1)
            return chains.summarize_convergence(run) | {
                "core_seconds": time.process_time() - start,
                "channels": channels,
                "gp": chains.compute_distance(run, gp),
                "loss_error": estimate_mean([segment.mean(axis=1) for segment in segments]).error,
                "mean": run.mean,
                "mean_error": run.mean_error,
            }

        def compute_replicate(index: int) -> Results:
            start, seed = time.process_time(), context.seed * self.replicates + index
            correction = posterior.correction(problem.x_test, samples=self.samples, seed=seed)
            row = {key: getattr(correction, key) for key in ("mean", "mean_error", "min_width")}
            return row | {"core_seconds": time.process_time() - start}

        runs = [context.run_part(f"{c} channels", sample_network, c) for c in self.steps]
        replicates = [
            context.run_part(f"correction {index + 1}", compute_replicate, index)
            for index in range(self.replicates)
        ]
        return {"points": self.points} | summarize_parts(runs, replicates, gp, problem.y_test)

    def evaluate_claims(self, results: Results) -> ClaimResults:
        rows = results["runs"]
        claim = "The CNN's distance from its GP tends to 1/C²"
        slope = verdicts.evaluate_limiting_slope(claim, rows, "channels", _SLOPE_TOLERANCE)
        channels = verdicts.compute_asymptotic_width(rows[-1]["min_width"], _SLOPE_TOLERANCE)
        if rows[-2:][0]["channels"] < channels:
            yield _add_width_cost(slope, rows[-1], channels, 2 * channels)
        else:
            yield costs.add_sampling_cost(slope, rows[-2:])
        yield from _evaluate_losses(rows)
        # Results of format 1 have no such entry, and their correction is lost in its noise.
        yield from _evaluate_correction(results.get("correction"), rows[-1])

    def plot_results(self, results: Results) -> Figure:
        figure, (left, right) = plotting.create_grid(1, 2)
        rows, (loss, error) = results["runs"], results["gp_loss"]
        ticks = channels = get_column(rows, "channels")
        slope = statistics.fit_slope(rows[-2:], "channels", "gp")
        label = plotting.append_slope("GP", slope).replace("slope", "last slope")
        plot_loglog(left, channels, get_column(rows, "gp"), label, BLUE)
        right.axhline(0, color=BLUE, ls="--", label=f"GP, loss {loss:.4f} ± {error:.4f}")
        plot_errorbars(right, channels, get_column(rows, "excess_loss"), "finite CNN", GREEN)
        right.set_xscale("log")
        title = f"CIFAR-10, {results['points']:,} training images"
        loss_label = "test loss minus the GP's"
        if (correction := results.get("correction")) and correction["resolved"]:
            _plot_correction(left, right, correction, rows)
            ticks = get_column(correction["predictions"], "channels")[::2]
            loss_label += f" (linear within ±{_LINEAR_LOSS_RANGE})"
        else:
            title += "\n(the correction is lost in its noise, and not shown)"
        y_labels = "squared distance from the CNN", loss_label
        for axes, label in zip((left, right), y_labels, strict=True):
            plotting.mark_unmixed_runs(axes, channels, rows)
            plotting.label_axes(axes, title, "channels C", label, ticks)
        return figure


class CnnMoreImagesExperiment(CnnFewImagesExperiment):
    """The same measurements with a larger training set."""

    name, source = "cnn-more-images", "finite-width paper, Fig. H.3"
    title = "The same with more training images"

    scales = (
        (20, 20, {4: 16, 8: 16}, 512, 3, 0.2, 1.0),
        (30, 40, {4: 64, 8: 64}, 512, 3, 0.2, 1.0),
        (1000, 1000, dict.fromkeys(_PAPER_CHANNELS, 1000), 16_384, 16, 0.2, 1.0, 4),
    )


def summarize_parts(
    runs: list[Results], replicates: list[Results], gp: Outputs, y_test: Outputs
) -> Results:
    """Return the results, from the sampler's runs and the replicates of the correction.

    A correction that is lost in its noise gives no predictions.
    """
    coefficients = np.array(get_column(replicates, "mean"))
    mean_square = estimate_mean_square([coefficients])
    min_width = estimate_mean(get_column(replicates, "min_width"))
    errors = np.array(get_column(replicates, "mean_error")) / math.sqrt(len(replicates))
    # The scatter of few replicates can be small by chance, so their own errors must agree.
    is_resolved = mean_square.resolved and route.is_resolved(coefficients.mean(axis=0), errors)
    correction = {
        "resolved": is_resolved,
        "mean_square": mean_square,
        "squared_error": np.mean(errors**2),
        "min_width": min_width,
        "core_seconds": sum(get_column(replicates, "core_seconds")),
    }
    gp_losses = np.mean((gp - y_test) ** 2, axis=1)
    rows, narrowest_losses = [], _compute_image_losses(runs[0], y_test)
    for run in statistics.restore_estimates(runs):
        # The differences are paired by image, since the models' errors are correlated.
        losses, loss_errors = _compute_image_losses(run, y_test), [run["loss_error"]]
        row = {key: value for key, value in run.items() if key not in ("mean", "mean_error")}
        row["min_width"] = round(min_width.value)
        row["excess_loss"] = _estimate_test_mean(losses - gp_losses, loss_errors)
        loss_errors.append(runs[0]["loss_error"])
        row["excess_over_narrowest"] = _estimate_test_mean(losses - narrowest_losses, loss_errors)
        if is_resolved:
            row |= _compare_with_correction(run, gp, coefficients / run["channels"])
        rows.append(row)
    if is_resolved:
        first = runs[0]["channels"]
        last = max(_MAX_PLOTTED_WIDTH_FACTOR * min_width.value, runs[-1]["channels"])
        channel_counts = (first * 2**k for k in range(math.ceil(math.log2(last / first)) + 1))
        correction["loss_coefficient"] = _predict_excess_loss(gp - y_test, coefficients, 0.0)
        correction["predictions"] = [
            {"channels": c, "excess_loss": _predict_excess_loss(gp - y_test, coefficients / c, 1.0)}
            for c in channel_counts
        ]
    return {"gp_loss": estimate_mean(gp_losses), "runs": rows, "correction": correction}


def _compute_image_losses(run: Results, y_test: Outputs) -> Float[np.ndarray, " n_test"]:
    """Return each test image's loss, without the bias from the run's sampling error."""
    return np.mean((run["mean"] - y_test) ** 2 - np.square(run["mean_error"]), axis=1)


def _estimate_test_mean(values: Float[np.ndarray, " n_test"], errors: list[float]) -> ww.Measured:
    """Return the mean over test images, whose error includes `errors` that they all share."""
    value, error = estimate_mean(values)
    return ww.Measured(value, math.hypot(error, *errors))


def _compare_with_correction(run: Results, gp: Outputs, shifts: Replicates) -> Results:
    """Compare a run's shift from the GP with the predicted `shifts`, including both errors."""
    shift, run_error = run["mean"] - gp, compute_rms(run["mean_error"])
    value, error = estimate_mean(np.mean(shifts * shift, axis=(1, 2)))
    # This bounds the effect of the run's errors, whatever their correlation.
    product = ww.Measured(value, math.hypot(error, run_error * compute_rms(shifts.mean(axis=0))))
    return {
        "corrected": estimate_mean_square([shifts - shift]).less_noise(run["mean_error"]),
        "projection": compute_ratio(product, run["gp"]),
    }


def _predict_excess_loss(
    residuals: Outputs, shifts: Replicates, quadratic_weight: float
) -> ww.Measured:
    """Return the change in test loss when `shifts` are added to the GP's `residuals`.

    The error covers the choice of test images and the scatter of `shifts`. A `quadratic_weight` of
    1 gives the whole change, and 0 gives the part that is linear in `shifts`.
    """

    def compute_changes(sample: Replicates) -> Float[np.ndarray, " n_test"]:
        shift = sample.mean(axis=0)
        square = shift**2 - sample.var(axis=0, ddof=1) / len(sample)
        return np.mean(2 * residuals * shift + quadratic_weight * square, axis=1)

    _, error = statistics.jackknife(lambda sample: compute_changes(sample).mean(), shifts)
    return _estimate_test_mean(compute_changes(shifts), [error])


def _evaluate_losses(rows: list[Results]) -> ClaimResults:
    """Yield the claims about the sampled networks' test losses."""

    def rank_run(row: Results) -> tuple[bool, float]:
        return not row["mixed"], row["excess_loss"].value + MARGIN * row["excess_loss"].error

    best = min(rows, key=rank_run)
    result = evaluate_claim(
        "A finite CNN can beat its GP",
        f"its test loss minus the GP's, at {best['channels']} channels",
        best["excess_loss"],
        below=0,
        runs=[best],
    )
    yield costs.add_sampling_cost(result, [best])
    # The ends of the range are the narrowest network and the GP.
    interior = min(rows[1:] or rows, key=lambda row: (not row["mixed"], row["excess_loss"].value))
    difference, end = interior["excess_loss"], "the GP's"
    if rows[0]["excess_loss"].value < 0:
        unpaired = statistics.compute_difference(difference, rows[0]["excess_loss"])
        difference = interior.get("excess_over_narrowest", unpaired)
        end = f"that at {rows[0]['channels']}"
    result = evaluate_claim(
        "There is an optimal width",
        f"the loss at {interior['channels']} channels minus {end}",
        difference,
        below=0,
        runs=[rows[0], interior],
        added=True,
    )
    yield costs.add_sampling_cost(result, [rows[0], interior])


def _evaluate_correction(correction: Results | None, widest: Results) -> ClaimResults:
    """Yield the claims about the correction, which are unresolved if it is lost in its noise."""
    is_resolved = correction is not None and correction["resolved"]
    correction, width_text = correction or {}, f"at {widest['channels']} channels"
    gain = evaluate_claim(
        "First order predicts that a wide CNN beats its GP",
        "the coefficient of 1/C in the test loss",
        correction.get("loss_coefficient"),
        below=0,
        added=True,
    )
    direction = evaluate_claim(
        "The correction points from the GP towards the CNN",
        f"its projection on the CNN's shift from the GP, over that shift, {width_text}",
        widest.get("projection"),
        above=0,
        runs=[widest],
        added=True,
    )
    accuracy = evaluate_claim(
        "In a wide CNN the correction is closer than the GP",
        f"its squared distance over the GP's, {width_text}",
        compute_ratio(widest["corrected"], widest["gp"]) if is_resolved else None,
        below=1,
        runs=[widest],
        added=True,
    )
    if is_resolved:
        yield costs.add_sampling_cost(gain, [correction])
        yield costs.add_sampling_cost(direction, [correction, widest])
    else:
        note, seconds = "the correction is lost in its noise", math.nan
        if correction:
            target = _TARGET_CORRECTION_RTOL**2 * correction["mean_square"].upper_bound
            seconds = costs.extrapolate_core_seconds(
                correction, correction["squared_error"] / target
            )
        accuracy = accuracy.mark_unresolved(note)
        yield from (costs.add_cost(r.mark_unresolved(note), seconds) for r in (gain, direction))
    channels = MIN_WIDTH_FACTOR * widest["min_width"]
    if widest["channels"] >= channels:
        yield costs.add_sampling_cost(accuracy, [correction, widest])
        return
    if accuracy.verdict == FAILS:
        accuracy = accuracy.mark_unresolved(f"the limit needs widths from {channels:,}")
    yield _add_width_cost(accuracy, widest, channels)


def _add_width_cost(result: ClaimResult, run: Results, *channel_counts: int) -> ClaimResult:
    """Return `result` with the cost of repeating `run` at each of `channel_counts`."""
    flops = sum(map(problems.estimate_cnn_flops, channel_counts))
    factor = flops / problems.estimate_cnn_flops(run["channels"])
    return costs.add_cost(result, factor * costs.extrapolate_core_seconds(run))


def _plot_correction(left: Axes, right: Axes, correction: Results, rows: list[Results]) -> None:
    """Add the corrected prediction to the panels of distances and of losses."""
    plot_loglog(
        left, get_column(rows, "channels"), get_column(rows, "corrected"), "corrected", ORANGE
    )
    predictions, min_width = correction["predictions"], correction["min_width"]
    channels, (value, error) = (
        np.array(get_column(predictions, "channels")),
        correction["mean_square"],
    )
    left.plot(channels, value / channels**2, ":", color=BLUE, label="GP, as first order predicts")
    lower, upper = ((value + sign * error) / channels**2 for sign in (-1, 1))
    left.fill_between(channels, lower, upper, color=BLUE, alpha=0.2, lw=0)
    losses, is_valid = np.array(get_column(predictions, "excess_loss")), channels >= min_width.value
    right.plot(channels, losses[:, 0], ":", color=ORANGE, lw=1)
    plot_errorbars(right, channels[is_valid], losses[is_valid], "corrected", ORANGE)
    if not is_valid.all():
        label = "corrected, below min_width"
        plot_errorbars(right, channels[~is_valid], losses[~is_valid], label, ORANGE, "_")
    right.set_yscale("symlog", linthresh=_LINEAR_LOSS_RANGE, linscale=2)
    right.yaxis.set_major_locator(FixedLocator(_LOSS_TICKS))
    right.yaxis.set_major_formatter(lambda loss, _: f"{loss:g}".replace("-", "−"))
    for axes in (left, right):
        label = f"min_width, {min_width.value:,.0f} ± {min_width.error:,.0f}"
        axes.axvline(min_width.value, color=GRAY, lw=0.8, ls="-.", label=label)
