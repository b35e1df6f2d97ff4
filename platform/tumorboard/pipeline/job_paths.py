"""Resolves relative paths in a Ray job that was submitted with --working-dir."""

import os
from pathlib import Path

import psutil

from tumorboard.errors import TumorboardError


def resolve_output_path(location: str) -> str:
    """Return a path for `location` that outlives the job.

    Such a job runs in a temporary copy of the uploaded directory, which Ray deletes. A run that was stored
    there would be lost, so a relative path starts from the directory in which the node was started, as it
    does in a job without --working-dir.
    """
    is_in_upload = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "working_dir_files" in Path.cwd().parts
    if not is_in_upload or "://" in location or Path(location).expanduser().is_absolute():
        return location
    for parent in psutil.Process().parents():
        if parent.name().startswith("raylet"):
            return str(Path(parent.cwd(), location))
    raise TumorboardError(
        f"{location} is a relative path, but this job runs in a temporary copy of --working-dir, and no "
        "parent process is a Ray node. Use an absolute path or an S3 URL."
    )


def resolve_input_path(location: str) -> str:
    """Return `location` if it was uploaded with the job, or else the same path on the node if that exists."""
    if Path(location).exists() or not Path(node_path := resolve_output_path(location)).exists():
        return location
    return node_path
