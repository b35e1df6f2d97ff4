"""`VerifiedDirectory`: a directory whose files are compared with their stored checksums as they are read."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from tumorboard.errors import TumorboardError
from tumorboard.storage.path import StoragePath

CHECKSUMS_FILE = "checksums.json"  # the SHA-256 of each file, by its path relative to the directory


@dataclass(frozen=True)
class VerifiedDirectory(StoragePath):
    """Raises TumorboardError on reading a file that is missing or changed since its checksum was stored.

    The check is part of each read, so that S3 objects are downloaded once. Files without a checksum are read
    unchecked.
    """

    checksums: Mapping[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def from_directory(cls, directory: StoragePath, require_checksums: bool = False) -> VerifiedDirectory:
        """Read the CHECKSUMS_FILE of `directory`. It may be absent unless `require_checksums` is set."""
        checksums = {}
        if require_checksums or directory.exists(CHECKSUMS_FILE):
            with _report_missing_file(directory, CHECKSUMS_FILE):
                content = directory.read_bytes(CHECKSUMS_FILE)
            try:
                checksums = TypeAdapter(dict[str, str]).validate_json(content)
            except ValueError:
                raise _build_damage_error(directory, f"{CHECKSUMS_FILE} cannot be parsed") from None
        return cls(directory.url, directory.search_key, checksums=checksums)

    def __truediv__(self, key: str) -> StoragePath:
        return StoragePath(f"{self.url}/{key}", self.search_key)

    def exists(self, key: str) -> bool:
        """Return True also for a missing file that has a checksum, so that a reader does not skip it."""
        return key in self.checksums or super().exists(key)

    def read_bytes(self, key: str) -> bytes:
        """Return the verified content of the file `key`."""
        with _report_missing_file(self, key):
            content = super().read_bytes(key)
        if key in self.checksums:
            self._compare_checksum(key, compute_checksum(content))
        return content

    def get_local_path(self, key: str) -> Path:
        """Return a path on this machine with the verified content of `key`."""
        if key in self.checksums:
            with _report_missing_file(self, key), super().get_local_path(key).open("rb") as file:
                self._compare_checksum(key, hashlib.file_digest(file, "sha256").hexdigest())
        return super().get_local_path(key)

    def copy_to(self, target: StoragePath, key: str) -> None:
        """Copy the verified content of the file `key` to the same key in `target`."""
        target.write_bytes(key, self.read_bytes(key))

    def verify_files(self, keys: Iterable[str]) -> None:
        """Verify those of the files `keys` that have a checksum."""
        for key in keys:
            if key in self.checksums:
                self.read_bytes(key)

    def get_checksum(self, key: str) -> str:
        """Return the stored checksum of the file `key`, or compute it if there is none."""
        return self.checksums.get(key) or compute_checksum(self.read_bytes(key))

    def _compare_checksum(self, key: str, checksum: str) -> None:
        if checksum != self.checksums[key]:
            raise _build_damage_error(self, f"{key} does not match its checksum in {CHECKSUMS_FILE}")


def compute_checksum(content: bytes) -> str:
    """Return the SHA-256 of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


@contextmanager
def _report_missing_file(directory: StoragePath, key: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise _build_damage_error(directory, f"{key} is missing") from None


def _build_damage_error(directory: StoragePath, cause: str) -> TumorboardError:
    return TumorboardError(
        f"The model in {directory} is damaged or incomplete: {cause}. Restore the directory from a copy."
    )
