"""The replicas' resources, and `serve run`. tests/runs/test_format2.py covers `serve deploy`."""

from dataclasses import replace

import pytest

from tests.processes import (
    build_isolated_ray_environment,
    find_free_port,
    run_in_background,
    wait_until,
)
from tests.serving.serve_configs import read_shipped_config, write_config
from tumorboard import TumorboardError
from tumorboard.runs.run import ModelLocation
from tumorboard.serving.deployment import ReplicaResources, mark_server_storage, plan_replica_resources
from tumorboard.serving.predictor import Predictor
from tumorboard.serving.server_config import ServerSettings
from tumorboard.storage.markers import remove_marker
from tumorboard.storage.path import StoragePath


@pytest.fixture
def ray_environment(storage_copy, short_tmp):
    return build_isolated_ray_environment(
        short_tmp, TUMORBOARD_MODEL="first", TUMORBOARD_STORAGE=storage_copy
    )


@pytest.mark.parametrize(
    ("node_resources", "expected"),
    [
        ([{"CPU": 2}], ReplicaResources(thread_count=2, uses_gpu=False, max_pair_count=1)),
        ([{}, {"CPU": 16}, {"CPU": 6}], ReplicaResources(thread_count=4, uses_gpu=False, max_pair_count=5)),
        (
            [{"CPU": 64}, {"CPU": 16, "GPU": 2}],
            ReplicaResources(thread_count=4, uses_gpu=True, max_pair_count=2),
        ),
    ],
)
def test_replica_count_is_limited_by_cpus_and_gpus(node_resources, expected):
    assert plan_replica_resources(node_resources) == expected


def test_replica_does_not_start_on_a_node_that_lacks_the_marker(tmp_path):
    storage, settings = StoragePath.from_location(tmp_path), ServerSettings()
    location = ModelLocation(storage / "run/model", storage)
    marked_storage = mark_server_storage(storage, location, settings)
    remove_marker(marked_storage)
    with pytest.raises(TumorboardError, match="does not see the storage"):
        Predictor(replace(location, storage=marked_storage), settings, 1)


def test_shipped_config_listens_on_loopback():
    assert read_shipped_config()["http_options"]["host"] == "127.0.0.1"


@pytest.mark.system
def test_serve_run_on_every_address_fails_without_an_api_key(ray_environment, short_tmp):
    config_path = write_config(short_tmp, host="0.0.0.0", port=find_free_port())
    log_path = short_tmp / "log"
    with run_in_background("serve", "run", config_path, env=ray_environment, log_path=log_path):
        wait_until(lambda: "Serving on 0.0.0.0 needs an API key" in log_path.read_text(), log_path)
