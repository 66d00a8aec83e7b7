import subprocess
import sys
from contextlib import contextmanager, suppress

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster
from threadpoolctl import threadpool_info

import tfnetlocal as nl
from tfnetlocal.core.context import Deadline
from tfnetlocal.core.threads import get_thread_count
from tfnetlocal.workflows.family.executor import open_point_executor

LOOPBACK_OPTIONS = {
    "host": "127.0.0.1",
    "protocol": "tcp",
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
}


@pytest.fixture(scope="module")
def cluster():
    """A scheduler on loopback, and two worker processes with no nanny to restart them."""
    with LocalCluster(n_workers=0, **LOOPBACK_OPTIONS) as local_cluster:
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            local_cluster.scheduler_address,
        ]
        command += ["--host", "127.0.0.1", "--nthreads", "1", "--no-nanny", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0"]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
        try:
            with Client(local_cluster, set_as_default=False) as client:
                client.wait_for_workers(2, timeout=120)
                yield client, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_cluster_and_local_threads_give_equal_distances(cluster, cli, tmp_path):
    client, _ = cluster
    command = [
        "sweep",
        "ghz",
        "--vary",
        "visibility=0.3:0.9:4",
        "--effort",
        "quick",
        "--tolerance",
        "0.1",
    ]
    remote_report = cli.run_json(
        *command, "--out", tmp_path / "a", "--scheduler", client.scheduler.address
    )
    local_report = cli.run_json(*command, "--out", tmp_path / "b")
    distances = [
        [point["distance"] for point in report["points"]]
        for report in (remote_report, local_report)
    ]
    np.testing.assert_allclose(*distances, atol=1e-6)
    assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_worker_runs_each_task_on_one_thread(cluster):
    client, _ = cluster

    def get_thread_counts(deadline):
        return {get_thread_count(), *(library["num_threads"] for library in threadpool_info())}

    with open_point_executor(client, Deadline()) as executor:
        assert dict(executor.evaluate_points({"task": get_thread_counts})) == {"task": {1}}


def test_sweep_completes_after_worker_is_killed(cluster):
    client, workers = cluster

    def kill_first_worker(fraction, status):
        if status == "fitting: 3 of 13":
            workers[0].kill()

    values = np.linspace(0.7, 1, 13)
    result = nl.sweep(nl.catalog.chsh, visibility=values, client=client, progress=kill_first_worker)
    assert workers[0].poll() is not None
    np.testing.assert_allclose(result.distances, np.maximum(values / 2**0.5 - 0.5, 0), atol=1e-9)


@contextmanager
def open_threaded_cluster(worker_count):
    """A cluster whose workers are threads, which start at once."""
    local_cluster = LocalCluster(
        n_workers=worker_count, threads_per_worker=1, processes=False, **LOOPBACK_OPTIONS
    )
    try:
        yield local_cluster
    finally:
        # Without its scheduler, a cluster would take 30 s to close.
        with dask.config.set({"distributed.comm.timeouts.connect": "1s"}), suppress(OSError):
            local_cluster.close()


def remove_workers(local_cluster):
    local_cluster.scale(0)


def close_scheduler(local_cluster):
    local_cluster.sync(local_cluster.scheduler.close)


def pause_workers(local_cluster):
    for worker in local_cluster.workers.values():
        worker.memory_manager.memory_limit = 1


@pytest.mark.parametrize(
    ("inject_failure", "expected_message"),
    [(remove_workers, "no worker"), (close_scheduler, "scheduler"), (pause_workers, "memory")],
)
def test_cluster_failure_raises_run_error_and_saves_points(
    inject_failure, expected_message, tmp_path
):
    options = {"visibility": np.linspace(0.7, 1, 40), "effort": "quick", "out": tmp_path}
    with open_threaded_cluster(1) as local_cluster:

        def fail_after_three_points(fraction, status):
            if status == "fitting: 3 of 40":
                inject_failure(local_cluster)

        with pytest.raises(nl.RunError, match=f"{expected_message}.*resume") as exception_info:
            address = local_cluster.scheduler_address
            nl.sweep(
                nl.catalog.chsh,
                **options,
                client=address,
                worker_wait=0.1,
                progress=fail_after_three_points,
            )
    assert len(nl.load(tmp_path).points) == len(exception_info.value.result.points) >= 3


def test_time_limit_applies_without_workers(caplog):
    with open_threaded_cluster(0) as local_cluster:
        options = {"client": local_cluster.scheduler_address, "time_limit": 1}
        assert not nl.sweep(nl.catalog.chsh, visibility=[0, 1], **options).complete
    assert "no worker" in caplog.text
