"""The actor pool on nodes that join and die. The cluster runs in a subprocess, with its own environment."""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster

from tests.processes import build_isolated_ray_environment, build_job_variables, run_command, wait_until
from tumorboard.cluster.failures import get_root_cause
from tumorboard.cluster.worker_pool import WorkerPool
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.storage.markers import create_marker, remove_marker
from tumorboard.storage.path import StoragePath

pytestmark = pytest.mark.system


def record_pid_and_block(directory, name):
    with Path(directory, name).open("a") as file:
        print(os.getpid(), file=file)
    while not Path(directory, "release").exists():
        time.sleep(0.05)
    return os.getpid()


def read_pids(path):
    return list(map(int, path.read_text().split())) if path.exists() else []


def observe_pool(directory):
    """Runs two blocking steps on two nodes, one of which joins late and is then killed."""
    log_path, messages = directory / "log", []
    log_path.touch()
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    ray.init(cluster.address)
    storage = create_marker(StoragePath.from_location(directory))
    pool = WorkerPool(WorkerSpec(2, 1, 0, 0), lambda *usage: None, messages.append, storage)
    futures = []
    for name in ("first", "second"):
        futures.append(pool.submit_step(partial(record_pid_and_block, directory, name)))
        node = cluster.add_node(num_cpus=1)
        wait_until(partial(read_pids, directory / name), log_path)
    cluster.remove_node(node)
    wait_until(lambda: messages, log_path)
    (directory / "release").touch()
    observations = {
        "results": [future.result(120) for future in futures],
        "first_pids": read_pids(directory / "first"),
        "second_pids": read_pids(directory / "second"),
        "raised": repr(get_root_cause(pool.submit_step(partial(int, "x")).exception(120))),
        "pid_after_exception": pool.submit_step(partial(os.getpid)).result(120),
        "fatal": str(pool.submit_step(partial(os._exit, 1)).exception(240)),
        "after_fatal": pool.submit_step(partial(abs, -2)).result(120),
    }
    pool.stop_workers()
    wait_until(lambda: ray.available_resources().get("CPU") == 1, log_path)
    remove_marker(storage)  # to a new worker, this looks like a node without the mount
    pool = WorkerPool(WorkerSpec(1, 1, 0, 0), lambda *usage: None, messages.append, storage)
    observations["unshared"] = str(get_root_cause(pool.submit_step(partial(abs, -2)).exception(120)))
    pool.stop_workers()
    (directory / "observations.json").write_text(json.dumps(observations))
    ray.shutdown()
    cluster.shutdown()


def test_pool_uses_new_nodes_and_restarts_only_the_lost_worker(forking_runtime_env, short_tmp):
    env = build_isolated_ray_environment(short_tmp, **build_job_variables(forking_runtime_env))
    run_command("python", "-m", "tests.cluster.test_worker_pool", short_tmp, env=env)
    observed = json.loads((short_tmp / "observations.json").read_text())

    (surviving_pid,) = observed["first_pids"]  # its step ran once, through the other node's arrival and death
    lost_pid, retry_pid = observed["second_pids"]
    assert lost_pid != surviving_pid == retry_pid
    assert observed["results"] == [surviving_pid, surviving_pid]
    assert observed["raised"].startswith("ValueError(")
    assert observed["pid_after_exception"] == surviving_pid
    assert "died 4 times" in observed["fatal"]
    assert observed["after_fatal"] == 2
    assert "does not see the storage" in observed["unshared"]


if __name__ == "__main__":
    observe_pool(Path(sys.argv[1]))
