"""Reads rows of an array in S3, and downloads only the byte ranges that hold them."""

import math

import numpy as np
from numpy.lib.format import read_array_header_1_0, read_magic

from tumorboard.storage.path import StoragePath

HEADER_BYTES = 4096  # more than the header of any cached array
SHARD_BYTES = 4 * 2**20


class ShardedRows:
    """The rows of the `.npy` file `key` in `directory`. A node downloads each shard when it is first read."""

    def __init__(self, directory: StoragePath, key: str) -> None:
        self._directory, self._key = directory, key
        with directory.download_range(key, 0, HEADER_BYTES).open("rb") as file:
            read_magic(file)
            self.shape, _, self._dtype = read_array_header_1_0(file)
            self._data_offset = file.tell()
        self._row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize
        self._rows_per_shard = max(SHARD_BYTES // self._row_bytes, 1)
        self._shard_paths: dict[int, str] = {}

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Return a copy of the `rows`, which is an array of non-negative indices."""
        shard_indices, shard_rows = (array.tolist() for array in np.divmod(rows, self._rows_per_shard))
        if missing := sorted({index for index in shard_indices if index not in self._shard_paths}):
            self._directory.map_reads(self._download_shard, missing)
        output = np.empty((len(rows), *self.shape[1:]), self._dtype)
        for position, (shard_index, row) in enumerate(zip(shard_indices, shard_rows, strict=True)):
            path, offset = self._shard_paths[shard_index], row * self._row_bytes
            values = np.fromfile(path, self._dtype, math.prod(self.shape[1:]), offset=offset)
            output[position] = values.reshape(self.shape[1:])
        return output

    def _download_shard(self, shard_index: int) -> None:
        shard_bytes = self._rows_per_shard * self._row_bytes
        start = self._data_offset + shard_index * shard_bytes
        path = self._directory.download_range(self._key, start, start + shard_bytes)
        self._shard_paths[shard_index] = str(path)


RowSource = np.ndarray | ShardedRows  # has a `shape`, and is indexed with an array of rows
