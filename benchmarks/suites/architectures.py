"""Kernels of a WideResNet, a transformer, a graph network and an RNN."""

from dataclasses import replace

import data
import numpy as np
from harness import create_ratio_row, create_speedup_row, measure, measure_peer, select_fastest
from suites.convolutions import divide_by_pairs

import widthwise as ww

PEER, PEER_NAME = "neural_tangents_architectures", "Neural Tangents"
# The label, widthwise's number of inputs, the peer's batch sizes and the target speed-up.
NETWORKS = {
    "wide-resnet": ("WideResNet-16 on 32 × 32 images", 32, (1, 2), 10),
    "transformer": ("Two transformer blocks on 64 tokens", 128, (4, 8, 16, 32), 4),
    "graph": ("Two graph convolutions on 30 nodes", 256, (8, 16, 32, 64), 3),
}
SMALL_COUNT = 50
RNN_LENGTHS = 250, 2000


def prepare_kernel(name, n, kind, symmetric=False):
    # The peer's positional embedding is part of its attention, so both go without.
    transformer = ww.transformer(position_var=0.0)
    nets = {"wide-resnet": ww.wide_resnet(), "graph": ww.gcn(normalize=False)}
    sets = (data.make_architecture_inputs(name, n, seed) for seed in (0, 1))
    x1, x2 = (ww.Inputs(x, adjacency=edges) for x, edges in sets)
    return lambda: ww.kernel(nets.get(name, transformer), x1, None if symmetric else x2, kind=kind)


def prepare_rnn_kernel(length):
    rng = np.random.default_rng(0)
    lengths = [length, *rng.integers(length // 2, length, 127)]
    x = ww.Inputs.from_sequences(rng.standard_normal((size, 8)) for size in lengths)
    return lambda: ww.kernel(ww.rnn(2), x, kind="ntk")


def generate_network_rows(name, kind):
    label, n, batch_sizes, target = NETWORKS[name]
    label, arguments = f"{label}, {kind.upper()}", {"name": name, "kind": kind}
    timing = divide_by_pairs(measure(prepare_kernel, 2, n=n, **arguments))
    peers = (measure_peer(PEER, "prepare_kernel", 3, n=size, **arguments) for size in batch_sizes)
    peer = select_fastest(map(divide_by_pairs, peers))
    yield create_speedup_row(f"{label}, per pair", timing, PEER_NAME, peer, target, 1e-9)
    arguments |= {"n": SMALL_COUNT, "symmetric": True}
    # The peer's batches do not use symmetry. One call for all of these images needs over 20 GB.
    candidates = [replace(peer, warm_seconds=peer.warm_seconds * SMALL_COUNT**2)]
    if name != "wide-resnet":
        candidates.append(measure_peer(PEER, "prepare_kernel", 3, **arguments))
    timing, peer = measure(prepare_kernel, 2, **arguments), select_fastest(candidates)
    yield create_speedup_row(f"The same, one set of {SMALL_COUNT}", timing, PEER_NAME, peer, 1)


def generate_rows(options):
    for name in NETWORKS:
        for kind in ("nngp", "ntk"):
            yield from generate_network_rows(name, kind)
    short, long = (measure(prepare_rnn_kernel, length=length) for length in RNN_LENGTHS)
    ratio = long.warm_seconds / short.warm_seconds * RNN_LENGTHS[0] / RNN_LENGTHS[1]
    label = "Two RNN layers, 128 sequences: time per step at length {1:,} over that at {0:,}"
    yield create_ratio_row(label.format(*RNN_LENGTHS), long, short, ratio, maximum=1.25)
