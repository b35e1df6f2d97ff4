"""Decodes manifest entries on other nodes, which read the files themselves if they can reach them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tumorboard.data.batch_decoding import (
    DecodedSlice,
    PathFormatter,
    decode_entries,
    suppress_decoder_warnings,
)
from tumorboard.data.decoder import open_source
from tumorboard.data.manifest import ManifestEntry
from tumorboard.data.parallel import TaskMapper, map_in_threads
from tumorboard.errors import TumorboardError
from tumorboard.storage.path import S3_PREFIX, StoragePath

# A batch accepts no further file once it reaches either limit.
MAX_BATCH_IMAGES = 128
MAX_BATCH_BYTES = 16 * 2**20

Transform = Callable[[DecodedSlice], Any]


class SourceFile(NamedTuple):
    """A file as the driver has read it."""

    origin: str  # its name in messages, which is an S3 URL if the driver downloaded it
    sha256: str


@dataclass(frozen=True)
class DecodeBatch:
    """Manifest entries, and the files that they need."""

    entries: dict[int, ManifestEntry] = field(default_factory=dict)  # by manifest row
    files: dict[Path, SourceFile] = field(default_factory=dict)
    contents: dict[Path, bytes] | None = None  # of the files, if the driver sends them

    def decode_rows(self, transform: Transform) -> tuple[dict[int, Any], dict[int, str]] | None:
        """Return `transform(decoded)` and the error messages, by row, or None if a file is inaccessible.

        The files are decoded in memory, so a worker that is killed leaves no scan on its disk.
        """
        contents = self._fetch_contents() if self.contents is None else self.contents
        if contents is None:
            return None
        rows = list(self.entries)
        results: dict[int, Any] = {}

        def store_result(index: int, decoded: DecodedSlice) -> None:
            results[rows[index]] = transform(decoded)

        with suppress_decoder_warnings():
            errors = decode_entries(
                list(self.entries.values()), lambda path: self.files[path].origin, store_result, contents
            )
        return results, {rows[index]: message for index, message in errors.items()}

    def attach_contents(self, errors: dict[int, str]) -> DecodeBatch:
        """Return this batch with its files' contents. The rows of unreadable files move to `errors`."""
        entries, contents = {}, dict[Path, bytes]()
        for row, entry in self.entries.items():
            try:
                for path in _list_paths(entry):
                    if path not in contents:
                        contents[path] = _read_source(path, self.files[path].origin)
                entries[row] = entry
            except TumorboardError as error:
                errors[row] = str(error)
        return replace(self, entries=entries, contents=contents)

    def _fetch_contents(self) -> dict[Path, bytes] | None:
        try:
            contents = map_in_threads(lambda item: _fetch_file(*item), self.files.items())
        except TumorboardError:
            return None
        return dict(zip(self.files, contents, strict=True))


def decode_on_workers(
    entries: Sequence[ManifestEntry],
    file_hashes: Mapping[Path, str],
    format_path: PathFormatter,
    transform: Transform,
    on_result: Callable[[int, Any], object],
    map_tasks: TaskMapper,
) -> dict[int, str]:
    """Call `on_result(row, transform(decoded))` for each entry, and return the error messages by row.

    The workers get only the files' names and SHA-256 `file_hashes`. Once a worker has failed to read a file,
    this process sends the contents of that batch and of all later ones.
    """
    errors: dict[int, str] = {}
    batches = list(_iter_batches(entries, file_hashes, format_path))
    finished_indices, failed_indices = set[int](), set[int]()

    def decode_batches(indexed_batches: Iterable[tuple[int, DecodeBatch]]) -> None:
        indices = []

        def iter_tasks() -> Iterator[partial[Any]]:
            for index, batch in indexed_batches:
                indices.append(index)
                yield partial(batch.decode_rows, transform)

        for position, output in enumerate(map_tasks(iter_tasks())):
            (finished_indices if output else failed_indices).add(indices[position])
            if output:
                errors.update(output[1])
                for row, result in output[0].items():
                    on_result(row, result)

    decode_batches(item for item in enumerate(batches) if not failed_indices)
    decode_batches(
        (index, batch.attach_contents(errors))
        for index, batch in enumerate(batches)
        if index not in finished_indices
    )
    return dict(sorted(errors.items()))


def _iter_batches(
    entries: Sequence[ManifestEntry], file_hashes: Mapping[Path, str], format_path: PathFormatter
) -> Iterator[DecodeBatch]:
    """Yield `entries` in batches. Consecutive slices of one volume stay in one batch."""
    batch, byte_count = DecodeBatch(), 0
    for row, entry in enumerate(entries):
        is_full = len(batch.entries) >= MAX_BATCH_IMAGES or byte_count >= MAX_BATCH_BYTES
        if is_full and entry.path not in batch.files:
            yield batch
            batch, byte_count = DecodeBatch(), 0
        batch.entries[row] = entry
        for path in _list_paths(entry):
            if path not in batch.files:
                batch.files[path] = SourceFile(format_path(path), file_hashes[path])
                with suppress(OSError):  # reading the file reports the error
                    byte_count += path.stat().st_size
    yield batch


def _list_paths(entry: ManifestEntry) -> list[Path]:
    return [*entry.image_paths, *filter(None, [entry.mask])]


def _read_source(path: Path, origin: str) -> bytes:
    with open_source(path, origin) as file:
        return file.read()


def _fetch_file(path: Path, file: SourceFile) -> bytes:
    """Read the file from its path, or else from S3. Raise `TumorboardError` unless it is the driver's."""
    content = None
    with suppress(Exception):  # whatever the cause, the driver sends the file instead
        if file.origin.startswith(S3_PREFIX) and not path.exists():
            directory_url, _, key = file.origin.rpartition("/")
            content = StoragePath(directory_url).read_bytes(key)
        else:
            content = _read_source(path, file.origin)
    if content is None or hashlib.sha256(content).hexdigest() != file.sha256:
        raise TumorboardError(f"{file.origin} is missing or different on this node.")
    return content
