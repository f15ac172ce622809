"""Work on real Dask worker processes: its results, its recovery, and access to the cluster."""

import os
import resource
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from distributed import Security

import widthwise as ww
from tests.cli.helpers import run_for_error, run_for_summary
from tests.core.helpers import get_http_statuses, wait_until
from tests.helpers import draw_normal
from widthwise.core.cluster import activate_cluster
from widthwise.core.distributed import DistributedMap
from widthwise.core.resources import get_available_memory, get_core_count, get_used_memory
from widthwise.kernels import interpolation, tiling

NET, X, X_TEST = ww.mlp(), draw_normal(90, 3), draw_normal(20, 3, seed=1)
DATA = X[:6], draw_normal(6, seed=2), X_TEST[:2]
PREDICT = "predict", "quadratic", "--train-size", 10, "--test-size", 5


@pytest.fixture(scope="module")
def client():
    with ww.cluster(workers=2) as started, activate_cluster(None):
        assert len(started.nthreads()) == 2
        yield started


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def count_executed_tasks(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def run_locally_and_remotely(client, compute):
    local, before = compute(), count_executed_tasks(client)
    with ww.cluster(client):
        remote = compute()
    assert count_executed_tasks(client) > before
    return local, remote


def wait_for_tiles(count, is_running):
    """Wait until the store k.zarr has `count` tiles. Its writer must not stop before that."""

    def has_enough_tiles():
        assert is_running()
        return len(list(Path("k.zarr").glob("train_seals/c/*/[0-9]"))) >= count

    wait_until(has_enough_tiles)


def test_a_local_cluster_listens_only_on_loopback(client):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [entry for process in processes for entry in process.net_connections()]
    assert {entry.laddr.ip for entry in sockets if entry.status == "LISTEN"} == {"127.0.0.1"}


def write_credentials(security):
    """Return the command line's options for these credentials."""
    files = {"ca-file": "ca_file", "cert": "client_cert", "key": "client_key"}
    for name, attribute in files.items():
        Path(name).write_text(getattr(security, f"tls_{attribute}"))
    return [f"--tls-{name}={name}" for name in files]


@pytest.fixture
def short_timeout():
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        yield


def test_every_port_needs_tls_or_serves_nothing(client):
    scheduler, pids = client.cluster.scheduler, client.run(os.getpid)
    assert scheduler.address.startswith("tls://127.0.0.1:")
    assert get_http_statuses(scheduler.http_server.port) == {404}
    for address, worker in scheduler.workers.items():
        assert all(url.startswith("tls://127.0.0.1:") for url in (address, worker.nanny))
        assert get_http_statuses(worker.services["dashboard"]) == {404}
        sockets = psutil.Process(pids[address]).net_connections()
        listening = {entry.laddr.port for entry in sockets if entry.status == "LISTEN"}
        assert listening == {int(address.rpartition(":")[2]), worker.services["dashboard"]}


def test_workers_ignore_ctrl_c(client):
    pids = client.run(os.getpid)
    for pid in pids.values():
        os.kill(pid, signal.SIGINT)
    with ww.cluster(client):
        assert set(DistributedMap(lambda _: os.getpid()).map_in_order(range(2))) <= set(
            pids.values()
        )
    assert client.run(os.getpid) == pids


def test_a_scheduler_accepts_its_credentials(client):
    options = "--scheduler", client.scheduler.address, *write_credentials(client.security)
    assert run_for_summary(*PREDICT, *options)["r2"] == pytest.approx(
        run_for_summary(*PREDICT)["r2"]
    )


def test_a_scheduler_rejects_other_credentials_or_none(client, short_timeout):
    command = *PREDICT, "--scheduler", client.scheduler.address
    assert "--tls-cert" in run_for_error(*command)
    options = write_credentials(Security.temporary())
    # With the right authority, only the scheduler's check of the client can reject it.
    Path("ca-file").write_text(client.security.tls_ca_file)
    assert "Cannot reach" in run_for_error(*command, *options)
    plain = client.scheduler.address.replace("tls://", "tcp://")
    assert "Cannot reach" in run_for_error(*PREDICT, "--scheduler", plain)
    assert "tls://" in run_for_error(*PREDICT, "--scheduler", plain, *options)


def test_errors_name_the_invalid_tls_option(client, short_timeout):
    command = *PREDICT, "--scheduler", client.scheduler.address
    options = write_credentials(client.security)
    assert "both" in run_for_error(*command, options[0])
    assert "absent does not exist" in run_for_error(*command, *options[:2], "--tls-key=absent")
    assert "scheduler" in run_for_error(*PREDICT, *options)
    Path("key").write_text("not a key")
    assert "--tls-key" in run_for_error(*command, *options)


def test_workers_divide_the_memory_limit(client):
    limit = 3_000_000_000
    with ww.cluster(client, memory=limit):
        limits = DistributedMap(
            lambda _: (get_available_memory() + get_used_memory(), get_core_count())
        ).map_in_order(range(4))
    assert limits == [(pytest.approx(limit / 2, rel=0.02), 1)] * 4
    with (
        pytest.raises(ww.WidthwiseError, match="fewer workers"),
        ww.cluster(workers=8, memory="2GB"),
    ):
        pass


def test_an_image_kernel_equals_the_local_one(client, monkeypatch):
    monkeypatch.setattr(tiling, "_MIN_CHUNK_ENTRIES", 1)
    net, x = ww.cnn(1), draw_normal(70, 4, 4, 1)
    local, remote = run_locally_and_remotely(client, lambda: ww.kernel(net, x))
    np.testing.assert_allclose(remote, local, rtol=1e-13)
    assert np.array_equal(remote, remote.T)


def test_workers_use_the_same_table_in_full_precision(client, monkeypatch):
    built, build = [], interpolation.build_table
    monkeypatch.setattr(
        interpolation, "build_table", lambda *call: built.append(build(*call)) or built[-1]
    )
    net, x = ww.resnet(16, activation="erf"), draw_normal(400, 30)
    paths = iter(["local.zarr", "remote.zarr"])
    local, remote = run_locally_and_remotely(
        client, lambda: ww.store_kernel(net, x, path=next(paths), chunk=256)
    )
    assert built[0] is not None and np.array_equal(local, remote)


@pytest.mark.parametrize("method", [ww.sample, ww.train])
def test_chains_equal_the_local_ones(client, method):
    options = {"width": 4, "noise": 0.3, "steps": 1280, "chains": 2}
    options["observe"] = lambda params: jnp.mean(params[0]["weight"] ** 2)
    local, remote = run_locally_and_remotely(client, lambda: method(NET, *DATA, **options))
    for name in ("mean", "variance", "mean_error", "observed", "steps"):
        assert np.array_equal(getattr(local, name), getattr(remote, name))


def test_monte_carlo_batches_equal_the_local_ones(client):
    def compute():
        post = ww.posterior(NET, *DATA[:2], noise=0.3)
        return post.correction(DATA[2], samples=20 * 8192, method="monte-carlo")

    local, remote = run_locally_and_remotely(client, compute)
    for name in ("mean", "variance", "mean_error", "samples"):
        assert np.array_equal(getattr(local, name), getattr(remote, name))


def test_a_workers_full_disk_is_an_error_and_a_rerun_completes_the_store(client):
    def limit_file_size(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    client.run(limit_file_size, 4000)
    with ww.cluster(scheduler=client.scheduler.address, security=client.security):
        try:
            with pytest.raises(ww.WidthwiseError, match=r"Cannot write .* File too large"):
                ww.store_kernel(NET, X, X_TEST, path="k.zarr", chunk=32)
        finally:
            client.run(limit_file_size, resource.RLIM_INFINITY)
        with pytest.raises(ww.WidthwiseError, match="unfinished"):
            ww.open_kernel("k.zarr")
        stored = ww.store_kernel(NET, X, X_TEST, path="k.zarr")
    np.testing.assert_allclose(stored, ww.kernel(NET, X), rtol=1e-13)
    np.testing.assert_allclose(stored.test_block(), ww.kernel(NET, X_TEST, X), rtol=1e-13)


def test_a_killed_worker_loses_no_tile(client):
    def store_on_cluster():
        with ww.cluster(client):
            return ww.store_kernel(NET, X, path="k.zarr", chunk=9)

    worker_pid = min(client.run(os.getpid).values())
    with ThreadPoolExecutor() as pool:
        future = pool.submit(store_on_cluster)
        wait_for_tiles(5, lambda: not future.done())
        os.kill(worker_pid, signal.SIGKILL)
        assert not future.done()
        np.testing.assert_allclose(future.result(), ww.kernel(NET, X), rtol=1e-13)
    client.wait_for_workers(2)


def test_a_job_killed_between_its_first_and_last_tile_resumes(tmp_path):
    np.savez("data.npz", x_train=X, y_train=X[:, 0], x_test=X_TEST, y_test=X_TEST[:, 0])
    command = "kernel", "data.npz", "--preprocess", "none", "--chunk", "9", "--out", "k.zarr"
    rng = np.random.default_rng(0)
    tile_count, delay = rng.integers(1, 30), rng.uniform(0, 0.02)
    arguments = [sys.executable, "-m", "widthwise", *command, "--workers", "1"]
    with psutil.Popen(arguments) as job:
        try:
            wait_for_tiles(tile_count, lambda: job.poll() is None)
            time.sleep(delay)
        finally:
            processes = [job, *job.children(recursive=True)]
            for process in processes:
                process.kill()
    with pytest.raises(ww.WidthwiseError, match="unfinished"):
        ww.open_kernel("k.zarr")
    resumed = run_for_summary(*command)
    assert 0 < resumed["tiles_computed"] <= resumed["tiles"] - tile_count
    stored = ww.open_kernel("k.zarr")
    np.testing.assert_allclose(stored, ww.kernel(NET, X), rtol=1e-13)
    np.testing.assert_allclose(stored.test_block(), ww.kernel(NET, X_TEST, X), rtol=1e-13)
    assert not list(tmp_path.rglob("*.partial"))


def test_an_unreachable_scheduler_gives_a_one_line_error():
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        assert "Cannot reach" in run_for_error("predict", "digits", "--scheduler", address)
    assert "only one" in run_for_error("predict", "digits", "--scheduler", address, "--workers", 2)
