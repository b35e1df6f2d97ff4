"""Shared fixtures, the shared Ray, the `system` tier and the distribution of tests over xdist workers."""

import gc
import json
import os
import shutil
import tempfile
import threading
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import hypothesis
import pandas as pd
import psutil
import pytest
from filelock import FileLock

import tumorboard
from tests import scans, weights
from tests.caches import copy_compiled_graphs
from tests.processes import (
    REPOSITORY_ROOT,
    build_environment,
    build_job_variables,
    find_free_port,
    find_tagged_processes,
    is_port_open,
    run_in_background,
    start_fork_server,
    wait_until,
)
from tumorboard.cluster.process_state import override_environment, pause_garbage_collection
from tumorboard.cluster.worker_process import WORKER_ENVIRONMENT
from tumorboard.data.phantoms import write_phantoms
from tumorboard.storage.path import StoragePath

SYSTEM_FIXTURES = {"study_search", "s3", "browser", "mlflow_client", "shared_data"}
SHARED_SEARCH_TEST_FILE = REPOSITORY_ROOT / "tests/pipeline/test_search.py"
SEARCH_TIMEOUT_SECONDS = 400
SHARED_RAY_KEY = pytest.StashKey[ExitStack]()
FORK_SERVER_KEY = pytest.StashKey[dict]()
STUDY_SETTINGS = {
    "members.mobilenet-linear.sizes": 128,
    "members.mobilenet-attention.sizes": 128,
    "members.mobilenet-knn": None,
    "members.mobilenet-mil": {"head": "mil", "backbone": weights.SMALL_BACKBONE, "sizes": 128, "bag_size": 8},
    "fusions": ["greedy"],
    "data.max_slices": 8,
}

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--reuse-searches",
        metavar="DIRECTORY",
        help="keep the shared searches and their input data in DIRECTORY between pytest runs; "
        "delete it after changing what a search writes",
    )


def pytest_configure():
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # busy-waiting OpenMP threads starve the other xdist worker
    # With one core for each xdist worker, more threads only add overhead. Ray workers set their own count.
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.update(WORKER_ENVIRONMENT)  # its malloc settings speed up training in the xdist workers too
    os.environ.update(RAY_worker_niceness="0")  # at the default of 15, other tests starve Ray's workers


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with pause_garbage_collection():
        result = yield
    gc.freeze()  # so that no later collection scans the imported libraries
    return result


def get_forking_runtime_env(config):
    """The runtime environment of this xdist worker's fork server, which the first call starts."""
    if FORK_SERVER_KEY not in config.stash:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        config.stash[FORK_SERVER_KEY] = stack.enter_context(start_fork_server())
    return config.stash[FORK_SERVER_KEY]


@pytest.fixture(scope="session")
def forking_runtime_env(pytestconfig):
    """A Ray runtime environment whose workers start with torch already imported."""
    return get_forking_runtime_env(pytestconfig)


def uses_shared_ray(item):
    return item is not None and item.get_closest_marker("shared_ray") is not None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """Starts the shared Ray before the fixtures of the first `shared_ray` test.

    Its searches run backbones in torch, because converting one to OpenVINO takes longer than such a search.
    """
    if uses_shared_ray(item) and SHARED_RAY_KEY not in item.config.stash:
        from tumorboard.cluster.embedded_ray import start_embedded_ray
        from tumorboard.cluster.session import TUNE_ENVIRONMENT

        job_variables = build_job_variables(get_forking_runtime_env(item.config))
        stack = item.config.stash[SHARED_RAY_KEY] = ExitStack()
        item.config.add_cleanup(stack.close)
        stack.enter_context(override_environment(TUNE_ENVIRONMENT | {"TUMORBOARD_RUNTIME": "float32"}))
        with override_environment(job_variables):
            stack.enter_context(start_embedded_ray())
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Stops the shared Ray after the last consecutive test that uses it."""
    try:
        return (yield)
    finally:
        if SHARED_RAY_KEY in item.config.stash and not uses_shared_ray(nextitem):
            item.config.stash[SHARED_RAY_KEY].close()
            del item.config.stash[SHARED_RAY_KEY]


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Adds markers before `-m` and xdist read them, then orders the selected tests."""
    for item in items:
        if uses_shared_ray(item) or SYSTEM_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.system)
        if uses_shared_ray(item):
            item.add_marker(pytest.mark.xdist_group("shared-ray"))
        elif needs_file_group(item):
            item.add_marker(pytest.mark.xdist_group(item.path.relative_to(REPOSITORY_ROOT).as_posix()))
    result = yield
    sort_by_file_priority(items)
    return result


def needs_file_group(item):
    """Whether the test must run on the same worker as the other such tests in its file.

    Otherwise each worker would set up a module-scoped fixture, or both would block on one shared search.
    """
    if item.path == SHARED_SEARCH_TEST_FILE or "study_search" in item.fixturenames:
        return True
    definitions = item._fixtureinfo.name2fixturedefs.values()
    return any(overrides[-1].scope == "module" for overrides in definitions)


