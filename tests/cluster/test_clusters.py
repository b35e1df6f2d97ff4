"""Searches on Ray clusters that are already running."""

import json
import re
import signal
from contextlib import contextmanager

import pytest

import tumorboard
from tests import weights
from tests.processes import (
    REPOSITORY_ROOT,
    build_isolated_ray_environment,
    build_job_variables,
    find_free_port,
    run_in_background,
    start_fork_server,
    wait_until,
)
from tests.relay import start_relay
from tumorboard.data.phantoms import generate_example_png
from tumorboard.storage.path import StoragePath

pytestmark = pytest.mark.system
COMMON_FLAGS = ["--space=quick", "--set=time_budget=null", "--set=fusions=greedy"]


@contextmanager
def start_cluster(nodes, env, log_path, cwd=REPOSITORY_ROOT):
    """Yields the process of `tests/nodes.py`, which describes `nodes`, and the cluster's address."""
    command = ["python", REPOSITORY_ROOT / "tests/nodes.py", *map(json.dumps, nodes)]
    with run_in_background(*command, env=env, log_path=log_path, cwd=cwd) as cluster:
        wait_until(lambda: "address=" in log_path.read_text(), log_path)
        yield cluster, re.search(r"address=(\S+)", log_path.read_text())[1]


def test_job_on_a_shared_directory_survives_a_node_loss(phantoms, cache, short_tmp):
    """The job has a --working-dir, so this also shows that the run is stored outside that upload."""
    env, dashboard_port, project_directory = (
        build_isolated_ray_environment(short_tmp, TUMORBOARD_RUNTIME="float32"),
        find_free_port(),
        short_tmp / "project",
    )
    project_directory.mkdir()
    (short_tmp / "scans").symlink_to(phantoms.parent)
    run_directory, log_path = project_directory / "runs/uploaded", short_tmp / "job.log"
    head_options = {"include_dashboard": True, "dashboard_port": dashboard_port}
    # With the head's temporary directory, the second node would replace the upload while the driver uses it.
    worker_options = {"temp_dir": str(short_tmp / "second")}
    nodes = [
        {"options": options | {"dashboard_agent_listen_port": find_free_port()}}
        for options in (head_options, worker_options)
    ]
    submit = ["ray", "job", "submit", f"--address=http://127.0.0.1:{dashboard_port}", "--working-dir=.", "--"]
    job = ["python", "jobs/search.py", "--data=../scans/phantoms.csv", "--name=uploaded", *COMMON_FLAGS]
    job += ["--set=members.mobilenet-attention=null", "--set=members.mobilenet-knn=null"]
    job += ["--set=members.mobilenet-linear.sizes=64"]
    with (
        start_cluster(nodes, env, short_tmp / "cluster.log", project_directory) as (cluster, _),
        run_in_background(*submit, *job, env=env, log_path=log_path) as process,
    ):
        wait_until(
            lambda: (run_directory / "plan.json").exists() or process.poll() is not None, log_path, 400
        )
        cluster.send_signal(signal.SIGUSR1)
        wait_until(lambda: process.poll() is not None, log_path, 400)
        assert process.returncode == 0, log_path.read_text()
    assert json.loads((run_directory / "plan.json").read_text())["workers"]["count"] == 2
    assert list(project_directory.rglob(".marker-*")) == []
    model = tumorboard.load("uploaded", project_directory / "runs")
    assert model.predict(generate_example_png()).model.startswith("uploaded@")


@pytest.fixture
def two_nodes(s3, short_tmp):
    """Two nodes without pretrained weights, each with its own scratch directory and its own relay to S3."""
    env, log_path = build_isolated_ray_environment(short_tmp, RAY_DEDUP_LOGS=0), short_tmp / "cluster.log"
    without_weights = {"HF_HOME": str(short_tmp / "empty")}
    with (
        start_relay(s3["AWS_ENDPOINT_URL"]) as first,
        start_relay(s3["AWS_ENDPOINT_URL"]) as second,
        start_fork_server(**without_weights) as runtime_env,
    ):
        node_variables = [
            {"AWS_ENDPOINT_URL": relay.url, "TUMORBOARD_SCRATCH": str(short_tmp / f"disk{index}")}
            for index, relay in enumerate((first, second))
        ]
        driver_env = env | node_variables[0] | build_job_variables(runtime_env)
        with start_cluster(node_variables, env | without_weights, log_path) as (cluster, address):
            yield driver_env | {"RAY_ADDRESS": address}, cluster, (first, second)


def test_search_on_two_nodes_survives_a_network_partition_and_a_node_loss(
    phantoms, cache, two_nodes, short_tmp
):
    env, cluster, relays = two_nodes
    members = {
        "frozen": {"backbone": weights.SMALL_BACKBONE, "head": "attention", "sizes": 96, "views": 2},
        "tuned": {"backbone": weights.SMALL_BACKBONE, "head": "finetune", "sizes": 32, "epochs": 4},
    }
    search = ["python", "jobs/search.py", "--data", phantoms, "--name=two", *COMMON_FLAGS]
    search += [f"--set=members={json.dumps(members)}", "--set=members.tuned.checkpoint_seconds=0"]
    directory, log_path = StoragePath.from_location("s3://runs/team/two"), short_tmp / "search.log"
    checkpointed_runs = set()
    # The second node cannot store a fold, so its run is unfinished however late the node is killed.
    relays[1].outage_pattern = rb"(PUT|POST) \S*/work/tuned/\S*safetensors"

    def has_checkpoints_of_both_runs():
        keys = [file.key for file in (directory / "work/.train").list_files()]
        checkpointed_runs.update(re.findall(r"(\d+)/checkpoint_manager", "\n".join(keys)))
        return len(checkpointed_runs) == 2

    with run_in_background(*search, "--storage=s3://runs/team", env=env, log_path=log_path) as process:
        wait_until(has_checkpoints_of_both_runs, log_path, 400)
        download_counts = [relay.download_counts.copy() for relay in relays]
        for relay in relays:
            relay.is_disconnected = True
        wait_until(lambda: relays[0].dropped_count, log_path)
        cluster.send_signal(signal.SIGUSR1)
        relays[0].is_disconnected = False
        wait_until(lambda: process.poll() is not None, log_path, 400)
        assert process.returncode == 0, log_path.read_text()

    # Two Ray Train runs started, and only the one on the lost node started again.
    assert directory.read_bytes("ray.log").decode().count("Started training worker group") == 3
    assert directory.read_json("members/tuned.json")["epochs"] == pytest.approx([4] * 3, abs=0.5)
    assert tumorboard.load("two", "s3://runs/team").predict(generate_example_png()).model.startswith("two@")
    usage = directory.read_json("usage.json").values()
    assert len(usage) == 2
    expected_steps = {"decode_rows", "embed_shard", "train_fold", "fine_tune_folds", "predict_images"}
    assert expected_steps <= set().union(*usage)
    assert {"map_thumbnails", "match_clusters"} <= set().union(*usage)  # the audit
    is_large_file = re.compile(r"/cache/.*\.(npy|safetensors|bin)").search
    assert {count for counts in download_counts for key, count in counts.items() if is_large_file(key)} == {1}
    assert list((short_tmp / "disk0").rglob("*.npy")) == []
