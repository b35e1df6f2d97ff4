"""Runs the CLI and servers as subprocesses, and kills only the processes that a test started."""

import itertools
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tumorboard.cluster.loopback import LOOPBACK_ENVIRONMENT, disable_metadata_queries
from tumorboard.cluster.worker_process import WORKER_ENVIRONMENT

REPOSITORY_ROOT = Path(__file__).parents[1]
BIN_DIRECTORY = Path(sys.executable).parent
PROCESS_TAG_VARIABLE = "TUMORBOARD_TEST_TAG"
WORKER_INDEX = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
CANDIDATE_PORTS = itertools.count(20000 + os.getppid() % 4000 + 500 * WORKER_INDEX)
COMMAND_TIMEOUT_SECONDS = 400
POLL_INTERVAL_SECONDS = 0.2


def build_environment(**overrides):
    """This process's environment without Ray's and tumorboard's variables, plus a unique process tag."""
    excluded_prefixes = ("RAY_", "TUMORBOARD_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
    defaults = {
        "HF_HUB_OFFLINE": "1",
        "RAY_worker_niceness": "0",
        "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
        PROCESS_TAG_VARIABLE: uuid.uuid4().hex,
    }
    return inherited | defaults | {name: str(value) for name, value in overrides.items()}


def run_command(*command, env=None, cwd=REPOSITORY_ROOT, check=True):
    result = subprocess.run(
        list(map(str, command)),
        env=env or build_environment(),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=COMMAND_TIMEOUT_SECONDS,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def find_tagged_processes(env):
    """The running processes that inherited the process tag in `env`, including orphans."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            has_tag = process.environ().get(PROCESS_TAG_VARIABLE) == env[PROCESS_TAG_VARIABLE]
            if has_tag and process.status() != psutil.STATUS_ZOMBIE:
                processes.append(process)
    return processes


@contextmanager
def run_in_background(*command, env, log_path, cwd=REPOSITORY_ROOT):
    """Yields the process. On exit, kills it, its descendants and every process with the tag in `env`."""
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            list(map(str, command)),
            env=env,
            cwd=cwd,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
            # SIGINT is inherited as ignored if pytest runs as a shell's background job.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        yield process
    finally:
        descendants = []
        # Ray's dashboard agent overwrites its environment, and busy-waits for a minute as an orphan.
        if process.poll() is None:
            descendants = psutil.Process(process.pid).children(recursive=True)
        for started_process in [*find_tagged_processes(env), *descendants, process]:
            with suppress(psutil.Error):
                started_process.kill()
        process.wait()


def interrupt_process(process):
    """Sends SIGINT to the process group, as Ctrl-C does, and returns the exit code."""
    os.killpg(process.pid, signal.SIGINT)
    return process.wait(timeout=60)


def wait_until(condition, log_path, timeout=120):
    """Polls `condition`. After `timeout` seconds, fails with the content of `log_path`."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"Timed out after {timeout} s. Log:\n{log_path.read_text()}"
        time.sleep(POLL_INTERVAL_SECONDS)


def find_free_port():
    """A loopback port below the ephemeral range. No port is returned twice."""
    for port in CANDIDATE_PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def is_port_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def start_fork_server(**overrides):
    """Yields a Ray runtime environment whose workers are forks of `tests/fork_server.py`.

    Libraries read some variables when they are imported, such as HF_HOME. Pass those as `overrides`.
    """
    script = [sys.executable, "-P", str(REPOSITORY_ROOT / "tests/fork_server.py")]
    # By default, asking torch whether there is a GPU initializes CUDA, which a fork then cannot use.
    env = build_environment(**WORKER_ENVIRONMENT, PYTORCH_NVML_BASED_CUDA_CHECK=1, **overrides)
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        socket_path, log_path = Path(directory, "socket"), Path(directory, "log")
        with run_in_background(*script, "serve", socket_path, env=env, log_path=log_path):
            wait_until(socket_path.exists, log_path)
            yield {"py_executable": shlex.join([*script, "run", str(socket_path)])}


def build_job_variables(runtime_env):
    """The variables with which `ray.init` adds `runtime_env` to its own, as it does in a submitted job."""
    return {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": runtime_env})}


def build_isolated_ray_environment(home, **overrides):
    """An environment in which Ray's CLI uses only loopback and shares no state with other Ray clusters."""
    from huggingface_hub.constants import HF_HOME

    disable_metadata_queries(home)
    return build_environment(
        HOME=home,
        HF_HOME=HF_HOME,
        RAY_TMPDIR=home,
        RAY_AUTH_TOKEN=uuid.uuid4().hex,
        RAY_health_check_period_ms=500,  # by default, a killed node is declared dead after 15 s
        RAY_prestart_worker_first_driver=0,
        RAY_USAGE_STATS_REPORT_URL=f"http://127.0.0.1:{find_free_port()}",
        **LOOPBACK_ENVIRONMENT,
        **overrides,
    )


@contextmanager
def start_ray_node(*flags, env, log_path, cwd=REPOSITORY_ROOT):
    """Runs `ray start` with `flags` for the duration of the context."""
    command = [
        *("ray", "start", "--block", "--object-store-memory=200000000"),
        *(f"--dashboard-agent-listen-port={find_free_port()}", "--min-worker-port=0", "--max-worker-port=0"),
        *flags,
    ]
    with run_in_background(*command, env=env, log_path=log_path, cwd=cwd):
        wait_until(lambda: "Ray runtime started" in log_path.read_text(), log_path)
        yield
