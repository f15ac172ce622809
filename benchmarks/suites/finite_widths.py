"""Finite widths at the sizes of research problems: MNIST, regression tables and separate modes."""

import time

import data
import numpy as np
from harness import Row, create_limit_row, create_ratio_row, measure
from sklearn.model_selection import train_test_split

import widthwise as ww
from widthwise.sklearn import NetworkRegressor

# The training size, depth, width, noise and time limit of each run.
MNIST_RUNS = [(1000, 1, 512, 0.1, 45), (2000, 2, 256, 0.02, 600)]
# The number of splits, the mean test log density to reach, and the time limit of one split.
TABLES = {"concrete": (20, -2.85, 60), "energy": (20, -0.2, 60), "kin8nm": (5, 1.25, 180)}
AIRFOIL_RMSE, AIRFOIL_SECONDS = 0.1215, 240


def prepare_mnist(mnist, n, depth, width, noise, seconds):
    x, y, x_test, _ = data.load_mnist(mnist, n, 500)

    def call():
        options = {"width": width, "noise": noise, "rtol": 0.05, "max_seconds": seconds}
        run = ww.sample(ww.mlp(depth), x, y, x_test, **options)
        errors = run.mean_error / np.sqrt(run.variance)
        summary = f"{run.diagnostics}; {'; '.join(run.diagnostics.problems) or 'converged'}"
        return {"rms": np.sqrt(np.mean(errors**2)), "converged": run.converged, "text": summary}

    return call


def prepare_steps(mnist, n):
    """The call takes one step in each of four chains, with two layers of 256 units."""
    from widthwise.core.precision import use_precision
    from widthwise.mcmc import preconditioner, problem, sampler, transition

    x, y, x_test, _ = data.load_mnist(mnist, n, 10)
    with use_precision():
        finite, _ = problem.create_finite_problem(
            ww.mlp(2), x, y, x_test, 256, 0.1, dtype=np.dtype(float)
        )
        algorithm = sampler.Sampler(finite)
        states = [algorithm.create_state(finite.draw_params(np.random.default_rng(0)))] * 4
        settings = algorithm.create_settings(0.05, states)._replace(
            preconditioner=preconditioner.estimate_preconditioner([states[0].position], n),
            step_size=1e-3,
        )
    return lambda: len(transition.run_blocks(algorithm.build_kernel(settings), states, [[0]], 1, 1))


def score_regressor(regressor, x, y, test):
    """Return the seconds, RMSE, mean log density and 95% intervals' coverage on one split."""
    train, start = np.setdiff1d(np.arange(len(x)), test), time.perf_counter()
    mean, std = regressor.fit(x[train], y[train]).predict(x[test], return_std=True)
    seconds, residuals = time.perf_counter() - start, y[test] - mean
    log_density = regressor.predict_log_density(x[test], y[test]).mean()
    return (
        seconds,
        np.sqrt(np.mean(residuals**2)),
        log_density,
        np.mean(abs(residuals) < 1.96 * std),
    )


def prepare_table(uci, name, split_count):
    arrays = np.load(uci)
    x, y, splits = (arrays[f"{name}_{key}"] for key in ("x", "y", "test_indices"))
    regressor = NetworkRegressor(width=50)
    return lambda: np.array([score_regressor(regressor, x, y, t) for t in splits[:split_count]])


def prepare_airfoil(uci):
    x, y = (np.load(uci)[f"airfoil_{key}"] for key in "xy")
    train, test = train_test_split(np.arange(len(x)), test_size=0.2, random_state=0)
    regressor = NetworkRegressor(ww.mlp(4), width=16, max_seconds=AIRFOIL_SECONDS - 5)
    return lambda: np.array(score_regressor(regressor, x, (y - y.mean()) / y[train].std(), test))


def estimate_unit_mean(x, y, x_test, noise, generator, count=300_000):
    """Return the posterior mean of `mlp()` at width 1 and its error, by importance sampling."""
    weights = generator.standard_normal((count, x.shape[1])) * np.sqrt(2 / x.shape[1])
    biases = generator.standard_normal((count, 1)) * np.sqrt(0.1)
    train, test = (np.sqrt(2) * np.maximum(weights @ v.T + biases, 0) for v in (x, x_test))
    # The normal equations of the unit's readout weight and of the bias.
    a, b = np.sum(train**2, axis=1) + noise, np.sqrt(0.1) * train.sum(axis=1)
    c, u, v = 0.1 * len(x) + noise, train @ y, np.sqrt(0.1) * y.sum()
    determinant = a * c - b**2
    slope, offset = (c * u - b * v) / determinant, (a * v - b * u) / determinant
    log_weights = (slope * u + offset * v) / noise / 2 - np.log(determinant) / 2
    shares = np.exp(log_weights - log_weights.max())
    shares /= shares.sum()
    means = test * slope[:, None] + np.sqrt(0.1) * offset[:, None]
    return shares @ means, np.sqrt(shares**2 @ (means - shares @ means) ** 2)


