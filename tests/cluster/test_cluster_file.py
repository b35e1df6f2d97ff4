"""`cluster.yaml`, with Ray's fake node provider, whose nodes are processes on this machine."""

import json
import re
from contextlib import suppress

import psutil
import pytest
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider
from ray.autoscaler._private.util import prepare_config, validate_config

import tumorboard
from tests.processes import (
    BIN_DIRECTORY,
    REPOSITORY_ROOT,
    build_isolated_ray_environment,
    find_free_port,
    find_tagged_processes,
    run_command,
    run_in_background,
    wait_until,
)
from tumorboard.data.phantoms import generate_example_png
from tumorboard.storage.path import StoragePath

CONFIG = yaml.safe_load((REPOSITORY_ROOT / "cluster.yaml").read_text())
INSTALL_COMMAND_COUNT = 3  # the first setup commands, which need PyPI


def build_fake_provider_config(gcs_port):
    node_types = CONFIG["available_node_types"]
    provider = {
        "type": "external",
        "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
        "gcs_address": f"127.0.0.1:{gcs_port}",
        "head_node_id": FAKE_HEAD_NODE_ID,
    }
    flags = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple")
    return prepare_config(CONFIG) | {
        "provider": provider | dict.fromkeys(flags, True),
        "file_mounts": {},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": node_types["head"] | {"max_workers": 0},
            "gpu": node_types["gpu"] | {"resources": {"CPU": 4, "GPU": 1}},
        },
    }


def find_autoscaler(env):
    for process in find_tagged_processes(env):
        with suppress(psutil.Error):
            if re.search(r"autoscaler/\w+/monitor\.py", " ".join(process.cmdline())):
                return process
    pytest.fail("Ray started no autoscaler process.")


def test_config_meets_rays_schema_and_opens_no_port():
    validate_config(config := prepare_config(CONFIG))
    assert config["auth_mode"] == "token"
    assert all(node["node_config"]["SecurityGroupIds"] for node in config["available_node_types"].values())
    assert "0.0.0.0" not in json.dumps(config)


@pytest.mark.system
def test_job_on_the_head_waits_for_a_gpu_node_and_shares_its_gpu(
    phantoms, cache, s3, forking_runtime_env, short_tmp
):
    gcs_port, dashboard_port, log_path = find_free_port(), find_free_port(), short_tmp / "head.log"
    job_log_path = short_tmp / "job.log"
    env = build_isolated_ray_environment(
        short_tmp,
        PYTHONUNBUFFERED=1,
        TUMORBOARD_RUNTIME="float32",
        TUMORBOARD_LOGICAL_GPUS=1,
        RAY_FAKE_CLUSTER=1,
        AUTOSCALER_UPDATE_INTERVAL_S=1,
        RAY_enable_autoscaler_v2=1,
        RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID,
    )
    (short_tmp / "ray_bootstrap_config.yaml").write_text(json.dumps(build_fake_provider_config(gcs_port)))
    (short_tmp / "tumorboard").symlink_to(REPOSITORY_ROOT)
    (short_tmp / "venv").symlink_to(BIN_DIRECTORY.parent)
    for command in CONFIG["setup_commands"][INSTALL_COMMAND_COUNT:]:
        local_command = command.replace("CHANGE-ME", "runs").replace("DISABLED=false", "DISABLED=true")
        run_command("bash", "-c", local_command, env=env)
    data_directory = StoragePath.from_location("s3://runs/scans")
    for path in filter(lambda path: path.is_file(), phantoms.parent.rglob("*")):
        data_directory.write_bytes(path.relative_to(phantoms.parent).as_posix(), path.read_bytes())

    head_cpus = CONFIG["available_node_types"]["head"]["resources"]["CPU"]  # the launcher passes these on
    start_command = CONFIG["head_start_ray_commands"][-1].replace("6379", str(gcs_port))
    start_command += f" --block --dashboard-port={dashboard_port} --ray-client-server-port={find_free_port()}"
    start_command += (
        f" --dashboard-agent-listen-port={find_free_port()} --min-worker-port=0 --max-worker-port=0"
    )
    start_command += f" --num-cpus={head_cpus}"
    submit = ["ray", "job", "submit", f"--address=http://127.0.0.1:{dashboard_port}"]
    submit += [f"--runtime-env-json={json.dumps(forking_runtime_env)}", "--", "python"]
    job = ["jobs/search.py", "--data", f"{data_directory}/{phantoms.name}", "--name=cloud", "--space=quick"]
    job += ["--set=time_budget=null", "--set=fusions=weighted", "--set=members.mobilenet-attention=null"]
    job += [f"--set=members.mobilenet-{head}.sizes=64" for head in ("linear", "knn")]
    job += ["--set=trials.weighted=2"]
    with run_in_background("bash", "-c", start_command, env=env, log_path=log_path):
        wait_until(lambda: "Ray runtime started" in log_path.read_text(), log_path)
        assert run_command(*submit, *job, env=env | {"RAY_AUTH_TOKEN": "wrong"}, check=False).returncode
        autoscaler = find_autoscaler(env)
        autoscaler.suspend()  # otherwise the node may be up before the search first waits for it
        with run_in_background(*submit, *job, env=env, log_path=job_log_path) as process:
            wait_until(lambda: "waiting for a node" in job_log_path.read_text(), job_log_path, 300)
            autoscaler.resume()
            wait_until(lambda: process.poll() is not None, job_log_path, 400)
            assert process.returncode == 0, job_log_path.read_text()

    directory = StoragePath.from_location("s3://runs/tumorboard/cloud")
    assert (
        directory.read_json("plan.json")["workers"].items()
        >= {"count": 1, "gpus": 1, "autoscales": True}.items()
    )
    assert "'GPU': 0.5" in directory.read_bytes("ray.log").decode()
    model = tumorboard.load("cloud", "s3://runs/tumorboard")
    assert model.predict(generate_example_png()).model.startswith("cloud@")
