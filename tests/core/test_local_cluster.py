"""The start and the end of a local cluster, and their effects on this process."""

import copy
import os
import signal

import dask
import psutil

import widthwise as ww
from tests.core.helpers import wait_until
from widthwise.core.distributed import DistributedMap
from widthwise.core.local_cluster import LocalWorkers


def test_a_cluster_restores_the_environment_after_starts_and_restarts(monkeypatch):
    monkeypatch.setenv("MKL_NUM_THREADS", "7")
    for name in ("OMP_NUM_THREADS", "PYTHONHASHSEED", "MALLOC_TRIM_THRESHOLD_"):
        monkeypatch.delenv(name, raising=False)
    environment, configuration = dict(os.environ), copy.deepcopy(dask.config.config)
    with ww.cluster(workers=1) as client:
        assert dict(os.environ) == environment
        (pid,) = client.run(os.getpid).values()
        os.kill(pid, signal.SIGKILL)
        probe = DistributedMap(
            lambda _: (os.getpid(), psutil.Process().environ()["OMP_NUM_THREADS"])
        )
        ((new_pid, thread_limit),) = probe.map_in_order([0])
        assert new_pid != pid and thread_limit == "1"
        wait_until(lambda: dict(os.environ) == environment)
    assert dict(os.environ) == environment and dask.config.config == configuration


def test_a_cluster_closes_immediately_after_it_has_started():
    with LocalWorkers(1, 10**9, ww.create_credentials()) as local:
        pass
    assert local.status.name == "closed"
