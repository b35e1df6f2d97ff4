"""Listing of the cache's entries, and eviction of the least recently used ones."""

import math
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tumorboard.errors import TumorboardError
from tumorboard.storage.cache import USAGE_MARKER_SUFFIX, get_marker_suffix
from tumorboard.storage.path import FileInfo, StoragePath

DEFAULT_LIMIT_GB = 50
PROTECTED_KIND = "weights"  # never evicted: a site without network access could not download them again
MODEL_KINDS = (PROTECTED_KIND, "compiled")  # they hold no scans, and aliases use them too
TEMPORARY_FILE_TIMEOUT_SECONDS = 3600  # after which an unfinished write counts as abandoned
TEMPORARY_NAME_PATTERN = r"\.[0-9a-f]{32}-"  # from `StoragePath.write_atomically`
DIGEST_PATTERN = "[0-9a-f]{24}"  # from `compute_digest`


@dataclass(frozen=True)
class CacheEntry:
    """The files under one cache key. They are only usable together, so they are evicted together."""

    kind: str  # the subdirectory of the cache, such as `pixels` or `features`
    key: str
    files: Sequence[FileInfo]
    is_temporary: bool  # whether it is the temporary file of an unfinished write

    @property
    def size(self) -> int:
        """The total size in bytes."""
        return sum(file.size for file in self.files)

    @property
    def last_used(self) -> float:
        """The Unix time of the last write or `record_usage` call."""
        return max(file.modified for file in self.files)


def get_cache_size_limit() -> float:
    """Return the cache's size limit in bytes, from TUMORBOARD_CACHE_GB or `DEFAULT_LIMIT_GB`."""
    text = os.environ.get("TUMORBOARD_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    if not re.fullmatch(r"\d+(\.\d*)?|\.\d+", text):
        raise TumorboardError(f"TUMORBOARD_CACHE_GB is {text}. Set it to a number of gigabytes, such as 50.")
    return float(text) * 1e9


def list_cache_entries(cache: StoragePath) -> list[CacheEntry]:
    """Return the entries, least recently used first. Files that the cache did not write are ignored."""
    files_by_entry: dict[tuple[str, str, bool], list[FileInfo]] = {}
    for file in cache.list_files():
        kind, _, relative_path = file.key.partition("/")
        if re.match(TEMPORARY_NAME_PATTERN, file.key.rpartition("/")[2]):
            files_by_entry[kind, relative_path, True] = [file]
        elif key_match := re.match(".+" if kind == PROTECTED_KIND else DIGEST_PATTERN, relative_path):
            files_by_entry.setdefault((kind, key_match[0], False), []).append(file)
    entries = [
        CacheEntry(kind, key, files, is_temporary)
        for (kind, key, is_temporary), files in files_by_entry.items()
    ]
    return sorted(entries, key=lambda entry: entry.last_used)


def prune_cache(cache: StoragePath, limit: float, protect_since: float = math.inf) -> list[CacheEntry]:
    """Evict the least recently used entries until at most `limit` bytes remain, and return the evicted.

    Abandoned temporary files are always removed. Entries of `PROTECTED_KIND`, and entries used since the
    Unix time `protect_since`, are kept even if the cache then exceeds `limit`.
    """
    entries = list_cache_entries(cache)
    total_size = sum(entry.size for entry in entries)
    evicted = []
    for entry in entries:
        if entry.is_temporary:
            should_evict = time.time() - entry.last_used > TEMPORARY_FILE_TIMEOUT_SECONDS
        else:
            should_evict = total_size > limit and entry.kind != PROTECTED_KIND
        if should_evict and entry.last_used < protect_since:
            _remove_entry(cache, entry)
            total_size -= entry.size
            evicted.append(entry)
    return evicted


def release_scan_entries(
    cache: StoragePath, run_name: str, other_run_names: Sequence[str], owns_unnamed_uses: bool
) -> list[CacheEntry]:
    """Remove and return the entries derived from scans that `run_name` used, unless they have another user.

    A use outside a run, such as by `audit`, counts as another user unless `owns_unnamed_uses` is true.
    """
    own_suffixes = {get_marker_suffix(run_name)}
    other_suffixes = set(map(get_marker_suffix, other_run_names))
    (own_suffixes if owns_unnamed_uses else other_suffixes).add(get_marker_suffix(""))
    entries, removed = list_cache_entries(cache), []
    for entry in entries:
        prefix = f"{entry.kind}/{entry.key}"
        suffixes = {file.key.removeprefix(prefix) for file in entry.files}
        if entry.kind in MODEL_KINDS or not suffixes & own_suffixes:
            continue
        if suffixes & other_suffixes:
            cache.remove(prefix + get_marker_suffix(run_name))
        else:
            # A search that was killed while it decoded has left its scans in a temporary file.
            partial_entries = [other for other in entries if other.is_temporary and entry.key in other.key]
            for removed_entry in [*partial_entries, entry]:
                _remove_entry(cache, removed_entry)
                removed.append(removed_entry)
    return removed


def _remove_entry(cache: StoragePath, entry: CacheEntry) -> None:
    """Remove the entry's usage markers last, so that they still identify a partly removed entry."""
    for file in sorted(entry.files, key=lambda file: file.key.endswith(USAGE_MARKER_SUFFIX)):
        cache.remove(file.key)
    cache.remove(f"{entry.kind}/{entry.key}")  # the directory of a sharded entry
