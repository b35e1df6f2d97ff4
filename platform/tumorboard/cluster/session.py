"""Connects to a Ray cluster, or starts an embedded Ray that contacts no outside address."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import IO

import ray

from tumorboard.cluster.embedded_ray import start_embedded_ray
from tumorboard.cluster.process_state import override_environment, preserve_signal_handlers
from tumorboard.errors import TumorboardError

TUNE_ENVIRONMENT = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}


@contextmanager
def open_ray_session(log: IO[str]) -> Iterator[None]:
    """Use the caller's Ray, else the cluster at RAY_ADDRESS, else an embedded Ray.

    Standard output and standard error, where Ray writes, go to `log` until the block ends.
    """
    with ExitStack() as stack:
        stack.enter_context(_redirect_output(log))
        stack.enter_context(override_environment(TUNE_ENVIRONMENT))
        if not ray.is_initialized():
            if has_cluster_address():
                stack.callback(ray.shutdown)
                _connect_to_cluster()
            else:
                stack.enter_context(start_embedded_ray())
        yield


def has_cluster_address() -> bool:
    """Return whether RAY_ADDRESS names a running cluster."""
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def _connect_to_cluster() -> None:
    """Connect and upload this package, so that the nodes need only its dependencies."""
    job_environment = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})
    package_directory = str(Path(__file__).parents[1])
    runtime_env = {} if "py_modules" in job_environment else {"py_modules": [package_directory]}
    try:
        with preserve_signal_handlers():
            ray.init(runtime_env=runtime_env)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise TumorboardError(f"Cannot join the Ray cluster at RAY_ADDRESS: {error}") from error


@contextmanager
def _redirect_output(log: IO[str]) -> Iterator[None]:
    _redirect_log_handlers(sys.stderr, log)
    try:
        with redirect_stdout(log), redirect_stderr(log):
            yield
    finally:
        _redirect_log_handlers(log, sys.stderr)


def _redirect_log_handlers(source: IO[str], target: IO[str]) -> None:
    """Point Ray's and Optuna's handlers at `target`. They keep the stream that they were created with."""
    for logger in list(logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", []):
            if vars(handler).get("stream") is source:
                handler.setStream(target)
