"""The `cache` command."""

import json
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tumorboard.cli.options import JsonOption, StorageOption

if TYPE_CHECKING:
    from tumorboard.storage.pruning import CacheEntry

BYTES_PER_GB = 1e9


def inspect_cache(
    prune: Annotated[
        bool, Option("--prune", help="Remove the least recently used entries until the cache fits its limit.")
    ] = False,
    limit_gb: Annotated[
        float | None,
        Option(
            "--keep", metavar="GB", min=0, help="Prune to this size. Default: TUMORBOARD_CACHE_GB, or 50."
        ),
    ] = None,
    as_json: JsonOption = False,
    storage_location: StorageOption = None,
) -> None:
    """Show the contents of the storage's cache, or prune it.

    Pruning never removes pretrained weights, or entries that a running search uses.
    """
    from tumorboard.runs.run import CACHE_DIRECTORY
    from tumorboard.storage.leases import get_oldest_lease_time
    from tumorboard.storage.path import open_storage
    from tumorboard.storage.pruning import get_cache_size_limit, list_cache_entries, prune_cache

    storage = open_storage(storage_location)
    cache_directory = storage / CACHE_DIRECTORY
    limit_bytes = get_cache_size_limit() if limit_gb is None else limit_gb * BYTES_PER_GB
    should_prune = prune or limit_gb is not None
    freed_bytes = 0
    if should_prune:
        removed_entries = prune_cache(cache_directory, limit_bytes, get_oldest_lease_time(storage))
        freed_bytes = sum(entry.size for entry in removed_entries)
    entries = list_cache_entries(cache_directory)
    summaries = _summarize_by_kind(entries)
    if as_json:
        output = {"kinds": summaries, "limit_bytes": round(limit_bytes), "freed_bytes": freed_bytes}
        print(json.dumps(output, indent=1))
        return
    print(f"{'kind':12}{'entries':>8}{'GB':>9}  last used")
    for kind, summary in summaries.items():
        last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(summary["last_used"]))
        print(f"{kind:12}{summary['entries']:8}{summary['bytes'] / BYTES_PER_GB:9.2f}  {last_used}")
    total_gb = sum(entry.size for entry in entries) / BYTES_PER_GB
    print(f"{total_gb:.2f} GB in {cache_directory}; the limit is {limit_bytes / BYTES_PER_GB:g} GB.")
    if should_prune:
        print(f"Freed {freed_bytes / BYTES_PER_GB:.2f} GB.")


def _summarize_by_kind(entries: Sequence[CacheEntry]) -> dict[str, dict[str, float]]:
    """Return the count, the total size and the time of last use for each kind of entry."""
    summaries = {}
    for kind in sorted({entry.kind for entry in entries}):
        matching_entries = [entry for entry in entries if entry.kind == kind]
        summaries[kind] = {
            "entries": len(matching_entries),
            "bytes": sum(entry.size for entry in matching_entries),
            "last_used": max(entry.last_used for entry in matching_entries),
        }
    return summaries
