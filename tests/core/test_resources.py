"""Limits on memory and cores, and the process-wide state behind them."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.core import resources
from widthwise.core.parallel import map_tasks
from widthwise.core.resources import get_core_count
from widthwise.gp.cholesky import TiledCholeskySolver
from widthwise.mcmc.run_loop import RunLoop

pytestmark = pytest.mark.optimised(False)
NET, X, Y = ww.mlp(), draw_normal(6, 3), draw_normal(6, seed=1)


@pytest.fixture
def join_cgroup(tmp_path, monkeypatch):
    """Return a function that puts this process in a mock control group, with 64 cores."""

    def join(membership, files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        (tmp_path / "membership").write_text(f"9:pids:/\n{membership}\n")
        resources._read_cpu_limit.cache_clear()

    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    yield join
    resources._read_cpu_limit.cache_clear()


def get_blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture
def two_blas_threads():
    # Set from a thread that has ended, since threadpoolctl lets only one live thread set limits.
    with ThreadPoolExecutor(1) as pool:
        limits = pool.submit(threadpool_limits, 2, "blas").result()
    assert get_blas_threads() == {2}
    yield
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limits.restore_original_limits).result()


@pytest.mark.parametrize(
    ("membership", "directory", "limit_file", "usage"),
    [
        ("0::/", ".", "memory.max", "anon 300\nfile 500\nshmem 100"),
        ("0::/slurm/job/step", "slurm/job", "memory.max", "anon 400\nfile 500"),
        ("0::/user.slice/session", "user.slice", "memory.high", "anon 400\nfile 500"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss 400"),
        ("4:memory:/docker/unmounted", "memory", "memory.limit_in_bytes", "total_rss 400"),
    ],
)
def test_control_groups_limit_memory(membership, directory, limit_file, usage, join_cgroup):
    files = {"memory.max": "max", "memory.high": 5000, limit_file: 1000, "memory.stat": usage}
    join_cgroup(membership, {f"{directory}/{name}": text for name, text in files.items()})
    assert resources.get_available_memory() == 600


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("1:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": 4000, "cpu/cpu.cfs_period_us": 1000}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}, 64),
    ],
)
def test_control_groups_limit_cores(membership, files, expected, join_cgroup):
    join_cgroup(membership, files)
    assert get_core_count() == expected


@pytest.mark.parametrize(
    ("value", "expected"), [("3", 3), ("4,2", 4), ("99", 64), ("", 64), ("0", 64)]
)
def test_omp_num_threads_limits_cores(value, expected, join_cgroup, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert get_core_count() == expected


def test_tasks_in_a_joblib_worker_respect_its_thread_limit():
    def count_threads():
        return get_core_count(), len(set(map_tasks(lambda _: threading.get_ident(), range(50))))

    with joblib.parallel_config("loky", inner_max_num_threads=1, idle_worker_timeout=1):
        assert joblib.Parallel(2)([joblib.delayed(count_threads)()]) == [(1, 1)]


def test_the_factorization_respects_the_cpu_quota(join_cgroup, two_blas_threads, monkeypatch):
    join_cgroup("0::/", {"cpu.max": "100000 100000"})
    thread_counts, factorize = [], TiledCholeskySolver._factorize_diagonal_tile
    monkeypatch.setattr(
        TiledCholeskySolver,
        "_factorize_diagonal_tile",
        lambda *arguments: thread_counts.append(get_blas_threads()) or factorize(*arguments),
    )
    ww.posterior(NET, X, Y, noise=0.1)
    assert thread_counts == [{1}] and get_blas_threads() == {2}


def test_overlapping_runs_restore_the_blas_threads(two_blas_threads, monkeypatch):
    entered, released = ([threading.Event() for _ in range(2)] for _ in range(2))

    def wait_for_release(loop, *arguments):
        entered[loop._seed].set()
        assert released[loop._seed].wait(60)

    monkeypatch.setattr(
        RunLoop, "__init__", lambda self, _, __, seed, *___: vars(self).update(_seed=seed)
    )
    monkeypatch.setattr(RunLoop, "run", wait_for_release)
    with ThreadPoolExecutor(2) as pool:
        runs = []
        for seed in range(2):
            runs.append(pool.submit(ww.sample, NET, X, Y, X, width=4, noise=0.1, seed=seed))
            assert entered[seed].wait(60)
        overlapping_counts = get_blas_threads()
        # The first to start is the first to end, which is the order that nesting does not restore.
        for release, run in zip(released, runs, strict=True):
            release.set()
            run.result()
    assert (overlapping_counts, get_blas_threads()) == ({1}, {2})


def test_sizes_are_parsed_with_their_units():
    sizes = [resources.parse_size("memory", size) for size in ("16GB", "1.5 GiB", "800m", 2e9)]
    assert sizes == [16e9, 1.5 * 2**30, 8e8, 2e9]
    for size in ("16", 16, "lots", "-1GB", float("nan")):
        with pytest.raises(ww.WidthwiseError, match="with its unit"):
            resources.parse_size("memory", size)
