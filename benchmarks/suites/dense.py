"""Kernels of dense networks, against Neural Tangents and BoTorch."""

import data
from harness import create_speedup_row, measure, measure_peer, select_fastest

import widthwise as ww

# The activation, the depth and the target speed-up.
TARGETS = [("relu", 1, 3), ("relu", 3, 5), ("relu", 10, 8), ("erf", 3, 4), ("gelu", 3, 4)]


def prepare_kernel(n, preset="mlp", mnist=None, **options):
    x, net = data.load_vectors(n, mnist), getattr(ww, preset)(**options)
    return lambda: data.subsample_matrix(ww.kernel(net, x))


def measure_neural_tangents(batch_sizes=(0, 1000), repeats=2, **options):
    """Return its timing at the fastest of `batch_sizes`, where 0 means no batching."""
    return select_fastest(
        measure_peer("neural_tangents", "prepare_kernel", repeats, batch_size=size, **options)
        for size in batch_sizes
    )


def generate_rows(options):
    for activation, depth, target in TARGETS:
        label, sizes = (
            f"Kernel, 4,000 × 784, {activation}, depth {depth}",
            {"n": 4000, "depth": depth},
        )
        timing = measure(prepare_kernel, 5, activation=activation, **sizes)
        peer = measure_neural_tangents(activation=activation, **sizes)
        rows = [create_speedup_row(label, timing, "Neural Tangents", peer, target, 1e-9)]
        if activation == "relu":
            # BoTorch clips correlations 1e-7 below 1, and stores its variances in float32.
            peer = measure_peer("pytorch", "prepare_kernel", 1, **sizes)
            rows.append(create_speedup_row(label, timing, "BoTorch", peer, target, 1e-5))
        yield min(rows, key=lambda row: row.ratio)
    sizes = {"n": 50, "depth": 3, "activation": "relu"}
    timing, peer = measure(prepare_kernel, 50, **sizes), measure_neural_tangents([0], 50, **sizes)
    yield create_speedup_row(
        "Kernel, 50 × 784, relu, depth 3", timing, "Neural Tangents", peer, 1, 1e-9
    )