def sort_by_file_priority(items):
    """Orders test files so that no worker is idle.

    One worker starts the `searched` fixture at once, while the other runs the `shared_ray` tests or, in the
    default tier, files that do not block on that fixture. Files with system tests are the slowest and precede
    the rest, so that the workers finish together.
    """
    items_by_path = defaultdict(list)
    for item in items:
        items_by_path[item.path].append(item)
    priorities = {
        path: (
            not any(item.get_closest_marker("system") for item in file_items),
            any("searched" in item.fixturenames for item in file_items),
        )
        for path, file_items in items_by_path.items()
    }
    items.sort(
        key=lambda item: (
            item.path != SHARED_SEARCH_TEST_FILE,
            not uses_shared_ray(item),
            priorities[item.path],
        )
    )


def skip_or_fail(reason):
    """Skips a test with a missing prerequisite, or fails it if the CI variable is set."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def build_once(pytestconfig, tmp_path_factory):
    """`build_once(name, build)` returns a directory that `build(directory)` fills once for all workers."""
    if reuse_directory := pytestconfig.getoption("--reuse-searches"):
        root = pytestconfig.invocation_params.dir / reuse_directory
    elif hasattr(pytestconfig, "workerinput"):
        root = tmp_path_factory.getbasetemp().parent / "shared"
    else:
        root = tmp_path_factory.getbasetemp() / "shared"
    root.mkdir(parents=True, exist_ok=True)

    def build_once(name, build):
        directory, completion_marker = root / name, root / f"{name}.complete"
        with FileLock(root / f"{name}.lock"):
            if not (completion_marker.exists() and directory.exists()):
                completion_marker.unlink(missing_ok=True)
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                build(directory)
                completion_marker.touch()
        return directory

    return build_once


@pytest.fixture(scope="session")
def shared_data():
    directory = REPOSITORY_ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        skip_or_fail("requires the MRI datasets in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def phantoms(build_once):
    """The label table of 40 synthetic patients with 2 slices each. Its directory is shared: read only."""
    directory = build_once(
        "phantoms", lambda directory: write_phantoms(directory, patient_count=40, slices_per_patient=2)
    )
    return directory / "phantoms.csv"


@pytest.fixture(scope="session")
def cache(build_once, tmp_path_factory):
    """This worker's cache with the weights of SMALL_BACKBONE.

    Fetching them also populates the Hugging Face cache, from which offline subprocesses load them.
    """

    def fetch_small_backbone(directory):
        from tumorboard.models.pretrained import fetch_weights  # importing timm takes seconds

        fetch_weights(weights.SMALL_BACKBONE, StoragePath.from_location(directory))

    directory = tmp_path_factory.mktemp("cache")
    shutil.copytree(build_once("weights", fetch_small_backbone), directory, dirs_exist_ok=True)
    return StoragePath.from_location(directory)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("chromium")):
        skip_or_fail("requires `chromium` on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def short_tmp():
    """A temporary directory for Ray, whose Unix socket paths exceed the length limit under `tmp_path`."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:
        yield Path(directory)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """Starts SeaweedFS with the bucket `runs`, and sets and returns the AWS variables that address it."""
    search_path = f"{REPOSITORY_ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}"
    if not (executable := shutil.which("weed", path=search_path)):
        skip_or_fail("requires SeaweedFS's `weed` on PATH")
    directory, port = tmp_path_factory.mktemp("s3"), find_free_port()
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "key", "secretKey": "secret"}],
        "actions": ["Admin"],
    }
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [
        f"-{component}.port{suffix}={find_free_port()}"
        for component in ("master", "volume", "filer")
        for suffix in ("", ".grpc")
    ]
    flags += [
        f"-s3.port={port}",
        f"-s3.port.grpc={find_free_port()}",
        "-s3.port.iceberg=0",
        f"-s3.config={directory / 's3.json'}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={directory}",
        "-master.telemetry=false",
        "-volume.max=40",
        "-volume.minFreeSpace=100MiB",  # the default makes volumes read-only below 1% free disk space
        "-master.volumeSizeLimitMB=256",
    ]
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    command, log_path = [executable, "server", "-s3", *flags], directory / "log"
    with (
        run_in_background(*command, env=build_environment(), log_path=log_path, cwd=directory),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in variables.items():
            patch.setenv(name, value)
        wait_until(lambda: is_port_open(port), log_path)
        fsspec.filesystem("s3", skip_instance_cache=True).mkdir("runs")
        yield variables


@pytest.fixture(scope="module")
def mlflow_client(tmp_path_factory):
    """Starts an MLflow server, sets MLFLOW_TRACKING_URI to its address, and returns a client."""
    directory, port = tmp_path_factory.mktemp("mlflow"), find_free_port()
    variables = {
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    command = ["mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [f"--backend-store-uri=sqlite:///{directory}/mlflow.db"]
    with (
        override_environment(variables),
        run_in_background(*command, env=build_environment(), log_path=directory / "log", cwd=directory),
    ):
        import mlflow

        wait_until(lambda: is_port_open(port), directory / "log")
        yield mlflow.MlflowClient()


@dataclass
class CompletedSearch:
    storage: Path
    command: list
    output: str  # stdout and stderr
    proxy_requests: list[str]  # the request lines that reached the HTTP proxy
    socket_addresses: list[str]  # the local and remote IP addresses of the processes' sockets
    leaked_processes: list[list[str]]  # the command lines of the processes that outlived the search

    @property
    def run_directory(self):
        return self.storage / "first"


def run_monitored_search(command, log_path):
    """Runs `command` behind a recording HTTP proxy, and returns the observed fields of CompletedSearch."""
    proxy_requests, socket_addresses = [], set()

    class RecordingProxy(BaseHTTPRequestHandler):
        def parse_request(self):
            proxy_requests.append(self.raw_requestline.decode("latin-1"))
            return False

    def sample_sockets_and_poll():
        pids = {child.pid for child in find_tagged_processes(env)}
        for connection in psutil.net_connections():  # one call, because each reads all of the kernel's tables
            if connection.pid in pids:
                socket_addresses.update(end.ip for end in (connection.laddr, connection.raddr) if end)
        return process.poll() is not None

    with ThreadingHTTPServer(("127.0.0.1", 0), RecordingProxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_port}"
        env = build_environment(http_proxy=url, https_proxy=url, no_proxy="127.0.0.1,localhost", CI="")
        with run_in_background(*command, env=env, log_path=log_path) as process:
            wait_until(sample_sockets_and_poll, log_path, SEARCH_TIMEOUT_SECONDS)
            leaked_processes = [child.cmdline() for child in find_tagged_processes(env)]
        proxy.shutdown()
    assert process.returncode == 0, log_path.read_text()
    return {
        "output": log_path.read_text(),
        "proxy_requests": proxy_requests,
        "socket_addresses": sorted(socket_addresses),
        "leaked_processes": leaked_processes,
    }


@pytest.fixture(scope="session")
def searched(build_once, phantoms, cache):
    """The run `first`: three frozen members, a fine-tuned member and the default fusions, on `phantoms`.

    It is the default tier's only search on Ray. All workers share it, so modify only a `storage_copy`.
    """

    def build_command(directory):
        tuned_member = f"{{backbone: {weights.SMALL_BACKBONE}, head: finetune, sizes: 96, epochs: 2}}"
        return [
            *("tumorboard", "search", "--data", phantoms, "--space", "quick", "--test-fold", "1"),
            *("--name", "first", "--time-budget", "3600", "--storage", directory / "runs"),
            *("--set", f"members.tuned={tuned_member}"),
        ]

    def run_search(directory):
        observations = run_monitored_search(build_command(directory), directory / "log")
        (directory / "observations.json").write_text(json.dumps(observations))

    directory = build_once("search", run_search)
    observations = json.loads((directory / "observations.json").read_text())
    return CompletedSearch(directory / "runs", build_command(directory), **observations)


@pytest.fixture(scope="session")
def model(searched):
    return tumorboard.load("first", searched.storage)


@pytest.fixture
def storage_copy(searched, tmp_path):
    """A private storage with a copy of the run `first`, which a test may modify."""
    storage = tmp_path / "runs"
    shutil.copytree(searched.run_directory, storage / "first")
    copy_compiled_graphs(searched.storage, storage)
    return storage


@pytest.fixture
def command(capsys):
    """`command(*arguments)` runs the `tumorboard` CLI in this process and returns its stdout."""
    from tumorboard.cli.main import main

    def run_cli(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        if exit_info.value.code:
            raise tumorboard.TumorboardError(exit_info.value.code)
        return capsys.readouterr().out

    return run_cli


def write_studies(directory):
    rows = []
    for patient in range(48):
        label, is_test = ["meningioma", "no_tumor"][patient % 2], patient < 12
        slices, masks = scans.generate_study(label, patient)
        if is_test and patient % 4 < 2:
            path, mask_path = f"{patient}", ""
            scans.write_files(directory / path, scans.make_dicom_series(f"P{patient}", slices))
        else:
            path, mask_path = f"{patient}.nii.gz", f"{patient}-mask.nii.gz"
            mask_content = scans.encode_nifti(0 * masks if is_test else masks)
            scans.write_files(directory, {path: scans.encode_nifti(slices), mask_path: mask_content})
        split = "test" if is_test else "train"
        rows.append({"path": path, "label": label, "mask": mask_path, "split": split})
    pd.DataFrame(rows).to_excel(directory / "studies.xlsx", index=False)


@pytest.fixture(scope="session")
def study_table(build_once):
    """A label table of 36 training studies (NIfTI with masks) and 12 test studies (DICOM and NIfTI)."""
    return build_once("studies", write_studies) / "studies.xlsx"


@pytest.fixture(scope="session")
def study_search(build_once, study_table, cache, forking_runtime_env):
    """The SearchResult of a search on `study_table`. All workers share its run: read only."""

    def run_search(storage):
        return tumorboard.search(
            study_table,
            space="quick",
            time_budget=3600,
            name="studies",
            settings=STUDY_SETTINGS,
            storage=storage,
        )

    with override_environment(build_job_variables(forking_runtime_env)):
        storage = build_once("study-search", run_search)
    return run_search(storage)  # repeating a finished search only loads it
