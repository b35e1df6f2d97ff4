"""A content-addressed cache of arrays: each is stored under a hash of all its inputs."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.lib.format import dtype_to_descr, write_array_header_1_0

from tumorboard.storage.path import StoragePath
from tumorboard.storage.sharded_rows import RowSource, ShardedRows

USAGE_MARKER_SUFFIX = ".used"


def compute_digest(*inputs: object) -> str:
    """Return a hash of JSON-serializable `inputs` as 24 hex digits. It is the same in every process."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]


def record_usage(directory: StoragePath, key: str) -> None:
    """Mark the cache entry `key` in `directory` as recently used by `directory.cache_user`.

    Pruning removes recently used entries last, and deleting a run removes those that only it used.
    """
    with suppress(OSError):  # the storage may be read-only for this user
        directory.write_bytes(key + get_marker_suffix(directory.cache_user), b"")


def get_marker_suffix(run_name: str) -> str:
    """Return what follows the key in a usage marker's name. `run_name` is empty for a use outside a run."""
    return f".{compute_digest(run_name)}{USAGE_MARKER_SUFFIX}" if run_name else USAGE_MARKER_SUFFIX


@dataclass(frozen=True)
class CachedArray:
    """A reference to an array in the cache. Processes exchange these instead of the arrays."""

    directory: StoragePath
    key: str

    @property
    def filename(self) -> str:
        return f"{self.key}.npy"

    def exists(self) -> bool:
        """Return whether the array has been written completely."""
        return self.directory.exists(self.filename)

    def write(self, array: np.ndarray) -> None:
        """Store `array` atomically, unless another process has stored it."""
        with self._open_for_writing() as file:
            np.save(file, array, allow_pickle=False)

    @contextmanager
    def open_row_writer(
        self, shape: tuple[int, ...], dtype: type
    ) -> Iterator[Callable[[int, np.ndarray], None]]:
        """Yield a thread-safe `write_rows(start_index, rows)` that fills an array of `shape` in any order.

        The array is stored when the block exits without an error. It is written with ordinary file calls,
        because a write to a memory-mapped file crashes the process when the disk is full.
        """
        header = {"descr": dtype_to_descr(np.dtype(dtype)), "fortran_order": False, "shape": shape}
        row_bytes = np.empty(shape[1:], dtype).nbytes
        lock = threading.Lock()
        with self._open_for_writing() as file:
            write_array_header_1_0(file, header)
            data_offset = file.tell()

            def write_rows(start_index: int, rows: np.ndarray) -> None:
                content: np.ndarray = np.ascontiguousarray(rows, dtype).reshape(len(rows), *shape[1:])
                with lock:
                    file.seek(data_offset + start_index * row_bytes)
                    file.write(content.data)

            yield write_rows

    def read(self) -> np.ndarray:
        """Return the array memory-mapped and copy-on-write, so that only the accessed rows use memory."""
        return np.load(self.directory.get_local_path(self.filename), mmap_mode="c")

    def open_rows(self) -> RowSource:
        """Return the array for reading some of its rows. From S3, only their shards are downloaded."""
        if self.directory.has_local_path(self.filename):
            return self.read()
        return ShardedRows(self.directory, self.filename)

    @contextmanager
    def _open_for_writing(self) -> Iterator[BinaryIO]:
        with (
            self.directory.write_atomically(self.filename, keep_existing=True) as path,
            path.open("wb") as file,
        ):
            yield file
