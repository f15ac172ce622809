"""Out-of-core solves, Dask workers and stores. It needs the cluster extra and 8 GB of disk.

Stores are written to $TMPDIR, or else to /var/tmp, since /tmp is often in memory.
"""

import os
import tempfile
import time
from pathlib import Path

import data
import numpy as np
import psutil
from harness import Row, create_limit_row, create_ratio_row, measure
from suites.convolutions import prepare_image_kernel

import widthwise as ww

CIFAR_PAIR_COUNT = 50_000 * 50_001 / 2 + 10_000 * 50_001


def time_call(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def create_store_directory():
    return tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp"))


def time_store(net, x, **options):
    """Return the seconds to write a new store."""
    with create_store_directory() as directory:
        return time_call(ww.store_kernel, net, x, path=Path(directory, "kernel.zarr"), **options)


def prepare_solve(n, memory):
    """The call returns the mean and the variance at 500 points, within `memory` bytes."""
    x = data.load_vectors(n + 500)

    def call():
        with ww.cluster(memory=memory):
            prediction = ww.posterior(ww.mlp(), x[:n], np.sin(x[:n, 0]), noise=1e-3).predict(x[n:])
        return np.array([prediction.mean, prediction.variance])

    return call


def prepare_store(n, convolutional):
    """Write a new store, and read its training block."""
    net = ww.paper_cnn() if convolutional else ww.mlp(3)
    x = data.make_image_sets(n)[0] if convolutional else data.load_vectors(n)

    def call():
        with create_store_directory() as directory:
            store = ww.store_kernel(net, x, path=Path(directory, "kernel.zarr"))
            return data.subsample_matrix(np.asarray(store))

    return call


def pin_to_one_core(dask_worker):
    core = sorted(os.sched_getaffinity(0))[dask_worker.name]
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, {core})


def prepare_distributed_store(n, workers):
    """The call returns the seconds to write a store, after every worker has compiled the kernel."""
    net, x = ww.paper_cnn(), data.make_image_sets(n)[0]

    def call():
        with ww.cluster(workers=workers) as client:
            if hasattr(os, "sched_setaffinity"):
                client.run(pin_to_one_core)
            time_store(net, x[:256], chunk=64)
            return time_store(net, x)

    return call


def prepare_store_overhead(n):
    """The call returns the seconds in memory and into a store, each the minimum of two runs."""
    net, x = ww.paper_cnn(), data.make_image_sets(n)[0]
    ww.kernel(net, x[:64])
    return lambda: np.min([[time_call(ww.kernel, net, x), time_store(net, x)] for _ in range(2)], 0)


def prepare_scheduler_memory(n):
    """The call returns the scheduler's peak bytes before the job, and after it."""
    from distributed import Client, SubprocessCluster

    def get_peak_bytes(dask_scheduler):
        return max(dask_scheduler.monitor.quantities["memory"])

    def call():
        loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with (
            SubprocessCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
            Client(cluster) as client,
            ww.cluster(client),
        ):
            idle_bytes = client.run_on_scheduler(get_peak_bytes)
            # float32 halves the disk usage, and leaves the number of tasks unchanged.
            time_store(ww.mlp(), data.load_vectors(n), dtype=np.float32)
            return np.array([idle_bytes, client.run_on_scheduler(get_peak_bytes)])

    return call


def generate_solve_rows(n=20_000):
    max_bytes = 4 * n**2
    in_memory, limited = (measure(prepare_solve, 0, n=n, memory=m) for m in (None, max_bytes))
    difference = np.abs(limited.result - in_memory.result).max()
    label = (
        f"Mean and variance, n = {n:,}, in half the kernel's memory: differs by {difference:.0e}"
    )
    ratio = in_memory.first_seconds / limited.first_seconds
    yield Row(label, limited, f"in memory {in_memory}", ratio, "within 1e-6", difference <= 1e-6)
    yield create_limit_row("Its peak memory", limited.peak_gb, max_bytes / 1e9, "GB")


def generate_store_rows(n=1536):
    one, two = (measure(prepare_distributed_store, 0, n=n, workers=k).result for k in (1, 2))
    label = f"The finite-width paper's CNN, {n:,} images into a store, two one-core workers"
    yield create_ratio_row(label, f"{two:.2f} s", f"one worker {one:.2f} s", one / two, minimum=1.8)
    in_memory, stored = measure(prepare_store_overhead, 0, n=n).result
    label = f"The same in one process: the store adds {stored / in_memory - 1:.1%}"
    times = f"{stored:.2f} s", f"in memory {in_memory:.2f} s"
    yield Row(label, *times, in_memory / stored, "< 10%", stored < 1.1 * in_memory)


def create_scheduler_row(n=60_000):
    idle, peak = measure(prepare_scheduler_memory, 0, n=n).result / 1e6
    label = f"The scheduler's peak memory, storing the kernel of {n:,} × 784 inputs"
    return Row(label, f"{peak:.0f} MB", f"idle {idle:.0f} MB", idle / peak, "< 200 MB", peak < 200)


def create_myrtle_row(n=64):
    pair_seconds = measure(prepare_image_kernel, 1, name="myrtle", n=n).warm_seconds / n**2
    label = f"Myrtle-5 on all of CIFAR-10, extrapolated from {1e3 * pair_seconds:.2f} ms per pair"
    return Row(label, f"{pair_seconds * CIFAR_PAIR_COUNT / 86_400:,.0f} days", "none", None)


def generate_rows(options):
    yield from generate_solve_rows()
    yield from generate_store_rows()
    yield create_scheduler_row()
    yield create_myrtle_row()