def prepare_two_modes(count):
    """One unit fits either half of |x·u|. The call returns each run's largest error in sigmas."""

    def run_problem(seed):
        generator = np.random.default_rng(seed)
        half = generator.standard_normal(((5, 20, 50)[seed % 3], 2))
        x, direction = np.concatenate([half, -half]), np.array([0.6, 0.8])
        noise = 10 ** generator.uniform(-1.5, -0.7)
        # The tilt gives the modes weights whose ratio is from about 1 to 100.
        y = abs(x @ direction) + generator.uniform(-3, 3) * noise / len(x) * (x @ direction)
        x_test = np.array([2 * direction, -2 * direction])
        run = ww.sample(ww.mlp(), x, y, x_test, width=1, noise=noise, rtol=0.05, seed=seed)
        mean, error = estimate_unit_mean(x, y, x_test, noise, generator)
        return run.converged, np.max(abs(run.mean - mean) / np.hypot(run.mean_error, error))

    return lambda: np.array([run_problem(seed) for seed in range(count)], float)


def create_mnist_row(mnist, n, depth, width, noise, seconds):
    sizes = {"n": n, "depth": depth, "width": width, "noise": noise}
    timing = measure(prepare_mnist, 0, mnist=mnist, seconds=seconds - 1, **sizes)
    rms, is_converged = timing.result["rms"], bool(timing.result["converged"])
    label = f"Error on MNIST, n = {n:,}, {depth} × {width} units, noise {noise}"
    measured = f"{rms:.1%} in {timing}; {timing.result['text']}"
    return Row(
        label, measured, f"5% in {seconds} s", 0.05 / rms, "≥ 1×", is_converged and rms <= 0.05
    )


def generate_scaling_rows(mnist):
    small, large = (measure(prepare_steps, 2, mnist=mnist, n=n) for n in (2500, 10_000))
    for label, name, unit in (("time", "warm_seconds", "s"), ("memory", "peak_gb", "GB")):
        first, second = getattr(small, name), getattr(large, name)
        texts = f"{second:.3g} {unit}", f"{first:.3g} {unit}"
        label = f"A step's {label}, n = 10,000 over n = 2,500"
        yield create_ratio_row(label, *texts, second / first, maximum=4.4)


def generate_table_rows(uci, name):
    split_count, target, max_seconds = TABLES[name]
    scores = measure(prepare_table, 0, uci=uci, name=name, split_count=split_count).result
    _, rmse, log_density, coverage = scores.mean(axis=0)
    error = scores[:, 2].std(ddof=1) / np.sqrt(split_count)
    measured = f"{log_density:.3f} ± {error:.3f}, RMSE {rmse:.3g}"
    yield Row(f"Log density, {name}", measured, target, None, "≥", log_density >= target)
    yield Row(f"Coverage, {name}", f"{coverage:.1%}", "95%", None, "± 3%", 0.92 <= coverage <= 0.98)
    yield create_limit_row(f"Slowest split, {name}", scores[:, 0].max(), max_seconds, "s")


def create_airfoil_row(uci):
    seconds, rmse, log_density, _ = measure(prepare_airfoil, 0, uci=uci).result
    text = f"{rmse:.4f} in {seconds:.0f} s, log density {log_density:.2f}"
    return create_limit_row("RMSE, airfoil, 4 × 16 units", rmse, AIRFOIL_RMSE, "", text)


def create_two_modes_row(count=200):
    is_converged, sigmas = measure(prepare_two_modes, 0, count=count).result.T
    largest = sigmas[is_converged > 0].max()
    text = f"{largest:.2f}, with {is_converged.sum():.0f} of {count} converged"
    return create_limit_row("Largest error with two modes", largest, 4.5, "standard errors", text)


def generate_rows(options):
    yield create_two_modes_row()
    if options.mnist:
        yield from (create_mnist_row(options.mnist, *run) for run in MNIST_RUNS)
        yield from generate_scaling_rows(options.mnist)
    if options.uci:
        for name in TABLES:
            yield from generate_table_rows(options.uci, name)
        yield create_airfoil_row(options.uci)
