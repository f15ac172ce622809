"""The time until the test means' standard error is 1% of the posterior standard deviation.

Each time is the set-up (compilation and warm-up) plus an extrapolation from a short run's cost,
which is its squared standard error times its seconds.
"""

import time

import data
import numpy as np
from harness import create_ratio_row, measure, measure_peer

import widthwise as ww

RELATIVE_ERROR = 0.01
# The label, and the target speed-up over NUTS.
PROBLEMS = {
    "square": ("Fig. 2, quadratic", 100),
    "relu": ("Fig. 2, ReLU", 100),
    "deep": ("depth 3, width 64, n = 40", 5),
    "cnn": ("two convolutions, 16 channels, n = 40", 5),
}


def bind_sampler(name):
    """Return `ww.sample` with the network, data, width and noise of a problem."""
    specification, activation, arrays, width, noise = data.make_sampling_problem(name)
    layers = []
    for kind, variance in specification[:-1]:
        linear = (
            ww.Conv((3,), weight_var=variance) if kind == "conv" else ww.Dense(weight_var=variance)
        )
        layers += [linear, ww.Square() if activation == "square" else ww.ReLU()]
    if specification[0][0] == "conv":
        layers.append(ww.Flatten())
    net = ww.Sequential(*layers, ww.Dense(weight_var=specification[-1][1]))
    return lambda **options: ww.sample(net, *arrays, width=width, noise=noise, **options)


def prepare_fixed_steps(name, steps):
    """Run a fixed number of steps per chain, so that two versions do equal work."""
    sample = bind_sampler(name)
    return lambda: sample(steps=steps, chains=2).mean


def prepare_sampler(name, seconds):
    sample = bind_sampler(name)

    def time_run(**options):
        start = time.perf_counter()
        run = sample(**options)
        return time.perf_counter() - start, run

    def call():
        # The first run compiles and warms up, and the second only warms up.
        setup_seconds, warmup_seconds = time_run(steps=1)[0], time_run(steps=1)[0]
        total_seconds, run = time_run(rtol=1e-9, max_seconds=seconds)
        return {
            "setup_seconds": setup_seconds,
            "cost": np.mean(run.mean_error**2) * (total_seconds - warmup_seconds),
            "mean": run.mean[:, 0],
            "error": run.mean_error[:, 0],
            "variance": run.variance[:, 0],
        }

    return call


def generate_problem_rows(name):
    label, target = PROBLEMS[name]
    result = measure(prepare_sampler, 0, name=name, seconds=10).result
    nuts = measure_peer(
        "blackjax", "prepare_sampler", 0, name=name, seconds=20, warmup_steps=150
    ).result
    squared_differences = (result["mean"] - nuts["mean"]) ** 2
    if np.mean(squared_differences / (result["error"] ** 2 + nuts["error"] ** 2)) > 4:
        raise AssertionError(f"{label}: the means differ from those of NUTS")
    variance = result["variance"].mean()
    seconds, nuts_seconds = (
        run["setup_seconds"] + run["cost"] / (RELATIVE_ERROR**2 * variance)
        for run in (result, nuts)
    )

    def create_row(peer_name, peer_seconds, minimum):
        times = f"{seconds:.3g} s", f"{peer_name} {peer_seconds:,.0f} s"
        return create_ratio_row(
            f"Sampler to 1%, {label}", *times, peer_seconds / seconds, minimum=minimum
        )

    yield create_row("NUTS", nuts_seconds, target)
    if name in ("square", "relu"):
        peer = measure_peer("pytorch", "prepare_langevin_autocorrelation", 0, name=name, seconds=20)
        lag, squared_change = peer.result
        # The autocorrelation is a mixture of exponentials, so one exponential understates its time.
        correlation = max(1 - squared_change / (2 * variance), 0.05)
        yield create_row(
            "PyTorch, at least", 2 * lag / -np.log(correlation) / RELATIVE_ERROR**2, 1000
        )


def generate_rows(options):
    for name in PROBLEMS:
        yield from generate_problem_rows(name)
