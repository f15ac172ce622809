"""Work on a cluster whose workers are preempted, crash, or exceed their memory."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest

import widthwise as ww
from tests.core.helpers import get_http_statuses, wait_until
from tests.helpers import draw_normal
from tests.test_docs import BLOCK, ROOT
from widthwise.core import distributed
from widthwise.core.cluster import activate_cluster
from widthwise.core.distributed import DistributedMap

# Each job is a process group, which scancel kills as a time limit would.
MOCK_SBATCH = """\
import pathlib, subprocess, sys
script = pathlib.Path(sys.argv[1]).read_text()
with open("jobs.log", "a") as log:
    job = subprocess.Popen(["bash", "-c", script], stdout=log, stderr=log, start_new_session=True)
with open("job-ids", "a") as ids:
    print(job.pid, file=ids)
print("Submitted batch job", job.pid)
"""
MOCK_SCANCEL = """\
import contextlib, os, pathlib, signal, sys
if not pathlib.Path(f"ended-{sys.argv[1]}").exists():
    pathlib.Path(f"ended-{sys.argv[1]}").touch()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(int(sys.argv[1]), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def shared_client():
    # Each lost worker starts this timer, which would otherwise remove a later test's nanny.
    timeout = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    with timeout, ww.cluster(workers=1) as client, activate_cluster(None):
        yield client


@pytest.fixture
def nanny(shared_client):
    """Activate a cluster of one worker, and return that worker's supervisor once it runs."""
    with ww.cluster(shared_client):
        shared_client.wait_for_workers(1)
        (supervisor,) = shared_client.cluster.workers.values()
        wait_until(lambda: supervisor.process.status.name == "running")
        yield supervisor


def test_a_task_survives_more_lost_workers_than_dask_allows(nanny, tmp_path):
    def square_unless_preempted(offsets, item):
        if len(list(tmp_path.glob("killed-*"))) < 5:
            (tmp_path / f"killed-{os.getpid()}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return item**2 + offsets[item]

    # The shared array is large enough to be sent as a task of its own.
    results = DistributedMap(square_unless_preempted, np.ones(2**16)).map_in_order(range(5))
    assert results == [1, 2, 5, 10, 17] and len(list(tmp_path.glob("killed-*"))) == 5


def test_a_worker_killed_during_its_restart_is_replaced(shared_client, nanny):
    os.kill(first_pid := nanny.pid, signal.SIGKILL)
    wait_until(lambda: nanny.pid not in (None, first_pid))
    os.kill(nanny.pid, signal.SIGKILL)
    assert DistributedMap(abs).map_in_order([-1]) == [1]
    (worker,) = shared_client.cluster.scheduler.workers.values()
    assert get_http_statuses(worker.services["dashboard"]) == {404}


def test_errors_name_a_crash_or_memory_as_the_cause(shared_client, nanny, monkeypatch):
    def fill_memory(_):
        return np.ones(10**8), time.sleep(60)

    monkeypatch.setattr(distributed, "_MAX_LOST_WORKERS", 2)
    monkeypatch.setattr(shared_client.cluster.scheduler, "allowed_failures", 0)
    with pytest.raises(ww.WidthwiseError, match=r"2 consecutive workers .* crashed or was killed"):
        DistributedMap(os._exit).map_in_order([1])
    monkeypatch.setattr(nanny.memory_manager, "memory_limit", 7 * 10**8)
    with pytest.raises(ww.WidthwiseError, match="exceeding its memory limit, at"):
        DistributedMap(fill_memory).map_in_order([0])


def test_the_slurm_script_replaces_a_job_that_reaches_its_time_limit(tmp_path):
    blocks = BLOCK.findall((ROOT / "docs/large-jobs.md").read_text(encoding="utf-8"))
    (script,) = (code for *_, details, code in blocks if "slurm_kernel.py" in details)
    command = "kernel data.npz --preprocess none --chunk 6 --out kernel.zarr"
    settings = f"JOB_COUNT, JOB_CORES, COMMAND = 1, 2, {command!r}\ndask.config.set("
    Path("slurm_kernel.py").write_text(script.replace("dask.config.set(", settings, 1))
    x = draw_normal(90, 3)
    np.savez("data.npz", x_train=x, y_train=x[:, 0], x_test=x[:2], y_test=x[:2, 0])
    for name, source in {"sbatch": MOCK_SBATCH, "scancel": MOCK_SCANCEL}.items():
        Path(name).write_text(f"#!{sys.executable}\n{source}")
        Path(name).chmod(0o700)
    environment = os.environ | {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "DASK_JOBQUEUE__SLURM__INTERFACE": "lo" if sys.platform == "linux" else "lo0",
        "DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT": "0.1s",
    }

    def get_job_ids():
        return Path("job-ids").read_text().split()

    Path("job-ids").touch()
    arguments = [sys.executable, "slurm_kernel.py"]
    with subprocess.Popen(arguments, env=environment, start_new_session=True) as driver:
        try:
            wait_until(lambda: list(Path().glob("kernel.zarr/train_seals/c/*/0")))
            first_job = Path("jobs.log").read_text()
            tls_port = re.search(r"Registered to: +tls://127\.0\.0\.1:(\d+)", first_job)[1]
            sockets = psutil.Process(driver.pid).net_connections()
            ports = {entry.laddr.port for entry in sockets if entry.status == "LISTEN"}
            assert [get_http_statuses(port) for port in ports - {int(tls_port)}] == [{404}]
            worker_port = re.search(r"dashboard at: +127\.0\.0\.1:(\d+)", first_job)[1]
            assert get_http_statuses(int(worker_port)) == {404}
            subprocess.run(["./scancel", get_job_ids()[0]], check=True)
            assert driver.wait(120) == 0
        finally:
            if driver.poll() is None:
                os.killpg(driver.pid, signal.SIGKILL)
            for job_id in get_job_ids():
                subprocess.run(["./scancel", job_id], check=True)
    assert len(get_job_ids()) == 2 and not list(Path().glob("**/*.pem"))
    np.testing.assert_allclose(ww.open_kernel("kernel.zarr"), ww.kernel(ww.mlp(), x), rtol=1e-12)
