"""Marker files, which show whether another node sees the same directory under the same path.

A marker has a random name, so a node finds it neither in a directory on its own disk nor in an earlier copy.
"""

import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache

from tumorboard.errors import TumorboardError
from tumorboard.storage.leases import LEASES_DIRECTORY
from tumorboard.storage.path import StoragePath


def create_marker(storage: StoragePath) -> StoragePath:
    """Write a marker to `storage`, and return a path whose subdirectories `check_marker` can check.

    S3 needs no marker.
    """
    if not storage.is_local:
        return storage
    key = f"{LEASES_DIRECTORY}/.marker-{uuid.uuid4().hex}"
    storage.create_exclusive(key)
    return replace(storage, marker=(storage.url, key))


def remove_marker(storage: StoragePath) -> None:
    """Delete the marker of `storage`, if it has one."""
    if storage.marker:
        with suppress(OSError):  # a remaining marker is an empty file that nothing reads
            storage.remove(storage.marker[1])


@contextmanager
def mark_storage(storage: StoragePath) -> Iterator[StoragePath]:
    """Yield `create_marker(storage)`, and remove the marker after the block."""
    marked_storage = create_marker(storage)
    try:
        yield marked_storage
    finally:
        remove_marker(marked_storage)


def check_marker(directory: StoragePath | None) -> None:
    """Raise `TumorboardError` if `directory` is in a storage whose marker this machine does not see."""
    if directory and directory.marker:
        _check_marker_file(*directory.marker)


@cache
def _check_marker_file(storage_url: str, key: str) -> None:
    if not StoragePath(storage_url).exists(key):
        raise TumorboardError(
            f"The node {socket.gethostname()} does not see the storage {storage_url}: a file that was just "
            "written there is missing or inaccessible on that node. Mount one shared filesystem at that path "
            "on every node, or pass --storage s3://BUCKET/PATH."
        )
