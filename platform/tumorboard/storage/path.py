"""`StoragePath`: a directory on a disk or in S3, in which every file is written atomically."""

import errno
import io
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import fsspec

from tumorboard.errors import TumorboardError
from tumorboard.storage import local_copies, local_files

if TYPE_CHECKING:
    import pandas as pd

S3_PREFIX = "s3://"
SEARCH_RETRY_CONFIG = {"retries": {"mode": "standard", "total_max_attempts": 30}}  # about 4 min of backoff
MAX_KEYS_PER_DELETE = 1000  # the limit of S3's DeleteObjects
MAX_CONCURRENT_READS = 10  # the size of botocore's connection pool


class FileInfo(NamedTuple):
    """One file in a directory listing."""

    key: str  # the path relative to the listed directory
    size: int  # bytes
    modified: float  # Unix time


@dataclass(frozen=True)
class StoragePath:
    """A directory on a disk or in S3. A `key` parameter is a path relative to it, separated by `/`.

    It holds no connection, so it can be pickled and sent to another node.
    """

    url: str  # an absolute POSIX path, or s3://BUCKET/PREFIX
    search_key: str = field(default="", compare=False)  # see `with_search_key`
    cache_user: str = field(default="", compare=False)  # the run that `record_usage` names in this cache
    marker: tuple[str, str] | None = field(default=None, compare=False)  # the storage's URL and marker key

    @classmethod
    def from_location(cls, location: str | os.PathLike[str]) -> StoragePath:
        """Parse a path or an s3:// URL that the user gave.

        Raises:
            TumorboardError: The URL has another scheme, the bucket is missing or access is denied.
        """
        text = os.fspath(location)
        if text.startswith(S3_PREFIX):
            path = cls(text.rstrip("/"))
            path._check_reachable()
            return path
        if "://" in text:
            raise TumorboardError(f"{text} is neither a directory nor an s3:// URL.")
        return cls(Path(text).expanduser().resolve().as_posix())

    def __truediv__(self, key: str) -> StoragePath:
        return replace(self, url=f"{self.url}/{key}")

    def __str__(self) -> str:
        return self.url

    def with_search_key(self, search_key: str) -> StoragePath:
        """Return this path configured for use in a search, or for use outside one if `search_key` is empty.

        In a search, S3 requests are retried with `SEARCH_RETRY_CONFIG`, and the processes on a node share
        their local copies of S3 objects.
        """
        return replace(self, search_key=search_key)

    @property
    def is_local(self) -> bool:
        return not self.url.startswith(S3_PREFIX)

    @property
    def filesystem(self) -> fsspec.AbstractFileSystem:
        if self.is_local:
            return fsspec.filesystem("file")
        # Without credentials, botocore would otherwise query the EC2 instance metadata service.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        retry_config = SEARCH_RETRY_CONFIG if self.search_key else {}
        return fsspec.filesystem("s3", use_listings_cache=False, config_kwargs=retry_config)

    def check_writable(self) -> None:
        """Raise `TumorboardError` unless a file can be written to this directory and removed again."""
        if not self.is_local and set("*?[") & set(self.url):  # s3fs would remove files by glob pattern
            raise TumorboardError(f"The storage URL {self} contains *, ? or [. Choose a URL without them.")
        key = f".probe-{uuid.uuid4().hex}"
        try:
            self.write_bytes(key, b"")
            self.remove(key)
        except OSError as error:
            raise TumorboardError(f"Cannot write to the storage {self}: {error}.") from error

    def check_exclusive_creation(self) -> None:
        """Raise `TumorboardError` if the S3 server lacks the conditional write of `create_exclusive`."""
        if self.is_local:
            return
        key = f".probe-{uuid.uuid4().hex}"
        try:
            is_supported = self.create_exclusive(key) and not self.create_exclusive(key)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EINVAL):  # NotImplemented, or an invalid request
                raise
            is_supported = False
        self.remove(key)
        if not is_supported:
            raise TumorboardError(
                f"The S3 server of {self} does not support If-None-Match on writes, so two processes could "
                "overwrite the same file. Upgrade the server, or choose another --storage."
            )

    def exists(self, key: str) -> bool:
        """Return whether `key` is a file or a directory."""
        self._revalidate_entry(key)
        return bool(self.filesystem.exists((self / key).url))

    def get_size(self, key: str) -> int:
        """Return the size of the file `key` in bytes."""
        self._revalidate_entry(key)
        return int(self.filesystem.size((self / key).url))

    def list_names(self) -> list[str]:
        """Return the sorted names of the direct children, except hidden ones such as temporary files."""
        return sorted(self.list_unordered_names())

    def list_unordered_names(self) -> set[str]:
        """Return the names of `list_names` as a set, which is quicker for a large directory."""
        self._revalidate_entry()
        try:
            # fsspec would query the status of each local file.
            names = os.listdir(self.url) if self.is_local else self._list_s3_names()  # noqa: PTH208
        except FileNotFoundError:
            return set()
        except NotADirectoryError:  # S3 also lists a file as its own child
            names = [Path(self.url).name]
        return {name for name in names if not name.startswith(".")}

    def list_files(self) -> list[FileInfo]:
        """Return the files at any depth, including the temporary files of unfinished writes."""
        self._revalidate_entry()
        try:
            entries = self.filesystem.find(self.url, detail=True)
        except FileNotFoundError:  # removed during the listing
            return []
        prefix_length = len(self.url.removeprefix(S3_PREFIX)) + 1
        files = []
        for path, details in entries.items():
            key = path[prefix_length:]
            if key and not key.endswith("/") and details["type"] == "file":
                modified = details["mtime"] if self.is_local else details["LastModified"].timestamp()
                files.append(FileInfo(key, details["size"], modified))
        return files

    def create_exclusive(self, key: str, content: bytes = b"") -> bool:
        """Create the file `key` atomically, or return False if it exists. One concurrent caller gets True."""
        try:
            if self.is_local:
                local_files.create_file(Path(self.url, key), content)
            else:
                self.filesystem.pipe_file((self / key).url, content, mode="create")
        except OSError:  # S3 servers report a failed conditional write with different errors
            if self.exists(key):
                return False
            raise
        return True

    def remove(self, key: str) -> None:
        """Delete the file or directory `key` recursively, if it exists. Raise OSError if that is denied."""
        with suppress(FileNotFoundError):
            if self.is_local:
                local_files.remove_path(Path(self.url, key))
            else:
                (self / key)._delete_objects()

    def get_local_path(self, key: str) -> Path:
        """Return a path on this machine with the content of `key`.

        An S3 object is downloaded only once, so use this only for files that never change.
        """
        if self.is_local:
            self._revalidate_entry(key)
            return Path(self.url, key)
        return self._download_once(key, lambda path: self.filesystem.get_file((self / key).url, str(path)))

    def has_local_path(self, key: str) -> bool:
        """Return whether `get_local_path(key)` needs no download."""
        return self.is_local or self._get_copy_path(key).exists()

    def download_range(self, key: str, start: int, end: int) -> Path:
        """Return a local copy of the bytes from `start` to before `end` of an object that never changes."""
        return self._download_once(
            f"{key}#{start}-{end}",
            lambda path: path.write_bytes(self.filesystem.cat_file((self / key).url, start=start, end=end)),
        )

    @contextmanager
    def write_atomically(self, key: str, keep_existing: bool = False) -> Iterator[Path]:
        """Yield a temporary local path to write. It becomes `key` if the block exits without an error.

        Set `keep_existing` if every writer of `key` writes equivalent content. Replacing a file on NFS
        crashes the processes on other machines that have it memory-mapped.
        """
        target = Path(self.url, key) if self.is_local else self._get_copy_path(key)
        with local_files.replace_atomically(target, keep_existing) as temporary_path:
            yield temporary_path
            if not self.is_local:
                self.filesystem.put_file(str(temporary_path), (self / key).url)

    def read_bytes(self, key: str) -> bytes:
        """Return the content of the file `key`, bypassing any local copy."""
        if self.is_local:
            return local_files.read_file(Path(self.url, key))
        return bytes(self.filesystem.cat_file((self / key).url))

    def read_optional_bytes(self, key: str) -> bytes | None:
        """Return the content of the file `key`, or None if it does not exist."""
        try:
            return self.read_bytes(key)
        except FileNotFoundError:
            return None

    def map_reads[Key, Result](self, read: Callable[[Key], Result], keys: Iterable[Key]) -> list[Result]:
        """Return `read(key)` for each of `keys`. On S3, the calls overlap to hide the requests' latency."""
        if self.is_local:
            return list(map(read, keys))
        with ThreadPoolExecutor(MAX_CONCURRENT_READS) as executor:
            return list(executor.map(read, keys))

    def write_bytes(self, key: str, content: bytes) -> None:
        """Write `content` to the file `key` atomically."""
        if self.is_local:
            with self.write_atomically(key) as temporary_path:
                temporary_path.write_bytes(content)
        else:
            # No local copy is kept: a model server would accumulate one for each request.
            self._get_copy_path(key).unlink(missing_ok=True)
            self.filesystem.pipe_file((self / key).url, content)

    def copy_to(self, target: StoragePath, key: str) -> None:
        """Copy the file `key` from this directory to the same key in `target`."""
        self._revalidate_entry(key)
        with target.write_atomically(key) as temporary_path:
            self.filesystem.get_file((self / key).url, str(temporary_path))

    def read_json(self, key: str) -> Any:
        """Parse the JSON file `key`."""
        return json.loads(self.read_bytes(key))

    def write_json(self, key: str, value: Any) -> None:
        """Write `value` to the JSON file `key`."""
        self.write_bytes(key, json.dumps(value, indent=1).encode())

    def read_table(self, key: str) -> pd.DataFrame:
        """Read the Parquet file `key`."""
        import pandas as pd

        return pd.read_parquet(io.BytesIO(self.read_bytes(key)))

    def write_table(self, key: str, table: pd.DataFrame) -> None:
        """Write `table` to the Parquet file `key`, without its index."""
        self.write_bytes(key, table.to_parquet(index=False))

    def _download_once(self, copy_key: str, download: Callable[[Path], object]) -> Path:
        copy_path = self._get_copy_path(copy_key)
        with local_copies.lock_copy(copy_path):
            if not copy_path.exists():
                with local_files.replace_atomically(copy_path) as temporary_path:
                    download(temporary_path)
        return copy_path

    def _revalidate_entry(self, key: str = "") -> None:
        if self.is_local:
            local_files.revalidate_entry(Path(self.url, key))

    def _list_s3_names(self) -> list[str]:
        entries = self.filesystem.ls(self.url, detail=False)
        # S3 lists a directory marker, an empty object with the directory's own name, among the children.
        paths = {entry.rstrip("/") for entry in entries} - {self.url.removeprefix(S3_PREFIX)}
        return [path.rsplit("/", 1)[-1] for path in paths]

    def _check_reachable(self) -> None:
        bucket, _, prefix = self.url.removeprefix(S3_PREFIX).partition("/")
        try:
            # A policy that is limited to PREFIX/* denies a listing of PREFIX without the slash.
            self.filesystem.call_s3(
                "list_objects_v2", Bucket=bucket, Prefix=prefix and f"{prefix}/", MaxKeys=1
            )
        except Exception as error:  # botocore's errors do not derive from OSError
            raise TumorboardError(
                f"Cannot reach {self}: {str(error).rstrip('.')}. Check the bucket, AWS_ENDPOINT_URL and the "
                "AWS credentials; an EC2 instance role needs AWS_EC2_METADATA_DISABLED=false."
            ) from error

    def _delete_objects(self) -> None:
        """Delete the S3 objects at and below this path. s3fs's `rm` would discard per-object errors."""
        bucket = self.url.removeprefix(S3_PREFIX).partition("/")[0]
        paths = self.filesystem.expand_path(self.url, recursive=True)
        for batch in batched(paths, MAX_KEYS_PER_DELETE, strict=False):
            request = {"Objects": [{"Key": path.partition("/")[2]} for path in batch], "Quiet": True}
            response = self.filesystem.call_s3("delete_objects", Bucket=bucket, Delete=request)
            for error in response.get("Errors", []):
                if error.get("Code") != "NoSuchKey":
                    raise OSError(
                        f"{S3_PREFIX}{bucket}/{error['Key']} cannot be deleted ({error.get('Code')}). "
                        "Check that the credentials allow s3:DeleteObject"
                    )

    def _get_copy_path(self, key: str) -> Path:
        filename = uuid.uuid5(uuid.NAMESPACE_URL, (self / key).url).hex + Path(key).suffix
        return local_copies.get_copy_directory(self.search_key) / filename


def open_storage(location: str | os.PathLike[str] | None = None) -> StoragePath:
    """Return the directory that holds the runs and the cache. See `resolve_storage_location`."""
    return StoragePath.from_location(resolve_storage_location(location))


def resolve_storage_location(location: str | os.PathLike[str] | None) -> str:
    """Return `location` if it is given, else the variable TUMORBOARD_STORAGE, else `runs`."""
    return os.fspath(location or os.environ.get("TUMORBOARD_STORAGE") or "runs")
