"""Kernels of convolutional networks on 32 × 32 × 3 images, per pair of images."""

from dataclasses import replace

import data
from harness import Row, create_speedup_row, measure, measure_peer, select_fastest

import widthwise as ww

# The label, widthwise's number of images, the peer's batch sizes and the target speed-up.
NETWORKS = {
    "paper": ("The finite-width paper's CNN", 512, (8, 16, 32, 64), 12),
    "pooled": ("Three 3 × 3 layers, global pooling", 32, (1, 2, 4), 20),
    "myrtle": ("Myrtle-5", 32, (1, 2, 4), 20),
}


def prepare_image_kernel(name, n, symmetric=False):
    net = {"paper": ww.paper_cnn(), "pooled": ww.cnn(3, pooled=True), "myrtle": ww.myrtle()}[name]
    x1, x2 = data.make_image_sets(n)
    return lambda: ww.kernel(net, x1, None if symmetric else x2)


def divide_by_pairs(timing):
    """Return the warm time per pair, with the first pair's result, which every size shares."""
    pair_seconds = timing.warm_seconds / timing.result.size
    return replace(timing, warm_seconds=pair_seconds, result=timing.result[:1, :1])


def generate_rows(options):
    for name, (label, n, batch_sizes, target) in NETWORKS.items():
        timing = measure(prepare_image_kernel, 2, name=name, n=n)
        peer = select_fastest(
            divide_by_pairs(
                measure_peer("neural_tangents", "prepare_image_kernel", 2, name=name, n=size)
            )
            for size in batch_sizes
        )
        per_pair = divide_by_pairs(timing)
        yield create_speedup_row(
            f"{label}, per pair", per_pair, "Neural Tangents", peer, target, 1e-9
        )
        symmetric = measure(prepare_image_kernel, 1, name=name, n=n, symmetric=True)
        label, ratio = f"The same, one set of {n}", timing.warm_seconds / symmetric.warm_seconds
        yield Row(
            label, symmetric, f"two sets {timing.warm_seconds:.3g} s", ratio, "near 2×", ratio > 1.6
        )
