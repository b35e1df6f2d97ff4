"""The directories in which this machine keeps local copies of S3 objects.

All processes of one search on one node share a directory, named by the search key. Outside a search, each
process has a temporary directory.
"""

import os
import shutil
import tempfile
import time
import uuid
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path

from tumorboard.storage.signals import defer_signals

MAX_AGE_SECONDS = 7 * 86400  # after which the copies of any search count as abandoned


def create_search_key(run_url: str) -> str:
    """Return a key of the form `RUN_HASH-RANDOM` for one driver of the run at `run_url`.

    The random part prevents stale copies when a run is deleted and its name is reused.
    """
    return f"{uuid.uuid5(uuid.NAMESPACE_URL, run_url).hex}-{uuid.uuid4().hex}"


def get_copy_directory(search_key: str) -> Path:
    """Create and return the directory for `search_key`, or this process's directory if the key is empty."""
    if not search_key:
        return Path(_get_process_directory().name)
    directory = _get_root_directory() / search_key
    directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory


def lock_copy(path: Path) -> AbstractContextManager[object]:
    """Return an inter-process lock on `path`, so that one process downloads it while the others wait."""
    from filelock import FileLock

    return FileLock(f"{path}.lock")


@defer_signals()
def delete_copies(search_key: str) -> None:
    """Delete the copies of `search_key`, of killed drivers of the same run, and of abandoned searches."""
    run_hash = search_key.partition("-")[0]
    for directory in _get_root_directory().glob("*"):
        with suppress(OSError):
            is_same_run = directory.name.partition("-")[0] == run_hash
            if is_same_run or time.time() - directory.stat().st_mtime > MAX_AGE_SECONDS:
                shutil.rmtree(directory)


def _get_root_directory() -> Path:
    return Path(os.environ.get("TUMORBOARD_SCRATCH") or Path.home() / ".cache", "tumorboard-copies")


@cache
def _get_process_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tumorboard-s3-")
