"""Starts a single-node Ray that listens on loopback, contacts no outside address and leaves no process.

This is the only module that imports a private part of Ray: no public option keeps Ray on loopback once it
has been imported.
"""

import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import joblib
import psutil
import ray
from ray._private import ray_constants

from tumorboard.cluster.loopback import LOOPBACK_ENVIRONMENT, disable_metadata_queries
from tumorboard.cluster.process_state import override_environment, preserve_signal_handlers

OBJECT_STORE_BYTES = 512 * 2**20  # steps exchange storage paths, so little data goes through the store


def count_usable_cpus() -> int:
    """Count the CPUs that this process may use, within a container's limit and the CPU affinity."""
    return int(joblib.cpu_count())


@contextmanager
def start_embedded_ray() -> Iterator[None]:
    """Run Ray until the block ends, with a temporary home directory of its own."""
    with ExitStack() as stack:
        # Ray's socket paths may be at most 107 bytes long, so a long temporary directory is avoided.
        parent = "/tmp" if os.name == "posix" and len(tempfile.gettempdir()) > 24 else None
        home = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="tb-", dir=parent, ignore_cleanup_errors=True)
        )
        disable_metadata_queries(Path(home))
        source_root = str(Path(__file__).parents[2])
        head_environment = LOOPBACK_ENVIRONMENT | {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), source_root])),
            "RAY_AUTH_TOKEN_PATH": str(_ensure_token_file()),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",  # for DDP groups
            "NCCL_SOCKET_IFNAME": "lo",
            "RAY_worker_niceness": "0",  # at Ray's default of 15, any other process starves the workers
            "RAY_prestart_worker_first_driver": "0",  # such workers lack the runtime environment
        }
        stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read LOOPBACK_ENVIRONMENT when it was imported
        stack.callback(_stop_ray, home)
        worker_environment: dict[str, Any] = {"env_vars": {"HOME": str(Path.home())}}  # for ~/.aws
        with override_environment(head_environment), preserve_signal_handlers():
            ray.init(
                address="local",
                num_cpus=count_usable_cpus(),
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                runtime_env=worker_environment,
                _temp_dir=home,
            )
        yield


def _ensure_token_file() -> Path:
    """Create Ray's authentication token in the user's real home, which the embedded Ray can't see."""
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
        path.write_text(secrets.token_hex(32))
    return path


def _stop_ray(home: str) -> None:
    """Shut Ray down and kill its workers, which would otherwise go on writing for some seconds."""
    with preserve_signal_handlers(ignore_signals=True):
        processes = [
            child for child in psutil.Process().children(recursive=True) if _is_ray_process(child, home)
        ]
        ray.shutdown()
        # A worker that started during the shutdown is no longer a descendant of this process.
        processes += [
            process
            for process in psutil.process_iter(["cmdline"])
            if f"--temp-dir={home}" in (process.info["cmdline"] or ())
        ]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(list(filter(_is_running, processes)), timeout=2)


def _is_ray_process(process: psutil.Process, home: str) -> bool:
    """Return whether `process`, or an ancestor below this process, has `home` on its command line."""
    with suppress(psutil.Error):
        for ancestor in [process, *process.parents()]:
            if ancestor.pid == os.getpid():
                break
            if home in " ".join(ancestor.cmdline()):
                return True
    return False


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
