"""The empirical NTK, against Neural Tangents' three implementations and `torch.func`."""

from dataclasses import replace

import finite_models
import jax
from harness import (
    create_limit_row,
    create_speedup_row,
    measure,
    measure_peer,
    require_agreement,
    select_fastest,
)

import widthwise as ww

STRUCTURED, JACOBIANS = "STRUCTURED_DERIVATIVES", "JACOBIAN_CONTRACTION"
PRODUCTS = "NTK_VECTOR_PRODUCTS"
# The label, the number of points, and for each peer's method its number of points and batch size.
# A method that would take minutes gets fewer points, and its time is scaled up linearly. That
# favours it, since its cost has a quadratic term.
PROBLEMS = {
    "mlp": (
        "MLP 784–1,024–1,024–10",
        1000,
        [(STRUCTURED, 1000, 0), (STRUCTURED, 1000, 500), (JACOBIANS, 4, 0), (PRODUCTS, 4, 0)],
        [(4, None)],
    ),
    "cnn": (
        "CNN with two convolutions and max pooling, 28 × 28",
        500,
        [(STRUCTURED, 100, 0), (JACOBIANS, 4, 0), (PRODUCTS, 4, 0)],
        [(500, None), (500, 10)],
    ),
}


def prepare_ntk(name, n):
    params, x = finite_models.make_problem(name, n)
    with jax.enable_x64():
        params = jax.device_put(params)
    apply = jax.jit(finite_models.create_apply(jax))
    return lambda: finite_models.select_corner(ww.compute_empirical_ntk(apply, params, x))


def measure_method(peer, timing, point_count, repeats=1, **arguments):
    """Return a peer's timing for `point_count` points, after checking its result."""
    measured = measure_peer(peer, "prepare_ntk", repeats, **arguments)
    require_agreement(f"{peer} with {arguments}", timing, measured, 1e-10)
    if (factor := point_count / arguments["n"]) == 1:
        return measured
    seconds = factor * measured.warm_seconds
    return replace(measured, first_seconds=seconds, warm_seconds=seconds)


def generate_rows(options):
    for name, (label, n, neural_tangents_methods, torch_methods) in PROBLEMS.items():
        label, timing = f"Empirical NTK, {label}, n = {n:,}", measure(prepare_ntk, name=name, n=n)
        peer = select_fastest(
            measure_method(
                "neural_tangents_ntk", timing, n, name=name, n=m, implementation=i, batch_size=b
            )
            for i, m, b in neural_tangents_methods
        )
        yield create_speedup_row(label, timing, "Neural Tangents", peer, 2)
        peer = select_fastest(
            measure_method("pytorch_ntk", timing, n, name=name, n=m, batch_size=b)
            for m, b in torch_methods
        )
        yield create_speedup_row("The same", timing, "torch.func", peer, 2)
        yield create_limit_row("Its peak memory", timing.peak_gb, 2, "GB")
    sizes = {"name": "small_mlp", "n": 20}
    timing = measure(prepare_ntk, 50, **sizes)
    peer = measure_method("neural_tangents_ntk", timing, 20, 50, implementation=STRUCTURED, **sizes)
    yield create_speedup_row(
        "Empirical NTK, MLP 20–128–128–3, n = 20", timing, "Neural Tangents", peer, 1
    )
