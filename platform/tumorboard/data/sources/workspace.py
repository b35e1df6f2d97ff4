"""A temporary directory for extracted archives, S3 downloads and uploads."""

import os
import posixpath
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from tumorboard.data.formats.file_pairs import list_usual_data_files
from tumorboard.data.sources.archives import extract_zip, is_zip, join_untrusted_path
from tumorboard.errors import TumorboardError
from tumorboard.storage.path import S3_PREFIX, StoragePath
from tumorboard.storage.signals import defer_signals

MAX_CONCURRENT_DOWNLOADS = 10


class Workspace:
    """A context manager that holds local copies of sources, and deletes them on exit.

    It records the *origin* of each copy, such as `scans.zip/glioma/1.png` or an S3 URL, so that messages and
    stored tables name a file as the user knows it. The object `s3://BUCKET/KEY` is *mirrored* at
    `directory/s3/BUCKET/KEY`.
    """

    def __init__(self) -> None:
        self.download_seconds = 0.0
        self._origins: dict[Path, str] = {}
        self._paths_by_location: dict[str, Path] = {}

    def __enter__(self) -> Self:
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="tumorboard-data-")
        self.directory = Path(self._temporary_directory.name)
        self._mirror_root = self.directory / "s3"
        self._origins[self._mirror_root] = S3_PREFIX.removesuffix("/")
        return self

    def __exit__(self, *exception_info: object) -> None:
        with defer_signals():
            self._temporary_directory.cleanup()

    def materialize_source(self, location: str | os.PathLike[str]) -> Path:
        """Return a local path for `location`, after downloading it from S3 or extracting it if necessary."""
        location = os.fspath(location)
        if location in self._paths_by_location:
            return self._paths_by_location[location]
        if location.startswith(S3_PREFIX):
            path = self.get_mirror_path(location)
            self.download_paths([path])
        else:
            path = Path(location).expanduser()
        if not path.exists():
            raise TumorboardError(f"{location} does not exist.")
        if path.name == "DICOMDIR":  # the index file of a DICOM export stands for the whole export
            path = path.parent
        if is_zip(path):
            path = self.extract_archive(path)
        self._paths_by_location[location] = path
        return path

    def extract_archive(self, archive: Path) -> Path:
        """Extract the zip `archive` into a new directory, and return that directory."""
        output_directory = self.directory / str(len(self._origins)) / archive.stem
        origin = self._origins[output_directory] = self.get_origin(archive)
        extract_zip(archive, output_directory, origin)
        return output_directory

    def store_files(self, name: str, files: Sequence[tuple[str, bytes]], suffix: str) -> Path:
        """Write `files`, which are (origin, content) pairs, to a new directory whose origin is `name`.

        The files are numbered and end in `suffix`. The origins are untrusted, so no path contains them.
        Files whose origins are in different directories get different subdirectories.
        """
        output_directory = self.directory / str(len(self._origins))
        output_directory.mkdir()
        self._origins[output_directory] = name
        parents = dict.fromkeys((posixpath.dirname(origin) for origin, _ in files), output_directory)
        for index, parent in enumerate(parents if len(parents) > 1 else ()):
            parents[parent] = output_directory / str(index)
            parents[parent].mkdir()
            self._origins[parents[parent]] = parent or name
        for index, (origin, content) in enumerate(files):
            path = parents[posixpath.dirname(origin)] / f"{index:06}{suffix}"
            path.write_bytes(content)
            self._origins[path] = origin
        return output_directory

    def store_file(self, origin: str, content: bytes) -> Path:
        """Write `content` to a new file whose origin is `origin`, and return its path."""
        path = self.directory / str(len(self._origins))
        path.write_bytes(content)
        self._origins[path] = origin
        return path

    def get_mirror_path(self, url: str) -> Path:
        """Return the local path that mirrors the S3 `url`, without downloading it."""
        try:
            return join_untrusted_path(self._mirror_root, posixpath.normpath(url.removeprefix(S3_PREFIX)))
        except ValueError:
            raise TumorboardError(f"{url} is not a valid S3 URL. Use s3://BUCKET/KEY.") from None

    def resolve_path(self, cell: str, table_directory: Path) -> Path:
        """Return the local path for a label table's `cell`: absolute, relative to the table, or an S3 URL."""
        cell = cell.replace("\\", "/")
        if self._is_mirrored(table_directory) and not cell.startswith((S3_PREFIX, "/")):
            cell = f"{self.get_origin(table_directory)}/{cell}"
        return self.get_mirror_path(cell) if cell.startswith(S3_PREFIX) else table_directory / cell

    def download_paths(self, paths: Iterable[Path]) -> None:
        """Download those of `paths` that mirror an S3 object or prefix. Missing objects are skipped."""
        start_time = time.monotonic()
        paths_by_bucket: dict[str, set[Path]] = {}
        for path in filter(self._is_mirrored, dict.fromkeys(paths)):
            bucket = path.relative_to(self._mirror_root).parts[0]
            paths_by_bucket.setdefault(bucket, set()).update([path, *list_usual_data_files(path)])
        for bucket_paths in paths_by_bucket.values():
            self._download_from_bucket(bucket_paths)
        self.download_seconds += time.monotonic() - start_time

    def get_origin(self, path: Path) -> str:
        """Return `path` as the user knows it: inside its zip, as an S3 URL, or unchanged."""
        if self._is_inside(path):
            for ancestor in (path, *path.parents):
                if ancestor in self._origins:
                    return "/".join([self._origins[ancestor], *path.relative_to(ancestor).parts])
        return os.fspath(path)

    def _is_inside(self, path: Path) -> bool:
        return os.fspath(path).startswith(os.fspath(self.directory))

    def _is_mirrored(self, path: Path) -> bool:
        return self._is_inside(path) and path.is_relative_to(self._mirror_root)

    def _download_from_bucket(self, requested_paths: set[Path]) -> None:
        """Download the objects at or below `requested_paths`, with one listing of their common prefix."""
        common_path = Path(os.path.commonpath(list(requested_paths))).relative_to(self._mirror_root)
        prefix = StoragePath.from_location(S3_PREFIX + common_path.as_posix())
        try:
            paths_by_key = {}
            for key in prefix.filesystem.find(prefix.url):
                if key.endswith("/"):  # a directory marker
                    continue
                path = join_untrusted_path(self._mirror_root, key)
                if not requested_paths.isdisjoint([path, *path.parents]):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    paths_by_key[key] = str(path)
            with ThreadPoolExecutor(MAX_CONCURRENT_DOWNLOADS) as pool:
                list(pool.map(prefix.filesystem.get_file, paths_by_key.keys(), paths_by_key.values()))
        except (OSError, ValueError) as error:
            raise TumorboardError(f"Cannot download {prefix}: {str(error).rstrip('.')}.") from error
