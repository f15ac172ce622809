"""The speed of Langevin training at n = 110 and d = 16 in float64, against a PyTorch loop."""

import data
from harness import create_speedup_row, measure, measure_peer

import widthwise as ww


def prepare_langevin(width, steps, chains):
    """`steps` is the total over all chains."""
    x, y, x_test = data.make_quadratic_data()
    options = {"noise": 0.2, "step_size": 1e-6, "steps": steps // chains, "chains": chains}
    return lambda: ww.train(ww.mlp(), x, y, x_test, width=width, **options).mean


def generate_rows(options):
    for width, steps in ((200, 16_384), (1000, 8192)):
        peer = measure_peer("pytorch", "prepare_langevin", 1, width=width, steps=steps)
        for chains in (4, 1):
            timing = measure(prepare_langevin, 2, width=width, steps=steps, chains=chains)
            label = f"{steps:,} Langevin steps over {chains} chain(s), width {width:,}"
            yield create_speedup_row(label, timing, "PyTorch", peer, 2)
